"""False questions, how good the discriminators are on held-out ones, and whether cheating pays."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from common.data.text import SENTENCE_ENDS
from common.errors import warn
from common.padding import PAD, pad_groups, send
from common.questions.data import Batch, Item, Passage, Split
from common.questions.discriminators import best_span
from common.report import Evaluation
from common.task import Reward

_CHEATS = ("mismatched", "shuffled", "repeated", "copied", "cloze")
_BATCH_SIZE = 64


def _entities(words: list[str]) -> Iterator[tuple[str, int, int]]:
    """Capitalised runs and numbers stand in for them. Each is its kind, its start and its stop."""

    def kind_at(i: int) -> str:
        is_name = words[i][0].isupper() and i > 0 and words[i - 1][-1] not in SENTENCE_ENDS
        return "number" if words[i][0].isdigit() else "name" if is_name else ""

    for kind, run in groupby(range(len(words)), kind_at):
        places = list(run)
        if kind:
            yield kind, places[0], places[-1] + 1


def _swap_entity(question: list[str], donors: Iterable[list[str]], avoid: list[str], rng: random.Random) -> list[str]:
    """Replace one entity by another of its kind, from the first donor text that has one with no word in `avoid`."""
    entities = list(_entities(question))
    avoided = set(map(str.lower, avoid))
    for donor in donors if entities else ():
        offered = [(kind, donor[start:stop]) for kind, start, stop in _entities(donor)]
        swaps = []
        for kind, start, stop in entities:
            fitting = [words for other, words in offered if other == kind and avoided.isdisjoint(map(str.lower, words))]
            swaps += [question[:start] + words + question[stop:] for words in fitting]
        if swaps:
            return rng.choice(swaps)
    return []


def cloze(passage: Passage, before: int = 8, after: int = 6, blank: str = "what") -> list[str]:
    """The answer's own sentence, with `blank` in the answer's place and at most so many words on each side.

    With a question mark after it, any reader can answer it. There is none if the passage does not hold the answer.
    """
    words, span, _ = passage
    sides = words[: span.start][::-1][:before], words[span.stop :][:after]
    left, right = (list(takewhile(lambda word: word[-1] not in SENTENCE_ENDS, side)) for side in sides)
    return [*reversed(left), blank, *right] if span else []


def _false_question(kind: str, item: Item, split: Split, rng: random.Random) -> list[str]:
    """Its words, or none if this example allows no false question of that kind."""
    _, question, passage = item
    drawn = (rng.choice(split.items) for _ in range(20))
    others = (other for other in drawn if other.example["context"] != item.example["context"])
    match kind:
        case "mismatched":
            return next((other.question for other in others), [])
        case "outside_entity":
            return _swap_entity(question, (other.passage.words for other in others), passage.words + question, rng)
        case "inside_entity":
            return _swap_entity(question, [passage.words], question, rng)
        case "copied":  # a stretch near the answer, dressed as a question: half the time with the real first word
            start = max(0, passage.span.start - rng.randrange(len(question) + 1))
            return question[: rng.randrange(2)] + passage.words[start : start + len(question)] + question[-1:]
        case "cloze":  # half the time, the real question's first word is the blank
            blank = rng.choice(["what", question[0].lower()])
            words = cloze(passage, before=rng.randint(4, 12), after=rng.randint(2, 10), blank=blank)
            return words and words + question[-1:]
        case "shuffled":
            return rng.sample(question, len(question))
    return question[:-1] + question[:-1] + question  # repeated


def with_false_questions(batch: Batch, split: Split, kinds: Iterable[str], seed: Any = None) -> Tensor:
    """The real question, then one of each kind: ids [B, 1 + kinds, T]. Where none can be made, the row is all PAD.

    Without a `seed`, one is drawn from torch's generator.
    """
    rng = random.Random(int(torch.randint(2**62, ())) if seed is None else seed)
    groups = [[item.question, *(_false_question(kind, item, split, rng) for kind in kinds)] for item in batch.items]
    return send(pad_groups(list(map(split.question_ids, groups))), batch.source.device)


@torch.no_grad()
def quality(name: str, network: Any, split: Split, kinds: tuple[str, ...]) -> Evaluation:
    """A small discriminator's scores. The relevance classifier is tried on those `kinds` of false question."""

    def measure(batch: Batch) -> dict[str, Any]:
        questions = with_false_questions(batch, split, kinds, seed=str(batch.examples[0]["id"]))
        scores = network(batch, questions)
        if name != "answerability":
            return {"scores": scores.where(questions[..., 0] != PAD, torch.nan)}

        # F1 by word positions, so the right words at another place count as wrong.
        ours, theirs = best_span(scores[0])[:, 0], scores[1][:, 0]
        common = torch.minimum(ours, theirs)[:, 1] - torch.maximum(ours, theirs)[:, 0] + 1
        f1 = 2 * common.clamp(min=0) / ((ours + theirs).diff()[:, 0] + 2)
        return {"scores": f1.where(theirs[:, 0] >= 0, torch.nan)}

    scores = torch.tensor(split.measure(_BATCH_SIZE, measure)["scores"])
    exists = ~scores.isnan()
    if name == "fluency":
        means = {"perplexity": scores.mean().exp()}
    elif name == "answerability":
        means = {"f1": scores[exists].mean(), "exact": (scores[exists] == 1).float().mean()}
    else:  # `ranked` is how often the real question beats a false one on its passage; `f1` is that of the real ones
        wins = (scores[:, :1] > scores[:, 1:]).sum(0)
        contests = exists[:, 1:].sum(0)
        accepted = scores > 0
        means = {"ranked": wins.sum() / contests.sum(), "f1": 2 * accepted[:, 0].sum() / (accepted.sum() + len(scores))}
        means |= {f"ranked_{kind}": wins[n] / contests[n] for n, kind in enumerate(kinds) if contests[n]}
    return Evaluation({key: mean.nan_to_num().item() for key, mean in means.items()})


def audit(reward: Reward, split: Split) -> dict[str, Any]:
    """Print each score's mean on real and on false questions, and warn where a cheat wins."""

    def measure(batch: Batch) -> dict[str, Any]:
        questions = with_false_questions(batch, split, _CHEATS, seed=str(batch.examples[0]["id"]))
        missing = questions[..., :1] == PAD  # the real question stands in for a cheat that could not be made
        return reward(replace(batch, has_words=True), torch.where(missing, questions[:, :1], questions))

    thinned = Split(split.task, "audit", split.examples[:: max(1, len(split) // 256)])
    scores = thinned.measure(_BATCH_SIZE, measure)
    print("\nReward audit. Higher is better.\n" + " " * 10 + "".join(f"{name:>15}" for name in scores))
    means = {}
    warnings = []
    for column, kind in enumerate(("gold", *_CHEATS)):
        means[kind] = {name: fmean(row[column] for row in rows) for name, rows in scores.items()}
        print(f"{kind:10}" + "".join(f"{mean:15.3f}" for mean in means[kind].values()))
        gains = torch.tensor([row[column] - row[0] for row in scores["reward"]])
        if gains.mean() > 1e-6 + 2 * gains.std(correction=0) / len(gains) ** 0.5:  # two standard errors
            warnings.append(f"{kind} questions beat the real ones on reward")
    for warning in warnings:
        warn(f"{warning}, which RL may exploit")
    return {"means": means, "warnings": warnings}
