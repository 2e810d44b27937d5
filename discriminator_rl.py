# Docs and results: docs/discriminator_rl.md
"""Question generation from three learned rewards: fluency, relevance and answerability (Xie et al., 2020).

Train or load three discriminators, and freeze them. After a supervised phase, sample K questions y for each passage
and minimise
    -(reward(y) - baseline) * log p(y) + nll_weight * the supervised loss + kl_coef * KL(p || p before RL),
where the reward is a weighted sum of three terms, minus penalties for repeating and for never ending:
    fluency:       minus the log of a language model's perplexity;
    relevance:     from a classifier's probability that this is a real question on the passage;
    answerability: from the probability that a reader, a question-answering model, gives to the real answer.
The paper calls the terms' weights gamma. They are no discounts.
Departures from the paper, whose rewards all have cheap exploits: the generator is shown the answer and the reader must
find it; fluency takes the log; the classifier learns to reject copied spans and clozes; and the other samples are the
baseline.

    python discriminator_rl.py

Shapes: B passages, K questions for each, T tokens in a question, S in what the generator reads. "xe" is the supervised
phase, after its cross-entropy loss.
`memory` is what the encoder makes of the input, a dict of tensors. `ranks` are the processes under torchrun.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim

from common import ranks
from common.cli import (
    AtMostOne,
    Auto,
    BelowOne,
    Epochs,
    InputError,
    LearningRate,
    NonNegative,
    Positive,
    RewardFn,
    build_optimizer,
    fill_in,
    launch,
)
from common.decoding import sample
from common.files import write_json
from common.metrics.bleu import bleu_counts, sentence_bleu
from common.metrics.ngrams import repeated_ngrams
from common.models.generator import Generator, Tensors, frozen_copy
from common.padding import END, PAD, without_end
from common.questions.audit import audit, joined, quality, with_false_questions
from common.questions.discriminators import best_span, span_log_prob
from common.questions.pointer import PointerGenerator
from common.questions.task import Asking, Batch, load_questions
from common.rewards import Reward
from common.run import Logger, Results, Run, Step
from common.scoring import teacher_force
from common.task import predict

SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__
_GENERATOR_CLASS = PointerGenerator  # a copy can name its own subclass here
NEGATIVES = ("mismatched", "outside_entity", "inside_entity", "copied", "cloze")  # the classifier's false questions


# Plain types work too. Positive[...] and its like check a range, and Auto[...] is None until a default is filled in.
@dataclass
class Args:
    exp_name: str = SCRIPT
    """the name of this experiment"""
    seed: int = 1
    """seeds the weights, the batch order and the samples"""

    # The usual flags
    data: str | None = None
    """a file or folder of passages, answers and questions; without it, a generated toy task"""
    fields: tuple[str, ...] = ()
    """which column holds what, as NAME=COLUMN, such as context=article; dots reach into nested fields (docs/data.md)"""
    run_dir: str | None = None
    """the run's folder, or else a new one under runs/; a run that it holds is resumed"""
    init: str | None = None
    """a checkpoint to start from; the phases whose networks it holds are skipped, unless their epochs are given"""
    predict: str | None = None
    """with --init: write a question for each passage in this file, and do not train"""
    reward_fn: RewardFn = None
    """your own reward in place of the built-in: function(texts, examples) -> a number for each text"""
    xe_epochs: Epochs[Auto[float]] = None
    """supervised epochs (default: 8, more on small data, or 0 with --init)"""
    rl_epochs: Epochs[float] = 0.5
    """RL epochs"""
    rl_steps: NonNegative[int | None] = None
    """RL updates, in place of --rl-epochs"""
    lr: LearningRate[Auto[float]] = None
    """the peak learning rate in RL (default: 5e-4; with --model 1e-4, with LoRA 7e-4)"""
    batch_size: Positive[int] = 32
    """passages in an update"""
    micro_batch_size: Positive[int | None] = None
    """accumulate an update's gradient over this many passages at a time, to save memory"""

    # RL
    samples: Positive[int] = 4
    """questions sampled for each passage"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this in RL, both to sample and to score the samples"""
    baseline: Literal["loo", "group", "none"] = "loo"
    """loo: the other samples' mean reward; group: standardise over the samples (GRPO); none: as in the paper"""
    kl_coef: NonNegative[float] = 0.0
    """the weight of the KL penalty to the model before RL"""
    nll_weight: NonNegative[float] = 0.2
    """the weight in RL of the supervised loss, which includes the coverage loss"""

    # The built-in reward
    fluency_gamma: NonNegative[float] = 0.1
    """the weight of the fluency term; with 0, its discriminator is neither trained nor loaded"""
    relevance_gamma: NonNegative[float] = 1.5
    """the weight of the relevance term; with 0, its discriminator is neither trained nor loaded"""
    answerability_gamma: NonNegative[float] = 3.0
    """the weight of the answerability term; with 0, its discriminator is neither trained nor loaded"""
    repeat_penalty: NonNegative[float] = 0.5
    """the cost of each pair of words that the question has already used"""
    truncation_penalty: NonNegative[float] = 1.0
    """the cost of reaching --max-length without an end"""
    copy_penalty: NonNegative[float] = 0.5
    """this times the share of the question's words that are in the window is taken off; a reader pays for copying"""
    bleu_weight: NonNegative[float] = 0.0
    """this times sentence BLEU (0 to 1) against the real question is added"""

    # The discriminators
    fluency_model: str | None = None
    """a Hugging Face language model, such as distilbert/distilgpt2, in place of training a small one"""
    relevance_model: str | None = None
    """a Hugging Face classifier, such as cross-encoder/ms-marco-MiniLM-L6-v2, in place of a small one"""
    answerability_model: str | None = None
    """a Hugging Face reader, such as distilbert/distilbert-base-cased-distilled-squad, in place of a small one"""
    discriminator_device: str | None = None
    """where pretrained discriminators run, such as cpu or cuda:1; without it, beside the generator"""
    chunk_size: Positive[int] = 16
    """the texts that pretrained discriminators read at once"""
    discriminator_width: Positive[int] = 96
    """the size of the small discriminators' hidden states"""
    discriminator_lr: Positive[float] = 5e-3
    """the small discriminators' peak learning rate"""
    fluency_epochs: Epochs[Auto[float]] = None
    """epochs for the small language model (default: 4, more on small data, or 0 if --init holds one)"""
    relevance_epochs: Epochs[Auto[float]] = None
    """epochs for the small relevance classifier (default: 2, more on small data, or 0 if --init holds one)"""
    answerability_epochs: Epochs[Auto[float]] = None
    """epochs for the small reader (default: 5, more on small data, or 0 if --init holds one)"""

    # The supervised phase
    xe_lr: Positive[Auto[float]] = None
    """the peak supervised learning rate (default: 3e-3; with --model 3e-4, with LoRA 1e-3)"""
    dropout: BelowOne[float] = 0.2
    """dropout in the supervised loss and in the discriminators' training; source words are hidden at half this rate"""
    coverage_weight: NonNegative[float] = 0.1
    """the weight of the coverage loss, which penalises attending to the same words again"""

    # The optimiser
    max_grad_norm: Positive[float] = 5.0
    """the gradient's norm is clipped to this"""
    anneal_lr: bool = True
    """in each phase, warm the learning rate up and then decay it linearly to 0"""

    # The model
    model: str | None = None
    """a Hugging Face encoder-decoder or decoder-only model, by name or folder, in place of the small generator"""
    lora_rank: NonNegative[int] = 0
    """train only LoRA adapters of this rank in --model; 0 trains every weight"""
    prompt: str = "Ask a question whose answer is {answer}: {marked}"
    """what --model reads; {context} is the window, and {marked} the same with asterisks around the answer"""
    template_options: tuple[str, ...] = ()
    """what --model's chat template is given, such as enable_thinking=False"""
    languages: tuple[str, ...] = ()
    """for a multilingual --model such as M2M100, NLLB or mBART-50: its codes for the input's and output's language"""
    width: Positive[int] = 192
    """the size of the small generator's hidden states"""
    embed_width: Positive[int] = 128
    """the size of the small generator's word vectors"""
    answer: Literal["sep", "enc", "none"] = "sep"
    """sep: it reads the answer after the passage; enc: its decoder starts from the answer's words; none: no answer"""

    # Data and evaluation
    tokenized: Literal["auto", "yes", "no"] = "auto"
    """whether spaces already separate the tokens; auto looks at the punctuation"""
    vocab_size: Positive[int] = 2000
    """the most words that the networks know; the generator can still copy any other"""
    min_count: Positive[Auto[int]] = None
    """a known word is in at least this many training passages or their questions (default: 3, less on small data)"""
    window: Positive[Auto[int]] = None
    """the tokens that the generator reads (default: 40 around the answer, or with --answer none the first 256)"""
    passage_length: Positive[Auto[int]] = None
    """the tokens around the answer that the discriminators read (default: 100, or that of --init)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in a question, its end included (default: 30, with --model twice the longest, or --init's)"""
    eval_every: Positive[int | None] = None
    """updates between validations, each of which also saves; without it, an epoch, or up to 25 on small data"""
    eval_limit: Positive[int | None] = None
    """evaluate only this many examples from the start of a split"""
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

    # A paper's rarely used settings
    nll_every: Positive[int] = 1
    """add the supervised loss every this many RL updates"""
    nll_below: float | None = None
    """also add the supervised loss whenever the policy loss is below this, as the original code does"""
    sign_balancing: bool = False
    """give the negative advantages at most a third of the weight, as the original code does"""
    length_norm: bool = False
    """divide each sample's log-probability by its length, as the paper does; it biases the gradient"""
    curriculum_epochs: NonNegative[int] = 0
    """for this many supervised epochs, go from the shortest source to the longest"""
    rl_curriculum_epochs: NonNegative[int] = 0
    """for this many RL epochs, go from the shortest source to the longest"""
    selection: Literal["penalty", "ratio"] = "penalty"
    """what picks best.pt. penalty: reward - weight * ln(perplexity); ratio: share of positive rewards / perplexity"""
    perplexity_weight: NonNegative[float] = 0.5
    """the weight in --selection penalty"""
    fluency_alpha: Positive[float] = 10.0
    """the perplexity whose fluency term is 0. The alphas only shift the reward, which a baseline undoes"""
    relevance_alpha: Positive[float] = 0.5
    """the relevance term is ln(alpha / (1 - p + epsilon)), where p is the classifier's probability"""
    answerability_alpha: Positive[float] = 0.5
    """the answerability term is ln(alpha / (1 - p + epsilon)), where p is the reader's confidence"""
    epsilon: Positive[float] = 0.1
    """keeps the relevance and answerability terms finite as p nears 1"""
    log_perplexity: bool = True
    """the fluency term is ln(alpha / perplexity), and not the paper's alpha - perplexity"""
    span: Literal["gold", "best"] = "gold"
    """gold: the reader's confidence in the real answer; best: in its own best answer, as in the paper"""
    optimizer_options: tuple[str, ...] = ()
    """settings of torch's AdamW for the generator, such as betas=0.9,0.999 weight_decay=0"""
    plateau_decay: Positive[AtMostOne[float]] = 1.0
    """multiply the generator's learning rate by this at each plateau"""
    plateau_patience: Positive[int] = 3
    """a plateau is this many validations without a new best"""
    min_lr: NonNegative[float] = 1e-6
    """plateaus do not lower the learning rate below this"""
    position_feature: bool = True
    """the small generator sees each word's distance from the answer, unless --answer is none"""
    case_feature: bool = True
    """the small generator sees whether a word is capitalised, a number or a sign"""
    tag_feature: bool = False
    """the small generator sees the data's "tags", one for each word of the context"""
    copy: bool = True
    """the small generator can copy words from the passage, also those outside its vocabulary"""
    coverage: bool = True
    """the small generator's attention sees how much each word has been attended to"""


# The reward, the baseline and the losses


@torch.no_grad()
def learned_reward(args: Args, discriminators: dict[str, Any], batch: Batch, tokens: Tensor) -> Tensors:
    """Samples [B, K, T] -> their `reward`, and each discriminator's score, [B, K]."""
    # The generator writes subwords, or places to copy from. The discriminators read word ids, then END, then PAD.
    batch, questions = batch.in_words(tokens)
    truncated = (questions != END).all(2)
    copied, words = batch.count_copied(questions)
    copy_rate = copied / words.clamp(min=1)
    reward = -args.repeat_penalty * repeated_ngrams(questions) - args.truncation_penalty * truncated
    reward = reward - args.copy_penalty * copy_rate
    if args.bleu_weight:
        counts = bleu_counts(without_end(questions), without_end(batch.question))
        reward += args.bleu_weight * sentence_bleu(counts)

    scores = {}
    if "fluency" in discriminators:
        log_perplexity = discriminators["fluency"](batch, questions)
        if args.log_perplexity:
            reward += args.fluency_gamma * (math.log(args.fluency_alpha) - log_perplexity)
        else:
            reward += args.fluency_gamma * (args.fluency_alpha - log_perplexity.exp())
        scores["fluency"] = -log_perplexity

    if "relevance" in discriminators:
        p = discriminators["relevance"](batch, questions).sigmoid()
        reward += args.relevance_gamma * (args.relevance_alpha / (1 - p + args.epsilon)).log()
        scores["relevance"] = p

    if "answerability" in discriminators:
        log_probs, span = discriminators["answerability"](batch, questions)
        if args.span == "best":
            span = best_span(log_probs)
        p = span_log_prob(log_probs, span).exp()
        reward += args.answerability_gamma * (args.answerability_alpha / (1 - p + args.epsilon)).log()
        scores["answerability"] = p
    return {"reward": reward} | scores


def subtract_baseline(args: Args, rewards: Tensor) -> Tensor:
    """The whole batch's rewards [B, K] -> advantages [B, K]."""
    advantages = rewards
    if args.baseline == "loo":  # leave one out
        leads = rewards[:, :, None] - rewards[:, None]  # [B, K, K]. As differences, equal rewards give exactly 0
        advantages = leads.sum(2) / (rewards.shape[1] - 1)
    if args.baseline == "group":
        std, mean = torch.std_mean(rewards, 1, keepdim=True)
        advantages = (rewards - mean) / (std + 1e-4)
    if args.sign_balancing:  # the negative ones weigh their share of the batch, but at most a third
        negative_share = ranks.average((advantages <= 0).float().mean())
        negative_weight = negative_share.clamp(max=1 / 3)
        advantages = advantages * torch.where(advantages > 0, 1 - negative_weight, negative_weight)
    return advantages


def rl_loss(
    args: Args,
    model: Generator,
    start_model: Generator | None,
    memory: Tensors,
    batch: Batch,
    tokens: Tensor,
    advantages: Tensor,
) -> tuple[Tensor, Tensors]:
    """The policy gradient's loss and the KL penalty, as means over the sampled questions, and what to log."""
    lengths = (tokens != PAD).sum(2)  # [B, K]
    if args.length_norm:
        advantages = advantages / lengths

    # Score the samples in one pass, with gradients. Each method of `scored` gives [B, K, T], with 0 on padding.
    scored = teacher_force(model, memory, tokens, args.temperature)
    log_prob = scored.log_prob().sum(2)
    loss = -(advantages * log_prob).mean()
    log = {"losses/policy_loss": loss, "losses/entropy": -log_prob.sum() / lengths.sum()}
    if start_model:
        start_memory = start_model.encode(batch.inputs)
        kl = scored.kl(teacher_force(start_model, start_memory, tokens, args.temperature))
        loss = loss + args.kl_coef * kl.sum(2).mean()
        log["losses/kl_to_start"] = kl.sum() / lengths.sum()
    return loss, log


def xe_loss(args: Args, model: Generator, batch: Batch) -> tuple[Tensor, Tensors]:
    """Summed over the real questions' tokens, and what to log."""
    with model.autocast():
        memory = model.encode(batch.inputs)
        scored = teacher_force(model, memory, batch.targets, forbid=False, outputs_of=model.outputs)
    token_count = (batch.targets != PAD).sum()
    loss = -scored.log_prob().sum()
    log = {"losses/xe_loss": loss / token_count, "tokens": token_count}

    # The coverage loss is the overlap of each step's attention with the mean of the earlier steps'.
    if args.coverage and not args.model:
        attention = scored.output("attention")  # [B, 1, T, S]
        earlier_steps = torch.arange(attention.shape[2], device=attention.device).clamp(min=1)
        earlier_mean = (attention.cumsum(2) - attention) / earlier_steps[:, None]
        coverage = torch.minimum(attention, earlier_mean).sum()
        loss = loss + args.coverage_weight * coverage
        log["losses/coverage_loss"] = coverage / token_count
    return loss, log


def discriminator_loss(name: str, network: nn.Module, batch: Batch, questions: Tensor) -> Tensor:
    """Summed over the questions [B, K, T]. A passage's first question is real, and any others are false."""
    scores = network(batch, questions)
    if name == "fluency":
        return scores.sum()
    if name == "answerability":
        log_probs, span = scores
        lacks_answer = span[..., 0] < 0
        return -span_log_prob(log_probs, span).masked_fill(lacks_answer, 0).sum()

    # The focal loss: cross-entropy that weighs easy questions less.
    is_real = torch.arange(questions.shape[1], device=questions.device) == 0  # [K]
    exists = questions[..., 0] != PAD  # not every passage allows every kind of false question
    log_p = nn.functional.logsigmoid(torch.where(is_real, scores, -scores))  # of the right class
    class_weight = torch.where(is_real, 1.0, 0.6)  # the false ones are several times as many
    difficulty = (1 - log_p.exp()) ** 2
    return -(class_weight * difficulty * log_p * exists).sum()


# One update of each phase. By default there is one micro-batch, which is the whole batch


def rl_update(
    args: Args,
    logger: Logger,
    model: Generator,
    start_model: Generator | None,
    optimizer: optim.Optimizer,
    whole_batch: Batch,
    reward: Reward,
    with_nll: bool,
) -> None:
    """Sample, reward, subtract the baseline, and learn. Sign balancing needs all rewards before any loss."""
    batches = whole_batch.split(args.micro_batch_size)
    is_whole = len(batches) == 1  # then the loss reuses the encoder's graph. Otherwise that would take too much memory
    model.eval()  # no dropout, so the model that scores a question is the one that sampled it
    samples = []
    parts = []
    for batch in batches:
        with model.autocast(), torch.set_grad_enabled(is_whole):
            memory = model.encode(batch.inputs)
            tokens = sample(model, memory, args.samples, args.max_length, args.temperature)
        samples.append(tokens)
        parts.append(reward(batch, tokens))

    rewards = joined(parts)
    all_advantages = subtract_baseline(args, rewards["reward"])
    logger.add_samples(whole_batch, torch.cat(samples), rewards, all_advantages)

    policy_loss: Any = 0
    for batch, tokens, advantages in zip(batches, samples, all_advantages.split(len(batches[0])), strict=True):
        with model.autocast():
            if not is_whole:
                memory = model.encode(batch.inputs)
            loss, log = rl_loss(args, model, start_model, memory, batch, tokens, advantages)
        share = len(batch) / len(whole_batch)
        (share * loss).backward()
        policy_loss += share * log.pop("losses/policy_loss").detach()
        logger.add(log)
    logger.add({"losses/policy_loss": policy_loss})

    # The supervised loss keeps the questions near real ones. A very negative policy loss can call it in.
    if with_nll or (args.nll_below is not None and ranks.average(policy_loss) < args.nll_below):
        xe_backward(args, Logger(), model, whole_batch, args.nll_weight)
    optimizer_step(args, logger, model, optimizer)


def xe_backward(args: Args, logger: Logger, model: Generator, whole_batch: Batch, weight: float = 1.0) -> None:
    """Add the gradient of the supervised loss, as a mean over the passages, and with dropout."""
    model.train()
    for batch in whole_batch.split(args.micro_batch_size):
        loss, log = xe_loss(args, model, batch)
        (weight * loss / len(whole_batch)).backward()
        logger.add(log)


def discriminator_backward(
    args: Args, logger: Logger, name: str, network: nn.Module, whole_batch: Batch, all_questions: Tensor
) -> None:
    """Add the gradient of a discriminator's loss, as a mean over the questions that exist."""
    network.train()
    question_count = ranks.average((all_questions[..., 0] != PAD).sum())
    batches = whole_batch.split(args.micro_batch_size)
    total: Any = 0
    for batch, questions in zip(batches, all_questions.split(len(batches[0])), strict=True):
        loss = discriminator_loss(name, network, batch, questions) / question_count
        loss.backward()
        total += loss.detach()
    logger.add({f"losses/{name}_loss": total, "tokens": (all_questions != PAD).sum()})


def make_optimizer(network: nn.Module, options: tuple[str, ...] = ()) -> optim.Optimizer:
    return build_optimizer("adamw", network, options, betas=(0.9, 0.98), fused=True)


def optimizer_step(args: Args, logger: Logger, network: nn.Module, optimizer: optim.Optimizer) -> None:
    ranks.average_gradients(network)
    grad_norm = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    logger.add({"charts/grad_norm": grad_norm, "charts/learning_rate": optimizer.param_groups[0]["lr"]})


def learning_rate(args: Args, lr: float, step: Step, scores: list[float]) -> float:
    """`lr` is the peak. `scores` are the phase's validations so far, and each plateau among them lowers it."""
    floor = min(lr, args.min_lr)
    best = -math.inf
    stale = 0
    for score in scores:
        stale = 0 if score > best else stale + 1
        best = max(best, score)
        if stale == args.plateau_patience:
            lr = max(lr * args.plateau_decay, floor)
            stale = 0
    return lr * step.warm_up_and_decay if args.anneal_lr else lr


def train_discriminator(args: Args, run: Run, task: Asking, name: str) -> None:
    """Train it, and leave it frozen with the weights that validated best."""
    network = task.networks[name]
    train = task.train
    epochs = getattr(args, f"{name}_epochs")
    negatives = NEGATIVES if name == "relevance" else ()
    optimizer = make_optimizer(network)
    saved: dict[str, Any] = {name: network}
    for step in run.steps(name, len(train), epochs, **saved, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = learning_rate(args, args.discriminator_lr, step, [])
        batch = train.batch(step.index())
        questions = with_false_questions(batch, train, negatives)
        discriminator_backward(args, run.logger, name, network, batch, questions)
        optimizer_step(args, run.logger, network, optimizer)
        if step.validation_due:
            evaluation = quality(name, network.eval(), task.held_out["valid"], negatives)
            score = next(iter(evaluation.scores.values()))  # perplexity, ranked or f1
            if name == "fluency":
                score = -math.log(score)
            run.validate(evaluation, {name: score}, **saved)
    if epochs:
        run.load(f"{name}.pt", **saved)
    network.eval()


def selection(args: Args, scores: dict[str, float]) -> float:
    """What picks best.pt: the reward, against the perplexity of real questions, which rises as the generator drifts."""
    if args.reward_fn:
        return scores["reward"]
    if args.selection == "ratio":
        return scores["positive"] / scores["perplexity"]
    return scores["reward"] - args.perplexity_weight * math.log(scores["perplexity"])


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    run = Run(args, SCRIPT, "questions")
    args = run.args
    if run.finished:
        return run.results
    if args.predict:
        predict(run, _GENERATOR_CLASS)
        return None
    if args.baseline != "none" and args.samples < 2:
        raise InputError(f"--baseline {args.baseline} compares samples. Raise --samples, or use --baseline none")
    if args.model and args.answer == "none" and "{answer}" in args.prompt:
        raise InputError("--answer none hides the answer, and --prompt shows it. Give a prompt without {answer}")

    # Load the data, build the generator, and fill in the defaults that depend on them.
    task = load_questions(run, _GENERATOR_CLASS)
    model = task.model
    train = task.train
    if args.model and args.lora_rank:
        fill_in(args, xe_lr=1e-3, lr=7e-4)
    if args.model:
        fill_in(args, xe_lr=3e-4, lr=1e-4)
    xe_epochs = train.enough_epochs(8, 60 if args.model else 300, args.batch_size)
    fill_in(args, xe_lr=3e-3, lr=5e-4, xe_epochs=0 if args.init else xe_epochs)

    # Build the discriminators whose weight is not 0. One that --init holds is not trained again.
    discriminators = {}
    for name, usual_epochs in {"fluency": 4, "relevance": 2, "answerability": 5}.items():
        if getattr(args, f"{name}_gamma") and not args.reward_fn:
            discriminators[name] = task.build_discriminator(name, getattr(args, f"{name}_model"))
        is_untrained = name in task.networks and not (run.init and name in run.init.states)
        epochs = train.enough_epochs(usual_epochs, 100, args.batch_size) if is_untrained else 0
        fill_in(args, **{f"{name}_epochs": epochs})
        if is_untrained and not getattr(args, f"{name}_epochs"):
            raise InputError(f"--{name}-epochs 0 leaves it untrained. To go without it, use --{name}-gamma 0")
    needs_spans = "answerability" in discriminators and (args.answerability_epochs or args.span == "gold")
    if needs_spans and train.unanswerable == len(train):
        raise InputError("--data: no passage holds its answer. Use --answerability-gamma 0, or a model and --span best")
    optimizer = make_optimizer(model, args.optimizer_options)
    run.open(task, metric="reward")

    # Phase 1: train the small discriminators. Then score degenerate questions, to check for reward hacking.
    for name in discriminators:
        if name in task.networks:
            train_discriminator(args, run, task, name)
    reward = task.reward = run.own_reward or partial(learned_reward, args, discriminators)
    # The audit leaves out BLEU, which a real question wins by matching itself.
    without_bleu = partial(learned_reward, replace(args, bleu_weight=0), discriminators)
    findings = audit(run.own_reward or without_bleu, task.held_out["valid"])
    write_json(run.dir / "audit.json", findings)

    # Phase 2: imitate the real questions. `run.steps` counts and seeds the updates, and saves what it is given.
    def validate_supervised() -> None:
        evaluation = task.evaluate("valid")
        run.validate(evaluation, keep_best={"xe": -evaluation.scores["perplexity"]})

    def next_batch(step: Step, curriculum_epochs: int) -> Batch:
        in_curriculum = step.number < curriculum_epochs * step.per_epoch
        return train.batch(step.index(sort_keys=source_lengths if in_curriculum else None))

    source_lengths = torch.tensor([len(ids) for ids, *_ in train.sources])
    if run.is_new:
        validate_supervised()
    for step in run.steps("xe", len(train), args.xe_epochs, generator=model, optimizer=optimizer):
        history = [-scores["perplexity"] for scores in run.history]
        optimizer.param_groups[0]["lr"] = learning_rate(args, args.xe_lr, step, history)
        batch = next_batch(step, args.curriculum_epochs)
        xe_backward(args, run.logger, model, batch)
        optimizer_step(args, run.logger, model, optimizer)
        if step.validation_due:
            validate_supervised()
    before = run.evaluate_start()["valid"].scores

    # Phase 3: RL, from xe.pt.
    run.start_from(best=selection(args, before), best_bleu=before["bleu4"])
    start_model = frozen_copy(model) if args.kl_coef else None
    optimizer = make_optimizer(model, args.optimizer_options)
    for step in run.steps("rl", len(train), args.rl_epochs, args.rl_steps, generator=model, optimizer=optimizer):
        history = [selection(args, scores) for scores in run.history]
        optimizer.param_groups[0]["lr"] = learning_rate(args, args.lr, step, history)
        batch = next_batch(step, args.rl_curriculum_epochs)
        with_nll = args.nll_weight > 0 and step.number % args.nll_every == 0
        rl_update(args, run.logger, model, start_model, optimizer, batch, reward, with_nll)
        if step.validation_due:
            evaluation = task.evaluate("valid")
            scores = evaluation.scores
            run.validate(evaluation, keep_best={"best": selection(args, scores), "best_bleu": scores["bleu4"]})
    return run.finish()


if __name__ == "__main__":
    launch(main, Args)
