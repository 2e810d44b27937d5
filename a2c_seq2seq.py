# Docs and results: docs/a2c_seq2seq.md
"""Advantage actor-critic for text-to-text tasks (Nguyen et al., 2017), rewarded by BLEU or by retrieval rank
(CoaCor: Yao et al., 2019).

The actor, which writes the outputs, is first trained to imitate the references. The critic then learns to predict the
reward of the actor's samples. In RL, both learn: sample K outputs y for each input x, and minimise
    actor:  -sum_t A_t * log p(y_t | x, y_<t) - ent_coef * entropy + kl_coef * KL(p || p before RL)
            + nll_weight * the supervised loss
    critic: mean_t (R - V_t)^2,
where R is the reward of y, V_t is the critic's value of (x, y_<t), and the papers' advantage is A_t = R - V_t.
Departures from the papers: by default A_t also subtracts the other samples' mean of R - V_0, dropout is off in RL, the
networks are smaller and modernised, and the retriever learns from all negatives in its batch.

--reward retrieval trains three more networks of one kind, each of which finds a document for a query:
    retriever: finds an input, with an output as the query. The input's rank gives the reward.
    judge:     does the same with other weights, and only evaluates. It shows whether RL exploits the retriever.
    searcher:  after RL, finds an input by the actor's output for it (its "annotation"), with a reference as the query.

    python a2c_seq2seq.py --reward retrieval

The method is `reward_terms`, `subtract_baseline`, `actor_loss` and `critic_loss`, which `rl_update` calls.
Shapes: B inputs, K outputs for each, T tokens. "xe" is the supervised phase, named for its cross-entropy loss.
`memory` is the encoder's output, a dict of tensors. `ranks` are the processes under torchrun. Checkpoints store the
actor under the name "generator".
"""

import copy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim
from torch.nn.functional import cross_entropy, pad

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
from common.metrics.bleu import bleu_counts, codenn_bleu, sentence_bleu, text_counts
from common.metrics.ngrams import repeated_ngrams
from common.models.generator import Generator, Tensors, frozen_copy
from common.padding import FIRST_WORD, PAD, send, without_end
from common.pairs.retriever import Retriever, reciprocal_rank
from common.pairs.seq2seq import Seq2Seq
from common.pairs.task import Batch, Split, TextToText, load_pairs
from common.rewards import Reward, summed
from common.run import Evaluation, Logger, Results, Run, Step
from common.scoring import teacher_force
from common.task import predict

SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__
_GENERATOR_CLASS = Seq2Seq  # for a model of your own, define a subclass above this line and name it here


# Plain types work too. Positive[...] and its like check a range, and Auto[...] is None until a default is filled in.
@dataclass
class Args:
    exp_name: str = SCRIPT
    """the name of this experiment"""
    seed: int = 1
    """seeds the weights, the batch order and the samples"""

    # The most used flags
    data: str | None = None
    """a file or folder of text pairs, or with --reward-fn of inputs alone (default: a generated toy task)"""
    run_dir: str | None = None
    """the run's folder, or else a new one under runs/; a run that it holds is resumed"""
    init: str | None = None
    """a checkpoint to start from; the actor and retrievers in it skip their pretraining, unless you give epochs"""
    predict: str | None = None
    """with --init: write an output for each input in this file, and do not train"""
    reward: Literal["bleu", "retrieval"] = "bleu"
    """bleu is sentence BLEU; retrieval searches with the output as a query, and pays 1 / the rank of its input"""
    reward_fn: RewardFn = None
    """your own reward in place of the built-in: function(texts, examples) -> a number for each text"""
    xe_epochs: Epochs[Auto[float]] = None
    """supervised epochs (default: 6 for bleu, 3 for retrieval, more on small data, or 0 with --init)"""
    rl_epochs: Epochs[float] = 1.0
    """RL epochs"""
    rl_steps: NonNegative[int | None] = None
    """RL updates, in place of --rl-epochs"""
    lr: LearningRate[Auto[float]] = None
    """the actor's peak learning rate in RL (default: 5e-4; 1e-3 for retrieval; 1e-4 with --model; 7e-4 with LoRA)"""
    batch_size: Positive[int] = 64
    """the number of inputs in each update"""
    micro_batch_size: Positive[int | None] = None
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
    """epochs in which only the critic learns, before RL (default: 0.1, or more on small data)"""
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
    """the number of inputs that a query ranks, its own input included"""
    retriever_model: Literal["lstm", "bag"] = "lstm"
    """lstm is CoaCor's retriever, with a margin loss; bag is a bag of words with a softmax loss, and learns faster"""
    retriever_width: Positive[int] = 128
    """the size of the retrievers' word vectors and hidden states"""
    retriever_epochs: Epochs[Auto[float]] = None
    """training epochs for the retriever, and for the judge (default: 4, or more on small data)"""
    search_epochs: Epochs[Auto[float]] = None
    """training epochs for the searcher; 0 skips the search after RL (default: 4, or more on small data)"""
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
    slice_size: Positive[Auto[int]] = None
    """the most tokens projected onto the vocabulary at once, to save memory (default: as many as fill 128 MB)"""

    # The model
    model: str | None = None
    """a Hugging Face encoder-decoder or decoder-only model to use as the actor, in place of the small LSTM"""
    lora_rank: NonNegative[int] = 0
    """freeze --model and train LoRA adapters of this rank; 0 trains every weight"""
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
    """the size of the critic's hidden states; its other sizes are the LSTM actor's"""

    # Data and evaluation
    fields: tuple[str, ...] = ()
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
    eval_files: tuple[str, ...] = ()
    """more files to evaluate on before and after RL"""
    eval_every: Positive[int | None] = None
    """validate and save after this many updates (default: every epoch, or up to 25 updates on small data)"""
    eval_limit: Positive[int | None] = None
    """evaluate only the first this many examples of each split"""
    eval_beam_size: Positive[Auto[int]] = None
    """the beam width in evaluation and prediction (default: 1, which is greedy, or that of --init)"""
    control_beam_size: NonNegative[int] = 5
    """also evaluate the model before RL with a beam of this width, as a control for RL's gain; 0 skips that"""
    mask_repeats: bool = False
    """in evaluation and prediction, never write a token twice"""
    patience: NonNegative[int] = 0
    """stop a phase early after this many validations without a new best score; 0 never stops early"""
    keep_checkpoints: bool = False
    """also save a checkpoint at every validation, as step_N.pt"""

    # Device and tracking
    cuda: bool = True
    """use a GPU if there is one"""
    torch_deterministic: bool = True
    """on a GPU, use only kernels that give the same result every time; they are slower"""
    bf16: bool = False
    """train the actor and the critic with bfloat16 autocast; weights, log-probabilities and rewards stay float32"""
    compile: bool = False
    """on a GPU, replay decoding as CUDA graphs, which saves the time of launching its kernels"""
    track: bool = False
    """mirror the run to Weights & Biases"""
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
    """multiply the learning rate by this after each validation that is worse than the one before it"""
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
    if args.baseline in ("both", "critic"):
        advantages = gae(args, rewards, values, mask)
    else:
        advantages = rewards[..., None] * mask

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
    start_model: Generator | None,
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
    if start_model:
        start_memory = start_model.encode(batch.inputs)
        kl = scored.kl(score(start_model, start_memory))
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


# One update of each phase. Without --micro-batch-size, each loop over micro-batches runs once.


def rl_update(
    args: Args,
    logger: Logger,
    actor: Generator,
    critic: Seq2Seq,
    start_model: Generator | None,
    optimizers: dict[str, optim.Optimizer],
    whole_batch: Batch,
    reward: Reward,
) -> None:
    """Sample, reward, subtract the baseline, and learn. Only a network whose optimiser is given learns."""
    token_count: Any = 0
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
                loss, log = actor_loss(args, actor, start_model, memory, batch, tokens, advantages)
            share = len(batch) / len(whole_batch)
            (share * loss).backward()
            logger.add(log)

    if "critic_optimizer" in optimizers:  # its loss is a mean over the tokens, whose number is known only now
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


def plateau_factor(args: Args, run: Run, metric: str) -> float:
    """--plateau-decay, for each validation of this phase that was worse than the one before it."""
    sign = -1 if metric == "perplexity" else 1
    history = run.history[args.decay_after - 1 :]
    scores = [sign * row[metric] for row in history]
    worse = sum(new < old for old, new in pairwise(scores))
    return args.plateau_decay**worse


def lr_factor(args: Args, run: Run, metric: str, step: Step) -> float:
    factor = plateau_factor(args, run, metric)
    if args.anneal_lr:
        factor *= step.warm_up_and_decay
    return factor


# Retrieval's own phases


def train_retriever(
    args: Args,
    run: Run,
    phase: str,
    retriever: Retriever,
    epochs: float,
    splits: dict[str, Split],
) -> None:
    """Teach it to find sources by their references. It ends with the weights of its best validation."""
    # A large epsilon keeps Adam from moving a bag's rare words as far as its frequent ones.
    epsilon = 1e-4 if args.retriever_model == "bag" else 1e-8
    optimizer = optim.Adam(retriever.parameters(), betas=(0.9, 0.98), eps=epsilon, fused=True)
    retriever.train()
    train = splits["train"]
    saved: dict[str, Any] = {"retriever": retriever, "optimizer": optimizer}
    for step in run.steps(phase, len(train), epochs, batch_size=args.retriever_batch_size, **saved):
        set_lr(run.logger, optimizer, args.retriever_lr * lr_factor(args, run, "mrr", step))
        batch = train.batch(step.index())
        loss = retriever_loss(args, retriever, batch)
        loss.backward()
        token_count = (batch.queries[:, 0] != PAD).sum()
        run.logger.add({"losses/ranking_loss": loss, "tokens": token_count})
        optimizer_step(args, run.logger, retriever, optimizer)
        if step.validation_due:
            score = mrr(cosines(args, retriever, splits["valid"]))
            run.validate(Evaluation({"mrr": score}), {phase: score}, **{phase: retriever})
    if epochs:
        run.load(f"{phase}.pt", **{phase: retriever})
    retriever.eval()


def cosines(args: Args, retriever: Any, split: Split) -> Tensor:
    """Each example's first reference searches a pool of the split's sources, with its own in front: [N, pool]."""
    queries = split.target.as_read(split.refs)
    return retriever.search(queries, split.sources, args.pool_size)


def mrr(cosines: Tensor) -> float:
    return reciprocal_rank(cosines).mean().item()


def search(
    args: Args,
    run: Run,
    task: TextToText,
    phase: str,
    searcher: Retriever,
    stage: dict[str, Evaluation],
) -> None:
    """CoaCor's end use: real references search for their inputs, helped by the actor's annotations of those inputs.

    The MRRs of searching by the inputs, by their annotations, and by both, are added to the `stage`'s scores.
    """
    annotated = task.annotate(run.dir if phase == "searcher" else None)
    train_retriever(args, run, phase, searcher, args.search_epochs, annotated)
    weight = None  # of the annotations in the mix. It is chosen on validation, which comes first
    for name, split in task.held_out.items():
        by_input = cosines(args, task.networks["retriever"], split)
        by_judge = cosines(args, task.networks["judge"], split)
        by_annotation = cosines(args, searcher, annotated[name])
        by_both = {}
        for tenths in range(11):
            mixed = by_input.lerp(by_annotation, tenths / 10)
            by_both[tenths / 10] = mrr(mixed)
        if weight is None:
            weight = max(by_both, key=by_both.__getitem__)
        stage[name].scores |= {
            "search_by_input": mrr(by_input),
            "search_by_input_twice": mrr(by_input + by_judge),  # a second retriever helps with no annotations
            "search_by_annotation": mrr(by_annotation),
            "search_by_both": by_both[weight],
            "search_weight": weight,
        }


def fill_in_defaults(args: Args, task: TextToText, has_rl: bool) -> None:
    """Those that depend on other flags, or on the data. The first value that a flag gets stands."""
    if not task.has_refs:
        args.xe_epochs = args.nll_weight = 0
    if args.model and args.lora_rank:
        fill_in(args, xe_lr=1e-3, lr=7e-4)
    if args.model:  # a critic that starts from scratch is no match for it
        fill_in(args, xe_lr=3e-4, lr=1e-4, baseline="loo")
    is_retrieval = args.reward == "retrieval"
    if is_retrieval:
        fill_in(args, lr=1e-3)
    fill_in(args, xe_lr=4e-3, lr=5e-4, baseline="both")
    fill_in(args, retriever_batch_size=args.batch_size)

    # The rank alone pays for loops of keywords.
    if is_retrieval and not args.reward_fn:
        fill_in(args, kl_coef=0.02, nll_weight=0.005, repeat_penalty=0.15, repeat_order=1, bleu_weight=1.0)
    fill_in(args, kl_coef=0.0, nll_weight=0.0, repeat_penalty=0.0, repeat_order=2, bleu_weight=0.0)

    # A network that --init holds is not trained again, but for the critic, which must fit this run's reward.
    held = task.init.states if task.init else {}
    if "generator" in held:
        fill_in(args, xe_epochs=0)
    if "judge" in held:
        fill_in(args, retriever_epochs=0)
    if "searcher" in held and args.xe_epochs == 0 and not has_rl:  # it fits only an unchanged actor's outputs
        fill_in(args, search_epochs=0)
    if args.reward != "retrieval":
        fill_in(args, search_epochs=0)
    if not has_rl:
        fill_in(args, critic_epochs=0)

    # On small data a phase takes more epochs, so that it has enough updates.
    enough = task.train.enough_epochs
    xe_epochs = 3 if is_retrieval else 6
    xe_updates = 60 if args.model else 300
    fill_in(args, xe_epochs=enough(xe_epochs, xe_updates, args.batch_size))
    fill_in(args, critic_epochs=enough(0.1, 40, args.batch_size))
    retriever_epochs = enough(4, 100, args.retriever_batch_size)
    fill_in(args, retriever_epochs=retriever_epochs, search_epochs=retriever_epochs)

    if args.baseline not in ("critic", "none") and args.samples < 2:
        raise InputError("the baseline compares samples. Raise --samples, or use --baseline critic")
    if is_retrieval and min(args.pool_size, args.retriever_batch_size) < 2:
        raise InputError("--reward retrieval ranks inputs, so --pool-size and the batch size must be 2 or more")


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    run = Run(args, SCRIPT, "text to text")
    args = run.args
    if run.finished:
        return run.results
    if args.predict:
        predict(run, _GENERATOR_CLASS)
        return None

    # Load the data, and build the networks. Checkpoints hold those in `task.networks`.
    task = load_pairs(run, _GENERATOR_CLASS)
    actor = task.model
    train = task.train
    critic = task.build_critic()
    is_retrieval = args.reward == "retrieval"
    searches = is_retrieval and args.search_epochs != 0
    has_rl = bool(args.rl_epochs if args.rl_steps is None else args.rl_steps)
    fill_in_defaults(args, task, has_rl)
    retrievers = {}
    if is_retrieval:
        retrievers["retriever"] = task.build_retriever("retriever", task.source)
        retrievers["judge"] = task.build_retriever("judge", task.source)
    searcher = task.build_retriever("searcher", task.target) if searches else None
    task.networks |= retrievers
    optimizer = make_optimizer(args, actor)
    xe_metric = "mrr" if is_retrieval else "sentence_bleu"  # corpus BLEU would be 0 for outputs of under four words
    run.open(task, xe_metric)

    def validate(checkpoint: str, metric: str, peak_lr: float = 1.0, plateau_metric: str = "") -> None:
        evaluation = task.evaluate("valid")
        run.validate(evaluation, keep_best={checkpoint: evaluation.scores[metric]})
        if plateau_metric and peak_lr * plateau_factor(args, run, plateau_metric) < args.min_lr:
            run.end_phase("as the learning rate is below --min-lr")

    # Phase 0, for retrieval: the retriever that gives the reward, and a judge that only evaluates.
    for name, retriever in retrievers.items():
        train_retriever(args, run, name, retriever, args.retriever_epochs, {"train": train, **task.held_out})

    # Phase 1: imitate the references. `run.steps` counts and seeds the updates, and saves what it is given to resume.
    if run.is_new:
        validate("xe", xe_metric if task.has_refs else "reward")
    for step in run.steps("xe", len(train), args.xe_epochs, generator=actor, optimizer=optimizer):
        set_lr(run.logger, optimizer, args.xe_lr * lr_factor(args, run, "perplexity", step))
        xe_update(args, run.logger, actor, optimizer, train.batch(step.index()))
        if step.validation_due:
            validate("xe", xe_metric, args.xe_lr, "perplexity")
    before = run.evaluate_start()

    # Phase 2: the critic. From here on there is no dropout, so the actor that scores a sample is the one that drew it.
    actor.eval()
    retrieval = None
    if is_retrieval:
        retrieval = RetrievalReward(retrievers["retriever"], train, args.pool_size)
    reward = run.own_reward or partial(reward_terms, args, retrieval)
    if not args.keep_moments:
        optimizer = make_optimizer(args, actor)
    optimizers = {"optimizer": optimizer}
    if args.baseline in ("both", "critic"):
        critic_optimizer = make_optimizer(args, critic)
        critic_only = {"critic_optimizer": critic_optimizer}
        optimizers |= critic_only
        saved: dict[str, Any] = optimizers if args.keep_moments else critic_only
        for step in run.steps("critic", len(train), args.critic_epochs, critic=critic, **saved):
            set_lr(run.logger, critic_optimizer, args.critic_lr)
            batch = train.batch(step.index())
            rl_update(args, run.logger, actor, critic, None, critic_only, batch, reward)
        task.networks["critic"] = critic
        if args.critic_epochs and not run.rl_has_begun:
            run.attach("xe.pt", critic=critic)

    # Phase 3: RL, from xe.pt. --plateau-decay watches the mean of the reward.
    run.start_from(best=before["valid"].scores[run.metric])
    start_model = frozen_copy(actor) if args.kl_coef else None
    watched = run.metric
    if watched == "sentence_bleu" and args.bleu_variant == "codenn":
        watched = "codenn_bleu"
    saved = task.networks | optimizers
    for step in run.steps("rl", len(train), args.rl_epochs, args.rl_steps, **saved):
        factor = lr_factor(args, run, watched, step)
        set_lr(run.logger, optimizer, args.lr * factor)
        if "critic_optimizer" in optimizers:
            critic_optimizer.param_groups[0]["lr"] = args.critic_lr * factor
        batch = train.batch(step.index())
        rl_update(args, run.logger, actor, critic, start_model, optimizers, batch, reward)
        if step.validation_due:
            validate("best", run.metric, args.lr, watched)
    after = run.evaluate_best()

    # Phase 4, for retrieval: search with the best actor's annotations, and as a control with the supervised actor's.
    if searcher:
        xe_searcher = copy.deepcopy(searcher)
        search(args, run, task, "searcher", searcher, after)
        run.attach("best.pt", searcher=searcher)
        if args.search_epochs and has_rl:
            run.load("xe.pt", generator=actor)
            search(args, run, task, "xe_searcher", xe_searcher, before)
            run.load("best.pt", generator=actor)
    return run.finish()


if __name__ == "__main__":
    launch(main, Args)
