"""What a CUDA graph asks of a decoding loop, checked on a CPU. tests/test_cuda.py runs the same checks on a GPU."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

from common.decoding import beam_search, sample
from common.padding import END

from fake_graphs import record_graphs_on_cpu
from helpers import OneDevice, tiny_features, tiny_model
from models.test_generators import ALL, GENERATORS, OWN_GENERATORS

every_generator = pytest.mark.parametrize("name", OWN_GENERATORS)


def assert_replays_follow_inputs_and_weights(model, inputs, bf16):
    model.set_speed(bf16, graphs=True)
    assert model.captured

    def decoded(inputs):
        """Its outputs, which must be those of a copy that has no graphs."""
        eager = copy.deepcopy(model)
        eager.captured = False
        with model.autocast():
            memory = model.encode(inputs)
            outputs = [
                torch.cat([beam_search(m, memory, 1, 6), beam_search(m, memory, 20, 6)], 1) for m in (model, eager)
            ]
        assert torch.equal(*outputs)
        return outputs[0]

    with torch.no_grad():
        for weight in model.parameters():  # so that the outputs depend on the inputs
            weight.add_(0.5 * torch.randn_like(weight))
        first = decoded(inputs)
        assert not torch.equal(decoded(tree_map_only(torch.Tensor, lambda x: x.roll(1, 0), inputs)), first)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight))
        assert not torch.equal(decoded(inputs), first)


def assert_replays_draw_by_the_seed(model, inputs):
    model.set_speed(False, graphs=True)
    memory = model.encode(inputs)

    def two_draws():
        torch.manual_seed(1)
        return [sample(model, memory, 12, 6) for _ in range(2)]

    first, second = two_draws()  # this captures the graph, which must use up no random numbers
    assert not torch.equal(first, second)
    torch.testing.assert_close(two_draws(), [first, second])


@every_generator
@pytest.mark.parametrize("bf16", [False, True])
def test_a_replay_sees_new_inputs_and_weights(name, bf16, monkeypatch):
    replays = record_graphs_on_cpu(monkeypatch)
    model, inputs = GENERATORS[name]()
    assert_replays_follow_inputs_and_weights(model, inputs(ALL), bf16)
    assert len(replays) == 6 and len(set(replays)) == 2


@every_generator
def test_a_replay_draws_new_samples_and_follows_the_seed(name, monkeypatch):
    record_graphs_on_cpu(monkeypatch)
    model, inputs = GENERATORS[name]()
    assert_replays_draw_by_the_seed(model, inputs(ALL))


@every_generator
def test_no_loop_reads_a_value_on_the_host(name, reads):
    model, inputs = GENERATORS[name]()
    memory = {key: x.to("meta") for key, x in model.encode(inputs(ALL)).items()}
    model.to("meta")
    with OneDevice():
        sampled = sample(model, memory, 2, 3, with_greedy=True, temperature=0.5, mask_repeats=True)
        beams = beam_search(model, memory, 3, 3, mask_repeats=True)
    assert sampled.shape == beams.shape == (3, 3, 3) and not reads


def test_a_long_loop_is_captured_in_pieces_and_stops_when_all_rows_have_ended(monkeypatch):
    replays = record_graphs_on_cpu(monkeypatch)
    model = tiny_model()
    memory = model.encode(tiny_features())
    for end_bias, pieces in ((-50, 3), (50, 1)):
        model.words.bias.data[END] = end_bias
        model.captured = False
        expected = beam_search(model, memory, 2, 70)
        model.captured = True
        replays.clear()
        assert torch.equal(beam_search(model, memory, 2, 70), expected)
        assert len(replays) == pieces


@pytest.mark.parametrize("name", ["transformer", "seq2seq", "pointer", "teller"])
def test_padding_an_input_to_its_bucket_changes_no_output(name):
    model, inputs = GENERATORS[name]()
    plain = model.encode(inputs(ALL))
    model.captured = True
    bucketed = model.encode(inputs(ALL))
    model.captured = False
    assert torch.equal(beam_search(model, bucketed, 3, 6), beam_search(model, plain, 3, 6))
