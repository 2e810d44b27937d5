# Docs and results: docs/scst.md
"""Self-critical sequence training (Rennie et al., 2017) for image captioning.

After a supervised phase, sample K captions y for each image and minimise
    -(reward(y) - baseline) * log p(y) - ent_coef * entropy + kl_coef * KL(p || p before RL).
The KL and entropy terms are per token, and ignore a token's effect on later prefixes.
Departures from the paper: the default baseline is the mean reward of the other samples (Luo, 2020), the end token
counts in the reward, dropout is off in RL, and with --ppo-epochs a batch is used again under PPO's clipped ratio.

    python scst.py --lr 5e-5

The algorithm is in `reward_terms`, `subtract_baseline` and `rl_loss`, which `rl_update` calls.
Shapes: B images, K captions for each, T tokens. "xe" (cross-entropy) is the supervised phase.
`memory` is the encoder's output, a dict of tensors. `ranks` are the processes under torchrun.
A `source` is one set of features for the images. A model may read several.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn, optim

from common import ranks
from common.captions.data import Batch, CaptionData, Split, load_captions
from common.captions.evaluate import best_constant_caption, evaluate_captions, training_cider_d
from common.captions.networks import Fusion, Meshed, ReviewNet, ShowTell, Transformer, top_words_loss
from common.captions.predict import Captioner, Decoding
from common.captions.retriever import PhotoRetriever
from common.cli import (
    Auto,
    BelowOne,
    Epochs,
    InputError,
    LearningRate,
    MayChange,
    MayMove,
    NonNegative,
    Positive,
    RewardFn,
    build_optimizer,
    fill_in,
    inherit,
    launch,
)
from common.data.batches import Phase, Step, Tensors, stable_hash
from common.data.output_files import coco_results
from common.decoding import mix_in_samples, sample
from common.evaluation import Evaluation, cache_by_weights
from common.log import Logger
from common.metrics.bleu import bleu_counts, coco_bleu
from common.metrics.cider import CiderD
from common.metrics.ngrams import repeated_ngrams
from common.models.generator import Generator, describe_class, frozen_copy, keep_rng, restore_generator
from common.padding import PAD, without_end
from common.report import Report, Results
from common.rewards import OwnReward, Reward, summed
from common.run import Run
from common.scoring import Scored, teacher_force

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
    """seeds the weights, the batch order and the samples"""

    # The usual flags
    data: MayMove[str | None] = None
    """a caption file or folder; without it, a generated toy task"""
    features: MayMove[tuple[str, ...]] = ()
    """the images: a folder of photos, or a file or folder of their features; several paths give several sources"""
    fields: tuple[str, ...] = ()
    """your data's columns, if they are not recognised: id=COLUMN refs=COLUMN, and optionally file_name= or split="""
    run_dir: str | None = None
    """the run's folder (default: a new one under runs/); if it holds a stopped run, that is resumed"""
    init: str | None = None
    """a checkpoint to start from; it brings the vocabulary and architecture"""
    predict: tuple[str, ...] = ()
    """with --init: caption these photos or features, and do not train. You can also give a file of image ids, and
    --features for the images"""
    reward_fn: RewardFn = None
    """your own reward in place of the built-in one: a function(texts, examples) that returns a number for each text.
    examples[i] is the data's row for texts[i], a dict with `id`, `refs` and any other columns"""
    xe_epochs: Epochs[Auto[float]] = None
    """supervised epochs before RL (default: 7, or on small data enough for 300 updates; 0 with --init)"""
    rl_epochs: Epochs[float] = 12.0
    """RL epochs"""
    rl_steps: NonNegative[int | None] = None
    """RL updates, in place of --rl-epochs"""
    lr: LearningRate[Auto[float]] = None
    """the learning rate in RL (default: 2e-4 for transformer, 5e-5 for meshed, else 7e-4)"""
    batch_size: Positive[int] = 32
    """images in an update"""
    micro_batch_size: MayChange[Positive[int | None]] = None
    """accumulate an update's gradient over this many images at a time, to save memory"""

    # RL
    samples: Positive[int] = 5
    """captions sampled for each image"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this in RL, both to sample and to score the samples"""
    baseline: Literal["greedy", "loo", "group", "none"] = "loo"
    """what is subtracted from a sample's reward. greedy: the reward of the greedy caption (SCST). loo: the mean reward
    of the image's other samples (RLOO). group: the mean of all its samples, and the result is divided by their standard
    deviation (GRPO). none: nothing (REINFORCE)"""
    kl_coef: NonNegative[Auto[float]] = None
    """the weight of the KL penalty to the model before RL (default: 0, or 0.005 with --discriminability-weight)"""
    ent_coef: NonNegative[float] = 0.004
    """the weight of the entropy bonus"""
    encoder_dropout: bool = False
    """in RL, keep dropout on in the image encoder, to reduce overfitting; the decoder has no dropout in RL"""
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
    """the weight of a reward for captions that let a small retriever pick out the right photo (Luo et al., 2018)"""
    repeat_penalty: NonNegative[float] = 0.0
    """subtracted from the reward for each bigram that a caption repeats"""

    # The supervised phase
    xe_lr: Positive[Auto[float]] = None
    """the peak supervised learning rate (default: 2e-3 for transformer and meshed, else 8e-3)"""
    dropout: BelowOne[float] = 0.2
    """dropout in the supervised phase"""
    label_smoothing: BelowOne[float] = 0.05
    """label smoothing in the supervised loss"""

    # The optimiser
    optimizer: Literal["adam", "rmsprop", "sgd", "adagrad", "adadelta"] = "adam"
    """the optimiser of both phases; the default learning rates suit adam"""
    weight_decay: NonNegative[Auto[float]] = None
    """weight decay: as in AdamW for adam, and an L2 penalty for the others (default: 0.1 for adam, else 0)"""
    max_grad_norm: Positive[float] = 5.0
    """the gradient's norm is clipped to this"""

    # The model
    model: Literal["show_tell", "transformer", "review_net", "fusion", "meshed"] = "show_tell"
    """the captioner; for a pretrained vision-language model, use examples/grpo.py"""
    width: Positive[int] = 160
    """the size of embeddings and hidden states"""
    center_features: bool = False
    """for show_tell: subtract the training images' mean features, so that what sets an image apart stands out"""
    layers: Positive[int] = 2
    """for transformer and meshed: layers in the encoder, and in the decoder"""
    heads: Positive[int] = 4
    """for transformer and meshed: attention heads"""

    # Data and evaluation
    image_encoder: tuple[str, ...] = ("facebook/dinov2-small",)
    """the Hugging Face models that turn photos into features; each gives one source"""
    skip_missing: bool = False
    """leave out images whose photo or features are missing or damaged, instead of stopping"""
    min_count: Positive[Auto[int]] = None
    """a word must occur this often in training to be in the vocabulary (default: 5, or less on small data)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in a caption, its end included (default: 20, or that of --init)"""
    eval_every: Positive[int | None] = None
    """updates between validations, at which the run is also saved (default: an epoch, or several if they are short)"""
    eval_limit: Positive[int | None] = None
    """evaluate only this many images from the start of a split"""
    eval_beam_size: Positive[Auto[int]] = None
    """the beam width in evaluation and prediction (default: 1, which is greedy, or that of --init)"""
    control_beam_size: NonNegative[int] = 5
    """for comparison, also test the model before RL with a beam this wide, if that is above --eval-beam-size"""
    patience: NonNegative[int] = 0
    """end a phase after this many validations without a new best score; 0 turns that off"""
    keep_checkpoints: MayChange[bool] = False
    """also save the weights at every validation, as step_N.pt"""

    # Device and tracking
    cuda: MayChange[bool] = True
    """use a GPU if there is one"""
    torch_deterministic: bool = True
    """on a GPU, use only kernels that give the same result every time; they are slower"""
    bf16: bool = False
    """train in bfloat16; weights, log-probabilities and rewards stay float32"""
    compile: MayChange[bool] = False
    """on a GPU, replay decoding as CUDA graphs, which saves the time of launching its kernels"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "seqrl"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team"""

    # Rarely needed: these reproduce the settings of particular papers
    reward_end_token: bool = True
    """count the end token as a word in the reward; without it, the model learns to end captions mid-sentence"""
    xe_schedule: Literal["linear", "step", "noam"] = "linear"
    """the supervised learning rate's schedule. linear: it warms up, and then falls to 0. step: it is multiplied by 0.8
    every --decay-epochs. noam: it warms up for --warmup-steps, and then falls as 1 / sqrt(update)"""
    decay_epochs: Positive[float] = 3.0
    """for --xe-schedule step: the epochs between two decays"""
    warmup_steps: Positive[int] = 10_000
    """for --xe-schedule noam: the updates until the learning rate peaks"""
    scheduled_sampling: BelowOne[float] = 0.0
    """in supervised training, feed the model its own word with a probability that rises from 0 to this"""
    max_grad_value: Positive[float | None] = None
    """clip each entry of the gradient to plus or minus this, in place of clipping its norm"""
    optimizer_options: tuple[str, ...] = ()
    """more arguments for torch's optimiser, such as betas=0.9,0.999 or decoupled_weight_decay=False"""
    memory_slots: NonNegative[int] = 40
    """for meshed: learned keys and values in each encoder layer"""
    review_steps: Positive[int] = 4
    """for review_net and fusion: review steps; each gives the decoder one summary (thought) vector"""
    fusion_steps: Positive[int] = 4
    """for fusion: steps in which each source is reviewed before the sources are joined"""
    top_words: Positive[int] = 1000
    """for review_net and fusion: how many frequent words the thought vectors learn to predict"""
    top_words_weight: NonNegative[float] = 1.0
    """for review_net and fusion: the weight of the loss on --top-words, in both phases"""


# The model


def choose_model(args: Args) -> tuple[Callable[..., Generator], dict[str, int]]:
    """The captioner's class, and its constructor's sizes. To use your own model, return it here.

    It is built as `Class(vocab_size, feature_widths, dropout, **sizes)`. Name each size after its flag, so that
    --init restores it. A subclass of `Generator` has three methods:
        encode(sources) -> memory. Each source is a pair: features [B, regions, width], and which regions are real
        start(memory, max_length) -> the state before the first word
        step(memory, state, previous tokens [N], position) -> the next token's logits [N, vocab_size], and the new state
    The memory and the state are dicts of tensors, batch first. `start` and `step` work on N = B * K captions, and get
    the memory already repeated to N rows. Special tokens are masked for you.
    """
    sizes = {"width": args.width}
    if args.model == "transformer":
        return Transformer, sizes | {"layers": args.layers, "heads": args.heads}
    if args.model == "meshed":
        return Meshed, sizes | {"layers": args.layers, "heads": args.heads, "memory_slots": args.memory_slots}
    if args.model == "review_net":
        return ReviewNet, sizes | {"review_steps": args.review_steps, "top_words": args.top_words}
    if args.model == "fusion":
        steps = {"fusion_steps": args.fusion_steps, "review_steps": args.review_steps}
        return Fusion, sizes | steps | {"top_words": args.top_words}
    return ShowTell, sizes | {"center_features": args.center_features}


# The reward, the baseline and the loss


def reward_terms(
    args: Args, cider_d: CiderD, retriever: PhotoRetriever | None, batch: Batch, tokens: Tensor
) -> Tensors:
    """Captions [B, K, T] -> their `reward` and its terms, each [B, K]. A caption is its words, then END, then PAD."""
    refs = batch.refs  # unlike `batch.targets`, these are not cut to --max-length, and keep their rare words
    if not args.reward_end_token:
        tokens = without_end(tokens)
        refs = without_end(refs)
    terms = {"cider_d": args.cider_weight * cider_d(tokens, batch.images, refs)}
    if args.bleu_weight:
        terms["bleu"] = args.bleu_weight * coco_bleu(bleu_counts(tokens, refs))[..., 3]
    if retriever:
        terms["discriminability"] = args.discriminability_weight * retriever.log_prob(batch, tokens)
    if args.repeat_penalty:
        terms["repeats"] = -args.repeat_penalty * repeated_ngrams(tokens)
    return summed(**terms)


def subtract_baseline(baseline: str, rewards: Tensor) -> Tensor:
    """Rewards [B, K] -> advantages [B, K]. For the greedy baseline, the greedy caption's reward is one more column."""
    if baseline == "greedy":
        return rewards[:, :-1] - rewards[:, -1:]
    if baseline == "loo":  # leave one out
        differences = rewards[:, :, None] - rewards[:, None]  # [B, K, K]. This way, equal rewards give exactly 0
        return differences.sum(2) / (rewards.shape[1] - 1)
    if baseline == "group":
        std, mean = torch.std_mean(rewards, 1, keepdim=True)
        return (rewards - mean) / (std + 1e-4)
    return rewards


@dataclass
class Rollout:
    tokens: Tensor  # [B, K, T]
    advantages: Tensor  # [B, K]
    old_log_prob: Tensor | None = None  # [B, K, T], under the policy that sampled


def rl_loss(
    args: Args, model: Generator, memory: Tensors, batch: Batch, rollout: Rollout, pre_rl_scored: Scored | None
) -> tuple[Tensor, Tensors]:
    """The loss in the module's docstring, and what to log. `pre_rl_scored` come from the model before RL.

    It is a sum over tokens and a mean over captions. Dividing by the number of sampled tokens would bias it.
    """
    # Score the samples in one pass, with gradients. Each method of `scored` gives [B, K, T], with 0 on padding.
    scored = teacher_force(model, memory, rollout.tokens, args.temperature)
    log_prob = scored.log_prob()
    mask = rollout.tokens != PAD
    if rollout.old_log_prob is None:  # in the first epoch, the policy is still the one that sampled
        rollout.old_log_prob = log_prob.detach()

    # PPO's clipped loss. At ratio 1 its gradient is that of -advantage * log p, the plain policy gradient.
    log_ratio = log_prob - rollout.old_log_prob
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    advantages = rollout.advantages[..., None] * mask
    loss = -torch.minimum(ratio * advantages, clipped * advantages).sum(2).mean()
    log = {
        "losses/policy_loss": loss,
        "losses/entropy": -rollout.old_log_prob.sum() / mask.sum(),  # estimated from the samples
        "losses/approx_kl": (ratio - 1 - log_ratio).sum() / mask.sum(),
        "losses/clipfrac": (ratio != clipped).sum() / mask.sum(),
    }

    if args.ent_coef:
        entropy = scored.entropy().sum(2).mean()
        loss = loss - args.ent_coef * entropy
    if pre_rl_scored:
        kl = scored.kl(pre_rl_scored)
        loss = loss + args.kl_coef * kl.sum(2).mean()
        log["losses/kl_to_start"] = kl.sum() / mask.sum()
    return loss, log


# The updates, one function for each phase. By default there is one micro-batch, which is the whole batch


def rl_update(
    args: Args,
    logger: Logger,
    model: Generator,
    pre_rl_model: Generator | None,
    optimizer: optim.Optimizer,
    whole_batch: Batch,
    reward: Reward,
) -> None:
    """Sample, reward, subtract the baseline, and learn. Later PPO epochs learn from the same samples."""
    rollouts = []
    for epoch in range(args.ppo_epochs):
        for i, batch in enumerate(whole_batch.split(args.micro_batch_size)):
            with torch.no_grad(), keep_rng():  # so that both models get the same dropout mask
                pre_rl_memory = encode(args, pre_rl_model, batch) if pre_rl_model else {}
            memory = encode(args, model, batch)

            if epoch == 0:
                with model.autocast():
                    with_greedy = args.baseline == "greedy"
                    tokens = sample(model, memory, args.samples, args.max_length, args.temperature, with_greedy)
                rewards = reward(batch, tokens)
                advantages = subtract_baseline(args.baseline, rewards["reward"])
                rollouts.append(Rollout(tokens[:, : args.samples], advantages))
                logger.add_samples(batch, tokens, rewards, advantages)

            with model.autocast():
                pre_rl_scored = None
                if pre_rl_model:
                    pre_rl_scored = teacher_force(pre_rl_model, pre_rl_memory, rollouts[i].tokens, args.temperature)
                loss, log = rl_loss(args, model, memory, batch, rollouts[i], pre_rl_scored)
            share = len(batch) / len(whole_batch)
            loss = share * loss + auxiliary_loss(args, logger, memory, batch, whole_batch)
            loss.backward()
            logger.add(log)
        optimizer_step(args, logger, model, optimizer)


def xe_update(
    args: Args, logger: Logger, model: Generator, optimizer: optim.Optimizer, whole_batch: Batch, progress: float
) -> None:
    """Cross-entropy, summed over a reference's tokens and averaged over the references."""
    for batch in whole_batch.split(args.micro_batch_size):
        targets = inputs = batch.targets  # [B, refs, T]
        with model.autocast():
            memory = model.encode(batch.inputs)
            if args.scheduled_sampling:
                inputs = mix_in_samples(model, memory, targets, args.scheduled_sampling * progress)
            scored = teacher_force(model, memory, targets, forbid=False, inputs=inputs)  # references can have UNKNOWN

        nll = -scored.log_prob().sum()
        uniform_nll = -scored.mean_log_prob().sum()
        loss = torch.lerp(nll, uniform_nll, args.label_smoothing) / whole_batch.reference_count
        loss = loss + auxiliary_loss(args, logger, memory, batch, whole_batch)
        loss.backward()

        token_count = ranks.average((targets != PAD).sum())
        logger.add({"losses/xe_loss": nll / token_count, "tokens": token_count})
    optimizer_step(args, logger, model, optimizer)


def encode(args: Args, model: Generator, batch: Batch) -> Tensors:
    """Encode the images once, for both sampling and scoring. So with --encoder-dropout, both use the same mask."""
    with model.autocast():
        memory = model.train(args.encoder_dropout).encode(batch.inputs)
    model.eval()
    return memory


def auxiliary_loss(args: Args, logger: Logger, memory: Tensors, batch: Batch, whole_batch: Batch) -> Tensor | float:
    """--model review_net and fusion also learn to predict which frequent words the references hold, in both phases."""
    if "top_words" not in memory:
        return 0.0
    loss = top_words_loss(memory["top_words"], batch.targets)
    logger.add({"losses/top_words_loss": loss / batch.reference_count})
    return args.top_words_weight * loss / whole_batch.reference_count


def make_optimizer(args: Args, model: Generator) -> optim.Optimizer:
    options = {}
    if args.optimizer == "adam":
        options = {"betas": (0.9, 0.98), "decoupled_weight_decay": True, "fused": True}
    return build_optimizer(args.optimizer, model, args.optimizer_options, weight_decay=args.weight_decay, **options)


def optimizer_step(args: Args, logger: Logger, model: Generator, optimizer: optim.Optimizer) -> None:
    ranks.average_gradients(model)
    max_norm = torch.inf if args.max_grad_value else args.max_grad_norm
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    if args.max_grad_value:
        nn.utils.clip_grad_value_(model.parameters(), args.max_grad_value)
    optimizer.step()
    optimizer.zero_grad()
    logger.add({"charts/grad_norm": grad_norm, "charts/learning_rate": optimizer.param_groups[0]["lr"]})


def xe_lr_factor(args: Args, step: Step) -> float:
    if args.xe_schedule == "step":
        return 0.8 ** (step.number // (args.decay_epochs * step.per_epoch))
    if args.xe_schedule == "noam":
        warm_up = (step.number + 1) / args.warmup_steps
        return min(warm_up, warm_up**-0.5)
    return step.warm_up_and_decay


# The run


def check_flags(args: Args) -> None:
    if not (args.cider_weight or args.bleu_weight or args.discriminability_weight or args.reward_fn):
        raise InputError("--cider-weight 0 leaves no reward. Give another term a weight, or use --reward-fn")
    if args.baseline in ("loo", "group") and args.samples < 2:
        raise InputError(f"--baseline {args.baseline} compares samples, so --samples must be 2 or more")
    if args.ppo_epochs > 1 and args.encoder_dropout:
        raise InputError("--encoder-dropout would give each of the --ppo-epochs another policy. Use one of the two")
    if args.model in ("transformer", "meshed") and args.width % args.heads:
        raise InputError(f"--width {args.width} must be a multiple of --heads {args.heads}")


def fill_in_defaults(args: Args, data: CaptionData) -> None:
    """Set the flags whose defaults depend on the model and the data, unless they were given."""
    if args.model == "transformer":
        fill_in(args, xe_lr=2e-3, lr=2e-4)
    if args.model == "meshed":
        fill_in(args, xe_lr=2e-3, lr=5e-5)
    fill_in(args, xe_lr=8e-3, lr=7e-4, weight_decay=0.1 if args.optimizer == "adam" else 0)
    fill_in(args, xe_epochs=0 if args.init else data.train.enough_epochs(7, updates=300, batch_size=args.batch_size))
    fill_in(args, min_count=data.min_count)

    # The retriever does not see word order. Without a KL penalty, RL would exploit that and merely list nouns.
    fill_in(args, kl_coef=0.005 if args.discriminability_weight and not args.reward_fn else 0.0)


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    run = Run(args, SCRIPT, args.data, predict_only=bool(args.predict))
    args = run.args  # on a resume, flags that you do not give keep their saved values
    if run.finished:
        return run.results
    device = ranks.choose_device(args.cuda, args.torch_deterministic)

    # With --init, the model, its sizes and the decoding settings come from the checkpoint.
    init = run.load_init(args.init, "captioning")
    saved_decoding = Decoding(**init.model["decoding"]) if init else Decoding()
    fill_in(args, max_length=saved_decoding.max_length, eval_beam_size=saved_decoding.eval_beam_size)
    if init:
        inherit(args, init.model["architecture"])
    if init and init.model["image_encoder"]:  # it was trained on photos
        inherit(args, {"image_encoder": tuple(init.model["image_encoder"])})
    decoding = Decoding(args.max_length, args.eval_beam_size, args.image_encoder)
    model_class, sizes = choose_model(args)

    if init and args.predict:
        captioner = Captioner(init, decoding, device, model_class)
        captioner.model.set_speed(args.bf16, args.compile)
        files = captioner.predict(args.predict, args.features, args.fields, args.skip_missing)
        run.save_predictions(files, args.predict[0])
        return None

    # Load the reward and the data.
    check_flags(args)
    own_reward = OwnReward(args.reward_fn) if args.reward_fn else None
    has_rl = bool(args.rl_epochs if args.rl_steps is None else args.rl_steps)
    data = load_captions(
        args.data,
        args.features,
        fields=args.fields,
        image_encoders=args.image_encoder,
        skip_missing=args.skip_missing,
        min_count=args.min_count,
        max_length=args.max_length,
        eval_limit=args.eval_limit,
        device=device,
        start=run.last or init,
        will_train=bool(not init or args.xe_epochs or has_rl),
        reward_reads_columns=bool(own_reward),
    )
    train = data.train
    fill_in_defaults(args, data)
    if own_reward:
        own_reward.try_out(data.valid)  # so that an error in it shows before any training

    # Build the model.
    torch.manual_seed(stable_hash(args.seed))
    model = model_class(len(data.vocabulary), data.feature_widths, args.dropout, **sizes).to(device)
    model.set_speed(args.bf16, args.compile)
    if init:
        restore_generator(init, model)
    elif isinstance(model, ShowTell) and args.center_features:
        model.center_on(train.mean_features())
    optimizer = make_optimizer(args, model)

    # Plan the phases, and start the run. Every checkpoint stores the description, for `common.load` and --init.
    xe = Phase("xe", len(train), args.batch_size, args.xe_epochs, eval_every=args.eval_every)
    rl = Phase("rl", len(train), args.batch_size, args.rl_epochs, args.rl_steps, eval_every=args.eval_every)
    description = data.description | describe_class(model)
    description |= {"architecture": {"model": args.model, **sizes}, "decoding": asdict(decoding)}
    run.watch_reward(own_reward, rl)  # so that a resume in RL refuses a changed --reward-fn
    run.start(description, data.fingerprint)

    # An `Evaluation` has `scores`, a dict to which you may add, and `predictions`, with a dict of `id` and `text` for
    # each image. One of the scores is that of a trivial baseline, which gives every image the same caption.
    constant_caption = best_constant_caption(train)
    retriever = None
    if args.discriminability_weight and train:
        retriever = PhotoRetriever(train, args.seed)
    xe_metric = "cider_d"  # this score picks xe.pt in the supervised phase. Higher is better
    metric = "reward" if own_reward else "cider_d"  # and this one picks best.pt in all later phases

    @cache_by_weights(model)
    def evaluate(split: Split, beam_size: int) -> Evaluation:
        return evaluate_captions(model, split, beam_size, constant_caption, own_reward, retriever)

    def evaluate_held_out(beam_size: int) -> dict[str, Evaluation]:
        return {"valid": evaluate(data.valid, beam_size), "test": evaluate(data.test, beam_size)}

    def validate(phase: Phase) -> None:
        valid = evaluate(data.valid, args.eval_beam_size)
        name = xe_metric if phase is xe else metric
        score = valid.scores[name]
        if phase is xe:  # on a tie, keep the later checkpoint
            is_best = run.save_if_best("xe.pt", score, valid, ties_win=True, copy_to="best.pt", generator=model)
        else:
            is_best = run.save_if_best("best.pt", score, valid, generator=model)
        run.logger.validation(phase, valid, name, is_best)
        if args.keep_checkpoints:
            run.save(f"step_{run.state.global_step}.pt", valid, generator=model)
        if 0 < args.patience <= run.state.validations_since_best:
            run.end_phase(f"after {args.patience} validations without a new best")

    # The starting weights become xe.pt if they come from --init, or if there will be no supervised update.
    if (init or not xe.total) and not run.has_begun(xe):
        validate(xe)

    # Phase 1: imitate the references. `run.steps` yields and seeds the updates. It saves the model and the optimiser,
    # and restores them on a resume. A resumed run goes through `main` from the top, and finished loops are empty.
    model.train()
    for step in run.steps(xe, generator=model, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = args.xe_lr * xe_lr_factor(args, step)
        batch = train.batch(step.index(), upcoming=step.index(ahead=1))
        xe_update(args, run.logger, model, optimizer, batch, step.progress)
        if step.validation_due:
            validate(xe)

    # RL starts from xe.pt, and has to beat it to become best.pt. For comparison, xe.pt is also tested with beam search.
    run.load("xe.pt", generator=model)
    before = evaluate_held_out(args.eval_beam_size)
    control = evaluate_held_out(args.control_beam_size) if args.control_beam_size > args.eval_beam_size else None
    if not run.has_begun(rl):
        run.reset_best("best.pt", before["valid"].scores[metric], before["valid"], generator=model)

    # Phase 2: RL. Dropout is off, so the model that scores a caption is the one that sampled it.
    model.eval()
    pre_rl_model = frozen_copy(model) if args.kl_coef else None
    reward = own_reward or partial(reward_terms, args, training_cider_d(train, args.reward_end_token), retriever)
    optimizer = make_optimizer(args, model)
    for step in run.steps(rl, generator=model, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - step.progress) if args.anneal_lr else args.lr
        batch = train.batch(step.index(), upcoming=step.index(ahead=1))
        rl_update(args, run.logger, model, pre_rl_model, optimizer, batch, reward)
        if step.validation_due:
            validate(rl)

    # Test the last weights, and then those of best.pt.
    last = evaluate_held_out(args.eval_beam_size)
    best_step = run.load("best.pt", generator=model)
    best = evaluate_held_out(args.eval_beam_size)
    report = Report(metric, before, best, last, run.updates_of(rl), best_step, control, constant_metric="cider_d")
    return run.finish(report, coco_results(best["test"].predictions))


if __name__ == "__main__":
    launch(main, Args)
