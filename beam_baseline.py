# Docs and results: docs/beam_baseline.md
"""RL on the results of beam search, with their mean reward as the baseline (Cornia et al., 2020).

After a supervised phase, find each image's K likeliest captions y by beam search and minimise
    -(reward(y) - mean reward of the K) * log p(y).
The captions are not samples, so this is a biased estimate of the policy gradient.
Departures from the paper: the end token counts in the reward, dropout is off in RL, and log p is not divided by
the length limit, which is only a constant factor.

    python beam_baseline.py
"""

import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
import tyro
from torch import Tensor, optim

from common import ranks
from common.captions.build import build_captioner, choose_architecture
from common.captions.data import Batch, Split, load_captions
from common.captions.evaluation import Reward, evaluate, on_captions, predict, write_coco_results
from common.checkpoint import Checkpoint
from common.cli import check_numbers, launch, refuse_idle
from common.data.splits import Batches
from common.decoding import beam_search, mix_in_samples
from common.errors import InputError
from common.metrics.bleu import bleu_counts, coco_bleu
from common.metrics.cider import CiderD
from common.models.generator import Generator, Tensors
from common.models.speedups import speed_up
from common.padding import FIRST_WORD, PAD, without_end
from common.report import Evaluation
from common.run import Run
from common.scoring import teacher_force


@dataclass
class Args:
    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = 1
    """seeds the weights, the batch order and the samples"""
    torch_deterministic: bool = True
    """sets `torch.backends.cudnn.deterministic`"""
    cuda: bool = True
    """use a GPU if there is one"""
    bf16: bool = False
    """run the generator in bfloat16; weights, log-probabilities and rewards stay float32"""
    compile: bool = False
    """compile the generator's one-token step, on a GPU with CUDA graphs"""
    track: bool = False
    """mirror the run to Weights & Biases"""
    wandb_project_name: str = "seqrl"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team"""
    run_dir: str | None = None
    """the run's folder; the same command with the same folder resumes (default: a new one under runs/)"""
    init: str | None = None
    """a checkpoint to start from; it brings the vocabulary and architecture"""
    predict: tuple[str, ...] = ()
    """with --init: caption these photos or features, and do not train"""
    keep_checkpoints: bool = False
    """also keep the weights of every validation"""

    data: str | None = None
    """a caption file or folder (default: a generated toy task)"""
    features: tuple[str, ...] = ()
    """one or more sources: a file or folder of features, or a folder of photos"""
    image_encoder: tuple[str, ...] = ("facebook/dinov2-small",)
    """the Hugging Face models that encode a folder of photos; each gives one source"""
    skip_missing: bool = False
    """leave out images whose photo or features are missing or damaged, instead of stopping"""
    min_count: int = 5
    """rarer training words are unknown"""
    max_length: int = 20
    """the most tokens in a caption, its end included"""
    eval_every: int | None = None
    """updates between validations, each of which also saves (default: one epoch)"""
    eval_limit: int | None = None
    """evaluate only the first so many images of a split"""
    eval_beam_size: int = 1
    """the beam width in evaluation and prediction; 1 is greedy"""
    patience: int = 0
    """end a phase after so many validations without a new best; 0 never does"""

    model: Literal["show_tell", "transformer", "review_net", "fusion", "meshed"] = "show_tell"
    """the captioner"""
    width: int = 160
    """the size of embeddings and hidden states"""
    layers: int = 2
    """transformer, meshed: layers in the encoder, and in the decoder"""
    heads: int = 4
    """transformer, meshed: attention heads"""
    memory_slots: int = 40
    """meshed: learned keys and values in each encoder layer"""
    review_steps: int = 4
    """review_net, fusion: thought vectors that the decoder attends to"""
    fusion_steps: int = 4
    """fusion: steps of stage I"""
    top_words: int = 1000
    """review_net, fusion: how many frequent words the thought vectors learn to predict"""
    top_words_weight: float = 1.0
    """review_net, fusion: the weight of that loss, in both phases"""

    batch_size: int = 32
    """images in an update"""
    weight_decay: float = 0.1
    """AdamW's weight decay"""
    max_grad_norm: float = 5.0
    """the gradient's norm is clipped to this"""
    xe_epochs: float | None = None
    """supervised epochs (default: 7, or 0 with --init)"""
    xe_lr: float | None = None
    """the supervised rate, between a warm-up and a linear decay (default: LSTMs 8e-3, transformers 2e-3)"""
    dropout: float = 0.2
    """dropout in the supervised phase"""
    label_smoothing: float = 0.05
    """the share of each target that is spread over the vocabulary"""
    scheduled_sampling: float = 0.0
    """the chance of reading its own word instead of the reference's rises from 0 to this"""

    rl_epochs: float = 2.0
    """RL epochs"""
    lr: Annotated[float | None, tyro.conf.arg(aliases=["--learning-rate"])] = None
    """the RL phase's learning rate (default: LSTMs 5e-4, transformer 2e-4, meshed 5e-5)"""
    anneal_lr: bool = True
    """decay that rate linearly to 0"""
    reward_fn: str | None = None
    """FILE.py:FUNCTION, your own reward in place of the built-in: function(texts, examples) -> a number for each"""
    cider_weight: float = 1.0
    """the weight of CIDEr-D (0 to 10) in the reward"""
    bleu_weight: float = 0.0
    """the weight of sentence BLEU-4 (0 to 1) in the reward"""
    reward_end_token: bool = True
    """count the end token as a word in the reward; without it, captions learn to stop on "with a" """
    beam_size: int = 5
    """the beam width in training"""
    ema_decay: float = 0.0
    """evaluate and save a moving average of the weights in RL, which keeps this share at each update; 0 is off"""


def _check(args: Args) -> None:
    positive = """min_count max_length eval_every eval_limit eval_beam_size width layers heads review_steps fusion_steps
        top_words batch_size max_grad_norm xe_lr lr"""
    check_numbers(args, positive, below_one="dropout label_smoothing scheduled_sampling ema_decay")
    if args.reward_fn:
        refuse_idle(args, "cider_weight bleu_weight reward_end_token", "beside --reward-fn")
    if args.cider_weight == args.bleu_weight == 0:
        raise InputError("--cider-weight and --bleu-weight are both 0, so there is no reward. Raise one")
    if args.beam_size < 2:
        raise InputError("--beam-size must be 2 or more: a lone caption equals its baseline, and teaches nothing")


def _optimizer(args: Args, model: Generator) -> optim.Optimizer:
    """Its learning rate is set at every step."""
    return optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=args.weight_decay, fused=True)


def _descend(args: Args, model: Generator, optimizer: optim.Optimizer, loss: Tensor) -> Tensor:
    """One optimiser step. Returns the gradient's norm before clipping."""
    optimizer.zero_grad()
    loss.backward()
    ranks.average_gradients(model)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
    optimizer.step()
    return norm


def _top_words_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """Of the C most frequent words, those in a reference should outscore the others by 1. scores [B, heads, C]"""
    top = torch.arange(scores.shape[2], device=scores.device) + FIRST_WORD  # ids go by frequency
    present = (targets[..., None] == top).any(2)  # [B, refs, C]
    is_real, words = present.float().topk(min(targets.shape[2], len(top)))  # [B, refs, P]: those words, then fillers
    scores = scores.transpose(0, 1)[:, :, None].expand(-1, *present.shape)  # [heads, B, refs, C]
    wanted = scores.gather(3, words.expand(len(scores), -1, -1, -1))  # [heads, B, refs, P]
    hinges = (scores.masked_fill(present, -torch.inf)[..., None, :] + (1 - wanted[..., None])).relu_().mean(4)
    return (hinges.mean(0) * is_real).sum() / ranks.average((targets[..., 0] != PAD).sum())


def _supervised_update(
    args: Args, model: Generator, optimizer: optim.Optimizer, batch: Batch, progress: float
) -> Tensors:
    memory, targets, inputs = model.encode(batch.features), batch.targets, None  # targets [B, refs, T]
    if args.scheduled_sampling:
        inputs = mix_in_samples(model, memory, targets, args.scheduled_sampling * progress)
    scored = teacher_force(model, memory, targets, forbid=False, inputs=inputs)
    nll, count = -scored.log_prob().sum(), ranks.average((targets != PAD).sum())
    smoothed = (1 - args.label_smoothing) * nll - args.label_smoothing * scored.mean_log_prob().sum()
    loss, log = smoothed / ranks.average((targets[..., 0] != PAD).sum()), {"losses/xe_loss": nll / count}
    if "top_words" in memory:  # review_net and fusion
        log["losses/top_words_loss"] = _top_words_loss(memory["top_words"], targets)
        loss = loss + args.top_words_weight * log["losses/top_words_loss"]
    return log | {"charts/grad_norm": _descend(args, model, optimizer, loss), "tokens": count}


def _reward(args: Args, cider_d: CiderD, batch: Batch, tokens: Tensor) -> Tensor:
    """tokens [B, K, T] -> rewards [B, K]"""
    tokens, refs = (x if args.reward_end_token else without_end(x) for x in (tokens, batch.refs))
    reward = args.cider_weight * cider_d(tokens, batch.images)
    if args.bleu_weight:
        reward += args.bleu_weight * coco_bleu(bleu_counts(tokens, refs))[..., 3]
    return reward


def _rl_update(args: Args, model: Generator, optimizer: optim.Optimizer, batch: Batch, reward: Reward) -> Tensors:
    # Search and reward, without gradients.
    memory = model.encode(batch.features)
    tokens = beam_search(model, memory, args.beam_size, args.max_length)  # [B, K, T]
    rewards = reward(batch, tokens)
    advantages = rewards - rewards.mean(1, keepdim=True)

    # Score the beam in one pass, and learn.
    count = (tokens != PAD).sum()
    log = {"charts/episodic_return": rewards.mean(), "charts/episodic_length": count / rewards.numel()}
    log_prob = teacher_force(model, memory, tokens).log_prob().sum(2)  # [B, K]
    loss = log["losses/policy_loss"] = -(advantages * log_prob).mean()
    if "top_words" in memory:
        log["losses/top_words_loss"] = _top_words_loss(memory["top_words"], batch.targets)
        loss = loss + args.top_words_weight * log["losses/top_words_loss"]
    log["charts/grad_norm"] = _descend(args, model, optimizer, loss)

    return log | {
        "charts/abs_advantage": advantages.abs().mean(),
        "charts/beam_probability": log_prob.exp().sum(1).mean(),
        "tokens": count,
    }


@torch.no_grad()
def _update_average(average: Generator, model: Generator, decay: float) -> None:
    for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
        mean.lerp_(weight, 1 - decay)


def main(args: Args) -> None:
    # Plumbing: check the flags, load the data, build the model, open the run folder.
    _check(args)
    run = Run(args, Path(__file__).stem, metric="cider_d")
    if run.finished:
        return
    init = Checkpoint.load(Path(args.init), "--init", task="captioning") if args.init else None
    if args.predict:
        return predict(args, init, run.device, run.dir)
    architecture = choose_architecture(args, init)
    xe_lr, rl_lr = {"transformer": (2e-3, 2e-4), "meshed": (2e-3, 5e-5)}.get(architecture["model"], (8e-3, 5e-4))
    data = load_captions(args, init, run.device)
    if args.beam_size > len(data.vocabulary.words):
        raise InputError(f"--beam-size {args.beam_size} must not exceed the {len(data.vocabulary.words)} known words")
    description = data.description | {"architecture": architecture}
    model = build_captioner(description, args.dropout, init).to(run.device)
    speed_up(args, model)

    def score(model: Generator, split: Split) -> Evaluation:
        return run.rewarded(evaluate(model, split, data.vocabulary, args.eval_beam_size), split.examples)

    run.open(description, data.fingerprint)
    run.validate_start(lambda: score(model, data.valid), "xe", generator=model)

    # Algorithm, phase 1: imitate the references.
    epochs = args.xe_epochs if args.xe_epochs is not None else 0 if init else 7
    batches = Batches(len(data.train), args.batch_size, epochs, args.seed, "xe")
    optimizer = _optimizer(args, model)
    for step in run.steps("xe", batches, generator=model, optimizer=optimizer):
        progress, warm_up = step / batches.updates, (step + 1) / (0.05 * batches.updates)
        lr = optimizer.param_groups[0]["lr"] = (args.xe_lr or xe_lr) * min(warm_up, 1 - progress)
        log = _supervised_update(args, model, optimizer, data.train.batch(batches[step], batches[step + 1]), progress)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            run.validate(score(model, data.valid), generator=model)
    run.load("xe.pt", generator=model)
    before = {"valid": score(model, data.valid), "test": score(model, data.test)}
    run.validate_start(lambda: before["valid"], "best", generator=model)

    # Algorithm, phase 2: raise the reward. Without dropout, the model that is scored is the one that searched.
    model.eval()
    average = copy.deepcopy(model) if args.ema_decay else model
    cider_d = CiderD(data.train.refs if args.reward_end_token else without_end(data.train.refs), run.device)
    reward = on_captions(run.own_reward, data) if run.own_reward else partial(_reward, args, cider_d)
    batches = Batches(len(data.train), args.batch_size, args.rl_epochs, args.seed, "rl")
    optimizer = _optimizer(args, model)
    for step in run.steps("rl", batches, generator=model, average=average, optimizer=optimizer):
        lr = optimizer.param_groups[0]["lr"] = (args.lr or rl_lr) * (
            1 - step / batches.updates if args.anneal_lr else 1
        )
        log = _rl_update(args, model, optimizer, data.train.batch(batches[step], batches[step + 1]), reward)
        if args.ema_decay:
            _update_average(average, model, args.ema_decay)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            run.validate(score(average, data.valid), generator=average)

    run.load("best.pt", generator=model)
    after = {"valid": score(model, data.valid), "test": score(model, data.test)}
    write_coco_results(run.dir, after["test"].predictions)
    run.finish(before, after)


if __name__ == "__main__":
    launch(main, Args)
