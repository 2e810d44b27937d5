"""Sampling, greedy and beam search.

All take the memory of B inputs, encoded once, and work on K sequences for each: tokens [B, K, max_length].
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from common.graphs import Progress, run_loop
from common.models.generator import NEVER, Generator, Tensors, sampling_logits, take_rows
from common.padding import END, PAD, START


def _invert_cdf(logits: Tensor) -> Tensor:
    """The token at which each row's cumulative probability passes a uniform number."""
    cumulative = logits.softmax(-1).cumsum_(-1)
    threshold = torch.rand_like(cumulative[:, :1]) * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, threshold, right=True)
    return drawn[:, 0].clamp_(max=logits.shape[-1] - 1)


def _gumbel_max(logits: Tensor) -> Tensor:
    noise = torch.empty_like(logits).exponential_().log_()
    return (logits - noise).argmax(-1)


def _draw(logits: Tensor) -> Tensor:
    """Sample one token for each row.

    A CPU is slow at random numbers, so it takes one for a row. A GPU takes one for each logit: its cumulative sums
    are not monotone, and could give a forbidden token.
    """
    if logits.is_cpu:
        return _invert_cdf(logits)
    return _gumbel_max(logits)


def _begin(model: Generator, memory: Tensors, k: int, max_length: int) -> tuple[Tensors, Tensors, Tensor]:
    """The memory, the state and the first input [B * K] of K rows for each input."""
    memory = {name: x.repeat_interleave(k, 0) for name, x in memory.items()}
    any_tensor = next(iter(memory.values()))
    start = torch.full((len(any_tensor),), START, device=any_tensor.device)
    return memory, model.start(memory, max_length), start


def _sampling_loop(
    memory: Tensors,
    model: Generator,
    max_length: int,
    samples: int,
    with_greedy: bool,
    temperature: float,
    mask_repeats: bool,
) -> Iterator[Progress]:
    """For each input the samples, and then perhaps the greedy sequence."""
    k = samples + with_greedy
    memory, state, token = _begin(model, memory, k, max_length)
    tokens = token.new_full((len(token), max_length), PAD)
    is_greedy = torch.arange(len(token), device=token.device) % k == samples
    ended = torch.zeros_like(is_greedy)

    for t in range(max_length):
        logits, state = model.step(memory, state, token, t)
        logits = sampling_logits(logits, model, temperature)
        if mask_repeats:
            logits.scatter_(1, tokens[:, :t], NEVER)

        token = _draw(logits) if samples else logits.max(-1).indices
        if samples and with_greedy:
            token = torch.where(is_greedy, logits.max(-1).indices, token)
        token = token.masked_fill(ended, PAD)
        tokens[:, t] = token
        ended = ended | (token == END)
        yield tokens, ended


def _beam_loop(memory: Tensors, model: Generator, max_length: int, k: int, mask_repeats: bool) -> Iterator[Progress]:
    memory, state, token = _begin(model, memory, k, max_length)
    tokens = token.new_full((len(token), max_length), PAD)
    ended = torch.zeros_like(token, dtype=torch.bool)
    first_row = torch.arange(0, len(token), k, device=token.device)[:, None]  # of each input

    # As log-probabilities, these allow only the first of several. So each input starts with one hypothesis.
    only_first = torch.full((k,), -torch.inf, device=token.device)
    only_first[:1].zero_()
    scores = only_first.repeat(len(first_row))

    for t in range(max_length):
        logits, state = model.step(memory, state, token, t)
        log_probs = sampling_logits(logits, model, temperature=1).log_softmax(-1)
        if mask_repeats:
            log_probs.scatter_(1, tokens[:, :t], NEVER)

        # The best continuations of each hypothesis. One that has ended has only one, PAD, which costs nothing.
        choices = min(k, log_probs.shape[-1])
        gains, words = log_probs.topk(choices)  # [B * K, choices]
        gains = torch.where(ended[:, None], only_first[:choices], gains)
        words.masked_fill_(ended[:, None], PAD)

        # Of all these, each input keeps its best.
        candidates = (scores.view(-1, 1) + gains).view(len(first_row), -1)
        scores, best = candidates.topk(k)  # [B, K]
        token = words.view_as(candidates).gather(1, best).flatten()
        parent = (first_row + best // choices).flatten()
        state = take_rows(state, parent)
        tokens = tokens.index_select(0, parent)
        tokens[:, t] = token
        ended = token <= END  # END or PAD, as START is never written
        yield tokens, ended


@torch.no_grad()
def sample(
    model: Generator,
    memory: Tensors,
    samples: int,
    max_length: int,
    with_greedy: bool = False,
    temperature: float = 1.0,
    mask_repeats: bool = False,
) -> Tensor:
    """Independent draws from the model, [B, samples, T]. `with_greedy` adds the greedy sequence as a last one."""
    loop = partial(
        _sampling_loop,
        model=model,
        max_length=max_length,
        samples=samples,
        with_greedy=with_greedy,
        temperature=temperature,
        mask_repeats=mask_repeats,
    )
    tokens = run_loop(model, loop, memory, max_length, ("sample", samples, with_greedy, temperature, mask_repeats))
    return tokens.unflatten(0, (-1, samples + with_greedy))


def greedy(model: Generator, memory: Tensors, max_length: int, mask_repeats: bool = False) -> Tensor:
    """The likeliest token at every step, [B, 1, T]. With `mask_repeats`, of those not yet written."""
    return sample(model, memory, 0, max_length, with_greedy=True, mask_repeats=mask_repeats)


@torch.no_grad()
def beam_search(
    model: Generator, memory: Tensors, beam_size: int, max_length: int, mask_repeats: bool = False
) -> Tensor:
    """The whole final beam [B, beam_size, T], best first by summed log-probability, with no length penalty."""
    if beam_size == 1:
        return greedy(model, memory, max_length, mask_repeats)
    loop = partial(_beam_loop, model=model, max_length=max_length, k=beam_size, mask_repeats=mask_repeats)
    tokens = run_loop(model, loop, memory, max_length, ("beam", beam_size, mask_repeats))
    return tokens.unflatten(0, (-1, beam_size))


@torch.no_grad()
def mix_in_samples(model: Generator, memory: Tensors, tokens: Tensor, probability: float) -> Tensor:
    """`tokens`, each replaced with that probability by the model's own draw, given the mixed tokens before it."""
    _, k, length = tokens.shape
    memory, state, token = _begin(model, memory, k, length)
    replaced = torch.rand(length - 1, len(token), device=token.device) < probability

    # The last token is never read, so it stays.
    mixed = tokens.flatten(0, 1).clone()
    for t in range(length - 1):
        logits, state = model.step(memory, state, token, t)
        drawn = _draw(sampling_logits(logits, model, temperature=1))
        token = torch.where(replaced[t], drawn, mixed[:, t])
        mixed[:, t] = token
    return mixed.view_as(tokens)
