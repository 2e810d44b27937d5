"""examples/grpo.py beside TRL's GRPOTrainer, which must be installed: the time and memory of an update.

    python -m benchmarks.trl_race

Both sides have the same model, LoRA adapters, prompts, reward, batch and precision, and no KL penalty. The prompts
ask for a long text, so outputs run to the limit. Each measurement has a process of its own.
"""

import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.stopwatch import RL_LR, in_own_process, run_script, time_updates
from common.cli import Positive, launch
from common.errors import require
from common.files import json_lines, write_text
from examples import grpo

_WORDS = ["river", "stone", "garden", "window", "market", "winter", "letter", "bridge", "forest", "engine", "candle"]
_TEMPLATE_AND_INSTRUCTION = 38  # tokens of a prompt that are not those words


@dataclass
class Args:
    model: str = str(grpo.Args.model)
    """a chat model, by name or folder"""
    prompt_tokens: Positive[int] = 100
    """the length of a prompt, with SmolLM2's chat template"""
    batch_size: Positive[int] = 2
    """prompts in an update"""
    samples: Positive[int] = 4
    """outputs for each"""
    max_length: Positive[int] = 24
    """tokens in each output"""
    updates: Positive[int] = 3
    """timed updates, after three to warm up"""
    bf16: bool = False
    """bfloat16 on both sides"""


def noise(completions: list[Any], **_: Any) -> list[float]:
    """Rewards that differ, so that every sample has an advantage."""
    return [random.random() for _ in completions]


def _write_prompts(path: Path, tokens: int) -> None:
    rng = random.Random(0)
    rows = []
    for _ in range(100):
        words = " ".join(rng.choices(_WORDS, k=tokens - _TEMPLATE_AND_INSTRUCTION))
        rows.append({"prompt": [{"role": "user", "content": f"{words}. Write a long story with these."}]})
    write_text(path, json_lines(rows))


def _run_trl(args: Args, prompts: Path, cache: str | None) -> None:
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
    trl.GRPOTrainer(args.model, noise, config, data, peft_config=adapters).train()


def main(args: Args) -> None:
    with TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        _write_prompts(prompts, args.prompt_tokens)
        flags = [f"--{name}={getattr(args, name)}" for name in ("model", "batch_size", "samples", "max_length")]
        flags += [f"--data={prompts}", f"--reward-fn={__file__}:noise", "--eval-limit=1", "--compile"]
        flags += ["--no-torch-deterministic", "--bf16" if args.bf16 else "--no-bf16"]
        sides = {
            "`examples/grpo.py`": partial(run_script, "examples.grpo", flags),
            "TRL": partial(_run_trl, args, prompts, None),
            "TRL, with a static cache": partial(_run_trl, args, prompts, "static"),
        }
        print("| | An update, s | Peak memory, GB |\n|---|---|---|")
        for name, train in sides.items():
            found = in_own_process(time_updates, train, args.updates)
            print(f"| {name} | {found['seconds']:.2f} | {found['memory'] / 1e9:.2f} |")


if __name__ == "__main__":
    launch(main, Args)
