"""CoDraw's files, and from their games to what the Drawers and the Teller learn from.

A game has an `id`, a `target` scene and `rounds`. A round has a `message`, and the canvas `before` and `after` it.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.codraw.scenes import PRESENT, describe_scene, parse_scene
from common.data import batches
from common.data.batches import Example
from common.data.reader import Reader
from common.data.records import Record, Row, as_records, check_outputs
from common.data.splits import split_named
from common.errors import InputError, report_cut
from common.files import numbered_lines, parse_json
from common.padding import END, FIRST_WORD, UNKNOWN, pad_rows, send

BREAK = FIRST_WORD  # ends a message: every Teller's first word is a line break. END ends the dialogue
IGNORED = -100  # the label that `cross_entropy` leaves out
_parse = lru_cache(maxsize=4)(parse_scene)  # a round mostly starts from the canvas that the last one left


def _string(record: Any, name: str, where: str) -> str:
    if not isinstance(record, dict) or not isinstance(record.get(name), str):
        raise InputError(f'{where}: it needs "{name}", a string')
    return record[name]


def scene_in(record: Any, name: str, where: str) -> np.ndarray:
    try:
        return _parse(_string(record, name, where))
    except ValueError as error:
        raise InputError(f'{where}: "{name}" is not a scene string ({error})') from error


def _round(record: Any, where: str) -> dict[str, Any]:
    check_outputs([_string(record, "msg_t", where)], where)
    canvases = {"before": scene_in(record, "abs_b", where), "after": scene_in(record, "abs_d", where)}
    return canvases | {"message": record["msg_t"], "peeked": record.get("peeked") is True}


class GameReader(Reader):
    usual_columns: ClassVar = {"abs_t": ("abs_t",), "dialog": ("dialog",), "id": ("id",), "split": ("split",)}
    usual_files = r"\.json(\.gz)?$"
    input_field = "abs_t"
    output_field = "dialog"

    def unpack(self, document: Row, path: Path) -> list[Record] | None:
        """CoDraw's own file, in which a game's key starts with its split."""
        if "abs_t" in document or not isinstance(document.get("data"), dict):
            return None
        games = enumerate(document["data"].items(), 1)
        return [
            Record(game | {"id": key}, f"{path}, game {key}", n, split_named(key.partition("_")[0]))
            for n, (key, game) in games
        ]

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        """Scene strings, one on each line, perhaps among JSON objects."""
        lines = [] if self.need_output else numbered_lines(text)
        if all(line[0] == "{" for _, line in lines) or not all(re.match(r'\{|"?\d', line) for _, line in lines):
            return None
        rows = [(n, parse_json(line, path, n) if line[0] == "{" else {"abs_t": line.strip('"')}) for n, line in lines]
        return as_records(rows, path, numbered=True)

    def has_output(self, example: Example) -> bool:
        return True  # a held-out scene is played anew

    def convert(self, records: list[Record]) -> list[Record]:
        for record in records:
            fields = {name: record.get(columns[0]) for name, columns in record.columns.items()}
            dialog = fields.get("dialog", []) if self.need_output else []
            if not isinstance(dialog, list):
                raise InputError(f'{record.where}: it needs "dialog", a list')
            record.values = {
                "id": record.number if fields.get("id") is None else fields["id"],
                "target": scene_in(fields, "abs_t", record.where),
                "rounds": [_round(turn, f"{record.where}, round {n}") for n, turn in enumerate(dialog, 1)],
            }
        return records


def stack(scenes: Any) -> Tensor:
    return torch.from_numpy(np.stack(list(scenes))).float()


def script(game: Example) -> list[str]:
    """All that the human Teller said, also after its peek at the canvas."""
    return [turn["message"] for turn in game["rounds"] if turn["message"]]


def before_the_peek(game: Example) -> Example:
    """The game while the human Teller had not seen the canvas. Our Teller never sees it."""
    return game | {"rounds": list(takewhile(lambda turn: not turn["peeked"], game["rounds"]))}


def canvases(game: Example) -> list[np.ndarray]:
    """The people's canvas before each message, and at the end."""
    after = [parse_scene(""), *(turn["after"] for turn in game["rounds"])]
    return [after[n] for n, turn in enumerate(game["rounds"]) if turn["message"]] + after[-1:]


class Rounds(batches.Split):
    """A Drawer's examples: every round with a message."""

    def __init__(self, games: list[Example], drawer: Any) -> None:
        self.examples = [turn for game in games for turn in game["rounds"] if turn["message"]]
        self._drawer = drawer

    def batch(self, index: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The messages [B, S], the canvases before them, and scenes of only the pieces that they added."""
        rounds = [self.examples[i] for i in index]
        words = self._drawer.word_ids([turn["message"] for turn in rounds])
        before, after = (send(stack(turn[name] for turn in rounds), words.device) for name in ("before", "after"))
        return words, before, after * (1 - before[..., PRESENT, None])


@dataclass
class Batch(batches.Batch):
    """Its `inputs` are the scenes [B, 58, 6], and its `targets` the human monologues [B, 1, T]."""

    most_pieces: int  # in any of the scenes
    rarity: Tensor  # [B, 1, T]: 1 / (1 + how often the word occurs in training), and 0 for what is no word
    undrawn: Tensor  # [B, messages + 1, 58]: before each message, 1 or 0 for the target's pieces, and else IGNORED
    teller: Any

    def texts(self, tokens: Tensor) -> list[str]:
        return ["\n".join(messages) for messages in self.teller.as_messages(tokens, tokens.shape[2])[2]]

    def input_text(self, example: Example) -> str:
        return "\n".join(describe_scene(example["target"]))


class Games(batches.Split):
    """The Teller's examples. A monologue is a game's messages up to the peek, as one sequence of ids."""

    def __init__(self, task: Any, games: list[Example]) -> None:
        self.examples = games
        self._task = task
        ids = {word: i for i, word in enumerate(task.model.vocabulary.words, FIRST_WORD)}
        self._lines = []
        for game in games:
            messages = [message.split()[: task.args.message_length - 1] for message in script(before_the_peek(game))]
            self._lines.append([*(ids.get(word, UNKNOWN) for words in messages for word in (*words, "\n")), END])
        self.refs = [[line[: task.args.max_length]] for line in self._lines]
        self._rarity = 1 / (1 + torch.tensor(list(chain(*chain(*self.refs)))).bincount(minlength=BREAK + 1))
        self._rarity[: BREAK + 1] = 0

    def report(self) -> None:
        args = self._task.args
        messages = [message for game in self.examples for message in script(before_the_peek(game))]
        report_cut("train messages", [len(message.split()) + 1 for message in messages], args.message_length)
        report_cut("train games", list(map(len, self._lines)), args.max_length)

    def batch(self, index: list[int]) -> Batch:
        games = [self.examples[i] for i in index]
        scenes = stack(game["target"] for game in games)
        tokens = pad_rows([self.refs[i][0] for i in index])[:, None]
        undrawn = pad_sequence(
            [1 - stack(canvases(before_the_peek(game)))[..., PRESENT] for game in games], True, IGNORED
        )
        undrawn = undrawn.where(scenes[:, None, :, PRESENT] > 0, IGNORED)[:, : tokens.shape[2]].long()
        most_pieces = max(1, int(scenes[..., PRESENT].sum(1).max()))
        scenes, tokens, rarity, undrawn = (
            send(x, self._task.device) for x in (scenes, tokens, self._rarity[tokens], undrawn)
        )
        return Batch(games, scenes, tokens, most_pieces, rarity, undrawn, self._task.model)
