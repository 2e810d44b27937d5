"""The mathematics of the scripts' updates."""

import copy
import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy, pad

import beam_baseline
import scst
from common.captions.data import Batch
from common.captions.networks import top_words_loss
from common.decoding import beam_search, sample
from common.log import Logger
from common.metrics.cider import CiderD
from common.padding import END, PAD, START, UNKNOWN
from common.run_state import RunState
from common.scoring import teacher_force

from helpers import MODELS, OneDevice, Recorder, gradient, tiny_features, tiny_model
from small_runs import main_locals, small_run

both_scripts = pytest.mark.parametrize("script", [scst, beam_baseline])
REFS = torch.tensor([[[4, END, PAD], [4, 5, END]], [[5, 5, END], [PAD] * 3], [[5, END, PAD], [5, 4, END]]])
UNCLIPPED = {"max_grad_norm": 1e9}


def reward_of(script, args, refs, device=None):
    groups = [[[i for i in row if i] for row in group if any(row)] for group in refs.tolist()]
    return partial(script.reward_terms, args, CiderD(groups, device), None)


reward_terms = reward_of(scst, scst.Args(), REFS)


def reward(batch, tokens):
    return reward_terms(batch, tokens)["reward"]


def make_batch(images=3, device="cpu"):
    features = tuple((x.to(device), real.to(device)) for x, real in tiny_features(images))
    refs = REFS[:images].to(device)
    return Batch([{}] * images, features, refs, torch.arange(images, device=device), refs, None)


def update(script, phase, model, batch, start=None, optimizer=None, progress=0, **flags):
    """The gradient that the optimiser last got, and the means of what was logged."""
    args = script.Args(**{"max_length": 4} | UNCLIPPED | flags)
    logger = Logger()
    recorder = Recorder(model)
    model.zero_grad()
    if optimizer:
        optimizer.register_step_pre_hook(lambda *_: recorder.step())
    if phase == "xe":
        script.xe_update(args, logger, model, optimizer or recorder, batch, progress)
    else:
        script.rl_update(args, logger, model, start, optimizer or recorder, batch, reward_terms)
    return recorder.gradient, logger.take_means()


def plain_logits(model, batch, tokens):
    """The logits before each of the tokens, [B, K, T, V], without the scorer."""
    rows = tokens.flatten(0, 1)
    memory = {name: x.repeat_interleave(tokens.shape[1], 0) for name, x in model.encode(batch.inputs).items()}
    return model(memory, pad(rows, (1, -1), value=START)).unflatten(0, tokens.shape[:2])


def plain_policy(model, batch, tokens, temperature=1.0):
    """Torch's own distribution of each token."""
    logits = plain_logits(model, batch, tokens) / temperature
    return torch.distributions.Categorical(logits=logits.index_fill(-1, torch.tensor([PAD, START, UNKNOWN]), -1e4))


def over_caption(values, tokens):
    return (values * (tokens != PAD)).sum(2)


@pytest.mark.parametrize(
    ("baseline", "temperature"), [("greedy", 1.0), ("loo", 1.0), ("none", 0.6), ("loo", 1.7), ("group", 1.0)]
)
def test_expected_gradient_by_enumeration(baseline, temperature, monkeypatch):
    """Run the real update on every possible pair of samples. Only `group` is biased."""
    model = tiny_model(vocab_size=6)
    batch = make_batch(1)
    captions = torch.tensor([[[END, PAD], [4, END], [5, END], [4, 4], [4, 5], [5, 4], [5, 5]]])
    p = over_caption(plain_policy(model, batch, captions, temperature).log_prob(captions), captions).exp()[0]
    exact = gradient(model, -(p * reward(batch, captions)[0]).sum())
    assert p.sum().item() == pytest.approx(1) and exact.norm() > 0.1

    def draw(pair, model, memory, samples, max_length, its_temperature, with_greedy):
        assert its_temperature == temperature
        return captions[:, [*pair, 3] if with_greedy else pair]  # any fixed caption is an unbiased baseline

    flags = {"baseline": baseline, "temperature": temperature, "samples": 2, "max_length": 2, "ent_coef": 0}
    expected = 0
    for first, second in itertools.combinations_with_replacement(range(len(p)), 2):
        monkeypatch.setattr(scst, "sample", partial(draw, [first, second]))
        actual, _ = update(scst, "rl", model, batch, **flags)
        orders = len({first, second})
        expected += orders * (p[first] * p[second]).item() * actual
    assert torch.allclose(expected, exact, atol=1e-5) == (baseline != "group")


def test_advantages():
    rewards = torch.tensor([[1.0, 2.0, 6.0], [3.0, 3.0, 3.0]])
    assert scst.subtract_baseline("loo", rewards).tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]
    assert scst.subtract_baseline("none", rewards).tolist() == rewards.tolist()
    group = torch.tensor([[-2, -1, 3], [0, 0, 0]]) / 7**0.5
    torch.testing.assert_close(scst.subtract_baseline("group", rewards), group, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("script", "baseline"),
    [(scst, "greedy"), (scst, "loo"), (scst, "group"), (beam_baseline, "mean"), (beam_baseline, "group")],
)
def test_equal_rewards_give_exactly_no_advantage(script, baseline):
    assert not script.subtract_baseline(baseline, torch.full((2, 5), 0.35)).any()


@both_scripts
def test_encoder_dropout_adds_no_kl(script):
    model = tiny_model(vocab_size=6, dropout=0.5)
    _, log = update(script, "rl", model, make_batch(), copy.deepcopy(model), kl_coef=1, encoder_dropout=True)
    assert log["losses/kl_to_start"] == pytest.approx(0, abs=1e-7)


def test_self_critical_update_with_entropy_and_kl_at_a_temperature():
    model = tiny_model(vocab_size=6)
    start = tiny_model(vocab_size=6)
    batch = make_batch()
    start.requires_grad_(False)
    torch.manual_seed(1)
    flags = {"baseline": "greedy", "samples": 4, "ent_coef": 0.3, "kl_coef": 0.7, "temperature": 1.5}
    actual, log = update(scst, "rl", model, batch, start, **flags)

    torch.manual_seed(1)
    memory = model.encode(batch.inputs)
    tokens = sample(model, memory, 4, 4, with_greedy=True, temperature=1.5)[:, :4]
    advantages = reward(batch, tokens) - reward(batch, beam_search(model, memory, 1, 4))
    policy = plain_policy(model, batch, tokens, 1.5)
    log_prob = over_caption(policy.log_prob(tokens), tokens)
    entropy = over_caption(policy.entropy(), tokens)
    kl = over_caption((policy.probs * (policy.logits - plain_policy(start, batch, tokens, 1.5).logits)).sum(3), tokens)
    torch.testing.assert_close(actual, gradient(model, -(advantages * log_prob + 0.3 * entropy - 0.7 * kl).mean()))

    lengths = (tokens != PAD).sum(2)
    assert lengths.min() < lengths.max() and log["tokens"] == lengths.sum()
    torch.testing.assert_close(
        torch.tensor(log["losses/policy_loss"]), -(advantages * lengths).mean()
    )  # every ratio is 1
    torch.testing.assert_close(torch.tensor(log["losses/kl_to_start"]), kl.sum() / lengths.sum())
    torch.testing.assert_close(torch.tensor(log["charts/episodic_return"]), reward(batch, tokens).mean())


def test_ppo_starts_at_ratio_one_with_the_plain_gradient_and_then_moves(monkeypatch):
    model, batch = tiny_model(vocab_size=6), make_batch()
    tokens = sample(model, model.encode(batch.inputs), 5, 4)
    advantages = scst.subtract_baseline("loo", reward(batch, tokens))
    monkeypatch.setattr(scst, "sample", lambda *_, **__: tokens)
    optimizer, epochs = torch.optim.SGD(model.parameters(), lr=0.3), []

    def record(*_):
        twin = copy.deepcopy(model)
        log_prob = teacher_force(twin, twin.encode(batch.inputs), tokens).log_prob()
        epochs.append((log_prob, gradient(model), gradient(twin, -(advantages * log_prob.sum(2)).mean())))

    optimizer.register_step_pre_hook(record)
    _, log = update(scst, "rl", model, batch, optimizer=optimizer, ppo_epochs=3, ent_coef=0)
    assert [torch.allclose(ppo, plain, atol=1e-5) for _, ppo, plain in epochs] == [True, False, False]
    ratio = torch.stack([(log_prob - epochs[0][0]).exp()[tokens != PAD] for log_prob, _, _ in epochs])
    torch.testing.assert_close(torch.tensor(log["losses/clipfrac"]), ((ratio - 1).abs() > 0.2).float().mean())
    torch.testing.assert_close(torch.tensor(log["losses/approx_kl"]), (ratio - 1 - ratio.log()).mean())
    assert log["losses/clipfrac"] > 0
    _, log = update(scst, "rl", model, batch)
    assert log["losses/clipfrac"] == log["losses/approx_kl"] == 0


def test_ppo_clips_only_moves_that_the_advantage_asks_for(monkeypatch):
    log_ratio = torch.tensor([[[0.5, 1.1, 1.5]] * 2]).log().requires_grad_()
    monkeypatch.setattr(scst, "teacher_force", lambda *_: SimpleNamespace(log_prob=lambda: log_ratio))
    rollout = scst.Rollout(torch.full((1, 2, 3), 4), torch.tensor([[2.0, -2.0]]), torch.zeros(1, 2, 3))
    loss, _ = scst.rl_loss(scst.Args(ent_coef=0), None, {}, None, rollout, None)
    loss.backward()
    torch.testing.assert_close(log_ratio.grad, torch.tensor([[[-0.5, -1.1, 0], [0, 1.1, 1.5]]]))


@pytest.mark.parametrize(("baseline", "kl_coef"), [("mean", 0), ("mean", 0.7), ("group", 0)])
def test_beam_update(baseline, kl_coef):
    model = tiny_model(vocab_size=6)
    start = tiny_model(vocab_size=6)
    batch = make_batch()
    flags = {"beam_size": 4, "baseline": baseline, "kl_coef": kl_coef}
    actual, log = update(beam_baseline, "rl", model, batch, start if kl_coef else None, **flags)
    assert actual.norm() > 0.1 and all(weight.grad is None for weight in start.parameters())

    tokens = beam_search(model, model.encode(batch.inputs), 4, 4)
    policy = plain_policy(model, batch, tokens)
    log_prob = over_caption(policy.log_prob(tokens), tokens)
    kl = over_caption((policy.probs * (policy.logits - plain_policy(start, batch, tokens).logits)).sum(3), tokens)
    loss = kl_coef * kl.sum()
    for image, rewards in enumerate(reward(batch, tokens)):
        scale = rewards.std() + 1e-4 if baseline == "group" else 1
        loss -= ((rewards - rewards.mean()) / scale * log_prob[image]).sum()
    torch.testing.assert_close(actual, gradient(model, loss / 12))
    torch.testing.assert_close(torch.tensor(log["charts/beam_probability"]), log_prob.exp().sum() / 3)


@both_scripts
def test_supervised_loss_is_torchs_smoothed_cross_entropy(script):
    model = tiny_model(vocab_size=6)
    batch = make_batch()
    actual, _ = update(script, "xe", model, batch, label_smoothing=0.2)
    logits = plain_logits(model, batch, REFS).flatten(0, 2)
    loss = cross_entropy(logits, REFS.flatten(), ignore_index=PAD, label_smoothing=0.2, reduction="sum")
    torch.testing.assert_close(actual, gradient(model, loss / 5))


@both_scripts
def test_scheduled_sampling_rises_with_progress_and_changes_only_what_is_read(script, monkeypatch):
    model = tiny_model(vocab_size=6)
    batch = make_batch()
    mixed = REFS.masked_fill(REFS == 5, 4)
    chances = []
    monkeypatch.setattr(script, "mix_in_samples", lambda *given: chances.append(given[-1]) or mixed)
    actual, _ = update(script, "xe", model, batch, progress=0.25, scheduled_sampling=0.4, label_smoothing=0)
    loss = cross_entropy(
        plain_logits(model, batch, mixed).flatten(0, 2), REFS.flatten(), ignore_index=PAD, reduction="sum"
    )
    torch.testing.assert_close(actual, gradient(model, loss / 5))
    assert chances == [0.1]


@both_scripts
@pytest.mark.parametrize("phase", ["xe", "rl"])
def test_the_top_words_loss_is_added_with_its_weight(script, phase):
    model = tiny_model("review_net", vocab_size=9)
    batch = make_batch()
    gradients = []
    for weight in (0, 3):
        torch.manual_seed(1)
        gradients.append(update(script, phase, model, batch, top_words_weight=weight)[0])
    loss = top_words_loss(model.encode(batch.inputs)["top_words"], REFS) / 5
    parts = torch.autograd.grad(3 * loss, list(model.parameters()), materialize_grads=True)
    expected = torch.cat([part.flatten() for part in parts])
    assert expected.norm() > 0.1
    torch.testing.assert_close(gradients[1] - gradients[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("script", "phase", "flags"),
    [
        (scst, "xe", {}),
        (scst, "rl", {"kl_coef": 0.5, "ent_coef": 0.1, "ppo_epochs": 2}),
        (beam_baseline, "xe", {}),
        (beam_baseline, "rl", {"kl_coef": 0.5, "baseline": "group"}),
    ],
)
def test_micro_batches_give_the_gradient_of_the_joined_batch(script, phase, flags, monkeypatch):
    """They are unequal: 2 images with 3 references, and 1 with 2."""
    model = tiny_model("review_net", vocab_size=9)
    start = tiny_model("review_net", vocab_size=9)
    batch = make_batch()
    samples = sample(model, model.encode(batch.inputs), 5, 4)

    def outcome(size):
        parts = iter(samples.split(size or 3))
        monkeypatch.setattr(scst, "sample", lambda *_, **__: next(parts))
        twin = copy.deepcopy(model)
        encode, sizes = twin.encode, set()
        twin.encode = lambda features: sizes.add(len(features[0][0])) or encode(features)
        optimizer = torch.optim.SGD(twin.parameters(), lr=0.02)
        actual, log = update(script, phase, twin, batch, start, optimizer, micro_batch_size=size, **flags)
        assert sizes == ({2, 1} if size else {3})
        return actual, twin.state_dict(), log["tokens"], log["charts/grad_norm"]

    torch.testing.assert_close(outcome(2), outcome(None), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("script", "flags", "kind", "weight_decay"),
    [
        (scst, {}, torch.optim.Adam, 0.1),
        (scst, {"weight_decay": 0.0}, torch.optim.Adam, 0),
        (scst, {"optimizer": "rmsprop"}, torch.optim.RMSprop, 0),
        (scst, {"optimizer": "sgd", "weight_decay": 0.5}, torch.optim.SGD, 0.5),
        (scst, {"optimizer": "adagrad"}, torch.optim.Adagrad, 0),
        (scst, {"optimizer": "adadelta"}, torch.optim.Adadelta, 0),
        (beam_baseline, {"weight_decay": 0.5}, torch.optim.Adam, 0.5),
    ],
)
def test_the_optimizer_and_its_weight_decay(script, flags, kind, weight_decay):
    optimizer = main_locals(script, small_run(script.__name__)[1] | flags).optimizer
    assert type(optimizer) is kind and optimizer.param_groups[0]["weight_decay"] == weight_decay


@both_scripts
def test_gradients_are_clipped(script):
    model = tiny_model(vocab_size=6)
    actual, log = update(script, "xe", model, make_batch(), max_grad_norm=0.01)
    assert log["charts/grad_norm"] > 1 and actual.norm() == pytest.approx(0.01)


def test_top_words_loss():
    scores = torch.tensor([[[0.1, 0.2, 0.4, 0.8]] * 2])
    both, neither = [7, 4, 7, 9, 4, END], [9, END, PAD, PAD, PAD, PAD]  # top words 0 and 3, twice each; and none
    assert top_words_loss(scores, torch.tensor([[both, [PAD] * 6]])) == pytest.approx(0.85)
    assert top_words_loss(scores, torch.tensor([[both, neither]])) == pytest.approx(0.85)
    scores, targets = torch.randn(6, 3, 10), torch.randint(4, 18, (6, 2, 7))
    losses = []
    for i, head, ref in itertools.product(range(6), range(3), range(2)):
        labels = torch.tensor([*sorted({w - 4 for w in targets[i, ref].tolist() if w < 14}), *[-1] * 10][:10])
        losses.append(torch.nn.functional.multilabel_margin_loss(scores[i, head], labels))
    torch.testing.assert_close(top_words_loss(scores, targets), torch.stack(losses).sum() / 3)


@both_scripts
def test_reward_mix_and_end_token(script):
    refs = torch.tensor([[[4, 5, 6, 7, 8, END]], [[9, 9, 9, 9, 9, END]]])
    batch, tokens = (
        Batch([{}], (), refs[:1], torch.tensor([0]), refs[:1], None),
        torch.tensor([[[4, 5, 6, 7, 8, END], [4, 5, 6, 7, END, PAD]]]),
    )
    mixed = reward_of(script, script.Args(cider_weight=0.5, bleu_weight=3), refs)(batch, tokens)["reward"]
    assert mixed[0, 0] == pytest.approx(0.5 * 10 + 3)
    for end, precisions, shortfall in [(True, 3 / 4 * 2 / 3 * 1 / 2, 6 / 5), (False, 1, 5 / 4)]:
        args = script.Args(cider_weight=0, bleu_weight=1, reward_end_token=end)
        assert reward_of(script, args, refs)(batch, tokens)["reward"][0, 1] == pytest.approx(
            precisions**0.25 * torch.e ** (1 - shortfall)
        )


@pytest.mark.parametrize(("script", "name"), [*((scst, name) for name in MODELS), (beam_baseline, "review_net")])
def test_updates_never_read_the_device_or_mix_devices(script, name, reads):
    model = tiny_model(name, dropout=0.1).to("meta")
    batch = make_batch(device="meta")
    flags = {"max_length": 2, "bleu_weight": 1, "scheduled_sampling": 0.2, "kl_coef": 0.1}
    if script is scst:
        flags |= {"baseline": "greedy", "temperature": 0.8}
    if name == "show_tell":
        flags |= {"ppo_epochs": 2, "micro_batch_size": 2}
    args = script.Args(**flags)
    meta_reward = reward_of(script, args, REFS, torch.device("meta"))
    state = RunState()
    logger = Logger(state)
    with OneDevice():
        script.xe_update(args, logger, model.train(), Recorder(model), batch, 0.5)
        script.rl_update(args, logger, model.eval(), model, Recorder(model), batch, meta_reward)
        with pytest.raises(AssertionError, match="mixes"):
            batch.refs[torch.tensor([0])]
    assert all(value.is_meta for log in state.pending for name, value in log.items() if "learning" not in name)

    reads.clear()
    whole_batch = script.Args(**flags | {"micro_batch_size": None} | ({"ppo_epochs": 1} if script is scst else {}))
    script.rl_update(whole_batch, logger, model, model, Recorder(model), batch, meta_reward)
    assert len(reads) == 1
