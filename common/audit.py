"""How good the discriminators are on held-out questions, and whether cheating pays."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from common.data.false_questions import with_false_questions
from common.data.questions import Batch, Split
from common.metrics.spans import best_span, span_f1
from common.models.generator import Tensors
from common.padding import PAD
from common.report import Evaluation

Rewards = Callable[[Batch, Tensor], Tensors]  # questions [B, K, T] -> `reward`, and the scores it is made of, [B, K]
_CHEATS = ("mismatched", "shuffled", "repeated", "copied")
_ROWS, _AUDITED = 64, 256


def _batches(split: Split, every: int = 1) -> Iterator[Batch]:
    return map(split.batch, torch.arange(0, len(split), every).split(_ROWS))


def fluency_quality(network: Any, split: Split) -> Evaluation:
    nll = torch.cat([network(batch, batch.question) for batch in _batches(split)]).mean()
    return Evaluation({"perplexity": nll.exp().item()}, criteria={"fluency": -nll.item()})


def relevance_quality(network: Any, split: Split, kinds: tuple[str, ...]) -> Evaluation:
    """`ranked` is how often the real question beats a false one on its passage; `f1` is that of the real ones."""
    groups = [(batch, with_false_questions(batch, split, kinds, seed=n)) for n, batch in enumerate(_batches(split))]
    logits = torch.cat([network(*group) for group in groups])
    real = torch.cat([questions[..., 0] != PAD for _, questions in groups])
    wins, made, accepted = (logits[:, :1] > logits[:, 1:]) & real[:, 1:], real[:, 1:].sum(0), (logits > 0) & real
    scores = {"ranked": wins.sum() / made.sum(), "f1": 2 * accepted[:, 0].sum() / (accepted.sum() + len(logits))}
    scores |= {f"ranked_{kind}": wins[:, n].sum() / made[n] for n, kind in enumerate(kinds) if made[n]}
    return Evaluation({name: score.item() for name, score in scores.items()})


def answerability_quality(network: Any, split: Split) -> Evaluation:
    """By word positions, so the right words at another place count as wrong."""
    answers = (network(batch, batch.question) for batch in _batches(split))
    f1 = torch.cat([span_f1(best_span(log_probs), span)[span[..., 0] >= 0] for log_probs, span in answers])
    return Evaluation({"f1": f1.sum().item() / max(1, len(f1)), "exact": (f1 == 1).sum().item() / max(1, len(f1))})


def audit(rewards: Rewards, split: Split) -> dict[str, Any]:
    """Print each score's mean on real and on false questions. Warn where a cheat wins by over two standard errors."""
    parts = []
    for n, batch in enumerate(_batches(split, every=max(1, len(split) // _AUDITED))):
        questions = with_false_questions(batch, split, _CHEATS, seed=n)
        parts.append(rewards(batch, torch.where(questions[..., :1] == PAD, questions[:, :1], questions)))
    scores = {name: torch.cat([part[name] for part in parts]).double() for name in parts[0]}  # [N, 1 + cheats]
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
