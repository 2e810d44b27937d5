"""How long `scst.py` takes to start on generated data of COCO's size, and in how much memory.

python -m benchmarks.scale
"""

import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generated import write_data
from benchmarks.stopwatch import time_start_up
from benchmarks.worker import in_own_process
from common.cli import Positive, check_args, launch


@dataclass
class Args:
    examples: Positive[int] = 113_287
    """training images, with 5 captions each"""
    held_out: Positive[int] = 5000
    """images in validation, and in test"""
    words: Positive[int] = 10_000
    """the size of the vocabulary"""


def main(args: Args) -> None:
    args = check_args(args, "scale")
    with TemporaryDirectory() as folder:
        flags = write_data("scst", Path(folder), args.examples, args.held_out, args.words)
        found = in_own_process(time_start_up, "scst", flags, time.time())
    print(f"{found['seconds']:.0f} s until the first update, and at most {found['memory'] / 1e9:.1f} GB")


if __name__ == "__main__":
    launch(main, Args)
