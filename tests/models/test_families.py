"""Tiny random models of many families, against the library's plain forward pass on one unpadded sequence."""

from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
import transformers.generation.continuous_batching  # before CUDA is replaced, whose classes its annotations name
from torch.utils._python_dispatch import _disable_current_modes

from common.decoding import beam_search, sample
from common.errors import InputError
from common.padding import END, FIRST_WORD, PAD, START, pad_rows
from common.scoring import teacher_force

from fake_graphs import record_graphs_on_cpu
from small_runs import tiny_hugging_face, tiny_pretrained

PROMPTS = ["a", "a much longer one", "a much", "two"]
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
DECODERS = {
    "llama": {},
    "qwen3": {"head_dim": 4},
    "qwen3_5_text": {
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "gemma2": {"head_dim": 4, "sliding_window": 6, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 1},
    "phi3": {
        "pad_token_id": 0,
        "original_max_position_embeddings": 40,  # which the longest prompt passes, and the others' outputs
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [4.0, 8.0]},
    },
    "granite": {"logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.5},
    "gpt2": {},
    "mistral": {},
    "gpt_oss": {"head_dim": 4, "sliding_window": 6, **EXPERTS},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "bloom": {},
    "mamba": {"state_size": 4},
}
ENCODER_DECODERS = ["t5", "bart"]


def family(kind, **flags):
    """Our generator, its inputs for PROMPTS, and the library's model as it loads by itself."""
    tiny_hugging_face(kind, kind, **DECODERS.get(kind, {}))
    model = tiny_pretrained(kind, **flags)
    rows = model.subwords.input_ids([{"src": text} for text in PROMPTS], 100, 8, "inputs")
    plain = getattr(transformers, model.auto_class).from_pretrained(kind).eval()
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


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "granite", "cohere", "gpt2"])
def test_a_prompt_is_read_once_for_all_its_samples(kind):
    model, inputs, _ = family(kind)
    read = []
    model.network.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    memory = model.encode(inputs)
    teacher_force(model, memory, sample(model, memory, 8, 4)).log_prob()
    assert sum(read) <= inputs.numel() + 2 * len(inputs) * 8 * 4


def record_library_graphs(monkeypatch):
    replays = record_graphs_on_cpu(monkeypatch)
    make_layer = transformers.StaticLayer.__init__

    def outside_the_graph(*arguments):
        """A new layer makes a counter on the host. We replace it by one on the device."""
        with _disable_current_modes():
            make_layer(*arguments)

    monkeypatch.setattr(transformers.StaticLayer, "__init__", outside_the_graph)
    return replays


@pytest.mark.parametrize(("kind", "lora_rank"), [("llama", 0), ("llama", 2), ("gemma2", 2), ("gpt2", 2)])
def test_a_replayed_graph_follows_new_prompts_and_weights(kind, lora_rank, monkeypatch):
    replays = record_library_graphs(monkeypatch)
    eager, inputs, _ = family(kind, lora_rank=lora_rank)
    captured = tiny_pretrained(kind, lora_rank=lora_rank)
    captured.set_speed(bf16=False, graphs=True)
    for prompts in (inputs, inputs.flip(0)):
        with torch.no_grad():
            for weight in eager.parameters():
                weight += 0.2 * weight.requires_grad * torch.randn_like(weight)
        captured.load_state_dict(eager.state_dict())
        ours, expected = (beam_search(model, model.encode(prompts), 1, 8) for model in (captured, eager))
        assert torch.equal(ours, expected)
    assert len(replays) == 2 and replays[0] is replays[1]


SIDES = {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")}
BERT = {"model_type": "bert", "vocab_size": 34, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
UNUSUAL = {
    "marian": {"d_model": 8, "max_position_embeddings": 32, **SIDES},
    "nllb-moe": {"d_model": 8, "num_experts": 2, "encoder_sparse_step": 2, "decoder_sparse_step": 2, **SIDES},
    "switch_transformers": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_experts": 2}
    | {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "fsmt": {"d_model": 8, "src_vocab_size": 34, "tgt_vocab_size": 34, "langs": ["de", "en"], **SIDES},
    "prophetnet": {"hidden_size": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    | {f"num_{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")},
    "encoder-decoder": {"encoder": BERT, "decoder": BERT | {"is_decoder": True, "add_cross_attention": True}},
}


def unusual(kind):
    """With the tiny BART's tokeniser."""
    transformers.AutoTokenizer.from_pretrained(tiny_hugging_face("bart", "bart")).save_pretrained(kind)
    ids = {"vocab_size": 34, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **ids, **UNUSUAL[kind])
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(kind)
    return tiny_pretrained(kind)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_encoder_decoder_trains(kind):
    model = unusual(kind)
    inputs = pad_rows(model.subwords.input_ids([{"src": text} for text in PROMPTS], 100, 4, "inputs"))
    memory = model.encode(inputs)
    tokens = sample(model, memory, 2, 4)
    log_prob = teacher_force(model, memory, tokens).log_prob()
    torch.testing.assert_close(stepwise_log_probs(model, memory, tokens), log_prob, atol=1e-4, rtol=1e-4)
    log_prob.sum().backward()
    assert model.network.get_output_embeddings().weight.grad.any()
    model.export(Path("export"), 1, 4, mask_repeats=False)


def test_outputs_past_a_models_positions_are_refused():
    with pytest.raises(InputError, match="--max-length 33: --model marian has only 32 positions"):
        unusual("marian").subwords.input_ids([{"src": "a"}], 10, 33, "inputs")
