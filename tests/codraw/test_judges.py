"""The nearest-neighbour Drawer, the similarity's parts, and the reference scores."""

import numpy as np
import pytest
import torch

from common.codraw.data import Games
from common.codraw.drawer import NearestDrawer
from common.codraw.evaluate import reference_scores
from common.codraw.scenes import BOY, placed_pieces, scene_similarity, similarity_parts
from common.errors import InputError

from codraw.test_data import GAME, data_of

SUN, CAT, DOG = 3, 21, 22


def scene(*pieces):
    """Each piece is its index, x, y, and perhaps depth, flip and subtype."""
    array = np.zeros((58, 6), np.int16)
    for piece, *fields in pieces:
        array[piece, : 1 + len(fields)] = 1, *fields
    return array


def game(*rounds):
    return {"rounds": [{"message": text, "before": before, "after": after} for text, before, after in rounds]}


def test_the_nearest_drawer_stores_only_rounds_that_add_one_piece():
    sun = (SUN, 10, 20)
    drawer = NearestDrawer(
        [
            game(
                ("sun on the left", scene(), scene((SUN, 1, 1))),
                ("sun on the left", scene(), scene(sun)),  # the later of two equal messages stays
                ("sun on the right", scene(), scene((SUN, 400, 20))),
                ("a small cat", scene(sun), scene(sun, (CAT, 5, 6, 2, 1))),
                ("a cat and a dog", scene(), scene((CAT, 1, 1), (DOG, 2, 2))),
                ("a dog , move the sun", scene(sun), scene((SUN, 99, 20), (DOG, 2, 2))),
                ("move the sun", scene(sun), scene((SUN, 77, 20))),
                ("", scene(), scene((DOG, 3, 3))),
            )
        ]
    )
    dialogues = [["sun on teh lfet", "a cat and a dog"], ["sun on the left", "the sun on the right"], [""], []]
    canvases = [placed_pieces(canvas) for canvas in drawer.draw(dialogues)]
    assert canvases == [[[SUN, 10, 20, 0, 0, 0], [CAT, 5, 6, 2, 1, 0]], [[SUN, 400, 20, 0, 0, 0]], [], []]


def test_a_nearest_drawer_with_nothing_to_store_is_refused():
    with pytest.raises(InputError, match="--nearest-drawer"):
        NearestDrawer([game(("hello", scene(), scene()))])


def test_the_parts_of_a_worked_example():
    target = torch.tensor(scene((SUN, 100, 100), (BOY, 200, 200, 0, 0, 0), (CAT, 0, 0)))[None].float()
    canvas = torch.tensor(scene((SUN, 250, 260), (BOY, 200, 200, 1, 1, 6), (DOG, 0, 0)))[None].float()
    lost = {"pieces": 2.5, "position": 0.5 / 4, "flip": 1 / 4, "depth": 1 / 4, "pose": 1 / 8, "expression": 1 / 8}
    expected = {f"lost_{name}": value for name, value in lost.items()} | {"lost_order": 0.5, "position_error": 0.25}
    assert similarity_parts(canvas, target) == pytest.approx(expected)
    weighted = scene_similarity(canvas, target, distance_weight=2)
    assert (scene_similarity(canvas, target) - weighted).item() == pytest.approx(0.5 / 4)


def test_the_parts_add_up_to_what_the_similarity_lacks():
    sizes = torch.tensor([2, 500, 400, 3, 2, 35])
    scenes = (torch.rand(2, 40, 58, 6) * sizes).floor()
    scenes[..., 0] *= torch.rand(2, 40, 58) < torch.linspace(0, 0.6, 40)[:, None]
    canvases, targets = scenes * scenes[..., :1]
    lost = [value for name, value in similarity_parts(canvases, targets).items() if name.startswith("lost_")]
    assert 5 - sum(lost) == pytest.approx(scene_similarity(canvases, targets).mean().item(), abs=1e-5)


def test_without_positions_a_piece_is_put_where_it_usually_is():
    data = data_of([GAME, GAME])
    options = data.train.tokenizer, data.train.device
    targets = scene((SUN, 0, 40)), scene((SUN, 100, 40)), scene((CAT, 9, 9))
    data.train = Games([{"target": target, "rounds": []} for target in targets], *options)
    games = Games([{"target": scene((SUN, 150, 40, 2, 1)), "rounds": []}], *options)
    assert reference_scores(data, games)["no_positions"] == pytest.approx(5 - 100 / 500)
