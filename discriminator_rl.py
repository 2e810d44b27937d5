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
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import tyro
from torch import Tensor, nn, optim

from common import ranks
from common.checkpoint import Checkpoint
from common.cli import (
    AtMostOne,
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
from common.decoding import sample
from common.errors import InputError
from common.files import write_json
from common.metrics.bleu import bleu_counts, sentence_bleu
from common.metrics.ngrams import repeated_bigrams
from common.metrics.spans import best_span, span_log_prob
from common.models.generator import Tensors, autocast, frozen, frozen_copy
from common.models.hugging_face import Pretrained
from common.optimizer_options import check_optimizer, optimizer_options
from common.own_reward import OwnReward
from common.padding import END, FIRST_WORD, PAD, trim, without_end
from common.questions.audit import (
    Rewards,
    answerability_quality,
    audit,
    fluency_quality,
    join_batches,
    relevance_quality,
)
from common.questions.build import (
    Asker,
    Discriminators,
    build_discriminators,
    build_generator,
    checkpoint_settings,
    describe_networks,
)
from common.questions.data import Batch, QuestionData, Split, load_questions
from common.questions.evaluation import Evaluator, copied_words, in_words, real_tokens
from common.questions.false_questions import with_false_questions
from common.questions.pointer import PointerGenerator
from common.questions.predict import predict
from common.report import Evaluation, merge_logs, warn_if_constant_wins
from common.run import UNTRAINED, Results, Run
from common.scoring import teacher_force

_SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__
_GENERATOR_CLASS: type[Asker] = PointerGenerator  # a copy can name its own subclass here
_NEGATIVES = ("mismatched", "outside_entity", "inside_entity", "copied", "cloze")  # the classifier's false questions


# Plain types work too. Positive[...] and its like check a range, and Auto[...] is None until a default is filled in.
@dataclass
class Args:
    exp_name: str = _SCRIPT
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
    lr: Annotated[Positive[Auto[float]], tyro.conf.arg(aliases=["--learning-rate"])] = None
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
    nll_every: Positive[int] = 1
    """add the supervised loss every this many RL updates"""
    nll_below: float | None = None
    """also add the supervised loss whenever the policy loss is below this, as the original code does"""
    rl_curriculum_epochs: NonNegative[int] = 0
    """for this many RL epochs, go from the shortest source to the longest"""
    sign_balancing: bool = False
    """give the negative advantages at most a third of the weight, as the original code does"""
    length_norm: bool = False
    """divide each sample's log-probability by its length, as the paper does; it biases the gradient"""
    selection: Literal["penalty", "ratio"] = "penalty"
    """what picks best.pt. penalty: reward - weight * ln(perplexity); ratio: share of positive rewards / perplexity"""
    perplexity_weight: NonNegative[float] = 0.5
    """the weight in --selection penalty"""

    # The built-in reward
    fluency_gamma: NonNegative[float] = 0.1
    """the weight of the fluency term; with 0, its discriminator is neither trained nor loaded"""
    relevance_gamma: NonNegative[float] = 1.5
    """the weight of the relevance term; with 0, its discriminator is neither trained nor loaded"""
    answerability_gamma: NonNegative[float] = 3.0
    """the weight of the answerability term; with 0, its discriminator is neither trained nor loaded"""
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
    curriculum_epochs: NonNegative[int] = 0
    """for this many supervised epochs, go from the shortest source to the longest"""

    # The optimiser
    max_grad_norm: Positive[float] = 5.0
    """the gradient's norm is clipped to this"""
    optimizer_options: tuple[str, ...] = ()
    """settings of torch's AdamW for the generator, such as betas=0.9,0.999 weight_decay=0"""
    anneal_lr: bool = True
    """in each phase, warm the learning rate up and then decay it linearly to 0"""
    plateau_decay: Positive[AtMostOne[float]] = 1.0
    """multiply the generator's learning rate by this at each plateau"""
    plateau_patience: Positive[int] = 3
    """a plateau is this many validations without a new best"""
    min_lr: NonNegative[float] = 1e-6
    """plateaus do not lower the learning rate below this"""

    # The model
    model: str | None = None
    """a Hugging Face encoder-decoder or decoder-only model, by name or folder, in place of the small generator"""
    lora_rank: NonNegative[int] = 0
    """train only LoRA adapters of this rank in --model; 0 trains every weight"""
    prompt: str = "Ask a question whose answer is {answer}: {marked}"
    """what --model reads; {context} is the window, and {marked} the same with asterisks around the answer"""
    languages: tuple[str, ...] = ()
    """for a multilingual --model such as M2M100, NLLB or mBART-50: its codes for the input's and output's language"""
    width: Positive[int] = 192
    """the size of the small generator's hidden states"""
    embed_width: Positive[int] = 128
    """the size of the small generator's word vectors"""
    answer: Literal["sep", "enc", "none"] = "sep"
    """sep: it reads the answer after the passage; enc: its decoder starts from the answer's words; none: no answer"""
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


# The discriminators' losses, each summed over the questions [B, K, T]


def _fluency_loss(language_model: nn.Module, batch: Batch, questions: Tensor) -> Tensor:
    return language_model(batch, questions).sum()


def _focal_loss(classifier: nn.Module, batch: Batch, questions: Tensor) -> Tensor:
    """Cross-entropy that weighs easy questions less. A passage's first question is real, and the others are false."""
    is_real = torch.arange(questions.shape[1], device=questions.device) == 0  # [K]
    exists = questions[..., 0] != PAD  # not every passage allows every kind of false question
    logits = classifier(batch, questions)  # [B, K]
    log_p = nn.functional.logsigmoid(logits * torch.where(is_real, 1, -1))  # of the right class
    class_weight = torch.where(is_real, 1.0, 0.6)  # the false ones are several times as many
    focus = (1 - log_p.exp()) ** 2
    return -(class_weight * focus * log_p * exists).sum()


def _span_loss(reader: nn.Module, batch: Batch, questions: Tensor) -> Tensor:
    log_probs, span = reader(batch, questions)
    no_answer = span[..., 0] < 0
    return -span_log_prob(log_probs, span).masked_fill(no_answer, 0).sum()


_DISCRIMINATOR_LOSSES = {"fluency": _fluency_loss, "relevance": _focal_loss, "answerability": _span_loss}


# The reward and the generator's losses


def _confidence_term(p: Tensor, alpha: float, epsilon: float) -> Tensor:
    return (alpha / (1 - p + epsilon)).log()


@torch.no_grad()
def _rewards(args: Args, discriminators: Discriminators, batch: Batch, questions: Tensor) -> Tensors:
    """Word ids [B, K, T] -> the reward, and each discriminator's score, [B, K]. A question ends with END, then PAD."""
    truncated = (questions != END).all(2)
    reward = -args.repeat_penalty * repeated_bigrams(questions) - args.truncation_penalty * truncated
    scores = {}

    if args.copy_penalty:
        is_word = questions >= FIRST_WORD
        copy_rate = copied_words(batch, questions).sum(2) / is_word.sum(2).clamp(min=1)
        reward -= args.copy_penalty * copy_rate
    if args.bleu_weight:
        counts = bleu_counts(without_end(questions), without_end(batch.question))
        reward += args.bleu_weight * sentence_bleu(counts)

    if "fluency" in discriminators:
        log_perplexity = discriminators["fluency"](batch, questions)
        if args.log_perplexity:
            term = math.log(args.fluency_alpha) - log_perplexity
        else:
            term = args.fluency_alpha - log_perplexity.exp()
        reward += args.fluency_gamma * term
        scores["fluency"] = -log_perplexity

    if "relevance" in discriminators:
        p = discriminators["relevance"](batch, questions).sigmoid()
        reward += args.relevance_gamma * _confidence_term(p, args.relevance_alpha, args.epsilon)
        scores["relevance"] = p

    if "answerability" in discriminators:
        log_probs, span = discriminators["answerability"](batch, questions)
        if args.span == "best":
            span = best_span(log_probs)
        p = span_log_prob(log_probs, span).exp()
        reward += args.answerability_gamma * _confidence_term(p, args.answerability_alpha, args.epsilon)
        scores["answerability"] = p

    return {"reward": reward} | scores


def _own_rewards(own_reward: OwnReward, batch: Batch, questions: Tensor) -> Tensors:
    """`_rewards` for --reward-fn, which reads text."""
    examples = [item.example for item in batch.items]
    return own_reward.with_parts(batch.texts(questions), examples, questions.device)


def _advantages(baseline: str, rewards: Tensor) -> Tensor:
    """[B, K] -> [B, K]"""
    if baseline == "loo":  # leave one out
        leads = rewards[:, :, None] - rewards[:, None]  # [B, K, K]. As differences, equal rewards give exactly 0
        return leads.sum(2) / (rewards.shape[1] - 1)
    if baseline == "group":
        std, mean = torch.std_mean(rewards, 1, keepdim=True)
        return (rewards - mean) / (std + 1e-4)
    return rewards


def _balance_signs(advantages: Tensor) -> Tensor:
    """Weigh the negative advantages by their share of the batch, but at most by a third, and the others by the rest."""
    negative_share = ranks.average((advantages <= 0).float().mean())
    negative_weight = negative_share.clamp(max=1 / 3)
    return advantages * torch.where(advantages > 0, 1 - negative_weight, negative_weight)


def _coverage_loss(attention: Tensor) -> Tensor:
    """The overlap of each step's attention [B, 1, T, S] with the mean of the earlier steps', summed."""
    earlier_steps = torch.arange(attention.shape[2], device=attention.device).clamp(min=1)  # [T]
    earlier_mean = (attention.cumsum(2) - attention) / earlier_steps[:, None]
    return torch.minimum(attention, earlier_mean).sum()


def _supervised_loss(args: Args, model: Asker, batch: Batch) -> tuple[Tensor, Tensors]:
    """Summed over a real question's tokens and averaged over the passages, and what to log."""
    with autocast(args.bf16, batch.question):
        memory = model.encode(batch.inputs)
        targets = real_tokens(model, memory, batch)  # [B, 1, T]
        scored = teacher_force(model, memory, targets, forbid=False, outputs_of=model.outputs)  # with the attention
    token_count = (targets != PAD).sum()
    loss = -scored.log_prob().sum()
    log = {"losses/xe_loss": loss / token_count, "tokens": token_count}

    if args.coverage and not isinstance(model, Pretrained):  # which has no single attention
        coverage = _coverage_loss(scored.output("attention"))
        loss = loss + args.coverage_weight * coverage
        log["losses/coverage_loss"] = coverage / token_count
    return loss / len(targets), log


def _rl_loss(
    args: Args,
    model: Asker,
    memory: Tensors,
    batch: Batch,
    tokens: Tensor,
    advantages: Tensor,
    start_model: Asker | None,
) -> tuple[Tensor, Tensors]:
    """The policy gradient's loss and the KL penalty, as means over the sampled questions, and what to log."""
    lengths = (tokens != PAD).sum(2)  # [B, K]
    token_count = lengths.sum()
    if args.length_norm:
        advantages = advantages / lengths

    # Score the samples in one pass, with gradients.
    with autocast(args.bf16, tokens):
        scored = teacher_force(model, memory, tokens, temperature=args.temperature)
    log_prob = scored.log_prob().sum(2)  # [B, K]
    loss = -(advantages * log_prob).mean()
    log = {
        "charts/episodic_length": lengths.float().mean(),
        "losses/policy_loss": loss,
        "losses/entropy": -log_prob.sum() / token_count,  # estimated from the samples
        "tokens": token_count,
    }

    if start_model:
        with torch.no_grad(), autocast(args.bf16, tokens):
            start_memory = start_model.encode(batch.inputs)
            start_scored = teacher_force(start_model, start_memory, tokens, temperature=args.temperature)
        kl = scored.kl(start_scored)  # [B, K, T]
        loss = loss + args.kl_coef * kl.sum(2).mean()
        log["losses/kl_to_start"] = kl.sum() / token_count
    return loss, log


# One update of each phase


def _optimizer(network: nn.Module, **options: Any) -> optim.Optimizer:
    """The training loop sets its learning rate."""
    options = {"betas": (0.9, 0.98)} | options
    return optim.AdamW(network.parameters(), fused=True, **options)


def _learning_rate(args: Args, lr: float, step: int, updates: int, scores: Sequence[float] = ()) -> float:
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

    if args.anneal_lr:
        warm_up = (step + 1) / (0.05 * updates)
        lr *= min(warm_up, 1 - step / updates)
    return lr


def _optimizer_step(args: Args, network: nn.Module, optimizer: optim.Optimizer) -> Tensor:
    """Returns the gradient's norm before clipping."""
    ranks.average_gradients(network)
    grad_norm = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    return grad_norm


def _discriminator_update(
    args: Args, name: str, network: nn.Module, optimizer: optim.Optimizer, batch: Batch, questions: Tensor
) -> Tensors:
    """The discriminator's loss, averaged over the questions [B, K, T]."""
    question_count = ranks.average((questions[..., 0] != PAD).sum())  # under torchrun, the mean over the processes
    micro_batches = batch.split(args.micro_batch_size)
    micro_questions = questions.split(args.micro_batch_size or len(questions))
    losses = []
    optimizer.zero_grad()
    for micro_batch, its_questions in zip(micro_batches, micro_questions, strict=True):
        loss = _DISCRIMINATOR_LOSSES[name](network, micro_batch, its_questions) / question_count
        loss.backward()
        losses.append(loss.detach())

    grad_norm = _optimizer_step(args, network, optimizer)
    return {
        f"losses/{name}_loss": torch.stack(losses).sum(),
        "tokens": (questions != PAD).sum(),
        "charts/grad_norm": grad_norm,
    }


def _supervised_update(args: Args, model: Asker, optimizer: optim.Optimizer, batch: Batch) -> Tensors:
    logs = []
    optimizer.zero_grad()
    for micro_batch in batch.split(args.micro_batch_size):
        share = len(micro_batch.items) / len(batch.items)
        loss, log = _supervised_loss(args, model, micro_batch)
        (share * loss).backward()
        logs.append(log)

    grad_norm = _optimizer_step(args, model, optimizer)
    return merge_logs(logs) | {"charts/grad_norm": grad_norm}


@dataclass
class _Rollout:
    batch: Batch
    memory: Tensors  # the encoded passages
    tokens: Tensor  # [B, K, T]
    scores: Tensors  # the reward and its parts, each [B, K]


def _roll_out(args: Args, model: Asker, batch: Batch, compute_rewards: Rewards) -> _Rollout:
    """Sample questions, and reward them."""
    with autocast(args.bf16, batch.question):
        memory = model.encode(batch.inputs)
        tokens = sample(model, memory, args.samples, args.max_length, temperature=args.temperature)
    tokens = trim(tokens)

    # The generator writes subwords, or places to copy from. The discriminators read word ids.
    rewarded_batch, questions = in_words(model, memory, batch, tokens)
    return _Rollout(batch, memory, tokens, compute_rewards(rewarded_batch, questions))


def _rl_update(
    args: Args,
    model: Asker,
    optimizer: optim.Optimizer,
    batch: Batch,
    compute_rewards: Rewards,
    with_nll: bool,
    start_model: Asker | None = None,
) -> Tensors:
    """By default there is one micro-batch: sample, score, and take one step."""
    micro_batches = batch.split(args.micro_batch_size)
    accumulating = len(micro_batches) > 1

    # Reward all the samples first, as sign balancing looks at the whole batch.
    model.eval()  # no dropout, so the model that scores a question is the one that sampled it
    with torch.set_grad_enabled(not accumulating):  # only the encoder has a graph, which the loss then reuses
        rollouts = [_roll_out(args, model, micro_batch, compute_rewards) for micro_batch in micro_batches]
    scores = join_batches([rollout.scores for rollout in rollouts])
    rewards = scores.pop("reward")  # [B, K]
    advantages = _advantages(args.baseline, rewards)
    if args.sign_balancing:
        advantages = _balance_signs(advantages)

    # Learn.
    micro_advantages = advantages.split(args.micro_batch_size or len(advantages))
    policy_loss = advantages.new_zeros(())
    logs = []
    optimizer.zero_grad()
    for rollout, its_advantages in zip(rollouts, micro_advantages, strict=True):
        memory = rollout.memory
        if accumulating:  # to save memory, the encoder's graph was not kept
            with autocast(args.bf16, rollout.tokens):
                memory = model.encode(rollout.batch.inputs)
        share = len(its_advantages) / len(advantages)
        loss, log = _rl_loss(args, model, memory, rollout.batch, rollout.tokens, its_advantages, start_model)
        (share * loss).backward()
        logs.append(log)
        policy_loss += share * log["losses/policy_loss"].detach()

    # The supervised loss keeps the questions near real ones. A very negative policy loss can call it in.
    if args.nll_below is not None and not with_nll:
        with_nll = bool(ranks.average(policy_loss) < args.nll_below)
    if with_nll:
        model.train()  # dropout for this term only
        for micro_batch in micro_batches:
            share = len(micro_batch.items) / len(batch.items)
            loss, _ = _supervised_loss(args, model, micro_batch)
            (share * args.nll_weight * loss).backward()
        model.eval()

    grad_norm = _optimizer_step(args, model, optimizer)
    return {
        "charts/episodic_return": rewards.mean(),
        **merge_logs(logs),
        **{f"charts/{name}": score.mean() for name, score in scores.items()},
        "charts/abs_advantage": advantages.abs().mean(),
        "charts/grad_norm": grad_norm,
    }


# The phases. `run.steps` counts a phase's updates, and saves and restores what it is given, so that the run can resume


def _validate_discriminator(name: str, network: nn.Module, valid: Split) -> tuple[Evaluation, float]:
    """Its quality, and the score that picks its checkpoint."""
    if name == "fluency":
        quality = fluency_quality(network, valid)
        return quality, -math.log(quality.scores["perplexity"])
    if name == "relevance":
        quality = relevance_quality(network, valid, _NEGATIVES)
        return quality, quality.scores["ranked"]
    quality = answerability_quality(network, valid)
    return quality, quality.scores["f1"]


def _train_discriminator(args: Args, run: Run, data: QuestionData, name: str, network: nn.Module) -> None:
    """Train it, and leave it frozen with the weights that validated best."""
    epochs = {
        "fluency": args.fluency_epochs,
        "relevance": args.relevance_epochs,
        "answerability": args.answerability_epochs,
    }[name]
    negatives = _NEGATIVES if name == "relevance" else ()
    saved = {name: network}

    network.train()
    batches = Batches(len(data.train), args.batch_size, epochs, args.seed, name)
    optimizer = _optimizer(network)
    for step in run.steps(name, batches, **saved, optimizer=optimizer):
        lr = _learning_rate(args, args.discriminator_lr, step, batches.updates)
        optimizer.param_groups[0]["lr"] = lr

        batch = data.train.batch(batches[step])
        questions = with_false_questions(batch, data.train, negatives)
        log = _discriminator_update(args, name, network, optimizer, batch, questions)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            with frozen(network):
                quality, score = _validate_discriminator(name, network, data.held_out["valid"])
            run.validate(quality, {name: score}, **saved)

    if epochs:
        run.load(f"{name}.pt", **saved)
    network.eval()


def _train_supervised(
    args: Args, run: Run, train: Split, model: Asker, evaluator: Evaluator, discriminators: dict[str, nn.Module]
) -> None:
    """Imitate the real questions. xe.pt has the lowest validation perplexity. Weights that came trained count too."""

    def validate(is_trained: bool = True) -> None:
        evaluation = evaluator.validation(model)
        score = -evaluation.scores["perplexity"] if is_trained else UNTRAINED
        run.validate(evaluation, {"xe": score}, generator=model, **discriminators)

    if not run.has_checkpoint("xe"):
        validate(is_trained=bool(args.init or args.model))
    batches = Batches(len(train), args.batch_size, args.xe_epochs, args.seed, "xe")
    source_lengths = train.source_lengths()
    optimizer = _optimizer(model, **optimizer_options(args))
    for step in run.steps("xe", batches, generator=model, optimizer=optimizer):
        history = [-scores["perplexity"] for scores in run.history]
        lr = _learning_rate(args, args.xe_lr, step, batches.updates, history)
        optimizer.param_groups[0]["lr"] = lr

        if step < args.curriculum_epochs * batches.per_epoch:
            batch = train.batch(batches.sorted_by(source_lengths, step))
        else:
            batch = train.batch(batches[step])
        log = _supervised_update(args, model, optimizer, batch)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            validate()


def _selection(args: Args, scores: dict[str, float]) -> float:
    """Reward, weighed against the perplexity of real questions, which rises as the generator drifts from them."""
    if args.reward_fn:
        return scores["reward"]
    if args.selection == "ratio":
        return scores["positive"] / scores["perplexity"]
    return scores["reward"] - args.perplexity_weight * math.log(scores["perplexity"])


def _train_rl(
    args: Args,
    run: Run,
    train: Split,
    model: Asker,
    evaluator: Evaluator,
    discriminators: dict[str, nn.Module],
    compute_rewards: Rewards,
) -> None:
    """REINFORCE. best.pt has the highest `_selection`, best_bleu.pt the highest BLEU, and the start counts too."""

    def validate() -> None:
        evaluation = evaluator.validation(model)
        keep_best = {"best": _selection(args, evaluation.scores), "best_bleu": evaluation.scores["bleu4"]}
        run.validate(evaluation, keep_best, generator=model, **discriminators)

    if not run.has_checkpoint("best"):
        validate()
    start_model = frozen_copy(model) if args.kl_coef else None
    batches = Batches(len(train), args.batch_size, args.rl_epochs, args.seed, "rl", updates=args.rl_steps)
    source_lengths = train.source_lengths()
    optimizer = _optimizer(model, **optimizer_options(args))
    for step in run.steps("rl", batches, generator=model, optimizer=optimizer):
        history = [_selection(args, scores) for scores in run.history]
        lr = _learning_rate(args, args.lr, step, batches.updates, history)
        optimizer.param_groups[0]["lr"] = lr

        if step < args.rl_curriculum_epochs * batches.per_epoch:
            batch = train.batch(batches.sorted_by(source_lengths, step))
        else:
            batch = train.batch(batches[step])
        with_nll = args.nll_weight > 0 and step % args.nll_every == 0
        log = _rl_update(args, model, optimizer, batch, compute_rewards, with_nll, start_model)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            validate()


# Putting it together


def _check(args: Args) -> None:
    """Refuse flags that do not go together."""
    check_optimizer(args, partial(_optimizer, **optimizer_options(args)))
    if args.baseline != "none" and args.samples < 2:
        raise InputError(f"--baseline {args.baseline} compares samples. Raise --samples, or use --baseline none")
    if args.model and args.answer == "none" and "{answer}" in args.prompt:
        raise InputError("--answer none hides the answer, and --prompt shows it. Give a prompt without {answer}")
    if args.predict and (not args.init or args.data or args.track):
        raise InputError("--predict needs --init, a trained model, and goes without --data and --track")


def _with_defaults(args: Args, init: Checkpoint | None, examples: int, trainable: dict[str, nn.Module]) -> Args:
    """Fill in the defaults that depend on other flags, or on the data. `trainable` are the small discriminators."""
    if args.model and args.lora_rank:
        args = fill_in(args, xe_lr=1e-3, lr=7e-4)
    if args.model:
        args = fill_in(args, xe_lr=3e-4, lr=1e-4)
    args = fill_in(args, xe_lr=3e-3, lr=5e-4)

    def epochs(name: str, given: float | None, default: float) -> float:
        if name not in trainable or (init and name in init.states):
            return 0
        if given == 0:
            raise InputError(f"--{name}-epochs 0 leaves it untrained. To go without it, use --{name}-gamma 0")
        return enough_epochs(default, 100, examples, args.batch_size)

    xe_epochs = enough_epochs(8, 60 if args.model else 300, examples, args.batch_size)
    return fill_in(
        args,
        xe_epochs=0 if init else xe_epochs,
        fluency_epochs=epochs("fluency", args.fluency_epochs, 4),
        relevance_epochs=epochs("relevance", args.relevance_epochs, 2),
        answerability_epochs=epochs("answerability", args.answerability_epochs, 5),
    )


def _check_answers(args: Args, train: Split, discriminators: Discriminators) -> None:
    """Training the reader, and --span gold, need answers that stand in their passages."""
    needs_spans = "answerability" in discriminators and (args.answerability_epochs or args.span == "gold")
    if needs_spans and all(item.span[0] < 0 for item in train.items):
        raise InputError(
            "--data: no passage holds its answer. Use --answerability-gamma 0, or --answerability-model, --span best"
        )


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    args = check_args(args, _SCRIPT)
    _check(args)
    run = Run(args, _SCRIPT, metric="reward")
    if run.finished:
        return run.results
    init = run.load_init("questions")
    if init:
        args = replace(args, **checkpoint_settings(args, init))
    args = run.decoding_as_stored(args, init)
    args = fill_in(args, eval_beam_size=1, passage_length=100, window=256 if args.answer == "none" else 40)
    if init and args.predict:
        predict(args, init, run.device, run.dir, args.fields, args.languages, _GENERATOR_CLASS)
        return None

    # Load the data, build the networks, and open the run folder.
    architecture = describe_networks(args)
    data = load_questions(args, init, run.device, args.fields, args.languages, run.stored_model)
    args = replace(args, **data.settings)
    model = build_generator(args, data.train.lexicon, init, run.device, _GENERATOR_CLASS)
    discriminators = build_discriminators(args, data.train.lexicon, init, run.device)
    trainable = {name: network for name, network in discriminators.items() if isinstance(network, nn.Module)}
    args = _with_defaults(args, init, len(data.train), trainable)
    _check_answers(args, data.train, discriminators)
    description = data.description | {"architecture": architecture}
    if _GENERATOR_CLASS is not PointerGenerator:
        description["generator_class"] = _GENERATOR_CLASS.__name__
    run.open(description, data.fingerprint, args)

    # Phase 1: train the small discriminators. Then score degenerate questions, to check for reward hacking.
    for name, network in trainable.items():
        _train_discriminator(args, run, data, name, network)
    compute_rewards = partial(_rewards, args, discriminators)
    audited_rewards = partial(_rewards, replace(args, bleu_weight=0), discriminators)  # a real question has full BLEU
    if run.own_reward:
        compute_rewards = audited_rewards = partial(_own_rewards, run.own_reward)
    write_json(run.dir / "audit.json", audit(audited_rewards, data.held_out["valid"]))
    sampled_at_once = (args.micro_batch_size or args.batch_size) * args.samples
    evaluator = Evaluator(data, args, compute_rewards, sampled_at_once)

    # Phase 2: supervised learning. Beam search on its best model is the cheap alternative that RL has to beat.
    _train_supervised(args, run, data.train, model, evaluator, trainable)
    run.load("xe.pt", generator=model)
    before = evaluator.held_out(model)
    control = None
    if args.control_beam_size > args.eval_beam_size:
        with_beam = replace(args, eval_beam_size=args.control_beam_size)
        control = Evaluator(data, with_beam, compute_rewards, sampled_at_once).held_out(model)

    # Phase 3: RL.
    _train_rl(args, run, data.train, model, evaluator, trainable, compute_rewards)
    final = evaluator.held_out(model)

    # Report the best model.
    run.load("best.pt", generator=model)
    after = evaluator.held_out(model)
    if isinstance(model, Pretrained):
        model.export(run.dir / "model", args.eval_beam_size, args.max_length)
    advice = "" if args.model else ". A pretrained --model learns from less data"
    warn_if_constant_wins("rouge_l", before, after, advice=advice)
    return run.finish(before, after, final, control)


if __name__ == "__main__":
    launch(main, Args)
