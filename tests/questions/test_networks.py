"""The pointer generator and the small discriminators."""

import itertools

import pytest
import torch

import discriminator_rl as script
from common.decoding import beam_search, sample
from common.padding import END, PAD, START, UNKNOWN
from common.questions.data import window_ids
from common.scoring import teacher_force

from helpers import gradient
from questions.setups import make_task, whole_batch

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
    task = make_task(examples, ["a", "b"], True, device, **{"max_length": 5} | flags)
    model = task.model.eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
        model.head.weight.mul_(0.5)  # so that samples vary
    discriminators = script.build_discriminators(task.args, len(task.lexicon), torch.device(device))
    return task.args, model, whole_batch(task.train), discriminators


def every_question(length):
    """All that can be written for the first example: a, b, and Zed from place 1."""
    rows = (s for n in range(length + 1) for s in itertools.product([4, 5, 6 + 1], repeat=n))
    return torch.tensor([(*s, END, *[PAD] * length)[:length] for s in rows])[None]


def plain_log_prob(model, memory, row, window, tokens):
    """One question's log-probability by the paper's equations, one token and one source word at a time."""
    real = memory["padding"][row] == 0
    states, h = memory["states"][row, real], memory["h"][row]
    words = window[: len(states)].tolist()
    rare = (lambda word: model.vocab_size + words.index(word)) if model.gate else (lambda _: UNKNOWN)
    source = torch.tensor([word if word < model.vocab_size else rare(word) for word in words])
    context, covered, total = torch.zeros_like(h), torch.zeros(len(states)), 0
    for previous, token in itertools.pairwise([START, *tokens[tokens != PAD].tolist()]):
        word = model.words(torch.tensor(previous if previous < model.vocab_size else UNKNOWN))
        x_reset, x_keep, x_new = (model.from_word(word) + model.from_context(context)).chunk(3)
        h_reset, h_keep, h_new = model.from_state(h).chunk(3)
        keep = (x_keep + h_keep).sigmoid()
        h = keep * h + (1 - keep) * (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()

        follows = torch.tensor([0.0, *(source[:-1] == previous)])
        history = torch.stack([follows, covered] if model.coverage else [follows], 1)
        energies = model.energy((model.key(states) + model.query(h) + model.from_history(history)).tanh())[:, 0]
        context = energies.softmax(0) @ states
        covered = covered + energies.softmax(0)

        maxout = model.readout(torch.cat([word, h, context])).view(2, -1).amax(0)
        p = model.head(model.norm(maxout)).softmax(0)[token] if token < model.vocab_size else 0
        if model.gate:
            gate = model.gate(torch.cat([h, context])).sigmoid()[0]
            pointer = energies[source != PAD].softmax(0)
            p = (1 - gate) * p + gate * pointer[source[source != PAD] == token].sum()
        total = total + p.log()
    return total


@every_shape
def test_scores_and_gradients_follow_the_plain_equations(shape):
    _, model, batch, _ = setup(**shape)
    memory = model.encode(batch.source)
    tokens = batch.targets
    ours = teacher_force(model, memory, tokens, forbid=False).log_prob().sum((1, 2))

    memory = model.encode(batch.source)
    windows = window_ids(batch.source)
    plain = torch.stack([plain_log_prob(model, memory, row, windows[row], tokens[row, 0]) for row in range(3)])
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(gradient(model, ours.sum()), gradient(model, plain.sum()), atol=1e-4, rtol=1e-4)


@every_shape
def test_cached_steps_equal_teacher_forcing_and_batch_mates_change_nothing(shape):
    _, model, batch, _ = setup(**shape)
    memory = model.encode(batch.source)
    tokens = batch.targets
    forced = teacher_force(model, memory, tokens, forbid=False).log_prob()[:, 0]
    for n, example in enumerate(EXAMPLES):
        alone = model.encode(setup([example], **shape)[2].source)
        state, previous = model.start(alone, 5), torch.tensor([START])
        for t, token in enumerate(tokens[n, 0][tokens[n, 0] != PAD]):
            logits, state = model.step(alone, state, previous, t)
            previous = token[None]
            assert logits.log_softmax(1)[0, token].item() == pytest.approx(forced[n, t].item(), abs=1e-5)


@pytest.mark.parametrize("answer", ["sep", "enc", "none"])
def test_the_mixture_copies_only_the_passage(answer):
    _, model, batch, _ = setup(answer=answer)
    memory = model.encode(batch.source)
    assert batch.targets[:, 0].tolist() == [
        [4, 6 + 1, UNKNOWN, END, PAD], [5, END, PAD, PAD, PAD], [6 + 4, UNKNOWN, 5, 4, END],
    ]  # fmt: skip
    logits = model.step(memory, model.start(memory, 5), torch.full((3,), START), 0)[0]
    # No temperature brings the other places within reach.
    assert [(row > -1e8).nonzero()[:, 0].tolist() for row in logits[:, 6:]] == [[1], [0], [3, 4]]
    with torch.no_grad():
        model.gate.bias.fill_(50)
        model.energy.weight.zero_()  # it always copies, and from every place alike
    mixture = model.step(memory, model.start(memory, 5), torch.full((3,), START), 0)[0].softmax(1)
    torch.testing.assert_close(mixture[0, [4, 5, 6 + 1]], torch.tensor([0.25, 0.25, 0.5]))


def test_sampling_and_search_follow_the_distribution_that_is_scored():
    _, model, batch, _ = setup(EXAMPLES[:1])
    memory, questions = model.encode(batch.source), every_question(2)
    exact = teacher_force(model, memory, questions).log_prob().sum(2)[0].exp().detach()
    drawn = (sample(model, memory, 40_000, 2)[0, :, None] == questions[0]).all(2).float().mean(0)
    assert exact.sum() == pytest.approx(1) and drawn.sum() == pytest.approx(1)
    torch.testing.assert_close(drawn, exact, atol=0.008, rtol=0)
    assert torch.equal(beam_search(model, memory, 9, 2)[0, :3], questions[0, exact.topk(3).indices])
    assert batch.texts(torch.tensor([[[6 + 1, 4, END]]])) == ["Zed a"]


@pytest.mark.parametrize(("answer", "blind"), [("none", True), ("enc", False), ("sep", False)])
def test_only_answer_none_hides_the_answer(answer, blind):
    _, model, batch, _ = setup([EXAMPLES[0], EXAMPLES[0] | {"answer": "a"}], answer=answer, position_feature=blind)
    one, other = teacher_force(model, model.encode(batch.source), torch.tensor([[[4, END]]] * 2)).log_prob()
    assert torch.allclose(one, other) == blind


@pytest.mark.parametrize("name", ["fluency", "relevance", "answerability"])
def test_a_discriminators_score_depends_on_no_other_row(name):
    _, _, batch, discriminators = setup()

    def score(batch, questions):
        output = discriminators.small_networks()[name](batch, questions)
        return output[0].exp()[..., :3] if name == "answerability" else output

    together = score(batch, batch.question.repeat(1, 2, 1))
    for n, example in enumerate(EXAMPLES):
        one = setup([example])[2]
        torch.testing.assert_close(score(one, one.question).expand_as(together[n : n + 1]), together[n : n + 1])
