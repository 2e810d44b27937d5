"""Running a decoding loop: step by step, or as CUDA graphs, which a GPU replays without waiting for Python.

A loop has fixed shapes, and reads nothing on the host. A graph cannot stop early, so a long loop is captured in
pieces. The weights may change between replays, but only in place.
"""

from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from common.models.generator import Generator, Tensors

Progress = tuple[Tensor, Tensor]  # the tokens so far [N, max_length], and which rows have ended [N]
Loop = Callable[[Tensors], Iterator[Progress]]  # from a memory, the progress after each step

_CHECK_EVERY = 4  # steps between two waits for the device, outside a graph
_PIECE = 32  # steps in one graph


def _all_ended(ended: Tensor) -> bool:
    return bool(ended.all())


def _step_by_step(loop: Loop, memory: Tensors) -> Tensor:
    for step, progress in enumerate(loop(memory), 1):
        tokens, ended = progress
        if step % _CHECK_EVERY == 0 and _all_ended(ended):
            break
    return tokens


class _Captured:
    """A loop's graphs for one shape of the memory."""

    def __init__(self, loop: Loop, memory: Tensors, steps: int, pool: torch.cuda._POOL_HANDLE | None) -> None:
        self._memory = {name: x.clone() for name, x in memory.items()}
        self._pieces: list[tuple[torch.cuda.CUDAGraph, Progress]] = []

        # Libraries set themselves up in a first pass, on a stream of its own. That must use up no random numbers, or a
        # resumed run, which captures at another update, would draw other samples.
        with torch.random.fork_rng([torch.cuda.current_device()]):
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
                self._pieces.append((graph, progress))
                pool = graph.pool()
        self.pool = pool

    def replay(self, memory: Tensors) -> Tensor:
        for name, x in memory.items():
            self._memory[name].copy_(x)
        for number, (graph, progress) in enumerate(self._pieces, 1):
            graph.replay()
            tokens, ended = progress
            if number < len(self._pieces) and _all_ended(ended):
                break
        return tokens.clone()  # the next replay overwrites them


_graphs: WeakKeyDictionary[Generator, dict[Hashable, _Captured]] = WeakKeyDictionary()


def run_loop(model: Generator, loop: Loop, memory: Tensors, steps: int, settings: Hashable) -> Tensor:
    """The tokens of a loop of so many `steps`. Equal `settings` promise that it is the same loop."""
    if not model.captured:
        return _step_by_step(loop, memory)

    shapes = tuple((name, x.shape, x.dtype) for name, x in memory.items())
    key = (settings, steps, shapes, model.training, torch.is_autocast_enabled("cuda"))
    graphs = _graphs.setdefault(model, {})
    if key not in graphs:
        pool = next((captured.pool for captured in graphs.values()), None)  # one at a time runs, so they share memory
        graphs[key] = _Captured(loop, memory, steps, pool)
    return graphs[key].replay(memory)
