"""A blind comparison of a run's test outputs after RL with those before it, by a person or by a model.

    python -m benchmarks.preference runs/mine                          # writes runs/mine/pairs.jsonl
    python -m benchmarks.preference runs/mine --verdicts verdicts.txt  # counts them, into runs/mine/preference.json

Show the person or model that judges, the "reader", only pairs.jsonl.
Its lines have an `input`, and the outputs `A` and `B` in random order.
The reader writes one line for each: the pair's number, and A, B or tie.
"""

import math
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from benchmarks.run_groups import Record, finished_run
from common.cli import Positive, launch
from common.codraw.files import GameReader
from common.codraw.scenes import describe_scene
from common.errors import InputError
from common.files import json_lines, read_text, write_json, write_text


@dataclass
class Args:
    run: tyro.conf.Positional[str]
    """a finished run's folder"""
    against: str = "before_rl"
    """the other outputs: a stage of the run, such as control or template, or FOLDER:STAGE for one of another run"""
    pairs: Positive[int] = 50
    """how many test examples to compare, chosen at random from those whose two outputs differ"""
    verdicts: str | None = None
    """the file of the reader's verdicts; without it, the pairs are written"""


def changed_outputs(run: Record, against: str = "before_rl") -> list[Any]:
    """The test predictions that differ from the other outputs, each with the two texts as "after_rl" and "other"."""
    folder, _, stage = against.rpartition(":")
    other = finished_run(folder) if folder else run
    if other.per_example(stage, "id") != run.per_example("after_rl", "id"):
        raise InputError(f"--against {against}: those outputs are for other test examples")
    changed = []
    for text, row in zip(other.per_example(stage, "text"), run.rows("after_rl"), strict=True):
        if text != row["text"]:
            changed.append(row | {"other": text, "after_rl": row["text"]})
    return changed


def _inputs(run: Record, examples: list[Any]) -> list[Any]:
    """What the generator saw. For a photo that is its id, and for a CoDraw scene a list of its pieces."""
    if "context" in examples[0]:
        return [{"context": example["context"], "answer": example["answer"]} for example in examples]
    if "canvas" in examples[0] and run.args["data"]:
        return [describe_scene(game["target"]) for game in run.examples(GameReader, examples)]
    return [example.get("src", example["id"]) for example in examples]


def sign_test(wins: int, losses: int) -> float:
    """The two-sided probability of so uneven a split if each side were as likely to win. Ties do not count."""
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * tail / 2 ** (wins + losses))


def tally(preference: Any) -> list[str]:
    """From a preference.json: the share of outputs that differ, RL's wins, losses and ties, and the sign test's p."""
    winners = list(preference["winners"].values())
    wins = winners.count("after_rl")
    ties = winners.count("tie")
    losses = len(winners) - wins - ties
    p = sign_test(wins, losses)
    return [
        f"{preference['changed']:.0%}",
        f"{wins}",
        f"{losses}",
        f"{ties}",
        f"{p:.3f}" if p >= 0.001 else "under 0.001",
    ]


def main(args: Args) -> None:
    run = finished_run(args.run)
    changed = changed_outputs(run, args.against)
    if not changed:
        raise InputError(f"{run.path}: RL changed no test output, so there is nothing to compare")

    # The same pairs at every call, each with the sides that A and B stand for.
    rng = random.Random(0)
    examples = rng.sample(changed, min(args.pairs, len(changed)))
    orders = [rng.sample(["other", "after_rl"], 2) for _ in examples]

    if not args.verdicts:
        inputs = _inputs(run, examples)
        pairs = []
        for n, (a, b) in enumerate(orders):
            pairs.append({"pair": n + 1, "input": inputs[n], "A": examples[n][a], "B": examples[n][b]})
        write_text(run.path / "pairs.jsonl", json_lines(pairs))
        print(f"Wrote {len(pairs)} pairs to {run.path / 'pairs.jsonl'}")
        return

    text = read_text(Path(args.verdicts)).lower()
    verdicts = dict(re.findall(r"(\d+)[ \t]+(a|b|tie)\b", text))
    winners = {}
    for n, (a, b) in enumerate(orders):
        verdict = verdicts.get(f"{n + 1}")
        if not verdict or len(text.split()) != 2 * len(orders):
            raise InputError(
                f"{args.verdicts}: it needs one verdict for each of the pairs 1 to {len(orders)}: A, B or tie"
            )
        winners[examples[n]["id"]] = {"a": a, "b": b, "tie": "tie"}[verdict]
    preference = {"changed": len(changed) / len(run.rows("after_rl")), "winners": winners}
    write_json(run.path / "preference.json", preference)
    share, wins, losses, ties, p = tally(preference)
    print(f"RL changed {share} of the outputs. Of {len(examples)} such pairs, the reader preferred")
    print(f"after RL: {wins}, {args.against}: {losses}, neither: {ties}\nSign test, p: {p}")


if __name__ == "__main__":
    launch(main, Args)
