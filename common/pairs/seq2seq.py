"""The LSTM encoder-decoder with Luong's attention. With one output instead of a vocabulary, it is the critic."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from common.models.encoder import Directions, Encoder, Words
from common.models.generator import Dropout, Generator, Position, Tensors
from common.models.recurrence import at_every_step, first_rows, lstm_cell
from common.padding import OneStep, Packing


def _attend(queries: Tensor, states: Tensor, real: Tensor) -> Tensor:
    """Queries [N, T, H] on the source's states [N, S, H], of which `real` [N, S] are no padding -> [N, T, H]."""
    if states.is_cpu:  # for one wide head, the fused kernel is the slower there
        scores = queries @ states.mT
        return scores.masked_fill(~real[:, None], -torch.inf).softmax(2) @ states
    states = states[:, None]
    return scaled_dot_product_attention(queries[:, None], states, states, real[:, None, None], scale=1)[:, 0]


class Seq2Seq(Generator):
    """`modern` adds what learns faster: scaled and tied word vectors, their dropout, a shortcut and layer norms."""

    def __init__(
        self,
        vocab_sizes: tuple[int, int],
        dropout: float,
        width: int,
        embed_width: int,
        layers: int,
        brnn: Directions,
        attention: bool,
        input_feeding: bool,
        modern: bool,
        critic: bool = False,
    ) -> None:
        super().__init__()
        source_size, target_size = vocab_sizes
        tied = modern and not critic
        output_width = embed_width if tied else width
        self.feed_width = output_width if input_feeding else 0
        self.scale = width**-0.5 if modern else 1.0

        source_words = Words(source_size, embed_width, scaled=modern)
        self.words = Words(target_size, embed_width, scaled=modern)
        self.encoder = Encoder(source_words, width, layers, brnn, dropout, shortcut=modern)

        # The decoder. A cell reads its input and its own state. For the first, that input is the fed output,
        # and the word and the bias come in through `from_word`.
        self.from_word = nn.Linear(embed_width, 4 * width)
        self.cells = nn.ModuleList([nn.Linear(self.feed_width + width, 4 * width, bias=False)])
        for _ in range(layers - 1):
            self.cells.append(nn.Linear(2 * width, 4 * width))

        # Attention, and the output layers.
        self.query: nn.Linear | None = None
        self.combine: nn.Linear | None = None
        if attention:
            self.query = nn.Linear(width, width, bias=False)
            self.combine = nn.Linear(2 * width, output_width, bias=False)
        elif modern:
            self.combine = nn.Linear(width, output_width, bias=False)
        self.norm = nn.LayerNorm(output_width) if modern else nn.Identity()
        self.dropout = Dropout(dropout)
        self.word_dropout = Dropout(dropout if modern else 0.0)
        self.head = nn.Linear(output_width, 1 if critic else target_size)
        if tied:
            self.head.weight = self.words.weight

    def encode(self, inputs: Tensor) -> Tensors:
        states, real, h, c = self.encoder(inputs)
        if self.query is None:
            return {"h": h, "c": c}
        return {"h": h, "c": c, "states": states, "real": real}

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        h = memory["h"]  # [N, layers, H]
        return {"h": h, "c": memory["c"], "feed": h.new_zeros(len(h), self.feed_width)}

    def _output(self, memory: Tensors, hidden: Tensor, packing: Packing) -> Tensor:
        """The top layer's packed states [M, H] -> what the head reads."""
        if self.query is not None:
            queries = packing.unpack(self.query(hidden) * self.scale)
            states = first_rows(memory["states"], len(queries))
            context = _attend(queries, states, memory["real"][: len(queries)])
            hidden = torch.cat([packing.pack(context), hidden], 1)
        if self.combine is None:
            return hidden
        return self.dropout(self.norm(self.combine(hidden).tanh()))

    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor, packing: Packing) -> tuple[Tensor, Tensors]:
        """Previous tokens [N, T] -> what the head reads [M, D], and the state after the last step."""
        h = list(state["h"].unbind(1))
        c = list(state["c"].unbind(1))
        feed = state["feed"]
        words = self.word_dropout(self.words(packing.pack(previous)))
        cells = [(at_every_step(cell.weight), cell.bias) for cell in self.cells if isinstance(cell, nn.Linear)]

        steps = []
        for from_word in self.from_word(words).split(packing.rows):
            rows = len(from_word)
            x = first_rows(feed, rows)
            for layer, (cell, bias) in enumerate(cells):
                gates = cell(torch.cat([x, first_rows(h[layer], rows)], 1))
                gates = gates + (from_word if layer == 0 else bias)
                h[layer], c[layer] = lstm_cell(gates, first_rows(c[layer], rows))
                x = self.dropout(h[layer])
            if self.feed_width:
                x = feed = self._output(memory, x, OneStep(x))
            steps.append(x)

        outputs = torch.cat(steps)
        if not self.feed_width:  # no step waited for attention, so all attend at once
            outputs = self._output(memory, outputs, packing)
        return outputs, {"h": torch.stack(h, 1), "c": torch.stack(c, 1), "feed": feed}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        outputs, state = self._unroll(memory, state, previous[:, None], OneStep(previous))
        return self.head(outputs), state

    def outputs(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        """Teacher forcing, up to the head."""
        state = self.start(memory, previous.shape[1])
        outputs, _ = self._unroll(memory, state, previous, packing)
        return outputs

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        return self.head(self.outputs(memory, previous, packing))
