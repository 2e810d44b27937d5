"""The text encoder of the small retrievers."""

import torch
from torch.nn.functional import normalize

from common.models.layers import BagOfWords
from common.padding import END, PAD, UNKNOWN

WORDS = ["join", "joins", "table", "two"]
JOIN, JOINS, TABLE, TWO = range(4, 8)


def encode(bag, *tokens):
    return bag(torch.tensor([tokens]))[0]


def test_a_text_is_the_sum_of_its_different_words_and_stems():
    bag = BagOfWords(WORDS, 6, dropout=0.5).eval()
    join_stem, table_stem = 8, 9  # the rows after the words
    expected = normalize(bag.weight[[JOIN, JOINS, TABLE, join_stem, table_stem]].sum(0), dim=0)
    torch.testing.assert_close(encode(bag, JOINS, TABLE, JOIN), expected)
    torch.testing.assert_close(encode(bag, TABLE, JOIN, UNKNOWN, JOINS, JOIN, 99, TABLE, END, PAD), expected)


def test_only_pairs_see_the_order():
    bag = BagOfWords(WORDS, 6, dropout=0, pairs=True)
    assert not torch.allclose(encode(bag, JOIN, TWO, TABLE), encode(bag, TABLE, TWO, JOIN))
    torch.testing.assert_close(encode(bag, JOIN, TWO, END, PAD), encode(bag, JOIN, TWO))


def test_an_empty_text_gives_zeros_and_a_finite_gradient():
    bag = BagOfWords(WORDS, 6, dropout=0, pairs=True)
    vector = encode(bag, END)
    vector.sum().backward()
    assert not vector.any()
    assert bag.weight.grad.isfinite().all()
