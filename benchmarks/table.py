"""Run folders as a Markdown or LaTeX table, and as learning curves.

    python -m benchmarks.table "Greedy=runs/greedy*" "Others=runs/loo*" --against Greedy --plot curves.svg

Notes on unfinished runs and on mixed settings stand below the table.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import torch
import tyro
from torch import Tensor

from benchmarks.curves import plot_curves
from benchmarks.paired import lead_intervals
from benchmarks.run_groups import Record, cautions, read_groups
from common.cli import NonNegative, Positive, check_args, launch
from common.errors import InputError
from common.metrics.bleu import corpus_bleu

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "-": "-{}"}
_LATEX |= {sign: f"${sign}$" for sign in "<>|"} | {sign: f"\\{sign}" for sign in "&%$#_{}"} | {"[": "{[}", "*": "{*}"}


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[str, ...]]
    """LABEL=PATTERN makes one row of the matching folders; other folders share a row if they differ only in the seed"""
    columns: tuple[str, ...] = ()
    """scores from results.json; without it, the headline"""
    split: str = "test"
    """the split that they are from"""
    before: bool = False
    """add the row "Before RL" from the first row's runs, and "Beam search" if they have that control"""
    against: str | None = None
    """a row's label: give the others' lead over it in the first column, with a paired bootstrap's 95% interval"""
    draws: Positive[int] = 2000
    """resamplings of the test split"""
    digits: NonNegative[int] = 2
    """decimal places"""
    format: Literal["markdown", "latex"] = "markdown"
    """LaTeX needs the booktabs package"""
    plot: Path | None = None
    """also draw a curve for each run into this .svg, .pdf or .png"""
    curve: str | None = None
    """its name in metrics.jsonl; without it, the headline on validation"""
    axis: Literal["updates", "seconds"] = "updates"
    """what it runs against"""


class Row(NamedTuple):
    stage: str  # such as "before_rl" or "after_rl"
    runs: list[Record]  # finished ones


def cell(row: Row, column: str, digits: int, split: str = "test") -> str:
    """The mean over the runs, and the standard deviation if there are several. Blank if any run lacks the score."""
    scores = [run.scores(row.stage, split) for run in row.runs]
    if not scores or any(column not in found for found in scores):
        return ""
    values = [found[column] for found in scores]
    if all(isinstance(value, int) for value in values):
        digits = 0
    text = f"{fmean(values):.{digits}f}"
    if len(values) > 1:
        text += f" ± {stdev(values):.{digits}f}"
    return text


def lead(base: Row, row: Row, column: str, draws: int = 2000) -> list[float] | None:
    """The row's lead over the base on test, and the ends of its 95% interval. None if their examples differ.

    Test examples are resampled, and each row is the mean over its seeds.
    """
    rows = [base, row]
    stages = [(stage, run) for stage, runs in rows for run in runs]
    if len({str([example["id"] for example in run.predictions(stage)]) for stage, run in stages}) > 1:
        return None

    # Corpus BLEU follows from the examples' n-gram counts, and any other score is a mean.
    is_corpus = column in ("bleu", "bleu4") and all(run.per_example(stage, "bleu_counts") for stage, run in stages)
    per_example = [run.per_example(stage, "bleu_counts" if is_corpus else column) for stage, run in stages]
    if not all(per_example):
        raise InputError(f"--against: the predictions give no {column} for each example. Put another column first")
    if len(set(map(len, per_example))) > 1:
        return None
    values = torch.tensor(per_example).double()

    def score(drawn: Tensor) -> Tensor:
        each_run = 100 * corpus_bleu(drawn.sum(1)) if is_corpus else drawn.mean(1)
        return torch.stack([seeds.mean() for seeds in each_run.split([len(base.runs), len(row.runs)])])

    reported = [fmean(run.scores(stage, "test")[column] for run in runs) for stage, runs in rows]
    if not torch.allclose(score(values), values.new_tensor(reported), atol=1e-3):
        raise InputError(f"--against: {column} does not follow from the examples' scores. Put another column first")
    return [both[1].item() for both in lead_intervals(values, score, draws)]


def lead_cell(interval: list[float] | None, digits: int) -> str:
    if interval is None:
        return "not paired: other test examples"
    middle, low, high = (f"{value:+.{digits}f}" for value in interval)
    return f"{middle} ({low} to {high})"


def markdown(cells: list[list[str]], notes: list[str]) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.split()))

    head, *body = ("| " + " | ".join(map(text, row)) + " |" for row in cells)
    rule = "|---" * len(cells[0]) + "|"
    return "\n".join([head, rule, *body, *(f"\nNote: {text(note)}." for note in notes)])


def _latex(cells: list[list[str]], notes: list[str]) -> str:
    def text(cell: str) -> str:
        return "".join(_LATEX.get(sign, sign) for sign in " ".join(cell.split()))

    head, *body = (" & ".join(map(text, row)) + r" \\" for row in cells)
    table = [
        rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
        r"\toprule",
        head,
        r"\midrule",
        *body,
        r"\bottomrule",
    ]
    return "\n".join([*table, r"\end{tabular}", *(rf"\par Note: {text(note)}." for note in notes)])


def _rows(args: Args, groups: dict[str, list[Record]]) -> dict[str, Row]:
    rows = {label: Row("after_rl", [run for run in runs if run.results]) for label, runs in groups.items()}
    if not args.before:
        return rows
    first = next(iter(rows.values())).runs
    controls = {"Before RL": Row("before_rl", first)}
    if first and all("control" in run.results for run in first):
        controls["Beam search"] = Row("control", first)
    return controls | rows


def _columns(args: Args, finished: list[Record]) -> tuple[str, ...]:
    if not finished:
        return args.columns
    columns = args.columns or (finished[0].results["metric"],)
    known = {name for run in finished for name in run.scores("after_rl", args.split)}
    unknown = set(columns) - known
    if unknown:
        raise InputError(f"--columns, --split: no run has {min(unknown)} on {args.split}. There are: {sorted(known)}")
    return columns


def _lead_column(args: Args, rows: dict[str, Row], columns: tuple[str, ...]) -> list[str]:
    """Its heading, and then a cell for each row."""
    base = rows.get(str(args.against))
    if not base or not base.runs:
        raise InputError(f"--against {args.against}: no row with a finished run has that label: {list(rows)}")
    column = columns[0]
    cells = [f"Lead in {column} (95%)"]
    for row in rows.values():
        if row is base or not cell(row, column, args.digits):
            cells.append("")
        else:
            cells.append(lead_cell(lead(base, row, column, args.draws), args.digits))
    return cells


def main(args: Args) -> None:
    args = check_args(args, "table")
    if args.against and args.split != "test":
        raise InputError(f"--split {args.split}: --against pairs test examples. Give one of the two")
    groups = read_groups(args.runs)
    rows = _rows(args, groups)
    finished = [run for row in rows.values() for run in row.runs]
    columns = _columns(args, finished)

    cells = [["", "Seeds", *columns]]
    for label, row in rows.items():
        scores = [cell(row, column, args.digits, args.split) for column in columns]
        cells.append([label, str(len(row.runs)), *scores])
    if args.against:
        for line, text in zip(cells, _lead_column(args, rows, columns), strict=True):
            line.append(text)
    render = markdown if args.format == "markdown" else _latex
    print(render(cells, cautions(groups)))

    if args.plot:
        if not (args.curve or finished):
            raise InputError("--plot: no run is finished, so none names its headline. Give --curve, such as valid/bleu")
        curve = args.curve or f"valid/{finished[0].results['metric']}"
        plot_curves(groups, curve, args.axis, args.plot)


if __name__ == "__main__":
    launch(main, Args)
