"""a2c_seq2seq.py from end to end."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
import torch

import a2c_seq2seq as a2c
from common import load
from common.checkpoint import Checkpoint
from common.cli import launch
from common.data.batches import Split
from common.errors import InputError
from common.evaluation import Evaluation
from common.pairs.evaluate import best_constant_output, prediction_files
from common.pairs.toy import toy_pairs
from common.run import Run

from helpers import (
    assert_same_run,
    command_line,
    metrics,
    read_jsonl,
    same,
    stop_before,
    terminate,
    train,
    weights,
    write_jsonl,
)
from pairs.test_data import load as load_data
from small_runs import without
from tiny_models import tiny_hugging_face

TOY = toy_pairs()
RETRIEVAL = {"reward": "retrieval", "retriever_width": 8, "pool_size": 5, "retriever_epochs": 2, "search_epochs": 2}
EVERY_PHASE = RETRIEVAL | {
    "critic_epochs": 2, "critic_width": 8, "critic_lr": 0.002, "plateau_decay": 0.5, "max_source_length": 6,
    "kl_coef": 0.01, "lr": 0.1,
}  # fmt: skip


def small_flags(folder):
    """For a run of half a second, with 2 updates in an epoch."""
    folder.mkdir()
    for split, examples in TOY.items():
        write_jsonl(folder / f"{split}.jsonl", examples[: 16 if split == "train" else 10])
    sizes = {"width": 16, "embed_width": 16, "batch_size": 8, "max_length": 8}
    sizes |= {"critic_width": 8, "critic_epochs": 1, "control_beam_size": 0}
    return {"data": str(folder), "run_dir": "run", "cuda": False, "xe_epochs": 2, "xe_lr": 0.03, "rl_epochs": 2} | sizes


@pytest.fixture
def flags():
    return small_flags(Path("data"))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A finished run with every phase: its flags, its folder and its results."""
    folder = tmp_path_factory.mktemp("whole")
    flags = small_flags(folder / "data") | EVERY_PHASE
    return flags, folder / "run", train(a2c, flags, run_dir=str(folder / "run"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a supervised run whose outputs differ by input. It was evaluated with a beam of 3."""
    folder = tmp_path_factory.mktemp("trained")
    flags = small_flags(folder / "data") | {"xe_epochs": 30, "eval_every": 60, "rl_epochs": 0, "eval_beam_size": 3}
    train(a2c, flags, run_dir=str(folder / "run"))
    return folder / "run"


def rewrite(change):
    for path in Path("data").iterdir():
        write_jsonl(path, [change(row) for row in read_jsonl(path)])


def texts_of(folder):
    return Path(folder, "predictions.txt").read_text().splitlines()


def logged(folder, phase, name):
    return [row[name] for row in metrics(folder) if row["phase"] == phase and name in row]


def crash(_):
    sys.exit(9)


@pytest.mark.parametrize(("reward", "metric", "gain"), [("bleu", "sentence_bleu", 3), ("retrieval", "mrr", 0.1)])
def test_rl_raises_the_toy_score(reward, metric, gain):
    sizes = {"width": 48, "embed_width": 48, "critic_width": 16, "xe_epochs": 3, "xe_lr": 0.02, "lr": 3e-3}
    if reward == "retrieval":
        sizes |= {"retriever_width": 32, "retriever_epochs": 1, "search_epochs": 1, "retriever_lr": 0.02}
    results = train(
        a2c, {"run_dir": "run", "reward": reward, "rl_epochs": 0.5, "batch_size": 32} | sizes, control_beam_size=0
    )
    before, after = (results[stage]["test"] for stage in ("before_rl", "after_rl"))
    assert results["metric"] == metric and after[metric] > before[metric] + gain
    if reward == "retrieval":
        assert after["judge_mrr"] > before["judge_mrr"] + gain and after["judge_mrr"] != after["mrr"]
        last = results["final"]["test"]
        assert last["repetition"] < 0.1 and last["truncated"] == 0  # the default terms keep it from looping
        stored = json.loads(Path("run/config.json").read_text())["args"]
        assert all(stored[name] > 0 for name in ("kl_coef", "nll_weight", "repeat_penalty", "bleu_weight"))
        assert min(after[f"search_by_{kind}"] for kind in ("input", "annotation", "both")) > 0.15  # chance is 0.09
        assert [len(read_jsonl(Path(f"run/annotations_{x}.jsonl"))) for x in ("train", "test")] == [2000, 200]


# Scores and outputs


@pytest.mark.parametrize(
    ("refs", "tokenized", "tokenizer"),
    [
        (["find the cars, now.", "get all of the cars, now."], "yes", "none"),
        (["find the cars, now.", "get all of the cars, now."], "auto", "13a"),
        (["一只狗在 草地上跑。", "一只小狗在草地上跑。"], "auto", "zh"),  # one of them has a space
        (["एक ल\u095cका घर में है।", "एक ल\u095cका घर में नहीं है।"], "no", "13a"),  # the model writes the nukta apart
    ],
    ids=["tokenized", "raw", "chinese", "hindi"],
)
def test_the_reported_bleu_is_sacrebleus_on_the_written_files(refs, tokenized, tokenizer, flags, capsys):
    rewrite(lambda row: row | {"refs": refs})
    flags |= {"xe_epochs": 10, "eval_every": 20, "rl_epochs": 0, "max_length": None}
    results = train(a2c, flags, tokenized=tokenized, eval_files=("data/train.jsonl",))
    printed = capsys.readouterr().out
    assert f"bleu (corpus, tok:{tokenizer})" in printed

    constant = best_constant_output(load_data(flags["data"], tokenized=tokenized).train)
    for split, file in (("test", "predictions"), ("train_file", "predictions_train_file")):
        texts, scores = Path(f"run/{file}.txt").read_text().splitlines(), results["after_rl"][split]
        streams = [[ref] * len(texts) for ref in refs]
        for name, outputs in {"bleu": texts, "constant_bleu": [constant] * len(texts)}.items():
            assert scores[name] == pytest.approx(sacrebleu.corpus_bleu(outputs, streams, tokenize=tokenizer).score)
        rows = read_jsonl(Path(f"run/{file}.jsonl"))
        assert np.mean([row["sentence_bleu"] for row in rows]) == pytest.approx(scores["sentence_bleu"])
        assert scores["bleu"] > 5 and " ," not in texts[0]


def test_predict_keeps_the_order_and_the_blank_lines(trained):
    rows = read_jsonl(trained / "predictions.jsonl")[::-1]
    Path("new.txt").write_text("\n" + "".join(f"{row['src']}\n" for row in rows) + "never seen")
    a2c.main(a2c.Args(init=trained / "best.pt", predict="new.txt", run_dir="new"))
    first, *texts, last = texts_of("new")
    assert texts == [row["text"] for row in rows] != texts[::-1] and not first and last


def test_load_decodes_as_the_run_did_unless_told_otherwise(trained):
    inputs = [example["src"] for example in TOY["test"][:10]]
    model = load(trained / "best.pt", "cpu")
    assert model.generate(inputs) == texts_of(trained)
    assert model.generate([" ", inputs[3]]) == ["", texts_of(trained)[3]] and model.generate([]) == []
    assert model.args.eval_beam_size == 3
    greedy = load(trained / "best.pt", "cpu", beam_size=1).generate(inputs)
    short = load(trained / "best.pt", "cpu", beam_size=1, max_length=2).generate(inputs)
    assert [text.split() for text in short] == [text.split()[:2] for text in greedy]

    # As the release saved it.
    released = Checkpoint.load(trained / "best.pt")
    released.path = Path("released.pt")
    del released.model["decoding"], released.model["actor_sizes"]
    del released.model["settings"], released.model["source"]["rules"], released.model["target"]["rules"]
    released.save()
    model = load("released.pt", "cpu")
    assert model.args.eval_beam_size == 1 and model.generate(inputs) == greedy

    with pytest.raises(InputError, match="list of inputs"):
        model.generate("one string")
    with pytest.raises(InputError, match=r"inputs\[0\]: expected a text"):
        model.generate([None])
    with pytest.raises(InputError, match="beam_size"):
        load(trained / "best.pt", beam_size=0)


def test_the_mask_against_repeats(flags):
    rewrite(lambda row: row | {"refs": ["a a b b c"]})
    train(a2c, flags, xe_epochs=15, eval_every=30, rl_epochs=0, critic_epochs=0, mask_repeats=True)
    for beam in (1, 3):
        plain, masked = (
            load("run/last.pt", "cpu", beam_size=beam, **options).generate(["select"])[0].split()
            for options in ({"mask_repeats": False}, {})
        )
        assert plain == [*"aabbc"] and len(masked) == len(set(masked))
        assert beam > 1 or masked[0] == "a"  # a beam may find that the empty output is the likeliest one left
    assert all(len(text.split()) == len(set(text.split())) for text in texts_of("run"))


def test_fields_name_the_columns_of_every_file(flags):
    rewrite(lambda row: {"q": {"sql": row["src"]}, "said": row["refs"][0]})
    fields = ("src=q.sql", "refs=said")
    results = train(a2c, flags, fields=fields, eval_files=("data/test.jsonl",), rl_epochs=0)
    assert results["after_rl"]["test_file"] == results["after_rl"]["test"]
    a2c.main(a2c.Args(init="run/best.pt", predict="data/test.jsonl", run_dir="new", fields=fields[:1]))
    for folder in ("run", "new"):
        sources = [row["src"] for row in read_jsonl(Path(folder, "predictions.jsonl"))]
        assert sources == [example["src"] for example in TOY["test"][:10]]


def test_an_exported_model_and_a_loaded_one_write_what_the_run_did(flags):
    import transformers

    flags = without(flags, "width") | {"model": tiny_hugging_face("t5", "t5"), "prompt": "say {src}", "critic_width": 4}
    flags |= {"mask_repeats": True, "max_source_length": 99, "kl_coef": 0.1, "micro_batch_size": 5, "rl_epochs": 0.5}
    train(a2c, flags, xe_epochs=1)
    inputs = [example["src"] for example in TOY["test"][:10]]
    assert load("run/best.pt", "cpu").generate(inputs) == texts_of("run") and all(texts_of("run"))

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("run/model")
    written = model.generate(**tokenizer([f"say {text}" for text in inputs], padding=True, return_tensors="pt"))
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    assert [" ".join(text.split()) for text in texts] == texts_of("run")
    assert json.loads(Path("run/config.json").read_text())["args"]["lr"] == 1e-4


# Flags. Those of the losses are in test_updates.py


def test_each_phase_has_its_length_and_its_learning_rate(flags):
    rates = {"xe_lr": 0.04, "retriever_lr": 0.03, "critic_lr": 0.02, "lr": 0.01, "anneal_lr": False}
    lengths = {"retriever_epochs": 0.5, "xe_epochs": 1, "critic_epochs": 2, "rl_steps": 3, "search_epochs": 2.5}
    results = train(a2c, without(flags, "rl_epochs") | RETRIEVAL | rates | lengths)
    ends = {row["phase"]: row["global_step"] for row in metrics("run")}
    assert ends == {"retriever": 1, "judge": 2, "xe": 4, "critic": 8, "rl": 11, "searcher": 16, "xe_searcher": 21}
    assert results["rl_updates"] == 3 and len(logged("run", "rl", "charts/critic_grad_norm")) == 3
    for phase, rate in {"retriever": 0.03, "judge": 0.03, "xe": 0.04, "critic": 0.02, "rl": 0.01}.items():
        assert logged("run", phase, "charts/learning_rate")[-1] == pytest.approx(rate)


def test_both_optimisers_anneal_in_rl_and_the_seed_changes_the_run(flags):
    flags |= {"rl_epochs": 2, "lr": 0.01, "critic_lr": 0.02, "optimizer": "sgd"}
    train(a2c, flags)
    for name, peak in {"optimizer": 0.01, "critic_optimizer": 0.02}.items():
        group = weights("run/last.pt", name)["param_groups"][0]
        assert group["lr"] == pytest.approx(peak / 4) and "nesterov" in group
    train(a2c, flags, run_dir="other", seed=2, rl_epochs=0)
    assert not same(weights("run/xe.pt"), weights("other/xe.pt"))


def test_the_kl_penalty_holds_the_actor_near_its_start(flags):
    flags |= {"baseline": "group", "lr": 0.02, "rl_epochs": 8, "eval_every": 8, "anneal_lr": False}
    train(a2c, flags, kl_coef=1e-6, run_dir="free")
    train(a2c, flags, kl_coef=10, run_dir="held")
    free, held = (logged(name, "rl", "losses/kl_to_start")[-1] for name in ("free", "held"))
    assert 0 < held < free / 5
    assert "critic" not in torch.load("held/last.pt")["states"]


def test_rl_and_the_critic_run_without_dropout(flags, monkeypatch):
    modes = []
    xe_update, rl_update = a2c.xe_update, a2c.rl_update

    def watched_xe(args, logger, actor, *rest):
        modes.append(actor.training)
        xe_update(args, logger, actor, *rest)

    def watched_rl(args, logger, actor, critic, *rest):
        modes.append(actor.training or critic.training)
        rl_update(args, logger, actor, critic, *rest)

    monkeypatch.setattr(a2c, "xe_update", watched_xe)
    monkeypatch.setattr(a2c, "rl_update", watched_rl)
    train(a2c, flags)
    assert modes == [True] * 4 + [False] * 6


@pytest.mark.parametrize(
    ("given", "held", "expected"),
    [
        ({}, [], {"xe_epochs": 6, "xe_lr": 4e-3, "lr": 5e-4, "critic_epochs": 0.1, "baseline": "both"}),
        ({"reward": "retrieval"}, [], {"xe_epochs": 3, "lr": 1e-3, "retriever_epochs": 4, "search_epochs": 4}),
        ({"model": "t5"}, [], {"xe_lr": 3e-4, "lr": 1e-4, "baseline": "loo"}),
        ({"model": "t5", "lora_rank": 8}, [], {"xe_lr": 1e-3, "lr": 7e-4}),
        (
            {"reward": "retrieval"},
            ["generator", "critic"],
            {"xe_epochs": 0, "critic_epochs": 0.1, "retriever_epochs": 4},
        ),
        ({"reward": "retrieval"}, ["generator", "retriever", "judge", "searcher"], {"search_epochs": 4}),
        (
            {"reward": "retrieval", "rl_steps": 0},
            ["generator", "searcher"],
            {"search_epochs": None, "critic_epochs": 0},
        ),
        ({"reward": "retrieval", "rl_steps": 0, "xe_epochs": 1}, ["generator", "searcher"], {"search_epochs": 4}),
    ],
)
def test_the_defaults_that_depend_on_other_flags(given, held, expected):
    train_split = Split()
    train_split.examples = [{}] * 100_000
    data = SimpleNamespace(train=train_split, has_refs=True, min_count=2, target=SimpleNamespace(max_length=50))
    args = a2c.Args(**given)
    a2c.fill_in_defaults(args, data, held, args.rl_steps != 0)
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize(("extra", "limit"), [({}, 50), (RETRIEVAL, 20)], ids=["bleu", "retrieval"])
def test_the_default_length_limit_is_the_rewards_and_is_recorded(extra, limit, flags, monkeypatch):
    rewrite(lambda row: row | {"refs": ["word " * 60]})
    monkeypatch.setattr(Run, "steps", lambda *_, **__: sys.exit(9))
    with pytest.raises(SystemExit):
        train(a2c, flags | extra, max_length=None)
    settings = json.loads(Path("run/config.json").read_text())["args"]
    assert (settings["max_length"], settings["max_source_length"]) == (limit, 120)
    assert all(settings[name] is not None for name in settings if name.endswith(("lr", "epochs")))


def test_a_plateau_lowers_the_logged_rate(flags):
    valid = Path("data/valid.jsonl")  # backwards, so that learning soon makes its perplexity worse
    write_jsonl(valid, [row | {"refs": [" ".join(row["refs"][0].split()[::-1])]} for row in read_jsonl(valid)])
    train(a2c, flags, anneal_lr=False, plateau_decay=0.5, xe_lr=0.3, xe_epochs=6, rl_epochs=0, critic_epochs=0)
    rows, rate, previous = metrics("run"), 0.3, np.inf
    for row in rows:
        assert row.get("charts/learning_rate", rate) == pytest.approx(rate)
        if "valid/perplexity" in row:
            rate, previous = rate * 0.5 ** (row["valid/perplexity"] > previous), row["valid/perplexity"]
    assert rows[-2]["charts/learning_rate"] < 0.3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gamma 1.5", "--gamma"), ("--gamma 0", "--gamma"), ("--temperature 0", "--temperature"),
        ("--samples 1", "Raise --samples"), ("--samples 1 --baseline group", "Raise --samples"),
        ("--width 15", "width of 15 must be even"),
        ("--reward retrieval --pool-size 1", "--pool-size"),
        ("--data nowhere", "--data nowhere"), ("--eval-files nowhere", "nowhere"), ("--predict data", "needs --init"),
        ("--source-vectors nowhere", "nowhere"), ("--min-count 9999", "--min-count"), ("--init other.pt", "captioning"),
    ],
)  # fmt: skip
def test_a_mistake_ends_with_status_2_and_its_name(words, message, flags, monkeypatch, capsys):
    torch.save(
        {"format": 1, "model": {"task": "captioning", "words": [], "image_encoder": []}, "states": {}, "progress": {}},
        "other.pt",
    )
    monkeypatch.setattr(sys, "argv", ["script", *command_line(flags), *words.split()])
    with pytest.raises(SystemExit) as stop:
        launch(a2c.main, a2c.Args)
    assert stop.value.code == 2 and message in capsys.readouterr().err
    assert not Path("run").exists()


# Stopping, and going on


def test_final_is_the_last_policy_and_not_the_best(whole):
    _, folder, results = whole
    last_validation = [row for row in metrics(folder) if row["phase"] == "rl" and "valid/mrr" in row][-1]
    assert all(last_validation[f"valid/{name}"] == score for name, score in results["final"]["valid"].items())
    perplexities = {results[stage]["test"]["perplexity"] for stage in ("before_rl", "after_rl")}
    assert results["final"]["test"]["perplexity"] not in perplexities


@pytest.mark.parametrize(
    ("phase", "number", "how"),
    [
        ("retriever", 3, terminate), ("judge", 1, crash), ("xe", 1, crash), ("critic", 3, terminate),
        ("rl", 1, crash), ("searcher", 1, crash), ("xe_searcher", 3, crash),
    ],
)  # fmt: skip
def test_a_run_stopped_in_any_phase_resumes_exactly(phase, number, how, whole):
    """Each phase has 4 updates."""
    flags, folder, results = whole
    stop_before(a2c, flags, phase, number, how)
    resumed = train(a2c, flags)
    assert_same_run("run", folder)
    assert resumed | {"seconds": 0} == results | {"seconds": 0}


def test_a_released_run_that_stopped_in_the_search_reports_no_final_rather_than_a_wrong_one(whole):
    flags, _, results = whole
    stop_before(a2c, flags, "searcher", 1, terminate)
    last = Checkpoint.load(Path("run/last.pt"))
    del last.progress["notes"]["final"]
    last.save()
    resumed = train(a2c, flags)
    assert not resumed["final"] and resumed["after_rl"] == results["after_rl"]


def test_a_resumed_run_keeps_the_splitting_that_it_began_with(flags, monkeypatch):
    rewrite(lambda row: row | {"refs": ["نعم، لا؟ ok."]})
    with monkeypatch.context() as patch:
        patch.setattr("common.pairs.data.RULES", 1)  # as the release did
        stop_before(a2c, flags, "xe", 1, terminate)
    train(a2c, flags)
    train(a2c, flags, run_dir="new", xe_epochs=0, rl_epochs=0)
    resumed, new = (Checkpoint.load(Path(name, "best.pt")).model["target"]["words"] for name in ("run", "new"))
    assert "نعم،" in resumed and "نعم" in new


def test_a_run_in_two_parts_equals_a_run_in_one(whole):
    flags, _, results = whole
    train(a2c, flags, run_dir="first", rl_epochs=0, critic_epochs=None, search_epochs=0)
    flags = flags | {"xe_epochs": None, "retriever_epochs": None}
    second = train(a2c, flags, init="first/xe.pt")
    assert second["after_rl"] == results["after_rl"] and second["final"] == results["final"]


def test_test_data_changes_no_weight(whole):
    flags, folder, results = whole
    shutil.copytree(flags["data"], "data")
    write_jsonl(Path("data/test.jsonl"), TOY["test"][50:70])
    other = train(a2c, flags, data="data")
    assert metrics("run") == metrics(folder) and other["after_rl"]["valid"] == results["after_rl"]["valid"]


def test_no_weights_are_scored_twice_and_untrained_ones_not_at_all(flags, monkeypatch):
    calls = []
    evaluate_pairs = a2c.evaluate_pairs

    def recording(actor, split, beam_size, *rest, **options):
        total = sum(weight.double().sum().item() for weight in actor.parameters())
        calls.append((total, split.examples[0]["id"], beam_size))
        return evaluate_pairs(actor, split, beam_size, *rest, **options)

    monkeypatch.setattr(a2c, "evaluate_pairs", recording)
    train(a2c, flags | RETRIEVAL, control_beam_size=2)
    assert len(calls) == len(set(calls))
    assert next(row["global_step"] for row in metrics("run") if "valid/mrr" in row) == 10  # 4 + 4 + an epoch of 2


def test_the_first_input_is_printed_as_the_model_reads_it(flags, capsys):
    rewrite(lambda row: row | {"src": f"select {row['id']} from cars"})
    train(a2c, flags, tokenized="yes", min_count=2, max_source_length=3, xe_epochs=0, rl_epochs=0, critic_epochs=0)
    assert f"\n  select <unk> from\nIts first reference: {TOY['train'][0]['refs'][0]}\n" in capsys.readouterr().out


def test_rows_with_one_input_and_different_columns_keep_their_own_lines(flags):
    write_jsonl(Path("data/test.jsonl"), [TOY["test"][0] | {"id": name} for name in "ab"])
    data = load_data("data")
    evaluation = Evaluation({}, [{"id": "a", "text": "one"}, {"id": "b", "text": "two"}])
    assert prediction_files(data, {"test": evaluation})["predictions.tsv"] == "a\tone\nb\ttwo\n"


def test_a_run_whose_input_column_must_now_be_named_is_told_so_and_resumes(flags, monkeypatch, refusal):
    rewrite(lambda row: {"src": row["src"], "question": "why?", "answer": row["refs"][0]})
    whole = train(a2c, flags, fields=("src=src",), run_dir="whole")
    with monkeypatch.context() as patch:  # as earlier releases chose it
        patch.setattr("common.pairs.files.input_columns", lambda *_: ["src"])
        stop_before(a2c, flags, "rl", 1, terminate)
    assert "the input is src or question" in refusal(a2c, {"run_dir": "run"})
    assert train(a2c, {"run_dir": "run", "fields": ("src=src",)})["after_rl"] == whole["after_rl"]
