"""CoDraw's clip-art scenes, and their similarity (Kim, Kitaev et al., 2019).

A scene is [58, 6]: for every piece the six fields below, all 0 if it is absent.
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
NAMES = ",".join(_TYPES.values()).split(",")
PIECES = len(NAMES)


def _variants() -> dict[tuple[int, int], tuple[int, int]]:
    """Every (piece, subtype) that has a picture -> its type and object."""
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
    """A scene string as int16. For any other text, the ValueError says what is wrong with it."""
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


def placed(scene: Tensor | np.ndarray) -> list[list[int]]:
    """For each piece on the canvas: its index, x, y, depth, flip and subtype."""
    pieces = []
    for piece, (present, *fields) in enumerate(scene.tolist()):
        if present:
            pieces.append([piece, *map(round, fields)])
    return pieces


def format_scene(scene: Tensor | np.ndarray) -> str:
    """The inverse of `parse_scene`."""
    pieces = placed(scene)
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
    for piece, x, y, depth, flip, subtype in placed(scene):
        line = f"{_SIZE_NAMES[depth]} {piece_name(piece, subtype)}, {x / WIDTH:.0%} across, {y / HEIGHT:.0%} down"
        if flip:
            line += ", mirrored"
        lines.append(line)
    return lines


def present_first(scenes: Tensor, most_pieces: int | None = None) -> Tensor:
    """Piece indices [..., P] that start with each scene's own.

    P is `most_pieces`, the most that any of the scenes has. Without it, P is 58.
    """
    order = scenes[..., PRESENT].argsort(dim=-1, descending=True, stable=True)
    return order[..., :most_pieces]


def piece_errors(a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """Pieces [..., P, 6] -> what each loses [..., P] for each reason, of the 5 points for being in both scenes."""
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


def _losses(canvas: Tensor, target: Tensor, most_pieces: int | None) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """The points [...] that scenes [..., 58, 6] lose for each reason, and how many pieces are in both and in either."""
    in_either = torch.maximum(canvas[..., PRESENT], target[..., PRESENT])
    union = in_either.sum(-1).clamp(min=1)

    # Only the target's pieces can be shared.
    order = present_first(target, most_pieces)[..., None]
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
    most_pieces: int | None = None,
    distance_weight: float = 1,
) -> Tensor:
    """Scenes [..., 58, 6], whose leading sizes broadcast -> scores [...] from 0 to 5. Two empty scenes score 0.

    As in the paper, two pieces with the same x or y count as out of order, even in a perfect copy.
    The most pieces that any target has saves a GPU work, and changes no score. The paper's `distance_weight` is 1.
    """
    lost, _, _ = _losses(canvas, target, most_pieces)
    lost["position"] *= distance_weight

    # Equal canvases must score exactly alike. torch's sum over a stack rounds differently at different places in it.
    return 5 - reduce(torch.add, lost.values())


def similarity_parts(canvases: Tensor, targets: Tensor) -> dict[str, float]:
    """Where scenes [N, 58, 6] lose their points. The `lost_` parts add up to 5 minus the mean similarity.

    `position_error` is the mean distance of a shared piece from its place, so it does not fall with fewer pieces.
    """
    lost, shared, union = _losses(canvases, targets, None)
    distance = (lost["position"] * union).sum()
    parts = {"position_error": float(distance / shared.sum().clamp(min=1))}
    for reason, points in lost.items():
        parts[f"lost_{reason}"] = float(points.mean())
    return parts
