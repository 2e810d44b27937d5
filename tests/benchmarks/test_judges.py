"""The outside judges, and the blind comparison."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import judge, preference, table
from benchmarks.run_groups import Record
from common.codraw.scenes import describe_scene
from common.codraw.toy import toy_games
from common.errors import InputError

from helpers import read_jsonl, write_jsonl
from small_runs import as_codraw
from tiny_models import tiny_hugging_face


def made_up_run(before, after, examples, data=None):
    Path("run").mkdir()
    config = {"script": "s", "data_fingerprint": "f", "args": {"exp_name": "s", "seed": 1, "data": data}}
    Path("run/config.json").write_text(json.dumps(config))
    stage = {"test": {"m": 0.0, "copy_rate": 0.5, "length": 1, "vocabulary": 1}}
    stage["test"] |= {"repetition": 0, "distinct": 1, "dangling": 0}
    Path("run/results.json").write_text(json.dumps({"metric": "m", "before_rl": stage, "after_rl": stage}))
    for name, texts in {"before_rl": before, "predictions": after}.items():
        rows = [
            {"id": n, "text": text} | example for n, (text, example) in enumerate(zip(texts, examples, strict=True))
        ]
        write_jsonl(Path(f"run/{name}.jsonl"), rows)


def judged(score, **flags):
    judge.main(judge.Args(("run",), **flags))
    return {stage: found["scores"][score] for stage, found in json.loads(Path("run/judged.json").read_text()).items()}


def test_the_outside_perplexity_is_that_of_the_models_own_loss(tmp_path):
    folder = tiny_hugging_face("gpt2", tmp_path / "model")
    texts = ["a cat", "the long dog ran"]
    made_up_run(["x", "y"], texts, [{"src": "", "refs": ["z"]}] * 2)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    nll = 0
    for text in texts:
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(text).input_ids]])
        nll += model(ids, labels=ids).loss.item() * len(text)
    assert judged("outside_perplexity", model=folder)["after_rl"] == pytest.approx(math.exp(nll / 21), rel=1e-4)


@pytest.mark.usefixtures("real_data")
def test_specific_captions_find_their_photos_and_the_table_shows_it(capsys):
    refs = [
        ["a dog runs", "a puppy on the grass"],
        ["a man cycles", "a person on a bike"],
        ["a chef", "a cook at a stove"],
    ]
    rows = [{"id": n, "refs": texts, "split": "test"} for n, texts in enumerate(refs)]
    rows += [{"id": n, "refs": ["x"], "split": split} for n, split in ((3, "train"), (4, "valid"))]
    write_jsonl(Path("captions.jsonl"), rows)
    made_up_run(["a dog"] * 3, ["a dog", "a cyclist", "cooking"], [{"cider_d": 0}] * 3, data="captions.jsonl")
    assert judged("outside_finds_photo") == pytest.approx({"before_rl": 1 / 3, "after_rl": 1, "people": 1})

    table.main(table.Args(("RL=run",), columns=("outside_finds_photo",), before=True, against="Before RL"))
    assert "| RL | 1 | 1.00 | +0.67 (" in capsys.readouterr().out


@pytest.mark.usefixtures("real_data")
def test_the_outside_f1_stands_beside_people_and_a_cloze():
    example = {"context": "Eiffel built the tower in Paris in 1889.", "answer": "1889"}
    example["question"] = "When was the tower built?"
    made_up_run(["In which city is the tower?"], ["In what year was it built?"], [example])
    f1 = judged("outside_f1", model="google/flan-t5-small")
    assert list(f1) == ["before_rl", "after_rl", "people", "cloze"]
    assert [f1["before_rl"], f1["after_rl"], f1["people"]] == [0, 100, 100]


def test_the_copy_rates_of_people_and_of_a_cloze():
    context = "Eiffel built the tower in Paris in 1889."
    asked = {"1889": "When was the tower built?", "Paris": "In which city is the tower?"}
    examples = [{"context": context, "answer": answer, "question": question} for answer, question in asked.items()]
    made_up_run(["a", "b"], ["c", "d"], examples)
    judged("outside_f1", model=tiny_hugging_face("t5", "model"), every=2)
    found = json.loads(Path("run/judged.json").read_text())
    assert [found[stage]["scores"]["copy_rate"] for stage in ("people", "cloze")] == pytest.approx([6 / 13, 7 / 9])
    assert len(found["after_rl"]["examples"]["outside_f1"]) == 1


@pytest.mark.parametrize(
    ("answer", "truth", "f1"),
    [("The Eiffel tower.", "eiffel Tower", 100), ("in May 1889", "1889", 50), ("x x y", "x z", 40), ("", "Paris", 0)],
)
def test_f1_is_squads(answer, truth, f1):
    assert judge.squad_f1(answer, truth) == pytest.approx(f1)


def test_pairs_are_blind_and_verdicts_find_their_stage(capsys):
    before = [f"old {n}" for n in range(40)]
    after = [f"new {n}" for n in range(30)] + before[30:]
    made_up_run(before, after, [{"src": f"input {n}"} for n in range(40)])
    preference.main(preference.Args("run", pairs=20))
    pairs = read_jsonl(Path("run/pairs.jsonl"))
    assert all(pair.keys() == {"pair", "input", "A", "B"} and pair["A"] != pair["B"] for pair in pairs)
    assert all(pair["input"].split()[1] == pair["A"].split()[1] == pair["B"].split()[1] for pair in pairs)
    assert 5 <= sum(pair["A"].startswith("new") for pair in pairs) <= 15

    verdicts = [f"{pair['pair']} {'A' if pair['A'].startswith('new') else 'b'}" for pair in pairs[1:]]
    Path("verdicts.txt").write_text("\n".join(verdicts))
    with pytest.raises(InputError, match="one verdict for each"):
        preference.main(preference.Args("run", pairs=20, verdicts="verdicts.txt"))
    Path("verdicts.txt").write_text("\n".join([*verdicts, "1 tie"]))
    preference.main(preference.Args("run", pairs=20, verdicts="verdicts.txt"))
    printed = capsys.readouterr().out
    assert "changed 75%" in printed
    assert "after RL: 19, before_rl: 0, neither: 1" in printed


def test_the_other_side_can_be_a_control_of_another_run():
    made_up_run(["a", "b"], ["c", "d"], [{"src": "x"}] * 2)
    shutil.copytree("run", "start")
    Record("start").add_judged({"template": {"examples": {"id": [0, 1], "text": ["c", "e"]}}})
    preference.main(preference.Args("run", against="start:template"))
    (pair,) = read_jsonl(Path("run/pairs.jsonl"))
    assert {pair["A"], pair["B"]} == {"d", "e"}

    Record("start").add_judged({"template": {"examples": {"id": [1, 0]}}})
    with pytest.raises(InputError, match="other test examples"):
        preference.main(preference.Args("run", against="start:template"))


@pytest.mark.parametrize(("wins", "losses", "p"), [(9, 1, 22 / 1024), (0, 5, 2 / 32), (4, 4, 1), (0, 0, 1)])
def test_the_sign_test(wins, losses, p):
    assert preference.sign_test(wins, losses) == pytest.approx(p)


def test_a_codraw_reader_sees_the_scenes_pieces():
    game = toy_games()["test"][0]
    Path("data").mkdir()
    Path("data/CoDraw_1_0.json").write_text(json.dumps({"data": {"test_1": as_codraw(game)}}))
    Path("data/sample.json").write_text("{}")
    made_up_run(["a"], ["b"], [{"id": "test_1", "canvas": ""}], data="data")
    preference.main(preference.Args("run"))
    assert read_jsonl(Path("run/pairs.jsonl"))[0]["input"] == describe_scene(game["target"])
