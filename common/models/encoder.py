"""Word vectors, and the LSTM or GRU that reads them."""

from typing import Literal

import torch
from torch import Tensor, nn

from common import padding
from common.models.generator import Dropout
from common.models.recurrence import at_every_step, gru_cell, lstm_cell
from common.padding import Packing

Directions = Literal["concat", "sum", "off"]


class Words(nn.Embedding):
    """With `scaled`, the table holds the vectors over the root of their width: it learns faster, and can be tied."""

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
    """Both directions run as one batched product."""

    def __init__(self, directions: int, input_width: int, units: int, gru: bool) -> None:
        super().__init__()
        self.gru = gru
        self.from_input, self.from_hidden, self.bias = (
            nn.Parameter(torch.empty(directions, rows, (4 - gru) * units).uniform_(-(units**-0.5), units**-0.5))
            for rows in (input_width, units, 1)
        )

    def forward(self, x: Tensor, rows: list[int]) -> tuple[Tensor, Tensor]:
        """Packed inputs [directions, M, E] -> every step's h and c [directions, M, units]. A GRU's c is its h."""
        h = c = x.new_zeros(len(x), rows[0], self.from_hidden.shape[1])
        from_hidden, hs, cs = at_every_step(self.from_hidden.mT), [], []
        for gates in torch.baddbmm(self.bias, x, self.from_input).split(rows, 1):
            if (n := gates.shape[1]) < h.shape[1]:
                h, c = h[:, :n], c[:, :n]
            if self.gru:
                h = c = gru_cell(gates, from_hidden(h), h)
            else:
                h, c = lstm_cell(gates + from_hidden(h), c)
            hs.append(h)
            cs.append(c)
        return torch.cat(hs, 1), torch.cat(cs, 1)


class Encoder(nn.Module):
    """An LSTM or GRU that padding never reaches. Unlike `nn.LSTM` on packed sequences, it needs no lengths on the host.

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
        self.words, self.brnn, self.dropout = words, brnn, Dropout(dropout)
        directions, units = 1 if brnn == "off" else 2, width // 2 if brnn == "concat" else width
        inputs = [words.embedding_dim + extra, *[width] * (layers - 1)]
        self.layers = nn.ModuleList(_Layer(directions, input_width, units, gru) for input_width in inputs)
        self.shortcut = nn.Linear(inputs[0], width) if shortcut else None
        self.norm = nn.LayerNorm(width) if shortcut else nn.Identity()

    def _merge(self, forward: Tensor, backward: Tensor) -> Tensor:
        if self.brnn == "off":
            return forward
        return torch.cat([forward, backward], -1) if self.brnn == "concat" else forward + backward

    def forward(self, tokens: Tensor, features: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """tokens [B, S] -> states [B, S, H], which are real [B, S], and each layer's final h and c [B, layers, H]."""
        tokens = padding.trim(tokens)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        real = (tokens != padding.PAD) | (positions == 0)  # an empty text reads as one PAD
        order = padding.longest_first(real)
        packing, last = Packing(real[order]), real[order].sum(1, keepdim=True) - 1
        packed = packing.pack(tokens[order])
        places = packing.unpack(torch.arange(len(packed), device=tokens.device))  # [B, S]: where each token is packed
        mirror = packing.pack(places.gather(1, torch.where(positions <= last, last - positions, positions)))
        restore = order.argsort()
        ends, finals = places.gather(1, last)[restore, 0], []
        x = words = self.dropout(self.words(packed)) if self.shortcut else self.words(packed)
        if features is not None:
            x = words = torch.cat([words, packing.pack(features[order, : tokens.shape[1]])], 1)
        for i, layer in enumerate(self.layers):
            x = self.dropout(x) if i else x
            h, c = layer(x[None] if self.brnn == "off" else torch.stack([x, x.index_select(0, mirror)]), packing.rows)
            x = self._merge(h[0], h[-1].index_select(0, mirror))
            finals.append([self._merge(state[0], state[-1]) for state in (h[:, ends], c[:, ends])])
        x = self.norm(x + self.shortcut(words) if self.shortcut else x)
        h, c = (torch.stack(states, 1) for states in zip(*finals, strict=True))
        return packing.unpack(x).index_select(0, restore), real, h, c
