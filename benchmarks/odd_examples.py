"""What odd examples cost: whole runs with and without them, and the time to match ids to features.

python -m benchmarks.odd_examples

The training and the validation split each get one example with 200 references, and one reference of 900 words.
The models are small, so that the data's share of the cost is large. It needs Linux or macOS.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np

from benchmarks.generated import write_data
from common.captions.features import _match
from common.cli import Positive, check_args, launch
from common.errors import InputError
from common.files import write_jsonl

_SMALL_MODEL = {
    "scst": ["--width", "32"],
    "a2c_seq2seq": ["--width", "32", "--embed-width", "32", "--critic-width", "32", "--critic-epochs", "0.01"],
}
_WORDS = 500

# A process inherits its parent's peak memory. So a small one starts the run, and reports what that used.
_METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


@dataclass
class Args:
    scripts: tuple[Literal["scst", "a2c_seq2seq"], ...] = ("scst", "a2c_seq2seq")
    """those to run: captions, and pairs"""
    examples: Positive[int] = 30000
    """training examples"""
    held_out: Positive[int] = 1000
    """examples in validation, and in test"""
    ids: Positive[int] = 30000
    """ids to match; twice and four times as many are timed too"""


def _add_odd_examples(path: Path) -> None:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    texts = [row["refs"][0] for row in rows]
    words = " ".join(texts).split()
    for split in ("train", "valid"):
        examples = [row for row in rows if row["split"] == split]
        examples[0]["refs"] = texts[:200]
        examples[-1]["refs"][0] = " ".join(words[:900])
    write_jsonl(path, rows)


def _run(script: str, flags: list[str]) -> tuple[float, int]:
    """The CPU seconds and the peak bytes of one supervised epoch and one of RL, with loading and evaluation."""
    epochs = ["--xe-epochs", "1", "--rl-epochs", "1"]
    command = [sys.executable, "-m", script, *flags, *_SMALL_MODEL[script], *epochs, "--no-cuda"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", _METER, *command], env=one_thread, stdout=subprocess.PIPE)
    if done.returncode:
        raise InputError(f"{script}.py failed, as it says above")
    seconds, peak = done.stdout.split()
    unit = 1 if sys.platform == "darwin" else 1024
    return float(seconds), int(peak) * unit


def _compare(args: Args, script: str, folder: Path) -> None:
    flags = write_data(script, folder, args.examples, args.held_out, _WORDS)
    if script == "scst":  # narrow features, which hide less of the references' cost
        count = args.examples + 2 * args.held_out
        features = np.random.default_rng(0).random((count, 32), np.float32)
        np.savez(folder / "features.npz", ids=np.arange(count), features=features)

    seconds, memory = _run(script, [*flags, "--run-dir", str(folder / "plain")])
    _add_odd_examples(folder / "data.json")
    odd_seconds, odd_memory = _run(script, [*flags, "--run-dir", str(folder / "odd")])

    times = f"{seconds:.1f} | {odd_seconds:.1f} ({odd_seconds / seconds - 1:+.0%})"
    sizes = f"{memory / 1e6:.0f} | {odd_memory / 1e6:.0f} ({odd_memory / memory - 1:+.0%})"
    print(f"| `{script}.py` | {times} | {sizes} |")


def _time_matching(count: int) -> float:
    """CPU seconds for frames of videos, which all have the same file name."""
    examples = [{"id": f"v{i}/0001.jpg"} for i in range(count)]
    keys = [f"v{i}/0001" for i in range(count)]
    start = time.process_time()
    found = _match(examples, keys)
    seconds = time.process_time() - start
    assert found == keys
    return seconds


def main(args: Args) -> None:
    args = check_args(args, "odd_examples")
    print("| Script | CPU time, s | With odd examples | Memory, MB | With odd examples |\n|---|---|---|---|---|")
    for script in args.scripts:
        with TemporaryDirectory() as folder:
            _compare(args, script, Path(folder))

    print("\n| Ids | Matching, s | For each id, microseconds |\n|---|---|---|")
    for count in (args.ids, 2 * args.ids, 4 * args.ids):
        seconds = _time_matching(count)
        print(f"| {count:,} | {seconds:.2f} | {1e6 * seconds / count:.1f} |")


if __name__ == "__main__":
    launch(main, Args)
