"""Flags: their types and ranges from Python and from the command line, and how a run ends on a mistake."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest
import torch

from common.cli import AtMostOne, Auto, BelowOne, Epochs, Positive, check_args, fill_in, launch
from common.errors import InputError

from helpers import command_line, train
from small_runs import SCRIPTS, small_run

every_script = pytest.mark.parametrize("name", SCRIPTS)


@dataclass
class Args:
    size: Positive[int] = 1
    lr: Positive[Auto[float]] = None
    dropout: BelowOne[float] = 0.0
    gamma: Positive[AtMostOne[float]] = 1.0
    epochs: Epochs[float] = 1.0
    bonus: float = 0.0
    kind: Literal["a", "b"] = "a"
    on: bool = True
    file: str | None = None
    files: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()


def checked(**values):
    args = Args(**values)
    check_args(args)
    return args


def test_values_from_python_become_what_the_command_line_gives():
    given = checked(size=np.int64(3), lr=np.float32(0.5), bonus=-2, file=Path("a"), files="b", layers=(1, 2))
    assert given == Args(size=3, lr=0.5, bonus=-2.0, file="a", files=("b",), layers=(1, 2))
    assert checked(files=[Path("a"), "b"]).files == ("a", "b")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("size", [0, -1, 1.5, "1", None]),
        ("lr", [0, float("nan"), float("inf")]),
        ("dropout", [1, -0.1]),
        ("gamma", [0, 1.1]),
        ("epochs", [-1, 1e308]),
        ("bonus", [float("nan"), -float("inf")]),
        ("kind", ["c", None]),
        ("on", ["False", 0]),
        ("file", ["", 3]),
        ("files", [("a", ""), [3]]),
    ],
)
def test_a_bad_value_is_refused_by_the_flags_name(name, values):
    for value in values:
        with pytest.raises(InputError, match=f"^--{name} "):
            checked(**{name: value})


def test_fill_in_leaves_what_was_given():
    args = Args(size=2)
    fill_in(args, size=3, lr=0.1)
    assert (args.size, args.lr) == (2, 0.1)


@every_script
def test_each_script_checks_its_arguments_from_python(name):
    script, flags = small_run(name)
    mistakes = {"baseline": "grpo", "init": "", "data": "", "reward_fn": "", "rl_epochs": 1e308}
    for field, value in mistakes.items():
        if hasattr(script.Args, field):
            with pytest.raises(InputError, match=f"^--{field.replace('_', '-')} "):
                train(script, flags, **{field: value})
    assert not Path("run").exists()


@every_script
def test_with_init_a_size_that_is_typed_must_agree_even_at_its_default(name, refusal):
    script, flags = small_run(name)
    train(script, flags, rl_epochs=0)
    flags = {key: flags[key] for key in ("data", "features") if key in flags} | {"init": "run/xe.pt"}
    width = script.Args.width
    assert f"--width {width}: the model of --init has 8" in refusal(script, flags | {"width": width})


@every_script
def test_help_starts_with_the_usual_flags_and_gives_each_default_once(name, monkeypatch, capsys):
    script, _ = small_run(name)
    monkeypatch.setattr(sys, "argv", ["script.py", "--help"])
    with pytest.raises(SystemExit, match="0"):
        launch(script.main, script.Args)
    entries = re.split(r"^. (?=--)", capsys.readouterr().out, flags=re.MULTILINE)[1:]
    for entry, default in zip(entries, vars(script.Args()).values(), strict=True):
        assert entry.count("default:") in ((0, 1) if default in (None, ()) else (1,)), entry
        assert not re.search(r"default: (\[?'?None|\))|\{None", entry), entry
    assert {"--data", "--run-dir", "--init", "--rl-epochs"} <= {entry.split()[0] for entry in entries[:14]}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "out of memory"),
        (lambda: np.empty(2**60, np.uint8), "out of memory"),
        (lambda: Path("x" * 5000).exists(), "too long"),
    ],
)
def test_a_limit_of_the_machine_gets_a_message(action, message, refusal):
    assert message in refusal(SimpleNamespace(main=lambda _: action(), Args=Args), {})


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py", *command_line({"bonus": -1})])
    with pytest.raises(ZeroDivisionError):
        launch(lambda args: 1 / (args.bonus + 1), Args)
