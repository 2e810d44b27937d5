"""The scripts from end to end: learning, the run folder, resuming and refusing."""

import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

import beam_baseline
import scst
from common.checkpoint import Checkpoint
from common.cli import launch
from common.data.batches import Phase
from common.errors import InputError
from common.evaluation import Evaluation
from common.run import Run

from helpers import (
    MODELS,
    ROOT,
    assert_same_run,
    before_update,
    command_line,
    metrics,
    read_jsonl,
    same,
    stop_before,
    train,
    weights,
    write_jsonl,
)
from small_runs import without

FEW_EVALUATIONS = {"eval_every": 100, "control_beam_size": 0}
both_scripts = pytest.mark.parametrize("script", [scst, beam_baseline])


@pytest.mark.parametrize(("script", "model"), [*((scst, model) for model in MODELS), (beam_baseline, "meshed")])
def test_every_model_learns_in_both_phases(script, model, flags):
    results = train(script, flags, model=model, xe_epochs=8, rl_epochs=6, lr=3e-3, **FEW_EVALUATIONS)
    rows = metrics("run")
    rewards = [row["charts/episodic_return"] for row in rows if "charts/episodic_return" in row]
    assert results["before_rl"]["test"]["cider_d"] > results["before_rl"]["test"]["constant_cider_d"] + 20
    assert sum(rewards[-6:]) > 1.1 * sum(rewards[:6])  # the last epoch, and the first


@both_scripts
def test_rl_raises_the_toy_score(script):
    flags = {"run_dir": "run", "width": 48, "xe_epochs": 4, "xe_lr": 1e-2, "rl_epochs": 4, "lr": 1e-3}
    results = train(script, flags | FEW_EVALUATIONS)
    assert results["after_rl"]["test"]["cider_d"] > results["before_rl"]["test"]["cider_d"] + 10


def files_of(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def test_the_run_folder(flags, capsys):
    results = train(scst, flags, keep_checkpoints=True, eval_every=4, eval_limit=10, xe_epochs=1, rl_epochs=1)
    assert list(results["seconds"]) == ["xe", "rl", "other"] and results["metric"] == "cider_d"
    files = files_of("run")
    checkpoints = {"xe.pt", "best.pt", "last.pt", *(f"step_{step}.pt" for step in (4, 6, 10, 12))}
    outputs = {
        "predictions.jsonl",
        "before_rl.jsonl",
        "control.jsonl",
        "rollouts.jsonl",
        "coco_results.json",
        "results.json",
    }
    assert set(files) == {".lock", "config.json", "metrics.jsonl", "code/scst.py", *checkpoints, *outputs}
    predictions = read_jsonl(Path("run/predictions.jsonl"))
    assert [row["id"] for row in predictions] == [f"test{n}.jpg" for n in range(10)]
    assert np.mean([row["cider_d"] for row in predictions]) == pytest.approx(results["after_rl"]["test"]["cider_d"])
    assert json.loads(files["coco_results.json"]) == [{"image_id": p["id"], "caption": p["text"]} for p in predictions]
    scores = [row["valid/cider_d"] for row in metrics("run") if "valid/cider_d" in row]
    assert [results[stage]["valid"]["cider_d"] for stage in ("before_rl", "after_rl")] == [max(scores[:2]), max(scores)]
    assert f"after RL:  {predictions[0]['text']}" in capsys.readouterr().out
    train(scst, flags, keep_checkpoints=True, eval_every=4, eval_limit=10, xe_epochs=1, rl_epochs=1)
    assert files == files_of("run")


def updates_of(script, flags, monkeypatch, **changes):
    """Train, and return what each supervised update and each RL update was given: model, optimiser, batch, ..."""
    seen = {"xe_update": [], "rl_update": []}

    def watch(name, update, *arguments):
        given = SimpleNamespace(**inspect.signature(update).bind(*arguments).arguments)
        given.lr = given.optimizer.param_groups[0]["lr"]
        given.batch = given.whole_batch
        parts = given.model.modules()
        given.dropouts = {part.p for part in parts if isinstance(part, torch.nn.Dropout) and part.training}
        seen[name].append(given)
        return update(*arguments)

    with monkeypatch.context() as patch:
        for name in seen:
            patch.setattr(script, name, partial(watch, name, getattr(script, name)))
        train(script, flags, **changes)
    return seen.values()


@both_scripts
def test_the_flags_of_the_phases_reach_their_updates(script, flags, monkeypatch):
    flags = without(flags, "rl_epochs") | {"xe_epochs": 0.67, "xe_lr": 0.04, "lr": 0.008}
    xe, rl = updates_of(script, flags, monkeypatch, rl_steps=4, dropout=0.3, kl_coef=0.1)
    assert [update.lr for update in xe] == pytest.approx([0.04, 0.03, 0.02, 0.01])
    assert [update.lr for update in rl] == pytest.approx([0.008, 0.006, 0.004, 0.002])
    assert all(update.dropouts == {0.3} for update in xe) and not any(update.dropouts for update in rl)
    assert same(rl[-1].pre_rl_model.state_dict(), weights("run/xe.pt"))  # the KL's model stays the one before RL

    changes = {"rl_epochs": 0.5, "anneal_lr": False, "seed": 2, "batch_size": 12, "reward_end_token": False}
    other_xe, other_rl = updates_of(script, flags, monkeypatch, run_dir="other", **changes)
    assert [(update.lr, len(update.batch.images)) for update in other_rl] == [(0.008, 12)] * 2
    assert not torch.equal(other_xe[0].batch.images[:8], xe[0].batch.images)

    # Without the end token, the reward is the COCO scorer's CIDEr-D on the training set.
    batch = other_rl[0].batch
    examples = read_jsonl(Path(flags["data"], "train.jsonl"))
    refs = {n: [ref.lower().rstrip(".") for ref in example["refs"]] for n, example in enumerate(examples)}
    _, expected = Cider().compute_score(refs, {n: texts[:1] for n, texts in refs.items()})
    assert other_rl[0].reward(batch, batch.refs[:, :1])["reward"][:, 0].tolist() == pytest.approx(
        expected[batch.images], abs=1e-4
    )


def test_fields_name_the_columns(flags):
    for path in Path(flags["data"]).iterdir():
        write_jsonl(path, [{"shot": row["id"], "notes": {"en": row["refs"]}} for row in read_jsonl(path)])
    train(scst, flags, fields=("id=shot", "refs=notes.en"), xe_epochs=0, rl_epochs=0)
    assert {"dog", "runs"} < set(Checkpoint.load(Path("run/best.pt")).model["words"])
    assert read_jsonl(Path("run/predictions.jsonl"))[0]["id"] == "test0.jpg"


def test_test_data_changes_no_weight(flags):
    train(scst, flags)
    test = Path(flags["data"], "test.jsonl")
    test.write_text(test.read_text().replace("runs", "gallops"))
    train(scst, flags, run_dir="other")
    assert metrics("run") == metrics("other") and same(weights("run/best.pt"), weights("other/best.pt"))


@pytest.mark.parametrize(
    ("script", "how", "phase"),
    [
        (scst, "crash", "rl"),
        (scst, signal.SIGTERM, "xe"),
        (beam_baseline, signal.SIGINT, "rl"),
    ],
)
def test_a_stopped_run_resumes_exactly(script, how, phase, flags, monkeypatch, capsys):
    flags |= {"ppo_epochs": 2} if script is scst else {"ema_decay": 0.8}
    flags |= {"kl_coef": 0.1, "scheduled_sampling": 0.3, "eval_every": 5}
    train(script, flags, run_dir="whole")
    before_update(
        monkeypatch,
        phase,
        10 if how == "crash" else 7,
        lambda *_: sys.exit(9) if how == "crash" else os.kill(os.getpid(), how),
    )
    with pytest.raises(SystemExit) as stop:
        train(script, flags)
    assert stop.value.code == (9 if how == "crash" else 128 + how)
    train(script, flags)
    assert f"Resuming after update {(5 if how == 'crash' else 7) + 12 * (phase == 'rl')}\n" in capsys.readouterr().out
    assert_same_run("run", "whole")


def test_a_killed_process_resumes_exactly(flags):
    flags |= {"rl_epochs": 5}
    command = [sys.executable, str(ROOT / "scst.py"), *command_line(flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("rl     12"))
        process.kill()
    assert not Path("run/results.json").exists()
    train(scst, flags)
    train(scst, flags, run_dir="whole")
    assert_same_run("run", "whole")


def test_a_run_without_a_supervised_phase_resumes_too(flags):
    train(scst, flags, run_dir="start", rl_epochs=0)
    flags |= {"init": "start/xe.pt", "xe_epochs": None}
    train(scst, flags, run_dir="whole")
    stop_before(scst, flags, "rl", 8)
    train(scst, flags)
    assert_same_run("run", "whole")


def test_a_resume_refuses_other_flags_and_other_data(flags):
    train(scst, flags)
    Path("run/results.json").unlink()
    with pytest.raises(InputError, match=r"has --xe-lr 0\.01, not 0\.5"):
        train(scst, flags, xe_lr=0.5)
    with pytest.raises(InputError, match="not a run of beam_baseline"):
        train(beam_baseline, flags)
    stored = dict(np.load(flags["features"][0]))
    np.savez(flags["features"][0], ids=stored["ids"], features=stored["features"] * 2)
    with pytest.raises(InputError, match="data has changed"):
        train(scst, flags)


@pytest.mark.parametrize("phase", ["xe", "rl"])
def test_a_nan_stops_the_run_and_leaves_good_checkpoints(phase, flags, monkeypatch):
    before_update(monkeypatch, phase, 8, lambda saved: saved["generator"].words.bias.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="not finite"):
        train(scst, flags)
    assert all(x.isfinite().all() for path in Path("run").glob("*.pt") for x in weights(path).values())
    train(scst, flags)
    train(scst, flags, run_dir="whole")
    assert_same_run("run", "whole")


def opened_run():
    run = Run(scst.Args(run_dir="run"), "scst", None)
    run.start({}, "")
    return run


def test_a_worse_validation_leaves_the_best_file_alone():
    run, model = opened_run(), torch.nn.Linear(1, 1)
    for score in (1.0, 3.0, 2.0):
        model.bias.data.fill_(score)
        run.save_if_best("best.pt", score, Evaluation({"score": score}), generator=model)
    assert weights("run/best.pt")["bias"] == 3


@pytest.mark.parametrize(
    ("output", "shown"),
    [
        ("a dog", "a dog"),
        ("one\ntwo", "one two"),
        ("sun " * 2500, "sun " * 50),
        ("犬" * 201, "犬" * 200),
    ],
    ids=["short", "two lines", "long", "long without spaces"],
)
def test_a_validation_prints_one_short_line_and_stores_the_whole_sample(output, shown, capsys):
    run = opened_run()
    capsys.readouterr()
    run.logger.validation(Phase("xe", 1, 1), Evaluation({"score": 1.0}, [], [{"output": output}]), "score", True)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.endswith(f"*  {shown}")
    assert metrics("run")[-1]["samples"] == [{"output": output}]


def test_early_stopping_counts_each_phase_apart(flags):
    train(scst, flags, patience=2, xe_epochs=9, rl_epochs=9, xe_lr=1e-12, lr=1e-12)
    validations = [(row["phase"], row["global_step"]) for row in metrics("run") if "valid/cider_d" in row]
    assert validations == [("xe", 6), ("xe", 12), ("xe", 18), ("rl", 24), ("rl", 30)]


@pytest.mark.parametrize(("first", "second"), [(scst, beam_baseline), (beam_baseline, scst)])
def test_init_takes_the_model_across_scripts(first, second, flags):
    trained = train(first, flags, model="transformer", layers=1, xe_epochs=8, **FEW_EVALUATIONS)
    assert trained["after_rl"]["test"]["cider_d"] > 100
    flags = {name: flags[name] for name in ("data", "features", "max_length", "batch_size")} | {"init": "run/best.pt"}
    evaluated = train(second, flags, run_dir="evaluated", rl_epochs=0)
    assert evaluated["before_rl"] == evaluated["after_rl"] == trained["after_rl"]
    for name, changes, phases in [("rl", {}, {"rl"}), ("both", {"xe_epochs": 0.01}, {"xe", "rl"})]:
        train(second, flags, run_dir=name, rl_epochs=0.01, **changes)
        assert {row["phase"] for row in metrics(name) if "charts/tokens" in row} == phases
    with pytest.raises(InputError, match="--layers 3: the model of --init has 1"):
        train(second, flags, run_dir="refused", layers=3)
    with pytest.raises(InputError, match=r"are \[7, 7\] wide, and the model reads \[7\]"):
        train(second, flags, run_dir="refused", features=flags["features"] * 2)


@both_scripts
def test_the_center_is_the_mean_of_the_training_images_and_stays_with_the_model(script, flags):
    flags |= {"rl_epochs": 0} | FEW_EVALUATIONS
    trained = train(script, flags, center_features=True)
    plain = train(script, flags, run_dir="plain")
    assert trained["before_rl"]["valid"]["xe_loss"] != plain["before_rl"]["valid"]["xe_loss"]
    assert "summary.center" not in weights("plain/best.pt")

    stored = np.load(flags["features"][0])
    by_id = dict(zip(stored["ids"], stored["features"], strict=True))
    features = np.stack([by_id[row["id"]] for row in read_jsonl(Path(flags["data"], "train.jsonl"))])
    parts = np.stack([features[:, 0], features.mean(1)], 1)
    standardised = (parts - parts.mean(2, keepdims=True)) / parts.std(2, keepdims=True)
    center = weights("run/best.pt")["summary.center"]
    np.testing.assert_allclose(center, standardised.mean(0).flatten(), atol=1e-3)

    np.savez("other.npz", ids=stored["ids"], features=-stored["features"])
    train(script, flags, init="run/best.pt", features=("other.npz",), run_dir="other", xe_epochs=0, rl_epochs=0)
    assert torch.equal(weights("other/best.pt")["summary.center"], center)


def test_the_moving_average_is_what_is_evaluated_and_saved(flags):
    flags |= {"keep_checkpoints": True, "eval_every": 1, "xe_epochs": 0.01, "rl_epochs": 0.5, "lr": 0.02}
    train(beam_baseline, flags, run_dir="plain")
    results = train(beam_baseline, flags, ema_decay=0.75)
    average = weights("plain/xe.pt")
    for step in (2, 3, 4):
        average = {key: 0.75 * average[key] + 0.25 * x for key, x in weights(f"plain/step_{step}.pt").items()}
        torch.testing.assert_close(weights(f"run/step_{step}.pt"), average)
    again = train(beam_baseline, flags, init="run/step_4.pt", run_dir="again", xe_epochs=0, rl_epochs=0)
    assert results["final"] == again["after_rl"]
    assert (
        again["after_rl"]["valid"]["cider_d"]
        == metrics("run")[-1]["valid/cider_d"]
        != metrics("plain")[-1]["valid/cider_d"]
    )


@both_scripts
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lr nan", "--lr must be"), ("--learning-rate -1", "--lr must be"), ("--batch_size=0", "--batch-size"),
        ("--dropout 1", "--dropout"), ("--rl-epochs inf", "--rl-epochs"), ("--cider-weight 0", "no reward"),
        ("--data nowhere", "--data nowhere"),
        ("--features nowhere", "nowhere: cannot read features"), ("--features", "Give both"),
        ("--init nowhere", "--init nowhere"), ("--init features.npz", "damaged"), ("--predict data", "needs --init"),
        ("--model meshed --heads 3", "multiple of --heads"), ("--min-count 9999", "--min-count"),
        ("--run-dir data", ".jsonl, and no run to resume"),
        ("--run-dir features.npz", "is a file"), ("--data nowhere --features", "--data nowhere: no such"),
        ("--micro-batch-size 0", "--micro-batch-size"),
        ("--kl-coef -1", "--kl-coef"),
    ],
)  # fmt: skip
def test_a_mistake_ends_with_status_2_and_its_name(script, words, message, flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", *command_line(flags), *words.split()])
    with pytest.raises(SystemExit) as stop:
        launch(script.main, script.Args)
    assert stop.value.code == 2 and message in capsys.readouterr().err
    assert not Path("run").exists()


def test_one_caption_cannot_be_its_own_baseline(flags):
    with pytest.raises(InputError, match="--samples must be 2"):
        train(scst, flags, samples=1)
    with pytest.raises(InputError, match="--beam-size must be from 2"):
        train(beam_baseline, flags, beam_size=1)
    with pytest.raises(InputError, match="the number of known words, 10"):
        train(beam_baseline, flags, beam_size=99)
    train(scst, flags, samples=1, batch_size=1, baseline="greedy", xe_epochs=0.1, rl_epochs=0.1)
    assert metrics("run")[-1]["global_step"] == 10


def test_a_checkpoint_never_runs_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"format": 1, "model": Trap()}, "trap.pt")
    with pytest.raises(InputError, match="not a seqrl checkpoint"):
        Checkpoint.load(Path("trap.pt"))
    assert not Path("sprung").exists()


def wandb_history(path):
    """The rows in an offline run's file: a 7-byte header, then 32 KiB blocks of chunks that join into records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, joined = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        joined, at = joined + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last chunk
            record, joined = Record.FromString(joined), b""
            if record.HasField("history"):
                yield {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }


def test_an_offline_wandb_run_holds_what_was_logged(flags):
    subprocess.run([sys.executable, str(ROOT / "scst.py"), *command_line(flags), "--track"], check=True)
    [folder] = Path("wandb").glob("offline-run-*")
    history, rows = list(wandb_history(next(folder.glob("*.wandb")))), read_jsonl(Path("run/metrics.jsonl"))
    assert len(history) - 1 == len(rows) == 28  # a last entry brings the summary
    for theirs, ours in zip(history[:-1], rows, strict=True):
        if samples := ours.pop("samples", None):
            table = json.loads((folder / "files" / theirs["samples.path"]).read_text())
            assert [dict(zip(table["columns"], row, strict=True)) for row in table["data"]] == samples
        assert {name: theirs[name] for name in ours} == ours


@pytest.mark.skipif(not shutil.which("java"), reason="the reference tokeniser needs Java")
def test_flickr8k_scores_as_in_pycocoevalcap(real_data):
    folder = real_data / "flickr8k"
    flags = {"data": str(folder), "features": (str(folder / "dinov2_small.npz"),), "run_dir": "run", "width": 64}
    results = train(scst, flags, xe_epochs=0.7, xe_lr=1e-2, rl_epochs=0, control_beam_size=0)
    res = {row["image_id"]: [row] for row in json.loads(Path("run/coco_results.json").read_text())}
    assert list(res) == (folder / "Flickr_8k.testImages.txt").read_text().split()
    gts = {name: [] for name in res}
    for line in (folder / "Flickr8k.token.txt").read_text().splitlines():
        gts.get(line.partition("#")[0], []).append({"caption": line.partition("\t")[2]})
    theirs = 100 * Cider().compute_score(PTBTokenizer().tokenize(gts), PTBTokenizer().tokenize(res))[0]
    assert theirs > 15 and results["after_rl"]["test"]["cider_d"] == pytest.approx(theirs, abs=0.05)
