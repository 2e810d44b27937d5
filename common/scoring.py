"""Teacher forcing: one batched pass along tokens [B, K, T], given the memory of their B inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from common import padding
from common.models.generator import Generator, Tensors, sampling_logits, take_rows
from common.padding import PAD, START, Packing

_Output = TypeVar("_Output")


class _WithHead(Protocol):
    """A generator whose last layer, the projection onto the vocabulary, can be called on its own."""

    def outputs(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor: ...

    @property
    def head(self) -> Callable[[Tensor], Tensor]: ...

    def parameters(self) -> Iterator[nn.Parameter]: ...


class _WithAttention(Protocol):
    def with_attention(self, memory: Tensors, previous: Tensor, packing: Packing) -> tuple[Tensor, Tensor]: ...


def _along(
    network: Callable[[Tensors, Tensor, Packing], _Output],
    memory: Tensors,
    tokens: Tensor,
    inputs: Tensor | None = None,
) -> tuple[_Output, Tensor]:
    """The network's output before it reads each token [M, ...], and their places among the flattened tokens [M]."""
    _, k, length = tokens.shape
    if inputs is None:
        inputs = tokens

    # One row for each sequence, longest first.
    sequences = tokens.flatten(0, 1)
    order = padding.longest_first(sequences != PAD)
    mask = padding.trim(sequences[order]) != PAD
    packing = Packing(mask)
    steps = mask.shape[1]

    previous = pad(inputs.flatten(0, 1)[order], (1, 0), value=START)[:, :steps]
    output = network(take_rows(memory, order // k), previous, packing)
    places = order[:, None] * length + torch.arange(steps, device=mask.device)
    return output, packing.pack(places)


def _spread(values: Tensor, places: Tensor, tokens: Tensor) -> Tensor:
    """Packed values [M, ...] -> [B, K, T, ...], with 0 on padding."""
    spread = values.new_zeros(tokens.numel(), *values.shape[1:])
    spread = spread.index_copy(0, places, values).unflatten(0, tokens.shape)
    mask = tokens != PAD
    while mask.ndim < spread.ndim:
        mask = mask[..., None]
    return spread * mask


class _Entropy(torch.autograd.Function):
    """The entropy of each row of a log-softmax [M, V]. Autograd's own version makes five more arrays of that size."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor) -> Tensor:
        terms = log_probs.exp().mul_(log_probs)  # p log p
        ctx.save_for_backward(terms)
        return -terms.sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # The derivative is -(p log p + p). The log-softmax's own backward pass cancels any multiple of p.
        (terms,) = ctx.saved_tensors
        return terms * -gradient[:, None]


@dataclass
class Scored:
    """The model's next-token distributions along given sequences. Each method gives [B, K, T], with 0 on padding."""

    _tokens: Tensor  # [B, K, T]
    _log_probs: Tensor  # [M, V]
    _where: Tensor  # [M]: each distribution's place among the flattened tokens

    def _spread(self, values: Tensor) -> Tensor:
        return _spread(values, self._where, self._tokens)

    def log_prob(self) -> Tensor:
        chosen = self._tokens.flatten()[self._where, None]
        return self._spread(self._log_probs.gather(1, chosen)[:, 0])

    def mean_log_prob(self) -> Tensor:
        """The mean over the vocabulary, which is what label smoothing rewards."""
        return self._spread(self._log_probs.sum(1) / self._log_probs.shape[1])

    def likeliest(self) -> Tensor:
        return self._spread(self._log_probs.argmax(1))

    def entropy(self) -> Tensor:
        return self._spread(_Entropy.apply(self._log_probs))

    def kl(self, other: "Scored") -> Tensor:
        """KL(self || other), where `other` is another model on the same tokens."""
        probs = self._log_probs.exp()
        log_ratios = self._log_probs - other._log_probs
        return self._spread((probs * log_ratios).sum(1))


def teacher_force(
    model: Generator,
    memory: Tensors,
    tokens: Tensor,
    *,
    forbid: bool = True,
    inputs: Tensor | None = None,
    temperature: float = 1.0,
) -> Scored:
    """Score `tokens` under the distribution that `sample` draws from at that temperature.

    References may hold UNKNOWN, so they need `forbid=False`. With `inputs`, the model reads those instead of `tokens`.
    """
    logits, places = _along(model, memory, tokens, inputs)
    logits = sampling_logits(logits, model, temperature, forbid)
    return Scored(tokens, logits.log_softmax(-1), places)


class _Relay:
    """Sends the gradient that gathers on a detached copy of `outputs` back through the model that made them.

    While more slices are to come it holds the gradient, so that the model's backward pass runs only once.
    """

    def __init__(self, model: _WithHead, outputs: Tensor) -> None:
        self.holding = True
        self._model = model
        self._outputs = outputs
        self._guard: RemovableHandle | None = None

    def receive(self, copy: Tensor) -> None:
        if not self.holding:
            self.send(copy)
        elif self._guard is None:
            self._guard = register_optimizer_step_pre_hook(self._refuse_step)

    def send(self, copy: Tensor) -> None:
        if self._guard is not None:
            self._guard.remove()
        gradient = copy.grad
        copy.grad = None
        if gradient is not None:
            self._outputs.backward(gradient, retain_graph=True)  # a slice may still bring more

    def _refuse_step(self, optimizer: Optimizer, *_: object) -> None:
        stepped = {weight for group in optimizer.param_groups for weight in group["params"]}
        if not stepped.isdisjoint(self._model.parameters()):
            raise RuntimeError(
                "The optimiser stepped in the middle of teacher_force_in_slices, so most of the model has no gradient "
                "yet. Finish the loop over the slices first, or call .close() on them"
            )


def teacher_force_in_slices(
    model: _WithHead, memory: Tensors, tokens: Tensor, size: int, *, forbid: bool = True, temperature: float = 1.0
) -> Iterator[Scored]:
    """`teacher_force`, but only `size` tokens at a time are projected onto the vocabulary; the others score 0.

    To save memory, call `backward` on each slice's loss before taking the next slice. The slices' gradients go through
    the rest of the model together, with the last slice's or when the loop is left. Any later one goes through at once.
    """
    size = min(size, getattr(model, "slice_size", size))  # a pretrained model has its own limit
    outputs, places = _along(model.outputs, memory, tokens)
    relay = _Relay(model, outputs)
    copy = outputs.detach()
    if outputs.requires_grad:
        copy.requires_grad_().register_post_accumulate_grad_hook(relay.receive)

    try:
        for first in range(0, len(copy), size):
            part = slice(first, first + size)
            logits = sampling_logits(model.head(copy[part]), model, temperature, forbid)
            relay.holding = part.stop < len(copy)
            yield Scored(tokens, logits.log_softmax(-1), places[part])
    finally:
        relay.holding = False
        relay.send(copy)


def scored_in_parts(
    model: Generator, memory: Tensors, tokens: Tensor, *, forbid: bool = True, temperature: float = 1.0
) -> Iterator[Scored]:
    """`teacher_force_in_slices` for a generator that states its `slice_size`, and `teacher_force` for any other."""
    size = getattr(model, "slice_size", None)
    if size:
        yield from teacher_force_in_slices(
            cast(_WithHead, model), memory, tokens, size, forbid=forbid, temperature=temperature
        )
    else:
        yield teacher_force(model, memory, tokens, forbid=forbid, temperature=temperature)


def teacher_force_with(
    method: Callable[[Tensors, Tensor, Packing], tuple[Tensor, Tensor]],
    memory: Tensors,
    targets: Tensor,
    inputs: Tensor | None = None,
    temperature: float = 1.0,
) -> tuple[Scored, Tensor]:
    """`teacher_force` for references, by a method that also gives something else for every step: [B, K, T, ...]."""
    (logits, extra), places = _along(method, memory, targets, inputs)
    logits = sampling_logits(logits, None, temperature, forbid=False)
    return Scored(targets, logits.log_softmax(-1), places), _spread(extra, places, targets)


def state_values(critic: Generator, memory: Tensors, tokens: Tensor) -> Tensor:
    """The critic's value before each token, [B, K, T], with 0 on padding."""
    values, places = _along(critic, memory, tokens)
    return _spread(values[:, 0], places, tokens)
