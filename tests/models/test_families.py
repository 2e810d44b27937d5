"""Tiny random models of many families, against the library's plain forward pass on one unpadded sequence."""

from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.decoding import beam_search, sample
from common.errors import InputError
from common.padding import END, FIRST_WORD, PAD, START, pad_rows
from common.scoring import teacher_force

from fake_graphs import record_graphs_on_cpu
from tiny_models import DECODERS, ENCODER_DECODERS, UNUSUAL, tiny_hugging_face, tiny_pretrained, unusual

PROMPTS = ["a", "a much longer one", "a much", "two"]


def family(kind, **flags):
    """Our generator, its inputs for PROMPTS, and the library's model as it loads by itself."""
    tiny_hugging_face(kind, kind, **DECODERS.get(kind, {}))
    model = tiny_pretrained(kind, **flags)
    rows = model.ids.input_ids([{"src": text} for text in PROMPTS], 100, 8, "inputs")
    plain = getattr(transformers, model.subwords.auto_class).from_pretrained(kind).eval()
    return model, pad_rows(rows), plain


def plain_log_probs(model, plain, prompt, output, at_once):
    """Of the output's tokens, among those that we may write. They come from one pass, or from one for each token."""
    prompt = [i - FIRST_WORD for i in prompt.tolist() if i != PAD]
    ids = [model.subwords.end if i == END else i - FIRST_WORD for i in output.tolist() if i != PAD]
    allowed = model.logit_mask[FIRST_WORD:] == 0
    allowed[model.subwords.end] = True

    def logits_before(written):
        if not plain.config.is_encoder_decoder:
            return plain(torch.tensor([prompt + written[:-1]])).logits[0, len(prompt) - 1 :]
        previous = torch.tensor([[plain.config.decoder_start_token_id, *written[:-1]]])
        return plain(torch.tensor([prompt]), decoder_input_ids=previous).logits[0]

    log_probs = torch.zeros(len(output))
    for n, token in enumerate(ids):
        logits = logits_before(ids if at_once else ids[: n + 1])[n]
        log_probs[n] = logits[token] - logits[allowed].logsumexp(0)
        if token in model.subwords.ends:  # END is certain after another end token
            break
    return log_probs


def stepwise_log_probs(model, memory, tokens):
    """Under the distributions that the sampler draws from."""
    rows = tokens.flatten(0, 1)
    memory = {name: x.repeat_interleave(tokens.shape[1], 0) for name, x in memory.items()}
    state = model.start(memory, rows.shape[1])
    previous = torch.full((len(rows),), START)
    steps = []
    for position, token in enumerate(rows.unbind(1)):
        logits, state = model.step(memory, state, previous, position)
        steps.append(model.sampling_logits(logits).log_softmax(1).gather(1, token[:, None])[:, 0])
        previous = token
    return torch.stack(steps, 1).view_as(tokens) * (tokens != PAD)


@pytest.mark.parametrize("kind", [*DECODERS, *ENCODER_DECODERS])
@torch.no_grad()
def test_sampling_and_scoring_have_the_librarys_log_probabilities(kind):
    model, inputs, plain = family(kind)
    memory = model.encode(inputs)
    tokens = sample(model, memory, 2, 8)
    sampled = stepwise_log_probs(model, memory, tokens)
    scored = teacher_force(model, memory, tokens).log_prob()
    for b, k in product(range(len(inputs)), range(2)):
        for ours, at_once in [(sampled, False), (scored, True)]:
            expected = plain_log_probs(model, plain, inputs[b], tokens[b, k], at_once)
            torch.testing.assert_close(ours[b, k], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [*DECODERS, *ENCODER_DECODERS])
def test_every_adapter_learns(kind):
    model, inputs, _ = family(kind, lora_rank=2)
    memory = model.encode(inputs)
    tokens = sample(model, memory, 2, 4)
    teacher_force(model, memory, tokens).log_prob().sum().backward()
    gradients = [weight.grad for name, weight in model.named_parameters() if "lora_B" in name]
    assert gradients and all(gradient.any() for gradient in gradients)
    assert beam_search(model, memory, 2, 4).shape == (4, 2, 4)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_5_text", "gemma2", "granite", "cohere", "gpt2"])
def test_sampling_reads_a_prompt_once_for_all_its_samples(kind):
    model, inputs, _ = family(kind)
    read = []
    model.network.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    sample(model, model.encode(inputs), 8, 4)
    assert sum(read) == inputs.numel() + len(inputs) * 8 * 3


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_trial_of_the_cache_is_exact_under_tf32(kind, capsys):
    """TF32 is emulated: unless the precision is the highest, each linear layer's output has some noise."""

    def with_noise(_, __, output):
        is_exact = torch.get_float32_matmul_precision() == "highest"
        return output if is_exact else output * (1 + 0.01 * torch.randn_like(output))

    model = tiny_pretrained(kind)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(with_noise)
    torch.set_float32_matmul_precision("high")
    try:
        model.set_speed(bf16=False, graphs=False)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "cache" in model.start(model.encode(torch.tensor([[9, 10]])), 4)
    assert "Warning" not in capsys.readouterr().out


@torch.no_grad()
def test_a_wrong_cache_is_reported_and_not_used(monkeypatch, capsys):
    model, inputs, _ = family("llama")
    expected = beam_search(model, model.encode(inputs), 2, 6)
    monkeypatch.setattr(transformers.DynamicCache, "update", lambda _, keys, values, *more: (keys, 0 * values))
    model.set_speed(bf16=False, graphs=False)
    assert "decoding reads the whole text again for each token" in capsys.readouterr().out
    assert torch.equal(beam_search(model, model.encode(inputs), 2, 6), expected)


def test_scoring_builds_no_index_as_large_as_the_logits():
    """On a GPU, the deterministic backward pass of such an index fails past 2^31 entries."""
    sizes = []

    class IndexSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            sizes.extend(x.numel() for x in tree_leaves(args) if torch.is_tensor(x) and x.dtype == torch.long)
            return function(*args, **(kwargs or {}))

    model = tiny_pretrained(tiny_hugging_face("mamba", "mamba", vocab_size=5000, state_size=4))
    memory = model.encode(torch.tensor([[9, 10, 11], [12, PAD, PAD]]))
    tokens = sample(model, memory, 2, 4)
    with IndexSizes():
        teacher_force(model, memory, tokens).log_prob().sum().backward()
    assert 0 < max(sizes) < 2 * 5000  # the logits are 16 x 5000


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_beam_search_runs_with_compile(kind, monkeypatch):
    record_graphs_on_cpu(monkeypatch)
    model, inputs, _ = family(kind, lora_rank=2)
    expected = beam_search(model, model.encode(inputs), 3, 6)
    model.set_speed(bf16=False, graphs=True)
    assert torch.equal(beam_search(model, model.encode(inputs), 3, 6), expected)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_encoder_decoder_trains(kind):
    model = tiny_pretrained(unusual(kind))
    inputs = pad_rows(model.ids.input_ids([{"src": text} for text in PROMPTS], 100, 4, "inputs"))
    memory = model.encode(inputs)
    tokens = sample(model, memory, 2, 4)
    log_prob = teacher_force(model, memory, tokens).log_prob()
    torch.testing.assert_close(stepwise_log_probs(model, memory, tokens), log_prob, atol=1e-4, rtol=1e-4)
    log_prob.sum().backward()
    assert model.network.get_output_embeddings().weight.grad.any()
    model.export(Path("export"), 1, 4, mask_repeats=False)


def test_outputs_past_a_models_positions_are_refused():
    with pytest.raises(InputError, match="--max-length 33: --model marian has only 32 positions"):
        tiny_pretrained(unusual("marian")).ids.input_ids([{"src": "a"}], 10, 33, "inputs")
