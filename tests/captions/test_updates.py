"""The mathematics of the scripts' updates."""

import copy
import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from test_decoding import all_sequences
from torch.nn.functional import cross_entropy, pad

import beam_baseline
import scst
from common.captions.data import Batch
from common.decoding import beam_search, greedy, sample
from common.metrics.cider import CiderD
from common.padding import END, PAD, START, UNKNOWN
from common.scoring import teacher_force

from helpers import MODELS, OneDevice, frozen, gradient, tiny_features, tiny_model

both_scripts = pytest.mark.parametrize("script", [scst, beam_baseline])
REFS = torch.tensor([[[4, END, PAD], [4, 5, END]], [[5, 5, END], [PAD] * 3], [[5, END, PAD], [5, 4, END]]])
UNCLIPPED = {"max_grad_norm": 1e9}

reward = partial(scst._reward, scst.Args(), CiderD(REFS), None)


def make_batch(images=3, device="cpu"):
    features = [(x.to(device), real.to(device)) for x, real in tiny_features(images)]
    refs = REFS[:images].to(device)
    return Batch(torch.arange(images, device=device), features, refs, refs)


def plain_logits(model, batch, tokens):
    """The logits before each of the tokens, [B, K, T, V], without the scorer."""
    rows = tokens.flatten(0, 1)
    memory = {name: x.repeat_interleave(tokens.shape[1], 0) for name, x in model.encode(batch.features).items()}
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
    captions = all_sequences(2, 2)[None]
    p = over_caption(plain_policy(model, batch, captions, temperature).log_prob(captions), captions).exp()[0]
    exact = gradient(model, -(p * reward(batch, captions)[0]).sum())
    assert p.sum().item() == pytest.approx(1) and exact.norm() > 0.1

    def draw(pair, model, memory, samples, max_length, with_greedy, its_temperature):
        assert its_temperature == temperature
        return captions[:, [*pair, 3] if with_greedy else pair]  # any fixed caption is an unbiased baseline

    args = scst.Args(baseline=baseline, temperature=temperature, samples=2, max_length=2, ent_coef=0, **UNCLIPPED)
    expected = 0
    for first, second in itertools.combinations_with_replacement(range(len(p)), 2):
        monkeypatch.setattr(scst, "sample", partial(draw, [first, second]))
        scst._rl_update(args, model, frozen(model), batch, reward, None)
        orders = len({first, second})
        expected += orders * (p[first] * p[second]).item() * gradient(model)
    assert torch.allclose(expected, exact, atol=1e-5) == (baseline != "group")


def test_advantages():
    rewards = torch.tensor([[1.0, 2.0, 6.0], [3.0, 3.0, 3.0]])
    assert scst._advantages("loo", rewards, None)[0].tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]
    assert scst._advantages("none", rewards, None)[0].tolist() == rewards.tolist()
    group = torch.tensor([[-2, -1, 3], [0, 0, 0]]) / 7**0.5
    torch.testing.assert_close(scst._advantages("group", rewards, None)[0], group, atol=1e-4, rtol=0)


def test_self_critical_update_with_entropy_and_kl_at_a_temperature():
    model = tiny_model(vocab_size=6)
    start = tiny_model(vocab_size=6)
    batch = make_batch()
    args = scst.Args(
        baseline="greedy", samples=4, max_length=4, ent_coef=0.3, kl_coef=0.7, temperature=1.5, **UNCLIPPED
    )
    torch.manual_seed(1)
    log = scst._rl_update(args, model, frozen(model), batch, reward, start)
    actual = gradient(model)
    assert all(weight.grad is None for weight in start.parameters())

    torch.manual_seed(1)
    memory = model.encode(batch.features)
    tokens = sample(model, memory, 4, 4, with_greedy=True, temperature=1.5)[:, :4]
    advantages = reward(batch, tokens) - reward(batch, greedy(model, memory, 4))
    policy = plain_policy(model, batch, tokens, 1.5)
    log_prob = over_caption(policy.log_prob(tokens), tokens)
    entropy = over_caption(policy.entropy(), tokens)
    kl = over_caption((policy.probs * (policy.logits - plain_policy(start, batch, tokens, 1.5).logits)).sum(3), tokens)
    torch.testing.assert_close(actual, gradient(model, -(advantages * log_prob + 0.3 * entropy - 0.7 * kl).mean()))

    lengths = (tokens != PAD).sum(2)
    assert lengths.min() < lengths.max() and log["tokens"] == lengths.sum()
    torch.testing.assert_close(log["losses/policy_loss"], -(advantages * lengths).mean())  # every ratio is 1
    torch.testing.assert_close(log["losses/kl_to_start"], kl.sum() / lengths.sum())
    torch.testing.assert_close(log["charts/episodic_return"], reward(batch, tokens).mean())


def test_ppo_starts_at_ratio_one_with_the_plain_gradient_and_then_moves(monkeypatch):
    model, batch, cider_d = tiny_model(vocab_size=6), make_batch(), CiderD(REFS)
    tokens = sample(model, model.encode(batch.features), 5, 4)
    advantages = scst._advantages("loo", cider_d(tokens, batch.images), None)[0]
    monkeypatch.setattr(scst, "sample", lambda *_, **__: tokens)
    optimizer, epochs = torch.optim.SGD(model.parameters(), lr=0.3), []

    def record(*_):
        twin = copy.deepcopy(model)
        log_prob = teacher_force(twin, twin.encode(batch.features), tokens).log_prob()
        epochs.append((log_prob, gradient(model), gradient(twin, -(advantages * log_prob.sum(2)).mean())))

    optimizer.register_step_pre_hook(record)
    args = scst.Args(ppo_epochs=3, max_grad_norm=1e9, ent_coef=0)
    log = scst._rl_update(args, model, optimizer, batch, reward, None)
    assert [torch.allclose(ppo, plain, atol=1e-5) for _, ppo, plain in epochs] == [True, False, False]
    ratio = (epochs[2][0] - epochs[0][0]).exp()[tokens != PAD]
    torch.testing.assert_close(log["losses/clipfrac"], ((ratio - 1).abs() > 0.2).float().mean())
    torch.testing.assert_close(log["losses/approx_kl"], (ratio - 1 - ratio.log()).mean())
    assert log["losses/clipfrac"] > 0
    log = scst._rl_update(scst.Args(), model, optimizer, batch, reward, None)
    assert log["losses/clipfrac"] == log["losses/approx_kl"] == 0


def test_ppo_clips_only_moves_that_the_advantage_asks_for():
    log_ratio = torch.tensor([[[0.5, 1.1, 1.5]] * 2]).log().requires_grad_()
    scst._policy_loss(log_ratio, torch.tensor([[2.0, -2.0]]), torch.ones(1, 2, 3), 0.2).backward()
    torch.testing.assert_close(log_ratio.grad, torch.tensor([[[-0.5, -1.1, 0], [0, 1.1, 1.5]]]))


@pytest.mark.parametrize(("baseline", "kl_coef"), [("mean", 0), ("mean", 0.7), ("group", 0)])
def test_beam_update(baseline, kl_coef):
    model = tiny_model(vocab_size=6)
    start = tiny_model(vocab_size=6)
    batch = make_batch()
    args = beam_baseline.Args(beam_size=4, max_length=4, baseline=baseline, kl_coef=kl_coef, **UNCLIPPED)
    log = beam_baseline._rl_update(args, model, frozen(model), batch, reward, start if kl_coef else None)
    actual = gradient(model)
    assert actual.norm() > 0.1 and all(weight.grad is None for weight in start.parameters())

    tokens = beam_search(model, model.encode(batch.features), 4, 4)
    policy = plain_policy(model, batch, tokens)
    log_prob = over_caption(policy.log_prob(tokens), tokens)
    kl = over_caption((policy.probs * (policy.logits - plain_policy(start, batch, tokens).logits)).sum(3), tokens)
    loss = kl_coef * kl.sum()
    for image, rewards in enumerate(reward(batch, tokens)):
        scale = rewards.std() + 1e-4 if baseline == "group" else 1
        loss -= ((rewards - rewards.mean()) / scale * log_prob[image]).sum()
    torch.testing.assert_close(actual, gradient(model, loss / 12))
    torch.testing.assert_close(log["charts/beam_probability"], log_prob.exp().sum() / 3)


@both_scripts
def test_supervised_loss_is_torchs_smoothed_cross_entropy(script):
    model = tiny_model(vocab_size=6)
    batch = make_batch()
    script._supervised_update(script.Args(label_smoothing=0.2, **UNCLIPPED), model, frozen(model), batch, 0)
    actual = gradient(model)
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
    args = script.Args(scheduled_sampling=0.4, label_smoothing=0, **UNCLIPPED)
    script._supervised_update(args, model, frozen(model), batch, 0.25)
    actual = gradient(model)
    loss = cross_entropy(
        plain_logits(model, batch, mixed).flatten(0, 2), REFS.flatten(), ignore_index=PAD, reduction="sum"
    )
    torch.testing.assert_close(actual, gradient(model, loss / 5))
    assert chances == [0.1]


def update(script, phase, model, batch, start=None, optimizer=None, **flags):
    args = script.Args(max_length=4, **UNCLIPPED, **flags)
    optimizer = optimizer or frozen(model)
    if phase == "xe":
        return script._supervised_update(args, model, optimizer, batch, 0)
    return script._rl_update(args, model, optimizer, batch, reward, start)


@both_scripts
@pytest.mark.parametrize("phase", ["xe", "rl"])
def test_the_top_words_loss_is_added_with_its_weight(script, phase):
    model = tiny_model("review_net", vocab_size=9)
    batch = make_batch()
    gradients = []
    for weight in (0, 3):
        torch.manual_seed(1)
        update(script, phase, model, batch, top_words_weight=weight)
        gradients.append(gradient(model))
    loss = script._top_words_loss(model.encode(batch.features)["top_words"], REFS) / 5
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
    samples = sample(model, model.encode(batch.features), 5, 4)

    def outcome(size):
        parts = iter(samples.split(size or 3))
        monkeypatch.setattr(scst, "sample", lambda *_, **__: next(parts))
        twin = copy.deepcopy(model)
        encode, sizes = twin.encode, set()
        twin.encode = lambda features: sizes.add(len(features[0][0])) or encode(features)
        optimizer = torch.optim.SGD(twin.parameters(), lr=0.02)
        log = update(script, phase, twin, batch, start, optimizer, micro_batch_size=size, **flags)
        assert sizes == ({2, 1} if size else {3})
        return gradient(twin), twin.state_dict(), log["tokens"], log["charts/grad_norm"]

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
    data = SimpleNamespace(train=range(100), min_count=1)
    optimizer = script._optimizer(script._with_defaults(script.Args(**flags), data), tiny_model())
    assert type(optimizer) is kind and optimizer.param_groups[0]["weight_decay"] == weight_decay


@both_scripts
def test_gradients_are_clipped(script):
    model = tiny_model(vocab_size=6)
    log = script._supervised_update(script.Args(max_grad_norm=0.01), model, frozen(model), make_batch(), 0)
    assert log["charts/grad_norm"] > 1 and gradient(model).norm() == pytest.approx(0.01)


@both_scripts
def test_top_words_loss(script):
    scores = torch.tensor([[[0.1, 0.2, 0.4, 0.8]] * 2])
    both, neither = [7, 4, 7, 9, 4, END], [9, END, PAD, PAD, PAD, PAD]  # top words 0 and 3, twice each; and none
    assert script._top_words_loss(scores, torch.tensor([[both, [PAD] * 6]])) == pytest.approx(0.85)
    assert script._top_words_loss(scores, torch.tensor([[both, neither]])) == pytest.approx(0.85)
    scores, targets = torch.randn(6, 3, 10), torch.randint(4, 18, (6, 2, 7))
    losses = []
    for i, head, ref in itertools.product(range(6), range(3), range(2)):
        labels = torch.tensor([*sorted({w - 4 for w in targets[i, ref].tolist() if w < 14}), *[-1] * 10][:10])
        losses.append(torch.nn.functional.multilabel_margin_loss(scores[i, head], labels))
    torch.testing.assert_close(script._top_words_loss(scores, targets), torch.stack(losses).sum() / 3)


@both_scripts
def test_reward_mix_and_end_token(script):
    refs = torch.tensor([[[4, 5, 6, 7, 8, END]], [[9, 9, 9, 9, 9, END]]])
    batch, tokens = (
        Batch(torch.tensor([0]), [], refs[:1], refs[:1]),
        torch.tensor([[[4, 5, 6, 7, 8, END], [4, 5, 6, 7, END, PAD]]]),
    )
    mixed = script._reward(script.Args(cider_weight=0.5, bleu_weight=3), CiderD(refs), None, batch, tokens)
    assert mixed[0, 0] == pytest.approx(0.5 * 10 + 3)
    for end, precisions, shortfall in [(True, 3 / 4 * 2 / 3 * 1 / 2, 6 / 5), (False, 1, 5 / 4)]:
        args = script.Args(cider_weight=0, bleu_weight=1, reward_end_token=end)
        assert script._reward(args, CiderD(refs), None, batch, tokens)[0, 1] == pytest.approx(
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
    meta_reward = partial(script._reward, args, CiderD(REFS, torch.device("meta")), None)
    with OneDevice():
        logs = [
            script._supervised_update(args, model.train(), frozen(model), batch, 0.5),
            script._rl_update(args, model.eval(), frozen(model), batch, meta_reward, model),
        ]
        with pytest.raises(AssertionError, match="mixes"):
            batch.refs[torch.tensor([0])]
    assert all(value.is_meta for log in logs for value in log.values())

    reads.clear()
    whole_batch = script.Args(**flags | {"micro_batch_size": None} | ({"ppo_epochs": 1} if script is scst else {}))
    script._rl_update(whole_batch, model, frozen(model), batch, meta_reward, model)
    assert len(reads) == 1
