"""a2c_seq2seq.py from end to end."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch

import a2c_seq2seq as a2c
from common.cli import launch
from common.pairs.toy import toy_pairs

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

RETRIEVAL = {"reward": "retrieval", "retriever_width": 8, "pool_size": 5, "retriever_epochs": 2, "search_epochs": 2}


@pytest.fixture
def flags():
    """For a run of a second or so, with 4 updates in an epoch."""
    Path("data").mkdir()
    for split, examples in toy_pairs().items():
        write_jsonl(Path("data", f"{split}.jsonl"), examples[: 32 if split == "train" else 10])
    sizes = {"width": 16, "embed_width": 16, "batch_size": 8, "max_length": 8}
    return {"data": "data", "run_dir": "run", "cuda": False, "xe_epochs": 2, "xe_lr": 0.03, "rl_epochs": 2} | sizes


@pytest.mark.parametrize(("reward", "metric", "gain"), [("bleu", "bleu", 3), ("retrieval", "mrr", 0.1)])
def test_rl_raises_the_toy_score(reward, metric, gain):
    sizes = {"width": 48, "embed_width": 48, "critic_width": 16, "xe_epochs": 3, "xe_lr": 0.02, "lr": 3e-3}
    if reward == "retrieval":
        sizes |= {"retriever_width": 32, "retriever_epochs": 1, "search_epochs": 1, "retriever_lr": 0.02}
    results = train(a2c, {"run_dir": "run", "reward": reward, "rl_epochs": 0.5, "batch_size": 32} | sizes)
    before, after = (results[stage]["test"] for stage in ("before_rl", "after_rl"))
    assert results["metric"] == metric and after[metric] > before[metric] + gain
    if reward == "retrieval":
        assert after["judge_mrr"] > before["judge_mrr"] + gain and after["judge_mrr"] != after["mrr"]
        assert min(after[f"search_by_{kind}"] for kind in ("input", "annotation", "both")) > 0.15  # chance is 0.09
        assert [len(read_jsonl(Path(f"run/annotations_{x}.jsonl"))) for x in ("train", "test")] == [2000, 200]


@pytest.mark.parametrize("tokenized", ["yes", "no"])
def test_the_reported_bleu_is_sacrebleus_on_the_written_files(tokenized, flags, capsys):
    for path in Path("data").iterdir():
        write_jsonl(
            path, [row | {"refs": [f"{row['refs'][0]}, now.", "find the cars, now."]} for row in read_jsonl(path)]
        )
    results = train(a2c, flags, tokenized=tokenized, xe_epochs=8, max_length=None, eval_files=("data/train.jsonl",))
    printed, tokenize = capsys.readouterr().out, "none" if tokenized == "yes" else "13a"
    constant = printed.partition("always writes: ")[2].partition("\n")[0]
    for split, data, file in (("test", "test", "predictions"), ("train_file", "train", "predictions_train_file")):
        texts, scores = Path(f"run/{file}.txt").read_text().splitlines(), results["after_rl"][split]
        streams = list(zip(*(row["refs"] for row in read_jsonl(Path(f"data/{data}.jsonl"))), strict=True))
        for name, outputs in {"bleu": texts, "constant_bleu": [constant] * len(texts)}.items():
            assert scores[name] == pytest.approx(sacrebleu.corpus_bleu(outputs, streams, tokenize=tokenize).score)
        rows = read_jsonl(Path(f"run/{file}.jsonl"))
        assert np.mean([row["sentence_bleu"] for row in rows]) == pytest.approx(scores["sentence_bleu"])
        assert scores["bleu"] > 5 and texts[0].endswith(", now.") and " ," not in texts[0]
    assert f"bleu (corpus, tok:{tokenize})" in printed


@pytest.mark.parametrize("beam", [1, 3])
def test_predict_keeps_the_order_and_the_blank_lines(beam, flags):
    train(a2c, flags, xe_epochs=20, rl_epochs=0, eval_beam_size=beam)
    rows = read_jsonl(Path("run/predictions.jsonl"))[::-1]
    Path("new.txt").write_text("\n" + "".join(f"{row['src']}\n" for row in rows) + "never seen")
    a2c.main(a2c.Args(init="run/best.pt", predict="new.txt", run_dir="new", eval_beam_size=beam))
    first, *texts, last = Path("new/predictions.txt").read_text().splitlines()
    assert texts == [row["text"] for row in rows] != texts[::-1] and not first and last


@pytest.mark.parametrize("beam", [1, 3])
def test_the_mask_against_repeats(beam, flags):
    for path in Path("data").iterdir():
        write_jsonl(path, [row | {"refs": ["a a b b c"]} for row in read_jsonl(path)])
    train(a2c, flags, xe_epochs=6, rl_epochs=0, eval_beam_size=beam)
    train(
        a2c, flags, run_dir="masked", init="run/xe.pt", xe_epochs=0, rl_epochs=0, eval_beam_size=beam, mask_repeats=True
    )
    plain, masked = (read_jsonl(Path(name, "predictions.jsonl"))[0]["text"].split() for name in ("run", "masked"))
    assert plain == [*"aabbc"] and 0 < len(masked) == len(set(masked))


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2}, {"dropout": 0.5}, {"label_smoothing": 0.3}, {"init_range": 0.1}, {"anneal_lr": False},
        {"bleu_variant": "codenn"}, {"samples": 3}, {"gamma": 0.5}, {"gae_lambda": 0.5}, {"ent_coef": 0.1},
        {"max_grad_norm": 0.1}, {"critic_lr": 0.1}, {"critic_epochs": 1}, {"critic_width": 8}, {"lr": 0.1},
        {"max_source_length": 3}, {"attention": False}, {"input_feeding": True}, {"modern": False}, {"layers": 2},
        *({"brnn": name} for name in ("sum", "off")), *({"baseline": name} for name in ("critic", "loo", "none")),
        *({"optimizer": name} for name in ("rmsprop", "sgd", "adagrad", "adadelta")),
    ],
    ids=str,
)  # fmt: skip
def test_each_flag_changes_training(change, flags):
    flags |= {"xe_epochs": 0.5, "rl_epochs": 0.5}
    train(a2c, flags)
    train(a2c, flags, run_dir="changed", **change)
    assert not torch.equal(*(weights(f"{name}/last.pt")["head.bias"] for name in ("run", "changed")))


def test_a_plateau_lowers_the_logged_rate(flags):
    valid = Path("data/valid.jsonl")  # backwards, so that learning soon makes its perplexity worse
    write_jsonl(valid, [row | {"refs": [" ".join(row["refs"][0].split()[::-1])]} for row in read_jsonl(valid)])
    train(a2c, flags, anneal_lr=False, plateau_decay=0.5, xe_lr=0.3, xe_epochs=6, rl_epochs=0)
    rows, rate, previous = metrics("run"), 0.3, np.inf
    for row in rows[1:]:
        assert row.get("charts/learning_rate", rate) == pytest.approx(rate)
        if "valid/perplexity" in row:
            rate, previous = rate * 0.5 ** (row["valid/perplexity"] > previous), row["valid/perplexity"]
    assert rows[-2]["charts/learning_rate"] < 0.3


@pytest.mark.parametrize("how", ["crash", signal.SIGTERM])
@pytest.mark.parametrize(
    ("where", "number"),
    [("_ranking_loss", 6), ("_ranking_loss", 9), ("_ranking_loss", 15), ("xe", 1), ("xe", 6), ("xe", 8), ("critic", 1),
     ("critic", 6), ("rl", 1), ("rl", 6), ("rl", 8), ("_ranking_loss", 17), ("_ranking_loss", 22)],
)  # fmt: skip
def test_a_run_stopped_in_any_phase_resumes_exactly(where, number, how, flags, monkeypatch):
    """The ranking loss is called 8 times each for the retriever, the judge and, after RL, the searcher."""
    flags |= RETRIEVAL | {"critic_epochs": 2, "critic_width": 8, "plateau_decay": 0.5, "max_source_length": 6}
    whole = train(a2c, flags, run_dir="whole")
    stop = (lambda *_: sys.exit(9)) if how == "crash" else (lambda *_: os.kill(os.getpid(), how))
    before_update(monkeypatch, a2c, where, number, stop)
    with pytest.raises(SystemExit):
        train(a2c, flags)
    resumed = train(a2c, flags)
    assert_same_run("run", "whole")
    assert resumed | {"seconds": 0} == whole | {"seconds": 0}


def test_a_process_killed_in_each_phase_resumes_exactly(flags):
    flags |= {"xe_epochs": 12, "critic_epochs": 12, "rl_epochs": 12, "critic_width": 8}
    command, log = [sys.executable, str(ROOT / "a2c_seq2seq.py"), *command_line(flags)], Path("run/metrics.jsonl")
    for phase in ("xe", "critic", "rl"):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not log.exists() or log.read_text().count(f'"phase": "{phase}"') < 4:
                assert process.poll() is None
                time.sleep(0.01)
            process.kill()
        assert not Path("run/results.json").exists()
    train(a2c, flags)
    train(a2c, flags, run_dir="whole")
    assert_same_run("run", "whole")


@pytest.mark.parametrize("extra", [{}, RETRIEVAL], ids=["bleu", "retrieval"])
def test_a_run_in_two_parts_equals_a_run_in_one(extra, flags):
    whole = train(a2c, flags | extra, run_dir="whole")
    train(a2c, flags | extra, run_dir="first", rl_epochs=0)
    skipped = {"xe_epochs": None, "retriever_epochs": None}
    second = train(a2c, flags | extra | skipped, init="first/xe.pt")
    assert second["after_rl"] == whole["after_rl"] and same(weights("run/best.pt"), weights("whole/best.pt"))
    train(a2c, flags | extra | skipped, init="whole/xe.pt", run_dir="with_critic")
    assert {row["phase"] for row in metrics("with_critic") if "charts/tokens" in row} - {"searcher"} == {"rl"}


def test_test_data_changes_no_weight(flags):
    first = train(a2c, flags | RETRIEVAL)
    write_jsonl(Path("data/test.jsonl"), toy_pairs()["test"][50:70])
    second = train(a2c, flags | RETRIEVAL, run_dir="other")
    assert metrics("run") == metrics("other") and first["after_rl"]["valid"] == second["after_rl"]["valid"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gamma 1.5", "--gamma"), ("--samples 1", "Raise --samples"), ("--width 15", "--width 15 must be even"),
        ("--margin 0.1", "--margin means nothing"), ("--baseline none --critic-lr 1", "--critic-lr means nothing"),
        ("--decay-after 3", "--plateau-decay"), ("--reward retrieval --pool-size 1", "--pool-size"),
        ("--data nowhere", "--data nowhere"), ("--eval-files nowhere", "nowhere"), ("--predict data", "needs --init"),
        ("--source-vectors nowhere", "nowhere"), ("--min-count 9999", "--min-count"), ("--init other.pt", "captioning"),
    ],
)  # fmt: skip
def test_a_mistake_ends_with_status_2_and_its_name(words, message, flags, monkeypatch, capsys):
    torch.save({"format": 1, "model": {"task": "captioning"}, "states": {}, "progress": {}}, "other.pt")
    monkeypatch.setattr(sys, "argv", ["script", *command_line(flags), *words.split()])
    with pytest.raises(SystemExit) as stop:
        launch(a2c.main, a2c.Args)
    assert stop.value.code == 2 and message in capsys.readouterr().err
    assert not Path("run").exists()
