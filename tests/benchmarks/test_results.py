"""The docs' tables are the stored scores, and `benchmarks.reproduce` makes both."""

import importlib
import json
import re
import shlex
import shutil
import sys
from dataclasses import fields, replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import publish, reproduce
from benchmarks.experiments import EXPERIMENTS, Arm, Experiment
from common.cli import flag, launch
from common.errors import InputError

from helpers import ROOT, command_line, read_jsonl, same, weights
from small_runs import small_run, without

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_pages_tables_are_the_stored_scores(path):
    page = path.read_text()
    assert publish.with_fresh_tables(page) == page, "Run: python -m benchmarks.reproduce --no-train"


def test_every_table_stands_once():
    names = [name for path in PAGES for name in re.findall(r"<!-- table: (\w+) -->", path.read_text())]
    assert sorted(names) == sorted([*EXPERIMENTS, "headlines"])


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_stored_scores_are_of_the_experiment_as_it_stands(name):
    experiment = EXPERIMENTS[name]
    for stored in publish.stored_seeds(name).values():
        assert list(stored["rows"]) == list(experiment.rows)
        for label, (arm, _) in experiment.rows.items():
            assert tuple(stored["rows"][label].get("validation", ())) == arm.rates


def test_every_arms_flags_are_its_scripts_own():
    arms = {arm for experiment in EXPERIMENTS.values() for arm, _ in experiment.rows.values()}
    for arm in arms | {arm.start for arm in arms if arm.start}:
        _, program, *flags = reproduce.command_of(arm)
        if program.endswith(".sh"):
            program = re.search(r"(\w+\.py)\" ", Path(program).read_text())[1]
        script = importlib.import_module(Path(program).stem.replace("grpo", "examples.grpo"))
        known = {flag(field.name) for field in fields(script.Args)}
        given = {word.replace("--no-", "--") for word in [*flags, arm.rate_flag] if word.startswith("--")}
        assert given <= known, arm.name


@pytest.fixture
def checkout(monkeypatch, tmp_path):
    """Copies of the pages and the stored results, which the tools then read and write."""
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "docs", "docs")
    shutil.copytree(publish.RESULTS, "results")
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    for module in (publish, reproduce):
        monkeypatch.setattr(module, "RESULTS", tmp_path / "results")


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.usefixtures("checkout")
def test_a_changed_score_changes_the_readme():
    seeds = read("results/multi30k.json")
    for stored in seeds.values():
        stored["rows"]["RL"]["test"]["bleu"] = 98.76
        stored["rows"]["More supervised updates"]["test"]["bleu"] = 87.65
    Path("results/multi30k.json").write_text(json.dumps(seeds))
    reproduce.main(reproduce.Args(train=False))
    assert re.search(r"87\.65[^|]*, more supervised updates \| 98\.76", Path("README.md").read_text())


COLUMNS = {"sentence_bleu": ("BLEU", 2)}


@pytest.fixture
def command(monkeypatch, checkout):
    """The command of a small run, which `reproduce` then runs in this process. docs/tiny.md awaits its table."""
    script, flags = small_run("a2c_seq2seq")
    Path("docs/tiny.md").write_text("<!-- table: tiny -->\n<!-- end -->")

    def in_this_process(command):
        monkeypatch.setattr(sys, "argv", command[1:])
        launch(script.main, script.Args)

    monkeypatch.setattr(reproduce, "_call", in_this_process)
    return f"$root/a2c_seq2seq.py {shlex.join(command_line(without(flags, 'run_dir')))}"


def test_a_method_with_a_start_of_its_own_is_compared_with_that(monkeypatch, command):
    arms = {
        f"{epochs} epochs": Arm(f"tiny/{epochs}", f"{command} --xe-epochs {epochs} --rl-epochs 8 --lr 0.03")
        for epochs in (1, 8)
    }
    own = {"Supervised": "before_rl"}
    monkeypatch.setitem(EXPERIMENTS, "tiny", Experiment("Tiny", COLUMNS, ("sentence_bleu",), {}, arms, own))
    reproduce.main(reproduce.Args(("tiny",)))
    starts = set()
    for label, arm in arms.items():
        results = read(f"runs/reproduce/{arm.name}/seed1/results.json")
        before, after = (results[stage]["test"]["sentence_bleu"] for stage in ("before_rl", "after_rl"))
        assert f"| {label} | {before:.2f} | {after:.2f} | {after - before:+.2f} (" in Path("docs/tiny.md").read_text()
        starts.add(before)
    assert len(starts) == 2


def test_an_experiment_from_its_start_to_its_table(monkeypatch, command):
    start = Arm("tiny/start", f"{command} --xe-epochs 4 --rl-steps 0")
    rl = Arm("tiny/rl", f"{command} --xe-epochs 0 --rl-epochs 8 --baseline loo", start, rates=("1e-30", "0.03"))
    controls = {"Supervised": (start, "before_rl"), "Beam": (start, "control")}
    tiny = Experiment("Tiny", COLUMNS, ("sentence_bleu",), controls, {"RL": rl}, reader_against="Beam")
    monkeypatch.setitem(EXPERIMENTS, "tiny", tiny)
    reproduce.main(reproduce.Args(("tiny",)))
    folder = Path("runs/reproduce/tiny/rl/seed1_lr0.03")
    assert same(weights(folder / "xe.pt"), weights("runs/reproduce/tiny/start/seed1/xe.pt"))

    # The rate that learns is shown, with its lead over the better of the two controls.
    results = read(folder / "results.json")
    after, *others = (results[stage]["test"]["sentence_bleu"] for stage in ("after_rl", "before_rl", "control"))
    assert others[0] != others[1]
    assert f"| RL | 0.03 (1e-30) | {after:.2f} | {after - max(others):+.2f} (" in Path("docs/tiny.md").read_text()

    # The same command counts a reader's verdicts. Another seed leaves the first as it is.
    pairs = read_jsonl(folder / "pairs.jsonl")
    (folder / "verdicts.txt").write_text("".join(f"{pair['pair']} tie\n" for pair in pairs))
    reproduce.main(reproduce.Args(("tiny",)))
    first = read("results/tiny.json")["1"]
    assert f"0 : 0 : {len(pairs)}" in Path("docs/tiny.md").read_text()
    monkeypatch.setitem(EXPERIMENTS, "tiny", replace(tiny, methods={"RL": replace(rl, rates=("0.03",))}))
    reproduce.main(reproduce.Args(("tiny",), seeds=(2,)))
    assert read("results/tiny.json")["1"] == first != read("results/tiny.json")["2"]


def test_a_recipe_runs_with_this_python_and_its_failure_stops_the_command(capfd):
    Path("recipe.sh").write_text('exec python -c "import sys; print(sys.prefix, *sys.argv[1:]); sys.exit(3)" "$@"')
    with pytest.raises(SystemExit, match="3"):
        reproduce.Trainer(seed=2, bf16=True).run(Arm("a", "recipe.sh --flag"), "1e-3")
    flags = "--flag --seed=2 --bf16=True --lr=1e-3 --run-dir=runs/reproduce/a/seed2_lr1e-3"
    assert capfd.readouterr().out == f"{sys.prefix} {flags}\n"


@pytest.mark.parametrize("missing", ["codraw", "flickr8k/siglip_base.npz"])
def test_missing_data_is_refused_before_any_training(monkeypatch, tmp_path, missing):
    monkeypatch.setenv("SEQRL_DATA", str(tmp_path))
    monkeypatch.setattr(reproduce, "_call", lambda *_: pytest.fail("it began to train"))
    needed = {"flickr8k/siglip_base.npz", "flickr8k/dinov2_small.npz", "flickr8k/images"}
    for name in needed.union(["multi30k_de_en", "staqc_sql", "squad", "codraw"]) - {missing}:
        Path(name).mkdir(parents=True, exist_ok=True)
    with pytest.raises(InputError, match=f"{missing}, which is missing. Set SEQRL_DATA"):
        reproduce.main(reproduce.Args())


def test_an_unknown_experiment_is_refused():
    with pytest.raises(InputError, match="no such experiment"):
        reproduce.main(reproduce.Args(("paper_xie",)))


def test_outputs_stay_text_in_the_picture():
    picture = ElementTree.fromstring(publish.before_and_after([["Task", "a <b> & c", "</text><script/>"]]))
    texts = [element.text for element in picture.findall("{*}text") if element.text]
    assert texts == ["Before RL", "After RL", "Task", "a <b> & c", "</text><script/>"]
