"""Using a Teller and its Drawers without training them: playing, scoring a split, and showing games."""

from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from common import ranks
from common.codraw.data import (
    BREAK,
    Targets,
    canvas_before_the_peek,
    last_canvas,
    script,
    send_targets,
    stack_scenes,
    target_scenes,
)
from common.codraw.drawer import Drawer
from common.codraw.nearest_drawer import NearestDrawer
from common.codraw.page import ClipArt, Play, scene_page
from common.codraw.scenes import PRESENT, X, Y, format_scene
from common.codraw.similarity import scene_similarity, similarity_parts
from common.codraw.teller import Teller, message_ends
from common.data.splits import Example, stable_hash
from common.decoding import greedy, sample
from common.metrics.habits import word_habits
from common.models.generator import frozen
from common.padding import END, FIRST_WORD, PAD
from common.report import Evaluation
from common.scoring import teacher_force

Dialogue = list[str]  # the Teller's messages in one game
GAMES_AT_ONCE = 128
_SAMPLES = 3  # games whose text is logged
_ON_PAGE = 8


class PlayFlags(Protocol):
    seed: int
    max_length: int
    max_messages: int


def _split_messages(words: list[str], ids: list[int], ends: list[int]) -> Dialogue:
    messages = []
    message = []
    for token, is_end in zip(ids, ends, strict=True):
        if token > BREAK:
            message.append(words[token - FIRST_WORD])
        if is_end:
            messages.append(" ".join(message))
            message = []
    return messages


def as_messages(teller: Teller, tokens: Tensor, max_messages: int) -> tuple[Tensor, Tensor, list[Dialogue]]:
    """Monologues [B, K, T] -> the same up to the limit, which tokens end a message, and the B * K lists of texts."""
    ends = message_ends(tokens, teller.message_length)
    ends[..., -1] = tokens[..., -1] > END  # the token limit ends a message too
    earlier_messages = ends.cumsum(2) - ends.long()
    tokens = tokens.masked_fill(earlier_messages >= max_messages, PAD)
    ends = ends & (tokens != PAD)

    # The one read of the device. It also shows how many columns hold more than padding.
    on_host = torch.stack([tokens, ends], 2).flatten(0, 1).cpu()  # [B * K, 2, T]
    longest = max(1, int((on_host[:, 0] != PAD).sum(1).max()))
    rows = on_host[..., :longest].tolist()
    dialogues = [_split_messages(teller.vocabulary.words, *row) for row in rows]
    return tokens[..., :longest], ends[..., :longest], dialogues


def tell(
    teller: Teller, batch: Targets, max_length: int, max_messages: int, temperature: float | None = None
) -> tuple[Tensor, list[Dialogue]]:
    """A monologue for each scene, as tokens [B, 1, T] and as text. Without a temperature, greedily."""
    memory = teller.encode(batch.scenes, batch.most_pieces)
    if temperature is None:
        tokens = greedy(teller, memory, max_length)
    else:
        tokens = sample(teller, memory, 1, max_length, temperature=temperature)
    tokens, _, dialogues = as_messages(teller, tokens, max_messages)
    return tokens, dialogues


def _tell_all(
    teller: Teller, supervised: Teller, targets: Tensor, args: PlayFlags, temperature: float | None = None
) -> tuple[list[Dialogue], dict[str, float]]:
    """A monologue for each target, and how far they are from human language."""

    def tell_some(index: Tensor) -> tuple[list[Dialogue], Tensor]:
        # Every evaluation draws the same random numbers. Training is not affected, as each update has its own seed.
        torch.manual_seed(stable_hash(args.seed, "evaluation", int(index[0])))
        batch = send_targets(targets[index], teller.output_scale.device)
        tokens, dialogues = tell(teller, batch, args.max_length, args.max_messages, temperature)
        memory = supervised.encode(batch.scenes, batch.most_pieces)
        log_prob = teacher_force(supervised, memory, tokens).log_prob()
        sums = torch.stack([log_prob.sum(), (tokens != PAD).sum(), (tokens == END).sum()])
        return dialogues, sums.cpu()

    with frozen(teller), frozen(supervised):
        parts = ranks.spread(tell_some, ranks.chunks(len(targets), GAMES_AT_ONCE))
    dialogues = [dialogue for told, _ in parts for dialogue in told]
    log_prob, token_count, ended = torch.stack([sums for _, sums in parts]).double().sum(0)

    messages = [message.split() for message in chain(*dialogues)]
    return dialogues, {
        "perplexity": (-log_prob / token_count).exp().item(),
        "messages": len(messages) / len(dialogues),
        **word_habits(messages),
        "truncated": 1 - ended.item() / len(dialogues),
    }


def _final_canvases(drawer: Drawer, dialogues: list[Dialogue]) -> Tensor:
    def draw_some(index: Tensor) -> Tensor:
        canvases = drawer.play([dialogues[n] for n in index.tolist()])
        return canvases[:, -1].cpu().clone()  # a view would keep every round's canvas in memory

    with frozen(drawer):
        return torch.cat(ranks.spread(draw_some, ranks.chunks(len(dialogues), GAMES_AT_ONCE)))


def _mean_similarity(drawer: Drawer, dialogues: list[Dialogue], targets: Tensor) -> float:
    return scene_similarity(_final_canvases(drawer, dialogues), targets).mean().item()


def drawer_quality(drawer: Drawer, games: list[Example]) -> Evaluation:
    """How well it draws from the human scripts."""
    scripts = [script(game) for game in games]
    return Evaluation({"similarity": _mean_similarity(drawer, scripts, target_scenes(games))})


def evaluate(
    teller: Teller,
    supervised: Teller,
    judge: Drawer,
    partner: Drawer,
    games: list[Example],
    args: PlayFlags,
    temperature: float | None = None,
) -> Evaluation:
    """The greedy Teller's `similarity` with the judge, and its `similarity_own` with the partner.

    With a `temperature`, monologues are also sampled. The `supervised` Teller measures perplexity.
    """
    targets = target_scenes(games)
    dialogues, language = _tell_all(teller, supervised, targets, args)
    canvases = _final_canvases(judge, dialogues)
    similarity = scene_similarity(canvases, targets).tolist()
    similarity_own = scene_similarity(_final_canvases(partner, dialogues), targets).tolist()
    scores = {"similarity": fmean(similarity), "similarity_own": fmean(similarity_own)}
    scores |= similarity_parts(canvases, targets)

    if temperature is not None:
        sampled, sampled_language = _tell_all(teller, supervised, targets, args, temperature)
        scores["sampled_similarity"] = _mean_similarity(judge, sampled, targets)
        scores["sampled_similarity_own"] = _mean_similarity(partner, sampled, targets)
        language["sampled_perplexity"] = sampled_language["perplexity"]

    predictions = [
        {
            "id": game["id"],
            "text": "\n".join(dialogues[n]),
            "messages": dialogues[n],
            "canvas": format_scene(canvases[n]),
            "similarity": similarity[n],
            "similarity_own": similarity_own[n],
        }
        for n, game in enumerate(games)
    ]
    samples = [
        {
            "id": str(game["id"]),
            "output": " | ".join(dialogues[n]),
            "reference": " | ".join(script(game)),
        }
        for n, game in enumerate(games[:_SAMPLES])
        if "rounds" in game  # the scenes of --predict have none
    ]
    return Evaluation(scores | language, predictions, samples, {"similarity": "greedy, crosstalk"})


def with_nearest_drawer(evaluation: Evaluation, drawer: NearestDrawer, games: list[Example]) -> Evaluation:
    """The evaluation, with what a Drawer that has no network makes of the same messages, and of the human scripts."""
    targets = target_scenes(games)
    canvases = drawer.draw([row["messages"] for row in evaluation.predictions])
    similarity = scene_similarity(canvases, targets).tolist()
    from_scripts = drawer.draw([script(game) for game in games])
    scores = {
        "similarity_nearest": fmean(similarity),
        "position_error_nearest": similarity_parts(canvases, targets)["position_error"],
        "drawer_nearest": scene_similarity(from_scripts, targets).mean().item(),
    }
    predictions = [row | {"similarity_nearest": similarity[n]} for n, row in enumerate(evaluation.predictions)]
    return replace(evaluation, scores=evaluation.scores | scores, predictions=predictions)


def _without_positions(targets: Tensor, train: Tensor) -> Tensor:
    """The targets, with every piece at its mean position in the training scenes. Both are [N, 58, 6]."""
    counts = train[..., PRESENT, None].sum(0).clamp(min=1)
    mean_positions = train[..., X : Y + 1].sum(0) / counts  # [58, 2]
    canvases = targets.clone()
    canvases[..., X : Y + 1] = mean_positions * targets[..., PRESENT, None]
    return canvases


def yardsticks(
    drawers: dict[str, Drawer], games: list[Example], train: list[Example] | None = None
) -> dict[str, float]:
    """What no Teller changes: the Drawers' scores on the human scripts, and the people's own.

    With the `train` games, also the score of a perfect list of pieces that says nothing of where they are.
    """
    targets = target_scenes(games)
    host = torch.device("cpu")
    scores = {name: drawer_quality(drawer, games).scores["similarity"] for name, drawer in drawers.items()}
    canvases = {
        "human": stack_scenes([last_canvas(game) for game in games], host),
        "human_before_peek": stack_scenes([canvas_before_the_peek(game) for game in games], host),
    }
    if train:
        canvases["no_positions"] = _without_positions(targets, target_scenes(train))
    for name, drawn in canvases.items():
        scores[name] = scene_similarity(drawn, targets).mean().item()
    return scores


def _replay(drawer: Drawer, messages: Dialogue, target: Tensor) -> Play:
    canvases = drawer.play([messages])[0, 1:].cpu()
    similarities = scene_similarity(canvases, target[None]).tolist()
    return list(zip(messages, canvases, similarities, strict=True))


def games_page(drawer: Drawer, games: list[Example], art: ClipArt, stages: dict[str, Evaluation]) -> str:
    """The first games of each stage, as the Drawer draws them message by message."""
    shown = []
    for n, target in enumerate(target_scenes(games[:_ON_PAGE])):
        plays = {}
        for title, evaluation in stages.items():
            plays[title] = _replay(drawer, evaluation.predictions[n]["messages"], target)
        shown.append((str(games[n]["id"]), target, plays))
    return scene_page(shown, art)
