"""The encoder-decoder, the critic and the retriever."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

from common.decoding import sample
from common.padding import END, PAD, START
from common.pairs.retriever import Retriever
from common.pairs.seq2seq import Seq2Seq
from common.scoring import teacher_force

SOURCES = torch.tensor([[4, 5, END, PAD, PAD], [8, 7, 6, 5, END], [6, END, PAD, PAD, PAD]])
REFS = torch.tensor([[[4, END, PAD], [4, 5, END]], [[5, 5, END], [PAD] * 3], [[5, END, PAD], [5, 4, END]]])
SHAPES = [
    {}, {"input_feeding": False}, {"attention": False}, {"layers": 2, "brnn": "sum"}, {"brnn": "off", "modern": False},
    {"attention": False, "input_feeding": False, "modern": False, "layers": 2},
]  # fmt: skip
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def network(critic=False, dropout=0.0, **shape):
    shape = {"layers": 1, "brnn": "concat", "attention": True, "input_feeding": True, "modern": True} | shape
    model = Seq2Seq((9, 6), dropout, 8, 6, **shape, critic=critic)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
        model.head.weight.mul_(0.5)  # so that samples vary
    return model.eval()


def lstm_retriever(dropout=0.0):
    return Retriever([*"ab"], [*"abcde"], 8, dropout, bag=False)


def plain_log_prob(model, source, tokens):
    """One output's log-probability by Luong's equations, one token at a time."""
    states, _, h, c = (x[0] for x in model.encoder(source[source != PAD][None]))
    h, c, feed, total = list(h), list(c), torch.zeros(model.feed_width), 0
    for previous, token in itertools.pairwise([START, *tokens[tokens != PAD].tolist()]):
        x = feed
        for layer, cell in enumerate(model.cells):
            gates = cell(torch.cat([x, h[layer]]))
            if layer == 0:
                gates = gates + model.from_word(model.words(torch.tensor(previous)))
            i, f, o, g = gates.chunk(4)
            c[layer] = f.sigmoid() * c[layer] + i.sigmoid() * g.tanh()
            x = h[layer] = o.sigmoid() * c[layer].tanh()
        if model.query:
            x = torch.cat([(model.scale * states @ model.query(x)).softmax(0) @ states, x])
        if model.combine:
            x = model.norm(model.combine(x).tanh())
        if model.feed_width:
            feed = x
        total = total + model.head(x).log_softmax(0)[token]
    return total


@every_shape
def test_scores_and_gradients_follow_the_plain_equations(shape):
    model = network(**shape)
    ours = teacher_force(model, model.encode(SOURCES), REFS, forbid=False).log_prob().sum((1, 2))
    plain = torch.stack(
        [sum(plain_log_prob(model, source, ref) for ref in refs) for source, refs in zip(SOURCES, REFS, strict=True)]
    )
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad(x.sum(), [*model.parameters()], materialize_grads=True) for x in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_without_modern_nothing_is_scaled_tied_or_normalised():
    model = network(modern=False)
    assert model.scale == model.words.scale == 1 and model.head.weight is not model.words.weight
    assert not any(isinstance(module, nn.LayerNorm) for module in model.modules())


@every_shape
def test_cached_steps_equal_teacher_forcing(shape):
    model = network(**shape)
    memory = model.encode(SOURCES)
    tokens, state, previous = sample(model, memory, 1, 5), model.start(memory, 5), torch.full((3,), START)
    forced = teacher_force(model, memory, tokens).log_prob()[:, 0]
    for t, token in enumerate(tokens[:, 0].T):
        logits, state = model.step(memory, state, previous, t)
        stepped, previous = model.sampling_logits(logits, 1.0, True).log_softmax(1)[range(3), token], token
        torch.testing.assert_close(stepped * (token != PAD), forced[:, t])


@every_shape
def test_a_value_depends_on_the_earlier_tokens_and_never_on_its_own(shape):
    critic, tokens = network(critic=True, **shape), torch.full((3, 1, 5), 4)
    values = critic.values(SOURCES, tokens)
    for t in range(5):
        changed = critic.values(SOURCES, tokens.index_fill(2, torch.tensor(t), 5))
        assert torch.equal(changed[..., : t + 1], values[..., : t + 1])
        assert (changed[..., t + 1 : t + 2] != values[..., t + 1 : t + 2]).all()


@every_shape
def test_padding_and_batch_mates_change_nothing(shape):
    actor, critic, retriever = network(**shape), network(critic=True, **shape), lstm_retriever()

    def compute(sources, tokens):
        log_prob = teacher_force(actor, actor.encode(sources), tokens).log_prob()
        return log_prob, critic.values(sources, tokens), retriever.document(sources)

    alone = [compute(source[source != PAD][None], refs[None]) for source, refs in zip(SOURCES, REFS, strict=True)]
    log_prob, values, vectors = map(torch.cat, zip(*alone, strict=True))
    pad = partial(nn.functional.pad, pad=(0, 3))
    torch.testing.assert_close(compute(pad(SOURCES), pad(REFS)), (pad(log_prob), pad(values), vectors))
    assert torch.equal(values != 0, REFS != PAD)
