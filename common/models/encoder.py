"""Word vectors, and the LSTM or GRU that reads them."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from common.models.recurrence import whole_sequence
from common.padding import PAD

Directions = Literal["concat", "sum", "off"]
_Read = tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]  # states, final h and final c, by direction

_SATURATED = 1e4  # added to a gate's logit, this makes its sigmoid exactly 1; subtracted, exactly 0


class Words(nn.Embedding):
    """Word vectors. With `scaled`, the table holds them divided by sqrt(width): it learns faster, and can be tied."""

    def __init__(self, vocab_size: int, width: int, scaled: bool = True) -> None:
        super().__init__(vocab_size, width)
        self.scale = width**0.5 if scaled else 1.0
        nn.init.normal_(self.weight, std=0.5 / self.scale)

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * self.scale

    @torch.no_grad()
    def overwrite(self, ids: Tensor, vectors: Tensor) -> None:
        self.weight[ids] = vectors / self.scale


class _Layer(nn.Module):
    """One layer of the encoder, in one direction or in both."""

    def __init__(self, directions: int, input_width: int, units: int, gru: bool) -> None:
        super().__init__()
        self.gru = gru
        self.directions = directions
        self.units = units
        gates = 3 if gru else 4
        bound = units**-0.5

        def weight(rows: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(directions, rows, gates * units).uniform_(-bound, bound))

        self.from_input = weight(input_width)
        self.from_hidden = weight(units)
        self.bias = weight(1)

    def forward(self, x: Tensor, real: Tensor) -> _Read:
        """Inputs [S, B, E] -> for each direction: its states [S, B, units], and its final h and c [B, units].

        It is one call over texts and padding alike, which needs no lengths on the host. One more input, 1 where `real`
        [S, B] is not, saturates the gates there so that an LSTM's c or a GRU's h passes unchanged. A GRU's c is its h.
        """
        hold = torch.zeros_like(self.bias)
        first_gate, second_gate = hold.split(self.units, 2)[:2]
        second_gate.fill_(_SATURATED)  # an LSTM's forget gate, a GRU's keep gate
        if not self.gru:
            first_gate.fill_(-_SATURATED)  # the input gate
        from_input = torch.cat([self.from_input, hold], 1)
        x = torch.cat([x, ~real[..., None]], 2)

        zeros = x.new_zeros(self.directions, real.shape[1], self.units)
        first_c = None if self.gru else zeros
        every_h, h, c = whole_sequence(x, from_input.mT, self.from_hidden.mT, self.bias[:, 0], zeros, first_c)
        states = every_h.chunk(self.directions, 2)

        # An LSTM's h does change on padding. Backwards, it stays 0 there. Forwards, take it from the last word.
        final_h = list(h.unbind())
        if not self.gru:
            is_last = real & ~nn.functional.pad(real[1:], (0, 0, 0, 1))
            final_h[0] = (states[0] * is_last[..., None]).sum(0)
        return states, final_h, c.unbind()


class Encoder(nn.Module):
    """An LSTM or GRU whose results do not depend on padding.

    With `shortcut`, each state also gets its own word's vector, and is normalised.
    `extra` is the number of features that stand beside each word.
    """

    def __init__(
        self,
        words: Words,
        width: int,
        layers: int,
        brnn: Directions,
        dropout: float,
        shortcut: bool = True,
        gru: bool = False,
        extra: int = 0,
    ) -> None:
        super().__init__()
        self.words = words
        self.brnn = brnn
        self.dropout = nn.Dropout(dropout)

        directions = 1 if brnn == "off" else 2
        units = width // 2 if brnn == "concat" else width
        input_width = words.embedding_dim + extra
        self.layers = nn.ModuleList([_Layer(directions, input_width, units, gru)])
        self.layers.extend(_Layer(directions, width, units, gru) for _ in range(layers - 1))

        self.shortcut = nn.Linear(input_width, width) if shortcut else None
        self.norm = nn.LayerNorm(width) if shortcut else nn.Identity()

    def _merge(self, directions: Sequence[Tensor]) -> Tensor:
        if self.brnn == "off":
            return directions[0]
        if self.brnn == "sum":
            return directions[0] + directions[1]
        return torch.cat(list(directions), -1)

    def forward(self, tokens: Tensor, features: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """tokens [B, S] -> states [B, S, H], which are real [B, S], and each layer's final h and c [B, layers, H]."""
        real = tokens != PAD
        real[:, :1].fill_(True)  # an empty text reads as one PAD

        words = self.words(tokens.T)  # [S, B, E]
        if self.shortcut:
            words = self.dropout(words)
        if features is not None:
            words = torch.cat([words, features.transpose(0, 1)], 2)

        x = words
        final_h = []
        final_c = []
        for i, layer in enumerate(self.layers):
            if i > 0:
                x = self.dropout(x)
            states, h, c = layer(x, real.T)
            x = self._merge(states)
            final_h.append(self._merge(h))
            final_c.append(self._merge(c))

        if self.shortcut:
            x = x + self.shortcut(words)
        every_state = self.norm(x).transpose(0, 1).contiguous()
        return every_state, real, torch.stack(final_h, 1), torch.stack(final_c, 1)
