# Docs and results: docs/discriminator_rl.md
"""Question generation from three learned rewards: fluency, relevance and answerability (Xie et al., 2020).

Train or load three discriminators, and freeze them. After a supervised phase, sample K questions y for each passage
and minimise
    -(reward(y) - baseline) * log p(y) + nll_weight * the supervised loss,
    reward = sum of gamma * advantage over the discriminators, minus penalties for repeating and for never ending.
Departures from the paper, whose rewards all have cheap exploits: the generator is shown the answer and the reader must
find it; fluency is the log of the perplexity; copied spans are negatives; and the other samples are the baseline.

    python discriminator_rl.py
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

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
from common.files import write_json
from common.metrics.ngrams import count_ngrams
from common.metrics.spans import best_span, span_log_prob
from common.models.generator import Tensors, frozen
from common.models.hugging_face import Pretrained
from common.own_reward import OwnReward
from common.padding import END, PAD, trim
from common.questions.audit import Rewards, answerability_quality, audit, fluency_quality, relevance_quality
from common.questions.build import Asker, Discriminators, build_discriminators, build_generator, choose_sizes
from common.questions.data import Batch, Split, load_questions
from common.questions.evaluation import evaluate, in_words, predict
from common.questions.false_questions import with_false_questions
from common.report import Evaluation
from common.run import Run
from common.scoring import teacher_force, teacher_force_with_attention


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
    """with --init: write a question for each passage in this file, and do not train"""
    keep_checkpoints: bool = False
    """also keep the weights of every validation"""

    data: str | None = None
    """a file or folder of passages, answers and questions (default: a generated toy task)"""
    tokenized: Literal["auto", "yes", "no"] = "auto"
    """whether spaces already part the tokens; auto looks at the punctuation"""
    vocab_size: int = 2000
    """the most words that the networks know; the generator can still copy any other"""
    min_count: int = 3
    """a known word is in at least so many training passages or their questions"""
    window: int = 40
    """the tokens around the answer that the generator reads"""
    passage_length: int = 100
    """the tokens around the answer that the discriminators read"""
    max_length: int = 30
    """the most tokens in a question, its end included"""
    eval_every: int | None = None
    """updates between validations, each of which also saves (default: one epoch)"""
    eval_limit: int | None = None
    """evaluate only the first so many examples of a split"""
    eval_beam_size: int = 1
    """the beam width in evaluation and prediction; 1 is greedy"""
    patience: int = 0
    """end a phase after so many validations without a new best; 0 never does"""

    model: str | None = None
    """a Hugging Face encoder-decoder, by name or folder, in place of the small generator below"""
    prompt: str = "Ask a question whose answer is {answer}: {marked}"
    """what that model reads; {context} is the window, and {marked} the same with asterisks around the answer"""
    width: int = 192
    """the size of the generator's hidden states"""
    embed_width: int = 128
    """the size of its word vectors"""
    answer: Literal["sep", "enc", "none"] = "sep"
    """it reads the answer after the passage; or starts its decoder from the answer's words; or is not shown it"""
    position_feature: bool = True
    """it sees each word's distance from the answer, unless --answer is none"""
    case_feature: bool = True
    """it sees whether a word is capitalised, a number or a sign"""
    tag_feature: bool = False
    """it sees the data's "tags", one for each word of the context"""
    copy: bool = True
    """the copy gate"""
    coverage: bool = True
    """attention sees where it has been"""

    batch_size: int = 32
    """passages in an update"""
    max_grad_norm: float = 5.0
    """the gradient's norm is clipped to this"""
    anneal_lr: bool = True
    """in each phase, warm the rate up and then decay it linearly to 0"""
    plateau_decay: float = 1.0
    """multiply the generator's rate by this after --plateau-patience validations without a new best"""
    plateau_patience: int = 3
    """see --plateau-decay"""
    min_lr: float = 1e-6
    """plateaus do not lower the rate below this"""
    xe_epochs: float | None = None
    """supervised epochs (default: 8)"""
    xe_lr: float | None = None
    """the supervised phase's learning rate (default: 3e-3, or 3e-4 for a pretrained generator)"""
    dropout: float = 0.2
    """dropout in the supervised loss and in the discriminators' training; half as many source words become unknown"""
    coverage_weight: float = 0.1
    """the weight of the coverage loss"""
    curriculum_epochs: int = 0
    """the first so many supervised epochs go from the shortest source to the longest"""

    fluency_model: str | None = None
    """a Hugging Face name or folder, such as distilbert/distilgpt2 (default: train a small one)"""
    relevance_model: str | None = None
    """the same, such as cross-encoder/ms-marco-MiniLM-L6-v2"""
    answerability_model: str | None = None
    """the same, such as distilbert/distilbert-base-cased-distilled-squad"""
    discriminator_device: str | None = None
    """where those pretrained models run, such as cpu or cuda:1 (default: with the generator)"""
    chunk_size: int = 16
    """the texts that they read at once"""
    discriminator_width: int = 96
    """the size of the small discriminators' states"""
    discriminator_lr: float = 5e-3
    """their learning rate"""
    fluency_epochs: float | None = None
    """epochs for the small language model (default: 4)"""
    relevance_epochs: float | None = None
    """epochs for the small relevance classifier (default: 2)"""
    answerability_epochs: float | None = None
    """epochs for the small reader (default: 5)"""

    reward_fn: str | None = None
    """FILE.py:FUNCTION, your own reward in place of the built-in: function(texts, examples) -> a number for each"""
    fluency_gamma: float = 0.1
    """the weight of the fluency advantage; with 0, its discriminator is neither trained nor loaded"""
    relevance_gamma: float = 0.5
    """the same for relevance"""
    answerability_gamma: float = 3.0
    """the same for answerability"""
    fluency_alpha: float = 10.0
    """the perplexity whose advantage is 0; the alphas shift the reward, which a baseline undoes in the gradient"""
    relevance_alpha: float = 0.5
    """the advantage is ln(alpha / (1 - p + epsilon)), where p is the probability of "relevant" """
    answerability_alpha: float = 0.5
    """the same, with the reader's confidence as p"""
    epsilon: float = 0.1
    """bounds what certainty earns"""
    log_perplexity: bool = True
    """the fluency advantage is ln(alpha / perplexity), and not the paper's alpha - perplexity"""
    span: Literal["gold", "best"] = "gold"
    """the reader's confidence in the real answer, or as in the paper in any answer"""
    repeat_penalty: float = 0.5
    """the cost of each pair of words that the question has already used"""
    truncation_penalty: float = 1.0
    """the cost of reaching --max-length without an end"""

    rl_epochs: float = 0.5
    """RL epochs"""
    lr: Annotated[float | None, tyro.conf.arg(aliases=["--learning-rate"])] = None
    """the learning rate in RL (default: 5e-4, or 1e-4 for a pretrained generator)"""
    samples: int = 4
    """questions sampled for each passage"""
    baseline: Literal["loo", "group", "none"] = "loo"
    """the other samples' mean reward; the samples' mean and spread (GRPO); or, as in the paper, only the alphas"""
    sign_balancing: bool = False
    """give the negative advantages at most a third of the weight, as the original code does"""
    length_norm: bool = False
    """divide each sample's log-probability by its length, as the paper does; it biases the gradient"""
    nll_weight: float = 0.2
    """the weight of the supervised loss in RL"""
    nll_every: int = 1
    """it is mixed into one update in so many"""
    selection: Literal["penalty", "ratio"] = "penalty"
    """best.pt has the highest reward - perplexity_weight * ln(perplexity), or share of positive rewards / perplexity"""
    perplexity_weight: float = 0.5
    """see --selection"""


_NEGATIVES = ("mismatched", "outside_entity", "inside_entity", "copied")
_EPOCHS = {"fluency": 4, "relevance": 2, "answerability": 5, "generator": 8}


def _check(args: Args) -> None:
    positive = """vocab_size min_count window passage_length max_length eval_every eval_limit eval_beam_size width
        embed_width batch_size max_grad_norm plateau_decay plateau_patience xe_lr chunk_size discriminator_width
        discriminator_lr fluency_alpha relevance_alpha answerability_alpha epsilon lr samples nll_every"""
    check_numbers(args, positive, below_one="dropout", at_most_one="plateau_decay")
    if args.reward_fn:
        built_in = r"fluency|relevance|answerability|discriminator|_penalty|perplexity|epsilon|span|selection|passage_"
        refuse_idle(args, " ".join(name for name in vars(args) if re.search(built_in, name)), "beside --reward-fn")
    for name, own in {"fluency": "log_perplexity", "relevance": "", "answerability": "span"}.items():
        if not getattr(args, f"{name}_gamma"):
            refuse_idle(args, f"{name}_model {name}_epochs {name}_alpha {own}", f"with --{name}-gamma 0")
        if getattr(args, f"{name}_model"):
            refuse_idle(args, f"{name}_epochs", f"with --{name}-model, which is not trained")
    if not (args.fluency_model or args.relevance_model or args.answerability_model):
        refuse_idle(args, "discriminator_device chunk_size", "without a pretrained discriminator")
    if args.plateau_decay == 1:
        refuse_idle(args, "plateau_patience min_lr", "without --plateau-decay")
    if not args.nll_weight:
        refuse_idle(args, "nll_every", "with --nll-weight 0")
    if args.selection == "ratio":
        refuse_idle(args, "perplexity_weight", "to --selection ratio")
    if args.baseline != "none" and args.samples < 2:
        raise InputError(f"--baseline {args.baseline} compares samples. Raise --samples, or use --baseline none")
    if args.predict and (not args.init or args.data or args.track):
        raise InputError("--predict needs --init, a trained model, and goes without --data and --track")


def _rate(args: Args, lr: float, step: int, updates: int, scores: list[float]) -> float:
    """A step's learning rate. `scores` are the phase's validations so far; higher is better."""
    best, stale = -math.inf, 0
    for score in scores:
        best, stale = max(best, score), 0 if score > best else stale + 1
        if stale == args.plateau_patience:
            lr, stale = max(lr * args.plateau_decay, min(lr, args.min_lr)), 0
    return lr * min((step + 1) / (0.05 * updates), 1 - step / updates) if args.anneal_lr else lr


def _optimizer(network: nn.Module) -> optim.Optimizer:
    return optim.AdamW(network.parameters(), betas=(0.9, 0.98), fused=True)


def _step(args: Args, network: nn.Module, optimizer: optim.Optimizer, loss: Tensor) -> Tensors:
    optimizer.zero_grad()
    loss.backward()
    ranks.average_gradients(network)
    norm = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
    optimizer.step()
    return {"charts/grad_norm": norm}


def _fluency_loss(network: nn.Module, batch: Batch, questions: Tensor) -> Tensor:
    return network(batch, questions).mean()


def _focal_loss(network: nn.Module, batch: Batch, questions: Tensor) -> Tensor:
    """The first of a passage's questions is real, and the others are false."""
    positive, made = torch.arange(questions.shape[1], device=questions.device) == 0, questions[..., 0] != PAD
    log_p = nn.functional.logsigmoid(network(batch, questions) * torch.where(positive, 1, -1))  # of the true class
    return -(torch.where(positive, 1.0, 0.6) * (1 - log_p.exp()) ** 2 * log_p * made).sum() / ranks.average(made.sum())


def _span_loss(network: nn.Module, batch: Batch, questions: Tensor) -> Tensor:
    log_probs, span = network(batch, questions)
    return -span_log_prob(log_probs, span).masked_fill(span[..., 0] < 0, 0).mean()


def _discriminator_update(
    args: Args, name: str, network: nn.Module, optimizer: optim.Optimizer, batch: Batch, questions: Tensor
) -> Tensors:
    losses = {"fluency": _fluency_loss, "relevance": _focal_loss, "answerability": _span_loss}
    loss = losses[name](network, batch, questions)
    return {f"losses/{name}_loss": loss, "tokens": (questions != PAD).sum()} | _step(args, network, optimizer, loss)


def _train_discriminator(
    args: Args, run: Run, name: str, network: nn.Module, epochs: float, train: Split, valid: Split
) -> None:
    """Keep its best weights on validation."""
    qualities: dict[str, Callable[[Any, Split], Evaluation]] = {
        "fluency": fluency_quality,
        "relevance": partial(relevance_quality, kinds=_NEGATIVES),
        "answerability": answerability_quality,
    }
    batches, optimizer = Batches(len(train), args.batch_size, epochs, args.seed, name), _optimizer(network.train())
    for step in run.steps(name, batches, **{name: network}, optimizer=optimizer):
        lr = optimizer.param_groups[0]["lr"] = _rate(args, args.discriminator_lr, step, batches.updates, [])
        batch = train.batch(batches[step])
        questions = with_false_questions(batch, train, _NEGATIVES if name == "relevance" else ())
        run.log({**_discriminator_update(args, name, network, optimizer, batch, questions), "charts/learning_rate": lr})
        if run.validation_due:
            with frozen(network):
                run.validate(qualities[name](network, valid), **{name: network})
    if epochs:
        run.load(f"{name}.pt", **{name: network})
    network.eval()


def _advantage(args: Args, name: str, score: Tensor) -> Tensor:
    """The paper's advantages. Fluency's score is minus the log of the perplexity, and the others are probabilities."""
    if name == "fluency":
        return math.log(args.fluency_alpha) + score if args.log_perplexity else args.fluency_alpha - (-score).exp()
    return (getattr(args, f"{name}_alpha") / (1 - score + args.epsilon)).log()


@torch.no_grad()
def _rewards(args: Args, discriminators: Discriminators, batch: Batch, questions: Tensor) -> Tensors:
    """Word ids [B, K, T] -> the reward, and each discriminator's score, [B, K]."""
    scores = {}
    if "fluency" in discriminators:
        scores["fluency"] = -discriminators["fluency"](batch, questions)
    if "relevance" in discriminators:
        scores["relevance"] = discriminators["relevance"](batch, questions).sigmoid()
    if "answerability" in discriminators:
        log_probs, span = discriminators["answerability"](batch, questions)
        scores["answerability"] = span_log_prob(log_probs, span if args.span == "gold" else best_span(log_probs)).exp()
    rows = questions.flatten(0, 1)
    repeats = (1 - 1 / count_ngrams(rows, rows[:, None])[1].clamp(min=1)).sum((0, 1)).view(questions.shape[:2])
    reward = -args.repeat_penalty * repeats - args.truncation_penalty * (questions != END).all(2)
    for name, score in scores.items():
        reward += getattr(args, f"{name}_gamma") * _advantage(args, name, score)
    return {"reward": reward} | scores


def _own_rewards(function: OwnReward, batch: Batch, questions: Tensor) -> Tensors:
    return {"reward": function(batch.texts(questions), [item.example for item in batch.items], questions.device)}


def _supervised_loss(args: Args, model: Asker, batch: Batch) -> tuple[Tensor, Tensors]:
    """Summed over a question's tokens, and averaged over the batch."""
    memory = model.encode(batch.inputs)
    if isinstance(model, Pretrained):
        labels = batch.subwords[1]
        nll, count = -teacher_force(model, memory, labels, forbid=False).log_prob().sum(), (labels != PAD).sum()
        return nll / len(labels), {"losses/xe_loss": nll / count, "tokens": count}
    scored, attention = teacher_force_with_attention(model, memory, model.to_tokens(memory, batch.question))
    earlier = torch.arange(attention.shape[2], device=attention.device).clamp(min=1)[:, None]  # attention: [B, 1, T, S]
    coverage = torch.minimum(attention, (attention.cumsum(2) - attention) / earlier).sum() * args.coverage
    nll, count = -scored.log_prob().sum(), (batch.question != PAD).sum()
    log = {"losses/xe_loss": nll / count, "losses/coverage_loss": coverage / count, "tokens": count}
    return (nll + args.coverage_weight * coverage) / len(attention), log


def _supervised_update(args: Args, model: Asker, optimizer: optim.Optimizer, batch: Batch) -> Tensors:
    loss, log = _supervised_loss(args, model, batch)
    return log | _step(args, model, optimizer, loss)


def _balance_signs(advantages: Tensor) -> Tensor:
    negative_weight = ranks.average((advantages <= 0).float().mean()).clamp(max=1 / 3)
    return advantages * torch.where(advantages > 0, 1 - negative_weight, negative_weight)


def _rl_update(
    args: Args, model: Asker, optimizer: optim.Optimizer, batch: Batch, rewards: Rewards, with_nll: bool
) -> Tensors:
    # Sample from the mixture, and reward. Without dropout, what is scored is what sampled.
    memory = model.eval().encode(batch.inputs)
    tokens = trim(sample(model, memory, args.samples, args.max_length))  # [B, K, T]
    scores, lengths = rewards(*in_words(model, memory, batch, tokens)), (tokens != PAD).sum(2)
    advantages = reward = scores.pop("reward")  # [B, K]
    if args.baseline == "loo":
        advantages = reward - (reward.sum(1, keepdim=True) - reward) / (args.samples - 1)
    elif args.baseline == "group":
        advantages = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    if args.sign_balancing:
        advantages = _balance_signs(advantages)

    # Score the samples in one pass, and learn.
    log_prob = teacher_force(model, memory, tokens).log_prob().sum(2)
    loss = policy_loss = -(advantages * log_prob / (lengths if args.length_norm else 1)).mean()
    if with_nll:
        loss = loss + args.nll_weight * _supervised_loss(args, model.train(), batch)[0]
    log = {"charts/episodic_return": reward.mean(), "charts/episodic_length": lengths.float().mean()}
    log |= {f"charts/{name}": score.mean() for name, score in scores.items()}
    log |= {"losses/policy_loss": policy_loss, "losses/entropy": -log_prob.sum() / lengths.sum()}
    log |= {"charts/abs_advantage": advantages.abs().mean(), "tokens": lengths.sum()}
    return log | _step(args, model, optimizer, loss)


def _selection(args: Args, scores: dict[str, float]) -> float:
    """Reward, weighed against the perplexity of real questions, which rises as the generator drifts from them."""
    if args.reward_fn:
        return scores["reward"]
    if args.selection == "ratio":
        return scores["positive"] / scores["perplexity"]
    return scores["reward"] - args.perplexity_weight * math.log(scores["perplexity"])


def main(args: Args) -> None:
    # Plumbing: check the flags, load the data, build the networks, open the run folder.
    _check(args)
    run = Run(args, Path(__file__).stem, metric="reward", former={"xe_lr": 3e-3, "lr": 5e-4})
    if run.finished:
        return
    init = Checkpoint.load(Path(args.init), "--init", task="questions") if args.init else None
    xe_lr, rl_lr = (3e-4, 1e-4) if is_pretrained(args, init) else (3e-3, 5e-4)
    sizes = choose_sizes(args, init)
    if args.predict and init:
        return predict(args, init, run.device, run.dir)
    data = load_questions(args, init, run.device)
    train, valid = data.train, data.held_out["valid"]
    model = build_generator(args, train.lexicon, init, run.device)
    discriminators = build_discriminators(args, train.lexicon, init, run.device)
    small = {name: network for name, network in discriminators.items() if isinstance(network, nn.Module)}

    def epochs(given: float | None, network: str) -> float:
        held = init and network in init.states
        if given == 0 and not held and network != "generator":
            raise InputError(f"--{network}-epochs 0 leaves it untrained. To go without it, use --{network}-gamma 0")
        return given if given is not None else 0 if held else _EPOCHS[network]

    plan = {name: epochs(getattr(args, f"{name}_epochs"), name) for name in small}
    needs_spans = plan.get("answerability") or ("answerability" in discriminators and args.span == "gold")
    if needs_spans and all(item.span[0] < 0 for item in train.items):
        raise InputError(
            "--data: no passage holds its answer. Use --answerability-gamma 0, or --answerability-model, --span best"
        )
    run.open(data.description | {"architecture": sizes}, data.fingerprint)

    # Algorithm, phase 1: train the discriminators and freeze them. Then see whether cheating pays.
    for name, network in small.items():
        _train_discriminator(args, run, name, network, plan[name], train, valid)
    rewards = partial(_own_rewards, run.own_reward) if run.own_reward else partial(_rewards, args, discriminators)
    saved = {"generator": model, **small}
    write_json(run.dir / "audit.json", audit(rewards, valid))

    def validation(supervised: bool) -> Evaluation:
        result = evaluate(model, valid, args, rewards)
        in_rl = {"best": _selection(args, result.scores), "best_bleu": result.scores["bleu4"]}
        result.criteria = {"xe": -result.scores["perplexity"]} if supervised else in_rl
        return result

    # Algorithm, phase 2: imitate the real questions.
    run.validate_start(lambda: validation(supervised=True), "xe", **saved)
    batches = Batches(len(train), args.batch_size, epochs(args.xe_epochs, "generator"), args.seed, "xe")
    optimizer, lengths = _optimizer(model), train.source_lengths()
    for step in run.steps("xe", batches, generator=model, optimizer=optimizer):
        scores = [-row["perplexity"] for row in run.history]
        lr = optimizer.param_groups[0]["lr"] = _rate(args, args.xe_lr or xe_lr, step, batches.updates, scores)
        index = batches.sorted_by(lengths if step < args.curriculum_epochs * batches.per_epoch else None, step)
        run.log({**_supervised_update(args, model, optimizer, train.batch(index)), "charts/learning_rate": lr})
        if run.validation_due:
            run.validate(validation(supervised=True), **saved)
    run.load("xe.pt", generator=model)
    before = {"valid": validation(supervised=False), "test": evaluate(model, data.held_out["test"], args, rewards)}

    # Algorithm, phase 3: REINFORCE.
    run.validate_start(lambda: before["valid"], "best", **saved)
    batches, optimizer = Batches(len(train), args.batch_size, args.rl_epochs, args.seed, "rl"), _optimizer(model)
    for step in run.steps("rl", batches, generator=model, optimizer=optimizer):
        scores = [_selection(args, row) for row in run.history]
        lr = optimizer.param_groups[0]["lr"] = _rate(args, args.lr or rl_lr, step, batches.updates, scores)
        with_nll = args.nll_weight > 0 and step % args.nll_every == 0
        log = _rl_update(args, model, optimizer, train.batch(batches[step]), rewards, with_nll)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            run.validate(validation(supervised=False), **saved)

    run.load("best.pt", generator=model)
    if isinstance(model, Pretrained):
        model.export(run.dir / "model")
    run.finish(before, {name: evaluate(model, split, args, rewards) for name, split in data.held_out.items()})


if __name__ == "__main__":
    launch(main, Args)
