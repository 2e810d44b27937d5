"""What the five scripts have in common: mistakes, faults, sweeps and speed options."""

import dataclasses
import errno
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import wandb

from common.checkpoint import Checkpoint
from common.cli import launch
from common.errors import InputError

from fake_graphs import record_graphs_on_cpu
from helpers import assert_same_run, before_update, command_line, metrics, read_jsonl, train, weights
from small_runs import SCRIPTS, small_run, without

every_script = pytest.mark.parametrize("name", SCRIPTS)


@every_script
def test_mistakes_end_with_status_2_and_their_name(name, refusal):
    script, flags = small_run(name)
    Checkpoint(Path("foreign.pt"), {"task": "other"}, {"generator": {"w": torch.zeros(999)}}, {}).save()
    whole = Path("foreign.pt").read_bytes()
    Path("cut.pt").write_bytes(whole[:-40])
    Path("flipped.pt").write_bytes(whole.replace(bytes(3000), b"\1" * 3000))
    torch.save({"w": torch.zeros(3)}, "plain.pt")
    cases = [
        ({"lr": "nan"}, "--lr"), ({"batch_size": 0}, "--batch-size"), ({"data": "nowhere"}, "--data nowhere"),
        ({"init": "foreign.pt"}, "--init foreign.pt: its model is for other"),
        ({"run_dir": "cut.pt"}, "--run-dir cut.pt"),
        *(({"init": f"{kind}.pt"}, f"--init {kind}.pt: damaged") for kind in ("cut", "flipped", "plain")),
    ]  # fmt: skip
    for change, message in cases:
        assert message in refusal(script, flags | change) and not Path("run").exists()


@every_script
def test_arguments_as_a_sweep_agent_writes_them(name, monkeypatch):
    script, flags = small_run(name)
    expected, parsed = script.Args(**flags, track=True, lr=5e-5, torch_deterministic=False), []
    values = {key: list(v) if isinstance(v, tuple) else v for key, v in dataclasses.asdict(expected).items()}
    monkeypatch.setattr(sys, "argv", ["script.py", *(f"--{key}={value}" for key, value in values.items())])
    launch(parsed.append, script.Args)
    assert parsed == [expected]


def test_without_a_login_track_says_what_to_do_before_the_data_is_read(refusal, monkeypatch):
    def init(*_, **__):
        raise wandb.errors.UsageError("No API key configured")

    monkeypatch.setattr(wandb, "init", init)
    script, flags = small_run("a2c_seq2seq")
    assert "`wandb login`, or set WANDB_MODE=offline" in refusal(script, flags | {"track": True, "data": "nowhere"})


@every_script
def test_bf16_trains_and_saves_float32(name):
    script, flags = small_run(name)
    train(script, flags, run_dir="plain")
    train(script, flags, bf16=True)
    rough, exact = (
        [row["losses/xe_loss"] for row in metrics(run) if "losses/xe_loss" in row] for run in ("run", "plain")
    )
    assert rough != exact and rough == pytest.approx(exact, rel=0.05)
    assert all(x.dtype == torch.float32 for x in weights("run/last.pt").values())


@every_script
def test_rollouts_are_whole_groups_with_their_rewards_and_advantages(name):
    script, flags = small_run(name)
    samples = {"beam_size": 3} if name == "beam_baseline" else {"samples": 3, "baseline": "loo"}
    wandb.teardown()  # so that it writes into this test's folder
    train(script, flags | samples, track=True)
    rows = [row for row in read_jsonl(Path("run/rollouts.jsonl")) if row["phase"] == "rl"]
    logged = {row["global_step"] for row in metrics("run") if row["phase"] == "rl" and "charts/truncated" in row}
    assert {row["global_step"] for row in rows} == logged and len(rows) == 2 * 3 * len(logged)
    for start in range(0, len(rows), 3):
        group = rows[start : start + 3]
        assert len({(row["id"], str(row["input"])) for row in group}) == 1
        assert all(isinstance(row["text"], str) and isinstance(row["truncated"], bool) for row in group)
        if name != "codraw_teller_rl":  # whose advantages are those of messages
            assert sum(row["advantage"] for row in group) == pytest.approx(0, abs=1e-4)
    part = {"a2c_seq2seq": "reward_bleu", "discriminator_rl": "fluency", "codraw_teller_rl": "reward"}
    assert all(part.get(name, "reward_cider_d") in row for row in rows)
    tables = [json.loads(file.read_text()) for file in Path().rglob("rollouts*.table.json")]
    assert {cells[table["columns"].index("text")] for table in tables for cells in table["data"]} >= {rows[0]["text"]}


@every_script
def test_with_graphs_a_run_learns_the_same_and_resumes_exactly(name, monkeypatch):
    script, flags = small_run(name)
    flags |= {"dropout": 0}  # inputs are padded to their buckets, and so would get other masks
    train(script, flags, run_dir="plain")
    replays = record_graphs_on_cpu(monkeypatch)
    train(script, flags, run_dir="whole", compile=True)
    assert replays
    texts = [[row["text"] for row in read_jsonl(Path(run, "before_rl.jsonl"))] for run in ("whole", "plain")]
    assert texts[0] == texts[1]

    before_update(monkeypatch, "rl", 2, lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(script, flags, compile=True)
    train(script, flags, compile=True)
    assert_same_run("run", "whole")


def test_a_second_process_on_the_folder_is_refused(monkeypatch):
    script, flags = small_run("scst")
    train(script, flags, run_dir="alone")
    command, second = [sys.executable, script.__file__, *command_line(flags)], []
    before_update(monkeypatch, "rl", 2, lambda *_: second.append(subprocess.run(command, capture_output=True)))
    train(script, flags)
    assert second[0].returncode == 2 and b"--run-dir run: another process" in second[0].stderr
    assert_same_run("run", "alone")


def test_two_runs_that_pick_one_name_get_a_folder_each(monkeypatch):
    script, flags = small_run("scst")
    flags = without(flags, "run_dir")
    load = script.load_captions

    def load_after_another_run(*arguments, **options):
        monkeypatch.setattr(script, "load_captions", load)
        script.main(script.Args(**flags, lr=0.1))
        return load(*arguments, **options)

    monkeypatch.setattr("time.time", lambda: 7)
    monkeypatch.setattr(script, "load_captions", load_after_another_run)
    script.main(script.Args(**flags))
    assert sorted(path.parent.name for path in Path("runs").glob("*/results.json")) == [
        "scst__scst__1__7",
        "scst__scst__1__8",
    ]


@pytest.mark.parametrize("fails_at", range(2, 16, 2))
def test_a_full_disk_at_any_save_loses_nothing(fails_at, monkeypatch, refusal):
    script, flags = small_run("scst")
    flags |= {"eval_every": 2}
    train(script, flags, run_dir="whole")
    calls = iter(range(1, 999))

    def fsync(_):
        if next(calls) == fails_at:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    assert "cannot write it (No space left on device)" in refusal(script, flags)
    train(script, flags)
    assert_same_run("run", "whole")
    assert not list(Path("run").glob("*.partial"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_the_log_is_named(monkeypatch, refusal):
    script, flags = small_run("scst")

    def fill(*_):
        Path("run/metrics.jsonl").unlink()
        Path("run/metrics.jsonl").symlink_to("/dev/full")

    before_update(monkeypatch, "rl", 1, fill)
    assert "metrics.jsonl: cannot write it" in refusal(script, flags)


@every_script
def test_a_resume_refuses_changes_and_touches_nothing(name, monkeypatch):
    script, flags = small_run(name)
    before_update(monkeypatch, "rl", 2, lambda *_: sys.exit(9))
    with pytest.raises(SystemExit):
        train(script, flags)
    last = Path("run/last.pt").read_bytes()
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    Path("run/last.pt").write_bytes(last[:1000])
    for change, message in (({"lr": 0.5}, "that run has --lr"), ({}, "last.pt: damaged")):
        with pytest.raises(InputError, match=message):
            train(script, flags, **change)
    assert Path("run/last.pt").read_bytes() == last[:1000]

    Path("run/last.pt").write_bytes(last)
    for file in Path(flags["data"]).glob("*.json*"):
        file.write_text(re.sub(r'("(refs": \[|question": |msg_t": )")', r"\1new ", file.read_text()))
    with pytest.raises(InputError, match="data has changed"):
        train(script, flags)
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_a_checkpoint_from_a_gpu_loads_without_one():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
        Checkpoint(Path("gpu.pt"), {}, {"generator": {"w": torch.ones(2)}}, {}).save()
    assert b"cuda:7" in Path("gpu.pt").read_bytes()
    assert Checkpoint.load(Path("gpu.pt")).states["generator"]["w"].is_cpu
