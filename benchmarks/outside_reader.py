"""How well a reader that was never a reward answers the test questions of finished discriminator_rl.py runs.

It gives SQuAD's F1 on whole passages, and each run's lead over the first, by paired bootstrap. That F1 pays for
copying, so the copy rate stands beside it, and so does a cloze: the answer's sentence with "what" in its place.

python -m benchmarks.outside_reader runs/supervised runs/rl --every 4
"""

import re
import string
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor
from tqdm import tqdm

from benchmarks.paired import lead_intervals, read_predictions
from common.cli import Positive, check_args, launch
from common.data.text import RULES, join_words, split_words
from common.hub import from_pretrained, load_model
from common.questions.false_questions import cloze
from common.questions.passages import Passage, read_passage

Rows = list[dict[str, Any]]  # predictions: each has a `context`, an `answer` and the question as `text`
_WINDOW = 40  # the copy rate looks at so many words around the answer, as discriminator_rl.py does by default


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
    bf16: bool = False
    """run the reader in bfloat16"""


def _f1(answer: str, truth: str) -> float:
    plain = (text.lower().translate(str.maketrans("", "", string.punctuation)) for text in (answer, truth))
    ours, theirs = (Counter(re.sub(r"\b(a|an|the)\b", " ", text).split()) for text in plain)
    return 2 * (ours & theirs).total() / (ours + theirs).total() if ours or theirs else 1.0


def _answers(name: str, prompts: set[str], bf16: bool) -> dict[str, str]:
    tokenizer = from_pretrained("AutoTokenizer", name, "--reader")
    dtype = torch.bfloat16 if bf16 else torch.float32
    model = load_model("AutoModelForSeq2SeqLM", name, "--reader", dtype=dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    answers: dict[str, str] = {}
    ordered = sorted(prompts, key=lambda prompt: (len(tokenizer(prompt).input_ids), prompt))
    for chunk in tqdm([ordered[start : start + 8] for start in range(0, len(ordered), 8)], disable=None):
        inputs = tokenizer(chunk, padding=True, return_tensors="pt").to(model.device)
        tokens = model.generate(**inputs, max_new_tokens=20)
        answers |= dict(zip(chunk, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True))
    return answers


def _prompt(row: dict[str, str]) -> str:
    return f"Read this and answer the question\n\n{row['context']}\n\n{row['text']}"


def reader_f1(reader: str, question_sets: list[Rows], bf16: bool = False) -> Tensor:
    """The F1 of the reader's answer to each question, times 100: [sets, questions]."""
    answers = _answers(reader, {_prompt(row) for rows in question_sets for row in rows}, bf16)
    return torch.tensor([[100 * _f1(answers[_prompt(row)], row["answer"]) for row in rows] for rows in question_sets])


def _passage(row: dict[str, Any]) -> Passage:
    return read_passage(row, tokenized=False, with_tags=False, rules=RULES)


def as_clozes(rows: Rows) -> Rows:
    return [row | {"text": join_words(cloze(_passage(row)), False) + "?"} for row in rows]


def copy_rate(rows: Rows) -> float:
    """The share of the questions' words that stand near their answer."""
    copied = total = 0
    for row in rows:
        window = {word.lower() for word in _passage(row).window(_WINDOW).words}
        words = split_words(row["text"].lower(), False, RULES)
        copied += sum(word in window for word in words)
        total += len(words)
    return copied / max(1, total)


def main(args: Args) -> None:
    args = check_args(args, "outside_reader")
    question_sets = [rows[:: args.every] for rows in read_predictions(args.runs, ("context", "answer"))]
    question_sets.append(as_clozes(question_sets[0]))
    names = [*map(str, args.runs), "a cloze"]

    scores = reader_f1(args.reader, question_sets, args.bf16)
    leads, lows, highs = lead_intervals(scores, lambda drawn: drawn.mean(1), args.draws)
    print(f"F1 of {args.reader} on {scores.shape[1]:,} questions")
    for n, name in enumerate(names):
        lead = f"{leads[n]:+.2f} (95%: {lows[n]:+.2f} to {highs[n]:+.2f})"
        print(f"{scores[n].mean():6.2f}  {lead}  copy rate {copy_rate(question_sets[n]):.2f}  {name}")


if __name__ == "__main__":
    launch(main, Args)
