"""What a reader's answer distributions say. `log_probs` [..., 2, P] are those of an answer's first and last word."""

import torch
from torch import Tensor

_LONGEST = 64  # words in an answer


def best_span(log_probs: Tensor) -> Tensor:
    """The likeliest span [..., 2]."""
    ends, sizes = (
        torch.nn.functional.pad(log_probs[..., 1, :], (0, _LONGEST - 1), value=-torch.inf)
        .unfold(-1, _LONGEST, 1)
        .max(-1)
    )
    first = (log_probs[..., 0, :] + ends).argmax(-1, keepdim=True)
    return torch.cat([first, first + sizes.gather(-1, first)], -1)


def span_log_prob(log_probs: Tensor, span: Tensor) -> Tensor:
    """The mean of the two log-probabilities [...] of a span [..., 2]. One that starts at -1 is impossible."""
    return log_probs.gather(-1, span.clamp(min=0)[..., None]).mean((-2, -1)).masked_fill(span[..., 0] < 0, -torch.inf)


def span_f1(ours: Tensor, theirs: Tensor) -> Tensor:
    common = (torch.minimum(ours[..., 1], theirs[..., 1]) - torch.maximum(ours[..., 0], theirs[..., 0]) + 1).clamp(
        min=0
    )
    return 2 * common / ((ours + theirs).diff()[..., 0] + 2)
