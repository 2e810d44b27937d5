"""Using a Teller and its Drawers without training them: playing, scoring a split, and describing new scenes."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.data.game_files import read_scenes
from common.data.games import BREAK, last_canvas, script, stack_scenes
from common.data.scenes import format_scene
from common.data.splits import Example, stable_hash
from common.decoding import greedy, sample
from common.files import write_jsonl, write_text
from common.metrics.habits import word_habits
from common.metrics.similarity import scene_similarity
from common.models.drawer import Drawer
from common.models.game_networks import build_agents, describe
from common.models.generator import Tensors, frozen
from common.models.teller import Teller, message_ends
from common.padding import END, FIRST_WORD, PAD, trim
from common.report import Evaluation
from common.scene_page import ClipArt, scene_page
from common.scoring import teacher_force

_ROWS, _SAMPLES, _ON_PAGE = 128, 3, 8


def as_messages(teller: Teller, tokens: Tensor, max_messages: int) -> tuple[Tensor, Tensor, list[list[str]]]:
    """Monologues [B, K, T] -> the same up to the limit, which tokens end a message, and the B * K lists of texts."""
    ends = message_ends(tokens, teller.message_length)
    ends[..., -1] = tokens[..., -1] > END  # the token limit ends a message too
    tokens = trim(tokens.masked_fill(ends.cumsum(2) - ends.long() >= max_messages, PAD))
    ends = ends[..., : tokens.shape[2]] & (tokens != PAD)
    words, dialogues = ["", *teller.vocabulary.words[1:]], []
    for ids, closing in torch.stack([tokens, ends], 2).flatten(0, 1).tolist():
        stops = [t + 1 for t, end in enumerate(closing) if end]
        spans = zip([0, *stops], stops, strict=False)
        dialogues.append([" ".join(words[i - FIRST_WORD] for i in ids[a:b] if i != BREAK) for a, b in spans])
    return tokens, ends, dialogues


def _final_canvases(drawer: Drawer, dialogues: list[list[str]]) -> Tensor:
    with frozen(drawer):
        return torch.cat([drawer.play(dialogues[n : n + _ROWS])[:, -1] for n in range(0, len(dialogues), _ROWS)])


def _targets(games: list[Example], network: torch.nn.Module) -> Tensor:
    return stack_scenes([game["target"] for game in games], next(network.parameters()).device).float()


def drawer_quality(drawer: Drawer, games: list[Example]) -> Evaluation:
    """How well it draws from the human scripts."""
    canvases = _final_canvases(drawer, [script(game) for game in games])
    return Evaluation({"similarity": scene_similarity(canvases, _targets(games, drawer)).mean().item()})


def _tell(
    teller: Teller, supervised: Teller, targets: Tensor, decode: Callable[[Tensors], Tensor], max_messages: int
) -> tuple[list[list[str]], dict[str, float]]:
    """A monologue for each target, and how far they are from human language."""
    dialogues: list[list[str]] = []
    log_prob, count, ended = 0.0, 0, 0
    with frozen(teller), frozen(supervised):
        for scenes in targets.split(_ROWS):
            tokens, _, told = as_messages(teller, decode(teller.encode(scenes)), max_messages)
            log_prob += teacher_force(supervised, supervised.encode(scenes), tokens).log_prob().sum().item()
            dialogues += told
            count, ended = count + int((tokens != PAD).sum()), ended + int((tokens == END).sum())
    messages = [message.split() for told in dialogues for message in told]
    return dialogues, {
        "perplexity": torch.tensor(-log_prob / count, dtype=torch.double).exp().item(),
        "messages": len(messages) / len(dialogues),
        "vocabulary": len({word for words in messages for word in words}),
        **word_habits(messages),
        "truncated": 1 - ended / len(dialogues),
    }


def _partners(args: Any, drawers: dict[str, Drawer]) -> tuple[Drawer, Drawer]:
    """The other half's Drawer, and the Teller's own."""
    return drawers["drawer_b" if args.half == "a" else "drawer_a"], drawers[f"drawer_{args.half}"]


def evaluate(
    teller: Teller, supervised: Teller, drawers: dict[str, Drawer], games: list[Example], args: Any, full: bool = True
) -> Evaluation:
    """`similarity` is the greedy Teller's with the other half's Drawer. Only a `full` evaluation also samples."""
    targets, (other, own) = _targets(games, teller), _partners(args, drawers)
    dialogues, drift = _tell(
        teller, supervised, targets, lambda memory: greedy(teller, memory, args.max_length), args.max_messages
    )
    canvases = _final_canvases(other, dialogues)
    each = {"similarity": scene_similarity(canvases, targets).tolist()}
    each["similarity_own"] = scene_similarity(_final_canvases(own, dialogues), targets).tolist()
    scores = {name: fmean(values) for name, values in each.items()}
    if full:
        with torch.random.fork_rng([targets.device] if targets.is_cuda else []):
            torch.manual_seed(stable_hash(args.seed, "evaluation"))
            sampled, wander = _tell(
                teller,
                supervised,
                targets,
                lambda memory: sample(teller, memory, 1, args.max_length),
                args.max_messages,
            )
        for name, drawer in {"sampled_similarity": other, "sampled_similarity_own": own}.items():
            scores[name] = scene_similarity(_final_canvases(drawer, sampled), targets).mean().item()
        drift["sampled_perplexity"] = wander["perplexity"]
    rows = [
        {"id": game["id"], "text": "\n".join(dialogues[n]), "messages": dialogues[n], "canvas": format_scene(canvas)}
        | {name: values[n] for name, values in each.items()}
        for n, (game, canvas) in enumerate(zip(games, canvases.cpu(), strict=True))
    ]
    samples = [
        {"id": str(game["id"]), "output": " | ".join(told), "reference": " | ".join(script(game))}
        for game, told in zip(games[:_SAMPLES], dialogues, strict=False)
        if "rounds" in game
    ]
    return Evaluation(scores | drift, rows, samples, {"similarity": "greedy, crosstalk"})


def yardsticks(drawers: dict[str, Drawer], games: list[Example]) -> dict[str, float]:
    """What no Teller changes: the Drawers' scores on the human scripts, and the people's own."""
    scores = {name: drawer_quality(drawer, games).scores["similarity"] for name, drawer in drawers.items()}
    drawn, targets = (
        stack_scenes([*map(part, games)], torch.device("cpu")) for part in (last_canvas, lambda g: g["target"])
    )
    return scores | {"human": scene_similarity(drawn, targets).mean().item()}


def games_page(
    args: Any, drawers: dict[str, Drawer], games: list[Example], art: ClipArt, stages: dict[str, Evaluation]
) -> str:
    """The first games of each stage, drawn by the other half's Drawer."""
    drawer, shown = _partners(args, drawers)[0], []
    for n, (game, target) in enumerate(zip(games, _targets(games[:_ON_PAGE], drawer), strict=False)):
        plays = {}
        for stage, evaluation in stages.items():
            messages = evaluation.predictions[n]["messages"]
            canvases = drawer.play([messages])[0, 1:]
            plays[stage] = list(zip(messages, canvases, scene_similarity(canvases, target[None]).tolist(), strict=True))
        shown.append((str(game["id"]), target, plays))
    return scene_page(shown, art)


def predict(args: Any, init: Checkpoint, art: ClipArt, device: torch.device, folder: Path) -> None:
    """Describe every scene in `args.predict`."""
    teller, supervised, drawers = build_agents(args, describe(args, None, init), init, device)
    scenes = read_scenes(Path(args.predict))
    result = evaluate(teller, supervised, drawers, scenes, args, full=False)
    write_jsonl(folder / "predictions.jsonl", result.predictions)
    write_text(folder / "games.html", games_page(args, drawers, scenes, art, {"Teller": result}))
    print(f"Described {len(scenes):,} scenes in {folder / 'predictions.jsonl'}. The first are drawn in games.html")
