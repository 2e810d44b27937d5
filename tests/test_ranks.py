"""Two gloo ranks on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from common import ranks
from common.data.batches import Step, updates_per_epoch
from common.errors import InputError

from helpers import ROOT, metrics, read_jsonl, same, weights
from small_runs import SCRIPTS
from two_ranks import record

DRIVER = str(ROOT / "tests/two_ranks.py")
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "PYTHONPATH": str(ROOT)}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def test_two_ranks_train_as_one_process_on_the_joined_batch():
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address, DRIVER]
    subprocess.run(torchrun, env=ENVIRONMENT, check=True, timeout=600)
    first, second = torch.load("0.pt"), torch.load("1.pt")
    assert not Path("1/runs").exists()
    for name in SCRIPTS:
        for (*_, alone), (*_, together) in zip(
            record(name, f"{name}_alone", certain=True), first[name][0], strict=True
        ):
            assert (alone - together).norm() <= 1e-3 * alone.norm() + 1e-6, name
        for ours, theirs in zip(first[name][1], second[name][1], strict=True):
            assert ours[0] != theirs[0] and torch.equal(ours[1], theirs[1]), name  # other samples, the same weights
        alone, together = (
            json.loads(Path(run, "results.json").read_text())["before_rl"]["test"]
            for run in (f"{name}_alone", f"0/runs/{name}_certain")
        )
        assert {k: v for k, v in together.items() if "sampled" not in k} == pytest.approx(
            {k: v for k, v in alone.items() if "sampled" not in k}, rel=1e-3, abs=1e-5
        )
        whole, resumed = Path(f"0/runs/{name}"), Path(f"0/runs/{name}_resumed")
        assert same(weights(whole / "last.pt"), weights(resumed / "last.pt"))
        assert metrics(whole) == [
            {k: pytest.approx(v, rel=1e-4, abs=1e-6) if isinstance(v, float) else v for k, v in row.items()}
            for row in metrics(resumed)
        ]
        assert read_jsonl(whole / "predictions.jsonl") == read_jsonl(resumed / "predictions.jsonl")
    Path("0/runs/scst/results.json").unlink()
    with pytest.raises(InputError, match="2 processes, not 1"):
        record("scst", "0/runs/scst", batch_size=3)


def test_a_rank_that_dies_ends_the_other():
    """Without torchrun, which would end it anyway. The other has millions of updates to go."""
    shared = ENVIRONMENT | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes = [subprocess.Popen([sys.executable, DRIVER, "die"], env=shared | {"RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in processes] == [1, -9]
    finally:
        for process in processes:
            process.kill()
    assert weights("0/run/xe.pt")


@pytest.mark.parametrize(("examples", "size", "count"), [(23, 4, 3), (8, 2, 2), (2, 5, 4), (101, 7, 1)])
def test_ranks_take_equal_shares_that_cover_the_epoch(examples, size, count, monkeypatch):
    monkeypatch.setattr(ranks, "count", lambda: count)
    per_epoch, shares = updates_per_epoch(examples, size), []
    for rank in range(count):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        shares.append(
            [torch.tensor(Step(n, per_epoch, per_epoch, examples, (0, "xe"), False).index()) for n in range(per_epoch)]
        )
    steps = [torch.stack(step) for step in zip(*shares, strict=True)]
    assert sorted(i for step in steps for i in step.unique().tolist()) == list(range(examples))
    assert all(step.shape[1] <= size and step.numel() - len(step.unique()) < count for step in steps)
