"""discriminator_rl.py from end to end."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import sacrebleu
import torch

import discriminator_rl as script
from common.cli import launch
from common.questions.toy import toy_questions

from helpers import (
    ROOT,
    assert_same_run,
    before_update,
    command_line,
    metrics,
    read_jsonl,
    same,
    train,
    weights,
    write_jsonl,
)

DISCRIMINATORS = ("fluency", "relevance", "answerability")
SKIPPED = {f"{name}_epochs": None for name in ("xe", *DISCRIMINATORS)}
TOY = toy_questions()


@pytest.fixture
def flags():
    """For a run of a second or so, with 2 updates in an epoch."""
    Path("data").mkdir()
    for split, examples in TOY.items():
        tagged = [
            e | {"tags": [str(len(w) % 3) for w in e["context"].split()]}
            for e in examples[: 16 if split == "train" else 6]
        ]
        write_jsonl(Path("data", f"{split}.jsonl"), tagged)
    sizes = {"width": 16, "embed_width": 16, "discriminator_width": 8, "batch_size": 8, "max_length": 9}
    epochs = dict.fromkeys([*SKIPPED, "rl_epochs"], 2)
    return (
        {"data": "data", "run_dir": "run", "cuda": False, "window": 10, "passage_length": 12, "xe_lr": 0.03}
        | sizes
        | epochs
    )


def test_rl_raises_the_toy_reward_by_asking_for_details():
    sizes = {
        "width": 48,
        "embed_width": 32,
        "discriminator_width": 48,
        "xe_lr": 0.02,
        "discriminator_lr": 0.02,
        "lr": 3e-3,
    }
    epochs = {"xe_epochs": 4, "fluency_epochs": 1, "relevance_epochs": 1, "answerability_epochs": 3}
    results = train(script, {"run_dir": "run", "eval_limit": 100, "max_length": 12} | sizes | epochs)
    before, after = (results[stage]["test"] for stage in ("before_rl", "after_rl"))
    assert results["metric"] == "reward" and after["reward"] > before["reward"] + 0.2
    assert after["answerability"] > before["answerability"] + 0.2 and after["distinct"] > 0.9
    rows = read_jsonl(Path("run/predictions.jsonl"))
    assert sum(row["text"].rstrip("?").split()[-1] in row["context"] for row in rows) > 95  # copied, in its own case
    bleu = sacrebleu.corpus_bleu([row["text"] for row in rows], [[row["question"] for row in rows]], lowercase=True)
    assert after["bleu4"] == pytest.approx(bleu.score)
    assert after["asks_when"] == sum(row["text"].startswith("When") for row in rows) / 100
    means = json.loads(Path("run/audit.json").read_text())["means"]
    assert max(means, key=lambda kind: means[kind]["reward"]) == "gold"


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2}, {"dropout": 0.5}, {"anneal_lr": False}, {"samples": 3}, {"max_grad_norm": 0.1}, {"lr": 0.1},
        {"answer": "enc"}, {"answer": "none"}, {"position_feature": False}, {"case_feature": False}, {"copy": False},
        {"tag_feature": True}, {"coverage": False}, {"coverage_weight": 2}, {"curriculum_epochs": 1}, {"window": 5},
        {"passage_length": 6}, {"discriminator_lr": 0.1}, {"epsilon": 1e-4}, {"log_perplexity": False},
        {"span": "best"}, {"repeat_penalty": 5}, {"truncation_penalty": 5}, {"sign_balancing": True},
        {"length_norm": True}, {"nll_weight": 0}, {"nll_every": 2}, {"baseline": "group"}, {"baseline": "none"},
        {"vocab_size": 5},
        *({f"{name}_gamma": 2} for name in DISCRIMINATORS), *({f"{name}_alpha": 3} for name in DISCRIMINATORS),
    ],
    ids=str,
)  # fmt: skip
def test_each_flag_changes_training(change, flags):
    flags |= dict.fromkeys(SKIPPED, 0.5) | {"rl_epochs": 1, "eval_limit": 1}
    flags |= {"baseline": "none"} if "alpha" in str(change) else {"window": 40} if "curr" in str(change) else {}
    if "curriculum_epochs" in change:
        write_jsonl(
            Path("data/train.jsonl"),
            [e | {"context": e["context"] + " a" * n} for n, e in enumerate(TOY["train"][:16])],
        )
    train(script, flags)
    train(script, flags, run_dir="changed", **change)
    assert not torch.equal(*(weights(f"{name}/last.pt")["head.bias"] for name in ("run", "changed")))


@pytest.mark.parametrize("rule", [{"perplexity_weight": 3}, {"selection": "ratio", "fluency_alpha": 1e3}], ids=str)
def test_each_checkpoint_is_the_best_by_its_own_rule(rule, flags):
    train(script, flags | rule, xe_epochs=6, xe_lr=0.1, rl_epochs=6, lr=0.03, nll_weight=0, keep_checkpoints=True)
    rows = [{k.removeprefix("valid/"): v for k, v in row.items()} for row in metrics("run") if "valid/reward" in row]
    rules = {
        "xe": (rows[:7], lambda row: -row["perplexity"]),
        "best_bleu": (rows[7:], lambda row: row["bleu4"]),
        "best": (rows[7:], lambda row: row["reward"] - 3 * math.log(row["perplexity"])),
    }
    if "selection" in rule:
        rules["best"] = rows[7:], lambda row: row["positive"] / row["perplexity"]
    for name, (candidates, key) in rules.items():
        winner = max(candidates, key=key)
        assert torch.load(f"run/{name}.pt", weights_only=True)["progress"]["valid"].items() <= winner.items()
    assert not same(weights("run/best.pt"), weights("run/last.pt"))


def test_a_plateau_lowers_the_logged_rate(flags):
    train(script, flags, anneal_lr=False, plateau_decay=0.5, plateau_patience=1, rl_epochs=6, lr=0.5)
    rates = [row["charts/learning_rate"] for row in metrics("run") if "charts/episodic_return" in row]
    assert rates[0] == 0.5 and rates[-1] < 0.5 and rates == sorted(rates, reverse=True)


def test_a_weight_of_zero_trains_and_saves_nothing(flags):
    results = train(script, flags, relevance_gamma=0, relevance_epochs=None)
    held = torch.load("run/best.pt", weights_only=True)["states"]
    assert held.keys() == {"generator", "fluency", "answerability"}
    assert "relevance" not in results["seconds"] | results["after_rl"]["test"]


@pytest.mark.parametrize("how", ["crash", signal.SIGTERM, "nan"])
@pytest.mark.parametrize(
    ("where", "number"),
    [("_discriminator_update", 3), ("_discriminator_update", 5), ("_discriminator_update", 11), ("xe", 1), ("xe", 4),
     ("rl", 1), ("rl", 3)],
)  # fmt: skip
def test_a_kill_or_a_nan_in_any_phase_loses_nothing(where, number, how, flags, monkeypatch):
    """Each discriminator has 4 updates."""
    whole = train(script, flags, run_dir="whole")

    def stop(*arguments):
        if how == "nan":
            for weight in next(x for x in arguments if isinstance(x, torch.nn.Module)).parameters():
                weight.data.fill_(torch.nan)
        else:
            sys.exit(9) if how == "crash" else os.kill(os.getpid(), how)

    before_update(monkeypatch, script, where, number, stop)
    with pytest.raises(FloatingPointError if how == "nan" else SystemExit):
        train(script, flags)
    resumed = train(script, flags)
    assert_same_run("run", "whole")
    assert resumed | {"seconds": 0} == whole | {"seconds": 0}


def test_a_killed_process_resumes_exactly(flags):
    flags |= {"relevance_epochs": 12, "xe_epochs": 12, "rl_epochs": 12}
    command, log = [sys.executable, str(ROOT / "discriminator_rl.py"), *command_line(flags)], Path("run/metrics.jsonl")
    for phase in ("relevance", "xe", "rl"):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not log.exists() or log.read_text().count(f'"phase": "{phase}"') < 4:
                assert process.poll() is None
                time.sleep(0.01)
            process.kill()
        assert not Path("run/results.json").exists()
    train(script, flags)
    train(script, flags, run_dir="whole")
    assert_same_run("run", "whole")


def test_a_run_in_two_parts_equals_a_run_in_one(flags):
    whole = train(script, flags, run_dir="whole")
    train(script, flags, run_dir="first", rl_epochs=0)
    second = train(script, flags | SKIPPED, init="first/xe.pt")
    assert second["after_rl"] == whole["after_rl"] and same(weights("run/last.pt"), weights("whole/last.pt"))
    assert {row["phase"] for row in metrics("run") if "charts/tokens" in row} == {"rl"}


def test_test_data_changes_no_weight(flags):
    train(script, flags)
    write_jsonl(Path("data/test.jsonl"), TOY["test"][50:70])
    train(script, flags, run_dir="other")
    assert metrics("run") == metrics("other")


@pytest.mark.parametrize("beam", [1, 3])
def test_predict_keeps_the_order_and_the_blanks(beam, flags):
    train(script, flags, xe_epochs=20, rl_epochs=0, eval_beam_size=beam)
    rows = read_jsonl(Path("run/predictions.jsonl"))[::-1]
    write_jsonl(Path("new.jsonl"), [{"context": ""}, *({"context": r["context"], "answer": r["answer"]} for r in rows)])
    script.main(script.Args(init="run/best.pt", predict="new.jsonl", run_dir="new", eval_beam_size=beam, max_length=9))
    blank, *texts = Path("new/predictions.txt").read_text().splitlines()
    assert texts == [row["text"] for row in rows] != texts[::-1] and not blank


def test_plain_passages_need_a_model_without_answers(flags):
    Path("new.txt").write_text("Ada built a bridge.\n")
    for answer in ("none", "sep"):
        train(script, flags, run_dir=answer, answer=answer, xe_epochs=8, rl_epochs=0)
    script.main(script.Args(init="none/best.pt", predict="new.txt", run_dir="new"))
    assert read_jsonl(Path("new/predictions.jsonl"))[0]["text"]
    with pytest.raises(script.InputError, match="has no answer"):
        script.main(script.Args(init="sep/best.pt", predict="new.txt", run_dir="new"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lr nan", "--lr"), ("--batch-size 0", "--batch-size"), ("--samples 1", "Raise --samples"),
        ("--width 15", "--width 15 must be even"), ("--fluency-gamma 0", "--fluency-epochs means nothing"),
        ("--chunk-size 3", "--chunk-size means nothing"), ("--min-lr 1", "--plateau-decay"),
        ("--data nowhere", "--data nowhere"), ("--predict data", "needs --init"), ("--min-count 9999", "--min-count"),
        ("--init other.pt", "captioning"), ("--relevance-epochs 0", "untrained"),
        ("--data bare.jsonl", "holds its answer"),
        ("--data bare.jsonl --tag-feature", '"tags"'), ("--no-coverage --coverage-weight 1", "--coverage-weight"),
        ("--fluency-epochs None --fluency-model data", "--fluency-model data: cannot load"),
        ("--fluency-epochs None --fluency-model data --discriminator-device gpu", "--discriminator-device gpu"),
    ],
)  # fmt: skip
def test_a_mistake_ends_with_status_2_and_its_name(words, message, flags, monkeypatch, capsys):
    torch.save({"format": 1, "model": {"task": "captioning"}, "states": {}, "progress": {}}, "other.pt")
    write_jsonl(Path("bare.jsonl"), [example | {"answer": ""} for example in TOY["train"][:20]])
    monkeypatch.setattr(sys, "argv", ["script", *command_line(flags), *words.split()])
    with pytest.raises(SystemExit) as stop:
        launch(script.main, script.Args)
    assert stop.value.code == 2 and message in capsys.readouterr().err
    assert not Path("run").exists()
