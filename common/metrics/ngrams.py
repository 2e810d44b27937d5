"""N-gram matching for CIDEr-D and BLEU. Tokens are compared, never hashed, so n-grams cannot collide."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from common.data.text import Vocabulary
from common.padding import PAD, chunks, pad_groups, without_end

ORDERS = 4
_MOST_COMPARISONS = 2**26  # at once; each takes a byte
_CHUNK = 250  # texts scored at once


def count_ngrams(candidates: Tensor, references: Tensor) -> Tensor:
    """How often the n-gram that starts at each position of a candidate occurs in each of its references.

    candidates [N, T], references [N, R, L] -> [ORDERS, T, R, N], with 0 where no whole n-gram starts.
    N comes last because short inner dimensions defeat the CPU's vector instructions.
    """
    rows, steps = candidates.shape
    _, per_row, length = references.shape
    ours = candidates.masked_fill(candidates == PAD, -1)  # so that padding matches nothing
    ours = ours.T.int().contiguous()  # [T, N]
    theirs = references.permute(2, 1, 0).int().contiguous()  # [L, R, N]
    same_word = (ours[:, None, None] == theirs).view(torch.uint8)  # [T, L, R, N]

    # An n-gram matches where its first n - 1 words do, and its last word does.
    dtype = torch.uint8 if length < 256 else torch.int32
    counts = same_word.new_zeros(ORDERS, steps, per_row, rows, dtype=dtype)
    match = same_word
    for order in range(min(ORDERS, steps, length)):
        if order:
            match = match[:-1, :-1] & same_word[order:, order:]
        torch.sum(match, 1, dtype=dtype, out=counts[order, : steps - order])
    return counts.float()


def repeated_ngrams(tokens: Tensor, order: int = 2) -> Tensor:
    """How many of each sequence's n-grams of `order` tokens repeat an earlier one: [B, K, T] -> [B, K]."""
    rows = tokens.flatten(0, 1)
    counts = count_ngrams(rows, rows[:, None])[order - 1]  # [T, 1, B * K]: how often a position's n-gram occurs

    # An n-gram that occurs k times adds 1 - 1 / k at each of its positions, and so k - 1 in all.
    repeats = 1 - 1 / counts.clamp(min=1)
    return repeats.sum((0, 1)).view(tokens.shape[:2])


def match_ngrams(candidates: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
    """Counts of each n-gram in its own candidate [ORDERS, T, 1, B * K] and in the references [ORDERS, T, R, B * K].

    candidates [B, K, T], references [B, R, L].
    """
    rows = candidates.flatten(0, 1)
    own = count_ngrams(rows, rows[:, None])

    # A batch is compared at once, unless huge references would fill the memory.
    comparisons = candidates[0].numel() * references[0].numel()  # for one example
    size = max(1, _MOST_COMPARISONS // comparisons)
    parts = []
    for ours, theirs in zip(candidates.split(size), references.split(size), strict=True):
        repeated = theirs.repeat_interleave(candidates.shape[1], 0)
        parts.append(count_ngrams(ours.flatten(0, 1), repeated))
    return own, torch.cat(parts, -1)


def text_chunks(
    texts: list[str], references: list[list[str]], tokenize: Callable[[str], list[str]]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Texts and their references as ids without END, in order: candidates [B, 1, T] and references [B, R, L]."""
    groups = ([tokenize(text), *map(tokenize, refs)] for text, refs in zip(texts, references, strict=True))
    stored = Vocabulary([]).ids(groups)
    for index in chunks(stored, _CHUNK):
        ids = pad_groups([stored[i] for i in index])
        ids = without_end(ids)
        yield ids[:, :1], ids[:, 1:]
