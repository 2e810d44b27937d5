"""How good the discriminators are on held-out questions, and whether cheating pays."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.errors import warn
from common.metrics.spans import best_span, span_f1
from common.models.generator import Tensors
from common.padding import PAD
from common.questions.data import Batch, Split
from common.questions.false_questions import with_false_questions
from common.report import Evaluation

Discriminator = Callable[[Batch, Tensor], Any]  # it reads a batch's passages, and questions [B, K, T] on them
Rewards = Callable[[Batch, Tensor], Tensors]  # questions [B, K, T] -> `reward`, and the scores it is made of, [B, K]

_CHEATS = ("mismatched", "shuffled", "repeated", "copied", "cloze")
_BATCH_SIZE = 64
_AUDITED = 256  # a split of twice as many passages, or more, is thinned out


def _measure_split(split: Split, measure: Callable[[int, Batch], Tensors], every: int = 1) -> Tensors:
    """`measure(number, batch)` over the split's batches, joined on the host."""
    indices = torch.arange(0, len(split), every).split(_BATCH_SIZE)

    def on_host(number: int) -> Tensors:
        measured = measure(number, split.batch(indices[number]))
        return {name: values.cpu() for name, values in measured.items()}

    return join_batches(ranks.spread(on_host, range(len(indices))))


def join_batches(parts: list[Tensors]) -> Tensors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def fluency_quality(network: Discriminator, split: Split) -> Evaluation:
    def measure(_: int, batch: Batch) -> Tensors:
        return {"nll": network(batch, batch.question)}

    nll = _measure_split(split, measure)["nll"].mean()
    return Evaluation({"perplexity": nll.exp().item()})


def relevance_quality(network: Discriminator, split: Split, kinds: tuple[str, ...]) -> Evaluation:
    """`ranked` is how often the real question beats a false one on its passage; `f1` is that of the real ones."""

    def measure(number: int, batch: Batch) -> Tensors:
        questions = with_false_questions(batch, split, kinds, seed=number)
        return {"logits": network(batch, questions), "exists": questions[..., 0] != PAD}

    measured = _measure_split(split, measure)
    logits = measured["logits"]  # [N, 1 + kinds], the real question first
    exists = measured["exists"]

    wins = (logits[:, :1] > logits[:, 1:]) & exists[:, 1:]
    contests = exists[:, 1:].sum(0)
    accepted = (logits > 0) & exists
    scores = {
        "ranked": wins.sum() / contests.sum(),
        "f1": 2 * accepted[:, 0].sum() / (accepted.sum() + len(logits)),
    }
    for n, kind in enumerate(kinds):
        if contests[n]:
            scores[f"ranked_{kind}"] = wins[:, n].sum() / contests[n]
    return Evaluation({name: score.item() for name, score in scores.items()})


def answerability_quality(network: Discriminator, split: Split) -> Evaluation:
    """By word positions, so the right words at another place count as wrong."""

    def measure(_: int, batch: Batch) -> Tensors:
        log_probs, span = network(batch, batch.question)
        has_answer = span[..., 0] >= 0
        return {"f1": span_f1(best_span(log_probs), span)[has_answer]}

    f1 = _measure_split(split, measure)["f1"]
    count = max(1, len(f1))
    return Evaluation({"f1": f1.sum().item() / count, "exact": (f1 == 1).sum().item() / count})


def _winning_cheats(rewards: Tensor) -> list[str]:
    """A sentence for each cheat that beats the real questions by over two standard errors. rewards [N, 1 + cheats]"""
    found = []
    for column, kind in enumerate(_CHEATS, 1):
        gains = rewards[:, column] - rewards[:, 0]
        standard_error = gains.std(correction=0) / len(gains) ** 0.5
        if gains.mean() > 1e-6 + 2 * standard_error:
            found.append(f"{kind} questions beat the real ones on reward")
    return found


def audit(rewards: Rewards, split: Split) -> dict[str, Any]:
    """Print each score's mean on real and on false questions, and warn where a cheat wins."""

    def measure(number: int, batch: Batch) -> Tensors:
        questions = with_false_questions(batch, split, _CHEATS, seed=number)
        missing = questions[..., :1] == PAD  # the real question stands in for a cheat that could not be made
        scores = rewards(batch, torch.where(missing, questions[:, :1], questions))
        return {name: values.cpu().double() for name, values in scores.items()}

    scores = _measure_split(split, measure, every=max(1, len(split) // _AUDITED))  # each [N, 1 + cheats]
    means = {}
    for column, kind in enumerate(("gold", *_CHEATS)):
        means[kind] = {name: values[:, column].mean().item() for name, values in scores.items()}
    warnings = _winning_cheats(scores["reward"])

    print(f"\nReward audit, on {len(scores['reward'])} validation passages. Higher is better.")
    print(f"{'':10}" + "".join(f"{name:>15}" for name in scores))
    for kind, row in means.items():
        print(f"{kind:10}" + "".join(f"{mean:15.3f}" for mean in row.values()))
    for warning in warnings:
        warn(f"{warning}, which RL may exploit")
    print()
    return {"means": means, "warnings": warnings}
