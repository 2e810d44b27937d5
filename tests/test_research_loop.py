"""Copy, change, run, compare: what a run records, how it resumes, and what it says when RL lost."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import wandb

from benchmarks import table
from common import load, progress
from common.checkpoint import Checkpoint
from common.errors import InputError

from helpers import ROOT, assert_same_run, before_update, command_line, metrics, train
from small_runs import SCRIPTS, small_run, without

every_script = pytest.mark.parametrize("name", SCRIPTS)


def config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def stop_in_rl(script, flags, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        before_update(patch, "rl", 2, lambda *_: signal.raise_signal(signal.SIGTERM))
        train(script, flags)


def test_a_changed_copy_goes_on_says_so_and_is_no_seed_of_the_old_one(monkeypatch, capsys, name="scst"):
    _, flags = small_run(name)
    first = (ROOT / f"{name}.py").read_text()
    second = first + "# edited\n"

    def copy(source):
        Path("mine.py").write_text(source)
        module = type(sys)("mine")
        module.__file__ = str(Path("mine.py").absolute())
        monkeypatch.setitem(sys.modules, "mine", module)
        exec(compile(source, module.__file__, "exec"), vars(module))
        return module

    train(copy(first), flags, run_dir="old", seed=2)
    stop_in_rl(copy(first), flags, monkeypatch)
    assert "has changed" not in capsys.readouterr().out
    train(copy(second), flags)
    assert "Warning: mine has changed" in capsys.readouterr().out
    assert [file.read_text() for file in sorted(Path("run/code").iterdir())] == [first, second]

    table.main(table.Args(("old", "run")))
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| mine (code")]
    assert [row[1] for row in rows] == ["1", "1"]


@every_script
def test_the_folder_alone_resumes_and_the_data_may_move(name, monkeypatch):
    script, flags = small_run(name)
    expected = train(script, flags, run_dir="whole")
    stop_in_rl(script, flags, monkeypatch)
    shutil.copytree("run", "other")

    results = script.main(script.Args(run_dir=Path("run")))
    assert results == json.loads(Path("run/results.json").read_text())
    assert results["after_rl"] == expected["after_rl"]
    assert_same_run("run", "whole")
    assert script.main(script.Args(**flags)) == results

    Path(flags["data"]).rename("moved")
    moved = {"data": "moved"} | ({"features": "moved/features.npz"} if "features" in flags else {})
    script.main(script.Args(run_dir="other", **moved))
    assert_same_run("other", "whole")
    assert config("other")["flags"]["data"] == "moved"


def test_a_finished_run_is_not_taken_for_one_on_other_data():
    script, flags = small_run("a2c_seq2seq")
    train(script, flags, rl_epochs=0)
    shutil.copytree(flags["data"], "other")
    with pytest.raises(InputError, match="that run has --data a2c, not other"):
        train(script, flags, rl_epochs=0, data="other")


@every_script
def test_the_record_has_every_default_and_says_when_rl_lost(name, monkeypatch, capsys):
    script, flags = small_run(name)
    tracked = MagicMock()
    summary = {}
    tracked.summary.update = summary.update
    tracked.log = summary.update  # as in wandb, where the summary follows the log
    monkeypatch.setattr(wandb, "init", lambda *_, **__: tracked)
    monkeypatch.setattr(wandb, "Html", MagicMock())

    def ruin(networks):
        for weight in networks["generator"].parameters():
            weight.data.mul_(-3)

    before_update(monkeypatch, "rl", 1, ruin)
    results = train(script, flags, xe_epochs=8, track=True, **{"drawer_epochs": 30} if "codraw" in name else {})
    metric = results["metric"]
    assert results["after_rl"]["test"] == results["before_rl"]["test"]
    assert results["final"]["valid"][metric] == metrics("run")[-1][f"valid/{metric}"]
    assert results["final"]["valid"] != results["after_rl"]["valid"]
    assert (results["rl_updates"], results["best_rl_step"]) == (4, 0)
    assert results["best_step"] == torch.load("run/best.pt")["progress"]["global_step"]
    assert "RL did not help" in capsys.readouterr().out

    settings = config("run")["args"]
    rates = [row["charts/learning_rate"] for row in metrics("run") if row["phase"] == "rl" and "samples" not in row]
    assert 0 < rates[0] <= settings["lr"] and settings["xe_epochs"] == 8
    assert tracked.config.update.call_args.args[0].items() >= settings.items()
    assert tracked.save.call_args.args[0] == Path("run/code/*.py").absolute()
    assert Path(f"run/code/{name}.py").read_text() == Path(script.__file__).read_text()
    assert summary[f"valid/{metric}"] == results["after_rl"]["valid"][metric]


def test_the_closing_lines_name_the_best_update_or_say_that_none_ran(capsys):
    script, flags = small_run("scst")
    assert train(script, flags, rl_epochs=0, run_dir="none")["rl_updates"] == 0
    assert "No RL update ran" in capsys.readouterr().out
    results = train(script, without(flags, "rl_epochs"), rl_steps=24, lr=0.03, xe_lr=1e-9)
    best = max((row for row in metrics("run") if "samples" in row), key=lambda row: row["valid/cider_d"])
    assert best["phase"] == "rl" and results["best_step"] == best["global_step"]
    assert f"from RL update {best['global_step'] - 4} of 24" in capsys.readouterr().out


@every_script
def test_a_script_pasted_into_a_notebook_trains(name, capsys):
    _, flags = small_run(name)
    cell = {"__name__": "__main__"}
    exec((ROOT / f"{name}.py").read_text(), cell)
    assert "Call main(Args(...))" in capsys.readouterr().out
    paths = {"data": Path(flags["data"]), "run_dir": Path("run"), "rl_epochs": 0.1}
    if "features" in flags:
        paths["features"] = flags["features"][0]
    assert cell["main"](cell["Args"](**flags | paths))["script"] == "notebook"


def test_load_refuses_what_holds_no_generator():
    Checkpoint(Path("drawer.pt"), {"task": "codraw"}, {"drawer_a": {}}, {}).save()
    with pytest.raises(InputError, match="holds no generator"):
        load("drawer.pt")


def test_piped_output_gets_lines_of_progress(monkeypatch, capsys):
    script, flags = small_run("scst")
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    train(script, flags, xe_epochs=2)
    lines = [line for line in capsys.readouterr().out.splitlines() if re.match(r"(xe|rl) .* left", line)]

    # A phase's last update gets the line of its validation instead.
    expected = [f"xe {n}/8" for n in range(1, 8)] + [f"rl {n}/4" for n in range(1, 4)]
    assert [line.partition(",")[0] for line in lines] == expected
    assert "xe_loss" in lines[0] and "learning_rate" in lines[0]
    third_rl_update = metrics("run")[-3]
    assert f"episodic_return {third_rl_update['charts/episodic_return']:.3g}" in lines[-1]


def test_a_signal_during_a_phases_last_save_stops_the_run(monkeypatch):
    script, flags = small_run("scst")
    train(script, flags, run_dir="whole")
    save = Checkpoint.save

    def interrupted(checkpoint):
        if checkpoint.progress.get("done") == ["xe"]:
            signal.raise_signal(signal.SIGTERM)
        save(checkpoint)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Checkpoint, "save", interrupted)
        train(script, flags)
    assert {row["phase"] for row in metrics("run")} == {"xe"}
    train(script, flags)
    assert_same_run("run", "whole")


def test_ctrl_c_under_tee_saves_without_a_traceback():
    script, flags = small_run("scst")
    command = [sys.executable, script.__file__, *command_line(flags | {"rl_epochs": 10**6, "eval_every": 1})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("rl "))
        process.send_signal(signal.SIGINT)
        process.stdout.close()  # the same Ctrl-C ends tee
        assert process.stderr.read() == ""
    assert process.returncode == 130
    assert torch.load("run/last.pt")["progress"]["global_step"] == metrics("run")[-1]["global_step"]
