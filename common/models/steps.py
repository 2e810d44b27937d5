"""Products with one weight at every step of a recurrence.

Autograd would compute a gradient of the weight's full size at each step, and add them up. Here the steps only note
what they saw, and one large product at the end gives the same gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Collect(torch.autograd.Function):
    """Every step depends on its output, so its backward pass comes after all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, notes: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.notes = notes
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        inputs, gradients = (torch.cat(parts, -2) for parts in zip(*ctx.notes, strict=True))
        ctx.notes.clear()
        return gradients.mT @ inputs.to(gradients.dtype), None


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, link: Tensor, weight: Tensor, notes: list[tuple[Tensor, Tensor]]) -> Tensor:
        ctx.x, ctx.weight, ctx.notes = x.detach(), weight, notes
        return x @ weight.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.notes.append((ctx.x, gradient))
        return gradient @ ctx.weight, None, None, None


def at_every_step(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """The map x [..., N, I] -> [..., N, O] of a weight [..., O, I]. N may change from step to step."""
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return lambda x: torch.nn.functional.linear(x, weight) if weight.ndim == 2 else x @ weight.mT
    notes: list[tuple[Tensor, Tensor]] = []
    link, kind = _Collect.apply(weight, notes), weight.device.type
    mixed = not weight.is_meta and torch.is_autocast_enabled(kind)
    constant = weight.detach().to(torch.get_autocast_dtype(kind) if mixed else weight.dtype)
    return lambda x: _Step.apply(x, link, constant, notes)


def first_rows(x: Tensor, n: int) -> Tensor:
    """`x[:n]`. Slicing even all rows would cost a copy in the backward pass."""
    return x if len(x) == n else x[:n]
