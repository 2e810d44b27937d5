# Docs and results: docs/a2c_seq2seq.md
"""Advantage actor-critic for text-to-text tasks (Nguyen et al., 2017), rewarded by BLEU or by retrieval rank
(CoaCor: Yao et al., 2019).

The actor, which writes the outputs, is first trained to imitate the references. The critic then learns to predict the
reward of the actor's samples. In RL, both learn: sample K outputs y for each input x, and minimise
    actor:  -sum_t A_t * log p(y_t | x, y_<t) - ent_coef * entropy + kl_coef * KL(p || p before RL)
            + nll_weight * the supervised loss
    critic: mean_t (R - V_t)^2,
where R is the reward of y, V_t is the critic's value of (x, y_<t), and the papers' advantage is A_t = R - V_t.
The KL and entropy terms are per token, and ignore a token's effect on later prefixes.
Departures from the papers: by default A_t also subtracts the other samples' mean of R - V_0, dropout is off in RL, the
networks are smaller and modernised, and the retriever learns from all negatives in its batch.

--reward retrieval trains three more networks of one kind, each of which finds a document for a query:
    retriever: finds an input, with an output as the query. The input's rank gives the reward.
    judge:     the same design and data with other starting weights. It only evaluates, but shares the
               retriever's weaknesses, so it is no independent check of the reward.
    searcher:  after RL, searches the actor's outputs ("annotations") for the one that matches a reference.

    python a2c_seq2seq.py --reward retrieval

The algorithm is in `reward_terms`, `subtract_baseline`, `actor_loss` and `critic_loss`, which `rl_update` calls.
Shapes: B inputs, K outputs for each, T tokens. "xe" is the supervised phase, named for its cross-entropy loss.
`memory` is the encoder's output, a dict of tensors. `ranks` are the processes under torchrun. Checkpoints store the
actor under the name "generator".
"""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim
from torch.nn.functional import cross_entropy, pad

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
    given_flags,
    inherit,
    launch,
)
from common.data.batches import Phase, Step, Tensors, stable_hash
from common.data.choose_subwords import choose_subwords, model_flags
from common.data.subwords import Subwords
from common.decoding import sample
from common.evaluation import OUTPUTS_AT_ONCE, Evaluation, cache_by_weights, decode
from common.files import json_lines, write_text
from common.log import Logger
from common.metrics.bleu import bleu_counts, codenn_bleu, sentence_bleu, text_counts
from common.metrics.ngrams import repeated_ngrams
from common.models.generator import Generator, describe_class, frozen_copy, restore_generator
from common.models.pretrained import DecoderOnly, Pretrained
from common.padding import FIRST_WORD, PAD, send, without_end
from common.pairs.data import PairData, load_pairs
from common.pairs.evaluate import choose_bleu_settings, evaluate_pairs, prediction_files
from common.pairs.predict import Decoding, Predictor, saved_decoding
from common.pairs.retriever import Retriever, reciprocal_rank
from common.pairs.seq2seq import Seq2Seq
from common.pairs.splits import Batch, Split
from common.pairs.word_vectors import load_word_vectors
from common.report import Report, Results
from common.rewards import OwnReward, Reward, summed
from common.run import Run
from common.scoring import teacher_force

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

    # The most used flags
    data: MayMove[str | None] = None
    """a file or folder of inputs and references, which are optional with --reward-fn (default: a generated toy task)"""
    run_dir: str | None = None
    """the run's folder (default: a new one under runs/); if it holds a stopped run, that is resumed"""
    init: str | None = None
    """a checkpoint to start from; its networks skip pretraining, unless you give --xe-epochs or --retriever-epochs"""
    predict: str | None = None
    """with --init: write an output for each input in this file, and do not train"""
    reward: Literal["bleu", "retrieval"] = "bleu"
    """bleu: sentence BLEU. retrieval: the output is a search query, and earns 1 / its input's rank among --pool-size"""
    reward_fn: RewardFn = None
    """your own reward in place of the built-in one: a function(texts, examples) that gives a number for each text"""
    xe_epochs: Epochs[Auto[float]] = None
    """supervised epochs (default: 6 for bleu and 3 for retrieval, or enough for 300 updates; 0 with --init)"""
    rl_epochs: Epochs[float] = 1.0
    """RL epochs"""
    rl_steps: NonNegative[int | None] = None
    """RL updates, in place of --rl-epochs"""
    lr: LearningRate[Auto[float]] = None
    """the actor's peak learning rate in RL (default: 5e-4; 1e-3 for retrieval; 1e-4 with --model; 7e-4 with LoRA)"""
    batch_size: Positive[int] = 64
    """the number of inputs in each update"""
    micro_batch_size: MayChange[Positive[int | None]] = None
    """process each batch in parts of this many inputs and accumulate the gradients, to save memory"""

    # RL
    samples: Positive[int] = 4
    """the number of outputs sampled for each input"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this in RL, both to sample and to score the samples"""
    baseline: Auto[Literal["both", "critic", "loo", "group", "none"]] = None
    """what is subtracted from a sample's reward. critic subtracts the critic's value. loo (leave one out) subtracts
    the mean reward of the input's other samples. both subtracts the critic's value, and then the other samples' mean
    advantage. group subtracts the mean reward of the input's samples and divides by their standard deviation, as GRPO
    does. none subtracts nothing (default: both, or loo with --model)"""
    kl_coef: NonNegative[Auto[float]] = None
    """the weight of the KL penalty that keeps the actor near the model before RL (default: 0; 0.02 for retrieval)"""
    ent_coef: NonNegative[float] = 0.0
    """the weight of the entropy bonus"""
    nll_weight: NonNegative[Auto[float]] = None
    """the weight of the supervised loss that is added to the RL loss (default: 0; 0.005 for retrieval)"""
    gamma: Positive[AtMostOne[float]] = 1.0
    """the discount factor per token; used only by the baselines with a critic"""
    gae_lambda: AtMostOne[float] = 1.0
    """the lambda of generalised advantage estimation; used only by the baselines with a critic"""
    critic_epochs: Epochs[Auto[float]] = None
    """epochs in which only the critic learns, before RL (default: 0.1, or enough for 40 updates)"""
    critic_lr: Positive[float] = 1e-3
    """the critic's learning rate"""

    # The built-in rewards
    repeat_penalty: NonNegative[Auto[float]] = None
    """subtract this from the reward for each n-gram that an output repeats (default: 0; 0.15 for retrieval)"""
    repeat_order: Auto[Literal[1, 2, 3, 4]] = None
    """the length of the n-grams that --repeat-penalty counts (default: 2; 1 for retrieval)"""
    bleu_weight: NonNegative[Auto[float]] = None
    """add sentence BLEU (0 to 1) to the reward, with this weight (default: 0; 1 for retrieval)"""

    # Only for --reward retrieval
    pool_size: Positive[int] = 50
    """for --reward retrieval: the candidates for each query, which are the true input and negatives"""
    retriever_model: Literal["lstm", "bag"] = "lstm"
    """lstm is CoaCor's retriever, with a margin loss; bag is a bag of words with a softmax loss, and learns faster"""
    retriever_width: Positive[int] = 128
    """the size of the retrievers' word vectors and hidden states"""
    retriever_epochs: Epochs[Auto[float]] = None
    """training epochs for the retriever, and for the judge, which is a second retriever that only evaluates
    (default: 4, or enough for 100 updates)"""
    search_epochs: Epochs[Auto[float]] = None
    """training epochs for the searcher, a retriever over the actor's outputs that tests their use after RL; 0 skips it
    (default: 4, or enough for 100 updates)"""
    retriever_batch_size: Positive[Auto[int]] = None
    """pairs in each update of a retriever; they serve as each other's negatives (default: --batch-size)"""
    retriever_lr: Positive[float] = 5e-3
    """the retrievers' peak learning rate"""

    # The supervised phase
    xe_lr: Positive[Auto[float]] = None
    """the peak learning rate of the supervised phase (default: 4e-3; 3e-4 with --model; 1e-3 with LoRA)"""
    dropout: BelowOne[float] = 0.2
    """the dropout rate in the supervised phase and in the retrievers' training; RL has no dropout"""
    label_smoothing: BelowOne[float] = 0.0
    """label smoothing in the supervised loss"""

    # The optimiser
    optimizer: Literal["adam", "rmsprop", "sgd", "adagrad", "adadelta"] = "adam"
    """the optimiser of the actor and the critic; the default learning rates suit adam"""
    max_grad_norm: Positive[float] = 5.0
    """each network's gradient norm is clipped to this"""
    anneal_lr: bool = True
    """in each phase, warm the learning rate up and then decay it linearly to 0"""
    slice_size: MayChange[Positive[Auto[int]]] = None
    """the most tokens projected onto the vocabulary at once, to save memory (default: as many as fill 128 MB)"""

    # The model
    model: MayMove[str | None] = None
    """a Hugging Face encoder-decoder or decoder-only model to use as the actor, in place of the small LSTM"""
    lora_rank: NonNegative[int] = 0
    """freeze --model and train LoRA adapters of this rank; 0 trains every weight"""
    export_merged: MayChange[bool] = True
    """with LoRA, also export the whole model with the adapters merged in, in float32"""
    prompt: str = "{src}"
    """the prompt for --model, in which {src} stands for the input, such as "translate German to English: {src}" """
    template_options: tuple[str, ...] = ()
    """options for the chat template of --model, as NAME=VALUE, such as enable_thinking=False"""
    languages: tuple[str, ...] = ()
    """the codes of the input's and the output's language, for a multilingual --model such as M2M100 or NLLB"""
    width: Positive[int] = 256
    """the size of the LSTM actor's hidden states"""
    embed_width: Positive[int] = 256
    """the size of the word vectors of the LSTM actor and the critic"""
    critic_width: Positive[int] = 128
    """the size of the critic's hidden states; it is always an LSTM, and also uses --embed-width and --layers"""

    # Data and evaluation
    fields: MayChange[tuple[str, ...]] = ()
    """which column holds what, as NAME=COLUMN, such as src=article refs=summary; dots reach into nested fields"""
    tokenized: Literal["auto", "yes", "no"] = "auto"
    """yes splits text only at spaces; no also splits off punctuation; auto decides from the training text"""
    min_count: Positive[Auto[int]] = None
    """training words that occur fewer times than this become <unk> (default: 2, or 1 on small data)"""
    max_source_length: Positive[Auto[int]] = None
    """inputs are cut to this many tokens (default: 120, or as many as --model can read)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in an output, the end token included (default: 50; 20 for retrieval; with --model, twice the
    longest training reference and at least 64)"""
    eval_files: MayMove[tuple[str, ...]] = ()
    """more files to evaluate on before and after RL"""
    eval_every: Positive[int | None] = None
    """updates between validations, at which the run is also saved (default: an epoch, or several if they are short)"""
    eval_limit: Positive[int | None] = None
    """evaluate only the first this many examples of each split"""
    eval_beam_size: Positive[Auto[int]] = None
    """the beam width in evaluation and prediction (default: 1, which is greedy, or that of --init)"""
    control_beam_size: NonNegative[int] = 5
    """for comparison, also test the model before RL with a beam this wide, if that is above --eval-beam-size"""
    mask_repeats: bool = False
    """in evaluation and prediction, never write a token twice"""
    patience: NonNegative[int] = 0
    """stop a phase early after this many validations without a new best score; 0 never stops early"""
    keep_checkpoints: MayChange[bool] = False
    """also save a checkpoint at every validation, as step_N.pt"""

    # Device and tracking
    cuda: MayChange[bool] = True
    """use a GPU if there is one"""
    torch_deterministic: bool = True
    """on a GPU, use only kernels that give the same result every time; they are slower"""
    bf16: bool = False
    """train the actor and the critic with bfloat16 autocast; weights, log-probabilities and rewards stay float32"""
    compile: MayChange[bool] = False
    """on a GPU, replay decoding as CUDA graphs, which saves the time of launching its kernels"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "seqrl"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team"""

    # Rarely needed, except to reproduce the papers
    optimizer_options: tuple[str, ...] = ()
    """keyword arguments for torch's optimiser, as NAME=VALUE, such as betas=0.9,0.999"""
    keep_moments: bool = False
    """keep the optimiser's state from the supervised phase in RL, instead of starting a new optimiser"""
    plateau_decay: Positive[AtMostOne[float]] = 1.0
    """multiply the actor's and the critic's learning rates by this whenever a validation is worse than the last"""
    decay_after: Positive[int] = 1
    """--plateau-decay applies only after this many validations of a phase"""
    min_lr: NonNegative[float] = 0.0
    """stop the supervised phase or RL once --plateau-decay has brought its peak learning rate below this"""
    bleu_variant: Literal["smoothed", "codenn"] = "smoothed"
    """the BLEU of --reward bleu: smoothed has add-one smoothing; codenn is the variant that CodeNN and CoaCor report"""
    margin: Positive[float] = 0.2
    """the margin in the ranking loss of --retriever-model lstm"""
    layers: Positive[int] = 1
    """the number of LSTM layers in the encoder, and in the decoder"""
    brnn: Literal["concat", "sum", "off"] = "concat"
    """how the encoder's two directions are merged; off makes the encoder unidirectional"""
    attention: bool = True
    """use Luong's bilinear attention"""
    input_feeding: bool = False
    """feed each decoder step the attentional output of the step before (Luong et al., 2015)"""
    modern: bool = True
    """use tied word vectors, layer norms and a residual connection around the encoder, which the papers lack"""
    init_range: NonNegative[float] = 0.0
    """initialise the actor and the critic uniformly between minus and plus this; 0 keeps each layer's default"""
    source_vectors: str | None = None
    """a word2vec or GloVe text file that initialises the vectors of the input words"""
    target_vectors: str | None = None
    """a word2vec or GloVe text file that initialises the vectors of the output words"""


# The networks


def choose_model(args: Args, subwords: Subwords | None) -> tuple[Callable[..., Generator], dict[str, Any]]:
    """The actor's class, and its constructor's sizes. To use your own model, return it here.

    It is built as `Class((input vocab_size, output vocab_size), dropout, **sizes)`. Name each size after its flag, so
    that --init restores it. A subclass of `Generator` has three methods:
        encode(input tokens [B, S], padded with PAD) -> memory
        start(memory, max_length) -> the state before the first word
        step(memory, state, previous tokens [N], position) -> the next token's logits [N, vocab_size], and the new state
    The memory and the state are dicts of tensors, batch first. `start` and `step` work on N = B * K outputs, and get
    the memory already repeated to N rows. Special tokens are masked for you.
    With --model, `subwords` is its tokeniser, and the class is `Pretrained`, `DecoderOnly` or a subclass.
    """
    if subwords:
        return (Pretrained if subwords.config.is_encoder_decoder else DecoderOnly), {}
    return Seq2Seq, {"width": args.width, **lstm_options(args)}


def lstm_options(args: Args) -> dict[str, Any]:
    """The architecture that the LSTM actor and the critic have in common."""
    return {
        "embed_width": args.embed_width,
        "layers": args.layers,
        "brnn": args.brnn,
        "attention": args.attention,
        "input_feeding": args.input_feeding,
        "modern": args.modern,
    }


def initialise(args: Args, network: Generator, data: PairData, outputs_are_words: bool) -> None:
    """Apply --init-range and any files of word vectors to a new actor or critic."""
    for module in network.modules():
        if args.init_range and not isinstance(module, nn.LayerNorm):
            for weight in module.parameters(recurse=False):
                nn.init.uniform_(weight, -args.init_range, args.init_range)
    if isinstance(network, Seq2Seq) and args.source_vectors:
        load_word_vectors(network.encoder.words, Path(args.source_vectors), data.source.words)
    if isinstance(network, Seq2Seq) and args.target_vectors and outputs_are_words:
        load_word_vectors(network.words, Path(args.target_vectors), data.target.words)


def build_retriever(args: Args, query_words: list[str], document_words: list[str]) -> Retriever:
    return Retriever(query_words, document_words, args.retriever_width, args.dropout, args.retriever_model == "bag")


# The rewards. Each maps a batch and its sampled tokens [B, K, T] to rewards [B, K].
# A sample consists of word ids, then END, then PAD.


def bleu_reward(batch: Batch, tokens: Tensor, variant: str = "smoothed") -> Tensor:
    """Sentence BLEU from 0 to 1. It compares words, even if the actor is a pretrained model that writes subwords."""
    if variant == "smoothed" and not batch.subwords:
        return sentence_bleu(bleu_counts(without_end(tokens), without_end(batch.refs)))

    # CodeNN's BLEU and a pretrained actor need the decoded text, so this part runs on the CPU.
    texts = batch.texts(tokens)
    refs = [example["refs"] for example in batch.examples for _ in range(tokens.shape[1])]
    if variant == "codenn":
        scores = codenn_bleu(texts, refs)
    else:
        scores = sentence_bleu(text_counts(texts, refs, batch.target.split))
    return send(scores.float().view(len(batch), -1), tokens.device)


class RetrievalReward:
    """Search a pool of random training inputs with a sample as the query. The reward is 1 / its own input's rank."""

    def __init__(self, retriever: Retriever, train: Split, pool_size: int) -> None:
        self.retriever = retriever
        self.pool_size = pool_size
        self.documents = retriever.vectors(retriever.document, train.sources)  # [N, D], encoded once
        self.text_ids = train.text_ids()  # [N, 2]: ids of each example's input and reference. Equal texts share an id

    @torch.no_grad()
    def __call__(self, batch: Batch, tokens: Tensor) -> Tensor:
        shape = tokens.shape[:2]
        own = batch.index[:, None, None].expand(*shape, 1)

        # A negative must not share the example's input or reference. Draw too many, and keep the valid ones.
        drawn = torch.randint(len(self.documents), (*shape, 4 * self.pool_size), device=own.device)
        differs = (self.text_ids[drawn] != self.text_ids[own]).all(3)
        is_valid, kept = differs.float().topk(self.pool_size - 1)
        pools = torch.cat([own, drawn.gather(2, kept)], 2)  # [B, K, pool]
        is_duplicate = pad(is_valid == 0, (1, 0))  # true only if too few valid negatives were drawn

        words = batch.words(tokens)
        queries = self.retriever.query(words).view(*shape, 1, -1)
        cosines = (queries * self.documents[pools]).sum(3)
        cosines = cosines.masked_fill(is_duplicate, -torch.inf)
        has_words = (words[:, 0] >= FIRST_WORD).view(shape)
        return reciprocal_rank(cosines) * has_words


def reward_terms(args: Args, retrieval: RetrievalReward | None, batch: Batch, tokens: Tensor) -> Tensors:
    """The total `reward` and each of its terms, for the log. The optional terms keep the text readable."""
    if retrieval:
        terms = {"retrieval": retrieval(batch, tokens)}
    else:
        terms = {"bleu": bleu_reward(batch, tokens, args.bleu_variant)}
    if args.bleu_weight:
        terms["added_bleu"] = args.bleu_weight * bleu_reward(batch, tokens)
    if args.repeat_penalty:
        terms["repeats"] = -args.repeat_penalty * repeated_ngrams(tokens, args.repeat_order)
    return summed(**terms)


# The baseline and the losses


def gae(args: Args, rewards: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Generalised advantage estimates [B, K, T], from the critic's values [B, K, T], which are 0 on padding.

    An output's reward [B, K] is paid at its last token, even if the length limit cut the output off.
    """
    is_last = mask & ~pad(mask[..., 1:], (0, 1))
    next_values = pad(values[..., 1:], (0, 1))
    deltas = rewards[..., None] * is_last + args.gamma * next_values - values

    # A[t] = the sum over u >= t of (gamma * lambda)^(u - t) * delta[u]. One product replaces the usual reversed loop.
    steps = torch.arange(mask.shape[2], device=mask.device)
    delay = (steps[:, None] - steps).clamp(min=0)  # [T, T]
    discount = ((args.gamma * args.gae_lambda) ** delay).tril()  # [u, t]
    with ranks.without_tf32():  # TF32 would round rewards such as 100.00 and 100.03 to the same number
        return deltas @ discount


def subtract_baseline(args: Args, rewards: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """rewards [B, K] and the critic's values [B, K, T] -> advantages [B, K, T]. Only two baselines use values."""
    if args.baseline == "group":
        std, mean = torch.std_mean(rewards, 1, keepdim=True)
        rewards = (rewards - mean) / (std + 1e-4)
    advantages = rewards[..., None] * mask
    if args.baseline in ("both", "critic"):
        advantages = gae(args, rewards, values, mask)

    # Leave one out: subtract the other samples' mean first-token advantage. That does not depend on this sample, so it
    # adds no bias. Averaging the differences between samples makes the result exactly 0 when all rewards are equal.
    if args.baseline in ("both", "loo"):
        first = advantages[..., :1]  # [B, K, 1]
        differences = first - first.mT  # [B, K, K]
        first_minus_others = differences.sum(2, keepdim=True) / (args.samples - 1)
        advantages = advantages - first + first_minus_others
    return advantages


def critic_loss(args: Args, values: Tensor, rewards: Tensor, mask: Tensor) -> tuple[Tensor, Tensors]:
    """The summed squared error of the critic's values [B, K, T], and what to log."""
    # As in PPO, the targets are the values plus their GAE advantages. With gamma 1 and lambda 1, that is the reward.
    errors = gae(args, rewards, values.detach(), mask)
    returns = values.detach() + errors
    loss = (values - returns).square().sum()

    # The explained variance is 1 for a perfect critic, and 0 for one that always predicts the mean.
    def squared_deviations(x: Tensor) -> Tensor:
        mean = x.sum() / mask.sum()
        return ((x - mean) * mask).square().sum()

    total = squared_deviations(returns)
    explained = torch.where(total > 1e-8, 1 - squared_deviations(errors) / total, 0)
    return loss, {
        "losses/value_loss": loss / ranks.average(mask.sum()),
        "losses/explained_variance": explained,
    }


def xe_loss(args: Args, actor: Generator, memory: Tensors, batch: Batch) -> tuple[Tensor, Tensor]:
    """The references' summed cross-entropy: with label smoothing to train on, and without it to log."""
    scored = teacher_force(actor, memory, batch.targets, forbid=False, slice_size=args.slice_size)
    nll = -scored.log_prob().sum()
    if not args.label_smoothing:
        return nll, nll
    return torch.lerp(nll, -scored.mean_log_prob().sum(), args.label_smoothing), nll


def actor_loss(
    args: Args,
    actor: Generator,
    pre_rl_model: Generator | None,
    memory: Tensors,
    batch: Batch,
    tokens: Tensor,
    advantages: Tensor,
) -> tuple[Tensor, Tensors]:
    """The actor's loss, as at the top of this file, and the values to log.

    It is a sum over tokens and a mean over samples. Dividing by the number of sampled tokens would bias it.
    """
    # Score the samples in one pass, with gradients. Each method of `scored` gives [B, K, T], with 0 on padding.
    score = partial(teacher_force, tokens=tokens, temperature=args.temperature, slice_size=args.slice_size)
    scored = score(actor, memory)
    log_prob = scored.log_prob()
    token_count = (tokens != PAD).sum()
    loss = -(advantages * log_prob).sum(2).mean()
    log = {
        "losses/policy_loss": loss,
        "losses/entropy": -log_prob.sum() / token_count,
    }

    if args.ent_coef:
        entropy = scored.entropy().sum(2).mean()
        loss = loss - args.ent_coef * entropy
    if pre_rl_model:
        pre_rl_memory = pre_rl_model.encode(batch.inputs)
        kl = scored.kl(score(pre_rl_model, pre_rl_memory))
        loss = loss + args.kl_coef * kl.sum(2).mean()
        log["losses/kl_to_start"] = kl.sum() / token_count
    if args.nll_weight:
        supervised_loss, nll = xe_loss(args, actor, memory, batch)
        loss = loss + args.nll_weight * supervised_loss / len(batch)
        log["losses/xe_loss"] = nll / (batch.targets != PAD).sum()
    return loss, log


def retriever_loss(args: Args, retriever: Retriever, batch: Batch) -> Tensor:
    """A ranking loss: each query should score its own input above the other inputs of the batch."""
    # Pick one random reference of each input as its query. Real references get a bonus of 1, so padding never wins.
    is_reference = batch.queries[..., 0] != PAD  # [B, refs]
    chosen = (torch.rand_like(is_reference.float()) + is_reference).argmax(1)
    queries = batch.queries.take_along_dim(chosen[:, None, None], 1)[:, 0]  # [B, T]
    cosines = retriever.query(queries) @ retriever.document(batch.sources).T  # [B, B]

    if args.retriever_model == "bag":
        own = torch.arange(len(batch), device=cosines.device)
        return cross_entropy(7 * cosines, own)  # a larger scale than 7 overfits
    hinges = (args.margin - cosines.diagonal()[:, None] + cosines).relu()
    negatives = hinges.numel() - len(batch)  # all but the diagonal
    return (hinges.sum() - hinges.trace()) / max(1, negatives)


# The updates, one function for each phase. Without --micro-batch-size, each loop over micro-batches runs once.


def rl_update(
    args: Args,
    logger: Logger,
    actor: Generator,
    critic: Seq2Seq,
    pre_rl_model: Generator | None,
    optimizers: dict[str, optim.Optimizer],
    whole_batch: Batch,
    reward: Reward,
) -> None:
    """Sample, reward, subtract the baseline, and learn.

    The actor learns if `optimizers` has "optimizer", and the critic if it has "critic_optimizer".
    """
    token_count: Tensor | int = 0
    for batch in whole_batch.split(args.micro_batch_size):
        # Encode once, with gradients, for both the sampling and the scoring below.
        with actor.autocast(), torch.set_grad_enabled("optimizer" in optimizers):
            memory = actor.encode(batch.inputs)
            tokens = sample(actor, memory, args.samples, args.max_length, args.temperature)
        rewards = reward(batch, tokens)
        mask = tokens != PAD  # [B, K, T]

        # The critic predicts the reward before each token. The advantages use its values from before its own step.
        values = torch.zeros_like(mask.float())
        if "critic_optimizer" in optimizers:
            with actor.autocast():
                values = critic.values(batch.sources, tokens)
            loss, log = critic_loss(args, values, rewards["reward"], mask)
            loss.backward()
            logger.add(log)
            token_count += ranks.average(mask.sum())
        advantages = subtract_baseline(args, rewards["reward"], values.detach(), mask)
        logger.add_samples(batch, tokens, rewards, advantages)

        if "optimizer" in optimizers:
            with actor.autocast():
                loss, log = actor_loss(args, actor, pre_rl_model, memory, batch, tokens, advantages)
            share = len(batch) / len(whole_batch)
            (share * loss).backward()
            logger.add(log)

    if "critic_optimizer" in optimizers:  # the critic's loss is a mean over the tokens of all micro-batches
        for weight in critic.parameters():
            if weight.grad is not None:
                weight.grad /= token_count
        optimizer_step(args, logger, critic, optimizers["critic_optimizer"], "critic_")
    if "optimizer" in optimizers:
        optimizer_step(args, logger, actor, optimizers["optimizer"])


def xe_update(args: Args, logger: Logger, actor: Generator, optimizer: optim.Optimizer, whole_batch: Batch) -> None:
    """Cross-entropy, as a mean over the references' tokens."""
    token_count = ranks.average((whole_batch.targets != PAD).sum())
    nlls = []
    for batch in whole_batch.split(args.micro_batch_size):
        with actor.autocast():
            memory = actor.encode(batch.inputs)
            loss, nll = xe_loss(args, actor, memory, batch)
        (loss / token_count).backward()
        nlls.append(nll.detach())
    logger.add({"losses/xe_loss": sum(nlls) / token_count, "tokens": token_count})
    optimizer_step(args, logger, actor, optimizer)


def make_optimizer(args: Args, network: nn.Module) -> optim.Optimizer:
    options = {"betas": (0.9, 0.98), "fused": True} if args.optimizer == "adam" else {}
    return build_optimizer(args.optimizer, network, args.optimizer_options, **options)


def optimizer_step(args: Args, logger: Logger, network: nn.Module, optimizer: optim.Optimizer, name: str = "") -> None:
    ranks.average_gradients(network)
    grad_norm = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    logger.add({f"charts/{name}grad_norm": grad_norm})


def set_lr(logger: Logger, optimizer: optim.Optimizer, lr: float) -> None:
    optimizer.param_groups[0]["lr"] = lr
    logger.add({"charts/learning_rate": lr})


def plateau_factor(args: Args, history: list[dict[str, float]], metric: str) -> float:
    """--plateau-decay, multiplied in once for each of the phase's validations that was worse than the one before."""
    sign = -1 if metric == "perplexity" else 1
    scores = [sign * row[metric] for row in history[args.decay_after - 1 :]]
    worse = sum(new < old for old, new in pairwise(scores))
    return args.plateau_decay**worse


def lr_factor(args: Args, history: list[dict[str, float]], metric: str, step: Step) -> float:
    factor = plateau_factor(args, history, metric)
    if args.anneal_lr:
        factor *= step.warm_up_and_decay
    return factor


def stop_at_min_lr(args: Args, run: Run, peak_lr: float, metric: str) -> None:
    if peak_lr * plateau_factor(args, run.state.history, metric) < args.min_lr:
        run.end_phase("as the learning rate is below --min-lr")


def after_validation(args: Args, run: Run, valid: Evaluation, networks: dict[str, Any]) -> None:
    if args.keep_checkpoints:
        run.save(f"step_{run.state.global_step}.pt", valid, **networks)
    if 0 < args.patience <= run.state.validations_since_best:
        run.end_phase(f"after {args.patience} validations without a new best")


# The phases that only --reward retrieval has


def train_retriever(args: Args, run: Run, phase: Phase, retriever: Retriever, train: Split, valid: Split) -> None:
    """Teach it to find each example's source, with a reference as the query. It keeps its best weights."""
    # A large epsilon keeps Adam from moving a bag's rare words as far as its frequent ones.
    epsilon = 1e-4 if args.retriever_model == "bag" else 1e-8
    optimizer = optim.Adam(retriever.parameters(), betas=(0.9, 0.98), eps=epsilon, fused=True)
    checkpoint = f"{phase.name}.pt"
    networks: dict[str, Any] = {phase.name: retriever}
    retriever.train()
    for step in run.steps(phase, retriever=retriever, optimizer=optimizer):
        factor = step.warm_up_and_decay if args.anneal_lr else 1
        set_lr(run.logger, optimizer, args.retriever_lr * factor)
        batch = train.batch(step.index())
        loss = retriever_loss(args, retriever, batch)
        loss.backward()
        token_count = (batch.queries[:, 0] != PAD).sum()
        run.logger.add({"losses/ranking_loss": loss, "tokens": token_count})
        optimizer_step(args, run.logger, retriever, optimizer)
        if step.validation_due:
            score = mrr(search(args, retriever, valid))
            evaluation = Evaluation({"mrr": score})
            is_best = run.save_if_best(checkpoint, score, evaluation, ties_win=True, **networks)
            run.logger.validation(phase, evaluation, "mrr", is_best, prefix=f"valid_{phase.name}")
            after_validation(args, run, evaluation, networks)
    if phase.total:
        run.load(checkpoint, **networks)
    retriever.eval()


def search(args: Args, retriever: Retriever, split: Split) -> Tensor:
    """The cosines [N, pool] of each example's first reference with a pool of sources, its own source first."""
    queries = split.target.first_as_input(split.refs)
    return retriever.search(queries, split.sources, args.pool_size)


def mrr(cosines: Tensor) -> float:
    """The mean reciprocal rank."""
    return reciprocal_rank(cosines).mean().item()


def annotate(args: Args, actor: Generator, data: PairData) -> dict[str, list[str]]:
    """The actor's output for every input of every split. No output repeats a token."""
    annotations = {}
    write = partial(decode, mask_repeats=True, outputs_at_once=outputs_at_once(args))
    for name, split in {"train": data.train, **data.held_out}.items():
        annotations[name] = write(actor, split, args.eval_beam_size, args.max_length) if split else []
    return annotations


def search_annotations(
    args: Args, run: Run, phase: Phase, searcher: Retriever, data: PairData, annotations: dict[str, list[str]]
) -> Tensors:
    """Train the searcher to find an example by its annotation, and then `search` every held-out split with it."""
    train = data.train.with_sources(annotations["train"])
    held_out = {name: split.with_sources(annotations[name]) for name, split in data.held_out.items()}
    train_retriever(args, run, phase, searcher, train, held_out["valid"])
    return {name: search(args, searcher, split) for name, split in held_out.items()}


def with_search_scores(
    evaluations: dict[str, Evaluation], by_input: Tensors, by_judge: Tensors, by_annotation: Tensors
) -> dict[str, Evaluation]:
    """CoaCor's end use: do the annotations help references to find their inputs? The cosines are given by split."""

    def mrr_of_mix(split: str, weight: float) -> float:
        return mrr(by_input[split].lerp(by_annotation[split], weight))

    weights = [tenths / 10 for tenths in range(11)]
    best_weight = max(weights, key=lambda weight: mrr_of_mix("valid", weight))
    extended = {}
    for split, evaluation in evaluations.items():
        scores = {
            "search_by_input": mrr(by_input[split]),
            "search_by_input_twice": mrr(by_input[split] + by_judge[split]),  # two retrievers, and no annotations
            "search_by_annotation": mrr(by_annotation[split]),
            "search_by_both": mrr_of_mix(split, best_weight),
            "search_weight": best_weight,
        }
        extended[split] = replace(evaluation, scores=evaluation.scores | scores)
    return extended


# The run


def inherit_architecture(args: Args, init: Checkpoint) -> None:
    """Take the sizes of the networks that the checkpoint holds. Flags still set the sizes of any others."""
    network_of = {"critic_width": "critic", "retriever_width": "retriever", "retriever_model": "retriever"}
    sizes = {}
    for name, size in init.model.get("architecture", {}).items():
        if network_of.get(name, "generator") in init.states:
            sizes[name] = size
    inherit(args, sizes | model_flags(init))


def fill_in_decoding(args: Args, start: Checkpoint | None, subwords: Subwords | None) -> None:
    """Set the flags for decoding that were not given: as the checkpoint has them, or else to their defaults."""
    if start:
        saved = saved_decoding(start)
        fill_in(args, max_source_length=saved.max_source_length, max_length=saved.max_length)
        fill_in(args, eval_beam_size=saved.eval_beam_size)
        if "mask_repeats" not in given_flags(args):
            args.mask_repeats = saved.mask_repeats
    if subwords:  # `load_pairs` fits --max-length to the references
        fill_in(args, max_source_length=subwords.input_limit)
    else:
        fill_in(args, max_source_length=120, max_length=20 if args.reward == "retrieval" else 50)
    fill_in(args, eval_beam_size=1)


def outputs_at_once(args: Args) -> int:
    """How many outputs are decoded together. A pretrained actor then needs no more memory than in training."""
    if args.model:
        return (args.micro_batch_size or args.batch_size) * args.samples
    return OUTPUTS_AT_ONCE


def fill_in_defaults(args: Args, data: PairData, init_networks: list[str], has_rl: bool) -> None:
    """Set the flags whose defaults depend on other flags or on the data. `fill_in` sets a flag only once."""
    if not data.has_refs:
        args.xe_epochs = args.nll_weight = 0
    if args.model and args.lora_rank:
        fill_in(args, xe_lr=1e-3, lr=7e-4)
    if args.model:  # a small critic that starts from scratch predicts a pretrained actor's rewards poorly
        fill_in(args, xe_lr=3e-4, lr=1e-4, baseline="loo")
    is_retrieval = args.reward == "retrieval"
    if is_retrieval:
        fill_in(args, lr=1e-3)
    fill_in(args, xe_lr=4e-3, lr=5e-4, baseline="both")
    fill_in(args, retriever_batch_size=args.batch_size, min_count=data.min_count, max_length=data.target.max_length)

    # If only the rank is rewarded, the actor learns to repeat keywords. These terms keep its text readable.
    if is_retrieval and not args.reward_fn:
        fill_in(args, kl_coef=0.02, nll_weight=0.005, repeat_penalty=0.15, repeat_order=1, bleu_weight=1.0)
    fill_in(args, kl_coef=0.0, nll_weight=0.0, repeat_penalty=0.0, repeat_order=2, bleu_weight=0.0)

    # The actor and the retrievers of --init skip their pretraining. Its critic does not, as the reward may be new.
    if "generator" in init_networks:
        fill_in(args, xe_epochs=0)
    if "judge" in init_networks:
        fill_in(args, retriever_epochs=0)
    if not has_rl:
        fill_in(args, critic_epochs=0)

    # On small data a phase takes more epochs, so that it has enough updates.
    def enough(epochs: float, updates: int, batch_size: int) -> float:
        return data.train.enough_epochs(epochs, updates, batch_size) if data.train else epochs

    xe_epochs = 3 if is_retrieval else 6
    xe_updates = 60 if args.model else 300
    fill_in(args, xe_epochs=enough(xe_epochs, xe_updates, args.batch_size))
    fill_in(args, critic_epochs=enough(0.1, 40, args.batch_size))
    retriever_epochs = enough(4, 100, args.retriever_batch_size)
    fill_in(args, retriever_epochs=retriever_epochs)

    # If the actor does not change, the searcher of --init is used without training. --search-epochs then stays None.
    if not is_retrieval:
        fill_in(args, search_epochs=0)
    elif "searcher" not in init_networks or args.xe_epochs or has_rl:
        fill_in(args, search_epochs=retriever_epochs)


def check_model_flags(args: Args, subwords: Subwords | None) -> None:
    if args.model and (not subwords or args.model != subwords.model):
        raise InputError(f"--model {args.model}: the run in --run-dir began with another model")
    if not subwords and (args.prompt != "{src}" or args.template_options):
        raise InputError("--prompt and --template-options are for a pretrained --model, and this run has none")


def check_flags(args: Args, data: PairData) -> None:
    if args.baseline not in ("critic", "none") and args.samples < 2:
        raise InputError(f"--baseline {args.baseline} compares samples. Raise --samples, or use --baseline critic")
    if args.reward == "retrieval":
        if min(args.pool_size, args.retriever_batch_size) < 2:
            raise InputError("--reward retrieval ranks inputs, so --pool-size and the batch size must be 2 or more")
        if not data.has_refs:
            raise InputError("--reward retrieval needs references, and --data has none")
        if not data.train and (args.retriever_epochs or args.search_epochs):
            raise InputError("--data has no training split, so --retriever-epochs and --search-epochs must be 0")
    if not data.train and args.critic_epochs:
        raise InputError("--data has no training split, so --critic-epochs must be 0")


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    run = Run(args, SCRIPT, args.data, predict_only=bool(args.predict))
    args = run.args  # on a resume, flags that you do not give keep their saved values
    if run.finished:
        return run.results
    device = ranks.choose_device(args.cuda, args.torch_deterministic)

    # With --init, the networks, their sizes and the decoding settings come from the checkpoint.
    init = run.load_init(args.init, "text to text")
    start = run.last or init  # `run.last` is the checkpoint that a stopped run resumes from
    if init:
        inherit_architecture(args, init)
    subwords = choose_subwords(  # the tokeniser of a pretrained actor, or None
        args.model,
        start,
        prompt=args.prompt,
        languages=args.languages,
        lora_rank=args.lora_rank,
        template_options=args.template_options,
    )
    check_model_flags(args, subwords)
    args.model = subwords.model if subwords else None
    fill_in_decoding(args, start, subwords)
    model_class, sizes = choose_model(args, subwords)

    if init and args.predict:
        decoding = Decoding(args.max_source_length, args.max_length, args.eval_beam_size, args.mask_repeats)
        predictor = Predictor(init, decoding, device, model_class, subwords, args.bf16)
        predictor.model.set_speed(args.bf16, args.compile)
        run.save_predictions(predictor.predict(args.predict, args.fields), args.predict)
        return None

    # Load the reward and the data.
    own_reward = OwnReward(args.reward_fn) if args.reward_fn else None
    is_retrieval = args.reward == "retrieval"
    has_rl = bool(args.rl_epochs if args.rl_steps is None else args.rl_steps)
    init_networks = list(init.states) if init else []  # the names of the networks that --init holds
    has_xe = "generator" not in init_networks if args.xe_epochs is None else args.xe_epochs > 0
    data = load_pairs(
        args.data,
        subwords,
        eval_files=args.eval_files,
        fields=args.fields,
        tokenized=args.tokenized,
        min_count=args.min_count,
        max_source_length=args.max_source_length,
        max_length=args.max_length,
        eval_limit=args.eval_limit,
        device=device,
        start=start,
        will_train=has_xe or has_rl,
        has_own_reward=bool(own_reward),
    )
    train = data.train
    fill_in_defaults(args, data, init_networks, has_rl)
    check_flags(args, data)
    if own_reward:
        own_reward.try_out(data.valid)

    # Build the actor, and the critic. The critic reads the input as words, and the output as the actor's tokens.
    torch.manual_seed(stable_hash(args.seed))
    if subwords:
        actor = model_class(subwords, init, args.bf16)
        vocab_sizes = len(data.source), len(actor.get_buffer("logit_mask"))
    else:
        vocab_sizes = len(data.source), len(data.target)
        actor = model_class(vocab_sizes, args.dropout, **sizes)
    critic = Seq2Seq(vocab_sizes, args.dropout, args.critic_width, **lstm_options(args), critic=True)
    if not init:
        for network in [critic] if subwords else [actor, critic]:
            initialise(args, network, data, outputs_are_words=not subwords)
    elif "generator" in init_networks:
        restore_generator(init, actor)
    actor.to(device).set_speed(args.bf16, args.compile)
    optimizer = make_optimizer(args, actor)

    # Build the retrievers. Then all the actor's helpers get any weights that --init holds for them.
    retrievers = {}
    searcher = None
    if is_retrieval:
        retrievers["retriever"] = build_retriever(args, data.target.words, data.source.words)
        retrievers["judge"] = build_retriever(args, data.target.words, data.source.words)
        if args.search_epochs != 0:
            searcher = build_retriever(args, data.target.words, data.target.words)
    for name, helper in {"critic": critic, **retrievers, "searcher": searcher}.items():
        if helper and init and name in init_networks:
            init.restore(**{name: helper})
        if helper:
            helper.to(device).eval()
    networks: dict[str, Any] = {"generator": actor, **retrievers}  # what xe.pt and best.pt hold

    # Plan the phases, and start the run. Every checkpoint stores the description, for `common.load` and --init.
    xe = Phase("xe", len(train), args.batch_size, args.xe_epochs, eval_every=args.eval_every)
    critic_only = Phase("critic", len(train), args.batch_size, args.critic_epochs, eval_every=args.eval_every)
    rl = Phase("rl", len(train), args.batch_size, args.rl_epochs, args.rl_steps, eval_every=args.eval_every)
    search_epochs = args.search_epochs or 0
    searching = Phase("searcher", len(train), args.retriever_batch_size, search_epochs, eval_every=args.eval_every)
    architecture = {
        "width": args.width,
        **lstm_options(args),
        **sizes,
        "critic_width": args.critic_width,
        "retriever_width": args.retriever_width,
        "retriever_model": args.retriever_model,
    }
    decoding = Decoding(args.max_source_length, args.max_length, args.eval_beam_size, args.mask_repeats)
    description = data.description | describe_class(actor)
    description |= {"architecture": architecture, "actor_sizes": sizes, "decoding": asdict(decoding)}
    run.watch_reward(own_reward, rl)
    run.start(description, data.fingerprint)

    # An `Evaluation` has `scores`, a dict to which you may add, and `predictions`, with a dict of `id` and `text` for
    # each input. To pick checkpoints by your own score, add it in `evaluate`, and set `xe_metric` and `metric` to it.
    bleu_settings = choose_bleu_settings(data, codenn=args.bleu_variant == "codenn")
    mrr_retrievers = {"mrr": retrievers["retriever"], "judge_mrr": retrievers["judge"]} if is_retrieval else {}
    xe_metric = "mrr" if is_retrieval else "sentence_bleu"  # this score picks xe.pt. Higher is better
    if not data.has_refs:
        xe_metric = "reward"
    metric = "reward" if own_reward else xe_metric  # and this one picks best.pt in all later phases

    @cache_by_weights(actor)
    def evaluate(split: Split, beam_size: int) -> Evaluation:
        return evaluate_pairs(
            actor,
            split,
            beam_size,
            bleu_settings,
            mask_repeats=args.mask_repeats,
            reward=own_reward,
            retrievers=mrr_retrievers,
            pool_size=args.pool_size,
            outputs_at_once=outputs_at_once(args),
        )

    def evaluate_held_out(beam_size: int) -> dict[str, Evaluation]:
        return {name: evaluate(split, beam_size) for name, split in data.held_out.items()}

    def validate(phase: Phase) -> None:
        valid = evaluate(data.valid, args.eval_beam_size)
        name = xe_metric if phase is xe else metric
        score = valid.scores[name]
        if phase is xe:  # on a tie, keep the later checkpoint
            is_best = run.save_if_best("xe.pt", score, valid, ties_win=True, copy_to="best.pt", **networks)
        else:
            is_best = run.save_if_best("best.pt", score, valid, **networks)
        run.logger.validation(phase, valid, name, is_best)
        after_validation(args, run, valid, networks)

    # Phase 0, for retrieval: train the retriever that gives the reward, and the judge.
    for name, retriever in retrievers.items():
        phase = Phase(name, len(train), args.retriever_batch_size, args.retriever_epochs, eval_every=args.eval_every)
        train_retriever(args, run, phase, retriever, train, data.valid)

    # Phase 1: imitate the references. If training never beats the weights of --init or --model, they are kept.
    # `run.steps` yields and seeds the updates. It saves the actor and the optimiser, and restores them on a resume.
    if (subwords or "generator" in init_networks or not xe.total) and not run.has_begun(xe):
        validate(xe)
    for step in run.steps(xe, generator=actor, optimizer=optimizer):
        set_lr(run.logger, optimizer, args.xe_lr * lr_factor(args, run.state.history, "perplexity", step))
        xe_update(args, run.logger, actor, optimizer, train.batch(step.index()))
        if step.validation_due:
            validate(xe)
            stop_at_min_lr(args, run, args.xe_lr, "perplexity")

    # RL starts from xe.pt. For comparison, xe.pt is also tested with beam search.
    run.load("xe.pt", generator=actor)
    before = evaluate_held_out(args.eval_beam_size)
    control = evaluate_held_out(args.control_beam_size) if args.control_beam_size > args.eval_beam_size else None

    # From here on dropout is off, so the actor that scores a sample is the one that sampled it.
    actor.eval()
    retrieval = RetrievalReward(retrievers["retriever"], train, args.pool_size) if is_retrieval and train else None
    reward = own_reward or partial(reward_terms, args, retrieval)
    if not args.keep_moments:
        optimizer = make_optimizer(args, actor)
    optimizers = {"optimizer": optimizer}

    # Phase 2: the critic learns to predict the rewards of the actor's samples. The actor does not learn.
    has_critic = args.baseline in ("both", "critic")
    if has_critic:
        critic_optimizer = optimizers["critic_optimizer"] = make_optimizer(args, critic)
        critic_alone = {"critic_optimizer": critic_optimizer}
        saved_optimizers = optimizers if args.keep_moments else critic_alone
        for step in run.steps(critic_only, critic=critic, **saved_optimizers):
            set_lr(run.logger, critic_optimizer, args.critic_lr)
            rl_update(args, run.logger, actor, critic, None, critic_alone, train.batch(step.index()), reward)
        networks["critic"] = critic
        if critic_only.total and not run.has_begun(rl):
            run.add_to_checkpoint("xe.pt", critic=critic)

    # Phase 3: RL, in which both learn. It has to beat xe.pt to become best.pt.
    if not run.has_begun(rl):
        run.reset_best("best.pt", before["valid"].scores[metric], before["valid"], **networks)
    pre_rl_model = frozen_copy(actor) if args.kl_coef else None
    plateau_metric = "codenn_bleu" if metric == "sentence_bleu" and args.bleu_variant == "codenn" else metric
    for step in run.steps(rl, **networks, **optimizers):
        factor = lr_factor(args, run.state.history, plateau_metric, step)
        set_lr(run.logger, optimizer, args.lr * factor)
        if has_critic:
            critic_optimizer.param_groups[0]["lr"] = args.critic_lr * factor
        rl_update(args, run.logger, actor, critic, pre_rl_model, optimizers, train.batch(step.index()), reward)
        if step.validation_due:
            validate(rl)
            stop_at_min_lr(args, run, args.lr, plateau_metric)

    # A phase of your own goes here: a `Phase`, and a loop over `run.steps` that calls `validate` as the one above does.

    # Test the last weights, and then those of best.pt. A run that resumes in phase 4 no longer has the last weights,
    # so their scores are kept in `notes`, which is saved with the run.
    if run.has_begun(searching):
        last = {name: Evaluation(scores) for name, scores in run.state.notes.get("final", {}).items()}
    else:
        last = evaluate_held_out(args.eval_beam_size)
        run.state.notes["final"] = {name: evaluation.scores for name, evaluation in last.items()}
    best_step = run.load("best.pt", generator=actor)
    best = evaluate_held_out(args.eval_beam_size)

    # Phase 4, for retrieval: search with the annotations of best.pt, and as a control with those of xe.pt.
    if searcher:
        by_input = {name: search(args, retrievers["retriever"], split) for name, split in data.held_out.items()}
        by_judge = {name: search(args, retrievers["judge"], split) for name, split in data.held_out.items()}
        annotations = annotate(args, actor, data)
        for name, split in {"train": train, **data.held_out}.items():
            pairs = zip(split.examples, annotations[name], strict=True)
            rows = [{"id": example["id"], "text": text} for example, text in pairs]
            write_text(run.dir / f"annotations_{name}.jsonl", json_lines(rows))

        xe_searcher = copy.deepcopy(searcher)
        by_annotation = search_annotations(args, run, searching, searcher, data, annotations)
        best = with_search_scores(best, by_input, by_judge, by_annotation)
        run.add_to_checkpoint("best.pt", searcher=searcher)
        if searching.total and has_rl:
            if best_step > run.updates_of(rl).start:  # otherwise best.pt holds the actor of xe.pt
                run.load("xe.pt", generator=actor)
                annotations = annotate(args, actor, data)
                run.load("best.pt", generator=actor)
            xe_searching = replace(searching, name="xe_searcher")
            by_annotation = search_annotations(args, run, xe_searching, xe_searcher, data, annotations)
            before = with_search_scores(before, by_input, by_judge, by_annotation)

    if isinstance(actor, Pretrained):
        actor.export(run.dir / "model", args.eval_beam_size, args.max_length, args.mask_repeats, args.export_merged)
    constant_metric = None if is_retrieval else "sentence_bleu"
    report = Report(metric, before, best, last, run.updates_of(rl), best_step, control, constant_metric)
    report.constant_advice = "" if subwords else "A pretrained --model needs far less data"
    return run.finish(report, prediction_files(data, best))


if __name__ == "__main__":
    launch(main, Args)
