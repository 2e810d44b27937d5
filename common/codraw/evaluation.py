"""Using a Teller and its Drawers without training them: playing, scoring a split, and describing new scenes."""

from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.checkpoint import Checkpoint
from common.codraw.build import build_agents, describe
from common.codraw.data import BREAK, last_canvas, script, stack_scenes
from common.codraw.drawer import Drawer
from common.codraw.files import read_scenes
from common.codraw.page import ClipArt, scene_page
from common.codraw.scenes import format_scene
from common.codraw.similarity import scene_similarity
from common.codraw.teller import Teller, message_ends
from common.data.splits import Example, stable_hash
from common.decoding import greedy, sample
from common.files import write_jsonl, write_text
from common.metrics.habits import word_habits
from common.models.generator import frozen
from common.padding import END, FIRST_WORD, PAD, trim
from common.report import Evaluation
from common.scoring import teacher_force

_ROWS, _SAMPLES, _ON_PAGE = 128, 3, 8


def as_messages(teller: Teller, tokens: Tensor, max_messages: int) -> tuple[Tensor, Tensor, list[list[str]]]:
    """Monologues [B, K, T] -> the same up to the limit, which tokens end a message, and the B * K lists of texts."""
    ends = message_ends(tokens, teller.message_length)
    ends[..., -1] = tokens[..., -1] > END  # the token limit ends a message too
    tokens = trim(tokens.masked_fill(ends.cumsum(2) - ends.long() >= max_messages, PAD))
    ends = ends[..., : tokens.shape[2]] & (tokens != PAD)
    words, dialogues = ["", *teller.vocabulary.words[1:]], []
    for ids, closing in torch.stack([tokens, ends], 2).flatten(0, 1).cpu().tolist():
        stops = [t + 1 for t, end in enumerate(closing) if end]
        spans = zip([0, *stops], stops, strict=False)
        dialogues.append([" ".join(words[i - FIRST_WORD] for i in ids[a:b] if i != BREAK) for a, b in spans])
    return tokens, ends, dialogues


def _final_canvases(drawer: Drawer, dialogues: list[list[str]]) -> Tensor:
    def draw(index: Tensor) -> Tensor:
        return drawer.play([dialogues[n] for n in index.tolist()])[:, -1].cpu().clone()

    with frozen(drawer):
        return torch.cat(ranks.spread(draw, ranks.chunks(len(dialogues), _ROWS)))


def _targets(games: list[Example]) -> Tensor:
    return stack_scenes([game["target"] for game in games], torch.device("cpu")).float()


def drawer_quality(drawer: Drawer, games: list[Example]) -> Evaluation:
    """How well it draws from the human scripts."""
    canvases = _final_canvases(drawer, [script(game) for game in games])
    return Evaluation({"similarity": scene_similarity(canvases, _targets(games)).mean().item()})


def _tell(
    teller: Teller, supervised: Teller, targets: Tensor, args: Any, sampled: bool
) -> tuple[list[list[str]], dict[str, float]]:
    """A monologue for each target, and how far they are from human language."""

    def tell(index: Tensor) -> tuple[list[list[str]], Tensor]:
        torch.manual_seed(stable_hash(args.seed, "evaluation", int(index[0])))  # every update seeds itself anew
        scenes = targets[index].to(teller.output_scale.device)
        memory = teller.encode(scenes)
        tokens = sample(teller, memory, 1, args.max_length) if sampled else greedy(teller, memory, args.max_length)
        tokens, _, told = as_messages(teller, tokens, args.max_messages)
        log_prob = teacher_force(supervised, supervised.encode(scenes), tokens).log_prob()
        return told, torch.stack([log_prob.sum(), (tokens != PAD).sum(), (tokens == END).sum()]).cpu()

    with frozen(teller), frozen(supervised):
        parts, sums = zip(*ranks.spread(tell, ranks.chunks(len(targets), _ROWS)), strict=True)
    dialogues, (log_prob, count, ended) = [*chain(*parts)], torch.stack(sums).double().sum(0)
    messages = [message.split() for message in chain(*dialogues)]
    return dialogues, {
        "perplexity": (-log_prob / count).exp().item(),
        "messages": len(messages) / len(dialogues),
        "vocabulary": len({*chain(*messages)}),
        **word_habits(messages),
        "truncated": 1 - ended.item() / len(dialogues),
    }


def _partners(args: Any, drawers: dict[str, Drawer]) -> tuple[Drawer, Drawer]:
    """The other half's Drawer, and the Teller's own."""
    return drawers["drawer_b" if args.half == "a" else "drawer_a"], drawers[f"drawer_{args.half}"]


def evaluate(
    teller: Teller, supervised: Teller, drawers: dict[str, Drawer], games: list[Example], args: Any, full: bool = True
) -> Evaluation:
    """`similarity` is the greedy Teller's with the other half's Drawer. Only a `full` evaluation also samples."""
    targets, (other, own) = _targets(games), _partners(args, drawers)
    dialogues, drift = _tell(teller, supervised, targets, args, sampled=False)
    canvases = _final_canvases(other, dialogues)
    each = {"similarity": scene_similarity(canvases, targets).tolist()}
    each["similarity_own"] = scene_similarity(_final_canvases(own, dialogues), targets).tolist()
    scores = {name: fmean(values) for name, values in each.items()}
    if full:
        sampled, wander = _tell(teller, supervised, targets, args, sampled=True)
        for name, drawer in {"sampled_similarity": other, "sampled_similarity_own": own}.items():
            scores[name] = scene_similarity(_final_canvases(drawer, sampled), targets).mean().item()
        drift["sampled_perplexity"] = wander["perplexity"]
    rows = [
        {"id": game["id"], "text": "\n".join(dialogues[n]), "messages": dialogues[n], "canvas": format_scene(canvas)}
        | {name: values[n] for name, values in each.items()}
        for n, (game, canvas) in enumerate(zip(games, canvases, strict=True))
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
    drawn, targets = stack_scenes(list(map(last_canvas, games)), torch.device("cpu")), _targets(games)
    return scores | {"human": scene_similarity(drawn, targets).mean().item()}


def games_page(
    args: Any, drawers: dict[str, Drawer], games: list[Example], art: ClipArt, stages: dict[str, Evaluation]
) -> str:
    """The first games of each stage, drawn by the other half's Drawer."""
    drawer, shown = _partners(args, drawers)[0], []
    for n, (game, target) in enumerate(zip(games, _targets(games[:_ON_PAGE]), strict=False)):
        plays = {}
        for stage, evaluation in stages.items():
            messages = evaluation.predictions[n]["messages"]
            canvases = drawer.play([messages])[0, 1:].cpu()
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
