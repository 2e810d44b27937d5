"""The table, the curves and the stopwatch."""

import json
import math
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import speed, table
from benchmarks.stopwatch import gradient_error, time_updates
from common.errors import InputError

from helpers import command_line, read_jsonl, train, write_jsonl
from small_runs import SCRIPTS, small_run, without

NOISE = torch.randn(400, generator=torch.Generator().manual_seed(0)).tolist()


def made_up_run(name, values, seed=1, finished=True, **args):
    """Before RL, every example scores 1 less."""
    Path(name).mkdir()
    config = {
        "script": "s",
        "data_fingerprint": "f",
        "args": {"exp_name": "s", "seed": seed, "lr": 1, "eval_limit": None} | args,
    }
    Path(name, "config.json").write_text(json.dumps(config))
    rows = [
        {"phase": phase, "global_step": n, "seconds": 7 * n, "valid/m": n} for n, phase in enumerate(["xe", "xe", "rl"])
    ]
    write_jsonl(Path(name, "metrics.jsonl"), rows)
    results = {"metric": "m"}
    for stage, file, shift in (("before_rl", "before_rl", -1), ("after_rl", "predictions", 0)):
        write_jsonl(Path(name, f"{file}.jsonl"), [{"id": n, "m": x + shift, "odd": x} for n, x in enumerate(values)])
        results[stage] = {"test": {"m": statistics.fmean(values) + shift, "odd": 99.0}}
    if finished:
        Path(name, "results.json").write_text(json.dumps(results))


@pytest.fixture
def printed(capsys):
    def run(*runs, **flags):
        capsys.readouterr()
        table.main(table.Args(runs, **flags))
        return capsys.readouterr().out

    return run


def test_mean_spread_seeds_and_a_paired_interval(printed):
    common = [100 * math.sin(n) for n in range(400)]  # pairing removes it
    base = statistics.fmean(common)
    for seed in (1, 2, 3):
        made_up_run(f"a{seed}", [x - base + seed for x in common], seed)
    made_up_run("b", [x - base + 5 + noise for x, noise in zip(common, NOISE, strict=True)])
    _, _, before, first, second = printed("A=a*", "B=b", against="A", before=True, digits=3).splitlines()
    assert (
        before == "| Before RL | 3 | 1.000 ± 1.000 | -1.000 (-1.000 to -1.000) |"
        and first == "| A | 3 | 2.000 ± 1.000 |  |"
    )
    lead, low, high = map(float, second.split("|")[4].translate(str.maketrans("()to", "    ")).split())
    centre, half = 3 + statistics.fmean(NOISE), 1.96 * statistics.stdev(NOISE) / 20
    assert [lead, low, high] == pytest.approx([centre, centre - half, centre + half], abs=0.01)
    with pytest.raises(InputError, match="odd does not follow"):
        printed("A=a*", "B=b", against="A", columns=("odd",))


def test_rows_form_by_their_flags_and_doubts_are_noted(printed):
    made_up_run("a", [1.0])
    made_up_run("b", [3.0], seed=2)
    made_up_run("c", [9.0], seed=3, finished=False)
    assert printed("a", "b").splitlines()[2:] == ["| s | 2 | 2.00 ± 1.41 |"]
    made_up_run("d", [1.0, 2.0], eval_limit=2)
    out = printed("?", against="s --eval-limit None")
    assert "| s --eval-limit None | 2 |" in out and "| s --eval-limit 2 | 1 | 1.50 | not paired" in out
    assert "c is unfinished" in out and "evaluated with different --eval-limit" in out
    assert "of X repeat a seed" in printed("X=[ad]") and "of X differ in --eval-limit" in printed("X=[ad]")


def test_labels_stay_text_in_tables_and_plots(printed):
    made_up_run("a", [1.0])
    label = r"_a|<b>$x$ & 5%\d"
    assert r"| \_a\|\<b\>\$x\$ \& 5%\\d | 1 |" in printed(f"{label}=a", plot=Path("c.svg"), axis="seconds")
    assert r"\_a$|$$<$b$>$\$x\$ \& 5\%\textbackslash{}d & 1 & 1.00 \\" in printed(f"{label}=a", format="latex")
    assert {label, "seconds", "valid/m", "14"} <= {node.text for node in ElementTree.parse("c.svg").iter()}


def test_corpus_bleu_is_compared_on_real_run_folders(printed):
    script, flags = small_run("a2c_seq2seq")
    results = train(script, flags, xe_epochs=0, rl_epochs=8, lr=0.03)  # so that RL's checkpoint wins
    before, after = (results[stage]["test"]["bleu"] for stage in ("before_rl", "after_rl"))
    assert f"| {after:.2f} | {after - before:+.2f} (" in printed(
        "run", before=True, against="Before RL", columns=("bleu",)
    )
    assert len(read_jsonl(Path("run/before_rl.jsonl"))) == 6 and before != after


def small_command(name):
    script, flags = small_run(name)
    fixed = [flag for flag in flags if flag.endswith("_epochs")]
    return script, command_line(without(flags, *fixed, "run_dir", "xe_lr"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_stopwatch_times_rl_updates_and_nothing_else(name, monkeypatch):
    script, command = small_command(name)
    clock = [0]
    update = script._rl_update

    def seven_seconds(*arguments):
        clock[0] += 7
        return update(*arguments)

    monkeypatch.setattr(script, "_rl_update", seven_seconds)
    monkeypatch.setattr("benchmarks.stopwatch.now", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert time_updates(name, command, 2)["seconds"] == 7
    assert clock == [7 * (3 + 2)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_check_against_the_cpu_sees_another_gradient(name):
    _, command = small_command(name)
    assert gradient_error(name, command, []) == 0
    assert 0 < gradient_error(name, command, ["--bf16"]) < 0.2


def test_the_benchmark_reports_a_failure_and_goes_on(monkeypatch, capsys):
    def measured(function, script, *arguments, **options):
        if script == "scst":
            raise InputError("planted")
        return {"seconds": 0.25, "memory": 2e9}

    monkeypatch.setattr(speed, "in_own_process", measured)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="planted"):
        speed.main(speed.Args(scripts=("scst", "a2c_seq2seq")))
    assert capsys.readouterr().out.endswith("| `scst.py` | failed |\n| `a2c_seq2seq.py` | 250 ms, 2.0 GB |\n")
