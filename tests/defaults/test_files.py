"""A run replaces no file of the user's, depends only on its own folder, and reads and writes tables as people do."""

import csv
import importlib.metadata
import json
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import a2c_seq2seq as a2c
from common.cli import launch
from examples import grpo

from defaults.test_splits import TINY, predictions, quick_run, write_csv
from helpers import ROOT, assert_same_run, before_update, command_line, read_jsonl, train, write_jsonl
from small_runs import SCRIPTS, tiny_hugging_face, without

small_and_pretrained = pytest.mark.parametrize("name", ["scst", "grpo"])  # `Run` does these alike for every script


def small_run_of(name):
    if name != "grpo":
        return quick_run(name)
    _, flags = quick_run("a2c_seq2seq")
    Path("reward.py").write_text("def length(texts, examples):\n    return [len(set(text)) for text in texts]\n")
    flags = {"data": flags["data"], "model": tiny_hugging_face("llama", "llama"), "reward_fn": "reward.py:length"}
    return grpo, flags | {"run_dir": "run", "max_length": 4, "rl_steps": 4, "eval_every": 1, "lr": 0.05}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def stop_in_rl(script, flags, monkeypatch, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        before_update(patch, "rl", 3, fail)
        train(script, flags)


@small_and_pretrained
def test_a_run_refuses_a_folder_with_a_name_that_it_could_write_and_takes_one_with_a_log(name, refusal):
    script, flags = small_run_of(name)
    for file in ("predictions.txt", "predictions_valid.tsv", "model/model.safetensors", "games.html", "best.pt"):
        Path("run", file).parent.mkdir(parents=True, exist_ok=True)
        Path("run", file).write_text("mine")
        assert f"it holds {file.partition('/')[0]}" in refusal(script, flags)
        assert contents("run") == {Path("run", file): b"mine"}
        shutil.rmtree("run")

    Path("run").mkdir()
    Path("run/log.txt").write_text("mine")
    assert train(script, flags)["rl_updates"] and Path("run/log.txt").read_text() == "mine"


def test_the_base_model_is_not_replaced_by_its_export(refusal):
    script, flags = small_run_of("grpo")
    shutil.copytree(flags["model"], "project/model")
    before = contents("project")
    assert "it holds model" in refusal(script, flags | {"model": "project/model", "run_dir": "project"})
    assert contents("project") == before


@pytest.mark.parametrize("name", SCRIPTS)
def test_predict_replaces_only_what_it_wrote(name, refusal):
    script, flags = quick_run(name)
    train(script, flags, rl_epochs=0)
    inputs = flags.get("features") or str(min(Path(flags["data"]).glob("[tg][ea]*.json*")))
    predict = {"init": "run/best.pt", "predict": inputs, "run_dir": "new"}
    for _ in range(2):
        script.main(script.Args(**predict))

    for file in Path("new").glob("[!.]*"):
        written = file.read_bytes()
        file.write_text("corrected by hand")
        assert f"would replace your {file.name}" in refusal(script, predict)
        assert file.read_text() == "corrected by hand"
        file.write_bytes(written)


def test_predict_does_not_replace_its_input(refusal):
    script, flags = quick_run("a2c_seq2seq")
    train(script, flags, rl_epochs=0)
    script.main(script.Args(init="run/best.pt", predict=f"{flags['data']}/test.jsonl", run_dir="new"))
    before = contents("new")
    message = refusal(script, {"init": "run/best.pt", "predict": "new/predictions.txt", "run_dir": "new"})
    assert "would replace your predictions.txt" in message and contents("new") == before


@pytest.mark.parametrize("name", ["a2c_seq2seq", "discriminator_rl", "grpo"])
@pytest.mark.parametrize("damage", ["prefix", "no head"])
def test_a_model_that_lacks_weights_is_refused_by_their_names(name, damage, refusal):
    script, flags = small_run_of(name)
    model = tiny_hugging_face("llama", "damaged")
    state = load_file(f"{model}/model.safetensors")
    if damage == "prefix":
        state = {f"_orig_mod.{key}": weight for key, weight in state.items()}
    else:
        del state["lm_head.weight"]
    save_file(state, f"{model}/model.safetensors", {"format": "pt"})
    assert re.search(r"--model .*damaged: it lacks .* lm_head\.weight", refusal(script, flags | {"model": model}))


@small_and_pretrained
def test_a_resumed_run_does_not_read_init_again(name, monkeypatch):
    script, flags = small_run_of(name)
    for folder, seed in [("first", 1), ("second", 2)]:
        train(script, flags, run_dir=folder, seed=seed)
    shutil.copy("first/last.pt" if name == "grpo" else "first/xe.pt", "start.pt")
    flags = without(flags, *(flag for flag in flags if flag.endswith("epochs")))
    flags |= {"init": "start.pt", "kl_coef": 0.5, "rl_steps": 4, "eval_every": 1}
    whole = train(script, flags, run_dir="whole")

    stop_in_rl(script, flags, monkeypatch, KeyboardInterrupt())
    shutil.copy("second/last.pt" if name == "grpo" else "second/xe.pt", "start.pt")
    assert train(script, {"run_dir": "run"})["before_rl"] == whole["before_rl"]
    assert_same_run("run", "whole")
    assert not Path("run/init.pt").exists()


def test_a_resumed_run_starts_from_the_model_as_it_was(monkeypatch):
    script, flags = small_run_of("grpo")
    flags |= {"lora_rank": 0, "kl_coef": 0.5}
    whole = train(script, flags, run_dir="whole")
    stop_in_rl(script, flags, monkeypatch, KeyboardInterrupt())
    tiny_hugging_face("llama", "llama")
    assert train(script, flags)["before_rl"] == whole["before_rl"]
    assert_same_run("run", "whole")


@small_and_pretrained
def test_after_running_out_of_memory_it_resumes_with_smaller_micro_batches(name, monkeypatch, capsys):
    script, flags = small_run_of(name)
    stop_in_rl(script, flags | {"eval_every": 1}, monkeypatch, torch.OutOfMemoryError())
    train(script, {"run_dir": "run", "micro_batch_size": 2})
    assert "Resuming after update" in capsys.readouterr().out
    assert json.loads(Path("run/config.json").read_text())["flags"]["micro_batch_size"] == 2


@pytest.mark.parametrize("spelling", ["--lr", "--learning_rate"])
def test_a_resume_with_another_learning_rate_names_it_even_if_that_is_the_default(spelling, monkeypatch, capsys):
    script, flags = quick_run("codraw_teller_rl")
    stop_in_rl(script, flags | {"lr": 0.01}, monkeypatch, KeyboardInterrupt())
    monkeypatch.setattr(sys, "argv", ["script", "--run-dir", "run", spelling, "5e-4"])
    with pytest.raises(SystemExit, match="2"):
        launch(script.main, script.Args)
    assert "that run has --lr 0.01, not 0.0005" in capsys.readouterr().err


IDLE = {
    "scst": {"ppo_epochs": 1, "clip_coef": 0.1, "layers": 3, "warmup_steps": 5, "image_encoder": ("a/b",)},
    "beam_baseline": {"decay_epochs": 1, "top_words_weight": 2},
    "a2c_seq2seq": {"margin": 0.1, "min_lr": 0.001, "languages": ("de", "en"), "lora_rank": 2},
    "discriminator_rl": {"chunk_size": 3, "plateau_patience": 1, "nll_below": -1},
    "codraw_teller_rl": {"baseline_value": 1},
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_flag_that_another_makes_idle_changes_nothing(name, monkeypatch):
    script, flags = quick_run(name)
    train(script, without(flags, "rl_epochs"), run_dir="plain", rl_steps=2)
    monkeypatch.setattr(sys, "argv", ["script", *command_line(flags | IDLE[name] | {"rl_epochs": 0, "rl_steps": 2})])
    launch(script.main, script.Args)
    assert_same_run("run", "plain")


def test_a_prompt_for_a_model_that_takes_none_is_refused(refusal):
    script, flags = quick_run("a2c_seq2seq")
    assert "for a pretrained --model" in refusal(script, flags | {"prompt": "x"})


def test_a_refusal_shows_each_column_and_picks_none(refusal):
    row = {"instruction": "Add 2 and 3.", "context": "", "response": "It is 5.", "category": "open_qa"}
    write_jsonl(Path("dolly.jsonl"), [row, row | {"context": "Sums are easy."}])
    message = refusal(a2c, {"data": "dolly.jsonl"})
    assert "--fields src=COLUMN" in message
    assert "\n  instruction: 'Add 2 and 3.'\n  context: 'Sums are easy.'\n" in message


def test_a_completion_in_messages_is_the_reference():
    def turn(role, text):
        return [{"role": role, "content": text}]

    rows = [{"prompt": turn("user", f"say {n}"), "completion": turn("assistant", str(n))} for n in range(12)]
    write_jsonl(Path("chats.jsonl"), rows)
    train(a2c, TINY, data="chats.jsonl")
    assert all([f"say {ref}" for ref in row["refs"]] == [row["src"]] for row in predictions())


@pytest.fixture
def predict():
    """From the text of a CSV file to the folder of a model's outputs. The model always writes "=ok"."""
    write_csv([(f"a {n}", "=ok") for n in range(20)])
    train(a2c, TINY, xe_epochs=40, xe_lr=0.05)

    def run(text):
        Path("new.csv").write_text(text)
        a2c.main(a2c.Args(init="run/best.pt", predict="new.csv", run_dir="new"))
        return Path("new")

    return run


def test_cells_of_the_table_of_outputs_stay_text(predict):
    folder = predict('id,source\n=1+1,a\n"""x",a\n@b,a\nin "c",a\n')
    with open(folder / "predictions.tsv", newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))
    assert rows == [["'=1+1", "'=ok"], ['"x', "'=ok"], ["'@b", "'=ok"], ['in "c"', "'=ok"]]
    assert [row["id"] for row in read_jsonl(folder / "predictions.jsonl")] == ["=1+1", '"x', "@b", 'in "c"']


def test_an_empty_cell_gets_an_empty_output(predict):
    for text in ('source\na\n\na\n""\n', 'source\r\na\r\n""\r\na\r\n""\r\n\r\n', "source,note\na,1\n,\n\na,3\n,4\n"):
        assert (predict(text) / "predictions.txt").read_text() == "=ok\n\n=ok\n\n"


def test_too_many_columns_are_refused(refusal):
    script, flags = quick_run("a2c_seq2seq")
    columns = ["id", "text", "source", "target", "question", *(f"c{n}" for n in range(50_000))]
    write_csv([columns], columns[::-1], "wide.csv")
    write_jsonl(Path("wide.jsonl"), [dict.fromkeys(columns, "a")] * 2)
    for file in ("wide.csv", "wide.jsonl"):
        assert f"{file}: it has 50,005 columns, and the limit is 1,000" in refusal(script, flags | {"data": file})


@pytest.mark.parametrize("name", ["scst", "a2c_seq2seq"])
def test_too_many_references_are_refused(name, refusal):
    script, flags = quick_run(name)
    write_jsonl(Path("many.jsonl"), [{"id": "odd", "src": "a", "refs": ["b"] * 100_000}] * 2)
    assert "odd: it has over 1,000 references" in refusal(script, flags | {"data": "many.jsonl"})


def test_an_input_with_more_rows_than_the_limit_of_references_still_trains():
    write_csv([("hello", "hi")] * 1500 + [(f"a {n}", "b") for n in range(20)])
    assert train(a2c, TINY)["before_rl"]["test"]["perplexity"] > 1


def test_every_library_that_is_imported_is_declared():
    def names(requirements):
        return {re.match(r"[\w-]+", line)[0].lower() for line in requirements}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = names((ROOT / "requirements.txt").read_text().split())
    extras = names(line for lines in project["optional-dependencies"].values() for line in lines)
    own = {"common", "examples", *sys.stdlib_module_names}
    distributions = importlib.metadata.packages_distributions()

    for path in [*ROOT.glob("*.py"), *ROOT.glob("common/**/*.py"), *ROOT.glob("examples/*.py")]:
        imported = set(re.findall(r"^(?:from|import) (\w+)[\w.]*(?: import|$| as)", path.read_text(), re.M))
        optional = set(re.findall(r'require\("(\w+)', path.read_text()))
        assert {distributions[module][0].lower() for module in imported - own} <= required, path
        assert {distributions[module][0].lower() for module in optional} <= extras, path
    assert "sentencepiece" in extras  # for Marian's and M2M100's tokenisers
