"""CoDraw's files, and from their games to what the Drawers and the Teller learn from.

A game has an `id`, a `target` scene and `rounds`. A round has a `message`, and the canvas `before` and `after` it.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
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
from common.errors import InputError
from common.files import numbered_lines, parse_json
from common.padding import END, FIRST_WORD, UNKNOWN, pad_groups, send

BREAK = FIRST_WORD  # ends a message: every Teller's first word is a line break. END ends the dialogue
IGNORED = -100  # the label that `cross_entropy` leaves out
_SCENE_START = re.compile(r'"?\d')
_EMPTY = parse_scene("")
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


def _round(record: Any, where: str) -> Example:
    message = _string(record, "msg_t", where)
    check_outputs([message], where)
    return {
        "message": message,
        "before": scene_in(record, "abs_b", where),
        "after": scene_in(record, "abs_d", where),
        "peeked": record.get("peeked") is True,
    }


class GameReader(Reader):
    usual_columns: ClassVar = {
        "abs_t": ("abs_t",),
        "dialog": ("dialog",),
        "id": ("id",),
        "split": ("split",),
    }
    usual_files = r"\.json(\.gz)?$"
    input_field = "abs_t"
    output_field = "dialog"

    def unpack(self, document: Row, path: Path) -> list[Record] | None:
        """CoDraw's own file, in which a game's key starts with its split."""
        if "abs_t" in document or not isinstance(document.get("data"), dict):
            return None
        records = []
        for number, (key, game) in enumerate(document["data"].items(), 1):
            split = split_named(key.partition("_")[0])
            records.append(Record(game | {"id": key}, f"{path}, game {key}", number, split))
        return records

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        """Scene strings, one on each line, perhaps among JSON objects."""
        if self.need_output:
            return None
        lines = numbered_lines(text)
        others = [line for _, line in lines if line[0] != "{"]
        if not others or not all(map(_SCENE_START.match, others)):
            return None

        rows = []
        for number, line in lines:
            row = {"abs_t": line.strip('"')}
            if line[0] == "{":
                row = parse_json(line, path, number)
            rows.append((number, row))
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
    rounds = takewhile(lambda turn: not turn["peeked"], game["rounds"])
    return game | {"rounds": list(rounds)}


def canvases(game: Example) -> list[np.ndarray]:
    """The people's canvas before each message, and at the end."""
    seen = []
    canvas = _EMPTY
    for turn in game["rounds"]:
        if turn["message"]:
            seen.append(canvas)
        canvas = turn["after"]
    return [*seen, canvas]


class Rounds(batches.Split):
    """A Drawer's examples: every round with a message."""

    def __init__(self, games: list[Example], drawer: Any) -> None:
        self.examples = [turn for game in games for turn in game["rounds"] if turn["message"]]
        self._drawer = drawer

    def batch(self, index: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The messages [B, S], the canvases before them, and scenes of only the pieces that they added."""
        rounds = [self.examples[i] for i in index]
        words = self._drawer.word_ids([turn["message"] for turn in rounds])
        before = send(stack(turn["before"] for turn in rounds), words.device)
        after = send(stack(turn["after"] for turn in rounds), words.device)
        added = after * (1 - before[..., PRESENT, None])
        return words, before, added


@dataclass
class Batch(batches.Batch):
    """Its `inputs` are the scenes [B, 58, 6], and its `targets` the human monologues [B, 1, T]."""

    most_pieces: int  # in any of the scenes
    rarity: Tensor  # [B, 1, T]: 1 / (1 + how often the word occurs in training), and 0 for what is no word
    undrawn: Tensor  # [B, messages + 1, 58]: before each message, 1 or 0 for the target's pieces, and else IGNORED
    teller: Any

    def texts(self, tokens: Tensor) -> list[str]:
        _, _, dialogues = self.teller.as_messages(tokens, tokens.shape[2])
        return list(map("\n".join, dialogues))

    def input_text(self, example: Example) -> str:
        return "\n".join(describe_scene(example["target"]))


class Games(batches.Split):
    """The Teller's examples. A monologue is a game's messages up to the peek, as one sequence of ids."""

    def __init__(self, task: Any, games: list[Example]) -> None:
        self.examples = games
        self._task = task
        self.scenes = stack(game["target"] for game in games)  # [N, 58, 6]
        self.lengths = []  # of the monologues, before --max-length cuts them
        self.refs = []
        self._undrawn = []

        ids = {word: i for i, word in enumerate(task.model.vocabulary.words, FIRST_WORD)}
        for game in map(before_the_peek, games):
            tokens = []
            for message in script(game):
                words = message.split()[: task.args.message_length - 1]
                tokens += [ids.get(word, UNKNOWN) for word in words]
                tokens.append(BREAK)
            tokens.append(END)
            self.lengths.append(len(tokens))
            self.refs.append([tokens[: task.args.max_length]])

            drawn = np.stack(canvases(game))[..., PRESENT]  # [messages + 1, 58]
            labels = np.where(game["target"][:, PRESENT], 1 - drawn, IGNORED)
            self._undrawn.append(torch.from_numpy(labels))

        every_token = [token for [tokens] in self.refs for token in tokens]
        counts = torch.tensor(every_token).bincount()
        self._rarity = 1 / (1 + counts)
        self._rarity[: BREAK + 1] = 0

    def batch(self, index: list[int]) -> Batch:
        device = self._task.device
        scenes = self.scenes[index]
        piece_counts = scenes[..., PRESENT].sum(1)
        tokens = pad_groups([self.refs[i] for i in index])
        labels = [self._undrawn[i] for i in index]
        undrawn = pad_sequence(labels, batch_first=True, padding_value=IGNORED)
        undrawn = undrawn[:, : tokens.shape[2]]  # --max-length may have cut messages off
        return Batch(
            examples=[self.examples[i] for i in index],
            inputs=send(scenes, device),
            targets=send(tokens, device),
            most_pieces=max(1, int(piece_counts.max())),
            rarity=send(self._rarity[tokens], device),
            undrawn=send(undrawn.long(), device),
            teller=self._task.model,
        )
