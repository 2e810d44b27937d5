"""Reads CoDraw's games, and files of scenes to describe.

A game has an `id`, a `target` scene and `rounds`. A round has the Teller's `message`, the Drawer's canvas `before` and
`after` it, and `peeked`, which is true if the human Teller looked at the canvas in that round.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np

from common.codraw.scenes import parse_scene
from common.data.batches import Example
from common.data.reader import Reader
from common.data.records import Record, Row, as_records, check_outputs
from common.data.splits import Splits, split_named
from common.errors import InputError
from common.files import numbered_lines, parse_json
from common.progress import progress

_SCENE_START = re.compile(r'"?\d')
_parse = lru_cache(maxsize=4)(parse_scene)  # a round usually starts from the canvas that the round before it left


def _string(record: object, name: str, where: str) -> str:
    if not isinstance(record, dict) or not isinstance(record.get(name), str):
        raise InputError(f'{where}: it needs "{name}", a string')
    return record[name]


def scene_in(record: object, name: str, where: str) -> np.ndarray:
    """The scene in the record's field of that name. `where` is the record's place, for an error message."""
    try:
        return _parse(_string(record, name, where))
    except ValueError as error:
        raise InputError(f'{where}: "{name}" is not a scene string ({error})') from error


def _round(record: Row, where: str) -> Example:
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

    def read_splits(self, path: str | Path) -> Splits:
        """CoDraw's folder holds other JSON files too, so only CoDraw_1_0.json is read from it."""
        return super().read_splits(next(Path(path).glob("CoDraw_1_0.json*"), path))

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
        """For --predict: a scene string on each line. Some of the lines may be JSON objects instead."""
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
        return True  # the Teller is scored by what is drawn, so a held-out game needs no messages

    def convert(self, records: list[Record]) -> list[Record]:
        for record in progress(records, "Reading the games"):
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
