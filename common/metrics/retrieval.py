"""Reciprocal rank in a pool of candidates."""

import torch
from torch import Tensor


def reciprocal_rank(scores: Tensor) -> Tensor:
    """scores [..., pool], with the right answer first -> [...]. A tie counts against it."""
    return 1 / (scores >= scores[..., :1]).sum(-1).clamp(min=1)


def pool_scores(queries: Tensor, documents: Tensor, size: int) -> Tensor:
    """Each query [N, D] against its own document [N, D] and then the others of its pool -> [N, size].

    Pools are consecutive blocks. A short last block borrows from the one before it, so nothing is left out.
    """
    size, rows = min(size, len(queries)), torch.arange(len(queries), device=queries.device)[:, None]
    first = (rows // size * size).clamp(max=len(queries) - size)
    pools = first + (rows - first + torch.arange(size, device=queries.device)) % size
    return torch.stack([(queries * documents[column]).sum(1) for column in pools.T], 1)


def duplicate_groups(tokens: Tensor) -> Tensor:
    """[N, T] -> a number [N] that equal rows, and only those, share."""
    numbers: dict[bytes, int] = {}
    return torch.tensor([numbers.setdefault(row.tobytes(), len(numbers)) for row in tokens.numpy()])
