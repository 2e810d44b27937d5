"""Sampling, greedy and beam search.

All take the memory of B inputs, encoded once, and work on K sequences for each: tokens [B, K, max_length].
The loops have fixed shapes and copy nothing to the host, so a GPU can replay them as CUDA graphs. The weights may
change between replays, but only in place.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from common.data.batches import Tensors
from common.models.generator import MASKED_LOGIT, Generator, keep_rng, take_rows
from common.padding import END, PAD, START

Progress = Iterator[tuple[Tensor, Tensor]]  # after each step: the tokens [N, max_length], and which rows have ended

_CHECK_EVERY = 4  # steps between checks that all rows have ended, each of which waits for the GPU
_PIECE = 32  # steps in one graph. A graph cannot stop early, so a long loop is captured in pieces


def _invert_cdf(logits: Tensor) -> Tensor:
    """The token at which each row's cumulative probability passes a uniform number."""
    cumulative = logits.softmax(-1).cumsum_(-1)
    threshold = torch.rand_like(cumulative[:, :1]) * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, threshold, right=True)
    return drawn[:, 0].clamp_(max=logits.shape[-1] - 1)


def _gumbel_max(logits: Tensor) -> Tensor:
    noise = torch.empty_like(logits).exponential_().log_()
    return (logits - noise).argmax(-1)


def draw(logits: Tensor) -> Tensor:
    """Sample one token for each row.

    Inverting the CDF needs only one random number for each row, which is much faster on a CPU. CUDA's cumulative sums
    are not monotone and could select a forbidden token, so a GPU uses the Gumbel-max trick.
    """
    if logits.is_cpu:
        return _invert_cdf(logits)
    return _gumbel_max(logits)


def _begin(model: Generator, memory: Tensors, k: int, max_length: int) -> tuple[Tensors, Tensors, Tensor]:
    """Repeat each input K times. Returns the memory, the first state and the start tokens [B * K]."""
    memory = {name: x.repeat_interleave(k, 0) for name, x in memory.items()}
    any_tensor = next(iter(memory.values()))
    start = torch.full((len(any_tensor),), START, device=any_tensor.device)
    return memory, model.start(memory, max_length), start


def _sampling_loop(
    model: Generator,
    memory: Tensors,
    max_length: int,
    samples: int,
    with_greedy: bool,
    temperature: float,
    mask_repeats: bool,
) -> Progress:
    """Each input has a row for each sample, and with `with_greedy` a last row for the greedy sequence."""
    k = samples + with_greedy
    memory, state, token = _begin(model, memory, k, max_length)
    tokens = token.new_full((len(token), max_length), PAD)
    is_greedy = torch.arange(len(token), device=token.device) % k == samples
    ended = torch.zeros_like(is_greedy)

    for t in range(max_length):
        logits, state = model.step(memory, state, token, t)
        logits = model.sampling_logits(logits, temperature)
        if mask_repeats:
            logits.scatter_(1, tokens[:, :t], MASKED_LOGIT)

        token = draw(logits) if samples else logits.max(-1).indices
        if samples and with_greedy:
            token = torch.where(is_greedy, logits.max(-1).indices, token)
        token = token.masked_fill(ended, PAD)
        tokens[:, t] = token
        ended = ended | (token == END)
        yield tokens, ended


def _beam_loop(model: Generator, memory: Tensors, max_length: int, k: int, mask_repeats: bool) -> Progress:
    memory, state, token = _begin(model, memory, k, max_length)
    tokens = token.new_full((len(token), max_length), PAD)
    ended = torch.zeros_like(token, dtype=torch.bool)
    first_row = torch.arange(0, len(token), k, device=token.device)[:, None]  # of each input

    # The log-probabilities [0, -inf, -inf, ...] make each input start with a single hypothesis.
    only_first = torch.full((k,), -torch.inf, device=token.device)
    only_first[:1].zero_()
    scores = only_first.repeat(len(first_row))

    for t in range(max_length):
        logits, state = model.step(memory, state, token, t)
        log_probs = model.sampling_logits(logits).log_softmax(-1)
        if mask_repeats:
            log_probs.scatter_(1, tokens[:, :t], MASKED_LOGIT)

        # The best continuations of each hypothesis. An ended hypothesis can only add PAD, at log-probability 0.
        choices = min(k, log_probs.shape[-1])
        gains, words = log_probs.topk(choices)  # [B * K, choices]
        gains = torch.where(ended[:, None], only_first[:choices], gains)
        words.masked_fill_(ended[:, None], PAD)

        # Each input keeps its K best continuations.
        candidates = (scores.view(-1, 1) + gains).view(len(first_row), -1)
        scores, best = candidates.topk(k)  # [B, K]
        token = words.view_as(candidates).gather(1, best).flatten()
        parent = (first_row + best // choices).flatten()
        state = take_rows(state, parent)
        tokens = tokens.index_select(0, parent)
        tokens[:, t] = token
        ended = token <= END  # END or PAD, as START is never written
        yield tokens, ended


def _all_ended(ended: Tensor) -> bool:
    return bool(ended.all())


class _Captured:
    """A loop's graphs for one shape of the memory. `pool` is the device memory that they share with others."""

    def __init__(self, loop: Callable[[Tensors], Progress], memory: Tensors, steps: int, pool: Any) -> None:
        self._memory = {name: x.clone() for name, x in memory.items()}
        self._pieces = []

        # Capturing needs a warm-up pass on a side stream. The random state is restored afterwards, because a resumed
        # run captures at a different update and must still draw the same samples.
        with keep_rng():
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                list(loop(self._memory))
            torch.cuda.current_stream().wait_stream(stream)

            running = loop(self._memory)
            for _ in range(0, steps, _PIECE):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # features load in a thread
                    *_, progress = islice(running, _PIECE)
                self._pieces.append((graph, *progress))
                pool = graph.pool()
        self.pool = pool

    def replay(self, memory: Tensors) -> Tensor:
        for name, x in memory.items():
            self._memory[name].copy_(x)
        for graph, tokens, ended in self._pieces:  # noqa: B007
            graph.replay()
            if graph is not self._pieces[-1][0] and _all_ended(ended):
                break
        return tokens.clone()  # the next replay overwrites them


_graphs: WeakKeyDictionary[Generator, dict[Any, _Captured]] = WeakKeyDictionary()


@torch.no_grad()
def _run(loop: Callable[..., Progress], model: Generator, memory: Tensors, steps: int, *settings: Any) -> Tensor:
    """The loop's tokens, step by step or from graphs."""
    if not model.captured:
        for step, (tokens, ended) in enumerate(loop(model, memory, steps, *settings), 1):  # noqa: B007
            if step % _CHECK_EVERY == 0 and _all_ended(ended):
                break
        return tokens

    shapes = tuple((name, x.shape, x.dtype) for name, x in memory.items())
    key = (loop, steps, settings, shapes, model.training, torch.is_autocast_enabled("cuda"))
    graphs = _graphs.setdefault(model, {})
    if key not in graphs:
        pool = next((captured.pool for captured in graphs.values()), None)
        graphs[key] = _Captured(lambda static: loop(model, static, steps, *settings), memory, steps, pool)
    return graphs[key].replay(memory)


def sample(
    model: Generator,
    memory: Tensors,
    samples: int,
    max_length: int,
    temperature: float = 1.0,
    with_greedy: bool = False,
    mask_repeats: bool = False,
) -> Tensor:
    """Independent draws from the model, [B, samples, T]. `with_greedy` adds the greedy sequence as a last one."""
    tokens = _run(_sampling_loop, model, memory, max_length, samples, with_greedy, temperature, mask_repeats)
    return tokens.unflatten(0, (-1, samples + with_greedy))


def beam_search(
    model: Generator, memory: Tensors, beam_size: int, max_length: int, mask_repeats: bool = False
) -> Tensor:
    """The whole final beam [B, beam_size, T], best first by summed log-probability, with no length penalty.

    A beam of 1 is greedy. With `mask_repeats`, no token is written twice.
    """
    if beam_size == 1:
        return sample(model, memory, 0, max_length, with_greedy=True, mask_repeats=mask_repeats)
    return _run(_beam_loop, model, memory, max_length, beam_size, mask_repeats).unflatten(0, (-1, beam_size))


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
        drawn = draw(model.sampling_logits(logits))
        token = torch.where(replaced[t], drawn, mixed[:, t])
        mixed[:, t] = token
    return mixed.view_as(tokens)
