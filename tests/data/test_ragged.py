"""References without padding, against padding by hand."""

import random

import pytest
import torch

from common.data.ragged import Ragged
from common.padding import PAD


def pad_by_hand(groups):
    most = max(map(len, groups))
    longest = max(len(row) for group in groups for row in group)
    filled = [group + [[]] * (most - len(group)) for group in groups]
    return [[row + [PAD] * (longest - len(row)) for row in group] for group in filled]


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_is_padded_to_its_own_largest_example(seed):
    rng = random.Random(seed)
    groups = [[rng.choices(range(1, 99), k=rng.randint(1, 9)) for _ in range(rng.randint(1, 6))] for _ in range(20)]
    ragged = Ragged.from_lists(groups)
    assert len(ragged) == 20
    assert len(ragged.ids) == sum(len(row) for group in groups for row in group)

    index = rng.choices(range(20), k=3)
    assert ragged[torch.tensor(index)].tolist() == pad_by_hand([groups[i] for i in index])
    assert ragged[1::7].tolist() == pad_by_hand(groups[1::7])
    assert ragged.padded().tolist() == pad_by_hand(groups)
    assert ragged.first_rows()[:, None].tolist() == pad_by_hand([group[:1] for group in groups])
    assert ragged.cut(4).padded().tolist() == pad_by_hand([[row[:4] for row in group] for group in groups])
