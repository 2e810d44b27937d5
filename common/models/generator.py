"""What every text generator offers, and all that decoding and scoring ask of one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from common.padding import END, PAD, START, UNKNOWN, Packing

Tensors = dict[str, Tensor]  # batch first, so that the decoder can repeat, drop and reorder rows
Regions = tuple[Tensor, Tensor]  # an image source's vectors [B, R, D], and which of them are real [B, R]
Position = int | Tensor  # a compiled step gets a tensor, so that every step is the same graph
NEVER = -1e9  # finite, so that probability times log-probability is 0 and not NaN

_Model = TypeVar("_Model")
_Network = TypeVar("_Network", bound=nn.Module)
_Value = TypeVar("_Value")
_rollout_cache: ContextVar[dict[object, Any] | None] = ContextVar("rollout_cache", default=None)


def forbid_specials(logits: Tensor, model: object = None) -> Tensor:
    """Take out the tokens that are never generated, in place.

    A model forbids more by having `never` [V], which is added to its logits.
    """
    never = getattr(model, "never", None)
    with torch.no_grad():  # these tokens get no probability and so no gradient: autograd need not copy the logits
        if never is not None:
            logits.add_(never)
        logits[..., PAD : START + 1].fill_(NEVER)
        logits[..., UNKNOWN].fill_(NEVER)
    return logits


def sampling_logits(logits: Tensor, model: object, temperature: float, forbid: bool = True) -> Tensor:
    """The logits that are sampled from and scored. Both come through here, so that they cannot differ."""
    if temperature != 1:
        logits = logits / temperature
    if forbid:
        logits = forbid_specials(logits, model)
    return logits


def take_rows(tensors: Tensors, index: Tensor) -> Tensors:
    return {name: x.index_select(0, index) for name, x in tensors.items()}


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """No dropout and no gradients."""
    training = network.training
    network.eval()
    with torch.no_grad():
        yield
    network.train(training)


def frozen_copy(network: _Network) -> _Network:
    """The network as it is now, without dropout or gradients. Weights that are not trained are shared, not copied."""
    shared = {id(weight): weight for weight in network.parameters() if not weight.requires_grad}
    return copy.deepcopy(network, shared).requires_grad_(False).eval()


@contextmanager
def rollout() -> Iterator[None]:
    """The decoders run in this: without gradients, and computing only once what depends on the weights alone."""
    outer = _rollout_cache.set({})
    # This changes no type. But on any device, autocast keeps the weights it has cast until its outermost context ends.
    keep_casts = torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"))
    try:
        with torch.no_grad(), keep_casts:
            yield
    finally:
        _rollout_cache.reset(outer)


def in_rollout() -> bool:
    return _rollout_cache.get() is not None


def once_per_rollout(method: Callable[[_Model], _Value]) -> Callable[[_Model], _Value]:
    """For a method whose result depends only on the weights: all steps of one rollout share it."""

    @wraps(method)
    def cached(model: _Model) -> _Value:
        if torch.compiler.is_compiling():
            return method(model)
        cache = _rollout_cache.get()
        if cache is None:
            return method(model)
        if (model, method) not in cache:
            cache[model, method] = method(model)
        return cache[model, method]

    return cached


class Generator(nn.Module, ABC):
    fixed_shapes = False  # set by --compile: the decoders then keep finished rows, and give the position as a tensor

    @abstractmethod
    def encode(self, inputs: Any) -> Tensors:
        """The memory: all that can be computed from an input before the first word."""

    @abstractmethod
    def start(self, memory: Tensors, max_length: int) -> Tensors:
        """The state before the first word."""

    @abstractmethod
    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        """One cached step: previous tokens [N] -> logits [N, V] and the new state. It may overwrite `state`."""

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        """Teacher forcing: previous tokens [N, T] -> logits [M, V] at the positions that `packing` keeps.

        This one takes a step for each position. Override it if the model can do better on whole sequences.
        """
        step = type(self).step  # not the one that --compile has made for decoding
        state = self.start(memory, previous.shape[1])
        steps = []
        for position, tokens in enumerate(previous.unbind(1)):
            logits, state = step(self, memory, state, tokens, position)
            steps.append(logits)
        return packing.pack(torch.stack(steps, 1))


class Dropout(nn.Dropout):
    """`nn.Dropout`, but on a CPU the mask comes from uniform numbers, which are drawn several times as fast."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.p > 0 and x.device.type == "cpu":
            kept = torch.rand_like(x).ge_(self.p)
            return x * kept.div_(1 - self.p)
        return super().forward(x)


class TiedWords(nn.Module):
    """One table of word vectors, for reading tokens and for predicting them."""

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(vocab_size, width) * 0.5 * width**-0.5)

        # Ids go by frequency, so the bias starts at Zipf's law. Otherwise the layers learn that and ignore the input.
        ranks = torch.arange(vocab_size) - END
        zipf = -1.2 * ranks.clamp(min=1).log()
        self.bias = nn.Parameter(torch.where(ranks < 0, -10, zipf))

    def embed(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, self.weight) * self.weight.shape[1] ** 0.5

    def logits(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias)


def region_projection(feature_width: int, width: int, dropout: float) -> nn.Module:
    """Brings a source's regions, whatever their scale, to the model's width."""
    return nn.Sequential(
        nn.LayerNorm(feature_width, elementwise_affine=False),
        nn.Linear(feature_width, width),
        nn.ReLU(),
        nn.LayerNorm(width),
        Dropout(dropout),
    )
