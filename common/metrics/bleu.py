"""BLEU-1 to 4 (Papineni et al., 2002), equal to the COCO scorer's."""

import torch
from torch import Tensor

from common.metrics.ngrams import ORDERS, match_ngrams
from common.padding import PAD, trim


def bleu_counts(candidates: Tensor, references: Tensor) -> Tensor:
    """candidates [B, K, T], references [B, R, L] -> [B, K, 9]: 4 match counts, 4 totals, the reference length."""
    own, theirs = match_ngrams(trim(candidates), trim(references))
    matches = (torch.minimum(own, theirs.amax(2, keepdim=True)) / own.clamp(min=1)).sum((1, 2)).round()
    length = (candidates != PAD).sum(-1, keepdim=True)  # [B, K, 1]
    totals = (length - torch.arange(ORDERS, device=length.device)).clamp(min=0)
    lengths = (references != PAD).sum(-1)[:, None].expand(-1, length.shape[1], -1)  # [B, K, R]
    distance = (lengths - length + 0.25).abs().masked_fill(lengths == 0, torch.inf)  # a tie goes to the shorter
    closest = lengths.gather(-1, distance.argmin(-1, keepdim=True))
    return torch.cat([matches.T.unflatten(0, length.shape[:2]), totals, closest], -1)


def coco_bleu(counts: Tensor) -> Tensor:
    """[..., 9] -> BLEU-1 to 4 [..., 4], from 0 to 1. For corpus BLEU, add up the sentences' counts first."""
    matches, totals, closest = counts.split([ORDERS, ORDERS, 1], -1)
    log_precisions = ((matches + 1e-15) / (totals + 1e-9)).log()
    log_brevity = (1 - (closest + 1e-9) / (totals[..., :1] + 1e-15)).clamp(max=0)
    return (log_brevity + log_precisions.cumsum(-1) / torch.arange(1, ORDERS + 1, device=counts.device)).exp()
