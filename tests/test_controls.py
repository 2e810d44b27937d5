"""What every run shows beside its gain: beam search on the supervised model, and warnings of worse text."""

import pytest

from common import errors
from common.evaluation import Evaluation
from common.metrics.text_stats import text_stats, worsened_text_stats
from common.report import Report

from helpers import read_jsonl, train
from small_runs import TEXT_SCRIPTS, small_run

HEALTHY = {"repetition": 0.04, "truncated": 0.0, "dangling": 0.01, "distinct": 0.9, "vocabulary": 400}


@pytest.mark.parametrize("name", TEXT_SCRIPTS)
def test_the_control_is_the_supervised_model_with_beam_search(name, tmp_path, capsys):
    script, flags = small_run(name)
    results = train(script, flags, control_beam_size=3)
    assert capsys.readouterr().out.count("+ beam") == 2

    evaluation = {"data": flags["data"], "init": "run/xe.pt", "run_dir": "searched", "max_length": 8, "rl_epochs": 0}
    evaluation |= {key: flags[key] for key in ("features", "cuda") if key in flags}
    with_beam = train(script, evaluation, eval_beam_size=3, control_beam_size=0)
    assert "control" not in with_beam
    assert results["control"] == with_beam["after_rl"]
    assert read_jsonl(tmp_path / "run/control.jsonl") == read_jsonl(tmp_path / "searched/predictions.jsonl")


def test_the_vocabulary_counts_each_word_once():
    assert text_stats(["a dog a", "a cat", ""])["vocabulary"] == 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"repetition": 0.99}, "99% of the outputs repeat a trigram, and before it 4%"),
        ({"truncated": 0.2}, "20% of the outputs hit the length limit"),
        ({"dangling": 0.3}, "30% of the outputs end in mid-sentence"),
        ({"distinct": 0.5}, "different outputs from 0.9 to 0.5"),
        ({"vocabulary": 200}, "different words from 400 to 200"),
    ],
)
def test_each_much_worse_text_statistic_is_named(change, words):
    (sentence,) = worsened_text_stats(HEALTHY, HEALTHY | change)
    assert words in sentence
    assert worsened_text_stats(HEALTHY | change, HEALTHY) == []


def test_small_changes_bring_no_warning():
    assert worsened_text_stats(HEALTHY, HEALTHY | {"repetition": 0.08, "distinct": 0.8, "vocabulary": 320}) == []


@pytest.mark.parametrize(("control", "warned"), [(61, True), (59, False)])
def test_a_control_that_wins_is_named(control, warned, monkeypatch):
    def scoring(score):
        return {"valid": Evaluation(HEALTHY | {"m": score})}

    monkeypatch.setattr(errors, "warnings", [])
    report = Report("m", scoring(50), scoring(60), scoring(60), range(9), best_step=9, control=scoring(control))
    expected = ["on validation, beam search alone reaches as high a m as RL"] if warned else []
    assert report.warnings() == expected


def test_a_reward_for_loops_ends_with_a_warning(capsys):
    script, flags = small_run("scst")
    flags |= {"reward_fn": lambda texts, examples: [text.split().count("a") for text in texts]}
    results = train(script, flags, xe_epochs=6, rl_epochs=15, lr=0.05)
    assert any("repeat a trigram" in warning for warning in results["warnings"])
    assert "Warning: on validation, after RL, 100% of the outputs repeat a trigram" in capsys.readouterr().out
