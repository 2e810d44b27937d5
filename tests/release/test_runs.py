"""Today's scripts take up the runs and checkpoints of every release, with the same held-out rows."""

import importlib
import importlib.util
import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch

from common import load
from common.checkpoint import Checkpoint
from common.data.subwords import Subwords
from common.decoding import beam_search
from common.errors import InputError
from common.scoring import teacher_force

from helpers import ROOT, read_jsonl, train, write_jsonl
from models.test_generators import GENERATORS, PRETRAINED
from release.release_cases import CASES, FIRST, RUNS, THIRD
from small_runs import small_run

RETIRED = {"finds_photo"}  # it is now measured only where the reward fits a retriever
every_case = pytest.mark.parametrize("case", RUNS)


@pytest.fixture
def released_flags(release, case):
    """Copies the case's data and runs to the working folder, and gives each run's flags."""
    shutil.copytree(release / case, ".", dirs_exist_ok=True)
    runs = json.loads(Path("flags.json").read_text())
    return {
        run: {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}
        for run, flags in runs.items()
    }


@pytest.fixture
def script(case):
    return importlib.import_module(CASES[case]["script"])


def assert_holds(today, released, where="", rel=1e-4):
    """Every released value is there, numbers to rounding. Dicts may have gained keys."""
    if isinstance(released, dict):
        assert released.keys() - RETIRED <= today.keys(), where
        for key in released.keys() - RETIRED:
            if not key.startswith("sampled_"):  # the same seed now draws other samples
                assert_holds(today[key], released[key], f"{where}/{key}", rel)
    elif isinstance(released, list):
        assert len(today) == len(released), where
        for place, pair in enumerate(zip(today, released, strict=True)):
            assert_holds(*pair, f"{where}/{place}", rel)
    elif isinstance(released, torch.Tensor):
        assert torch.equal(today, released), where
    elif isinstance(released, float):
        assert today == pytest.approx(released, rel=rel, abs=rel / 10), where
    else:
        assert today == released, where


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def held_out_ids(folder):
    return [row["id"] for row in read_jsonl(Path(folder, "predictions.jsonl"))]


def supervised_losses(folder):
    """The mean logged losses up to each validation, of every phase that samples nothing from the generator."""
    means = []
    updates = []  # a row's values, once for each of its updates
    step = 0
    for row in read_jsonl(Path(folder, "metrics.jsonl")):
        losses = {name: value for name, value in row.items() if name.startswith("losses/")}
        if row["phase"] not in ("critic", "rl", "searcher", "xe_searcher"):
            if losses:
                updates += [losses] * (row["global_step"] - step)
            elif updates:
                means.append({name: fmean(values[name] for values in updates) for name in updates[-1]})
                updates = []
        step = row["global_step"]
    return means


def optimizer_steps(checkpoint):
    """How often Adam has updated each weight, by the weight's number."""
    moments = checkpoint["states"]["optimizer"]["state"]
    return {number: (int(state["step"]), state["exp_avg"].shape) for number, state in moments.items()}


def assert_same_description():
    """That includes the record of the splits. Folders may differ, as these runs are copies."""
    ours, theirs = (Checkpoint.load(Path(folder, "last.pt")).model for folder in ("run", "finished"))
    config = json.loads(Path("finished/config.json").read_text())
    flags = config.get("flags", {}).keys() - {"data", "features"}
    theirs["settings"] = {name: value for name, value in theirs["settings"].items() if name in flags}
    theirs.get("pretrained", {}).get("lora", {}).pop("base", None)

    # Releases also described what a run did not use: a small generator, and in grpo.py words and beams.
    if "pretrained" in theirs:
        theirs.pop("actor_sizes", None)
        theirs.get("architecture", {}).pop("width", None)
    if config["script"] == "grpo":
        theirs = {name: theirs[name] for name in theirs.keys() & {"task", "pretrained", "splits", "settings"}}
    assert_holds(ours, theirs, "model")


def assert_trained_as_the_release():
    assert held_out_ids("run") == held_out_ids("finished")
    assert_holds(supervised_losses("run"), supervised_losses("finished"), "losses", rel=2e-3)
    kept, released = (torch.load(f"{folder}/xe.pt")["progress"]["global_step"] for folder in ("run", "finished"))
    assert kept >= released  # the releases could keep the untrained model
    if kept == released:
        assert_holds(results("run")["before_rl"], results("finished")["before_rl"], "before_rl", rel=1e-2)
    assert results("run")["after_rl"]["test"].keys() >= results("finished")["after_rl"]["test"].keys() - RETIRED
    assert_same_description()

    ours, theirs = (torch.load(f"{folder}/last.pt") for folder in ("run", "finished"))
    assert ours["states"].keys() >= theirs["states"].keys()
    if ours["progress"]["phase"] == "rl":  # each weight has gone on with its own moments
        assert optimizer_steps(ours) == optimizer_steps(theirs)
    progress = ours["progress"]
    if progress["phase"] == "xe_searcher":  # the release ends before this phase, which is as long as its last
        progress |= {"phase": "searcher", "global_step": progress["global_step"] - progress["step"]}
        progress["done"].remove("xe_searcher")
    for key in ("phase", "step", "global_step", "done"):
        assert progress[key] == theirs["progress"][key]


@every_case
def test_a_released_checkpoint_scores_and_predicts_the_same(script, released_flags, case):
    if script.__name__ == "discriminator_rl" and CASES[case]["release"] != THIRD:
        released_flags["evaluated"]["copy_penalty"] = 0  # the term came with the third release
    scores = train(script, released_flags["evaluated"], run_dir="run")
    for stage in ("before_rl", "after_rl"):
        assert_holds(scores[stage], results("evaluated")[stage], stage)

    folders = {"run": "evaluated"}
    if "predicted" in released_flags:  # the second release's grpo.py has no --predict
        script.main(script.Args(**released_flags["predicted"], run_dir="new"))
        folders["new"] = "predicted"
    for ours, theirs in folders.items():
        expected = read_jsonl(Path(theirs, "predictions.jsonl"))
        assert expected
        assert_holds(read_jsonl(Path(ours, "predictions.jsonl")), expected, theirs)


@pytest.mark.parametrize("case", [name for name in RUNS if RUNS[name]["data"] == "prompts"])
def test_load_writes_what_a_released_grpo_run_did(released_flags):
    rows = read_jsonl(Path("prompts.jsonl"))
    released = read_jsonl(Path("evaluated/predictions.jsonl"))
    written = load("finished/last.pt", "cpu").generate([rows[row["id"] - 1]["prompt"] for row in released])
    assert any(written) and written == [row["text"] for row in released]


@pytest.mark.parametrize("case", ["generators"])
def test_every_generator_decodes_and_scores_as_the_release_did(release):
    generators = torch.load(release / "generators/generators.pt")
    assert generators.keys() == GENERATORS.keys()
    for name, released in generators.items():
        model, _ = GENERATORS[name]()
        if name in PRETRAINED:  # a checkpoint brings its own end tokens
            model = type(model)(Subwords(released["pretrained"]), None).eval()
            model.set_speed(bf16=False, graphs=False)
        model.load_state_dict(released["weights"])
        assert [key for key, _ in model.named_parameters()] == released["order"]  # as the optimiser's state goes

        memory = model.encode(released["inputs"].long() if name in PRETRAINED else released["inputs"])
        assert torch.equal(beam_search(model, memory, 1, 8), released["greedy"]), name
        assert torch.equal(beam_search(model, memory, 3, 8), released["beams"]), name
        log_prob = teacher_force(model, memory, released["samples"]).log_prob()
        torch.testing.assert_close(log_prob, released["log_prob"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("case", "phase"), [(name, phase) for name in RUNS for phase in RUNS[name]["stops"]])
def test_a_stopped_run_resumes(script, released_flags, case, phase, capsys, monkeypatch):
    if CASES[case]["release"] == FIRST and script.__name__ == "discriminator_rl":  # its classifier saw no clozes
        monkeypatch.setattr(script, "NEGATIVES", tuple(kind for kind in script.NEGATIVES if kind != "cloze"))
    Path(f"stopped_{phase}").rename("run")
    progress = torch.load("run/last.pt")["progress"]
    logged = Path("run/metrics.jsonl").read_text()
    assert progress["phase"] == phase and phase not in progress["done"]

    train(script, released_flags["finished"] if phase == "xe" else {"run_dir": "run"})
    assert f"Resuming after update {progress['global_step']}" in capsys.readouterr().out
    assert Path("run/metrics.jsonl").read_text().startswith(logged)
    assert_trained_as_the_release()


@every_case
def test_a_finished_run_is_left_as_it_is(script, released_flags):
    Path("finished").rename("run")
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    script.main(script.Args(**released_flags["finished"]))
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.parametrize("case", ["second-a2c_seq2seq"])
def test_what_a_released_checkpoint_learned_is_not_held_out_of_an_edited_copy_of_its_data(script, released_flags):
    rows = read_jsonl(Path("a2c/train.jsonl"))
    write_jsonl(Path("edited.jsonl"), [{"src": "select 1", "refs": ["one"]}, *reversed(rows)])
    train(script, released_flags["evaluated"], data="edited.jsonl", run_dir="run")

    inputs = {run: {row["src"] for row in read_jsonl(Path(run, "predictions.jsonl"))} for run in ("run", "finished")}
    assert inputs["run"] - {"select 1"} == inputs["finished"]


@pytest.mark.parametrize("name", ["scst", "a2c_seq2seq", "discriminator_rl"])
def test_a_run_stopped_under_the_first_release_goes_on(name):
    """Commit 2ac4f63 wrote these folders, from `small_run`'s flags. Each was stopped after one RL update."""
    script, flags = small_run(name)
    shutil.copytree(ROOT / "tests/release/first_release" / name, "run")
    with pytest.raises(InputError, match="that run has --bf16"):
        train(script, flags, bf16=True)

    resumed = train(script, flags)
    saved = torch.load("run/xe.pt")["progress"]["valid"]
    assert_holds(resumed["before_rl"]["valid"], saved)
    assert torch.load("run/last.pt")["progress"]["step"] == 4
