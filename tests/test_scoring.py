"""The scorer's hand-written gradients, against autograd on the plain formulas."""

import copy

import pytest
import torch
from torch.nn.functional import pad

from common.models.generator import NEVER, take_rows
from common.padding import END, PAD, START, UNKNOWN, Packing
from common.pairs.seq2seq import Seq2Seq
from common.scoring import teacher_force, teacher_force_in_slices, teacher_force_with

from helpers import gradient

SOURCES = torch.tensor([[4, 5, 6, END], [7, END, PAD, PAD]])
TOKENS = torch.tensor([[[4, 5, END, PAD], [6, 6, 7, 4]], [[END, PAD, PAD, PAD], [7, 5, 4, END]]])  # 12 tokens
WEIGHTS = torch.linspace(-1, 2, TOKENS.numel()).view(TOKENS.shape)


@pytest.fixture
def model():
    return Seq2Seq((8, 8), 0.0, 6, 6, 1, "concat", attention=True, input_feeding=False, modern=True)


def whole(model, **options):
    return teacher_force(model, model.encode(SOURCES), TOKENS, **options)


def slices(model, size=5, **options):
    return teacher_force_in_slices(model, model.encode(SOURCES), TOKENS, size, **options)


def loss_of(scored):
    return (WEIGHTS * scored.log_prob()).sum()


def plain_log_probs(model, temperature):
    """[B, K, T, V], without the scorer."""
    rows = TOKENS.flatten(0, 1)
    packing = Packing(torch.ones_like(rows, dtype=torch.bool))
    memory = take_rows(model.encode(SOURCES), torch.tensor([0, 0, 1, 1]))
    logits = packing.unpack(model(memory, pad(rows, (1, -1), value=START), packing)) / temperature
    logits = logits.index_fill(2, torch.tensor([PAD, START, UNKNOWN]), NEVER)
    return logits.log_softmax(2).unflatten(0, TOKENS.shape[:2])


@pytest.mark.parametrize("temperature", [1, 0.6])
@pytest.mark.parametrize("names", [["log_prob"], ["entropy"], ["kl"], ["log_prob", "entropy", "kl"]], ids="+".join)
def test_values_and_gradients_are_those_of_the_plain_formulas(model, names, temperature):
    other = copy.deepcopy(model).requires_grad_(False)
    other.head.bias.add_(torch.randn(8))
    log_p = plain_log_probs(model, temperature)
    plain = {
        "log_prob": log_p.gather(3, TOKENS[..., None])[..., 0],
        "entropy": -(log_p.exp() * log_p).sum(3),
        "kl": (log_p.exp() * (log_p - plain_log_probs(other, temperature))).sum(3),
    }
    scored = whole(model, temperature=temperature)
    ours = {
        "log_prob": scored.log_prob(),
        "entropy": scored.entropy(),
        "kl": scored.kl(whole(other, temperature=temperature)),
    }

    expected = sum(plain[name] for name in names) * (TOKENS != PAD)
    actual = sum(ours[name] for name in names)
    torch.testing.assert_close(actual, expected)
    wanted = gradient(model, (WEIGHTS * expected).sum())
    assert wanted.norm() > 0.1
    torch.testing.assert_close(gradient(model, (WEIGHTS * actual).sum()), wanted)


def test_every_way_of_scoring_takes_the_temperature(model):
    options = {"forbid": False, "temperature": 0.5}
    expected = whole(model, **options).log_prob()
    assert not torch.allclose(expected, whole(model, forbid=False).log_prob())
    torch.testing.assert_close(sum(scored.log_prob() for scored in slices(model, **options)), expected)

    def twice(*arguments):
        return model(*arguments), model(*arguments)

    scored, _ = teacher_force_with(twice, model.encode(SOURCES), TOKENS, temperature=0.5)
    torch.testing.assert_close(scored.log_prob(), expected)


def one_by_one(model):
    for scored in slices(model):
        loss_of(scored).backward()


def listed_first(model):
    for scored in reversed(list(slices(model))):
        loss_of(scored).backward()


def summed(model):
    sum(loss_of(scored) for scored in slices(model)).backward()


def two_passes_for_each(model):
    for scored in slices(model):
        (loss_of(scored) / 2).backward(retain_graph=True)
        (loss_of(scored) / 2).backward()


def zipped_on_one_memory(model):
    memory = model.encode(SOURCES)
    both = [teacher_force_in_slices(model, memory, TOKENS, 5) for _ in range(2)]
    for first, second in zip(*both, strict=False):
        ((loss_of(first) + loss_of(second)) / 2).backward()
    return both  # the second is still suspended


@pytest.mark.parametrize("loop", [one_by_one, listed_first, summed, two_passes_for_each, zipped_on_one_memory])
def test_slices_give_the_whole_gradient_however_they_are_looped(model, loop):
    expected = gradient(model, loss_of(whole(model)))
    model.zero_grad()
    _alive = loop(model)
    torch.testing.assert_close(gradient(model), expected)


def test_a_kl_term_from_zipped_slices(model):
    start = copy.deepcopy(model).requires_grad_(False)
    start.head.bias.add_(torch.randn(8))
    expected = gradient(model, whole(model).kl(whole(start)).sum())
    model.zero_grad()
    for anchor, scored in zip(slices(start), slices(model), strict=False):
        scored.kl(anchor).sum().backward()
    torch.testing.assert_close(gradient(model), expected)


@pytest.mark.parametrize("used", [{0}, {0, 1}, {0, 2}, {2}], ids=str)
@pytest.mark.parametrize("listed", [False, True])
def test_slices_that_are_left_out_cost_only_their_own_gradient(model, used, listed):
    with torch.no_grad():
        masks = [scored.log_prob() != 0 for scored in slices(model)]
    mask = sum(masks[n] for n in used)
    expected = gradient(model, (WEIGHTS * mask * whole(model).log_prob()).sum())

    model.zero_grad()
    for n, scored in enumerate(list(slices(model)) if listed else slices(model)):
        if n in used:
            loss_of(scored).backward()
        if n == max(used):
            break
    torch.testing.assert_close(gradient(model), expected)


def test_a_step_while_gradients_are_held_is_refused(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    unfinished = slices(model)
    loss_of(next(unfinished)).backward()
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1).step()  # another network may step
    with pytest.raises(RuntimeError, match="Finish the loop"):
        optimizer.step()

    unfinished.close()
    optimizer.step()
    assert all(weight.grad is not None for weight in model.parameters())


def test_the_usual_loop_goes_through_the_model_once(model):
    passes = []
    model.encoder.words.weight.register_hook(passes.append)
    one_by_one(model)
    assert len(passes) == 1
