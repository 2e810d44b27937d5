# Docs and results: docs/codraw_teller_rl.md
"""A Teller that learns to be understood in the CoDraw game (Kim, Kitaev et al., 2019).

A Teller describes a scene of clip-art pieces in several messages, and a Drawer draws the scene from them.
The human games are split into two halves. A Drawer learns from each half, and the Teller learns from one of them.
In RL the Teller plays with its "partner", the frozen Drawer of its own half. A message's reward is how much it raised
the similarity between the drawing and the scene. The loss is the mean over tokens of
    -(discounted return - baseline) * log p(token) + kl_coef * KL(Teller || supervised Teller).
The KL term is per token, and ignores a token's effect on later prefixes.
Evaluation uses the other half's Drawer, the "judge", so a private language with the partner gains nothing.
Departures from the paper: the networks are smaller, the Drawer has attention, the Teller tracks which pieces it has
named, the baseline comes from a scene's other samples, and there is a KL term.

    python codraw_teller_rl.py

The algorithm is in `token_rewards`, `subtract_baseline` and `rl_loss`, which `rl_update` calls.
A "monologue" is all of the Teller's messages in a game, as one sequence. A scene is [58, 6]: six fields for each piece.
Shapes: B scenes, K monologues for each, T tokens, M messages. "xe" is the supervised phase, after its cross-entropy.
`memory` is the encoder's output, a dict of tensors. `ranks` are the processes under torchrun.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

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
    fill_in,
    inherit,
    launch,
)
from common.codraw.data import IGNORED, Batch, CoDrawData, Games, RoundBatch, Rounds, load_games
from common.codraw.drawer import Drawer, NearestDrawer, unit_positions
from common.codraw.evaluate import evaluate_drawer, evaluate_teller, reference_scores, with_nearest_drawer
from common.codraw.page import games_page, load_clip_art
from common.codraw.predict import Describer
from common.codraw.scenes import DEPTH, FLIP, PRESENT, SUBTYPE, piece_errors, scene_similarity
from common.codraw.teller import Teller
from common.codraw.tokenizer import Decoding, message_ends
from common.data.batches import Phase, Step, Tensors, stable_hash
from common.decoding import sample
from common.evaluation import Evaluation, cache_by_weights
from common.log import Logger
from common.models.generator import describe_class, restore_generator
from common.padding import PAD, UNKNOWN
from common.report import Report, Results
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

    # The usual flags
    data: MayMove[str | None] = None
    """CoDraw_1_0.json, gzipped or not, or its folder; without it, a generated toy task"""
    clip_art: MayChange[str | None] = None
    """the folder of CoDraw's PNG files, used in games.html; without it, pieces are drawn as labelled shapes"""
    fields: tuple[str, ...] = ()
    """which column holds what, as NAME=COLUMN, such as abs_t=scene; for files that do not use CoDraw's names"""
    run_dir: str | None = None
    """the run's folder (default: a new one under runs/); if it holds a stopped run, that is resumed"""
    init: str | None = None
    """a checkpoint to start from; by default its Drawers and its Teller get no more supervised training"""
    predict: str | None = None
    """with --init: describe each scene in this file, and do not train"""
    drawer_epochs: Epochs[Auto[float]] = None
    """epochs for each Drawer (default: 6, or on small data enough for 300 updates; 0 for a Drawer from --init)"""
    xe_epochs: Epochs[Auto[float]] = None
    """the Teller's supervised epochs (default: 14, or on small data enough for 300 updates; 0 if it is from --init)"""
    rl_epochs: Epochs[float] = 3.0
    """RL epochs"""
    rl_steps: NonNegative[int | None] = None
    """RL updates, in place of --rl-epochs"""
    lr: LearningRate[float] = 5e-4
    """the learning rate in RL"""
    batch_size: Positive[int] = 16
    """scenes in an update of the Teller"""
    micro_batch_size: MayChange[Positive[int | None]] = None
    """accumulate the Teller's gradient over this many scenes at a time, to save memory"""

    # RL
    samples: Positive[int] = 4
    """games played on each scene"""
    temperature: Positive[float] = 1.0
    """the logits are divided by this in RL, both to sample and to score the samples"""
    baseline: Literal["loo", "group", "constant"] = "loo"
    """what is subtracted from a sample's return. loo: the mean return of the scene's other samples (RLOO). group: the
    mean of all its samples, and the result is divided by their standard deviation (GRPO). constant: --baseline-value"""
    piece_weight: NonNegative[float] = 0.0
    """the weight of an extra advantage for a message whose pieces were drawn better than in the other samples"""
    kl_coef: NonNegative[float] = 0.01
    """the weight of the KL penalty to the supervised Teller, which keeps the messages close to human language"""
    gamma: AtMostOne[float] = 0.995
    """the discount factor per token"""
    max_grad_norm: Positive[float] = 1.5
    """in RL, the gradient's norm is clipped to this"""
    anneal_lr: bool = True
    """in every phase, warm the learning rate up and then decay it linearly to 0"""

    # The game and its reward
    half: Literal["a", "b"] = "a"
    """which half of the training games the Teller learns from. That half's Drawer rewards it, and the other tests it"""
    distance_penalty: NonNegative[float] = 0.0
    """punish misplaced pieces more: in the reward, a piece's distance from its true place counts 1 + this times"""
    message_length: Positive[Auto[int]] = None
    """the most tokens in a message, its end included (default: 50, or that of --init)"""
    max_messages: Positive[Auto[int]] = None
    """the most messages in a game (default: 50, or that of --init)"""
    max_length: Positive[Auto[int]] = None
    """the most tokens in all of a game's messages together (default: 200, or that of --init)"""

    # The Teller's supervised phase
    xe_lr: Positive[float] = 4e-3
    """the peak supervised learning rate"""
    dropout: BelowOne[float] = 0.15
    """dropout on word vectors. The LSTM's states get 0.6 times this rate, piece vectors 0.4 times, attention 0.2"""
    label_smoothing: BelowOne[float] = 0.05
    """label smoothing in the supervised loss"""

    # The Teller
    width: Positive[int] = 256
    """the size of the Teller's LSTM"""
    embed_width: Positive[int] = 96
    """the size of the Teller's word vectors"""
    tag_width: Positive[int] = 32
    """the size of the embedding of each of a piece's attributes, such as its size or pose, and of an attention head"""
    columns: Positive[int] = 3
    """the Teller sees a piece's position only as a cell of a grid, which has this many columns"""
    rows: Positive[int] = 2
    """the rows of that grid"""

    # The Drawers
    drawer_width: Positive[int] = 128
    """the size of a Drawer's word vectors, and of its LSTM in each direction"""
    drawer_dropout: BelowOne[float] = 0.4
    """dropout in the Drawers' training"""
    drawer_batch_size: Positive[int] = 64
    """messages in an update of a Drawer"""
    drawer_lr: Positive[float] = 4e-3
    """the Drawers' peak learning rate"""

    # Data and evaluation
    min_count: Positive[Auto[int]] = None
    """a word must occur this often in the Teller's half to be in its vocabulary (default: 5, or less on small data)"""
    eval_every: Positive[int | None] = None
    """updates between validations, at which the run is also saved (default: an epoch, or several if they are short)"""
    eval_limit: Positive[int | None] = None
    """evaluate only this many games from the start of a split"""
    nearest_drawer: bool = False
    """before and after RL, also score the Teller with the paper's nearest-neighbour Drawer; needs seqrl[codraw]"""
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
    """train the Teller in bfloat16; weights, log-probabilities and rewards stay float32"""
    compile: MayChange[bool] = False
    """on a GPU, replay decoding as CUDA graphs, which saves the time of launching its kernels"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "seqrl"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team"""

    # Advanced settings and ablations
    baseline_value: float = 0.8
    """for --baseline constant: the number that is subtracted; the default is the paper's"""
    output_scale: Positive[float] = 1.5
    """multiply the Teller's output layer by this before RL, so that its samples are less random"""
    utterance_penalty: NonNegative[float] = 0.0
    """subtracted from the reward of every message"""
    uninformative_penalty: NonNegative[float] = 0.3
    """a message that does not raise the similarity gets minus this as its reward"""
    checklist: bool = True
    """the Teller keeps a learned record of which pieces it has named; the paper's Teller does not"""
    drawer_attention: bool = True
    """the Drawers attend to a message's words for each piece; the paper's Drawer reads a message as one vector"""
    position_weight: NonNegative[float] = 20.0
    """in a Drawer's loss, the weight of the squared error of a piece's position"""
    aux_weight: NonNegative[float] = 2.0
    """in the Teller's supervised loss, the weight of also predicting which of the scene's pieces are not drawn yet"""


# The models


def choose_model(args: Args) -> tuple[Callable[..., Teller], dict[str, int]]:
    """The Teller's class, and its constructor's sizes. To use your own model, return it here.

    It is built as `Class(words, dropout, message_length, **sizes)`. Name each size after its flag, so that --init
    restores it. Subclass `Teller`, and override what you change:
        encode(scenes [B, 58, 6], max_pieces) -> memory, a dict of tensors, batch first
        unroll(memory, state, tokens [N, T]) -> the decoder's outputs and its next state, for training and for decoding
        to_logits(outputs) -> the next tokens' logits
    """
    sizes = {"width": args.width, "embed_width": args.embed_width, "tag_width": args.tag_width}
    return Teller, sizes | {"columns": args.columns, "rows": args.rows, "checklist": args.checklist}


def build_drawers(
    args: Args, words: dict[str, list[str]], init: Checkpoint | None, device: torch.device
) -> dict[str, Drawer]:
    """Each half's Drawer by its name, with the weights of --init if that holds them."""
    drawers = {}
    for name in ("drawer_a", "drawer_b"):
        drawer = Drawer(words[name], args.drawer_width, args.drawer_attention, args.drawer_dropout)
        if init and name in init.states:
            init.restore(**{name: drawer})
        drawers[name] = drawer.to(device).eval()
    return drawers


def partner_and_judge(args: Args, drawers: dict[str, Drawer]) -> tuple[Drawer, Drawer]:
    """The Drawer of the Teller's own half gives the rewards. The other one gives the scores."""
    if args.half == "a":
        return drawers["drawer_a"], drawers["drawer_b"]
    return drawers["drawer_b"], drawers["drawer_a"]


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
    """Rewards [B, K, T] -> advantages [B, K, T]."""
    # The return G[t] is the sum over u >= t of gamma^(u - t) * rewards[u].
    steps = torch.arange(rewards.shape[2], device=rewards.device)
    delay = (steps[:, None] - steps).clamp(min=0)  # [T, T]
    discount = (args.gamma**delay).tril()
    with ranks.without_tf32():  # on a GPU, TF32 would round the rewards to 3 digits
        returns = rewards @ discount.to(rewards.dtype)
    if args.baseline == "constant":
        return returns - args.baseline_value

    # A scene's total reward is limited, so a sample that earned more early on has less left to earn. Comparing returns
    # would punish it for that. Samples are compared by their outcome instead: the reward before the token, plus its
    # return. The token cannot change the earlier reward, so adding that does not bias the gradient.
    earned_before = rewards.cumsum(2) - rewards
    outcomes = earned_before + returns
    if args.baseline == "group":
        std, mean = torch.std_mean(outcomes, 1, keepdim=True)
        return (outcomes - mean) / (std + 1e-4)

    # Leave one out. Subtracting pair by pair gives exactly 0 for equal outcomes, which subtracting a mean would not.
    differences = outcomes[:, :, None] - outcomes[:, None]  # [B, K, K, T]
    return differences.sum(2) / (args.samples - 1)


def piece_advantages(args: Args, canvases: Tensor, scenes: Tensor, ends: Tensor) -> Tensor:
    """Canvases [B, K, M + 1, 58, 6] -> advantages [B, K, T], which all tokens of a message share.

    A word such as "left" affects one piece, and that effect is small beside the variance of a whole game's return.
    So a message is also compared with the scene's other samples on just the pieces that it added.
    """
    drawn = canvases[:, :, -1]  # [B, K, 58, 6]
    wanted = scenes[:, None]
    shared = drawn[..., PRESENT] * wanted[..., PRESENT]  # [B, K, 58]: 1 for the scene's pieces that were drawn
    by_reason = piece_errors(drawn, wanted)
    errors = sum(by_reason.values()) + args.distance_penalty * by_reason["position"]

    # For each piece: how much smaller is its error than the mean error in the other samples that drew it?
    others = shared.sum(1, keepdim=True) - shared
    differences = (errors[:, None] - errors[:, :, None]) * shared[:, None]  # [B, K, K, 58]
    by_piece = differences.sum(2) / others.clamp(min=1) * shared

    added = canvases[..., PRESENT].diff(dim=2)  # [B, K, M, 58]
    by_message = (added * by_piece[:, :, None]).sum(3)
    message_number = ends.cumsum(2) - ends.long()  # END comes after the last message, and gets the padding's 0
    return pad(by_message, (0, 1)).gather(2, message_number)


def rl_loss(
    args: Args, teller: Teller, supervised: Teller, batch: Batch, tokens: Tensor, advantages: Tensor
) -> tuple[Tensor, Tensors]:
    """The loss in the module's docstring, and what to log. Both are sums over tokens, which the caller divides."""
    # Score the samples in one pass, with gradients. Each method of `scored` gives [B, K, T], with 0 on padding.
    memory = teller.encode(batch.inputs, batch.max_pieces)
    scored = teacher_force(teller, memory, tokens, args.temperature)
    log_prob = scored.log_prob()
    loss = -(advantages * log_prob).sum()
    log = {
        "losses/policy_loss": loss,
        "losses/entropy": -log_prob.sum(),  # estimated from the samples
    }

    if args.kl_coef:
        with torch.no_grad():  # the reference is sharpened as the Teller was, so that the KL starts at 0
            memory = supervised.encode(batch.inputs, batch.max_pieces)
            start = teacher_force(supervised, memory, tokens, args.temperature / args.output_scale)
        kl = scored.kl(start).sum()
        log["losses/kl_to_start"] = kl
        loss = loss + args.kl_coef * kl
    return loss, log


def drawer_loss(args: Args, outputs: Tensors, added: Tensor) -> Tensor:
    """Predict which pieces the human Drawer `added`, and their attributes. It sums over pieces, for each round."""
    is_new = added[..., PRESENT]  # [B, 58]

    position_error = (outputs["position"] - unit_positions(added)).square().sum(2)
    attribute_loss = args.position_weight * position_error
    for name, field in {"subtype": SUBTYPE, "depth": DEPTH, "flip": FLIP}.items():
        logits = outputs[name].flatten(0, 1)
        labels = added[..., field].long().flatten()
        attribute_loss = attribute_loss + cross_entropy(logits, labels, reduction="none").view_as(is_new)

    weight = 1 + 2 * is_new  # the few pieces that were added count three times
    add_loss = binary_cross_entropy_with_logits(outputs["add"], is_new, weight, reduction="none")
    return (add_loss + attribute_loss * is_new).sum(1).mean()


def undrawn_loss(args: Args, teller: Teller, states: Tensor, batch: Batch) -> Tensor:
    """The auxiliary loss: predict which of the scene's pieces are not drawn yet. A sum over messages and pieces.

    It reads the LSTM's states [B, T, H] at the start of every message, and where the monologue ends.
    """
    tokens = batch.targets[:, 0]  # [B, T]
    ends = message_ends(tokens, args.message_length)
    is_start = pad(ends, (1, -1), value=True) & (tokens != PAD)  # the first token, and each one after an end

    # Find the positions at which messages start. A game with fewer than M messages gets padding, which is IGNORED.
    starts = is_start.argsort(dim=1, descending=True, stable=True)
    starts = starts[:, : batch.undrawn.shape[1]]  # [B, M + 1]
    is_padding = ~is_start.gather(1, starts)
    labels = batch.undrawn.masked_fill(is_padding[..., None], IGNORED)  # [B, M + 1, 58]

    logits = teller.undrawn(states.take_along_dim(starts[..., None], 1))  # [B, M + 1, 58 * 2]
    return cross_entropy(logits.view(-1, 2), labels.flatten(), reduction="sum")


# The updates, one function for each phase. By default there is one micro-batch, which is the whole batch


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
    max_pieces = whole_batch.max_pieces
    with torch.no_grad(), teller.autocast():
        memory = teller.encode(scenes, max_pieces)
        tokens = sample(teller, memory, args.samples, args.max_length, args.temperature)
    tokens, ends, dialogues = whole_batch.tokenizer.split_messages(tokens)

    # The Drawer gets only the text. Its canvas is compared with the scene before and after each message.
    canvases = partner.play(dialogues).unflatten(0, tokens.shape[:2])  # [B, K, M + 1, 58, 6]
    scores = scene_similarity(canvases, scenes[:, None, None], max_pieces, 1 + args.distance_penalty)
    rewards = token_rewards(args, scores, ends)
    advantages = subtract_baseline(args, rewards)
    if args.piece_weight:
        advantages += args.piece_weight * piece_advantages(args, canvases, scenes, ends)

    parts = {
        "reward": rewards.sum(2),
        "similarity": scene_similarity(canvases[:, :, -1], scenes[:, None], max_pieces),
        "messages": ends.sum(2).float(),
    }
    logger.add_samples(whole_batch, tokens, parts, advantages)

    # Learn. The logger takes the mean of the micro-batches' values, so each is multiplied by their number.
    token_count = ranks.average((tokens != PAD).sum())  # under torchrun, the mean over the processes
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
        # Word dropout: the rarer a word is, the more often the Teller reads UNKNOWN in its place.
        tokens = batch.targets
        dropped = torch.rand_like(batch.word_dropout) < batch.word_dropout
        inputs = tokens.masked_fill(dropped, UNKNOWN)
        with teller.autocast():
            memory = teller.encode(batch.inputs, batch.max_pieces)
            outputs_of = teller.unmasked_outputs
            scored = teacher_force(teller, memory, tokens, forbid=False, inputs=inputs, outputs_of=outputs_of)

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


def drawer_update(args: Args, logger: Logger, drawer: Drawer, optimizer: optim.Optimizer, batch: RoundBatch) -> None:
    """From a message and the canvas before it, predict what the human Drawer added."""
    words = drawer.word_ids(batch.messages)
    outputs = drawer(drawer.read(words), batch.canvases)
    loss = drawer_loss(args, outputs, batch.added)
    loss.backward()
    logger.add({"losses/drawer_loss": loss, "tokens": (words != PAD).sum()})
    optimizer_step(logger, drawer, optimizer)


def set_lr(args: Args, optimizer: optim.Optimizer, peak: float, step: Step) -> None:
    factor = step.warm_up_and_decay if args.anneal_lr else 1
    optimizer.param_groups[0]["lr"] = peak * factor


def optimizer_step(logger: Logger, network: nn.Module, optimizer: optim.Optimizer, max_norm: float = torch.inf) -> None:
    ranks.average_gradients(network)
    grad_norm = nn.utils.clip_grad_norm_(network.parameters(), max_norm)
    optimizer.step()
    optimizer.zero_grad()
    logger.add({"charts/grad_norm": grad_norm, "charts/learning_rate": optimizer.param_groups[0]["lr"]})


# The run


def check_flags(args: Args) -> None:
    if args.samples < 2 and (args.baseline != "constant" or args.piece_weight):
        raise InputError("--samples 1 works only with --baseline constant, and without --piece-weight")


def after_validation(args: Args, run: Run[Args], valid: Evaluation, networks: dict[str, Any]) -> None:
    if args.keep_checkpoints:
        run.save(f"step_{run.state.global_step}.pt", valid, **networks)
    if 0 < args.patience <= run.state.validations_since_best:
        run.end_phase(f"after {args.patience} validations without a new best")


def plan_drawer(args: Args, name: str, rounds: Rounds, is_trained: bool) -> Phase:
    """A Drawer's phase has the Drawer's name."""
    epochs = args.drawer_epochs
    if epochs is None:
        epochs = 0 if is_trained else rounds.enough_epochs(6, updates=300, batch_size=args.drawer_batch_size)
    if not epochs and not is_trained:
        raise InputError(f"--drawer-epochs 0 would leave {name} untrained, because it does not come from --init")
    return Phase(name, len(rounds), args.drawer_batch_size, epochs, eval_every=args.eval_every)


def train_drawer(
    args: Args, run: Run[Args], phase: Phase, drawers: dict[str, Drawer], data: CoDrawData
) -> dict[str, float]:
    """Imitate the human Drawers of one half, and keep the weights that draw best from people's validation messages.

    Returns the Drawer's similarity on people's messages, by split.
    """
    name = phase.name
    drawer = drawers[name].train()
    networks: dict[str, Any] = {"drawer_a": drawers["drawer_a"], name: drawer}  # so drawer_b.pt holds both Drawers

    @cache_by_weights(drawer)
    def evaluate_on_people(games: Games) -> Evaluation:
        return evaluate_drawer(drawer, games)

    optimizer = optim.Adam(drawer.parameters(), fused=True)
    for step in run.steps(phase, **{name: drawer}, optimizer=optimizer):
        set_lr(args, optimizer, args.drawer_lr, step)
        drawer_update(args, run.logger, drawer, optimizer, data.rounds[name].batch(step.index()))
        if step.validation_due:
            valid = evaluate_on_people(data.valid)
            is_best = run.save_if_best(f"{name}.pt", valid.scores["similarity"], valid, ties_win=True, **networks)
            run.logger.validation(phase, valid, "similarity", is_best, prefix=f"valid_{name}")
            after_validation(args, run, valid, networks)

    if phase.total:
        run.load(f"{name}.pt", **{name: drawer})
    drawer.eval()
    return {split: evaluate_on_people(games).scores["similarity"] for split, games in data.held_out.items()}


def main(args: Args) -> Results | None:
    """Train, and return what results.json holds."""
    run = Run(args, SCRIPT, args.data, predict_only=bool(args.predict))
    args = run.args  # on a resume, flags that you do not give keep their saved values
    if run.finished:
        return run.results
    device = ranks.choose_device(args.cuda, args.torch_deterministic)

    # With --init, the networks, their sizes and the decoding settings come from the checkpoint. It may lack a Teller.
    init = run.load_init(args.init, "codraw")
    trained = set(init.states) if init else set()  # the names of its networks. The Teller is "generator"
    saved_decoding = Decoding(**init.model["decoding"]) if init else Decoding()
    fill_in(args, message_length=saved_decoding.message_length, max_messages=saved_decoding.max_messages)
    fill_in(args, max_length=saved_decoding.max_length)
    if init and "generator" in trained:
        inherit(args, init.model["architecture"])
    elif init:
        inherit(args, {name: size for name, size in init.model["architecture"].items() if name.startswith("drawer_")})
    decoding = Decoding(args.message_length, args.max_messages, args.max_length)
    model_class, sizes = choose_model(args)
    clip_art = load_clip_art(args.clip_art)

    if init and args.predict:
        describer = Describer(init, decoding, device, model_class, args.fields)
        describer.model.set_speed(args.bf16, args.compile)
        players = None
        if {"drawer_a", "drawer_b"} <= trained:
            players = partner_and_judge(args, build_drawers(args, init.model["words"], init, device))
        run.save_predictions(describer.predict(args.predict, players, clip_art), args.predict)
        return None

    # Load the data.
    check_flags(args)
    has_rl = bool(args.rl_epochs if args.rl_steps is None else args.rl_steps)
    all_trained = {"generator", "drawer_a", "drawer_b"} <= trained
    data = load_games(
        args.data,
        fields=args.fields,
        half=args.half,
        min_count=args.min_count,
        limits=decoding,
        eval_limit=args.eval_limit,
        device=device,
        start=run.last or init,
        will_train=bool(not all_trained or args.drawer_epochs or args.xe_epochs or has_rl),
    )
    train = data.train
    xe_epochs = 0 if "generator" in trained else train.enough_epochs(14, updates=300, batch_size=args.batch_size)
    fill_in(args, xe_epochs=xe_epochs, min_count=data.min_count)

    # Build the models. `supervised` holds the Teller as it was before RL, for the KL term and for the perplexity.
    torch.manual_seed(stable_hash(args.seed))
    teller = model_class(data.words["teller"], args.dropout, args.message_length, **sizes).to(device)
    teller.set_speed(args.bf16, args.compile)
    supervised = model_class(data.words["teller"], args.dropout, args.message_length, **sizes).to(device).eval()
    if init and "generator" in trained:
        restore_generator(init, teller)
    if init and "supervised" in trained:
        init.restore(supervised=supervised)
    drawers = build_drawers(args, data.words, init, device)
    partner, judge = partner_and_judge(args, drawers)
    nearest = NearestDrawer(data.other_half) if args.nearest_drawer else None
    networks: dict[str, Any] = {"generator": teller, "supervised": supervised, **drawers}  # for xe.pt and best.pt

    # Plan the phases, and start the run. Every checkpoint stores the description, for `common.load` and --init.
    drawer_phases = [plan_drawer(args, name, data.rounds[name], name in trained) for name in drawers]
    xe = Phase("xe", len(data.with_messages), args.batch_size, args.xe_epochs, eval_every=args.eval_every)
    rl = Phase("rl", len(train), args.batch_size, args.rl_epochs, args.rl_steps, eval_every=args.eval_every)
    drawer_sizes = {"drawer_width": args.drawer_width, "drawer_attention": args.drawer_attention}
    architecture = {"half": args.half, "min_count": args.min_count, **sizes, **drawer_sizes}
    description = data.description | describe_class(teller)
    description |= {"architecture": architecture, "decoding": asdict(decoding)}
    run.start(description, data.fingerprint)

    # Phase 1: train a Drawer on each half. Its score on people's messages is reported for comparison.
    # `run.steps` yields and seeds the updates. It saves the model and the optimiser, and restores them on a resume.
    # A resumed run goes through `main` from the top, and finished loops are empty.
    references = {split: reference_scores(data, games, nearest) for split, games in data.held_out.items()}
    for phase in drawer_phases:
        for split, score in train_drawer(args, run, phase, drawers, data).items():
            references[split][phase.name] = score

    # An `Evaluation` has `scores`, a dict to which you may add, and `predictions`, with a dict of `id` and `text` for
    # each game.
    metric = "similarity"  # this score picks xe.pt and best.pt. Higher is better

    @cache_by_weights(teller, supervised)
    def evaluate(games: Games) -> Evaluation:
        # Before RL the Teller is not yet rescaled. Sample it as if it were, so that rescaling does not count as a gain.
        temperature = args.temperature * teller.output_scale.item() / args.output_scale
        return evaluate_teller(teller, supervised, partner, judge, games, temperature, args.seed)

    @cache_by_weights(teller, supervised)
    def evaluate_in_full(split: str) -> Evaluation:
        """With the scores that are measured only before and after RL."""
        games = data.held_out[split]
        evaluation = evaluate(games)
        if nearest:
            evaluation = with_nearest_drawer(evaluation, nearest, games)
        return replace(evaluation, scores=evaluation.scores | references[split])

    def evaluate_held_out() -> dict[str, Evaluation]:
        return {"valid": evaluate_in_full("valid"), "test": evaluate_in_full("test")}

    def validate(phase: Phase) -> None:
        valid = evaluate(data.valid)
        score = valid.scores[metric]
        if phase is xe:  # on a tie, keep the later checkpoint
            is_best = run.save_if_best("xe.pt", score, valid, ties_win=True, copy_to="best.pt", **networks)
        else:
            is_best = run.save_if_best("best.pt", score, valid, **networks)
        run.logger.validation(phase, valid, metric, is_best)
        after_validation(args, run, valid, networks)

    # Phase 2: imitate the human Tellers. If training never beats the weights of --init, they are kept.
    # If this phase is skipped, `supervised` stays the one of --init.
    if xe.total or "supervised" not in trained:
        teller.rescale(1)  # undo the --output-scale of an earlier run
        supervised.load_state_dict(teller.state_dict())
    if ("generator" in trained or not xe.total) and not run.has_begun(xe):
        validate(xe)
    teller.train()
    optimizer = optim.Adam(teller.parameters(), fused=True)
    for step in run.steps(xe, generator=teller, optimizer=optimizer):
        set_lr(args, optimizer, args.xe_lr, step)
        batch = data.with_messages.batch(step.index())
        xe_update(args, run.logger, teller, optimizer, batch)
        if step.validation_due:
            supervised.load_state_dict(teller.state_dict())
            validate(xe)

    # RL starts from xe.pt, and has to beat it to become best.pt.
    run.load("xe.pt", generator=teller, supervised=supervised)
    before = evaluate_held_out()
    if not run.has_begun(rl):
        run.reset_best("best.pt", before["valid"].scores[metric], before["valid"], **networks)

    # Phase 3: RL with the partner. Dropout is off, so the Teller that scores a monologue is the one that sampled it.
    teller.eval()
    if rl.total:
        teller.rescale(args.output_scale)
    optimizer = optim.Adam(teller.parameters(), fused=True)
    for step in run.steps(rl, generator=teller, optimizer=optimizer):
        set_lr(args, optimizer, args.lr, step)
        batch = train.batch(step.index())
        rl_update(args, run.logger, teller, supervised, partner, optimizer, batch)
        if step.validation_due:
            validate(rl)

    # Test the last weights, and then those of best.pt.
    last = evaluate_held_out()
    best_step = run.load("best.pt", generator=teller)
    best = evaluate_held_out()
    report = Report(metric, before, best, last, run.updates_of(rl), best_step)
    plays = {"Before RL": before["test"].predictions, "After RL": best["test"].predictions}
    return run.finish(report, {"games.html": games_page(data.test.examples, plays, judge, clip_art)})


if __name__ == "__main__":
    launch(main, Args)
