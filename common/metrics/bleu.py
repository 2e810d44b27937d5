"""BLEU (Papineni et al., 2002): n-gram counts, and the variants that are computed from them."""

import re
import unicodedata
from collections.abc import Callable

import torch
from torch import Tensor

from common.data.text import Vocabulary
from common.metrics.ngrams import ORDERS, match_ngrams
from common.padding import PAD, trim, without_end

_ROWS = 250


def bleu_counts(candidates: Tensor, references: Tensor, shortest: bool = False) -> Tensor:
    """candidates [B, K, T], references [B, R, L] -> [B, K, 9]: 4 match counts, 4 totals, the reference length.

    That length is the one closest to the candidate's, or else the `shortest`.
    """
    own, theirs = match_ngrams(trim(candidates), trim(references))
    matches = (torch.minimum(own, theirs.amax(2, keepdim=True)) / own.clamp(min=1)).sum((1, 2)).round()
    length = (candidates != PAD).sum(-1, keepdim=True)  # [B, K, 1]
    totals = (length - torch.arange(ORDERS, device=length.device)).clamp(min=0)
    lengths = (references != PAD).sum(-1)[:, None].expand(-1, length.shape[1], -1)  # [B, K, R]
    distance = (lengths - (0 if shortest else length) + 0.25).abs()  # a tie goes to the shorter
    closest = lengths.gather(-1, distance.masked_fill(lengths == 0, torch.inf).argmin(-1, keepdim=True))
    return torch.cat([matches.T.unflatten(0, length.shape[:2]), totals, closest], -1)


def coco_bleu(counts: Tensor) -> Tensor:
    """[..., 9] -> the COCO scorer's BLEU-1 to 4 [..., 4], from 0 to 1. For a corpus, add up its counts first."""
    matches, totals, closest = counts.split([ORDERS, ORDERS, 1], -1)
    log_precisions = ((matches + 1e-15) / (totals + 1e-9)).log()
    log_brevity = (1 - (closest + 1e-9) / (totals[..., :1] + 1e-15)).clamp(max=0)
    return (log_brevity + log_precisions.cumsum(-1) / torch.arange(1, ORDERS + 1, device=counts.device)).exp()


def corpus_bleu(counts: Tensor) -> Tensor:
    """Summed counts [..., 9] -> sacrebleu's BLEU [...], from 0 to 1. The kth order without a match gets 2^-k."""
    matches, totals, closest = counts.split([ORDERS, ORDERS, 1], -1)
    precisions = torch.where(matches > 0, matches, 0.5 ** (matches == 0).cumsum(-1)) / totals.clamp(min=1)
    log_brevity = (1 - closest[..., 0] / totals[..., 0].clamp(min=1)).clamp(max=0)
    return (log_brevity + precisions.log().mean(-1)).exp() * (matches[..., 0] > 0) * (totals[..., -1] > 0)


def sentence_bleu(counts: Tensor, length_offset: int = 0) -> Tensor:
    """[..., 9] -> BLEU [...] from 0 to 1, with one added to the counts of 2-, 3- and 4-grams (Lin and Och, 2004)."""
    matches, totals, reference = counts.split([ORDERS, ORDERS, 1], -1)
    one = torch.arange(ORDERS, device=counts.device) > 0
    ratio = (reference[..., 0] + length_offset) / (totals[..., 0] + length_offset).clamp(min=1)
    return ((1 - ratio).clamp(max=0) + ((matches + one) / (totals + one).clamp(min=1)).log().mean(-1)).exp()


def tokenize_13a(text: str) -> list[str]:
    """The tokens of sacrebleu's default, and of the WMT's mteval-v13a."""
    text = text.replace("<skipped>", "").replace("-\n", "")
    for name, sign in {"quot": '"', "amp": "&", "lt": "<", "gt": ">"}.items():
        text = text.replace(f"&{name};", sign)
    text = re.sub(r"[!-&(-+/:-@\[-`{-~]|(?<=[0-9])-", r" \g<0> ", f" {text} ")
    text = re.sub(r"([^0-9])([.,])", r"\1 \2 ", text)
    return re.sub(r"([.,])([^0-9])", r" \1 \2", text).split()


def text_counts(
    texts: list[str], references: list[list[str]], tokenize: Callable[[str], list[str]], shortest: bool = False
) -> Tensor:
    """`bleu_counts` [N, 9] of texts, each with its references."""
    groups = [
        [tokenize(unicodedata.normalize("NFC", x)) for x in (text, *refs)]
        for text, refs in zip(texts, references, strict=True)
    ]
    chunks = (without_end(Vocabulary([]).encode(groups[i : i + _ROWS])) for i in range(0, len(groups), _ROWS))
    return torch.cat([bleu_counts(ids[:, :1], ids[:, 1:], shortest)[:, 0] for ids in chunks]).double()


def codenn_bleu(texts: list[str], references: list[list[str]]) -> Tensor:
    """The sentence BLEU [N] of Iyer et al. (2016): lower case, its own tokens, the shortest reference, lengths + 1."""
    counts = text_counts(texts, references, lambda text: re.findall(r"[a-z0-9]+|\S", text.lower()), shortest=True)
    return sentence_bleu(counts, length_offset=1)
