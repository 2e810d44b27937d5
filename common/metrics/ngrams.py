"""N-gram matching for CIDEr-D and BLEU. Tokens are compared, never hashed, so n-grams cannot collide."""

import torch
from torch import Tensor

from common.padding import PAD

ORDERS = 4


def count_ngrams(candidates: Tensor, references: Tensor) -> Tensor:
    """How often the n-gram that starts at each position of a candidate occurs in each of its references.

    candidates [N, T], references [N, R, L] -> [ORDERS, T, R, N], with 0 where no whole n-gram starts.
    N comes last because short inner dimensions defeat the CPU's vector instructions.
    """
    (n, t), (_, r, length) = candidates.shape, references.shape
    ours = candidates.masked_fill(candidates == PAD, -1).T.int().contiguous()
    theirs = references.permute(2, 1, 0).int().contiguous()
    same = (ours[:, None, None] == theirs).view(torch.uint8)  # [T, L, R, N]
    dtype = torch.uint8 if length < 256 else torch.int32
    counts, match = same.new_zeros(ORDERS, t, r, n, dtype=dtype), same
    for order in range(min(ORDERS, t, length)):
        if order:
            match = match[:-1, :-1] & same[order:, order:]
        counts[order, : t - order] = match.sum(1, dtype=dtype)
    return counts.float()


def match_ngrams(candidates: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    """Counts of each n-gram in its own candidate [ORDERS, T, 1, B * K] and in the references [ORDERS, T, R, B * K].

    candidates [B, K, T], references [B, R, L].
    """
    rows = candidates.flatten(0, 1)
    return count_ngrams(rows, rows[:, None]), count_ngrams(rows, references.repeat_interleave(candidates.shape[1], 0))
