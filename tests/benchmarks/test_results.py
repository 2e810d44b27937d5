"""The docs' tables are the stored scores, and `benchmarks.reproduce` makes both."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import publish, reproduce
from common.errors import InputError

from helpers import ROOT, command_line
from small_runs import small_run, without

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_pages_tables_are_the_stored_scores(path):
    page = path.read_text()
    assert publish.with_fresh_tables(page) == page, "Run: python -m benchmarks.reproduce --no-train"


def test_every_table_stands_once():
    names = [name for path in PAGES for name in re.findall(r"<!-- table: (\w+) -->", path.read_text())]
    assert sorted(names) == sorted([*publish.TASKS, "headlines", "preferences"])


@pytest.fixture
def checkout(monkeypatch, tmp_path):
    """Copies of the pages and the stored results, which the tools then read and write."""
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "docs", "docs")
    shutil.copytree(publish.RESULTS, "results")
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    for module in (publish, reproduce):
        monkeypatch.setattr(module, "RESULTS", tmp_path / "results")


def stored():
    return json.loads(Path("results/scores.json").read_text())


@pytest.mark.usefixtures("checkout")
def test_a_changed_score_changes_the_readme():
    scores = stored()
    for run in scores["multi30k"].values():
        run["test"]["after_rl"]["bleu"] = 98.76
    Path("results/scores.json").write_text(json.dumps(scores))
    reproduce.main(reproduce.Args(train=False))
    assert "98.76 ± 0.00" in Path("README.md").read_text()


@pytest.mark.usefixtures("checkout")
def test_it_runs_a_recipe_and_replaces_only_that_seed(monkeypatch):
    _, flags = small_run("a2c_seq2seq")
    words = " ".join(command_line(without(flags, "run_dir") | {"xe_epochs": 0, "rl_epochs": 8, "lr": 0.03}))
    Path("multi30k.sh").write_text(f'exec python "{ROOT}/a2c_seq2seq.py" {words} "$@"')
    monkeypatch.setattr(reproduce, "RECIPES", Path.cwd())
    expected = stored()
    reproduce.main(reproduce.Args(("multi30k",), seeds=(1,), bf16=True))

    ours = expected["multi30k"]["1"] = stored()["multi30k"]["1"]
    assert stored() == expected
    results = json.loads(Path("runs/reproduce/multi30k/seed1/results.json").read_text())
    assert ours["test"]["after_rl"] == results["after_rl"]["test"]
    gain = results["after_rl"]["test"]["bleu"] - results["control"]["test"]["bleu"]
    assert ours["gains"]["bleu"][0] == pytest.approx(gain)
    assert ours["precision"] == ["bfloat16"]
    assert json.loads(Path("results/multi30k/curves.json").read_text())["1"][-1]["global_step"] == 32
    assert f"| Gain, seed 1 | {gain:+.2f} (" in Path("docs/a2c_seq2seq.md").read_text()
    assert "Multi30k translation" not in Path("docs/results.md").read_text()  # the verdicts were on other outputs


@pytest.mark.parametrize("missing", ["codraw", "flickr8k/siglip_base.npz"])
def test_missing_data_is_refused_before_any_training(monkeypatch, tmp_path, missing):
    monkeypatch.setenv("SEQRL_DATA", str(tmp_path))
    monkeypatch.setattr(reproduce, "_run", lambda *_: pytest.fail("it began to train"))
    for name in {"flickr8k", "flickr8k/siglip_base.npz", "multi30k_de_en", "staqc_sql", "squad", "codraw"} - {missing}:
        Path(name).mkdir(parents=True, exist_ok=True)
    with pytest.raises(InputError, match=f"{missing}, which is missing. Set SEQRL_DATA"):
        reproduce.main(reproduce.Args())


def test_only_the_five_recipes_are_reproduced():
    with pytest.raises(InputError, match="no such recipe"):
        reproduce.main(reproduce.Args(("paper_xie",)))


def test_outputs_stay_text_in_the_picture():
    picture = ElementTree.fromstring(publish.before_and_after([["Task", "a <b> & c", "</text><script/>"]]))
    texts = [element.text for element in picture.findall("{*}text") if element.text]
    assert texts == ["Before RL", "After RL", "Task", "a <b> & c", "</text><script/>"]
