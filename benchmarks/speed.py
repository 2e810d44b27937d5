"""Where an RL update's time goes, for each script at its paper's model size, on generated data.

    python -m benchmarks.speed
    python -m benchmarks.speed --peer ../ImageCaptioning.pytorch --data flickr8k --features flickr8k/dinov2_small.npz

The models are untrained, so outputs run to a length limit, which is set near the real tasks' lengths.
"""

import shlex
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generated import write_data
from benchmarks.peer_race import race
from benchmarks.stopwatch import briefly, measure
from common.cli import Positive, check_args, launch
from common.errors import InputError

_PAPERS = {  # words, regions, flags
    "scst": (10000, 1, "--width 512 --max-length 16"),
    "beam_baseline": (10000, 50, "--model meshed --width 512 --layers 3 --heads 8 --max-length 16 --batch-size 25"),
    "a2c_seq2seq": (
        7800,
        0,
        "--reward retrieval --retriever-epochs 1e-9 --no-modern --input-feeding --width 512 --embed-width 512 "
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
SCRIPTS = tuple(_PAPERS)


@dataclass
class Args:
    scripts: tuple[str, ...] = SCRIPTS
    """those to time"""
    flags: str = ""
    """more flags for all of them, as in --flags='--bf16 --compile'"""
    updates: Positive[int] = 5
    """timed updates, after three to warm up"""
    threads: Positive[int] = 1
    """CPU threads"""
    peer: Path | None = None
    """a checkout of github.com/ruotianluo/ImageCaptioning.pytorch with its submodule cider, to race"""
    data: str | None = None
    """the race's captions; without them, the toy task"""
    features: str | None = None
    """their features"""
    train_updates: Positive[int] = 200
    """supervised updates for both sides before the race, so that their captions have real lengths"""
    race_updates: Positive[int] = 20
    """timed updates of each side, in turns"""
    race_images: Positive[int] = 10
    """images in one of those updates"""


def paper_flags(script: str, folder: Path) -> list[str]:
    """Write generated data into the folder, and return the flags that train on it at the paper's size."""
    words, regions, sizes = _PAPERS[script]
    examples = 1000 if regions > 1 else 1200
    data_flags = write_data(script, folder, examples, 2, words, regions)
    return [*data_flags, *briefly(script), *shlex.split(sizes)]


def _row(script: str, found: dict[str, float]) -> list[str]:
    update = found["update"]
    learning = update - found["rollout"] - found["reward"]
    cells = [f"`{script}.py`"]
    cells += [f"{seconds:.3f}" for seconds in (update, found["rollout"], found["reward"], learning)]
    cells.append(f"{found['tokens'] / update:,.0f}")
    if "device_memory" in found:  # torch counts no FLOPs in cuDNN's recurrences
        return [*cells, "", "", f"{found['memory'] / 1e9:.1f} + {found['device_memory'] / 1e9:.1f} on the GPU"]
    speed = found["flops_per_token"] * found["tokens"] / update
    limit = found["limit"]
    return [*cells, f"{speed / 1e9:.0f} of {limit / 1e9:.0f}", f"{speed / limit:.0%}", f"{found['memory'] / 1e9:.1f}"]


def main(args: Args) -> None:
    args = check_args(args, "speed")
    if not set(args.scripts) <= set(SCRIPTS):
        raise InputError(f"--scripts: choose among {' '.join(SCRIPTS)}")
    if args.peer:
        race(args)

    if args.scripts:
        print("| Script | Update, s | Rollout | Reward | Learning | Tokens/s | GFLOP/s | Share | Memory, GB |")
        print("|---" * 9 + "|")
    for script in args.scripts:
        with TemporaryDirectory() as folder:
            flags = [*paper_flags(script, Path(folder)), *shlex.split(args.flags)]
            found = measure(script, flags, args.updates, args.threads, Path(folder))
        print(f"| {' | '.join(_row(script, found))} |")


if __name__ == "__main__":
    launch(main, Args)
