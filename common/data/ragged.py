"""References of any number and length, stored without padding, so that one odd example costs only itself."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from common.padding import PAD


def _starts(sizes: Tensor) -> Tensor:
    """Where each part begins, if parts of these sizes lie end to end."""
    return sizes.cumsum(0) - sizes


@dataclass(frozen=True, eq=False)
class Ragged:
    """For each of N examples, one or more rows of ids. It lives on the host, and indexing it pads only the batch."""

    ids: Tensor  # [tokens]: all rows, end to end
    lengths: Tensor  # [rows]: the ids in each row
    counts: Tensor  # [N]: the rows of each example

    @classmethod
    def from_lists(cls, groups: Iterable[list[list[int]]]) -> "Ragged":
        ids: list[int] = []
        lengths: list[int] = []
        counts: list[int] = []
        for group in groups:
            counts.append(len(group))
            for row in group:
                lengths.append(len(row))
                ids += row
        return cls(torch.tensor(ids, dtype=torch.int32), torch.tensor(lengths), torch.tensor(counts))

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def _first_row(self) -> Tensor:
        return _starts(self.counts)

    @cached_property
    def _first_id(self) -> Tensor:
        return _starts(self.lengths)

    def _gather(self, rows: Tensor, lengths: Tensor) -> Tensor:
        """The first `lengths` ids of these rows, padded to the longest."""
        positions = torch.arange(int(lengths.max()))
        is_padding = positions >= lengths[..., None]
        places = self._first_id[rows][..., None] + positions
        ids = self.ids[places.masked_fill_(is_padding, 0)]
        return ids.masked_fill_(is_padding, PAD).long()

    def __getitem__(self, index: Tensor | slice) -> Tensor:
        """These examples as [B, rows, length], padded to the most rows and the longest row among them."""
        counts = self.counts[index]
        slots = torch.arange(int(counts.max()))
        is_padding = slots >= counts[:, None]  # [B, rows]
        rows = (self._first_row[index][:, None] + slots).masked_fill(is_padding, 0)
        return self._gather(rows, self.lengths[rows].masked_fill(is_padding, 0))

    def padded(self) -> Tensor:
        """All examples at once. Its size is that of the largest example, N times."""
        return self[:]

    def first_rows(self) -> Tensor:
        """Each example's first row, [N, length]."""
        return self._gather(self._first_row, self.lengths[self._first_row])

    def cut(self, limit: int) -> "Ragged":
        """With only the first `limit` ids of each row."""
        positions = torch.arange(len(self.ids)) - self._first_id.repeat_interleave(self.lengths)
        return Ragged(self.ids[positions < limit], self.lengths.clamp(max=limit), self.counts)
