"""References without padding, against padding by hand."""

import random

import pytest

from common.padding import PAD, chunks, pad_groups


def pad_by_hand(groups):
    most = max(map(len, groups))
    longest = max(len(row) for group in groups for row in group)
    filled = [group + [[]] * (most - len(group)) for group in groups]
    return [[row + [PAD] * (longest - len(row)) for row in group] for group in filled]


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_is_padded_to_its_own_largest_example(seed):
    rng = random.Random(seed)
    groups = [[rng.choices(range(1, 99), k=rng.randint(1, 9)) for _ in range(rng.randint(1, 6))] for _ in range(4)]
    assert pad_groups(groups).tolist() == pad_by_hand(groups)


def test_odd_examples_do_not_inflate_their_chunks():
    groups = [[[5] * 10] * 5 for _ in range(1000)]
    assert list(map(len, chunks(groups, 300))) == [300, 300, 300, 100]

    groups[0] = [[5] * 900] * 200
    groups[400] = [[5] * 10] * 200
    groups[401] = [[5] * 900]
    runs = chunks(groups, 300)
    assert [i for index in runs for i in index] == list(range(1000))
    assert len(runs) < 10
    for index in runs:
        padded = pad_groups([groups[i] for i in index])
        assert padded.numel() <= 8 * padded.count_nonzero()
