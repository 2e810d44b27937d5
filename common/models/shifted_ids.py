"""A pretrained model's tokens as a generator's ids."""

from torch import Tensor

from common.data.batches import Example
from common.data.subwords import Subwords
from common.padding import Groups, Rows


class ShiftedIds:
    def __init__(self, subwords: Subwords) -> None:
        self.subwords = subwords

    def input_ids(self, examples: list[Example], limit: int, output_length: int, name: str, wrap: bool = True) -> Rows:
        return self.subwords.input_ids(examples, limit, output_length, name, wrap)

    def target_ids(self, groups: list[list[str]], limit: int, name: str) -> Groups:
        return self.subwords.target_ids(groups, limit, name)

    def model_ids(self, tokens: Tensor) -> Rows:
        return self.subwords.model_ids(tokens)

    def decode(self, tokens: Tensor) -> list[str]:
        return self.subwords.decode(tokens)
