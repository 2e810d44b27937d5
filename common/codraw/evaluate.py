"""The scores of a Teller and of a Drawer, by the similarity between what is drawn and the target scene."""

from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from common.codraw.data import Batch, CoDrawData, Games, before_the_peek, human_canvases, human_messages, stack
from common.codraw.drawer import GAMES_AT_ONCE, Drawer, NearestDrawer
from common.codraw.scenes import PRESENT, X, Y, format_scene, scene_similarity, similarity_parts
from common.codraw.teller import Teller
from common.data.batches import Columns, stable_hash
from common.decoding import beam_search, sample
from common.evaluation import Evaluation, make_evaluation
from common.metrics.text_stats import text_stats
from common.models.generator import frozen
from common.padding import END, PAD, Rows
from common.scoring import teacher_force


@dataclass
class Told:
    """What a Teller said in each game."""

    dialogues: list[list[str]]
    tokens: Rows
    log_probs: list[float]  # under the supervised Teller. Empty without one

    @property
    def texts(self) -> list[str]:
        return list(map("\n".join, self.dialogues))

    @property
    def perplexity(self) -> float:
        token_count = sum(len(row) - row.count(PAD) for row in self.tokens)
        nll = -torch.tensor(self.log_probs).double().sum() / token_count
        return nll.exp().item()


def tell(
    teller: Teller, games: Games, supervised: Teller | None = None, temperature: float | None = None, seed: int = 0
) -> Told:
    """Describe each game's scene: greedily, or with a `temperature` by sampling."""
    max_length = games.tokenizer.limits.max_length

    def tell_batch(batch: Batch) -> dict[str, list[list[str]] | Tensor]:
        memory = teller.encode(batch.inputs, batch.max_pieces)
        if temperature:  # every evaluation draws the same random numbers
            torch.manual_seed(stable_hash(seed, "evaluation", batch.examples[0]["id"]))
            tokens = sample(teller, memory, 1, max_length, temperature)
        else:
            tokens = beam_search(teller, memory, 1, max_length)
        tokens, _, dialogues = batch.tokenizer.split_messages(tokens)

        log_probs = torch.empty(0)
        if supervised:
            memory = supervised.encode(batch.inputs, batch.max_pieces)
            log_probs = teacher_force(supervised, memory, tokens).log_prob().sum((1, 2))
        return {"dialogues": dialogues, "tokens": tokens[:, 0], "log_probs": log_probs}

    with frozen(teller):
        return Told(**games.map_batches(tell_batch, GAMES_AT_ONCE, "Describing the scenes"))


def _similarities(drawn: Tensor, games: Games) -> list[float]:
    return scene_similarity(drawn, games.scenes).tolist()


def _mean_similarity(drawn: Tensor, games: Games) -> float:
    return scene_similarity(drawn, games.scenes).mean().item()


def text_columns(told: Told, games: Games) -> Columns:
    return {"id": [game["id"] for game in games.examples], "text": told.texts, "messages": told.dialogues}


def drawing_columns(by_partner: Tensor, by_judge: Tensor, games: Games) -> Columns:
    return {
        "canvas": list(map(format_scene, by_judge)),
        "similarity": _similarities(by_judge, games),
        "similarity_own": _similarities(by_partner, games),
    }


def evaluate_teller(
    teller: Teller, supervised: Teller, partner: Drawer, judge: Drawer, games: Games, temperature: float, seed: int
) -> Evaluation:
    """`similarity` is the greedy Teller's score with the judge, and `similarity_own` its score with the partner.

    The `sampled_` scores are for messages sampled at the `temperature`.
    """
    greedy = tell(teller, games, supervised)
    by_judge = judge.draw(greedy.dialogues)
    columns = text_columns(greedy, games) | drawing_columns(partner.draw(greedy.dialogues), by_judge, games)
    scores = similarity_parts(by_judge, games.scenes)
    scores["perplexity"] = greedy.perplexity
    scores["messages"] = fmean(map(len, greedy.dialogues))

    truncated = [END not in row for row in greedy.tokens]
    references = ["\n".join(human_messages(game)) for game in games.examples]
    evaluation = make_evaluation(columns, scores, truncated, [""] * len(games), references)
    evaluation.variants["similarity"] = "greedy, crosstalk"

    # The text statistics are of single messages, and not of whole games. A Teller with NaN weights has no messages.
    evaluation.scores |= text_stats(list(chain(*greedy.dialogues)) or [""])

    sampled = tell(teller, games, supervised, temperature, seed)
    evaluation.scores |= {
        "sampled_similarity": fmean(_similarities(judge.draw(sampled.dialogues), games)),
        "sampled_similarity_own": fmean(_similarities(partner.draw(sampled.dialogues), games)),
        "sampled_perplexity": sampled.perplexity,
    }
    return evaluation


def evaluate_drawer(drawer: Drawer | NearestDrawer, games: Games) -> Evaluation:
    """Its `similarity` when it draws from people's messages."""
    drawn = drawer.draw(list(map(human_messages, games.examples)))
    return Evaluation({"similarity": _mean_similarity(drawn, games)})


def with_nearest_drawer(evaluation: Evaluation, nearest: NearestDrawer, games: Games) -> Evaluation:
    """A copy of a Teller's evaluation, with the scores of what the nearest-neighbour Drawer draws from its messages."""
    drawn = nearest.draw([row["text"].split("\n") for row in evaluation.predictions])
    similarities = _similarities(drawn, games)
    predictions = []
    for row, similarity in zip(evaluation.predictions, similarities, strict=True):
        predictions.append(row | {"similarity_nearest": similarity})
    scores = {
        "similarity_nearest": fmean(similarities),
        "position_error_nearest": similarity_parts(drawn, games.scenes)["position_error"],
    }
    return replace(evaluation, scores=evaluation.scores | scores, predictions=predictions)


def reference_scores(data: CoDrawData, games: Games, nearest: NearestDrawer | None = None) -> dict[str, float]:
    """Scores to compare a Teller with, which do not depend on it."""
    scores = {}
    if nearest:
        scores["drawer_nearest"] = evaluate_drawer(nearest, games).scores["similarity"]
    for name, played in {"human": games.examples, "human_before_peek": map(before_the_peek, games.examples)}.items():
        drawn = stack(human_canvases(game)[-1] for game in played)
        scores[name] = _mean_similarity(drawn, games)

    # A drawing with every piece and attribute right, but with each piece at its mean position in the training scenes.
    if data.train:
        totals = data.train.scenes.sum(0)  # [58, 6]
        means = totals / totals[:, PRESENT, None].clamp(min=1)
        drawn = games.scenes.clone()
        drawn[..., [X, Y]] = means[:, [X, Y]]  # the positions of absent pieces do not count
        scores["no_positions"] = _mean_similarity(drawn, games)
    return scores
