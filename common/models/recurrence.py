"""LSTMs and GRUs on a model's own weights: a formula for one step, and torch's own kernels for a whole sequence.

An LSTM's gates are stored as input, forget, output, new; a GRU's as reset, keep, new.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear


def lstm_cell(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The summed gates [..., 4H] and the old c -> the new h and c [..., H]."""
    i, f, o, g = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.contiguous().tanh()
    return o.sigmoid() * c.tanh(), c


def gru_cell(from_input: Tensor, from_hidden: Tensor, h: Tensor) -> Tensor:
    """The input's and the state's shares of the gates [..., 3H] -> the new state [..., H]."""
    input_gates, input_new = from_input.split(2 * h.shape[-1], -1)
    hidden_gates, hidden_new = from_hidden.split(2 * h.shape[-1], -1)
    reset, keep = (input_gates + hidden_gates).sigmoid().chunk(2, -1)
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
    matrices = [matrix for pair in zip(from_input, from_hidden, strict=True) for matrix in pair]
    biases = [vector for pair in zip(bias, torch.zeros_like(bias), strict=True) for vector in pair]
    parts = matrices + biases
    buffer = torch.cat([part.flatten() for part in parts])
    pieces = buffer.split([part.numel() for part in parts])
    views = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]

    weights = []
    for first in range(0, len(matrices), 2):
        weights += views[first : first + 2]
        weights += views[len(matrices) + first : len(matrices) + first + 2]
    return weights


def whole_sequence(
    x: Tensor, from_input: Tensor, from_hidden: Tensor, bias: Tensor, h: Tensor, c: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """One call of torch's LSTM, or without `c` of its GRU, along x [T, N, I], in D = 1 or 2 directions.

    The weights are [D, G, I], [D, G, H] and [D, G], and the first state is [D, N, H].
    Returns every step's h [T, N, D * H], and the last h and c [D, N, H]. A GRU's c is its h.
    """
    x = x.to(bias.dtype)
    h = h.to(bias.dtype).contiguous()
    train = torch.is_grad_enabled()  # cuDNN has no backward pass without it, whatever the model's mode
    options = (True, 1, 0.0, train, len(bias) == 2, False)  # biases, layers, dropout, train, bidirectional, batch first

    # These keep their weights' precision. Autocast would run cuDNN's in float16, even for bfloat16.
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        if c is None:
            states, h = torch.gru(x, h, _in_one_buffer(from_input, from_hidden, bias), *options)
            return states, h, h
        weights = [_in_torch_order(weight) for weight in (from_input, from_hidden, bias)]
        c = c.to(bias.dtype).contiguous()
        return torch.lstm(x, (h, c), _in_one_buffer(*weights), *options)


def lstm(
    x: Tensor, from_input: Tensor, from_hidden: Tensor, bias: Tensor, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Inputs [N, T, I] and the first state [N, H] -> every h [N, T, H], and the last c."""
    if x.shape[1] == 1:  # a decoder's step, for which reordering the weights would cost more than it saves
        h, c = lstm_cell(linear(x[:, 0], from_input, bias) + linear(h, from_hidden), c)
        return h[:, None], c
    states, _, c = whole_sequence(x.transpose(0, 1), from_input[None], from_hidden[None], bias[None], h[None], c[None])
    return states.transpose(0, 1), c[0]
