"""Generated CoDraw games. Their Teller often leaves out a piece's size or direction, which RL can learn to add."""

import random

import numpy as np

from common.codraw.scenes import DEPTH, FLIP, NAMES, PIECES
from common.data.batches import Example
from common.data.splits import Splits

_PIECE_NAMES = "sun", "cloud", "tent", "slide", "bear", "cat", "dog", "owl"
_SIZES = [("big", "large"), ("medium", "midsize"), ("small", "tiny")]
_DIRECTIONS = ["east", "west"]
_COLUMNS = ["left", "middle", "right"]
_ROWS = [("top", "upper"), ("bottom", "lower")]
_OPENINGS = ["", "", "there is a", "add a", "now a"]
_DETAIL_CHANCE = 0.4  # the probability that a message gives the piece's size, and likewise its direction


def _round(rng: random.Random, piece: int, target: np.ndarray, canvas: np.ndarray) -> Example:
    """Add the piece to `target`, write a message about it, and draw on `canvas` what the message says."""
    column = rng.randrange(len(_COLUMNS))
    row = rng.randrange(len(_ROWS))
    depth = rng.randrange(len(_SIZES))
    flip = rng.randrange(len(_DIRECTIONS))
    x = 83 + 167 * column
    y = 100 + 200 * row
    true_x = x + rng.randint(-30, 30)
    true_y = y + rng.randint(-30, 30)
    target[piece] = 1, true_x, true_y, depth, flip, 0

    # The Drawer takes the middle of the cell. Unless it is told, it guesses a medium piece that faces east.
    before = canvas.copy()
    canvas[piece] = 1, x, y, 1, 0, 0
    words = [NAMES[piece]]
    if rng.random() < _DETAIL_CHANCE:
        words.insert(0, rng.choice(_SIZES[depth]))
        canvas[piece, DEPTH] = depth
    if rng.random() < _DETAIL_CHANCE:
        words += [rng.choice(["facing", "looking"]), _DIRECTIONS[flip]]
        canvas[piece, FLIP] = flip
    opening = rng.choice(_OPENINGS)
    place = f"at {rng.choice(_ROWS[row])} {_COLUMNS[column]}"
    message = " ".join([opening, *words, place]).strip()
    return {
        "message": message,
        "before": before,
        "after": canvas.copy(),
        "peeked": False,
    }


def _game(rng: random.Random, name: str) -> Example:
    target, canvas = np.zeros((2, PIECES, 6), np.int16)
    names = rng.sample(_PIECE_NAMES, rng.randint(2, 3))
    pieces = sorted(map(NAMES.index, names))
    rounds = [_round(rng, piece, target, canvas) for piece in pieces]
    return {"id": name, "target": target, "rounds": rounds}


def toy_games() -> Splits:
    rng = random.Random(0)
    return {
        "train": [_game(rng, f"train_{number:05}") for number in range(1200)],
        "valid": [_game(rng, f"val_{number:05}") for number in range(1200, 1300)],
        "test": [_game(rng, f"test_{number:05}") for number in range(1300, 1400)],
    }
