# Docs and results: docs/scst.md
"""Self-critical sequence training (Rennie et al., 2017) for image captioning.

After a supervised phase, sample K captions y for each image and minimise
    -(reward(y) - baseline) * log p(y) - ent_coef * entropy + kl_coef * KL(p || p before RL).
Departures from the paper: the default baseline is the mean reward of the other samples (Luo, 2020), the end token
counts in the reward, dropout is off in RL, and further epochs on a batch use PPO's clipped ratio.

    python scst.py --lr 5e-5

Shapes: B images, K captions for each, T tokens. "xe" is the supervised phase, after its cross-entropy loss.
`memory` is what the encoder makes of the input, a dict of tensors. `ranks` are the processes under torchrun.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import tyro
from torch import Tensor, optim

from common import ranks
from common.captions.build import build_captioner, choose_architecture, set_feature_center
from common.captions.data import Batch, CaptionData, Split, load_captions
from common.captions.evaluation import Reward, constant_caption, evaluate, on_captions, write_coco_results
from common.captions.predict import predict
from common.captions.retriever import PhotoRetriever, fit_retriever
from common.cli import (
    Auto,
    BelowOne,
    Epochs,
    NonNegative,
    Positive,
    RewardFn,
    check_args,
    fill_in,
    launch,
)
from common.data.splits import Batches, enough_epochs
from common.decoding import mix_in_samples, sample
from common.errors import InputError
from common.metrics.bleu import bleu_counts, coco_bleu
from common.metrics.cider import CiderD
from common.metrics.ngrams import repeated_bigrams
from common.models.generator import Generator, Tensors, autocast
from common.optimizer_options import check_optimizer, optimizer_options
from common.padding import FIRST_WORD, PAD, without_end
from common.report import Evaluation, merge_logs, warn_if_constant_wins
from common.run import UNTRAINED, Results, Run
from common.scoring import teacher_force

_SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__
_GENERATOR_CLASS: type[Generator] | None = None  # to replace --model, define a class above this line and name it here


# Plain types work too. Positive[...] and its like check a range, and Auto[...] is None until a default is filled in.
@dataclass
class Args:
    exp_name: str = _SCRIPT
    """the name of this experiment"""
    seed: int = 1
    """seeds the weights, the batch order and the samples"""

    # The usual flags
    data: str | None = None
    """a caption file or folder; without it, a generated toy task"""
    features: tuple[str, ...] = ()
    """one or more sources: a file or folder of features, or a folder of photos"""
    fields: tuple[str, ...] = ()
    """which column holds what, as NAME=COLUMN, such as id=photo refs=report; dots reach into nested fields"""
    run_dir: str | None = None
    """the run's folder, or else a new one under runs/; a run that it holds is resumed"""
    init: str | None = None
    """a checkpoint to start from; it brings the vocabulary and architecture"""
    predict: tuple[str, ...] = ()
    """with --init: caption these photos or features, and do not train"""
    reward_fn: RewardFn = None
    """your own reward in place of the built-in: function(texts, examples) -> a number for each text"""
    xe_epochs: Epochs[Auto[float]] = None
    """supervised epochs (default: 7, more on small data, or 0 with --init)"""
    rl_epochs: Epochs[float] = 12.0
    """RL epochs"""
    rl_steps: NonNegative[int | None] = None
    """RL updates, in place of --rl-epochs"""
    lr: Annotated[Positive[Auto[float]], tyro.conf.arg(aliases=["--learning-rate"])] = None
    """the learning rate in RL (default: LSTMs 7e-4, transformer 2e-4, meshed 5e-5)"""
    batch_size: Positive[int] = 32
    """images in an update"""
    micro_batch_size: Positive[int | None] = None
    """accumulate an update's gradient over this many images at a time, to save memory"""

    # RL
    samples: Positive[int] = 5
    """captions sampled for each image"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this in RL, both to sample and to score the samples"""
    baseline: Literal["greedy", "loo", "group", "none"] = "loo"
    """greedy: the greedy caption's reward; loo: the other samples' mean; group: standardise over the samples (GRPO)"""
    kl_coef: NonNegative[Auto[float]] = None
    """the weight of the KL penalty to the model before RL (default: 0, or 0.005 with --discriminability-weight)"""
    ent_coef: NonNegative[float] = 0.004
    """the weight of the entropy bonus"""
    encoder_dropout: bool = False
    """keep --dropout on in the image's encoder in RL, against overfitting; the decoder's is always off"""
    anneal_lr: bool = True
    """decay the RL learning rate linearly to 0"""
    ppo_epochs: Positive[int] = 1
    """optimiser steps on each batch of samples; 1 is the plain policy gradient"""
    clip_coef: Positive[float] = 0.2
    """PPO clips each token's probability ratio to 1 plus or minus this"""

    # The built-in reward
    cider_weight: NonNegative[float] = 1.0
    """the weight of CIDEr-D (0 to 10) in the reward"""
    bleu_weight: NonNegative[float] = 0.0
    """the weight of sentence BLEU-4 (0 to 1) in the reward"""
    discriminability_weight: NonNegative[float] = 0.0
    """the weight of log p(photo | caption) under a small retriever (Luo et al., 2018)"""
    repeat_penalty: NonNegative[float] = 0.0
    """the cost of each pair of words that the caption has already used"""
    reward_end_token: bool = True
    """count the end token as a word in the reward; without it, captions learn to stop in mid-sentence"""

    # The supervised phase
    xe_lr: Positive[Auto[float]] = None
    """the peak supervised learning rate (default: LSTMs 8e-3, else 2e-3)"""
    xe_schedule: Literal["linear", "step", "noam"] = "linear"
    """linear: a warm-up, then down to 0; step: times 0.8 now and then; noam: a warm-up, then 1 / sqrt(update)"""
    decay_epochs: Positive[float] = 3.0
    """step: the epochs between two decays"""
    warmup_steps: Positive[int] = 10_000
    """noam: the updates until the peak"""
    dropout: BelowOne[float] = 0.2
    """dropout in the supervised phase"""
    label_smoothing: BelowOne[float] = 0.05
    """the share of each target that is spread over the vocabulary"""
    scheduled_sampling: BelowOne[float] = 0.0
    """the final probability of feeding the model its own word instead of the reference's; it rises from 0"""

    # The optimiser
    optimizer: Literal["adam", "rmsprop", "sgd", "adagrad", "adadelta"] = "adam"
    """the optimiser of both phases; the default learning rates suit adam"""
    weight_decay: NonNegative[Auto[float]] = None
    """decoupled for adam (AdamW), an L2 penalty for the others (default: 0.1 for adam, else 0)"""
    max_grad_norm: Positive[float] = 5.0
    """the gradient's norm is clipped to this"""
    max_grad_value: Positive[float | None] = None
    """clip each entry of the gradient to plus or minus this, in place of clipping its norm"""
    optimizer_options: tuple[str, ...] = ()
    """settings of torch's optimiser, such as betas=0.9,0.999; with decoupled_weight_decay=False, Adam's decay is L2"""

    # The model
    model: Literal["show_tell", "transformer", "review_net", "fusion", "meshed"] = "show_tell"
    """the captioner"""
    width: Positive[int] = 160
    """the size of embeddings and hidden states"""
    center_features: bool = False
    """show_tell: subtract the training images' mean features, so that what sets an image apart stands out"""
    layers: Positive[int] = 2
    """transformer, meshed: layers in the encoder, and in the decoder"""
    heads: Positive[int] = 4
    """transformer, meshed: attention heads"""
    memory_slots: NonNegative[int] = 40
    """meshed: learned keys and values in each encoder layer"""
    review_steps: Positive[int] = 4
    """review_net, fusion: thought vectors that the decoder attends to"""
    fusion_steps: Positive[int] = 4
    """fusion: steps in which each source is reviewed before the sources are joined"""
    top_words: Positive[int] = 1000
    """review_net, fusion: how many frequent words the thought vectors learn to predict"""
    top_words_weight: NonNegative[float] = 1.0
    """review_net, fusion: the weight of that loss, in both phases"""

    # Data and evaluation
    image_encoder: tuple[str, ...] = ("facebook/dinov2-small",)
    """the Hugging Face models that encode a folder of photos; each gives one source"""
    skip_missing: bool = False
    """leave out images whose photo or features are missing or damaged, instead of stopping"""
    min_count: Positive[Auto[int]] = None
    """words that occur less often in training are unknown (default: 5, or less on small data)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in a caption, its end included (default: 20, or that of --init)"""
    eval_every: Positive[int | None] = None
    """updates between validations, each of which also saves; without it, an epoch, or up to 25 on small data"""
    eval_limit: Positive[int | None] = None
    """evaluate only this many images from the start of a split"""
    eval_beam_size: Positive[Auto[int]] = None
    """the beam width in evaluation and prediction (default: 1, which is greedy, or that of --init)"""
    control_beam_size: NonNegative[int] = 5
    """the closing table also shows the model before RL with a beam this wide; 0 leaves that out"""
    patience: NonNegative[int] = 0
    """end a phase after this many validations without a new best; 0 never does"""
    keep_checkpoints: bool = False
    """also keep the weights of every validation"""

    # Device and tracking
    cuda: bool = True
    """use a GPU if there is one"""
    torch_deterministic: bool = True
    """on a GPU, use only kernels that give the same result every time; they are slower"""
    bf16: bool = False
    """train the generator in bfloat16; weights, log-probabilities and rewards stay float32"""
    compile: bool = False
    """on a GPU, replay decoding as CUDA graphs, which saves the time of launching its kernels"""
    track: bool = False
    """mirror the run to Weights & Biases"""
    wandb_project_name: str = "seqrl"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team"""


# The reward and the losses


def _reward(args: Args, cider_d: CiderD, retriever: PhotoRetriever, batch: Batch, tokens: Tensor) -> Tensor:
    """Captions [B, K, T] -> rewards [B, K]. A caption is its words, then END, then PAD.

    It is used only for training. Validation picks best.pt by plain CIDEr-D, in `_train_rl`.
    """
    refs = batch.refs
    if not args.reward_end_token:
        tokens = without_end(tokens)
        refs = without_end(refs)
    reward = args.cider_weight * cider_d(tokens, batch.images, refs)
    if args.bleu_weight:
        bleu4 = coco_bleu(bleu_counts(tokens, refs))[..., 3]
        reward += args.bleu_weight * bleu4
    if args.discriminability_weight:
        reward += args.discriminability_weight * retriever.log_prob(batch, tokens)
    if args.repeat_penalty:
        reward -= args.repeat_penalty * repeated_bigrams(tokens)
    return reward


def _advantages(baseline: str, rewards: Tensor, greedy_reward: Tensor | None) -> tuple[Tensor, Tensor]:
    """rewards [B, K] and greedy_reward [B, 1] -> advantages [B, K], and the baselines that were subtracted."""
    if greedy_reward is not None:
        return rewards - greedy_reward, greedy_reward
    if baseline == "loo":  # leave one out
        leads = rewards[:, :, None] - rewards[:, None]  # [B, K, K]. As differences, equal rewards give exactly 0
        advantages = leads.sum(2) / (rewards.shape[1] - 1)
        return advantages, rewards - advantages
    if baseline == "group":
        std, mean = torch.std_mean(rewards, 1, keepdim=True)
        return (rewards - mean) / (std + 1e-4), mean
    return rewards, torch.zeros_like(rewards)


def _policy_loss(log_ratio: Tensor, advantages: Tensor, mask: Tensor, clip_coef: float) -> Tensor:
    """PPO's clipped loss. At ratio 1 its gradient is that of -advantage * log p, the plain policy gradient.

    It is a sum over tokens and a mean over captions. Dividing by the number of sampled tokens would bias it.
    """
    ratio = log_ratio.exp()  # [B, K, T]
    advantages = advantages[..., None]  # [B, K, 1]
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantages
    gain = torch.minimum(unclipped, clipped) * mask
    return -gain.sum(2).mean()


def _top_words_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """The auxiliary loss of --model review_net and fusion, summed over the references. Other models have none.

    Of the C most frequent words, each one in a reference should outscore those that are not by a margin of 1.
    scores [B, heads, C], targets [B, refs, T]
    """
    _, heads, size = scores.shape
    top_words = torch.arange(size, device=scores.device) + FIRST_WORD  # ids are in order of frequency
    present = (targets[..., None] == top_words).any(2)  # [B, refs, C]

    # List each reference's top words. The lists are P long, and `is_word` is 0 on their padding.
    is_word, words = present.float().topk(min(targets.shape[2], size))  # [B, refs, P]
    scores = scores.transpose(0, 1)[:, :, None].expand(-1, *present.shape)  # [heads, B, refs, C]
    present_scores = scores.gather(3, words.expand(heads, -1, -1, -1))  # [heads, B, refs, P]
    absent_scores = scores.masked_fill(present, -torch.inf)

    violations = absent_scores[..., None, :] + (1 - present_scores[..., None])  # [heads, B, refs, P, C]
    hinges = violations.relu_().mean(4).mean(0)
    return (hinges * is_word).sum()


def _reference_count(batch: Batch) -> Tensor:
    """The number of references in the batch, averaged over torchrun's processes, as the gradients are."""
    return ranks.average((batch.targets[..., 0] != PAD).sum())


# One update of each phase


def _optimizer(args: Args, model: Generator) -> optim.Optimizer:
    """The training loop sets its learning rate."""
    options: dict[str, Any] = {"weight_decay": args.weight_decay or 0.0} | optimizer_options(args)
    if args.optimizer == "adam":
        options = {"betas": (0.9, 0.98), "decoupled_weight_decay": True, **options}
        return optim.Adam(model.parameters(), fused=True, **options)
    others = {"rmsprop": optim.RMSprop, "sgd": optim.SGD, "adagrad": optim.Adagrad, "adadelta": optim.Adadelta}
    return others[args.optimizer](model.parameters(), **options)


def _optimizer_step(args: Args, model: Generator, optimizer: optim.Optimizer) -> Tensor:
    """Returns the gradient's norm before clipping."""
    ranks.average_gradients(model)
    if args.max_grad_value:
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        torch.nn.utils.clip_grad_value_(model.parameters(), args.max_grad_value)
    else:
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
    optimizer.step()
    return grad_norm


def _supervised_update(
    args: Args, model: Generator, optimizer: optim.Optimizer, batch: Batch, progress: float
) -> Tensors:
    """Cross-entropy, summed over a reference's tokens and averaged over the references."""
    references = _reference_count(batch)
    logs = []
    optimizer.zero_grad()
    for micro_batch in batch.split(args.micro_batch_size):
        targets = inputs = micro_batch.targets  # [B, refs, T]
        with autocast(args.bf16, targets):
            memory = model.encode(micro_batch.features)
            if args.scheduled_sampling:
                inputs = mix_in_samples(model, memory, targets, args.scheduled_sampling * progress)
            scored = teacher_force(model, memory, targets, forbid=False, inputs=inputs)  # references may hold UNKNOWN

        nll = -scored.log_prob().sum()
        uniform_nll = -scored.mean_log_prob().sum()
        loss = ((1 - args.label_smoothing) * nll + args.label_smoothing * uniform_nll) / references
        token_count = ranks.average((targets != PAD).sum())
        log = {"losses/xe_loss": nll / token_count, "tokens": token_count}
        if "top_words" in memory:  # review_net and fusion
            top_words_loss = _top_words_loss(memory["top_words"].float(), targets)
            loss = loss + args.top_words_weight * (top_words_loss / references)
            log["losses/top_words_loss"] = top_words_loss / _reference_count(micro_batch)
        loss.backward()
        logs.append(log)

    grad_norm = _optimizer_step(args, model, optimizer)
    return merge_logs(logs) | {"charts/grad_norm": grad_norm}


@dataclass
class _Rollout:
    tokens: Tensor  # [B, K, T]
    rewards: Tensor  # [B, K]
    baselines: Tensor
    advantages: Tensor  # [B, K]
    old_log_prob: Tensor | None = None  # [B, K, T], under the policy that sampled


def _encode(args: Args, model: Generator, batch: Batch) -> Tensors:
    """Sampling and scoring share this memory, and so its dropout mask. They still see one and the same policy."""
    model.train(args.encoder_dropout)
    with autocast(args.bf16, batch.images):
        memory = model.encode(batch.features)
    model.eval()
    return memory


def _encode_start(args: Args, start_model: Generator | None, batch: Batch) -> Tensors:
    """The starting model's memory. It uses up no random numbers, so the policy next draws the same dropout mask."""
    if not start_model:
        return {}
    gpus = [batch.images.device] if batch.images.is_cuda else []
    with torch.no_grad(), torch.random.fork_rng(gpus):
        return _encode(args, start_model, batch)


@torch.no_grad()
def _roll_out(args: Args, model: Generator, memory: Tensors, batch: Batch, compute_reward: Reward) -> _Rollout:
    """Sample captions, and reward them."""
    with_greedy = args.baseline == "greedy"
    with autocast(args.bf16, batch.images):
        tokens = sample(model, memory, args.samples, args.max_length, with_greedy, args.temperature)
    rewards = compute_reward(batch, tokens)
    greedy_reward = None
    if with_greedy:  # it came as one more caption, the last
        greedy_reward = rewards[:, -1:]
        rewards = rewards[:, :-1]
        tokens = tokens[:, :-1]
    advantages, baselines = _advantages(args.baseline, rewards, greedy_reward)
    return _Rollout(tokens, rewards, baselines, advantages)


def _rl_loss(
    args: Args,
    model: Generator,
    memory: Tensors,
    batch: Batch,
    rollout: _Rollout,
    start_model: Generator | None,
    start_memory: Tensors,
) -> tuple[Tensor, Tensors]:
    """The loss in the module's docstring, as a mean over the captions, and what to log."""
    mask = rollout.tokens != PAD
    token_count = mask.sum()

    # Score the samples in one pass, with gradients.
    with autocast(args.bf16, batch.images):
        scored = teacher_force(model, memory, rollout.tokens, temperature=args.temperature)
    log_prob = scored.log_prob()  # [B, K, T], with 0 on padding
    if rollout.old_log_prob is None:  # in the first epoch, the policy is still the one that sampled
        rollout.old_log_prob = log_prob.detach()
    log_ratio = log_prob - rollout.old_log_prob
    loss = _policy_loss(log_ratio, rollout.advantages, mask, args.clip_coef)

    log = {
        "charts/episodic_return": rollout.rewards.mean(),
        "charts/episodic_length": token_count / rollout.rewards.numel(),
        "charts/baseline": rollout.baselines.mean(),
        "charts/abs_advantage": rollout.advantages.abs().mean(),
        "losses/policy_loss": loss,
        "losses/entropy": -rollout.old_log_prob.sum() / token_count,  # estimated from the samples
        "losses/approx_kl": (log_ratio.expm1() - log_ratio).sum() / token_count,
        "losses/clipfrac": (log_ratio.expm1().abs() > args.clip_coef).sum() / token_count,
        "tokens": token_count,
    }

    if args.ent_coef:
        entropy = scored.entropy().sum(2).mean()
        loss = loss - args.ent_coef * entropy
    if start_model:
        with torch.no_grad(), autocast(args.bf16, batch.images):
            start_scored = teacher_force(start_model, start_memory, rollout.tokens, temperature=args.temperature)
        kl = scored.kl(start_scored)  # [B, K, T]
        loss = loss + args.kl_coef * kl.sum(2).mean()
        log["losses/kl_to_start"] = kl.sum() / token_count
    return loss, log


def _rl_update(
    args: Args,
    model: Generator,
    optimizer: optim.Optimizer,
    batch: Batch,
    compute_reward: Reward,
    start_model: Generator | None,
) -> Tensors:
    """By default both loops run once: sample, score, and take one step."""
    micro_batches = batch.split(args.micro_batch_size)
    rollouts = []
    for epoch in range(args.ppo_epochs):
        logs = []
        optimizer.zero_grad()
        for i, micro_batch in enumerate(micro_batches):
            start_memory = _encode_start(args, start_model, micro_batch)
            memory = _encode(args, model, micro_batch)
            if epoch == 0:  # later epochs learn from the same samples
                rollouts.append(_roll_out(args, model, memory, micro_batch, compute_reward))
            loss, log = _rl_loss(args, model, memory, micro_batch, rollouts[i], start_model, start_memory)
            share = len(micro_batch.images) / len(batch.images)
            loss = share * loss
            if "top_words" in memory:  # review_net and fusion
                top_words_loss = _top_words_loss(memory["top_words"].float(), micro_batch.targets)
                loss = loss + args.top_words_weight * (top_words_loss / _reference_count(batch))
                log["losses/top_words_loss"] = top_words_loss / _reference_count(micro_batch)
            loss.backward()
            logs.append(log)
        grad_norm = _optimizer_step(args, model, optimizer)
    return merge_logs(logs) | {"charts/grad_norm": grad_norm}


# The phases. `run.steps` counts a phase's updates, and saves and restores what it is given, so that the run can resume

_Evaluate = Callable[[Generator, Split], Evaluation]


def _xe_lr(args: Args, step: int, batches: Batches) -> float:
    if args.xe_schedule == "step":
        decays = step // (args.decay_epochs * batches.per_epoch)
        return args.xe_lr * 0.8**decays
    if args.xe_schedule == "noam":
        warm_up = (step + 1) / args.warmup_steps
        return args.xe_lr * min(warm_up, warm_up**-0.5)
    warm_up = (step + 1) / (0.05 * batches.updates)
    return args.xe_lr * min(warm_up, 1 - step / batches.updates)


def _train_supervised(args: Args, run: Run, data: CaptionData, model: Generator, evaluate_on: _Evaluate) -> None:
    """Imitate the references. xe.pt has the best validation CIDEr-D. The weights of --init count too."""

    def validate(is_trained: bool = True) -> None:
        evaluation = evaluate_on(model, data.valid)
        score = evaluation.scores["cider_d"] if is_trained else UNTRAINED
        keep_best = {"xe": score}
        if not args.reward_fn:  # a custom reward may favour untrained output, so it judges only in RL
            keep_best["best"] = score
        run.validate(evaluation, keep_best, generator=model)

    if not run.has_checkpoint("xe"):
        validate(is_trained=bool(args.init))
    batches = Batches(len(data.train), args.batch_size, args.xe_epochs, args.seed, "xe")
    optimizer = _optimizer(args, model)
    for step in run.steps("xe", batches, generator=model, optimizer=optimizer):
        lr = _xe_lr(args, step, batches)
        optimizer.param_groups[0]["lr"] = lr

        batch = data.train.batch(batches[step], upcoming=batches[step + 1])
        log = _supervised_update(args, model, optimizer, batch, progress=step / batches.updates)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            validate()


def _train_rl(
    args: Args, run: Run, data: CaptionData, model: Generator, evaluate_on: _Evaluate, compute_reward: Reward
) -> None:
    """Raise the reward. best.pt is the model with the best validation score, and the one before RL counts too."""
    metric = "reward" if args.reward_fn else "cider_d"

    def validate(generator: Generator) -> None:
        evaluation = evaluate_on(generator, data.valid)
        run.validate(evaluation, {"best": evaluation.scores[metric]}, generator=generator)

    if not run.has_checkpoint("best"):
        validate(model)
    model.eval()  # no dropout, so the model that scores a caption is the one that sampled it
    start_model = copy.deepcopy(model) if args.kl_coef else None
    batches = Batches(len(data.train), args.batch_size, args.rl_epochs, args.seed, "rl", updates=args.rl_steps)
    optimizer = _optimizer(args, model)
    for step in run.steps("rl", batches, generator=model, optimizer=optimizer):
        lr = args.lr
        if args.anneal_lr:
            lr *= 1 - step / batches.updates
        optimizer.param_groups[0]["lr"] = lr

        batch = data.train.batch(batches[step], upcoming=batches[step + 1])
        log = _rl_update(args, model, optimizer, batch, compute_reward, start_model)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            validate(model)


# Putting it together


def _check(args: Args) -> None:
    """Refuse flags that do not go together."""
    check_optimizer(args, partial(_optimizer, args))
    if args.ppo_epochs > 1 and args.encoder_dropout:
        raise InputError("--encoder-dropout would give each of the --ppo-epochs another policy. Use one of the two")
    if args.cider_weight == args.bleu_weight == args.discriminability_weight == 0 and not args.reward_fn:
        raise InputError("--cider-weight and --bleu-weight are both 0, so there is no reward. Raise one")
    if args.baseline in ("loo", "group") and args.samples < 2:
        raise InputError(f"--baseline {args.baseline} compares samples, so --samples must be 2 or more")


def _with_defaults(args: Args, data: CaptionData) -> Args:
    """Fill in the defaults that depend on other flags, or on the data."""
    if args.model == "transformer":
        args = fill_in(args, xe_lr=2e-3, lr=2e-4)
    elif args.model == "meshed":
        args = fill_in(args, xe_lr=2e-3, lr=5e-5)
    else:
        args = fill_in(args, xe_lr=8e-3, lr=7e-4)
    xe_epochs = enough_epochs(7, updates=300, examples=len(data.train), batch_size=args.batch_size)
    args = fill_in(args, xe_epochs=0 if args.init else xe_epochs, min_count=data.min_count)

    # The retriever does not see word order. Without a KL penalty, RL drops articles and lists nouns to please it.
    args = fill_in(args, kl_coef=0.005 if args.discriminability_weight and not args.reward_fn else 0.0)
    return fill_in(args, weight_decay=0.1 if args.optimizer == "adam" else 0)


def _choose_reward(args: Args, run: Run, data: CaptionData, retriever: PhotoRetriever) -> Reward:
    if run.own_reward:
        return on_captions(run.own_reward, data)
    refs = data.train.refs if args.reward_end_token else data.train.refs.without_end()
    return partial(_reward, args, CiderD(refs, run.device), retriever)


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    args = check_args(args, _SCRIPT)
    _check(args)
    run = Run(args, _SCRIPT, metric="cider_d")
    if run.finished:
        return run.results
    init = run.load_init("captioning")
    args = fill_in(run.decoding_as_stored(args, init), max_length=20, eval_beam_size=1)
    if args.predict:
        predict(args, init, run.device, run.dir, _GENERATOR_CLASS)
        return None

    # Load the data, build the model, and open the run folder.
    architecture = choose_architecture(args, init, _GENERATOR_CLASS)
    data = load_captions(args, init, run.device, args.fields, resumed=run.stored_model)
    args = _with_defaults(replace(args, **architecture), data)
    description = data.description | {"architecture": architecture}
    if _GENERATOR_CLASS:
        description["generator_class"] = _GENERATOR_CLASS.__name__
    model = build_captioner(description, args.dropout, init, _GENERATOR_CLASS).to(run.device)
    if architecture.get("center_features") and not init:
        set_feature_center(model, data.train)
    model.set_speed(args.bf16, args.compile)
    run.open(description, data.fingerprint, args)

    # The retriever finds photos by their captions. It scores every evaluation, and can be part of the reward.
    retriever = fit_retriever(data, args.seed)
    constant = constant_caption(data.train)

    def evaluate_on(generator: Generator, split: Split, beam_size: int = args.eval_beam_size) -> Evaluation:
        evaluation = evaluate(generator, split, data.vocabulary, beam_size, retriever, constant)
        return run.rewarded(evaluation, split.examples)

    def evaluate_held_out(beam_size: int = args.eval_beam_size) -> dict[str, Evaluation]:
        return {"valid": evaluate_on(model, data.valid, beam_size), "test": evaluate_on(model, data.test, beam_size)}

    # Phase 1: supervised learning. Beam search on its best model is the cheap alternative that RL has to beat.
    _train_supervised(args, run, data, model, evaluate_on)
    run.load("xe.pt", generator=model)
    before = evaluate_held_out()
    control = None
    if args.control_beam_size > args.eval_beam_size:
        control = evaluate_held_out(args.control_beam_size)

    # Phase 2: RL.
    _train_rl(args, run, data, model, evaluate_on, _choose_reward(args, run, data, retriever))
    final = evaluate_held_out()

    # Report the best model.
    run.load("best.pt", generator=model)
    after = evaluate_held_out()
    write_coco_results(run.dir, after["test"].predictions)
    warn_if_constant_wins("cider_d", before, after)
    return run.finish(before, after, final, control)


if __name__ == "__main__":
    launch(main, Args)
