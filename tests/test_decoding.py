import itertools

import pytest
import torch

from common import decoding
from common.decoding import beam_search, mix_in_samples, sample
from common.models.generator import MASKED_LOGIT, Generator
from common.padding import END, FIRST_WORD, PAD, START, UNKNOWN
from common.scoring import teacher_force

from helpers import MODELS, tiny_features, tiny_model

every_model = pytest.mark.parametrize("name", MODELS)


def all_sequences(words, length):
    """Everything that a decoder can write, [sequences, length]."""
    ids = range(FIRST_WORD, FIRST_WORD + words)
    return torch.tensor(
        [(*s, END, *[PAD] * length)[:length] for n in range(length + 1) for s in itertools.product(ids, repeat=n)]
    )


@every_model
def test_padding_and_batch_mates_change_nothing(name):
    model, features = tiny_model(name), tiny_features(4)
    memory = model.encode(features)
    beams = beam_search(model, memory, 3, 5)
    log_probs = teacher_force(model, memory, beams).log_prob()
    for i in range(4):
        alone = model.encode([(x[i, real[i]][None], real[i, real[i]][None]) for x, real in features])
        assert torch.equal(beam_search(model, alone, 3, 5)[0], beams[i])
        assert torch.equal(beam_search(model, alone, 1, 5)[0], beam_search(model, memory, 1, 5)[i])
        padded = torch.nn.functional.pad(beams[i : i + 1], (0, 3, 0, 1))
        torch.testing.assert_close(teacher_force(model, alone, padded).log_prob()[0, :3, :5], log_probs[i])


@every_model
def test_every_weight_gets_a_gradient(name):
    model = tiny_model(name)
    memory = model.encode(tiny_features())
    loss = teacher_force(model, memory, torch.randint(FIRST_WORD, 12, (3, 2, 4))).log_prob().sum()
    (loss + memory.get("top_words", loss).sum()).backward()
    assert [key for key, weight in model.named_parameters() if weight.grad is None or not weight.grad.any()] == []


@every_model
def test_a_wide_beam_is_exhaustive_search(name):
    model, sequences = tiny_model(name, vocab_size=7), all_sequences(3, 3)
    memory = model.encode(tiny_features(2))
    exact = teacher_force(model, memory, sequences.expand(2, -1, -1)).log_prob().sum(2)
    assert exact.exp().sum(1).tolist() == pytest.approx([1, 1])
    assert torch.equal(beam_search(model, memory, len(sequences), 3), sequences[exact.argsort(descending=True)])


@every_model
def test_a_narrow_beam_keeps_the_best_prefixes(name):
    model = tiny_model(name, vocab_size=8)
    memory, beam = model.encode(tiny_features(1)), [()]
    for _ in range(5):
        options = [(*s, word) for s in beam for word in ([PAD] if END in s else [END, 4, 5, 6, 7])]
        totals = teacher_force(model, memory, torch.tensor([options])).log_prob().sum(2)[0]
        beam = [options[i] for i in totals.topk(3).indices]
    assert beam_search(model, memory, 3, 5)[0].tolist() == [list(s) for s in beam]


def test_greedy_takes_the_likeliest_token():
    model = tiny_model(vocab_size=8)
    memory, best = model.encode(tiny_features(1)), ()
    while len(best) < 5 and END not in best:
        options = [(*best, word) for word in (END, 4, 5, 6, 7)]
        best = options[teacher_force(model, memory, torch.tensor([options])).log_prob().sum(2).argmax()]
    assert beam_search(model, memory, 1, 5)[0, 0].tolist() == [*best, *[PAD] * (5 - len(best))]


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_samples_follow_the_distribution_that_is_scored(temperature):
    model, sequences, draws = tiny_model(vocab_size=6), all_sequences(2, 3), 40_000
    model.words.bias.data[[PAD, START, UNKNOWN]] = 20  # the model would write nothing else if it could
    memory = model.encode(tiny_features(1))
    counts = (sample(model, memory, draws, 3, temperature=temperature)[0, :, None] == sequences).all(2).sum(0)
    scored = teacher_force(model, memory, sequences[None], temperature=temperature)
    log_p = scored.log_prob().sum(2)[0]
    assert counts.sum() == draws
    assert ((counts - draws * log_p.exp()).abs() < 4 * (draws * log_p.exp()).sqrt() + 1).all()


def test_entropy_and_kl_equal_those_of_whole_sequences():
    sequences, features = all_sequences(2, 3)[None], tiny_features(1)
    ours, other = (
        teacher_force(m, m.encode(features), sequences) for m in (tiny_model(vocab_size=6), tiny_model(vocab_size=6))
    )
    log_p, log_q = ours.log_prob().sum(2), other.log_prob().sum(2)
    torch.testing.assert_close((log_p.exp() * ours.entropy().sum(2)).sum(), -(log_p.exp() * log_p).sum())
    torch.testing.assert_close((log_p.exp() * ours.kl(other).sum(2)).sum(), (log_p.exp() * (log_p - log_q)).sum())


def test_the_longest_sample_keeps_its_end_token():
    model = tiny_model(vocab_size=6)
    model.words.bias.data[END] += 2
    memory = model.encode(tiny_features())
    tokens = sample(model, memory, 10, 200)
    lengths = (tokens != PAD).sum(2, keepdim=True)
    assert (tokens.gather(2, lengths - 1) == END).all() and ((tokens == END).sum(2) == 1).all()
    assert (teacher_force(model, memory, tokens).log_prob().gather(2, lengths - 1) < 0).all()


def test_scheduled_sampling_replaces_its_share_of_inputs():
    model, targets = tiny_model(), torch.full((3, 200, 6), 4)
    model.words.bias.data[5] = 50
    memory = model.encode(tiny_features())
    mixed = mix_in_samples(model, memory, targets, 0.25)
    assert (mixed[..., :-1] == 5).float().mean() == pytest.approx(0.25, abs=0.03)
    plain, noisy = (teacher_force(model, memory, targets, inputs=x).log_prob()[..., 1] for x in (None, mixed))
    assert torch.equal((plain - noisy).abs() > 1e-4, mixed[..., 0] == 5)


def test_a_generator_needs_no_teacher_forcing_of_its_own():
    model = tiny_model()
    memory = model.encode(tiny_features())
    tokens = sample(model, memory, 4, 6)
    expected = teacher_force(model, memory, tokens).log_prob()

    class Stepped(Generator):
        encode = model.encode
        start = model.start
        step = model.step

    wrapper = Stepped()
    wrapper.inner = model
    stepped = teacher_force(wrapper, memory, tokens).log_prob()
    torch.testing.assert_close(stepped, expected)
    gradients = [torch.autograd.grad(x.sum(), model.parameters(), retain_graph=True) for x in (stepped, expected)]
    torch.testing.assert_close(*gradients)


class NotOnCpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("kind", [torch.Tensor, NotOnCpu])
def test_each_devices_sampler_draws_by_the_softmax(kind, monkeypatch):
    monkeypatch.delattr(decoding, "_gumbel_max" if kind is torch.Tensor else "_invert_cdf")  # the other device's
    logits, draws = torch.tensor([MASKED_LOGIT, 2.0, -1.0, MASKED_LOGIT, 0.5, -4.0, 1.0, MASKED_LOGIT]), 100_000
    counts = decoding.draw(logits.repeat(draws, 1).as_subclass(kind)).bincount(minlength=len(logits))
    expected = draws * logits.softmax(0)
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()
