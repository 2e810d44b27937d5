"""--reward-fn, in the four scripts that write text."""

import asyncio
import sys
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import pytest
import torch

from common.data.batches import Batch
from common.errors import InputError
from common.padding import END
from common.rewards import OwnReward

from helpers import assert_same_run, before_update, metrics, read_jsonl, train
from small_runs import DISCRIMINATORS, TEXT_SCRIPTS, small_run, without

every_script = pytest.mark.parametrize("name", TEXT_SCRIPTS)


def call(reward, texts, example):
    """The reward's values for these samples of one example, the last of which was cut off."""
    batch = Batch([example], None, None)
    batch.texts = lambda _: texts
    tokens = torch.full((1, len(texts), 1), END)
    tokens[0, -1] = 9
    return {name: values[0].tolist() for name, values in OwnReward(reward)(batch, tokens).items()}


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
        and after["length"] <= before["length"] - 1
        and after["reward"] >= before["reward"] + 1
    )
    assert after["reward"] == max(
        before["reward"], *(r["valid/reward"] for r in metrics("run") if r["phase"] == "rl" and "samples" in r)
    )
    assert all(row["reward"] == -abs(len(row["text"].split()) - 2) for row in read_jsonl(Path("run/predictions.jsonl")))
    assert torch.load("run/xe.pt")["progress"]["global_step"] > 0  # though the untrained model may have more reward


@every_script
def test_each_text_comes_with_its_own_example_and_rollouts_show_whole_groups(name):
    script, flags = rewarded_run(name, "{'own': [e['own'][1] for e in examples], 'length': list(map(len, texts))}")
    train(script, flags)
    number_of = {row["id"]: row["own"][1] for row in read_jsonl(Path(flags["data"], "train.jsonl"))}
    rollouts = read_jsonl(Path("run/rollouts.jsonl"))
    for row in rollouts:
        assert (row["reward_own"], row["reward_length"]) == (number_of[row["id"]], len(row["text"]))
        assert row["reward"] == row["reward_own"] + row["reward_length"]

    in_rl = [row for row in rollouts if row["phase"] == "rl"]
    groups = [list(rows) for _, rows in groupby(in_rl, itemgetter("global_step", "id"))]
    assert [len(group) for group in groups] == [getattr(script.Args, "samples", 5)] * 2 * 4
    for group in groups:  # every baseline here compares the samples of an input
        assert sum(row["advantage"] for row in group) == pytest.approx(0, abs=1e-4)
        assert max(group, key=itemgetter("advantage"))["reward"] == max(row["reward"] for row in group)


def test_a_constant_reward_brings_one_warning(capsys, name="scst"):
    script, flags = rewarded_run(name, "[0.1] * len(texts)")
    warnings = train(script, flags, rl_epochs=5)["warnings"]
    during_the_run, _, _ = capsys.readouterr().out.partition("valid before")
    assert during_the_run.count("learning nothing") == str(warnings).count("learning nothing") == 1
    script, flags = rewarded_run(name, "[n % 3 for n in range(len(texts))]")
    train(script, flags, rl_epochs=5, run_dir="varied")
    assert "learning nothing" not in capsys.readouterr().out


@pytest.mark.parametrize("where", ["xe", "rl"])
def test_a_resume_is_exact_and_refuses_another_reward(where, monkeypatch):
    script, flags = rewarded_run("a2c_seq2seq", "list(map(len, texts))")
    train(script, flags, run_dir="whole", eval_every=2)
    before_update(monkeypatch, where, 3, lambda *_: sys.exit(9))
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
        ("[1.0]", r"\[1.0\] for 6 texts"), ("1.0", "1.0 for 6"), ("[float('nan')] * 6", "nan for the text"),
        ("[1e300] * 6", "finite number"), ("[None] * 6", "None for the text"), ("[[1]] * 6", r"\[1\] for"),
    ],
)  # fmt: skip
def test_a_bad_result_is_refused_before_any_training(expression, message):
    script, flags = rewarded_run("scst", expression)
    with pytest.raises(InputError, match=f"--reward-fn mine.py:reward: .*{message}"):
        train(script, flags)
    assert not Path("run/metrics.jsonl").exists()


@every_script
def test_a_reward_that_crashes_does_so_before_any_training(name):
    script, flags = rewarded_run(name, "[example['absent'] for example in examples]")
    with pytest.raises(KeyError, match="absent"):
        train(script, flags)
    assert not Path("run/metrics.jsonl").exists()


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
    example = {"id": [7]}
    assert call("mine.py:f", ["a", "b"], example) == {"reward": [1, 2]}
    assert example == {"id": [7]}


def two_parts(texts, examples):
    return {"words": [len(text.split()) for text in texts], "fixed": [0.5] * len(texts)}


@every_script
def test_a_function_may_be_given_and_its_parts_are_summed_and_logged(name):
    script, flags = small_run(name)
    results = train(script, without(flags, *DISCRIMINATORS), reward_fn=two_parts)
    *_, row = [row for row in metrics("run") if "charts/episodic_return" in row]
    assert row["charts/reward_fixed"] == 0.5
    assert row["charts/episodic_return"] == pytest.approx(row["charts/reward_words"] + 0.5)
    scores = results["after_rl"]["test"]
    words = [len(row["text"].split()) for row in read_jsonl(Path("run/predictions.jsonl"))]
    assert scores["reward_words"] == pytest.approx(sum(words) / len(words))
    assert scores["reward"] == pytest.approx(scores["reward_words"] + 0.5)
    assert Path("run/code/reward.py").read_text().startswith("def two_parts(")


def test_a_reward_that_is_mended_before_rl_goes_on_and_both_versions_are_kept(monkeypatch, capsys):
    script, flags = rewarded_run("scst", "[0] * len(texts)")
    before_update(monkeypatch, "xe", 3, lambda *_: sys.exit(9))
    with pytest.raises(SystemExit):
        train(script, flags, eval_every=2)
    Path("mine.py").write_text(Path("mine.py").read_text().replace("[0]", "[7]"))
    assert script.main(script.Args(run_dir="run"))["before_rl"]["valid"]["reward"] == 7
    assert "mine has changed" in capsys.readouterr().out
    assert "[0]" in Path("run/code/mine.py").read_text() and "[7]" in Path("run/code/mine_from_2.py").read_text()


def test_each_sample_gets_its_own_copy_of_the_example_which_tells_whether_it_was_cut_off():
    def reward(texts, examples):
        return [example.pop("points", 0) - example["truncated"] for example in examples]

    assert call(reward, ["a"] * 3, {"id": 1, "points": 5}) == {"reward": [5, 5, 4]}


def test_a_function_of_one_argument_and_a_bad_part_are_named():
    with pytest.raises(InputError, match=r"must take \(texts, examples\)"):
        call(lambda texts: [0], ["a"], {"id": 1})
    with pytest.raises(InputError, match="part late: it returned nan"):
        call(lambda *_: {"early": [0], "late": [float("nan")]}, ["a"], {"id": 1})


def test_functions_in_trls_form_get_its_keywords():
    def names_total(completions, total, **kwargs):
        return [float(str(wanted) in text) for text, wanted in zip(completions, total, strict=True)]

    async def short(prompts, completions, truncated, **kwargs):
        assert prompts == ["2 + 3"] * 2 and truncated == [False, True]
        return [-len(text) for text in completions]

    rewards = call([names_total, short], ["5", "It is 6"], {"id": 1, "src": "2 + 3", "total": 5})
    assert rewards == {"reward": [0, -7], "reward_names_total": [1, 0], "reward_short": [-1, -7]}
    with pytest.raises(InputError, match="total"):
        call(names_total, ["5"], {"id": 1, "src": "2 + 3"})


def score(reward, count=4):
    rewards = reward.score(["a"] * count, [{"id": 1, "src": "b"}] * count, [[5]] * count)
    return {name: values.tolist() for name, values in rewards.items()}


def test_an_async_judge_keeps_its_semaphore_between_calls_and_works_in_a_notebook():
    slots = asyncio.Semaphore(1)

    async def ask(text):
        async with slots:
            await asyncio.sleep(0)
            return 1.0

    async def judge(completions, **kwargs):
        return await asyncio.gather(*map(ask, completions))

    async def cell():
        return score(OwnReward(judge))

    for rewards in (score(OwnReward(judge)), score(OwnReward(judge)), asyncio.run(cell())):
        assert rewards["reward"] == [1] * 4


def test_functions_and_parts_with_one_name_are_all_counted():
    def pays(amount):
        def pay(completions, **kwargs):
            return [amount] * len(completions)

        return pay

    rewards = score(OwnReward([pays(1), pays(10), lambda texts, examples: {"pay": [100]}]), 1)
    assert rewards == {"reward": [111], "reward_pay": [1], "reward_pay_2": [10], "reward_pay_3": [100]}


def logging_reward(completions, log_metric, log_extra, **kwargs):
    log_metric("parsed", 0)
    log_metric("parsed", torch.tensor(0.5))
    log_extra("letters", torch.tensor(list(map(len, completions))))
    return list(map(len, completions))


def test_what_a_reward_logs_is_kept_for_its_latest_call():
    reward = OwnReward(logging_reward)
    score(reward, 4)
    score(reward, 2)
    assert (reward.metrics, reward.extras) == ({"parsed": 0.25}, {"letters": [1, 1]})
    with pytest.raises(InputError, match="log_extra got 1 values of short for 4 texts"):
        score(OwnReward(lambda completions, log_extra, **_: log_extra("short", [0]) or [0] * 4))


@pytest.mark.parametrize("name", ["scst", "grpo"])
def test_what_a_reward_logs_reaches_the_runs_files(name):
    script, flags = small_run(name)
    train(script, flags, reward_fn=logging_reward)
    rollouts = [row for row in read_jsonl(Path("run/rollouts.jsonl")) if row["phase"] == "rl"]
    assert rollouts and all(row["letters"] == row["reward"] for row in rollouts)
    updates = [row for row in metrics("run") if "charts/episodic_return" in row]
    assert {value for row in updates for key, value in row.items() if key.endswith("parsed")} == {0.25}


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ("common/inner/limits.py", "from .limits import MOST"),
        ("common/__init__.py common/inner/__init__.py common/limits.py", "from ..limits import MOST"),
        ("common/inner/__init__.py", "from . import MOST"),
        ("common/inner/own_limits.py", "from own_limits import MOST"),
    ],
)
def test_a_reward_file_imports_its_neighbours_even_in_a_package_named_like_ours(files, line, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("common/inner").mkdir(parents=True)
    for file in files.split():
        Path(file).write_text("MOST = 5\n")
    Path("common/inner/mine.py").write_text(f"{line}\ndef f(texts, examples):\n    return [MOST]\n")
    assert score(OwnReward("common/inner/mine.py:f"), 1) == {"reward": [5]}


def test_for_a_chat_trls_completions_are_messages():
    chat = [{"role": "user", "content": "hi"}]
    seen = {}
    call(lambda **kwargs: seen.update(kwargs) or [0], ["ho"], {"id": 1, "src": "hi", "src_messages": chat})
    assert (seen["prompts"], seen["completions"]) == ([chat], [[{"role": "assistant", "content": "ho"}]])


def test_a_part_that_is_none_is_left_out_for_that_text():
    def by_parity(texts, examples):
        parts = {"odd": [2 if example["own"][1] % 2 else None for example in examples]}
        return parts | {"all": [1] * len(texts), "never": [None] * len(texts)}

    script, flags = small_run("scst")
    scores = train(script, flags, reward_fn=by_parity)["after_rl"]["test"]
    assert (scores["reward"], scores["reward_odd"]) == (2, 2) and "reward_never" not in scores
    rows = read_jsonl(Path("run/predictions.jsonl"))
    assert [(row["reward"], row.get("reward_odd")) for row in rows] == [(1, None), (3, 2)] * 3
    assert {row["charts/reward_odd"] for row in metrics("run") if "charts/reward_odd" in row} == {2}
