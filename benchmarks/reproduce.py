"""Make every result table of the README and the docs again.

    python -m benchmarks.reproduce                       # every experiment, for seeds 1 to 3
    python -m benchmarks.reproduce multi30k --seeds 1    # one table row
    python -m benchmarks.reproduce --no-train            # only rewrite the tables from the stored results

It runs the experiments of `benchmarks/experiments.py` in `runs/reproduce/`, and resumes them if it was stopped. Each
finished run's scores go to `benchmarks/results/`, and from there into the tables and curves. The run that an experiment
starts from is run too.
"""

import fnmatch
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro

from benchmarks.experiments import EXPERIMENTS, Experiment
from benchmarks.publish import RESULTS, ROOT, publish, published_stage
from benchmarks.run_groups import Record
from benchmarks.table import Row, lead
from common.cli import check_args, launch
from common.errors import InputError, require
from common.files import read_text, write_json, write_jsonl, write_text

_RUNS = Path("runs/reproduce")
_SAMPLES = 3
_MODULE_OF_EXTRA = {"pretrained": "transformers", "codraw": "rapidfuzz"}
_DATA_PATH = re.compile(r"\$(?:SEQRL_DATA|data)/([\w./]+)")  # a recipe calls the folder $data


@dataclass
class Args:
    experiments: tyro.conf.Positional[tuple[str, ...]] = ()
    """which to run, by the names under the docs' tables or a pattern such as 'captions_*' (default: all)"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """each experiment runs once for each"""
    bf16: bool = False
    """passed to every run. It is faster on a GPU, and on a CPU with bfloat16 instructions"""
    train: bool = True
    """without it, the tables are only rebuilt"""


def _data_folder() -> str:
    return os.environ.get("SEQRL_DATA") or "data"


def _data_paths(experiment: Experiment) -> list[Path]:
    """The data sets and feature files that an experiment's command or recipe names."""
    text = experiment.command
    program = shlex.split(experiment.command)[0]
    if program.endswith(".sh"):
        text += "\n" + read_text(ROOT / program)
    return [Path(_data_folder(), name) for name in _DATA_PATH.findall(text)]


def _check_ready(names: list[str]) -> None:
    """Refuse now what would stop the command after hours of training."""
    require("matplotlib", "plot")
    for name in names:
        experiment = EXPERIMENTS[name]
        if experiment.extra:
            require(_MODULE_OF_EXTRA[experiment.extra], experiment.extra)
        for path in _data_paths(experiment):
            if not path.exists():
                raise InputError(
                    f"{name} needs {path}, which is missing. Set SEQRL_DATA to the folder of the data sets. "
                    "docs/datasets.md says how to get them"
                )


def _call(words: list[str]) -> None:
    """A recipe's `python` is this one."""
    print(f"\n$ {shlex.join(words)}", flush=True)
    program = "sh" if words[0].endswith(".sh") else sys.executable
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    status = subprocess.call([program, *words], env=os.environ | {"PATH": path})
    if status:
        sys.exit(status)


def _run(name: str, seed: int, bf16: bool) -> Path:
    experiment = EXPERIMENTS[name]
    folder = _RUNS / name / f"seed{seed}"
    if not (folder / "results.json").exists():
        program, *flags = shlex.split(experiment.command)
        flags = [flag.replace("$SEQRL_DATA", _data_folder()) for flag in flags]
        if experiment.start:
            flags += ["--init", str(_RUNS / experiment.start / f"seed{seed}/xe.pt")]
        if bf16:
            flags += ["--bf16"]
        _call([str(ROOT / program), *flags, "--seed", str(seed), "--run-dir", str(folder)])
    if experiment.judge is not None and not (folder / "judged.json").exists():
        _call(["-m", "benchmarks.judge", str(folder), *shlex.split(experiment.judge)])
    return folder


def _hardware(run: Record) -> str:
    if run.config["args"]["cuda"] and torch.cuda.is_available():
        return torch.cuda.get_device_name()
    threads = torch.get_num_threads()
    return f"{threads} {'thread' if threads == 1 else 'threads'} of an {torch.cpu.get_capabilities()['cpu_name']}"


def _portable(value: Any) -> Any:
    """A flag's value, without the place of the data on this machine."""
    if isinstance(value, list):
        return [_portable(item) for item in value]
    if isinstance(value, str) and value.startswith(f"{_data_folder()}/"):
        return "$SEQRL_DATA" + value.removeprefix(_data_folder())
    return value


def _leads(run: Record, experiment: Experiment) -> dict[str, dict[str, list[float] | None]]:
    """They need the predictions, which hold the data set's text and so are not stored."""
    leads: dict[str, dict[str, list[float] | None]] = {}
    for stage in ("before_rl", "control"):
        if stage in run.results:
            leads[stage] = {name: lead(Row(stage, [run]), Row("after_rl", [run]), name) for name in experiment.leads}
    return leads


def _curves(run: Record) -> list[dict[str, Any]]:
    """The headline at every validation, and RL's mean reward."""
    curves = (f"valid/{run.results['metric']}", "charts/episodic_return")
    rows = []
    for row in run.rows("metrics.jsonl"):
        values = {name: round(row[name], 4) for name in curves if name in row}
        if values:
            rows.append({name: row[name] for name in ("phase", "global_step", "seconds")} | values)
    return rows


def _samples(run: Record) -> list[dict[str, Any]]:
    """The first few test outputs that RL changed."""
    pairs = zip(run.predictions("before_rl"), run.predictions("after_rl"), strict=True)
    changed = [(old, new) for old, new in pairs if old["text"] != new["text"]]
    return [{"id": new["id"], "before_rl": old["text"], "after_rl": new["text"]} for old, new in changed[:_SAMPLES]]


def store(folder: Path, experiment: Experiment, target: Path) -> None:
    """Copy what the tables need: a small run folder with no weights and no data, which `benchmarks.table` reads."""
    run = Record(folder)
    config = {name: run.config[name] for name in ("script", "commit", "dirty", "versions", "data_fingerprint", "code")}
    config["hardware"] = _hardware(run)
    config["args"] = {name: _portable(value) for name, value in run.settings.items()} | {"seed": run.seed}
    write_json(target / "config.json", config)
    write_json(target / "results.json", run.results | {"leads": _leads(run, experiment)})
    write_jsonl(target / "metrics.jsonl", _curves(run))
    write_json(target / "samples.json", _samples(run))

    # The rest only some runs have. An earlier run's must not stay beside these scores.
    for name in ("judged.json", "audit.json", "preference.json"):
        (target / name).unlink(missing_ok=True)
    if run.judged:
        write_json(target / "judged.json", {stage: {"scores": run.judged[stage]["scores"]} for stage in run.judged})
    for name in ("audit.json", "preference.json"):
        if (folder / name).exists():
            write_text(target / name, read_text(folder / name))


def _beside_stored(name: str, folder: Path, target: Path) -> str:
    """A run's headline, beside that of the stored run which it is about to replace."""
    stage = published_stage(name)
    headline = EXPERIMENTS[name].leads[0]
    run = Record(folder)
    score = run.scores(stage, "test")[headline]
    line = f"{name}, seed {run.seed}: test {headline} {score:.3f}."
    if not target.exists():
        return f"{line} This seed was not stored."
    stored = Record(target)
    stored_score = stored.scores(stage, "test")[headline]
    return f"{line} The stored run had {stored_score:.3f}, on {stored.config['hardware']}."


def _chosen(patterns: tuple[str, ...]) -> list[str]:
    names = []
    for pattern in patterns or ("*",):
        matches = fnmatch.filter(EXPERIMENTS, pattern)
        if not matches:
            raise InputError(f"{pattern}: no such experiment. There are: {', '.join(EXPERIMENTS)}")
        names += matches
    starts = [EXPERIMENTS[name].start for name in names]
    return [name for name in EXPERIMENTS if name in names or name in starts]


def main(args: Args) -> None:
    args = check_args(args, "reproduce")
    if not args.train:
        if args.experiments:
            raise InputError("--no-train rebuilds every table. Leave out the experiments' names")
        publish()
        return
    names = _chosen(args.experiments)
    _check_ready(names)

    report = []
    for seed in args.seeds:
        for name in names:
            folder = _run(name, seed, args.bf16)
            target = RESULTS / name / f"seed{seed}"
            if EXPERIMENTS[name].leads:
                report.append(_beside_stored(name, folder, target))
            store(folder, EXPERIMENTS[name], target)
            publish()
    print("", *report, sep="\n")


if __name__ == "__main__":
    launch(main, Args)
