"""examples/grpo.py beside TRL's GRPOTrainer, which must be installed: the time and memory of an update.

    python -m benchmarks.trl_race

Both sides have the same model, LoRA adapters, prompts, reward, batch and precision, and no KL penalty. The reward is
noise, so it differs in every group and every sample is scored. Each measurement has a process of its own.

short: 2 prompts of 100 tokens x 4 samples x 24 tokens. The prompts ask for a long text, so outputs run to the limit.
long: 2 short questions x 8 answers, which end by themselves or at 256 tokens. TRL needs about 18 GB for this.
"""

import random
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch

from benchmarks.stopwatch import RL_LR, in_own_process, time_updates
from common.cli import Auto, Positive, launch
from common.errors import require
from common.files import json_lines, write_text
from examples import grpo

_WORDS = ["river", "stone", "garden", "window", "market", "winter", "letter", "bridge", "forest", "mirror", "candle"]
_PROMPT_WORDS = 62  # which make 100 tokens with the instruction and SmolLM2's template
_WARM_UP = 1  # updates


@dataclass
class Args:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """a chat model, by name or folder"""
    workloads: tuple[Literal["short", "long"], ...] = ("short", "long")
    """which to measure"""
    sides: tuple[Literal["ours", "trl", "trl_static"], ...] = ("ours", "trl", "trl_static")
    """whom to measure; trl_static is TRL with a static cache"""
    batch_size: Positive[int] = 2
    """prompts in an update"""
    samples: Positive[Auto[int]] = None
    """outputs for each prompt (default: the workload's)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in an output (default: the workload's)"""
    updates: Positive[int] = 3
    """timed updates, after one to warm up"""
    bf16: bool = False
    """bfloat16 on both sides"""


def _write_prompts(path: Path, workload: str) -> None:
    rng = random.Random(0)
    rows = []
    for _ in range(100):
        if workload == "short":
            text = " ".join(rng.choices(_WORDS, k=_PROMPT_WORDS)) + ". Write a long story with these."
        else:
            text = f"What is a {rng.choice(_WORDS)}?"
        rows.append({"prompt": [{"role": "user", "content": text}]})
    write_text(path, json_lines(rows))


def _run_ours(args: Args, prompts: Path, reward: Any) -> None:
    flags = grpo.Args(
        data=str(prompts),
        reward_fn=reward,
        model=args.model,
        run_dir=str(prompts.parent / "run"),
        batch_size=args.batch_size,
        samples=args.samples,
        max_length=args.max_length,
        lr=RL_LR,
        rl_steps=10**9,
        eval_every=10**9,
        eval_limit=1,
        bf16=args.bf16,
        compile=True,
        torch_deterministic=False,
    )
    grpo.main(flags)


def _run_trl(args: Args, prompts: Path, reward: Any, cache: str | None) -> None:
    """Without gradient checkpointing, which is on by default and slower."""
    trl = require("trl")
    config = trl.GRPOConfig(
        output_dir=str(prompts.parent),
        per_device_train_batch_size=args.batch_size * args.samples,
        num_generations=args.samples,
        max_completion_length=args.max_length,
        beta=0.0,
        learning_rate=RL_LR,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        cache_implementation=cache,
        bf16=args.bf16,
        model_init_kwargs={"dtype": torch.bfloat16 if args.bf16 else torch.float32},
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        disable_tqdm=True,
    )
    rank = grpo.Args.lora_rank
    adapters = require("peft").LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    data = require("datasets").Dataset.from_json(str(prompts), cache_dir=str(prompts.parent))
    trl.GRPOTrainer(args.model, reward, config, data, peft_config=adapters).train()


def _measure(args: Args, workload: str, side: str) -> dict[str, float]:
    """What `time_updates` gives, and the `tokens` that the timed updates sampled."""
    tokens = []

    def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
        if len(completion_ids) > 1:  # our evaluations before training have one output
            tokens.append(sum(map(len, completion_ids)))
        return [random.random() for _ in completion_ids]

    with TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        _write_prompts(prompts, workload)
        train = partial(_run_trl, args, prompts, noise, "static" if side == "trl_static" else None)
        if side == "ours":
            train = partial(_run_ours, args, prompts, noise)
        found = time_updates(train, args.updates, _WARM_UP)
    return found | {"tokens": sum(tokens[_WARM_UP : _WARM_UP + args.updates])}


def main(args: Args) -> None:
    print("| Workload | Side | An update, s | Tokens in an output | A token, ms | Peak memory, GB |")
    print("|---|---|---|---|---|---|")
    for workload in args.workloads:
        samples, max_length = (4, 24) if workload == "short" else (8, 256)
        sizes = replace(args, samples=args.samples or samples, max_length=args.max_length or max_length)
        outputs = args.updates * args.batch_size * sizes.samples
        for side in args.sides:
            found = in_own_process(_measure, sizes, workload, side)
            seconds = found["total"] / args.updates
            length = found["tokens"] / outputs
            per_token = 1000 * found["total"] / found["tokens"]
            memory = found["memory"] / 1e9
            print(f"| {workload} | {side} | {seconds:.2f} | {length:.0f} | {per_token:.1f} | {memory:.2f} |")


if __name__ == "__main__":
    launch(main, Args)
