"""What test_processes.py runs under torchrun. Each process saves what it found."""

import json
import sys
from pathlib import Path

import pytest
import torch

from common import ranks
from common.log import Logger
from common.prompts import sharding
from common.prompts.samples import Sample
from examples import grpo

from helpers import before_update
from small_runs import main_locals


def varied(texts, examples):
    return [len(set(text)) for text in texts]


def one_update(flags, groups):
    """The gradient for fixed samples. The first group's are long and need more passes than the second's."""
    main = main_locals(grpo, flags | {"samples": 3, "micro_batch_tokens": 24, "max_grad_norm": 1e9, "run_dir": None})
    learner = main.learner
    outputs = [[[5, 6, 7] * 5, [8, 9] * 7, [10] * 15], [[11], [12, 13], [14, 15, 16]]]
    samples = [Sample({}, [4 + n] * 4).followed_by(ids, True) for n in groups for ids in outputs[n]]
    optimizer = grpo.make_optimizer(main.args, main.model, learner)
    gradients = []
    optimizer.register_step_pre_hook(
        lambda *_: gradients.extend(sharding.whole(w.grad).flatten() for w in learner.parameters() if w.requires_grad)
    )

    def reward(texts, examples, ids):
        return {"reward": torch.tensor([float(row[0]) ** 2 for row in ids])}

    logger = Logger()
    grpo.rl_update(main.args, logger, learner, None, optimizer, samples, main.decoding, reward)
    held = [weight for weight in learner.parameters() if weight.requires_grad]
    held += [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    return {
        "gradient": torch.cat(gradients),
        "norm": logger.take_means()["charts/grad_norm"],
        "passes": len(grpo.split_into_micro_batches(main.model, samples, main.decoding, 24)),
        "numbers": sum((x.to_local() if flags.get("shard") else x).numel() for x in held),
    }


if __name__ == "__main__":
    ranks.join()
    flags = json.loads(Path("flags.json").read_text())
    text = flags["text"] | {"lora_rank": 0, "shard": True, "reward_fn": varied}
    found = {kind: one_update(text | {"model": kind}, [ranks.rank()]) for kind in flags["kinds"]}
    found["bf16"] = one_update(text | {"model": flags["kinds"][0], "bf16": True}, [ranks.rank()])

    text |= {"micro_batch_tokens": 64, "kl_coef": 0.1, "ppo_epochs": 2, "batch_size": 2}
    grpo.main(grpo.Args(**text | {"run_dir": "whole"}))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        before_update(patch, "rl", 4, sys.exit)  # as if killed, without saving
        grpo.main(grpo.Args(**text))
    grpo.main(grpo.Args(**text))
    photos = flags["photos"] | {"xe_steps": 2, "rl_steps": 2, "reward_fn": varied}
    grpo.main(grpo.Args(**photos | {"run_dir": "photos_lora", "track": True}))
    grpo.main(grpo.Args(**photos | {"run_dir": "photos_sharded", "lora_rank": 0, "shard": True}))
    torch.save(found, f"{ranks.rank()}.pt")
    ranks.leave()
