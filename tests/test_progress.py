"""Long loops show how far they are, and no evaluation is wasted."""

import itertools
import sys
from pathlib import Path

import pytest
import torch

from common import progress
from common.evaluation import Evaluation, cache_by_weights

from helpers import metrics, train
from small_runs import SCRIPTS, small_run


def test_a_log_gets_a_line_every_half_minute(monkeypatch, capsys):
    clock = itertools.count(0, 10)
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    assert list(progress.progress(range(10), "rl", done=3, status=lambda: "loss 2")) == [3, 4, 5, 6, 7, 8, 9]
    assert capsys.readouterr().out.splitlines() == ["rl 6/10, 0:00:40 left  loss 2", "rl 9/10, 0:00:10 left  loss 2"]


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_BAR", 0)
    assert list(progress.progress("abcd", "Encoding", done=1)) == ["b", "c", "d"]
    output = capsys.readouterr().out
    assert "Encoding:  25%|" in output and "1/4" in output


def test_training_evaluation_and_prediction_show_their_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    script, flags = small_run("scst")
    train(script, flags)
    script.main(script.Args(init="run/best.pt", predict=flags["features"], run_dir="new"))
    output = capsys.readouterr().out
    for line in ("xe 3/4", "rl 2/4", "Reading features 48/48", "Evaluating 1/1", "Decoding 1/1"):
        assert line in output
    assert Path("new/predictions.jsonl").exists()


def test_an_evaluation_is_repeated_only_for_other_weights_or_arguments():
    model = torch.nn.Linear(1, 1).bfloat16()
    calls = []

    @cache_by_weights(model)
    def evaluate(split):
        calls.append(split)
        return Evaluation({"bias": model.bias.item()})

    model.bias.data.fill_(1)
    first = evaluate("valid")
    model.bias.data.fill_(2)
    assert evaluate("valid").scores == {"bias": 2}
    model.bias.data.fill_(1)
    assert evaluate("valid") is first
    assert evaluate("test") is not first
    assert calls == ["valid", "valid", "test"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_no_script_scores_untrained_weights_or_the_same_weights_twice(name, monkeypatch):
    script, flags = small_run(name)
    scored = []

    def watching(*networks):
        def decorate(evaluate):
            def counted(*arguments):
                weights = [weight.sum().item() for network in networks for weight in network.state_dict().values()]
                scored.append((*arguments, *weights))
                return evaluate(*arguments)

            return cache_by_weights(*networks)(counted)

        return decorate

    monkeypatch.setattr(script, "cache_by_weights", watching)
    train(script, flags, eval_every=2)
    assert len(scored) == len(set(scored)) > 3

    rows = metrics("run")
    first_update = next(n for n, row in enumerate(rows) if "losses/xe_loss" in row)
    assert not any(name.startswith("valid/") for row in rows[:first_update] for name in row)
