"""The edits that a researcher makes to a copy of a script. Each must be enough on its own."""

import ast
import dataclasses
import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch

from common import load
from common.cli import launch

from helpers import assert_same_run, command_line, metrics, same, stop_before, train, weights
from small_runs import ALL_SCRIPTS, RECORD_FLAGS, small_run

every_script = pytest.mark.parametrize("name", ALL_SCRIPTS)


@pytest.fixture
def copy_of(monkeypatch):
    """Saves a script's text, as `edit` changes it, and imports that copy."""

    def make(script, edit):
        original = Path(script.__file__).read_text()
        edited = edit(original)
        assert edited != original
        Path("mine.py").write_text(edited)
        spec = importlib.util.spec_from_file_location("mine", Path("mine.py").absolute())
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "mine", module)
        spec.loader.exec_module(module)
        return module

    return make


def replace(text, pattern, new):
    edited, count = re.subn(pattern, new, text, flags=re.MULTILINE)
    assert count, pattern
    return edited


def scores_of(results):
    return {name: value for name, value in results.items() if name not in ("script", "seconds")}


def with_flags_renamed(text, names):
    """Each flag gets the prefix my_, where it is defined, read, and given a default."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == "Args":
            for field in node.body:
                if isinstance(field, ast.AnnAssign) and field.target.id in names:
                    field.target.id = f"my_{field.target.id}"
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "args" and node.attr in names:
            node.attr = f"my_{node.attr}"
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("fill_in", "replace"):
            for keyword in node.keywords:
                if keyword.arg in names:
                    keyword.arg = f"my_{keyword.arg}"
    return ast.unparse(tree)


@every_script
def test_every_flag_of_the_method_can_be_renamed(name, copy_of):
    script, flags = small_run(name)
    names = {field.name for field in dataclasses.fields(script.Args)} - RECORD_FLAGS
    flags |= {"eval_beam_size": 2} if "eval_beam_size" in names else {}
    expected = train(script, flags, run_dir="original")
    assert ("control" in expected) == ("control_beam_size" in names)

    mine = copy_of(script, lambda text: with_flags_renamed(text, names))
    renamed = {f"my_{flag}" if flag in names else flag: value for flag, value in flags.items()}
    stop_before(mine, renamed, "rl", 2)
    results = train(mine, {"run_dir": "run", "my_micro_batch_size": 100})  # it may still change on a resume
    assert scores_of(results) == scores_of(expected)
    assert same(weights("run/last.pt"), weights("original/last.pt"))
    assert vars(load("run/best.pt").args) == vars(load("original/best.pt").args)


@every_script
def test_patience_can_be_deleted(name, copy_of):
    def edit(text):
        text = replace(text, r'^    patience: .*\n    """.*\n', "")
        return replace(text, r"^( +)if .*args\.patience.*:\n(\1 .*\n)+", "")

    script, flags = small_run(name)
    train(script, flags, run_dir="original")
    train(copy_of(script, edit), flags)
    assert_same_run("run", "original")


@every_script
def test_the_rl_phase_can_have_another_name(name, copy_of, capsys):
    script, flags = small_run(name)
    mine = copy_of(script, lambda text: replace(text, r'Phase\("rl"', 'Phase("ppo"'))
    stop_before(mine, flags | {"eval_every": 1}, "ppo", 2)
    results = train(mine, {"run_dir": "run"})

    steps = {row["global_step"] for row in metrics("run") if row["phase"] == "ppo"}
    assert results["rl_updates"] == len(steps) > 1
    assert results["best_rl_step"] == max(0, results["best_step"] - min(steps) + 1)
    assert "final" in results and "No RL update ran" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "added"),
    [("grpo", "width"), ("grpo", "features"), ("a2c_seq2seq", "features"), ("a2c_seq2seq", "photos")],
)
def test_a_flag_can_be_added_whatever_its_name(name, added, copy_of, monkeypatch):
    script, flags = small_run(name)
    if name == "grpo":
        Path("org").mkdir()
        flags["model"] = str(Path(flags["model"]).rename("org/name"))
    train(script, flags, run_dir="original")

    mine = copy_of(script, lambda text: replace(text, r"^    seed: int = 1$", rf"    {added}: int = 3\n\g<0>"))
    monkeypatch.setattr(sys, "argv", ["mine.py", *command_line(flags | {added: 5})])
    launch(mine.main, mine.Args)
    assert_same_run("run", "original")


@every_script
def test_an_evaluation_of_ones_own_needs_only_the_scores_that_the_script_reads(name, copy_of, capsys):
    """It has no predictions, no samples and none of the statistics of texts. Its score rises at every call."""
    script, flags = small_run(name)
    own = """
    calls = iter(range(1, 999))

    def evaluate(*_):
        score = next(calls)
        picking = ("cider_d", "sentence_bleu", "reward", "bleu4", "similarity")
        return Evaluation(dict.fromkeys(picking, score) | {"perplexity": 1 / score})
"""
    mine = copy_of(
        script,
        lambda text: replace(text, r"^    @cache_by_weights.*\n    def evaluate\(.*\n(\n|        .*\n)+", own + "\n"),
    )
    results = train(mine, flags)
    assert results["best_rl_step"] == results["rl_updates"] > 0
    assert "repetition" not in results["after_rl"]["test"]
    assert '"After" is best.pt, from RL update' in capsys.readouterr().out


def test_a_third_phase_resumes_and_competes_for_best(copy_of, capsys):
    third = """
    more = Phase("more", len(train), args.batch_size, epochs=10, eval_every=10)
    optimizer = make_optimizer(args, model)
    for step in run.steps(more, generator=model, optimizer=optimizer):
        optimizer.param_groups[0]["lr"] = 0.02
        xe_update(args, run.logger, model, optimizer, train.batch(step.index()), step.progress)
        if step.validation_due:
            validate(more)
"""
    script, flags = small_run("scst")
    mine = copy_of(script, lambda text: replace(text, r"^    # Test the last weights", third + r"\g<0>"))
    results = train(mine, flags, run_dir="whole")
    assert results["rl_updates"] == 4 and results["best_step"] > 8
    assert "after the end of RL" in capsys.readouterr().out

    stop_before(mine, flags, "more", 25)
    assert scores_of(train(mine, flags)) == scores_of(results)
    assert_same_run("run", "whole")
    assert torch.load("run/best.pt")["progress"]["global_step"] == results["best_step"]
