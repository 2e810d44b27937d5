"""The mathematics of the scripts' updates."""

import copy
import itertools
from functools import partial

import pytest
import torch
from test_decoding import all_sequences

import beam_baseline
import scst
from common.captions.data import Batch
from common.decoding import beam_search, greedy, sample
from common.metrics.cider import CiderD
from common.padding import END, PAD, Packing
from common.scoring import teacher_force

from helpers import MODELS, OneDevice, frozen, gradient, tiny_features, tiny_model

both_scripts = pytest.mark.parametrize("script", [scst, beam_baseline])
REFS = torch.tensor([[[4, END, PAD], [4, 5, END]], [[5, 5, END], [PAD] * 3], [[5, END, PAD], [5, 4, END]]])


reward = partial(scst._reward, scst.Args(), CiderD(REFS))


def make_batch(images=3, device="cpu"):
    features = [(x.to(device), real.to(device)) for x, real in tiny_features(images)]
    return Batch(torch.arange(images, device=device), features, REFS[:images].to(device), REFS[:images].to(device))


@pytest.mark.parametrize("baseline", ["greedy", "loo", "none", "group"])
def test_expected_gradient_by_enumeration(baseline, monkeypatch):
    """Run the real update on every possible pair of samples. Only `group` is biased."""
    model, batch, cider_d, sequences = tiny_model(vocab_size=6), make_batch(1), CiderD(REFS), all_sequences(2, 2)
    args = scst.Args(baseline=baseline, samples=2, max_length=2, max_grad_norm=1e9, ent_coef=0)
    p = teacher_force(model, model.encode(batch.features), sequences[None]).log_prob().sum(2).exp()[0]
    exact = gradient(model, -(p * cider_d(sequences[None], batch.images)[0]).sum())
    expected = 0
    for pair in map(list, itertools.product(range(len(sequences)), repeat=2)):
        monkeypatch.setattr(scst, "sample", lambda *a, pair=pair, **_: sequences[None, pair + [3] * a[-1]])
        scst._rl_update(args, model, frozen(model), batch, reward, None)
        expected += p[pair].prod().item() * gradient(model)
    assert exact.norm() > 0.1
    assert torch.allclose(expected, exact, atol=1e-5) == (baseline != "group")


def test_advantages():
    rewards = torch.tensor([[1.0, 2.0, 6.0], [3.0, 3.0, 3.0]])
    assert scst._advantages("loo", rewards, None)[0].tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]
    assert scst._advantages("none", rewards, None)[0].tolist() == rewards.tolist()
    group = torch.tensor([[-2, -1, 3], [0, 0, 0]]) / 7**0.5
    torch.testing.assert_close(scst._advantages("group", rewards, None)[0], group, atol=1e-4, rtol=0)


def test_self_critical_update_with_entropy_and_kl():
    model, start, batch, cider_d = tiny_model(vocab_size=6), tiny_model(vocab_size=6), make_batch(), CiderD(REFS)
    args = scst.Args(baseline="greedy", max_length=4, ent_coef=0.3, kl_coef=0.7, max_grad_norm=1e9)
    torch.manual_seed(1)
    scst._rl_update(args, model, frozen(model), batch, reward, start)
    actual = gradient(model)
    torch.manual_seed(1)
    memory = model.encode(batch.features)
    tokens = sample(model, memory, 5, 4)
    advantage = cider_d(tokens, batch.images) - cider_d(greedy(model, memory, 4), batch.images)
    scored, anchor = teacher_force(model, memory, tokens), teacher_force(start, start.encode(batch.features), tokens)
    gain = advantage[..., None] * scored.log_prob() + 0.3 * scored.entropy() - 0.7 * scored.kl(anchor)
    torch.testing.assert_close(actual, gradient(model, -gain.sum() / 15))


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


def test_beam_update():
    model, batch, cider_d = tiny_model(vocab_size=6), make_batch(), CiderD(REFS)
    args = beam_baseline.Args(beam_size=5, max_length=4, max_grad_norm=1e9)
    beam_baseline._rl_update(args, model, frozen(model), batch, reward, None)
    actual, memory = gradient(model), model.encode(batch.features)
    tokens = beam_search(model, memory, 5, 4)
    rewards, log_prob = cider_d(tokens, batch.images), teacher_force(model, memory, tokens).log_prob()
    loss = sum(-(rewards[i, k] - rewards[i].mean()) * log_prob[i, k].sum() for i in range(3) for k in range(5)) / 15
    assert actual.norm() > 0.1
    torch.testing.assert_close(actual, gradient(model, loss))


@both_scripts
def test_supervised_loss_is_torchs_smoothed_cross_entropy(script):
    model, batch = tiny_model(vocab_size=6), make_batch()
    script._supervised_update(script.Args(label_smoothing=0.2, max_grad_norm=1e9), model, frozen(model), batch, 0)
    actual, targets = gradient(model), REFS.flatten(0, 1)
    memory = {name: x.repeat_interleave(2, 0) for name, x in model.encode(batch.features).items()}
    packing = Packing(torch.ones(6, 3, dtype=torch.bool))
    logits = model(memory, torch.nn.functional.pad(targets, (1, -1), value=1), packing)
    loss = torch.nn.functional.cross_entropy(
        logits, packing.pack(targets), ignore_index=PAD, label_smoothing=0.2, reduction="sum"
    )
    torch.testing.assert_close(actual, gradient(model, loss / 5))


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
    mixed = script._reward(script.Args(cider_weight=0.5, bleu_weight=3), CiderD(refs), batch, tokens)
    assert mixed[0, 0] == pytest.approx(0.5 * 10 + 3)
    for end, precisions, shortfall in [(True, 3 / 4 * 2 / 3 * 1 / 2, 6 / 5), (False, 1, 5 / 4)]:
        args = script.Args(cider_weight=0, bleu_weight=1, reward_end_token=end)
        assert script._reward(args, CiderD(refs), batch, tokens)[0, 1] == pytest.approx(
            precisions**0.25 * torch.e ** (1 - shortfall)
        )


@pytest.mark.parametrize("name", MODELS)
def test_updates_never_read_the_device_or_mix_devices(name):
    """The meta device has no values, so any read of one raises."""
    model, batch, cider_d = (
        tiny_model(name, dropout=0.1).to("meta"),
        make_batch(device="meta"),
        CiderD(REFS, torch.device("meta")),
    )
    optimizer, shared = (
        torch.optim.AdamW(model.parameters()),
        {"max_length": 4, "bleu_weight": 1, "scheduled_sampling": 0.2},
    )
    args = scst.Args(baseline="greedy", ent_coef=0.1, kl_coef=0.1, ppo_epochs=2, **shared)
    with OneDevice():
        logs = [
            scst._supervised_update(args, model.train(), optimizer, batch, 0.5),
            scst._rl_update(args, model.eval(), optimizer, batch, partial(scst._reward, args, cider_d), model),
            beam_baseline._rl_update(
                beam_baseline.Args(**shared),
                model,
                optimizer,
                batch,
                partial(beam_baseline._reward, args, cider_d),
                model,
            ),
        ]
        with pytest.raises(AssertionError, match="mixes"):
            batch.refs[torch.tensor([0])]
    assert all(value.is_meta for log in logs for value in log.values())
