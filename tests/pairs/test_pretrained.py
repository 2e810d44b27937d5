"""What a pretrained actor of a2c_seq2seq.py is given to read."""

import shutil
from pathlib import Path

import pytest

import a2c_seq2seq as a2c
from common import load
from common.checkpoint import Checkpoint
from common.data.choose_subwords import choose_subwords
from common.errors import InputError
from common.pairs.data import load_pairs

from helpers import stop_before, terminate, train, write_jsonl
from small_runs import main_locals
from tiny_models import CHAT_TEMPLATE, tiny_hugging_face

NO_TRAINING = {"xe_epochs": 0, "rl_epochs": 0, "control_beam_size": 0}


def flags_for(kind, row):
    Path("data").mkdir()
    for split in ("train", "valid", "test"):
        write_jsonl(Path(f"data/{split}.jsonl"), [row] * 2)
    flags = {"data": "data", "run_dir": "run", "cuda": False, "max_length": 4, "critic_width": 4, "embed_width": 4}
    return flags | ({"model": tiny_hugging_face(kind, kind)} if kind else {"width": 4})


def first_input(flags, **changes):
    return main_locals(a2c, flags | changes).data.train.first_input()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", None])
def test_a_long_article_keeps_its_start(kind):
    article = "the ferry stops in may " + "and many smaller changes follow " * 20 + "goodbye"
    text = first_input(flags_for(kind, {"article": article, "highlights": "the ferry stops"}), max_source_length=30)
    assert "the ferry stops in may" in text and "goodbye" not in text


@pytest.mark.parametrize("system", ["system", "system_prompt"])
def test_a_chat_template_gets_the_columns_system_and_history(system):
    row = {"instruction": "and now?", "output": "b", system: "be brief", "history": [["hello", "hi"]]}
    turns = ["system:be brief", "user:hello", "assistant:hi", "user:and now?"]
    assert (
        first_input(flags_for("llama", row)) == "".join(f"<turn>{turn}</turn>" for turn in turns) + "<turn>assistant:"
    )


@pytest.mark.parametrize("kind", ["t5", None])
def test_other_models_need_to_be_told_what_to_do_with_them(kind):
    flags = flags_for(kind, {"instruction": "and now", "output": "b", "system": "be brief"})
    with pytest.raises(InputError, match='column "system" would not reach this model'):
        first_input(flags)
    text = first_input(flags, fields=("src=system", "src=instruction"))
    assert text.startswith("be brief") and "and now" in text


def resumed_as_released(flags):
    """The data of a run that is resumed from a checkpoint which does not say how its rows were read."""
    train(a2c, flags | NO_TRAINING)
    last = Checkpoint.load(Path("run/best.pt"))
    del last.model["pretrained"]["reader"]
    last.is_resumed = True
    subwords = choose_subwords(None, last)
    usual = {"eval_files": (), "fields": (), "tokenized": "auto", "min_count": 1, "eval_limit": None, "device": "cpu"}
    return load_pairs("data", subwords, max_source_length=9, max_length=4, start=last, **usual)


@pytest.mark.parametrize("column", [{"system": "be brief"}, {"tools": [{"name": "add"}]}])
def test_a_released_run_that_dropped_a_column_is_told_why_it_cannot_be_resumed(column):
    with pytest.raises(InputError, match=f'dropped the column "{next(iter(column))}"'):
        resumed_as_released(flags_for("llama", {"prompt": "a", "output": "b"} | column))


def test_a_released_run_goes_on_with_the_end_of_a_long_text():
    data = resumed_as_released(flags_for("gpt2", {"prompt": "hello " + "a " * 20 + "goodbye", "output": "b"}))
    assert data.train.first_input().endswith("a goodbye")


def test_with_a_checkpoint_template_options_take_effect_and_another_prompt_is_refused(monkeypatch, refusal):
    flags = flags_for("llama", {"src": "a", "refs": ["b"]})
    Path("llama/chat_template.jinja").write_text("{% if loud %}AB{% endif %}" + CHAT_TEMPLATE)
    train(a2c, flags | NO_TRAINING, prompt="say {src}")
    again = {"init": "run/best.pt", "run_dir": "again", "cuda": False}
    plain = first_input(again, data="data")
    assert "user:say a" in plain
    assert first_input(again, data="data", template_options=("loud=True",)) == f"AB{plain}"

    read = []
    monkeypatch.setattr("common.pairs.predict.decode", lambda _, split, *rest: read.append(split.first_input()) or "x")
    Path("new.txt").write_text("a\n")
    a2c.main(a2c.Args(**again, predict="new.txt", template_options=("loud=True",)))
    assert read == [f"AB{plain}"]
    assert "the model of --init has say {src}" in refusal(a2c, again | {"predict": "new.txt", "prompt": "ask {src}"})


@pytest.mark.parametrize("given", [{"prompt": "say {src}"}, {"template_options": ("loud=True",)}], ids=str)
def test_the_small_actor_refuses_both(given, refusal):
    flags = flags_for(None, {"src": "a", "refs": ["b"]})
    train(a2c, flags | NO_TRAINING)
    for rest in (flags, {"init": "run/best.pt", "predict": "data/test.jsonl"}):
        assert "for a pretrained --model" in refusal(a2c, rest | given | {"run_dir": "other"})


def test_the_closing_warning_does_not_advise_the_model_that_was_given():
    results = train(a2c, flags_for("llama", {"src": "a", "refs": ["the blue car"]}) | NO_TRAINING)
    [warning] = [text for text in results["warnings"] if "no better than a constant" in text]
    assert "--model" not in warning


def test_only_the_base_of_lora_may_move(refusal):
    flags = flags_for("llama", {"src": "a", "refs": ["b"]}) | {"xe_epochs": 0, "rl_steps": 2, "control_beam_size": 0}
    stop_before(a2c, flags | {"run_dir": "full"}, "rl", 1, terminate)
    stop_before(a2c, flags | {"lora_rank": 2}, "rl", 1, terminate)
    shutil.move("llama", "moved")
    assert "began with another model" in refusal(a2c, {"run_dir": "full", "model": "moved"})
    assert train(a2c, {"run_dir": "run", "model": "moved"})["rl_updates"] == 2
    shutil.move("moved", "again")
    texts = load("run/best.pt", "cpu", model="again").generate(["a"])
    assert [" ".join(text.split()) for text in texts] == Path("run/predictions.txt").read_text().splitlines()[:1]
