"""ROUGE-L (Lin, 2004), equal to the COCO scorer's."""

from collections.abc import Callable

import torch
from torch import Tensor

from common.metrics.ngrams import text_chunks
from common.padding import PAD, trim

_BETA = 1.2


def rouge_l(candidates: Tensor, references: Tensor) -> Tensor:
    """candidates [B, K, T], references [B, R, L] -> [B, K], from 0 to 1."""
    references = trim(references)[:, None]
    _, _, per_example, length = references.shape
    real = references != PAD

    # table[..., j] is the longest subsequence common to the words so far and the reference's first j words.
    table = candidates.new_zeros(*candidates.shape[:2], per_example, length + 1)
    for word in trim(candidates).unbind(-1):
        match = (references == word[..., None, None]) & real
        extended = torch.maximum(table[..., 1:], table[..., :-1] + match)
        table[..., 1:] = extended.cummax(-1).values
    common = table[..., -1]  # [B, K, R]

    # Precision and recall each take their best reference.
    own_lengths = (candidates != PAD).sum(-1).clamp(min=1)
    their_lengths = real.sum(-1).clamp(min=1)
    precision = common.amax(-1) / own_lengths
    recall = (common / their_lengths).amax(-1)
    denominator = (recall + _BETA**2 * precision).clamp(min=1e-20)
    return (1 + _BETA**2) * precision * recall / denominator


def text_rouge_l(texts: list[str], references: list[list[str]], tokenize: Callable[[str], list[str]]) -> Tensor:
    """`rouge_l` [N] of texts, each with its references, times 100."""
    chunks = text_chunks(texts, references, tokenize)
    return 100 * torch.cat([rouge_l(ours, theirs) for ours, theirs in chunks])[:, 0]
