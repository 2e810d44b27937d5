"""CoDraw's clip-art scenes. A scene is [58, 6]: for every piece the six fields below, all 0 if it is absent."""

import numpy as np
from torch import Tensor

from common import padding

PRESENT, X, Y, DEPTH, FLIP, SUBTYPE = range(6)
WIDTH, HEIGHT = 500, 400
POSES, EXPRESSIONS = 7, 5  # a child's subtype is pose * EXPRESSIONS + expression
SUBTYPES, DEPTHS = POSES * EXPRESSIONS, 3
BOY, GIRL = 18, 19
_TYPES = {
    "s": "helicopter,hot-air balloon,cloud,sun,lightning cloud,rain cloud,rocket,airplane",
    "p": "spring rider,slide,sandbox,grill,swing,tent,picnic table,pine tree,oak tree,apple tree",
    "hb0": "boy",
    "hb1": "girl",
    "a": "bear,cat,dog,duck,owl,snake",
    "c": "baseball cap,crown,chef hat,pirate hat,winter hat,propeller hat,witch hat,viking helmet,glasses,sunglasses",
    "e": "pie,pizza,hot dog,ketchup,mustard,hamburger,soda",
    "t": "baseball,bucket,beach ball,basketball,soccer ball,tennis ball,football,frisbee,bat,balloons,glove,shovel,"
    "racket,kite,campfire",
}
NAMES = [name for names in _TYPES.values() for name in names.split(",")]
PIECES = len(NAMES)
_PLACES = [(kind, n) for kind, names in enumerate(_TYPES.values()) for n in range(names.count(",") + 1)]
_BY_OBJECT = {  # (type, object) -> (piece, subtype)
    (kind, n + subtype): (piece, subtype)
    for piece, (kind, n) in enumerate(_PLACES)
    for subtype in range(SUBTYPES if piece in (BOY, GIRL) else 1)
}
_PALETTE, _FARTHEST = -10000, 30000


def parse_scene(text: str) -> np.ndarray:
    """A scene string as int16. If it is none, the ValueError says why."""
    scene, fields = np.zeros((PIECES, 6), np.int16), (text.strip().removesuffix(",") or "0").split(",")
    if len(fields) != 1 + 8 * int(fields[0]):
        raise ValueError(f"it announces {fields[0]} pieces of 8 fields, and has {len(fields) - 1} fields")
    for start in range(1, len(fields), 8):
        name, _, number, kind, left, top, depth, flip = fields[start : start + 8]
        x, y = float(left), float(top)
        if not (abs(x) < _FARTHEST and abs(y) < _FARTHEST):
            raise ValueError(f"{name} is at {left}, {top}, far off the canvas")
        if _PALETTE in (round(x), round(y)):
            continue
        piece, subtype = _BY_OBJECT.get((int(kind), int(number)), (-1, 0))
        if piece < 0 or not 0 <= int(depth) < DEPTHS or int(flip) not in (0, 1):
            raise ValueError(f"no piece has type {kind}, object {number}, depth {depth} and flip {flip}")
        if scene[piece, PRESENT]:
            raise ValueError(f"it has the {NAMES[piece]} twice")
        scene[piece] = 1, round(x), round(y), int(depth), int(flip), subtype
    return scene


def picture_name(piece: int, subtype: int) -> str:
    kind, number = _PLACES[piece]
    return f"{list(_TYPES)[kind]}_{number + subtype}s.png"


def placed(scene: Tensor | np.ndarray) -> list[list[int]]:
    """For each piece on the canvas: its index, x, y, depth, flip and subtype."""
    return [[piece, *map(round, row[X:])] for piece, row in enumerate(scene.tolist()) if row[PRESENT]]


def format_scene(scene: Tensor | np.ndarray) -> str:
    records = [
        (picture_name(piece, subtype), slot, _PLACES[piece][1] + subtype, _PLACES[piece][0], x, y, depth, flip)
        for slot, (piece, x, y, depth, flip, subtype) in enumerate(placed(scene))
    ]
    return ",".join(map(str, [len(records), *(field for record in records for field in record)]))


def present_first(scenes: Tensor) -> Tensor:
    """Piece indices [..., P] that start with each scene's own. Where that is free, P is only the largest count."""
    present = scenes[..., PRESENT]
    order = present.argsort(dim=-1, descending=True, stable=True)
    return order[..., : max(1, int(present.sum(-1).max()))] if padding.reads_are_free(scenes) else order
