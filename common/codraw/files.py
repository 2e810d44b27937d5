"""CoDraw's file of games, and files of scenes to describe."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from common.codraw.scenes import parse_scene
from common.data.splits import SPLIT_NAMES, Example
from common.data.text import space_out
from common.errors import InputError
from common.files import check_outputs, numbered_lines, parse_json, read_text

_parse = lru_cache(maxsize=4)(parse_scene)  # a round mostly starts from the canvas that the last one left


def _field(record: Any, name: str, kind: type, where: str) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(name), kind):
        raise InputError(f'{where}: it needs "{name}", a {"string" if kind is str else kind.__name__}')
    return record[name]


def _scene(record: Any, name: str, where: str) -> np.ndarray:
    try:
        return _parse(_field(record, name, str, where))
    except ValueError as error:
        raise InputError(f'{where}: "{name}" is not a scene string ({error})') from error


def _round(record: Any, where: str) -> dict[str, Any]:
    message = " ".join(space_out(_field(record, "msg_t", str, where)).split())
    check_outputs([message], where)
    before, after = _scene(record, "abs_b", where), _scene(record, "abs_d", where)
    return {"message": message, "before": before, "after": after, "peeked": record.get("peeked") is True}


def games_in(content: Any, path: Path) -> list[Example]:
    """The games by key, each with its `id`, `target`, `rounds` and, if the key starts with one, its `split`."""
    games = []
    for key, record in sorted(_field(content, "data", dict, str(path)).items()):
        where, split = f"{path}, game {key}", key.partition("_")[0]
        rounds = [_round(r, f"{where}, round {n}") for n, r in enumerate(_field(record, "dialog", list, where), 1)]
        games.append({"id": key, "target": _scene(record, "abs_t", where), "rounds": rounds})
        if split.lower() in SPLIT_NAMES:
            games[-1]["split"] = split
    return games


def read_games(path: Path, fields: tuple[str, ...] = ()) -> list[Example]:
    if path.is_dir():
        found = sorted(path.glob("CoDraw_1_0.json*")) or sorted([*path.glob("*.json"), *path.glob("*.json.gz")])
        if not found or (len(found) > 1 and not found[0].name.startswith("CoDraw_1_0")):
            raise InputError(f"--data {path}: the folder has no CoDraw_1_0.json. Name the file of games")
        path = found[0]
    elif not path.exists():
        raise InputError(f"--data {path}: no such file or folder")
    return games_in(parse_json(read_text(path), path), path)


def read_scenes(path: Path, fields: tuple[str, ...] = ()) -> list[Example]:
    """Targets without games: a file of games, or on each line a scene string or {"id": ..., "abs_t": ...}."""
    if not path.is_file():
        raise InputError(f"--predict {path}: no such file")
    text = read_text(path)
    lines = numbered_lines(text)
    first = lines[0][1] if lines else ""
    if first.startswith("{") and not (first.endswith("}") and "abs_t" in parse_json(first, path, lines[0][0])):
        games = _field(parse_json(text, path), "data", dict, str(path))
        scenes = [{"id": key, "target": _scene(game, "abs_t", f"{path}, game {key}")} for key, game in games.items()]
    else:
        records = {n: parse_json(line, path, n) if line[0] == "{" else {"abs_t": line.strip('"')} for n, line in lines}
        scenes = [{"id": r.get("id", n), "target": _scene(r, "abs_t", f"{path}, line {n}")} for n, r in records.items()]
    if not scenes:
        raise InputError(f"--predict {path}: it holds no scenes")
    return scenes
