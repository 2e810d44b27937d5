"""Sampling, greedy and beam search.

All take the memory of B inputs, encoded once, and work on K sequences for each: tokens [B, K, T].
T is `max_length`, or with `trimmed` the length of the longest sequence.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from common import padding
from common.models.generator import NEVER, Generator, Tensors, rollout, sampling_logits, take_rows
from common.padding import END, PAD, START

_CHECK_EVERY = 4  # steps between two "all finished?" reads on a GPU
_WORTH_DROPPING = 1 / 8  # the share of rows that must have finished before a CPU copies the others


class _Rows:
    """The memory and state of the sequences that are being decoded. At first there are `k` rows for each input."""

    def __init__(self, model: Generator, memory: Tensors, k: int, max_length: int) -> None:
        self._model = model
        self._memory = {name: x.repeat_interleave(k, 0) for name, x in memory.items()}
        self.state = model.start(self._memory, max_length)

        any_tensor = next(iter(self._memory.values()))
        self.start_tokens = torch.full((len(any_tensor),), START, device=any_tensor.device)

    def step(self, previous: Tensor, t: int, temperature: float = 1.0) -> Tensor:
        """Read the previous tokens [N], and return the logits [N, V] of those at position t."""
        position = previous.new_full((), t) if self._model.fixed_shapes else t
        logits, self.state = self._model.step(self._memory, self.state, previous, position)
        return sampling_logits(logits, self._model, temperature)

    def keep(self, index: Tensor) -> None:
        self._memory = take_rows(self._memory, index)
        self.state = take_rows(self.state, index)


def _invert_cdf(logits: Tensor, uniform: Tensor) -> Tensor:
    """The token at which each row's cumulative probability passes its uniform number."""
    cumulative = logits.softmax(-1).cumsum_(-1)
    threshold = uniform[:, None] * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, threshold, right=True)
    return drawn[:, 0].clamp_(max=logits.shape[-1] - 1)


def _gumbel_max(logits: Tensor) -> Tensor:
    noise = torch.empty_like(logits).exponential_().log_()
    return (logits - noise).argmax(-1)


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """Sample one token for each row.

    A CPU is slow at random numbers, so it takes one for a row. A GPU takes one for each logit: its cumulative sums
    are not monotone, and could give a forbidden token.
    """
    if logits.is_cpu:
        return _invert_cdf(logits, uniform)
    return _gumbel_max(logits)


def _has_finished(token: Tensor) -> Tensor:
    """Whether the latest token is END or PAD. The only other id that low is START, which is never written."""
    return token <= END


def _can_stop_early(finished: Tensor, steps: int, max_length: int) -> bool:
    if steps == max_length or finished.is_meta:
        return False
    if padding.reads_are_free(finished) or steps % _CHECK_EVERY == 0:
        return bool(finished.all())
    return False


def _worth_dropping(model: Generator, finished: Tensor) -> bool:
    if model.fixed_shapes or not padding.reads_are_free(finished):
        return False
    return int(finished.sum()) > _WORTH_DROPPING * len(finished)


def _by_input(tokens: Tensor, k: int, trimmed: bool) -> Tensor:
    """[B * K, max_length] -> [B, K, T]"""
    tokens = tokens.unflatten(0, (-1, k))
    return padding.trim(tokens, wait=True) if trimmed else tokens


@rollout()
def _generate(
    model: Generator,
    memory: Tensors,
    samples: int,
    with_greedy: bool,
    max_length: int,
    *,
    trimmed: bool,
    mask_repeats: bool = False,
    temperature: float = 1.0,
) -> Tensor:
    """For each input the samples, and then perhaps the greedy sequence."""
    k = samples + with_greedy
    rows = _Rows(model, memory, k, max_length)
    token = rows.start_tokens
    numbers = torch.arange(len(token), device=token.device)
    is_greedy = numbers % k == samples

    # The random numbers are drawn ahead, so that dropping finished rows changes no sample.
    uniform = torch.rand(max_length, len(token) // k, samples, device=token.device)
    uniform = pad(uniform, (0, k - samples)).flatten(1)  # [T, B * K]

    tokens = token.new_full((max_length, len(token)), PAD)
    finished = torch.zeros_like(is_greedy)
    live: slice | Tensor = slice(None)  # the sequences that have not been dropped
    for t in range(max_length):
        logits = rows.step(token, t, temperature)
        if mask_repeats:
            logits.scatter_(1, tokens[:t, live].T, NEVER)

        if samples == 0:
            token = logits.max(-1).indices
        else:
            token = _draw(logits, uniform[t, live])
            if with_greedy:
                token = torch.where(is_greedy[live], logits.max(-1).indices, token)
        tokens[t, live] = token.masked_fill_(finished, PAD)

        finished = _has_finished(token)
        if _can_stop_early(finished, t + 1, max_length):
            break
        if _worth_dropping(model, finished):
            unfinished = (~finished).nonzero()[:, 0]
            rows.keep(unfinished)
            live = numbers[live][unfinished]
            token = token[unfinished]
            finished = finished[unfinished]
    return _by_input(tokens.T, k, trimmed)


def sample(
    model: Generator,
    memory: Tensors,
    samples: int,
    max_length: int,
    with_greedy: bool = False,
    temperature: float = 1.0,
    trimmed: bool = False,
) -> Tensor:
    """Independent draws from the model, [B, samples, T]. `with_greedy` adds the greedy sequence as a last one."""
    return _generate(model, memory, samples, with_greedy, max_length, trimmed=trimmed, temperature=temperature)


def greedy(
    model: Generator, memory: Tensors, max_length: int, mask_repeats: bool = False, trimmed: bool = False
) -> Tensor:
    """The likeliest token at every step, [B, 1, T]. With `mask_repeats`, of those not yet written."""
    return _generate(model, memory, 0, True, max_length, trimmed=trimmed, mask_repeats=mask_repeats)


@rollout()
def beam_search(
    model: Generator,
    memory: Tensors,
    beam_size: int,
    max_length: int,
    mask_repeats: bool = False,
    trimmed: bool = False,
) -> Tensor:
    """The whole final beam [B, beam_size, T], best first by summed log-probability, with no length penalty."""
    if beam_size == 1:
        return greedy(model, memory, max_length, mask_repeats, trimmed)
    rows = _Rows(model, memory, beam_size, max_length)
    token = rows.start_tokens
    first_row = torch.arange(0, len(token), beam_size, device=token.device)[:, None]  # of each input

    # As log-probabilities, these allow only the first of several. So each input starts with one hypothesis.
    only_first = torch.full((beam_size,), -torch.inf, device=token.device)
    only_first[:1].zero_()
    scores = only_first.repeat(len(first_row))

    tokens = token.new_full((len(token), max_length), PAD)
    finished = torch.zeros_like(token, dtype=torch.bool)
    for t in range(max_length):
        log_probs = rows.step(token, t).log_softmax(-1)
        if mask_repeats:
            log_probs.scatter_(1, tokens[:, :t], NEVER)

        # The best continuations of each hypothesis. A finished one has only one, PAD, which costs nothing.
        choices = min(beam_size, log_probs.shape[-1])
        gains, words = log_probs.topk(choices)  # [B * K, choices]
        gains = torch.where(finished[:, None], only_first[:choices], gains)
        words.masked_fill_(finished[:, None], PAD)

        # Of all these, each input keeps its best.
        candidates = (scores.view(-1, 1) + gains).view(len(first_row), -1)
        scores, best = candidates.topk(beam_size)  # [B, K]
        token = words.view_as(candidates).gather(1, best).flatten()
        parent = (first_row + best // choices).flatten()
        rows.state = take_rows(rows.state, parent)
        tokens = tokens[parent]
        tokens[:, t] = token

        finished = _has_finished(token)
        if _can_stop_early(finished, t + 1, max_length):
            break
    return _by_input(tokens, beam_size, trimmed)


@rollout()
def mix_in_samples(model: Generator, memory: Tensors, tokens: Tensor, probability: float) -> Tensor:
    """`tokens`, each replaced with that probability by the model's own draw, given the mixed tokens before it."""
    _, k, length = tokens.shape
    rows = _Rows(model, memory, k, length)
    token = rows.start_tokens
    coins, uniform = torch.rand(length - 1, 2, len(token), device=token.device).unbind(1)
    replaced = coins < probability

    # The last token is never read, so it stays.
    mixed = tokens.flatten(0, 1).clone()
    for t in range(length - 1):
        drawn = _draw(rows.step(token, t), uniform[t])
        token = torch.where(replaced[t], drawn, mixed[:, t])
        mixed[:, t] = token
    return mixed.view_as(tokens)
