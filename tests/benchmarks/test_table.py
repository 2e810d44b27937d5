"""The table and the curves."""

import json
import math
import re
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import table
from common.errors import InputError

from helpers import ROOT, read_jsonl, stop_before, train, write_jsonl
from small_runs import small_run

NOISE = torch.randn(400, generator=torch.Generator().manual_seed(0)).tolist()


def made_up_run(name, values, seed=1, finished=True, code=(), **args):
    """Before RL, every example scores 1 less."""
    Path(name).mkdir()
    config = {
        "script": "s",
        "data_fingerprint": "f",
        "args": {"exp_name": "s", "seed": seed, "lr": 1, "eval_limit": None} | args,
    }
    Path(name, "config.json").write_text(json.dumps(config | dict(code)))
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


def test_arms_whose_best_is_their_start_differ_in_their_last_scores(printed):
    for name, seed, last in [("a1", 1, 3.0), ("a2", 2, 1.0), ("b", 1, -4.0)]:
        made_up_run(name, [5.0], seed)
        path = Path(name, "results.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"final": {"test": {"m": last}}}))
    head, _, *rows = printed("A=a?", "B=b", before=True, against="A", columns=("m", "odd"), digits=1).splitlines()
    assert head == "|  | Seeds | m | odd | Lead in m (95%) | m, last |"
    assert rows == [
        "| Before RL | 2 | 4.0 ± 0.0 | 99.0 ± 0.0 | -1.0 (-1.0 to -1.0) |  |",
        "| A | 2 | 5.0 ± 0.0 | 99.0 ± 0.0 |  | 2.0 ± 1.4 |",
        "| B | 1 | 5.0 | 99.0 | +0.0 (+0.0 to +0.0) | -4.0 |",
    ]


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
    out = printed("run", before=True, against="Before RL", columns=("bleu",))
    assert f"| {after:.2f} | {after - before:+.2f} (" in out
    assert f") | {results['final']['test']['bleu']:.2f} |" in out
    assert len(read_jsonl(Path("run/before_rl.jsonl"))) == 6 and before != after


def test_the_bootstrap_of_corpus_bleu_is_paired(printed):
    """Each sentence is wholly right or wholly wrong, so BLEU is the share of right ones, and a lead is binomial."""
    for name, right in {"a": 200, "same": 200, "better": 240}.items():
        made_up_run(name, [0.0])
        counts = [[4, 3, 2, 1] if n < right else [0] * 4 for n in range(400)]
        rows = [{"id": n, "bleu_counts": [*row, 4, 3, 2, 1, 4]} for n, row in enumerate(counts)]
        write_jsonl(Path(name, "predictions.jsonl"), rows)
        Path(name, "results.json").write_text(json.dumps({"metric": "bleu", "after_rl": {"test": {"bleu": right / 4}}}))
    lines = printed("A=a", "B=same", "C=better", against="A").splitlines()
    same, better = ([*map(float, re.findall(r"\d+\.\d+", line))] for line in lines[3:])
    assert same == [50, 0, 0, 0]
    assert better == pytest.approx([60, 10, 29 / 4, 52 / 4], abs=0.3)  # the 2.5% and 97.5% points of Binomial(400, 0.1)


def version(digest, step=0):
    return {"sha256": digest, "from_step": step}


@pytest.mark.parametrize(
    ("ours", "other"),
    [
        ({"commit": "a"}, {"commit": "b"}),
        ({"code": {"script": [version("a")]}}, {"code": {"script": [version("b")]}}),
        ({"code": "a"}, {"code": "b"}),
    ],
    ids=["first release", "second release", "today"],
)
def test_runs_of_different_code_never_share_a_row(printed, ours, other):
    for seed, code in enumerate([ours, ours, other]):
        made_up_run(f"r{seed}", [1.0], seed, code=code)
    assert re.findall(r"X \(code \w{7}\) \| (\d)", printed("X=r*")) == ["2", "1"]
    assert printed("X=r[01]").splitlines()[2:] == ["| X | 2 | 1.00 ± 0.00 |"]


def test_code_that_changed_midway_is_noted_and_kept_apart(printed):
    made_up_run("old", [1.0], code={"code": {"common": [version("a"), version("b", 30)]}})
    made_up_run("new", [1.0], code={"code": "b"})
    made_up_run("pure", [1.0], code={"code": "b"})
    Path("new/code").mkdir()
    Path("new/code/s_from_30.py").touch()
    out = printed("old", "new", "pure")
    assert re.findall(r"code of (\w+) changed", out) == ["old", "new"]
    assert out.count("| s (code") == 3


def test_runs_are_drawn_from_their_first_validation_even_if_one_has_logged_nothing(printed):
    script, flags = small_run("scst")
    train(script, flags)
    assert next(row for row in read_jsonl(Path("run/metrics.jsonl")) if "valid/cider_d" in row)["global_step"] > 0
    stop_before(script, flags | {"run_dir": "new"}, "xe", 1)
    out = printed("Done=run", "New=new", plot="c.svg", before=True)
    assert "| Before RL | 1 |" in out and "new is unfinished" in out
    assert "Done" in Path("c.svg").read_text()


def test_a_live_run_of_the_first_release_is_drawn(printed):
    out = printed(f"Old={ROOT}/tests/release/first_release/scst", plot="c.svg", curve="valid/cider_d")
    assert "is unfinished" in out
    assert "Old" in Path("c.svg").read_text()


@pytest.mark.parametrize(
    ("runs", "flags", "message"),
    [
        ((), {}, "at least one"),
        (("nowhere*",), {}, "no run folder"),
        (("a",), {"columns": ("x",)}, "no run has x"),
        (("a",), {"against": "x"}, "no row with a finished run"),
        (("a",), {"against": "s", "split": "valid"}, "pairs test examples"),
        (("a",), {"plot": "c.txt"}, "name an .svg"),
        (("a",), {"plot": "c.svg", "curve": "x"}, "no run has logged it"),
    ],
)
def test_mistakes_are_named(printed, runs, flags, message):
    made_up_run("a", [1.0])
    with pytest.raises(InputError, match=message):
        printed(*runs, **flags)
