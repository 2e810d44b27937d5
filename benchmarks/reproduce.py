"""Run the experiments of `benchmarks.experiments`, and make the tables of the README and the docs again.

    python -m benchmarks.reproduce                       # every experiment
    python -m benchmarks.reproduce multi30k --seeds 1    # one seed of one table
    python -m benchmarks.reproduce --no-train            # only rewrite the tables from the stored scores

The runs are in `runs/reproduce/`, and resume if the command is repeated. Their scores go to `benchmarks/results/`.
"""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import tyro

from benchmarks import preference
from benchmarks.experiments import EXPERIMENTS, Arm, Experiment
from benchmarks.publish import RESULTS, ROOT, publish, stored_seeds
from benchmarks.run_groups import Record
from benchmarks.table import lead
from common.checkpoint import Checkpoint
from common.cli import launch
from common.errors import InputError
from common.files import read_json, read_text, write_json, write_text

_READER_PAIRS = 100
_CURVE_POINTS = 50


@dataclass
class Args:
    experiments: tyro.conf.Positional[tuple[str, ...]] = ()
    """names from benchmarks/experiments.py, such as flickr8k (default: all)"""
    seeds: tuple[int, ...] = ()
    """the seeds to run (default: 1, 2 and 3 for a headline, and 1 for a side comparison)"""
    bf16: bool = False
    """passed to every run and judge. It is faster on a GPU, and on a CPU with bfloat16 instructions"""
    train: bool = True
    """--no-train only rebuilds the tables from the stored scores"""


# Training


def _data_folder() -> Path:
    return Path(os.environ.get("SEQRL_DATA") or "data")


def command_of(arm: Arm) -> list[str]:
    folders = {"root": ROOT, "data": _data_folder()}
    program, *flags = (Template(word).substitute(folders) for word in shlex.split(arm.command))
    return ["sh" if program.endswith(".sh") else sys.executable, program, *flags]


def _check_ready(name: str) -> None:
    """Refuse now what would stop the command after hours of training."""
    if name not in EXPERIMENTS:
        raise InputError(f"{name}: no such experiment. There are: {', '.join(EXPERIMENTS)}")
    for arm, _ in EXPERIMENTS[name].rows.values():
        program = read_text(Path(command_of(arm)[1]))
        for part in re.findall(r"\$data/([\w./]+)", f"{arm.command} {program}"):
            path = _data_folder() / part
            if not path.exists():
                raise InputError(f"{name} needs {path}, which is missing. Set SEQRL_DATA, as in docs/datasets.md")


def _call(command: list[str]) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # a recipe's `python` is this one
    if status := subprocess.call(command, env=os.environ | {"PATH": path}):
        sys.exit(status)


def validation_score(run: Record) -> float:
    """The best validation score of the run's last phase, by which its script picked the checkpoint."""
    best = Checkpoint.load(run.path / "last.pt").progress["best"]
    return best["best" if run.results["rl_updates"] else "xe"]


class Trainer:
    """Runs arms with one seed. A script leaves a finished run as it is, and refuses one that had other flags."""

    def __init__(self, seed: int, bf16: bool) -> None:
        self.seed = seed
        self.bf16 = bf16
        self._runs: dict[tuple[Arm, str], Record] = {}

    def run(self, arm: Arm, rate: str = "") -> Record:
        if (arm, rate) not in self._runs:
            folder = f"runs/reproduce/{arm.name}/seed{self.seed}"
            flags = [f"--seed={self.seed}", f"--bf16={self.bf16}"]
            if rate:
                folder += f"_lr{rate}"
                flags.append(f"{arm.rate_flag}={rate}")
            if arm.start:
                flags.append(f"--init={self.best_run(arm.start).path / 'xe.pt'}")
            _call([*command_of(arm), *flags, f"--run-dir={folder}"])
            self._runs[arm, rate] = Record(folder)
        return self._runs[arm, rate]

    def best_run(self, arm: Arm) -> Record:
        """The run of the learning rate that validated best."""
        if not arm.rates:
            return self.run(arm)
        return max((self.run(arm, rate) for rate in arm.rates), key=validation_score)

    def judged_run(self, arm: Arm) -> Record:
        folder = self.best_run(arm).path
        for judge in arm.judges:
            module, *flags = Template(judge).substitute(bf16=f"--bf16={self.bf16}").split()
            done = folder / f"{module}.done"
            if not done.exists():
                _call([sys.executable, "-m", f"benchmarks.{module}", str(folder), *flags])
                write_text(done, "")
        return Record(folder)


# Storing the scores. The predictions hold the data set's text and stay out, so the gains are computed now


def _gains(experiment: Experiment, runs: dict[str, tuple[Record, str]], method: str) -> dict[str, list[float]]:
    """For each score, the method's lead over whichever control tests best in it, and the 95% interval."""
    run, _ = runs[method]
    controls = [runs[label] for label in experiment.controls]
    controls += [(run, stage) for stage in experiment.own_controls.values()]
    gains = {}
    for score in experiment.gains:
        best = max(controls, key=lambda control: control[0].scores(control[1])[score])
        gains[score] = lead([best], [runs[method]], score)
    return gains


def _test_scores(experiment: Experiment, run: Record, stage: str) -> dict[str, float]:
    scores = run.scores(stage)
    return {name: scores[name] for name in experiment.columns if name in scores}


def _curve(run: Record, name: str) -> list[list[float]]:
    """Pairs of an RL update's number and the logged value."""
    rows = [row for row in run.rows("metrics") if row["phase"] == "rl" and name in row]
    earlier = rows[-1]["global_step"] - run.results["rl_updates"]
    stride = max(1, len(rows) // _CURVE_POINTS)
    return [[row["global_step"] - earlier, round(row[name], 4)] for row in rows[::stride]]


def _ask_reader(run: Record, other: Record, stage: str) -> Any:
    """Write the run's pairs.jsonl. If a reader has left verdicts.txt beside it, return what preference.json holds."""
    against = f"{other.path}:{stage}"
    if not preference.changed_outputs(run, against):
        return None
    verdicts = run.path / "verdicts.txt"
    if not verdicts.exists():
        preference.main(preference.Args(str(run.path), against, _READER_PAIRS))
        return None
    preference.main(preference.Args(str(run.path), against, _READER_PAIRS, str(verdicts)))
    return read_json(run.path / "preference.json")


def summarise(experiment: Experiment, trainer: Trainer) -> dict[str, Any]:
    """Train what the experiment needs, and return what is stored for the seed."""
    runs = {label: (trainer.judged_run(arm), stage) for label, (arm, stage) in experiment.rows.items()}
    rows: dict[str, Any] = {}
    for label, (arm, stage) in experiment.rows.items():
        run, _ = runs[label]
        rows[label] = {"test": _test_scores(experiment, run, stage)}
        if arm.rates:
            rows[label]["validation"] = {rate: validation_score(trainer.run(arm, rate)) for rate in arm.rates}

    for label in experiment.methods:
        run, _ = runs[label]
        for part, stage in (experiment.own_controls | {"last": "final"}).items():
            rows[label][part] = _test_scores(experiment, run, stage)
        rows[label]["gains"] = _gains(experiment, runs, label)
        rows[label]["updates"] = {"best": run.results["best_rl_step"], "all": run.results["rl_updates"]}
        rows[label]["rl_minutes"] = round(run.results["seconds"]["rl"] / 60, 1)
        if experiment.curve:
            rows[label]["curve"] = _curve(run, experiment.curve)
        if experiment.reader_against:
            rows[label]["preference"] = _ask_reader(run, *runs[experiment.reader_against])
        if experiment.is_headline:
            changed = preference.changed_outputs(run)
            rows[label]["sample"] = [row[side] for row in changed[:1] for side in ("other", "after_rl")]
    return {"bf16": trainer.bf16, "rows": rows}


def main(args: Args) -> None:
    if args.train:
        names = args.experiments or EXPERIMENTS
        for name in names:
            _check_ready(name)

        # Store the scores only after the last run. Otherwise later runs would record a checkout with changed files.
        stored = {name: stored_seeds(name) for name in names}
        for name in names:
            experiment = EXPERIMENTS[name]
            for seed in args.seeds or ((1, 2, 3) if experiment.is_headline else (1,)):
                stored[name][str(seed)] = summarise(experiment, Trainer(seed, args.bf16))
        for name, seeds in stored.items():
            write_json(RESULTS / f"{name}.json", dict(sorted(seeds.items())))
    publish()


if __name__ == "__main__":
    launch(main, Args)
