"""Teacher forcing: one batched pass that scores tokens [B, K, T], given the encoder's memory of their B inputs."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from common import padding
from common.data.batches import Tensors
from common.models.generator import Generator, take_rows
from common.padding import PAD, START, send

_MOST_LOGITS = 2**25  # the most logits that are computed at once


def _short_and_long(rows: Tensor, lengths: Tensor) -> list[Tensor]:
    """Divide the rows into short and long ones, at the length that saves the most padding."""
    ascending, order = lengths[rows].sort(stable=True)
    saved = torch.arange(1, len(rows) + 1) * (ascending[-1] - ascending)
    if not saved.any():
        return [rows]
    short = int(saved.argmax()) + 1
    return list(rows[order].tensor_split([short]))


@lru_cache(maxsize=1)
def _groups(tokens: Tensor, version: int) -> list[tuple[Tensor, int, Tensor, Tensor]]:
    """The groups of rows that the model reads together: two on a CPU, where padding is slow, and one on a GPU.

    Each is (its N rows among the B * K, the longest row's length, the positions of its real tokens among the
    N * length that the model reads, and their positions among all B * K * T).
    Reading the lengths waits for the GPU, so the result is cached for other networks that score the same tensor.
    """
    lengths = padding.lengths_on_host(tokens).flatten()
    lengths[0].clamp_(min=1)  # so that there is something to read
    real_rows = lengths.nonzero()[:, 0]
    row_groups = _short_and_long(real_rows, lengths) if tokens.is_cpu else [real_rows]
    groups = []
    for rows in row_groups:
        steps = int(lengths[rows].max())
        is_real = torch.arange(steps) < lengths[rows, None]
        row, step = is_real.nonzero(as_tuple=True)
        read = send(row * steps + step, tokens.device)
        places = send(rows[row] * tokens.shape[2] + step, tokens.device)
        groups.append((send(rows, tokens.device), steps, read, places))
    return groups


def _expectation(log_probs: Tensor, values: Tensor) -> Tensor:
    """E_p[values], [m, V] -> [m], where `values` is log p plus a term without a gradient.

    The gradient is E_p[values * grad(log p)], because E_p[grad(log p)] is 0. That form stores fewer [m, V] tensors.
    """
    terms = log_probs.detach().exp().mul_(values.detach())
    surrogate = (terms * log_probs).sum(1)
    return terms.sum(1) + (surrogate - surrogate.detach())


class Scored:
    """A model's next-token distributions along given sequences. Each method gives [B, K, T], with 0 on padding."""

    def __init__(
        self,
        tokens: Tensor,
        places: Tensor,
        outputs: Tensors,
        log_softmax: Callable[[Tensors], Tensor],
        slice_size: int,
    ) -> None:
        """`outputs` [M, ...] are the model's at the M real tokens, whose positions in `tokens` are `places`."""
        self._tokens = tokens
        self._places = places
        self._outputs = outputs
        self._slice_size = slice_size
        self._slices = math.ceil(len(places) / slice_size)
        pieces = {name: x.split(slice_size) for name, x in outputs.items()}

        @lru_cache(1 if self._slices == 1 else 0)
        def log_probs(number: int) -> Tensor:
            """The log-probabilities [m, V] of one slice of the tokens. They are cached if there is only one slice."""
            return log_softmax({name: piece[number] for name, piece in pieces.items()})

        self._log_probs = log_probs

    def _scatter(self, values: Tensor) -> Tensor:
        """[M, ...] -> [B, K, T, ...]"""
        zeros = values.new_zeros(self._tokens.numel(), *values.shape[1:])
        scattered = zeros.index_copy(0, self._places, values)
        is_real = (self._tokens != PAD).flatten()
        masked = scattered.movedim(0, -1) * is_real
        return masked.movedim(-1, 0).unflatten(0, self._tokens.shape)

    def _reduce(self, reduction: Callable[[int], Tensor]) -> Tensor:
        """`reduction` maps a slice's number to its values [m]. The backward pass computes each slice again."""
        if self._slices == 1:
            return self._scatter(reduction(0))

        # `checkpoint` restores a GPU's random state, for dropout, only if an argument is a tensor on that GPU.
        def of_slice(number: int, _on_device: Tensor) -> Tensor:
            return reduction(number)

        values = [checkpoint(of_slice, n, self._places, use_reentrant=False) for n in range(self._slices)]
        return self._scatter(torch.cat(values))

    def log_prob(self) -> Tensor:
        chosen = self._tokens.flatten()[self._places, None].split(self._slice_size)
        return self._reduce(lambda number: self._log_probs(number).gather(1, chosen[number])[:, 0])

    def mean_log_prob(self) -> Tensor:
        """The mean over the vocabulary, which is what label smoothing rewards."""
        return self._reduce(lambda number: self._log_probs(number).mean(1))

    def log_prob_and_accuracy(self) -> tuple[Tensor, ...]:
        """In one pass: each token's log-probability, and 1 where it is the likeliest token."""
        chosen = self._tokens.flatten()[self._places].split(self._slice_size)

        def of_slice(number: int) -> Tensor:
            log_probs = self._log_probs(number)
            log_prob = log_probs.gather(1, chosen[number][:, None])[:, 0]
            is_likeliest = log_probs.argmax(1) == chosen[number]
            return torch.stack([log_prob, is_likeliest], 1)

        return self._reduce(of_slice).unbind(-1)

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
        return self._scatter(self._outputs[name].float())


def teacher_force(
    model: Generator,
    memory: Tensors,
    tokens: Tensor,
    temperature: float = 1.0,
    *,
    forbid: bool = True,
    inputs: Tensor | None = None,
    slice_size: int | None = None,
    outputs_of: Callable[[Tensors, Tensor], Tensors] | None = None,
) -> Scored:
    """Score `tokens` under the distribution that `sample` draws from at that temperature.

    References may hold UNKNOWN, so they need `forbid=False`. With `inputs`, the model reads those instead of `tokens`.
    At most `slice_size` tokens are projected onto the vocabulary at once. `outputs_of` replaces `model.outputs`.
    """
    to_logits: Callable[[Tensors], Tensor] = model.to_logits
    if outputs_of is None and type(model).forward is not Generator.forward:  # a subclass's own `forward`
        outputs_of = lambda memory, previous: {"logits": model(memory, previous)}  # noqa: E731
        to_logits = partial(Generator.to_logits, model)

    # Run the model, and keep its outputs before each real token.
    version = 0 if tokens.is_inference() else tokens._version  # an edit in place changes it
    groups = _groups(tokens, version)
    inputs = tokens if inputs is None else inputs
    previous = pad(inputs.flatten(0, 1), (1, 0), value=START)
    outputs_of = outputs_of or model.outputs
    parts = []
    for rows, steps, read, _ in groups:
        their_memory = take_rows(memory, rows // tokens.shape[1])
        outputs = outputs_of(their_memory, previous[rows, :steps])
        by_position = {name: x.flatten(0, 1) for name, x in outputs.items()}
        parts.append(take_rows(by_position, read))
    outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    places = torch.cat([places for *_, places in groups])

    # The logits are computed later, when a method asks for them, but under the autocast setting of this call.
    bf16 = torch.is_autocast_enabled("cuda" if tokens.is_cuda else "cpu")

    def log_softmax(some: Tensors) -> Tensor:
        with model.autocast(bf16):
            logits = to_logits(some)
        return model.sampling_logits(logits, temperature, forbid).log_softmax(1)

    with torch.no_grad():
        vocab_size = to_logits({name: x[:0] for name, x in outputs.items()}).shape[1]
    slice_size = slice_size or max(1, _MOST_LOGITS // vocab_size)
    return Scored(tokens, places, outputs, log_softmax, slice_size)
