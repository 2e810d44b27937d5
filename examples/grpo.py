# Docs and results: docs/language_models.md
"""Group relative policy optimisation (GRPO: Shao et al., 2024) for a pretrained language or vision-language model.

Sample K outputs y for each prompt x, standardise their rewards within that group, and minimise
    -advantage(y) * log p(y | x) + kl_coef * KL(p || p before RL).
With --ppo-epochs above 1, the first term is PPO's clipped loss for each token.
Departures from GRPO: an output's loss is not divided by its length, which would bias it; and the KL is exact at each
token, and off by default. With --baseline loo it is RLOO (Ahmadian et al., 2024), except that the KL is in the loss and
not in the reward. RLOO on photos, with CIDEr-D as the reward, is a form of SCST (Rennie et al., 2017).

    python examples/grpo.py

`model` is a plain transformers model, and token ids are those of its tokeniser.
Shapes: B prompts, K outputs for each, M tokens of a micro-batch that count in the loss, V tokens in the vocabulary.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn, optim
from tyro.conf import DisallowNone

from common import cli, ranks
from common.checkpoint import Checkpoint
from common.cli import Auto, InputError, LearningRate, MayChange, MayMove, NonNegative, Positive, RewardFn, fill_in
from common.data.batches import Phase, Tensors, stable_hash
from common.data.choose_subwords import choose_subwords, model_flags
from common.data.subwords import Subwords
from common.evaluation import Evaluation, cache_by_weights
from common.hub import Network
from common.log import Logger
from common.models.export import export
from common.models.generator import frozen_copy
from common.models.hugging_face import Weights, load_network
from common.prompts import sharding, stored
from common.prompts.data import load_prompts
from common.prompts.encoding import Prompt, encode_splits, reference_ids
from common.prompts.evaluate import batches, evaluate_prompts, pass_rates, prediction_files
from common.prompts.predict import Predictor
from common.prompts.rollouts import TextReward, log_samples, means_over_tokens, rewards_of, with_cider_d
from common.prompts.samples import Decoding, Sample
from common.prompts.sampling import reference_samples, sample
from common.prompts.scoring import MicroBatch, score, split_into_micro_batches
from common.prompts.trial import prepare_decoding
from common.report import Report, Results
from common.rewards import OwnReward
from common.run import Run
from examples import format_task

SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__


# A flag of your own can have a plain type. The wrappers around some types are optional:
#   Positive, NonNegative and their like check the value's range.
#   Auto is None until `fill_in` gives it a default.
#   On a resume only MayChange flags may differ, and MayMove paths if the data is the same.
@dataclass
class Args:
    exp_name: str = SCRIPT
    """the name of this experiment"""
    seed: int = 1
    """seeds the adapters, the batch order and the samples"""

    # The task
    data: MayMove[str | None] = None
    """a file or folder of prompts, as text or chat messages; without it, the toy task of format_task.py"""
    photos: MayMove[str | None] = None
    """a folder of photos; --data then gives their captions or prompts, and without it each photo is to be described"""
    fields: MayChange[tuple[str, ...]] = ()
    """which column holds what, as NAME=COLUMN, such as src=question refs=answer"""
    reward_fn: RewardFn = None
    """your reward: a function(texts, examples) that returns a number for each text, or one in TRL's form.
    FILE.py:first,second adds up two"""
    cider_weight: NonNegative[Auto[float]] = None
    """the weight of CIDEr-D in the reward (default: 1, but 0 with --reward-fn and on the toy task)"""
    run_dir: str | None = None
    """where the run is saved (default: a new folder under runs/); if the folder holds a stopped run, that resumes"""
    init: str | None = None
    """a checkpoint to start from, which also sets --model, --lora-rank and --prompt"""
    predict: str | None = None
    """do not train: write an output for each of these prompts or photos, with the model of --init"""

    # The model
    model: MayMove[str | None] = None
    """a Hugging Face model, by name or folder (default: HuggingFaceTB/SmolLM2-135M-Instruct, or that of --init)"""
    lora_rank: NonNegative[int] = 16
    """train only LoRA adapters of this rank; 0 trains every weight"""
    prompt: str = "{src}"
    """the text of the user's message, in which {src} stands for the data's prompt"""
    system: str | None = None
    """a system message to put before every prompt; a reward in TRL's form then gets every prompt as a chat"""
    template_options: tuple[str, ...] = ()
    """keyword arguments for the chat template, such as enable_thinking=False"""
    processor_options: tuple[str, ...] = ()
    """keyword arguments for the processor of photos, such as do_image_splitting=False"""
    max_source_length: Positive[Auto[int]] = None
    """the most tokens in a prompt (default: as many as the model can read)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in an output (default: 1024, or half the context length if that is less; 16 on the toy task)"""
    export_merged: MayChange[bool] = True
    """with LoRA, also export the whole model with the adapters merged in, in float32"""

    # Training
    xe_steps: NonNegative[int] = 0
    """supervised updates on the references, before RL"""
    rl_steps: NonNegative[int] = 60
    """RL updates"""
    lr: LearningRate[Auto[float]] = None
    """the learning rate, which decays to 0 in each phase (default: 1e-3 with LoRA, else 1e-5)"""
    batch_size: Positive[int] = 4
    """prompts in an update"""
    samples: Positive[int] = 8
    """outputs sampled for each prompt"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this, both to sample and to score the samples"""
    baseline: Literal["group", "loo"] = "group"
    """group: standardise the rewards of a prompt's samples (GRPO); loo: subtract the other samples' mean (RLOO)"""
    kl_coef: NonNegative[float] = 0.0
    """the weight of the KL penalty to the model before RL"""
    ppo_epochs: Positive[int] = 1
    """optimiser steps on each batch of samples; 1 is the plain policy gradient"""
    clip_coef: Positive[float] = 0.2
    """PPO clips each token's probability ratio to 1 plus or minus this"""
    max_grad_norm: Positive[float] = 1.0
    """the gradient's norm is clipped to this"""

    # Evaluation
    eval_every: Positive[int | None] = 20
    """updates between validations, each of which also saves"""
    eval_files: MayMove[tuple[str, ...]] = ()
    """more files to evaluate on before and after RL"""
    eval_samples: Positive[int | None] = None
    """evaluations also sample this many outputs (K) for each prompt, and report their mean reward, pass@1 and pass@K.
    A sample passes if its reward is 1 or more"""
    eval_limit: Positive[int | None] = None
    """evaluate only this many examples from the start of a split"""
    patience: NonNegative[int] = 0
    """end a phase after this many validations without a new best; 0 never does"""
    keep_checkpoints: MayChange[bool] = False
    """also keep the weights of every validation"""

    # Memory, devices and tracking
    micro_batch_size: MayChange[Positive[int | None]] = None
    """sample for at most this many prompts at once, which bounds the memory of the key-value cache"""
    micro_batch_tokens: MayChange[Positive[int | None]] = None
    """the most tokens in a backward pass, which bounds its memory (default: 2048 on a GPU and 384 on a CPU, or more
    for long prompts)"""
    shard: bool = False
    """under torchrun, with --lora-rank 0: split the weights, gradients and Adam's moments among the processes"""
    cuda: MayChange[bool] = True
    """use a GPU if there is one"""
    torch_deterministic: bool = True
    """on a GPU, use only kernels that give the same result every time; they are slower"""
    bf16: DisallowNone[Auto[bool]] = None
    """run the model in bfloat16; trained weights and log-probabilities stay float32 (default: on a GPU that has it)"""
    compile: MayChange[bool] = False
    """on a GPU, replay each step of sampling as a CUDA graph, which saves the time of launching its kernels"""
    track: bool = False
    """mirror the run to Weights & Biases"""
    wandb_project_name: str = "seqrl"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team"""


def subtract_baseline(baseline: str, rewards: Tensor) -> Tensor:
    """Rewards [B, K] -> advantages [B, K]."""
    if baseline == "loo":  # leave one out
        differences = rewards[:, :, None] - rewards[:, None]  # [B, K, K], so that equal rewards give exactly 0
        return differences.sum(2) / (rewards.shape[1] - 1)
    std, mean = torch.std_mean(rewards, 1, keepdim=True)
    return (rewards - mean) / (std + 1e-4)


def autocast(args: Args, model: Network) -> torch.autocast:
    return torch.autocast(model.device.type, torch.bfloat16, args.bf16)


def rl_loss(
    args: Args,
    model: Network,
    pre_rl_model: Network | None,
    decoding: Decoding,
    micro_batch: MicroBatch,
    advantages: Tensor,
) -> tuple[Tensor, Tensors]:
    """The loss in the module's docstring for each of a micro-batch's tokens [M], and what to log for each."""
    log_prob, log_probs = score(model, micro_batch, decoding)  # of the written tokens [M], and of the vocabulary [M, V]
    if micro_batch.old_log_prob is None:  # in the first epoch, the policy is still the one that sampled
        micro_batch.old_log_prob = log_prob.detach()

    # PPO's clipped loss. At ratio 1 its gradient is that of -advantage * log p, the plain policy gradient.
    log_ratio = log_prob - micro_batch.old_log_prob
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    advantage = advantages[micro_batch.sample_index]
    loss = -torch.minimum(ratio * advantage, clipped * advantage)
    log = {
        "losses/policy_loss": loss,
        "losses/approx_kl": ratio - 1 - log_ratio,
        "losses/clipfrac": ratio != clipped,
        "charts/sampler_scorer_gap": (micro_batch.old_log_prob - micro_batch.sampled_log_prob).abs(),
    }

    # KL = sum of p * (log p - log q). Detaching log p leaves the gradient as it is, as the sum of p * grad(log p) is 0.
    if pre_rl_model:
        _, log_q = score(pre_rl_model, micro_batch, decoding)
        kl = (log_probs.exp() * (log_probs.detach() - log_q)).sum(1)
        loss = loss + args.kl_coef * kl
        log["losses/kl_to_start"] = kl
    return loss, log


def roll_out(args: Args, model: Network, prompts: list[Prompt], decoding: Decoding) -> list[Sample]:
    """K outputs for each prompt, one group after another. Each has its `ids`, and a `mask` of those in the loss."""
    samples = []
    for some in batches(prompts, args.micro_batch_size):
        with autocast(args, model):
            samples += sample(model, some, args.samples, decoding)
    return samples


# The updates, one function for each phase.
# `learner` is the model that is trained: `model` itself, or with --shard its sharded copy


def rl_update(
    args: Args,
    logger: Logger,
    learner: Network,
    pre_rl_model: Network | None,
    optimizer: optim.Optimizer,
    samples: list[Sample],
    decoding: Decoding,
    reward: TextReward,
) -> None:
    """Reward the samples, subtract the baseline, and learn. Later PPO epochs learn from the same samples."""
    rewards = rewards_of(samples, decoding, reward)  # each [B * K]
    advantages = subtract_baseline(args.baseline, rewards["reward"].view(-1, args.samples)).flatten()
    log_samples(logger, samples, decoding, rewards, advantages, args.samples)

    # Skip the samples whose advantage is 0, unless the KL needs them. If none is left, score the first all the same,
    # so that the optimiser still takes its step.
    useful = [n for n, advantage in enumerate(advantages) if advantage or pre_rl_model] or [0]
    advantages = advantages[useful].to(learner.device)
    micro_batches = split_into_micro_batches(learner, [samples[n] for n in useful], decoding, args.micro_batch_tokens)
    for _ in range(args.ppo_epochs):
        logs = []
        for micro_batch in micro_batches:
            with autocast(args, learner):
                loss, log = rl_loss(args, learner, pre_rl_model, decoding, micro_batch, advantages)
            (loss.sum() / len(samples)).backward()
            logs.append(log)
        logger.add(means_over_tokens(logs))
        optimizer_step(args, logger, learner, optimizer)


def xe_update(
    args: Args, logger: Logger, learner: Network, optimizer: optim.Optimizer, samples: list[Sample], decoding: Decoding
) -> None:
    """Cross-entropy, summed over a reference's tokens and averaged over the references, which are the `samples`."""
    decoding = replace(decoding, temperature=1.0)
    losses = []
    for micro_batch in split_into_micro_batches(learner, samples, decoding, args.micro_batch_tokens):
        with autocast(args, learner):
            log_prob, _ = score(learner, micro_batch, decoding)
        (-log_prob.sum() / len(samples)).backward()
        losses.append(-log_prob)
    loss = torch.cat(losses)
    logger.add({"losses/xe_loss": loss.mean(), "tokens": len(loss)})
    optimizer_step(args, logger, learner, optimizer)


def optimizer_step(args: Args, logger: Logger, learner: Network, optimizer: optim.Optimizer) -> None:
    if not args.shard:  # FSDP averages them itself
        ranks.average_gradients(learner)
    grad_norm = sharding.whole(nn.utils.clip_grad_norm_(learner.parameters(), args.max_grad_norm))
    optimizer.step()
    optimizer.zero_grad()
    logger.add({"charts/grad_norm": grad_norm, "charts/learning_rate": optimizer.param_groups[0]["lr"]})


def make_optimizer(args: Args, model: Network, learner: Network) -> optim.Optimizer:
    optimizer = optim.Adam(learner.parameters(), betas=(0.9, 0.98), fused=True)
    if args.shard:
        sharding.connect(optimizer, model)
    return optimizer


# The run


def build_model(args: Args, start: Checkpoint | None, has_photos: bool, has_text: bool) -> tuple[Network, Subwords]:
    """The model of --model or of the checkpoint, still on the CPU and without dropout, and its tokeniser."""
    subwords = choose_subwords(
        args.model,
        start,
        prompt=args.prompt,
        system=args.system,
        lora_rank=args.lora_rank,
        template_options=args.template_options,
        processor_options=args.processor_options,
        sees=has_photos,
        has_text=has_text,
    )
    assert subwords
    prompt_length, output_length = stored.default_lengths(subwords, start)
    fill_in(args, model=subwords.model, max_source_length=prompt_length, max_length=output_length)
    torch.manual_seed(stable_hash(args.seed))
    return load_network(subwords, start, args.bf16), subwords


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    run = Run(args, SCRIPT, args.data, predict_only=bool(args.predict))
    args = run.args  # on a resume, flags that you do not give keep their saved values
    if run.finished:
        return run.results
    if args.samples < 2:
        raise InputError("--samples must be 2 or more, as the baseline compares a prompt's samples")
    device = ranks.choose_device(args.cuda, args.torch_deterministic)
    eval_batch_size = (args.micro_batch_size or args.batch_size) * args.samples  # outputs, in evaluation as in training

    # A checkpoint sets the model, the prompt and the default lengths.
    init = run.load_init(args.init, "text to text", "photos to text")
    start = run.last or init
    if init:
        cli.inherit(args, model_flags(init))
    if start:
        stored.require_pretrained(start, args.model)
    else:
        fill_in(args, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    fill_in(args, bf16=device.type == "cuda" and stored.suits_bf16(args.model, start))

    if init and args.predict:
        model, subwords = build_model(args, init, stored.sees(init), has_text=True)
        limits = init.model["decoding"] | {"max_source_length": args.max_source_length, "max_length": args.max_length}
        predictor = Predictor(model.to(device), subwords, limits, sample, eval_batch_size, args.compile)
        run.save_predictions(predictor.predict(args.predict, args.fields, args.photos), args.predict)
        return None

    # Load the reward and the data.
    own_reward = OwnReward(args.reward_fn) if args.reward_fn else None
    is_toy = not args.data and not args.photos
    will_train = bool(args.xe_steps or args.rl_steps)
    data = load_prompts(
        args.data, args.photos, args.fields, args.eval_files, args.system, start, format_task.toy_prompts, will_train
    )
    if is_toy and not start:
        fill_in(args, max_length=16)
    fill_in(args, lr=1e-3 if args.lora_rank else 1e-5, cider_weight=0.0 if is_toy or own_reward else 1.0)

    # Choose the reward, what evaluations report, and the score that picks best.pt.
    metric = "reward" if own_reward else "cider_d"
    if args.cider_weight:
        reward = eval_reward = with_cider_d(args.cider_weight, data, own_reward)
    elif own_reward:
        reward = eval_reward = own_reward.score
    elif is_toy:
        reward = OwnReward(format_task.reward).score
        eval_reward = format_task.checked
        metric = "success"
    else:
        raise InputError("--cider-weight 0 leaves no reward. Give --reward-fn FILE.py:FUNCTION")

    # Build the model, and turn the data into its ids. Checkpoints save `weights`: with LoRA, only the adapters.
    model, subwords = build_model(args, start, data.has_photos, data.has_text)
    train, held_out = encode_splits(data, subwords, args.max_source_length, args.max_length, args.eval_limit)
    references = reference_ids(data.train, subwords, args.max_length, "train") if args.xe_steps else []
    decoding = prepare_decoding(model.to(device), subwords, args.max_length, args.temperature, args.compile)
    learner = sharding.shard(model, args.bf16) if args.shard else model
    weights = Weights(model)

    xe = Phase("xe", len(train), args.batch_size, updates=args.xe_steps, eval_every=args.eval_every)
    rl = Phase("rl", len(train), args.batch_size, updates=args.rl_steps, eval_every=args.eval_every)
    run.watch_reward(own_reward, rl)
    run.start(data.description | stored.describe(subwords, args.max_source_length, args.max_length), data.fingerprint)

    @cache_by_weights(weights)
    def evaluate(prompts: tuple[Prompt, ...]) -> Evaluation:
        greedy = evaluate_prompts(model, sample, prompts, decoding, eval_reward, eval_batch_size)
        if args.eval_samples:
            greedy.scores |= pass_rates(model, sample, prompts, decoding, reward, eval_batch_size, args.eval_samples)
        return greedy

    def evaluate_held_out() -> dict[str, Evaluation]:
        return {name: evaluate(prompts) for name, prompts in held_out.items()}

    def validate(phase: Phase) -> None:
        valid = evaluate(held_out["valid"])
        value = valid.scores[metric]
        if phase is xe:  # on a tie, keep the later checkpoint
            is_best = run.save_if_best("xe.pt", value, valid, ties_win=True, copy_to="best.pt", generator=weights)
        else:
            is_best = run.save_if_best("best.pt", value, valid, generator=weights)
        run.logger.validation(phase, valid, metric, is_best)
        if args.keep_checkpoints:
            run.save(f"step_{run.state.global_step}.pt", valid, generator=weights)
        if 0 < args.patience <= run.state.validations_since_best:
            run.end_phase(f"after {args.patience} validations without a new best")

    # Phase 1: imitate the references. If training never beats the starting weights, they are kept.
    # `run.steps` yields and seeds the updates. It saves the weights and the optimiser, and restores them on a resume.
    if not run.has_begun(xe):
        validate(xe)
    optimizer = make_optimizer(args, model, learner)
    for step in run.steps(xe, generator=weights, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - step.progress)
        samples = reference_samples(model, train, references, step.index(), decoding)
        xe_update(args, run.logger, learner, optimizer, samples, decoding)
        if step.validation_due:
            validate(xe)

    # Phase 2: RL starts from xe.pt, and has to beat it to become best.pt.
    run.load("xe.pt", generator=weights)
    before = evaluate_held_out()
    if not run.has_begun(rl):
        run.reset_best("best.pt", before["valid"].scores[metric], before["valid"], generator=weights)
    pre_rl_model = frozen_copy(model) if args.kl_coef else None
    optimizer = make_optimizer(args, model, learner)
    for step in run.steps(rl, generator=weights, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - step.progress)
        samples = roll_out(args, model, [train[i] for i in step.index()], decoding)
        rl_update(args, run.logger, learner, pre_rl_model, optimizer, samples, decoding, reward)
        if step.validation_due:
            validate(rl)

    # Test the last weights, and then those of best.pt, which are exported.
    last = evaluate_held_out()
    best_step = run.load("best.pt", generator=weights)
    best = evaluate_held_out()
    export(model, subwords, run.dir / "model", args.max_length, merged=args.export_merged)
    report = Report(metric, before, best, last, run.updates_of(rl), best_step)
    return run.finish(report, prediction_files(best))


if __name__ == "__main__":
    cli.launch(main, Args)
