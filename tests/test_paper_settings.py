"""The flags that the original systems' recipes need."""

import itertools
from pathlib import Path

import pytest
import torch

import a2c_seq2seq
import beam_baseline
import scst
from common.log import Logger
from common.padding import PAD

from defaults.test_splits import quick_run
from helpers import assert_same_run, before_update, metrics, read_jsonl, train, write_jsonl
from small_runs import TEXT_SCRIPTS

CAPTIONING = pytest.mark.parametrize("script", [scst, beam_baseline])


def last_state(name):
    return torch.load("run/last.pt", weights_only=True)["states"][name]


def supervised_rates(name, **changes):
    """The rate of each supervised update. An epoch has 4."""
    script, flags = quick_run(name)
    train(script, flags, rl_epochs=0, control_beam_size=0, eval_every=99, **changes)
    return [row["charts/learning_rate"] for row in metrics("run") if "charts/learning_rate" in row]


@CAPTIONING
def test_step_decay(script):
    rates = supervised_rates(script.__name__, xe_schedule="step", decay_epochs=2, xe_epochs=5, xe_lr=0.01)
    assert rates == pytest.approx([0.01] * 8 + [0.008] * 8 + [0.0064] * 4)


@CAPTIONING
def test_the_noam_schedule(script):
    peak = 512**-0.5 * 5**-0.5
    rates = supervised_rates(script.__name__, xe_schedule="noam", warmup_steps=5, xe_epochs=3, xe_lr=peak)
    assert rates == pytest.approx([512**-0.5 * min(s**-0.5, s * 5**-1.5) for s in range(1, 13)])


def layer_with_gradient(gradient):
    layer = torch.nn.Linear(len(gradient), 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    layer.weight.grad = torch.tensor([gradient])
    return layer


@CAPTIONING
def test_clipping_by_value_replaces_clipping_the_norm(script):
    layer = layer_with_gradient([30.0, -40.0, 0.5])
    logger = Logger()
    script.optimizer_step(script.Args(max_grad_value=10), logger, layer, torch.optim.SGD(layer.parameters(), lr=1))
    assert layer.weight[0].tolist() == [-9, 11, 0.5]
    assert logger.take_means()["charts/grad_norm"] == pytest.approx(50.0025)


@CAPTIONING
@pytest.mark.parametrize(("options", "expected"), [((), 1 - 0.1 * 0.5), (("decoupled_weight_decay=False",), 1 - 0.1)])
def test_an_l2_penalty_goes_through_adams_moments(script, options, expected):
    """With no other gradient, Adam's first step has the size of the rate. Decoupled decay only shrinks the weight."""
    layer = layer_with_gradient([0.0])
    optimizer = script.make_optimizer(script.Args(weight_decay=0.5, optimizer_options=options), layer)
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert layer.weight.item() == pytest.approx(expected)


@pytest.mark.parametrize("name", TEXT_SCRIPTS)
def test_optimizer_options_reach_the_generators_optimiser(name):
    script, flags = quick_run(name)
    train(script, flags, optimizer_options=("betas=0.5,0.999", "eps=1e-9"))
    (group,) = last_state("optimizer")["param_groups"]
    assert tuple(group["betas"]) == (0.5, 0.999)
    assert group["eps"] == 1e-9


@pytest.mark.parametrize("script", [scst, a2c_seq2seq])
def test_other_optimisers_take_their_own_settings(script):
    layer = layer_with_gradient([1.0])
    no_decay = {"weight_decay": 0.0} if script is scst else {}
    optimizer = script.make_optimizer(
        script.Args(optimizer="sgd", optimizer_options=("momentum=0.5",), **no_decay), layer
    )
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    optimizer.step()
    assert layer.weight.item() == pytest.approx(1 - 0.1 - 0.15)


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, "betas") for name in TEXT_SCRIPTS]
    + [("a2c_seq2seq", option) for option in ("betas=0.9", "betas=0.9,2", "momentum=0.9", "lr=1", "eps=small")],
)
def test_a_bad_optimizer_option_is_refused_before_training(name, option, refusal):
    script, flags = quick_run(name)
    assert f"--optimizer-options {option}:" in refusal(script, flags | {"optimizer_options": (option,)})
    assert not Path("run/metrics.jsonl").exists()


def test_keeping_the_moments_goes_on_counting_and_survives_a_stop(monkeypatch):
    script, flags = quick_run("a2c_seq2seq")
    flags |= {"critic_epochs": 2, "xe_epochs": 2}
    train(script, flags, run_dir="fresh")
    train(script, flags, keep_moments=True, run_dir="whole")
    for folder, updates in {"fresh": 4, "whole": 12}.items():
        state = torch.load(f"{folder}/last.pt", weights_only=True)["states"]["optimizer"]["state"]
        assert state[0]["step"] == updates

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        before_update(patch, "critic", 6, stop)
        with pytest.raises(KeyboardInterrupt):
            train(script, flags, keep_moments=True)
    train(script, flags, keep_moments=True)
    assert_same_run("run", "whole")


def test_a_phase_ends_below_the_least_rate(monkeypatch):
    """Every validation is worse than the last, so the rates are 1, 1, 1/2 and 1/4 of the peak. 1/8 is too low."""
    script, flags = quick_run("a2c_seq2seq")
    evaluate = script.evaluate_pairs
    count = itertools.count(1)

    def ever_worse(*arguments, **options):
        evaluation = evaluate(*arguments, **options)
        number = next(count)
        evaluation.scores |= {"perplexity": number, "sentence_bleu": -number}
        return evaluation

    monkeypatch.setattr(script, "evaluate_pairs", ever_worse)
    schedule = {"anneal_lr": False, "plateau_decay": 0.5, "min_lr": 0.002, "xe_lr": 0.01, "lr": 0.01}
    train(script, flags, xe_epochs=9, rl_epochs=9, baseline="loo", **schedule)
    for phase in ("xe", "rl"):
        rows = [row for row in metrics("run") if row["phase"] == phase and "charts/learning_rate" in row]
        assert [row["charts/learning_rate"] for row in rows] == pytest.approx([0.01] * 8 + [0.005] * 4 + [0.0025] * 4)


def test_plateaus_do_not_lower_the_retrievers_rate(monkeypatch):
    script, flags = quick_run("a2c_seq2seq")
    falling = itertools.count(0, -1)
    monkeypatch.setattr(script, "mrr", lambda _: next(falling))
    retrieval = {"reward": "retrieval", "retriever_width": 4, "retriever_epochs": 3, "search_epochs": 0}
    train(script, flags | retrieval, anneal_lr=False, plateau_decay=0.5, retriever_lr=0.01, rl_epochs=0)
    rows = [row for row in metrics("run") if row["phase"] == "retriever" and "charts/learning_rate" in row]
    assert [row["charts/learning_rate"] for row in rows] == pytest.approx([0.01] * 12)


def test_codraws_output_scale_alone_gains_nothing_and_costs_no_kl():
    script, flags = quick_run("codraw_teller_rl")
    results = train(script, flags, output_scale=4, lr=1e-30, rl_steps=1)
    before, last = (results[stage]["test"] for stage in ("before_rl", "final"))
    assert last["sampled_perplexity"] == pytest.approx(before["sampled_perplexity"])
    (kl,) = (row["losses/kl_to_start"] for row in metrics("run") if "losses/kl_to_start" in row)
    assert kl == pytest.approx(0, abs=1e-6)


def test_the_rl_curriculum_goes_from_short_sources_to_long_ones(monkeypatch):
    script, flags = quick_run("discriminator_rl")
    path = Path(flags["data"], "train.jsonl")
    write_jsonl(path, [row | {"context": row["context"] + " so" * n} for n, row in enumerate(read_jsonl(path))])
    lengths = []
    update = script.rl_update

    def watched(args, logger, model, pre_rl_model, optimizer, batch, *rest):
        lengths.extend((batch.source[:, 0] != PAD).sum(1).tolist())
        update(args, logger, model, pre_rl_model, optimizer, batch, *rest)

    monkeypatch.setattr(script, "rl_update", watched)
    train(script, flags, window=200, rl_epochs=2, rl_curriculum_epochs=1)
    assert lengths[:16] == sorted(lengths[16:])
    assert lengths[16:] != sorted(lengths[16:])
