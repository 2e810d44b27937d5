"""The scorer's values and gradients, against autograd on the plain formulas."""

import copy

import pytest
import torch
from torch.nn.functional import pad

from common import scoring
from common.models.generator import MASKED_LOGIT, take_rows
from common.padding import END, PAD, START, UNKNOWN
from common.pairs.seq2seq import Seq2Seq
from common.scoring import teacher_force

from helpers import gradient

SOURCES = torch.tensor([[4, 5, 6, END], [7, END, PAD, PAD]])
TOKENS = torch.tensor([[[4, 5, END, PAD], [6, 6, 7, 4]], [[END, PAD, PAD, PAD], [7, 5, 4, END]]])  # 12 tokens
WEIGHTS = torch.linspace(-1, 2, TOKENS.numel()).view(TOKENS.shape)


@pytest.fixture
def model():
    return Seq2Seq((8, 8), 0.0, 6, 6, 1, "concat", attention=True, input_feeding=False, modern=True)


def score(model, **options):
    return teacher_force(model, model.encode(SOURCES), TOKENS, **options)


def plain_log_probs(model, temperature):
    """[B, K, T, V], without the scorer."""
    rows = TOKENS.flatten(0, 1)
    memory = take_rows(model.encode(SOURCES), torch.tensor([0, 0, 1, 1]))
    logits = model(memory, pad(rows, (1, -1), value=START)) / temperature
    logits = logits.index_fill(2, torch.tensor([PAD, START, UNKNOWN]), MASKED_LOGIT)
    return logits.log_softmax(2).unflatten(0, TOKENS.shape[:2])


@pytest.mark.parametrize("slice_size", [None, 5, 1])
@pytest.mark.parametrize("temperature", [1, 0.6])
@pytest.mark.parametrize("names", [["log_prob"], ["entropy"], ["kl"], ["log_prob", "entropy", "kl"]], ids="+".join)
def test_values_and_gradients_are_those_of_the_plain_formulas(model, names, temperature, slice_size):
    other = copy.deepcopy(model).requires_grad_(False)
    other.head.bias.add_(torch.randn(8))
    log_p = plain_log_probs(model, temperature)
    plain = {
        "log_prob": log_p.gather(3, TOKENS[..., None])[..., 0],
        "entropy": -(log_p.exp() * log_p).sum(3),
        "kl": (log_p.exp() * (log_p - plain_log_probs(other, temperature))).sum(3),
    }
    scored = score(model, temperature=temperature, slice_size=slice_size)
    ours = {
        "log_prob": scored.log_prob(),
        "entropy": scored.entropy(),
        "kl": scored.kl(score(other, temperature=temperature, slice_size=slice_size)),
    }

    expected = sum(plain[name] for name in names) * (TOKENS != PAD)
    actual = sum(ours[name] for name in names)
    torch.testing.assert_close(actual, expected)
    wanted = gradient(model, (WEIGHTS * expected).sum())
    assert wanted.norm() > 0.1
    torch.testing.assert_close(gradient(model, (WEIGHTS * actual).sum()), wanted)


def test_short_and_long_rows_are_read_apart_for_the_same_scores(model, monkeypatch):
    """A CPU reads two groups, and a GPU one."""
    shapes = []

    def log_prob():
        def outputs(memory, previous):
            shapes.append(previous.shape)
            return model.outputs(memory, previous)

        return teacher_force(model, model.encode(SOURCES), TOKENS.clone(), outputs_of=outputs).log_prob()

    apart = log_prob()
    monkeypatch.setattr(scoring, "_short_and_long", lambda rows, lengths: [rows])
    torch.testing.assert_close(log_prob(), apart)
    assert shapes == [(1, 1), (3, 4), (4, 4)]


def test_the_head_gets_only_real_tokens_and_no_more_than_a_slice(model):
    rows = []
    model.head.register_forward_hook(lambda layer, inputs, logits: rows.append(len(logits)))
    score(model, slice_size=5).log_prob()
    assert max(rows) == 5 and sum(rows) == 12


def test_no_slice_of_logits_is_kept_for_the_backward_pass(model):
    scored = score(model, slice_size=5)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        scored.entropy()
    assert kept and (5, 8) not in kept


def test_a_slice_is_recomputed_with_the_random_state_of_its_device(model, monkeypatch):
    """torch saves the state of each device that it finds among a checkpoint's arguments."""
    devices = []

    def infer_device_type(*arguments):
        devices.append([x.device for x in arguments if isinstance(x, torch.Tensor)])
        return "cpu"

    monkeypatch.setattr(torch.utils.checkpoint, "_infer_device_type", infer_device_type)
    score(model, slice_size=5).log_prob()
    assert devices == [[TOKENS.device]] * 3


def test_tokens_that_change_in_place_are_scored_anew(model):
    tokens = TOKENS.clone()
    teacher_force(model, model.encode(SOURCES), tokens)
    tokens[1, 0] = TOKENS[1, 1]
    log_prob = teacher_force(model, model.encode(SOURCES), tokens).log_prob()
    torch.testing.assert_close(log_prob[1, 0], log_prob[1, 1])


def test_it_works_in_inference_mode(model):
    with torch.inference_mode():
        log_prob = teacher_force(model, model.encode(SOURCES), TOKENS.clone()).log_prob()
    torch.testing.assert_close(log_prob, score(model).log_prob())
