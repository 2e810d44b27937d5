# Docs and results: docs/language_models.md
"""Group relative policy optimisation (GRPO: Shao et al., 2024) for a pretrained language model.

Sample K outputs y for each prompt x, standardise their rewards within that group, and minimise
    -advantage(y) * log p(y | x) + kl_coef * KL(p || p before RL).
Departures from GRPO: each batch of samples takes one step, so the probability ratio is 1 and needs no clipping; an
output's loss is not divided by its length, which would bias it; and the KL is exact at each token, and off by default.
With --baseline loo it is RLOO (Ahmadian et al., 2024), except that the KL is in the loss and not in the reward.

    python examples/grpo.py

Shapes: B prompts, K outputs for each, T tokens.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import torch
import tyro
from torch import Tensor, optim

_FILE = Path(globals().get("__file__", "examples/notebook"))  # a notebook has no __file__
sys.path.insert(0, str(_FILE.absolute().parents[1]))  # so that it runs in a checkout that is not installed

# ruff: noqa: E402
from common import ranks
from common.cli import Auto, NonNegative, Positive, RewardFn, check_args, fill_in, launch
from common.data.splits import Batches
from common.decoding import sample
from common.errors import InputError
from common.models.generator import Tensors, autocast, frozen_copy
from common.models.hugging_face import Pretrained
from common.own_reward import OwnReward
from common.padding import PAD
from common.pairs.build import build_pretrained
from common.pairs.data import Batch, PairData
from common.pairs.evaluation import evaluate_outputs
from common.pairs.prompts import load_prompts
from common.report import Evaluation, merge_logs
from common.run import Results, Run
from common.scoring import teacher_force
from examples import format_task


@dataclass
class Args:
    exp_name: str = _FILE.stem
    """the name of this experiment"""
    seed: int = 1
    """seeds the adapters, the batch order and the samples"""

    # The task
    data: str | None = None
    """a file or folder of prompts, as text or chat messages; without it, the task of format_task.py"""
    fields: tuple[str, ...] = ()
    """which column holds the prompt, such as src=question"""
    reward_fn: RewardFn = None
    """the reward: function(texts, examples) -> a number for each text"""
    run_dir: str | None = None
    """the run's folder, or else a new one under runs/; a run that it holds is resumed"""
    init: str | None = None
    """a checkpoint to start from; it brings the model and the prompt"""

    # The model
    model: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """a Hugging Face decoder-only or encoder-decoder model, by name or folder"""
    lora_rank: NonNegative[int] = 16
    """train only LoRA adapters of this rank; 0 trains every weight"""
    prompt: str = "{src}"
    """what the model is told for an input, inside its chat template if it has one"""
    max_source_length: Positive[Auto[int]] = None
    """the most tokens in an input (default: as many as the model can read)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in an output, its end included (default: 64, or 16 without --data)"""

    # RL
    rl_steps: NonNegative[int] = 60
    """updates"""
    lr: Annotated[Positive[Auto[float]], tyro.conf.arg(aliases=["--learning-rate"])] = None
    """the learning rate, which decays linearly to 0 (default: 1e-3 with LoRA, else 1e-5)"""
    batch_size: Positive[int] = 4
    """prompts in an update"""
    micro_batch_size: Positive[int | None] = None
    """accumulate an update's gradient over so many prompts at a time, to save memory"""
    samples: Positive[int] = 8
    """outputs sampled for each prompt"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this, both to sample and to score the samples"""
    baseline: Literal["group", "loo"] = "group"
    """group: standardise the rewards of a prompt's samples (GRPO); loo: subtract the other samples' mean (RLOO)"""
    kl_coef: NonNegative[float] = 0.0
    """the weight of the KL penalty to the model before RL"""
    max_grad_norm: Positive[float] = 1.0
    """the gradient's norm is clipped to this"""

    # Evaluation
    eval_every: Positive[int | None] = 20
    """updates between validations, each of which also saves"""
    eval_limit: Positive[int | None] = None
    """evaluate only the first so many examples of a split"""
    patience: NonNegative[int] = 0
    """stop after so many validations without a new best; 0 never does"""
    keep_checkpoints: bool = False
    """also keep the weights of every validation"""

    # Device and tracking
    cuda: bool = True
    """use a GPU if there is one"""
    torch_deterministic: bool = True
    """on a GPU, use only kernels that give the same result every time; they are slower"""
    bf16: bool = False
    """run the model in bfloat16; trained weights, log-probabilities and rewards stay float32"""
    track: bool = False
    """mirror the run to Weights & Biases"""
    wandb_project_name: str = "seqrl"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team"""

    # Flags of the five scripts that are fixed here
    predict = None
    eval_beam_size = 1
    mask_repeats = False


def _advantages(baseline: str, rewards: Tensor) -> Tensor:
    """[B, K] -> [B, K]"""
    if baseline == "loo":  # leave one out
        leads = rewards[:, :, None] - rewards[:, None]  # [B, K, K]. As differences, equal rewards give exactly 0
        return leads.sum(2) / (rewards.shape[1] - 1)
    std, mean = torch.std_mean(rewards, 1, keepdim=True)
    return (rewards - mean) / (std + 1e-4)


def _rl_loss(
    args: Args, model: Pretrained, batch: Batch, reward: OwnReward, start_model: Pretrained | None
) -> tuple[Tensor, Tensors]:
    """The loss in the module's docstring, as a mean over the samples, and what to log."""
    # Read each prompt once. Sample without gradients, and reward the texts.
    with autocast(args.bf16, batch.inputs):
        memory = model.encode(batch.inputs)
        tokens = sample(model, memory, args.samples, args.max_length, temperature=args.temperature)
    texts = model.subwords.decode(tokens.flatten(0, 1))
    rewards = reward(texts, batch.examples, tokens.device)  # [B, K]
    advantages = _advantages(args.baseline, rewards)

    # Score the samples in one pass, with gradients.
    with autocast(args.bf16, tokens):
        scored = teacher_force(model, memory, tokens, temperature=args.temperature)
    log_prob = scored.log_prob().sum(2)  # [B, K]
    loss = -(advantages * log_prob).mean()

    token_count = (tokens != PAD).sum()
    log = {
        "charts/episodic_return": rewards.mean(),
        "charts/episodic_length": token_count / rewards.numel(),
        "charts/abs_advantage": advantages.abs().mean(),
        "losses/policy_loss": loss,
        "losses/entropy": -log_prob.sum() / token_count,  # estimated from the samples
        "tokens": token_count,
    }
    if start_model:
        with autocast(args.bf16, tokens):
            start_memory = start_model.encode(batch.inputs)
            start_scored = teacher_force(start_model, start_memory, tokens, temperature=args.temperature)
        kl = scored.kl(start_scored)  # [B, K, T]
        loss = loss + args.kl_coef * kl.sum(2).mean()
        log["losses/kl_to_start"] = kl.sum() / token_count
    return loss, log


def _rl_update(
    args: Args,
    model: Pretrained,
    optimizer: optim.Optimizer,
    batch: Batch,
    reward: OwnReward,
    start_model: Pretrained | None,
) -> Tensors:
    logs = []
    optimizer.zero_grad()
    for micro_batch in batch.split(args.micro_batch_size):
        share = len(micro_batch.examples) / len(batch.examples)
        loss, log = _rl_loss(args, model, micro_batch, reward, start_model)
        (share * loss).backward()
        logs.append(log)

    ranks.average_gradients(model)
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
    optimizer.step()
    return merge_logs(logs) | {"charts/grad_norm": grad_norm}


def _evaluate(args: Args, run: Run, data: PairData, model: Pretrained, name: str) -> Evaluation:
    """Greedy outputs for a split, scored by --reward-fn or else by the task's checks."""
    split = data.held_out[name]
    sampled_at_once = (args.micro_batch_size or args.batch_size) * args.samples
    evaluation = evaluate_outputs(model, split, args, data.target, sampled_at_once)
    if args.reward_fn:
        return run.rewarded(evaluation, split.examples)
    return format_task.checked(evaluation, split.examples)


def _train(args: Args, run: Run, data: PairData, model: Pretrained, before: Evaluation) -> None:
    """Raise the reward. best.pt is the model with the best validation score, and the one `before` RL competes."""
    metric = "reward" if args.reward_fn else "success"
    if not run.has_checkpoint("best"):
        run.validate(before, {"best": before.scores[metric], "xe": before.scores[metric]}, generator=model)

    reward = run.own_reward or OwnReward(format_task.reward)
    start_model = frozen_copy(model) if args.kl_coef else None
    batches = Batches(len(data.train), args.batch_size, 0, args.seed, "rl", updates=args.rl_steps)
    optimizer = optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)
    for step in run.steps("rl", batches, generator=model, optimizer=optimizer):
        lr = args.lr * (1 - step / batches.updates)
        optimizer.param_groups[0]["lr"] = lr

        log = _rl_update(args, model, optimizer, data.train.batch(batches[step]), reward, start_model)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            evaluation = _evaluate(args, run, data, model, "valid")
            run.validate(evaluation, {"best": evaluation.scores[metric]}, generator=model)


def main(args: Args) -> Results:
    """Train, and return what results.json holds."""
    args = check_args(args, _FILE.stem)
    if args.data and not args.reward_fn:
        raise InputError("--data needs a reward. Give --reward-fn FILE.py:FUNCTION")
    if args.samples < 2:
        raise InputError("--samples must be 2 or more, as the baseline compares a prompt's samples")
    run = Run(args, _FILE.stem, metric="success")
    if run.finished:
        return run.results

    # Load the prompts and the model, and open the run folder.
    init = run.load_init("text to text")
    args = run.decoding_as_stored(args, init)
    if not (args.data or init):
        args = fill_in(args, max_length=16)
    data = load_prompts(args, init, run.device, format_task.toy_prompts, run.stored_model)
    model = build_pretrained(data, init, run.device, args.bf16)
    model.eval()  # no dropout, so the model that scores a sample is the one that drew it
    args = replace(args, max_length=data.target.max_length, **model.subwords.settings)
    args = fill_in(args, max_source_length=data.source.max_length, lr=1e-3 if args.lora_rank else 1e-5)
    run.open(data.description, data.fingerprint, args)

    # Train, and report the best model. A resumed run starts from the weights that it began with.
    if run.has_checkpoint("xe"):
        run.load("xe.pt", generator=model)
    before = {name: _evaluate(args, run, data, model, name) for name in data.held_out}
    _train(args, run, data, model, before["valid"])
    run.load("best.pt", generator=model)
    after = {name: _evaluate(args, run, data, model, name) for name in data.held_out}
    model.export(run.dir / "model", max_length=args.max_length)
    return run.finish(before, after)


if __name__ == "__main__":
    launch(main, Args)
