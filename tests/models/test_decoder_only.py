"""Decoder-only models and LoRA, against transformers' plain forward pass, `generate` and peft."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers

from common.checkpoint import Checkpoint
from common.data.subwords import Subwords
from common.decoding import beam_search, sample
from common.errors import InputError
from common.models.generator import frozen_copy
from common.models.pretrained import DecoderOnly
from common.padding import END, FIRST_WORD, PAD, pad_groups, pad_rows
from common.scoring import teacher_force

from tiny_models import tiny_hugging_face, tiny_pretrained

PROMPTS = ["a", "a much Longer\none ", "a much", "two"]


def padded_inputs(ids, texts, limit=100, output_length=12):
    return pad_rows(ids.input_ids([{"src": text} for text in texts], limit, output_length, "inputs"))


def build(kind, lora_rank=0, **flags):
    """The model, with adapters that are not 0, and its inputs for PROMPTS."""
    model = tiny_pretrained(kind, lora_rank=lora_rank, **flags)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    return model, padded_inputs(model.ids, PROMPTS)


def export(model):
    model.export(Path("export"), beam_size=1, max_length=12, mask_repeats=False)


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
    return model.ids.decode(beam_search(model, model.encode(inputs), 1, max_length)[:, 0])


@pytest.mark.parametrize(("kind", "lora_rank"), [("gpt2", 0), ("gpt2", 2), ("llama", 0), ("llama", 2), ("mistral", 0)])
def test_the_gradient_is_that_of_a_plain_unshared_forward_pass(kind, lora_rank):
    model, inputs = build(kind, lora_rank)
    export(copy.deepcopy(model))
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
            ids = [model.subwords.end if i == END else i - FIRST_WORD for i in row if i != PAD]
            if 2 in ids:  # one of the two end tokens
                ids = ids[: ids.index(2) + 1]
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
    after_other_end = tokens[:, 1:][tokens[:, :-1] == 2 + FIRST_WORD]
    assert 0 < len(after_other_end) < (tokens == END).sum() and (after_other_end == END).all()
    assert not any("</turn>" in text or "</s>" in text for text in model.ids.decode(tokens))


def test_text_is_untouched_and_a_cut_prompt_keeps_its_template():
    ids = build("llama")[0].ids
    text = " A  b\n\nB "
    assert ids.decode(pad_groups(ids.target_ids([[text]], 20, "references"))) == [text]
    [cut] = ids.decode(padded_inputs(ids, ["abcdefgh"], 3))
    assert cut == "<turn>system:be kind<turn>user:abc<turn>assistant:"
    assert padded_inputs(ids, ["a" * 300], 1000, output_length=56).shape == (1, 200)
    with pytest.raises(InputError, match="--max-length 256"):
        padded_inputs(ids, ["a"], 10, output_length=256)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_a_lora_export_decodes_as_the_model_with_transformers_and_with_peft(kind):
    model, inputs = build(kind, lora_rank=2)
    expected = written(model, inputs)
    export(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    merged = getattr(transformers, model.subwords.auto_class).from_pretrained("export")
    base = getattr(transformers, model.subwords.auto_class).from_pretrained(kind)
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(base), "export/adapter")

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
        again = type(model)(Subwords(model.subwords.description), saved).eval()
        saved.restore(generator=again)
        return again

    assert written(restored(), inputs) == written(model, inputs)
    tiny_hugging_face("llama", "llama")
    with pytest.raises(InputError, match=r"--model .*llama: its weights are not those"):
        restored()


def test_training_starts_from_a_peft_adapter():
    model, inputs = build("llama", lora_rank=2)
    expected = written(model, inputs)
    export(model)
    assert written(tiny_pretrained("export/adapter", lora_rank=2), inputs) == expected
    assert written(tiny_pretrained("llama"), inputs) != expected


def test_a_subclass_keeps_its_own_weights_in_a_checkpoint():
    class Biased(DecoderOnly):
        def __init__(self, subwords, start=None):
            super().__init__(subwords, start)
            self.bias = torch.nn.Parameter(torch.randn(len(self.logit_mask)))

        def to_logits(self, outputs):
            return super().to_logits(outputs) + 3 * self.bias

    plain, inputs = build("llama", lora_rank=2)
    model = Biased(plain.subwords).eval()
    saved = Checkpoint(Path(), {}, {"generator": model.state_dict()}, {})
    again = Biased(plain.subwords, saved).eval()
    assert written(again, inputs) != written(model, inputs)
    saved.restore(generator=again)
    assert written(again, inputs) == written(model, inputs)
    with pytest.raises(InputError, match="holds no generator that fits"):
        saved.restore(generator=plain)
