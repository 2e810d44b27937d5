"""Show and Tell, and the parts that it shares with the other LSTM captioners."""

from abc import abstractmethod

import torch
from torch import Tensor, nn

from common.models.generator import Dropout, Generator, Position, Regions, Tensors, TiedWords
from common.models.recurrence import lstm_scan
from common.padding import Packing


class Summary(nn.Module):
    """One vector for an image, from each source's first region (a class token, say) and the mean of its regions."""

    def __init__(self, feature_widths: list[int], width: int, dropout: float) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * sum(feature_widths), width)
        self.norm, self.dropout = nn.LayerNorm(width), Dropout(dropout)

    def forward(self, sources: list[Regions]) -> Tensor:
        parts = [part for x, real in sources for part in (x[:, 0], (x * real[..., None]).sum(1) / real.sum(1)[:, None])]
        parts = [nn.functional.layer_norm(part, part.shape[1:]) for part in parts]
        return self.norm(self.linear(self.dropout(torch.cat(parts, 1))))


class Recurrent(Generator):
    """A cached step and teacher forcing are one computation, `_unroll`, over one position or over all."""

    @abstractmethod
    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor, rows: list[int]) -> tuple[Tensor, Tensors]:
        """Packed previous tokens [M], `rows[t]` of them at step t -> logits [M, V], and for one step the state."""

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        return self._unroll(memory, state, previous, [len(previous)])

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        return self._unroll(memory, self.start(memory, previous.shape[1]), packing.pack(previous), packing.rows)[0]


class ShowTell(Recurrent):
    """Vinyals et al. (2015), modernised: the image enters the gates of every step, and scales and shifts the output."""

    def __init__(self, vocab_size: int, feature_widths: list[int], dropout: float, width: int) -> None:
        super().__init__()
        self.summary, self.words = Summary(feature_widths, width, dropout), TiedWords(vocab_size, width)
        nn.init.zeros_(self.words.bias)  # the image reaches the output directly, so Zipf's law is not needed
        self.from_input, self.from_hidden = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width, bias=False)
        self.from_image, self.query = nn.Linear(width, 6 * width), nn.Linear(width, width)
        self.norm, self.dropout = nn.LayerNorm(width), Dropout(dropout)

    def encode(self, inputs: list[Regions]) -> Tensors:
        image = self.summary(inputs)
        scale, shift, gates = self.from_image(image).tensor_split([image.shape[1], 2 * image.shape[1]], 1)
        return {"gates": 0.5 * gates, "scale": scale, "shift": 0.1 * shift}  # small at first, beside the words

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {name: torch.zeros_like(memory["scale"]) for name in "hc"}

    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor, rows: list[int]) -> tuple[Tensor, Tensors]:
        gates, scale, shift = memory["gates"], memory["scale"], memory["shift"]
        if len(rows) > 1:
            index = torch.cat([torch.arange(n, device=previous.device) for n in rows])
            gates, scale, shift = (x.index_select(0, index) for x in (gates, scale, shift))
        gates = self.from_input(self.words.embed(previous)).add_(gates)
        hidden, c = lstm_scan(gates, self.from_hidden.weight, state["h"], state["c"], rows)
        output = self.norm(hidden + self.query(hidden) * scale + shift)
        return self.words.logits(self.dropout(output)), {"h": hidden, "c": c}
