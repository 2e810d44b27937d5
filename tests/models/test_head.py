import pytest
import torch
from torch.nn.functional import linear

from common.models.head import Head

from helpers import gradient


@pytest.mark.parametrize("words", [1, 1024, 1025, 2500])
def test_blocks_give_the_plain_product_and_its_gradient(words):
    head = Head(4, words).double()
    x = torch.randn(2, 3, 4, dtype=torch.double)
    ours = head(x)
    plain = linear(x, head.weight, head.bias)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(gradient(head, ours.sin().sum()), gradient(head, plain.sin().sum()))
