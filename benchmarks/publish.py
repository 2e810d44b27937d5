"""The tables, curves and picture of the README and the docs, made from `benchmarks/results/`.

A page holds a table between `<!-- table: NAME -->` and `<!-- end -->`. `publish` rewrites what stands there.
"""

import re
import textwrap
from html import escape
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.curves import plot_curves
from benchmarks.experiments import EXPERIMENTS
from benchmarks.preference import tally
from benchmarks.table import cell, lead_cell, markdown
from common.files import read_json, read_text, write_text

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"


def stored_seeds(name: str) -> dict[str, Any]:
    """What `benchmarks.reproduce` has stored for the experiment, by seed."""
    path = RESULTS / f"{name}.json"
    return read_json(path) if path.exists() else {}


def _row(name: str, label: str) -> dict[str, Any]:
    """A row's stored values, by seed. Empty if the row has not been run."""
    return {seed: stored["rows"][label] for seed, stored in stored_seeds(name).items() if label in stored["rows"]}


def _cell(name: str, label: str, score: str, part: str = "test") -> str:
    _, digits = EXPERIMENTS[name].columns[score]
    return cell([row.get(part, {}) for row in _row(name, label).values()], score, digits)


def _verdict(row: dict[str, Any]) -> str:
    """The blind reader's count of pairs: the method's wins, its losses and the ties."""
    if not row.get("preference"):
        return ""
    _, wins, losses, ties, p = tally(row["preference"])
    return f"{wins} : {losses} : {ties} (p {p})"


def _note(name: str) -> str:
    seeds = stored_seeds(name)
    flag = " --bf16" if any(stored["bf16"] for stored in seeds.values()) else ""
    spread = "one seed" if len(seeds) == 1 else f"the mean ± standard deviation of {len(seeds)} seeds"
    gain = "A gain is over the best control in its column, with a 95% interval."
    return f"`python -m benchmarks.reproduce {name}{flag}`. Test split, {spread}. {gain}"


def _headline_table(name: str) -> list[list[str]]:
    """A row for each control and method, and then one for each seed's gain."""
    experiment = EXPERIMENTS[name]
    cells = [["", *(heading for heading, _ in experiment.columns.values())]]
    for label in experiment.rows:
        if _row(name, label):
            cells.append([label, *(_cell(name, label, score) for score in experiment.columns)])
    for label in experiment.methods:
        for seed, row in _row(name, label).items():
            line = []
            for score, (_, digits) in experiment.columns.items():
                line.append(lead_cell(row["gains"][score], digits) if score in row["gains"] else "")
            cells.append([f"Gain of {label}, seed {seed}", *line])
    return cells


def _rates(row: dict[str, Any]) -> str:
    """The learning rate that validated best, and in brackets the others that were tried."""
    scores = row.get("validation", {})
    if not scores:
        return ""
    best = max(scores, key=scores.get)
    others = ", ".join(rate for rate in scores if rate != best)
    return f"{best} ({others})" if others else best


def _comparison_table(name: str) -> list[list[str]]:
    """A row for each control and method. Its gains, learning rate and verdict are those of the first seed."""
    experiment = EXPERIMENTS[name]
    cells = []
    for label in experiment.rows:
        row = next(iter(_row(name, label).values()))
        line = {"": label, "Rate (also tried)": _rates(row)}
        for score, (heading, digits) in experiment.columns.items():
            for control in experiment.own_controls:
                line[f"{heading}, {control.lower()}"] = _cell(name, label, score, control)
            line[heading] = _cell(name, label, score)
            if score in experiment.gains:
                line[f"Gain in {heading}"] = lead_cell(row["gains"][score], digits) if "gains" in row else ""
                line[f"{heading}, last"] = _cell(name, label, score, "last")
        line["Best update (of)"] = "{best:,} ({all:,})".format(**row["updates"]) if "updates" in row else ""
        line["Minutes of RL"] = str(row.get("rl_minutes", ""))
        line["Blind reader"] = _verdict(row)
        cells.append(line)
    headings = [heading for heading in cells[0] if any(line[heading] for line in cells)]
    return [headings, *([line[heading] for heading in headings] for line in cells)]


def _best_control(name: str, labels: list[str], score: str) -> str:
    rows = {label: _row(name, label).values() for label in labels}
    means = {label: fmean(row["test"][score] for row in seeds) for label, seeds in rows.items() if seeds}
    if not means:
        return "not run"
    best = max(means, key=means.__getitem__)
    return f"{_cell(name, best, score)}, {best.lower()}"


def _readme_table() -> list[list[str]]:
    cells = [["Task", "Score", "Seeds", "Supervised", "Best control", "RL", "Blind reader: RL wins : loses : ties"]]
    for name, experiment in EXPERIMENTS.items():
        if not experiment.is_headline:
            continue
        score, (heading, _) = next(iter(experiment.columns.items()))
        supervised, *others = experiment.controls
        method = list(experiment.methods)[-1]
        scores = [_cell(name, supervised, score), _best_control(name, others, score), _cell(name, method, score)]
        seeds = _row(name, method)
        read_seeds = [row for row in seeds.values() if row.get("preference")]
        verdict = ""
        if read_seeds:
            verdict = f"{_verdict(read_seeds[0])} against {experiment.reader_against.lower()}"
        cells.append([experiment.title, heading, str(len(seeds)), *scores, verdict])
    return cells


def with_fresh_tables(page: str) -> str:
    def fresh(block: re.Match[str]) -> str:
        name = block[1]
        if name == "headlines":
            table = markdown(_readme_table())
        else:
            cells = _headline_table(name) if EXPERIMENTS[name].is_headline else _comparison_table(name)
            table = f"{markdown(cells)}\n\n{_note(name)}"
        return f"<!-- table: {name} -->\n{table}\n<!-- end -->"

    return re.sub(r"(?s)<!-- table: (\w+) -->.*?<!-- end -->", fresh, page)


def before_and_after(rows: list[list[str]]) -> str:
    """An SVG table from rows of a task, its output before RL, and its output after."""
    body = ""
    y = 0
    for row in [["", "Before RL", "After RL"], *rows]:
        cells = [textwrap.wrap(text.replace("\n", " | "), 46, max_lines=4, placeholder=" …") for text in row]
        for lines in zip_longest(*cells, fillvalue=""):
            y += 19
            for x, line in zip((16, 210, 570), lines, strict=False):
                body += f'<text x="{x}" y="{y}">{escape(line)}</text>\n'
        y += 10
        body += f'<line x1="0" x2="930" y1="{y}" y2="{y}" stroke="#ddd"/>\n'
    return f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 930 {y + 1}" width="930">
<style>text{{font-size:14px;font-family:sans-serif;fill:#222}} [x="16"],[y="19"]{{font-weight:bold}}</style>
<rect width="100%" height="100%" fill="white"/>
{body}</svg>
"""


def _plot(name: str) -> None:
    """A line for each method and seed."""
    experiment = EXPERIMENTS[name]
    logs = {}
    for label in experiment.methods:
        logs[label] = [
            [{"phase": "rl", "global_step": update, experiment.curve: value} for update, value in row["curve"]]
            for row in _row(name, label).values()
        ]
    plot_curves(logs, experiment.curve, "updates", ROOT / f"docs/curves/{name}.svg")


def publish() -> None:
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        write_text(path, with_fresh_tables(read_text(path)))
    samples = []
    for name, experiment in EXPERIMENTS.items():
        if experiment.curve:
            _plot(name)
        if experiment.is_headline:
            first_seed = next(iter(_row(name, list(experiment.methods)[-1]).values()))
            samples.append([experiment.title, *first_seed["sample"]])
    write_text(ROOT / "docs/before_and_after.svg", before_and_after(samples))
