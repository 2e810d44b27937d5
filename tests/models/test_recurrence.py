"""The recurrences against plain formulas and torch's own modules."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from common.models.layers import Encoder, Words, gru_cell, lstm, whole_sequence
from common.padding import PAD


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, direction) for x in (actual, expected)))


@pytest.mark.parametrize("steps", [1, 3])
def test_lstm_follows_the_formula(steps):
    everything = leaves((3, steps, 5), (8, 5), (8, 2), (8,), (3, 2), (3, 2))
    xs, w_x, w_h, bias, h, c = everything

    expected = []
    for x in xs.unbind(1):
        i, f, o, g = (x @ w_x.T + h @ w_h.T + bias).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        expected.append(h)

    states, last_c = lstm(*everything)
    assert_same_with_gradients(torch.cat([*states.unbind(1), last_c]), torch.cat([*expected, c]), everything)


def test_the_gru_cell_equals_torchs():
    cell = nn.GRUCell(3, 2).double()
    x, h = leaves((4, 3), (4, 2))
    ours = gru_cell(x @ cell.weight_ih.T + cell.bias_ih, h @ cell.weight_hh.T + cell.bias_hh, h)
    assert_same_with_gradients(ours, cell(x, h), [x, h, *cell.parameters()])


@pytest.mark.parametrize("gru", [False, True])
@pytest.mark.parametrize("brnn", ["concat", "off"])
def test_the_encoder_equals_torchs_on_packed_sequences(gru, brnn):
    directions = 2 if brnn == "concat" else 1
    encoder = Encoder(Words(9, 3), 2 * directions, 0.0, 2, brnn, shortcut=False, gru=gru).double()
    tokens = torch.tensor([[4, 5, PAD, PAD], [6, 7, 8, 4], [PAD] * 4, [5, 5, 6, PAD]])
    lengths = [2, 4, 1, 3]

    order = [0, 1, 2, 3, 4, 5] if gru else [0, 1, 2, 3, 6, 7, 4, 5]
    weights = {}
    for n, layer in enumerate(encoder.layers):
        for d, suffix in enumerate([f"l{n}", f"l{n}_reverse"][:directions]):
            weights[f"weight_ih_{suffix}"] = layer.from_input[d].T[order]
            weights[f"weight_hh_{suffix}"] = layer.from_hidden[d].T[order]
            weights[f"bias_ih_{suffix}"] = layer.bias[d, 0, order]
            weights[f"bias_hh_{suffix}"] = torch.zeros(len(order)).double()
    theirs = (nn.GRU if gru else nn.LSTM)(3, 2, 2, bidirectional=directions == 2).double()
    packed = pack_padded_sequence(encoder.words(tokens), lengths, batch_first=True, enforce_sorted=False)
    their_states, finals = torch.func.functional_call(theirs, weights, (packed,))
    finals = [x.transpose(0, 1) for x in ((finals, finals) if gru else finals)]
    expected = [pad_packed_sequence(their_states, batch_first=True)[0], *finals]

    states, real, h, c = encoder(tokens)
    assert real.sum(1).tolist() == lengths
    actual = [states * real[..., None], h, c]
    flat = (torch.cat([x.flatten() for x in parts]) for parts in (actual, expected))
    assert_same_with_gradients(*flat, list(encoder.parameters()))


def test_the_whole_sequence_call_is_as_cudnn_needs_it(monkeypatch):
    calls = []
    plain = torch.lstm

    def spy(x, state, weights, biases, layers, dropout, train, *rest):
        calls.append((x.dtype, torch.is_autocast_enabled("cpu"), train, weights))
        return plain(x, state, weights, biases, layers, dropout, train, *rest)

    monkeypatch.setattr(torch, "lstm", spy)
    zeros = torch.zeros(2, 1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        x = torch.randn(4, 1, 3).bfloat16()
        whole_sequence(x, torch.randn(2, 8, 3), torch.randn(2, 8, 2), torch.randn(2, 8), zeros, zeros)

    ((dtype, autocast, train, weights),) = calls
    assert (dtype, autocast, train) == (torch.float32, False, True)
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1
    assert [weight.storage_offset() for weight in weights] == [0, 24, 80, 88, 40, 64, 96, 104]
