"""CoDraw's scene similarity (Kim, Kitaev et al., 2019)."""

import torch
from torch import Tensor

from common.codraw.scenes import DEPTH, EXPRESSIONS, FLIP, HEIGHT, PRESENT, SUBTYPE, WIDTH, X, Y, present_first


def scene_similarity(canvas: Tensor, target: Tensor) -> Tensor:
    """Scenes [..., 58, 6], whose leading sizes broadcast -> scores [...] from 0 to 5. Two empty scenes score 0.

    As in the paper, two pieces with the same x or y count as out of order, even in a perfect copy.
    """
    union = torch.maximum(canvas[..., PRESENT], target[..., PRESENT]).sum(-1).clamp(min=1)
    order = present_first(target)[..., None]
    a, b = (scene.take_along_dim(order, -2).float() for scene in (canvas, target))  # [..., P, 6]
    shared = a[..., PRESENT] * b[..., PRESENT]

    distance = torch.hypot((a[..., X] - b[..., X]) / WIDTH, (a[..., Y] - b[..., Y]) / HEIGHT).clamp(max=1)
    errors = distance + (a[..., FLIP] != b[..., FLIP]) + (a[..., DEPTH] != b[..., DEPTH])
    errors += 0.5 * (a[..., SUBTYPE] // EXPRESSIONS != b[..., SUBTYPE] // EXPRESSIONS)
    errors += 0.5 * (a[..., SUBTYPE] % EXPRESSIONS != b[..., SUBTYPE] % EXPRESSIONS)

    pairs = (shared[..., None] * shared[..., None, :]).triu(1)
    gaps = [scene[..., None, X : Y + 1] - scene[..., None, :, X : Y + 1] for scene in (a, b)]  # [..., P, P, 2]
    disorder = ((gaps[0] * gaps[1] <= 0).sum(-1) * pairs).sum((-1, -2))
    return ((5 - errors) * shared).sum(-1) / union - disorder / (union * (shared.sum(-1) - 1)).clamp(min=1)
