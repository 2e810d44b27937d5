"""Run folders as a Markdown or LaTeX table, and as learning curves.

    python -m benchmarks.table "Greedy=runs/greedy*" "Others=runs/loo*" --against Greedy --plot curves.svg

A run's scores are those of its best.pt. The columns that end in "last" are for its weights at the end of RL.
Notes on unfinished runs and on mixed settings stand below the table.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

import torch
import tyro

from benchmarks.curves import plot_curves
from benchmarks.run_groups import Record, read_groups, table_notes
from common.cli import NonNegative, Positive, launch
from common.errors import InputError
from common.evaluation import one_line
from common.metrics.bleu import corpus_bleu

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$", "-": "-{}"}
_LATEX |= {sign: f"${sign}$" for sign in "<>|"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}
_LATEX |= {"[": "{[}", "*": "{*}"}

Row = list[tuple[Record, str]]  # finished runs, each with a stage such as "before_rl" or "after_rl"


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[str, ...]] = ()
    """LABEL=PATTERN makes one row of the matching folders; other folders share a row if they differ only in the seed"""
    columns: tuple[str, ...] = ()
    """the scores to show, by their names in results.json (default: the score that picked best.pt)"""
    split: str = "test"
    """the split whose scores are shown"""
    before: bool = False
    """add the row "Before RL" from the first row's runs, and "Beam search" or "Template" if they have that control"""
    against: str | None = None
    """the label of a baseline row: show by how much each other row beats it in the first score, with a 95% interval"""
    draws: Positive[int] = 2000
    """how often the paired bootstrap of --against resamples the test split"""
    digits: NonNegative[int] = 2
    """decimal places"""
    format: Literal["markdown", "latex"] = "markdown"
    """the table's format; the LaTeX needs the booktabs package"""
    plot: str | None = None
    """also draw a curve for each run into this .svg, .pdf or .png"""
    curve: str | None = None
    """what to plot, by its name in metrics.jsonl (default: the validation score that picked best.pt)"""
    axis: Literal["updates", "seconds"] = "updates"
    """the plot's x-axis"""


def cell(scores: list[dict[str, float]], column: str, digits: int) -> str:
    """The mean over the runs, and the standard deviation if there are several. Blank if any run lacks the score."""
    values = [found[column] for found in scores if column in found]
    if not values or len(values) < len(scores):
        return ""
    if isinstance(sum(values), int):
        digits = 0
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{spread}"


def lead(base: Row, row: Row, column: str, draws: int = 2000) -> list[float]:
    """The row's test score minus the base's, and the ends of its 95% interval. Empty if their examples differ.

    It is Koehn's (2004) paired bootstrap: test examples are resampled, and each row is the mean over its seeds.
    """
    both = base + row
    ids = {str(run.per_example(stage, "id")) for run, stage in both}

    # Corpus BLEU follows from the examples' n-gram counts, and any other score is a mean.
    is_corpus = column in ("bleu", "bleu4") and all(run.per_example(stage, "bleu_counts") for run, stage in both)
    per_example = [run.per_example(stage, "bleu_counts" if is_corpus else column) for run, stage in both]
    size, *other_sizes = set(map(len, per_example))
    if len(ids) > 1 or other_sizes:
        return []
    values = torch.tensor(per_example).double()  # [runs, examples, ...]

    def difference(scores: list[float]) -> float:
        return fmean(scores[len(base) :]) - fmean(scores[: len(base)])

    def lead_on(drawn: torch.Tensor) -> float:
        scores = 100 * corpus_bleu(drawn.sum(1)) if is_corpus else drawn.mean(1)
        return difference(scores.tolist())

    reported = difference([run.scores(stage).get(column, 0) for run, stage in both])
    if not abs(lead_on(values) - reported) < 1e-3:
        raise InputError(f"--against: {column} does not follow from the examples' scores. Put another column first")
    torch.manual_seed(0)
    leads = [lead_on(values[:, torch.randint(size, (size,))]) for _ in range(draws)]
    ends = torch.tensor(leads).quantile(torch.tensor([0.025, 0.975]))
    return [reported, *ends.tolist()]


def lead_cell(interval: list[float], digits: int) -> str:
    if not interval:
        return "not paired: other test examples"
    middle, low, high = interval
    return f"{middle:+.{digits}f} ({low:+.{digits}f} to {high:+.{digits}f})"


def markdown(cells: list[list[str]], *notes: str) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(cell))

    head, *body = (f"| {' | '.join(map(text, row))} |" for row in cells)
    rule = "|---" * len(cells[0]) + "|"
    return "\n".join([head, rule, *body, *(f"\nNote: {text(note)}." for note in notes)])


def _latex(cells: list[list[str]], *notes: str) -> str:
    def text(cell: str) -> str:
        return one_line(cell).translate(str.maketrans(_LATEX))

    head, *body = (" & ".join(map(text, row)) + r" \\" for row in cells)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}"
    lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    lines += [rf"\par Note: {text(note)}." for note in notes]
    return "\n".join(lines)


def main(args: Args) -> None:
    if not args.runs:
        raise InputError("Name at least one run folder")
    if args.against and args.split != "test":
        raise InputError(f"--split {args.split}: --against pairs test examples. Give one of the two")
    groups = read_groups(args.runs)
    finished = [run for runs in groups.values() for run in runs if run.results]
    headline = [run.results["metric"] for run in finished[:1]]
    columns = args.columns or headline
    known = {name for run in finished for name in run.scores("after_rl", args.split)}
    if finished and (unknown := set(columns) - known):
        raise InputError(f"--columns, --split: no run has {min(unknown)} on {args.split}. There are: {sorted(known)}")

    rows: dict[str, Row] = {}
    for label, runs in groups.items():
        if args.before and not rows:
            rows["Before RL"] = [(run, "before_rl") for run in runs if run.results]
            if controls := [(run, "control") for run in runs if "control" in run.results]:
                rows["Beam search"] = controls
            if templates := [(run, "template") for run in runs if "template" in run.judged]:
                rows["Template"] = templates
        rows[label] = [(run, "after_rl") for run in runs if run.results]

    cells = [["", "Seeds", *columns]]
    base = rows.get(args.against or "")
    if args.against:
        if not base:
            raise InputError(f"--against {args.against}: no row with a finished run has that label: {list(rows)}")
        cells[0].append(f"Lead in {columns[0]} (95%)")

    # If RL never beat its start, best.pt holds that start, and only the last weights show what RL did.
    known_at_last = {name for run in finished for name in run.scores("final", args.split)}
    last_columns = [column for column in columns if column in known_at_last]
    cells[0] += [f"{column}, last" for column in last_columns]

    for label, row in rows.items():
        scores = [run.scores(stage, args.split) for run, stage in row]
        line = [cell(scores, column, args.digits) for column in columns]
        if base:
            has_lead = row is not base and line[0]
            line.append(lead_cell(lead(base, row, columns[0], args.draws), args.digits) if has_lead else "")
        last_scores = [run.scores("final", args.split) for run, stage in row if stage == "after_rl"]
        line += [cell(last_scores, column, args.digits) for column in last_columns]
        cells.append([label, str(len(row)), *line])
    render = markdown if args.format == "markdown" else _latex
    print(render(cells, *table_notes(groups)))

    if args.plot:
        if not (args.curve or headline):
            raise InputError("--plot: no run is finished, so --curve has no default. Give one, such as valid/bleu")
        logs = {label: [run.rows("metrics") for run in runs] for label, runs in groups.items()}
        plot_curves(logs, args.curve or f"valid/{headline[0]}", args.axis, Path(args.plot))


if __name__ == "__main__":
    launch(main, Args)
