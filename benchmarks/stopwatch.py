"""Runs a script as it is, and watches it through torch's hooks on every optimiser.

A phase is known by its learning rate: RL's is one that nothing else has, and the supervised one is lower still.
Both are too small to change a weight.
"""

import importlib
import io
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from itertools import pairwise
from statistics import median
from tempfile import TemporaryDirectory

import torch
import tyro
from torch.autograd import DeviceType
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import ProfilerActivity, profile

_XE_LR = 1e-12
_RL_LR = 2e-12
_WARM_UP = 3
_PHASES = ("xe", "critic", "retriever", "fluency", "relevance", "answerability", "drawer")


class _Enough(Exception):
    pass


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _watch(name: str, flags: list[str], phase: str, after_update: Callable[[torch.optim.Optimizer], None]) -> None:
    """Run a script, with one update for each phase before RL, until `after_update` of that phase raises _Enough."""
    script = importlib.import_module(name)
    short_phases = [f"--{early}-epochs=1e-9" for early in _PHASES if hasattr(script.Args, f"{early}_epochs")]
    rates = [f"--xe-lr={_XE_LR}", f"--lr={_RL_LR}", "--no-anneal-lr"]
    endless = ["--rl-epochs=1000", f"--eval-every={10**9}"]

    def hook(optimizer: torch.optim.Optimizer, *_: object) -> None:
        lr = optimizer.param_groups[0]["lr"]
        if {"xe": lr < _RL_LR, "rl": lr == _RL_LR}[phase]:
            after_update(optimizer)

    with TemporaryDirectory() as folder, register_optimizer_step_post_hook(hook):
        args = tyro.cli(script.Args, args=[*short_phases, *rates, *endless, *flags, "--run-dir", folder])
        with suppress(_Enough), redirect_stdout(io.StringIO()):
            script.main(args)


def _peak_memory() -> int:
    """This process's, in bytes. Windows does not tell, and gets 0."""
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def time_updates(name: str, flags: list[str], updates: int) -> dict[str, float]:
    """The median `seconds` from one RL update to the next, and the peak `memory` of the device in bytes.

    On a GPU, one more update is profiled. `busy` is the time of its kernels and copies, as a share of `seconds`.
    """
    times: list[float] = []
    profiler = profile(activities=[ProfilerActivity.CUDA]) if torch.cuda.is_available() else None

    def after_update(_: torch.optim.Optimizer) -> None:
        times.append(now())
        if len(times) < _WARM_UP + updates:
            return
        if not profiler:
            raise _Enough
        if len(times) == _WARM_UP + updates:
            profiler.start()
        else:
            profiler.stop()
            raise _Enough

    _watch(name, flags, "rl", after_update)
    timed = times[_WARM_UP - 1 : _WARM_UP + updates]
    seconds = median(end - start for start, end in pairwise(timed))
    if not profiler:
        return {"seconds": seconds, "memory": _peak_memory()}

    events = [event for event in profiler.events() or [] if event.device_type == DeviceType.CUDA]
    device_seconds = sum(event.device_time for event in events if not event.is_user_annotation) / 1e6
    return {"seconds": seconds, "memory": torch.cuda.max_memory_allocated(), "busy": device_seconds / seconds}


def time_start_up(name: str, flags: list[str], launched: float) -> dict[str, float]:
    """The `seconds` until the first supervised update has ended, and the peak `memory` in bytes."""

    def after_update(_: torch.optim.Optimizer) -> None:
        raise _Enough

    _watch(name, flags, "xe", after_update)
    return {"seconds": time.time() - launched, "memory": _peak_memory()}


def gradient_error(name: str, flags: list[str], device_flags: list[str]) -> float:
    """How far the first supervised gradient with `device_flags` is from the CPU's, as a share of its norm."""
    gradients = []

    def after_update(optimizer: torch.optim.Optimizer) -> None:
        weights = optimizer.param_groups[0]["params"]
        gradients.append(torch.cat([weight.grad.flatten().cpu() for weight in weights if weight.grad is not None]))
        raise _Enough

    for more_flags in (["--no-cuda"], device_flags):
        _watch(name, [*flags, "--dropout=0", *more_flags], "xe", after_update)
    on_cpu, on_device = gradients
    return ((on_device - on_cpu).norm() / on_cpu.norm()).item()
