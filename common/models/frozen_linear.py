"""Products with a matrix that gets no gradient. They are most of the work of decoding, and of training with LoRA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

# On a CPU with AVX-512, oneDNN's float32 products are faster than the BLAS library's, which torch uses by default.
_USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 64


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. oneDNN copies its second operand into blocks, so with few rows x takes that place."""
    multiply = torch.ops.mkldnn._linear_pointwise
    x = x.contiguous()
    if len(x) <= _FEW_ROWS and weight.is_contiguous():
        return multiply(weight, x, None, "none", [], "").T.contiguous()
    return multiply(x, weight, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return _product(gradient, weight.T), None


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    is_float32 = x.dtype == weight.dtype == torch.float32
    return _USE_ONEDNN and x.is_cpu and is_float32 and not torch.is_autocast_enabled("cpu")


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` for x [M, D]. It is faster if no gradient is asked for `weight`, but right in any case."""
    with_gradients = torch.is_grad_enabled()
    if not suits_onednn(x, weight) or (with_gradients and weight.requires_grad):
        return linear(x, weight, bias)
    y = _Product.apply(x, weight) if with_gradients else _product(x, weight)
    return y if bias is None else y + bias


def packed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """The same without gradients, for many calls with few rows. It keeps a copy of `weight` in oneDNN's blocks."""
    blocks = torch.ops.mkldnn._reorder_linear_weight(weight, _FEW_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, blocks, bias, "none", [], "")
