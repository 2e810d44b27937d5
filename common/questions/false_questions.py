"""Questions that a reward should not pay for. Capitalised runs and numbers stand in for entities."""

import random
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from common.data.text import SENTENCE_ENDS
from common.questions.data import Batch, Item, Split
from common.questions.passages import Passage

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


def cloze(passage: Passage, before: int = 8, after: int = 6, blank: str = "what") -> list[str]:
    """The answer's own sentence, with `blank` in the answer's place and at most so many words on each side.

    With a question mark after it, any reader can answer it. There is none if the passage does not hold the answer.
    """
    if not passage.span:
        return []
    earlier = reversed(passage.words[: passage.span.start])
    left = list(islice(takewhile(_inside_sentence, earlier), before))
    later = passage.words[passage.span.stop :]
    right = list(islice(takewhile(_inside_sentence, later), after))
    return [*reversed(left), blank, *right]


def _inside_sentence(word: str) -> bool:
    return word[-1] not in SENTENCE_ENDS


def _random_cloze(item: Item, rng: random.Random) -> list[str]:
    """Its length varies, half the time the real question's first word is the blank, and it ends as that one does."""
    blank = rng.choice(["what", item.question[0].lower()])
    words = cloze(item.passage, before=rng.randint(4, 12), after=rng.randint(2, 10), blank=blank)
    return words + item.question[-1:] if words else []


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
        case "cloze":
            return _random_cloze(item, rng)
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
