"""A pretrained model's ids as a generator's. They are shifted past our four special ids, and END is its end token."""

from torch import Tensor

from common.data.batches import Example
from common.data.chats import chat_of
from common.data.subwords import Subwords
from common.padding import END, FIRST_WORD, PAD, Groups, Rows


class ShiftedIds:
    """The methods of `Subwords`, in our ids."""

    def __init__(self, subwords: Subwords) -> None:
        self.subwords = subwords

    def input_ids(self, examples: list[Example], limit: int, output_length: int, name: str, wrap: bool = True) -> Rows:
        rows = self.subwords.input_ids(list(map(chat_of, examples)), limit, output_length, name, wrap)
        return [[i + FIRST_WORD for i in row] for row in rows]

    def target_ids(self, groups: list[list[str]], limit: int, name: str) -> Groups:
        def shifted(row: list[int]) -> list[int]:
            return [END if i == self.subwords.end else i + FIRST_WORD for i in row]

        return [list(map(shifted, group)) for group in self.subwords.target_ids(groups, limit, name)]

    def model_ids(self, tokens: Tensor) -> Rows:
        """Tokens [..., T] in the model's own ids, with their end token."""
        rows = []
        for ours in tokens.flatten(0, -2).tolist():
            row = [self.subwords.end if i == END else i - FIRST_WORD for i in ours if i != PAD]
            if END in ours and len(row) > 1 and row[-2] in self.subwords.ends:  # END only followed another end
                row.pop()
            rows.append(row)
        return rows

    def decode(self, tokens: Tensor) -> list[str]:
        return list(map(self.subwords.decode, self.model_ids(tokens)))
