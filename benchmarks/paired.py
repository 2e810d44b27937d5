"""Comparing finished runs on the same test examples, by paired bootstrap (Koehn, 2004)."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError
from common.files import numbered_lines, parse_json, read_text


def read_predictions(runs: tuple[Path, ...], same: tuple[str, ...]) -> list[list[dict[str, Any]]]:
    """Each run's rows, which must agree in the fields of `same`."""
    if len(runs) < 2:
        raise InputError("Name two or more run folders")
    found, examples = [], []
    for path in (run / "predictions.jsonl" for run in runs):
        rows = [parse_json(line, path, number) for number, line in numbered_lines(read_text(path))]
        if not rows or not all(isinstance(row, dict) and row.keys() >= {*same, "bleu_counts"} for row in rows):
            raise InputError(f"{path}: not the test predictions of the script that this compares")
        found.append(rows)
        examples.append([[row[name] for name in same] for row in rows])
        if examples[-1] != examples[0]:
            raise InputError(f"{path}: its test examples are not those of {runs[0]}")
    return found


def lead_intervals(values: Tensor, score: Callable[[Tensor], Tensor], draws: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each score's lead over the first, with its 95% interval. `score` takes values [runs, examples, ...]."""
    torch.manual_seed(0)
    size, scores = values.shape[1], score(values)
    drawn = torch.stack([score(values[:, torch.randint(size, (size,))]) for _ in range(draws)])
    lows, highs = (drawn - drawn[:, :1]).quantile(drawn.new_tensor([0.025, 0.975]), 0)
    return scores - scores[0], lows, highs


def print_leads(runs: tuple[Path, ...], values: Tensor, score: Callable[[Tensor], Tensor], draws: int) -> None:
    """Each run's score, and its lead over the first. `score` maps values [runs, examples, ...] to [runs]."""
    for run, ours, lead, low, high in zip(runs, score(values), *lead_intervals(values, score, draws), strict=True):
        print(f"{ours:6.2f}  {lead:+.2f} (95%: {low:+.2f} to {high:+.2f})  {run}")
