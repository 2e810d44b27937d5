"""What several test files share."""

import json
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.captions.build import build_captioner
from common.cli import fill_in
from common.data.ragged import Ragged
from common.padding import pad_rows
from common.pairs.files import PairReader
from common.questions.files import QuestionReader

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
    architecture = {"model": name, "width": 8, **MODELS[name]}
    description = {"architecture": architecture, "words": ["w"] * (vocab_size - 4), "feature_widths": WIDTHS}
    model = build_captioner(description, dropout)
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


def filled(args):
    """A script's `Args` with the lengths that its `main` fills in."""
    lengths = {"max_length": 20, "eval_beam_size": 1}
    if hasattr(args, "window"):
        lengths |= {"max_length": 30, "window": 40, "passage_length": 100}
    if hasattr(args, "max_messages"):
        lengths = {"max_length": 200, "message_length": 50, "max_messages": 50}
    return fill_in(args, **lengths)


def read_pairs(path, fields=()):
    return PairReader(fields).read_splits(path)


def read_questions(path, fields=()):
    return QuestionReader(fields).read_splits(path)


def padded_inputs(subwords, texts, limit, output_length=0):
    return pad_rows(subwords.input_ids(texts, limit, "inputs", output_length))


def padded_targets(subwords, groups, limit):
    return Ragged.from_lists(subwords.target_ids(groups, limit, "targets")).padded()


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
    assert read_jsonl(Path(a, "predictions.jsonl")) == read_jsonl(Path(b, "predictions.jsonl"))


def before_update(monkeypatch, script, phase, number, action):
    """Call `action` with the update's arguments just before that update of the phase, or call of that function."""
    name = {"xe": "_supervised_update", "critic": "_pretrain_update", "rl": "_rl_update"}.get(phase, phase)
    update, calls = getattr(script, name), iter(range(1, 10**6))

    def wrapped(*args, **options):
        if next(calls) == number:
            action(*args)
        return update(*args, **options)

    monkeypatch.setattr(script, name, wrapped)


def frozen(model):
    """An optimiser that leaves the weights, so that `gradient` can read what an update computed."""
    return torch.optim.SGD(model.parameters(), lr=0)


def gradient(model, loss=None):
    if loss is not None:
        model.zero_grad()
        loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim}
        assert len(devices) < 2, f"{function} mixes {devices}"
        return function(*args, **(kwargs or {}))
