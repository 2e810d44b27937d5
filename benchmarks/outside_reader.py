"""How well a reader that was never a reward answers the test questions of finished discriminator_rl.py runs.

It gives SQuAD's F1 on whole passages, and each run's lead over the first, by paired bootstrap.

python -m benchmarks.outside_reader runs/supervised runs/rl --every 4
"""

import re
import string
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from tqdm import tqdm

from benchmarks.paired import print_leads, read_predictions
from common.cli import Positive, check_args, launch
from common.hub import from_pretrained


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[Path, ...]]
    """run folders with the same test split"""
    reader: str = "google/flan-t5-base"
    """an instruction-tuned encoder-decoder, by Hugging Face name or folder"""
    every: Positive[int] = 1
    """ask only one test question in so many"""
    draws: Positive[int] = 2000
    """resamplings of the questions"""


def _f1(answer: str, truth: str) -> float:
    plain = (text.lower().translate(str.maketrans("", "", string.punctuation)) for text in (answer, truth))
    ours, theirs = (Counter(re.sub(r"\b(a|an|the)\b", " ", text).split()) for text in plain)
    return 2 * (ours & theirs).total() / (ours + theirs).total() if ours or theirs else 1.0


def _answers(name: str, prompts: set[str]) -> dict[str, str]:
    tokenizer = from_pretrained("AutoTokenizer", name, "--reader")
    model = from_pretrained("AutoModelForSeq2SeqLM", name, "--reader")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    answers: dict[str, str] = {}
    ordered = sorted(prompts, key=lambda prompt: (len(tokenizer(prompt).input_ids), prompt))
    for chunk in tqdm([ordered[start : start + 8] for start in range(0, len(ordered), 8)], disable=None):
        tokens = model.generate(
            **tokenizer(chunk, padding=True, return_tensors="pt").to(model.device), max_new_tokens=20
        )
        answers |= dict(zip(chunk, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True))
    return answers


def _prompt(row: dict[str, str]) -> str:
    return f"Read this and answer the question\n\n{row['context']}\n\n{row['text']}"


def main(args: Args) -> None:
    args = check_args(args, "outside_reader")
    runs = [rows[:: args.every] for rows in read_predictions(args.runs, ("context", "answer"))]
    answers = _answers(args.reader, {_prompt(row) for rows in runs for row in rows})
    scores = torch.tensor([[100 * _f1(answers[_prompt(row)], row["answer"]) for row in rows] for rows in runs])
    print(f"F1 of {args.reader} on {scores.shape[1]:,} questions")
    print_leads(args.runs, scores, lambda drawn: drawn.mean(1), args.draws)


if __name__ == "__main__":
    launch(main, Args)
