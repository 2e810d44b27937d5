"""False questions. The relevance classifier learns to reject them, and the audit checks that they earn less reward."""

import random
from collections.abc import Iterable, Iterator
from itertools import groupby, product, takewhile

import torch
from torch import Tensor

from common.data.text import SENTENCE_ENDS
from common.padding import pad_groups, send
from common.questions.data import Batch, Item, Split
from common.questions.passages import Passage


def _entities(words: list[str]) -> Iterator[tuple[str, slice]]:
    """Each entity's kind and position. An entity is a run of numbers, or of capitalised words inside a sentence."""

    def kind_at(i: int) -> str:
        if words[i][0].isdigit():
            return "number"
        opens_sentence = i == 0 or words[i - 1][-1] in SENTENCE_ENDS
        return "name" if words[i][0].isupper() and not opens_sentence else ""

    for kind, run in groupby(range(len(words)), kind_at):
        positions = list(run)
        if kind:
            yield kind, slice(positions[0], positions[-1] + 1)


def _swap_entity(
    question: list[str],
    donors: Iterable[list[str]],
    avoid: list[str],
    rng: random.Random,
) -> list[str]:
    """Replace one of the question's entities by an entity of the same kind that has no word in `avoid`.

    The new entity comes from the first of the `donors` that has such an entity. If none has, the result is empty.
    """
    entities = list(_entities(question))
    if not entities:
        return []
    avoided = set(map(str.lower, avoid))
    for donor in donors:
        swaps = []
        for (kind, old), (new_kind, new) in product(entities, _entities(donor)):
            if kind == new_kind and avoided.isdisjoint(map(str.lower, donor[new])):
                swapped = question.copy()
                swapped[old] = donor[new]
                swaps.append(swapped)
        if swaps:
            return rng.choice(swaps)
    return []


def _inside_sentence(word: str) -> bool:
    return word[-1] not in SENTENCE_ENDS


def cloze(passage: Passage, before: int = 8, after: int = 6, blank: str = "what") -> list[str]:
    """The answer's sentence with `blank` in place of the answer, cut to `before` and `after` words around the blank.

    It is a poor question, but any reader can answer it. The result is empty if the answer is not in the passage.
    """
    words, span, _ = passage
    if not span:
        return []
    backwards = words[: span.start][::-1]
    left = list(takewhile(_inside_sentence, backwards[:before]))
    right = takewhile(_inside_sentence, words[span.stop :][:after])
    return [*reversed(left), blank, *right]


def _false_question(kind: str, item: Item, split: Split, rng: random.Random) -> list[str]:
    """The words of a false question of this kind, or an empty list if none can be made for this example."""
    _, question, passage = item
    drawn = (rng.choice(split.items) for _ in range(20))
    others = (other for other in drawn if other.example["context"] != item.example["context"])
    match kind:
        case "mismatched":
            return next((other.question for other in others), [])
        case "outside_entity":
            donors = (other.passage.words for other in others)
            return _swap_entity(question, donors, passage.words + question, rng)
        case "inside_entity":
            return _swap_entity(question, [passage.words], question, rng)
        case "copied":  # words near the answer, with the question's last token and half the time its first word
            words_before = rng.randrange(len(question) + 1)
            start = max(0, passage.span.start - words_before)
            copied = passage.words[start:][: len(question)]
            return question[: rng.randrange(2)] + copied + question[-1:]
        case "cloze":  # half the time, the real question's first word is the blank
            blank = rng.choice(["what", question[0].lower()])
            before = rng.randint(4, 12)
            after = rng.randint(2, 10)
            words = cloze(passage, before, after, blank)
            return words and words + question[-1:]
        case "shuffled":
            return rng.sample(question, len(question))
        case "repeated":
            return question[:-1] + question[:-1] + question
    raise ValueError(f"unknown kind of false question: {kind}")


def with_false_questions(batch: Batch, split: Split, kinds: Iterable[str], seed: int | str | None = None) -> Tensor:
    """For each passage, the real question and then a false one of each kind, as word ids [B, 1 + kinds, T].

    A false question that cannot be made is all PAD. Without a `seed`, one is drawn from torch's random generator.
    """
    if seed is None:
        seed = int(torch.randint(2**62, ()))
    rng = random.Random(seed)
    groups = []
    for item in batch.items:
        false = [_false_question(kind, item, split, rng) for kind in kinds]
        groups.append([split.question_ids(words) for words in [item.question, *false]])
    return send(pad_groups(groups), batch.source.device)
