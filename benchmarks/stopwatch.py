"""Runs a script as it is, and watches it through torch's hooks on every optimiser.

It tells the phases apart by their learning rates, which it sets: RL_LR in RL, and at most _XE_LR in supervised
training. Both are too small to affect the model's outputs.
"""

import importlib
import io
import math
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from itertools import pairwise
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import tyro
from torch.autograd import DeviceType
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import ProfilerActivity, profile

RL_LR = 2e-12
_XE_LR = 1e-12
_WARM_UP = 3  # updates
_EARLY_PHASES = ("xe", "critic", "retriever", "fluency", "relevance", "answerability", "drawer")

Training = Callable[[], object]


class _Enough(Exception):
    pass


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function in a new process, which has its own peak memory and may crash without ending this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_script(name: str, flags: list[str]) -> None:
    """One update of each phase before RL, and then RL without end or validation."""
    script = importlib.import_module(name)
    settings = {f"{phase}_epochs": 1e-9 for phase in _EARLY_PHASES}
    settings |= {"xe_lr": _XE_LR, "lr": RL_LR, "rl_steps": 10**9, "eval_every": 10**9}
    own_flags = [f"--{field}={value}" for field, value in settings.items() if hasattr(script.Args, field)]
    if hasattr(script.Args, "anneal_lr"):
        own_flags.append("--no-anneal-lr")
    with TemporaryDirectory() as folder:
        script.main(tyro.cli(script.Args, args=[*own_flags, *flags, "--run-dir", folder]))


def _watch(train: Training, phase: str, is_enough: Callable[[Optimizer], bool]) -> None:
    """Train until `is_enough`, which is called after each update of that phase."""

    def hook(optimizer: Optimizer, *_: object) -> None:
        lr = optimizer.param_groups[0]["lr"]
        is_watched = lr <= _XE_LR if phase == "xe" else math.isclose(lr, RL_LR, rel_tol=0.01)
        if is_watched and is_enough(optimizer):
            raise _Enough

    with register_optimizer_step_post_hook(hook), suppress(_Enough), redirect_stdout(io.StringIO()):
        train()


def _peak_memory() -> int:
    """This process's peak memory in bytes, or 0 on Windows."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def time_updates(train: Training, updates: int, warm_up: int = _WARM_UP) -> dict[str, float]:
    """The median `seconds` from one RL update to the next, their `total`, and the device's peak `memory` in bytes.

    On a GPU, one more update is profiled. `busy` is the time of its kernels and copies, as a share of `seconds`.
    """
    times: list[float] = []
    last = warm_up + updates
    profiler = profile(activities=[ProfilerActivity.CUDA], acc_events=True) if torch.cuda.is_available() else None

    def is_enough(_: Optimizer) -> bool:
        times.append(now())
        if profiler and len(times) == last:
            profiler.start()
            return False
        return len(times) >= last

    _watch(train, "rl", is_enough)
    seconds = median(end - start for start, end in pairwise(times[warm_up - 1 : last]))
    total = times[last - 1] - times[warm_up - 1]
    if not profiler:
        return {"seconds": seconds, "total": total, "memory": _peak_memory()}

    profiler.stop()
    events = [event for event in profiler.events() or [] if event.device_type == DeviceType.CUDA]
    device_seconds = sum(event.device_time for event in events if not event.is_user_annotation) / 1e6
    memory = torch.cuda.max_memory_allocated()
    return {"seconds": seconds, "total": total, "memory": memory, "busy": device_seconds / seconds}


def start_up_memory(train: Training) -> int:
    """Train until the first supervised update has ended, and return the peak memory in bytes."""
    _watch(train, "xe", lambda _: True)
    return _peak_memory()


def gradient_error(reference: Training, train: Training) -> float:
    """How far the first supervised gradient is from the reference's, as a share of its norm."""
    gradients = []

    def keep(optimizer: Optimizer) -> bool:
        weights = optimizer.param_groups[0]["params"]
        parts = [weight.grad.flatten().cpu() for weight in weights if weight.grad is not None]
        gradients.append(torch.cat(parts))
        return True

    _watch(reference, "xe", keep)
    _watch(train, "xe", keep)
    expected, found = gradients
    return ((found - expected).norm() / expected.norm()).item()
