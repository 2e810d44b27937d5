"""What every task's `evaluate` is made of: decoding a split, and collecting its scores in an `Evaluation`."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from statistics import fmean
from typing import Any, ParamSpec
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from common.data.batches import Batch, Columns, Split, row_of
from common.decoding import beam_search
from common.metrics.text_stats import text_stats
from common.models.generator import Generator, frozen
from common.padding import END, PAD, Rows
from common.rewards import Reward
from common.scoring import teacher_force

_P = ParamSpec("_P")

_SHOWN = 5  # examples that every evaluation shows
OUTPUTS_AT_ONCE = 250  # sequences in a small model's evaluation batch, counting each beam


@dataclass
class Evaluation:
    scores: dict[str, float]
    predictions: list[dict[str, Any]] = field(default_factory=list)  # for every example: id, text and its own scores
    samples: list[dict[str, str]] = field(default_factory=list)  # the same few each time: id, input, output, reference
    variants: dict[str, str] = field(default_factory=dict)  # score name -> its variant, for the closing table


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def cache_by_weights(*networks: Any) -> Callable[[Callable[_P, Evaluation]], Callable[_P, Evaluation]]:
    """A decorator. If the networks' weights and the arguments are those of an earlier call, return that call's result.

    The cache holds weak references. `Run` keeps the validations of its checkpoints alive.
    """

    def decorate(evaluate: Callable[_P, Evaluation]) -> Callable[_P, Evaluation]:
        earlier: WeakValueDictionary[Hashable, Evaluation] = WeakValueDictionary()

        @wraps(evaluate)
        def remembering(*arguments: _P.args, **options: _P.kwargs) -> Evaluation:
            digest = hashlib.sha256()
            for network in networks:
                for weight in network.state_dict().values():
                    digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
            key = digest.digest(), arguments, tuple(options.items())
            evaluation = earlier.get(key) or evaluate(*arguments, **options)
            earlier[key] = evaluation
            return evaluation

        return remembering

    return decorate


def decode(
    model: Generator,
    split: Split,
    beam_size: int,
    max_length: int,
    mask_repeats: bool = False,
    outputs_at_once: int = OUTPUTS_AT_ONCE,
) -> list[str]:
    """Each example's likeliest text, by beam search. A beam of 1 is greedy."""

    def decode_batch(batch: Batch) -> Columns:
        beam = beam_search(model, model.encode(batch.inputs), beam_size, max_length, mask_repeats)
        return {"text": batch.texts(beam[:, :1])}

    with frozen(model):
        return split.map_batches(decode_batch, outputs_at_once // beam_size, "Decoding")["text"]


@dataclass
class Decoded:
    """A split's outputs, and how well the model predicts its references."""

    texts: list[str]
    tokens: Rows
    rewards: Columns  # `reward` and its parts
    xe_loss: float  # the mean over the references' tokens
    token_accuracy: float

    @property
    def truncated(self) -> list[bool]:
        return [END not in row for row in self.tokens]


def decode_and_score(
    model: Generator,
    split: Split,
    beam_size: int,
    max_length: int,
    reward: Reward | None = None,
    mask_repeats: bool = False,
    outputs_at_once: int = OUTPUTS_AT_ONCE,
) -> Decoded:
    """As `decode`. It also rewards the outputs and scores the references, and encodes each input only once."""

    def score_batch(batch: Batch) -> dict[str, list[str] | Tensor]:
        memory = model.encode(batch.inputs)
        best = beam_search(model, memory, beam_size, max_length, mask_repeats)[:, :1]
        log_prob, is_predicted = teacher_force(model, memory, batch.targets, forbid=False).log_prob_and_accuracy()
        rewards = reward(batch, best) if reward else {}
        return {
            "text": batch.texts(best),
            "tokens": best[:, 0],
            "log_prob": log_prob.sum((1, 2)),
            "predicted": is_predicted.sum((1, 2)),
            "targets": (batch.targets != PAD).sum((1, 2)),
            **{name: values[:, 0] for name, values in rewards.items()},
        }

    with frozen(model):
        columns = split.map_batches(score_batch, outputs_at_once // beam_size, "Evaluating")
    target_count = sum(columns.pop("targets"))
    xe_loss = -sum(columns.pop("log_prob")) / target_count
    token_accuracy = sum(columns.pop("predicted")) / target_count
    texts = columns.pop("text")
    tokens = columns.pop("tokens")
    return Decoded(texts, tokens, columns, xe_loss, token_accuracy)


def make_evaluation(
    columns: Columns,
    scores: dict[str, float],
    truncated: Sequence[bool],
    inputs: Sequence[str],
    references: Sequence[str],
) -> Evaluation:
    """`columns` are the predictions' fields, starting with `id` and `text`. `scores` are those of the whole split.

    The mean of each column of floats becomes a score too. A few of the `inputs` and `references` are shown as samples.
    """
    texts = columns["text"]
    means = {}
    for name, values in columns.items():
        numbers = [value for value in values if isinstance(value, float) and not math.isnan(value)]
        if numbers and name != "id":
            means[name] = fmean(numbers)
    predictions = [row_of(columns, n) for n in range(len(texts))]

    samples = []
    for n in range(0, len(texts), math.ceil(len(texts) / _SHOWN)):
        sample = {"id": columns["id"][n], "input": inputs[n], "output": texts[n], "reference": references[n]}
        samples.append({name: one_line(str(text).replace("\n", " | ")) for name, text in sample.items()})
    return Evaluation(means | scores | text_stats(texts) | {"truncated": fmean(truncated)}, predictions, samples)
