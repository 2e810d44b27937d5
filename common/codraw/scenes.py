"""CoDraw's clip-art scenes, and their similarity (Kim, Kitaev et al., 2019).

There are 58 pieces of clip art, such as the sun or the boy. A scene is an array [58, 6] with a row for each piece.
The columns are the six fields below, and the row of an absent piece is all 0. DEPTH is the size: 0 is the largest.
"""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

PRESENT, X, Y, DEPTH, FLIP, SUBTYPE = range(6)
WIDTH = 500
HEIGHT = 400
DEPTHS = 3
POSES = 7
EXPRESSIONS = 5
SUBTYPES = POSES * EXPRESSIONS  # only the boy and the girl have a subtype: pose * EXPRESSIONS + expression
BOY = 18
GIRL = 19

# The eight types of pieces: the prefix of the type's picture files -> the names of its pieces.
# A scene string identifies a piece by two numbers: the position of its type here, and its "object" within the type.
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
NAMES = ",".join(_TYPES.values()).split(",")
PIECES = len(NAMES)


def _variants() -> dict[tuple[int, int], tuple[int, int]]:
    """Map each (piece, subtype) that has a picture to its (type, object) numbers."""
    variants = {}
    for kind, names in enumerate(_TYPES.values()):
        for number, name in enumerate(names.split(",")):
            piece = NAMES.index(name)
            for subtype in range(SUBTYPES if piece in (BOY, GIRL) else 1):
                variants[piece, subtype] = kind, number + subtype
    return variants


VARIANTS = _variants()
_BY_OBJECT = {named: variant for variant, named in VARIANTS.items()}
_SIZE_NAMES = ("large", "medium", "small")
_POSE_NAMES = ("arms out", "arms up", "kicking", "running", "legs crossed", "sitting with legs out", "waving")
_EXPRESSION_NAMES = ("angry", "laughing", "smiling", "sad", "surprised")
_PALETTE = -10000  # a piece with this x or y is not on the canvas
_FARTHEST = 30000  # coordinates must fit into int16


def parse_scene(text: str) -> np.ndarray:
    """A scene string -> a scene [58, 6] of int16. Raises a ValueError that says what is wrong with any other text."""
    text = text.strip().removesuffix(",") or "0"
    count, *fields = text.split(",")
    if len(fields) != 8 * int(count):
        raise ValueError(f"it announces {count} pieces of 8 fields, and has {len(fields)} fields")

    scene = np.zeros((PIECES, 6), np.int16)
    for start in range(0, len(fields), 8):
        name, _, number, kind, left, top, depth, flip = fields[start : start + 8]
        x = float(left)
        y = float(top)
        if not (abs(x) < _FARTHEST and abs(y) < _FARTHEST):
            raise ValueError(f"{name} is at {left}, {top}, far off the canvas")
        position = round(x), round(y)
        if _PALETTE in position:
            continue

        variant = _BY_OBJECT.get((int(kind), int(number)))
        is_valid = int(depth) in range(DEPTHS) and int(flip) in (0, 1)
        if not variant or not is_valid:
            raise ValueError(f"no piece has type {kind}, object {number}, depth {depth} and flip {flip}")
        piece, subtype = variant
        if scene[piece, PRESENT]:
            raise ValueError(f"it has the {NAMES[piece]} twice")
        scene[piece] = 1, *position, int(depth), int(flip), subtype
    return scene


def picture_name(piece: int, subtype: int) -> str:
    kind, number = VARIANTS[piece, subtype]
    prefix = list(_TYPES)[kind]
    return f"{prefix}_{number}s.png"


def placed_pieces(scene: Tensor | np.ndarray) -> list[list[int]]:
    """For each piece on the canvas: its index, x, y, depth, flip and subtype."""
    pieces = []
    for piece, (present, *fields) in enumerate(scene.tolist()):
        if present:
            pieces.append([piece, *map(round, fields)])
    return pieces


def format_scene(scene: Tensor | np.ndarray) -> str:
    """The inverse of `parse_scene`."""
    pieces = placed_pieces(scene)
    fields: list[object] = [len(pieces)]
    for slot, (piece, x, y, depth, flip, subtype) in enumerate(pieces):
        kind, number = VARIANTS[piece, subtype]
        fields += [picture_name(piece, subtype), slot, number, kind, x, y, depth, flip]
    return ",".join(map(str, fields))


def piece_name(piece: int, subtype: int) -> str:
    if piece not in (BOY, GIRL):
        return NAMES[piece]
    pose, expression = divmod(subtype, EXPRESSIONS)
    return f"{_EXPRESSION_NAMES[expression]} {NAMES[piece]}, {_POSE_NAMES[pose]}"


def describe_scene(scene: Tensor | np.ndarray) -> list[str]:
    """A line in words for each piece. Positions are percentages of the canvas, from its left and from its top."""
    lines = []
    for piece, x, y, depth, flip, subtype in placed_pieces(scene):
        line = f"{_SIZE_NAMES[depth]} {piece_name(piece, subtype)}, {x / WIDTH:.0%} across, {y / HEIGHT:.0%} down"
        if flip:
            line += ", mirrored"
        lines.append(line)
    return lines


def present_first(scenes: Tensor, max_pieces: int | None = None) -> Tensor:
    """Piece indices [..., P] for each scene: first the pieces that it has, and then absent ones as padding.

    P is `max_pieces`, the number of pieces in the fullest scene, or 58 if that is not given.
    """
    order = scenes[..., PRESENT].argsort(dim=-1, descending=True, stable=True)
    return order[..., :max_pieces]


def piece_errors(a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """A piece that is in both scenes earns 5 points. Pieces [..., P, 6] -> the points [..., P] lost, by reason."""
    across = (a[..., X] - b[..., X]) / WIDTH
    down = (a[..., Y] - b[..., Y]) / HEIGHT
    pose = a[..., SUBTYPE] // EXPRESSIONS != b[..., SUBTYPE] // EXPRESSIONS
    expression = a[..., SUBTYPE] % EXPRESSIONS != b[..., SUBTYPE] % EXPRESSIONS
    return {
        "position": torch.hypot(across, down).clamp(max=1),  # the canvas counts as 1 wide and 1 high
        "flip": a[..., FLIP] != b[..., FLIP],
        "depth": a[..., DEPTH] != b[..., DEPTH],
        "pose": 0.5 * pose,
        "expression": 0.5 * expression,
    }


def _offsets(pieces: Tensor) -> Tensor:
    """Pieces [..., P, 6] -> the differences in x and y between every two of them [..., P, P, 2]."""
    positions = pieces[..., X : Y + 1]
    return positions.unsqueeze(-2) - positions.unsqueeze(-3)


def _losses(canvas: Tensor, target: Tensor, max_pieces: int | None) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """Scenes [..., 58, 6] -> the points lost by reason, the number of pieces in both scenes, and that in either."""
    in_either = torch.maximum(canvas[..., PRESENT], target[..., PRESENT])
    union = in_either.sum(-1).clamp(min=1)

    # Only the target's pieces can be shared.
    order = present_first(target, max_pieces)[..., None]
    drawn = canvas.take_along_dim(order, -2).float()
    wanted = target.take_along_dim(order, -2).float()
    shared = drawn[..., PRESENT] * wanted[..., PRESENT]  # [..., P]
    count = shared.sum(-1)

    lost = {"pieces": 5 * (1 - count / union)}  # missing, or not in the target
    for reason, error in piece_errors(drawn, wanted).items():
        lost[reason] = (error * shared).sum(-1) / union

    # Every pair of shared pieces should be in the same order, from left to right and from top to bottom.
    pairs = shared.unsqueeze(-1) * shared.unsqueeze(-2)  # [..., P, P]
    swapped = _offsets(drawn) * _offsets(wanted) <= 0
    swaps = swapped.sum(-1) * pairs.triu(1)
    lost["order"] = swaps.sum((-1, -2)) / (union * (count - 1)).clamp(min=1)
    return lost, count, union


def scene_similarity(
    canvas: Tensor,
    target: Tensor,
    max_pieces: int | None = None,
    distance_weight: float = 1,
) -> Tensor:
    """Scenes [..., 58, 6], whose leading sizes broadcast -> scores [...] from 0 to 5. Two empty scenes score 0.

    As in the paper, two pieces with the same x or y count as out of order, even in a perfect copy.
    `max_pieces`, the number of pieces in the fullest target, only saves time.
    `distance_weight` multiplies the points lost for misplaced pieces. It is 1 in the paper.
    """
    lost, _, _ = _losses(canvas, target, max_pieces)
    lost["position"] *= distance_weight

    # Equal canvases must get exactly equal scores. So the parts are added one by one, because the rounding of
    # `torch.stack(...).sum(0)` depends on an entry's position in the tensor.
    return 5 - reduce(torch.add, lost.values())


def similarity_parts(canvases: Tensor, targets: Tensor) -> dict[str, float]:
    """Where scenes [N, 58, 6] lose their points. The `lost_` parts add up to 5 minus the mean similarity.

    `position_error` is the mean distance between a piece's two positions, over the pieces that are in both scenes.
    Unlike `lost_position`, it does not shrink when fewer pieces are drawn.
    """
    lost, shared, union = _losses(canvases, targets, None)
    distance = (lost["position"] * union).sum()
    parts = {"position_error": float(distance / shared.sum().clamp(min=1))}
    for reason, points in lost.items():
        parts[f"lost_{reason}"] = float(points.mean())
    return parts
