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
from common.cli import check_numbers, launch, refuse_idle
from common.errors import InputError

_PAPERS = {  # words, regions, flags
    "scst": (10000, 1, "--width 512 --max-length 16"),
    "beam_baseline": (10000, 50, "--model meshed --width 512 --layers 3 --heads 8 --max-length 16 --batch-size 25"),
    "a2c_seq2seq": (
        7800,
        0,
        "--reward retrieval --retriever-epochs 1e-9 --no-modern --input-feeding --width 512 --embed-width 512 "
        "--critic-width 512 --baseline critic --samples 1 --max-length 16",
    ),
    "discriminator_rl": (29000, 0, "--vocab-size 29000 --width 512 --embed-width 300 --max-length 14"),
    "codraw_teller_rl": (
        2522,
        0,
        "--width 1024 --embed-width 256 --tag-width 128 --no-checklist --drawer-width 256 --no-drawer-attention "
        "--kl-coef 0 --max-length 98 --message-length 14",
    ),
}


@dataclass
class Args:
    scripts: tuple[str, ...] = tuple(_PAPERS)
    """those to time"""
    flags: str = ""
    """more flags for all of them, as in --flags='--bf16 --compile'"""
    updates: int = 5
    """timed updates, after two to warm up"""
    threads: int = 1
    """CPU threads"""
    peer: Path | None = None
    """a checkout of github.com/ruotianluo/ImageCaptioning.pytorch with its submodule cider, to race on the CPU"""
    data: str | None = None
    """the race's captions (default: the toy task)"""
    features: str | None = None
    """their features"""
    train_updates: int = 200
    """supervised updates for both sides before the race, so that their captions have real lengths"""
    race_updates: int = 20
    """timed updates of each side, in turns"""


def main(args: Args) -> None:
    check_numbers(args, positive="updates threads train_updates race_updates", below_one="")
    if not args.peer:
        refuse_idle(args, "data features train_updates race_updates", "without --peer")
    if unknown := set(args.scripts) - _PAPERS.keys():
        raise InputError(f"--scripts {min(unknown)}: choose among {' '.join(_PAPERS)}")
    if args.peer:
        race(args)
    if args.scripts:
        print("| Script | Update, s | Rollout | Reward | Learning | Tokens/s | GFLOP/s | Share | Memory, GB |")
        print("|---" * 9 + "|")
    for script in args.scripts:
        words, regions, sizes = _PAPERS[script]
        with TemporaryDirectory() as folder:
            flags = write_data(script, Path(folder), 1000 if regions > 1 else 1200, 2, words, regions)
            flags += [*briefly(script), *shlex.split(f"{sizes} {args.flags}")]
            m = measure(script, flags, args.updates, args.threads, Path(folder))
        parts = m["update"], m["rollout"], m["reward"], m["update"] - m["rollout"] - m["reward"]
        speed = m["flops_per_token"] * m["tokens"] / m["update"]
        memory = f"{m['memory'] / 1e9:.1f}" + (
            f" + {m['device_memory'] / 1e9:.1f} on the GPU" if m["device_memory"] else ""
        )
        cells = [f"`{script}.py`", *(f"{x:.3f}" for x in parts), f"{m['tokens'] / m['update']:,.0f}"]
        cells += [f"{speed / 1e9:.0f} of {m['limit'] / 1e9:.0f}", f"{speed / m['limit']:.0%}", memory]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    launch(main, Args)
