"""Runs a script as it is, in a process of its own, with a stopwatch around the parts of its RL update."""

import importlib
import io
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import tyro
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.worker import in_own_process
from common.codraw.drawer import Drawer
from common.run import Run

_WARM_UP = 3
_ROLLOUT = ("sample", "beam_search")
_REWARD = ("_reward", "_bleu_reward", "_own_reward", "_rewards", "as_messages", "scene_similarity")


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def matrix_speed(device: str, bf16: bool) -> float:
    """The limit: FLOPs a second in the best of several large square products."""
    size = 8192 if device == "cuda" else 2048
    a, b = torch.randn(2, size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    seconds = []
    for _ in range(8):
        start = now()
        torch.mm(a, b)
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)


def _peak_memory() -> int:
    """This process's, in bytes. Windows does not tell, and gets 0."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def _device_seconds(update: Callable[[], Any]) -> float:
    """How long the GPU's kernels and copies take in one update."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        update()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() or [] if event.device_type == DeviceType.CUDA]
    return sum(event.device_time for event in events if not event.is_user_annotation) / 1e6


def _flops_per_token(update: Callable[[], Any]) -> float:
    with FlopCounterMode(display=False) as counter, torch.compiler.set_stance("force_eager"):
        tokens = float(update()["tokens"])
    return counter.get_total_flops() / tokens


class _Enough(Exception):
    pass


class _Stopwatch:
    """Wraps a script's functions. After the warm-up it times so many updates, examines one more, and ends the run."""

    def __init__(self, script: Any, updates: int, launched: float) -> None:
        self.found: dict[str, float] = {}
        self.rows: list[dict[str, float]] = []  # one for each update
        self._updates = updates
        self._launched = launched
        self._began = 0.0
        self._spent: dict[str, float] = defaultdict(float)

        for part, names in {"rollout": _ROLLOUT, "reward": _REWARD}.items():
            for name in names:
                if hasattr(script, name):
                    setattr(script, name, self._timed(part, getattr(script, name)))
        Drawer.play = self._timed("reward", Drawer.play)  # type: ignore[method-assign]
        if hasattr(script, "_retrieval_reward"):  # it returns the reward
            build = script._retrieval_reward
            script._retrieval_reward = lambda *arguments: self._timed("reward", build(*arguments))
        Run.steps = self._noting_start_up(Run.steps)  # type: ignore[method-assign]
        self._update = script._rl_update
        script._rl_update = self._watched_update

    def _timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*arguments: Any, **options: Any) -> Any:
            start = now()
            result = function(*arguments, **options)
            self._spent[part] += now() - start
            return result

        return wrapped

    def _noting_start_up(self, steps: Callable[..., Iterator[int]]) -> Callable[..., Iterator[int]]:
        def wrapped(*arguments: Any, **stateful: Any) -> Iterator[int]:
            for step in steps(*arguments, **stateful):
                self.found.setdefault("start_up", time.time() - self._launched)
                yield step

        return wrapped

    def _watched_update(self, *arguments: Any, **options: Any) -> Any:
        def update() -> Any:
            return self._update(*arguments, **options)

        if self.rows:
            self.rows[-1]["update"] = now() - self._began  # with the logging, and the next batch's loading
        if len(self.rows) == _WARM_UP + self._updates:
            if torch.cuda.is_initialized():
                self.found["device_seconds"] = _device_seconds(update)
            else:
                self.found["flops_per_token"] = _flops_per_token(update)
            raise _Enough

        self._spent.clear()
        self._began = now()
        log = update()
        parts = {part: self._spent[part] for part in ("rollout", "reward")}
        self.rows.append({"tokens": float(log["tokens"]), **parts})
        return log


def _measure(name: str, words: list[str], updates: int, threads: int, launched: float) -> dict[str, float]:
    torch.set_num_threads(threads)
    script: Any = importlib.import_module(name)
    stopwatch = _Stopwatch(script, updates, launched)
    args = tyro.cli(script.Args, args=[*words, "--rl-epochs", "1000", "--eval-every", str(10**9)])
    with suppress(_Enough), redirect_stdout(io.StringIO()):
        script.main(args)

    found = stopwatch.found | {"memory": _peak_memory()}
    if torch.cuda.is_initialized():
        found["device_memory"] = torch.cuda.max_memory_allocated()
    else:
        found["limit"] = matrix_speed("cpu", args.bf16)
    timed = stopwatch.rows[_WARM_UP:]
    return found | {key: fmean(row[key] for row in timed) for key in timed[0]}


def measure(
    script: str, words: list[str], updates: int, threads: int, folder: Path, time_limit: float | None = None
) -> dict[str, float]:
    """Seconds of `start_up`, `update`, `rollout` and `reward`, an update's `tokens`, and the peak `memory` in bytes.

    On a CPU also `flops_per_token` and the `limit`. On a GPU also `device_seconds` and `device_memory`.
    """
    words = [*words, "--run-dir", str(folder / "run")]
    return in_own_process(_measure, script, words, updates, threads, time.time(), time_limit=time_limit)


def briefly(script: str) -> list[str]:
    """Flags that cut every phase before RL to one update."""
    fields = vars(importlib.import_module(script).Args())
    phases = ("xe", "critic", "fluency", "relevance", "answerability", "drawer")
    return [f"--{phase}-epochs=1e-9" for phase in phases if f"{phase}_epochs" in fields] + ["--xe-lr=1e-9"]
