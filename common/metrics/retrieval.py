"""Reciprocal rank in a pool of candidates."""

import torch
from torch import Tensor


def reciprocal_rank(scores: Tensor) -> Tensor:
    """scores [..., pool], with the right answer first -> [...]. A tie counts against it."""
    rank = (scores >= scores[..., :1]).sum(-1)
    return 1 / rank.clamp(min=1)


def pool_scores(queries: Tensor, documents: Tensor, size: int) -> Tensor:
    """Each query [N, D] against its own document [N, D] and then the others of its pool -> [N, size].

    Pools are consecutive blocks. A short last block borrows from the one before it, so nothing is left out.
    """
    size = min(size, len(queries))
    rows = torch.arange(len(queries), device=queries.device)[:, None]
    block_start = (rows // size * size).clamp(max=len(queries) - size)

    # Each pool starts at the query's own document, and wraps around its block.
    shifts = torch.arange(size, device=queries.device)
    pools = block_start + (rows - block_start + shifts) % size  # [N, size]
    scores = [(queries * documents[column]).sum(1) for column in pools.T]
    return torch.stack(scores, 1)


def duplicate_groups(tokens: Tensor) -> Tensor:
    """[N, T] -> a number [N] that equal rows, and only those, share."""
    numbers: dict[bytes, int] = {}
    return torch.tensor([numbers.setdefault(row.tobytes(), len(numbers)) for row in tokens.numpy()])
