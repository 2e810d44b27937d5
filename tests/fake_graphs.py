"""CUDA graphs on a CPU: capturing notes torch's operations with their very tensors, and replaying runs only those."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.models.generator import Generator

aten = torch.ops.aten
_NEED_THE_HOST = (aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten.masked_select, aten.lift_fresh)


class _Graph(TorchDispatchMode):
    def __init__(self, replays):
        super().__init__()
        self.operations = []
        self.replays = replays

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket not in _NEED_THE_HOST, f"a graph cannot hold {function}"
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays.append(self)
        with torch.autocast("cpu", enabled=False):
            for function, args, kwargs, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                    if old is not new:
                        old.copy_(new)

    def pool(self):
        return None


def record_graphs_on_cpu(monkeypatch):
    """From now on --compile works on a CPU. Returns a list that gets an entry for each replay of a graph."""
    replays = []

    @contextmanager
    def capture(graph, pool, capture_error_mode):
        with graph:
            yield

    stream = SimpleNamespace(wait_stream=lambda other: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: _Graph(replays))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    monkeypatch.setattr(
        Generator, "set_speed", lambda model, bf16, graphs: vars(model).update(bf16=bf16, captured=graphs)
    )
    return replays
