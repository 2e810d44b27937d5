# Docs and results: docs/codraw_teller_rl.md
"""A Teller that learns to be understood in the CoDraw game (Kim, Kitaev et al., 2019).

Fit a Drawer to each half of the human games, and a Teller to one. Then let the Teller describe scenes to the frozen
Drawer of its own half, pay each message the similarity that it added, and minimise the mean over tokens of
    -(discounted return - baseline) * log p(token) + kl_coef * KL(Teller || supervised Teller).
The other half's Drawer is the judge: it shares no training game with the Teller, so no private code can pay.
Departures from the paper: smaller networks, a Drawer with attention, a Teller with a checklist, the other samples of a
scene as the baseline, and the KL term.

    python codraw_teller_rl.py
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import torch
import tyro
from torch import Tensor, nn, optim
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from common import ranks
from common.checkpoint import Checkpoint
from common.cli import check_numbers, launch, refuse_idle
from common.codraw.build import build_agents, describe, inherited_settings, require_teller
from common.codraw.data import IGNORED, Monologue, Monologues, Rounds, load_games, stack_scenes
from common.codraw.drawer import Drawer, unit_positions
from common.codraw.evaluation import as_messages, drawer_quality, evaluate, games_page, yardsticks
from common.codraw.files import read_scenes
from common.codraw.page import load_clip_art
from common.codraw.predict import write_predictions
from common.codraw.scenes import DEPTH, FLIP, PIECES, PRESENT, SUBTYPE
from common.codraw.similarity import scene_similarity
from common.codraw.teller import Teller, message_ends
from common.data.placement import take
from common.data.splits import Batches
from common.decoding import sample
from common.errors import InputError
from common.models.generator import Tensors
from common.padding import PAD, UNKNOWN
from common.report import Evaluation
from common.run import Run
from common.scoring import teacher_force, teacher_force_with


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
    """with --init: describe each scene in this file, and do not train"""
    keep_checkpoints: bool = False
    """also keep the weights of every validation"""

    data: str | None = None
    """CoDraw_1_0.json, gzipped or not (default: a generated toy task)"""
    clip_art: str | None = None
    """the folder of CoDraw's PNG files, for the page of games (default: labelled shapes)"""
    half: Literal["a", "b"] = "a"
    """the half of the training games that the Teller, and the Drawer that it plays with in RL, learn from"""
    min_count: int = 5
    """the Teller knows the words that its half says so often"""
    message_length: int = 50
    """the most tokens in a message, its end included"""
    max_messages: int = 50
    """the most messages in a game"""
    max_length: int = 200
    """the most tokens in a game"""
    eval_every: int | None = None
    """updates between validations, each of which also saves (default: one epoch)"""
    eval_limit: int | None = None
    """evaluate only the first so many games of a split"""
    patience: int = 0
    """end a phase after so many validations without a new best; 0 never does"""
    batch_size: int = 16
    """the Teller's scenes in an update"""
    anneal_lr: bool = True
    """in each phase, warm the rate up and then decay it linearly to 0"""

    drawer_width: int = 128
    """the size of a Drawer's word vectors, and of its LSTM in each direction"""
    drawer_attention: bool = True
    """each piece attends to the message, which the paper's Drawer reads only as a whole"""
    drawer_dropout: float = 0.4
    """dropout in the Drawers' training"""
    drawer_epochs: float | None = None
    """epochs for each Drawer (default: 6)"""
    drawer_batch_size: int = 64
    """rounds in a Drawer's update"""
    drawer_lr: float = 4e-3
    """its learning rate"""
    position_weight: float = 20.0
    """the weight of the squared error of position in its loss"""

    width: int = 256
    """the size of the Teller's LSTM"""
    embed_width: int = 96
    """the size of its word vectors"""
    tag_width: int = 32
    """the size of each of a piece's six tags, and of an attention head"""
    columns: int = 3
    """it sees positions on a grid with so many columns"""
    rows: int = 2
    """and so many rows"""
    checklist: bool = True
    """it tracks which pieces it has named, and which one last; the paper's Teller must hold that in its LSTM"""
    xe_epochs: float | None = None
    """supervised epochs (default: 14)"""
    xe_lr: float = 4e-3
    """the supervised phase's learning rate"""
    dropout: float = 0.15
    """its dropout on word vectors; states, pieces and attention get 0.6, 0.4 and 0.2 times as much"""
    label_smoothing: float = 0.05
    """its label smoothing"""
    aux_weight: float = 2.0
    """the weight of the auxiliary loss: which of the target's pieces are still undrawn?"""

    rl_epochs: float = 3.0
    """RL epochs"""
    lr: Annotated[float, tyro.conf.arg(aliases=["--learning-rate"])] = 5e-4
    """the learning rate in RL"""
    samples: int = 4
    """monologues sampled for each scene"""
    baseline: Literal["loo", "constant"] = "loo"
    """what the scene's other samples go on to earn; or, as in the paper, --baseline-value"""
    baseline_value: float = 0.8
    """the constant baseline"""
    gamma: float = 0.995
    """the discount per token"""
    utterance_penalty: float = 0.0
    """the cost of every message"""
    uninformative_penalty: float = 0.3
    """what a message earns, negated, in place of a gain that is not positive"""
    output_scale: float = 1.5
    """multiply the output layer by this before RL, which sharpens the policy"""
    kl_coef: float = 0.01
    """the weight of the KL divergence from the supervised Teller, which keeps the messages English"""
    max_grad_norm: float = 1.5
    """in RL, the gradient's norm is clipped to this"""


_DRAWER_EPOCHS, _XE_EPOCHS = 6, 14


def _check(args: Args) -> None:
    positive = """min_count message_length max_messages max_length eval_every eval_limit batch_size drawer_width
        drawer_batch_size drawer_lr width embed_width tag_width columns rows xe_lr lr samples output_scale
        max_grad_norm"""
    check_numbers(args, positive, below_one="dropout drawer_dropout label_smoothing", at_most_one="gamma")
    if args.baseline == "loo":
        refuse_idle(args, "baseline_value", "to --baseline loo")
    if args.baseline == "loo" and args.samples < 2:
        raise InputError("--baseline loo compares samples. Raise --samples, or use --baseline constant")
    if args.message_length < 2:
        raise InputError("--message-length must be 2 or more: a word, and the message's end")
    if args.predict and (not args.init or args.data or args.track):
        raise InputError("--predict needs --init, a trained model, and goes without --data and --track")


def _anneal(args: Args, optimizer: optim.Optimizer, lr: float, step: int, updates: int) -> dict[str, float]:
    lr *= min((step + 1) / (0.05 * updates), 1 - step / updates) if args.anneal_lr else 1
    optimizer.param_groups[0]["lr"] = lr
    return {"charts/learning_rate": lr}


def _step(network: nn.Module, optimizer: optim.Optimizer, loss: Tensor, max_norm: float = torch.inf) -> Tensors:
    optimizer.zero_grad()
    loss.backward()
    ranks.average_gradients(network)
    norm = nn.utils.clip_grad_norm_(network.parameters(), max_norm)
    optimizer.step()
    return {"charts/grad_norm": norm}


def _drawer_update(
    args: Args, drawer: Drawer, optimizer: optim.Optimizer, words: Tensor, canvas: Tensor, added: Tensor
) -> Tensors:
    """Learn which pieces the person added after this message, and how."""
    outputs, new = drawer(drawer.read(words), canvas), added[..., PRESENT]  # [B, 58]
    how = args.position_weight * (outputs["position"] - unit_positions(added)).square().sum(2)
    for name, field in {"subtype": SUBTYPE, "depth": DEPTH, "flip": FLIP}.items():
        how = how + cross_entropy(
            outputs[name].flatten(0, 1), added[..., field].long().flatten(), reduction="none"
        ).view_as(new)
    which = binary_cross_entropy_with_logits(outputs["add"], new, weight=1 + 2 * new, reduction="none")
    loss = (which + how * new).sum(1).mean()
    return {"losses/drawer_loss": loss, "tokens": (words != PAD).sum()} | _step(drawer, optimizer, loss)


def _supervised_update(args: Args, teller: Teller, optimizer: optim.Optimizer, batch: Monologue) -> Tensors:
    tokens, count = batch.tokens, (batch.tokens != PAD).sum()
    inputs = tokens.masked_fill(torch.rand_like(batch.rarity) < batch.rarity, UNKNOWN)
    scored, states = teacher_force_with(teller.with_states, teller.encode(batch.scenes), tokens, inputs)
    nll = -scored.log_prob().sum()
    word_loss = (1 - args.label_smoothing) * nll - args.label_smoothing * scored.mean_log_prob().sum()

    # The auxiliary loss reads the state at the start of every message, and where the dialogue ends.
    opens = pad(message_ends(tokens[:, 0], args.message_length), (1, -1), value=True) & (tokens[:, 0] != PAD)  # [B, T]
    places = opens.argsort(dim=1, descending=True, stable=True)[:, : batch.undrawn.shape[1], None]
    logits = teller.undrawn(states[:, 0].take_along_dim(places, 1))  # [B, messages + 1, 58 * 2]
    labels = batch.undrawn.masked_fill(~opens[..., None].gather(1, places), IGNORED)
    aux_loss = cross_entropy(logits.view(-1, 2), labels.flatten(), reduction="sum")
    log = {"losses/xe_loss": nll / count, "losses/aux_loss": aux_loss / len(tokens), "tokens": count}
    return log | _step(teller, optimizer, (word_loss + args.aux_weight * aux_loss) / len(tokens))


def _token_rewards(args: Args, similarities: Tensor, ends: Tensor) -> Tensor:
    """The similarity before and after each message [B, K, M + 1] -> rewards [B, K, T], on the messages' last tokens."""
    gains = similarities.diff(dim=2)
    earned = torch.where(gains > 0, gains, -args.uninformative_penalty) - args.utterance_penalty
    return earned.gather(2, (ends.cumsum(2) - 1).clamp(min=0)) * ends


def _returns(rewards: Tensor, gamma: float) -> Tensor:
    """G[t] = r[t] + gamma * G[t + 1], as one product."""
    times = torch.arange(rewards.shape[-1], device=rewards.device)
    return rewards @ (gamma ** (times[:, None] - times).clamp(min=0)).tril().to(rewards.dtype)


def _advantages(args: Args, rewards: Tensor) -> Tensor:
    returns = _returns(rewards, args.gamma)
    if args.baseline == "constant":
        return returns - args.baseline_value
    # What a sample has earned already is no longer to be had, so the baseline is the others' outcome less that.
    outcomes = rewards.cumsum(2) - rewards + returns
    return outcomes - (outcomes.sum(1, keepdim=True) - outcomes) / (args.samples - 1)


def _rl_update(
    args: Args, teller: Teller, optimizer: optim.Optimizer, scenes: Tensor, drawer: Drawer, supervised: Teller
) -> Tensors:
    # Tell all the monologues, and then draw them all. Only text passes from one agent to the other.
    memory = teller.encode(scenes)
    tokens, ends, dialogues = as_messages(
        teller, sample(teller, memory, args.samples, args.max_length), args.max_messages
    )
    canvases = drawer.play(dialogues).view(len(scenes), args.samples, -1, PIECES, 6)
    similarities = scene_similarity(canvases, scenes[:, None, None])  # [B, K, M + 1]
    rewards, real = _token_rewards(args, similarities, ends), tokens != PAD  # [B, K, T]
    advantages, count = _advantages(args, rewards) * real, ranks.average(real.sum())

    # Score the samples in one pass, and learn.
    scored = teacher_force(teller, memory, tokens)
    log_prob = scored.log_prob()
    loss = policy_loss = -(advantages * log_prob).sum() / count
    log = {"charts/similarity": similarities[..., -1].mean(), "charts/episodic_return": rewards.sum(2).mean()}
    if args.kl_coef:
        with torch.no_grad():
            reference = teacher_force(supervised, supervised.encode(scenes), tokens)
        log["losses/kl_to_start"] = scored.kl(reference).sum() / count
        loss = loss + args.kl_coef * log["losses/kl_to_start"]
    log |= {"charts/episodic_length": count / len(dialogues), "charts/messages": ends.sum() / len(dialogues)}
    log |= {"losses/policy_loss": policy_loss, "losses/entropy": -log_prob.sum() / count}
    log |= {"charts/abs_advantage": advantages.abs().sum() / count, "tokens": count}
    return log | _step(teller, optimizer, loss, args.max_grad_norm)


def main(args: Args) -> None:
    # Plumbing: check the flags, load the data, build the agents, open the run folder.
    _check(args)
    run, art = Run(args, Path(__file__).stem, metric="similarity"), load_clip_art(args.clip_art)
    if run.finished:
        return
    init = Checkpoint.load(Path(args.init), "--init", task="codraw") if args.init else None
    args = replace(args, **inherited_settings(args, init))
    other = "b" if args.half == "a" else "a"
    if args.predict and init:
        require_teller(init)
        teller, supervised, drawers = build_agents(args, init.model, init, run.device)
        judge, partner = drawers[f"drawer_{other}"], drawers[f"drawer_{args.half}"]
        return write_predictions(
            teller, supervised, judge, partner, read_scenes(Path(args.predict)), args, art, run.dir
        )
    data = load_games(args.data, args.eval_limit)
    description, valid = describe(args, data, init), data.held_out["valid"]
    teller, supervised, drawers = build_agents(args, description, init, run.device)
    judge, partner = drawers[f"drawer_{other}"], drawers[f"drawer_{args.half}"]
    monologues = Monologues(data.halves[args.half], teller.vocabulary.words, args, run.device)

    def epochs(given: float | None, network: str, default: float) -> float:
        return given if given is not None else 0 if init and network in init.states else default

    if args.drawer_epochs == 0 and not (init and drawers.keys() <= init.states.keys()):
        raise InputError("--drawer-epochs 0 leaves a Drawer untrained. Raise it, or take both Drawers from --init")
    run.open(description, data.fingerprint)

    # Algorithm, phase 1: a Drawer imitates each half's people, and is frozen.
    trained: dict[str, nn.Module] = {}
    for (name, drawer), games in zip(drawers.items(), data.halves.values(), strict=True):
        trained[name] = drawer
        rounds, optimizer = Rounds(games, drawer.ids, run.device), optim.Adam(drawer.train().parameters(), fused=True)
        batches = Batches(
            len(rounds), args.drawer_batch_size, epochs(args.drawer_epochs, name, _DRAWER_EPOCHS), args.seed, name
        )
        for step in run.steps(name, batches, **{name: drawer}, optimizer=optimizer):
            rate = _anneal(args, optimizer, args.drawer_lr, step, batches.updates)
            run.log({**_drawer_update(args, drawer, optimizer, *rounds.batch(batches[step])), **rate})
            if run.validation_due:
                run.validate(drawer_quality(drawer, valid), **trained)
        if batches.updates:
            run.load(f"{name}.pt", **{name: drawer})
        drawer.eval()

    # Algorithm, phase 2: the Teller imitates its half's people. While it does, it is its own supervised Teller.
    batches = Batches(
        len(monologues), args.batch_size, epochs(args.xe_epochs, "generator", _XE_EPOCHS), args.seed, "xe"
    )
    if batches.updates:
        teller.rescale(1)  # one from --init may have been sharpened for RL
    reference = supervised if init and "supervised" in init.states and not batches.updates else teller
    saved: dict[str, nn.Module] = {"generator": teller, "supervised": reference, **drawers}
    run.validate_start(lambda: evaluate(teller, reference, judge, partner, valid, args), **saved)
    optimizer = optim.Adam(teller.train().parameters(), fused=True)
    for step in run.steps("xe", batches, generator=teller, optimizer=optimizer):
        rate = _anneal(args, optimizer, args.xe_lr, step, batches.updates)
        run.log({**_supervised_update(args, teller, optimizer, monologues.batch(batches[step])), **rate})
        if run.validation_due:
            run.validate(evaluate(teller, reference, judge, partner, valid, args), **saved)
    run.load("xe.pt", generator=teller, supervised=supervised)

    def report() -> dict[str, Evaluation]:
        results = {
            name: evaluate(teller, supervised, judge, partner, games, args, 1.0)
            for name, games in data.held_out.items()
        }
        for name, result in results.items():
            result.scores |= yardsticks(drawers, data.held_out[name])
        return results

    # Algorithm, phase 3: REINFORCE against the Teller's own Drawer, without dropout.
    before, saved["supervised"] = report(), supervised
    teller.eval().rescale(args.output_scale)
    scenes = stack_scenes([game["target"] for game in data.halves[args.half]], run.device).float()
    batches = Batches(len(scenes), args.batch_size, args.rl_epochs, args.seed, "rl")
    optimizer = optim.Adam(teller.parameters(), fused=True)
    for step in run.steps("rl", batches, generator=teller, optimizer=optimizer):
        rate = _anneal(args, optimizer, args.lr, step, batches.updates)
        run.log(
            {
                **_rl_update(args, teller, optimizer, take(scenes, batches[step], run.device), partner, supervised),
                **rate,
            }
        )
        if run.validation_due:
            run.validate(evaluate(teller, supervised, judge, partner, valid, args, 1.0), **saved)

    run.load("best.pt", generator=teller)
    after = report()
    stages = {"Before RL": before["test"], "After RL": after["test"]}
    run.write_page("games", games_page(judge, data.held_out["test"], art, stages))
    run.finish(before, after)


if __name__ == "__main__":
    launch(main, Args)
