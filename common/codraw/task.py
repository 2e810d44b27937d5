"""The CoDraw task: its agents, playing and scoring games, and its files."""

import hashlib
import math
import unicodedata
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from common.cli import fill_in
from common.codraw.data import Batch, GameReader, Games, before_the_peek, canvases, scene_in, script, stack
from common.codraw.drawer import Drawer, NearestDrawer
from common.codraw.page import games_page, load_clip_art
from common.codraw.scenes import PRESENT, X, Y, format_scene, scene_similarity, similarity_parts
from common.codraw.teller import Teller
from common.codraw.toy import toy_games
from common.data.batches import Columns, Example, stable_hash
from common.data.records import Record
from common.data.splits import hold_out
from common.data.text import choose_splitting, default_min_count, frequent_words, space_characters
from common.decoding import beam_search, sample
from common.errors import InputError
from common.files import json_lines
from common.metrics.habits import habits
from common.models.generator import frozen
from common.padding import END, PAD
from common.report import Evaluation, Stages
from common.scoring import teacher_force
from common.task import Task

_TELLER_SIZES = ("width", "embed_width", "tag_width", "columns", "rows", "checklist")
_DRAWER_SIZES = ("drawer_width", "drawer_attention")
_GAMES_AT_ONCE = 128


def _targets(games: Games) -> Tensor:
    return stack(game["target"] for game in games.examples)


class CoDraw(Task):
    """Its `networks` are the Teller, the `supervised` Teller as it was before RL, `drawer_a` and `drawer_b`."""

    options: ClassVar = {"message_length": 50, "max_messages": 50, "max_length": 200, "fields": ()}
    halves: dict[str, list[Example]]  # "a" and "b": no agent learns from both
    nearest: NearestDrawer | None = None

    def build(self, generator_class: Any) -> Teller:
        if self.args.message_length < 2:
            raise InputError("--message-length must be 2 or more: a word, and the message's end")
        sizes = {name: self.description["architecture"][name] for name in _TELLER_SIZES}
        words = self.description["words"]["teller"]
        return (generator_class or Teller)(words, self.args.dropout, self.args.message_length, **sizes)

    def add_agents(self) -> None:
        """The partner is the Drawer of the Teller's own half, and gives the rewards. The judge gives the scores."""
        sizes = self.description["architecture"]
        self.art = load_clip_art(self.args.clip_art)
        self.supervised = self.networks["supervised"] = self.helper("supervised", self.build(type(self.model)))
        self.drawers = {}
        for name in ("drawer_a", "drawer_b"):
            drawer = Drawer(self.description["words"][name], *map(sizes.get, _DRAWER_SIZES), self.args.drawer_dropout)
            self.drawers[name] = self.networks[name] = self.helper(name, drawer)
        self.partner, self.judge = self.drawers.values() if sizes["half"] == "a" else reversed(self.drawers.values())

    def _tell(self, games: Games, temperature: float | None = None) -> Columns:
        """Each game's `messages`: greedy, or else sampled. With the agents, also how likely a person finds them."""
        args = self.args
        supervised: Any = self.networks.get("supervised", self.model)

        def tell(batch: Batch) -> dict[str, Any]:
            memory = self.model.encode(batch.inputs, batch.most_pieces)
            if temperature:  # every evaluation draws the same random numbers
                torch.manual_seed(stable_hash(args.seed, "evaluation", batch.examples[0]["id"]))
                tokens = sample(self.model, memory, 1, args.max_length, temperature)
            else:
                tokens = beam_search(self.model, memory, 1, args.max_length)
            tokens, _, dialogues = self.model.as_messages(tokens, args.max_messages)
            log_prob = teacher_force(supervised, supervised.encode(batch.inputs, batch.most_pieces), tokens).log_prob()
            return {"messages": dialogues, "log_prob": log_prob.sum((1, 2)), "tokens": tokens[:, 0]}

        with frozen(self.model):
            return games.measure(_GAMES_AT_ONCE, tell)

    def drawer_quality(self, drawer: Any, games: Games) -> float:
        """How well it draws from the human scripts."""
        return scene_similarity(drawer.draw(list(map(script, games.examples))), _targets(games)).mean().item()

    def _play(self, games: Games, temperature: float | None = None) -> tuple[Columns, dict[str, float]]:
        """The Teller's `similarity` with the judge, and its `similarity_own` with the partner."""
        told = self._tell(games, temperature)
        dialogues = told["messages"]
        targets = _targets(games)
        drawn = self.judge.draw(dialogues)
        each = {
            "text": list(map("\n".join, dialogues)),
            "messages": dialogues,
            "canvas": list(map(format_scene, drawn)),
            "similarity": scene_similarity(drawn, targets).tolist(),
            "similarity_own": scene_similarity(self.partner.draw(dialogues), targets).tolist(),
        }
        token_count = sum(len(row) - row.count(PAD) for row in told["tokens"])
        return each, {
            **similarity_parts(drawn, targets),
            "perplexity": math.exp(-sum(told["log_prob"]) / token_count),
            "messages": fmean(map(len, dialogues)),
            **habits(list(chain(*dialogues))),
            "truncated": fmean(END not in row for row in told["tokens"]),
        }

    def evaluate(self, name: str, beam_size: int = 0) -> Evaluation:
        games = self.held_out[name]
        each, scores = self._play(games)
        sampled, its_scores = self._play(games, self.args.temperature)
        scores |= {f"sampled_{key}": fmean(sampled[key]) for key in ("similarity", "similarity_own")}
        scores["sampled_perplexity"] = its_scores["perplexity"]
        return self.evaluation(games, each, scores, similarity="greedy, crosstalk")

    def evaluate_all(self, beam_size: int = 0) -> dict[str, Evaluation]:
        """With what no Teller changes: the Drawers' scores on the human scripts, and the people's own."""
        evaluations = super().evaluate_all()
        train = _targets(self.train)
        usual_places = train[..., X : Y + 1].sum(0) / train[..., PRESENT, None].sum(0).clamp(min=1)  # [58, 2]
        for name, games in self.held_out.items():
            scores = evaluations[name].scores
            predictions = evaluations[name].predictions
            targets = _targets(games)
            drawers = self.drawers | {"drawer_nearest": self.nearest}
            scores |= {key: self.drawer_quality(drawer, games) for key, drawer in drawers.items() if drawer}

            drawn = {
                "human": stack(canvases(game)[-1] for game in games.examples),
                "human_before_peek": stack(canvases(before_the_peek(game))[-1] for game in games.examples),
                "no_positions": targets.clone(),  # a perfect list of pieces, each at its mean position in training
            }
            drawn["no_positions"][..., X : Y + 1] = usual_places * targets[..., PRESENT, None]
            if self.nearest:
                nearest = drawn["similarity_nearest"] = self.nearest.draw([row["messages"] for row in predictions])
                scores["position_error_nearest"] = similarity_parts(nearest, targets)["position_error"]
                for row, similarity in zip(predictions, scene_similarity(nearest, targets).tolist(), strict=True):
                    row["similarity_nearest"] = similarity
            scores |= {key: scene_similarity(scenes, targets).mean().item() for key, scenes in drawn.items()}
        return evaluations

    def shown(self, example: Example) -> tuple[str, str]:
        return "", "\n".join(script(example))

    def closing_files(self, stages: Stages) -> dict[str, str]:
        plays = {
            "Before RL": stages["before_rl"]["test"].predictions,
            "After RL": stages["after_rl"]["test"].predictions,
        }
        return {"games.html": games_page(self.held_out["test"].examples, plays, self.judge, self.art)}

    def texts_for(self, inputs: list[Any]) -> list[str]:
        """Each input is a scene string, or a record with one in `abs_t`. Its text has a message on each line."""
        [column] = GameReader(self.args.fields).given.get("abs_t", ["abs_t"])
        games = []
        for n, value in enumerate(inputs):
            scene = Record(value, "", n).get(column) if isinstance(value, dict) else value
            games.append({"target": scene_in({"abs_t": scene}, "abs_t", f"inputs[{n}]"), "rounds": []})
        return list(map("\n".join, self._tell(Games(self, games))["messages"]))

    def predicted_files(self) -> dict[str, str]:
        """Every scene's description, and what the judge draws from the first few."""
        self.add_agents()
        games = Games(self, GameReader(self.args.fields, need_output=False).read_examples(self.args.predict))
        predictions = self.evaluation(games, self._play(games)[0], {}).predictions
        page = games_page(games.examples, {"Teller": predictions}, self.judge, self.art)
        return {"predictions.jsonl": json_lines(predictions), "games.html": page}


TASK = CoDraw


def _tidy_messages(games: list[Example], splitting: dict[str, Any]) -> str:
    """Put one space between the words of every message. Returns the games' fingerprint."""
    digest = hashlib.sha256()
    for game in games:
        said = []
        scenes = [game["target"]]
        for turn in game["rounds"]:
            said.append((" ".join(space_characters(turn["message"], 1, True).split()), turn["peeked"]))
            scenes += [turn["before"], turn["after"]]
            turn["message"] = " ".join(
                space_characters(unicodedata.normalize("NFC", turn["message"]), **splitting).split()
            )
        digest.update(repr((game["id"], said)).encode() + np.stack(scenes).tobytes())
    return digest.hexdigest()


def load_games(run: Any, generator_class: Any = None) -> CoDraw:
    """Load what the flags name, print what was found, and build the agents."""
    args = run.args
    has_teller = run.init and "generator" in run.init.states
    if run.init:
        saved = run.init.model["architecture"]
        run.inherit(saved if has_teller else {name: saved[name] for name in _DRAWER_SIZES})
    if args.data:
        path = next(Path(args.data).glob("CoDraw_1_0.json*"), args.data)
        found = GameReader(args.fields).read_splits(path)
    else:
        print("No --data: training on a generated toy task")
        found = toy_games()
    for games in found.values():
        games.sort(key=lambda game: str(game["id"]))
    splits, record = hold_out(found, lambda game: game["target"].tobytes().hex(), run)
    splitting = run.earlier.get("splitting") or choose_splitting(chain(*map(script, splits["train"])))
    fingerprint = _tidy_messages(sorted(chain(*found.values()), key=lambda game: str(game["id"])), splitting)

    # Each half has its own Drawer and vocabulary. The Teller learns from the games of one.
    middle = len(splits["train"]) // 2
    halves = {"a": splits["train"][:middle], "b": splits["train"][middle:]}
    messages = {half: [message.split() for game in halves[half] for message in script(game)] for half in halves}
    told = [message.split() for game in halves[args.half] for message in script(before_the_peek(game))]
    if not (told and all(messages.values())):
        raise InputError("--data: each half of the training games needs messages, and the Teller's some before a peek")
    fill_in(args, min_count=default_min_count(len(messages[args.half]), most=5))
    words = dict(run.earlier.get("words") or {f"drawer_{half}": frequent_words(messages[half], 1) for half in halves})
    if not (has_teller or run.resumed):
        words["teller"] = ["\n", *frequent_words(told, args.min_count)]
    architecture = {name: getattr(args, name) for name in ("half", "min_count", *_TELLER_SIZES, *_DRAWER_SIZES)}
    description = {"task": "codraw", "words": words, "architecture": architecture, "splitting": splitting, **record}

    task = CoDraw(args, description, run.init, run.device, generator_class)
    task.add_agents()
    task.add_data(run, splits | {"train": halves[args.half]}, lambda _, games: Games(task, games))
    task.train.report()
    task.halves = halves
    task.fingerprint = fingerprint
    if args.nearest_drawer:
        task.nearest = NearestDrawer(halves["b" if args.half == "a" else "a"])
    return task
