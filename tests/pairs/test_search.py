"""The bag-of-words retrievers, and the controls beside the search with annotations."""

import pytest
import torch

from common.pairs.retriever import Retriever

from defaults.test_splits import quick_run
from helpers import train


@pytest.fixture
def retrieval():
    script, flags = quick_run("a2c_seq2seq")
    bag = {"retriever_model": "bag", "retriever_width": 16, "retriever_batch_size": 8, "retriever_lr": 0.05}
    return script, flags | bag | {"reward": "retrieval", "retriever_epochs": 2, "search_epochs": 2, "eval_every": 9}


def test_an_untrained_bag_matches_the_words_that_both_sides_have():
    retriever = Retriever(["pivot", "union", "how"], ["select", "union", "pivot"], 128, dropout=0, bag=True)
    words = torch.tensor([[4], [5], [6]])
    cosines = retriever.query(words) @ retriever.document(words).T
    assert cosines[:2].argmax(1).tolist() == [2, 1]


def test_a_bag_learns_the_toy_task(retrieval):
    script, _ = retrieval
    flags = {"reward": "retrieval", "retriever_model": "bag", "width": 8, "embed_width": 8, "run_dir": "run"}
    flags |= {"xe_epochs": 0, "rl_epochs": 0, "search_epochs": 0, "control_beam_size": 0, "eval_limit": 100}
    train(script, flags, retriever_epochs=1, retriever_width=32, cuda=False)
    assert torch.load("run/retriever.pt", weights_only=True)["progress"]["valid"]["mrr"] > 0.7


def test_the_supervised_search_is_that_of_a_run_without_rl(retrieval):
    script, flags = retrieval
    results = train(script, flags, lr=0.05)
    without_rl = train(script, flags, rl_epochs=0, run_dir="supervised")
    for name in ("search_by_input", "search_by_input_twice"):
        assert results["before_rl"]["test"][name] == without_rl["after_rl"]["test"][name]
    assert "search_by_annotation" in results["before_rl"]["test"]
    assert torch.load("run/xe_searcher.pt", weights_only=True)["states"].keys() == {"xe_searcher"}


def test_a_checkpoint_brings_its_kind_of_retriever(retrieval, refusal):
    script, flags = retrieval
    first = train(script, flags, rl_epochs=0)
    again = {"data": flags["data"], "reward": "retrieval", "init": "run/best.pt", "rl_epochs": 0, "run_dir": "again"}
    assert train(script, again)["after_rl"] == first["after_rl"]
    assert "--retriever-model lstm" in refusal(script, again | {"retriever_model": "lstm", "run_dir": "other"})
