"""Questions that a reward should not pay for. Capitalised runs and numbers stand in for entities."""

import random
from collections.abc import Iterable, Iterator
from itertools import groupby

import torch
from torch import Tensor

from common.questions.data import Batch, Item, Split

_TRIES = 20  # other passages that are looked at for one false question


def _entities(words: list[str]) -> Iterator[tuple[str, int, int]]:
    """Each one's type, start and stop. The capital that opens a sentence does not count."""

    def kind(i: int) -> str:
        named = words[i][0].isupper() and i > 0 and words[i - 1][-1] not in ".?!"
        return "number" if words[i][0].isdigit() else "name" if named else ""

    for name, run in groupby(range(len(words)), kind):
        if name and (places := list(run)):
            yield name, places[0], places[-1] + 1


def _swapped(question: list[str], donors: Iterable[list[str]], avoid: list[str], rng: random.Random) -> list[str]:
    """One entity replaced by one of its type from the first donor that has any with no word in `avoid`."""
    own, taken = list(_entities(question)), {word.lower() for word in avoid}
    for donor in donors if own else []:
        new = [(kind, donor[a:b]) for kind, a, b in _entities(donor) if taken.isdisjoint(map(str.lower, donor[a:b]))]
        if swaps := [(a, b, words) for kind, a, b in own for other, words in new if kind == other]:
            start, stop, words = rng.choice(swaps)
            return question[:start] + words + question[stop:]
    return []


def _false_question(kind: str, item: Item, split: Split, rng: random.Random) -> list[str]:
    question, passage = item.question, item.passage.words
    drawn = (rng.choice(split.items) for _ in range(_TRIES))
    others = (other for other in drawn if other.example["context"] != item.example["context"])
    match kind:
        case "mismatched":
            return next((other.question for other in others), [])
        case "outside_entity":
            return _swapped(question, (other.passage.words for other in others), passage + question, rng)
        case "inside_entity":
            return _swapped(question, [passage], question, rng)
        case "copied":  # a stretch near the answer, half the time behind the real question's first word
            start = max(0, item.passage.span.start - rng.randrange(len(question) + 1))
            return question[: rng.randrange(2)] + passage[start : start + len(question)] + question[-1:]
        case "shuffled":
            return rng.sample(question, len(question))
        case "repeated":
            return question[:-1] * 2 + question
    raise ValueError(kind)


def with_false_questions(batch: Batch, split: Split, kinds: Iterable[str], seed: int | None = None) -> Tensor:
    """The real question, then one of each kind: ids [B, 1 + kinds, T]. Where none can be made, the row is all PAD.

    Without a `seed`, they follow torch's.
    """
    rng = random.Random(int(torch.randint(2**62, ())) if seed is None else seed)
    groups = [[item.question, *(_false_question(kind, item, split, rng) for kind in kinds)] for item in batch.items]
    return split.questions(groups)
