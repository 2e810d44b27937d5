"""Advantages, the KL term and the critic fit the reward in use, and default rewards keep the text readable."""

import json
from pathlib import Path

import pytest
import torch

import a2c_seq2seq as a2c
import beam_baseline
import codraw_teller_rl as codraw
import discriminator_rl
import scst
from examples import grpo

from defaults.test_splits import quick_run
from helpers import metrics, same, train, weights
from small_runs import tiny_hugging_face, without


def of_a2c(baseline, rewards):
    mask = torch.arange(5) < torch.randint(1, 6, (*rewards.shape, 1))
    args = a2c.Args(baseline=baseline, samples=rewards.shape[1])
    return a2c.subtract_baseline(args, rewards, torch.zeros(mask.shape), mask) * mask


def of_codraw(baseline, rewards):
    return codraw.subtract_baseline(codraw.Args(baseline=baseline, samples=rewards.shape[1]), rewards[..., None])


def of_questions(baseline, rewards):
    args = discriminator_rl.Args(baseline=baseline, samples=rewards.shape[1])
    return discriminator_rl.subtract_baseline(args, rewards)


ADVANTAGES = {
    "scst": scst.subtract_baseline,
    "beam_baseline": beam_baseline.subtract_baseline,
    "a2c_seq2seq": of_a2c,
    "discriminator_rl": of_questions,
    "codraw_teller_rl": of_codraw,
    "grpo": grpo.subtract_baseline,
}


@pytest.mark.parametrize("baseline", ["loo", "group"])
@pytest.mark.parametrize("name", ADVANTAGES)
def test_equal_rewards_give_advantages_of_exactly_0(name, baseline):
    for samples in range(2, 10):
        rewards = (10 * torch.randn(200, 1)).repeat(1, samples)
        assert not ADVANTAGES[name](baseline, rewards).any()


@pytest.mark.parametrize("script", [a2c, grpo])
def test_a_constant_reward_changes_no_weight(script):
    _, flags = quick_run("a2c_seq2seq")
    flags = {"data": flags["data"], "model": tiny_hugging_face("llama", "llama"), "run_dir": "run", "max_length": 4}
    if script is a2c:
        flags["xe_epochs"] = 0
    train(script, flags, baseline="loo", samples=7, rl_steps=3, reward_fn=lambda texts, _: [0.35] * len(texts))
    assert same(weights("run/xe.pt"), weights("run/last.pt"))


@pytest.mark.parametrize("name", ["scst", "beam_baseline"])
def test_the_kl_starts_at_0_with_encoder_dropout(name):
    script, flags = quick_run(name)
    train(script, flags, encoder_dropout=True, dropout=0.5, kl_coef=0.1, rl_steps=2, eval_every=1, lr=0.05)
    first, second = (row["losses/kl_to_start"] for row in metrics("run") if "losses/kl_to_start" in row)
    assert first == pytest.approx(0, abs=1e-7) and second > 1e-4


def test_the_critic_of_init_is_fitted_to_a_new_reward():
    script, flags = quick_run("a2c_seq2seq")
    train(script, flags, run_dir="first")
    flags = without(flags, "xe_epochs", "critic_epochs") | {"init": "first/best.pt", "rl_steps": 1, "critic_lr": 0.05}
    train(script, flags, reward_fn=lambda texts, _: [5.0] * len(texts))
    errors = [row["losses/value_loss"] for row in metrics("run") if "losses/value_loss" in row]
    assert errors[0] > 5 and errors[-1] < 1


@pytest.mark.parametrize("name", ["scst", "beam_baseline"])
def test_the_discriminability_reward_brings_its_kl_term(name):
    script, flags = quick_run(name)
    for folder, weight in [("plain", 0), ("specific", 0.2)]:
        train(script, flags, run_dir=folder, discriminability_weight=weight)
        assert any("losses/kl_to_start" in row for row in metrics(folder)) == bool(weight)


def test_on_squad_a_cloze_loses_under_the_default_reward(real_data):
    flags = {"data": str(real_data / "squad"), "run_dir": "run", "width": 8, "embed_width": 8, "max_length": 30}
    flags |= {"fluency_epochs": 0.2, "relevance_epochs": 0.3, "answerability_epochs": 0.5, "discriminator_width": 32}
    train(discriminator_rl, flags, xe_epochs=0, rl_epochs=0, eval_limit=256, control_beam_size=0)
    means = json.loads(Path("run/audit.json").read_text())["means"]
    assert means["gold"]["reward"] > means["cloze"]["reward"] + 0.1
