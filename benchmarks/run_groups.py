"""Reading run folders, and sorting them into the rows of a table."""

import glob
import hashlib
import re
from pathlib import Path
from typing import Any

from common.cli import flag
from common.data.batches import Example
from common.data.reader import Reader
from common.errors import InputError
from common.files import parse_json_lines, read_json, read_text, write_json
from common.migration import upgrade_config

# Flags that do not change a run's results, and flags that only say where its data is.
_NO_EFFECT = {"run_dir", "cuda", "compile", "micro_batch_size", "slice_size", "chunk_size", "keep_checkpoints"}
_NO_EFFECT |= {"track", "wandb_project_name", "wandb_entity", "export_merged", "clip_art"}
_DATA_PATHS = {"data", "features", "photos", "eval_files"}

# Flags that change what a score means, and the suffixes of the flags that change the reward.
_EVALUATION = {"eval_limit", "eval_beam_size", "max_length", "mask_repeats", "pool_size", "reward_fn", "tokenized"}
_EVALUATION |= {"max_source_length", "message_length", "max_messages", "half", "drawer_attention", "drawer_width"}
_REWARD = ("_gamma", "_alpha", "_model", "repeat_penalty", "truncation_penalty", "epsilon", "span", "log_perplexity")


class Record:
    """What a run folder holds. `results` is empty while the run is unfinished."""

    def __init__(self, folder: str | Path) -> None:
        self.path = Path(folder)
        self.config = self._read("config.json", "args", "data_fingerprint")
        if not self.config:
            raise InputError(f"{folder}: no run folder is there")
        upgrade_config(self.config)
        self.results = self._read("results.json", "metric", "after_rl")
        self.judged = self._read("judged.json")
        self.args = self.config["args"] | {"nproc": self.config.get("ranks", 1)}
        self.fingerprint = self.config["data_fingerprint"]

        # Depending on the release, config.json identifies the code by a hash, by a list of each file's versions with
        # the update `from_step` at which each came into use, or only by the commit.
        code = self.config.get("code") or self.config.get("commit")
        later_copies = sorted(file.name for file in self.path.glob("code/*_from_[0-9]*.py"))
        self.edited = later_copies or re.search("'from_step': [1-9]", str(code))
        self.code = hashlib.sha256(f"{code} {later_copies}".encode()).hexdigest()[:7]

    def _read(self, name: str, *keys: str) -> Any:
        path = self.path / name
        if not path.exists():
            return {}
        value = read_json(path)
        if not isinstance(value, dict) or keys - value.keys():
            raise InputError(f"{path}: not the file that a seqrl run writes")
        return value

    def scores(self, stage: str, split: str = "test") -> dict[str, float]:
        """The scores in results.json. For the test split, also those in judged.json."""
        scores = self.results.get(stage, {}).get(split, {})
        if split == "test" and stage in self.judged:
            return scores | self.judged[stage]["scores"]
        return scores

    def add_judged(self, stages: dict[str, Any]) -> None:
        """Add to judged.json. Each stage has its `scores`, and under `examples` any lists with a value per example."""
        for stage, parts in stages.items():
            for part, values in parts.items():
                self.judged.setdefault(stage, {}).setdefault(part, {}).update(values)
        write_json(self.path / "judged.json", self.judged)

    def rows(self, name: str) -> list[Any]:
        """The rows of NAME.jsonl. The name of a stage, such as "after_rl", gives that stage's test predictions.

        A run that is still going may have no metrics.jsonl yet, or may be in the middle of its last line.
        """
        path = self.path / f"{name.replace('after_rl', 'predictions')}.jsonl"
        if name == "metrics" and not path.exists():
            return []
        whole_lines = read_text(path).rpartition("\n")[0]
        return [row for _, row in parse_json_lines(whole_lines, path)]

    def per_example(self, stage: str, name: str) -> list[Any]:
        """A score's value for each test example that it was measured on. Empty if it has no such values."""
        judged = self.judged.get(stage, {}).get("examples", {})
        return judged.get(name) or [row[name] for row in self.rows(stage) if name in row]

    def examples(self, reader: type[Reader], rows: list[Any]) -> list[Example]:
        """The example of each prediction in `rows`, read from the run's --data with the task's `reader`."""
        if not self.args["data"]:
            raise InputError(f"{self.path}: a run of the toy task has no data on disk")
        path = Path(self.config.get("cwd", "."), self.args["data"])
        splits = reader(self.args.get("fields", ())).read_splits(path)
        by_id = {example["id"]: example for example in splits.get("test") or splits["train"]}
        try:
            return [by_id[row["id"]] for row in rows]
        except KeyError as error:
            raise InputError(f"{path}: it lacks the run's test example {error}") from error


def finished_run(folder: str | Path) -> Record:
    run = Record(folder)
    if not run.results:
        raise InputError(f"{run.path} is unfinished. Resume it first")
    return run


Groups = dict[str, list[Record]]  # by their row's label


def _differing(runs: list[Record], *ignored: str) -> list[str]:
    """The flags in which the runs differ, other than the seed. The same data may have had different paths."""
    left_out = {"seed", *ignored, *_NO_EFFECT}
    if len({run.fingerprint for run in runs}) == 1:
        left_out |= _DATA_PATHS
    first: dict[str, Any] = {}
    names = set()
    for run in runs:
        for name, value in run.args.items():
            if first.setdefault(name, value) != value:
                names.add(name)
    return sorted(names - left_out)


def read_groups(patterns: tuple[str, ...]) -> Groups:
    """Each argument is a folder, a pattern or LABEL=PATTERN. Runs without a label are named by their flags."""
    found = {}
    for given in patterns:
        label, _, pattern = given.rpartition("=")
        if Path(given).exists():
            label, pattern = "", given
        folders = [folder for folder in glob.glob(pattern) if Path(folder, "config.json").exists()]
        for folder in sorted(folders) or [pattern]:
            found[label, Path(folder).resolve()] = Record(folder)
    names = _differing([run for (label, _), run in found.items() if not label], "exp_name")

    labelled = []
    for (label, _), run in found.items():
        flags = [f" {flag(name)} {run.args[name]}" for name in names if name in run.args]
        labelled.append((label or run.args["exp_name"] + "".join(flags), run))

    # Runs of different code never share a row, even under one label.
    groups: Groups = {}
    for label, run in labelled:
        mixed = any(its_label == label and other.code != run.code for its_label, other in labelled)
        groups.setdefault(f"{label} (code {run.code})" if mixed else label, []).append(run)
    return groups


def table_notes(groups: Groups) -> list[str]:
    """Warnings to print below the table, such as that its runs differ in their settings."""
    notes = []
    finished = []
    for label, group in groups.items():
        notes += [f"{run.path} is unfinished, and left out" for run in group if not run.results]
        runs = [run for run in group if run.results]
        finished += runs
        if mixed := _differing(runs, "init"):
            notes.append(f"the runs of {label} differ in {', '.join(map(flag, mixed))}")
        if len({run.args["seed"] for run in runs}) < len(runs):
            notes.append(f"the runs of {label} repeat a seed")

    for run in finished:
        if run.edited:
            notes.append(f"the code of {run.path} changed while it ran")
        if run.results.get("rl_updates") and not run.results["best_rl_step"]:
            notes.append(f"RL did not help in {run.path}, whose scores are the starting model's")

    kinds = {(bool(run.args.get("reward_fn")), run.fingerprint) for run in finished}
    if len(kinds) > len(dict(kinds)):  # with --reward-fn, the fingerprint covers more fields
        notes.append("the runs have different data")
    headlines = {run.results["metric"] for run in finished}
    if len(headlines) > 1:
        notes.append(f"the runs were chosen by different scores: {', '.join(sorted(headlines))}")
    mixed = [name for name in _differing(finished) if name in _EVALUATION or name.endswith(_REWARD)]
    if mixed:
        notes.append(f"the runs were evaluated with different {', '.join(map(flag, mixed))}")
    return notes
