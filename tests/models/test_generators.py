"""What every generator must do. To add one, add an entry to GENERATORS."""

from functools import partial

import pytest
import torch

import a2c_seq2seq
from common.data.subwords import choose_subwords
from common.decoding import beam_search, sample
from common.models.decoder_only import pretrained_class
from common.models.generator import autocast, forbid_specials
from common.padding import END, PAD, START, UNKNOWN
from common.scoring import teacher_force

from codraw.test_updates import SCENES, tiny_teller
from helpers import MODELS, padded_inputs, tiny_features, tiny_model
from pairs.test_updates import SOURCES, network
from questions.test_updates import setup
from small_runs import tiny_hugging_face


def captioner(name):
    features = tiny_features(3)
    return tiny_model(name, vocab_size=7), lambda rows: [(x[rows], real[rows]) for x, real in features]


def pointer():
    _, model, batch, _ = setup()
    return model.eval(), lambda rows: type(batch.source)(*(x[torch.arange(3) % len(x)][rows] for x in batch.source))


def pretrained(kind):
    subwords = choose_subwords(a2c_seq2seq.Args(model=tiny_hugging_face(kind, kind)), None, ("src",))
    model = pretrained_class(subwords)(subwords, None).eval()
    return model, padded_inputs(subwords, ["a", "a long one", "two"], 20).__getitem__


GENERATORS = {  # each gives a model without dropout, and a function from rows of three inputs to those inputs
    **{name: partial(captioner, name) for name in MODELS},
    "seq2seq": lambda: (network(), SOURCES.__getitem__),
    "seq2seq with input feeding": lambda: (network(input_feeding=True, layers=2), SOURCES.__getitem__),
    "pointer": pointer,
    "teller": lambda: (tiny_teller(), SCENES[:3].__getitem__),
    "t5": partial(pretrained, "t5"),
    "bart": partial(pretrained, "bart"),
    "gpt2": partial(pretrained, "gpt2"),
    "llama": partial(pretrained, "llama"),
}
PRETRAINED = ("t5", "bart", "gpt2", "llama")
OWN_GENERATORS = [name for name in GENERATORS if name not in PRETRAINED]
ALL = slice(None)
pytestmark = pytest.mark.parametrize("name", GENERATORS)


def drawn(model, inputs):
    torch.manual_seed(1)
    memory = model.encode(inputs(ALL))
    return memory, sample(model, memory, 12, 8)


def test_cached_steps_equal_teacher_forcing(name):
    model, inputs = GENERATORS[name]()
    memory, tokens = drawn(model, inputs)
    state, previous, stepped = model.start(memory, 8), torch.full((3,), START), []
    with torch.no_grad():
        for t in range(8):
            logits, state = model.step(memory, state, previous, t)
            previous = tokens[:, 0, t]
            stepped.append(forbid_specials(logits, model).log_softmax(1)[range(3), previous])
    forced = teacher_force(model, memory, tokens).log_prob()[:, 0]
    torch.testing.assert_close(forced, torch.stack(stepped, 1) * (tokens[:, 0] != PAD), atol=1e-4, rtol=0)


def test_padding_starts_right_after_the_end(name):
    tokens = drawn(*GENERATORS[name]())[1]
    assert torch.equal(tokens == PAD, (tokens == END).cumsum(2) > (tokens == END))
    assert (tokens == END).any() and not ((tokens == START) | (tokens == UNKNOWN)).any()


def test_batch_mates_change_nothing(name):
    model, inputs = GENERATORS[name]()
    memory, tokens = drawn(model, inputs)
    beams, together = beam_search(model, memory, 3, 5), teacher_force(model, memory, tokens).log_prob()
    for row in (slice(n, n + 1) for n in range(3)):
        alone = model.encode(inputs(row))
        assert torch.equal(beam_search(model, alone, 3, 5), beams[row])
        torch.testing.assert_close(
            teacher_force(model, alone, tokens[row]).log_prob(), together[row], atol=1e-4, rtol=0
        )


def test_bf16_keeps_log_probabilities_in_float32(name):
    model, inputs = GENERATORS[name]()
    memory, tokens = drawn(model, inputs)
    exact = teacher_force(model, memory, tokens).log_prob()
    with autocast(True, tokens):
        memory, _ = drawn(model, inputs)
        scored = teacher_force(model, memory, tokens)
    rough = scored.log_prob()
    rough.sum().backward()
    assert rough.dtype == torch.float32 and 0 < (rough - exact).abs().mean() < 0.05
    assert {weight.grad.dtype for weight in model.parameters() if weight.grad is not None} == {torch.float32}
