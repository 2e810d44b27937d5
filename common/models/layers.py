"""Layers that several tasks use: LSTM and GRU functions, a text encoder, and a bag of words.

An LSTM's gates are stored as input, forget, output, new; a GRU's as reset, keep, new.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, linear, normalize, pad

from common.errors import InputError
from common.padding import FIRST_WORD, PAD

_SATURATED = 1e4  # added to a gate's logit, this makes its sigmoid exactly 1; subtracted, exactly 0
_STEM_LETTERS = 4
_PAIR_BUCKETS = 2**15  # pairs of words are hashed into so many vectors
_PRIME = 1_000_003


def lstm_cell(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The summed gates [..., 4H] and the old c -> the new h and c [..., H]."""
    i, f, o, g = gates.chunk(4, -1)
    new = g.contiguous().tanh()
    c = f.sigmoid() * c + i.sigmoid() * new
    return o.sigmoid() * c.tanh(), c


def gru_cell(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> Tensor:
    """The input's and the state's contributions to the gates [..., 3H] -> the new state [..., H]."""
    gate_width = 2 * h.shape[-1]
    input_gates, input_new = from_input.split(gate_width, -1)
    hidden_gates, hidden_new = from_hidden.split(gate_width, -1)
    gates = (input_gates + hidden_gates).sigmoid()
    reset, keep = gates.chunk(2, -1)
    new = input_new.addcmul(reset, hidden_new).tanh()
    return new.to(h.dtype).lerp(h, keep.to(h.dtype))


def _in_torch_order(weight: Tensor) -> Tensor:
    """torch orders an LSTM's gates [D, G, ...] as input, forget, new, output."""
    i, f, o, g = weight.chunk(4, 1)
    return torch.cat([i, f, g, o], 1)


def _in_one_buffer(from_input: Tensor, from_hidden: Tensor, bias: Tensor) -> list[Tensor]:
    """Each direction's two matrices and two biases, as views of one buffer in cuDNN's layout: the biases come last.

    Otherwise cuDNN makes that copy itself, and warns at every call.
    """
    matrices = []
    biases = []
    for direction, its_bias in enumerate(bias):
        matrices += [from_input[direction], from_hidden[direction]]
        biases += [its_bias, torch.zeros_like(its_bias)]
    weights = matrices + biases
    buffer = torch.cat([weight.flatten() for weight in weights])
    parts = buffer.split([weight.numel() for weight in weights])
    views = list(map(Tensor.view_as, parts, weights))
    if len(bias) == 1:
        return views
    return views[:2] + views[4:6] + views[2:4] + views[6:]  # torch takes them direction by direction


def whole_sequence(
    x: Tensor,
    from_input: Tensor,
    from_hidden: Tensor,
    bias: Tensor,
    h: Tensor,
    c: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One call of torch's LSTM, or without `c` of its GRU, along x [T, N, I], in D = 1 or 2 directions.

    The weights are [D, G, I], [D, G, H] and [D, G], and the first state is [D, N, H].
    Returns every step's h [T, N, D * H], and the last h and c [D, N, H]. A GRU's c is its h.
    """
    x = x.to(bias.dtype)
    h = h.to(bias.dtype).contiguous()
    train = torch.is_grad_enabled()  # cuDNN has no backward pass without it, whatever the model's mode
    bidirectional = len(bias) == 2
    options = True, 1, 0.0, train, bidirectional, False  # has_biases, num_layers, dropout, ..., batch_first

    # Run in the weights' precision. Autocast would run cuDNN's RNNs in float16, even when asked for bfloat16.
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        if c is None:
            states, h = torch.gru(x, h, _in_one_buffer(from_input, from_hidden, bias), *options)
            return states, h, h
        weights = map(_in_torch_order, (from_input, from_hidden, bias))
        c = c.to(bias.dtype).contiguous()
        return torch.lstm(x, (h, c), _in_one_buffer(*weights), *options)


def lstm(
    x: Tensor,
    from_input: Tensor,
    from_hidden: Tensor,
    bias: Tensor,
    h: Tensor,
    c: Tensor,
) -> tuple[Tensor, Tensor]:
    """Inputs [N, T, I] and the first state [N, H] -> every h [N, T, H], and the last c."""
    if x.shape[1] == 1:  # a decoder's step, for which reordering the weights would cost more than it saves
        gates = linear(x[:, 0], from_input, bias) + linear(h, from_hidden)
        h, c = lstm_cell(gates, c)
        return h[:, None], c
    one_direction = [tensor[None] for tensor in (from_input, from_hidden, bias, h, c)]
    states, _, c = whole_sequence(x.transpose(0, 1), *one_direction)
    return states.transpose(0, 1), c[0]


class Words(nn.Embedding):
    """Word vectors. With `scaled`, the table holds them divided by sqrt(width): it learns faster, and can be tied."""

    def __init__(self, vocab_size: int, width: int, scaled: bool = True) -> None:
        super().__init__(vocab_size, width)
        self.scale = width**0.5 if scaled else 1.0
        nn.init.normal_(self.weight, std=0.5 / self.scale)

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * self.scale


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
            values = torch.empty(directions, rows, gates * units)
            return nn.Parameter(values.uniform_(-bound, bound))

        self.from_input = weight(input_width)
        self.from_hidden = weight(units)
        self.bias = weight(1)

    def forward(self, x: Tensor, real: Tensor) -> tuple[Sequence[Tensor], ...]:
        """Inputs [S, B, E] -> for each direction: its states [S, B, units], and its final h and c [B, units].

        Packed sequences would need the lengths on the host. Instead, an extra input feature is 1 on padding, where
        `real` [S, B] is False. It saturates the gates, so an LSTM's c or a GRU's h passes over padding unchanged.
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
        weights = from_input.mT, self.from_hidden.mT, self.bias[:, 0]
        every_h, h, c = whole_sequence(x, *weights, zeros, first_c)
        states = every_h.chunk(self.directions, 2)

        # An LSTM's h does change on padding. Backwards, it stays 0 there. Forwards, take it from the last word.
        final_h = list(h.unbind())
        if not self.gru:
            is_last = real & ~pad(real[1:], (0, 0, 0, 1))
            final_h[0] = (states[0] * is_last[..., None]).sum(0)
        return states, final_h, c.unbind()


class Encoder(nn.Module):
    """An LSTM or GRU whose results do not depend on padding.

    With `shortcut`, each state also gets its own word's vector, and is normalised.
    `extra` is the number of features that are appended to each word's vector.
    """

    def __init__(
        self,
        words: Words,
        width: int,
        dropout: float,
        layers: int = 1,
        brnn: str = "concat",
        shortcut: bool = True,
        gru: bool = False,
        extra: int = 0,
    ) -> None:
        super().__init__()
        self.words = words
        self.brnn = brnn
        self.dropout = nn.Dropout(dropout)

        directions = 1 if brnn == "off" else 2
        if brnn == "concat" and width % 2:
            raise InputError(f"a width of {width} must be even, as each direction of its encoder gets half")
        units = width // 2 if brnn == "concat" else width
        input_width = words.embedding_dim + extra
        self.layers = nn.ModuleList([_Layer(directions, input_width, units, gru)])
        for _ in range(1, layers):
            self.layers.append(_Layer(directions, width, units, gru))

        self.shortcut = nn.Linear(input_width, width) if shortcut else None
        self.norm = nn.LayerNorm(width) if shortcut else nn.Identity()

    def _merge(self, directions: Sequence[Tensor]) -> Tensor:
        if self.brnn == "sum":
            return directions[0] + directions[1]
        return torch.cat(list(directions), -1)

    def forward(self, tokens: Tensor, features: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """tokens [B, S] -> states [B, S, H], the padding mask [B, S], and each layer's final h and c [B, layers, H]."""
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


class BagOfWords(nn.Module):
    """The features are a text's words, their first letters, and with `pairs` every two neighbouring words.

    Each counts once, so repeating a word changes nothing. In training, `dropout` leaves whole features out.
    """

    stems: Tensor  # [V]: the feature of each word's first letters

    def __init__(self, words: list[str], width: int, dropout: float, pairs: bool = False) -> None:
        super().__init__()
        self.dropout = dropout
        self.pairs = pairs

        # The table has the rows of the words, then those of the stems, then those of the pairs.
        vocab_size = FIRST_WORD + len(words)
        stem_numbers: dict[str, int] = {}
        stems = [PAD] * FIRST_WORD
        for word in words:
            number = stem_numbers.setdefault(word[:_STEM_LETTERS].lower(), len(stem_numbers))
            stems.append(vocab_size + number)
        self.register_buffer("stems", torch.tensor(stems), persistent=False)
        self.first_pair = vocab_size + len(stem_numbers)
        rows = self.first_pair + (_PAIR_BUCKETS if pairs else 0)
        self.weight = nn.Parameter(0.02 * torch.randn(rows, width))

    def _features(self, tokens: Tensor) -> Tensor:
        """[N, T] -> [N, F]. Special tokens, and ids past the vocabulary, give none."""
        is_word = (tokens >= FIRST_WORD) & (tokens < len(self.stems))
        words = tokens.long() * is_word
        features = [words, self.stems[words]]
        if self.pairs:
            buckets = (words[:, :-1] * _PRIME + words[:, 1:]) % _PAIR_BUCKETS
            is_pair = is_word[:, :-1] & is_word[:, 1:]
            features.append((self.first_pair + buckets) * is_pair)
        ordered = torch.cat(features, 1).sort(1).values
        is_repeat = ordered == pad(ordered, (1, -1))
        return ordered.masked_fill(is_repeat, PAD)

    def forward(self, tokens: Tensor) -> Tensor:
        """[N, T] -> unit vectors [N, width]. A text without features gives zeros."""
        features = self._features(tokens)
        if self.training:
            dropped = torch.rand(features.shape, device=features.device) < self.dropout
            features = features.masked_fill(dropped, PAD)
        sums = embedding_bag(features, self.weight, mode="sum", padding_idx=PAD)
        return normalize(sums)
