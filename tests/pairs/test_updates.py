"""The mathematics of a2c_seq2seq.py's updates."""

import copy
import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from test_decoding import all_sequences
from torch.utils._python_dispatch import TorchDispatchMode

import a2c_seq2seq as a2c
from common.data.batches import Step
from common.log import Logger
from common.padding import END, PAD, START
from common.pairs.splits import Batch, Side, Split
from common.scoring import teacher_force

from helpers import OneDevice, Recorder, gradient, same
from pairs.test_networks import REFS, SOURCES, lstm_retriever, network


def side(words, max_length=4):
    return Side({"words": [*words], "tokenized": True, "rules": 2}, max_length)


WORDS = side("ab")
bleu = a2c.bleu_reward
Args = partial(a2c.Args, max_length=4)

# Three samples for each of the three inputs. Their lengths differ within and between inputs, and two never end.
SAMPLES = torch.tensor(
    [
        [[4, END, PAD, PAD], [5, END, PAD, PAD], [END, PAD, PAD, PAD]],
        [[5, 5, END, PAD], [4, 5, 5, 4], [4, 4, 5, END]],
        [[5, 4, END, PAD], [4, END, PAD, PAD], [4, 4, 4, 4]],
    ]
)
MASK = SAMPLES != PAD


def make_split(pairs, device="cpu", target=WORDS):
    examples = [{"id": n, "src": src, "refs": refs} for n, (src, refs) in enumerate(pairs)]
    return Split("train", examples, side("abcde", 5), target, None, torch.device(device))


PAIRS = [("a b", ["a", "a b"]), ("e d c b", ["b b"]), ("c", ["b", "b a"])]  # SOURCES and REFS in words


def make_batch(size=3):
    examples = [{"id": n, "src": ""} for n in range(size)]
    sources, refs = SOURCES[:size], REFS[:size]
    return Batch(examples, sources, refs, torch.arange(size), sources, refs, refs, WORDS, None)


def update(args, actor, critic, batch, reward=bleu, pre_rl_model=None, optimizers=None):
    """Returns its logger. Without `optimizers`, the weights stay as they are."""
    if not optimizers:
        optimizers = {"optimizer": Recorder(actor)} | ({"critic_optimizer": Recorder(critic)} if critic else {})
    logger = Logger()
    a2c.rl_update(args, logger, actor, critic, pre_rl_model, optimizers, batch, lambda *x: {"reward": reward(*x)})
    return logger


def pretrain(args, actor, critic, batch, reward=bleu, optimizer=None):
    return update(args, actor, critic, batch, reward, optimizers={"critic_optimizer": optimizer or Recorder(critic)})


def log_softmax_by_steps(model, tokens, temperature=1.0):
    """The next-token distributions [B, K, T, V] along `tokens`, by the decoder's own steps and not by the scorer."""
    inputs, samples, length = tokens.shape
    memory = model.encode(SOURCES[:inputs].repeat_interleave(samples, 0))
    state = model.start(memory, length)
    previous = torch.full((inputs * samples,), START)
    steps = []
    for t, token in enumerate(tokens.flatten(0, 1).T):
        logits, state = model.step(memory, state, previous, t)
        steps.append(model.sampling_logits(logits / temperature, 1.0, True).log_softmax(1))
        previous = token
    return torch.stack(steps, 1).unflatten(0, (inputs, samples))


def chosen(log_probs, tokens):
    return log_probs.gather(3, tokens[..., None])[..., 0] * (tokens != PAD)


@pytest.fixture
def gradients(monkeypatch):
    """For each network, the gradient of its last step, which is not taken."""
    found = {}

    def record(args, logger, network, *_):
        found[network] = gradient(network)
        network.zero_grad()

    monkeypatch.setattr(a2c, "optimizer_step", record)
    return found


@pytest.fixture
def fixed_samples(monkeypatch):
    """The next update draws SAMPLES, in whatever micro-batches it goes through them."""
    rows = iter(SAMPLES)
    monkeypatch.setattr(a2c, "sample", lambda _, memory, *a, **k: torch.stack([next(rows) for _ in memory["h"]]))


@pytest.mark.parametrize(("baseline", "temperature"), [("both", 0.6), ("critic", 1.0), ("loo", 1.0), ("none", 1.7)])
def test_expected_gradient_by_enumeration(baseline, temperature, monkeypatch, gradients):
    """Run the real update on every possible pair of samples, with a critic that knows nothing."""
    actor, batch, sequences = network(), make_batch(1), all_sequences(2, 2)[None]
    critic = network(critic=True) if baseline in ("both", "critic") else None
    p = chosen(log_softmax_by_steps(actor, sequences, temperature), sequences).sum(2).exp()[0]
    assert p.sum().item() == pytest.approx(1)
    exact = gradient(actor, -(p * bleu(batch, sequences)[0]).sum())
    actor.zero_grad()

    expected = 0
    for pair in map(list, itertools.product(range(len(p)), repeat=2)):
        monkeypatch.setattr(a2c, "sample", lambda *a, pair=pair, **k: sequences[:, pair])
        update(Args(baseline=baseline, samples=2, temperature=temperature), actor, critic, batch)
        expected += p[pair].prod().item() * gradients[actor]
    assert exact.norm() > 0.05
    torch.testing.assert_close(expected, exact)


@pytest.mark.parametrize("phase", ["critic", "rl"])
def test_samples_are_drawn_at_the_temperature(phase):
    actor, critic, batch, seen = network(), network(critic=True), make_batch(1), []
    args = Args(baseline="both", samples=3000, max_length=1, temperature=0.3)

    def reward(_, tokens):
        seen.append(tokens.flatten().bincount(minlength=6) / 3000)
        return torch.zeros(tokens.shape[:2])

    if phase == "critic":
        pretrain(args, actor, critic, batch, reward)
    else:
        update(args, actor, critic, batch, reward)
    cold, plain = (log_softmax_by_steps(actor, SAMPLES[:1], t)[0, 0, 0].exp() for t in (0.3, 1.0))
    assert (seen[0] - cold).abs().max() < 0.03 < 0.1 < (seen[0] - plain).abs().max()


def plain_advantages(baseline, rewards, values):
    """Each sample's, written out as the docs describe them."""
    advantages = torch.zeros_like(values)
    for b, k in itertools.product(range(3), repeat=2):
        others = [other for other in range(3) if other != k]
        advantages[b, k] = {
            "none": rewards[b, k],
            "critic": rewards[b, k] - values[b, k],
            "loo": rewards[b, k] - rewards[b, others].mean(),
            "both": rewards[b, k] - values[b, k] - (rewards[b, others] - values[b, others, 0]).mean(),
            "group": (rewards[b, k] - rewards[b].mean()) / (rewards[b].std() + 1e-4),
        }[baseline]
    return advantages * MASK


@pytest.mark.parametrize(("slice_size", "micro_batch_size"), [(1000, None), (1, 1), (5, 2)])
@pytest.mark.parametrize("baseline", ["both", "critic", "loo", "group", "none"])
def test_the_update_is_the_headers_formula_in_parts_of_any_size(
    baseline, slice_size, micro_batch_size, gradients, fixed_samples
):
    actor, pre_rl_model, critic = network(), network().requires_grad_(False), network(critic=True)
    uses_critic = baseline in ("both", "critic")
    args = Args(baseline=baseline, samples=3, ent_coef=0.3, kl_coef=0.7, temperature=0.8)
    args.slice_size, args.micro_batch_size = slice_size, micro_batch_size
    log = update(args, actor, critic if uses_critic else None, make_batch(), pre_rl_model=pre_rl_model).take_means()

    rewards = bleu(make_batch(), SAMPLES)
    assert rewards.std(1).min() > 0.1
    values = critic.values(SOURCES, SAMPLES)
    advantages = plain_advantages(baseline, rewards, values.detach())
    ours, theirs = (log_softmax_by_steps(model, SAMPLES, 0.8) for model in (actor, pre_rl_model))
    entropy = -(ours.exp() * ours).sum(3) * MASK
    kl = (ours.exp() * (ours - theirs)).sum(3) * MASK
    policy_loss = -(advantages * chosen(ours, SAMPLES)).sum() / 9
    loss = policy_loss + (0.7 * kl.sum() - 0.3 * entropy.sum()) / 9
    torch.testing.assert_close(gradients[actor], gradient(actor, loss))
    assert log["tokens"] == MASK.sum()

    returns = rewards[..., None].expand_as(values)[MASK]
    errors = returns - values[MASK]
    if uses_critic:
        torch.testing.assert_close(gradients[critic], gradient(critic, errors.square().mean()))

    if micro_batch_size is None:  # otherwise the log is a mean of the micro-batches' own
        expected = {
            "charts/episodic_return": rewards.mean(),
            "charts/episodic_length": MASK.sum() / 9,
            "charts/abs_advantage": advantages[MASK].abs().mean(),
            "losses/policy_loss": policy_loss,
            "losses/entropy": -chosen(ours, SAMPLES)[MASK].mean(),
            "losses/kl_to_start": kl[MASK].mean(),
        }
        if uses_critic:
            expected["losses/value_loss"] = errors.square().mean()
            expected["losses/explained_variance"] = 1 - errors.var() / returns.var()
        torch.testing.assert_close({name: torch.tensor(log[name]) for name in expected}, expected)


@pytest.mark.parametrize("micro_batch_size", [None, 1, 2])
def test_the_critic_regresses_on_discounted_lambda_returns(micro_batch_size, gradients, fixed_samples):
    actor, critic = network(), network(critic=True)
    args = Args(samples=3, gamma=0.9, gae_lambda=0.5, micro_batch_size=micro_batch_size)
    pretrain(args, actor, critic, make_batch(), bleu)

    rewards = bleu(make_batch(), SAMPLES)
    values = critic.values(SOURCES, SAMPLES)
    errors = []
    for b, k in itertools.product(range(3), repeat=2):
        target = rewards[b, k].item()
        for t in reversed(range(MASK[b, k].sum())):
            errors.append(values[b, k, t] - target)
            target = 0.9 * (0.5 * values[b, k, t].item() + 0.5 * target)
    torch.testing.assert_close(gradients[critic], gradient(critic, torch.stack(errors).square().mean()))


@pytest.mark.parametrize(("slice_size", "micro_batch_size"), [(1000, None), (5, None), (1, 1), (1000, 2)])
def test_the_supervised_update_in_parts_of_any_size(slice_size, micro_batch_size, gradients):
    actor = network()
    args = Args(label_smoothing=0.2, slice_size=slice_size, micro_batch_size=micro_batch_size)
    logger = Logger()
    a2c.xe_update(args, logger, actor, Recorder(actor), make_batch())
    scored = teacher_force(actor, actor.encode(SOURCES), REFS, forbid=False)
    loss = -(0.8 * scored.log_prob() + 0.2 * scored.mean_log_prob())[REFS != PAD].mean()
    torch.testing.assert_close(gradients[actor], gradient(actor, loss))
    torch.testing.assert_close(
        torch.tensor(logger.take_means()["losses/xe_loss"]), -scored.log_prob()[REFS != PAD].mean()
    )


@pytest.mark.parametrize(("gamma", "gae_lambda"), [(1, 1), (0.9, 0.8), (1, 0), (0.5, 1)])
def test_the_advantages_follow_gaes_recursion(gamma, gae_lambda):
    rewards, values, expected = torch.rand(3, 3), torch.randn(3, 3, 4) * MASK, torch.zeros(3, 3, 4)
    for b, k in itertools.product(range(3), repeat=2):
        future, advantage = rewards[b, k], 0
        for t in reversed(range(MASK[b, k].sum())):
            advantage = future - values[b, k, t] + gamma * gae_lambda * advantage
            expected[b, k, t] = advantage
            future = gamma * values[b, k, t]
    args = Args(baseline="critic", gamma=float(gamma), gae_lambda=gae_lambda)
    torch.testing.assert_close(a2c.subtract_baseline(args, rewards, values, MASK), expected)


@pytest.mark.parametrize(
    ("baseline", "expected"), [("loo", [0.2, -0.2]), ("none", [0.6, 0.4]), ("group", [0.7066, -0.7066])]
)
@pytest.mark.parametrize("discount", [{"gae_lambda": 0.95}, {"gamma": 0.95}], ids=str)
def test_without_a_critic_every_token_has_its_samples_advantage(baseline, expected, discount):
    args = Args(baseline=baseline, samples=2, **discount)
    mask = torch.ones(1, 2, 14, dtype=torch.bool)
    advantages = a2c.subtract_baseline(args, torch.tensor([[0.6, 0.4]]), torch.zeros(1, 2, 14), mask)
    torch.testing.assert_close(advantages[0], torch.tensor(expected)[:, None].expand(2, 14), atol=1e-4, rtol=0)


class EmulatedTF32(TorchDispatchMode):
    """Unless the precision is the highest, the factors of a matrix product keep 10 bits of mantissa, as on a GPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "bmm") and torch.get_float32_matmul_precision() != "highest":
            args = [x.half().float() for x in args]
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("baseline", ["both", "critic", "loo", "none"])
def test_close_rewards_stay_apart_under_tf32(baseline, request):
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    rewards = torch.tensor([[100.0, 100.03]])
    mask = torch.ones(1, 2, 3, dtype=torch.bool)
    with EmulatedTF32():
        assert (rewards @ torch.eye(2)).tolist() == [[100, 100]]
        advantages = a2c.subtract_baseline(Args(baseline=baseline, samples=2), rewards, torch.zeros(1, 2, 3), mask)
    gap = 0.06 if baseline in ("both", "loo") else 0.03
    assert (advantages[0, 1] - advantages[0, 0]).tolist() == pytest.approx([gap] * 3, abs=1e-4)


def test_pretraining_teaches_the_critic_the_expected_reward_and_leaves_the_actor_untouched():
    actor, critic, batch, sequences = network(), network(critic=True), make_batch(), all_sequences(2, 2)
    before, optimizer = copy.deepcopy(actor.state_dict()), torch.optim.Adam(critic.parameters())
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 150)
        pretrain(Args(samples=32, max_length=2), actor, critic, batch, optimizer=optimizer)
    assert same(actor.state_dict(), before) and all(weight.grad is None for weight in actor.parameters())
    tokens = sequences.expand(3, -1, -1)
    p = teacher_force(actor, actor.encode(SOURCES), tokens).log_prob().sum(2).exp()
    values = critic.values(SOURCES, tokens)[:, 0, 0]
    torch.testing.assert_close(values, (p * bleu(batch, tokens)).sum(1), atol=0.04, rtol=0)


@pytest.mark.parametrize("baseline", ["none", "group"])
def test_equal_rewards_give_no_gradient_and_no_nan(baseline):
    actor, inputs = network(), (make_batch(), lambda _, tokens: 0.0 * tokens[..., 0])
    assert update(Args(baseline=baseline), actor, None, *inputs).take_means()["charts/grad_norm"] == 0
    assert (
        update(Args(baseline="both"), actor, network(critic=True), *inputs).take_means()["losses/explained_variance"]
        == 0
    )
    assert all(weight.isfinite().all() for weight in actor.parameters())


def test_a_step_is_clipped_and_leaves_no_gradient():
    layer = torch.nn.Linear(2, 1, bias=False)
    before = layer.weight.detach().clone()
    layer.weight.grad = torch.tensor([[3.0, 4.0]])
    logger = Logger()
    a2c.optimizer_step(Args(max_grad_norm=0.5), logger, layer, torch.optim.SGD(layer.parameters(), lr=1))
    assert logger.take_means()["charts/grad_norm"] == 5 and layer.weight.grad is None
    torch.testing.assert_close(before - layer.weight, torch.tensor([[0.3, 0.4]]))


@pytest.mark.parametrize("kind", ["adam", "rmsprop", "sgd", "adagrad", "adadelta"])
def test_the_optimiser_is_the_named_one(kind):
    assert type(a2c.make_optimizer(Args(optimizer=kind), torch.nn.Linear(1, 1))).__name__.lower() == kind


def test_the_rate_warms_up_anneals_and_decays_after_a_worse_validation():
    def factor(args, number, scores):
        history = [{"mrr": score} for score in scores]
        return a2c.lr_factor(args, history, "mrr", Step(number, 100, 1, 1, (0, "rl"), False))

    assert [factor(Args(), number, []) for number in (0, 3, 5, 99)] == pytest.approx([0.2, 0.8, 0.95, 0.01])
    scores, args = [5, 4, 6, 3, 3, 4, 2], partial(Args, anneal_lr=False, plateau_decay=0.5)
    assert [factor(args(), 0, scores[:n]) for n in range(1, 8)] == [1, 0.5, 0.5, 0.25, 0.25, 0.25, 0.125]
    assert factor(args(decay_after=2), 0, scores) == 0.25


def test_ranking_loss():
    queries, documents = torch.randn(2, 3, 3)
    retriever = SimpleNamespace(query=lambda _: queries, document=lambda _: documents)
    pairs = itertools.permutations(range(3), 2)
    hinges = [max(0, 0.2 - queries[i] @ documents[i] + queries[i] @ documents[j]) for i, j in pairs]
    assert a2c.retriever_loss(Args(), retriever, make_batch()) == pytest.approx(sum(hinges) / 6)


def test_a_retriever_learns_from_every_reference_and_never_from_padding():
    retriever, seen = lstm_retriever(), set()
    retriever.query.register_forward_pre_hook(lambda _, inputs: seen.update(enumerate(map(tuple, inputs[0].tolist()))))
    for _ in range(12):
        a2c.retriever_loss(Args(), retriever, make_batch())
    assert seen == {(n, tuple(ref)) for n, refs in enumerate(REFS.tolist()) for ref in refs if any(ref)}


def test_the_retrieval_reward():
    """Examples 0 and 1 share an input, and 0 and 2 a reference, so only the others are rivals of 0."""
    pairs = [("a", ["a"]), ("a", ["b"]), ("b", ["a"]), *[("c", ["c"])] * 9]
    retriever, vectors = lstm_retriever(), torch.zeros(9, 3)
    vectors[4:7], vectors[7] = torch.eye(3), torch.tensor([1.0, 0, 1])
    retriever.query.forward = retriever.document.forward = lambda tokens: vectors[tokens[:, 0]]
    tokens = torch.tensor([[[4], [6], [7], [END]]])  # right, wrong, tied, empty

    def rewards(examples):
        train = make_split(pairs[:examples], target=side("abcd"))
        return a2c.RetrievalReward(retriever, train, 10)(train.batch([0]), tokens)[0].tolist()

    assert rewards(12) == pytest.approx([1, 0.1, 0.1, 0])
    assert rewards(3) == [1, 1, 1, 0]  # no rival is left


def test_the_bleu_rewards_on_known_values():
    """Against "a b c d". The variants differ in their brevity penalty, and in that CodeNN's ignores case."""
    batch = make_split([("a", ["a b c d"])], target=side("abcdA", 5)).batch([0])
    tokens = torch.tensor([[[4, 5, 6, 7, END], [4, 5, END, PAD, PAD], [8, END, PAD, PAD, PAD]]])
    smoothed, codenn = (bleu(batch, tokens, name)[0].tolist() for name in ("smoothed", "codenn"))
    assert smoothed == pytest.approx([1, 0.367879, 0], abs=1e-6)
    assert codenn == pytest.approx([1, 0.513417, 0.223130], abs=1e-6)


@pytest.mark.parametrize("shape", [{}, {"input_feeding": False, "layers": 2}], ids=str)
def test_updates_never_read_the_device_or_mix_devices(shape, reads):
    actor, critic = (network(critic, dropout=0.1, **shape).to("meta") for critic in (False, True))
    pre_rl_model, retriever = copy.deepcopy(actor).requires_grad_(False), lstm_retriever(0.1).to("meta")
    args = Args(ent_coef=0.1, kl_coef=0.1, label_smoothing=0.1, gae_lambda=0.9, micro_batch_size=2, max_length=2)
    args.baseline = "both"
    train = make_split(PAIRS, "meta")
    batch = train.batch([0, 2, 0])
    assert batch.sources.shape == (3, 3)  # cut on the host, to the longest of these
    retrieval = a2c.RetrievalReward(retriever, train, 5)
    with OneDevice():
        logger = update(args, actor, critic, batch, retrieval, pre_rl_model)
        if not shape:
            a2c.retriever_loss(args, retriever, batch).backward()
            logger._state.pending += pretrain(args, actor, critic, batch)._state.pending
        a2c.xe_update(args, logger, actor.train(), Recorder(actor), batch)
    assert all(x.is_meta for values in logger._state.pending for x in values.values())


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_the_mixed_reward_adds_bleu_and_charges_repeats(order):
    def count_repeats(sample):
        tokens = [token for token in sample if token != PAD]
        ngrams = [tuple(tokens[start : start + order]) for start in range(len(tokens) - order + 1)]
        return len(ngrams) - len(set(ngrams))

    batch = make_batch()
    args = Args(bleu_weight=2, repeat_penalty=0.3, repeat_order=order)
    rewards = a2c.reward_terms(args, lambda *_: torch.ones(3, 3), batch, SAMPLES)["reward"]
    repeats = torch.tensor([[count_repeats(sample) for sample in samples] for samples in SAMPLES.tolist()])
    torch.testing.assert_close(rewards, 1 + 2 * bleu(batch, SAMPLES) - 0.3 * repeats)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_the_mixed_in_likelihood_adds_its_gradient(micro_batch_size, monkeypatch):
    actor = network()
    batch = make_batch()
    gradients = []
    monkeypatch.setattr(a2c, "optimizer_step", lambda _, __, model, ___: gradients.append(gradient(model)))
    for weight in (0, 0.5):
        torch.manual_seed(0)
        actor.zero_grad()
        update(Args(baseline="loo", nll_weight=weight, micro_batch_size=micro_batch_size), actor, None, batch)

    nll = -teacher_force(actor, actor.encode(SOURCES[:3]), batch.targets, forbid=False).log_prob().sum() / 3
    torch.testing.assert_close(gradients[1] - gradients[0], 0.5 * gradient(actor, nll), atol=1e-5, rtol=1e-4)
