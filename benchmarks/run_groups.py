"""Reading run folders, and sorting them into the rows of a table."""

import glob
import json
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.files import parse_json, parse_json_lines, read_text
from common.run_config import DATA_FLAGS, FREE_FLAGS, flag, sha256

_INCIDENTAL = {"seed", *FREE_FLAGS}
_EVALUATION = {"eval_limit", "eval_beam_size", "max_length", "mask_repeats", "pool_size", "reward_fn", "tokenized"}
_EVALUATION |= {"max_source_length", "message_length", "max_messages", "half", "drawer_attention", "drawer_width"}
_REWARD = ("_gamma", "_alpha", "_model", "repeat_penalty", "truncation_penalty", "epsilon", "span", "log_perplexity")


def _object(path: Path, *fields: str) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict) or not value.keys() >= set(fields):
        raise InputError(f"{path}: not the file that a seqrl run writes")
    return value


def _code_name(config: dict[str, Any]) -> str:
    """A short name that two runs share only if all their code is the same. Early runs recorded only the commit."""
    if "code" not in config:
        return str(config.get("commit"))[:7]
    hashes = {role: [version["sha256"] for version in versions] for role, versions in config["code"].items()}
    return sha256(json.dumps(hashes, sort_keys=True))[:7]


class Record:
    """What a run folder holds. `results` is empty while the run is unfinished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = _object(path / "config.json", "script", "args", "data_fingerprint")
        self.seed = self.config["args"].get("seed")
        self.settings = {name: value for name, value in self.config["args"].items() if name not in _INCIDENTAL}
        self.settings["nproc"] = self.config.get("ranks", 1)
        self.code = _code_name(self.config)
        self.results = {}
        if (path / "results.json").exists():
            self.results = _object(path / "results.json", "metric", "before_rl", "after_rl")
        self.judged = _object(path / "judged.json") if (path / "judged.json").exists() else {}

    def scores(self, stage: str, split: str) -> dict[str, float]:
        """The run's own, and on test also those of `benchmarks.judge`."""
        scores = self.results.get(stage, {}).get(split, {})
        if split == "test" and stage in self.judged:
            return scores | self.judged[stage]["scores"]
        return scores

    def rows(self, name: str) -> list[dict[str, Any]]:
        """The whole lines of a file. A live run may be in the middle of the last."""
        path = self.path / name
        return [row for _, row in parse_json_lines(read_text(path).rpartition("\n")[0], path)]

    def predictions(self, stage: str) -> list[dict[str, Any]]:
        if stage == "before_rl" and not (self.path / "before_rl.jsonl").exists():
            raise InputError(f"{self.path} has no before_rl.jsonl. Evaluate its xe.pt with --rl-epochs 0, as a row")
        return self.rows("predictions.jsonl" if stage == "after_rl" else f"{stage}.jsonl")

    def per_example(self, stage: str, name: str) -> list[Any]:
        """A score's value for each test example that it was measured on. Empty if it has no such values."""
        judged = self.judged.get(stage, {}).get("examples", {})
        if name in judged:
            return judged[name]
        predictions = self.predictions(stage)
        if not all(name in row for row in predictions):
            return []
        return [row[name] for row in predictions]


def _differing(runs: list[Record]) -> list[str]:
    """The settings in which the runs differ. The same data may have had different paths."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    if len({run.config["data_fingerprint"] for run in runs}) == 1:
        names = {name: None for name in names if name not in DATA_FLAGS}
    values = {name: [run.settings[name] for run in runs if name in run.settings] for name in names}
    return [name for name in names if any(value != values[name][0] for value in values[name])]


def _matching_runs(given: str) -> tuple[str, list[Record]]:
    """A folder, a pattern, or LABEL=PATTERN -> the label if there is one, and the runs."""
    label, _, pattern = given.rpartition("=")
    if Path(given).exists():
        label, pattern = "", given
    paths = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))
    runs = [Record(Path(path)) for path in paths if Path(path, "config.json").exists()]
    if not runs:
        raise InputError(f"{pattern}: no run folder is there")
    return label, runs


def read_groups(patterns: tuple[str, ...]) -> dict[str, list[Record]]:
    """Runs by their row's label. Without one given, it is made of the flags in which the rows differ.

    Runs of different code never share a row, even under one label.
    """
    if not patterns:
        raise InputError("Name at least one run folder")
    matches = [_matching_runs(given) for given in patterns]
    unlabelled = [run for label, runs in matches if not label for run in runs]
    names = [name for name in _differing(unlabelled) if name != "exp_name"]

    by_label: dict[str, dict[Path, Record]] = {}
    for label, runs in matches:
        for run in runs:
            flags = [f"{flag(name)} {run.settings[name]}" for name in names if name in run.settings]
            own_label = " ".join([run.settings["exp_name"], *flags])
            by_label.setdefault(label or own_label, {})[run.path.resolve()] = run

    groups: dict[str, list[Record]] = {}
    for label, by_path in by_label.items():
        mixed = len({run.code for run in by_path.values()}) > 1
        for run in by_path.values():
            groups.setdefault(f"{label} (code {run.code})" if mixed else label, []).append(run)
    return groups


def cautions(groups: dict[str, list[Record]]) -> list[str]:
    """What a reader of the table must know."""
    runs = [run for group in groups.values() for run in group]
    finished = [run for run in runs if run.results]
    notes = [f"{run.path} is unfinished, and left out" for run in runs if not run.results]
    for run in finished:
        if any(len(versions) > 1 for versions in run.config.get("code", {}).values()):
            notes.append(f"the code of {run.path} changed while it ran")
        if run.results.get("rl_updates") and not run.results["best_rl_step"]:
            notes.append(f"RL did not help in {run.path}, whose scores are the starting model's")

    kinds = {(bool(run.settings.get("reward_fn")), run.config["data_fingerprint"]) for run in finished}
    if len(kinds) > len({own for own, _ in kinds}):  # with --reward-fn, the fingerprint covers more fields
        notes.append("the runs have different data")
    headlines = {run.results["metric"] for run in finished}
    if len(headlines) > 1:
        notes.append(f"the runs were chosen by different scores: {', '.join(sorted(headlines))}")
    mixed = [name for name in _differing(finished) if name in _EVALUATION or name.endswith(_REWARD)]
    if mixed:
        notes.append(f"the runs were evaluated with different {', '.join(map(flag, mixed))}")

    for label, group in groups.items():
        group = [run for run in group if run.results]
        mixed = [name for name in _differing(group) if name != "init"]
        if mixed:
            notes.append(f"the runs of {label} differ in {', '.join(map(flag, mixed))}")
        if len({run.seed for run in group}) < len(group):
            notes.append(f"the runs of {label} repeat a seed")
    return notes
