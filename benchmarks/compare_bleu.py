"""Corpus BLEU of finished a2c_seq2seq.py runs, and each one's lead over the first, by paired bootstrap (Koehn, 2004).

python -m benchmarks.compare_bleu runs/supervised runs/a2c runs/no_baseline
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from torch import Tensor

from common.cli import check_numbers, launch
from common.errors import InputError
from common.files import numbered_lines, parse_json, read_text
from common.metrics.bleu import corpus_bleu


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[Path, ...]]
    """run folders with the same test split"""
    draws: int = 2000
    """resamplings of the test split"""


def _read_counts(runs: tuple[Path, ...]) -> Tensor:
    """[runs, examples, 9]"""
    counts, examples = [], []
    for path in (run / "predictions.jsonl" for run in runs):
        rows = [parse_json(line, path, number) for number, line in numbered_lines(read_text(path))]
        if not rows or not all(isinstance(row, dict) and "bleu_counts" in row for row in rows):
            raise InputError(f"{path}: not the test predictions of a2c_seq2seq.py")
        counts.append([row["bleu_counts"] for row in rows])
        examples.append([(row["src"], row["refs"]) for row in rows])
        if examples[-1] != examples[0]:
            raise InputError(f"{path}: its test examples are not those of {runs[0]}")
    return torch.tensor(counts, dtype=torch.double)


def main(args: Args) -> None:
    check_numbers(args, positive="draws", below_one="")
    if len(args.runs) < 2:
        raise InputError("Name two or more run folders")
    counts = _read_counts(args.runs)
    torch.manual_seed(0)
    size = counts.shape[1]
    draws = 100 * corpus_bleu(torch.stack([counts[:, torch.randint(size, (size,))].sum(1) for _ in range(args.draws)]))
    scores = 100 * corpus_bleu(counts.sum(1))
    lows, highs = (draws - draws[:, :1]).quantile(torch.tensor([0.025, 0.975]).double(), 0)
    for run, score, low, high in zip(args.runs, scores, lows, highs, strict=True):
        print(f"{score:6.2f}  {score - scores[0]:+.2f} (95%: {low:+.2f} to {high:+.2f})  {run}")


if __name__ == "__main__":
    launch(main, Args)
