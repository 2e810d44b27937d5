"""What a newcomer does to a copy of a2c_seq2seq.py, knowing nothing but that file."""

import importlib.util
import sys
from pathlib import Path

import pytest

import a2c_seq2seq as a2c
from common import load
from common.checkpoint import Checkpoint
from common.errors import InputError
from common.models.pretrained import DecoderOnly

from helpers import assert_same_run, metrics, stop_before, terminate, train
from pairs.test_runs import TOY, small_flags, texts_of
from tiny_models import tiny_hugging_face

MIRRORED = """
class Mirrored(Seq2Seq):
    def encode(self, inputs):
        memory = super().encode(inputs)
        return memory | {"states": -memory["states"]}


def choose_model("""

GRU = """
class Gru(Generator):
    def __init__(self, vocab_sizes, dropout, width, scale):
        super().__init__()
        self.scale = scale
        self.source = nn.EmbeddingBag(vocab_sizes[0], width, padding_idx=PAD)
        self.words = nn.Embedding(vocab_sizes[1], width)
        self.cell = nn.GRUCell(width, width)
        self.head = nn.Linear(width, vocab_sizes[1])

    def encode(self, inputs):
        return {"input": self.scale * self.source(inputs)}

    def start(self, memory, max_length):
        return {"h": memory["input"].tanh()}

    def step(self, memory, state, previous, position):
        h = self.cell(self.words(previous) + memory["input"], state["h"])
        return self.head(h), {"h": h}


def choose_model("""
USUAL_MODEL = 'return Seq2Seq, {"width": args.width, **lstm_options(args)}'

POLISH = """    polish = Phase("polish", len(train), args.batch_size, epochs=2)
    for step in run.steps(polish, **networks, **optimizers):
        set_lr(run.logger, optimizer, 0.03)
        xe_update(args, run.logger, actor, optimizer, train.batch(step.index()))
        if step.validation_due:
            validate(polish)

    # Test the last weights"""


@pytest.fixture
def flags():
    return small_flags(Path("data"))


@pytest.fixture
def edited(monkeypatch):
    def copy_with(edits):
        text = Path(a2c.__file__).read_text()
        for old, new in edits.items():
            assert text.count(old) == 1
            text = text.replace(old, new)
        Path("mine.py").write_text(text)
        spec = importlib.util.spec_from_file_location("mine", "mine.py")
        mine = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "mine", mine)
        spec.loader.exec_module(mine)
        return mine

    return copy_with


@pytest.mark.parametrize(
    ("name", "code", "line"),
    [
        ("Mirrored", MIRRORED, USUAL_MODEL.replace("Seq2Seq", "Mirrored")),
        ("Gru", GRU, 'return Gru, {"width": args.width, "scale": 2}'),
    ],
    ids=["subclass", "generator"],
)
def test_an_actor_of_ones_own_trains_resumes_predicts_and_loads(name, code, line, flags, edited):
    mine = edited({"\ndef choose_model(": code, USUAL_MODEL: line})
    stop_before(mine, flags | {"xe_epochs": 10, "eval_every": 20}, "rl", 2, terminate)
    results = mine.main(mine.Args(run_dir="run"))
    again = train(mine, {"data": "data", "init": "run/best.pt", "run_dir": "again", "rl_steps": 1, "critic_epochs": 1})
    assert again["before_rl"] == results["after_rl"]
    mine.main(mine.Args(init="run/best.pt", predict="data/test.jsonl", run_dir="new"))
    loaded = load("run/best.pt", "cpu", generator_class=getattr(mine, name))
    assert type(loaded.model).__name__ == name
    assert loaded.generate([example["src"] for example in TOY["test"][:10]]) == texts_of("new") == texts_of("run")

    # A subclass's weights would fit the stock class, which would write something else.
    with pytest.raises(InputError, match=f"generator_class={name}"):
        load("run/best.pt")
    with pytest.raises(InputError, match=f"is a {name}"):
        a2c.main(a2c.Args(init="run/best.pt", predict="data/test.jsonl", run_dir="stock"))


def test_a_subclass_of_a_pretrained_actor_trains_and_loads(flags, edited):
    subclass = "\nclass Mine(DecoderOnly):\n    pass\n\n\ndef choose_model("
    mine = edited({"\ndef choose_model(": subclass, "else DecoderOnly)": "else Mine)"})
    train(mine, flags, model=tiny_hugging_face("llama", "llama"), xe_epochs=0, rl_epochs=0.5, max_length=3)
    assert type(load("run/best.pt", "cpu", generator_class=mine.Mine).model).__bases__ == (DecoderOnly,)
    with pytest.raises(InputError, match="generator_class=Mine"):
        load("run/best.pt")


def test_a_score_of_ones_own_picks_the_checkpoints(flags, edited):
    own_score = '        evaluation.scores["confusion"] = evaluation.scores["perplexity"]\n        return evaluation\n'
    mine = edited(
        {
            "        return evaluate_pairs(": "        evaluation = evaluate_pairs(",
            "\n    def evaluate_held_out(": f"{own_score}\n    def evaluate_held_out(",
            'xe_metric = "mrr" if is_retrieval else "sentence_bleu"': 'xe_metric = "confusion"',
        }
    )
    results = train(mine, flags, xe_epochs=3)
    scores = [row["valid/confusion"] for row in metrics("run") if "valid/confusion" in row]
    assert results["metric"] == "confusion" and results["after_rl"]["valid"]["confusion"] == max(scores)
    assert Checkpoint.load(Path("run/xe.pt")).progress["global_step"] == 2  # the first, as training lowers the score


def test_an_added_phase_resumes_and_competes_for_best(flags, edited):
    mine = edited({"    # Test the last weights": POLISH})
    results = train(mine, flags, run_dir="whole")
    assert results["rl_updates"] == 4 and results["best_step"] > 10  # 4 supervised, 2 of the critic, and 4 of RL
    stop_before(mine, flags, "polish", 4)
    assert train(mine, flags) | {"seconds": 0} == results | {"seconds": 0}
    assert_same_run("run", "whole")
