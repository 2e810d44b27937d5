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


def lstm_cell(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, o, g = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.contiguous().tanh()
    return o.sigmoid() * c.tanh(), c


def lstm_scan(gates: Tensor, weight: Tensor, h: Tensor, c: Tensor, rows: list[int]) -> tuple[Tensor, Tensor]:
    """The inputs' packed share of the gates [M, 4H], and the state's weight [4H, H] -> every h [M, H], the last c."""
    from_hidden, states = at_every_step(weight), []
    for step in gates.split(rows):
        h, c = lstm_cell(step + from_hidden(first_rows(h, len(step))), first_rows(c, len(step)))
        states.append(h)
    return torch.cat(states), c


def gru_cell(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> Tensor:
    """The input's and the state's shares of the gates [..., 3H] -> the new state [..., H]."""
    (gates, new), (more_gates, old) = (x.split(2 * h.shape[-1], -1) for x in (from_input, from_hidden))
    reset, keep = (gates + more_gates).sigmoid().chunk(2, -1)
    return new.addcmul(reset, old).tanh().to(h.dtype).lerp(h, keep.to(h.dtype))
