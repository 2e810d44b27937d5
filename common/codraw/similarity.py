"""CoDraw's scene similarity (Kim, Kitaev et al., 2019)."""

import torch
from torch import Tensor

from common.codraw.scenes import DEPTH, EXPRESSIONS, FLIP, HEIGHT, PRESENT, SUBTYPE, WIDTH, X, Y, present_first


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """Pieces [..., P, 6] -> [..., P], from 0 to 1. The canvas counts as 1 wide and 1 high."""
    across = (a[..., X] - b[..., X]) / WIDTH
    down = (a[..., Y] - b[..., Y]) / HEIGHT
    return torch.hypot(across, down).clamp(max=1)


def piece_errors(a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """Pieces [..., P, 6] -> what each loses [..., P] for each reason, of the 5 points for being in both scenes."""
    pose = a[..., SUBTYPE] // EXPRESSIONS != b[..., SUBTYPE] // EXPRESSIONS
    expression = a[..., SUBTYPE] % EXPRESSIONS != b[..., SUBTYPE] % EXPRESSIONS
    return {
        "position": _distances(a, b),
        "flip": a[..., FLIP] != b[..., FLIP],
        "depth": a[..., DEPTH] != b[..., DEPTH],
        "pose": 0.5 * pose,
        "expression": 0.5 * expression,
    }


def _offsets(pieces: Tensor) -> Tensor:
    """Pieces [..., P, 6] -> the differences in x and y between every two of them [..., P, P, 2]."""
    positions = pieces[..., X : Y + 1]
    return positions.unsqueeze(-2) - positions.unsqueeze(-3)


def _union(canvas: Tensor, target: Tensor) -> Tensor:
    """The number of pieces in either scene, and at least 1."""
    return torch.maximum(canvas[..., PRESENT], target[..., PRESENT]).sum(-1).clamp(min=1)


def _target_pieces(canvas: Tensor, target: Tensor, most_pieces: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Only the target's pieces can be shared. Gives them as drawn and as wanted [..., P, 6], and which are shared."""
    order = present_first(target, most_pieces)[..., None]
    drawn = canvas.take_along_dim(order, -2).float()
    wanted = target.take_along_dim(order, -2).float()
    return drawn, wanted, drawn[..., PRESENT] * wanted[..., PRESENT]


def _order_loss(drawn: Tensor, wanted: Tensor, shared: Tensor, union: Tensor) -> Tensor:
    """Every pair of shared pieces should be in the same order, from left to right and from top to bottom."""
    pairs = (shared.unsqueeze(-1) * shared.unsqueeze(-2)).triu(1)  # [..., P, P]
    swapped = _offsets(drawn) * _offsets(wanted) <= 0
    swaps = (swapped.sum(-1) * pairs).sum((-1, -2))
    others = shared.sum(-1) - 1
    return swaps / (union * others).clamp(min=1)


def scene_similarity(canvas: Tensor, target: Tensor, most_pieces: int | None = None) -> Tensor:
    """Scenes [..., 58, 6], whose leading sizes broadcast -> scores [...] from 0 to 5. Two empty scenes score 0.

    As in the paper, two pieces with the same x or y count as out of order, even in a perfect copy.
    `most_pieces`, the targets' `count_pieces`, saves a GPU work and changes no score.
    """
    union = _union(canvas, target)
    drawn, wanted, shared = _target_pieces(canvas, target, most_pieces)
    errors = sum(piece_errors(drawn, wanted).values())
    points = ((5 - errors) * shared).sum(-1)
    return points / union - _order_loss(drawn, wanted, shared, union)


def position_errors(canvas: Tensor, target: Tensor) -> Tensor:
    """What the similarity loses for the shared pieces' distances from their places: [..., 58, 6] -> [...]."""
    shared = canvas[..., PRESENT] * target[..., PRESENT]
    return (_distances(canvas, target) * shared).sum(-1) / _union(canvas, target)


def similarity_parts(canvases: Tensor, targets: Tensor) -> dict[str, float]:
    """Where scenes [N, 58, 6] lose their points. The `lost_` parts add up to 5 minus the mean similarity.

    `position_error` is the mean distance of a shared piece from its place, so it does not fall with fewer pieces.
    """
    union = _union(canvases, targets)
    drawn, wanted, shared = _target_pieces(canvases, targets, None)
    errors = {name: error * shared for name, error in piece_errors(drawn, wanted).items()}

    lost = {"pieces": 5 * (1 - shared.sum(1) / union)}  # missing, or not in the target
    lost |= {name: error.sum(1) / union for name, error in errors.items()}
    lost["order"] = _order_loss(drawn, wanted, shared, union)
    position_error = errors["position"].sum() / shared.sum().clamp(min=1)
    means = {f"lost_{name}": values.mean().item() for name, values in lost.items()}
    return {"position_error": position_error.item(), **means}
