"""--reward-fn, in the four scripts that write text."""

import json
import sys
from pathlib import Path

import pytest
import torch

from common.errors import InputError
from common.own_reward import OwnReward

from helpers import assert_same_run, before_update, metrics, read_jsonl, train
from small_runs import DISCRIMINATORS, TEXT_SCRIPTS, small_run, without

every_script = pytest.mark.parametrize("name", TEXT_SCRIPTS)


def rewarded_run(name, expression):
    script, flags = small_run(name)
    Path("mine.py").write_text(f"def reward(texts, examples):\n    return {expression}\n")
    return script, without(flags, *DISCRIMINATORS) | {"reward_fn": "mine.py:reward"}


@every_script
def test_a_length_reward_changes_the_length_and_picks_the_best_checkpoint(name):
    script, flags = rewarded_run(
        name, "[-abs(len(t.split()) - 2) + (e['own'][0] == 'valid') for t, e in zip(texts, examples)]"
    )
    results = train(script, flags, xe_epochs=5, rl_epochs=8, lr=0.03, **{"nll_weight": 0} if "disc" in name else {})
    before, after = (results[stage]["valid"] for stage in ("before_rl", "after_rl"))
    assert (
        results["metric"] == "reward"
        and after["length"] < before["length"] - 1
        and after["reward"] > before["reward"] + 1
    )
    assert after["reward"] == max(
        before["reward"], *(r["valid/reward"] for r in metrics("run") if r["phase"] == "rl" and "samples" in r)
    )
    assert all(row["reward"] == -abs(len(row["text"].split()) - 2) for row in read_jsonl(Path("run/predictions.jsonl")))
    assert torch.load("run/xe.pt")["progress"]["global_step"] > 0  # though the untrained model may have more reward


@every_script
def test_each_text_comes_with_its_own_example(name, monkeypatch):
    script, flags = rewarded_run(name, "[e.pop('own')[1] if 'own' in e else None for e in map(dict, examples)]")
    seen, call = [], OwnReward._scores
    monkeypatch.setattr(OwnReward, "_scores", lambda *a: seen.append(call(*a)) or dict(seen[-1]))
    batches = []
    before_update(
        monkeypatch,
        script,
        "rl",
        4,
        lambda *a: batches.append((len(seen), *(x for x in a if type(x).__name__ == "Batch"))),
    )
    train(script, flags)
    ((position, batch),) = batches
    index = [item.example["own"][1] for item in batch.items] if "disc" in name else getattr(batch, "images", None)
    rewards = torch.tensor(seen[position]["reward"]).view(flags["batch_size"], -1)
    assert (rewards == torch.as_tensor(batch.index if index is None else index)[:, None]).all()


@every_script
def test_a_constant_reward_brings_one_warning(name, capsys):
    script, flags = rewarded_run(name, "[0.1] * len(texts)")
    train(script, flags, rl_epochs=5)
    assert capsys.readouterr().out.count("advantages of zero") == 1
    script, flags = rewarded_run(name, "[n % 3 for n in range(len(texts))]")
    train(script, flags, rl_epochs=4, run_dir="varied")
    assert "advantages of zero" not in capsys.readouterr().out


@pytest.mark.parametrize("where", ["xe", "rl"])
def test_a_resume_is_exact_and_refuses_another_reward(where, monkeypatch):
    script, flags = rewarded_run("a2c_seq2seq", "list(map(len, texts))")
    train(script, flags, run_dir="whole", eval_every=2)
    before_update(monkeypatch, script, where, 3, lambda *_: sys.exit(9))
    with pytest.raises(SystemExit):
        train(script, flags, eval_every=2)
    source = Path("mine.py").read_text()
    if where == "rl":
        Path("mine.py").write_text(source.replace("len", "hash"))
        with pytest.raises(InputError, match=r"--reward-fn has changed.*--init run/best.pt"):
            train(script, flags, eval_every=2)
    Path("mine.py").write_text(source)
    train(script, flags, eval_every=2)
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("[1.0]", "1 values for 6 texts"), ("1.0", "a float for 6"), ("[float('nan')] * 6", "nan for the text"),
        ("[1e300] * 6", "finite number"), ("[None] * 6", "None for the text"), ("[[1]] * 6", r"\[1\] for"),
    ],
)  # fmt: skip
def test_a_bad_result_is_refused_before_any_training(expression, message):
    script, flags = rewarded_run("scst", expression)
    with pytest.raises(InputError, match=f"--reward-fn mine.py:reward: .*{message}"):
        train(script, flags)
    assert not metrics("run")


@pytest.mark.parametrize("spec", ["mine.py", "other.py:reward", "mine.py:other"])
def test_a_bad_name_is_refused(spec):
    script, flags = rewarded_run("scst", "0")
    with pytest.raises(InputError, match=f"--reward-fn {spec}"):
        train(script, flags, reward_fn=spec)


@pytest.mark.parametrize("wrap", ["torch.tensor", "numpy.float32", "lambda x: list(torch.tensor(x))", "tuple"])
def test_arrays_are_welcome_and_examples_are_safe_from_the_function(wrap):
    Path("mine.py").write_text(
        f"import numpy, torch\ndef f(t, e):\n    e[0]['id'].clear()\n    return ({wrap})([1, 2])"
    )
    examples = [{"id": [7]}]
    assert OwnReward("mine.py:f")(["a", "b"], examples, torch.device("cpu")).tolist() == [[1, 2]]
    assert json.dumps(examples) == '[{"id": [7]}]'


def two_parts(texts, examples):
    return {"words": [len(text.split()) for text in texts], "fixed": [0.5] * len(texts)}


@every_script
def test_a_function_may_be_given_and_its_parts_are_summed_and_logged(name):
    script, flags = small_run(name)
    results = train(script, without(flags, *DISCRIMINATORS), reward_fn=two_parts)
    [row] = [row for row in metrics("run") if "charts/episodic_return" in row]
    assert row["charts/reward_fixed"] == 0.5
    assert row["charts/episodic_return"] == pytest.approx(row["charts/reward_words"] + 0.5)
    scores = results["after_rl"]["test"]
    words = [len(row["text"].split()) for row in read_jsonl(Path("run/predictions.jsonl"))]
    assert scores["reward_words"] == pytest.approx(sum(words) / len(words))
    assert scores["reward"] == pytest.approx(scores["reward_words"] + 0.5)
    assert Path("run/code/reward.py").read_text().startswith("def two_parts(")
    with pytest.raises(InputError, match="its reward is the function two_parts"):
        script.main(script.Args(run_dir="run"))


def test_a_reward_that_is_mended_before_rl_goes_on_and_both_versions_are_kept(monkeypatch, capsys):
    script, flags = rewarded_run("scst", "[0] * len(texts)")
    before_update(monkeypatch, script, "xe", 3, lambda *_: sys.exit(9))
    with pytest.raises(SystemExit):
        train(script, flags, eval_every=2)
    Path("mine.py").write_text(Path("mine.py").read_text().replace("[0]", "[7]"))
    assert script.main(script.Args(run_dir="run"))["before_rl"]["valid"]["reward"] == 7
    assert "the reward has changed" in capsys.readouterr().out
    assert "[0]" in Path("run/code/mine.py").read_text() and "[7]" in Path("run/code/mine_2.py").read_text()


def test_each_sample_gets_its_own_copy_of_the_example():
    reward = OwnReward(lambda texts, examples: [example.pop("points", 0) for example in examples])
    assert reward(["a"] * 3, [{"id": 1, "points": 5}], torch.device("cpu")).tolist() == [[5, 5, 5]]


def test_a_function_of_one_argument_and_a_bad_part_are_named():
    with pytest.raises(InputError, match=r"two arguments, \(texts, examples\)"):
        OwnReward(lambda texts: [0])
    with pytest.raises(InputError, match="part late: it returned nan"):
        OwnReward(lambda *_: {"early": [0], "late": [float("nan")]})(["a"], [{"id": 1}], torch.device("cpu"))
