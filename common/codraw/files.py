"""CoDraw's file of games, and files of scenes to describe."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from common.codraw.scenes import parse_scene
from common.data.reader import Reader
from common.data.records import Record, Row, as_records
from common.data.splits import Example, split_named
from common.data.text import space_out
from common.errors import InputError
from common.files import check_outputs, numbered_lines, parse_json

_parse = lru_cache(maxsize=4)(parse_scene)  # a round mostly starts from the canvas that the last one left


def _string(record: Any, name: str, where: str) -> str:
    if not isinstance(record, dict) or not isinstance(record.get(name), str):
        raise InputError(f'{where}: it needs "{name}", a string')
    return record[name]


def _scene(record: Any, name: str, where: str) -> np.ndarray:
    try:
        return _parse(_string(record, name, where))
    except ValueError as error:
        raise InputError(f'{where}: "{name}" is not a scene string ({error})') from error


def _round(record: Any, where: str) -> dict[str, Any]:
    text = _string(record, "msg_t", where)
    message = " ".join(space_out(text).split())
    check_outputs([message], where)
    return {
        "message": message,
        "before": _scene(record, "abs_b", where),
        "after": _scene(record, "abs_d", where),
        "peeked": record.get("peeked") is True,
        "text": text,
    }


class _GameReader(Reader):
    usual_columns: ClassVar = {"abs_t": ("abs_t",), "dialog": ("dialog",), "id": ("id",), "split": ("split",)}
    usual_files = r"\.json(\.gz)?$"
    input_field = "abs_t"
    output_field = "dialog"

    def unpack(self, document: Row, path: Path) -> list[Record] | None:
        """CoDraw's own file, in which a game's key starts with its split."""
        if "abs_t" in document or not isinstance(document.get("data"), dict):
            return None
        records: list[Record] = []
        for key, game in document["data"].items():
            record = Record(game | {"id": key}, f"{path}, game {key}", len(records) + 1)
            if split_named(key.partition("_")[0]):
                record.split = key.partition("_")[0]
            records.append(record)
        return records

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        """Scene strings, one on each line, perhaps among JSON objects."""
        if self.need_output:
            return None
        lines = numbered_lines(text)
        if all(line[0] == "{" for _, line in lines) or not all(re.match(r'\{|"?\d', line) for _, line in lines):
            return None
        rows = [(n, parse_json(line, path, n) if line[0] == "{" else {"abs_t": line.strip('"')}) for n, line in lines]
        return as_records(rows, path)

    def has_output(self, example: Example) -> bool:
        return True  # a held-out scene is played anew

    def convert(self, records: list[Record]) -> list[Record]:
        for record in records:
            record.values = self.example(record)
        return records

    def example(self, record: Record) -> Example:
        fields = {name: record.get(columns[0]) for name, columns in record.columns.items()}
        example = {"id": fields.get("id"), "target": _scene(fields, "abs_t", record.where)}
        if example["id"] is None:
            example["id"] = record.number
        if not self.need_output:
            return example

        dialog = fields.get("dialog", [])
        if not isinstance(dialog, list):
            raise InputError(f'{record.where}: it needs "dialog", a list')
        example["rounds"] = [_round(turn, f"{record.where}, round {n}") for n, turn in enumerate(dialog, 1)]
        if record.split:
            example["split"] = record.split
        return example


def games_in(content: Any, path: Path) -> list[Example]:
    """The games by key, each with its `id`, `target`, `rounds` and, if the key starts with one, its `split`."""
    reader = _GameReader(())
    records = reader.unpack(content, path)
    if records is None:
        raise InputError(f'{path}: it needs "data", the games by their keys')
    for record in records:
        record.columns = {name: [name] for name in ("id", "abs_t", "dialog")}
    return sorted(map(reader.example, records), key=lambda game: game["id"])


def read_games(path: Path, fields: tuple[str, ...] = ()) -> list[Example]:
    """The games of a file or folder, as `games_in` gives them."""
    official = sorted(path.glob("CoDraw_1_0.json*"))
    splits = _GameReader(fields).read_splits(official[0] if official else path)
    games = []
    for name, examples in splits.items():
        for game in examples:
            if list(splits) != ["train"] and split_named(game.get("split")) != name:
                game["split"] = name
            games.append(game)
    return sorted(games, key=lambda game: str(game["id"]))


def read_scenes(path: Path, fields: tuple[str, ...] = ()) -> list[Example]:
    """Targets without games: a file of games, of records with `abs_t`, or with a scene string on each line."""
    return _GameReader(fields, need_output=False).read_examples(path)


def scene_of(value: str | Row, where: str, fields: tuple[str, ...] = ()) -> np.ndarray:
    """The target of a scene string, or of a record."""
    if isinstance(value, dict):
        column = _GameReader(fields).given.get("abs_t", ["abs_t"])[0]
        value = Record(value, where, 1).get(column)
    return _scene({"abs_t": value}, "abs_t", where)
