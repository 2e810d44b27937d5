"""Corpus BLEU of finished a2c_seq2seq.py runs, and each one's lead over the first, by paired bootstrap.

python -m benchmarks.compare_bleu runs/supervised runs/a2c runs/no_baseline
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from benchmarks.paired import print_leads, read_predictions
from common.cli import Positive, check_args, launch
from common.metrics.bleu import corpus_bleu


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[Path, ...]]
    """run folders with the same test split"""
    draws: Positive[int] = 2000
    """resamplings of the test split"""


def main(args: Args) -> None:
    args = check_args(args, "compare_bleu")
    counts = [[row["bleu_counts"] for row in rows] for rows in read_predictions(args.runs, ("src", "refs"))]
    print_leads(args.runs, torch.tensor(counts).double(), lambda drawn: 100 * corpus_bleu(drawn.sum(1)), args.draws)


if __name__ == "__main__":
    launch(main, Args)
