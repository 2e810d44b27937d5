"""The mathematics of discriminator_rl.py: its rewards, its losses and its updates."""

import itertools
import math
import statistics
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import discriminator_rl as script
from common.data.batches import Step
from common.log import Logger
from common.models.generator import frozen_copy
from common.padding import END, PAD, START, UNKNOWN
from common.questions.discriminators import Discriminators, best_span, span_log_prob
from common.questions.negatives import with_false_questions
from common.scoring import teacher_force

from helpers import OneDevice, Recorder, gradient
from questions.setups import make_task
from questions.test_networks import EXAMPLES, every_question, every_shape, setup

# Three questions on each of EXAMPLES, in the generator's tokens, and their rewards. 6 + n copies the word at place n.
SAMPLES = torch.tensor([
    [[4, 7, END], [5, END, PAD], [7, 7, 4]],
    [[6, END, PAD], [END, PAD, PAD], [4, 5, END]],
    [[9, 10, END], [5, 5, 5], [4, END, PAD]],
])  # fmt: skip
REWARDS = torch.tensor([[2.0, 1.5, -1.0], [0.5, -3.0, 1.0], [4.0, 0.3, 3.0]])


def step_by_step(model, memory, row, tokens, temperature):
    """One question's distribution at each step, from the decoder's side and not the scorer's."""
    memory = {name: x[row : row + 1] for name, x in memory.items()}
    state = model.start(memory, len(tokens))
    previous = torch.tensor([START])
    for t, token in enumerate(tokens[tokens != PAD]):
        logits, state = model.step(memory, state, previous, t)
        logits = logits[0].index_fill(0, torch.tensor([PAD, START, UNKNOWN]), -1e9)
        yield token, (logits / temperature).log_softmax(0)
        previous = token[None]


def update(args, network, backward):
    """The gradient that reaches the optimiser after `backward(logger)`, and the logged values."""
    logger = Logger()
    optimizer = Recorder(network)
    optimizer.zero_grad()
    backward(logger)
    script.optimizer_step(args, logger, network, optimizer)
    return optimizer.gradient, logger


def xe_update(args, model, batch):
    return update(args, model, lambda logger: script.xe_backward(args, logger, model, batch))


def discriminator_update(args, name, network, batch, questions):
    return update(args, network, lambda log: script.discriminator_backward(args, log, name, network, batch, questions))


def rl_update(args, model, batch, reward, with_nll=False, pre_rl_model=None):
    logger = Logger()
    optimizer = Recorder(model)
    optimizer.zero_grad()
    script.rl_update(args, logger, model, pre_rl_model, optimizer, batch, reward, with_nll)
    return optimizer.gradient, logger


def update_on_samples(monkeypatch, args, model, batch, with_nll=False, pre_rl_model=None):
    """An RL update whose samples are SAMPLES, however the batch is split."""
    size = args.micro_batch_size or len(SAMPLES)
    samples = iter(SAMPLES.split(size))
    rewards = iter(REWARDS.split(size))
    monkeypatch.setattr(script, "sample", lambda *_: next(samples))
    ours, logger = rl_update(args, model, batch, lambda *_: {"reward": next(rewards)}, with_nll, pre_rl_model)
    return ours, logger.take_means()


def reward_of(args, discriminators, questions):
    return script.learned_reward(args, discriminators, setup(EXAMPLES[:1])[2], torch.tensor([questions]))


def perturbed(model):
    other = frozen_copy(model)
    with torch.no_grad():
        for weight in other.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return other


# The reward


def fixed_discriminators():
    """Perplexity 8 and relevance 0.9. The reader is 0.75 sure of its best span, and less so of the real one."""
    reading = torch.tensor([[[[0.1, 0.9, 0.0], [0.375, 0.0, 0.625]]]]).log()
    return Discriminators(
        fluency=lambda *_: torch.tensor([[math.log(8)]]),
        relevance=lambda *_: torch.tensor([[0.9]]).logit(),
        answerability=lambda *_: (reading, torch.tensor([[[0, 0]]])),
    )


def test_the_papers_advantages():
    gammas = {"fluency_gamma": 0.2, "relevance_gamma": 1, "answerability_gamma": 1}
    args = script.Args(**gammas, copy_penalty=0, log_perplexity=False, span="best", epsilon=1e-16)
    reward = reward_of(args, fixed_discriminators(), [[4, END]])["reward"]
    assert reward.item() == pytest.approx(0.4 + 1.6094 + 0.6931, abs=1e-4)


def test_each_gamma_and_alpha_has_its_place_in_the_default_reward():
    gammas = {"fluency_gamma": 2, "relevance_gamma": 3, "answerability_gamma": 5}
    alphas = {"fluency_alpha": 7, "relevance_alpha": 11, "answerability_alpha": 13}
    args = script.Args(**gammas, **alphas, copy_penalty=0, epsilon=0.3)
    scores = reward_of(args, fixed_discriminators(), [[4, END]])
    sure = (0.1 * 0.375) ** 0.5
    reward = 2 * math.log(7 / 8) + 3 * math.log(11 / 0.4) + 5 * math.log(13 / (1.3 - sure))
    expected = {"reward": reward, "fluency": -math.log(8), "relevance": 0.9, "answerability": sure}
    assert {name: score.item() for name, score in scores.items()} == pytest.approx(expected, rel=1e-5)


def test_repeats_and_truncation_cost():
    questions = [[4, 5, 4, END, PAD, PAD], [4, 5, 4, 5, 4, END], [4, 4, 4, 4, 5, 7]]
    rewards = reward_of(
        script.Args(repeat_penalty=1, truncation_penalty=10, copy_penalty=0), Discriminators(), questions
    )
    assert rewards["reward"][0].tolist() == pytest.approx([0, -2, -12])


def test_the_best_span_is_that_of_an_exhaustive_search():
    log_probs = (3 * torch.randn(10, 2, 90)).log_softmax(2)
    for row, span in zip(log_probs, best_span(log_probs), strict=True):
        first, last = row.tolist()
        score, *expected = max((first[i] + last[j], i, j) for i in range(90) for j in range(i, min(i + 64, 90)))
        assert span.tolist() == expected and span_log_prob(row, span).item() == pytest.approx(score / 2)


# The discriminators' and the supervised losses


class Fixed(nn.Module):
    """A discriminator whose output is its one weight, and then `rest`."""

    def __init__(self, output, *rest):
        super().__init__()
        self.output = nn.Parameter(output)
        self.rest = rest

    def forward(self, batch, questions):
        return (self.output, *self.rest) if self.rest else self.output


def test_each_discriminators_loss_is_a_mean_over_the_questions_that_exist():
    args, _, batch, _ = setup(EXAMPLES[:2])

    def loss(name, network, questions):
        _, logger = discriminator_update(args, name, network, batch, questions)
        return logger.take_means()[f"losses/{name}_loss"]

    assert loss("fluency", Fixed(torch.tensor([[2.0], [5.0]])), batch.question) == 3.5

    classifier = Fixed(torch.tensor([[0.8, 0.3, 0.9], [0.5, 0.9, 0.9]]).logit())
    terms = 0.2**2 * math.log(0.8) + 0.6 * 0.3**2 * math.log(0.7) + 0.5**2 * math.log(0.5)
    questions = torch.tensor([[[4], [5], [PAD]], [[4], [PAD], [PAD]]])
    assert loss("relevance", classifier, questions) == pytest.approx(-terms / 3)

    log_probs = torch.tensor([[0.1, 0.9], [0.4, 0.6]]).log().repeat(2, 1, 1, 1)
    reader = Fixed(log_probs, torch.tensor([[[0, 1]], [[-1, -1]]]))  # the second passage lacks its answer
    assert loss("answerability", reader, batch.question) == pytest.approx(-math.log(0.1 * 0.6) / 2 / 2)


@pytest.mark.parametrize("coverage", [True, False])
def test_the_supervised_loss_and_its_coverage_term(coverage):
    args, model, batch, _ = setup(dropout=0, **{"coverage_weight": 0.7} if coverage else {"coverage": False})
    memory = model.encode(batch.source)
    scored = teacher_force(model, memory, batch.targets, forbid=False)
    attention = scored.output("attention")
    overlap = 0
    for steps, question in zip(attention[:, 0], batch.question[:, 0], strict=True):
        for t in range(1, int((question != PAD).sum())):
            assert steps[t].sum().item() == pytest.approx(1)
            overlap += torch.minimum(steps[t], steps[:t].mean(0)).sum()
    nll = -scored.log_prob().sum()
    expected = gradient(model, (nll + 0.7 * coverage * overlap) / 3)

    ours, logger = xe_update(replace(args, max_grad_norm=1e9), model, batch)
    torch.testing.assert_close(ours, expected)
    log = logger.take_means()
    assert log["tokens"] == 11 and log["losses/xe_loss"] == pytest.approx(nll.item() / 11)

    ours, logger = xe_update(replace(args, max_grad_norm=0.01), model, batch)
    assert ours.norm().item() == pytest.approx(0.01, rel=1e-3)
    assert logger.take_means()["charts/grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-4)


# The RL update


@pytest.mark.parametrize(("given", "balanced"), [([2, 1, 1, -1], [1.5, 0.75, 0.75, -0.25]), ([3, -3], [2, -1])])
def test_sign_balancing(given, balanced):
    args = script.Args(baseline="none", sign_balancing=True)
    assert script.subtract_baseline(args, torch.tensor([given]).float())[0].tolist() == pytest.approx(balanced)


@pytest.mark.parametrize(("baseline", "temperature"), [("none", 1.0), ("loo", 0.6)])
def test_the_expected_gradient_is_the_exact_one(baseline, temperature, monkeypatch):
    flags = {"max_length": 2, "samples": 2, "baseline": baseline, "temperature": temperature, "max_grad_norm": 1e9}
    args, model, batch, discriminators = setup(EXAMPLES[:1], **flags)
    questions = every_question(2)[0]
    memory = model.encode(batch.source)
    steps = (step_by_step(model, memory, 0, tokens, temperature) for tokens in questions)
    p = torch.stack([sum(log_probs[token] for token, log_probs in question) for question in steps]).exp()
    assert p.sum().item() == pytest.approx(1)
    rewards = script.learned_reward(args, discriminators, batch, questions[None])["reward"][0]
    exact = gradient(model, -(p * rewards).sum())

    # The update samples from that distribution.
    def stop(_, tokens):
        raise StopIteration(tokens[0])

    with pytest.raises(StopIteration) as stopped:
        rl_update(replace(args, samples=20_000), model, batch, stop)
    drawn = stopped.value.value
    shares = (drawn[:, None] == questions).all(2).float().mean(0)
    torch.testing.assert_close(shares, p.detach(), atol=0.012, rtol=0)

    # The order of the two samples does not matter, so each pair is tried once.
    expected = torch.zeros_like(exact)
    reward = partial(script.learned_reward, args, discriminators)
    for i, j in itertools.combinations_with_replacement(range(len(p)), 2):
        monkeypatch.setattr(script, "sample", lambda *_, pair=(i, j): questions[None, pair])
        ours, _ = rl_update(args, model, batch, reward)
        expected += (1 if i == j else 2) * (p[i] * p[j]).item() * ours
    torch.testing.assert_close(expected, exact, atol=1e-4, rtol=1e-3)
    assert all(
        weight.grad is None for network in discriminators.small_networks().values() for weight in network.parameters()
    )


def plain_advantage(baseline, rewards, k):
    if baseline == "loo":
        return rewards[k] - statistics.mean(rewards[:k] + rewards[k + 1 :])
    if baseline == "group":
        return (rewards[k] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
    return rewards[k]


@pytest.mark.parametrize(
    "flags",
    [
        {"baseline": "loo", "nll_weight": 0.7},
        {"baseline": "group", "length_norm": True, "nll_weight": 0},
        {"baseline": "none", "sign_balancing": True, "nll_weight": 0},
        {"kl_coef": 0.8, "temperature": 1.5, "nll_weight": 0.3},
    ],
    ids=str,
)
def test_the_gradient_is_that_of_the_headers_loss(flags, monkeypatch):
    args, model, batch, _ = setup(samples=3, dropout=0, max_grad_norm=1e9, **flags)
    pre_rl_model = perturbed(model)
    memory = model.encode(batch.source)
    pre_rl_memory = pre_rl_model.encode(batch.source)

    loss = args.nll_weight * script.xe_loss(args, model, batch)[0] / 3
    total_kl = 0
    for row, k in itertools.product(range(3), range(3)):
        steps = list(step_by_step(model, memory, row, SAMPLES[row, k], args.temperature))
        start_steps = step_by_step(pre_rl_model, pre_rl_memory, row, SAMPLES[row, k], args.temperature)
        log_prob = sum(log_probs[token] for token, log_probs in steps)
        kl = sum((p.exp() * (p - q.detach())).sum() for (_, p), (_, q) in zip(steps, start_steps, strict=True))
        advantage = plain_advantage(args.baseline, REWARDS[row].tolist(), k)
        if args.sign_balancing:
            advantage *= 7 / 9 if advantage > 0 else 2 / 9
        if args.length_norm:
            advantage /= len(steps)
        loss = loss + (-advantage * log_prob + args.kl_coef * kl) / 9
        total_kl += kl.item()
    expected = gradient(model, loss)

    kl_model = pre_rl_model if args.kl_coef else None
    ours, log = update_on_samples(monkeypatch, args, model, batch, args.nll_weight > 0, kl_model)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)
    assert all(weight.grad is None for weight in pre_rl_model.parameters())
    assert log["tokens"] == 22 and log["charts/episodic_return"] == REWARDS.mean()
    if args.kl_coef:
        assert log["losses/kl_to_start"] == pytest.approx(total_kl / 22, rel=1e-4)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_dropout_is_only_in_the_supervised_part_of_an_rl_update(micro_batch_size, monkeypatch):
    args, model, batch, _ = setup(samples=3, dropout=0.5, max_grad_norm=1e9, micro_batch_size=micro_batch_size)

    def twice(with_nll):
        return [update_on_samples(monkeypatch, args, model.train(), batch, with_nll)[1] for _ in range(2)]

    first, second = twice(with_nll=False)
    assert first == second
    first, second = twice(with_nll=True)
    assert first["losses/policy_loss"] == second["losses/policy_loss"]
    assert first["charts/grad_norm"] != second["charts/grad_norm"]


def test_the_reward_reads_copied_words_by_their_ids():
    args, _, batch, _ = setup()
    read = []

    def fluency(batch, questions):
        read.extend(batch.texts(questions))
        assert questions[0, 0, 1] == batch.question[0, 0, 1]  # Zed
        return torch.zeros(3, 3)

    script.learned_reward(args, Discriminators(fluency), batch, SAMPLES)
    assert read == batch.texts(SAMPLES) == ["a Zed", "b", "Zed Zed a", "Yon", "", "a b", "Xi Psi", "b b b", "a"]


@pytest.mark.parametrize("size", [1, 2])
def test_accumulation_gives_the_gradient_of_the_joined_batch(size, monkeypatch):
    args, model, batch, discriminators = setup(samples=3, dropout=0, sign_balancing=True, kl_coef=0.5)
    pre_rl_model = perturbed(model)
    some_missing = SAMPLES.clamp(max=5)
    some_missing[0, 1:] = PAD

    def updates(args):
        for name, network in discriminators.small_networks().items():
            questions = some_missing if name == "relevance" else batch.question
            ours, logger = discriminator_update(args, name, network, batch, questions)
            yield ours, logger.take_means()
        ours, logger = xe_update(args, model, batch)
        log = logger.take_means()
        yield ours, log["tokens"], log["charts/grad_norm"]
        ours, log = update_on_samples(monkeypatch, args, model, batch, True, pre_rl_model)
        yield ours, log["tokens"], log["charts/grad_norm"], log["charts/episodic_return"]

    joined = list(updates(args))
    sizes = []
    encode = model.encode
    monkeypatch.setattr(model, "encode", lambda source: sizes.append(len(source)) or encode(source))
    torch.testing.assert_close(list(updates(replace(args, micro_batch_size=size))), joined, atol=1e-5, rtol=1e-4)
    assert max(sizes) == size


def test_the_learning_rate_warms_up_decays_and_falls_on_a_plateau():
    steps = [Step(number, 100, 1, 1, (1, "xe"), False) for number in (0, 3, 50, 99)]
    rates = [script.learning_rate(script.Args(), 2, step, []) for step in steps]
    assert rates == pytest.approx([0.4, 1.6, 1, 0.02])

    args = script.Args(anneal_lr=False, plateau_decay=0.5, plateau_patience=2, min_lr=0.2)
    scores = [1, 0, 2, 2, 1, 0, 0, 0, 0]
    rates = [script.learning_rate(args, 1, steps[0], scores[:n]) for n in range(10)]
    assert rates == [1, 1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.2]


@every_shape
def test_updates_never_read_the_device_or_mix_devices(shape, reads):
    args, model, batch, judges = setup(device="meta", sign_balancing=True, span="best", max_length=2, **shape)
    questions = with_false_questions(batch, make_task(EXAMPLES, ["a", "b"], True).train, script.NEGATIVES)
    if shape:  # it does not concern the discriminators
        judges = Discriminators()
    reward = partial(script.learned_reward, args, judges)
    with OneDevice():
        networks = judges.small_networks()
        updates = [discriminator_update(args, name, networks[name], batch, questions) for name in networks]
        updates.append(xe_update(args, model, batch))
        updates.append(rl_update(args, model, batch, reward, True, model))
    logged = [values for _, logger in updates for values in logger._state.pending]
    assert all(x.is_meta for values in logged for name, x in values.items() if name != "charts/learning_rate")


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_a_very_negative_policy_loss_calls_in_the_supervised_loss(monkeypatch, micro_batch_size):
    _, model, batch, _ = setup()

    def gradient_with(with_nll, nll_below=None):
        torch.manual_seed(0)  # the supervised loss has dropout
        args = script.Args(samples=3, nll_below=nll_below, micro_batch_size=micro_batch_size)
        return update_on_samples(monkeypatch, args, model, batch, with_nll)[0]

    with_it = gradient_with(True)
    without_it = gradient_with(False)
    loss = update_on_samples(monkeypatch, script.Args(samples=3), model, batch)[1]["losses/policy_loss"]
    assert not torch.allclose(with_it, without_it)
    torch.testing.assert_close(gradient_with(False, loss + 0.01), with_it)
    torch.testing.assert_close(gradient_with(False, loss - 0.01), without_it)
