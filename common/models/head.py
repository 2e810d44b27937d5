"""The projection onto the vocabulary, which is a generator's largest product."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_BLOCK = 1024  # words whose logits are computed at once on a CPU


def vocabulary_blocks(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """`linear(x, weight, bias)` in blocks of columns, to be joined by the caller.

    On a CPU, a product whose output fits the cache runs up to twice as fast as one with all the words.
    """
    if not x.is_cpu or len(weight) <= _BLOCK or torch.compiler.is_compiling():
        return [linear(x, weight, bias)]
    return [linear(x, *block) for block in zip(weight.split(_BLOCK), bias.split(_BLOCK), strict=True)]


def vocabulary_logits(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`linear(x, weight, bias)` for a weight [V, D] with many rows."""
    blocks = vocabulary_blocks(x, weight, bias)
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)


class Head(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return vocabulary_logits(x, self.weight, self.bias)
