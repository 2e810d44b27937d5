"""Decoder-only models and LoRA, against transformers' plain forward pass, `generate` and peft."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers

from common.checkpoint import Checkpoint
from common.data.subwords import choose_subwords, stored_subwords
from common.decoding import greedy, sample
from common.errors import InputError
from common.models.pretrained import pretrained_class
from common.models.generator import frozen_copy
from common.models.pretrained import Pretrained
from common.padding import END, FIRST_WORD, PAD
from common.scoring import teacher_force
from examples.grpo import Args

from helpers import padded_inputs, padded_targets
from small_runs import tiny_hugging_face

PROMPTS = ["a", "a much Longer\none ", "a much", "two"]


def build(kind, lora_rank=0):
    """The model, with adapters that are not 0, and its inputs for PROMPTS."""
    subwords = choose_subwords(Args(model=tiny_hugging_face(kind, kind), lora_rank=lora_rank), None, ("src",))
    model = pretrained_class(subwords)(subwords, None).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    return model, padded_inputs(subwords, PROMPTS, 100)


def plain_ids(tokenizer, prompt):
    if not tokenizer.chat_template:
        return tokenizer(prompt).input_ids
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def generated(network, tokenizer, **options):
    """What `generate` writes for each prompt alone, without its end token."""
    texts = []
    for prompt in PROMPTS:
        ids = torch.tensor([plain_ids(tokenizer, prompt)])
        written = network.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0]
        written = written[1:] if network.config.is_encoder_decoder else written[ids.shape[1] :]
        texts.append(tokenizer.decode(written).removesuffix("</s>").removesuffix("</turn>"))
    return texts


def written(model, inputs, max_length=12):
    return model.subwords.decode(greedy(model, model.encode(inputs), max_length)[:, 0])


@pytest.mark.parametrize(("kind", "lora_rank"), [("gpt2", 0), ("gpt2", 2), ("llama", 0), ("llama", 2), ("mistral", 0)])
def test_the_gradient_is_that_of_a_plain_unshared_forward_pass(kind, lora_rank):
    model, inputs = build(kind, lora_rank)
    model.export(Path("export"))
    plain = transformers.AutoModelForCausalLM.from_pretrained(kind)
    if lora_rank:
        plain = peft.PeftModel.from_pretrained(plain, "export/adapter", is_trainable=True).eval()
    memory = model.encode(inputs)
    tokens = sample(model, memory, 4, 12, temperature=2)
    advantages = torch.randn(4, 4)
    assert len((tokens != PAD).sum(2).unique()) > 2

    scored = teacher_force(model, memory, tokens, temperature=2, slice_size=7)
    (advantages * scored.log_prob().sum(2)).sum().backward()

    for prompt, samples, its_advantages in zip(PROMPTS, tokens.tolist(), advantages, strict=True):
        prompt_ids = plain_ids(model.subwords.tokenizer, prompt)
        for row, advantage in zip(samples, its_advantages, strict=True):
            ids = [2 if i == END else i - FIRST_WORD for i in row if i != PAD]
            if kind != "gpt2" and 3 in ids:  # the other end token
                ids = ids[: ids.index(3) + 1]
            logits = plain(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1]
            (advantage * (logits / 2).log_softmax(1)[range(len(ids)), ids].sum()).backward()

    gradients = [[w.grad for w in network.parameters() if w.requires_grad] for network in (model.network, plain)]
    assert all(gradient.any() for gradient in gradients[1])
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "granite"])
def test_greedy_decoding_is_generates(kind):
    model, inputs = build(kind)
    network = transformers.AutoModelForCausalLM.from_pretrained(kind)
    assert written(model, inputs) == generated(network, model.subwords.tokenizer, max_new_tokens=12)


def test_either_end_token_ends_an_output():
    model, inputs = build("llama")
    tokens = sample(model, model.encode(inputs), 16, 12, temperature=3).flatten(0, 1)
    after_other_end = tokens[:, 1:][tokens[:, :-1] == 3 + FIRST_WORD]
    assert 0 < len(after_other_end) < (tokens == END).sum() and (after_other_end == END).all()
    assert not any("</turn>" in text or "</s>" in text for text in model.subwords.decode(tokens))


def test_text_is_untouched_and_a_cut_prompt_keeps_its_template():
    subwords = build("llama")[0].subwords
    text = " A  b\n\nB "
    assert subwords.decode(padded_targets(subwords, [[text]], 20)[:, 0]) == [text]
    [cut] = subwords.decode(padded_inputs(subwords, ["abcdefgh"], subwords.prompt_length() + 3))
    assert cut == "<turn>system:be kind<turn>user:fgh<turn>assistant:"
    assert padded_inputs(subwords, ["a" * 300], 1000, output_length=56).shape == (1, 200)
    with pytest.raises(InputError, match="--max-length 256"):
        padded_inputs(subwords, ["a"], 10, output_length=256)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_lora_export_decodes_as_the_model_with_transformers_and_with_peft(kind):
    model, inputs = build(kind, lora_rank=2)
    model.export(Path("export"), max_length=12)
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    merged = getattr(transformers, model._AUTO_CLASS).from_pretrained("export")
    base = getattr(transformers, model._AUTO_CLASS).from_pretrained(kind)
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(base), "export/adapter")

    expected = written(model, inputs)
    assert generated(merged, tokenizer) == expected
    assert generated(adapted, tokenizer, generation_config=merged.generation_config) == expected
    assert generated(base, tokenizer, generation_config=merged.generation_config) != expected


def test_the_kl_reference_shares_the_base_weights_and_keeps_its_adapters():
    model, inputs = build("llama", lora_rank=2)
    tokens = sample(model, model.encode(inputs), 2, 6)
    start = frozen_copy(model)

    def log_prob(network):
        return teacher_force(network, network.encode(inputs), tokens).log_prob()

    before = log_prob(model)
    before.sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    torch.testing.assert_close(log_prob(start), before)
    assert not torch.allclose(log_prob(model), before)
    for (name, weight), its in zip(model.named_parameters(), start.parameters(), strict=True):
        assert (weight is its) == ("lora_" not in name)


def test_a_lora_checkpoint_holds_only_adapters_and_refuses_other_base_weights():
    model, inputs = build("llama", lora_rank=2)
    saved = Checkpoint(Path(), {}, {"generator": model.state_dict()}, {})
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert saved.states["generator"].keys() == trained | {"base_checksum"} and len(trained) == 2 * 7 * 2

    def restored():
        again = type(model)(stored_subwords(model.subwords.description), saved).eval()
        saved.restore(generator=again)
        return again

    assert written(restored(), inputs) == written(model, inputs)
    tiny_hugging_face("llama", "llama")
    with pytest.raises(InputError, match="weights have changed"):
        restored()


def test_a_model_that_we_would_run_wrongly_is_refused_by_name():
    """Mamba's state is not keys and values."""
    subwords = choose_subwords(Args(model=tiny_hugging_face("mamba", "mamba"), lora_rank=0), None, ("src",))
    with pytest.raises(InputError, match="--model mamba: seqrl cannot run this mamba model"):
        pretrained_class(subwords)(subwords, None)
    with pytest.raises(InputError, match="must derive from DecoderOnly"):
        Pretrained(subwords, None)
