# Docs and results: docs/discriminator_rl.md
"""Question generation from three learned rewards: fluency, relevance and answerability (Xie et al., 2020).

Train or load three discriminators, and freeze them. After a supervised phase, sample K questions y for each passage
and minimise
    -(reward(y) - baseline) * log p(y) + nll_weight * the supervised loss + kl_coef * KL(p || p before RL),
where the reward is a weighted sum of three terms, minus penalties for repeating and for never ending:
    fluency:       minus the log of a language model's perplexity;
    relevance:     from a classifier's probability that this is a real question on the passage;
    answerability: from the probability that a reader, a question-answering model, gives to the real answer.
The paper calls the terms' weights gamma. They are not discount factors.
The KL term is per token, and ignores a token's effect on later prefixes.
Departures from the paper, whose rewards are easy to exploit: the generator is shown the answer and the reader must find
that answer; the fluency term uses the log of the perplexity; the classifier also learns to reject text that is copied
from the passage; and the baseline is the mean reward of the other samples.

    python discriminator_rl.py

The algorithm is in `learned_reward`, `subtract_baseline` and `rl_loss`, which `rl_update` calls.
Shapes: B passages, K questions for each, T tokens in a question, S tokens in the generator's input.
"xe" is the supervised phase, named after its cross-entropy loss.
`memory` is the encoder's output, a dict of tensors. `ranks` are the processes under torchrun.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim

from common import ranks
from common.checkpoint import Checkpoint
from common.cli import (
    AtMostOne,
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
from common.data.choose_subwords import choose_subwords, model_flags
from common.decoding import sample
from common.evaluation import OUTPUTS_AT_ONCE, Evaluation, cache_by_weights
from common.files import write_json
from common.log import Logger
from common.metrics.bleu import bleu_counts, sentence_bleu
from common.metrics.ngrams import repeated_ngrams
from common.models.generator import Generator, describe_class, frozen_copy, restore_generator
from common.models.pretrained import Pretrained, pretrained_generator
from common.padding import END, PAD, without_end
from common.questions.audit import audit
from common.questions.data import Batch, QuestionData, Split, load_questions
from common.questions.discriminators import (
    Classifier,
    Discriminators,
    LanguageModel,
    PretrainedClassifier,
    PretrainedLanguageModel,
    PretrainedReader,
    Reader,
    best_span,
    span_log_prob,
)
from common.questions.evaluate import (
    best_constant_question,
    evaluate_classifier,
    evaluate_language_model,
    evaluate_questions,
    evaluate_reader,
)
from common.questions.negatives import with_false_questions
from common.questions.pointer import PointerGenerator
from common.questions.predict import Decoding, QuestionWriter
from common.report import Report, Results
from common.rewards import OwnReward, Reward
from common.run import Run
from common.scoring import teacher_force

SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__

# The kinds of false question that the relevance classifier learns to reject (see common/questions/negatives.py).
NEGATIVES = ("mismatched", "outside_entity", "inside_entity", "copied", "cloze")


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
    """a file or folder of passages, answers and questions; without it, a generated toy task"""
    fields: tuple[str, ...] = ()
    """which column holds what, as NAME=COLUMN, such as context=article; dots reach into nested fields (docs/data.md)"""
    run_dir: str | None = None
    """the run's folder (default: a new one under runs/); if it holds a stopped run, that is resumed"""
    init: str | None = None
    """a checkpoint to start from; by default, the networks in it get no more supervised training"""
    predict: str | None = None
    """with --init: write a question for each passage in this file, and do not train"""
    reward_fn: RewardFn = None
    """your own reward in place of the built-in one: a function(texts, examples) that gives a number for each text"""
    xe_epochs: Epochs[Auto[float]] = None
    """supervised epochs before RL (default: 8, more on small data, or 0 if --init includes a generator)"""
    rl_epochs: Epochs[float] = 0.5
    """RL epochs"""
    rl_steps: NonNegative[int | None] = None
    """RL updates, in place of --rl-epochs"""
    lr: LearningRate[Auto[float]] = None
    """the peak learning rate in RL (default: 7e-4 with LoRA, 1e-4 for full tuning of --model, else 5e-4)"""
    batch_size: Positive[int] = 32
    """passages in an update"""
    micro_batch_size: MayChange[Positive[int | None]] = None
    """accumulate an update's gradient over this many passages at a time, to save memory"""

    # RL
    samples: Positive[int] = 4
    """questions sampled for each passage"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this in RL, both to sample and to score the samples"""
    baseline: Literal["loo", "group", "none"] = "loo"
    """what is subtracted from a sample's reward. loo: the mean reward of the passage's other samples (RLOO). group: the
    mean of all its samples, and the result is divided by their standard deviation (GRPO). none: nothing (the paper)"""
    kl_coef: NonNegative[float] = 0.0
    """the weight of the KL penalty to the model before RL"""
    nll_weight: NonNegative[float] = 0.2
    """during RL, the supervised loss (with its coverage loss) is added with this weight"""

    # The built-in reward
    fluency_gamma: NonNegative[float] = 0.1
    """the weight of the fluency term in the reward; with 0, no language model is trained or loaded"""
    relevance_gamma: NonNegative[float] = 1.5
    """the weight of the relevance term in the reward; with 0, no classifier is trained or loaded"""
    answerability_gamma: NonNegative[float] = 3.0
    """the weight of the answerability term in the reward; with 0, no reader is trained or loaded"""
    repeat_penalty: NonNegative[float] = 0.5
    """subtracted from the reward for each bigram that a question repeats"""
    truncation_penalty: NonNegative[float] = 1.0
    """subtracted from the reward if the question reaches --max-length without ending"""
    copy_penalty: NonNegative[float] = 0.5
    """the weight of a penalty on the share of the question's words that are copied from the passage"""
    bleu_weight: NonNegative[float] = 0.0
    """the weight in the reward of sentence BLEU (0 to 1) against the real question"""

    # The discriminators
    fluency_model: str | None = None
    """a Hugging Face language model, such as distilbert/distilgpt2, in place of training a small one"""
    relevance_model: str | None = None
    """a Hugging Face classifier, such as cross-encoder/ms-marco-MiniLM-L6-v2, in place of training a small one"""
    answerability_model: str | None = None
    """a Hugging Face question-answering model, such as distilbert/distilbert-base-cased-distilled-squad, in place of
    training a small reader"""
    discriminator_device: str | None = None
    """the device of Hugging Face discriminators, such as cpu or cuda:1 (default: the generator's device)"""
    chunk_size: MayChange[Positive[int]] = 16
    """how many texts a Hugging Face discriminator reads at once"""
    discriminator_width: Positive[int] = 96
    """the size of the small discriminators' hidden states"""
    discriminator_lr: Positive[float] = 5e-3
    """the small discriminators' peak learning rate"""
    fluency_epochs: Epochs[Auto[float]] = None
    """epochs for the small language model (default: 4, more on small data, or 0 if --init includes that model)"""
    relevance_epochs: Epochs[Auto[float]] = None
    """epochs for the small classifier (default: 2, more on small data, or 0 if --init includes that model)"""
    answerability_epochs: Epochs[Auto[float]] = None
    """epochs for the small reader (default: 5, more on small data, or 0 if --init includes that model)"""

    # The supervised phase
    xe_lr: Positive[Auto[float]] = None
    """the peak supervised learning rate (default: 1e-3 with LoRA, 3e-4 for a whole --model, else 3e-3)"""
    dropout: BelowOne[float] = 0.2
    """dropout in the supervised loss and in training the discriminators; the small generator's input words are also
    replaced by the unknown word at half this rate"""
    coverage_weight: NonNegative[float] = 0.1
    """the weight of the coverage loss, which penalises attending to the same words again"""

    # The optimiser
    max_grad_norm: Positive[float] = 5.0
    """the gradient's norm is clipped to this"""
    anneal_lr: bool = True
    """in each phase, warm the learning rate up and then decay it linearly to 0"""

    # The model
    model: MayMove[str | None] = None
    """a Hugging Face encoder-decoder or decoder-only model, by name or folder, in place of the small generator"""
    lora_rank: NonNegative[int] = 0
    """train only LoRA adapters of this rank, and freeze the rest of --model; 0 trains every weight"""
    export_merged: MayChange[bool] = True
    """with LoRA, also export the whole model with the adapters merged in, in float32"""
    prompt: str = "Ask a question whose answer is {answer}: {marked}"
    """the input of --model. {answer} is the answer, {context} is the passage cut to --window, and {marked} is the same
    text with asterisks around the answer"""
    template_options: tuple[str, ...] = ()
    """options for the chat template of --model, such as enable_thinking=False"""
    languages: tuple[str, ...] = ()
    """for a multilingual --model such as M2M100, NLLB or mBART-50: the language codes of the input and the output"""
    width: Positive[int] = 192
    """the size of the small generator's hidden states"""
    embed_width: Positive[int] = 128
    """the size of the small generator's word vectors"""
    answer: Literal["sep", "enc", "none"] = "sep"
    """how the small generator gets the answer. sep: its encoder reads the answer after the passage. enc: its decoder's
    first state is made from the answer's word vectors. none: the answer is hidden, also from --model"""

    # Data and evaluation
    tokenized: Literal["auto", "yes", "no"] = "auto"
    """yes: split text only at spaces. no: also split off punctuation. auto: decide from the training data"""
    vocab_size: Positive[int] = 2000
    """the size of the small networks' vocabulary; the generator can still copy other words from the passage"""
    min_count: Positive[Auto[int]] = None
    """a word enters the vocabulary only if it occurs in this many training passages, counting their questions too
    (default: 3, less on small data)"""
    window: Positive[Auto[int]] = None
    """how many words of the passage the generator reads (default: 40 around the answer; with --answer none, 256)"""
    passage_length: Positive[Auto[int]] = None
    """how many words around the answer the discriminators read (default: 100, or the value of --init)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in a question, counting its end token (default: 30, or the value of --init; with --model, twice
    the longest training question and at least 64)"""
    eval_every: Positive[int | None] = None
    """updates between validations, at which the run is also saved (default: an epoch, or several if they are short)"""
    eval_limit: Positive[int | None] = None
    """evaluate only this many examples from the start of a split"""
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
    """run the generator and any Hugging Face discriminators in bfloat16; trained weights and log-probabilities stay
    float32"""
    compile: MayChange[bool] = False
    """on a GPU, replay the small generator's decoding as CUDA graphs, which saves the time of launching its kernels"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "seqrl"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team"""

    # Advanced settings and ablations
    nll_every: Positive[int] = 1
    """during RL, add the supervised loss only once in this many updates"""
    nll_below: float | None = None
    """also add the supervised loss in any update whose policy loss is below this, as the paper's code does"""
    sign_balancing: bool = False
    """as in the paper's code: multiply negative advantages by w and positive ones by 1 - w, where w is the share of
    negative advantages in the batch, and at most 1/3"""
    length_norm: bool = False
    """divide each sample's log-probability by its length, as the paper does; it biases the gradient"""
    curriculum_epochs: NonNegative[int] = 0
    """in this many supervised epochs at the start, order the examples from the shortest input to the longest"""
    rl_curriculum_epochs: NonNegative[int] = 0
    """in this many RL epochs at the start, order the examples from the shortest input to the longest"""
    selection: Literal["penalty", "ratio"] = "penalty"
    """the validation score that picks best.pt. penalty is the reward minus --perplexity-weight * ln(perplexity).
    ratio is the share of questions with a positive reward, divided by the perplexity, as in the paper's code"""
    perplexity_weight: NonNegative[float] = 0.5
    """the weight of ln(perplexity) in --selection penalty"""
    fluency_alpha: Positive[float] = 10.0
    """the perplexity at which the fluency term is 0; each alpha only shifts the reward, so a baseline cancels it"""
    relevance_alpha: Positive[float] = 0.5
    """alpha in the relevance term ln(alpha / (1 - p + epsilon)), where p is the classifier's probability"""
    answerability_alpha: Positive[float] = 0.5
    """alpha in the answerability term ln(alpha / (1 - p + epsilon)), where p is the reader's probability"""
    epsilon: Positive[float] = 0.1
    """keeps the relevance and answerability terms finite as p nears 1"""
    log_perplexity: bool = True
    """use ln(alpha / perplexity) as the fluency term; if off, use alpha - perplexity, as in the paper"""
    span: Literal["gold", "best"] = "gold"
    """the answer whose probability the reader is asked for. gold: the real one. best: its own, as in the paper"""
    optimizer_options: tuple[str, ...] = ()
    """more arguments for the generator's torch.optim.AdamW, such as betas=0.9,0.999 weight_decay=0"""
    plateau_decay: Positive[AtMostOne[float]] = 1.0
    """multiply the generator's learning rate by this whenever validation reaches a plateau"""
    plateau_patience: Positive[int] = 3
    """this many validations in a row without a new best score count as a plateau"""
    min_lr: NonNegative[float] = 1e-6
    """--plateau-decay does not lower the learning rate below this"""
    position_feature: bool = True
    """the small generator sees each word's distance from the answer, unless --answer is none"""
    case_feature: bool = True
    """the small generator sees whether each word is capitalised, a number or punctuation"""
    tag_feature: bool = False
    """the small generator sees the data's "tags" column, such as a part of speech for each word of the passage"""
    copy: bool = True
    """the small generator can copy words from the passage, including words outside its vocabulary"""
    coverage: bool = True
    """the small generator's attention sees how much attention each word has had so far"""


# The models


def choose_model(args: Args) -> tuple[Callable[..., Generator], dict[str, int | str]]:
    """The generator's class, and its settings, each named after its flag. To use your own, return it here.

    It is built as `Class(vocab_size, tag_count, dropout, **settings)`. A subclass of `Generator` has three methods:
        encode(source) -> memory. `source` [B, 4, S] has word ids, and each word's position, case and tag feature
        start(memory, max_length) -> the state before the first word
        step(memory, state, previous tokens [N], position) -> the next token's logits [N, vocab_size], and the new state
    The memory and the state are dicts of tensors, batch first. `start` and `step` work on N = B * K questions, and get
    the memory already repeated to N rows. The input is the passage's window, then END, then the answer, then PAD.
    Rare words have ids of vocab_size or more, which `common.padding.known(ids, vocab_size)` turns into UNKNOWN.
    If the settings have "copy": True, the model needs S more logits, for copying the rare word at each position.

    With --model, it is built as `Class(subwords, checkpoint, bf16)`. Subclass `Pretrained` or `DecoderOnly` for that.
    """
    if args.model:
        return pretrained_generator, {}
    return PointerGenerator, {
        "width": args.width,
        "embed_width": args.embed_width,
        "answer": args.answer,
        "position_feature": args.position_feature,
        "case_feature": args.case_feature,
        "tag_feature": args.tag_feature,
        "copy": args.copy,
        "coverage": args.coverage,
    }


def build_discriminators(args: Args, vocab_size: int, device: torch.device) -> Discriminators:
    """For each reward term that has a weight: the Hugging Face model that its flag names, or else a small network."""
    pretrained = args.discriminator_device or device, args.chunk_size, args.bf16
    small = vocab_size, args.discriminator_width, args.dropout
    discriminators = Discriminators()
    if args.fluency_gamma and args.fluency_model:
        discriminators.fluency = PretrainedLanguageModel(args.fluency_model, *pretrained)
    elif args.fluency_gamma:
        discriminators.fluency = LanguageModel(*small).to(device).eval()

    if args.relevance_gamma and args.relevance_model:
        discriminators.relevance = PretrainedClassifier(args.relevance_model, *pretrained)
    elif args.relevance_gamma:
        discriminators.relevance = Classifier(*small).to(device).eval()

    if args.answerability_gamma and args.answerability_model:
        discriminators.answerability = PretrainedReader(args.answerability_model, *pretrained)
    elif args.answerability_gamma:
        discriminators.answerability = Reader(*small).to(device).eval()
    return discriminators


# The reward, the baseline and the losses


@torch.no_grad()
def learned_reward(args: Args, discriminators: Discriminators, batch: Batch, tokens: Tensor) -> Tensors:
    """Samples [B, K, T] -> their `reward`, and each discriminator's score, [B, K]."""
    # The generator's tokens are subwords or copy positions. The discriminators read word ids, then END, then PAD.
    batch, questions = batch.to_word_ids(tokens)
    truncated = (questions != END).all(2)
    copied, words = batch.count_copied(questions)
    copy_rate = copied / words.clamp(min=1)
    reward = -args.repeat_penalty * repeated_ngrams(questions) - args.truncation_penalty * truncated
    reward = reward - args.copy_penalty * copy_rate
    if args.bleu_weight:
        counts = bleu_counts(without_end(questions), without_end(batch.question))
        reward += args.bleu_weight * sentence_bleu(counts)

    scores = {}
    if discriminators.fluency:
        log_perplexity = discriminators.fluency(batch, questions)
        if args.log_perplexity:
            reward += args.fluency_gamma * (math.log(args.fluency_alpha) - log_perplexity)
        else:
            reward += args.fluency_gamma * (args.fluency_alpha - log_perplexity.exp())
        scores["fluency"] = -log_perplexity

    if discriminators.relevance:
        p = discriminators.relevance(batch, questions).sigmoid()
        reward += args.relevance_gamma * (args.relevance_alpha / (1 - p + args.epsilon)).log()
        scores["relevance"] = p

    if discriminators.answerability:
        log_probs, span = discriminators.answerability(batch, questions)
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
        differences = rewards[:, :, None] - rewards[:, None]  # [B, K, K]. This way, equal rewards give exactly 0
        advantages = differences.sum(2) / (rewards.shape[1] - 1)
    if args.baseline == "group":
        std, mean = torch.std_mean(rewards, 1, keepdim=True)
        advantages = (rewards - mean) / (std + 1e-4)
    if args.sign_balancing:
        negative_share = ranks.average((advantages <= 0).float().mean())
        negative_weight = negative_share.clamp(max=1 / 3)
        advantages = advantages * torch.where(advantages > 0, 1 - negative_weight, negative_weight)
    return advantages


def rl_loss(
    args: Args,
    model: Generator,
    pre_rl_model: Generator | None,
    memory: Tensors,
    batch: Batch,
    tokens: Tensor,
    advantages: Tensor,
) -> tuple[Tensor, Tensors]:
    """The policy loss plus the KL penalty, averaged over the sampled questions, and the values to log."""
    lengths = (tokens != PAD).sum(2)  # [B, K]
    if args.length_norm:
        advantages = advantages / lengths

    # Score the samples in one pass, with gradients. Each method of `scored` gives [B, K, T], with 0 on padding.
    scored = teacher_force(model, memory, tokens, args.temperature)
    log_prob = scored.log_prob().sum(2)
    loss = -(advantages * log_prob).mean()
    log = {"losses/policy_loss": loss, "losses/entropy": -log_prob.sum() / lengths.sum()}
    if pre_rl_model:
        pre_rl_memory = pre_rl_model.encode(batch.inputs)
        kl = scored.kl(teacher_force(pre_rl_model, pre_rl_memory, tokens, args.temperature))
        loss = loss + args.kl_coef * kl.sum(2).mean()
        log["losses/kl_to_start"] = kl.sum() / lengths.sum()
    return loss, log


def xe_loss(args: Args, model: Generator, batch: Batch) -> tuple[Tensor, Tensors]:
    """The supervised loss, summed over the real questions' tokens, and the values to log."""
    with model.autocast():
        memory = model.encode(batch.inputs)
        scored = teacher_force(model, memory, batch.targets, forbid=False, outputs_of=model.outputs)
    token_count = (batch.targets != PAD).sum()
    loss = -scored.log_prob().sum()
    log = {"losses/xe_loss": loss / token_count, "tokens": token_count}

    # The coverage loss is the overlap between each step's attention and the mean attention of the earlier steps.
    if args.coverage and isinstance(model, PointerGenerator):
        attention = scored.output("attention")  # [B, 1, T, S]
        earlier_steps = torch.arange(attention.shape[2], device=attention.device).clamp(min=1)
        earlier_mean = (attention.cumsum(2) - attention) / earlier_steps[:, None]
        coverage = torch.minimum(attention, earlier_mean).sum()
        loss = loss + args.coverage_weight * coverage
        log["losses/coverage_loss"] = coverage / token_count
    return loss, log


def discriminator_loss(name: str, network: nn.Module, batch: Batch, questions: Tensor) -> Tensor:
    """The loss, summed over the questions [B, K, T]. A passage's first question is real, and any others are false."""
    scores = network(batch, questions)
    if name == "fluency":
        return scores.sum()
    if name == "answerability":
        log_probs, span = scores
        lacks_answer = span[..., 0] < 0
        return -span_log_prob(log_probs, span).masked_fill(lacks_answer, 0).sum()

    # Relevance uses the focal loss, which is cross-entropy with less weight on easy questions.
    is_real = torch.arange(questions.shape[1], device=questions.device) == 0  # [K]
    exists = questions[..., 0] != PAD  # not every passage allows every kind of false question
    log_p = nn.functional.logsigmoid(torch.where(is_real, scores, -scores))  # the log-probability of the right class
    class_weight = torch.where(is_real, 1.0, 0.6)  # false questions weigh less, as there are more of them
    difficulty = (1 - log_p.exp()) ** 2
    return -(class_weight * difficulty * log_p * exists).sum()


# The updates, one function for each phase. By default there is one micro-batch, which is the whole batch


def rl_update(
    args: Args,
    logger: Logger,
    model: Generator,
    pre_rl_model: Generator | None,
    optimizer: optim.Optimizer,
    whole_batch: Batch,
    reward: Reward,
    with_nll: bool,
) -> None:
    """Sample, reward, subtract the baseline, and learn. All rewards come first, as --sign-balancing needs them."""
    batches = whole_batch.split(args.micro_batch_size)
    encode_once = len(batches) == 1  # keeping every micro-batch's encoder graph for the loss would take too much memory
    model.eval()  # no dropout, so the model that scores a question is the one that sampled it
    samples = []
    parts = []
    for batch in batches:
        with model.autocast(), torch.set_grad_enabled(encode_once):
            memory = model.encode(batch.inputs)
            tokens = sample(model, memory, args.samples, args.max_length, args.temperature)
        samples.append(tokens)
        parts.append(reward(batch, tokens))

    rewards = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    all_advantages = subtract_baseline(args, rewards["reward"])
    logger.add_samples(whole_batch, torch.cat(samples), rewards, all_advantages)

    policy_loss = all_advantages.new_zeros(())
    for batch, tokens, advantages in zip(batches, samples, all_advantages.split(len(batches[0])), strict=True):
        with model.autocast():
            if not encode_once:
                memory = model.encode(batch.inputs)
            loss, log = rl_loss(args, model, pre_rl_model, memory, batch, tokens, advantages)
        share = len(batch) / len(whole_batch)
        (share * loss).backward()
        policy_loss += share * log.pop("losses/policy_loss").detach()
        logger.add(log)
    logger.add({"losses/policy_loss": policy_loss})

    # The supervised loss keeps the questions close to real ones. Its values are not logged in this phase.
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
    """Add the gradient of a discriminator's loss, as a mean over the questions that are not all padding."""
    network.train()
    question_count = ranks.average((all_questions[..., 0] != PAD).sum())
    batches = whole_batch.split(args.micro_batch_size)
    total = torch.zeros((), device=all_questions.device)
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
    """This update's learning rate. `lr` is the peak, and each plateau in the phase's validation `scores` lowers it."""
    floor = min(lr, args.min_lr)
    best = -math.inf
    since_best = 0
    for score in scores:
        since_best = 0 if score > best else since_best + 1
        best = max(best, score)
        if since_best == args.plateau_patience:
            lr = max(lr * args.plateau_decay, floor)
            since_best = 0
    return lr * step.warm_up_and_decay if args.anneal_lr else lr


# The run


def check_flags(args: Args) -> None:
    if args.baseline != "none" and args.samples < 2:
        raise InputError(f"--baseline {args.baseline} compares samples, so --samples must be 2 or more")
    if args.model and args.answer == "none" and "{answer}" in args.prompt:
        raise InputError("--answer none hides the answer, and --prompt shows it. Give a prompt without {answer}")


def skip_needless_phases(args: Args, init: Checkpoint | None) -> None:
    """By default, a network gets 0 epochs if --init has already trained it, or if the reward does not use it."""
    trained = init.states if init else {}
    if "generator" in trained:
        fill_in(args, xe_epochs=0)
    if "fluency" in trained or args.fluency_model or not args.fluency_gamma or args.reward_fn:
        fill_in(args, fluency_epochs=0)
    if "relevance" in trained or args.relevance_model or not args.relevance_gamma or args.reward_fn:
        fill_in(args, relevance_epochs=0)
    if "answerability" in trained or args.answerability_model or not args.answerability_gamma or args.reward_fn:
        fill_in(args, answerability_epochs=0)


def fill_in_defaults(args: Args, data: QuestionData) -> None:
    """Set the flags whose defaults depend on the model and the data, unless they were given."""
    if args.model and args.lora_rank:
        fill_in(args, xe_lr=1e-3, lr=7e-4)
    if args.model:
        fill_in(args, xe_lr=3e-4, lr=1e-4)
    fill_in(args, xe_lr=3e-3, lr=5e-4, min_count=data.min_count, max_length=data.max_length)
    if data.train:  # on small data, a phase gets more epochs, to reach a minimum number of updates
        enough_epochs = partial(data.train.enough_epochs, batch_size=args.batch_size)
        fill_in(args, xe_epochs=enough_epochs(8, updates=60 if args.model else 300))
        fill_in(args, fluency_epochs=enough_epochs(4, updates=100))
        fill_in(args, relevance_epochs=enough_epochs(2, updates=100))
        fill_in(args, answerability_epochs=enough_epochs(5, updates=100))


def after_validation(args: Args, run: Run, valid: Evaluation, **networks: nn.Module) -> None:
    if args.keep_checkpoints:
        run.save(f"step_{run.state.global_step}.pt", valid, **networks)
    if 0 < args.patience <= run.state.validations_since_best:
        run.end_phase(f"after {args.patience} validations without a new best")


def validate_discriminator(name: str, network: nn.Module, split: Split) -> tuple[Evaluation, str, float]:
    """Its evaluation, the name of the score to print, and the score that picks its checkpoint. Higher is better."""
    if name == "fluency":
        valid = evaluate_language_model(network, split)
        return valid, "perplexity", -math.log(valid.scores["perplexity"])
    if name == "relevance":
        valid = evaluate_classifier(network, split, NEGATIVES)
        return valid, "ranked", valid.scores["ranked"]
    valid = evaluate_reader(network, split)
    return valid, "f1", valid.scores["f1"]


def train_discriminator(args: Args, run: Run, data: QuestionData, name: str, network: nn.Module, epochs: float) -> None:
    """Train a small discriminator, and leave it with the weights that validated best."""
    phase = Phase(name, len(data.train), args.batch_size, epochs, eval_every=args.eval_every)
    negatives = NEGATIVES if name == "relevance" else ()
    optimizer = make_optimizer(network)
    saved: dict[str, Any] = {name: network}
    for step in run.steps(phase, **saved, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = learning_rate(args, args.discriminator_lr, step, [])
        batch = data.train.batch(step.index())
        questions = with_false_questions(batch, data.train, negatives)
        discriminator_backward(args, run.logger, name, network, batch, questions)
        optimizer_step(args, run.logger, network, optimizer)
        if step.validation_due:
            valid, metric, score = validate_discriminator(name, network, data.valid)
            is_best = run.save_if_best(f"{name}.pt", score, valid, ties_win=True, **saved)
            run.logger.validation(phase, valid, metric, is_best, prefix=f"valid_{name}")
            after_validation(args, run, valid, **saved)
    if phase.total:
        run.load(f"{name}.pt", **saved)
    network.eval()


def xe_score(scores: dict[str, float]) -> float:
    """The validation score that picks xe.pt. Higher is better."""
    return -scores["perplexity"]


def rl_score(args: Args, scores: dict[str, float]) -> float:
    """The validation score that picks best.pt. The real questions' perplexity rises if RL drifts away from them."""
    if args.reward_fn:
        return scores["reward"]
    if args.selection == "ratio":
        return scores["positive"] / scores["perplexity"]
    return scores["reward"] - args.perplexity_weight * math.log(scores["perplexity"])


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    run = Run(args, SCRIPT, args.data, predict_only=bool(args.predict))
    args = run.args  # on a resume, flags that you do not give keep their saved values
    if run.finished:
        return run.results
    device = ranks.choose_device(args.cuda, args.torch_deterministic)

    # With --init, the networks, their sizes and the settings for reading and decoding come from the checkpoint.
    init = run.load_init(args.init, "questions")
    saved_decoding = Decoding(**init.model["decoding"]) if init else Decoding()
    fill_in(args, eval_beam_size=saved_decoding.eval_beam_size, passage_length=saved_decoding.passage_length)
    if init:
        fill_in(args, max_length=saved_decoding.max_length)
        inherited = init.model["architecture"] | init.model["reading"] | model_flags(init)
        if not init.states.keys() & {"fluency", "relevance", "answerability"}:
            del inherited["discriminator_width"]
        inherit(args, inherited)
    fill_in(args, window=256 if args.answer == "none" else 40)

    # A pretrained generator has `subwords`: its tokeniser, its chat template and --prompt.
    subwords = choose_subwords(
        args.model,
        run.last or init,
        prompt=args.prompt,
        fields=("answer", "context", "marked"),
        languages=args.languages,
        lora_rank=args.lora_rank,
        template_options=args.template_options,
    )
    if subwords:
        fill_in(args, model=subwords.model)
    model_class, settings = choose_model(args)

    if init and args.predict:
        decoding = Decoding(args.max_length, args.eval_beam_size, args.passage_length)
        writer = QuestionWriter(init, decoding, device, subwords, model_class, args.bf16, args.compile)
        run.save_predictions(writer.predict(args.predict, args.fields), args.predict)
        return None

    # Load the reward and the data.
    check_flags(args)
    own_reward = OwnReward(args.reward_fn) if args.reward_fn else None
    skip_needless_phases(args, init)
    has_rl = bool(args.rl_epochs if args.rl_steps is None else args.rl_steps)
    skips_other_phases = (
        args.xe_epochs == args.fluency_epochs == args.relevance_epochs == args.answerability_epochs == 0
    )
    data = load_questions(
        args.data,
        fields=args.fields,
        subwords=subwords,
        tokenized=args.tokenized,
        vocab_size=args.vocab_size,
        min_count=args.min_count,
        with_tags=args.tag_feature,
        window=args.window,
        passage_length=args.passage_length,
        max_length=args.max_length,
        hide_answer=args.answer == "none",
        can_copy=bool(settings.get("copy")),
        eval_limit=args.eval_limit,
        device=device,
        start=run.last or init,
        will_train=has_rl or not skips_other_phases or not (init or args.model),
    )
    train = data.train
    fill_in_defaults(args, data)

    # Build the generator.
    torch.manual_seed(stable_hash(args.seed))
    if subwords:
        model = model_class(subwords, init, args.bf16)
    else:
        model = model_class(len(data.lexicon), data.lexicon.tag_count, args.dropout, **settings)
    is_trained = bool(subwords)
    if init and "generator" in init.states:
        restore_generator(init, model)
        is_trained = True
    model.to(device).set_speed(args.bf16, args.compile)
    optimizer = make_optimizer(model, args.optimizer_options)

    # Build the discriminators. The generator's checkpoints include the small ones.
    discriminators = Discriminators() if own_reward else build_discriminators(args, len(data.lexicon), device)
    small_networks = discriminators.small_networks()
    networks: dict[str, Any] = {"generator": model, **small_networks}
    epochs = {
        "fluency": args.fluency_epochs,
        "relevance": args.relevance_epochs,
        "answerability": args.answerability_epochs,
    }
    for name, network in small_networks.items():
        if init and name in init.states:
            init.restore(**{name: network})
        elif not epochs[name]:
            raise InputError(f"--{name}-epochs 0 leaves that discriminator untrained. --{name}-gamma 0 turns it off")
    needs_spans = discriminators.answerability and (args.answerability_epochs or args.span == "gold")
    if needs_spans and train and train.unanswerable == len(train):
        raise InputError(
            "--data: no passage contains its answer, so the reader has no answer span to learn or to score. "
            "Use --answerability-gamma 0, or --answerability-model with --span best"
        )

    # Plan the phases, and start the run. Every checkpoint stores the description, for `common.load` and --init.
    xe = Phase("xe", len(train), args.batch_size, args.xe_epochs, eval_every=args.eval_every)
    rl = Phase("rl", len(train), args.batch_size, args.rl_epochs, args.rl_steps, eval_every=args.eval_every)
    description = data.description | describe_class(model)
    description["architecture"] = settings | {"discriminator_width": args.discriminator_width}
    description["decoding"] = asdict(Decoding(args.max_length, args.eval_beam_size, args.passage_length))
    description["reading"] = {
        "tokenized": args.tokenized,
        "vocab_size": args.vocab_size,
        "min_count": args.min_count,
        "window": args.window,
        "answer": args.answer,
    }
    run.watch_reward(own_reward, rl)
    run.start(description, data.fingerprint)

    # Phase 1: train the small discriminators. Then audit the reward: degenerate questions should not beat real ones.
    for name, network in small_networks.items():
        train_discriminator(args, run, data, name, network, epochs[name])
    reward = own_reward or partial(learned_reward, args, discriminators)
    without_bleu = partial(learned_reward, replace(args, bleu_weight=0), discriminators)
    findings = audit(own_reward or without_bleu, data.valid)  # BLEU would score a real question against itself
    write_json(run.dir / "audit.json", asdict(findings))

    # Evaluation. `scores` is a dict of numbers by name, and `predictions` has each example's `id`, `text` and scores.
    constant = best_constant_question(train)
    metric = "reward"  # the headline score in the results. `xe_score` and `rl_score` pick the checkpoints
    outputs_at_once = OUTPUTS_AT_ONCE
    if subwords:  # so that --micro-batch-size bounds a large model's memory in evaluation too
        outputs_at_once = (args.micro_batch_size or args.batch_size) * args.samples

    @cache_by_weights(model)
    def evaluate(split: Split, beam_size: int) -> Evaluation:
        return evaluate_questions(model, split, beam_size, constant, reward, outputs_at_once)

    def evaluate_held_out(beam_size: int) -> dict[str, Evaluation]:
        return {"valid": evaluate(data.valid, beam_size), "test": evaluate(data.test, beam_size)}

    def validate(phase: Phase) -> None:
        valid = evaluate(data.valid, args.eval_beam_size)
        if phase is xe:  # on a tie, keep the later checkpoint
            score = xe_score(valid.scores)
            is_best = run.save_if_best("xe.pt", score, valid, ties_win=True, copy_to="best.pt", **networks)
        else:
            is_best = run.save_if_best("best.pt", rl_score(args, valid.scores), valid, **networks)
            run.save_if_best("best_bleu.pt", valid.scores["bleu4"], valid, **networks)
        run.logger.validation(phase, valid, "perplexity" if phase is xe else metric, is_best)
        after_validation(args, run, valid, **networks)

    source_lengths = torch.tensor([len(ids) for ids, *_ in train.sources])

    def next_batch(step: Step, curriculum_epochs: int) -> Batch:
        in_curriculum = step.number < curriculum_epochs * step.per_epoch
        return train.batch(step.index(sort_keys=source_lengths if in_curriculum else None))

    # Phase 2: imitate the real questions. If training never beats the weights of --init or --model, they are kept.
    # `run.steps` yields and seeds the updates. It saves the model and the optimiser, and restores them on a resume.
    if (is_trained or not xe.total) and not run.has_begun(xe):
        validate(xe)
    for step in run.steps(xe, generator=model, optimizer=optimizer):
        history = [xe_score(scores) for scores in run.state.history]
        optimizer.param_groups[0]["lr"] = learning_rate(args, args.xe_lr, step, history)
        batch = next_batch(step, args.curriculum_epochs)
        xe_backward(args, run.logger, model, batch)
        optimizer_step(args, run.logger, model, optimizer)
        if step.validation_due:
            validate(xe)

    # RL starts from xe.pt, and has to beat it to become best.pt. For comparison, xe.pt is also tested with beam search.
    run.load("xe.pt", generator=model)
    before = evaluate_held_out(args.eval_beam_size)
    control = evaluate_held_out(args.control_beam_size) if args.control_beam_size > args.eval_beam_size else None
    if not run.has_begun(rl):
        run.reset_best("best.pt", rl_score(args, before["valid"].scores), before["valid"], **networks)
        run.reset_best("best_bleu.pt", before["valid"].scores["bleu4"], before["valid"], **networks)

    # Phase 3: RL.
    pre_rl_model = frozen_copy(model) if args.kl_coef else None
    optimizer = make_optimizer(model, args.optimizer_options)
    for step in run.steps(rl, generator=model, optimizer=optimizer):
        history = [rl_score(args, scores) for scores in run.state.history]
        optimizer.param_groups[0]["lr"] = learning_rate(args, args.lr, step, history)
        batch = next_batch(step, args.rl_curriculum_epochs)
        with_nll = args.nll_weight > 0 and step.number % args.nll_every == 0
        rl_update(args, run.logger, model, pre_rl_model, optimizer, batch, reward, with_nll)
        if step.validation_due:
            validate(rl)

    # Test the last weights, and then those of best.pt.
    last = evaluate_held_out(args.eval_beam_size)
    best_step = run.load("best.pt", generator=model)
    best = evaluate_held_out(args.eval_beam_size)
    if isinstance(model, Pretrained):
        model.export(run.dir / "model", args.eval_beam_size, args.max_length, False, merged=args.export_merged)
    report = Report(metric, before, best, last, run.updates_of(rl), best_step, control, constant_metric="rouge_l")
    report.constant_advice = "" if subwords else "A pretrained --model needs far less data"
    return run.finish(report)


if __name__ == "__main__":
    launch(main, Args)
