"""The toy CoDraw games. Their scripted Teller often leaves a size or a direction out, and its Drawer then guesses."""

import random
from typing import Any

import numpy as np

from common.codraw.scenes import DEPTH, FLIP, NAMES, PIECES, format_scene

_CAST = [NAMES.index(name) for name in ("sun", "cloud", "tent", "slide", "bear", "cat", "dog", "owl")]
_SIZES = [("big", "large"), ("medium", "midsize"), ("small", "tiny")]
_COLUMNS, _ROWS = ["left", "middle", "right"], [("top", "upper"), ("bottom", "lower")]
_OPENINGS = ["", "", "there is a", "add a", "now a"]


def _game(rng: random.Random, number: int) -> dict[str, Any]:
    target, canvas, dialog = np.zeros((PIECES, 6), int), np.zeros((PIECES, 6), int), []
    for piece in sorted(rng.sample(_CAST, rng.randint(2, 3))):
        column, row, depth, flip = (rng.randrange(n) for n in (3, 2, 3, 2))
        x, y, before = 83 + 167 * column, 100 + 200 * row, format_scene(canvas)
        target[piece] = 1, x + rng.randint(-30, 30), y + rng.randint(-30, 30), depth, flip, 0
        canvas[piece] = 1, x, y, 1, 0, 0
        size = facing = ""
        if rng.random() < 0.4:
            size, canvas[piece, DEPTH] = rng.choice(_SIZES[depth]), depth
        if rng.random() < 0.4:
            facing, canvas[piece, FLIP] = f"{rng.choice(['facing', 'looking'])} {['east', 'west'][flip]}", flip
        message = (
            f"{rng.choice(_OPENINGS)} {size} {NAMES[piece]} {facing} at {rng.choice(_ROWS[row])} {_COLUMNS[column]}"
        )
        dialog.append(
            {"msg_t": " ".join(message.split()), "msg_d": "ok", "abs_b": before, "abs_d": format_scene(canvas)}
        )
    return {"image_id": number, "abs_t": format_scene(target), "dialog": dialog}


def toy_games() -> dict[str, Any]:
    """The content of a file like CoDraw_1_0.json."""
    rng = random.Random(0)
    splits = ["train"] * 1200 + ["val"] * 100 + ["test"] * 100
    return {"count": len(splits), "data": {f"{split}_{n:05}": _game(rng, n) for n, split in enumerate(splits)}}
