"""Start-up time, memory and the time of an RL update as generated data grows, with each script's default model.

python -m benchmarks.scale
python -m benchmarks.scale --scripts scst --examples 113287 --words 10000 --held-out 5000 --factors 1  # COCO's size
"""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generated import write_data
from benchmarks.stopwatch import briefly, measure
from common.cli import Positive, check_args, launch
from common.errors import InputError

_USUAL = {  # training examples and words, as in Flickr8k, Multi30k, SQuAD and CoDraw
    "scst": (6000, 2500),
    "beam_baseline": (6000, 2500),
    "a2c_seq2seq": (29000, 6000),
    "discriminator_rl": (19000, 20000),
    "codraw_teller_rl": (8000, 1000),
}


@dataclass
class Args:
    scripts: tuple[str, ...] = tuple(_USUAL)
    """those to measure"""
    factors: tuple[int, ...] = (1, 10)
    """times the usual number of training examples"""
    examples: Positive[int | None] = None
    """another usual number"""
    words: Positive[int | None] = None
    """another size of the vocabulary"""
    held_out: Positive[int] = 100
    """examples in validation, and in test"""
    updates: Positive[int] = 8
    """timed updates"""
    threads: Positive[int] = 1
    """CPU threads"""


def main(args: Args) -> None:
    args = check_args(args, "scale")
    if not set(args.scripts) <= _USUAL.keys() or min(args.factors, default=0) < 1:
        raise InputError(f"--scripts are among {' '.join(_USUAL)}, and --factors are 1 or more")
    print("| Script | Examples | Until the first update, s | Memory, GB | RL update, s |\n" + "|---" * 5 + "|")
    for script in args.scripts:
        for size in (factor * (args.examples or _USUAL[script][0]) for factor in args.factors):
            with TemporaryDirectory() as folder:
                flags = write_data(script, Path(folder), size, args.held_out, args.words or _USUAL[script][1])
                m = measure(script, flags + briefly(script), args.updates, args.threads, Path(folder))
            print(f"| `{script}.py` | {size:,} | {m['start_up']:.0f} | {m['memory'] / 1e9:.1f} | {m['update']:.2f} |")


if __name__ == "__main__":
    launch(main, Args)
