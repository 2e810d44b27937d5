# Docs and results: docs/a2c_seq2seq.md
"""Advantage actor-critic for text-to-text tasks (Nguyen et al., 2017), rewarded by BLEU or by retrieval rank
(CoaCor: Yao et al., 2019).

After a supervised phase and the critic's pretraining, sample K outputs y for each input x and minimise
    actor:  -sum_t A_t * log p(y_t | x, y_<t) - ent_coef * entropy + kl_coef * KL(p || p before RL)
            + nll_weight * the supervised loss
    critic: mean_t (R - V_t)^2,
where R is the reward of y, V_t is the critic's value of (x, y_<t), and the papers' advantage is A_t = R - V_t.
Departures from the papers: by default A_t also subtracts the other samples' mean of R - V_0, dropout is off in RL, the
networks are smaller and modernised, and the retriever learns from all negatives in its batch.

The actor is the generator, and has that name in checkpoints. --reward retrieval adds three retrievers: the `retriever`
gives the reward, the `judge` checks it, and the `searcher` later searches the actor's outputs.

    python a2c_seq2seq.py --reward retrieval

Shapes: B inputs, K outputs for each, T tokens. "xe" is the supervised phase, after its cross-entropy loss.
`memory` is what the encoder makes of the input, a dict of tensors. `ranks` are the processes under torchrun.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import torch
import tyro
from torch import Tensor, nn, optim
from torch.nn.functional import cross_entropy, pad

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
from common.data.placement import send
from common.data.splits import Batches, enough_epochs
from common.decoding import sample
from common.errors import InputError
from common.metrics.bleu import bleu_counts, codenn_bleu, sentence_bleu, text_counts
from common.metrics.ngrams import repeated_ngrams
from common.metrics.retrieval import duplicate_groups, reciprocal_rank
from common.models.generator import Tensors, autocast, frozen, frozen_copy
from common.models.hugging_face import Pretrained
from common.optimizer_options import check_optimizer, optimizer_options
from common.own_reward import OwnReward
from common.padding import FIRST_WORD, PAD, without_end
from common.pairs.build import Actor, Networks, build_networks, choose_sizes
from common.pairs.data import Batch, PairData, Side, Split, load_pairs
from common.pairs.evaluation import constant_output, evaluate, generate, search_scores, write_annotations, write_outputs
from common.pairs.predict import predict
from common.pairs.retriever import AnyRetriever
from common.pairs.seq2seq import Seq2Seq
from common.report import Evaluation, merge_logs, warn_if_constant_wins
from common.run import UNTRAINED, Results, Run
from common.scoring import state_values, teacher_force

_SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__
_GENERATOR_CLASS = Seq2Seq  # for a model of your own, define a subclass above this line and name it here


# Plain types work too. Positive[...] and its like check a range, and Auto[...] is None until a default is filled in.
@dataclass
class Args:
    exp_name: str = _SCRIPT
    """the name of this experiment"""
    seed: int = 1
    """seeds the weights, the batch order and the samples"""

    # The usual flags
    data: str | None = None
    """a file or folder of pairs, or with --reward-fn of inputs alone; without it, a generated toy task"""
    run_dir: str | None = None
    """the run's folder, or else a new one under runs/; a run that it holds is resumed"""
    init: str | None = None
    """a checkpoint to start from; its actor and retrievers skip their phases, unless their epochs are given"""
    predict: str | None = None
    """with --init: write an output for each input in this file, and do not train"""
    reward: Literal["bleu", "retrieval"] = "bleu"
    """sentence BLEU, or the reciprocal rank of the input when the output is the search query"""
    reward_fn: RewardFn = None
    """your own reward in place of the built-in: function(texts, examples) -> a number for each text"""
    xe_epochs: Epochs[Auto[float]] = None
    """supervised epochs (default: 6 for bleu, 3 for retrieval, more on small data, or 0 with --init)"""
    rl_epochs: Epochs[float] = 1.0
    """RL epochs"""
    rl_steps: NonNegative[int | None] = None
    """RL updates, in place of --rl-epochs"""
    lr: Annotated[Positive[Auto[float]], tyro.conf.arg(aliases=["--learning-rate"])] = None
    """the actor's peak learning rate in RL (default: bleu 5e-4, retrieval 1e-3; --model 1e-4, with LoRA 7e-4)"""
    batch_size: Positive[int] = 64
    """inputs in an update"""
    micro_batch_size: Positive[int | None] = None
    """accumulate the actor's and the critic's gradients over this many inputs at a time, to save memory"""

    # RL
    samples: Positive[int] = 4
    """outputs sampled for each input"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this in RL, both to sample and to score the samples"""
    baseline: Auto[Literal["both", "critic", "loo", "group", "none"]] = None
    """critic: its value; loo: the other samples' mean; both; group: as GRPO (default: both, or loo with --model)"""
    kl_coef: NonNegative[Auto[float]] = None
    """the weight of the KL penalty to the model before RL (default: 0, or 0.02 for retrieval)"""
    ent_coef: NonNegative[float] = 0.0
    """the weight of the entropy bonus"""
    nll_weight: NonNegative[Auto[float]] = None
    """the weight in RL of the references' negative log-likelihood (default: 0, or 0.005 for retrieval)"""
    gamma: Positive[AtMostOne[float]] = 1.0
    """the discount for each token"""
    gae_lambda: AtMostOne[float] = 1.0
    """GAE's lambda; with gamma 1 and lambda 1, the advantage is the reward minus the value"""
    critic_epochs: Epochs[Auto[float]] = None
    """epochs of the critic's pretraining (default: 0.1, or more on small data)"""
    critic_lr: Positive[float] = 1e-3
    """the critic's learning rate"""

    # The built-in rewards
    bleu_variant: Literal["smoothed", "codenn"] = "smoothed"
    """bleu: add-one smoothing on the model's tokens, or CodeNN's variant on the text"""
    repeat_penalty: NonNegative[Auto[float]] = None
    """the cost of each n-gram that the output has already used (default: 0, or 0.15 for retrieval)"""
    repeat_order: Auto[Literal[1, 2, 3, 4]] = None
    """the n of --repeat-penalty (default: 2, for repeated pairs, or 1 for retrieval)"""
    bleu_weight: NonNegative[Auto[float]] = None
    """add this times sentence BLEU (0 to 1) to the reward (default: 0, or 1 for retrieval)"""
    pool_size: Positive[int] = 50
    """retrieval: the candidates in a ranking"""
    retriever_model: Literal["lstm", "bag"] = "lstm"
    """retrieval: CoaCor's LSTMs with a margin loss, or bags of words with a softmax loss, which learn far faster"""
    retriever_width: Positive[int] = 128
    """retrieval: the size of the retrievers' word vectors and states"""
    retriever_epochs: Epochs[Auto[float]] = None
    """retrieval: epochs for the reward's retriever, and for its judge (default: 4, more on small data)"""
    search_epochs: Epochs[Auto[float]] = None
    """retrieval: epochs for the retriever that searches the actor's outputs; 0 leaves it out (default: the same)"""
    retriever_batch_size: Positive[Auto[int]] = None
    """retrieval: pairs in a retriever's update, which are each other's negatives (default: --batch-size)"""
    retriever_lr: Positive[float] = 5e-3
    """retrieval: the retrievers' learning rate"""
    margin: Positive[float] = 0.2
    """retrieval: the margin of the LSTM retrievers' ranking loss"""

    # The supervised phase
    xe_lr: Positive[Auto[float]] = None
    """the peak supervised learning rate (default: 4e-3; with --model 3e-4, with LoRA 1e-3)"""
    dropout: BelowOne[float] = 0.2
    """dropout in the supervised phase and in the retrievers' training"""
    label_smoothing: BelowOne[float] = 0.0
    """the share of each target that is spread over the vocabulary"""

    # The optimiser
    optimizer: Literal["adam", "rmsprop", "sgd", "adagrad", "adadelta"] = "adam"
    """the optimiser of the actor and the critic; the default learning rates suit adam"""
    optimizer_options: tuple[str, ...] = ()
    """settings of that optimiser in torch, such as betas=0.9,0.999"""
    keep_moments: bool = False
    """RL goes on with the optimiser of the supervised phase, and not with a new one"""
    max_grad_norm: Positive[float] = 5.0
    """each network's gradient norm is clipped to this"""
    anneal_lr: bool = True
    """in each phase, warm the learning rate up and then decay it linearly to 0"""
    plateau_decay: Positive[AtMostOne[float]] = 1.0
    """multiply the learning rate by this after each validation that is worse than the one before it"""
    decay_after: Positive[int] = 1
    """--plateau-decay starts after this many validations of a phase"""
    min_lr: NonNegative[float] = 0.0
    """end a phase once --plateau-decay has brought its peak learning rate below this"""
    slice_size: Positive[int | None] = None
    """the most tokens projected onto the vocabulary at once, to save memory (default: as many as fill 128 MB)"""

    # The model
    model: str | None = None
    """a Hugging Face encoder-decoder or decoder-only model as the actor; the sizes below then shape only the critic"""
    lora_rank: NonNegative[int] = 0
    """train only LoRA adapters of this rank in --model; 0 trains every weight"""
    prompt: str = "{src}"
    """what --model reads for an input, such as "translate German to English: {src}" """
    languages: tuple[str, ...] = ()
    """for a multilingual --model such as M2M100, NLLB or mBART-50: its codes for the input's and output's language"""
    width: Positive[int] = 256
    """the size of the actor's hidden states"""
    embed_width: Positive[int] = 256
    """the size of the word vectors"""
    critic_width: Positive[int] = 128
    """the size of the critic's hidden states; in all else it has the actor's shape"""
    layers: Positive[int] = 1
    """LSTM layers in the encoder, and in the decoder"""
    brnn: Literal["concat", "sum", "off"] = "concat"
    """how the encoder's two directions are merged; off reads forward only"""
    attention: bool = True
    """Luong's bilinear attention"""
    input_feeding: bool = False
    """each decoder step also reads the last step's attentional output"""
    modern: bool = True
    """tied word vectors, layer norms and a shortcut around the encoder; without them, the model is the paper's"""
    init_range: NonNegative[float] = 0.0
    """start the actor's and critic's weights uniform within plus or minus this; 0 scales each layer to its size"""
    source_vectors: str | None = None
    """a word2vec or GloVe text file that gives the input words their starting vectors"""
    target_vectors: str | None = None
    """such a file for the output words"""

    # Data and evaluation
    fields: tuple[str, ...] = ()
    """which column holds what, as NAME=COLUMN, such as src=article refs=summary; dots reach into nested fields"""
    tokenized: Literal["auto", "yes", "no"] = "auto"
    """whether spaces already separate the tokens; auto looks at each side's punctuation"""
    min_count: Positive[Auto[int]] = None
    """words that occur less often in training are unknown (default: 2, or 1 on small data)"""
    max_source_length: Positive[Auto[int]] = None
    """the most tokens in an input (default: 120, or as many as --model can read)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in an output, its end included (default: 50, retrieval 20; --model twice the longest target)"""
    eval_files: tuple[str, ...] = ()
    """more files to evaluate on before and after RL"""
    eval_every: Positive[int | None] = None
    """updates between validations, each of which also saves; without it, an epoch, or up to 25 on small data"""
    eval_limit: Positive[int | None] = None
    """evaluate only this many examples from the start of a split"""
    eval_beam_size: Positive[Auto[int]] = None
    """the beam width in evaluation and prediction (default: 1, which is greedy, or that of --init)"""
    control_beam_size: NonNegative[int] = 5
    """the closing table also shows the model before RL with a beam this wide; 0 leaves that out"""
    mask_repeats: bool = False
    """in evaluation and prediction, never write a token twice"""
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


# The rewards. Each takes a batch and its samples [B, K, T], and gives [B, K]. A sample is words, then END, then PAD

_Reward = Callable[[Batch, Tensor], Tensor]


def _bleu_reward(variant: str, target: Side, batch: Batch, tokens: Tensor) -> Tensor:
    """Sentence BLEU from 0 to 1. It counts words, also where the actor writes subwords."""
    if variant == "smoothed" and not target.subwords:
        return sentence_bleu(bleu_counts(without_end(tokens), without_end(batch.refs)))

    # The other cases need the text, on the host.
    batch_size, samples, _ = tokens.shape
    texts = target.decode(tokens.flatten(0, 1))
    refs = [example["refs"] for example in batch.examples for _ in range(samples)]
    if variant == "codenn":
        scores = codenn_bleu(texts, refs)
    else:
        counts = text_counts(texts, refs, target.split)
        scores = sentence_bleu(counts)
    return send(scores.float().view(batch_size, samples), tokens.device)


def _own_reward(function: OwnReward, target: Side, batch: Batch, tokens: Tensor) -> Tensor:
    texts = target.decode(tokens.flatten(0, 1))
    return function(texts, batch.examples, tokens.device)


def _retrieval_reward(retriever: AnyRetriever, train: Split, pool_size: int, target: Side) -> _Reward:
    """With a sample as the query, 1 / the rank of its own input in a pool of random training inputs."""
    with frozen(retriever):
        documents = retriever.document.many(train.sources)  # [N, D], encoded once
    same_input = send(duplicate_groups(train.sources), train.device)  # [N]: equal inputs share a number
    same_reference = send(duplicate_groups(train.targets.first_rows()), train.device)

    def reward(batch: Batch, tokens: Tensor) -> Tensor:
        batch_size, samples, _ = tokens.shape
        own = batch.index[:, None, None].expand(batch_size, samples, 1)

        # A negative must not share the example's input or reference. So draw more than enough, and keep valid ones.
        drawn = torch.randint(len(documents), (batch_size, samples, 4 * pool_size), device=own.device)
        is_valid = (same_input[drawn] != same_input[own]) & (same_reference[drawn] != same_reference[own])
        kept_is_valid, kept = is_valid.float().topk(pool_size - 1)
        pools = torch.cat([own, drawn.gather(2, kept)], 2)  # [B, K, pool]
        is_duplicate = pad(kept_is_valid == 0, (1, 0))  # only where too few were valid

        words = target.as_words(tokens.flatten(0, 1))
        with frozen(retriever):
            queries = retriever.query(words).view(batch_size, samples, 1, -1)
        cosines = (queries * documents[pools]).sum(3).masked_fill(is_duplicate, -torch.inf)
        has_words = (words[:, 0] >= FIRST_WORD).view(batch_size, samples)
        return reciprocal_rank(cosines) * has_words

    return reward


def _mixed_reward(args: Args, main_reward: _Reward, target: Side, batch: Batch, tokens: Tensor) -> Tensor:
    """One of the rewards above, with the terms that keep the text readable."""
    reward = main_reward(batch, tokens)
    if args.bleu_weight:
        reward = reward + args.bleu_weight * _bleu_reward("smoothed", target, batch, tokens)
    if args.repeat_penalty:
        reward = reward - args.repeat_penalty * repeated_ngrams(tokens, args.repeat_order)
    return reward


# The samples, the advantages and the losses


@dataclass
class _Rollout:
    tokens: Tensor  # [B, K, T]
    rewards: Tensor  # [B, K]


def _encode(args: Args, actor: Actor, batch: Batch) -> Tensors:
    with autocast(args.bf16, batch.index):
        return actor.encode(batch.inputs)


@torch.no_grad()
def _roll_out(args: Args, actor: Actor, memory: Tensors, batch: Batch, compute_reward: _Reward) -> _Rollout:
    """Sample outputs, and reward them. The critic's pretraining and RL both come through here."""
    with autocast(args.bf16, batch.index):
        tokens = sample(actor, memory, args.samples, args.max_length, temperature=args.temperature)
    rewards = compute_reward(batch, tokens)
    return _Rollout(tokens, rewards)


def _gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Advantages [B, K, T], from values that are 0 on padding.

    The reward [B, K] comes with an output's last token, even one cut off by the limit.
    """
    next_mask = pad(mask[..., 1:], (0, 1))
    next_values = pad(values[..., 1:], (0, 1))
    is_last = mask & ~next_mask
    deltas = rewards[..., None] * is_last + gamma * next_values - values

    # A[t] = the sum over u >= t of (gamma * lambda)^(u - t) * delta[u]. One product replaces the usual reversed loop.
    steps = torch.arange(mask.shape[2], device=mask.device)
    delay = (steps[:, None] - steps).clamp(min=0)  # [T, T]
    discount = ((gamma * gae_lambda) ** delay).tril()  # [u, t]
    return deltas @ discount


def _advantages(args: Args, rewards: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """rewards [B, K] and the critic's values [B, K, T], or zeros without a critic -> advantages [B, K, T]"""
    if args.baseline == "group":
        std, mean = torch.std_mean(rewards, 1, keepdim=True)
        rewards = (rewards - mean) / (std + 1e-4)
    advantages = _gae(rewards, values, mask, args.gamma, args.gae_lambda)

    # Leave one out: subtract the other samples' mean advantage at their first token. It is independent of this sample.
    if args.baseline in ("both", "loo"):
        first = advantages[..., :1]
        leads = first - first.mT  # [B, K, K]. As differences, equal rewards give exactly 0
        advantages = advantages - first + leads.sum(2, keepdim=True) / (args.samples - 1)
    return advantages


def _explained_variance(errors: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    """1 for a perfect critic, and 0 for one that knows only the mean. All three are [B, K, T], with 0 on padding."""

    def squared_deviations(x: Tensor) -> Tensor:
        mean = x.sum() / mask.sum()
        return ((x - mean) * mask).square().sum()

    total = squared_deviations(returns)
    return torch.where(total > 1e-8, 1 - squared_deviations(errors) / total, 0)


def _critic_backward(args: Args, critic: Seq2Seq, batch: Batch, rollout: _Rollout) -> tuple[Tensor, Tensors]:
    """Add a micro-batch's summed squared error to the critic's gradient. Returns its values [B, K, T], and the log."""
    mask = rollout.tokens != PAD
    with autocast(args.bf16, batch.index):
        values = state_values(critic, critic.encode(batch.sources), rollout.tokens)
    old_values = values.detach()

    # As in PPO, the targets are the values plus their GAE advantages. With gamma 1 and lambda 1, that is the reward.
    advantages = _gae(rollout.rewards, old_values, mask, args.gamma, args.gae_lambda)
    returns = advantages + old_values
    squared_error = (values - returns).square().sum()
    squared_error.backward()

    token_count = ranks.average(mask.sum())
    return old_values, {
        "losses/value_loss": squared_error.detach() / token_count,
        "losses/explained_variance": _explained_variance(advantages, returns, mask),
        "tokens": token_count,
    }


def _actor_loss(
    args: Args,
    actor: Actor,
    memory: Tensors,
    batch: Batch,
    tokens: Tensor,
    advantages: Tensor,
    start_model: Actor | None,
) -> tuple[Tensor, Tensors]:
    """The loss, and what to log.

    It is a sum over tokens and a mean over samples. Dividing by the number of sampled tokens would bias it.
    """
    token_count = (tokens != PAD).sum()
    score = partial(teacher_force, tokens=tokens, temperature=args.temperature, slice_size=args.slice_size)
    with autocast(args.bf16, tokens):
        scored = score(actor, memory)
    log_prob = scored.log_prob()  # [B, K, T]
    loss = -(advantages * log_prob).sum(2).mean()
    log = {
        "losses/policy_loss": loss,
        "losses/entropy": -log_prob.sum() / token_count,  # estimated from the samples
    }

    if args.ent_coef:
        entropy = scored.entropy().sum(2).mean()
        loss = loss - args.ent_coef * entropy
    if start_model:
        with autocast(args.bf16, tokens):
            start_scored = score(start_model, start_model.encode(batch.inputs))
        kl = scored.kl(start_scored)  # [B, K, T]
        loss = loss + args.kl_coef * kl.sum(2).mean()
        log["losses/kl_to_start"] = kl.sum() / token_count
    return loss, log


def _supervised_loss(args: Args, actor: Actor, memory: Tensors, batch: Batch) -> tuple[Tensor, Tensor]:
    """The references' summed cross-entropy, with label smoothing and without."""
    with autocast(args.bf16, batch.index):
        scored = teacher_force(actor, memory, batch.labels, forbid=False, slice_size=args.slice_size)
    nll = -scored.log_prob().sum()
    if not args.label_smoothing:
        return nll, nll
    uniform_nll = -scored.mean_log_prob().sum()
    return torch.lerp(nll, uniform_nll, args.label_smoothing), nll


def _softmax_loss(queries: Tensor, documents: Tensor) -> Tensor:
    """Each query should pick its own document out of the batch. Both are [B, D]."""
    logits = 7 * queries @ documents.T  # [B, B]. Sharper logits overfit
    return cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def _ranking_loss(queries: Tensor, documents: Tensor, margin: float) -> Tensor:
    """Each query's cosine with its own document should beat that with any other by the margin. Both are [B, D]."""
    cosines = queries @ documents.T  # [B, B]
    own_cosines = cosines.diagonal()[:, None]
    hinges = (margin - own_cosines + cosines).relu()
    negatives = hinges.numel() - len(hinges)  # all but the diagonal
    return (hinges.sum() - hinges.trace()) / max(1, negatives)


# One update of each phase


def _optimizer(args: Args, network: nn.Module) -> optim.Optimizer:
    """For the actor or the critic. The training loop sets its learning rate."""
    options = optimizer_options(args)
    if args.optimizer == "adam":
        options = {"betas": (0.9, 0.98)} | options
        return optim.Adam(network.parameters(), fused=True, **options)
    others = {"rmsprop": optim.RMSprop, "sgd": optim.SGD, "adagrad": optim.Adagrad, "adadelta": optim.Adadelta}
    return others[args.optimizer](network.parameters(), **options)


def _retriever_optimizer(args: Args, retriever: AnyRetriever) -> optim.Optimizer:
    # A large epsilon keeps Adam from moving a bag's rare words as far as its frequent ones.
    epsilon = 1e-4 if args.retriever_model == "bag" else 1e-8
    return optim.Adam(retriever.parameters(), betas=(0.9, 0.98), eps=epsilon, fused=True)


def _optimizer_step(args: Args, network: nn.Module, optimizer: optim.Optimizer) -> Tensor:
    """Apply the gradient that has accumulated, and clear it. Returns its norm before clipping."""
    ranks.average_gradients(network)
    grad_norm = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return grad_norm


def _critic_step(args: Args, critic: Seq2Seq, optimizer: optim.Optimizer, token_count: Tensor) -> Tensor:
    """The critic's loss is a mean over the update's tokens, whose number is known only after the last micro-batch."""
    for weight in critic.parameters():
        if weight.grad is not None:
            weight.grad /= token_count
    return _optimizer_step(args, critic, optimizer)


def _plateau_factor(args: Args, scores: list[float]) -> float:
    """`scores` are the phase's validations so far; higher is better."""
    setbacks = sum(new < old for old, new in pairwise(scores[args.decay_after - 1 :]))
    return args.plateau_decay**setbacks


def _lr_factor(args: Args, step: int, updates: int, scores: list[float]) -> float:
    """What the peak learning rate is multiplied by."""
    factor = _plateau_factor(args, scores)
    if args.anneal_lr:
        warm_up = (step + 1) / (0.05 * updates)
        factor *= min(warm_up, 1 - step / updates)
    return factor


def _retriever_update(args: Args, retriever: AnyRetriever, optimizer: optim.Optimizer, batch: Batch) -> Tensors:
    """The batch's other inputs are the negatives, so it is never split into micro-batches."""
    # The query is a random one of each input's references. Adding 1 to the real ones keeps padding from being picked.
    is_reference = batch.targets[..., 0] != PAD  # [B, refs]
    chosen = (torch.rand(is_reference.shape, device=is_reference.device) + is_reference).argmax(1)
    queries = batch.targets.take_along_dim(chosen[:, None, None], 1)[:, 0]  # [B, T]

    query_vectors = retriever.query(queries)
    document_vectors = retriever.document(batch.sources)
    if args.retriever_model == "bag":
        loss = _softmax_loss(query_vectors, document_vectors)
    else:
        loss = _ranking_loss(query_vectors, document_vectors, args.margin)
    loss.backward()
    grad_norm = _optimizer_step(args, retriever, optimizer)
    return {"losses/ranking_loss": loss, "charts/grad_norm": grad_norm, "tokens": (queries != PAD).sum()}


def _supervised_update(args: Args, actor: Actor, optimizer: optim.Optimizer, batch: Batch) -> Tensors:
    """Cross-entropy, as a mean over the references' tokens."""
    token_count = ranks.average((batch.labels != PAD).sum())
    nlls = []
    for micro_batch in batch.split(args.micro_batch_size):
        memory = _encode(args, actor, micro_batch)
        loss, nll = _supervised_loss(args, actor, memory, micro_batch)
        (loss / token_count).backward()
        nlls.append(nll.detach() / token_count)

    grad_norm = _optimizer_step(args, actor, optimizer)
    return {"losses/xe_loss": torch.stack(nlls).sum(), "charts/grad_norm": grad_norm, "tokens": token_count}


def _pretrain_update(
    args: Args, actor: Actor, critic: Seq2Seq, optimizer: optim.Optimizer, batch: Batch, compute_reward: _Reward
) -> Tensors:
    """Only the critic learns."""
    logs = []
    for micro_batch in batch.split(args.micro_batch_size):
        with frozen(actor):
            memory = _encode(args, actor, micro_batch)
        rollout = _roll_out(args, actor, memory, micro_batch, compute_reward)
        _, log = _critic_backward(args, critic, micro_batch, rollout)
        logs.append(log)

    log = merge_logs(logs)
    grad_norm = _critic_step(args, critic, optimizer, log["tokens"])
    return log | {"charts/critic_grad_norm": grad_norm}


def _rl_update(
    args: Args,
    actor: Actor,
    critic: Seq2Seq | None,
    optimizers: dict[str, optim.Optimizer],
    batch: Batch,
    compute_reward: _Reward,
    start_model: Actor | None,
) -> Tensors:
    """By default the loop runs once: sample, reward, and take one step for each network."""
    logs = []
    critic_logs = []
    for micro_batch in batch.split(args.micro_batch_size):
        # Encode once, with gradients, for both the sampling and the scoring below.
        memory = _encode(args, actor, micro_batch)
        rollout = _roll_out(args, actor, memory, micro_batch, compute_reward)
        tokens = rollout.tokens
        rewards = rollout.rewards
        mask = tokens != PAD  # [B, K, T]

        # The critic predicts the reward before each token. The advantages use its values from before its own step.
        values = torch.zeros_like(mask, dtype=torch.float32)
        if critic:
            values, critic_log = _critic_backward(args, critic, micro_batch, rollout)
            critic_logs.append(critic_log)
        advantages = _advantages(args, rewards, values, mask)

        # The actor scores its samples in one pass, with gradients.
        loss, actor_log = _actor_loss(args, actor, memory, micro_batch, tokens, advantages, start_model)
        if args.nll_weight:  # like the actor's loss, it is a sum over tokens and a mean over inputs
            supervised_loss, nll = _supervised_loss(args, actor, memory, micro_batch)
            loss = loss + args.nll_weight * supervised_loss / len(tokens)
            actor_log["losses/xe_loss"] = nll / (micro_batch.labels != PAD).sum()
        share = len(micro_batch.index) / len(batch.index)
        (share * loss).backward()

        token_count = mask.sum()
        sample_log = {
            "charts/episodic_return": rewards.mean(),
            "charts/episodic_length": token_count / rewards.numel(),
            "charts/reward_std": rewards.std(correction=0),
            "charts/abs_advantage": (advantages.abs() * mask).sum() / token_count,
            "tokens": token_count,
        }
        logs.append(sample_log | actor_log)

    log = merge_logs(logs)
    if critic:
        log |= merge_logs(critic_logs)
        log["charts/critic_grad_norm"] = _critic_step(args, critic, optimizers["critic_optimizer"], log["tokens"])
    log["charts/grad_norm"] = _optimizer_step(args, actor, optimizers["optimizer"])
    return log


# The phases. `run.steps` counts a phase's updates, and saves and restores what it is given, so that the run can resume

_Evaluate = Callable[[Split], Evaluation]
_Optimizers = dict[str, optim.Optimizer]  # the actor's is "optimizer", and the critic's "critic_optimizer"


def _xe_metric(args: Args) -> str:
    """The validation score that picks xe.pt. Corpus BLEU would be 0 for all outputs of under four words."""
    return "mrr" if args.reward == "retrieval" else "sentence_bleu"


def _rl_metric(args: Args) -> str:
    """The validation score that picks best.pt."""
    return "reward" if args.reward_fn else _xe_metric(args)


def _plateau_metric(args: Args) -> str:
    """The validation score that --plateau-decay watches in RL: the mean of the reward."""
    if args.reward_fn or args.reward == "retrieval":
        return _rl_metric(args)
    return "codenn_bleu" if args.bleu_variant == "codenn" else "sentence_bleu"


def _sampled_at_once(args: Args) -> int:
    return (args.micro_batch_size or args.batch_size) * args.samples


def _uses_critic(args: Args) -> bool:
    return args.baseline in ("both", "critic")


def _has_rl(args: Args) -> bool:
    if args.rl_steps is None:
        return args.rl_epochs > 0
    return args.rl_steps > 0


def _retrievers(args: Args, networks: Networks) -> dict[str, AnyRetriever]:
    """The one that gives the reward, and a judge that is trained apart and only evaluates. Checkpoints hold both."""
    if args.reward != "retrieval":
        return {}
    return {"retriever": networks.retriever, "judge": networks.judge}


def _cosines(args: Args, retriever: AnyRetriever, split: Split) -> Tensor:
    """Each example's first reference searches a pool of the split's sources, with its own in front: [N, pool]."""
    return search_scores(retriever, split.targets.first_rows(), split.sources, args.pool_size)


def _mrr(cosines: Tensor) -> float:
    return reciprocal_rank(cosines).mean().item()


def _train_retriever(
    args: Args, run: Run, phase: str, retriever: AnyRetriever, epochs: float, train: Split, valid: Split
) -> None:
    """Teach it to find sources by their references. It ends with the weights of its best validation."""
    batches = Batches(len(train), args.retriever_batch_size, epochs, args.seed, phase)
    optimizer = _retriever_optimizer(args, retriever)
    saved = {phase: retriever}  # checkpoints hold it under the phase's name
    for step in run.steps(phase, batches, retriever=retriever, optimizer=optimizer):
        scores = [row["mrr"] for row in run.history]
        lr = args.retriever_lr * _lr_factor(args, step, batches.updates, scores)
        optimizer.param_groups[0]["lr"] = lr

        log = _retriever_update(args, retriever, optimizer, train.batch(batches[step]))
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            mrr = _mrr(_cosines(args, retriever, valid))
            run.validate(Evaluation({"mrr": mrr}), keep_best={phase: mrr}, **saved)
    if epochs:
        run.load(f"{phase}.pt", **saved)


def _end_below_min_lr(args: Args, run: Run, peak_lr: float, scores: list[float]) -> None:
    if peak_lr * _plateau_factor(args, scores) < args.min_lr:
        run.end_phase("as the learning rate is below --min-lr")


def _train_supervised(
    args: Args, run: Run, data: PairData, networks: Networks, evaluate_on: _Evaluate, optimizer: optim.Optimizer
) -> None:
    """Imitate the references. xe.pt has the best validation score. The weights of --init or --model count too."""
    actor = networks.generator

    def validate(is_trained: bool = True) -> None:
        evaluation = evaluate_on(data.held_out["valid"])
        metric = _xe_metric(args) if data.train.has_refs else "reward"
        score = evaluation.scores[metric] if is_trained else UNTRAINED
        keep_best = {"xe": score}
        if not args.reward_fn:  # a custom reward may favour untrained output, so it picks best.pt only in RL
            keep_best["best"] = score
        run.validate(evaluation, keep_best, generator=actor, **_retrievers(args, networks))

    def scores_so_far() -> list[float]:
        return [-row["perplexity"] for row in run.history]

    if not run.has_checkpoint("xe"):
        validate(is_trained=bool(args.init or args.model))
    batches = Batches(len(data.train), args.batch_size, args.xe_epochs, args.seed, "xe")
    for step in run.steps("xe", batches, generator=actor, optimizer=optimizer):
        lr = args.xe_lr * _lr_factor(args, step, batches.updates, scores_so_far())
        optimizer.param_groups[0]["lr"] = lr

        log = _supervised_update(args, actor, optimizer, data.train.batch(batches[step]))
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            validate()
            _end_below_min_lr(args, run, args.xe_lr, scores_so_far())


def _pretrain_critic(
    args: Args, run: Run, data: PairData, networks: Networks, compute_reward: _Reward, optimizers: _Optimizers
) -> None:
    """The critic learns to predict the frozen actor's rewards. Its optimiser goes on in RL."""
    critic = networks.critic
    batches = Batches(len(data.train), args.batch_size, args.critic_epochs, args.seed, "critic")
    optimizer = optimizers["critic_optimizer"]
    optimizer.param_groups[0]["lr"] = args.critic_lr
    saved = optimizers if args.keep_moments else {"critic_optimizer": optimizer}  # the actor's moments wait for RL
    for step in run.steps("critic", batches, critic=critic, **saved):
        batch = data.train.batch(batches[step])
        log = _pretrain_update(args, networks.generator, critic, optimizer, batch, compute_reward)
        run.log({**log, "charts/learning_rate": args.critic_lr})


def _train_rl(
    args: Args,
    run: Run,
    data: PairData,
    networks: Networks,
    evaluate_on: _Evaluate,
    compute_reward: _Reward,
    optimizers: _Optimizers,
) -> None:
    """Raise the reward. best.pt is the actor with the best validation score."""
    actor = networks.generator
    start_model = frozen_copy(actor) if args.kl_coef else None
    saved: dict[str, nn.Module] = {"generator": actor, **_retrievers(args, networks)}
    critic = None
    if _uses_critic(args):
        critic = networks.critic
        saved["critic"] = critic

    def scores_so_far() -> list[float]:
        return [row[_plateau_metric(args)] for row in run.history]

    batches = Batches(len(data.train), args.batch_size, args.rl_epochs, args.seed, "rl", updates=args.rl_steps)
    for step in run.steps("rl", batches, **saved, **optimizers):
        factor = _lr_factor(args, step, batches.updates, scores_so_far())
        optimizers["optimizer"].param_groups[0]["lr"] = args.lr * factor
        if critic:
            optimizers["critic_optimizer"].param_groups[0]["lr"] = args.critic_lr * factor

        batch = data.train.batch(batches[step])
        log = _rl_update(args, actor, critic, optimizers, batch, compute_reward, start_model)
        run.log({**log, "charts/learning_rate": args.lr * factor})
        if run.validation_due:
            evaluation = evaluate_on(data.held_out["valid"])
            run.validate(evaluation, {"best": evaluation.scores[_rl_metric(args)]}, **saved)
            _end_below_min_lr(args, run, args.lr, scores_so_far())


def _search(
    args: Args, run: Run, data: PairData, networks: Networks, phase: str, searcher: AnyRetriever
) -> dict[str, dict[str, float]]:
    """CoaCor's end use: real references search for their inputs, helped by the actor's annotations of those inputs.

    Returns each held-out split's MRR when searching by the inputs, by their annotations, and by both.
    """
    annotate = partial(generate, mask_repeats=True, sampled_at_once=_sampled_at_once(args))
    annotated = {}
    for name, split in {"train": data.train, **data.held_out}.items():
        tokens = annotate(networks.generator, split.inputs, args, data.target)
        annotated[name] = replace(split, sources=data.target.as_words(tokens))
        if phase == "searcher":
            write_annotations(run.dir, name, split, data.target.decode(tokens))
    _train_retriever(args, run, phase, searcher, args.search_epochs, annotated["train"], annotated["valid"])

    by_input = {name: _cosines(args, networks.retriever, split) for name, split in data.held_out.items()}
    by_annotation = {name: _cosines(args, searcher, annotated[name]) for name in data.held_out}

    def mixed_mrr(name: str, weight: float) -> float:
        return _mrr(torch.lerp(by_input[name], by_annotation[name], weight))

    # The annotations' weight in the mix is chosen on validation.
    weights = [tenths / 10 for tenths in range(11)]
    best_weight = max(weights, key=partial(mixed_mrr, "valid"))
    scores = {}
    for name, split in data.held_out.items():
        by_judge = _cosines(args, networks.judge, split)
        scores[name] = {
            "search_by_input": _mrr(by_input[name]),
            "search_by_input_twice": _mrr(by_input[name] + by_judge),  # a second retriever helps with no annotations
            "search_by_annotation": _mrr(by_annotation[name]),
            "search_by_both": mixed_mrr(name, best_weight),
            "search_weight": best_weight,
        }
    return scores


# Putting it together


def _check(args: Args) -> None:
    """Refuse flags that do not go together."""
    check_optimizer(args, partial(_optimizer, args))
    if args.baseline not in ("critic", "none") and args.samples < 2:
        raise InputError("the baseline compares samples. Raise --samples, or use --baseline critic")
    if args.reward == "retrieval" and min(args.pool_size, args.retriever_batch_size or args.batch_size) < 2:
        raise InputError(
            "--reward retrieval ranks inputs, so --pool-size and --batch-size, or --retriever-batch-size, "
            "must be 2 or more"
        )
    if args.predict and (not args.init or args.data or args.eval_files or args.track):
        raise InputError("--predict needs --init, a trained model, and goes without --data, --eval-files and --track")


def _with_defaults(args: Args, init: Checkpoint | None, data: PairData) -> Args:
    """Fill in the defaults that depend on other flags, or on the data. The first value that a flag gets stands."""
    if not data.train.has_refs:
        args = replace(args, xe_epochs=0, nll_weight=0)
    if args.model and args.lora_rank:
        args = fill_in(args, xe_lr=1e-3, lr=7e-4)
    if args.model:  # a critic that starts from scratch is no match for it
        args = fill_in(args, xe_lr=3e-4, lr=1e-4, baseline="loo")
    if args.reward == "retrieval":
        args = fill_in(args, lr=1e-3)
    args = fill_in(args, xe_lr=4e-3, lr=5e-4, baseline="both", retriever_batch_size=args.batch_size)

    # The rank alone pays for loops of keywords.
    if args.reward == "retrieval" and not args.reward_fn:
        args = fill_in(args, kl_coef=0.02, nll_weight=0.005, repeat_penalty=0.15, repeat_order=1, bleu_weight=1.0)
    args = fill_in(args, kl_coef=0.0, nll_weight=0.0, repeat_penalty=0.0, repeat_order=2, bleu_weight=0.0)

    # A network that --init holds is not trained again, but for the critic, which must fit this run's reward.
    held = init.states if init else {}
    if "generator" in held:
        args = fill_in(args, xe_epochs=0)
    if not _uses_critic(args) or not _has_rl(args):
        args = fill_in(args, critic_epochs=0)
    if args.reward != "retrieval":
        args = fill_in(args, retriever_epochs=0, search_epochs=0)
    if "retriever" in held and "judge" in held:
        args = fill_in(args, retriever_epochs=0)
    if "searcher" in held and not args.xe_epochs and not _has_rl(args):  # it fits only an unchanged actor's outputs
        args = fill_in(args, search_epochs=0)

    epochs = partial(enough_epochs, examples=len(data.train), batch_size=args.batch_size)
    xe_epochs = epochs(3 if args.reward == "retrieval" else 6, updates=60 if args.model else 300)
    retriever_epochs = epochs(4, updates=100, batch_size=args.retriever_batch_size)
    args = fill_in(args, xe_epochs=xe_epochs, critic_epochs=epochs(0.1, updates=40))
    return fill_in(args, retriever_epochs=retriever_epochs, search_epochs=retriever_epochs)


def _choose_reward(args: Args, run: Run, data: PairData, networks: Networks) -> _Reward:
    if run.own_reward:
        return partial(_own_reward, run.own_reward, data.target)
    if args.reward == "retrieval":
        main_reward = _retrieval_reward(networks.retriever, data.train, args.pool_size, data.target)
    else:
        main_reward = partial(_bleu_reward, args.bleu_variant, data.target)
    return partial(_mixed_reward, args, main_reward, data.target)


def _keep_last_policy(run: Run, actor: Actor) -> bool:
    """The searcher will take the actor's place in last.pt, so RL's last policy goes to final.pt.

    A run that resumes in that phase gets it back from there. Returns False if an earlier release began the run.
    """
    if run.phase not in ("searcher", "xe_searcher"):
        run.save("final.pt", generator=actor)
    elif ranks.from_first((run.dir / "final.pt").exists):
        run.load("final.pt", generator=actor)
    else:
        return False
    return True


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    args = check_args(args, _SCRIPT)
    _check(args)
    run = Run(args, _SCRIPT, metric=_xe_metric(args))
    if run.finished:
        return run.results
    init = run.load_init("text to text")
    args = fill_in(run.decoding_as_stored(args, init), eval_beam_size=1)
    sizes = choose_sizes(args, init)
    if args.predict and init:
        predict(args, init, sizes, run.device, run.dir, args.fields, args.languages, _GENERATOR_CLASS)
        return None

    # Load the data, build the networks, and open the run folder.
    longest_output = 20 if args.reward == "retrieval" else 50
    data = load_pairs(args, init, run.device, longest_output, args.fields, args.languages, run.stored_model)
    searches = args.reward == "retrieval" and args.search_epochs != 0
    args = _with_defaults(replace(args, **sizes, **data.settings), init, data)
    networks = build_networks(args, sizes, data.source, data.target, init, run.device, _GENERATOR_CLASS)
    actor = networks.generator
    retrievers = _retrievers(args, networks)
    description = data.description | {"architecture": sizes}
    if _GENERATOR_CLASS is not Seq2Seq:
        description["generator_class"] = _GENERATOR_CLASS.__name__
    run.open(description, data.fingerprint, args)
    constant = constant_output(data)

    def evaluate_on(split: Split, beam_size: int = args.eval_beam_size) -> Evaluation:
        decoding = replace(args, eval_beam_size=beam_size)
        evaluation = evaluate(actor, split, decoding, data.target, constant, retrievers, _sampled_at_once(args))
        return run.rewarded(evaluation, split.examples)

    def evaluate_held_out(beam_size: int = args.eval_beam_size) -> dict[str, Evaluation]:
        return {name: evaluate_on(split, beam_size) for name, split in data.held_out.items()}

    # Phase 0, for retrieval: the retriever and the judge.
    for name, retriever in retrievers.items():
        _train_retriever(args, run, name, retriever, args.retriever_epochs, data.train, data.held_out["valid"])

    # Phase 1: supervised learning. Its best model is also a candidate for best.pt.
    xe_optimizer = _optimizer(args, actor)
    _train_supervised(args, run, data, networks, evaluate_on, xe_optimizer)
    run.load("xe.pt", generator=actor)
    before = evaluate_held_out()
    if not run.has_checkpoint("best"):
        keep_best = {"best": before["valid"].scores[_rl_metric(args)]}
        run.validate(before["valid"], keep_best, generator=actor, **retrievers)

    # Beam search on that model is the cheap alternative that RL has to beat.
    control = None
    if args.control_beam_size > args.eval_beam_size:
        control = evaluate_held_out(args.control_beam_size)

    # Phase 2: the critic. From here on there is no dropout, so the actor that scores a sample is the one that drew it.
    actor.eval()
    networks.critic.eval()
    compute_reward = _choose_reward(args, run, data, networks)
    optimizers = {"optimizer": xe_optimizer if args.keep_moments else _optimizer(args, actor)}
    del xe_optimizer  # its moments take twice the memory of the weights
    if _uses_critic(args):
        optimizers["critic_optimizer"] = _optimizer(args, networks.critic)
        _pretrain_critic(args, run, data, networks, compute_reward, optimizers)
        if args.critic_epochs or (init and "critic" in init.states):
            run.attach("xe.pt", "best.pt", critic=networks.critic)

    # Phase 3: RL.
    _train_rl(args, run, data, networks, evaluate_on, compute_reward, optimizers)
    final = None
    if not searches or _keep_last_policy(run, actor):
        final = evaluate_held_out()
    run.load("best.pt", generator=actor)
    after = evaluate_held_out()

    # Phase 4, for retrieval: search with the best actor's annotations, and as a control with the supervised actor's.
    if searches:
        xe_searcher = copy.deepcopy(networks.searcher)
        for name, scores in _search(args, run, data, networks, "searcher", networks.searcher).items():
            after[name].scores |= scores
        run.attach("best.pt", searcher=networks.searcher)
    if searches and args.search_epochs and _has_rl(args):
        run.load("xe.pt", generator=actor)
        for name, scores in _search(args, run, data, networks, "xe_searcher", xe_searcher).items():
            before[name].scores |= scores
        run.load("best.pt", generator=actor)

    # Report the best model.
    for name, evaluation in after.items():
        file_name = "predictions" if name == "test" else f"predictions_{name}"
        rows = data.examples.rows.get(name, [])[: args.eval_limit]
        write_outputs(run.dir, file_name, evaluation.predictions, rows)
    if isinstance(actor, Pretrained):
        actor.export(run.dir / "model", args.eval_beam_size, args.max_length, args.mask_repeats)
    if data.train.has_refs and args.reward != "retrieval":
        advice = "" if args.model else ". A pretrained --model learns from less data"
        warn_if_constant_wins("sentence_bleu", before, after, advice=advice)
    return run.finish(before, after, final, control)


if __name__ == "__main__":
    launch(main, Args)
