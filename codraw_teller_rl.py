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

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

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
    fill_in,
    launch,
)
from common.codraw.data import IGNORED, Batch, Rounds
from common.codraw.drawer import Drawer, unit_positions
from common.codraw.scenes import DEPTH, FLIP, PRESENT, SUBTYPE, piece_errors, scene_similarity
from common.codraw.task import CoDraw, load_games
from common.codraw.teller import Teller, message_ends
from common.decoding import sample
from common.models.generator import Tensors
from common.padding import PAD, UNKNOWN
from common.run import Evaluation, Logger, Results, Run, Step
from common.scoring import teacher_force
from common.task import predict

SCRIPT = Path(globals().get("__file__", "notebook")).stem  # a notebook has no __file__
_GENERATOR_CLASS = Teller  # a copy can name its own subclass here


# Plain types work too. Positive[...] and its like check a range, and Auto[...] is None until a default is filled in.
@dataclass
class Args:
    exp_name: str = SCRIPT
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
    lr: LearningRate[float] = 5e-4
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
    piece_weight: NonNegative[float] = 0.0
    """the weight of a second advantage: how much better a message's pieces were drawn than in the other samples"""
    kl_coef: NonNegative[float] = 0.01
    """the weight of the KL penalty to the supervised Teller, which keeps the messages English"""
    gamma: AtMostOne[float] = 0.995
    """the discount per token"""
    max_grad_norm: Positive[float] = 1.5
    """in RL, the gradient's norm is clipped to this"""
    anneal_lr: bool = True
    """in every phase, warm the learning rate up and then decay it linearly to 0"""

    # The game and its reward
    half: Literal["a", "b"] = "a"
    """the half of the training games that the Teller and its partner learn from"""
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

    # The Drawers
    drawer_width: Positive[int] = 128
    """the size of a Drawer's word vectors, and of its LSTM in each direction"""
    drawer_dropout: BelowOne[float] = 0.4
    """dropout in the Drawers' training"""
    drawer_batch_size: Positive[int] = 64
    """rounds in an update of a Drawer"""
    drawer_lr: Positive[float] = 4e-3
    """the Drawers' peak learning rate"""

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

    # A paper's rarely used settings
    baseline_value: float = 0.8
    """the constant baseline, as in the paper"""
    output_scale: Positive[float] = 1.5
    """multiply the output layer by this before RL, which sharpens the policy"""
    utterance_penalty: NonNegative[float] = 0.0
    """the cost of every message"""
    uninformative_penalty: NonNegative[float] = 0.3
    """a message that does not raise the similarity earns minus this"""
    checklist: bool = True
    """the Teller tracks which pieces it has named, and which one last; the paper's has only its LSTM for that"""
    drawer_attention: bool = True
    """each piece attends to the message, which the paper's Drawer reads only as a whole"""
    position_weight: NonNegative[float] = 20.0
    """the weight of the squared error of position in a Drawer's loss"""
    aux_weight: NonNegative[float] = 2.0
    """the weight of the auxiliary loss, which asks which of the target's pieces are still undrawn"""


# The reward, the baseline and the losses


def token_rewards(args: Args, similarities: Tensor, ends: Tensor) -> Tensor:
    """The similarity before and after each message [B, K, M + 1] -> rewards [B, K, T].

    `ends` [B, K, T] marks the last token of each message, which gets its reward. All other tokens get 0.
    """
    gains = similarities.diff(dim=2)  # [B, K, M]
    earned = torch.where(gains > 0, gains, -args.uninformative_penalty)
    earned = earned - args.utterance_penalty
    message_number = (ends.cumsum(2) - 1).clamp(min=0)
    return earned.gather(2, message_number) * ends


def subtract_baseline(args: Args, rewards: Tensor) -> Tensor:
    """rewards [B, K, T] -> advantages [B, K, T]"""
    # The return G[t] is the sum over u >= t of gamma^(u - t) * rewards[u].
    steps = torch.arange(rewards.shape[2], device=rewards.device)
    delay = (steps[:, None] - steps).clamp(min=0)  # [T, T]
    discount = (args.gamma**delay).tril()
    returns = rewards @ discount.to(rewards.dtype)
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


def piece_advantages(args: Args, canvases: Tensor, scenes: Tensor, ends: Tensor) -> Tensor:
    """Canvases [B, K, M + 1, 58, 6] -> advantages [B, K, T], which all tokens of a message share.

    A word such as "left" changes one piece, and a whole game's return buries that in the other messages' noise. So a
    message is also compared with the scene's other samples on just the pieces that it added.
    """
    drawn = canvases[:, :, -1]  # [B, K, 58, 6]
    wanted = scenes[:, None]
    shared = drawn[..., PRESENT] * wanted[..., PRESENT]  # [B, K, 58]
    by_reason = piece_errors(drawn, wanted)
    errors = sum(by_reason.values()) + args.distance_penalty * by_reason["position"]

    # Leave one out, among the samples that have the piece.
    others = shared.sum(1, keepdim=True) - shared
    savings = (errors[:, None] - errors[:, :, None]) * shared[:, None]  # [B, K, K, 58]
    leads = savings.sum(2) / others.clamp(min=1) * shared

    added = canvases[..., PRESENT].diff(dim=2)  # [B, K, M, 58]
    by_message = (added * leads[:, :, None]).sum(3)
    message_number = ends.cumsum(2) - ends.long()  # the dialogue's end follows the last message, and gets 0
    return pad(by_message, (0, 1)).gather(2, message_number)


def rl_loss(
    args: Args, teller: Teller, supervised: Teller, batch: Batch, tokens: Tensor, advantages: Tensor
) -> tuple[Tensor, Tensors]:
    """The loss in the module's docstring as a sum over the tokens, and what to log, summed likewise."""
    # Score the samples in one pass, with gradients. Each method of `scored` gives [B, K, T], with 0 on padding.
    memory = teller.encode(batch.inputs, batch.most_pieces)
    scored = teacher_force(teller, memory, tokens, args.temperature)
    log_prob = scored.log_prob()
    loss = -(advantages * log_prob).sum()
    log = {
        "losses/policy_loss": loss,
        "losses/entropy": -log_prob.sum(),  # estimated from the samples
    }

    if args.kl_coef:
        with torch.no_grad():
            memory = supervised.encode(batch.inputs, batch.most_pieces)
            start = teacher_force(supervised, memory, tokens, args.temperature)
        kl = scored.kl(start).sum()
        log["losses/kl_to_start"] = kl
        loss = loss + args.kl_coef * kl
    return loss, log


def drawer_loss(args: Args, outputs: Tensors, added: Tensor) -> Tensor:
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


def undrawn_loss(args: Args, teller: Teller, states: Tensor, batch: Batch) -> Tensor:
    """The auxiliary loss: which of the target's pieces are still undrawn? It is summed over messages and pieces.

    It reads the LSTM's states [B, T, H] at the start of every message, and where the monologue ends.
    """
    tokens = batch.targets[:, 0]  # [B, T]
    ends = message_ends(tokens, args.message_length)
    is_start = pad(ends, (1, -1), value=True) & (tokens != PAD)  # the first token, and each one after an end

    # List each monologue's starts. The lists are M + 1 long, and the labels are IGNORED on their padding.
    starts = is_start.argsort(dim=1, descending=True, stable=True)
    starts = starts[:, : batch.undrawn.shape[1]]  # [B, M + 1]
    is_filler = ~is_start.gather(1, starts)
    labels = batch.undrawn.masked_fill(is_filler[..., None], IGNORED)  # [B, M + 1, 58]

    logits = teller.undrawn(states.take_along_dim(starts[..., None], 1))  # [B, M + 1, 58 * 2]
    return cross_entropy(logits.view(-1, 2), labels.flatten(), reduction="sum")


# One update of each phase. By default there is one micro-batch, which is the whole batch


def rl_update(
    args: Args,
    logger: Logger,
    teller: Teller,
    supervised: Teller,
    partner: Drawer,
    optimizer: optim.Optimizer,
    whole_batch: Batch,
) -> None:
    """Play K games on each scene, subtract the baseline, and learn. The loss is a mean over all of their tokens."""
    # The Teller never sees the canvas, so it can say all its messages before any is drawn.
    scenes = whole_batch.inputs
    most_pieces = whole_batch.most_pieces
    with torch.no_grad(), teller.autocast():
        memory = teller.encode(scenes, most_pieces)
        tokens = sample(teller, memory, args.samples, args.max_length, args.temperature)
    tokens, ends, dialogues = teller.as_messages(tokens, args.max_messages)

    # Only text passes to the Drawer. A position is worth little beside a piece, so the reward may weigh it more.
    canvases = partner.play(dialogues).unflatten(0, tokens.shape[:2])  # [B, K, M + 1, 58, 6]
    scores = scene_similarity(canvases, scenes[:, None, None], most_pieces, 1 + args.distance_penalty)
    rewards = token_rewards(args, scores, ends)
    advantages = subtract_baseline(args, rewards)
    if args.piece_weight:
        advantages += args.piece_weight * piece_advantages(args, canvases, scenes, ends)

    parts = {
        "reward": rewards.sum(2),
        "similarity": scene_similarity(canvases[:, :, -1], scenes[:, None], most_pieces),
        "messages": ends.sum(2).float(),
    }
    logger.add_samples(whole_batch, tokens, parts, advantages)

    # Learn. The logger averages over the micro-batches, so each logs its share times their number.
    token_count = ranks.average((tokens != PAD).sum())  # under torchrun, gradients are averaged too
    batches = whole_batch.split(args.micro_batch_size)
    size = len(batches[0])
    for batch, its_tokens, its_advantages in zip(batches, tokens.split(size), advantages.split(size), strict=True):
        with teller.autocast():
            loss, log = rl_loss(args, teller, supervised, batch, its_tokens, its_advantages)
        (loss / token_count).backward()
        logger.add({name: total * len(batches) / token_count for name, total in log.items()})
    optimizer_step(logger, teller, optimizer, args.max_grad_norm)


def xe_update(args: Args, logger: Logger, teller: Teller, optimizer: optim.Optimizer, whole_batch: Batch) -> None:
    """Cross-entropy plus the auxiliary loss, summed over a monologue and averaged over the games."""
    token_count = (whole_batch.targets != PAD).sum()
    total_nll = total_aux_loss = token_count.new_zeros(())
    for batch in whole_batch.split(args.micro_batch_size):
        # The rarer a word is, the more often the Teller reads UNKNOWN in its place.
        tokens = batch.targets
        hidden = torch.rand_like(batch.rarity) < batch.rarity
        inputs = tokens.masked_fill(hidden, UNKNOWN)
        with teller.autocast():
            memory = teller.encode(batch.inputs, batch.most_pieces)
            scored = teacher_force(teller, memory, tokens, forbid=False, inputs=inputs, outputs_of=teller.free_outputs)

        nll = -scored.log_prob().sum()
        uniform_nll = -scored.mean_log_prob().sum()
        word_loss = torch.lerp(nll, uniform_nll, args.label_smoothing)
        aux_loss = undrawn_loss(args, teller, scored.output("h")[:, 0], batch)
        loss = (word_loss + args.aux_weight * aux_loss) / len(whole_batch)
        loss.backward()
        total_nll = total_nll + nll
        total_aux_loss = total_aux_loss + aux_loss

    log = {
        "losses/xe_loss": total_nll / token_count,
        "losses/aux_loss": total_aux_loss / len(whole_batch),
        "tokens": token_count,
    }
    logger.add(log)
    optimizer_step(logger, teller, optimizer)


def set_lr(args: Args, optimizer: optim.Optimizer, peak: float, step: Step) -> None:
    factor = step.warm_up_and_decay if args.anneal_lr else 1
    optimizer.param_groups[0]["lr"] = peak * factor


def optimizer_step(logger: Logger, network: nn.Module, optimizer: optim.Optimizer, max_norm: float = torch.inf) -> None:
    ranks.average_gradients(network)
    grad_norm = nn.utils.clip_grad_norm_(network.parameters(), max_norm)
    optimizer.step()
    optimizer.zero_grad()
    logger.add({"charts/grad_norm": grad_norm, "charts/learning_rate": optimizer.param_groups[0]["lr"]})


def train_drawer(args: Args, run: Run, task: CoDraw, name: str, rounds: Rounds, epochs: float) -> None:
    """Imitate a half's human Drawers. It ends with the weights that drew best from the human validation scripts."""
    drawer = task.drawers[name].train()
    optimizer = optim.Adam(drawer.parameters(), fused=True)
    saved: dict[str, Any] = {name: drawer}
    kept = {"drawer_a": task.drawers["drawer_a"]} | saved  # so drawer_b.pt holds both Drawers
    for step in run.steps(name, len(rounds), epochs, batch_size=args.drawer_batch_size, **saved, optimizer=optimizer):
        set_lr(args, optimizer, args.drawer_lr, step)
        words, canvas, added = rounds.batch(step.index())  # a message, the canvas before it, and the pieces then added
        outputs = drawer(drawer.read(words), canvas)
        loss = drawer_loss(args, outputs, added)
        loss.backward()
        run.logger.add({"losses/drawer_loss": loss, "tokens": (words != PAD).sum()})
        optimizer_step(run.logger, drawer, optimizer)
        if step.validation_due:
            score = task.drawer_quality(drawer, task.held_out["valid"])
            run.validate(Evaluation({"similarity": score}), {name: score}, **kept)
    if epochs:
        run.load(f"{name}.pt", **saved)
    drawer.eval()


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    run = Run(args, SCRIPT, "codraw")
    args = run.args
    if run.finished:
        return run.results
    if args.predict:
        predict(run, _GENERATOR_CLASS)
        return None
    if args.samples < 2 and (args.baseline != "constant" or args.piece_weight):
        raise InputError("--samples 1 works only with --baseline constant, and without --piece-weight")

    # Load the games, and build the agents. By default, a network that --init holds is not trained again.
    task = load_games(run, _GENERATOR_CLASS)
    teller = task.model
    held = run.init.states if run.init else {}
    rounds = {}
    drawer_epochs = {}
    for half, games in task.halves.items():
        name = f"drawer_{half}"
        rounds[name] = Rounds(games, task.drawers[name])
        if args.drawer_epochs == 0 and name not in held:
            raise InputError("--drawer-epochs 0 leaves a Drawer untrained. Raise it, or take both Drawers from --init")
        if args.drawer_epochs is not None:
            drawer_epochs[name] = args.drawer_epochs
        elif name in held:
            drawer_epochs[name] = 0
        else:
            drawer_epochs[name] = rounds[name].enough_epochs(6, 300, args.drawer_batch_size)
    fill_in(args, drawer_epochs=max(drawer_epochs.values()))
    if "generator" in held:
        fill_in(args, xe_epochs=0)
    fill_in(args, xe_epochs=task.train.enough_epochs(14, 300, args.batch_size))
    run.open(task, metric="similarity")

    def validate(checkpoint: str) -> None:
        evaluation = task.evaluate("valid")
        run.validate(evaluation, keep_best={checkpoint: evaluation.scores["similarity"]})

    # Phase 1: a Drawer for each half. `run.steps` counts and seeds the updates, and saves what it is given to resume.
    for name in rounds:
        train_drawer(args, run, task, name, rounds[name], drawer_epochs[name])

    # Phase 2: imitate the human Tellers. The result is the supervised Teller, unless this is skipped for --init's.
    if args.xe_epochs or "supervised" not in held:
        teller.rescale(1)  # one from --init may have been sharpened for RL
        task.networks["supervised"] = teller
    if run.is_new:
        validate("xe")
    optimizer = optim.Adam(teller.train().parameters(), fused=True)
    for step in run.steps("xe", len(task.monologues), args.xe_epochs, generator=teller, optimizer=optimizer):
        set_lr(args, optimizer, args.xe_lr, step)
        batch = task.monologues.batch(step.index())
        xe_update(args, run.logger, teller, optimizer, batch)
        if step.validation_due:
            validate("xe")
    task.networks["supervised"] = task.supervised
    run.load("xe.pt", supervised=task.supervised)
    before = run.evaluate_start()

    # Phase 3: RL with the partner. Dropout is off, so the Teller that scores a monologue is the one that sampled it.
    run.start_from(best=before["valid"].scores["similarity"])
    rl_length = args.rl_epochs if args.rl_steps is None else args.rl_steps
    if rl_length:
        teller.rescale(args.output_scale)
    optimizer = optim.Adam(teller.eval().parameters(), fused=True)
    for step in run.steps("rl", len(task.train), args.rl_epochs, args.rl_steps, generator=teller, optimizer=optimizer):
        set_lr(args, optimizer, args.lr, step)
        batch = task.train.batch(step.index())
        rl_update(args, run.logger, teller, task.supervised, task.partner, optimizer, batch)
        if step.validation_due:
            validate("best")
    return run.finish()


if __name__ == "__main__":
    launch(main, Args)
