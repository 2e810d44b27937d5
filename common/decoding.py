"""Sampling, greedy and beam search, and the teacher-forced pass that scores what they chose.

All take the memory of B inputs, encoded once, and work on K sequences for each: tokens [B, K, T].
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from common import padding
from common.models.generator import Generator, Tensors
from common.padding import END, PAD, START, UNKNOWN, Packing

_NEVER = -1e9  # finite, so that probability times log-probability is 0 and not NaN
_CHECK_EVERY = 4  # steps between two "all finished?" reads on a GPU


def _forbid(logits: Tensor) -> Tensor:
    """Take out the tokens that are never generated. The decoders and the scorer share this distribution."""
    bias = logits.new_zeros(logits.shape[-1])
    bias[PAD] = bias[START] = bias[UNKNOWN] = _NEVER
    return logits.add_(bias)


def _rows(tensors: Tensors, index: Tensor) -> Tensors:
    return {name: x.index_select(0, index) for name, x in tensors.items()}


def _repeat(memory: Tensors, k: int) -> tuple[Tensors, Tensor]:
    """The memory with each row k times, and the rows' numbers."""
    some = next(iter(memory.values()))
    rows = torch.arange(len(some) * k, device=some.device)
    return _rows(memory, rows // k), rows


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """One token for each row, by inverting the cumulative distribution: on a CPU, far faster than `multinomial`."""
    cumulative = logits.softmax(-1).cumsum_(-1)
    drawn = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp_(max=logits.shape[-1] - 1)


def _all_finished(finished: Tensor, position: int) -> bool:
    due = padding.reads_are_free(finished) or (not finished.is_meta and (position + 1) % _CHECK_EVERY == 0)
    return due and bool(finished.all())


@torch.no_grad()
def _generate(model: Generator, memory: Tensors, k: int, max_length: int, greedy: bool) -> Tensor:
    memory, rows = _repeat(memory, k)
    state, token = model.start(memory, max_length), torch.full_like(rows, START)
    tokens, finished = rows.new_full((max_length, len(rows)), PAD), torch.zeros_like(rows, dtype=torch.bool)
    uniform = None if greedy else torch.rand(tokens.shape, device=rows.device)  # drawn now: dropped rows change nothing
    for t in range(max_length):
        logits, state = model.step(memory, state, token, t)
        logits = _forbid(logits)
        token = (logits.max(-1).indices if uniform is None else _draw(logits, uniform[t, rows])).masked_fill(
            finished, PAD
        )
        tokens[t, rows] = token
        finished = finished | (token == END)
        if _all_finished(finished, t):
            break
        if padding.reads_are_free(token) and 8 * finished.sum() > len(rows):  # enough to be worth the copying
            live = (~finished).nonzero()[:, 0]
            memory, state = _rows(memory, live), _rows(state, live)
            rows, token, finished = rows[live], token[live], finished[live]
    return tokens.T.reshape(-1, k, max_length)


def sample(model: Generator, memory: Tensors, samples: int, max_length: int) -> Tensor:
    """Independent draws from the model, [B, samples, max_length]."""
    return _generate(model, memory, samples, max_length, greedy=False)


def greedy(model: Generator, memory: Tensors, max_length: int) -> Tensor:
    """The likeliest token at every step, [B, 1, max_length]."""
    return _generate(model, memory, 1, max_length, greedy=True)


@torch.no_grad()
def beam_search(model: Generator, memory: Tensors, beam_size: int, max_length: int) -> Tensor:
    """The whole final beam [B, beam_size, max_length], best first by summed log-probability, with no length penalty."""
    if beam_size == 1:
        return greedy(model, memory, max_length)
    memory, rows = _repeat(memory, beam_size)
    state, token = model.start(memory, max_length), torch.full_like(rows, START)
    tokens, finished = rows.new_full((len(rows), max_length), PAD), torch.zeros_like(rows, dtype=torch.bool)
    scores = torch.where(rows % beam_size == 0, 0.0, -torch.inf)  # each input starts with one hypothesis
    for t in range(max_length):
        logits, state = model.step(memory, state, token, t)
        gains, words = _forbid(logits).log_softmax(-1).topk(min(beam_size, logits.shape[-1]))  # [N, W]
        # A finished hypothesis has one continuation, PAD, which costs nothing.
        gains, words = gains.masked_fill(finished[:, None], -torch.inf), words.masked_fill(finished[:, None], PAD)
        gains[:, 0].masked_fill_(finished, 0.0)
        scores, best = (scores[:, None] + gains).view(-1, beam_size * words.shape[1]).topk(beam_size)
        scores, best = scores.flatten(), best.flatten()
        parent = rows // beam_size * beam_size + best // words.shape[1]
        state, tokens, token = _rows(state, parent), tokens[parent], words[parent, best % words.shape[1]]
        tokens[:, t] = token
        finished = (token == END) | (token == PAD)
        if _all_finished(finished, t):
            break
    return tokens.unflatten(0, (-1, beam_size))


@torch.no_grad()
def mix_in_samples(model: Generator, memory: Tensors, tokens: Tensor, probability: float) -> Tensor:
    """`tokens`, each replaced with that probability by the model's own draw, given the mixed tokens before it."""
    memory, rows = _repeat(memory, tokens.shape[1])
    mixed = tokens.flatten(0, 1).clone()
    state, token = model.start(memory, mixed.shape[1]), torch.full_like(rows, START)
    for t, (coin, uniform) in enumerate(torch.rand(mixed.shape[1] - 1, 2, len(rows), device=rows.device)):
        logits, state = model.step(memory, state, token, t)
        mixed[:, t] = token = torch.where(coin < probability, _draw(_forbid(logits), uniform), mixed[:, t])
    return mixed.view_as(tokens)


@dataclass
class Scored:
    """The model's next-token distributions along given sequences. Each method gives [B, K, T], with 0 on padding."""

    _tokens: Tensor  # [B, K, T]
    _log_probs: Tensor  # [M, V]
    _where: Tensor  # [M]: each distribution's place among the flattened tokens

    def _spread(self, values: Tensor) -> Tensor:
        spread = values.new_zeros(self._tokens.numel()).index_copy(0, self._where, values)
        return spread.view(self._tokens.shape) * (self._tokens != PAD)

    def log_prob(self) -> Tensor:
        return self._spread(self._log_probs.gather(1, self._tokens.flatten()[self._where, None])[:, 0])

    def mean_log_prob(self) -> Tensor:
        """The mean over the vocabulary, which is what label smoothing rewards."""
        return self._spread(self._log_probs.sum(1) / self._log_probs.shape[1])

    def entropy(self) -> Tensor:
        return self._spread(-(self._log_probs.exp() * self._log_probs).sum(1))

    def kl(self, other: "Scored") -> Tensor:
        """KL(self || other), where `other` is another model on the same tokens."""
        return self._spread((self._log_probs.exp() * (self._log_probs - other._log_probs)).sum(1))


def teacher_force(
    model: Generator, memory: Tensors, tokens: Tensor, *, forbid: bool = True, inputs: Tensor | None = None
) -> Scored:
    """Score `tokens` in one pass, under the distribution that the decoders use.

    References may hold UNKNOWN, so they need `forbid=False`. With `inputs`, the model reads those instead of `tokens`.
    """
    _, k, length = tokens.shape
    order = padding.longest_first(tokens.flatten(0, 1) != PAD)
    mask = padding.trim(tokens.flatten(0, 1)[order]) != PAD
    packing, positions = Packing(mask), torch.arange(mask.shape[1], device=mask.device)
    previous = pad((tokens if inputs is None else inputs).flatten(0, 1)[order], (1, 0), value=START)[:, : mask.shape[1]]
    logits = model(_rows(memory, order // k), previous, packing)
    log_probs = (_forbid(logits) if forbid else logits).log_softmax(-1)
    return Scored(tokens, log_probs, packing.pack(order[:, None] * length + positions))
