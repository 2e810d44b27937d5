"""Reading run folders, and sorting them into the rows of a table."""

import glob
from pathlib import Path
from typing import Any

from common.cli import flag
from common.errors import InputError
from common.files import parse_json, parse_json_lines, read_text

_INCIDENTAL = {"seed", "run_dir", "cuda", "compile", "track", "wandb_project_name", "wandb_entity", "keep_checkpoints"}
_EVALUATION = {"eval_limit", "eval_beam_size", "max_length", "mask_repeats", "pool_size", "reward_fn", "tokenized"}
_EVALUATION |= {"max_source_length", "message_length", "max_messages", "half", "drawer_attention", "drawer_width"}
_REWARD = ("_gamma", "_alpha", "_model", "repeat_penalty", "truncation_penalty", "epsilon", "span", "log_perplexity")


def _object(path: Path, *fields: str) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict) or not value.keys() >= set(fields):
        raise InputError(f"{path}: not the file that a seqrl run writes")
    return value


class Record:
    """What a run folder holds. `results` is empty while the run is unfinished."""

    def __init__(self, path: Path) -> None:
        self.path, self.config = path, _object(path / "config.json", "script", "args", "data_fingerprint")
        self.seed, finished = self.config["args"].get("seed"), (path / "results.json").exists()
        self.settings = {name: x for name, x in self.config["args"].items() if name not in _INCIDENTAL}
        self.settings["nproc"] = self.config.get("ranks", 1)
        self.results = _object(path / "results.json", "metric", "before_rl", "after_rl") if finished else {}

    def scores(self, stage: str, split: str) -> dict[str, float]:
        return self.results[stage].get(split, {})

    def rows(self, name: str) -> list[dict[str, Any]]:
        """The whole lines of a file. A live run may be in the middle of the last."""
        path = self.path / name
        return [row for _, row in parse_json_lines(read_text(path).rpartition("\n")[0], path)]

    def predictions(self, stage: str) -> list[dict[str, Any]]:
        if stage == "before_rl" and not (self.path / "before_rl.jsonl").exists():
            raise InputError(f"{self.path} has no before_rl.jsonl. Evaluate its xe.pt with --rl-epochs 0, as a row")
        return self.rows("before_rl.jsonl" if stage == "before_rl" else "predictions.jsonl")


def _differing(runs: list[Record]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return [name for name in names if len({str(run.settings[name]) for run in runs if name in run.settings}) > 1]


def read_groups(patterns: tuple[str, ...]) -> dict[str, list[Record]]:
    """Runs by their row's label. Without one given, it is made of the flags in which the rows differ."""
    labelled: list[tuple[str, Record]] = []
    for given in patterns:
        label, _, pattern = ("", "", given) if Path(given).exists() else given.rpartition("=")
        paths = [Path(p) for p in ([pattern] if Path(pattern).exists() else sorted(glob.glob(pattern)))]
        if not (runs := [Record(path) for path in paths if (path / "config.json").exists()]):
            raise InputError(f"{pattern}: no run folder is there")
        labelled += [(label, run) for run in runs]
    if not labelled:
        raise InputError("Name at least one run folder")
    names = [name for name in _differing([run for label, run in labelled if not label]) if name != "exp_name"]
    groups: dict[str, dict[Path, Record]] = {}
    for label, run in labelled:
        flags = (f"{flag(name)} {run.settings[name]}" for name in names if name in run.settings)
        groups.setdefault(label or " ".join([run.settings["exp_name"], *flags]), {})[run.path.resolve()] = run
    return {label: list(runs.values()) for label, runs in groups.items()}


def cautions(groups: dict[str, list[Record]]) -> list[str]:
    """What a reader of the table must know."""
    runs = [run for group in groups.values() for run in group]
    notes = [f"{run.path} is unfinished, and left out" for run in runs if not run.results]
    finished = [run for run in runs if run.results]
    kinds = {(bool(run.settings.get("reward_fn")), run.config["data_fingerprint"]) for run in finished}
    if len(kinds) > len({own for own, _ in kinds}):  # with --reward-fn, the fingerprint covers more fields
        notes.append("the runs have different data")
    if len(headlines := {run.results["metric"] for run in finished}) > 1:
        notes.append(f"the runs were chosen by different scores: {', '.join(sorted(headlines))}")
    if mixed := [name for name in _differing(finished) if name in _EVALUATION or name.endswith(_REWARD)]:
        notes.append(f"the runs were evaluated with different {', '.join(map(flag, mixed))}")
    for label, group in groups.items():
        group = [run for run in group if run.results]
        if mixed := [name for name in _differing(group) if name != "init"]:
            notes.append(f"the runs of {label} differ in {', '.join(map(flag, mixed))}")
        if len({run.seed for run in group}) < len(group):
            notes.append(f"the runs of {label} repeat a seed")
    return notes
