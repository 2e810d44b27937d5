# Docs and results: docs/language_models.md
"""Group relative policy optimisation (GRPO: Shao et al., 2024) for a pretrained language or vision-language model.

Sample K outputs y for each prompt x, standardise their rewards within that group, and minimise
    -advantage(y) * log p(y | x) + kl_coef * KL(p || p before RL).
Departures from GRPO: each batch of samples takes one step, so the probability ratio is 1 and needs no clipping; an
output's loss is not divided by its length, which would bias it; and the KL is exact at each token, and off by default.
With --baseline loo it is RLOO (Ahmadian et al., 2024), except that the KL is in the loss and not in the reward.
On captions with their photos, that is SCST (Rennie et al., 2017).

    python examples/grpo.py

Shapes: B prompts, K outputs for each, T tokens.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn, optim

from common import ranks
from common.cli import Auto, InputError, LearningRate, NonNegative, Positive, RewardFn, fill_in, launch
from common.data.batches import Example
from common.decoding import sample
from common.metrics.cider import TextCiderD
from common.models.generator import Generator, Tensors, frozen_copy
from common.padding import PAD
from common.pairs.task import Batch, load_pairs
from common.rewards import OwnReward, Reward, summed
from common.run import Logger, Results, Run
from common.scoring import teacher_force
from common.task import predict
from examples import format_task

SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__


@dataclass
class Args:
    exp_name: str = SCRIPT
    """the name of this experiment"""
    seed: int = 1
    """seeds the adapters, the batch order and the samples"""

    # The task
    data: str | None = None
    """a file or folder of prompts, as text or chat messages; without it, the task of format_task.py"""
    photos: str | None = None
    """a folder of photos to caption; --data is then their caption file"""
    fields: tuple[str, ...] = ()
    """which column holds the prompt, such as src=question"""
    reward_fn: RewardFn = None
    """the reward: function(texts, examples) -> a number for each text, or functions in TRL's form, with commas"""
    cider_weight: NonNegative[Auto[float]] = None
    """add so much of the captions' CIDEr-D to the reward (default: 1 without --reward-fn, else 0)"""
    run_dir: str | None = None
    """the run's folder, or else a new one under runs/; a run that it holds is resumed"""
    init: str | None = None
    """a checkpoint to start from; it brings the model and the prompt"""
    predict: str | None = None
    """do not train: write an output for each of these prompts or photos, with the model of --init"""

    # The model
    model: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """a Hugging Face language or vision-language model, by name or folder"""
    lora_rank: NonNegative[int] = 16
    """train only LoRA adapters of this rank; 0 trains every weight"""
    prompt: str = "{src}"
    """what the model is told for an input, inside its chat template if it has one"""
    template_options: tuple[str, ...] = ()
    """what the chat template is given, such as enable_thinking=False"""
    processor_options: tuple[str, ...] = ()
    """what the processor of photos is given, such as do_image_splitting=False"""
    max_source_length: Positive[Auto[int]] = None
    """the most tokens in an input (default: as many as the model can read)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in an output, its end included (default: 64, or 16 without --data)"""

    # Training
    xe_steps: NonNegative[int] = 0
    """supervised updates on the photos' references, before RL"""
    rl_steps: NonNegative[int] = 60
    """RL updates"""
    lr: LearningRate[Auto[float]] = None
    """the learning rate, which decays to 0 in each phase (default: 1e-3 with LoRA, else 1e-5)"""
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
    compile: bool = False
    """on a GPU, sample in CUDA graphs, from a copy of the model that has the adapters merged in"""
    track: bool = False
    """mirror the run to Weights & Biases"""
    wandb_project_name: str = "seqrl"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team"""


def with_cider_d(args: Args, train: list[Example], own_reward: Reward | None) -> Reward:
    """CIDEr-D with the training references' document frequencies, plus --reward-fn and its parts."""
    cider_d = OwnReward(TextCiderD([example["refs"] for example in train]))

    def reward(batch: Batch, tokens: Tensor) -> Tensors:
        terms = {"cider_d": args.cider_weight * cider_d(batch, tokens)["reward"]}
        if own_reward:
            own = own_reward(batch, tokens)
            parts = {name.removeprefix("reward_"): part for name, part in own.items() if name != "reward"}
            terms |= parts or {"own": own["reward"]}
        return summed(**terms)

    return reward


def subtract_baseline(baseline: str, rewards: Tensor) -> Tensor:
    """Rewards [B, K] -> advantages [B, K]."""
    if baseline == "loo":  # leave one out
        leads = rewards[:, :, None] - rewards[:, None]  # [B, K, K]. As differences, equal rewards give exactly 0
        return leads.sum(2) / (rewards.shape[1] - 1)
    std, mean = torch.std_mean(rewards, 1, keepdim=True)
    return (rewards - mean) / (std + 1e-4)


def rl_loss(
    args: Args,
    model: Generator,
    start_model: Generator | None,
    memory: Tensors,
    batch: Batch,
    tokens: Tensor,
    advantages: Tensor,
) -> tuple[Tensor, Tensors]:
    """The loss in the module's docstring, as a mean over the samples, and what to log."""
    # Score the samples in one pass, with gradients. Each method of `scored` gives [B, K, T], with 0 on padding.
    scored = teacher_force(model, memory, tokens, args.temperature)
    log_prob = scored.log_prob().sum(2)
    token_count = (tokens != PAD).sum()
    loss = -(advantages * log_prob).mean()
    log = {"losses/policy_loss": loss, "losses/entropy": -log_prob.sum() / token_count}
    if start_model:
        kl = scored.kl(teacher_force(start_model, start_model.encode(batch.inputs), tokens, args.temperature))
        loss = loss + args.kl_coef * kl.sum(2).mean()
        log["losses/kl_to_start"] = kl.sum() / token_count
    return loss, log


def rl_update(
    args: Args,
    logger: Logger,
    model: Generator,
    start_model: Generator | None,
    optimizer: optim.Optimizer,
    whole_batch: Batch,
    reward: Reward,
) -> None:
    """Sample, reward, subtract the baseline, and learn. By default there is one micro-batch, the whole batch."""
    for batch in whole_batch.split(args.micro_batch_size):
        # Read each prompt once, with gradients, for both the sampling and the scoring below.
        with model.autocast():
            memory = model.encode(batch.inputs)
            tokens = sample(model, memory, args.samples, args.max_length, args.temperature)
        rewards = reward(batch, tokens)
        advantages = subtract_baseline(args.baseline, rewards["reward"])
        logger.add_samples(batch, tokens, rewards, advantages)

        with model.autocast():
            loss, log = rl_loss(args, model, start_model, memory, batch, tokens, advantages)
        (len(batch) / len(whole_batch) * loss).backward()
        logger.add(log)
    optimizer_step(args, logger, model, optimizer)


def xe_update(args: Args, logger: Logger, model: Generator, optimizer: optim.Optimizer, whole_batch: Batch) -> None:
    """Cross-entropy, summed over a reference's tokens and averaged over the references."""
    references = (whole_batch.targets[..., 0] != PAD).sum()
    for batch in whole_batch.split(args.micro_batch_size):
        with model.autocast():
            log_prob = teacher_force(model, model.encode(batch.inputs), batch.targets).log_prob().sum()
        (-log_prob / references).backward()
        token_count = (batch.targets != PAD).sum()
        logger.add({"losses/xe_loss": -log_prob / token_count, "tokens": token_count})
    optimizer_step(args, logger, model, optimizer)


def optimizer_step(args: Args, logger: Logger, model: Generator, optimizer: optim.Optimizer) -> None:
    ranks.average_gradients(model)
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    logger.add({"charts/grad_norm": grad_norm, "charts/learning_rate": optimizer.param_groups[0]["lr"]})


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    run = Run(args, SCRIPT, "text to text", "photos to text")
    args = run.args
    if run.finished:
        return run.results
    if args.predict:
        predict(run)
        return None
    if args.samples < 2:
        raise InputError("--samples must be 2 or more, as the baseline compares a prompt's samples")

    # Load the prompts and the model.
    is_toy = not (args.data or args.photos)
    if is_toy:
        fill_in(args, max_length=16)
    task = load_pairs(run, toy=format_task.toy_prompts, has_refs=False)
    model = task.model.eval()  # dropout is off throughout
    fill_in(args, lr=1e-3 if args.lora_rank else 1e-5, cider_weight=0.0 if is_toy or args.reward_fn else 1.0)

    # Choose the reward. Evaluations report it too.
    if (args.cider_weight or args.xe_steps) and not task.has_refs:
        raise InputError("CIDEr-D and --xe-steps need photos with references. Give --reward-fn FILE.py:FUNCTION")
    if args.cider_weight:
        reward = task.reward = with_cider_d(args, task.train.examples, run.own_reward)
    elif run.own_reward:
        reward = run.own_reward
    elif is_toy:
        reward = OwnReward(format_task.reward)
        task.reward = format_task.checked
    else:
        raise InputError("--cider-weight 0 leaves no reward. Give --reward-fn FILE.py:FUNCTION")
    run.open(task, metric="success" if is_toy else "cider_d")

    def validate(checkpoint: str) -> None:
        evaluation = task.evaluate("valid")
        run.validate(evaluation, keep_best={checkpoint: evaluation.scores[run.metric]})

    # `run.steps` counts and seeds the updates, and saves what it is given to resume.
    if run.is_new:
        validate("xe")
    optimizer = optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)
    for step in run.steps("xe", len(task.train), 0, args.xe_steps, generator=model, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - step.progress)
        xe_update(args, run.logger, model, optimizer, task.train.batch(step.index()))
        if step.validation_due:
            validate("xe")

    # xe.pt is the model before RL, which RL has to beat.
    before = run.evaluate_start()
    run.start_from(best=before["valid"].scores[run.metric])
    start_model = frozen_copy(model) if args.kl_coef else None
    optimizer = optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)
    for step in run.steps("rl", len(task.train), 0, args.rl_steps, generator=model, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - step.progress)
        rl_update(args, run.logger, model, start_model, optimizer, task.train.batch(step.index()), reward)
        if step.validation_due:
            validate("best")
    return run.finish()


if __name__ == "__main__":
    launch(main, Args)
