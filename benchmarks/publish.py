"""The tables, curves and picture of the README and the docs, made from `benchmarks/results/`.

A page holds a table between `<!-- table: NAME -->` and `<!-- end -->`. `publish` rewrites what stands there.
"""

import re
import textwrap
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import Any

from benchmarks.curves import plot_curves
from benchmarks.preference import tally
from benchmarks.table import cell, lead_cell, markdown
from common.files import read_json, read_text, write_text

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
REWARD = "charts/episodic_return"

TASKS = {
    "flickr8k": "Flickr8k captions",
    "multi30k": "Multi30k translation",
    "staqc": "StaQC code annotation",
    "squad": "SQuAD questions",
    "codraw": "CoDraw",
}
COLUMNS = {  # each score's heading and decimal places. The first is the recipe's main score
    "flickr8k": {"cider_d": ("CIDEr-D", 1), "outside_finds_photo": ("Finds its photo", 3)},
    "multi30k": {"bleu": ("BLEU", 2)},
    "staqc": {
        "judge_mrr": ("MRR under the judge", 3),
        "search_by_input": ("Search by code", 3),
        "search_by_both": ("By code and annotation", 3),
        "outside_perplexity": ("Outside perplexity", 0),
    },
    "squad": {"bleu4": ("BLEU-4", 2), "outside_f1": ("Outside F1", 1), "copy_rate": ("Copy rate", 3)},
    "codraw": {"similarity": ("Crosstalk similarity", 2), "similarity_nearest": ("Nearest-neighbour Drawer", 2)},
}
_TEXT_STATS = {"length": ("Words", 1), "vocabulary": ("Different words", 0), "repetition": ("Repetition", 3)}
STAGES = {
    "before_rl": "Supervised",
    "control": "Supervised, beam search",
    "after_rl": "After RL",
    "people": "People",
    "cloze": "A cloze",
}


def _seeds(name: str) -> dict[str, Any]:
    return read_json(RESULTS / "scores.json")[name]


def _cell(name: str, stage: str, score: str, digits: int) -> str:
    return cell([run["test"].get(stage, {}) for run in _seeds(name).values()], score, digits)


def _recipe(name: str) -> str:
    """A row for each stage, one for each seed's gain, and how they were measured."""
    columns = COLUMNS[name] | _TEXT_STATS
    cells = [["", *(heading for heading, _ in columns.values())]]
    for stage, label in STAGES.items():
        line = [_cell(name, stage, score, digits) for score, (_, digits) in columns.items()]
        if any(line):
            cells.append([label, *line])
    runs = _seeds(name)
    for seed in runs:
        gains = runs[seed]["gains"]
        line = [lead_cell(gains[score], digits) if score in gains else "" for score, (_, digits) in columns.items()]
        cells.append([f"Gain, seed {seed}", *line])

    minutes = [run["minutes"] for run in runs.values()]

    def listed(key: str) -> str:
        return ", ".join(sorted({value for run in runs.values() for value in run[key]}))

    method = (
        f"`python -m benchmarks.reproduce {name}`. Test split, the mean ± standard deviation of {len(runs)} seeds. "
        "A gain is RL's over the last supervised row, with its 95% interval. "
        f"A run took {min(minutes)} to {max(minutes)} minutes on {listed('hardware')}, in {listed('precision')}, "
        f"with torch {listed('torch')}. Commits: {listed('commits')}."
    )
    return f"{markdown(cells)}\n\n{method}"


def _preferences() -> str:
    cells = [["Task", "Outputs that RL changed", "After RL preferred", "Before RL preferred", "Tie", "Sign test, p"]]
    for name, task in TASKS.items():
        path = RESULTS / name / "preference.json"
        if path.exists():
            cells.append([task, *tally(read_json(path))])
    return markdown(cells)


def _headlines() -> str:
    cells = [["Task", "Score", "Supervised", "With beam search", "After RL"]]
    for name, task in TASKS.items():
        score, (heading, digits) = next(iter(COLUMNS[name].items()))
        stages = ["before_rl", "control", "after_rl"]
        if name == "multi30k":  # this recipe always decodes with beam search
            stages = ["", "before_rl", "after_rl"]
        cells.append([task, heading, *(_cell(name, stage, score, digits) for stage in stages)])
    return markdown(cells)


def with_fresh_tables(page: str) -> str:
    def fresh(block: re.Match[str]) -> str:
        name = block[1]
        table = _recipe(name) if name in TASKS else {"headlines": _headlines, "preferences": _preferences}[name]()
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


def publish() -> None:
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        write_text(path, with_fresh_tables(read_text(path)))
    rows = []
    for name, task in TASKS.items():
        logs = read_json(RESULTS / name / "curves.json").values()
        plot_curves({task: logs}, REWARD, "updates", ROOT / f"docs/curves/{name}.svg")
        rows.append([task, *_seeds(name)["1"]["sample"]])
    write_text(ROOT / "docs/before_and_after.svg", before_and_after(rows))
