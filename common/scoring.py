"""Teacher forcing: one batched pass along tokens [B, K, T], given the memory of their B inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from common import padding
from common.data.placement import send
from common.models.generator import Generator, Tensors, autocast, sampling_logits, take_rows
from common.padding import PAD, START

_MOST_LOGITS = 2**25  # in one slice
OutputsOf = Callable[[Tensors, Tensor], Tensors]  # a memory and previous tokens [N, T] -> tensors [N, T, ...]


@dataclass
class _Group:
    """N of the B * K sequences, which the model reads together as far as the longest. They have M real tokens."""

    rows: Tensor  # [N]
    steps: int
    read: Tensor  # [M], among the N * steps positions that the model reads
    places: Tensor  # [M], among all B * K * T tokens


def _short_and_long(rows: Tensor, lengths: Tensor) -> list[Tensor]:
    """The rows in two groups, divided so that the least padding is left."""
    ascending, order = lengths[rows].sort(stable=True)
    saved = torch.arange(1, len(rows) + 1) * (ascending[-1] - ascending)
    if not saved.any():
        return [rows]
    return list(rows[order].tensor_split([int(saved.argmax()) + 1]))


@lru_cache(maxsize=1)
def _groups(tokens: Tensor, version: int) -> list[_Group]:
    """An update's one wait for the device. It is cached for the next network that scores these very tokens."""
    lengths = padding.lengths_on_host(tokens).flatten()
    lengths[0].clamp_(min=1)  # so that there is something to read
    real_rows = lengths.nonzero()[:, 0]

    # A CPU pays for each padded position, and a GPU for each pass.
    groups = []
    for rows in _short_and_long(real_rows, lengths) if tokens.is_cpu else [real_rows]:
        steps = int(lengths[rows].max())
        row, step = (torch.arange(steps) < lengths[rows, None]).nonzero(as_tuple=True)
        read = send(row * steps + step, tokens.device)
        places = send(rows[row] * tokens.shape[2] + step, tokens.device)
        groups.append(_Group(send(rows, tokens.device), steps, read, places))
    return groups


def _outputs_along(outputs_of: OutputsOf, memory: Tensors, tokens: Tensor, inputs: Tensor) -> tuple[Tensors, Tensor]:
    """A network's outputs [M, ...] before each real token, and those tokens' places."""
    groups = _groups(tokens, 0 if tokens.is_inference() else tokens._version)  # which changes with the values
    previous = pad(inputs.flatten(0, 1), (1, 0), value=START)
    parts = []
    for group in groups:
        its_memory = take_rows(memory, group.rows // tokens.shape[1])
        outputs = outputs_of(its_memory, previous[group.rows, : group.steps])
        by_position = {name: x.flatten(0, 1) for name, x in outputs.items()}
        parts.append(take_rows(by_position, group.read))
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return joined, torch.cat([group.places for group in groups])


def _expectation(log_probs: Tensor, values: Tensor) -> Tensor:
    """The mean under p [m] of values [m, V] that are log p plus something without a gradient.

    Its gradient is the mean of value * grad(log p), as the mean of grad(log p) is 0. That takes fewer copies of [m, V].
    """
    terms = log_probs.detach().exp().mul_(values.detach())
    surrogate = torch.linalg.vecdot(terms, log_probs)
    return terms.sum(1) + (surrogate - surrogate.detach())


def _spread(values: Tensor, places: Tensor, tokens: Tensor) -> Tensor:
    """Values [M, ...] -> [B, K, T, ...], with 0 on padding."""
    spread = values.new_zeros(tokens.numel(), *values.shape[1:])
    spread = spread.index_copy(0, places, values).unflatten(0, tokens.shape)
    mask = tokens != PAD
    while mask.ndim < spread.ndim:
        mask = mask[..., None]
    return spread * mask


@dataclass
class Scored:
    """The model's next-token distributions along given sequences. Each method gives [B, K, T], with 0 on padding."""

    _tokens: Tensor  # [B, K, T]
    _places: Tensor  # [M]
    _outputs: Tensors  # each [M, ...]
    _log_softmax: Callable[[Tensors], Tensor]  # some of the outputs [m, ...] -> [m, V]
    _slice_size: int

    @cached_property
    def _slices(self) -> list[Tensors]:
        parts = [x.split(self._slice_size) for x in self._outputs.values()]
        return [dict(zip(self._outputs, part, strict=True)) for part in zip(*parts, strict=True)]

    @cached_property
    def _whole(self) -> Tensor:
        return self._log_softmax(self._outputs)

    def _log_probs(self, number: int) -> Tensor:
        """Those of one slice, [m, V]. If there are several slices, none is kept."""
        if len(self._places) <= self._slice_size:
            return self._whole
        return self._log_softmax(self._slices[number])

    def _reduce(self, reduction: Callable[[int], Tensor]) -> Tensor:
        """`reduction` maps a slice's number to its values [m]. The backward pass computes each slice again."""
        if len(self._places) <= self._slice_size:
            values = reduction(0)
        else:
            numbers = range(len(self._slices))
            values = torch.cat([checkpoint(reduction, number, use_reentrant=False) for number in numbers])
        return _spread(values, self._places, self._tokens)

    def log_prob(self) -> Tensor:
        chosen = self._tokens.flatten()[self._places, None].split(self._slice_size)
        return self._reduce(lambda number: self._log_probs(number).gather(1, chosen[number])[:, 0])

    def mean_log_prob(self) -> Tensor:
        """The mean over the vocabulary, which is what label smoothing rewards."""
        return self._reduce(lambda number: self._log_probs(number).mean(1))

    def likeliest(self) -> Tensor:
        return self._reduce(lambda number: self._log_probs(number).argmax(1))

    def entropy(self) -> Tensor:
        def of_slice(number: int) -> Tensor:
            log_probs = self._log_probs(number)
            return -_expectation(log_probs, log_probs)

        return self._reduce(of_slice)

    def kl(self, other: "Scored") -> Tensor:
        """KL(self || other), where `other` is a model without gradients on the same tokens."""

        def of_slice(number: int) -> Tensor:
            log_probs = self._log_probs(number)
            with torch.no_grad():
                log_ratios = log_probs - other._log_probs(number)
            return _expectation(log_probs, log_ratios)

        return self._reduce(of_slice)

    def output(self, name: str) -> Tensor:
        """One of the model's `outputs`, such as its attention: [B, K, T, ...]."""
        return _spread(self._outputs[name].float(), self._places, self._tokens)


def teacher_force(
    model: Generator,
    memory: Tensors,
    tokens: Tensor,
    *,
    forbid: bool = True,
    inputs: Tensor | None = None,
    temperature: float = 1.0,
    slice_size: int | None = None,
    outputs_of: OutputsOf | None = None,
) -> Scored:
    """Score `tokens` under the distribution that `sample` draws from at that temperature.

    References may hold UNKNOWN, so they need `forbid=False`. With `inputs`, the model reads those instead of `tokens`.
    At most `slice_size` tokens are projected onto the vocabulary at once. `outputs_of` replaces `model.outputs`.
    """
    to_logits = model.to_logits
    if outputs_of is None and type(model).forward is not Generator.forward:  # a `forward` of one's own is whole
        outputs_of = lambda memory, previous: {"logits": model(memory, previous)}  # noqa: E731
        to_logits = lambda outputs: Generator.to_logits(model, outputs)  # noqa: E731
    outputs, places = _outputs_along(outputs_of or model.outputs, memory, tokens, tokens if inputs is None else inputs)

    # The logits are computed when they are asked for, and in the precision of this call.
    bf16 = torch.is_autocast_enabled("cuda" if tokens.is_cuda else "cpu")

    def log_softmax(some: Tensors) -> Tensor:
        with autocast(bf16, tokens):
            logits = to_logits(some)
        return sampling_logits(logits, model, temperature, forbid).log_softmax(1)

    if slice_size is None:
        with torch.no_grad():
            vocab_size = to_logits({name: x[:0] for name, x in outputs.items()}).shape[1]
        slice_size = max(1, _MOST_LOGITS // vocab_size)
    return Scored(tokens, places, outputs, log_softmax, slice_size)


def state_values(critic: Generator, memory: Tensors, tokens: Tensor) -> Tensor:
    """The critic's value before each token, [B, K, T], with 0 on padding."""
    outputs, places = _outputs_along(critic.outputs, memory, tokens, tokens)
    return _spread(critic.to_logits(outputs)[:, 0].float(), places, tokens)
