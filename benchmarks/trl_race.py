"""examples/grpo.py beside TRL, which must be installed: the time and memory of an update, or a whole run.

    python -m benchmarks.trl_race
    python -m benchmarks.trl_race --train-minutes 15

Both sides have the same model, LoRA adapters, prompts, batch and precision, and no KL penalty. In the timed updates
neither may write its end token, so both write equally many tokens. Each measurement has a process of its own.
"""

import random
import resource
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks.worker import in_own_process
from common import process
from common.cli import launch
from common.data.splits import Example
from common.files import write_jsonl
from common.models.generator import NEVER
from common.own_reward import OwnReward
from common.padding import END
from examples import format_task, grpo

_CPU = torch.device("cpu")
_WORDS = "river stone garden window market winter letter bridge forest engine candle harbor mirror valley".split()  # noqa: SIM905
_TEMPLATE_AND_INSTRUCTION = 36  # tokens of a prompt that are not those words


@dataclass
class Args:
    prompt_tokens: tuple[int, ...] = (100, 40)
    """the lengths of the prompts, with the chat template; each gives a table"""
    peers: tuple[str, ...] = ("grpo+malloc",)
    """TRL's settings: grpo or rloo, perhaps with +checkpointing, +static (its cache) or +malloc (our allocator's)"""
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
    train_minutes: tuple[float, ...] = ()
    """instead, train the first of --peers on grpo.py's task with its defaults, and test it after so many minutes"""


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
    process.configure(_CPU, deterministic=True)
    with tempfile.TemporaryDirectory() as folder:
        write_jsonl(Path(folder, "prompts.jsonl"), _prompts(26, prompt_tokens))
        ours = grpo.Args(data=folder, samples=args.samples, max_length=args.max_length, bf16=args.bf16)
        data = grpo.load_prompts(ours, None, _CPU, dict)
    model = grpo.build_pretrained(ours, data, None, _CPU).eval()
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
    """TRL's trainer with our settings. `on_step` is called after each update, and stops the training by True."""
    import datasets
    import peft
    import transformers
    import trl

    method, *variants = peer.split("+")
    if "malloc" in variants:
        process.configure(_CPU, deterministic=True)
    if "static" in variants:
        options["cache_implementation"] = "static"
    config_class = {"grpo": trl.GRPOConfig, "rloo": trl.RLOOConfig}[method]
    trainer_class = {"grpo": trl.GRPOTrainer, "rloo": trl.RLOOTrainer}[method]

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_training_stop |= bool(on_step())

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


def _success(trainer: Any, examples: list[Example], max_length: int | None) -> float:
    """Of greedy outputs, as grpo.py evaluates."""
    tokenizer = trainer.processing_class
    passed = []
    for first in range(0, len(examples), 32):
        part = examples[first : first + 32]
        chats = [[{"role": "user", "content": example["src"]}] for example in part]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(texts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
        ids = trainer.model.eval().generate(**inputs, max_new_tokens=max_length, do_sample=False, use_cache=True)
        outputs = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        passed += [format_task.checks(text, example)["success"] for text, example in zip(outputs, part, strict=True)]
    print(f"For example: {outputs[:4]}")
    return fmean(passed)


def _train_peer(args: Args) -> None:
    """The minutes count only its updates, and not its start or its tests."""
    ours = grpo.Args(max_length=16, lr=1e-3, bf16=args.bf16)
    splits = format_task.toy_prompts()

    def reward(completions: list[Any], **columns: Any) -> list[float]:
        texts = [completion[0]["content"] for completion in completions]
        examples = [{name: columns[name][i] for name in ("format", "answer", "wrong")} for i in range(len(texts))]
        return format_task.reward(texts, examples)

    marks = sorted(args.train_minutes)
    start = 0.0  # set when training begins, and moved on by the time that tests take

    def test_if_due() -> bool:
        nonlocal start
        trained = time.perf_counter() - start
        updates = trainer.state.global_step
        if trained > 60 * marks[0] or updates == ours.rl_steps:
            success = _success(trainer, splits["test"], ours.max_length)
            print(f"{updates} updates in {trained / 60:.1f} minutes: test success {success:.3f}")
            marks.pop(0)
            start = time.perf_counter() - trained
        return not marks

    with tempfile.TemporaryDirectory() as folder:
        options = {"output_dir": folder, "max_steps": ours.rl_steps}
        trainer = _trainer(args.peers[0], ours, splits["train"], reward, test_if_due, **options)
        start = time.perf_counter()
        trainer.train()


def main(args: Args) -> None:
    if args.train_minutes:
        _train_peer(args)
        return
    for prompt_tokens in args.prompt_tokens:
        _race(args, prompt_tokens)


if __name__ == "__main__":
    from benchmarks import trl_race  # so that the workers find its functions by name

    launch(trl_race.main, trl_race.Args)
