import os
import random
import sys

import numpy as np
import pytest
import torch

from common import decoding, padding
from common.cli import launch

from helpers import ROOT, command_line, write_jsonl

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ.update({f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")})
torch.set_num_threads(1)


QUICK_FILES = {
    "test_updates.py", "test_decoding.py", "test_scoring.py", "test_coco_metrics.py", "test_text_metrics.py",
    "test_cli.py", "test_layout.py", "test_progress.py",
}  # fmt: skip


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name in QUICK_FILES and "real_data" not in item.fixturenames:
            item.add_marker(pytest.mark.quick)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def real_data():
    if not os.environ.get("SEQRL_DATA"):
        pytest.skip("SEQRL_DATA does not name the folder of real data")
    return ROOT / os.environ["SEQRL_DATA"]


@pytest.fixture
def reads(monkeypatch):
    """The meta device has no values, so any read of one raises. This answers the two that are allowed.

    No row ever ends, and every sequence has its full length. The list gets an entry for each read of the lengths.
    """
    shapes = []
    lengths_on_host = padding.lengths_on_host

    def full_lengths(tokens):
        if not tokens.is_meta:
            return lengths_on_host(tokens)
        shapes.append(tokens.shape)
        return torch.full(tokens.shape[:-1], tokens.shape[-1])

    monkeypatch.setattr(padding, "lengths_on_host", full_lengths)
    monkeypatch.setattr(decoding, "_all_ended", lambda ended: False)
    return shapes


@pytest.fixture
def refusal(monkeypatch, capsys):
    """What a command prints before it ends with status 2."""

    def run(script, flags):
        monkeypatch.setattr(sys, "argv", ["script.py", *command_line(flags)])
        with pytest.raises(SystemExit, match=r"^2$"):
            launch(script.main, script.Args)
        return capsys.readouterr().err

    return run


@pytest.fixture
def flags(tmp_path):
    """`Args` fields for a run of a second or so, on data where references mostly leave the colour out."""
    rng, noise, folder = random.Random(0), np.random.RandomState(0), tmp_path / "data"
    folder.mkdir()
    ids, features = [], []
    for split, size in {"train": 48, "valid": 12, "test": 12}.items():
        rows = []
        for n in range(size):
            animal, colour = n % 4, n % 3
            words = ["dog", "cat", "fox", "pig"][animal], ["red ", "blue ", "grey "][colour]
            refs = [f"A {words[1] * (rng.random() < 0.3)}{words[0]} {rng.choice(['runs', 'sits'])}." for _ in range(4)]
            rows.append({"id": f"{split}{n}.jpg", "refs": refs})
            ids.append(rows[-1]["id"])
            features.append(np.r_[np.eye(4)[animal], np.eye(3)[colour]] + 0.05 * noise.randn(2, 7))
        write_jsonl(folder / f"{split}.jsonl", rows)
    np.savez(tmp_path / "features.npz", ids=ids, features=features)
    return {
        "data": str(folder), "features": (str(tmp_path / "features.npz"),), "run_dir": "run", "cuda": False,
        "width": 16, "batch_size": 8, "max_length": 6, "xe_epochs": 2, "xe_lr": 1e-2, "rl_epochs": 2,
    }  # fmt: skip
