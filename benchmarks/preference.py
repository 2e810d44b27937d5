"""A blind comparison of a run's test outputs before and after RL, by a person or by a model.

    python -m benchmarks.preference runs/mine                          # writes runs/mine/pairs.jsonl
    python -m benchmarks.preference runs/mine --verdicts verdicts.txt  # counts them, into runs/mine/preference.json

Give the reader only pairs.jsonl. Its lines have an `input`, and the outputs `A` and `B` in random order. The reader
writes one line for each: the pair's number, and A, B or tie.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from benchmarks.run_groups import Record
from common.cli import Positive, check_args, launch
from common.codraw.files import read_games
from common.codraw.scenes import describe_scene
from common.errors import InputError
from common.files import numbered_lines, read_text, write_json, write_jsonl


@dataclass
class Args:
    run: tyro.conf.Positional[Path]
    """a finished run's folder"""
    pairs: Positive[int] = 50
    """how many test examples are drawn, of those whose output RL changed"""
    verdicts: Path | None = None
    """the reader's file"""


class _Pair(NamedTuple):
    example: dict[str, Any]
    stages: list[str]  # those of A and B
    texts: list[str]


def _draw_pairs(run: Record, count: int) -> tuple[list[_Pair], float]:
    """The same pairs at every call, and the share of all outputs that RL changed."""
    rows = list(zip(run.predictions("before_rl"), run.predictions("after_rl"), strict=True))
    changed = [{"before_rl": old, "after_rl": new} for old, new in rows if old["text"] != new["text"]]
    if not changed:
        raise InputError(f"{run.path}: RL changed no test output, so there is nothing to compare")

    rng = random.Random(0)
    pairs = []
    for outputs in rng.sample(changed, min(count, len(changed))):
        stages = rng.sample(list(outputs), 2)
        pairs.append(_Pair(outputs["after_rl"], stages, [outputs[stage]["text"] for stage in stages]))
    return pairs, len(changed) / len(rows)


def _inputs(run: Record, examples: list[dict[str, Any]]) -> list[Any]:
    """What the generator saw. For a photo that is its id, and for a CoDraw scene a list of its pieces."""
    if "src" in examples[0]:
        return [example["src"] for example in examples]
    if "context" in examples[0]:
        return [{"context": example["context"], "answer": example["answer"]} for example in examples]
    data = run.config["args"]["data"]
    if "canvas" in examples[0] and data:
        targets = {game["id"]: game["target"] for game in read_games(Path(run.config["cwd"], data))}
        return [describe_scene(targets[example["id"]]) for example in examples]
    return [example["id"] for example in examples]


def _read_verdicts(path: Path, count: int) -> list[str]:
    verdicts = {}
    for line_number, line in numbered_lines(read_text(path)):
        words = line.lower().split()
        if len(words) != 2 or words[1] not in ("a", "b", "tie") or words[0] in verdicts:
            raise InputError(f"{path}, line {line_number}: expected a new pair's number, and then A, B or tie")
        verdicts[words[0]] = words[1]
    numbers = [str(number) for number in range(1, count + 1)]
    if verdicts.keys() != set(numbers):
        raise InputError(f"{path}: it needs one verdict for each of the pairs 1 to {count}")
    return [verdicts[number] for number in numbers]


def sign_test(wins: int, losses: int) -> float:
    """The two-sided probability of so uneven a split if each side were as likely to win. Ties do not count."""
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * tail / 2 ** (wins + losses))


def main(args: Args) -> None:
    args = check_args(args, "preference")
    run = Record(args.run)
    pairs, changed = _draw_pairs(run, args.pairs)
    if not args.verdicts:
        inputs = _inputs(run, [pair.example for pair in pairs])
        rows = []
        for n, pair in enumerate(pairs):
            rows.append({"pair": n + 1, "input": inputs[n], "A": pair.texts[0], "B": pair.texts[1]})
        write_jsonl(args.run / "pairs.jsonl", rows)
        print(f"Wrote {len(rows)} pairs to {args.run / 'pairs.jsonl'}")
        return

    winners = []
    for pair, verdict in zip(pairs, _read_verdicts(args.verdicts, len(pairs)), strict=True):
        winners.append({"a": pair.stages[0], "b": pair.stages[1], "tie": "tie"}[verdict])
    counts = Counter(winners)
    by_id = {str(pair.example["id"]): winner for pair, winner in zip(pairs, winners, strict=True)}
    write_json(args.run / "preference.json", {"changed": changed, "winners": by_id})
    print(f"RL changed {changed:.0%} of the outputs. Of {len(pairs)} such pairs, the reader preferred")
    print(f"after RL: {counts['after_rl']}, before RL: {counts['before_rl']}, neither: {counts['tie']}")
    print(f"Sign test: p = {sign_test(counts['after_rl'], counts['before_rl']):.3f}")


if __name__ == "__main__":
    launch(main, Args)
