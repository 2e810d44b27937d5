"""The stopwatch, and the tools that rest on it."""

from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks import speed, stopwatch
from benchmarks.generated import write_data
from benchmarks.stopwatch import gradient_error, run_script, time_updates

from helpers import command_line
from small_runs import SCRIPTS, small_run, without


def small_training(name, *more_flags):
    """On generated data."""
    _, flags = small_run(name)
    flags = without(flags, "data", "features", "run_dir", "xe_lr", *(flag for flag in flags if "epochs" in flag))
    data = write_data(name, Path(), 24, 2, 10)
    return partial(run_script, name, [*data, *command_line(flags), *more_flags])


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_stopwatch_times_rl_updates_and_nothing_else(name, monkeypatch):
    script, _ = small_run(name)
    clock = [0]
    update = script.rl_update

    def seven_seconds(*arguments):
        clock[0] += 7
        return update(*arguments)

    monkeypatch.setattr(script, "rl_update", seven_seconds)
    monkeypatch.setattr(stopwatch, "now", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert time_updates(small_training(name), 2)["seconds"] == 7
    critic_updates = name == "a2c_seq2seq"
    assert clock == [7 * (critic_updates + 3 + 2)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_check_against_the_cpu_sees_another_gradient(name):
    plain = small_training(name)
    assert gradient_error(plain, plain) == 0
    assert 0 < gradient_error(plain, small_training(name, "--bf16")) < 0.2


def test_the_benchmark_reports_a_failure_and_goes_on(monkeypatch, capsys):
    def measured(function, train, updates):
        if train.args[0] == "scst":
            raise RuntimeError("planted")
        return {"seconds": 0.25, "memory": 2e9}

    monkeypatch.setattr(speed, "in_own_process", measured)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="planted"):
        speed.main(speed.Args(scripts=("scst", "a2c_seq2seq")))
    assert capsys.readouterr().out.endswith("| `scst.py` | failed |\n| `a2c_seq2seq.py` | 250 ms, 2.0 GB |\n")
