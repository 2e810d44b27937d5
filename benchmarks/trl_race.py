"""examples/grpo.py beside TRL, which must be installed: the time and memory of an update.

    python -m benchmarks.trl_race

Both sides have the same model, LoRA adapters, prompts, batch and precision, and no KL penalty. Neither may write
its end token, so both write equally many tokens. Each measurement has a process of its own.
"""

import random
import resource
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.worker import in_own_process
from common.cli import launch
from common.data.splits import Example
from common.files import write_jsonl
from common.models.generator import NEVER
from common.own_reward import OwnReward
from common.padding import END
from examples import grpo

_CPU = torch.device("cpu")
_WORDS = "river stone garden window market winter letter bridge forest engine candle harbor mirror valley".split()  # noqa: SIM905
_TEMPLATE_AND_INSTRUCTION = 36  # tokens of a prompt that are not those words


@dataclass
class Args:
    prompt_tokens: tuple[int, ...] = (100,)
    """the lengths of the prompts, with the chat template; each gives a table"""
    peers: tuple[str, ...] = ("grpo", "grpo+static")
    """TRL's settings: grpo or rloo, perhaps with +checkpointing or +static (its cache)"""
    batch_size: int = 2
    """prompts in a timed update"""
    samples: int = 4
    """outputs for each"""
    max_length: int = 24
    """tokens in each output"""
    updates: int = 3
    """timed updates, after one to warm up; the median counts"""
    bf16: bool = False
    """bfloat16 on both sides"""


def _prompts(count: int, tokens: int) -> list[Example]:
    """They differ from their first word on, so all that they share is the chat template's opening."""
    rng = random.Random(0)
    prompts = []
    for n in range(count):
        words = rng.choices(_WORDS, k=tokens - _TEMPLATE_AND_INSTRUCTION)
        prompts.append({"id": n, "src": f"{chr(ord('A') + n % 26)}. Use these words: {' '.join(words)}"})
    return prompts


def _noise(count: int) -> list[float]:
    """Rewards that differ, so that every sample has an advantage."""
    return [random.random() for _ in range(count)]


def _outcome(times: list[float], tokens: float) -> dict[str, float]:
    """`times` are the ends of the updates, the warm-up's first."""
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": median(end - start for start, end in pairwise(times)), "memory": peak, "tokens": tokens}


def _time_ours(_: str, settings: dict[str, Any], prompt_tokens: int) -> dict[str, float]:
    args = Args(**settings)
    with tempfile.TemporaryDirectory() as folder:
        write_jsonl(Path(folder, "prompts.jsonl"), _prompts(26, prompt_tokens))
        ours = grpo.Args(data=folder, samples=args.samples, max_length=args.max_length, bf16=args.bf16)
        data = grpo.load_prompts(ours, None, _CPU, dict)
    model = grpo.build_pretrained(data, None, _CPU, ours.bf16).eval()
    model.never[END] = NEVER
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, fused=True)
    reward = OwnReward(lambda texts, examples: _noise(len(texts)))

    times = []
    for step in range(1 + args.updates):
        batch = data.train.batch(step * args.batch_size + torch.arange(args.batch_size))
        log = grpo._rl_update(ours, model, optimizer, batch, reward, None)
        times.append(time.perf_counter())
    return _outcome(times, args.samples * batch.inputs.numel() + int(log["tokens"]))


def _trainer(peer: str, ours: grpo.Args, examples: list[Example], reward: Any, on_step: Any, **options: Any) -> Any:
    """TRL's trainer with our settings. `on_step` is called after each update."""
    import datasets
    import peft
    import transformers
    import trl

    method, *variants = peer.split("+")
    if "static" in variants:
        options["cache_implementation"] = "static"
    config_class = {"grpo": trl.GRPOConfig, "rloo": trl.RLOOConfig}[method]
    trainer_class = {"grpo": trl.GRPOTrainer, "rloo": trl.RLOOTrainer}[method]

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            on_step()

    config = config_class(
        per_device_train_batch_size=ours.batch_size * ours.samples,
        num_generations=ours.samples,
        max_completion_length=ours.max_length,
        temperature=ours.temperature,
        beta=0.0,
        learning_rate=ours.lr,
        adam_beta2=0.98,
        max_grad_norm=ours.max_grad_norm,
        gradient_checkpointing="checkpointing" in variants,
        bf16=ours.bf16,
        model_init_kwargs={"dtype": torch.bfloat16 if ours.bf16 else torch.float32},
        use_cpu=True,
        seed=ours.seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    rows = [example | {"prompt": [{"role": "user", "content": example["src"]}]} for example in examples]
    return trainer_class(
        model=ours.model,
        args=config,
        reward_funcs=reward,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(
            r=ours.lora_rank, lora_alpha=ours.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[Callback()],
    )


def _time_peer(peer: str, settings: dict[str, Any], prompt_tokens: int) -> dict[str, float]:
    args = Args(**settings)
    ours = grpo.Args(
        batch_size=args.batch_size, samples=args.samples, max_length=args.max_length, bf16=args.bf16, lr=1e-6
    )
    times: list[float] = []

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return _noise(len(completions))

    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(
            peer,
            ours,
            _prompts(26, prompt_tokens),
            reward,
            lambda: times.append(time.perf_counter()),
            output_dir=folder,
            max_steps=1 + args.updates,
            generation_kwargs={"min_new_tokens": args.max_length},
        )
        trainer.train()
    return _outcome(times, trainer.state.num_input_tokens_seen / len(times))


def _race(args: Args, prompt_tokens: int) -> None:
    ours = in_own_process(_time_ours, "seqrl", vars(args), prompt_tokens)
    print(f"\n| Prompts of {prompt_tokens} tokens | Tokens | Seconds | Times ours | Peak GB | Times ours |")
    print("|---" * 6 + "|")
    for name in ("seqrl", *args.peers):
        found = ours if name == "seqrl" else in_own_process(_time_peer, name, vars(args), prompt_tokens)
        seconds = f"{found['seconds']:.1f} | {found['seconds'] / ours['seconds']:.2f}"
        memory = f"{found['memory'] / 1e9:.2f} | {found['memory'] / ours['memory']:.2f}"
        print(f"| {name} | {found['tokens']:.0f} | {seconds} | {memory} |")


def main(args: Args) -> None:
    for prompt_tokens in args.prompt_tokens:
        _race(args, prompt_tokens)


if __name__ == "__main__":
    from benchmarks import trl_race  # so that the workers find its functions by name

    launch(trl_race.main, trl_race.Args)
