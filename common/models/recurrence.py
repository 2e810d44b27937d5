"""LSTMs and GRUs on a model's own weights, in the way that is fastest on each device.

A GPU runs torch's fused cells and whole-sequence kernels. A CPU loops over packed steps, which skips the padding.
An LSTM's gates are stored as input, forget, output, new; a GRU's as reset, keep, new.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from common import padding

_Notes = list[tuple[Tensor, Tensor]]  # for each step, its input and the gradient of its output


def first_rows(x: Tensor, n: int) -> Tensor:
    """`x[:n]`. Slicing even all rows would cost a copy in the backward pass."""
    return x if len(x) == n else x[:n]


def _product(x: Tensor, weight: Tensor) -> Tensor:
    if weight.ndim == 2:
        return linear(x, weight)
    return x @ first_rows(weight, len(x)).mT


def _join_steps(parts: Sequence[Tensor], matrices: int) -> Tensor:
    """The steps' rows as one tensor. Of a stack of matrices, those that a step left out get zeros from it."""
    joined = []
    for part in parts:
        if part.ndim == 3 and len(part) < matrices:
            part = pad(part, (0, 0, 0, 0, 0, matrices - len(part)))
        joined.append(part)
    return torch.cat(joined, -2)


class _Collect(torch.autograd.Function):
    """Gives the weight's gradient. Every step depends on its output, so its backward pass comes after all of theirs."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, notes: _Notes) -> Tensor:
        ctx.notes = notes
        ctx.matrices = len(weight)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        if not ctx.notes:
            return None, None
        inputs = _join_steps([x for x, _ in ctx.notes], ctx.matrices)
        gradients = _join_steps([gradient for _, gradient in ctx.notes], ctx.matrices)
        ctx.notes.clear()
        return gradients.mT @ inputs.to(gradients.dtype), None


class _Step(torch.autograd.Function):
    """One product. Its backward pass gives the input's gradient, and leaves a note for `_Collect`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, link: Tensor, weight: Tensor, notes: _Notes) -> Tensor:
        ctx.x = x.detach()
        ctx.weight = weight
        ctx.notes = notes
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None]:
        ctx.notes.append((ctx.x, gradient))
        if not ctx.needs_input_grad[0]:
            return None, None, None, None
        return _product(gradient, ctx.weight.mT), None, None, None


def _autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def at_every_step(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """The map x [N, I] -> [N, O] of a weight [O, I] that a loop uses at every step. N may change from step to step.

    Autograd would compute a gradient of the weight's full size at each step, and add them up. Here the steps only note
    what they saw, and one large product at the end gives the same gradient.
    A stack of weights [S, O, I] maps x [s, N, I] by its first s matrices.
    """
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return lambda x: _product(x, weight)

    notes: _Notes = []
    link = _Collect.apply(weight, notes)
    constant = weight.detach()
    if _autocasts(weight):
        constant = constant.to(torch.get_autocast_dtype(weight.device.type))
    return lambda x: _Step.apply(x, link, constant, notes)


def lstm_cell(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The summed gates [..., 4H] and the old c -> the new h and c [..., H]."""
    i, f, o, g = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.contiguous().tanh()
    return o.sigmoid() * c.tanh(), c


def gru_cell(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> Tensor:
    """The input's and the state's shares of the gates [..., 3H] -> the new state [..., H]."""
    input_gates, input_new = from_input.split(2 * h.shape[-1], -1)
    hidden_gates, hidden_new = from_hidden.split(2 * h.shape[-1], -1)
    reset, keep = (input_gates + hidden_gates).sigmoid().chunk(2, -1)
    new = input_new.addcmul(reset, hidden_new).tanh()
    return new.to(h.dtype).lerp(h, keep.to(h.dtype))


def lstm_scan(gates: Tensor, weight: Tensor, h: Tensor, c: Tensor, rows: list[int]) -> tuple[Tensor, Tensor]:
    """The inputs' packed share of the gates [M, 4H], and the state's weight [4H, H] -> every h [M, H], the last c."""
    from_hidden = at_every_step(weight)
    states = []
    for step in gates.split(rows):
        n = len(step)
        h, c = lstm_cell(step + from_hidden(first_rows(h, n)), first_rows(c, n))
        states.append(h)
    return torch.cat(states), c


def _in_torch_order(weight: Tensor, dim: int = 0) -> Tensor:
    """torch orders an LSTM's gates as input, forget, new, output."""
    i, f, o, g = weight.chunk(4, dim)
    return torch.cat([i, f, g, o], dim)


def _without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """The fused kernels keep their weights' precision. Autocast would run cuDNN's in float16, even for bfloat16."""
    if _autocasts(x):
        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()


def _in_one_buffer(from_input: Tensor, from_hidden: Tensor, bias: Tensor) -> list[Tensor]:
    """Each direction's two matrices and two biases, as views of one buffer in cuDNN's layout: the biases come last.

    Otherwise cuDNN makes that copy itself, and warns at every call.
    """
    matrices = [matrix for pair in zip(from_input, from_hidden, strict=True) for matrix in pair]
    biases = [vector for pair in zip(bias, torch.zeros_like(bias), strict=True) for vector in pair]
    parts = matrices + biases
    buffer = torch.cat([part.flatten() for part in parts])
    pieces = buffer.split([part.numel() for part in parts])
    views = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]

    weights = []
    for first in range(0, len(matrices), 2):
        weights += views[first : first + 2]
        weights += views[len(matrices) + first : len(matrices) + first + 2]
    return weights


def whole_sequence(
    x: Tensor, from_input: Tensor, from_hidden: Tensor, bias: Tensor, h: Tensor, c: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """One call of torch's LSTM, or without `c` of its GRU, along x [T, N, I], in D = 1 or 2 directions.

    The weights are [D, G, I], [D, G, H] and [D, G], and the first state is [D, N, H].
    Returns every step's h [T, N, D * H], and the last h and c [D, N, H]. A GRU's c is its h.
    """
    x = x.to(bias.dtype)
    h = h.to(bias.dtype).contiguous()
    train = torch.is_grad_enabled()  # cuDNN has no backward pass without it, whatever the model's mode
    options = (True, 1, 0.0, train, len(bias) == 2, False)  # biases, layers, dropout, train, bidirectional, batch first

    with _without_autocast(x):
        if c is None:
            states, h = torch.gru(x, h, _in_one_buffer(from_input, from_hidden, bias), *options)
            return states, h, h
        weights = [_in_torch_order(weight, 1) for weight in (from_input, from_hidden, bias)]
        c = c.to(bias.dtype).contiguous()
        return torch.lstm(x, (h, c), _in_one_buffer(*weights), *options)


class _Cell:
    """A recurrence whose gates are a bias [G], plus products of its inputs [G, I] and of its state [G, H].

    `inputs` has a function for each input, which prepares its rows for `step` or `scan`. On a CPU that is the product,
    so call it outside the loop where possible. On a GPU it does nothing, as the fused kernels take the product.
    """

    def __init__(self, from_inputs: Sequence[Tensor], from_hidden: Tensor, bias: Tensor) -> None:
        self._input_weights = from_inputs
        self._hidden_weight = from_hidden
        self._bias = bias
        self._on_gpu = not padding.reads_are_free(from_hidden)

        self.inputs: list[Callable[[Tensor], Tensor]]
        if self._on_gpu:
            self.inputs = [lambda x: x for _ in from_inputs]
        else:
            first, *others = [at_every_step(weight) for weight in from_inputs]
            self.inputs = [lambda x: first(x).add_(bias), *others]
            self._from_hidden = at_every_step(from_hidden)

    def _is_fused(self) -> bool:
        """Under --compile the plain formula is better: the compiler fuses it, and needs no reordered weights."""
        return self._on_gpu and not torch.compiler.is_compiling()

    def _shares(self, inputs: Sequence[Tensor], h: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs' and the state's shares of the gates, for the plain formula."""
        if not self._on_gpu:
            return reduce(torch.add, inputs), self._from_hidden(h)
        products = [linear(x, weight) for x, weight in zip(inputs, self._input_weights, strict=True)]
        return reduce(torch.add, products, self._bias), linear(h, self._hidden_weight)

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        """Several inputs, or their weights, as the one that a fused kernel takes."""
        joined = parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
        return joined.to(self._bias.dtype)


class Lstm(_Cell):
    @cached_property
    def _fused_weights(self) -> list[Tensor]:
        weights = [self._join(self._input_weights), self._hidden_weight, self._bias]
        return [*map(_in_torch_order, weights), torch.zeros_like(self._bias)]

    def step(self, inputs: Sequence[Tensor], h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """One step for the n rows of the prepared inputs, from the first n rows of h and c."""
        h = first_rows(h, len(inputs[0]))
        c = first_rows(c, len(inputs[0]))
        if not self._is_fused():
            from_inputs, from_hidden = self._shares(inputs, h)
            return lstm_cell(from_inputs + from_hidden, c)

        state = [h.to(self._bias.dtype), c.to(self._bias.dtype)]
        with _without_autocast(h):
            return torch.lstm_cell(self._join(inputs), state, *self._fused_weights)

    def scan(self, inputs: Sequence[Tensor], h: Tensor, c: Tensor, rows: list[int]) -> tuple[Tensor, Tensor]:
        """Prepared inputs [M, ...], `rows[t]` of them at step t -> every h [M, H], and the last step's c."""
        if len(rows) == 1:
            return self.step(inputs, h, c)
        if not self._on_gpu:
            return lstm_scan(reduce(torch.add, inputs), self._hidden_weight, h, c, rows)

        x = self._join(inputs).unflatten(0, (len(rows), -1))
        from_input = self._join(self._input_weights)
        states, _, c = whole_sequence(
            x, from_input[None], self._hidden_weight[None], self._bias[None], h[None], c[None]
        )
        return states.flatten(0, 1), c[0]


class Gru(_Cell):
    @cached_property
    def _fused_weights(self) -> list[Tensor]:
        return [self._join(self._input_weights), self._hidden_weight, self._bias, torch.zeros_like(self._bias)]

    def step(self, inputs: Sequence[Tensor], h: Tensor) -> Tensor:
        """One step for the n rows of the prepared inputs, from the first n rows of h."""
        h = first_rows(h, len(inputs[0]))
        if not self._is_fused():
            return gru_cell(*self._shares(inputs, h), h)
        with _without_autocast(h):
            return torch.gru_cell(self._join(inputs), h.to(self._bias.dtype), *self._fused_weights)
