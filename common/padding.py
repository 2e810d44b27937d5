"""Special ids, and what is done about padding.

Every sequence of ids ends with END, unless it hit the length limit, and holds only PAD after that.
So `tokens != PAD` is the mask: it covers the first end token and nothing after it.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

PAD, START, END, UNKNOWN = range(4)
FIRST_WORD = 4


def reads_are_free(tensor: Tensor) -> bool:
    """On a CPU, shapes may depend on values, to drop padding. A GPU stalls at each read, so its shapes are fixed."""
    return tensor.device.type == "cpu"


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


def trim(tokens: Tensor, wait: bool = False) -> Tensor:
    """Cut off the last columns if they hold only padding. On a GPU, only if the caller will `wait` for the length."""
    if tokens.is_meta or not (wait or reads_are_free(tokens)):
        return tokens
    longest = int((tokens != PAD).sum(-1).max())
    return tokens[..., : max(1, longest)]


class Packing:
    """Moves values between [N, T, ...] and one time-major list [M, ...], which on a CPU leaves padding out.

    The rows of `mask` come longest first, so step t of the list is the first `rows[t]` rows.
    """

    def __init__(self, mask: Tensor) -> None:
        self._shape = mask.T.shape
        self._index: Tensor | None = None  # the places that are kept, if not all are
        self.rows: list[int] = [len(mask)] * mask.shape[1]
        if reads_are_free(mask) and not mask.all():
            self._index = mask.T.flatten().nonzero()[:, 0]
            self.rows = mask.sum(0).tolist()

    def pack(self, x: Tensor) -> Tensor:
        x = x.transpose(0, 1).flatten(0, 1)
        if self._index is not None:
            x = x.index_select(0, self._index)
        return x

    def unpack(self, x: Tensor) -> Tensor:
        if self._index is not None:
            padded = x.new_zeros(self._shape.numel(), *x.shape[1:])
            x = padded.index_copy_(0, self._index, x)
        return x.unflatten(0, self._shape).transpose(0, 1)

    def repeat(self, x: Tensor) -> Tensor:
        """A value for each row [N, ...] -> that value for each of its tokens [M, ...]."""
        if len(self.rows) == 1:
            return x
        if self._index is None:
            return x.expand(len(self.rows), *x.shape).flatten(0, 1)
        return x.index_select(0, self._index % len(x))


class OneStep(Packing):
    """The packing of one token [N] for every row. It reads nothing from the device."""

    def __init__(self, tokens: Tensor) -> None:
        self.rows = [len(tokens)]

    def pack(self, x: Tensor) -> Tensor:
        return x[:, 0]

    def unpack(self, x: Tensor) -> Tensor:
        return x[:, None]


def longest_first(mask: Tensor) -> Tensor:
    """The order of rows that `Packing` needs. On a CPU, empty rows are left out."""
    if not reads_are_free(mask):
        return torch.arange(len(mask), device=mask.device)
    order = mask.sum(1).argsort(descending=True, stable=True)
    not_empty = int(mask.any(1).sum())
    return order[: max(1, not_empty)]
