"""Sampling, greedy and beam search.

All take the memory of B inputs, encoded once, and work on K sequences for each: tokens [B, K, T].
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import pad

from common import padding
from common.models.generator import NEVER, Generator, Tensors, forbid_specials, sampling_logits, take_rows
from common.padding import END, PAD, START

_CHECK_EVERY = 4  # steps between two "all finished?" reads on a GPU


@contextmanager
def _one_cast() -> Iterator[None]:
    """It changes no type. But on any device, autocast keeps the weights that it has cast until this ends."""
    with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu")):
        yield


def _repeat(memory: Tensors, k: int) -> tuple[Tensors, Tensor]:
    """The memory with each row k times, and the rows' numbers."""
    some = next(iter(memory.values()))
    rows = torch.arange(len(some) * k, device=some.device)
    return take_rows(memory, rows // k), rows


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """One token for each row, by inverting the cumulative distribution: on a CPU, far faster than `multinomial`."""
    cumulative = logits.softmax(-1).cumsum_(-1)
    drawn = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp_(max=logits.shape[-1] - 1)


def _step(model: Generator, memory: Tensors, state: Tensors, token: Tensor, t: int) -> tuple[Tensor, Tensors]:
    return model.step(memory, state, token, token.new_full((), t) if model.fixed_shapes else t)


def _all_finished(finished: Tensor, position: int) -> bool:
    due = padding.reads_are_free(finished) or (not finished.is_meta and (position + 1) % _CHECK_EVERY == 0)
    return due and bool(finished.all())


@torch.no_grad()
@_one_cast()
def _generate(
    model: Generator,
    memory: Tensors,
    samples: int,
    with_greedy: bool,
    max_length: int,
    mask_repeats: bool = False,
    temperature: float = 1.0,
) -> Tensor:
    """For each input the samples, and then perhaps the greedy sequence."""
    k = samples + with_greedy
    memory, rows = _repeat(memory, k)
    state, token = model.start(memory, max_length), torch.full_like(rows, START)
    tokens, finished = rows.new_full((max_length, len(rows)), PAD), torch.zeros_like(rows, dtype=torch.bool)
    uniform = torch.rand(max_length, len(rows) // k, samples, device=rows.device)  # now: dropped rows change nothing
    uniform = pad(uniform, (0, k - samples)).flatten(1)
    for t in range(max_length):
        logits, state = _step(model, memory, state, token, t)
        logits = sampling_logits(logits, model, temperature)
        if mask_repeats:
            logits.scatter_(1, tokens[:t, rows].T, NEVER)
        token = _draw(logits, uniform[t, rows]) if samples else logits.max(-1).indices
        if samples and with_greedy:
            token = torch.where(rows % k == samples, logits.max(-1).indices, token)
        tokens[t, rows] = token = token.masked_fill(finished, PAD)
        finished = finished | (token == END)
        if _all_finished(finished, t):
            break
        if (
            padding.reads_are_free(token) and not model.fixed_shapes and 8 * finished.sum() > len(rows)
        ):  # enough to be worth the copying
            live = (~finished).nonzero()[:, 0]
            memory, state = take_rows(memory, live), take_rows(state, live)
            rows, token, finished = rows[live], token[live], finished[live]
    return tokens.T.reshape(-1, k, max_length)


def sample(
    model: Generator,
    memory: Tensors,
    samples: int,
    max_length: int,
    with_greedy: bool = False,
    temperature: float = 1.0,
) -> Tensor:
    """Independent draws from the model, [B, samples, max_length]. `with_greedy` adds the greedy one as a last."""
    return _generate(model, memory, samples, with_greedy, max_length, temperature=temperature)


def greedy(model: Generator, memory: Tensors, max_length: int, mask_repeats: bool = False) -> Tensor:
    """The likeliest token at every step, [B, 1, max_length]. With `mask_repeats`, of those not yet written."""
    return _generate(model, memory, 0, True, max_length, mask_repeats)


@torch.no_grad()
@_one_cast()
def beam_search(
    model: Generator, memory: Tensors, beam_size: int, max_length: int, mask_repeats: bool = False
) -> Tensor:
    """The whole final beam [B, beam_size, max_length], best first by summed log-probability, with no length penalty."""
    if beam_size == 1:
        return greedy(model, memory, max_length, mask_repeats)
    memory, rows = _repeat(memory, beam_size)
    state, token = model.start(memory, max_length), torch.full_like(rows, START)
    tokens, finished = rows.new_full((len(rows), max_length), PAD), torch.zeros_like(rows, dtype=torch.bool)
    scores = torch.where(rows % beam_size == 0, 0.0, -torch.inf)  # each input starts with one hypothesis
    for t in range(max_length):
        logits, state = _step(model, memory, state, token, t)
        log_probs = forbid_specials(logits, model).log_softmax(-1)
        if mask_repeats:
            log_probs.scatter_(1, tokens[:, :t], NEVER)
        gains, words = log_probs.topk(min(beam_size, logits.shape[-1]))  # [N, W]
        # A finished hypothesis has one continuation, PAD, which costs nothing.
        gains, words = gains.masked_fill(finished[:, None], -torch.inf), words.masked_fill(finished[:, None], PAD)
        gains[:, 0].masked_fill_(finished, 0.0)
        scores, best = (scores[:, None] + gains).view(-1, beam_size * words.shape[1]).topk(beam_size)
        scores, best = scores.flatten(), best.flatten()
        parent = rows // beam_size * beam_size + best // words.shape[1]
        state, tokens, token = take_rows(state, parent), tokens[parent], words[parent, best % words.shape[1]]
        tokens[:, t] = token
        finished = (token == END) | (token == PAD)
        if _all_finished(finished, t):
            break
    return tokens.unflatten(0, (-1, beam_size))


@torch.no_grad()
@_one_cast()
def mix_in_samples(model: Generator, memory: Tensors, tokens: Tensor, probability: float) -> Tensor:
    """`tokens`, each replaced with that probability by the model's own draw, given the mixed tokens before it."""
    memory, rows = _repeat(memory, tokens.shape[1])
    mixed = tokens.flatten(0, 1).clone()
    state, token = model.start(memory, mixed.shape[1]), torch.full_like(rows, START)
    for t, (coin, uniform) in enumerate(torch.rand(mixed.shape[1] - 1, 2, len(rows), device=rows.device)):
        logits, state = _step(model, memory, state, token, t)
        mixed[:, t] = token = torch.where(
            coin < probability, _draw(forbid_specials(logits, model), uniform), mixed[:, t]
        )
    return mixed.view_as(tokens)
