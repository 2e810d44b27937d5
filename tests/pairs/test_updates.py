"""The networks of a2c_seq2seq.py, and the mathematics of its updates."""

import copy
import itertools
from functools import partial

import pytest
import torch
from test_decoding import all_sequences
from torch import nn

import a2c_seq2seq as a2c
from common.decoding import sample
from common.models.encoder import Encoder, Words
from common.models.generator import forbid_specials
from common.padding import END, PAD, START
from common.pairs.data import Batch, Side, Split
from common.pairs.retriever import Retriever
from common.pairs.seq2seq import Seq2Seq
from common.scoring import state_values, teacher_force

from helpers import OneDevice, frozen, gradient, same

SOURCES = torch.tensor([[4, 5, END, PAD, PAD], [8, 7, 6, 5, END], [6, END, PAD, PAD, PAD]])
REFS = torch.tensor([[[4, END, PAD], [4, 5, END]], [[5, 5, END], [PAD] * 3], [[5, END, PAD], [5, 4, END]]])
SHAPES = [
    {}, {"input_feeding": False}, {"attention": False}, {"layers": 2, "brnn": "sum"}, {"brnn": "off", "modern": False},
    {"attention": False, "input_feeding": False, "modern": False, "layers": 2},
]  # fmt: skip
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
WORDS = Side(["a", "b"], tokenized=True, max_length=4)
bleu = partial(a2c._bleu_reward, "smoothed", WORDS)


def network(critic=False, dropout=0.0, **shape):
    shape = {"layers": 1, "brnn": "concat", "attention": True, "input_feeding": True, "modern": True} | shape
    model = Seq2Seq((9, 6), dropout, 8, 6, **shape, critic=critic)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
        model.head.weight.mul_(0.5)  # so that samples vary
    return model.eval()


def make_batch(size=3, device="cpu"):
    index, *ids = (x[:size].to(device) for x in (torch.arange(3), SOURCES, REFS, REFS))
    return Batch(index, [], *ids)


def update(args, actor, critic, batch, reward=bleu, length=4):
    optimizers = {"optimizer": frozen(actor)} | ({"critic_optimizer": frozen(critic)} if critic else {})
    return a2c._rl_update(args, actor, critic, optimizers, batch, reward, length)


@pytest.fixture
def gradients(monkeypatch):
    """For each network, the gradient of its last step, which is not taken."""
    found = {}

    def record(args, network, optimizer):
        found[network] = gradient(network)
        network.zero_grad()
        return found[network].norm()

    monkeypatch.setattr(a2c, "_step", record)
    return found


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("brnn", "layers"), [("concat", 2), ("off", 2), ("sum", 1)])
def test_the_encoder_is_torchs_lstm(brnn, layers, fixed, fixed_shapes):
    if fixed:
        fixed_shapes()
    encoder = Encoder(Words(9, 6), 8, layers, brnn, 0.0, shortcut=False)
    lstm = nn.LSTM(6, 4 if brnn == "concat" else 8, layers, bidirectional=brnn != "off")
    directions = 1 + lstm.bidirectional
    for (i, layer), d in itertools.product(enumerate(encoder.layers), range(directions)):
        ours = layer.from_input[d].T, layer.from_hidden[d].T, layer.bias[d, 0], 0 * layer.bias[d, 0]
        for theirs, weight in zip(lstm.all_weights[i * directions + d], ours, strict=True):
            theirs.data = weight.unflatten(0, (4, -1))[[0, 1, 3, 2]].flatten(0, 1)  # torch's order of the gates
    states, real, h, c = encoder(SOURCES)
    assert torch.equal(real, SOURCES != PAD)
    for row, tokens in enumerate(SOURCES):
        outputs, finals = lstm(encoder.words(tokens[tokens != PAD]))
        for ours, theirs in zip((states[row, real[row]], h[row], c[row]), (outputs, *finals), strict=True):
            theirs = theirs.reshape(len(ours), directions, -1)
            torch.testing.assert_close(ours, theirs.sum(1) if brnn == "sum" else theirs.flatten(1))


def test_without_modern_the_decoder_follows_luongs_equations():
    model, tokens = network(modern=False), torch.tensor([5, 4, END])
    memory = model.encode(SOURCES[:1])
    s, h, c, o, expected = memory["states"][0], memory["h"][0, 0], memory["c"][0, 0], torch.zeros(8), []
    for previous, token in zip([START, 5, 4], tokens, strict=True):
        i, f, out, g = (model.from_word(model.words.weight[previous]) + model.cells[0](torch.cat([o, h]))).chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = out.sigmoid() * c.tanh()
        o = (model.combine.weight @ torch.cat([(s @ model.query.weight @ h).softmax(0) @ s, h])).tanh()
        expected.append(model.head(o).log_softmax(0)[token])
    actual = teacher_force(model, memory, tokens[None, None], forbid=False).log_prob()
    torch.testing.assert_close(actual[0, 0], torch.stack(expected))


@every_shape
def test_cached_steps_equal_teacher_forcing(shape):
    model = network(**shape)
    memory = model.encode(SOURCES)
    tokens, state, previous = sample(model, memory, 1, 5), model.start(memory, 5), torch.full((3,), START)
    forced = teacher_force(model, memory, tokens).log_prob()[:, 0]
    for t, token in enumerate(tokens[:, 0].T):
        logits, state = model.step(memory, state, previous, t)
        stepped, previous = forbid_specials(logits).log_softmax(1)[range(3), token], token
        torch.testing.assert_close(stepped * (token != PAD), forced[:, t])


@every_shape
def test_a_value_depends_on_the_earlier_tokens_and_never_on_its_own(shape):
    critic, tokens = network(critic=True, **shape), torch.full((3, 1, 5), 4)
    memory = critic.encode(SOURCES)
    values = state_values(critic, memory, tokens)
    for t in range(5):
        changed = state_values(critic, memory, tokens.index_fill(2, torch.tensor(t), 5))
        assert torch.equal(changed[..., : t + 1], values[..., : t + 1])
        assert (changed[..., t + 1 : t + 2] != values[..., t + 1 : t + 2]).all()


@every_shape
@pytest.mark.parametrize("fixed", [False, True])
def test_padding_and_batch_mates_change_nothing(shape, fixed, fixed_shapes):
    actor, critic, retriever = network(**shape), network(critic=True, **shape), Retriever(6, 9, 8, 0.0)

    def compute(sources, tokens):
        log_prob = teacher_force(actor, actor.encode(sources), tokens).log_prob()
        return log_prob, state_values(critic, critic.encode(sources), tokens), retriever.document(sources)

    alone = [compute(source[source != PAD][None], refs[None]) for source, refs in zip(SOURCES, REFS, strict=True)]
    log_prob, values, vectors = map(torch.cat, zip(*alone, strict=True))
    if fixed:
        fixed_shapes()
    pad = partial(nn.functional.pad, pad=(0, 3))
    torch.testing.assert_close(compute(pad(SOURCES), pad(REFS)), (pad(log_prob), pad(values), vectors))
    assert torch.equal(values != 0, REFS != PAD)


@pytest.mark.parametrize("baseline", ["both", "critic", "loo", "none"])
def test_expected_gradient_by_enumeration(baseline, monkeypatch, gradients):
    """Run the real update on every possible pair of samples, with a critic that knows nothing."""
    actor, batch, sequences = network(), make_batch(1), all_sequences(2, 2)
    critic = network(critic=True) if baseline in ("both", "critic") else None
    p = teacher_force(actor, actor.encode(batch.sources), sequences[None]).log_prob().sum(2).exp()[0]
    exact, expected = gradient(actor, -(p * bleu(batch, sequences[None])[0]).sum()), 0
    actor.zero_grad()
    for pair in map(list, itertools.product(range(len(sequences)), repeat=2)):
        monkeypatch.setattr(a2c, "sample", lambda *_, pair=pair: sequences[None, pair])
        update(a2c.Args(baseline=baseline, samples=2), actor, critic, batch)
        expected += p[pair].prod().item() * gradients[actor]
    assert exact.norm() > 0.05
    torch.testing.assert_close(expected, exact)


@pytest.mark.parametrize("slice_size", [1, 5, 1000])
def test_the_papers_update_in_slices_of_any_size(slice_size, gradients):
    actor, critic, batch = network(), network(critic=True), make_batch()
    torch.manual_seed(1)
    log = update(a2c.Args(baseline="critic", ent_coef=0.3, slice_size=slice_size), actor, critic, batch)
    torch.manual_seed(1)
    tokens = sample(actor, actor.encode(SOURCES), 4, 4)
    rewards, mask = bleu(batch, tokens)[..., None].expand_as(tokens), tokens != PAD
    assert rewards.std() > 0.1
    errors = rewards - state_values(critic, critic.encode(SOURCES), tokens)
    scored = teacher_force(actor, actor.encode(SOURCES), tokens)
    gain = errors.detach() * scored.log_prob() + 0.3 * scored.entropy()
    torch.testing.assert_close(gradients[actor], gradient(actor, -gain.sum() / 12))
    torch.testing.assert_close(log["losses/value_loss"], errors[mask].square().mean())
    torch.testing.assert_close(log["losses/explained_variance"], 1 - errors[mask].var() / rewards[mask].var())
    torch.testing.assert_close(gradients[critic], gradient(critic, errors[mask].square().mean()))


@pytest.mark.parametrize("slice_size", [1, 5, 1000])
def test_the_supervised_update_in_slices_of_any_size(slice_size, gradients):
    actor = network()
    a2c._supervised_update(a2c.Args(label_smoothing=0.2, slice_size=slice_size), actor, frozen(actor), make_batch())
    scored = teacher_force(actor, actor.encode(SOURCES), REFS, forbid=False)
    loss = -(0.8 * scored.log_prob() + 0.2 * scored.mean_log_prob()).sum() / (REFS != PAD).sum()
    torch.testing.assert_close(gradients[actor], gradient(actor, loss))


@pytest.mark.parametrize(("gamma", "gae_lambda"), [(1, 1), (0.9, 0.8), (1, 0), (0.5, 1)])
def test_gae_follows_its_recursion(gamma, gae_lambda):
    mask = torch.arange(5) < torch.tensor([[[1], [3], [5]]])
    rewards, values, expected = torch.rand(1, 3), torch.randn(1, 3, 5) * mask, torch.zeros(1, 3, 5)
    for k, length in enumerate([1, 3, 5]):
        future, advantage = rewards[0, k], 0
        for t in reversed(range(length)):
            expected[0, k, t] = advantage = future - values[0, k, t] + gamma * gae_lambda * advantage
            future = gamma * values[0, k, t]
    torch.testing.assert_close(a2c._gae(rewards, values, mask, float(gamma), gae_lambda), expected)


def test_pretraining_teaches_the_critic_the_expected_reward_and_leaves_the_actor_untouched():
    actor, critic, batch, sequences = network(), network(critic=True), make_batch(), all_sequences(2, 2)
    before, optimizer = copy.deepcopy(actor.state_dict()), torch.optim.Adam(critic.parameters())
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 150)
        a2c._pretrain_update(a2c.Args(samples=32), actor, critic, optimizer, batch, bleu, 2)
    assert same(actor.state_dict(), before) and all(weight.grad is None for weight in actor.parameters())
    tokens = sequences.expand(3, -1, -1)
    p = teacher_force(actor, actor.encode(SOURCES), tokens).log_prob().sum(2).exp()
    values = state_values(critic, critic.encode(SOURCES), tokens)[:, 0, 0]
    torch.testing.assert_close(values, (p * bleu(batch, tokens)).sum(1), atol=0.04, rtol=0)


def test_equal_rewards_give_no_gradient_and_no_nan():
    actor, inputs = network(), (make_batch(), lambda _, tokens: 0.0 * tokens[..., 0])
    assert update(a2c.Args(baseline="none"), actor, None, *inputs)["charts/grad_norm"] == 0
    assert update(a2c.Args(), actor, network(critic=True), *inputs)["losses/explained_variance"] == 0
    assert all(weight.isfinite().all() for weight in actor.parameters())


def test_the_rate_decays_when_a_validation_is_worse_than_the_one_before():
    scores, args = [5, 4, 6, 3, 3, 4, 2], partial(a2c.Args, anneal_lr=False, plateau_decay=0.5)
    assert [a2c._schedule(args(), 0, 9, scores[:n]) for n in range(1, 8)] == [1, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125]
    assert a2c._schedule(args(decay_after=2), 0, 9, scores) == 0.25


def test_ranking_loss():
    queries, documents = torch.randn(2, 5, 3)
    pairs = itertools.permutations(range(5), 2)
    hinges = [max(0, 0.2 - queries[i] @ documents[i] + queries[i] @ documents[j]) for i, j in pairs]
    assert a2c._ranking_loss(queries, documents, 0.2) == pytest.approx(sum(hinges) / 20)


def test_the_retrieval_reward():
    """Examples 0 and 1 share an input, and 0 and 2 a reference, so only 3 is a rival of 0."""
    sources, targets = torch.tensor([[4], [4], [5], [6]]), torch.tensor([[[4]], [[5]], [[4]], [[6]]])
    retriever, train = Retriever(9, 9, 8, 0.0), Split([{}] * 4, sources, targets, targets, torch.device("cpu"))
    vectors = torch.zeros(9, 3)
    vectors[4:7], vectors[7] = torch.eye(3), torch.tensor([1.0, 0, 1])
    retriever.query.forward = retriever.document.forward = lambda tokens: vectors[tokens[:, 0]]
    tokens = torch.tensor([[[4], [6], [7], [END]]])  # right, wrong, tied, empty
    rewards = a2c._retrieval_reward(retriever, train, 10, WORDS)(train.batch(torch.tensor([0])), tokens)
    assert rewards[0].tolist() == pytest.approx([1, 0.1, 0.1, 0])


@every_shape
def test_updates_never_read_the_device_or_mix_devices(shape):
    """The meta device has no values, so any read of one raises."""
    actor, critic = (network(critic, dropout=0.1, **shape).to("meta") for critic in (False, True))
    batch, args = make_batch(device="meta"), a2c.Args(ent_coef=0.1, label_smoothing=0.1, gae_lambda=0.9, slice_size=9)
    train = Split([], SOURCES, REFS, REFS, torch.device("meta"))
    retrieval = a2c._retrieval_reward(Retriever(6, 9, 8, 0.1).to("meta"), train, 5, WORDS)
    with OneDevice():
        logs = [
            a2c._supervised_update(args, actor.train(), frozen(actor), batch),
            a2c._pretrain_update(args, actor.eval(), critic, frozen(critic), batch, bleu, 3),
            update(args, actor, critic, batch, retrieval, 3),
        ]
    assert all(value.is_meta for log in logs for value in log.values())
