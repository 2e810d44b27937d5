"""Run folders as a Markdown or LaTeX table, and as learning curves.

    python -m benchmarks.table "Greedy=runs/greedy*" "Others=runs/loo*" --against Greedy --plot curves.svg

Notes on unfinished runs and on mixed settings stand below the table.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

import torch
import tyro
from torch import Tensor

from benchmarks.curves import plot_curves
from benchmarks.paired import lead_intervals
from benchmarks.run_groups import Record, cautions, read_groups
from common.cli import NonNegative, Positive, check_args, launch, refuse_unused
from common.errors import InputError
from common.metrics.bleu import corpus_bleu

_BEFORE = "Before RL"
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
    """add the row "Before RL", from the first row's runs"""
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


_Row = tuple[str, list[Record]]  # "before_rl" or "after_rl", and the finished runs


def _cell(args: Args, row: _Row, column: str) -> str:
    stage, runs = row
    values = [run.scores(stage, args.split).get(column) for run in runs]
    if not (found := [value for value in values if value is not None]) or found != values:
        return ""
    digits = args.digits * any(isinstance(value, float) for value in found)
    return f"{fmean(found):.{digits}f}" + (f" ± {stdev(found):.{digits}f}" if len(found) > 1 else "")


def _lead(args: Args, rows: list[_Row], column: str) -> str:
    """Of the second row over the first. Test examples are resampled, and each row is the mean over its seeds."""
    outputs = [run.predictions(stage) for stage, runs in rows for run in runs]
    if len({str([row["id"] for row in found]) for found in outputs}) > 1:
        return "not paired: other test examples"
    corpus = column in ("bleu", "bleu4") and all("bleu_counts" in found[0] for found in outputs)
    if not all(("bleu_counts" if corpus else column) in row for found in outputs for row in found):
        raise InputError(f"--against: the predictions give no {column} for each example. Put another column first")
    values = torch.tensor([[row["bleu_counts" if corpus else column] for row in found] for found in outputs]).double()

    def score(drawn: Tensor) -> Tensor:
        each = 100 * corpus_bleu(drawn.sum(1)) if corpus else drawn.mean(1)
        return torch.stack([seeds.mean() for seeds in each.split([len(runs) for _, runs in rows])])

    reported = [fmean(run.scores(stage, "test")[column] for run in runs) for stage, runs in rows]
    if not torch.allclose(score(values), values.new_tensor(reported), atol=1e-3):
        raise InputError(f"--against: {column} does not follow from the examples' scores. Put another column first")
    lead, low, high = (f"{x[1]:+.{args.digits}f}" for x in lead_intervals(values, score, args.draws))
    return f"{lead} ({low} to {high})"


def _markdown(cells: list[list[str]], notes: list[str]) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.split()))

    head, *body = ("| " + " | ".join(map(text, row)) + " |" for row in cells)
    return "\n".join([head, "|---" * len(cells[0]) + "|", *body, *(f"\nNote: {text(note)}." for note in notes)])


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


def main(args: Args) -> None:
    args = check_args(args, "table")
    if not args.plot:
        refuse_unused(args, "curve", "axis", because="without --plot")
    if args.against:
        refuse_unused(args, "split", because="with --against, which pairs test examples")
    else:
        refuse_unused(args, "draws", because="without --against")
    groups = read_groups(args.runs)
    rows = {label: ("after_rl", [run for run in runs if run.results]) for label, runs in groups.items()}
    if args.before:
        rows = {_BEFORE: ("before_rl", next(iter(rows.values()))[1])} | rows
    finished = [run for _, runs in rows.values() for run in runs]
    columns = args.columns or tuple(run.results["metric"] for run in finished[:1])
    known = {name for run in finished for name in run.scores("after_rl", args.split)}
    if finished and (unknown := set(columns) - known):
        raise InputError(f"--columns, --split: no run has {min(unknown)} on {args.split}. There are: {sorted(known)}")
    cells = [["", "Seeds", *columns]]
    cells += [[label, str(len(row[1])), *(_cell(args, row, c) for c in columns)] for label, row in rows.items()]
    if args.against:
        if not (base := rows.get(args.against)) or not base[1]:
            raise InputError(f"--against {args.against}: no row with a finished run has that label: {list(rows)}")
        cells[0].append(f"Lead in {columns[0]} (95%)")
        for line, row in zip(cells[1:], rows.values(), strict=True):
            line.append(
                _lead(args, [base, row], columns[0]) if row is not base and _cell(args, row, columns[0]) else ""
            )
    print((_markdown if args.format == "markdown" else _latex)(cells, cautions(groups)))
    if args.plot:
        if not (args.curve or finished):
            raise InputError("--plot: no run is finished, so none names its headline. Give --curve, such as valid/bleu")
        plot_curves(groups, args.curve or f"valid/{finished[0].results['metric']}", args.axis, args.plot)


if __name__ == "__main__":
    launch(main, Args)
