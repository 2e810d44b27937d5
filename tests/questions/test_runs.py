"""discriminator_rl.py from end to end."""

import importlib.util
import json
import math
import sys
from pathlib import Path

import pytest
import sacrebleu
import torch

import common.evaluation
import common.questions.predict
import discriminator_rl as script
from common import load
from common.errors import InputError
from common.questions.toy import toy_questions

from helpers import (
    ROOT,
    assert_same_run,
    before_update,
    metrics,
    read_jsonl,
    same,
    stop_before,
    terminate,
    train,
    weights,
    write_jsonl,
)
from questions.setups import DISCRIMINATORS
from small_runs import main_locals
from tiny_models import CHAT_TEMPLATE, tiny_hugging_face

SKIPPED = {f"{name}_epochs": None for name in ("xe", *DISCRIMINATORS)}
NO_DISCRIMINATORS = SKIPPED | {"xe_epochs": 2} | {f"{name}_gamma": 0 for name in DISCRIMINATORS}
TOY = toy_questions()


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """For a run of a second or so, with 2 updates in an epoch. The passages differ in length."""
    folder = tmp_path_factory.mktemp("data")
    for split, examples in TOY.items():
        kept = examples[: 16 if split == "train" else 6]
        rows = [example | {"context": example["context"] + " So" * n} for n, example in enumerate(kept)]
        write_jsonl(folder / f"{split}.jsonl", rows)
    sizes = {"width": 16, "embed_width": 16, "discriminator_width": 8, "batch_size": 8}
    lengths = {"max_length": 9, "window": 10, "passage_length": 12, "control_beam_size": 0}
    epochs = dict.fromkeys([*SKIPPED, "rl_epochs"], 2)
    return {"data": str(folder), "run_dir": "run", "cuda": False, "xe_lr": 0.03} | sizes | lengths | epochs


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    """The folder of a finished run with those flags, and a KL penalty."""
    folder = tmp_path_factory.mktemp("whole")
    train(script, flags, run_dir=str(folder), kl_coef=0.1)
    return folder


@pytest.fixture(scope="module")
def fluent(flags, tmp_path_factory):
    """The folder of a run whose questions differ from each other, and that decodes with a beam."""
    folder = tmp_path_factory.mktemp("fluent")
    train(script, flags | NO_DISCRIMINATORS, run_dir=str(folder), xe_epochs=20, rl_epochs=0, eval_beam_size=3)
    return folder


def read_json(*path):
    return json.loads(Path(*path).read_text())


def logged(folder, name):
    return [row[name] for row in metrics(folder) if name in row]


def calls_of(monkeypatch, owner, name):
    """A list that gets the arguments of every call."""
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or function(*args, **options))
    return calls


def test_rl_raises_the_toy_reward_by_asking_for_details():
    sizes = {"width": 48, "embed_width": 32, "discriminator_width": 48}
    rates = {"xe_lr": 0.02, "discriminator_lr": 0.02, "lr": 3e-3}
    epochs = {"xe_epochs": 4, "fluency_epochs": 1, "relevance_epochs": 1, "answerability_epochs": 3}
    results = train(
        script,
        {"run_dir": "run", "eval_limit": 100, "eval_every": 200, "max_length": 12, "control_beam_size": 0}
        | sizes
        | rates
        | epochs,
    )
    before, after = (results[stage]["test"] for stage in ("before_rl", "after_rl"))
    assert results["metric"] == "reward" and after["reward"] > before["reward"] + 0.2
    assert after["answerability"] > before["answerability"] + 0.2 and after["distinct"] > 0.9
    rows = read_jsonl(Path("run/predictions.jsonl"))
    assert sum(row["text"].rstrip("?").split()[-1] in row["context"] for row in rows) > 95  # copied, in its own case
    bleu = sacrebleu.corpus_bleu([row["text"] for row in rows], [[row["question"] for row in rows]], lowercase=True)
    assert after["bleu4"] == pytest.approx(bleu.score)
    assert after["asks_when"] == sum(row["text"].startswith("When") for row in rows) / 100

    audit = read_json("run/audit.json")
    means = audit["means"]
    for cheat in ("mismatched", "shuffled", "repeated", "copied"):
        assert means["gold"]["reward"] > means[cheat]["reward"] + 1

    # Nearly half of the toy's real questions are vague and no cloze is, so their mean rewards can be close.
    # A cloze must still not win clearly, the classifier must reject it, and RL's detailed questions must earn more.
    assert "cloze questions beat the real ones on reward" not in audit["warnings"]
    assert means["gold"]["relevance"] > means["cloze"]["relevance"] + 0.2
    assert results["after_rl"]["valid"]["reward"] > means["cloze"]["reward"] + 1


def test_the_loops_follow_their_flags(flags, monkeypatch):
    discriminator_updates = calls_of(monkeypatch, script, "discriminator_backward")
    supervised_updates = calls_of(monkeypatch, script, "xe_backward")
    rl_updates = calls_of(monkeypatch, script, "rl_update")
    samplings = calls_of(monkeypatch, script, "sample")
    epochs = {"fluency_epochs": 0.5, "relevance_epochs": 1, "answerability_epochs": 1.5, "rl_epochs": 0.5}
    rates = {"discriminator_lr": 0.25, "xe_lr": 0.125, "lr": 0.5, "anneal_lr": False}
    loops = {"curriculum_epochs": 1, "window": 99, "rl_steps": 5, "nll_every": 3, "samples": 3, "micro_batch_size": 5}
    results = train(script, flags | epochs | rates | loops)

    # Only the classifier sees false questions.
    seen = [(name, questions.shape[1]) for _, _, name, _, _, questions in discriminator_updates]
    assert seen == [("fluency", 1)] + [("relevance", 6)] * 2 + [("answerability", 1)] * 3

    lengths = [n for *_, batch in supervised_updates[:4] for n in (batch.source[:, 0] != 0).sum(1).tolist()]
    assert lengths[:16] == sorted(lengths[16:]) != lengths[16:]
    assert [update[-1] for update in rl_updates] == [True, False, False, True, False] and results["rl_updates"] == 5
    assert [(len(memory["h"]), samples) for _, memory, samples, *_ in samplings] == [(5, 3), (3, 3)] * 5

    rates = {(row["phase"], row["charts/learning_rate"]) for row in metrics("run") if "charts/tokens" in row}
    assert rates == {(name, 0.25) for name in DISCRIMINATORS} | {("xe", 0.125), ("rl", 0.5)}


def test_the_seed_and_the_generators_flags_reach_the_checkpoint(flags, whole):
    rows = [example | {"tags": ["x"] * len(example["context"].split())} for example in TOY["train"][:16]]
    write_jsonl(Path("tagged.jsonl"), rows)
    untrained = flags | NO_DISCRIMINATORS | {"data": "tagged.jsonl", "xe_epochs": 0, "rl_epochs": 0}
    untrained |= dict.fromkeys(["position_feature", "case_feature", "copy", "coverage"], False) | {"tag_feature": True}
    train(script, untrained)
    train(script, untrained, seed=2, run_dir="other")
    assert not same(weights("run/xe.pt"), weights("other/xe.pt"))

    ours, usual = weights("run/xe.pt"), weights(whole / "xe.pt")
    assert ours.keys() - usual.keys() == {"features.tag.weight"}
    assert usual.keys() - ours.keys() == {
        "features.position.weight",
        "features.case.weight",
        "gate.weight",
        "gate.bias",
    }
    assert ours["from_history.weight"].shape[1] == usual["from_history.weight"].shape[1] - 1


def test_every_default_is_resolved_in_the_record(flags, whole):
    train(script, flags | SKIPPED, init=str(whole / "xe.pt"), rl_epochs=0, xe_lr=None, width=192, relevance_gamma=0)
    expected = dict.fromkeys(SKIPPED, 0) | {"lr": 5e-4, "xe_lr": 3e-3, "width": 16}
    assert read_json("run/config.json")["args"].items() >= expected.items()

    # A discriminator with a weight of 0 is neither used nor saved.
    assert torch.load("run/best.pt")["states"].keys() == {"generator", "fluency", "answerability"}
    assert "relevance" not in read_json("run/results.json")["after_rl"]["test"]


def test_the_kl_penalty_is_to_the_model_before_rl(flags):
    train(script, flags | NO_DISCRIMINATORS, kl_coef=0.01, eval_every=1, lr=0.05)
    first, *later = logged("run", "losses/kl_to_start")
    assert first == pytest.approx(0, abs=1e-6) and min(later) > 1e-3


@pytest.mark.parametrize("rule", [{"perplexity_weight": 3}, {"selection": "ratio", "fluency_alpha": 1e3}], ids=str)
def test_each_checkpoint_is_the_best_by_its_own_rule(rule, flags):
    results = train(script, flags | rule, xe_epochs=6, xe_lr=0.1, rl_epochs=6, lr=0.03, nll_weight=0)

    def validations(prefix):
        rows = [row for row in metrics("run") if any(name.startswith(prefix) for name in row)]
        return [{name.removeprefix(prefix): value for name, value in row.items()} for row in rows]

    rows = validations("valid/")
    supervised = min(rows[:6], key=lambda row: row["perplexity"])
    rl = [supervised, *rows[6:]]  # RL's checkpoints compete with the model that it began from
    rules = {
        "fluency": (validations("valid_fluency/"), lambda row: -row["perplexity"]),
        "relevance": (validations("valid_relevance/"), lambda row: row["ranked"]),
        "answerability": (validations("valid_answerability/"), lambda row: row["f1"]),
        "xe": (rows[:6], lambda row: -row["perplexity"]),
        "best_bleu": (rl, lambda row: row["bleu4"]),
        "best": (rl, lambda row: row["reward"] - 3 * math.log(row["perplexity"])),
    }
    if "selection" in rule:
        rules["best"] = rl, lambda row: row["positive"] / row["perplexity"]
    for name, (candidates, key) in rules.items():
        assert torch.load(f"run/{name}.pt")["progress"]["valid"].items() <= max(candidates, key=key).items()

    assert not same(weights("run/best.pt"), weights("run/last.pt"))
    assert results["after_rl"]["valid"] == torch.load("run/best.pt")["progress"]["valid"]
    assert results["final"]["valid"].items() <= rows[-1].items()
    assert results["final"]["test"] != results["after_rl"]["test"]


def test_a_plateau_lowers_the_logged_rate(flags):
    plateaus = {"anneal_lr": False, "plateau_decay": 0.5, "plateau_patience": 1}
    train(script, flags | NO_DISCRIMINATORS | plateaus, rl_epochs=6, lr=0.5, copy_penalty=0)
    rates = [row["charts/learning_rate"] for row in metrics("run") if "charts/episodic_return" in row]
    assert rates[0] == 0.5 and rates[-1] < 0.5 and rates == sorted(rates, reverse=True)


def test_without_updates_a_checkpoint_scores_as_in_its_run(flags, whole):
    results = train(script, flags | SKIPPED, init=str(whole / "best.pt"), rl_epochs=0)
    assert results["before_rl"] == results["after_rl"] == read_json(whole, "results.json")["after_rl"]


@pytest.mark.parametrize(
    ("phase", "number", "how"),
    [
        ("fluency", 3, "crash"), ("relevance", 1, "signal"), ("answerability", 3, "nan"),
        ("xe", 1, "crash"), ("rl", 1, "nan"),
    ],
)  # fmt: skip
def test_a_kill_or_a_nan_in_any_phase_loses_nothing(phase, number, how, flags, whole, monkeypatch):
    """Each phase has 4 updates."""

    def spoil(stateful):
        for weight in stateful.get(phase, stateful.get("generator")).parameters():
            weight.data.fill_(torch.nan)

    actions = {"crash": lambda _: sys.exit(9), "signal": terminate, "nan": spoil}
    before_update(monkeypatch, phase, number, actions[how])
    with pytest.raises(FloatingPointError if how == "nan" else SystemExit):
        train(script, flags, kl_coef=0.1)
    resumed = train(script, flags, kl_coef=0.1)
    assert_same_run("run", whole)
    assert resumed | {"seconds": 0} == read_json(whole, "results.json") | {"seconds": 0}


def test_a_run_in_two_parts_equals_a_run_in_one(flags, whole):
    second = train(script, flags | SKIPPED, init=str(whole / "xe.pt"), kl_coef=0.1)
    assert second["after_rl"] == read_json(whole, "results.json")["after_rl"]
    assert same(weights("run/last.pt"), weights(whole / "last.pt"))
    assert {row["phase"] for row in metrics("run") if "charts/tokens" in row} == {"rl"}


def test_neither_test_data_nor_the_columns_names_change_a_weight(flags, whole):
    Path("data").mkdir()
    for split in TOY:
        examples = TOY["test"][50:70] if split == "test" else read_jsonl(Path(flags["data"], f"{split}.jsonl"))
        rows = [{"id": e["id"], "p": e["context"], "qa": {"q": e["question"], "a": e["answer"]}} for e in examples]
        write_jsonl(Path("data", f"{split}.jsonl"), rows)
    train(script, flags, data="data", fields=("context=p", "question=qa.q", "answer=qa.a"), kl_coef=0.1)
    assert metrics("run") == metrics(whole)


def test_predict_and_load_write_as_the_run_did_and_keep_the_order_and_the_blanks(fluent):
    rows = read_jsonl(fluent / "predictions.jsonl")[::-1]
    expected = ["", *(row["text"] for row in rows)]
    assert expected[1:] != expected[:0:-1]
    records = [{"context": " ", "answer": ""}, *({"context": row["context"], "answer": row["answer"]} for row in rows)]
    assert load(fluent / "best.pt", "cpu").generate(records) == expected

    write_jsonl(Path("new.jsonl"), [{"p": record["context"], "a": record["answer"]} for record in records])
    predict = {"init": fluent / "best.pt", "predict": "new.jsonl", "fields": ("context=p", "answer=a"), "cuda": False}
    script.main(script.Args(**predict, run_dir="new"))
    assert Path("new/predictions.txt").read_text().splitlines() == expected

    script.main(script.Args(**predict, run_dir="short", max_length=2, eval_beam_size=2))
    short = load(fluent / "best.pt", "cpu", max_length=2, beam_size=2).generate(records)
    assert Path("short/predictions.txt").read_text().splitlines() == short
    assert [len(text.split()) for text in short] == [0, 2, 2, 2, 2, 2, 2]


def test_load_takes_the_runs_beam_and_opens_a_checkpoint_without_settings(fluent, monkeypatch):
    saved = torch.load(fluent / "best.pt")
    del saved["model"]["settings"], saved["model"]["rules"], saved["model"]["decoding"]
    del saved["model"]["reading"]["answer"]
    torch.save(saved, "released.pt")
    searches = calls_of(monkeypatch, common.evaluation, "beam_search")
    for path in (fluent / "best.pt", "released.pt"):
        assert load(path, "cpu").generate([{"context": "Ada built a bridge in 1889.", "answer": 1889}])[0]
    assert [search[2:4] for search in searches] == [(3, 9), (1, 30)]


def test_what_generate_refuses(fluent):
    writer = load(fluent / "best.pt", "cpu")
    assert writer.generate([]) == []
    mistakes = [
        ("Ada built a bridge.", "takes a list"), (["Ada built a bridge."], 'example 0 has no "answer"'),
        ([{"text": "Ada"}], 'input 0 needs a "context"'), ([{"context": "Ada", "answer": ["Ada"]}], "are strings"),
    ]  # fmt: skip
    for inputs, message in mistakes:
        with pytest.raises(InputError, match=message):
            writer.generate(inputs)
    with pytest.raises(InputError, match="beam_size"):
        load(fluent / "best.pt", "cpu", beam_size=0)


def test_plain_passages_need_a_model_without_answers(flags, fluent):
    Path("new.txt").write_text("Ada built a bridge.\n")
    train(script, flags | NO_DISCRIMINATORS, answer="none", xe_epochs=8, rl_epochs=0)
    script.main(script.Args(init="run/best.pt", predict="new.txt", run_dir="new", cuda=False))
    (row,) = read_jsonl(Path("new/predictions.jsonl"))
    assert row["text"] and load("run/best.pt", "cpu").generate(["Ada built a bridge."]) == [row["text"]]
    with pytest.raises(InputError, match='example 1 has no "answer"'):
        script.main(script.Args(init=fluent / "best.pt", predict="new.txt", run_dir="new"))


SUBCLASS = """
class Mine(PointerGenerator):
    def __init__(self, *args, **sizes):
        super().__init__(*args, **sizes)
        self.scale = nn.Parameter(torch.ones(()))

    def encode(self, inputs):
        memory = super().encode(inputs)
        return memory | {"states": self.scale * memory["states"]}


def choose_model(args, built_in=choose_model):
    return Mine, built_in(args)[1]
"""

# Written from the docstring of `choose_model`. It has settings of its own, no attention, and cannot copy.
NEW_CLASS = """
from common.padding import known


class Mine(Generator):
    def __init__(self, vocab_size, tag_count, dropout, hidden):
        super().__init__()
        self.words = nn.Embedding(vocab_size, hidden, PAD)
        self.scale = nn.Parameter(torch.ones(()))
        self.cell = nn.GRUCell(hidden, hidden)
        self.head = nn.Linear(hidden, vocab_size)

    def encode(self, source):
        return {"passage": self.scale * self.words(known(source[:, 0], len(self.words.weight))).sum(1)}

    def start(self, memory, max_length):
        return {"h": memory["passage"].tanh()}

    def step(self, memory, state, previous, position):
        h = self.cell(self.words(previous), state["h"])
        return self.head(h), {"h": h}


def choose_model(args):
    return Mine, {"hidden": 12}
"""


def edited_copy(monkeypatch, addition):
    """The script with more code before its run, where that replaces any function of the same name."""
    source = (ROOT / "discriminator_rl.py").read_text()
    assert source.count("\ndef main(") == 1
    Path("mine.py").write_text(source.replace("\ndef main(", f"{addition}\n\ndef main("))
    spec = importlib.util.spec_from_file_location("mine", Path("mine.py").absolute())
    mine = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "mine", mine)
    spec.loader.exec_module(mine)
    return mine


@pytest.mark.parametrize("code", [SUBCLASS, NEW_CLASS], ids=["subclass", "new class"])
def test_a_generator_class_of_a_copy_trains_resumes_predicts_and_loads(code, flags, monkeypatch):
    mine = edited_copy(monkeypatch, code)
    flags = flags | NO_DISCRIMINATORS | {"min_count": 2}  # so that some words are outside the vocabulary
    stop_before(mine, flags, "rl", 3)
    results = mine.main(mine.Args(run_dir="run"))
    assert results["rl_updates"] == 4
    assert weights("run/last.pt")["scale"] != weights("run/xe.pt")["scale"] != 1

    again = train(mine, flags, init="run/best.pt", xe_epochs=None, rl_epochs=0, run_dir="again")
    assert again["before_rl"] == results["after_rl"]

    rows = read_jsonl(Path("run/predictions.jsonl"))
    texts = [row["text"] for row in rows]
    mine.main(mine.Args(init="run/best.pt", predict=f"{flags['data']}/test.jsonl", run_dir="new", cuda=False))
    assert Path("new/predictions.txt").read_text().splitlines() == texts
    assert load("run/best.pt", "cpu", generator_class=mine.Mine).generate(rows) == texts
    with pytest.raises(InputError, match="generator_class=Mine"):
        load("run/best.pt", "cpu")


def test_a_copy_picks_best_by_a_score_of_its_own(flags, monkeypatch):
    """The perplexity rises in RL, so the built-in score would not pick the last update."""
    mine = edited_copy(monkeypatch, "def rl_score(args, scores):\n    return scores['perplexity']")
    results = train(mine, flags | NO_DISCRIMINATORS, xe_epochs=6, lr=0.1, nll_weight=0, eval_every=1)
    perplexities = logged("run", "valid/perplexity")[-4:]
    assert results["after_rl"]["valid"]["perplexity"] == max(perplexities) > results["before_rl"]["valid"]["perplexity"]


def test_a_discriminators_checkpoint_skips_only_its_own_phase(flags, whole):
    started_from = flags | SKIPPED | {"init": str(whole / "fluency.pt"), "relevance_gamma": 0}
    args = main_locals(script, started_from).args
    assert args.fluency_epochs == args.relevance_epochs == 0
    assert args.answerability_epochs > 0 and args.xe_epochs > 0


def test_a_lone_test_file_is_scored_whole_and_never_trained_on(flags, whole, refusal):
    Path("only").mkdir()
    write_jsonl(Path("only/test.jsonl"), read_jsonl(Path(flags["data"], "test.jsonl")))
    evaluation = flags | SKIPPED | {"data": "only", "init": str(whole / "best.pt"), "rl_epochs": 0}
    for training in ({"rl_epochs": 1}, {"xe_epochs": 1}, {"fluency_epochs": 1}, {"init": str(whole / "last.pt")}):
        assert "train" in refusal(script, evaluation | training) and not Path("run").exists()

    scores = train(script, evaluation)["after_rl"]["test"]
    expected = read_json(whole, "results.json")["after_rl"]["test"]
    del expected["constant_rouge_l"]  # the constant question comes from the training split
    assert scores == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("sep", "built <unk:Rome> in <end> <unk:Rome>"), ("none", "<unk:Ada> built <unk:Rome> <end>")],
)
def test_the_first_input_is_printed_as_the_model_reads_it(answer, expected, capsys):
    first = {"context": "Ada built Rome in a day", "answer": "Rome", "question": "What was built?"}
    second = {"context": "Bob built it in a week", "answer": "it", "question": "What?"}
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in TOY for example in (first, second)])
    main_locals(script, {"data": "a.jsonl", "window": 3, "min_count": 2, "answer": answer, "cuda": False})
    assert f"\n  {expected}\nIts first reference: What was built?\n" in capsys.readouterr().out


def test_template_options_take_effect_on_a_checkpoint_and_another_prompt_is_refused(flags, monkeypatch, capsys):
    model = tiny_hugging_face("llama", "llama")
    Path(model, "chat_template.jinja").write_text("{{ mood | default('calm') }}:" + CHAT_TEMPLATE)
    flags = flags | NO_DISCRIMINATORS | {"xe_epochs": 0, "rl_epochs": 0, "eval_limit": 1, "window": 3, "max_length": 2}
    train(script, flags, model=model, prompt="ask:{answer}")
    assert "\n  calm:<turn>system:be kind</turn><turn>user:ask:" in capsys.readouterr().out

    train(script, flags, init="run/best.pt", template_options=("mood='wild'",), run_dir="more")
    assert "\n  wild:<turn>" in capsys.readouterr().out

    def prompt_read(**changes):
        write_jsonl(Path("new.jsonl"), [{"context": "a b", "answer": "b"}])
        calls = calls_of(monkeypatch, common.questions.predict, "decode")
        script.main(script.Args(predict="new.jsonl", run_dir="new", cuda=False, **changes))
        return calls[0][1].first_input()

    assert prompt_read(init="more/best.pt").startswith("wild:")
    assert prompt_read(init="more/best.pt", template_options=("mood='sad'",)).startswith("sad:")
    with pytest.raises(InputError, match=r"--prompt tell:\{answer\}: the model of --init has ask:"):
        prompt_read(init="run/best.pt", prompt="tell:{answer}")


def test_a_mistake_ends_with_status_2_and_its_name(flags, whole, refusal):
    write_jsonl(Path("bare.jsonl"), [example | {"answer": ""} for example in TOY["train"][:20]])
    pretrained = {"fluency_epochs": None, "fluency_model": flags["data"]}
    mistakes = [
        ({"samples": 1}, "--samples must be 2 or more"),
        ({"temperature": 0}, "--temperature"),
        ({"plateau_decay": 2}, "--plateau-decay"),
        ({"width": 15}, "15 must be even"),
        ({"width": 192, "init": whole / "best.pt"}, "--width 192: the model of --init has 16"),
        ({"predict": "bare.jsonl"}, "needs --init"),
        ({"min_count": 9999}, "--min-count"),
        ({"relevance_epochs": 0}, "untrained"),
        ({"data": "bare.jsonl"}, "contains its answer"),
        ({"data": "bare.jsonl", "tag_feature": True}, '"tags"'),
        (pretrained, f"--fluency-model {flags['data']}: cannot load"),
    ]
    for change, message in mistakes:
        assert message in refusal(script, flags | change) and not Path("run").exists()


def test_hotpotqas_own_file_trains_in_every_phase(real_data):
    sizes = {"width": 32, "embed_width": 32, "discriminator_width": 8, "batch_size": 8, "control_beam_size": 0}
    lengths = {f"{name}_epochs": 0.3 for name in DISCRIMINATORS} | {"xe_epochs": 2, "rl_steps": 2, "eval_limit": 4}
    flags = {"data": str(real_data / "hotpotqa"), "run_dir": "run", "cuda": False} | sizes | lengths
    results = train(script, flags)

    untrained = train(script, flags | NO_DISCRIMINATORS, xe_epochs=0, rl_steps=0, run_dir="untrained")
    assert results["before_rl"]["valid"]["perplexity"] < untrained["before_rl"]["valid"]["perplexity"] / 2
    assert results["rl_updates"] == 2
