"""Special ids, and padding.

Every sequence of ids ends with END, unless it hit the length limit, and holds only PAD after that.
So `tokens != PAD` is the mask: it covers the first end token and nothing after it.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

PAD, START, END, UNKNOWN = range(4)
FIRST_WORD = 4


def pad_rows(rows: Iterable[Sequence[int]], fill: int = PAD) -> Tensor:
    """Lists of ids as one int32 tensor [N, longest] on the host. It has at least one column."""
    rows = list(rows)
    longest = max(map(len, rows), default=0)
    table = np.full((len(rows), max(1, longest)), fill, np.int32)
    for i, row in enumerate(rows):
        table[i, : len(row)] = row
    return torch.from_numpy(table)


def without_end(tokens: Tensor) -> Tensor:
    return tokens.masked_fill(tokens == END, PAD)


def known(ids: Tensor, vocab_size: int) -> Tensor:
    """The ids as a model reads them: each word past its vocabulary is UNKNOWN."""
    return ids.masked_fill(ids >= vocab_size, UNKNOWN)


def lengths_on_host(tokens: Tensor) -> Tensor:
    """[..., T] -> [...]. For tokens on a GPU, this waits for it."""
    return (tokens != PAD).sum(-1).cpu()


def trim(tokens: Tensor) -> Tensor:
    """Cut off the last columns if they hold only padding."""
    longest = int(lengths_on_host(tokens).max())
    return tokens[..., : max(1, longest)]
