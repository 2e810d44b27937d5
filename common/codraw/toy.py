"""The toy CoDraw games. Their scripted Teller often leaves a size or a direction out, and its Drawer then guesses."""

import random
from typing import Any

import numpy as np

from common.codraw.scenes import DEPTH, FLIP, NAMES, PIECES, format_scene

_CAST = [NAMES.index(name) for name in ("sun", "cloud", "tent", "slide", "bear", "cat", "dog", "owl")]
_SIZES = [("big", "large"), ("medium", "midsize"), ("small", "tiny")]
_DIRECTIONS = ["east", "west"]
_COLUMNS = ["left", "middle", "right"]
_ROWS = [("top", "upper"), ("bottom", "lower")]
_OPENINGS = ["", "", "there is a", "add a", "now a"]
_DETAIL_CHANCE = 0.4  # that the Teller mentions a piece's size, and likewise its direction


def _round(rng: random.Random, piece: int, target: np.ndarray, canvas: np.ndarray) -> dict[str, str]:
    """Put the piece into the target, tell of it, and put what was told onto the canvas."""
    column = rng.randrange(len(_COLUMNS))
    row = rng.randrange(len(_ROWS))
    depth = rng.randrange(len(_SIZES))
    flip = rng.randrange(len(_DIRECTIONS))
    x = 83 + 167 * column
    y = 100 + 200 * row
    target[piece] = 1, x + rng.randint(-30, 30), y + rng.randint(-30, 30), depth, flip, 0

    # The Drawer takes the middle of the cell. Unless it is told, it guesses a medium piece that faces east.
    before = format_scene(canvas)
    canvas[piece] = 1, x, y, 1, 0, 0
    words = [NAMES[piece]]
    if rng.random() < _DETAIL_CHANCE:
        words.insert(0, rng.choice(_SIZES[depth]))
        canvas[piece, DEPTH] = depth
    if rng.random() < _DETAIL_CHANCE:
        words += [rng.choice(["facing", "looking"]), _DIRECTIONS[flip]]
        canvas[piece, FLIP] = flip
    words = [rng.choice(_OPENINGS), *words, "at", rng.choice(_ROWS[row]), _COLUMNS[column]]
    message = " ".join(words).strip()
    return {"msg_t": message, "msg_d": "ok", "abs_b": before, "abs_d": format_scene(canvas)}


def _game(rng: random.Random, number: int) -> dict[str, Any]:
    target = np.zeros((PIECES, 6), int)
    canvas = np.zeros((PIECES, 6), int)
    pieces = sorted(rng.sample(_CAST, rng.randint(2, 3)))
    dialog = [_round(rng, piece, target, canvas) for piece in pieces]
    return {"image_id": number, "abs_t": format_scene(target), "dialog": dialog}


def toy_games() -> dict[str, Any]:
    """The content of a file like CoDraw_1_0.json."""
    rng = random.Random(0)
    games: dict[str, Any] = {}
    for split, size in {"train": 1200, "val": 100, "test": 100}.items():
        for _ in range(size):
            number = len(games)
            games[f"{split}_{number:05}"] = _game(rng, number)
    return {"count": len(games), "data": games}
