"""Special ids, and padding.

Every sequence of ids ends with END, unless it hit the length limit, and holds only PAD after that.
So `tokens != PAD` is the mask: it covers the first end token and nothing after it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

PAD, START, END, UNKNOWN = range(4)
FIRST_WORD = 4

Rows = list[list[int]]  # the ids of several texts, without padding
Groups = list[Rows]  # for each example, the ids of its references


def pad_rows(rows: Sequence[Sequence[int]], fill: int = PAD) -> Tensor:
    """One tensor [N, longest] on the host. It has at least one column."""
    longest = max([1, *map(len, rows)])
    table = np.full((len(rows), longest), fill)
    for i, row in enumerate(rows):
        table[i, : len(row)] = row
    return torch.from_numpy(table)


def pad_groups(groups: Groups) -> Tensor:
    """One tensor [N, most rows, longest] on the host."""
    most = max(map(len, groups))
    rows: Rows = []
    for group in groups:
        rows += group
        rows += [[]] * (most - len(group))
    return pad_rows(rows).unflatten(0, (-1, most))


def chunks(groups: Groups, most: int) -> list[list[int]]:
    """Divide the groups' indices, in order, into chunks of at most `most`.

    A chunk ends before it would be mostly padding, so one huge example does not make the others as large.
    """
    result: Rows = []
    rows = columns = ids = 0  # of the last chunk
    for number, group in enumerate(groups):
        lengths = list(map(len, group))
        rows = max(rows, len(group))
        columns = max(columns, *lengths)
        ids += sum(lengths)
        size = len(result[-1]) + 1 if result else 1
        if not result or size > most or size * rows * columns > 8 * ids:
            result.append([])
            rows, columns, ids = len(group), max(lengths), sum(lengths)
        result[-1].append(number)
    return result


def send(x: Tensor, device: torch.device) -> Tensor:
    """To a GPU it goes through pinned memory, so the host does not wait for the work that is queued there."""
    if x.is_cpu and device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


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
