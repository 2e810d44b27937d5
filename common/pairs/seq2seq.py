"""The LSTM encoder-decoder with Luong's attention. With one output instead of a vocabulary, it is the critic."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from common.models.encoder import Directions, Encoder, Words
from common.models.generator import Dropout, Generator, Position, Tensors, once_per_rollout
from common.models.head import Head
from common.models.recurrence import Lstm, at_every_step, first_rows
from common.padding import OneStep, Packing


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
        self.head = Head(output_width, 1 if critic else target_size)
        if tied:
            self.head.weight = self.words.weight

    def encode(self, inputs: Tensor) -> Tensors:
        states, real, h, c = self.encoder(inputs)
        if self.query is None:
            return {"h": h, "c": c}
        padding = torch.where(real, 0.0, -torch.inf)[:, None]  # [B, 1, S], added to attention's scores
        return {"h": h, "c": c, "states": states, "real": real, "padding": padding}

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        state = {}
        for layer in range(len(self.cells)):
            state[f"h{layer}"] = memory["h"][:, layer]
            state[f"c{layer}"] = memory["c"][:, layer]
        if self.feed_width:
            state["feed"] = memory["h"].new_zeros(len(memory["h"]), self.feed_width)
        return state

    @once_per_rollout
    def _lstms(self) -> list[Lstm]:
        """One for each layer. The first has two inputs with input feeding, and the others read the layer below."""
        lstms = []
        for layer, cell in enumerate(self.cells):
            assert isinstance(cell, nn.Linear)
            if layer > 0:
                from_below, from_hidden = cell.weight.chunk(2, 1)
                lstms.append(Lstm([from_below], from_hidden, cell.bias))
            elif self.feed_width:
                from_feed, from_hidden = cell.weight.tensor_split([self.feed_width], 1)
                lstms.append(Lstm([self.from_word.weight, from_feed], from_hidden, self.from_word.bias))
            else:
                lstms.append(Lstm([self.from_word.weight], cell.weight, self.from_word.bias))
        return lstms

    def _output_layers(self, memory: Tensors) -> Callable[[Tensor, Packing], Tensor]:
        """The map from the top layer's packed states [M, H] to what the head reads [M, D]. Steps can share it."""
        if self.combine is None:
            return lambda hidden, packing: hidden
        combine = at_every_step(self.combine.weight)
        if self.query is None:
            return lambda hidden, packing: self.dropout(self.norm(combine(hidden).tanh()))

        query = at_every_step(self.query.weight)
        score_states = at_every_step(memory["states"])
        mix_states = at_every_step(memory["states"].mT)

        def attend_and_combine(hidden: Tensor, packing: Packing) -> Tensor:
            scores = score_states(packing.unpack(query(hidden)))  # [N, T, S]
            scores = first_rows(memory["padding"], len(scores)).add(scores, alpha=self.scale)
            context = packing.pack(mix_states(scores.softmax(2)))
            combined = combine(torch.cat([context, hidden], 1))
            return self.dropout(self.norm(combined.tanh()))

        return attend_and_combine

    def _layer_by_layer(self, memory: Tensors, state: Tensors, words: Tensor, packing: Packing) -> Tensor:
        """Without input feeding no step waits for attention, so each layer runs whole, and all steps attend at once."""
        x = words
        for layer, lstm in enumerate(self._lstms()):
            h, c = f"h{layer}", f"c{layer}"
            from_x = lstm.inputs[0](x)
            state[h], state[c] = lstm.scan([from_x], state[h], state[c], packing.rows)
            x = self.dropout(state[h])
        return self._output_layers(memory)(x, packing)

    def _token_by_token(self, memory: Tensors, state: Tensors, words: Tensor, packing: Packing) -> Tensor:
        """With input feeding, each step reads the output of the one before it."""
        lstms = self._lstms()
        output_layers = self._output_layers(memory)
        from_word = lstms[0].inputs[0]

        outputs = []
        for word in from_word(words).split(packing.rows):
            x = first_rows(state["feed"], len(word))
            for layer, lstm in enumerate(lstms):
                h, c = f"h{layer}", f"c{layer}"
                from_x = lstm.inputs[-1](x)
                inputs = [word, from_x] if layer == 0 else [from_x]  # only the first layer reads the word
                state[h], state[c] = lstm.step(inputs, state[h], state[c])
                x = self.dropout(state[h])
            state["feed"] = output_layers(x, OneStep(x))
            outputs.append(state["feed"])
        return torch.cat(outputs)

    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor, packing: Packing) -> tuple[Tensor, Tensors]:
        """Previous tokens [N, T] -> what the head reads [M, D], and if T is 1 the next state."""
        words = self.word_dropout(self.words(packing.pack(previous)))
        state = dict(state)  # both ways overwrite it
        if self.feed_width:
            return self._token_by_token(memory, state, words, packing), state
        return self._layer_by_layer(memory, state, words, packing), state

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
