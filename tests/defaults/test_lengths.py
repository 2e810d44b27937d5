"""Only a model's own limit, or the user's, cuts a text. A checkpoint decodes the same way wherever it is used."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import a2c_seq2seq as a2c
from common import load
from common.cli import launch
from common.pairs.splits import Split
from examples import grpo

from defaults.test_splits import TINY, predictions, quick_run, write_csv
from helpers import read_jsonl, train, write_jsonl
from small_runs import SCRIPTS, tiny_hugging_face, without


def texts(folder):
    return [row["text"] for row in predictions(folder)]


@pytest.mark.parametrize("kind", ["bart", "gpt2"])
def test_a_pretrained_model_reads_an_input_longer_than_any_in_training_as_its_export_does(kind):
    write_csv([("ab" + letter, letter * 3) for letter in "abcdefghijklmnop"])
    train(a2c, TINY, model=tiny_hugging_face(kind, kind), xe_lr=1e-6, max_length=8)
    inputs = [f"{'ab ' * 50}{letter * 20}" for letter in "xyz"]
    ours = load("run/best.pt", "cpu")
    examples = [{"id": n, "src": text} for n, text in enumerate(inputs)]
    split = Split("new", examples, ours.source, ours.target, ours.subwords, ours.device, has_refs=False)
    assert min(map(len, split.prompts)) >= 170

    auto = transformers.AutoModelForCausalLM if kind == "gpt2" else transformers.AutoModelForSeq2SeqLM
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    ids = tokenizer(inputs, return_tensors="pt").input_ids
    written = auto.from_pretrained("run/model").generate(ids)[:, ids.shape[1] if kind == "gpt2" else 0 :]
    expected = tokenizer.batch_decode(written, skip_special_tokens=True)
    assert [text.split() for text in ours.generate(inputs)] == [text.split() for text in expected]


def test_the_small_model_reads_an_input_longer_than_any_in_training(capsys):
    write_csv([(f"a {n}", "b") for n in range(20)])
    train(a2c, TINY)
    load("run/best.pt", "cpu").generate(["a " * 100])
    printed = capsys.readouterr().out.partition("new inputs")[2]
    assert printed and "cut" not in printed


def test_the_small_models_limits_are_not_a_pretrained_ones_and_much_cutting_is_a_warning():
    write_csv([(f"{'a ' * 150}{'b' * n}", "c " * 60) for n in range(12)], ("article", "highlights"))

    def cuts(folder, **flags):
        warnings = train(a2c, TINY, run_dir=folder, xe_epochs=0, **flags)["warnings"]
        return [warning for warning in warnings if " train " in warning]

    small = ["8 of the 8 train inputs are cut to 120 tokens", "8 of the 8 train references are cut to 50 tokens"]
    model = tiny_hugging_face("bart", "bart")
    assert cuts("small") == small
    assert cuts("pretrained", model=model) == []
    assert cuts("limited", model=model, max_length=50) == small[1:]


def test_a_pretrained_model_learns_long_questions_whole():
    script, flags = quick_run("discriminator_rl")
    results = train(script, without(flags, "max_length"), model=tiny_hugging_face("bart", "bart"), rl_epochs=0)
    longest = max(len(row["question"]) for row in read_jsonl(Path(flags["data"], "train.jsonl")))
    assert json.loads(Path("run/config.json").read_text())["args"]["max_length"] > longest > 30
    assert not any("cut" in warning for warning in results["warnings"])


def test_grpo_reads_prompts_as_long_as_the_model_can():
    model = tiny_hugging_face("llama", "llama")
    config = transformers.AutoConfig.from_pretrained(model, max_position_embeddings=2048)
    config.save_pretrained(model)
    write_jsonl(Path("prompts.jsonl"), [{"prompt": "a" * (1100 + n)} for n in range(6)])
    flags = {"data": "prompts.jsonl", "model": model, "run_dir": "run", "rl_steps": 0, "max_length": 2}
    warnings = train(grpo, flags, reward_fn=lambda texts, _: [0] * len(texts))["warnings"]
    assert [warning for warning in warnings if "--max-length 2" not in warning] == []


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_script_warns_when_its_limit_cuts_many_targets(name):
    script, flags = quick_run(name)
    warnings = train(script, flags, max_length=3, rl_epochs=0)["warnings"]
    assert any(warning.endswith("are cut to 3 tokens") for warning in warnings)


@pytest.mark.parametrize("name", SCRIPTS)
def test_init_and_predict_decode_as_the_run_did_unless_a_flag_says_otherwise(name, monkeypatch):
    script, flags = quick_run(name)
    decoding = {"max_length": 3, "eval_beam_size": 3}
    if name == "a2c_seq2seq":
        decoding["mask_repeats"] = True
    if name == "codraw_teller_rl":
        decoding = {"max_length": 12, "message_length": 3, "max_messages": 2}
    first = train(script, flags | decoding, run_dir="first", rl_epochs=0)

    data = {key: flags[key] for key in ("data", "features") if key in flags} | {"init": "first/best.pt", "rl_epochs": 0}
    assert train(script, data, run_dir="again")["after_rl"] == first["after_rl"]
    assert torch.load("again/best.pt")["model"]["settings"].items() >= decoding.items()
    usual = {"message_length": 50} if name == "codraw_teller_rl" else {"eval_beam_size": 1, "max_length": 20}
    assert train(script, data | usual, run_dir="other")["after_rl"] != first["after_rl"]

    inputs = flags.get("features") or str(min(Path(flags["data"]).glob("[tg][ea]*.json*")))
    script.main(script.Args(init="first/best.pt", predict=inputs, run_dir="new"))
    predicted = {row["id"]: row["text"] for row in predictions("new")}
    assert [predicted[row["id"]] for row in predictions("first")] == texts("first")


def test_a_switch_of_init_can_be_turned_off(monkeypatch):
    script, flags = quick_run("a2c_seq2seq")
    train(script, flags, mask_repeats=True, rl_epochs=0)
    words = f"--data {flags['data']} --init run/best.pt --rl-epochs 0 --no-mask-repeats --run-dir off"
    monkeypatch.setattr("sys.argv", ["script", *words.split()])
    launch(script.main, script.Args)
    assert torch.load("off/best.pt")["model"]["settings"]["mask_repeats"] is False
