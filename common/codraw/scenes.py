"""CoDraw's clip-art scenes. A scene is [58, 6]: for every piece the six fields below, all 0 if it is absent."""

import numpy as np
from torch import Tensor

PRESENT, X, Y, DEPTH, FLIP, SUBTYPE = range(6)
WIDTH = 500
HEIGHT = 400
DEPTHS = 3
POSES = 7
EXPRESSIONS = 5
SUBTYPES = POSES * EXPRESSIONS  # only the two children have one: pose * EXPRESSIONS + expression
BOY = 18
GIRL = 19

# A scene string names a piece by its type, which is a key's position here, and by its object number within the type.
# The key is how the type's picture files begin.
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
VARIANTS = [  # every (piece, subtype) that has a picture
    (piece, subtype) for piece in range(PIECES) for subtype in range(SUBTYPES if piece in (BOY, GIRL) else 1)
]
_FIRST_OBJECT = [  # each piece's (type, object)
    (kind, number) for kind, names in enumerate(_TYPES.values()) for number, _ in enumerate(names.split(","))
]
_SIZE_NAMES = ("large", "medium", "small")
_POSE_NAMES = ("arms out", "arms up", "kicking", "running", "legs crossed", "sitting with legs out", "waving")
_EXPRESSION_NAMES = ("angry", "laughing", "smiling", "sad", "surprised")
_PALETTE = -10000  # a piece with this x or y is not on the canvas
_FARTHEST = 30000  # coordinates must fit into int16


def _type_and_object(piece: int, subtype: int) -> tuple[int, int]:
    kind, first = _FIRST_OBJECT[piece]
    return kind, first + subtype


_BY_OBJECT = {_type_and_object(*variant): variant for variant in VARIANTS}


def parse_scene(text: str) -> np.ndarray:
    """A scene string as int16. For any other text, the ValueError says what is wrong with it."""
    text = text.strip().removesuffix(",") or "0"
    count, *fields = text.split(",")
    if len(fields) != 8 * int(count):
        raise ValueError(f"it announces {count} pieces of 8 fields, and has {len(fields)} fields")

    scene = np.zeros((PIECES, 6), np.int16)
    for start in range(0, len(fields), 8):
        name, _, number, kind, left, top, depth, flip = fields[start : start + 8]
        if not (abs(float(left)) < _FARTHEST and abs(float(top)) < _FARTHEST):
            raise ValueError(f"{name} is at {left}, {top}, far off the canvas")
        x = round(float(left))
        y = round(float(top))
        if _PALETTE in (x, y):
            continue

        variant = _BY_OBJECT.get((int(kind), int(number)))
        if variant is None or not 0 <= int(depth) < DEPTHS or int(flip) not in (0, 1):
            raise ValueError(f"no piece has type {kind}, object {number}, depth {depth} and flip {flip}")
        piece, subtype = variant
        if scene[piece, PRESENT]:
            raise ValueError(f"it has the {NAMES[piece]} twice")
        scene[piece] = 1, x, y, int(depth), int(flip), subtype
    return scene


def picture_name(piece: int, subtype: int) -> str:
    kind, number = _type_and_object(piece, subtype)
    prefix = list(_TYPES)[kind]
    return f"{prefix}_{number}s.png"


def placed(scene: Tensor | np.ndarray) -> list[list[int]]:
    """For each piece on the canvas: its index, x, y, depth, flip and subtype."""
    pieces = []
    for piece, fields in enumerate(scene.tolist()):
        if fields[PRESENT]:
            pieces.append([piece, *map(round, fields[X:])])
    return pieces


def format_scene(scene: Tensor | np.ndarray) -> str:
    """The inverse of `parse_scene`."""
    pieces = placed(scene)
    fields: list[object] = [len(pieces)]
    for slot, (piece, x, y, depth, flip, subtype) in enumerate(pieces):
        kind, number = _type_and_object(piece, subtype)
        fields += [picture_name(piece, subtype), slot, number, kind, x, y, depth, flip]
    return ",".join(map(str, fields))


def describe_scene(scene: Tensor | np.ndarray) -> list[str]:
    """A line in words for each piece. Positions are percentages of the canvas, from its left and from its top."""
    lines = []
    for piece, x, y, depth, flip, subtype in placed(scene):
        parts = [f"{_SIZE_NAMES[depth]} {NAMES[piece]}", f"{x / WIDTH:.0%} across", f"{y / HEIGHT:.0%} down"]
        if piece in (BOY, GIRL):
            pose, expression = divmod(subtype, EXPRESSIONS)
            parts += [_POSE_NAMES[pose], _EXPRESSION_NAMES[expression], "facing left" if flip else "facing right"]
        elif flip:
            parts.append("mirrored")
        lines.append(", ".join(parts))
    return lines


def count_pieces(scenes: Tensor) -> int:
    """The most pieces in any of the scenes, and at least 1. Count on the host: on a GPU, this waits."""
    return max(1, int(scenes[..., PRESENT].sum(-1).max()))


def present_first(scenes: Tensor, most_pieces: int | None = None) -> Tensor:
    """Piece indices [..., P] that start with each scene's own.

    P is `most_pieces`, which comes from `count_pieces`. Without it, P is 58.
    """
    order = scenes[..., PRESENT].argsort(dim=-1, descending=True, stable=True)
    return order[..., :most_pieces]
