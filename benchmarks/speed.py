"""Time an RL update of each script at its paper's size, on generated data, and check a GPU against the CPU.

    python -m benchmarks.speed
    python -m benchmarks.speed --peer ../ImageCaptioning.pytorch --data flickr8k --features flickr8k/dinov2_small.npz

The models are untrained, so outputs run to a length limit, which is set near the real tasks' lengths.
Each measurement has a process of its own, and one that fails does not stop the others.
"""

import shlex
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.generated import write_data
from benchmarks.peer_race import race
from benchmarks.stopwatch import gradient_error, in_own_process, run_script, time_updates
from common.cli import Positive, launch
from common.errors import InputError

_PAPERS = {  # words, regions, flags
    "scst": (10000, 1, "--width 512 --max-length 16"),
    "beam_baseline": (10000, 50, "--model meshed --width 512 --layers 3 --heads 8 --max-length 16 --batch-size 25"),
    "a2c_seq2seq": (
        7800,
        0,
        "--reward retrieval --no-modern --input-feeding --width 512 --embed-width 512 "
        "--critic-width 512 --baseline critic --samples 1 --max-length 16 "
        "--kl-coef 0 --nll-weight 0 --repeat-penalty 0 --bleu-weight 0",
    ),
    "discriminator_rl": (29000, 0, "--vocab-size 29000 --width 512 --embed-width 300 --max-length 14 --copy-penalty 0"),
    "codraw_teller_rl": (
        2522,
        0,
        "--width 1024 --embed-width 256 --tag-width 128 --no-checklist --drawer-width 256 --no-drawer-attention "
        "--kl-coef 0 --max-length 98 --message-length 14",
    ),
}
_EXAMPLES = 1200
_TOLERANCE = 0.02  # as a share of the gradient's norm. It allows for the GPU's TF32 products


@dataclass
class Args:
    scripts: tuple[str, ...] = tuple(_PAPERS)
    """the scripts to time"""
    flags: str = ""
    """more flags for all of them, as in --flags=--bf16"""
    updates: Positive[int] = 10
    """timed updates, after three to warm up"""
    peer: str | None = None
    """a checkout of github.com/ruotianluo/ImageCaptioning.pytorch with its submodule cider, to compare speed with"""
    data: str | None = None
    """with --peer: the captions to train on; without them, the toy task"""
    features: str | None = None
    """with --peer: the features of those captions' images"""


def _timing(args: Args, script: str, folder: Path, graphs: str = "--no-compile") -> str:
    words, regions, sizes = _PAPERS[script]
    data = write_data(script, folder, _EXAMPLES, 2, words, regions)
    flags = [*data, *shlex.split(sizes), *shlex.split(args.flags), graphs]
    found = in_own_process(time_updates, partial(run_script, script, flags), args.updates)
    cell = f"{1000 * found['seconds']:,.0f} ms, {found['memory'] / 1e9:.1f} GB"
    if "busy" in found:
        cell += f", {found['busy']:.0%} busy"
    return cell


def _check(args: Args, script: str, folder: Path) -> str:
    """Compare the first supervised gradient on the GPU with that on the CPU.

    The data has only frequent words, as the Teller drops rare ones at random and each device has its own generator.
    """
    _, regions, sizes = _PAPERS[script]
    data = write_data(script, folder, _EXAMPLES, 2, 10, regions)
    flags = [*data, *shlex.split(sizes), "--batch-size=8", "--dropout=0"]
    on_cpu = partial(run_script, script, [*flags, "--no-cuda"])
    error = in_own_process(gradient_error, on_cpu, partial(run_script, script, flags))
    if not error < _TOLERANCE:
        raise ValueError(f"{script}: the gradient differs from the CPU's by {error:.1%}")
    return f"{error:.2%}"


def main(args: Args) -> None:
    if not set(args.scripts) <= _PAPERS.keys():
        raise InputError(f"--scripts: choose among {' '.join(_PAPERS)}")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"On {device}, with torch {torch.__version__}. CPU threads: {torch.get_num_threads()}\n")
    if args.peer:
        race(Path(args.peer), args.data, args.features)

    columns: dict[str, Callable[..., str]] = {"An RL update": _timing}
    if torch.cuda.is_available():
        columns["With graphs"] = partial(_timing, graphs="--compile")
        columns["Gradient, against the CPU's"] = _check
    print(f"| Script | {' | '.join(columns)} |")
    print("|---" * (1 + len(columns)) + "|")

    failures = []
    for script in args.scripts:
        cells = []
        for measure in columns.values():
            try:
                with TemporaryDirectory() as folder:
                    cells.append(measure(args, script, Path(folder)))
            except Exception:
                cells.append("failed")
                failures.append(traceback.format_exc())
        print(f"| `{script}.py` | {' | '.join(cells)} |")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    launch(main, Args)
