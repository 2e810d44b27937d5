"""Run the five recipes, and make the result tables of the README and the docs again.

    python -m benchmarks.reproduce                       # every recipe, for seeds 1 to 3
    python -m benchmarks.reproduce multi30k --seeds 1    # one run
    python -m benchmarks.reproduce --no-train            # only rewrite the tables from the stored scores

The runs are in `runs/reproduce/`, and resume if the command is repeated. Their scores go to `benchmarks/results/`.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from benchmarks import judge
from benchmarks.preference import changed_outputs
from benchmarks.publish import COLUMNS, RESULTS, REWARD, ROOT, STAGES, publish
from benchmarks.run_groups import Record
from benchmarks.table import lead
from common.cli import launch
from common.errors import InputError
from common.files import read_json, read_text, write_json, write_text

RECIPES = ROOT / "benchmarks/recipes"
_JUDGED = ("flickr8k", "staqc", "squad", "codraw")


@dataclass
class Args:
    recipes: tyro.conf.Positional[tuple[str, ...]] = ()
    """flickr8k, multi30k, staqc, squad or codraw (default: all)"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """each recipe runs once with each of these seeds"""
    bf16: bool = False
    """passed to every run. It is faster on a GPU, and on a CPU with bfloat16 instructions"""
    train: bool = True
    """--no-train only rebuilds the tables from the stored scores"""


def _check_ready(name: str) -> None:
    """Refuse now what would stop the command after hours of training."""
    if name not in COLUMNS:
        raise InputError(f"{name}: no such recipe. There are: {', '.join(COLUMNS)}")
    for part in re.findall(r"\$data/([\w./]+)", read_text(RECIPES / f"{name}.sh")):
        path = Path(os.environ.get("SEQRL_DATA") or "data", part)
        if not path.exists():
            raise InputError(f"{name} needs {path}, which is missing. Set SEQRL_DATA, as in docs/datasets.md")


def _run(name: str, seed: int, bf16: bool) -> Record:
    folder = f"runs/reproduce/{name}/seed{seed}"
    command = ["sh", f"{RECIPES / name}.sh", f"--seed={seed}", f"--run-dir={folder}", f"--bf16={bf16}"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # the recipe's `python` is this one
    if status := subprocess.call(command, env=os.environ | {"PATH": path}):
        sys.exit(status)
    if name in _JUDGED and not Record(folder).judged:
        judge.main(judge.Args((folder,), every=4))
    return Record(folder)


def _store(name: str, run: Record) -> None:
    """Store the run's scores. The gains are computed now, as the predictions hold the data set's text and stay out."""
    seed = str(run.args["seed"])
    start = "control" if "control" in run.results else "before_rl"
    with_interval = [score for score in COLUMNS[name] if "bleu" in score or run.per_example(start, score)]
    hardware = f"{torch.get_num_threads()} CPU thread(s) of an {torch.cpu.get_capabilities()['cpu_name']}"
    if run.args["cuda"] and torch.cuda.is_available():
        hardware = torch.cuda.get_device_name()

    scores = read_json(RESULTS / "scores.json")
    scores[name][seed] = {
        "test": {stage: run.scores(stage) for stage in STAGES},
        "gains": {score: lead([(run, start)], [(run, "after_rl")], score) for score in with_interval},
        "minutes": round(sum(run.results["seconds"].values()) / 60),
        "commits": [re.sub(r"(\w{7})\w{33}", r"\1", str(run.config["commit"]))],
        "hardware": [hardware],
        "precision": ["bfloat16" if run.args["bf16"] else "float32"],
        "torch": [run.config["versions"]["torch"]],
        "sample": [row[stage] for row in changed_outputs(run)[:1] for stage in ("before_rl", "after_rl")],
    }
    write_json(RESULTS / "scores.json", scores)

    # The mean reward, by RL's own updates.
    rows = [row for row in run.rows("metrics") if row["phase"] == "rl" and REWARD in row]
    earlier = rows[-1]["global_step"] - run.results["rl_updates"]
    curves = read_json(RESULTS / name / "curves.json")
    curves[seed] = [{"phase": "rl", "global_step": row["global_step"] - earlier, REWARD: row[REWARD]} for row in rows]
    write_text(RESULTS / name / "curves.json", json.dumps(curves))

    if seed == "1":  # the stored preferences judged the outputs of the run that this one replaces
        (RESULTS / name / "preference.json").unlink(missing_ok=True)


def main(args: Args) -> None:
    if args.train:
        names = args.recipes or COLUMNS
        for name in names:
            _check_ready(name)
        # Store the scores only after the last run. Otherwise later runs would record a checkout with changed files.
        runs = [(name, _run(name, seed, args.bf16)) for seed in args.seeds for name in names]
        for name, run in runs:
            _store(name, run)
    publish()


if __name__ == "__main__":
    launch(main, Args)
