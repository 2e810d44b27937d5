"""The result tables of the README and the docs, made from the stored runs in `benchmarks/results/`.

A page holds a table between `<!-- table: NAME -->` and `<!-- end -->`. `publish` rewrites what stands there.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.curves import plot_curves
from benchmarks.experiments import EXPERIMENTS
from benchmarks.picture import before_and_after
from benchmarks.preference import sign_test
from benchmarks.run_groups import Record
from benchmarks.table import Row, cell, lead_cell, markdown
from common.files import parse_json, read_text, write_text

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


class _Column(NamedTuple):
    heading: str
    score: str
    digits: int


_LENGTH = _Column("Words", "length", 1)
_VOCABULARY = _Column("Different words", "vocabulary", 0)
_DISTINCT = _Column("Distinct", "distinct", 2)
_REPETITION = _Column("Repetition", "repetition", 3)
_CIDER = _Column("CIDEr-D", "cider_d", 1)
_FINDS_PHOTO = _Column("Finds its photo", "outside_finds_photo", 3)
_BLEU = _Column("BLEU", "bleu", 2)
_JUDGE_MRR = _Column("MRR under the judge", "judge_mrr", 3)
_BLEU4 = _Column("BLEU-4", "bleu4", 2)
_OUTSIDE_F1 = _Column("Outside F1", "outside_f1", 1)
_COPY_RATE = _Column("Copy rate", "copy_rate", 3)
_CROSSTALK = _Column("Crosstalk similarity", "similarity", 2)
_NEAREST = _Column("Nearest-neighbour Drawer", "similarity_nearest", 2)

_RECIPES = {  # an experiment -> its task, and its headline
    "flickr8k": ("Flickr8k captions", _CIDER),
    "multi30k": ("Multi30k translation", _BLEU),
    "staqc": ("StaQC code annotation", _JUDGE_MRR),
    "squad": ("SQuAD questions", _BLEU4),
    "codraw": ("CoDraw", _CROSSTALK),
}
_STAGES = {
    "before_rl": "Supervised",
    "control": "Supervised, beam search",
    "after_rl": "After RL",
    "people": "People",
    "cloze": "A cloze",
}


class _NotStoredError(Exception):
    """A table needs the experiment of this name, and no run of it is stored."""


def _seed_folders(name: str) -> list[Path]:
    return sorted((RESULTS / name).glob("seed*"))


def _runs(name: str) -> list[Record]:
    folders = _seed_folders(name)
    if not folders:
        raise _NotStoredError(name)
    return [Record(folder) for folder in folders]


def published_stage(name: str) -> str:
    """A recipe's table shows its best checkpoint on validation, and a comparison shows the last update."""
    return "after_rl" if name in _RECIPES else "final"


def _stored_recipes() -> dict[str, tuple[str, _Column]]:
    return {name: recipe for name, recipe in _RECIPES.items() if _seed_folders(name)}


def _stored(name: str, file: str) -> Any:
    """A JSON file of the experiment's first seed."""
    path = _runs(name)[0].path / file
    return parse_json(read_text(path), path)


def _start_runs(name: str) -> list[Record]:
    """The run that each stored run of this experiment started from."""
    starts = {run.seed: run for run in _runs(str(EXPERIMENTS[name].start))}
    return [starts[run.seed] for run in _runs(name)]


def _minutes(name: str) -> str:
    """How long a recipe's two parts took together, from the quickest seed to the slowest."""
    totals = []
    for parts in zip(_start_runs(name), _runs(name), strict=True):
        seconds = sum(sum(part.results["seconds"].values()) for part in parts)
        totals.append(round(seconds / 60))
    least, most = min(totals), max(totals)
    return str(least) if least == most else f"{least} to {most}"


def _provenance(runs: list[Record]) -> str:
    def listed(values: list[str]) -> str:
        *others, last = sorted(set(values))
        return f"{', '.join(others)} and {last}" if others else last

    commits = listed(
        [f"`{str(run.config['commit'])[:7]}`{' with edits' if run.config['dirty'] else ''}" for run in runs]
    )
    hardware = listed([run.config["hardware"] for run in runs])
    versions = listed([run.config["versions"]["torch"] for run in runs])
    precision = listed(["bfloat16" if run.config["args"]["bf16"] else "float32" for run in runs])
    return f"From {commits}, on {hardware}, in {precision}, with torch {versions}."


def _seeds(runs: list[Record]) -> str:
    if len(runs) == 1:
        return f"seed {runs[0].seed} alone"
    return f"the mean ± standard deviation of {len(runs)} seeds"


def _stages(name: str, *columns: _Column) -> str:
    """A row for each stage of one experiment that has any of these scores."""
    runs = _runs(name)
    cells = [["", *(column.heading for column in columns)]]
    for stage, label in _STAGES.items():
        scores = [cell(Row(stage, runs), column.score, column.digits) for column in columns]
        if any(scores):
            cells.append([label, *scores])
    return markdown(cells, [])


def _recipe(name: str, *columns: _Column) -> str:
    """`_stages`, then RL's gains with their intervals, and how it was measured."""
    runs = _runs(name)
    cells = [["RL's gain in", "Over", "With its 95% interval, for each seed"]]
    for column in columns:
        for stage, leads in runs[0].results["leads"].items():
            if column.score in leads:
                intervals = [lead_cell(run.results["leads"][stage][column.score], column.digits) for run in runs]
                cells.append([column.heading, _STAGES[stage], "; ".join(intervals)])
    provenance = _provenance(_start_runs(name) + runs)
    method = f"The experiment `{name}`. Test split, {_seeds(runs)}. A run took {_minutes(name)} minutes. {provenance}"
    return "\n\n".join([_stages(name, *columns), markdown(cells, []), method])


def _gain(run: Record, column: _Column) -> str:
    """Only a model that beat its start on validation has predictions, and so an interval."""
    if run.results["best_rl_step"] < run.results["rl_updates"]:
        return "lost on validation"
    return lead_cell(run.results["leads"]["before_rl"][column.score], column.digits)


def _runs_of_shared_seeds(names: list[str]) -> dict[str, list[Record]]:
    """Experiments can be compared only on the seeds that all of them have."""
    runs = {name: _runs(name) for name in names}
    seeds = set.intersection(*({run.seed for run in runs[name]} for name in names))
    if not seeds:
        raise _NotStoredError(" ".join(names))
    return {name: [run for run in runs[name] if run.seed in seeds] for name in names}


def _comparison(groups: dict[str, dict[str, str]], *columns: _Column) -> str:
    """For each group, a row for its start and one for each of its experiments, at their last update."""

    def scores(stage: str, runs: list[Record]) -> list[str]:
        return [cell(Row(stage, runs), column.score, column.digits) for column in columns]

    headline = columns[0]
    headings = [column.heading for column in columns]
    cells = [["", *headings, f"Gain in {headline.heading} (95%)", "Minutes of RL"]]
    runs_of = _runs_of_shared_seeds([name for experiments in groups.values() for name in experiments.values()])
    all_runs = []
    for start, experiments in groups.items():
        by_label = {label: runs_of[name] for label, name in experiments.items()}
        first_runs = next(iter(by_label.values()))
        cells.append([start, *scores("before_rl", first_runs), "", ""])
        for label, runs in by_label.items():
            gains = "; ".join(_gain(run, headline) for run in runs)
            minutes = fmean(run.results["seconds"]["rl"] for run in runs) / 60
            cells.append([f"+ {label}", *scores("final", runs), gains, f"{minutes:.1f}"])
            all_runs += runs

    names = ", ".join(f"`{name}`" for name in runs_of)
    updates = first_runs[0].results["rl_updates"]
    method = [
        f"From the top, the rows with a + are the experiments {names}.",
        f"Test split, {_seeds(first_runs)}, after {updates} updates of RL.",
        _provenance(all_runs),
    ]
    if len({run.config["hardware"] for run in all_runs}) > 1:
        cells = [row[:-1] for row in cells]
        method.append("The minutes are left out, because the rows ran on different hardware.")
    return "\n\n".join([markdown(cells, []), " ".join(method)])


def _codraw_yardsticks() -> str:
    row = Row("after_rl", _runs("codraw"))
    labels = {
        "human": "People, in the live game, with questions and one peek",
        "human_before_peek": "People, before the peek",
        "drawer_b": "The judge, from people's messages",
        "drawer_nearest": "The nearest-neighbour Drawer, from people's messages",
        "no_positions": "Every piece and attribute right, each piece at its usual place",
    }
    return markdown([["", "Similarity"], *([label, cell(row, score, 2)] for score, label in labels.items())], [])


def _squad_audit() -> str:
    means = _stored("squad", "audit.json")["means"]
    cells = [["Questions", *means["gold"]]]
    for kind, scores in means.items():
        cells.append([kind, *(f"{score:.2f}" for score in scores.values())])
    return markdown(cells, [])


def _preference(name: str) -> tuple[Counter[str], float] | None:
    """How often each stage won, and the share of outputs that RL changed, for the first seed if it has been read."""
    if not (_runs(name)[0].path / "preference.json").exists():
        return None
    stored = _stored(name, "preference.json")
    return Counter(stored["winners"].values()), stored["changed"]


def _preferences() -> str:
    cells = [["Task", "Outputs that RL changed", "After RL preferred", "Before RL preferred", "Tie", "Sign test, p"]]
    for name, (task, _) in _stored_recipes().items():
        preference = _preference(name)
        if preference:
            wins, changed = preference
            counts = [str(wins[winner]) for winner in ("after_rl", "before_rl", "tie")]
            p = sign_test(wins["after_rl"], wins["before_rl"])
            cells.append([task, f"{changed:.0%}", *counts, f"{p:.3f}" if p >= 0.001 else "under 0.001"])
    return markdown(cells, [])


def _headlines() -> str:
    cells = [["Task", "Score", "Supervised", "With beam search", "After RL", "Preferred: after, before", "Seeds"]]
    for name, (task, column) in _stored_recipes().items():
        runs = _runs(name)
        scores = {stage: cell(Row(stage, runs), column.score, column.digits) for stage in _STAGES}
        if runs[0].config["args"].get("eval_beam_size", 1) > 1:  # the recipe itself searches, before RL too
            scores |= {"before_rl": "", "control": scores["before_rl"]}
        preference = _preference(name)
        preferred = f"{preference[0]['after_rl']}, {preference[0]['before_rl']}" if preference else ""
        stages = [scores[stage] for stage in ("before_rl", "control", "after_rl")]
        cells.append([task, column.heading, *stages, preferred, str(len(runs))])
    return markdown(cells, [])


_SEARCH = [
    _Column("By the code", "search_by_input", 3),
    _Column("By the code, two retrievers", "search_by_input_twice", 3),
    _Column("By the annotation", "search_by_annotation", 3),
    _Column("By code and annotation", "search_by_both", 3),
]
_LOST = [
    _Column(part.capitalize(), f"lost_{part}", 2)
    for part in ("pieces", "position", "order", "depth", "flip", "pose", "expression")
]
_CAPTION_ESTIMATORS = {
    "Supervised LSTM": {
        "SCST's greedy baseline": "captions_greedy",
        "RLOO": "captions_loo",
        "GRPO's group baseline": "captions_group",
        "RLOO with 2 PPO epochs": "captions_ppo",
    }
}
_BEAM_RL = {
    "Supervised LSTM": {
        "RLOO": "captions_loo",
        "beam RL": "captions_beam",
        "beam RL with a moving average": "captions_beam_average",
    },
    "Supervised transformer": {"RLOO": "captions_transformer", "beam RL": "captions_transformer_beam"},
}
_CAPTIONERS = {
    "show_tell": {"RL": "captions_loo"},
    "transformer": {"RL": "captions_transformer"},
    "meshed": {"RL": "captions_meshed"},
    "review_net": {"RL": "captions_review_net"},
    "fusion": {"RL": "captions_fusion"},
}
_TRANSLATION_ESTIMATORS = {
    "Supervised": {
        "the critic and the other samples": "translation_both",
        "the critic alone": "translation_critic",
        "the other samples alone (RLOO)": "translation_loo",
        "no baseline": "translation_none",
    }
}
_QUESTION_ESTIMATORS = {"Supervised": {"RLOO": "questions_loo", "Xie et al.'s estimator": "questions_xie"}}
_TABLES: dict[str, Callable[[], str]] = {
    "headlines": _headlines,
    "preferences": _preferences,
    "flickr8k": partial(
        _recipe,
        "flickr8k",
        _CIDER,
        _FINDS_PHOTO,
        _LENGTH,
        _VOCABULARY,
        _DISTINCT,
        _REPETITION,
        _Column("Dangling", "dangling", 3),
    ),
    "multi30k": partial(_recipe, "multi30k", _BLEU, _LENGTH, _VOCABULARY, _REPETITION),
    "staqc": partial(
        _recipe,
        "staqc",
        _JUDGE_MRR,
        _Column("CodeNN's BLEU", "codenn_bleu", 1),
        _Column("Outside perplexity", "outside_perplexity", 0),
        _LENGTH,
        _VOCABULARY,
        _DISTINCT,
        _REPETITION,
    ),
    "staqc_search": partial(_stages, "staqc", *_SEARCH),
    "squad": partial(_recipe, "squad", _BLEU4, _OUTSIDE_F1, _COPY_RATE, _LENGTH, _REPETITION),
    "squad_audit": _squad_audit,
    "codraw": partial(
        _recipe,
        "codraw",
        _CROSSTALK,
        _NEAREST,
        _Column("Position error", "position_error", 3),
        _Column("Words in a message", "length", 1),
        _VOCABULARY,
        _REPETITION,
    ),
    "codraw_parts": partial(_stages, "codraw", *_LOST),
    "codraw_yardsticks": _codraw_yardsticks,
    "caption_estimators": partial(_comparison, _CAPTION_ESTIMATORS, _CIDER, _LENGTH, _DISTINCT),
    "beam_rl": partial(_comparison, _BEAM_RL, _CIDER, _LENGTH, _DISTINCT),
    "captioners": partial(_comparison, _CAPTIONERS, _CIDER),
    "translation_estimators": partial(_comparison, _TRANSLATION_ESTIMATORS, _BLEU, _LENGTH, _REPETITION),
    "question_estimators": partial(
        _comparison,
        _QUESTION_ESTIMATORS,
        _Column("Reward", "reward", 2),
        _Column("Answerability", "answerability", 3),
        _BLEU4,
        _COPY_RATE,
        _Column("Perplexity", "perplexity", 1),
    ),
}


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def _table(name: str) -> str:
    try:
        return _TABLES[name]()
    except _NotStoredError as experiment:
        return f"Not measured. `python -m benchmarks.reproduce {experiment}` makes this table."


def with_fresh_tables(page: str) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}{_table(block[2])}\n{block[3]}", page)


def publish() -> None:
    """Rewrite the tables, draw each recipe's mean reward in RL, and draw the README's picture."""
    for path in pages():
        page = read_text(path)
        fresh = with_fresh_tables(page)
        if fresh != page:
            write_text(path, fresh)
            print(f"Rewrote the tables of {path}")
    for name, (task, _) in _stored_recipes().items():
        plot_curves({task: _runs(name)}, "charts/episodic_return", "updates", ROOT / f"docs/curves/{name}.svg")

    rows = []
    for name, (task, _) in _stored_recipes().items():
        changed_outputs = _stored(name, "samples.json")
        if changed_outputs:
            first = changed_outputs[0]
            rows.append((task, first["before_rl"], first["after_rl"]))
    write_text(ROOT / "docs/before_and_after.svg", before_and_after(rows))
