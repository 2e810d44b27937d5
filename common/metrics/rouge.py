"""ROUGE-L (Lin, 2004), equal to the COCO scorer's."""

import torch
from torch import Tensor

from common.padding import PAD, trim

_BETA = 1.2


def rouge_l(candidates: Tensor, references: Tensor) -> Tensor:
    """candidates [B, K, T], references [B, R, L] -> [B, K], from 0 to 1."""
    references = trim(references)[:, None]
    real = references != PAD
    # table[..., j] is the longest subsequence common to the words so far and the reference's first j words.
    table = candidates.new_zeros(*candidates.shape[:2], references.shape[2], references.shape[3] + 1)
    for word in trim(candidates).unbind(-1):
        match = (references == word[..., None, None]) & real
        table[..., 1:] = torch.maximum(table[..., 1:], table[..., :-1] + match).cummax(-1).values
    common = table[..., -1]  # [B, K, R]
    precision = common.amax(-1) / (candidates != PAD).sum(-1).clamp(min=1)
    recall = (common / real.sum(-1).clamp(min=1)).amax(-1)
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision).clamp(min=1e-20)
