# Docs and results: docs/a2c_seq2seq.md
"""Advantage actor-critic for text-to-text tasks (Nguyen et al., 2017), rewarded by BLEU or by retrieval rank
(CoaCor: Yao et al., 2019).

After a supervised phase and the critic's pretraining, sample K outputs y for each input x and minimise
    actor:  -sum_t (reward(y) - V(x, y_<t)) * log p(y_t | x, y_<t) - ent_coef * entropy
    critic: mean_t (reward(y) - V(x, y_<t))^2.
Departures from the papers: by default the other samples correct the critic's error on their input, dropout is off in
RL, the networks are smaller and modernised, and the retriever learns from all negatives in its batch.

    python a2c_seq2seq.py --reward retrieval
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import torch
import tyro
from torch import Tensor, nn, optim

from common import ranks
from common.checkpoint import Checkpoint
from common.cli import check_numbers, launch, refuse_idle
from common.data.splits import Batches
from common.data.subwords import is_pretrained
from common.decoding import sample
from common.errors import InputError
from common.files import write_jsonl
from common.metrics.bleu import bleu_counts, codenn_bleu, sentence_bleu, text_counts
from common.metrics.retrieval import duplicate_groups, reciprocal_rank
from common.models.generator import Tensors, frozen
from common.models.hugging_face import Pretrained
from common.own_reward import OwnReward
from common.padding import FIRST_WORD, PAD, trim, without_end
from common.pairs.build import Networks, build_networks, choose_sizes
from common.pairs.data import Batch, PairData, Side, Split, load_pairs
from common.pairs.evaluation import constant_output, evaluate, generate, predict, search_scores, write_outputs
from common.pairs.retriever import Retriever
from common.pairs.seq2seq import Seq2Seq
from common.report import Evaluation
from common.run import Run
from common.scoring import state_values, teacher_force_in_slices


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
    """a checkpoint to start from; the phases whose networks it holds are skipped, unless their epochs are given"""
    predict: str | None = None
    """with --init: write an output for each line of this file, and do not train"""
    keep_checkpoints: bool = False
    """also keep the weights of every validation"""

    data: str | None = None
    """a file or folder of pairs (default: a generated toy task)"""
    tokenized: Literal["auto", "yes", "no"] = "auto"
    """whether spaces already part the tokens; auto looks at each side's punctuation"""
    min_count: int = 2
    """rarer training words are unknown"""
    max_source_length: int | None = None
    """the most tokens in an input (default: enough for 99.9% of the training inputs, and at most 120)"""
    max_length: int | None = None
    """the most tokens in an output, its end included (default: likewise, and at most 50, or 20 for retrieval)"""
    eval_files: tuple[str, ...] = ()
    """more files to evaluate on before and after RL"""
    eval_every: int | None = None
    """updates between validations, each of which also saves (default: one epoch)"""
    eval_limit: int | None = None
    """evaluate only the first so many examples of a split"""
    eval_beam_size: int = 1
    """the beam width in evaluation and prediction; 1 is greedy"""
    mask_repeats: bool = False
    """in evaluation and prediction, never write a token twice"""
    patience: int = 0
    """end a phase after so many validations without a new best; 0 never does"""

    model: str | None = None
    """a Hugging Face encoder-decoder, by name or folder, as the actor; the sizes below then shape only the critic"""
    prompt: str = "{src}"
    """what that model reads for an input, such as "translate German to English: {src}" """
    width: int = 256
    """the size of the actor's hidden states"""
    embed_width: int = 256
    """the size of its word vectors"""
    layers: int = 1
    """LSTM layers in the encoder, and in the decoder"""
    brnn: Literal["concat", "sum", "off"] = "concat"
    """how the encoder's two directions are merged; off reads forward only"""
    attention: bool = True
    """Luong's bilinear attention"""
    input_feeding: bool = False
    """each decoder step also reads the last step's attentional output"""
    modern: bool = True
    """tied word vectors, layer norms and a shortcut around the encoder; without them, the model is the paper's"""
    init_range: float = 0.0
    """start the actor's and critic's weights uniform within plus or minus this; 0 scales each layer to its size"""
    source_vectors: str | None = None
    """a word2vec or GloVe text file to start the input words from"""
    target_vectors: str | None = None
    """the same for the output words"""
    critic_width: int = 128
    """the size of the critic's hidden states; in all else it has the actor's shape"""

    batch_size: int = 64
    """inputs in an update"""
    slice_size: int = 1024
    """tokens projected onto the vocabulary at once; fewer take less memory, for the same gradient"""
    optimizer: Literal["adam", "rmsprop", "sgd", "adagrad", "adadelta"] = "adam"
    """the optimiser of the actor and the critic; the default rates suit adam"""
    max_grad_norm: float = 5.0
    """each network's gradient norm is clipped to this"""
    anneal_lr: bool = True
    """in each phase, warm the rate up and then decay it linearly to 0"""
    plateau_decay: float = 1.0
    """multiply the rate by this after each validation that is worse than the one before it"""
    decay_after: int = 1
    """a phase's first so many validations never do that"""
    xe_epochs: float | None = None
    """supervised epochs (default: 6 for bleu, 3 for retrieval)"""
    xe_lr: float | None = None
    """the supervised phase's learning rate (default: 4e-3, or 3e-4 for a pretrained actor)"""
    dropout: float = 0.2
    """dropout in the supervised phase and in the retrievers' training"""
    label_smoothing: float = 0.0
    """the share of each target that is spread over the vocabulary"""

    reward: Literal["bleu", "retrieval"] = "bleu"
    """sentence BLEU, or the reciprocal rank of the input when the output is the query"""
    reward_fn: str | None = None
    """FILE.py:FUNCTION, your own reward in place of the built-in: function(texts, examples) -> a number for each"""
    bleu_variant: Literal["smoothed", "codenn"] = "smoothed"
    """bleu: add-one smoothing on the model's tokens, or CodeNN's variant on the text"""
    pool_size: int = 50
    """retrieval: the candidates in a ranking"""
    retriever_width: int = 128
    """retrieval: the size of the retrievers' word vectors and states"""
    retriever_epochs: float | None = None
    """retrieval: epochs for the reward's retriever, and for the judge that checks it (default: 4)"""
    search_epochs: float | None = None
    """retrieval: epochs for the retriever that searches by annotations after RL (default: 4); 0 leaves it out"""
    retriever_lr: float = 5e-3
    """retrieval: their learning rate"""
    margin: float = 0.2
    """retrieval: the margin of their ranking loss"""

    critic_epochs: float | None = None
    """epochs of the critic's pretraining (default: 0.1)"""
    critic_lr: float = 1e-3
    """the critic's learning rate"""
    rl_epochs: float = 1.0
    """A2C epochs"""
    lr: Annotated[float | None, tyro.conf.arg(aliases=["--learning-rate"])] = None
    """the actor's learning rate in A2C (default: 5e-4 for bleu, 1e-3 for retrieval, 1e-4 for a pretrained actor)"""
    samples: int = 4
    """outputs sampled for each input"""
    baseline: Literal["both", "critic", "loo", "none"] = "both"
    """the critic, corrected by the other samples; the critic (the paper); the other samples' mean reward; or 0"""
    gamma: float = 1.0
    """the discount for each token"""
    gae_lambda: float = 1.0
    """GAE's lambda; with gamma 1 and lambda 1, the advantage is the reward minus the value"""
    ent_coef: float = 0.0
    """the weight of the entropy bonus"""


_Actor = Seq2Seq | Pretrained
_Reward = Callable[[Batch, Tensor], Tensor]  # a batch and its samples [B, K, T] -> rewards [B, K]


def _check(args: Args) -> None:
    positive = """min_count max_source_length max_length eval_every eval_limit eval_beam_size width embed_width layers
        critic_width batch_size slice_size max_grad_norm plateau_decay decay_after xe_lr pool_size retriever_width
        retriever_lr margin critic_lr lr samples gamma"""
    check_numbers(args, positive, below_one="dropout label_smoothing", at_most_one="plateau_decay gamma gae_lambda")
    retrieval = "pool_size retriever_width retriever_epochs search_epochs retriever_lr margin"
    refuse_idle(args, retrieval if args.reward == "bleu" else "bleu_variant", f"to --reward {args.reward}")
    if args.reward_fn:
        refuse_idle(args, "reward bleu_variant", "beside --reward-fn")
    if args.baseline in ("loo", "none"):
        refuse_idle(args, "critic_width critic_epochs critic_lr gae_lambda", f"to --baseline {args.baseline}")
    if args.plateau_decay == 1:
        refuse_idle(args, "decay_after", "without --plateau-decay")
    if args.baseline in ("both", "loo") and args.samples < 2:
        raise InputError(f"--baseline {args.baseline} compares samples. Raise --samples, or use --baseline critic")
    if args.pool_size < 2 or (args.reward == "retrieval" and args.batch_size < 2):
        raise InputError("--reward retrieval ranks inputs, so --pool-size and --batch-size must be 2 or more")
    if args.predict and (not args.init or args.data or args.eval_files or args.track):
        raise InputError("--predict needs --init, a trained model, and goes without --data, --eval-files and --track")


def _optimizer(kind: str, network: nn.Module) -> optim.Optimizer:
    """Its learning rate is set at every step."""
    if kind == "adam":
        return optim.Adam(network.parameters(), betas=(0.9, 0.98), fused=True)
    kinds = {"rmsprop": optim.RMSprop, "sgd": optim.SGD, "adagrad": optim.Adagrad, "adadelta": optim.Adadelta}
    return kinds[kind](network.parameters())


def _schedule(args: Args, step: int, updates: int, scores: list[float]) -> float:
    """The share of its rate that a step gets. `scores` are the phase's validations so far; higher is better."""
    setbacks = sum(new < old for old, new in pairwise(scores[args.decay_after - 1 :]))
    annealed = min((step + 1) / (0.05 * updates), 1 - step / updates) if args.anneal_lr else 1
    return annealed * args.plateau_decay**setbacks


def _step(args: Args, network: nn.Module, optimizer: optim.Optimizer) -> Tensor:
    """One optimiser step on the gradient at hand. Returns its norm before clipping."""
    ranks.average_gradients(network)
    norm = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def _ranking_loss(queries: Tensor, documents: Tensor, margin: float) -> Tensor:
    """Each query's cosine with its own document should beat that with any other by the margin. Both are [B, D]."""
    cosines = queries @ documents.T
    hinges = (margin - cosines.diagonal()[:, None] + cosines).relu()
    return (hinges.sum() - hinges.trace()) / max(1, hinges.numel() - len(hinges))


def _train_retriever(
    args: Args, run: Run, phase: str, retriever: Retriever, epochs: float, train: Split, valid: Split
) -> None:
    """Teach it to find each split's `sources` by their references, and keep its best weights."""
    batches, optimizer = Batches(len(train), args.batch_size, epochs, args.seed, phase), _optimizer("adam", retriever)
    for step in run.steps(phase, batches, retriever=retriever, optimizer=optimizer):
        scores = [row["mrr"] for row in run.history]
        lr = optimizer.param_groups[0]["lr"] = args.retriever_lr * _schedule(args, step, batches.updates, scores)
        batch = train.batch(batches[step])
        choice = torch.rand(batch.targets.shape[:2], device=run.device) + (batch.targets[..., 0] != PAD)
        queries = batch.targets.take_along_dim(choice.argmax(1)[:, None, None], 1)[:, 0]  # any one reference
        loss = _ranking_loss(retriever.query(queries), retriever.document(batch.sources), args.margin)
        loss.backward()
        log = {"losses/ranking_loss": loss, "charts/grad_norm": _step(args, retriever, optimizer)}
        run.log({**log, "tokens": (queries != PAD).sum(), "charts/learning_rate": lr})
        if run.validation_due:
            found = reciprocal_rank(search_scores(retriever, valid.targets[:, 0], valid.sources, args.pool_size))
            run.validate(Evaluation({"mrr": found.mean().item()}), **{phase: retriever})
    if epochs:
        run.load(f"{phase}.pt", **{phase: retriever})


def _bleu_reward(variant: str, target: Side, batch: Batch, tokens: Tensor) -> Tensor:
    """On words, whatever the actor's tokens are."""
    if variant == "smoothed" and not target.subwords:
        return sentence_bleu(bleu_counts(without_end(tokens), without_end(batch.refs)))
    texts, refs = (
        target.decode(tokens.flatten(0, 1)),
        [e["refs"] for e in batch.examples for _ in range(tokens.shape[1])],
    )
    scores = codenn_bleu(texts, refs) if variant == "codenn" else sentence_bleu(text_counts(texts, refs, target.split))
    return scores.float().view(tokens.shape[:2]).to(tokens.device)


def _own_reward(function: OwnReward, target: Side, batch: Batch, tokens: Tensor) -> Tensor:
    return function(target.decode(tokens.flatten(0, 1)), batch.examples, tokens.device)


def _retrieval_reward(retriever: Retriever, train: Split, pool_size: int, target: Side) -> _Reward:
    """1 / the rank of a sample's own input among random others, none of which has the same input or reference."""
    with frozen(retriever):
        documents = retriever.document.many(train.sources)  # [N, D], encoded once
    groups = torch.stack([duplicate_groups(train.sources), duplicate_groups(train.targets[:, 0])]).to(train.device)

    def reward(batch: Batch, tokens: Tensor) -> Tensor:
        (b, k, _), own = tokens.shape, batch.index[:, None, None]
        drawn = torch.randint(len(documents), (b, k, 4 * pool_size), device=own.device)  # enough to skip duplicates
        allowed, first = (groups[:, own] != groups[:, drawn]).all(0).float().topk(pool_size - 1)
        pools = torch.cat([own.expand(b, k, 1), drawn.gather(2, first)], 2)  # [B, K, pool]
        with frozen(retriever):
            words = target.as_words(tokens.flatten(0, 1))
            queries = retriever.query(words).view(b, k, 1, -1)
        cosines = (queries * documents[pools]).sum(3) + nn.functional.pad(allowed.log(), (1, 0))
        return reciprocal_rank(cosines) * (words[:, 0] >= FIRST_WORD).view(b, k)

    return reward


def _supervised_update(args: Args, actor: _Actor, optimizer: optim.Optimizer, batch: Batch) -> Tensors:
    count, memory, losses = ranks.average((batch.labels != PAD).sum()), actor.encode(batch.inputs), []
    for scored in teacher_force_in_slices(actor, memory, batch.labels, args.slice_size, forbid=False):
        loss = nll = -scored.log_prob().sum() / count
        if args.label_smoothing:
            loss = nll.lerp(-scored.mean_log_prob().sum() / count, args.label_smoothing)
        loss.backward()
        losses.append(nll.detach())
    log = {"losses/xe_loss": torch.stack(losses).sum(), "charts/grad_norm": _step(args, actor, optimizer)}
    return log | {"tokens": count}


def _gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Advantages [B, K, T]. The reward [B, K] comes with an output's last token, even one cut off by the limit."""
    last = mask & ~nn.functional.pad(mask, (-1, 1))
    deltas = rewards[..., None] * last + gamma * nn.functional.pad(values, (-1, 1)) - values
    steps = torch.arange(mask.shape[2], device=mask.device)
    return deltas @ ((gamma * gae_lambda) ** (steps[:, None] - steps).clamp(min=0)).tril()


def _critic_update(
    args: Args, critic: Seq2Seq, optimizer: optim.Optimizer, batch: Batch, tokens: Tensor, rewards: Tensor
) -> tuple[Tensor, Tensors]:
    """Returns the advantages under the values from before this step."""
    values, mask = state_values(critic, critic.encode(batch.sources), tokens), tokens != PAD  # [B, K, T]
    advantages, count = _gae(rewards, values.detach(), mask, args.gamma, args.gae_lambda), ranks.average(mask.sum())
    returns = advantages + values.detach()
    loss = (values - returns).square().sum() / count
    loss.backward()
    missed, total = (((x - x.sum() / count) * mask).square().sum() for x in (advantages, returns))
    log = {"losses/value_loss": loss, "losses/explained_variance": torch.where(total > 1e-8, 1 - missed / total, 0)}
    return advantages, log | {"charts/critic_grad_norm": _step(args, critic, optimizer), "tokens": count}


def _pretrain_update(
    args: Args, actor: _Actor, critic: Seq2Seq, optimizer: optim.Optimizer, batch: Batch, reward: _Reward, length: int
) -> Tensors:
    with frozen(actor):
        tokens = trim(sample(actor, actor.encode(batch.inputs), args.samples, length))
    return _critic_update(args, critic, optimizer, batch, tokens, reward(batch, tokens))[1]


def _rl_update(
    args: Args,
    actor: _Actor,
    critic: Seq2Seq | None,
    optimizers: dict[str, optim.Optimizer],
    batch: Batch,
    reward: _Reward,
    length: int,
) -> Tensors:
    # Sample and reward, without gradients. Then the critic gives the advantages, and learns.
    memory = actor.encode(batch.inputs)
    tokens = trim(sample(actor, memory, args.samples, length))  # [B, K, T]
    rewards, mask = reward(batch, tokens), tokens != PAD
    log = {"charts/episodic_return": rewards.mean(), "charts/episodic_length": mask.sum() / rewards.numel()}
    log["charts/reward_std"] = rewards.std(correction=0)
    if critic:
        advantages, critic_log = _critic_update(args, critic, optimizers["critic_optimizer"], batch, tokens, rewards)
    else:
        advantages, critic_log = _gae(rewards, torch.zeros_like(mask).float(), mask, args.gamma, 1.0), {}
    if args.baseline in ("both", "loo"):  # what the other samples gained; it does not depend on this one
        advantages = advantages - (advantages[..., :1].sum(1, keepdim=True) - advantages[..., :1]) / (args.samples - 1)

    # The actor scores the samples in one pass, and learns.
    sums = []
    for scored in teacher_force_in_slices(actor, memory, tokens, args.slice_size):
        log_prob = scored.log_prob()
        loss = -(advantages * log_prob).sum(2).mean()
        (loss - args.ent_coef * scored.entropy().sum(2).mean() if args.ent_coef else loss).backward()
        sums.append(torch.stack([loss, -log_prob.sum() / mask.sum()]).detach())
    log["losses/policy_loss"], log["losses/entropy"] = torch.stack(sums).sum(0)  # the samples' own estimate of it
    log["charts/abs_advantage"] = (advantages.abs() * mask).sum() / mask.sum()
    return log | critic_log | {"charts/grad_norm": _step(args, actor, optimizers["optimizer"]), "tokens": mask.sum()}


def _search(args: Args, run: Run, data: PairData, networks: Networks, epochs: float) -> dict[str, dict[str, float]]:
    """The end use. For each split, the MRR of its real references: by the inputs, by their annotations, and by both."""
    annotated = {}
    for name, split in {"train": data.train, **data.held_out}.items():
        tokens = generate(networks.generator, split.inputs, args, data.target, mask_repeats=True)
        rows = zip(split.examples, data.target.decode(tokens), strict=True)
        write_jsonl(run.dir / f"annotations_{name}.jsonl", ({"id": e["id"], "text": text} for e, text in rows))
        annotated[name] = replace(split, sources=data.target.as_words(tokens))
    _train_retriever(args, run, "searcher", networks.searcher, epochs, annotated["train"], annotated["valid"])
    run.attach("best.pt", searcher=networks.searcher)

    def cosines(retriever: Retriever, split: Split) -> Tensor:
        return search_scores(retriever, split.targets[:, 0], split.sources, args.pool_size)

    def mrr(name: str, weight: float) -> float:
        return reciprocal_rank(by_input[name].lerp(by_annotation[name], weight)).mean().item()

    by_input = {name: cosines(networks.retriever, split) for name, split in data.held_out.items()}
    by_annotation = {name: cosines(networks.searcher, annotated[name]) for name in data.held_out}
    weight = max((n / 10 for n in range(11)), key=partial(mrr, "valid"))
    mixes = {"search_by_input": 0.0, "search_by_annotation": 1.0, "search_by_both": weight}
    return {name: {key: mrr(name, w) for key, w in mixes.items()} | {"search_weight": weight} for name in data.held_out}


def main(args: Args) -> None:
    # Plumbing: check the flags, load the data, build the networks, open the run folder.
    _check(args)
    retrieval = args.reward == "retrieval"
    run = Run(args, Path(__file__).stem, metric="mrr" if retrieval else "bleu", former={"xe_lr": 4e-3})
    if run.finished:
        return
    init = Checkpoint.load(Path(args.init), "--init", task="text to text") if args.init else None
    xe_lr, rl_lr = (3e-4, 1e-4) if is_pretrained(args, init) else (4e-3, 1e-3 if retrieval else 5e-4)
    sizes = choose_sizes(args, init)
    if args.predict and init:
        return predict(args, init, sizes, run.device, run.dir)
    data = load_pairs(args, init, run.device)
    networks = build_networks(args, sizes, data.source, data.target, init, run.device)
    actor, valid, length = networks.generator, data.held_out["valid"], data.target.max_length
    run.open(data.description | {"architecture": sizes}, data.fingerprint)

    def epochs(given: float | None, network: str, default: float) -> float:
        return given if given is not None else 0 if init and network in init.states else default

    # Algorithm, for retrieval: the reward's retriever, and a judge that is trained apart and gives no reward.
    retrievers = {"retriever": networks.retriever, "judge": networks.judge} if retrieval else {}
    for name, retriever in retrievers.items():
        _train_retriever(args, run, name, retriever, epochs(args.retriever_epochs, name, 4), data.train, valid)
    constant = constant_output(data)

    def score(split: Split) -> Evaluation:
        return run.rewarded(evaluate(actor, split, args, data.target, constant, retrievers), split.examples)

    saved: dict[str, nn.Module] = {"generator": actor, **retrievers}
    run.validate_start(lambda: score(valid), "xe", **saved)

    # Algorithm, phase 1: imitate the references.
    xe_epochs = epochs(args.xe_epochs, "generator", 3 if retrieval else 6)
    batches = Batches(len(data.train), args.batch_size, xe_epochs, args.seed, "xe")
    optimizer = _optimizer(args.optimizer, actor)
    for step in run.steps("xe", batches, generator=actor, optimizer=optimizer):
        share = _schedule(args, step, batches.updates, [-row["perplexity"] for row in run.history])
        lr = optimizer.param_groups[0]["lr"] = (args.xe_lr or xe_lr) * share
        log = _supervised_update(args, actor, optimizer, data.train.batch(batches[step]))
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            run.validate(score(valid), **saved)
    run.load("xe.pt", generator=actor)
    before = {name: score(split) for name, split in data.held_out.items()}
    run.validate_start(lambda: before["valid"], "best", **saved)

    # Algorithm, phase 2: the critic learns the frozen actor's rewards. Without dropout, what is scored is what sampled.
    actor.eval()
    reward: _Reward = partial(_bleu_reward, args.bleu_variant, data.target)
    if retrieval:
        reward = _retrieval_reward(networks.retriever, data.train, args.pool_size, data.target)
    elif run.own_reward:
        reward = partial(_own_reward, run.own_reward, data.target)
    optimizers, critic = {"optimizer": _optimizer(args.optimizer, actor)}, None
    if args.baseline in ("both", "critic"):
        critic = saved["critic"] = networks.critic.eval()
        optimizer = optimizers["critic_optimizer"] = _optimizer(args.optimizer, critic)
        optimizer.param_groups[0]["lr"] = args.critic_lr
        critic_epochs = epochs(args.critic_epochs, "critic", 0.1 if args.rl_epochs else 0)
        batches = Batches(len(data.train), args.batch_size, critic_epochs, args.seed, "critic")
        for step in run.steps("critic", batches, critic=critic, critic_optimizer=optimizer):
            log = _pretrain_update(args, actor, critic, optimizer, data.train.batch(batches[step]), reward, length)
            run.log({**log, "charts/learning_rate": args.critic_lr})
        if critic_epochs or (init and "critic" in init.states):
            run.attach("xe.pt", "best.pt", critic=critic)

    # Algorithm, phase 3: both learn.
    batches = Batches(len(data.train), args.batch_size, args.rl_epochs, args.seed, "rl")
    watched = "mrr" if retrieval else "codenn_bleu" if args.bleu_variant == "codenn" else "sentence_bleu"
    watched = "reward" if run.own_reward else watched
    rates = args.lr or rl_lr, args.critic_lr
    for step in run.steps("rl", batches, **saved, **optimizers):
        share = _schedule(args, step, batches.updates, [row[watched] for row in run.history])
        for optimizer, lr in zip(optimizers.values(), rates, strict=False):
            optimizer.param_groups[0]["lr"] = lr * share
        log = _rl_update(args, actor, critic, optimizers, data.train.batch(batches[step]), reward, length)
        run.log({**log, "charts/learning_rate": rates[0] * share})
        if run.validation_due:
            run.validate(score(valid), **saved)

    run.load("best.pt", generator=actor)
    after = {name: score(split) for name, split in data.held_out.items()}
    if retrieval and args.search_epochs != 0:
        unchanged = not xe_epochs and not args.rl_epochs  # only then do the annotations fit a searcher of --init
        search_epochs = args.search_epochs or (epochs(None, "searcher", 4) if unchanged else 4)
        for name, scores in _search(args, run, data, networks, search_epochs).items():
            after[name].scores |= scores
    for name, evaluation in after.items():
        write_outputs(run.dir, "predictions" if name == "test" else f"predictions_{name}", evaluation.predictions)
    if isinstance(actor, Pretrained):
        actor.export(run.dir / "model")
    run.finish(before, after)


if __name__ == "__main__":
    launch(main, Args)
