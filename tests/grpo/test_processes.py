"""Two gloo processes on loopback, with --shard and without."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from grpo.two_processes import one_update, varied
from test_ranks import ENVIRONMENT, free_port

from common import load

from helpers import ROOT, assert_same_run, metrics, read_jsonl, same, weights, write_jsonl
from models.tiny_vision import noise_photo, tiny_vision_model
from tiny_models import tiny_hugging_face


def test_two_processes(flags):
    """One launch serves all checks, as it is slow."""
    Path("photos").mkdir()
    for n in range(12):
        noise_photo(n).save(f"photos/{n}.png")
    Path("captions.csv").write_text("image,caption\n" + "".join(f"{n}.png,{'abcd'[n % 4]} e\n" for n in range(12)))
    photos = flags | {"data": "captions.csv", "photos": "photos", "model": tiny_vision_model("llava"), "batch_size": 1}
    kinds = [tiny_hugging_face("llama", "tied", tie_word_embeddings=True), tiny_hugging_face("bart", "bart")]
    write_jsonl(Path("prompts.jsonl"), [{"prompt": "b" * n} for n in range(1, 21)])
    Path("flags.json").write_text(json.dumps({"text": flags, "photos": photos, "kinds": kinds}))

    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    environment = ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    subprocess.run([*torchrun, ROOT / "tests/grpo/two_processes.py"], env=environment, check=True, timeout=600)

    # The gradient is one process's, though the two need unequal numbers of passes. Each holds half of the numbers.
    first, second = torch.load("0.pt"), torch.load("1.pt")
    for kind in kinds:
        alone = one_update(flags | {"lora_rank": 0, "model": kind, "reward_fn": varied}, [0, 1])
        assert (first[kind]["passes"], second[kind]["passes"]) == (3, 1)
        for found in (first[kind], second[kind]):
            torch.testing.assert_close(found["gradient"], alone["gradient"], atol=1e-5, rtol=1e-4)
            assert found["norm"] == pytest.approx(alone["gradient"].norm().item(), rel=1e-4)
            assert found["numbers"] == alone["numbers"] / 2
    exact = first["tied"]["gradient"]
    assert 1e-4 < (first["bf16"]["gradient"] - exact).norm() / exact.norm() < 0.1

    # A killed run resumes bit for bit, and the model that samples keeps up with the one that learns.
    assert_same_run("run", "whole")
    moments = [weights(f"{folder}/last.pt", "optimizer")["state"] for folder in ("run", "whole")]
    torch.testing.assert_close(*moments, atol=0, rtol=0)
    for folder in ("run", "photos_lora", "photos_sharded"):
        assert not same(weights(f"{folder}/last.pt"), weights(f"{folder}/xe.pt"))
        assert max(row.get("charts/sampler_scorer_gap", 0) for row in metrics(folder)) < 1e-5

        # The checkpoints load in one process.
        predictions = read_jsonl(Path(folder, "predictions.jsonl"))
        inputs = [row.get("photo") or row["src"] for row in predictions]
        assert load(f"{folder}/best.pt", "cpu").generate(inputs) == [row["text"] for row in predictions]
    exported = transformers.AutoModelForCausalLM.from_pretrained("run/model").state_dict(prefix="network.")
    assert same(exported, weights("run/best.pt"))
    [tracked] = Path("wandb").glob("offline-run-*")
    assert any(tracked.rglob("rollouts*.table.json"))
