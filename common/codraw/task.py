"""The CoDraw task: its agents, playing and scoring games, and its files."""

import hashlib
import unicodedata
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from common.cli import fill_in
from common.codraw.data import Batch, GameReader, Games, before_the_peek, canvases, scene_in, script, stack
from common.codraw.drawer import GAMES_AT_ONCE, Drawer, NearestDrawer
from common.codraw.page import games_page, load_clip_art
from common.codraw.scenes import PRESENT, X, Y, format_scene, scene_similarity, similarity_parts
from common.codraw.teller import Teller
from common.codraw.toy import toy_games
from common.data.batches import Columns, Example, stable_hash
from common.data.records import Record
from common.data.splits import hold_out
from common.data.text import choose_splitting, default_min_count, frequent_words, space_characters
from common.decoding import beam_search, sample
from common.errors import InputError, report_cut
from common.files import json_lines
from common.metrics.text_stats import text_stats
from common.models.generator import frozen
from common.padding import END, PAD
from common.report import Evaluation, Stages
from common.scoring import teacher_force
from common.task import Task

_TELLER_SIZES = ("width", "embed_width", "tag_width", "columns", "rows", "checklist")
_DRAWER_SIZES = ("drawer_width", "drawer_attention")
_OTHER_HALF = {"a": "b", "b": "a"}


def _mean_similarity(drawn: Tensor, games: Games) -> float:
    return scene_similarity(drawn, games.scenes).mean().item()


class CoDraw(Task):
    """Its `networks` are the Teller, the `supervised` Teller as it was before RL, `drawer_a` and `drawer_b`."""

    options: ClassVar = {"message_length": 50, "max_messages": 50, "max_length": 200, "fields": ()}
    halves: dict[str, list[Example]]  # "a" and "b": no agent learns from both
    monologues: Games  # the training games with a message before the peek, which the Teller imitates
    nearest: NearestDrawer | None = None

    def build(self, generator_class: Any) -> Teller:
        if self.args.message_length < 2:
            raise InputError("--message-length must be 2 or more: a word, and the message's end")
        if self.args.eval_beam_size > 1:
            raise InputError("load: a Teller has no option beam_size, as it decodes greedily")
        architecture = self.description["architecture"]
        sizes = {name: architecture[name] for name in _TELLER_SIZES}
        words = self.description["words"]["teller"]
        teller_class = generator_class or Teller
        return teller_class(words, self.args.dropout, self.args.message_length, **sizes)

    def add_agents(self) -> None:
        """The partner is the Drawer of the Teller's own half, and gives the rewards. The judge gives the scores."""
        self.art = load_clip_art(self.args.clip_art)
        self.supervised = self.helper("supervised", self.build(type(self.model)))

        sizes = self.description["architecture"]
        self.drawers = {}
        for name in ("drawer_a", "drawer_b"):
            words = self.description["words"][name]
            drawer = Drawer(words, sizes["drawer_width"], sizes["drawer_attention"], self.args.drawer_dropout)
            self.drawers[name] = self.helper(name, drawer)
        self.networks |= {"supervised": self.supervised} | self.drawers

        half = sizes["half"]
        self.partner = self.drawers[f"drawer_{half}"]
        self.judge = self.drawers[f"drawer_{_OTHER_HALF[half]}"]

    def _tell(self, games: Games, temperature: float | None = None) -> Columns:
        """Each game's `messages`, greedy or sampled, with their `tokens` and the supervised Teller's `log_prob`."""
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

            memory = supervised.encode(batch.inputs, batch.most_pieces)
            log_prob = teacher_force(supervised, memory, tokens).log_prob()
            return {
                "messages": dialogues,
                "log_prob": log_prob.sum((1, 2)),
                "tokens": tokens[:, 0],
            }

        with frozen(self.model):
            return games.measure(GAMES_AT_ONCE, tell)

    def drawer_quality(self, drawer: Any, games: Games) -> float:
        """How well it draws from the human scripts."""
        scripts = list(map(script, games.examples))
        return _mean_similarity(drawer.draw(scripts), games)

    def _play(self, games: Games, temperature: float | None = None) -> tuple[Columns, dict[str, float]]:
        """The Teller's `similarity` with the judge, and its `similarity_own` with the partner."""
        told = self._tell(games, temperature)
        dialogues = told["messages"]
        drawn = self.judge.draw(dialogues)
        drawn_by_partner = self.partner.draw(dialogues)
        each = {
            "text": list(map("\n".join, dialogues)),
            "messages": dialogues,
            "canvas": list(map(format_scene, drawn)),
            "similarity": scene_similarity(drawn, games.scenes).tolist(),
            "similarity_own": scene_similarity(drawn_by_partner, games.scenes).tolist(),
        }

        token_count = sum(len(row) - row.count(PAD) for row in told["tokens"])
        nll = -torch.tensor(told["log_prob"]).double().sum() / token_count
        scores = similarity_parts(drawn, games.scenes)
        scores["perplexity"] = nll.exp().item()
        scores["messages"] = fmean(map(len, dialogues))
        scores |= text_stats(list(chain(*dialogues)) or [""])  # a Teller with NaN weights says nothing
        scores["truncated"] = fmean(END not in row for row in told["tokens"])
        return each, scores

    def evaluate(self, name: str, beam_size: int = 0) -> Evaluation:
        games = self.held_out[name]
        each, scores = self._play(games)
        sampled, its_scores = self._play(games, self.args.temperature)
        scores["sampled_similarity"] = fmean(sampled["similarity"])
        scores["sampled_similarity_own"] = fmean(sampled["similarity_own"])
        scores["sampled_perplexity"] = its_scores["perplexity"]
        return self.evaluation(games, each, scores, similarity="greedy, crosstalk")

    def evaluate_all(self, beam_size: int = 0) -> dict[str, Evaluation]:
        evaluations = super().evaluate_all()
        for name, games in self.held_out.items():
            if self.nearest:
                self._add_nearest(self.nearest, games, evaluations[name])
            evaluations[name].scores |= self.yardsticks(games)
        return evaluations

    def _add_nearest(self, nearest: NearestDrawer, games: Games, evaluation: Evaluation) -> None:
        """Add what the nearest-neighbour Drawer makes of the Teller's messages, and of the human scripts."""
        drawn = nearest.draw([row["messages"] for row in evaluation.predictions])
        similarities = scene_similarity(drawn, games.scenes).tolist()
        for row, similarity in zip(evaluation.predictions, similarities, strict=True):
            row["similarity_nearest"] = similarity
        evaluation.scores |= {
            "similarity_nearest": fmean(similarities),
            "position_error_nearest": similarity_parts(drawn, games.scenes)["position_error"],
            "drawer_nearest": self.drawer_quality(nearest, games),
        }

    def yardsticks(self, games: Games) -> dict[str, float]:
        """What no Teller changes: the Drawers' scores on the human scripts, and the people's own."""
        scores = {}
        for name, drawer in self.drawers.items():
            scores[name] = self.drawer_quality(drawer, games)
        unaided = map(before_the_peek, games.examples)
        for name, played in {"human": games.examples, "human_before_peek": unaided}.items():
            drawn = stack(canvases(game)[-1] for game in played)
            scores[name] = _mean_similarity(drawn, games)

        # A perfect list of pieces, each at its mean position in training.
        totals = self.train.scenes.sum(0)  # [58, 6]
        means = totals / totals[:, PRESENT, None].clamp(min=1)
        drawn = games.scenes.clone()
        drawn[..., [X, Y]] = means[:, [X, Y]]  # those of absent pieces do not count
        scores["no_positions"] = _mean_similarity(drawn, games)
        return scores

    def shown(self, example: Example) -> tuple[str, str]:
        return "", "\n".join(script(example))

    def closing_files(self, stages: Stages) -> dict[str, str]:
        plays = {
            "Before RL": stages["before_rl"]["test"].predictions,
            "After RL": stages["after_rl"]["test"].predictions,
        }
        games = self.held_out["test"].examples
        return {"games.html": games_page(games, plays, self.judge, self.art)}

    def texts_for(self, inputs: list[Any]) -> list[str]:
        """Each input is a scene string, or a record with one in `abs_t`. Its text has a message on each line."""
        [column] = GameReader(self.args.fields).given.get("abs_t", ["abs_t"])
        games = []
        for n, scene in enumerate(inputs):
            if isinstance(scene, dict):
                scene = Record(scene, "", n).get(column)
            target = scene_in({"abs_t": scene}, "abs_t", f"inputs[{n}]")
            games.append({"target": target, "rounds": []})
        told = self._tell(Games(self, games))
        return list(map("\n".join, told["messages"]))

    def predicted_files(self) -> dict[str, str]:
        """Every scene's description, and what the judge draws from the first few."""
        self.add_agents()
        reader = GameReader(self.args.fields, need_output=False)
        games = Games(self, reader.read_examples(self.args.predict))
        each, _ = self._play(games)
        predictions = self.evaluation(games, each, {}).predictions
        page = games_page(games.examples, {"Teller": predictions}, self.judge, self.art)
        return {"predictions.jsonl": json_lines(predictions), "games.html": page}


TASK = CoDraw


def _key(game: Example) -> str:
    return str(game["id"])


def _spaced(text: str, rules: int, characters: bool) -> str:
    """With one space between its words."""
    return " ".join(space_characters(text, rules, characters).split())


def _fingerprint(games: list[Example]) -> str:
    """Messages are split by the first rules, so that it does not depend on those of the run."""
    digest = hashlib.sha256()
    for game in games:
        said = []
        scenes = [game["target"]]
        for turn in game["rounds"]:
            message = _spaced(turn["message"], rules=1, characters=True)
            said.append((message, turn["peeked"]))
            scenes += [turn["before"], turn["after"]]
        digest.update(repr((game["id"], said)).encode())
        digest.update(np.stack(scenes).data)
    return digest.hexdigest()


def _messages(games: Iterable[Example]) -> list[list[str]]:
    """The words of each."""
    return [message.split() for game in games for message in script(game)]


def load_games(run: Any, generator_class: Any = None) -> CoDraw:
    """Load what the flags name, print what was found, and build the agents."""
    args = run.args
    has_teller = run.init and "generator" in run.init.states
    if run.init:
        saved = run.init.model["architecture"]
        names = saved if has_teller else _DRAWER_SIZES
        run.inherit({name: saved[name] for name in names})

    # Read the games. They go in the order of their keys.
    if args.data:
        path = next(Path(args.data).glob("CoDraw_1_0.json*"), args.data)
        found = GameReader(args.fields).read_splits(path)
    else:
        print("No --data: training on a generated toy task")
        found = toy_games()
    for games in found.values():
        games.sort(key=_key)
    all_games = sorted(chain(*found.values()), key=_key)
    fingerprint = _fingerprint(all_games)
    splits, record = hold_out(found, lambda game: game["target"].tobytes().hex(), run)
    train = splits["train"]

    # One rule splits all messages into words.
    splitting = run.earlier.get("splitting") or choose_splitting(chain(*map(script, train)))
    for game in all_games:
        for turn in game["rounds"]:
            text = unicodedata.normalize("NFC", turn["message"])
            turn["message"] = _spaced(text, **splitting)

    # Each half has its own Drawer and vocabulary. The Teller learns from the games of one.
    middle = len(train) // 2
    halves = {"a": train[:middle], "b": train[middle:]}
    own_games = halves[args.half]
    messages = {half: _messages(halves[half]) for half in halves}
    told = _messages(map(before_the_peek, own_games))
    if not (told and all(messages.values())):
        raise InputError("--data: each half of the training games needs messages, and the Teller's some before a peek")
    fill_in(args, min_count=default_min_count(len(messages[args.half]), most=5))
    words = {f"drawer_{half}": frequent_words(messages[half], 1) for half in halves}
    words |= run.earlier.get("words", {})
    if not (has_teller or run.resumed):
        words["teller"] = ["\n", *frequent_words(told, args.min_count)]

    # Build the agents.
    names = "half", "min_count", *_TELLER_SIZES, *_DRAWER_SIZES
    description = {
        "task": "codraw",
        "words": words,
        "architecture": {name: getattr(args, name) for name in names},
        "splitting": splitting,
    }
    task = CoDraw(args, description | record, run.init, run.device, generator_class)
    task.add_agents()
    if args.nearest_drawer:
        task.nearest = NearestDrawer(halves[_OTHER_HALF[args.half]])

    # Give them the games.
    splits["train"] = own_games
    task.add_data(run, splits, lambda _, games: Games(task, games))
    task.halves = halves
    task.fingerprint = fingerprint
    spoken = [game for game in own_games if script(before_the_peek(game))]
    task.monologues = Games(task, spoken)
    print(f"The Teller imitates {len(spoken):,} of its {len(own_games):,} games: those with a message before the peek")
    lengths = [len(message) + 1 for message in told]  # with the message's end
    report_cut("train messages", lengths, args.message_length)
    report_cut("train games", task.monologues.lengths, args.max_length)
    return task
