# Docs and results: docs/codraw_teller_rl.md
"""A Teller that learns to be understood in the CoDraw game (Kim, Kitaev et al., 2019).

Fit a Drawer to each half of the human games, and a Teller to one. Then let the Teller describe scenes to its partner,
the frozen Drawer of its own half. Pay each message the similarity that it added, and minimise the mean over tokens of
    -(discounted return - baseline) * log p(token) + kl_coef * KL(Teller || supervised Teller).
The other half's Drawer is the judge: it shares no training game with the Teller, so no private code can pay.
Departures from the paper: smaller networks, a Drawer with attention, a Teller with a checklist, the other samples of a
scene as the baseline, and the KL term.

    python codraw_teller_rl.py

A monologue is all of the Teller's messages in a game, as one sequence. A scene is [58, 6]: six fields for each piece.
Shapes: B scenes, K monologues for each, T tokens, M messages. "xe" is the supervised phase, after its cross-entropy.
`memory` is what the encoder makes of the input, a dict of tensors. `ranks` are the processes under torchrun.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import tyro
from torch import Tensor, nn, optim
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from common import ranks
from common.checkpoint import Checkpoint
from common.cli import (
    AtMostOne,
    Auto,
    BelowOne,
    Epochs,
    NonNegative,
    Positive,
    check_args,
    fill_in,
    launch,
)
from common.codraw.build import build_agents, class_of, describe, inherited_settings, require_teller
from common.codraw.data import (
    IGNORED,
    Games,
    Monologue,
    Monologues,
    Rounds,
    Targets,
    load_games,
    message_count,
    send_targets,
    target_scenes,
)
from common.codraw.drawer import Drawer, unit_positions
from common.codraw.evaluation import as_messages, drawer_quality, evaluate, games_page, with_nearest_drawer, yardsticks
from common.codraw.files import read_scenes
from common.codraw.nearest_drawer import NearestDrawer
from common.codraw.page import ClipArt, load_clip_art
from common.codraw.predict import write_predictions
from common.codraw.scenes import DEPTH, FLIP, PRESENT, SUBTYPE
from common.codraw.similarity import piece_errors, position_errors, scene_similarity
from common.codraw.teller import Teller, message_ends
from common.data.splits import Batches, Example, enough_epochs, min_count_for
from common.decoding import sample
from common.errors import InputError
from common.files import predicting_into
from common.models.generator import Tensors, autocast
from common.padding import PAD, UNKNOWN
from common.report import Evaluation
from common.run import UNTRAINED, Results, Run
from common.scoring import teacher_force

_SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__


# Plain types work too. Positive[...] and its like check a range, and Auto[...] is None until a default is filled in.
@dataclass
class Args:
    exp_name: str = _SCRIPT
    """the name of this experiment"""
    seed: int = 1
    """seeds the weights, the batch order and the samples"""

    # The usual flags
    data: str | None = None
    """CoDraw_1_0.json, gzipped or not; without it, a generated toy task"""
    clip_art: str | None = None
    """the folder of CoDraw's PNG files, for the page of games; without it, labelled shapes"""
    run_dir: str | None = None
    """the run's folder, or else a new one under runs/; a run that it holds is resumed"""
    init: str | None = None
    """a checkpoint to start from; the phases whose networks it holds are skipped, unless their epochs are given"""
    predict: str | None = None
    """with --init: describe each scene in this file, and do not train"""
    drawer_epochs: Epochs[Auto[float]] = None
    """epochs for each Drawer (default: 6, more on small data, or 0 for one that --init holds)"""
    xe_epochs: Epochs[Auto[float]] = None
    """the Teller's supervised epochs (default: 14, more on small data, or 0 if --init holds a Teller)"""
    rl_epochs: Epochs[float] = 3.0
    """RL epochs"""
    rl_steps: NonNegative[int | None] = None
    """RL updates, in place of --rl-epochs"""
    lr: Annotated[Positive[float], tyro.conf.arg(aliases=["--learning-rate"])] = 5e-4
    """the learning rate in RL"""
    batch_size: Positive[int] = 16
    """scenes in an update of the Teller"""
    micro_batch_size: Positive[int | None] = None
    """accumulate the Teller's gradient over this many scenes at a time, to save memory"""

    # RL
    samples: Positive[int] = 4
    """monologues sampled for each scene"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this in RL, both to sample and to score the samples"""
    baseline: Literal["loo", "group", "constant"] = "loo"
    """loo: the other samples' mean; group: standardise over the samples (GRPO); constant: --baseline-value"""
    baseline_value: float = 0.8
    """the constant baseline, as in the paper"""
    piece_weight: NonNegative[float] = 0.0
    """the weight of a second advantage: how much better a message's pieces were drawn than in the other samples"""
    kl_coef: NonNegative[float] = 0.01
    """the weight of the KL penalty to the supervised Teller, which keeps the messages English"""
    gamma: AtMostOne[float] = 0.995
    """the discount per token"""
    output_scale: Positive[float] = 1.5
    """multiply the output layer by this before RL, which sharpens the policy"""
    max_grad_norm: Positive[float] = 1.5
    """in RL, the gradient's norm is clipped to this"""
    anneal_lr: bool = True
    """in every phase, warm the learning rate up and then decay it linearly to 0"""

    # The game and its reward
    half: Literal["a", "b"] = "a"
    """the half of the training games that the Teller and its partner learn from"""
    utterance_penalty: NonNegative[float] = 0.0
    """the cost of every message"""
    uninformative_penalty: NonNegative[float] = 0.3
    """a message that does not raise the similarity earns minus this"""
    distance_penalty: NonNegative[float] = 0.0
    """the similarity charges 1 for a piece's distance from its place; the reward charges this much more"""
    message_length: Positive[Auto[int]] = None
    """the most tokens in a message, its end included (default: 50, or that of --init)"""
    max_messages: Positive[Auto[int]] = None
    """the most messages in a game (default: 50, or that of --init)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in a game (default: 200, or that of --init)"""

    # The Teller's supervised phase
    xe_lr: Positive[float] = 4e-3
    """the peak supervised learning rate"""
    dropout: BelowOne[float] = 0.15
    """dropout on word vectors; states, pieces and attention get 0.6, 0.4 and 0.2 times as much"""
    label_smoothing: BelowOne[float] = 0.05
    """the share of each target that is spread over the vocabulary"""
    aux_weight: NonNegative[float] = 2.0
    """the weight of the auxiliary loss, which asks which of the target's pieces are still undrawn"""

    # The Teller
    width: Positive[int] = 256
    """the size of the Teller's LSTM"""
    embed_width: Positive[int] = 96
    """the size of the Teller's word vectors"""
    tag_width: Positive[int] = 32
    """the size of each of a piece's six tag vectors, and of an attention head"""
    columns: Positive[int] = 3
    """the Teller sees positions on a grid with this many columns"""
    rows: Positive[int] = 2
    """the rows of that grid"""
    checklist: bool = True
    """the Teller tracks which pieces it has named, and which one last; the paper's has only its LSTM for that"""

    # The Drawers
    drawer_width: Positive[int] = 128
    """the size of a Drawer's word vectors, and of its LSTM in each direction"""
    drawer_attention: bool = True
    """each piece attends to the message, which the paper's Drawer reads only as a whole"""
    drawer_dropout: BelowOne[float] = 0.4
    """dropout in the Drawers' training"""
    drawer_batch_size: Positive[int] = 64
    """rounds in an update of a Drawer"""
    drawer_lr: Positive[float] = 4e-3
    """the Drawers' peak learning rate"""
    position_weight: NonNegative[float] = 20.0
    """the weight of the squared error of position in a Drawer's loss"""

    # Data and evaluation
    fields: tuple[str, ...] = ()
    """which column is what, as NAME=COLUMN, if --data or --predict does not use CoDraw's names"""
    min_count: Positive[Auto[int]] = None
    """words that occur less often in the Teller's half are unknown to it (default: 5, or less on small data)"""
    eval_every: Positive[int | None] = None
    """updates between validations, each of which also saves; without it, an epoch, or up to 25 on small data"""
    eval_limit: Positive[int | None] = None
    """evaluate only this many games from the start of a split"""
    nearest_drawer: bool = False
    """also score the test and validation games with the paper's nearest-neighbour Drawer; needs seqrl[codraw]"""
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


# The players


@dataclass
class _Agents:
    teller: Teller
    supervised: Teller  # the Teller as it was before RL
    drawers: dict[str, Drawer]  # drawer_a and drawer_b
    partner: Drawer  # the Drawer of the Teller's own half, whose canvases give the rewards
    judge: Drawer  # the other half's, whose canvases give the scores and so pick the checkpoints


def _other_half(args: Args) -> str:
    return "b" if args.half == "a" else "a"


def _agents(args: Args, description: dict[str, Any], init: Checkpoint | None, device: torch.device) -> _Agents:
    teller, supervised, drawers = build_agents(args, description, init, device, generator_class=Teller)
    partner = drawers[f"drawer_{args.half}"]
    judge = drawers[f"drawer_{_other_half(args)}"]
    return _Agents(teller, supervised, drawers, partner, judge)


# The reward and the losses


def _token_rewards(args: Args, similarities: Tensor, ends: Tensor) -> Tensor:
    """The similarity before and after each message [B, K, M + 1] -> rewards [B, K, T].

    `ends` [B, K, T] marks the last token of each message, which gets its reward. All other tokens get 0.
    """
    gains = similarities.diff(dim=2)  # [B, K, M]
    earned = torch.where(gains > 0, gains, -args.uninformative_penalty)
    earned = earned - args.utterance_penalty
    message_number = (ends.cumsum(2) - 1).clamp(min=0)
    return earned.gather(2, message_number) * ends


def _returns(rewards: Tensor, gamma: float) -> Tensor:
    """G[t] = the sum over u >= t of gamma^(u - t) * rewards[u]"""
    steps = torch.arange(rewards.shape[-1], device=rewards.device)
    delay = (steps[:, None] - steps).clamp(min=0)  # [T, T]
    discount = (gamma**delay).tril()
    return rewards @ discount.to(rewards.dtype)


def _advantages(args: Args, rewards: Tensor) -> Tensor:
    """rewards [B, K, T] -> advantages [B, K, T]"""
    returns = _returns(rewards, args.gamma)
    if args.baseline == "constant":
        return returns - args.baseline_value

    # A scene holds only so much reward, and samples collect it at different speeds. So they are compared by their
    # outcome: what was earned before the token, plus its return. The token cannot change the first, so it adds no bias.
    earned_before = rewards.cumsum(2) - rewards
    outcomes = earned_before + returns
    if args.baseline == "group":
        std, mean = torch.std_mean(outcomes, 1, keepdim=True)
        return (outcomes - mean) / (std + 1e-4)
    leads = outcomes[:, :, None] - outcomes[:, None]  # [B, K, K, T]. As differences, equal outcomes give exactly 0
    return leads.sum(2) / (args.samples - 1)  # leave one out


def _piece_advantages(args: Args, canvases: Tensor, scenes: Tensor, ends: Tensor) -> Tensor:
    """Canvases [B, K, M + 1, 58, 6] -> advantages [B, K, T], which all tokens of a message share.

    A word such as "left" changes one piece, and a whole game's return buries that in the other messages' noise. So a
    message is also compared with the scene's other samples on just the pieces that it added.
    """
    drawn = canvases[:, :, -1]  # [B, K, 58, 6]
    wanted = scenes[:, None]
    shared = drawn[..., PRESENT] * wanted[..., PRESENT]  # [B, K, 58]
    by_reason = piece_errors(drawn, wanted)
    errors = (sum(by_reason.values()) + args.distance_penalty * by_reason["position"]) * shared

    # Leave one out, among the samples that have the piece.
    others = shared.sum(1, keepdim=True) - shared
    savings = (errors[:, None] - errors[:, :, None]) * shared[:, None]  # [B, K, K, 58]
    leads = savings.sum(2) / others.clamp(min=1) * shared

    added = canvases[..., PRESENT].diff(dim=2)  # [B, K, M, 58]
    by_message = (added * leads[:, :, None]).sum(3)
    message_number = ends.cumsum(2) - ends.long()  # the dialogue's end follows the last message, and gets 0
    return pad(by_message, (0, 1)).gather(2, message_number)


def _drawer_loss(args: Args, outputs: Tensors, added: Tensor) -> Tensor:
    """Which pieces did the person add, and how? It is summed over the pieces and averaged over the rounds."""
    is_new = added[..., PRESENT]  # [B, 58]

    position_error = (outputs["position"] - unit_positions(added)).square().sum(2)
    how = args.position_weight * position_error
    for name, field in {"subtype": SUBTYPE, "depth": DEPTH, "flip": FLIP}.items():
        logits = outputs[name].flatten(0, 1)
        labels = added[..., field].long().flatten()
        how = how + cross_entropy(logits, labels, reduction="none").view_as(is_new)

    weight = 1 + 2 * is_new  # the few pieces that were added count three times
    which = binary_cross_entropy_with_logits(outputs["add"], is_new, weight, reduction="none")
    return (which + how * is_new).sum(1).mean()


def _undrawn_loss(args: Args, teller: Teller, states: Tensor, batch: Monologue) -> Tensor:
    """The auxiliary loss: which of the target's pieces are still undrawn? It is summed over messages and pieces.

    It reads the LSTM's states [B, T, H] at the start of every message, and where the monologue ends.
    """
    tokens = batch.tokens[:, 0]  # [B, T]
    ends = message_ends(tokens, args.message_length)
    is_start = pad(ends, (1, -1), value=True) & (tokens != PAD)  # the first token, and each one after an end

    # List each monologue's starts. The lists are M + 1 long, and the labels are IGNORED on their padding.
    starts = is_start.argsort(dim=1, descending=True, stable=True)
    starts = starts[:, : batch.undrawn.shape[1]]  # [B, M + 1]
    is_filler = ~is_start.gather(1, starts)
    labels = batch.undrawn.masked_fill(is_filler[..., None], IGNORED)  # [B, M + 1, 58]

    logits = teller.undrawn(states.take_along_dim(starts[..., None], 1))  # [B, M + 1, 58 * 2]
    return cross_entropy(logits.view(-1, 2), labels.flatten(), reduction="sum")


# One update of each phase


def _micro_batches(args: Args, scenes: int) -> list[slice]:
    size = args.micro_batch_size or scenes
    return [slice(start, start + size) for start in range(0, scenes, size)]


def _optimizer_step(network: nn.Module, optimizer: optim.Optimizer, max_norm: float = torch.inf) -> Tensor:
    """Returns the gradient's norm before clipping."""
    ranks.average_gradients(network)
    grad_norm = nn.utils.clip_grad_norm_(network.parameters(), max_norm)
    optimizer.step()
    return grad_norm


def _drawer_update(
    args: Args, drawer: Drawer, optimizer: optim.Optimizer, words: Tensor, canvas: Tensor, added: Tensor
) -> Tensors:
    """A round is a message, the canvas before it, and the pieces that the person then added."""
    outputs = drawer(drawer.read(words), canvas)
    loss = _drawer_loss(args, outputs, added)
    optimizer.zero_grad()
    loss.backward()
    grad_norm = _optimizer_step(drawer, optimizer)
    return {"losses/drawer_loss": loss, "charts/grad_norm": grad_norm, "tokens": (words != PAD).sum()}


def _supervised_update(args: Args, teller: Teller, optimizer: optim.Optimizer, batch: Monologue) -> Tensors:
    """Cross-entropy plus the auxiliary loss, summed over a monologue and averaged over the games."""
    games = len(batch.tokens)
    token_count = (batch.tokens != PAD).sum()
    total_nll = total_aux_loss = batch.scenes.new_zeros(())

    optimizer.zero_grad()
    for rows in _micro_batches(args, games):
        micro_batch = batch[rows]
        tokens = micro_batch.tokens  # [B, 1, T]

        # The rarer a word is, the more often the Teller reads UNKNOWN in its place.
        hidden = torch.rand_like(micro_batch.rarity) < micro_batch.rarity
        inputs = tokens.masked_fill(hidden, UNKNOWN)
        with autocast(args.bf16, tokens):
            memory = teller.encode(micro_batch.scenes, micro_batch.most_pieces)
            scored = teacher_force(teller, memory, tokens, forbid=False, inputs=inputs, outputs_of=teller.free_outputs)

        nll = -scored.log_prob().sum()
        uniform_nll = -scored.mean_log_prob().sum()
        word_loss = (1 - args.label_smoothing) * nll + args.label_smoothing * uniform_nll
        aux_loss = _undrawn_loss(args, teller, scored.output("h")[:, 0], micro_batch)
        loss = (word_loss + args.aux_weight * aux_loss) / games
        loss.backward()
        total_nll = total_nll + nll.detach()
        total_aux_loss = total_aux_loss + aux_loss.detach()

    grad_norm = _optimizer_step(teller, optimizer)
    return {
        "losses/xe_loss": total_nll / token_count,
        "losses/aux_loss": total_aux_loss / games,
        "charts/grad_norm": grad_norm,
        "tokens": token_count,
    }


@dataclass
class _Rollout:
    tokens: Tensor  # [B, K, T]
    ends: Tensor  # [B, K, T]: the last token of each message
    canvases: Tensor  # [B, K, M + 1, 58, 6]
    rewards: Tensor  # [B, K, T]
    log: Tensors


@torch.no_grad()
def _roll_out(args: Args, teller: Teller, partner: Drawer, batch: Targets) -> _Rollout:
    """Play K games on each scene."""
    # The Teller never sees the canvas, so it can say all its messages before any is drawn.
    with autocast(args.bf16, batch.scenes):
        memory = teller.encode(batch.scenes, batch.most_pieces)
        tokens = sample(teller, memory, args.samples, args.max_length, temperature=args.temperature)
    tokens, ends, dialogues = as_messages(teller, tokens, args.max_messages)

    # Only text passes to the Drawer.
    canvases = partner.play(dialogues).unflatten(0, tokens.shape[:2])  # [B, K, M + 1, 58, 6]
    similarities = scene_similarity(canvases, batch.scenes[:, None, None], batch.most_pieces)  # [B, K, M + 1]
    scores = similarities
    if args.distance_penalty:  # a position is worth little beside a piece, so the Teller is slow to learn to give it
        distances = position_errors(canvases, batch.scenes[:, None, None])
        scores = similarities - args.distance_penalty * distances
    rewards = _token_rewards(args, scores, ends)

    log = {
        "charts/similarity": similarities[..., -1].mean(),
        "charts/episodic_return": rewards.sum(2).mean(),
        "charts/messages": ends.sum() / len(dialogues),
    }
    return _Rollout(tokens, ends, canvases, rewards, log)


def _rl_loss(
    args: Args,
    teller: Teller,
    supervised: Teller,
    batch: Targets,
    tokens: Tensor,
    advantages: Tensor,
    token_count: Tensor,
) -> tuple[Tensor, Tensors]:
    """A micro-batch's share of the RL loss, and of what is logged. `token_count` is the whole batch's."""
    # Score the samples in one pass, with gradients.
    with autocast(args.bf16, tokens):
        memory = teller.encode(batch.scenes, batch.most_pieces)
        scored = teacher_force(teller, memory, tokens, temperature=args.temperature)
    log_prob = scored.log_prob()  # [B, K, T], with 0 on padding
    loss = -(advantages * log_prob).sum() / token_count
    log = {
        "losses/policy_loss": loss,
        "losses/entropy": -log_prob.sum() / token_count,  # estimated from the samples
    }

    if args.kl_coef:
        with torch.no_grad(), autocast(args.bf16, tokens):
            start_memory = supervised.encode(batch.scenes, batch.most_pieces)
            start_scored = teacher_force(supervised, start_memory, tokens, temperature=args.temperature)
        kl = scored.kl(start_scored).sum() / token_count
        loss = loss + args.kl_coef * kl
        log["losses/kl_to_start"] = kl
    return loss, log


def _rl_update(
    args: Args, teller: Teller, optimizer: optim.Optimizer, batch: Targets, partner: Drawer, supervised: Teller
) -> Tensors:
    # The whole batch is played first, since the loss is a mean over all of its tokens.
    rollout = _roll_out(args, teller, partner, batch)
    tokens = rollout.tokens
    log = rollout.log
    mask = tokens != PAD
    advantages = _advantages(args, rollout.rewards) * mask
    if args.piece_weight:
        advantages += args.piece_weight * _piece_advantages(args, rollout.canvases, batch.scenes, rollout.ends)
    token_count = ranks.average(mask.sum())  # under torchrun, gradients are averaged over the processes too
    log["charts/episodic_length"] = token_count / (len(tokens) * args.samples)
    log["charts/abs_advantage"] = advantages.abs().sum() / token_count

    optimizer.zero_grad()
    for rows in _micro_batches(args, len(tokens)):
        loss, shares = _rl_loss(args, teller, supervised, batch[rows], tokens[rows], advantages[rows], token_count)
        loss.backward()
        for name, share in shares.items():
            log[name] = log.get(name, 0) + share.detach()

    grad_norm = _optimizer_step(teller, optimizer, args.max_grad_norm)
    return log | {"charts/grad_norm": grad_norm, "tokens": token_count}


# The phases. `run.steps` counts a phase's updates, and saves and restores what it is given, so that the run can resume


def _set_lr(args: Args, optimizer: optim.Optimizer, peak: float, step: int, updates: int) -> float:
    lr = peak
    if args.anneal_lr:
        warm_up = (step + 1) / (0.05 * updates)
        lr *= min(warm_up, 1 - step / updates)
    optimizer.param_groups[0]["lr"] = lr
    return lr


def _evaluate(args: Args, agents: _Agents, games: list[Example]) -> Evaluation:
    return evaluate(agents.teller, agents.supervised, agents.judge, agents.partner, games, args, args.temperature)


def _evaluate_held_out(
    args: Args, data: Games, agents: _Agents, nearest: NearestDrawer | None
) -> dict[str, Evaluation]:
    evaluations = {}
    for split, games in data.held_out.items():
        evaluations[split] = _evaluate(args, agents, games)
        if nearest:
            evaluations[split] = with_nearest_drawer(evaluations[split], nearest, games)
        evaluations[split].scores |= yardsticks(agents.drawers, games, data.halves[args.half])
    return evaluations


def _train_drawer(args: Args, run: Run, data: Games, agents: _Agents, half: str, epochs: float) -> None:
    """Imitate the half's human Drawers. drawer_a.pt or drawer_b.pt is the best on the human validation scripts."""
    name = f"drawer_{half}"
    drawer = agents.drawers[name].train()
    trained = {"drawer_a": agents.drawers["drawer_a"], name: drawer}  # so drawer_b.pt holds both

    rounds = Rounds(data.halves[half], drawer.ids, run.device)
    batches = Batches(len(rounds), args.drawer_batch_size, epochs, args.seed, name)
    optimizer = optim.Adam(drawer.parameters(), fused=True)
    for step in run.steps(name, batches, **{name: drawer}, optimizer=optimizer):
        lr = _set_lr(args, optimizer, args.drawer_lr, step, batches.updates)
        words, canvas, added = rounds.batch(batches[step])
        log = _drawer_update(args, drawer, optimizer, words, canvas, added)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            evaluation = drawer_quality(drawer, data.held_out["valid"])
            run.validate(evaluation, {name: evaluation.scores["similarity"]}, **trained)

    # From here on, the Drawer is frozen at its best.
    if batches.updates:
        run.load(f"{name}.pt", **{name: drawer})
    drawer.eval()


def _train_supervised(
    args: Args, run: Run, data: Games, agents: _Agents, monologues: Monologues, init: Checkpoint | None
) -> None:
    """Imitate the half's human Tellers. xe.pt has the judge's best validation score. A Teller of --init counts too."""
    teller = agents.teller.train()
    if args.xe_epochs:
        teller.rescale(1)  # one from --init may have been sharpened for RL

    # Checkpoints also hold the supervised Teller, which is this one, unless --init brings it and this phase is skipped.
    supervised = teller
    if init and "supervised" in init.states and not args.xe_epochs:
        supervised = agents.supervised

    def validate(is_trained: bool = True) -> None:
        evaluation = evaluate(teller, supervised, agents.judge, agents.partner, data.held_out["valid"], args)
        score = evaluation.scores["similarity"] if is_trained else UNTRAINED
        keep_best = {"xe": score, "best": score}
        run.validate(evaluation, keep_best, generator=teller, supervised=supervised, **agents.drawers)

    if not run.has_checkpoint("xe"):
        validate(is_trained=init is not None and "generator" in init.states)
    batches = Batches(len(monologues), args.batch_size, args.xe_epochs, args.seed, "xe")
    optimizer = optim.Adam(teller.parameters(), fused=True)
    for step in run.steps("xe", batches, generator=teller, optimizer=optimizer):
        lr = _set_lr(args, optimizer, args.xe_lr, step, batches.updates)
        log = _supervised_update(args, teller, optimizer, monologues.batch(batches[step]))
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            validate()


def _train_rl(args: Args, run: Run, data: Games, agents: _Agents) -> None:
    """REINFORCE with the partner. best.pt has the judge's best validation score, and xe.pt counts too."""
    scenes = target_scenes(data.halves[args.half])
    batches = Batches(len(scenes), args.batch_size, args.rl_epochs, args.seed, "rl", updates=args.rl_steps)
    teller = agents.teller.eval()  # no dropout, so the Teller that scores a monologue is the one that sampled it
    if batches.updates:
        teller.rescale(args.output_scale)

    optimizer = optim.Adam(teller.parameters(), fused=True)
    for step in run.steps("rl", batches, generator=teller, optimizer=optimizer):
        lr = _set_lr(args, optimizer, args.lr, step, batches.updates)
        batch = send_targets(scenes[batches[step]], run.device)
        log = _rl_update(args, teller, optimizer, batch, agents.partner, agents.supervised)
        run.log({**log, "charts/learning_rate": lr})
        if run.validation_due:
            evaluation = _evaluate(args, agents, data.held_out["valid"])
            keep_best = {"best": evaluation.scores["similarity"]}
            run.validate(evaluation, keep_best, generator=teller, supervised=agents.supervised, **agents.drawers)


# Putting it together


def _check(args: Args) -> None:
    """Refuse flags that do not go together."""
    if args.baseline != "constant" and args.samples < 2:
        raise InputError(f"--baseline {args.baseline} compares samples. Raise --samples, or use --baseline constant")
    if args.piece_weight and args.samples < 2:
        raise InputError("--piece-weight compares samples, so --samples must be 2 or more")
    if args.message_length == 1:
        raise InputError("--message-length must be 2 or more: a word, and the message's end")
    if args.predict and (not args.init or args.data or args.track):
        raise InputError("--predict needs --init, a trained model, and goes without --data and --track")


def _drawer_epochs(args: Args, init: Checkpoint | None, data: Games, half: str) -> float:
    is_held = init and f"drawer_{half}" in init.states
    if args.drawer_epochs is None:
        rounds = message_count(data.halves[half])
        return 0 if is_held else enough_epochs(6, updates=300, examples=rounds, batch_size=args.drawer_batch_size)
    if args.drawer_epochs == 0 and not is_held:
        raise InputError("--drawer-epochs 0 leaves a Drawer untrained. Raise it, or take both Drawers from --init")
    return args.drawer_epochs


def _predict(args: Args, run: Run, init: Checkpoint, path: Path, art: ClipArt) -> None:
    require_teller(init)
    agents = _agents(args, init.model, init, run.device)
    scenes = read_scenes(path, args.fields)
    with predicting_into(run.dir, ("predictions.jsonl", "games.html"), args.predict):
        write_predictions(agents.teller, agents.supervised, agents.judge, agents.partner, scenes, args, art, run.dir)


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    args = check_args(args, _SCRIPT)
    _check(args)
    art = load_clip_art(args.clip_art)
    run = Run(args, _SCRIPT, metric="similarity")
    if run.finished:
        return run.results
    init = run.load_init("codraw")
    args = replace(args, **inherited_settings(args, init))
    args = fill_in(run.decoding_as_stored(args, init), message_length=50, max_messages=50, max_length=200)
    if args.predict and init:
        _predict(args, run, init, Path(args.predict), art)
        return None

    # Load the data. By default, a network that --init holds is not trained again.
    data = load_games(args.data, args.eval_limit, args.fields, init.model if init else None, run.stored_model)
    games = data.halves[args.half]
    drawer_epochs = {half: _drawer_epochs(args, init, data, half) for half in ("a", "b")}
    if init and "generator" in init.states:
        args = fill_in(args, xe_epochs=0)
    args = fill_in(
        args,
        drawer_epochs=max(drawer_epochs.values()),
        xe_epochs=enough_epochs(14, updates=300, examples=len(games), batch_size=args.batch_size),
        min_count=min_count_for(message_count(games), most=5),
    )

    # Build the agents, and open the run folder.
    description = describe(args, data, init)
    agents = _agents(args, description, init, run.device)
    monologues = Monologues(games, agents.teller.vocabulary.words, args, run.device)
    nearest = NearestDrawer(data.halves[_other_half(args)]) if args.nearest_drawer else None
    run.open(description | class_of(agents.teller), data.fingerprint, args)

    # Phase 1: a Drawer for each half.
    _train_drawer(args, run, data, agents, "a", drawer_epochs["a"])
    _train_drawer(args, run, data, agents, "b", drawer_epochs["b"])

    # Phase 2: the Teller's supervised learning.
    _train_supervised(args, run, data, agents, monologues, init)
    run.load("xe.pt", generator=agents.teller, supervised=agents.supervised)
    before = _evaluate_held_out(args, data, agents, nearest)

    # Phase 3: RL.
    _train_rl(args, run, data, agents)
    final = _evaluate_held_out(args, data, agents, nearest)

    # Report the best Teller.
    run.load("best.pt", generator=agents.teller)
    after = _evaluate_held_out(args, data, agents, nearest)
    stages = {"Before RL": before["test"], "After RL": after["test"]}
    run.write_page("games", games_page(agents.judge, data.held_out["test"], art, stages))
    return run.finish(before, after, final)


if __name__ == "__main__":
    launch(main, Args)
