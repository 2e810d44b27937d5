"""What every text generator offers, and all that decoding and scoring ask of one."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from common.checkpoint import Checkpoint
from common.data.batches import Tensors
from common.errors import InputError
from common.padding import PAD, START, UNKNOWN

MASKED_LOGIT = -1e9  # finite, so that probability times log-probability is 0 and not NaN

_BUCKET = 16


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


def keep_rng() -> Any:
    """A context that uses up no random numbers: what follows it draws the same ones again."""
    return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])


def frozen_copy(network: nn.Module) -> Any:
    """The network as it is now, without dropout or gradients. Weights that are not trained are shared, not copied."""
    shared = {id(weight): weight for weight in network.parameters() if not weight.requires_grad}
    return copy.deepcopy(network, shared).requires_grad_(False).eval()


class Generator(nn.Module, ABC):
    """`encode`, `start` and `step` are enough. For faster teacher forcing, override `forward` or its two halves."""

    captured = False  # whether decoding replays CUDA graphs
    bf16 = False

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

    def sampling_logits(self, logits: Tensor, temperature: float = 1.0, forbid: bool = True) -> Tensor:
        """The logits that are sampled from and scored, in float32. Both come through here, so they cannot differ.

        A model forbids more than the special tokens by having `logit_mask` [V], which is added to its logits.
        """
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if temperature != 1:
            logits = logits / temperature
        if forbid:
            with torch.no_grad():  # these tokens get no probability and so no gradient, so autograd need not copy
                if hasattr(self, "logit_mask"):
                    logits += self.get_buffer("logit_mask")
                logits[..., PAD : START + 1].fill_(MASKED_LOGIT)
                logits[..., UNKNOWN].fill_(MASKED_LOGIT)
        return logits

    def set_speed(self, bf16: bool, graphs: bool) -> None:
        """Take note of --bf16 and --compile, once the model is on its device."""
        self.bf16 = bf16
        self.captured = graphs and next(self.parameters()).is_cuda

    def autocast(self, bf16: bool | None = None) -> torch.autocast:
        """The context for --bf16. Cast weights are not cached, which a CUDA graph could not follow."""
        device = "cuda" if next(self.parameters()).is_cuda else "cpu"
        return torch.autocast(device, torch.bfloat16, self.bf16 if bf16 is None else bf16, cache_enabled=False)

    def bucketed(self, x: Tensor) -> Tensor:
        """An input [B, S, ...], padded with zeros to one of a few lengths if each length would get a CUDA graph."""
        if not self.captured:
            return x
        trailing = [0, 0] * (x.ndim - 2)
        return pad(x, [*trailing, 0, -x.shape[1] % _BUCKET])


def describe_class(model: Generator) -> dict[str, str]:
    """For a checkpoint's description: the name of the model's class, if a script has defined it."""
    if type(model).__module__.startswith("common."):
        return {}
    return {"generator_class": type(model).__name__}


def require_class(checkpoint: Checkpoint, model_class: type) -> None:
    """Another class than the one that the weights were trained in may have their shapes, and compute other things."""
    trained_in = checkpoint.model.get("generator_class", "Generator")
    if trained_in not in [base.__name__ for base in model_class.__mro__]:
        raise InputError(
            f"{checkpoint.path}: its generator is a {trained_in}. Use the script that defines that class, "
            f"or load(..., generator_class={trained_in})"
        )


def restore_generator(checkpoint: Checkpoint, model: Generator) -> None:
    require_class(checkpoint, type(model))
    checkpoint.restore(generator=model)
