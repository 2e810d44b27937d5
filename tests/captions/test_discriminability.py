"""The photo retriever, and the reward terms that keep captions specific."""

from types import SimpleNamespace

import pytest
import torch
from captions.loading import caption_data, whole

import beam_baseline
import scst
from common.captions import retriever
from common.captions.evaluate import evaluate_captions
from common.captions.retriever import PhotoRetriever
from common.padding import END, FIRST_WORD, PAD, START

from helpers import read_jsonl, train
from small_runs import main_locals


@pytest.fixture
def data(flags):
    return caption_data(**flags)


def fit_retriever(data):
    return PhotoRetriever(data.train, seed=1)


def as_tokens(data, *captions):
    rows = [[FIRST_WORD + data.vocabulary.words.index(word) for word in text.split()] + [END] for text in captions]
    return torch.tensor([row + [PAD] * (7 - len(row)) for row in rows])


def test_a_more_specific_caption_has_a_higher_probability(data):
    batch = data.train.batch([0])  # a red dog
    tokens = as_tokens(data, "a red dog runs", "a dog runs", "a cat runs")
    specific, vague, wrong = fit_retriever(data).log_prob(batch, tokens[None])[0]
    assert 0 > specific > vague > wrong


def test_a_captions_probabilities_add_up_to_one_over_the_photos(data):
    batch = whole(data.train)
    tokens = as_tokens(data, "a dog sits").expand(len(data.train), 1, -1)
    log_probs = fit_retriever(data).log_prob(batch, tokens)
    assert log_probs.exp().sum().item() == pytest.approx(1, abs=1e-4)


def test_only_captions_that_tell_photos_apart_find_them(flags):
    data = caption_data(**flags, eval_limit=4)  # a dog, a cat, a fox and a pig
    tokens = as_tokens(data, "a dog runs", "a cat sits", "a pig runs", "")
    assert fit_retriever(data).finds_photo(data.valid, tokens.tolist()).tolist() == [
        True,
        True,
        False,
        False,
    ]


def test_a_large_split_is_sampled_evenly():
    assert retriever._even_sample(48, 4).tolist() == [0, 12, 24, 36]
    assert retriever._even_sample(3, 4).tolist() == [0, 1, 2]


@pytest.mark.parametrize("script", [scst, beam_baseline])
def test_the_reward_is_the_weighted_sum_of_its_terms(script, data):
    tokens = as_tokens(data, "a dog runs", "a dog a dog a dog")[None]
    finder = SimpleNamespace(log_prob=lambda *_: torch.tensor([[-1.0, -4.0]]))
    args = script.Args(cider_weight=2, discriminability_weight=0.5, repeat_penalty=0.1)
    rewards = script.reward_terms(args, lambda *_: torch.ones(1, 2), finder, data.train.batch([0]), tokens)["reward"]
    assert rewards[0].tolist() == pytest.approx([2 - 0.5, 2 - 2 - 3 * 0.1])


@pytest.mark.parametrize("script", [scst, beam_baseline])
def test_the_reward_brings_out_the_colour_that_references_mostly_omit(script, flags, tmp_path):
    flags |= {"xe_epochs": 20, "eval_every": 120, "rl_epochs": 10, "lr": 3e-3, "control_beam_size": 0}
    results = train(script, flags, cider_weight=0, discriminability_weight=1)
    control = train(
        script, flags, run_dir="control", init="run/xe.pt", xe_epochs=0, discriminability_weight=1e-9, kl_coef=0
    )
    assert results["final"]["test"]["finds_photo"] > results["before_rl"]["test"]["finds_photo"]
    assert results["final"]["test"]["finds_photo"] > control["final"]["test"]["finds_photo"]
    found = [row["finds_photo"] for row in read_jsonl(tmp_path / "run/predictions.jsonl")]
    assert sum(found) / len(found) == pytest.approx(results["after_rl"]["test"]["finds_photo"])


def test_the_validation_loss_is_the_cross_entropy_of_the_references(data, flags):
    model = main_locals(scst, flags).model.eval()
    valid = data.valid
    losses = []
    for image in range(len(valid)):
        batch = valid.batch([image])
        memory = model.encode(batch.inputs)
        for reference in batch.targets[0]:
            state = model.start(memory, len(reference))
            previous = torch.tensor([START])
            for t, token in enumerate(reference[reference != PAD]):
                logits, state = model.step(memory, state, previous, t)
                losses.append(-logits[0].log_softmax(0)[token].item())
                previous = token[None]
    loss = evaluate_captions(model, valid, 1, []).scores["xe_loss"]
    assert loss == pytest.approx(sum(losses) / len(losses), rel=1e-5)


@pytest.mark.parametrize("script", [scst, beam_baseline])
def test_encoder_dropout_varies_the_memory_and_leaves_the_decoder_alone(script, data, flags):
    model = main_locals(script, flags).model
    batch = whole(data.train)
    for dropout in (True, False):
        first, second = (script.encode(script.Args(encoder_dropout=dropout), model, batch) for _ in range(2))
        assert torch.equal(first["image"], second["image"]) != dropout
        assert not model.training
