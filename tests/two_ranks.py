"""What test_ranks.py runs under torchrun, and `record`, which it also calls alone."""

import os
import random
import signal
import sys
from pathlib import Path

import pytest
import torch

from common import ranks
from common.decoding import beam_search
from common.errors import InputError
from common.questions import negatives

from helpers import before_update
from small_runs import SCRIPTS, small_run


def search(model, memory, samples, max_length, *_):
    """In place of `sample`."""
    return beam_search(model, memory, samples, max_length)


def record(name, run_dir, certain=False, stop=None, **changes):
    """Each update's seed, weights and gradient. If `certain`, nothing is left to chance, and the weights stay."""
    (script, flags), updates, clip = small_run(name), [], torch.nn.utils.clip_grad_norm_

    def recording(weights, norm):
        weights = list(weights)
        gradient = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
        updates.append((torch.initial_seed(), torch.cat([w.detach().flatten() for w in weights]), gradient))
        return clip(weights, norm)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.utils, "clip_grad_norm_", recording)
        if stop:
            before_update(patch, "rl", 1, lambda *_: ranks.rank() and os.kill(os.getpid(), stop))
        if certain:
            false = negatives._false_question
            patch.setattr(negatives, "_false_question", lambda *a: false(*a[:3], random.Random(a[1].example["id"])))
            patch.setattr(script, "sample", search, raising=False)
            patch.setattr(torch, "rand_like", torch.ones_like)
            fields = vars(script.Args())
            changes |= {
                key: 1e-12
                for key in fields
                if key.endswith("lr") and key not in ("anneal_lr", "min_lr", "retriever_lr")
            }
            changes |= {key: 0 for key in fields if key in ("dropout", "drawer_dropout")}
            changes |= {key: 2 * flags[key] // ranks.count() for key in flags if key.endswith("batch_size")}
            changes |= {"drawer_batch_size": 2 // ranks.count()} if "drawer_lr" in fields else {}
        script.main(script.Args(**flags | changes | {"run_dir": run_dir}))
    return updates


if __name__ == "__main__":
    Path(os.environ["RANK"]).mkdir()  # as on two machines, neither sees the other's files
    os.chdir(os.environ["RANK"])
    ranks.join()
    if sys.argv[1:] == ["die"]:
        record("scst", "run", stop=signal.SIGKILL, rl_epochs=10**6)
    found = {}
    for name in SCRIPTS:
        found[name] = record(name, f"runs/{name}_certain", certain=True), record(name, f"runs/{name}", batch_size=3)
        with pytest.raises(SystemExit, match="143"):
            record(name, f"runs/{name}_resumed", stop=signal.SIGTERM, batch_size=3)
        record(name, f"runs/{name}_resumed", batch_size=3)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="average_gradients"):
        patch.setattr(ranks, "average_gradients", lambda network: None)
        record("scst", "runs/apart")
    ranks.leave()
    torch.save(found, "../" + os.environ["RANK"] + ".pt")
