"""What every generator must do. To add one, add an entry to GENERATORS."""

from functools import partial

import pytest
import torch

from common.codraw.data import stack
from common.codraw.teller import Teller
from common.codraw.toy import toy_games
from common.decoding import beam_search, sample
from common.padding import END, PAD, START, UNKNOWN, pad_groups, pad_rows
from common.pairs.seq2seq import Seq2Seq
from common.questions.pointer import PointerGenerator
from common.scoring import teacher_force

from helpers import MODELS, tiny_features, tiny_model
from tiny_models import tiny_pretrained

SOURCES = torch.tensor([[4, 5, END, PAD, PAD], [8, 7, 6, 5, END], [6, END, PAD, PAD, PAD]])


def varied(model):
    """With weights that make its outputs depend on everything, and its samples vary."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
        model.head.weight.mul_(0.5)
    return model.eval()


def captioner(name):
    features = tiny_features(3)
    return tiny_model(name, vocab_size=7), lambda rows: [(x[rows], real[rows]) for x, real in features]


def seq2seq(layers):
    return varied(Seq2Seq((9, 6), 0, 8, 6, layers, "concat", True, layers == 1, True)), SOURCES.__getitem__


def pointer():
    """Ids from 6 on are rare words, which it can only copy."""
    ids = [[4, 6, 5, 6, END, 5], [7, END, 7], [5, 4, 4, 8, 9, 5, END, 10]]
    sources = pad_groups([[row, list(range(3, 3 + len(row))), [i % 3 for i in row], []] for row in ids])
    return varied(PointerGenerator(6, 1, 0, 8, 6, "sep", True, True, False, True, True)), sources.__getitem__


def teller():
    model = Teller(["\n", "a", "b"], 0, 3, 8, 6, tag_width=4, columns=3, rows=2, checklist=True)
    model.checklist.ticks.data.uniform_(0, 0.25)
    return model.eval(), stack(game["target"] for game in toy_games()["test"][:3]).__getitem__


def pretrained(kind):
    model = tiny_pretrained(kind)
    rows = model.ids.input_ids([{"src": text} for text in ("a", "a long one", "two")], 20, 8, "inputs")
    return model, pad_rows(rows).__getitem__


GENERATORS = {  # each gives a model without dropout, and a function from rows of three inputs to those inputs
    **{name: partial(captioner, name) for name in MODELS},
    "seq2seq": partial(seq2seq, 1),  # with input feeding
    "seq2seq with two layers": partial(seq2seq, 2),
    "pointer": pointer,
    "teller": teller,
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
            stepped.append(model.sampling_logits(logits).log_softmax(1)[range(3), previous])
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
    with model.autocast(True):
        memory, _ = drawn(model, inputs)
        scored = teacher_force(model, memory, tokens)
    rough = scored.log_prob()
    rough.sum().backward()
    assert rough.dtype == torch.float32 and 0 < (rough - exact).abs().mean() < 0.05
    assert {weight.grad.dtype for weight in model.parameters() if weight.grad is not None} == {torch.float32}
