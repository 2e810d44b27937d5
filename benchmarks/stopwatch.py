"""Runs a script as it is, in a process of its own, with a stopwatch around the parts of its RL update."""

import importlib
import io
import json
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

from common.codraw.drawer import Drawer
from common.errors import InputError
from common.run import Run

_WARM_UP = 2
_ROLLOUT = ("sample", "beam_search")
_REWARD = ("_reward", "_bleu_reward", "_own_reward", "_rewards", "as_messages", "scene_similarity")


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def matrix_speed(device: str, bf16: bool) -> float:
    """The limit: FLOPs a second in the best of several large square products."""
    size, best = 8192 if device == "cuda" else 2048, 0.0
    a, b = torch.randn(2, size, size, device=device, dtype=torch.bfloat16 if bf16 else torch.float32)
    for _ in range(8):
        start = now()
        torch.mm(a, b)
        best = max(best, 2 * size**3 / (now() - start))
    return best


class _Enough(Exception):
    pass


def _measure(name: str, words: list[str], updates: int, launched: float) -> dict[str, float]:
    """After the warm-up, so many updates are timed, and the FLOPs of one more are counted."""
    script: Any = importlib.import_module(name)
    spent, rows, found = Counter[str](), list[dict[str, float]](), dict[str, float]()

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*arguments: Any, **options: Any) -> Any:
            start, result = now(), function(*arguments, **options)
            spent.update({part: now() - start})  # type: ignore[arg-type]
            return result

        return wrapped

    for part, names in {"rollout": _ROLLOUT, "reward": _REWARD}.items():
        vars(script).update({key: timed(part, getattr(script, key)) for key in names if hasattr(script, key)})
    setattr(Drawer, "play", timed("reward", Drawer.play))  # noqa: B010
    if build := getattr(script, "_retrieval_reward", None):
        script._retrieval_reward = lambda *arguments: timed("reward", build(*arguments))
    update, steps = script._rl_update, Run.steps

    def first_steps(*arguments: Any, **stateful: Any) -> Any:
        for step in steps(*arguments, **stateful):
            found.setdefault("start_up", time.time() - launched)
            yield step

    def watched(*arguments: Any) -> Any:
        if rows:
            rows[-1]["update"] = now() - rows[-1].pop("began")  # with the logging, and the next batch's loading
        if len(rows) == _WARM_UP + updates:
            with FlopCounterMode(display=False) as counter, torch.compiler.set_stance("force_eager"):
                tokens = float(update(*arguments)["tokens"])
            found["flops_per_token"] = counter.get_total_flops() / tokens
            raise _Enough
        spent.clear()
        began, log = now(), update(*arguments)
        rows.append({"began": began, "tokens": float(log["tokens"]), **{k: spent[k] for k in ("rollout", "reward")}})
        return log

    script._rl_update = watched
    setattr(Run, "steps", first_steps)  # noqa: B010
    args = tyro.cli(script.Args, args=[*words, "--rl-epochs", "1000", "--eval-every", str(10**9)])
    with suppress(_Enough), redirect_stdout(io.StringIO()):
        script.main(args)
    found["memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    found["device_memory"] = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    found["limit"] = matrix_speed("cuda" if torch.cuda.is_initialized() else "cpu", args.bf16)
    return found | {key: fmean(row[key] for row in rows[_WARM_UP:]) for key in rows[-1]}


def measure(script: str, words: list[str], updates: int, threads: int, folder: Path) -> dict[str, float]:
    """Seconds of `start_up`, `update`, `rollout` and `reward`; `tokens` of an update; FLOPs; and bytes at the peak."""
    job = json.dumps([threads, script, [*words, "--run-dir", str(folder / "run")], updates, time.time()])
    done = subprocess.run([sys.executable, "-m", __name__, job], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise InputError(f"{script}.py {' '.join(words)} failed, as it says above")
    return json.loads(done.stdout)


def briefly(script: str) -> list[str]:
    """Flags that cut every phase before RL to one update."""
    fields = vars(importlib.import_module(script).Args())
    phases = ("xe", "critic", "fluency", "relevance", "answerability", "drawer")
    return [f"--{phase}-epochs=1e-9" for phase in phases if f"{phase}_epochs" in fields] + ["--xe-lr=1e-9"]


if __name__ == "__main__":
    count, *job = json.loads(sys.argv[1])
    torch.set_num_threads(count)
    print(json.dumps(_measure(*job)))
