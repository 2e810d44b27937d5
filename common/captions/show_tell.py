"""Show and Tell, and the parts that it shares with the other LSTM captioners."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from common.models.generator import Dropout, Generator, Position, Regions, Tensors, TiedWords, take_rows
from common.models.recurrence import lstm_scan
from common.padding import Packing


class Summary(nn.Module):
    """One vector for an image, from each source's first region (a class token, say) and the mean of its regions."""

    def __init__(self, feature_widths: list[int], width: int, dropout: float) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * sum(feature_widths), width)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def forward(self, sources: list[Regions]) -> Tensor:
        parts = []
        for regions, real in sources:
            mean = (regions * real[..., None]).sum(1) / real.sum(1, keepdim=True)
            parts += [regions[:, 0], mean]
        normalised = [nn.functional.layer_norm(part, part.shape[1:]) for part in parts]
        joined = self.dropout(torch.cat(normalised, 1))
        return self.norm(self.linear(joined))


class Recurrent(Generator):
    """A cached step and teacher forcing are one computation, `_unroll`, over one position or over all."""

    @abstractmethod
    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor, rows: list[int]) -> tuple[Tensor, Tensors]:
        """Packed previous tokens [M], `rows[t]` of them at step t -> logits [M, V], and for one step the state."""

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        return self._unroll(memory, state, previous, [len(previous)])

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        state = self.start(memory, previous.shape[1])
        logits, _ = self._unroll(memory, state, packing.pack(previous), packing.rows)
        return logits


class ShowTell(Recurrent):
    """Vinyals et al. (2015), modernised: the image enters the gates of every step, and scales and shifts the output."""

    def __init__(self, vocab_size: int, feature_widths: list[int], dropout: float, width: int) -> None:
        super().__init__()
        self.summary = Summary(feature_widths, width, dropout)
        self.words = TiedWords(vocab_size, width)
        nn.init.zeros_(self.words.bias)  # the image reaches the output directly, so Zipf's law is not needed
        self.from_input = nn.Linear(width, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width, bias=False)
        self.from_image = nn.Linear(width, 6 * width)  # the scale, the shift and the four gates
        self.query = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def encode(self, inputs: list[Regions]) -> Tensors:
        image = self.summary(inputs)
        width = image.shape[1]
        scale, shift, gates = self.from_image(image).tensor_split([width, 2 * width], 1)
        return {"gates": 0.5 * gates, "scale": scale, "shift": 0.1 * shift}  # small at first, beside the words

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        zeros = torch.zeros_like(memory["scale"])
        return {"h": zeros, "c": zeros}

    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor, rows: list[int]) -> tuple[Tensor, Tensors]:
        if len(rows) > 1:  # give each token its own row of the memory
            index = torch.cat([torch.arange(n, device=previous.device) for n in rows])
            memory = take_rows(memory, index)

        gates = self.from_input(self.words.embed(previous)).add_(memory["gates"])
        h, c = lstm_scan(gates, self.from_hidden.weight, state["h"], state["c"], rows)
        output = self.norm(h + self.query(h) * memory["scale"] + memory["shift"])
        return self.words.logits(self.dropout(output)), {"h": h, "c": c}
