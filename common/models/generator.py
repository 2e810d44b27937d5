"""What every text generator offers, and all that decoding and scoring ask of one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from common.padding import END, PAD, START, UNKNOWN

Tensors = dict[str, Tensor]  # batch first, so that the decoders can repeat and reorder rows
Regions = tuple[Tensor, Tensor]  # an image source's vectors [B, R, D], and which of them are real [B, R]
NEVER = -1e9  # finite, so that probability times log-probability is 0 and not NaN

_Network = TypeVar("_Network", bound=nn.Module)
_BUCKET = 16


def autocast(bf16: bool, like: Tensor) -> torch.autocast:
    """For --bf16, on the device of that tensor. Cast weights are not cached, which a CUDA graph could not follow."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", torch.bfloat16, enabled=bf16, cache_enabled=False)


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
    """The logits that are sampled from and scored, in float32. Both come through here, so that they cannot differ."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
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


class Generator(nn.Module, ABC):
    """`encode`, `start` and `step` are enough. For faster teacher forcing, override `forward` or its two halves."""

    captured = False  # whether decoding replays CUDA graphs

    @abstractmethod
    def encode(self, inputs: Any) -> Tensors:
        """The memory: all that can be computed from an input before the first word."""

    @abstractmethod
    def start(self, memory: Tensors, max_length: int) -> Tensors:
        """The state before the first word."""

    @abstractmethod
    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        """One cached step: previous tokens [N] -> logits [N, V] and the new state. It may overwrite `state`."""

    def forward(self, memory: Tensors, previous: Tensor) -> Tensor:
        """Teacher forcing: previous tokens [N, T] -> logits [N, T, V]."""
        return self.to_logits(self.outputs(memory, previous))

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        """The first half of `forward`: tensors [N, T, ...], up to the projection onto the vocabulary."""
        state = self.start(memory, previous.shape[1])
        steps = []
        for position, tokens in enumerate(previous.unbind(1)):
            logits, state = self.step(memory, state, tokens, position)
            steps.append(logits)
        return {"logits": torch.stack(steps, 1)}

    def to_logits(self, outputs: Tensors) -> Tensor:
        """The second half, which takes each position on its own. So scoring can leave the padding out of it."""
        return outputs["logits"].clone()

    def set_speed(self, bf16: bool, graphs: bool) -> None:
        """Take note of --bf16 and --compile, once the model is on its device."""
        self.captured = graphs and next(self.parameters()).is_cuda

    def bucketed(self, x: Tensor) -> Tensor:
        """An input [B, S, ...], padded with zeros to one of a few lengths if each length would get a CUDA graph."""
        if not self.captured:
            return x
        trailing = [0, 0] * (x.ndim - 2)
        return pad(x, [*trailing, 0, -x.shape[1] % _BUCKET])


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
        nn.Dropout(dropout),
    )
