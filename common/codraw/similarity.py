"""CoDraw's scene similarity (Kim, Kitaev et al., 2019)."""

import torch
from torch import Tensor

from common.codraw.scenes import DEPTH, EXPRESSIONS, FLIP, HEIGHT, PRESENT, SUBTYPE, WIDTH, X, Y, present_first


def _piece_errors(a: Tensor, b: Tensor) -> Tensor:
    """Pieces [..., P, 6] -> what each loses [..., P], of the 5 points for being in both scenes."""
    across = (a[..., X] - b[..., X]) / WIDTH
    down = (a[..., Y] - b[..., Y]) / HEIGHT
    distance = torch.hypot(across, down).clamp(max=1)
    flip = a[..., FLIP] != b[..., FLIP]
    depth = a[..., DEPTH] != b[..., DEPTH]
    pose = a[..., SUBTYPE] // EXPRESSIONS != b[..., SUBTYPE] // EXPRESSIONS
    expression = a[..., SUBTYPE] % EXPRESSIONS != b[..., SUBTYPE] % EXPRESSIONS
    return distance + flip + depth + 0.5 * pose + 0.5 * expression


def _offsets(pieces: Tensor) -> Tensor:
    """Pieces [..., P, 6] -> the differences in x and y between every two of them [..., P, P, 2]."""
    positions = pieces[..., X : Y + 1]
    return positions.unsqueeze(-2) - positions.unsqueeze(-3)


def scene_similarity(canvas: Tensor, target: Tensor, most_pieces: int | None = None) -> Tensor:
    """Scenes [..., 58, 6], whose leading sizes broadcast -> scores [...] from 0 to 5. Two empty scenes score 0.

    As in the paper, two pieces with the same x or y count as out of order, even in a perfect copy.
    `most_pieces`, the targets' `count_pieces`, saves a GPU work and changes no score.
    """
    in_either = torch.maximum(canvas[..., PRESENT], target[..., PRESENT])
    union = in_either.sum(-1).clamp(min=1)

    # Only the target's pieces can be shared.
    order = present_first(target, most_pieces)[..., None]
    drawn = canvas.take_along_dim(order, -2).float()  # [..., P, 6]
    wanted = target.take_along_dim(order, -2).float()
    shared = drawn[..., PRESENT] * wanted[..., PRESENT]
    points = ((5 - _piece_errors(drawn, wanted)) * shared).sum(-1)

    # Every pair of shared pieces should be in the same order, from left to right and from top to bottom.
    pairs = (shared.unsqueeze(-1) * shared.unsqueeze(-2)).triu(1)  # [..., P, P]
    swapped = _offsets(drawn) * _offsets(wanted) <= 0
    swaps = (swapped.sum(-1) * pairs).sum((-1, -2))
    others = shared.sum(-1) - 1
    return points / union - swaps / (union * others).clamp(min=1)
