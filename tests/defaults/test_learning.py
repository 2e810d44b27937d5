"""With default flags, small data and short outputs give a trained model, or a run that says it has none."""

import itertools
import json
import random
from pathlib import Path

import pytest
import torch

import a2c_seq2seq as a2c
from common.run import Run

from defaults.test_splits import noise, predictions, quick_run, write_csv
from helpers import metrics, same, train, weights
from small_runs import SCRIPTS, tiny_hugging_face, without

NARROW = {"data": "pairs.csv", "run_dir": "run", "width": 32, "embed_width": 32, "critic_width": 8}
ADJECTIVES = {"rote": "red", "alte": "old", "neue": "new", "kleine": "small"}
NOUNS = {"Autos": "cars", "Boote": "boats", "Tassen": "cups", "Lampen": "lamps"}


def settings(folder="run"):
    return json.loads(Path(folder, "config.json").read_text())["args"]


def test_short_targets_are_learned_and_kept():
    forms = {"Ada": "{noun}", "Ben": "{adjective} {noun}"}
    rows = []
    for name, adjective, noun in itertools.product(["Ada", "Ben", "Cem", "Dana", "Eli"], ADJECTIVES, NOUNS):
        form = forms.get(name, "the {adjective} {noun}")
        rows.append((f"{name} hat {adjective} {noun}.", form.format(adjective=ADJECTIVES[adjective], noun=NOUNS[noun])))
    write_csv(rows)
    results = train(a2c, NARROW)
    assert all(row["text"] == row["refs"][0] for row in predictions())
    assert results["after_rl"]["test"]["bleu"] == 0 and results["warnings"] == []


def test_rl_finds_short_targets_and_its_best_checkpoint_is_kept():
    write_csv([(f"{n} {noun}", NOUNS[noun]) for n in range(20) for noun in NOUNS])
    results = train(a2c, NARROW, xe_epochs=3, rl_steps=60, lr=0.01, baseline="loo")
    assert results["before_rl"]["valid"]["sentence_bleu"] < 80 < results["after_rl"]["valid"]["sentence_bleu"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_untrained_weights_lose_even_with_the_best_score_and_those_of_init_do_not(name, monkeypatch):
    save_if_best = Run.save_if_best

    def with_the_best_score_before_training(run, file, score, valid, **options):
        if file == "xe.pt":
            score = -1e6 if run.state.phase == "xe" and run.state.step else 1e6
        return save_if_best(run, file, score, valid, **options)

    monkeypatch.setattr(Run, "save_if_best", with_the_best_score_before_training)
    script, flags = quick_run(name)
    train(script, flags, rl_epochs=0)
    train(script, flags, rl_epochs=0, init="run/xe.pt", run_dir="again")

    last_update = max(row["global_step"] for row in metrics("run") if row["phase"] == "xe")
    assert torch.load("run/xe.pt")["progress"]["global_step"] == last_update
    assert same(weights("again/xe.pt"), weights("run/xe.pt"))
    assert any("losses/xe_loss" in row for row in metrics("again") if row["phase"] == "xe")
    for folder in ("run", "again"):
        assert same(weights(f"{folder}/best.pt"), weights(f"{folder}/xe.pt"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_supervised_phase_has_enough_updates_and_rare_words_are_known(name, monkeypatch):
    updates = {}
    steps = Run.steps

    def count_and_take_one(run, phase, **stateful):
        for step in steps(run, phase, **stateful):
            updates[phase.name] = step.total
            step.validation_due = True
            yield step
            run.end_phase("for this test")

    monkeypatch.setattr(Run, "steps", count_and_take_one)
    script, flags = quick_run(name)
    train(script, without(flags, "min_count", *(flag for flag in flags if flag.endswith("epochs"))), rl_steps=1)
    assert updates.pop("xe") == 300 and updates.pop("rl") == 1
    assert min(updates.values(), default=40) >= 40
    assert settings()["min_count"] == 1


def test_a_model_that_is_no_better_than_a_constant_says_so_and_names_a_way_out():
    write_csv(noise(100))
    [warning] = train(a2c, NARROW, xe_epochs=1, rl_epochs=0)["warnings"]
    assert "no better than a constant output" in warning and "--model" in warning


@pytest.mark.parametrize("name", ["scst", "a2c_seq2seq", "discriminator_rl"])
def test_every_text_task_compares_its_model_with_a_constant(name):
    script, flags = quick_run(name)
    for folder, epochs in [("untrained", 0), ("trained", 30)]:
        warnings = train(script, flags, run_dir=folder, xe_epochs=epochs, rl_epochs=0, width=32, eval_every=999)[
            "warnings"
        ]
        assert any("constant" in warning for warning in warnings) == (folder == "untrained")


def test_pairs_report_rouge_l_and_only_code_reports_codenns_bleu():
    script, flags = quick_run("a2c_seq2seq")
    code = train(script, flags, run_dir="sql", rl_epochs=0)["after_rl"]["test"]
    write_csv([(f"Der Hund (Nr. {n}) schläft.", "the dog sleeps" if n % 2 else "the cat sleeps") for n in range(40)])
    prose = train(a2c, NARROW, xe_epochs=30, eval_every=30, xe_lr=0.03, rl_epochs=0)["after_rl"]["test"]
    assert "codenn_bleu" in code and not any("codenn" in name for name in prose)
    expected = [100 if row["text"] == row["refs"][0] else 100 * 2 / 3 for row in predictions()]
    assert prose["rouge_l"] == pytest.approx(sum(expected) / len(expected))


def test_attributes_in_brackets_are_cut_at_their_punctuation():
    rng = random.Random(0)
    pairs = [(rng.choice(["Birch", "Elm", "Oak"]) + str(n), rng.choice(["bakery", "garage"])) for n in range(20)]
    write_csv([(f"name[{name}], kind[{kind}]", f"{name} is a {kind}.") for name, kind in pairs], ("mr", "ref"))
    train(a2c, NARROW, xe_epochs=0, rl_epochs=0)
    assert {"name", "kind", "bakery"} <= set(torch.load("run/best.pt")["model"]["source"]["words"])


def test_a_pretrained_model_that_is_no_better_than_a_constant_is_not_told_to_try_one():
    write_csv(noise(30))
    flags = {"data": "pairs.csv", "run_dir": "run", "max_length": 4, "xe_epochs": 0, "rl_epochs": 0}
    [warning] = [one for one in train(a2c, flags, model=tiny_hugging_face("t5", "t5"))["warnings"] if "constant" in one]
    assert "--model" not in warning


def test_a_pretrained_model_needs_no_critic_and_takes_label_smoothing():
    script, flags = quick_run("a2c_seq2seq")
    results = train(script, flags, model=tiny_hugging_face("t5", "t5"), label_smoothing=0.1, xe_epochs=5)
    assert settings()["baseline"] == "loo" and "critic" not in results["seconds"]
    assert results["before_rl"]["valid"]["perplexity"] < metrics("run")[0]["valid/perplexity"] / 2
