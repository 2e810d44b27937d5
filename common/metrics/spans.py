"""What a reader's answer distributions say. `log_probs` [..., 2, P] are those of an answer's first and last word."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_LONGEST = 64  # words in an answer


def best_span(log_probs: Tensor) -> Tensor:
    """The likeliest span [..., 2]."""
    starts, ends = log_probs.unbind(-2)

    # For each first word, the best last word among the next _LONGEST.
    windows = pad(ends, (0, _LONGEST - 1), value=-torch.inf).unfold(-1, _LONGEST, 1)  # [..., P, _LONGEST]
    best_ends, offsets = windows.max(-1)

    first = (starts + best_ends).argmax(-1, keepdim=True)
    last = first + offsets.gather(-1, first)
    return torch.cat([first, last], -1)


def span_log_prob(log_probs: Tensor, span: Tensor) -> Tensor:
    """The mean of the two log-probabilities [...] of a span [..., 2]. One that starts at -1 is impossible."""
    chosen = log_probs.gather(-1, span.clamp(min=0)[..., None])  # [..., 2, 1]
    return chosen.mean((-2, -1)).masked_fill(span[..., 0] < 0, -torch.inf)


def span_f1(ours: Tensor, theirs: Tensor) -> Tensor:
    """The F1 [...] of the words of two spans [..., 2], which include their last words."""
    first = torch.maximum(ours[..., 0], theirs[..., 0])
    last = torch.minimum(ours[..., 1], theirs[..., 1])
    common = (last - first + 1).clamp(min=0)
    both_lengths = (ours + theirs).diff()[..., 0] + 2
    return 2 * common / both_lengths
