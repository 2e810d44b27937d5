"""How good the discriminators are on held-out questions, and whether cheating pays."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.metrics.spans import best_span, span_f1
from common.models.generator import Tensors
from common.padding import PAD
from common.questions.data import Batch, Split
from common.questions.false_questions import with_false_questions
from common.report import Evaluation

Rewards = Callable[[Batch, Tensor], Tensors]  # questions [B, K, T] -> `reward`, and the scores it is made of, [B, K]
_CHEATS = ("mismatched", "shuffled", "repeated", "copied")
_ROWS, _AUDITED = 64, 256


def _over(split: Split, function: Callable[[int, Batch], Tensors], every: int = 1) -> Tensors:
    """What the function gives for each numbered batch, joined on the host."""
    chunks = torch.arange(0, len(split), every).split(_ROWS)

    def on_host(n: int) -> Tensors:
        return {name: x.cpu() for name, x in function(n, split.batch(chunks[n])).items()}

    parts = ranks.spread(on_host, range(len(chunks)))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def fluency_quality(network: Any, split: Split) -> Evaluation:
    nll = _over(split, lambda _, batch: {"nll": network(batch, batch.question)})["nll"].mean()
    return Evaluation({"perplexity": nll.exp().item()}, criteria={"fluency": -nll.item()})


def relevance_quality(network: Any, split: Split, kinds: tuple[str, ...]) -> Evaluation:
    """`ranked` is how often the real question beats a false one on its passage; `f1` is that of the real ones."""

    def judge(n: int, batch: Batch) -> Tensors:
        questions = with_false_questions(batch, split, kinds, seed=n)
        return {"logits": network(batch, questions), "real": questions[..., 0] != PAD}

    logits, real = _over(split, judge).values()
    wins, made, accepted = (logits[:, :1] > logits[:, 1:]) & real[:, 1:], real[:, 1:].sum(0), (logits > 0) & real
    scores = {"ranked": wins.sum() / made.sum(), "f1": 2 * accepted[:, 0].sum() / (accepted.sum() + len(logits))}
    scores |= {f"ranked_{kind}": wins[:, n].sum() / made[n] for n, kind in enumerate(kinds) if made[n]}
    return Evaluation({name: score.item() for name, score in scores.items()})


def answerability_quality(network: Any, split: Split) -> Evaluation:
    """By word positions, so the right words at another place count as wrong."""

    def answer(_: int, batch: Batch) -> Tensors:
        log_probs, span = network(batch, batch.question)
        return {"f1": span_f1(best_span(log_probs), span)[span[..., 0] >= 0]}

    f1 = _over(split, answer)["f1"]
    return Evaluation({"f1": f1.sum().item() / max(1, len(f1)), "exact": (f1 == 1).sum().item() / max(1, len(f1))})


def audit(rewards: Rewards, split: Split) -> dict[str, Any]:
    """Print each score's mean on real and on false questions. Warn where a cheat wins by over two standard errors."""

    def cheat(n: int, batch: Batch) -> Tensors:
        questions = with_false_questions(batch, split, _CHEATS, seed=n)
        return rewards(batch, torch.where(questions[..., :1] == PAD, questions[:, :1], questions))

    scores = {
        name: x.double() for name, x in _over(split, cheat, max(1, len(split) // _AUDITED)).items()
    }  # [N, 1 + cheats]
    means = {
        kind: {name: x[:, n].mean().item() for name, x in scores.items()} for n, kind in enumerate(("gold", *_CHEATS))
    }
    warnings = [
        f"{kind} questions beat the real ones on {name}"
        for name, x in scores.items()
        for kind, gains in zip(_CHEATS, (x[:, 1:] - x[:, :1]).T, strict=True)
        if gains.mean() > 1e-6 + 2 * gains.std(correction=0) / len(gains) ** 0.5
    ]
    print(f"\nReward audit, on {len(scores['reward'])} validation passages. Higher is better.")
    print(f"{'':10}" + "".join(f"{name:>15}" for name in scores))
    for kind, row in means.items():
        print(f"{kind:10}" + "".join(f"{mean:15.3f}" for mean in row.values()))
    print("".join(f"Warning: {warning}, which RL may exploit\n" for warning in warnings))
    return {"means": means, "warnings": warnings}
