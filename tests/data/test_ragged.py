"""References without padding, against padding by hand."""

import random

import pytest
import torch

from common.data.ragged import Ragged
from common.padding import END, PAD, without_end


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


def test_end_tokens_are_taken_out_and_padded_tables_come_back():
    ragged = Ragged.from_lists([[[5, 6, END], [7, 8, 9]], [[END]], [[4, END]]])
    assert torch.equal(ragged.without_end().padded(), without_end(ragged.padded()))
    assert torch.equal(Ragged.from_padded(ragged.padded()).padded(), ragged.padded())


def test_odd_examples_do_not_inflate_their_chunks():
    groups = [[[5] * 10] * 5 for _ in range(1000)]
    assert [len(index) for index in Ragged.from_lists(groups).chunks(300)] == [300, 300, 300, 100]

    groups[0] = [[5] * 900] * 200
    groups[400] = [[5] * 10] * 200
    groups[401] = [[5] * 900]
    ragged = Ragged.from_lists(groups)
    chunks = ragged.chunks(300)
    assert torch.cat(chunks).tolist() == list(range(1000))
    assert len(chunks) < 10
    for index in chunks:
        assert ragged[index].numel() <= 8 * ragged[index].count_nonzero()
