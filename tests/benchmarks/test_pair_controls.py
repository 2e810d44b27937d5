"""The controls for text pairs: a beam with a length penalty, and code search through a sentence encoder."""

import itertools
import json
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import code_search, length_penalty
from benchmarks.run_groups import Record
from benchmarks.table import lead
from common.decoding import beam_search
from common.errors import InputError
from common.models.generator import Generator
from common.padding import END, PAD, START
from common.pairs.splits import Side
from examples import title_reward

from helpers import train
from small_runs import small_run


class Bigrams(Generator):
    """Each input is a table of the next token's logits, by the previous token."""

    def encode(self, inputs):
        return {"table": inputs}

    def start(self, memory, max_length):
        return {}

    def step(self, memory, state, previous, position):
        return memory["table"][range(len(previous)), previous], state


def test_a_wide_penalised_beam_is_exhaustive_search():
    model, tables = Bigrams(), torch.randn(30, 7, 7)
    sequences = [[*s, END, PAD, PAD][:3] for n in range(4) for s in itertools.product([4, 5, 6], repeat=n)]
    log_probs = model.sampling_logits(tables.flatten(0, 1).clone()).log_softmax(1).view_as(tables)

    def exact(table, sequence, alpha):
        tokens = [token for token in sequence if token != PAD]
        return sum(table[pair] for pair in itertools.pairwise([START, *tokens])) / len(tokens) ** alpha

    lengths = []
    for alpha in (0, 1, 2):
        found = length_penalty.penalised_beam_search(model, model.encode(tables), len(sequences), 3, alpha)
        assert found.tolist() == [max(sequences, key=lambda s: exact(table, s, alpha)) for table in log_probs]
        lengths.append((found != PAD).sum())
    assert lengths[0] < lengths[1] < lengths[2]


def test_without_a_penalty_a_narrow_beam_is_plain_beam_search():
    model, memory = Bigrams(), {"table": torch.randn(30, 9, 9)}
    plain = beam_search(model, memory, 3, 6)[:, 0]
    assert torch.equal(length_penalty.penalised_beam_search(model, memory, 3, 6, 0), plain)


def test_with_alpha_0_the_control_scores_as_the_runs_own_beam():
    script, flags = small_run("a2c_seq2seq")
    results = train(script, flags, xe_epochs=12, rl_epochs=0)
    length_penalty.main(length_penalty.Args("run", alphas=(0,)))
    run = Record("run")
    assert run.per_example("length_penalty", "text") == run.per_example("control", "text")
    assert run.scores("length_penalty")["bleu"] == pytest.approx(results["control"]["test"]["bleu"])
    assert lead([(run, "control")], [(run, "length_penalty")], "bleu", draws=5) == pytest.approx([0, 0, 0])


def test_the_length_penalty_refuses_another_task():
    script, flags = small_run("scst")
    train(script, flags, rl_epochs=0)
    with pytest.raises(InputError, match=r"not a run of a2c_seq2seq\.py"):
        length_penalty.main(length_penalty.Args("run"))


def test_rare_words_are_those_of_the_code_that_are_rarest_in_titles():
    side = Side({"words": ["how", "select", "from", "pivot", "rare"], "tokenized": True, "rules": 2}, 20)
    assert code_search.rare_words("select col0 from tab0 pivot select", side, side) == "pivot from select"


def test_the_mix_is_chosen_on_validation_alone():
    right, wrong = torch.tensor([[1.0, 0.0]] * 2), torch.tensor([[0.0, 1.0]] * 2)
    good_on_valid = {"valid": right, "test": wrong}
    good_on_test = {"valid": wrong, "test": right}
    assert code_search.mixed_ranks(good_on_valid, good_on_test).tolist() == [0.5, 0.5]
    assert code_search.mixed_ranks(good_on_test, good_on_valid).tolist() == [0.5, 0.5]


@pytest.mark.usefixtures("real_data")
def test_real_titles_as_annotations_find_every_snippet(monkeypatch):
    monkeypatch.setattr(code_search, "ENCODERS", {"minilm": code_search.ENCODERS["minilm"]})
    script, flags = small_run("a2c_seq2seq")
    retrieval = {"reward": "retrieval", "retriever_width": 4, "retriever_epochs": 1, "search_epochs": 1}
    results = train(script, flags | retrieval, rl_epochs=0)
    for path in Path("run").glob("predictions*.jsonl"):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps(row | {"text": row["refs"][0]}) + "\n" for row in rows))

    code_search.main(code_search.Args("run"))
    run = Record("run")
    assert run.scores("after_rl")["annotation_minilm"] == 1
    assert run.scores("after_rl")["search_minilm"] > run.scores("code_alone")["search_minilm"] + 0.2
    assert run.scores("code_alone")["search_minilm"] == pytest.approx(results["after_rl"]["test"]["search_by_input"])
    assert run.scores("before_rl")["annotation_minilm"] < 1


@pytest.mark.usefixtures("real_data")
def test_a_sentence_is_encoded_as_the_mean_of_its_states_whatever_its_batch():
    texts = ["how to join two tables on a date column", "sum", "sum"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(title_reward.MODEL)
    model = transformers.AutoModel.from_pretrained(title_reward.MODEL)
    for text, vector in zip(texts, title_reward.SentenceEncoder(title_reward.MODEL)(texts), strict=True):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach()
        torch.testing.assert_close(vector, mean / mean.norm(), atol=1e-5, rtol=0)


@pytest.mark.usefixtures("real_data")
def test_the_title_reward_pays_for_a_paraphrase_and_not_for_a_constant():
    examples = [{"refs": ["delete duplicate rows"]}, {"refs": ["convert a string to a date"]}]
    paraphrases = title_reward.found_by_title(["remove repeated records", "parse text as datetime"], examples)
    constant = title_reward.found_by_title(["sql query sql"] * 2, examples)
    assert paraphrases["title"].min() > 0.3
    assert constant["title"].sum().item() == pytest.approx(0, abs=1e-5)
    assert constant["repeats"].tolist() == pytest.approx([-0.15, -0.15])
