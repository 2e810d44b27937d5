"""The networks of discriminator_rl.py, and the mathematics of its rewards and updates."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn

import discriminator_rl as script
from common.decoding import beam_search, sample
from common.metrics.spans import best_span, span_f1, span_log_prob
from common.models.encoder import Encoder, Words
from common.padding import END, PAD, START, UNKNOWN
from common.questions.audit import audit
from common.questions.build import build_discriminators, build_generator
from common.questions.data import Lexicon, Split, load_questions
from common.questions.false_questions import with_false_questions
from common.scoring import teacher_force, teacher_force_with_attention

from helpers import OneDevice, frozen, gradient

EXAMPLES = [
    {"id": 1, "context": "a Zed b Zed", "answer": "b", "question": "a Zed rare"},
    {"id": 2, "context": "Yon", "answer": "Yon", "question": "b"},
    {"id": 3, "context": "b a a Xi Psi b", "answer": "Omega", "question": "Psi Omega b a"},
]
SHAPES = [
    {}, {"answer": "enc"}, {"answer": "none", "case_feature": False}, {"copy": False}, {"coverage": False},
]  # fmt: skip
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def setup(examples=EXAMPLES, device="cpu", **flags):
    args = script.Args(**{"width": 8, "embed_width": 6, "discriminator_width": 8, "max_length": 5} | flags)
    lexicon, device = Lexicon(["a", "b"], [], tokenized=True), torch.device(device)
    model = build_generator(args, lexicon, None, device).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
        model.head.weight.mul_(0.5)  # so that samples vary
    batch = Split("", examples, lexicon, args, device).batch(torch.arange(len(examples)))
    return args, model, batch, build_discriminators(args, lexicon, None, device)


def every_question(length):
    """All that can be written for the first example: a, b, and Zed from place 1."""
    rows = (s for n in range(length + 1) for s in itertools.product([4, 5, 6 + 1], repeat=n))
    return torch.tensor([(*s, END, *[PAD] * length)[:length] for s in rows])[None]


def test_the_gru_is_torchs():
    encoder, theirs = Encoder(Words(9, 5), 8, 1, "concat", 0, False, gru=True), nn.GRU(5, 4, bidirectional=True)
    with torch.no_grad():
        for d, suffix in enumerate(("l0", "l0_reverse")):
            layer = encoder.layers[0]
            values = layer.from_input[d].T, layer.from_hidden[d].T, layer.bias[d, 0], torch.zeros(12)
            for name, value in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), values, strict=True):
                getattr(theirs, f"{name}_{suffix}").copy_(value)
    tokens = torch.tensor([[4, 5, 0, 0], [6, 7, 8, 4]])
    states, _, h, _ = encoder(tokens)
    expected, last = theirs(encoder.words(tokens[0, :2]))
    torch.testing.assert_close((states[0, :2], h[0, 0]), (expected, last.flatten()))


@every_shape
def test_cached_steps_equal_teacher_forcing_and_batch_mates_change_nothing(shape, fixed_shapes):
    _, model, batch, _ = setup(**shape)
    memory = model.encode(batch.source)
    tokens = model.to_tokens(memory, batch.question)
    forced = teacher_force(model, memory, tokens, forbid=False).log_prob()[:, 0]
    for n, example in enumerate(EXAMPLES):
        alone = model.encode(setup([example], **shape)[2].source)
        state, previous = model.start(alone, 5), torch.tensor([START])
        for t, token in enumerate(tokens[n, 0][tokens[n, 0] != PAD]):
            logits, state = model.step(alone, state, previous, t)
            previous = token[None]
            assert logits.log_softmax(1)[0, token].item() == pytest.approx(forced[n, t].item(), abs=1e-5)
    fixed_shapes()
    torch.testing.assert_close(
        teacher_force(model, model.encode(batch.source), tokens, forbid=False).log_prob()[:, 0], forced
    )


@pytest.mark.parametrize("answer", ["sep", "enc", "none"])
def test_the_mixture_sums_to_1_and_copies_only_the_passage(answer):
    _, model, batch, _ = setup(answer=answer)
    memory = model.encode(batch.source)
    assert model.to_tokens(memory, batch.question)[:, 0].tolist() == [
        [4, 6 + 1, UNKNOWN, END, PAD], [5, END, PAD, PAD, PAD], [6 + 4, UNKNOWN, 5, 4, END],
    ]  # fmt: skip
    mixture = model.step(memory, model.start(memory, 5), torch.full((3,), START), 0)[0].exp()
    torch.testing.assert_close(mixture.sum(1), torch.ones(3))
    assert [(row > 1e-9).nonzero()[:, 0].tolist() for row in mixture[:, 6:]] == [[1], [0], [3, 4]]
    with torch.no_grad():
        model.gate.bias.fill_(50)
        model.energy.weight.zero_()  # it always copies, and from every place alike
    mixture = model.step(memory, model.start(memory, 5), torch.full((3,), START), 0)[0].exp()
    torch.testing.assert_close(mixture[0, [4, 5, 6 + 1]], torch.tensor([0.25, 0.25, 0.5]))


def test_sampling_and_search_follow_the_distribution_that_is_scored():
    _, model, batch, _ = setup(EXAMPLES[:1])
    memory, questions = model.encode(batch.source), every_question(2)
    exact = teacher_force(model, memory, questions).log_prob().sum(2)[0].exp().detach()
    drawn = (sample(model, memory, 40_000, 2)[0, :, None] == questions[0]).all(2).float().mean(0)
    assert exact.sum() == pytest.approx(1) and drawn.sum() == pytest.approx(1)
    torch.testing.assert_close(drawn, exact, atol=0.008, rtol=0)
    assert torch.equal(beam_search(model, memory, 9, 2)[0, :3], questions[0, exact.topk(3).indices])
    assert batch.texts(model.to_ids(memory, torch.tensor([[[6 + 1, 4, END]]]))) == ["Zed a"]


@pytest.mark.parametrize(("answer", "blind"), [("none", True), ("enc", False), ("sep", False)])
def test_only_answer_none_hides_the_answer(answer, blind):
    _, model, batch, _ = setup([EXAMPLES[0], EXAMPLES[0] | {"answer": "a"}], answer=answer, position_feature=blind)
    one, other = teacher_force(model, model.encode(batch.source), torch.tensor([[[4, END]]] * 2)).log_prob()
    assert torch.allclose(one, other) == blind


def test_the_coverage_loss_is_the_specs():
    args, model, batch, _ = setup(coverage_weight=0.7)
    memory = model.encode(batch.source)
    scored, attention = teacher_force_with_attention(model, memory, model.to_tokens(memory, batch.question))
    expected = 0
    for steps, question in zip(attention[:, 0], batch.question[:, 0], strict=True):
        for t in range(1, int((question != PAD).sum()) + 1):
            assert steps[t - 1].sum().item() == pytest.approx(1)
            expected += torch.minimum(steps[t - 1], steps[: t - 1].sum(0) / max(1, t - 1)).sum()
    loss, _ = script._supervised_loss(args, model, batch)
    torch.testing.assert_close(loss, (0.7 * expected - scored.log_prob().sum()) / 3)


def test_the_papers_advantages():
    """Perplexity 8, relevance 0.9 and a best span of 0.75 give 0.4 + 1.6094 + 0.6931."""
    args, _, batch, _ = setup(EXAMPLES[:1], fluency_gamma=0.2, log_perplexity=False, span="best", epsilon=1e-16)
    args.relevance_gamma = args.answerability_gamma = 1
    reading = torch.tensor([[[[0.1, 0.9, 0.0], [0.375, 0.0, 0.625]]]]).log(), torch.tensor([[[0, 0]]])
    fixed = {
        "fluency": lambda *_: torch.tensor([[math.log(8)]]),
        "relevance": lambda *_: torch.tensor([[0.9]]).logit(),
        "answerability": lambda *_: reading,
    }
    assert script._rewards(args, fixed, batch, batch.question)["reward"].item() == pytest.approx(2.7026, abs=1e-4)
    args.span, args.log_perplexity = "gold", True
    expected = 0.2 * math.log(10 / 8) + math.log(5) + math.log(0.5 / (1 - 0.0375**0.5))
    assert script._rewards(args, fixed, batch, batch.question)["reward"].item() == pytest.approx(expected)


@pytest.mark.parametrize(("given", "balanced"), [([2, 1, 1, -1], [1.5, 0.75, 0.75, -0.25]), ([3, -3], [2, -1])])
def test_sign_balancing(given, balanced):
    assert script._balance_signs(torch.tensor(given).float()).tolist() == pytest.approx(balanced)


def test_repeats_and_truncation_cost():
    questions = torch.tensor([[[4, 5, 4, END, PAD, PAD], [4, 5, 4, 5, 4, END], [4, 4, 4, 4, 5, 6]]])
    rewards = script._rewards(script.Args(repeat_penalty=1, truncation_penalty=10), {}, None, questions)
    assert rewards["reward"][0].tolist() == pytest.approx([0, -2, -12])


def test_the_focal_loss():
    probabilities, questions = torch.tensor([[0.8, 0.3, 0.9]]), torch.tensor([[[4], [5], [PAD]]])
    expected = (-(0.2**2) * math.log(0.8) - 0.6 * 0.3**2 * math.log(0.7)) / 2
    assert script._focal_loss(lambda *_: probabilities.logit(), None, questions).item() == pytest.approx(expected)


def test_the_best_span_is_that_of_an_exhaustive_search():
    log_probs = (3 * torch.randn(30, 2, 90)).log_softmax(2)
    for row, span in zip(log_probs, best_span(log_probs), strict=True):
        first, last = row.tolist()
        score, *expected = max((first[i] + last[j], i, j) for i in range(90) for j in range(i, min(i + 64, 90)))
        assert span.tolist() == expected and span_log_prob(row, span).item() == pytest.approx(score / 2)
    assert span_f1(torch.tensor([[2, 4], [0, 1], [3, 3]]), torch.tensor([3, 3])).tolist() == [0.5, 0, 1]


def test_a_discriminators_score_depends_on_no_other_row():
    args, _, batch, discriminators = setup()
    together = script._rewards(args, discriminators, batch, batch.question.repeat(1, 2, 1))
    for n, example in enumerate(EXAMPLES):
        one = setup([example])[2]
        for name, score in script._rewards(args, discriminators, one, one.question).items():
            torch.testing.assert_close(score.expand(1, 2), together[name][n : n + 1])


@pytest.mark.parametrize("baseline", ["none", "loo"])
def test_the_expected_gradient_is_the_exact_one(baseline, monkeypatch):
    args, model, batch, judges = setup(EXAMPLES[:1], max_length=2, samples=2, baseline=baseline, max_grad_norm=1e9)
    questions, rewards, memory = every_question(2), partial(script._rewards, args, judges), model.encode(batch.source)
    p = teacher_force(model, memory, questions).log_prob().sum(2)[0].exp()
    exact = gradient(model, -(p * rewards(batch, model.to_ids(memory, questions))["reward"][0]).sum())
    expected = torch.zeros_like(exact)
    for i, j in itertools.product(range(len(p)), repeat=2):
        monkeypatch.setattr(script, "sample", lambda *_, pair=(i, j): questions[:, pair])
        script._rl_update(args, model, frozen(model), batch, rewards, False)
        expected += (p[i] * p[j]).item() * gradient(model)
    torch.testing.assert_close(expected, exact, atol=1e-4, rtol=1e-3)


def test_the_rate_falls_on_a_plateau_down_to_its_floor():
    args = script.Args(anneal_lr=False, plateau_decay=0.5, plateau_patience=2, min_lr=0.2)
    scores = [1, 0, 2, 2, 1, 0, 0, 0, 0]
    assert [script._rate(args, 1, 0, 9, scores[:n]) for n in range(10)] == [1] * 5 + [0.5] * 2 + [0.25] * 2 + [0.2]


def test_the_audit_catches_an_exploitable_reward(capsys):
    valid = load_questions(script.Args(), None, torch.device("cpu")).held_out["valid"]

    def rewards(batch, questions):
        in_passage = (questions[..., None] == batch.passage[:, None, None]).any(3) & (questions > END)
        honest = (questions == nn.functional.pad(batch.question, (0, 30))[..., : questions.shape[2]]).all(2).float()
        return {
            "reward": honest,
            "overlap": in_passage.sum(2) / (questions > END).sum(2),
            "long": (questions > END).sum(2),
        }

    found = audit(rewards, valid)
    assert "copied questions beat the real ones on overlap" in found["warnings"]
    assert "repeated questions beat the real ones on long" in found["warnings"]
    assert not any(warning.endswith("reward") or "shuffled" in warning for warning in found["warnings"])
    assert found["means"]["gold"]["reward"] == 1 and "Warning: copied" in capsys.readouterr().out


@every_shape
def test_updates_never_read_the_device_or_mix_devices(shape):
    """The meta device has no values, so any read of one raises."""
    args, model, batch, judges = setup(device="meta", sign_balancing=True, span="best", **shape)
    split = Split("", EXAMPLES, batch.lexicon, args, torch.device("meta"))
    questions = with_false_questions(batch, split, script._NEGATIVES)
    with OneDevice():
        logs = [script._discriminator_update(args, name, d, frozen(d), batch, questions) for name, d in judges.items()]
        logs.append(script._supervised_update(args, model.train(), frozen(model), batch))
        logs.append(script._rl_update(args, model, frozen(model), batch, partial(script._rewards, args, judges), True))
    assert all(value.is_meta for log in logs for value in log.values())
