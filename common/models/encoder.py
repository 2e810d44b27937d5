"""Word vectors, and the LSTM or GRU that reads them."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from common import padding
from common.models.generator import Dropout
from common.models.recurrence import at_every_step, gru_cell, lstm_cell, whole_sequence
from common.padding import Packing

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


class _Texts(Packing):
    """The packing of texts that come in any order. `real` [B, S] is their mask."""

    def __init__(self, real: Tensor) -> None:
        self.real = real
        self._order: Tensor | None = None
        if padding.reads_are_free(real):
            self._order = padding.longest_first(real)
            real = real[self._order]
        super().__init__(real)

    def pack(self, x: Tensor) -> Tensor:
        if self._order is not None:
            x = x[self._order]
        return super().pack(x)

    def unpack(self, x: Tensor) -> Tensor:
        x = super().unpack(x)
        if self._order is not None:
            x = x.index_select(0, self._order.argsort())
        return x

    def mirror_and_ends(self) -> tuple[Tensor, Tensor]:
        """Indices into the packed tokens: one that reverses every text [M], and each text's last token [B]."""
        places = self.unpack(torch.arange(sum(self.rows), device=self.real.device))  # [B, S]
        last = self.real.sum(1, keepdim=True) - 1
        positions = torch.arange(self.real.shape[1], device=self.real.device)
        mirrored = (last - positions).clamp(min=0)
        return self.pack(places.gather(1, mirrored)), places.gather(1, last)[:, 0]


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

    def forward(self, x: Tensor, texts: _Texts) -> _Read:
        """Packed inputs [M, E] -> for each direction: its states [M, units], and its final h and c [B, units].

        A GRU's c is its h.
        """
        if padding.reads_are_free(x):
            return self._step_by_step(x, texts)
        return self._all_at_once(x, texts.real.T)

    def _step_by_step(self, x: Tensor, texts: _Texts) -> _Read:
        """The second direction reads the mirrored texts, so that both run as one batched product."""
        mirror, ends = texts.mirror_and_ends()
        x = torch.stack([x, x.index_select(0, mirror)]) if self.directions == 2 else x[None]

        h = c = x.new_zeros(self.directions, texts.rows[0], self.units)
        from_hidden = at_every_step(self.from_hidden.mT)
        hs = []
        cs = []
        for gates in torch.baddbmm(self.bias, x, self.from_input).split(texts.rows, 1):
            n = gates.shape[1]
            if n < h.shape[1]:  # some texts have ended
                h = h[:, :n]
                c = c[:, :n]
            if self.gru:
                h = c = gru_cell(gates, from_hidden(h), h)
            else:
                h, c = lstm_cell(gates + from_hidden(h), c)
            hs.append(h)
            cs.append(c)
        h = torch.cat(hs, 1)
        c = torch.cat(cs, 1)

        states = list(h.unbind())
        if self.directions == 2:
            states[1] = states[1].index_select(0, mirror)
        return states, h[:, ends].unbind(), c[:, ends].unbind()

    def _all_at_once(self, x: Tensor, real: Tensor) -> _Read:
        """One fused call over texts and padding alike, which needs no lengths on the host. `real` is [S, B].

        One more input, 1 on padding, saturates the gates there so that an LSTM's c or a GRU's h passes unchanged.
        """
        hold = torch.zeros_like(self.bias)
        first_gate, second_gate = hold.split(self.units, 2)[:2]
        second_gate.fill_(_SATURATED)  # an LSTM's forget gate, a GRU's keep gate
        if not self.gru:
            first_gate.fill_(-_SATURATED)  # the input gate
        from_input = torch.cat([self.from_input, hold], 1)
        x = torch.cat([x.unflatten(0, real.shape), ~real[..., None]], 2)

        zeros = x.new_zeros(self.directions, real.shape[1], self.units)
        first_c = None if self.gru else zeros
        every_h, h, c = whole_sequence(x, from_input.mT, self.from_hidden.mT, self.bias[:, 0], zeros, first_c)
        states = every_h.chunk(self.directions, 2)

        # An LSTM's h does change on padding. Backwards, it stays 0 there. Forwards, take it from the last word.
        final_h = list(h.unbind())
        if not self.gru:
            is_last = real & ~nn.functional.pad(real[1:], (0, 0, 0, 1))
            final_h[0] = (states[0] * is_last[..., None]).sum(0)
        return [state.flatten(0, 1) for state in states], final_h, c.unbind()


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
        self.dropout = Dropout(dropout)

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
        tokens = padding.trim(tokens)
        real = tokens != padding.PAD
        real[:, :1].fill_(True)  # an empty text reads as one PAD
        texts = _Texts(real)

        words = self.words(texts.pack(tokens))
        if self.shortcut:
            words = self.dropout(words)
        if features is not None:
            words = torch.cat([words, texts.pack(features[:, : tokens.shape[1]])], 1)

        x = words
        final_h = []
        final_c = []
        for i, layer in enumerate(self.layers):
            if i > 0:
                x = self.dropout(x)
            states, h, c = layer(x, texts)
            x = self._merge(states)
            final_h.append(self._merge(h))
            final_c.append(self._merge(c))

        if self.shortcut:
            x = x + self.shortcut(words)
        return texts.unpack(self.norm(x)), real, torch.stack(final_h, 1), torch.stack(final_c, 1)
