"""Questions that a reward should not pay for. Capitalised runs and numbers stand in for entities."""

import random
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from common.data.text import SENTENCE_ENDS
from common.questions.data import Batch, Item, Split

_TRIES = 20  # other passages that are looked at for one false question


class _Entity(NamedTuple):
    kind: str  # "number" or "name"
    start: int
    stop: int


def _entities(words: list[str]) -> Iterator[_Entity]:
    def kind_at(i: int) -> str | None:
        if words[i][0].isdigit():
            return "number"
        opens_sentence = i == 0 or words[i - 1][-1] in SENTENCE_ENDS
        if words[i][0].isupper() and not opens_sentence:
            return "name"
        return None

    for kind, run in groupby(range(len(words)), kind_at):
        if kind:
            places = list(run)
            yield _Entity(kind, places[0], places[-1] + 1)


def _swap_entity(question: list[str], donors: Iterable[list[str]], avoid: list[str], rng: random.Random) -> list[str]:
    """Replace one entity by another of its kind, from the first donor text that has one with no word in `avoid`."""
    entities = list(_entities(question))
    if not entities:
        return []
    avoided = {word.lower() for word in avoid}

    for donor in donors:
        replacements = []
        for kind, start, stop in _entities(donor):
            words = donor[start:stop]
            if avoided.isdisjoint(word.lower() for word in words):
                replacements.append((kind, words))
        swaps = [(entity, words) for entity in entities for kind, words in replacements if kind == entity.kind]
        if swaps:
            entity, words = rng.choice(swaps)
            return question[: entity.start] + words + question[entity.stop :]
    return []


def _other_items(item: Item, split: Split, rng: random.Random) -> Iterator[Item]:
    """Random examples on other passages."""
    for _ in range(_TRIES):
        other = rng.choice(split.items)
        if other.example["context"] != item.example["context"]:
            yield other


def _copied_span(item: Item, rng: random.Random) -> list[str]:
    """A stretch of the passage near the answer, dressed as a question: half the time with the real first word."""
    question = item.question
    start = max(0, item.passage.span.start - rng.randrange(len(question) + 1))
    stretch = item.passage.words[start : start + len(question)]
    opening = question[: rng.randrange(2)]
    return opening + stretch + question[-1:]


def _false_question(kind: str, item: Item, split: Split, rng: random.Random) -> list[str]:
    """Its words, or none if this example allows no false question of that kind."""
    question = item.question
    passage = item.passage.words
    others = _other_items(item, split, rng)
    match kind:
        case "mismatched":
            return next((other.question for other in others), [])
        case "outside_entity":
            donors = (other.passage.words for other in others)
            return _swap_entity(question, donors, passage + question, rng)
        case "inside_entity":
            return _swap_entity(question, [passage], question, rng)
        case "copied":
            return _copied_span(item, rng)
        case "shuffled":
            return rng.sample(question, len(question))
        case "repeated":
            return question[:-1] + question[:-1] + question
    raise ValueError(kind)


def with_false_questions(batch: Batch, split: Split, kinds: Iterable[str], seed: int | None = None) -> Tensor:
    """The real question, then one of each kind: ids [B, 1 + kinds, T]. Where none can be made, the row is all PAD.

    Without a `seed`, one is drawn from torch's generator.
    """
    if seed is None:
        seed = int(torch.randint(2**62, ()))
    rng = random.Random(seed)
    groups = []
    for item in batch.items:
        false = [_false_question(kind, item, split, rng) for kind in kinds]
        groups.append([item.question, *false])
    return split.questions(groups)
