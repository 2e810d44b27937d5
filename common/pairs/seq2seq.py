"""The LSTM encoder-decoder with Luong's attention. With one output instead of a vocabulary, it is the critic."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from common.models.encoder import Directions, Encoder, Words
from common.models.generator import Dropout, Generator, Position, Tensors
from common.models.recurrence import at_every_step, first_rows, lstm_cell
from common.padding import Packing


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
        source_words, self.words = (Words(size, embed_width, scaled=modern) for size in vocab_sizes)
        self.encoder = Encoder(source_words, width, layers, brnn, dropout, shortcut=modern)
        tied = modern and not critic
        output_width = embed_width if tied else width
        self.feed_width, self.scale = output_width * input_feeding, width**-0.5 if modern else 1.0
        self.from_word = nn.Linear(embed_width, 4 * width)
        self.cells = nn.ModuleList(
            nn.Linear(width + (width if i else self.feed_width), 4 * width, bias=i > 0) for i in range(layers)
        )
        self.query = nn.Linear(width, width, bias=False) if attention else None
        self.combine = nn.Linear((1 + attention) * width, output_width, bias=False) if attention or modern else None
        self.norm = nn.LayerNorm(output_width) if modern else nn.Identity()
        self.dropout, self.word_dropout = Dropout(dropout), Dropout(dropout * modern)
        self.head = nn.Linear(output_width, 1 if critic else vocab_sizes[1])
        if tied:
            self.head.weight = self.words.weight

    def encode(self, inputs: Tensor) -> Tensors:
        states, real, h, c = self.encoder(inputs)
        return {"h": h, "c": c} | ({"states": states, "real": real} if self.query else {})

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {"h": memory["h"], "c": memory["c"], "feed": memory["h"].new_zeros(len(memory["h"]), self.feed_width)}

    def _output(self, memory: Tensors, d: Tensor, packing: Packing | None) -> Tensor:
        """The decoder's states [M, H], packed or else from one step of the first M rows -> what the head reads."""
        if self.query:
            query = self.query(d) * self.scale
            query = packing.unpack(query) if packing else query[:, None]
            states, real = first_rows(memory["states"], len(query)), memory["real"][: len(query), None]
            if states.is_cpu:  # for one wide head, the fused kernel is the slower there
                context = (query @ states.mT).masked_fill(~real, -torch.inf).softmax(2) @ states
            else:
                query, states = query[:, None], states[:, None]
                context = scaled_dot_product_attention(query, states, states, real[:, None], scale=1)[:, 0]
            d = torch.cat([packing.pack(context) if packing else context[:, 0], d], 1)
        return self.dropout(self.norm(self.combine(d).tanh())) if self.combine else d

    def _unroll(
        self, memory: Tensors, state: Tensors, previous: Tensor, packing: Packing | None
    ) -> tuple[Tensor, Tensors]:
        h, c, feed, steps = list(state["h"].unbind(1)), list(state["c"].unbind(1)), state["feed"], []
        words = self.word_dropout(self.words(packing.pack(previous) if packing else previous))
        cells = [(at_every_step(cell.weight), cell.bias) for cell in self.cells if isinstance(cell, nn.Linear)]
        for gates in self.from_word(words).split(packing.rows if packing else len(words)):
            n = len(gates)
            x = first_rows(feed, n)
            for i, (cell, bias) in enumerate(cells):
                summed = cell(torch.cat([x, first_rows(h[i], n)], 1))
                h[i], c[i] = lstm_cell(summed + (bias if i else gates), first_rows(c[i], n))
                x = self.dropout(h[i])
            if self.feed_width:
                x = feed = self._output(memory, x, None)
            steps.append(x)
        # Without input feeding, no step waits for attention, so all attend at once.
        outputs = torch.cat(steps) if self.feed_width else self._output(memory, torch.cat(steps), packing)
        return outputs, {"h": torch.stack(h, 1), "c": torch.stack(c, 1), "feed": feed}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        outputs, state = self._unroll(memory, state, previous, None)
        return self.head(outputs), state

    def outputs(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        """Teacher forcing, up to the head."""
        return self._unroll(memory, self.start(memory, previous.shape[1]), previous, packing)[0]

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        return self.head(self.outputs(memory, previous, packing))
