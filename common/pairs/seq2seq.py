"""The LSTM encoder-decoder with Luong's attention. It serves as the actor, and with `critic=True` as the critic."""

import torch
from torch import Tensor, nn

from common.data.batches import Tensors
from common.models.generator import Generator
from common.models.layers import Encoder, Words, lstm, lstm_cell
from common.scoring import teacher_force


class Seq2Seq(Generator):
    """`vocab_sizes` are those of the inputs and of the outputs. A `critic` outputs one value in place of logits.

    `modern` makes it learn faster than the papers' model. It adds scaled and tied word vectors, dropout on them, a
    residual connection around the encoder, and layer norms.
    """

    def __init__(
        self,
        vocab_sizes: tuple[int, int],
        dropout: float,
        width: int,
        embed_width: int,
        layers: int,
        brnn: str,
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
        self.encoder = Encoder(source_words, width, dropout, layers, brnn, shortcut=modern)

        # The decoder. Each of `cells` computes one LSTM layer's gates from the layer's input and its previous state.
        # In the first layer, `from_word` adds the word's share of the gates and the bias. That layer's only other
        # input is the previous step's output, with input feeding.
        self.from_word = nn.Linear(embed_width, 4 * width)
        self.cells = nn.ModuleList([nn.Linear(self.feed_width + width, 4 * width, bias=False)])
        for _ in range(layers - 1):
            self.cells.append(nn.Linear(2 * width, 4 * width))

        # Attention, and the output layers.
        self.query = nn.Linear(width, width, bias=False) if attention else None
        combined = 2 * width if attention else width
        self.combine = nn.Linear(combined, output_width, bias=False) if attention or modern else None
        self.norm = nn.LayerNorm(output_width) if modern else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.word_dropout = nn.Dropout(dropout if modern else 0.0)
        self.head = nn.Linear(output_width, 1 if critic else target_size)
        if tied:
            self.head.weight = self.words.weight

    def encode(self, inputs: Tensor) -> Tensors:
        states, real, h, c = self.encoder(self.bucketed(inputs))
        memory = {"h": h, "c": c}  # the encoder's last states, from which the decoder starts
        if self.query:
            memory["states"] = states
            memory["padding"] = torch.where(real, 0.0, -torch.inf)[:, None]  # [B, 1, S], added to attention's scores
        return memory

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        state = {}
        for layer in range(len(self.cells)):
            state[f"h{layer}"] = memory["h"][:, layer]
            state[f"c{layer}"] = memory["c"][:, layer]
        if self.feed_width:
            state["feed"] = memory["h"].new_zeros(len(memory["h"]), self.feed_width)
        return state

    def _attend(self, memory: Tensors, hidden: Tensor) -> Tensor:
        """The top layer's states [N, T, H], with attention's context vectors concatenated in front: [N, T, 2H]."""
        if self.query is None:
            return hidden
        states = memory["states"]  # [N, S, H]
        scores = torch.baddbmm(memory["padding"], self.query(hidden), states.mT, alpha=self.scale)
        context = scores.softmax(2) @ states
        return torch.cat([context, hidden], 2)

    def _combine(self, attended: Tensor) -> Tensor:
        """Mix the context vector and the hidden state into the input of the output layer."""
        if self.combine is None:
            return attended
        combined = self.combine(attended).tanh()
        return self.dropout(self.norm(combined))

    def _layer_by_layer(self, memory: Tensors, state: Tensors, words: Tensor) -> Tensor:
        """Without input feeding, each layer can run over the whole sequence, and all steps can attend at once."""
        x = words
        for layer, cell in enumerate(self.cells):
            assert isinstance(cell, nn.Linear)
            if layer == 0:
                weights = self.from_word.weight, cell.weight, self.from_word.bias
            else:
                from_input, from_hidden = cell.weight.chunk(2, 1)
                weights = from_input, from_hidden, cell.bias
            h, c = f"h{layer}", f"c{layer}"
            x, state[c] = lstm(x, *weights, state[h], state[c])
            state[h] = x[:, -1]
            x = self.dropout(x)
        return self._attend(memory, x)

    def _token_by_token(self, memory: Tensors, state: Tensors, words: Tensor) -> Tensor:
        """With input feeding, each step reads the output of the one before it."""
        outputs = []
        for from_word in self.from_word(words).unbind(1):
            x = state["feed"]
            for layer, cell in enumerate(self.cells):
                h, c = f"h{layer}", f"c{layer}"
                gates = cell(torch.cat([x, state[h]], 1))
                if layer == 0:
                    gates = gates + from_word
                state[h], state[c] = lstm_cell(gates, state[c])
                x = self.dropout(state[h])
            attended = self._attend(memory, x[:, None])
            state["feed"] = self._combine(attended)[:, 0]
            outputs.append(state["feed"])
        return torch.stack(outputs, 1)

    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor) -> tuple[Tensor, Tensors]:
        """Previous tokens [N, T] -> what `to_logits` reads [N, T, D], and the last state."""
        words = self.word_dropout(self.words(previous))
        state = dict(state)  # a copy, as the two methods below change it in place
        if self.feed_width:
            return self._token_by_token(memory, state, words), state
        return self._layer_by_layer(memory, state, words), state

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        x, state = self._unroll(memory, state, previous[:, None])
        return self.to_logits({"x": x[:, 0]}), state

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        x, _ = self._unroll(memory, self.start(memory, 0), previous)
        return {"x": x}

    def to_logits(self, outputs: Tensors) -> Tensor:
        x = outputs["x"]
        if not self.feed_width:  # with input feeding, `_token_by_token` has already called `_combine`
            x = self._combine(x)
        return self.head(x)

    def values(self, sources: Tensor, tokens: Tensor) -> Tensor:
        """The critic's value before each token [B, K, T], with 0 on padding."""

        def outputs_of(memory: Tensors, previous: Tensor) -> Tensors:
            outputs = self.outputs(memory, previous)
            return outputs | {"value": self.to_logits(outputs)[..., 0]}

        memory = self.encode(sources)
        return teacher_force(self, memory, tokens, outputs_of=outputs_of).output("value")
