"""References of any number and length, stored without padding, so that one odd example costs only itself."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from common.padding import END, PAD

_MOST_PADDING = 8  # a chunk's padded size, as a multiple of its ids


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

    @classmethod
    def from_padded(cls, table: Tensor) -> "Ragged":
        """From [N, rows, length]. A row of nothing but padding stays, as an empty one."""
        table = table.cpu()
        is_real = table != PAD
        counts = torch.full((len(table),), table.shape[1])
        return cls(table[is_real].int(), is_real.sum(2).flatten(), counts)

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

    def without_end(self) -> "Ragged":
        """With END taken out of each row that has it."""
        is_end = self.ids == END
        row_of_id = torch.repeat_interleave(self.lengths)
        ends = row_of_id[is_end].bincount(minlength=len(self.lengths))
        return Ragged(self.ids[~is_end], self.lengths - ends, self.counts)

    def chunks(self, most: int) -> tuple[Tensor, ...]:
        """All examples' numbers in order, in runs of at most `most`. A run ends before it would be mostly padding."""
        example_of_row = torch.repeat_interleave(self.counts)
        zeros = torch.zeros_like(self.counts)
        longest = zeros.scatter_reduce(0, example_of_row, self.lengths, "amax")
        totals = zeros.index_add(0, example_of_row, self.lengths)

        sizes = []
        size = rows = columns = ids = 0  # of the current run
        for count, length, total in zip(self.counts.tolist(), longest.tolist(), totals.tolist(), strict=True):
            padded_size = (size + 1) * max(rows, count) * max(columns, length)
            if size and (size == most or padded_size > _MOST_PADDING * (ids + total)):
                sizes.append(size)
                size = rows = columns = ids = 0
            size += 1
            rows = max(rows, count)
            columns = max(columns, length)
            ids += total
        return torch.arange(len(self)).split([*sizes, size])
