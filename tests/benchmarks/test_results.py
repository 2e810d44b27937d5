"""The docs' tables are the stored results, and `benchmarks.reproduce` makes both."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import publish, reproduce, table
from benchmarks.experiments import EXPERIMENTS, Experiment
from benchmarks.picture import before_and_after
from common import run_config
from common.errors import InputError

from helpers import ROOT, command_line
from small_runs import small_run, without


@pytest.mark.parametrize("path", publish.pages(), ids=lambda path: path.name)
def test_a_pages_tables_are_the_stored_results(path):
    page = path.read_text()
    assert publish.with_fresh_tables(page) == page, "Run: python -m benchmarks.reproduce --no-train"


def test_every_table_stands_once():
    names = [name for path in publish.pages() for name in re.findall(r"<!-- table: (\w+) -->", path.read_text())]
    assert sorted(names) == sorted(publish._TABLES)


def test_a_changed_score_changes_the_readme(monkeypatch, tmp_path):
    monkeypatch.setattr(publish, "RESULTS", Path(shutil.copytree(publish.RESULTS, tmp_path / "results")))
    for path in publish.RESULTS.glob("multi30k/*/results.json"):
        results = json.loads(path.read_text())
        results["after_rl"]["test"]["bleu"] = 98.76
        path.write_text(json.dumps(results))
    assert "98.76" in publish.with_fresh_tables((ROOT / "README.md").read_text())


def test_a_table_without_stored_runs_says_so_and_the_others_are_still_made(monkeypatch, tmp_path):
    shutil.copytree(publish.RESULTS, tmp_path / "results", ignore=shutil.ignore_patterns("multi30k*"))
    monkeypatch.setattr(publish, "RESULTS", tmp_path / "results")
    page = publish.with_fresh_tables("<!-- table: multi30k -->\n<!-- end -->\n<!-- table: headlines -->\n<!-- end -->")
    assert "Not measured. `python -m benchmarks.reproduce multi30k` makes this table." in page
    assert "Flickr8k captions" in page
    assert "Multi30k translation" not in page


def test_every_experiment_is_stored_without_a_path_of_its_machine():
    stored = {path.name for path in publish.RESULTS.iterdir()}
    assert stored == set(EXPERIMENTS)
    for path in publish.RESULTS.glob("*/*/*"):
        assert '"/' not in path.read_text(), path


def test_it_trains_from_a_shared_start_stores_the_scores_and_does_not_train_again(monkeypatch, tmp_path, capsys):
    _, flags = small_run("a2c_seq2seq")
    monkeypatch.setenv("SEQRL_DATA", str(tmp_path))
    flags = without(flags, "run_dir") | {"data": "$SEQRL_DATA/a2c"}
    experiments = {
        "start": Experiment(" ".join(["a2c_seq2seq.py", *command_line(flags | {"rl_epochs": 0})])),
        "other": Experiment("no_such_script.py"),
        "rl": Experiment("a2c_seq2seq.py --data $SEQRL_DATA/a2c --batch-size 4 --no-cuda", "start", leads=("bleu",)),
    }
    monkeypatch.setattr(reproduce, "EXPERIMENTS", experiments)
    monkeypatch.setattr(reproduce, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(reproduce, "publish", lambda: None)
    reproduce.main(reproduce.Args(("rl",), seeds=(7,), bf16=True))
    printed = capsys.readouterr().out
    assert printed.count("\n$ ") == 2
    stored_path = Path("results/rl/seed7/results.json")
    stored = json.loads(stored_path.read_text())
    score = stored["final"]["test"]["bleu"]
    assert printed.endswith(f"rl, seed 7: test bleu {score:.3f}. This seed was not stored.\n")

    stored["final"]["test"]["bleu"] = 98.765
    stored_path.write_text(json.dumps(stored))
    reproduce.main(reproduce.Args(("rl",), seeds=(7,), bf16=True))
    printed = capsys.readouterr().out
    assert "\n$ " not in printed
    assert f"rl, seed 7: test bleu {score:.3f}. The stored run had 98.765, on " in printed

    config = json.loads(Path("results/rl/seed7/config.json").read_text())
    assert (config["args"]["data"], config["args"]["seed"]) == ("$SEQRL_DATA/a2c", 7)
    assert config["args"]["bf16"]
    results = json.loads(Path("results/rl/seed7/results.json").read_text())
    gain = results["after_rl"]["test"]["bleu"] - results["control"]["test"]["bleu"]
    assert results["leads"]["control"]["bleu"][0] == pytest.approx(gain, abs=1e-3)

    tables = []
    for folder in ("results", "runs/reproduce"):
        table.main(table.Args((f"RL={folder}/rl/*",), before=True))
        tables.append(capsys.readouterr().out.partition("Note")[0])
    assert tables[0] == tables[1]
    assert "Beam search" in tables[0]


@pytest.fixture
def empty_data_sets(monkeypatch, tmp_path):
    """Every path that the experiments read. Training fails the test."""
    monkeypatch.setenv("SEQRL_DATA", str(tmp_path))
    monkeypatch.setattr(reproduce, "_run", lambda *_: pytest.fail("it began to train"))
    for name in ("flickr8k", "multi30k_de_en", "staqc_sql", "squad", "codraw"):
        (tmp_path / name).mkdir()
    for name in ("siglip_base.npz", "dinov2_small.npz"):
        (tmp_path / "flickr8k" / name).touch()
    return tmp_path


@pytest.mark.parametrize("missing", ["codraw", "flickr8k/siglip_base.npz", "flickr8k/dinov2_small.npz"])
def test_missing_data_is_refused_before_any_training(empty_data_sets, missing):
    (empty_data_sets / missing).rename(empty_data_sets / "elsewhere")
    with pytest.raises(InputError, match=f"{missing}, which is missing. Set SEQRL_DATA .* docs/datasets.md"):
        reproduce.main(reproduce.Args())


@pytest.mark.parametrize(
    ("name", "module"), [("captions_beam", "matplotlib"), ("staqc", "transformers"), ("codraw", "rapidfuzz")]
)
def test_a_missing_library_is_refused_before_any_training(empty_data_sets, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"this needs {module}"):
        reproduce.main(reproduce.Args((name,)))


def test_an_experiment_needs_only_its_own_data_and_libraries(empty_data_sets, monkeypatch):
    (empty_data_sets / "flickr8k/siglip_base.npz").unlink()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(pytest.fail.Exception, match="it began to train"):
        reproduce.main(reproduce.Args(("captions_beam",)))


@pytest.mark.parametrize(
    ("edited", "dirty"),
    [("README.md", False), ("docs/a.md", False), ("benchmarks/results/a", False), ("benchmarks/recipes/a.sh", True)],
)
def test_rewritten_tables_do_not_mark_the_next_run_as_edited(monkeypatch, tmp_path, edited, dirty):
    def git(*words):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.check_output(["git", *author, *words], cwd=tmp_path, text=True).strip()

    path = tmp_path / edited
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("old")
    git("init")
    git("add", ".")
    git("commit", "-m", "Start")
    monkeypatch.setattr(run_config, "_COMMON", tmp_path / "common")
    assert run_config.describe_checkout()["commit"] == git("rev-parse", "HEAD")
    path.write_text("new")
    assert run_config.describe_checkout()["dirty"] is dirty


@pytest.mark.parametrize(("name", "shown"), [("multi30k", "11.000"), ("translation_loo", "22.000")])
def test_a_recipe_reports_its_best_checkpoint_and_a_comparison_its_last_update(tmp_path, name, shown):
    folder = Path(shutil.copytree(publish.RESULTS / name / "seed2", tmp_path / "run"))
    results = json.loads((folder / "results.json").read_text())
    results["after_rl"]["test"]["bleu"] = 11
    results["final"]["test"]["bleu"] = 22
    (folder / "results.json").write_text(json.dumps(results))
    assert f"test bleu {shown}. The stored run had {shown}," in reproduce._beside_stored(name, folder, folder)


def test_a_pattern_chooses_its_experiments_after_their_starts():
    assert reproduce._chosen(("translation_[bc]*",)) == ["multi30k_start", "translation_both", "translation_critic"]
    assert reproduce._chosen(()) == list(EXPERIMENTS)
    with pytest.raises(InputError, match="no such experiment"):
        reproduce._chosen(("multi30k", "french_*"))


def test_a_comparison_shows_the_last_update_and_no_interval_where_rl_lost(monkeypatch, tmp_path):
    monkeypatch.setattr(publish, "RESULTS", Path(shutil.copytree(publish.RESULTS, tmp_path / "results")))
    for path in publish.RESULTS.glob("translation_none/*/results.json"):
        results = json.loads(path.read_text()) | {"best_rl_step": 0}
        results["final"]["test"]["bleu"] = 12.34
        path.write_text(json.dumps(results))
    (row,) = [line for line in publish._table("translation_estimators").splitlines() if "no baseline" in line]
    assert "12.34" in row
    assert "lost on validation" in row


def test_a_comparison_leaves_out_a_seed_that_only_one_row_has(monkeypatch, tmp_path):
    stored = publish._table("question_estimators")
    monkeypatch.setattr(publish, "RESULTS", Path(shutil.copytree(publish.RESULTS, tmp_path / "results")))

    def add_seed(name):
        folder = Path(shutil.copytree(publish.RESULTS / name / "seed1", publish.RESULTS / name / "seed9"))
        config = json.loads((folder / "config.json").read_text())
        config["args"]["seed"] = 9
        (folder / "config.json").write_text(json.dumps(config))

    add_seed("questions_loo")
    assert publish._table("question_estimators") == stored
    add_seed("questions_xie")
    assert "±" in publish._table("question_estimators")


def test_a_comparison_has_minutes_only_if_its_rows_ran_on_the_same_hardware(monkeypatch, tmp_path):
    monkeypatch.setattr(publish, "RESULTS", Path(shutil.copytree(publish.RESULTS, tmp_path / "results")))

    def move(pattern, hardware):
        for path in publish.RESULTS.glob(f"{pattern}/*/config.json"):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"hardware": hardware}))

    move("questions_*", "one machine")
    assert "Minutes of RL" in publish._table("question_estimators")
    move("questions_xie", "another")
    assert "Minutes of RL" not in publish._table("question_estimators")
    assert "the rows ran on different hardware" in publish._table("question_estimators")


def test_rebuilding_the_tables_takes_no_experiments_name():
    with pytest.raises(InputError, match="Leave out the experiments' names"):
        reproduce.main(reproduce.Args(("multi30k",), train=False))


def test_outputs_stay_text_in_the_picture():
    picture = ElementTree.fromstring(before_and_after([("Task", "a <b> & c", "</text><script/>")]))
    texts = [element.text for element in picture.findall("{*}text")]
    assert texts == ["Before RL", "After RL", "Task", "a <b> & c", "</text><script/>"]
