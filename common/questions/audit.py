"""False questions, how good the discriminators are on held-out ones, and whether cheating pays."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, product, takewhile
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.data.batches import Tensors
from common.data.text import SENTENCE_ENDS
from common.errors import warn
from common.padding import PAD, pad_groups, send
from common.questions.data import Batch, Item, Passage, Split
from common.questions.discriminators import best_span
from common.report import Evaluation
from common.rewards import Reward

_CHEATS = ("mismatched", "shuffled", "repeated", "copied", "cloze")
_BATCH_SIZE = 64
_AUDITED = 256  # a split of twice as many passages, or more, is thinned out


def _entities(words: list[str]) -> Iterator[tuple[str, slice]]:
    """The kind and the place of each. Capitalised runs and numbers stand in for entities."""

    def kind_at(i: int) -> str:
        if words[i][0].isdigit():
            return "number"
        opens_sentence = i == 0 or words[i - 1][-1] in SENTENCE_ENDS
        return "name" if words[i][0].isupper() and not opens_sentence else ""

    for kind, run in groupby(range(len(words)), kind_at):
        places = list(run)
        if kind:
            yield kind, slice(places[0], places[-1] + 1)


def _swap_entity(
    question: list[str],
    donors: Iterable[list[str]],
    avoid: list[str],
    rng: random.Random,
) -> list[str]:
    """Replace one entity by another of its kind, from the first donor text that has one with no word in `avoid`."""
    entities = list(_entities(question))
    if not entities:
        return []
    avoided = set(map(str.lower, avoid))
    for donor in donors:
        swaps = []
        for (kind, old), (its_kind, new) in product(entities, _entities(donor)):
            if kind == its_kind and avoided.isdisjoint(map(str.lower, donor[new])):
                swapped = question.copy()
                swapped[old] = donor[new]
                swaps.append(swapped)
        if swaps:
            return rng.choice(swaps)
    return []


def _inside_sentence(word: str) -> bool:
    return word[-1] not in SENTENCE_ENDS


def cloze(passage: Passage, before: int = 8, after: int = 6, blank: str = "what") -> list[str]:
    """The answer's own sentence, with `blank` in the answer's place and at most so many words on each side.

    With a question mark after it, any reader can answer it. There is none if the passage does not hold the answer.
    """
    words, span, _ = passage
    if not span:
        return []
    backwards = words[: span.start][::-1]
    left = list(takewhile(_inside_sentence, backwards[:before]))
    right = takewhile(_inside_sentence, words[span.stop :][:after])
    return [*reversed(left), blank, *right]


def _false_question(kind: str, item: Item, split: Split, rng: random.Random) -> list[str]:
    """Its words, or none if this example allows no false question of that kind."""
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
        case "copied":  # a stretch near the answer, dressed as a question: half the time with the real first word
            lead = rng.randrange(len(question) + 1)
            start = max(0, passage.span.start - lead)
            stretch = passage.words[start:][: len(question)]
            return question[: rng.randrange(2)] + stretch + question[-1:]
        case "cloze":  # half the time, the real question's first word is the blank
            blank = rng.choice(["what", question[0].lower()])
            before = rng.randint(4, 12)
            after = rng.randint(2, 10)
            words = cloze(passage, before, after, blank)
            return words and words + question[-1:]
        case "shuffled":
            return rng.sample(question, len(question))
    return question[:-1] + question[:-1] + question  # repeated


def with_false_questions(batch: Batch, split: Split, kinds: Iterable[str], seed: Any = None) -> Tensor:
    """The real question, then one of each kind: ids [B, 1 + kinds, T]. Where none can be made, the row is all PAD.

    Without a `seed`, one is drawn from torch's generator.
    """
    if seed is None:
        seed = int(torch.randint(2**62, ()))
    rng = random.Random(seed)
    groups = []
    for item in batch.items:
        false = [_false_question(kind, item, split, rng) for kind in kinds]
        groups.append([split.question_ids(words) for words in [item.question, *false]])
    return send(pad_groups(groups), batch.source.device)


@torch.no_grad()
def quality(name: str, network: Any, split: Split, kinds: tuple[str, ...]) -> Evaluation:
    """A small discriminator's scores. The relevance classifier is tried on those `kinds` of false question."""

    def measure(batch: Batch) -> dict[str, Any]:
        seed = str(batch.examples[0]["id"])
        questions = with_false_questions(batch, split, kinds, seed)
        scores = network(batch, questions)
        if name != "answerability":
            return {"scores": scores.where(questions[..., 0] != PAD, torch.nan)}

        # F1 by word positions, so the right words at another place count as wrong.
        log_probs, span = scores
        first, last = best_span(log_probs).unbind(2)
        real_first, real_last = span.unbind(2)
        shared = last.minimum(real_last) - first.maximum(real_first) + 1
        both_lengths = last - first + real_last - real_first + 2
        f1 = 2 * shared.clamp(min=0) / both_lengths
        return {"scores": f1.where(real_first >= 0, torch.nan)}

    scores = torch.tensor(split.measure(_BATCH_SIZE, measure)["scores"])  # [N, 1 + kinds]
    exists = ~scores.isnan()
    if name == "fluency":
        means = {"perplexity": scores.mean().exp()}
    elif name == "answerability":
        f1 = scores[exists]
        exact = (f1 == 1).float()
        means = {"f1": f1.mean(), "exact": exact.mean()}
    else:  # `ranked` is how often the real question beats a false one on its passage; `f1` is that of the real ones
        wins = (scores[:, :1] > scores[:, 1:]).sum(0)
        contests = exists[:, 1:].sum(0)
        accepted = scores > 0
        means = {
            "ranked": wins.sum() / contests.sum(),
            "f1": 2 * accepted[:, 0].sum() / (accepted.sum() + len(scores)),
        }
        for n, kind in enumerate(kinds):
            if contests[n]:
                means[f"ranked_{kind}"] = wins[n] / contests[n]
    return Evaluation({key: mean.nan_to_num().item() for key, mean in means.items()})


def joined(parts: list[Tensors]) -> Tensors:
    """The rewards of several batches as those of one."""
    whole = {}
    for name in parts[0]:
        whole[name] = torch.cat([part[name] for part in parts])
    return whole


def audit(reward: Reward, split: Split) -> dict[str, Any]:
    """Print each score's mean on real and on false questions, and warn where a cheat wins."""
    stride = max(1, len(split) // _AUDITED)
    indices = torch.arange(0, len(split), stride).split(_BATCH_SIZE)

    def measure(number: int) -> Tensors:
        batch = split.batch(indices[number].tolist())
        questions = with_false_questions(batch, split, _CHEATS, seed=number)
        missing = questions[..., :1] == PAD  # the real question stands in for a cheat that could not be made
        questions = torch.where(missing, questions[:, :1], questions)
        rewards = reward(replace(batch, has_words=True), questions)
        return {name: values.cpu().double() for name, values in rewards.items()}

    scores = joined(ranks.distributed_map(measure, range(len(indices))))  # each [N, 1 + cheats]

    print("\nReward audit. Higher is better.")
    print(" " * 10 + "".join(f"{name:>15}" for name in scores))
    means = {}
    warnings = []
    for column, kind in enumerate(("gold", *_CHEATS)):
        row = {}
        for name, values in scores.items():
            row[name] = values[:, column].nanmean().item()
        means[kind] = row
        print(f"{kind:10}" + "".join(f"{mean:15.3f}" for mean in row.values()))

        gains = scores["reward"][:, column] - scores["reward"][:, 0]
        standard_error = gains.std(correction=0) / len(gains) ** 0.5
        if gains.mean() > 1e-6 + 2 * standard_error:
            warnings.append(f"{kind} questions beat the real ones on reward")
    for warning in warnings:
        warn(f"{warning}, which RL may exploit")
    return {"means": means, "warnings": warnings}
