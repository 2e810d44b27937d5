"""Teacher forcing: one batched pass along tokens [B, K, T], given the memory of their B inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from common import padding
from common.models.generator import Generator, Tensors, sampling_logits, take_rows
from common.padding import PAD, START, Packing

_Output = TypeVar("_Output")


class _WithHead(Protocol):
    """A generator whose last layer, the projection onto the vocabulary, can be called apart."""

    def outputs(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor: ...

    @property
    def head(self) -> Callable[[Tensor], Tensor]: ...


class _WithAttention(Protocol):
    def with_attention(self, memory: Tensors, previous: Tensor, packing: Packing) -> tuple[Tensor, Tensor]: ...


def _along(
    network: Callable[[Tensors, Tensor, Packing], _Output],
    memory: Tensors,
    tokens: Tensor,
    inputs: Tensor | None = None,
) -> tuple[_Output, Tensor]:
    """What the network gives before it reads each token [M, ...], and their places among the flattened tokens [M]."""
    _, k, length = tokens.shape
    order = padding.longest_first(tokens.flatten(0, 1) != PAD)
    mask = padding.trim(tokens.flatten(0, 1)[order]) != PAD
    packing, positions = Packing(mask), torch.arange(mask.shape[1], device=mask.device)
    previous = pad((tokens if inputs is None else inputs).flatten(0, 1)[order], (1, 0), value=START)[:, : mask.shape[1]]
    return network(take_rows(memory, order // k), previous, packing), packing.pack(order[:, None] * length + positions)


def _spread(values: Tensor, where: Tensor, tokens: Tensor) -> Tensor:
    spread = values.new_zeros(tokens.numel(), *values.shape[1:]).index_copy(0, where, values).unflatten(0, tokens.shape)
    return spread * (tokens != PAD).view(*tokens.shape, *[1] * (values.ndim - 1))


class _Entropy(torch.autograd.Function):
    """Of log-probabilities [M, V]. Autograd's own version makes five more arrays of that size."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor) -> Tensor:
        ctx.save_for_backward(terms := log_probs.exp().mul_(log_probs))
        return -terms.sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * -gradient[:, None]  # less a multiple of p, which the softmax before it cancels


@dataclass
class Scored:
    """The model's next-token distributions along given sequences. Each method gives [B, K, T], with 0 on padding."""

    _tokens: Tensor  # [B, K, T]
    _log_probs: Tensor  # [M, V]
    _where: Tensor  # [M]: each distribution's place among the flattened tokens

    def _spread(self, values: Tensor) -> Tensor:
        return _spread(values, self._where, self._tokens)

    def log_prob(self) -> Tensor:
        return self._spread(self._log_probs.gather(1, self._tokens.flatten()[self._where, None])[:, 0])

    def mean_log_prob(self) -> Tensor:
        """The mean over the vocabulary, which is what label smoothing rewards."""
        return self._spread(self._log_probs.sum(1) / self._log_probs.shape[1])

    def likeliest(self) -> Tensor:
        return self._spread(self._log_probs.argmax(1))

    def entropy(self) -> Tensor:
        return self._spread(_Entropy.apply(self._log_probs))

    def kl(self, other: "Scored") -> Tensor:
        """KL(self || other), where `other` is another model on the same tokens."""
        return self._spread((self._log_probs.exp() * (self._log_probs - other._log_probs)).sum(1))


def teacher_force(
    model: Generator,
    memory: Tensors,
    tokens: Tensor,
    *,
    forbid: bool = True,
    inputs: Tensor | None = None,
    temperature: float = 1.0,
) -> Scored:
    """Score `tokens` under the distribution that the decoders use.

    References may hold UNKNOWN, so they need `forbid=False`. With `inputs`, the model reads those instead of `tokens`.
    """
    logits, where = _along(model, memory, tokens, inputs)
    return Scored(tokens, sampling_logits(logits, model, temperature, forbid).log_softmax(-1), where)


def teacher_force_in_slices(
    model: _WithHead, memory: Tensors, tokens: Tensor, size: int, *, forbid: bool = True, temperature: float = 1.0
) -> Iterator[Scored]:
    """The same, but only `size` tokens at a time are projected onto the vocabulary; the others score 0 meanwhile.

    Call `backward` on each slice's loss. After the last, their joined gradients go once through the rest of the model.
    """
    outputs, where = _along(model.outputs, memory, tokens)
    cuts = [part.requires_grad_() for part in outputs.detach().split(size)]
    for cut, places in zip(cuts, where.split(size), strict=True):
        logits = model.head(cut)
        yield Scored(tokens, sampling_logits(logits, model, temperature, forbid).log_softmax(-1), places)
    if outputs.requires_grad:
        outputs.backward(torch.cat([cut.grad for cut in cuts if cut.grad is not None]))


def teacher_force_with(
    method: Callable[[Tensors, Tensor, Packing], tuple[Tensor, Tensor]],
    memory: Tensors,
    targets: Tensor,
    inputs: Tensor | None = None,
    temperature: float = 1.0,
) -> tuple[Scored, Tensor]:
    """`teacher_force` for references, by a method that gives something more for every step, here [B, K, T, ...]."""
    (logits, more), where = _along(method, memory, targets, inputs)
    return Scored(targets, sampling_logits(logits, method, temperature, forbid=False).log_softmax(-1), where), _spread(
        more, where, targets
    )


def teacher_force_with_attention(
    model: _WithAttention, memory: Tensors, targets: Tensor, temperature: float = 1.0
) -> tuple[Scored, Tensor]:
    """`teacher_force` for references, and the attention of every step [B, K, T, S]."""
    return teacher_force_with(model.with_attention, memory, targets, temperature=temperature)


def state_values(critic: Generator, memory: Tensors, tokens: Tensor) -> Tensor:
    """The critic's value before each token, [B, K, T], with 0 on padding."""
    values, where = _along(critic, memory, tokens)
    return _spread(values[:, 0], where, tokens)
