"""The recurrences on both paths, a CPU's and a GPU's, against plain formulas and torch's own modules."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from common.models.encoder import Encoder, Words
from common.models.generator import once_per_rollout, rollout
from common.models.recurrence import Gru, Lstm, at_every_step, whole_sequence
from common.padding import PAD


@pytest.fixture(params=["loops", "fused"])
def rows(request, fixed_shapes):
    """The rows of three steps. It also chooses the path."""
    if request.param == "loops":
        return [3, 2, 1]
    fixed_shapes()
    return [3, 3, 3]


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, direction) for x in (actual, expected)))


@pytest.mark.parametrize(("weight_shape", "x_shape"), [((4, 4), (3, 4)), ((3, 4, 4), (3, 2, 4))])
def test_at_every_step_has_autograds_gradient(weight_shape, x_shape):
    weight, first = leaves(weight_shape, x_shape)

    def loop(product):
        steps = [first]
        for n in (3, 3, 2, 1):
            steps.append(product(steps[-1][:n]).tanh())
        return torch.cat(steps)

    def plain(x):
        return x @ (weight[: len(x)] if weight.ndim == 3 else weight).mT

    assert_same_with_gradients(loop(at_every_step(weight)), loop(plain), [weight, first])


@pytest.mark.parametrize("method", ["step", "scan"])
def test_lstm_follows_the_formula(rows, method):
    everything = leaves((8, 3), (8, 5), (8, 2), (8,), (sum(rows), 3), (sum(rows), 5), (3, 2), (3, 2))
    w_x, w_y, w_h, bias, xs, ys, first_h, first_c = everything

    h, c, expected = first_h, first_c, []
    for x, y in zip(xs.split(rows), ys.split(rows), strict=True):
        i, f, o, g = (x @ w_x.T + y @ w_y.T + h[: len(x)] @ w_h.T + bias).chunk(4, 1)
        c = f.sigmoid() * c[: len(x)] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        expected.append(h)

    lstm = Lstm([w_x, w_y], w_h, bias)
    from_x, from_y = lstm.inputs
    if method == "scan":
        actual, last_c = lstm.scan([from_x(xs), from_y(ys)], first_h, first_c, rows)
    else:
        h, last_c, steps = first_h, first_c, []
        for x, y in zip(from_x(xs).split(rows), ys.split(rows), strict=True):
            h, last_c = lstm.step([x, from_y(y)], h, last_c)
            steps.append(h)
        actual = torch.cat(steps)
    assert_same_with_gradients(torch.cat([actual, last_c]), torch.cat([*expected, c]), everything)


def test_gru_follows_the_formula(rows):
    everything = leaves((6, 3), (6, 2), (6,), (sum(rows), 3), (3, 2))
    w_x, w_h, bias, xs, first = everything
    gru = Gru([w_x], w_h, bias)

    actual, expected = [first], [first]
    for x in xs.split(rows):
        actual.append(gru.step([gru.inputs[0](x)], actual[-1]))
        h = expected[-1][: len(x)]
        x_reset, x_keep, x_new = (x @ w_x.T + bias).chunk(3, 1)
        h_reset, h_keep, h_new = (h @ w_h.T).chunk(3, 1)
        keep = (x_keep + h_keep).sigmoid()
        new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        expected.append(keep * h + (1 - keep) * new)
    assert_same_with_gradients(torch.cat(actual), torch.cat(expected), everything)


@pytest.mark.parametrize("gru", [False, True])
@pytest.mark.parametrize("brnn", ["concat", "off"])
def test_the_encoder_equals_torchs_on_packed_sequences(rows, gru, brnn):
    directions = 2 if brnn == "concat" else 1
    encoder = Encoder(Words(9, 3), 2 * directions, 2, brnn, 0.0, shortcut=False, gru=gru).double()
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


def test_a_rollout_keeps_a_value_only_while_it_lasts():
    class Doubler(nn.Linear):
        @once_per_rollout
        def doubled(self):
            return 2 * self.weight

    model, other = Doubler(1, 1), Doubler(1, 1)
    with rollout():
        first = model.doubled()
        assert model.doubled() is first and other.doubled() is not first
        model.weight.add_(1)
    with rollout():
        torch.testing.assert_close(model.doubled(), first + 2)
    assert model.doubled().requires_grad
