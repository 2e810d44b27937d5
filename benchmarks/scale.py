"""How long `scst.py` takes to start on generated data of COCO's size, and in how much memory.

python -m benchmarks.scale
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generated import write_data
from benchmarks.stopwatch import in_own_process, now, run_script, start_up_memory
from common.cli import Positive, launch


@dataclass
class Args:
    examples: Positive[int] = 113_287
    """training images, with 5 captions each"""
    held_out: Positive[int] = 5000
    """images in validation, and in test"""
    words: Positive[int] = 10_000
    """the size of the vocabulary"""


def main(args: Args) -> None:
    with TemporaryDirectory() as folder:
        flags = in_own_process(write_data, "scst", Path(folder), args.examples, args.held_out, args.words)
        start = now()
        memory = in_own_process(start_up_memory, partial(run_script, "scst", flags))
        print(f"{now() - start:.0f} s until the first update, and at most {memory / 1e9:.1f} GB")


if __name__ == "__main__":
    launch(main, Args)
