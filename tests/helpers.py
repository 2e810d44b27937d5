"""What several test files share."""

import itertools
import json
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.captions import networks
from common.run import Run

ROOT = Path(__file__).parents[1]
MODELS = {
    "show_tell": {},
    "transformer": {"layers": 2, "heads": 2},
    "review_net": {"review_steps": 2, "top_words": 5},
    "fusion": {"fusion_steps": 2, "review_steps": 3, "top_words": 5},
    "meshed": {"layers": 2, "heads": 2, "memory_slots": 3},
}
WIDTHS = [6, 4]


def tiny_model(name="show_tell", vocab_size=12, dropout=0.0):
    """Small, with weights large enough that its outputs depend on everything."""
    model = networks.MODELS[name](vocab_size, WIDTHS, dropout, width=8, **MODELS[name])
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return model.eval()


def tiny_features(images=3):
    """Two sources with varying region counts, and noise in the padding."""
    counts = torch.arange(images)[:, None] % 4 + 1
    return [(torch.randn(images, 4, width), torch.arange(4) < counts) for width in WIDTHS]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def command_line(flags):
    words = []
    for name, value in flags.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", *(value if isinstance(value, tuple) else [str(value)])]
    return words


def train(script, flags, **changes):
    args = script.Args(**flags | changes)
    script.main(args)
    return json.loads(Path(args.run_dir, "results.json").read_text())


def weights(path, name="generator"):
    return torch.load(path, weights_only=True)["states"][name]


def same(a, b):
    return all(torch.equal(a[key], b[key]) for key in a)


def metrics(folder):
    return [
        {k: v for k, v in row.items() if k not in ("seconds", "charts/SPS")}
        for row in read_jsonl(Path(folder, "metrics.jsonl"))
    ]


def assert_same_run(a, b):
    for name in ("xe.pt", "best.pt", "last.pt"):
        ours, theirs = (torch.load(f"{folder}/{name}", weights_only=True)["states"] for folder in (a, b))
        assert ours.keys() == theirs.keys()
        assert all(same(ours[key], theirs[key]) for key in ours if "optimizer" not in key)
    assert metrics(a) == metrics(b)
    for name in ("predictions.jsonl", "rollouts.jsonl"):
        assert read_jsonl(Path(a, name)) == read_jsonl(Path(b, name))


def before_update(monkeypatch, phase, number, action):
    """Call `action` before that update of the phase, counted from 1, with the networks and optimisers by name."""
    steps = Run.steps
    calls = itertools.count(1)

    def watched(run, its_phase, **stateful):
        with closing(steps(run, its_phase, **stateful)) as updates:
            for step in updates:
                if its_phase.name == phase and next(calls) == number:
                    action(stateful)
                yield step

    monkeypatch.setattr(Run, "steps", watched)


def stop_before(script, flags, phase, number, how=lambda _: sys.exit(9)):
    """Run the script until that update. By default it then ends as if killed, without saving."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        before_update(patch, phase, number, how)
        train(script, flags)


def terminate(_):
    """For `stop_before`: the run ends its update, saves and exits."""
    signal.raise_signal(signal.SIGTERM)


class Recorder(torch.optim.SGD):
    """An optimiser that leaves the weights as they are, and keeps the last step's `gradient` as one vector."""

    def __init__(self, model):
        super().__init__(model.parameters(), lr=0)
        self._model = model

    def step(self):
        self.gradient = gradient(self._model)


def gradient(model, loss=None):
    if loss is not None:
        model.zero_grad()
        loss.backward()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) < 2, f"{function} mixes {devices}"
        return function(*args, **(kwargs or {}))
