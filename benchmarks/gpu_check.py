"""Check and time every script on this machine's GPU, with no download, and write a report.

    python -m benchmarks.gpu_check

Each check has a process of its own, so one that fails or hangs does not stop the others.
Without a GPU it runs on the CPU, and times the scripts' default models in place of the papers'.
"""

import os
import platform
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch

from benchmarks.generated import write_data
from benchmarks.speed import SCRIPTS, paper_flags
from benchmarks.stopwatch import briefly, measure
from benchmarks.toy_check import check_toy
from benchmarks.worker import in_own_process
from common.cli import Positive, check_args, launch
from common.errors import InputError
from common.files import write_text
from common.run_config import describe_checkout

_MODES = {"float32": [], "bf16": ["--bf16"], "compile": ["--compile"]}
_TOLERANCE = 1e-3  # of the loss and the gradient, against the CPU's


@dataclass
class Args:
    scripts: tuple[str, ...] = SCRIPTS
    """those to check"""
    modes: tuple[Literal["float32", "bf16", "compile"], ...] = ("float32", "bf16", "compile")
    """how to time them"""
    flags: str = ""
    """more flags for the timed runs, as in --flags=--no-torch-deterministic"""
    updates: Positive[int] = 10
    """timed updates, after three to warm up"""
    time_limit: Positive[float] = 240
    """the seconds after which a check counts as failed"""
    report: str = "gpu_check.md"
    """the Markdown file to write"""


class _Report:
    """Lines that are printed, and written to the file, as they come."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: list[str] = []
        self.failures: list[str] = []

    def add(self, *lines: str) -> None:
        print("\n".join(lines))
        self._lines += lines
        self._write()

    def table(self, title: str, *columns: str) -> None:
        self.add("", f"## {title}", "")
        self.row(*columns)
        self.add("|---" * len(columns) + "|")

    def row(self, *cells: str) -> None:
        self.add(f"| {' | '.join(cells)} |")

    def fail(self, check: str, reason: str) -> None:
        self.failures.append(f"\n## Failed: {check}\n\n```\n{reason}\n```")
        self._write()

    def _write(self) -> None:
        write_text(self._path, "\n".join([*self._lines, *self.failures, ""]))


def _faults(found: dict[str, float]) -> list[str]:
    """What is wrong with a result of `check_toy`. NaN fails every comparison."""
    passed = {
        "the supervised loss did not fall": found["last_loss"] < found["first_loss"],
        "the resumed run has other weights": found["resume"] == 0,
        "the loss is not the CPU's": found["loss"] < _TOLERANCE,
        "the gradient is not the CPU's": found["gradient"] < _TOLERANCE,
    }
    return [fault for fault, ok in passed.items() if not ok]


def _check_toys(args: Args, report: _Report, folder: Path) -> None:
    """These are not timed, so they run side by side."""
    differences = ["Weights, resumed against whole", "RL loss, against the CPU", "Gradient, against the CPU"]
    report.table("The toy tasks", "Script", "Result", "Supervised loss", *differences)
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        jobs = {
            script: pool.submit(in_own_process, check_toy, script, str(folder / script), time_limit=args.time_limit)
            for script in args.scripts
        }
        for script, job in jobs.items():
            try:
                found = job.result()
            except InputError as error:
                report.fail(f"{script}.py, toy task", str(error))
                report.row(f"`{script}.py`", "FAILED")
                continue
            faults = _faults(found)
            if faults:
                report.fail(f"{script}.py, toy task", "\n".join(faults))
            learning = f"{found['first_loss']:.2f} to {found['last_loss']:.2f}"
            errors = [f"{found[name]:.1g}" for name in ("resume", "loss", "gradient")]
            report.row(f"`{script}.py`", "FAILED" if faults else "passed", learning, *errors)


def _time_updates(args: Args, report: _Report, folder: Path) -> None:
    on_gpu = torch.cuda.is_available()
    title = "An RL update at the paper's size" if on_gpu else "An RL update of the default model"
    report.table(title, "Script", "Mode", "Update, ms", "Tokens/s", "Peak memory, GB", "Device busy")
    for script in args.scripts:
        data = folder / f"{script}_data"
        data.mkdir()
        if on_gpu:
            flags = paper_flags(script, data)
        else:
            flags = [*write_data(script, data, size=64, held_out=2, words=100), *briefly(script)]
        for mode in args.modes:
            words = [*flags, *_MODES[mode], *shlex.split(args.flags)]
            try:
                found = measure(script, words, args.updates, 1, data / mode, args.time_limit)
            except InputError as error:
                report.fail(f"{script}.py, {mode}", str(error))
                report.row(f"`{script}.py`", mode, "FAILED")
                continue
            seconds = found["update"]
            memory = found["device_memory" if on_gpu else "memory"]
            busy = f"{found['device_seconds'] / seconds:.0%}" if on_gpu else ""
            speed = f"{found['tokens'] / seconds:,.0f}"
            report.row(f"`{script}.py`", mode, f"{1000 * seconds:.0f}", speed, f"{memory / 1e9:.1f}", busy)


def main(args: Args) -> None:
    args = check_args(args, "gpu_check")
    if not set(args.scripts) <= set(SCRIPTS):
        raise InputError(f"--scripts: choose among {' '.join(SCRIPTS)}")
    began = time.monotonic()
    report = _Report(Path(args.report))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, as there is no GPU"
    software = f"torch {torch.__version__}, Python {platform.python_version()}, commit {describe_checkout()['commit']}"
    report.add(f"# seqrl on {device}", "", f"{software}. {args.flags}".strip())

    with TemporaryDirectory() as folder:
        _check_toys(args, report, Path(folder))
        if args.modes:
            _time_updates(args, report, Path(folder))
    report.add("", f"{len(report.failures)} checks failed. It took {time.monotonic() - began:.0f} s.")
    if report.failures:
        sys.exit(f"{args.report} says why")


if __name__ == "__main__":
    launch(main, Args)
