"""Vision-language models, against the library's plain forward pass on one prompt, its pixels and an output."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
import transformers

from common.data.subwords import Subwords, choose_subwords
from common.decoding import beam_search, sample
from common.models.vision import VisionLanguage
from common.padding import END, FIRST_WORD, PAD
from common.scoring import teacher_force

from models.test_families import record_library_graphs, stepwise_log_probs
from models.tiny_vision import CONFIGS, noise_photo, process_as_qwen, tiny_vision_model


@pytest.fixture(params=CONFIGS)
def kind(request, monkeypatch):
    if request.param.startswith("qwen"):
        monkeypatch.setattr(Subwords, "process", process_as_qwen)
    return tiny_vision_model(request.param)


def generator(kind, lora_rank=0):
    """And its inputs: prompts of unequal lengths, one of them with two photos."""
    args = SimpleNamespace(model=kind, prompt="{src}", lora_rank=lora_rank, template_options=(), processor_options=())
    subwords = choose_subwords(SimpleNamespace(args=args, earlier={}, init=None), "src", sees=True)
    model = VisionLanguage(subwords, None).eval()
    model.set_speed(bf16=False, graphs=False)
    prompts = {"a": [noise_photo(0)], "a much longer one": [noise_photo(1, (8, 16))], "two": map(noise_photo, (2, 3))}
    return model, [subwords.process({"src": text}, list(photos)) for text, photos in prompts.items()]


def plain_log_probs(model, plain, processed, output):
    """Of the output's tokens, among those that we may write. To PaliGemma they are of type 1, the suffix."""
    ids = torch.tensor([[model.subwords.end if i == END else i - FIRST_WORD for i in output if i != PAD]])
    allowed = model.logit_mask[FIRST_WORD:] == 0
    allowed[model.subwords.end] = True
    is_suffix = plain.config.model_type == "paligemma"
    more = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": torch.zeros_like(ids)}
    more["token_type_ids"] = torch.full_like(ids, is_suffix)
    inputs = {name: torch.cat([x, more[name]], 1) if name in more else x for name, x in processed.items()}
    logits = plain(**inputs).logits[0, -ids.shape[1] - 1 : -1]

    log_probs = torch.zeros(len(output))
    for n, token in enumerate(ids[0]):
        log_probs[n] = logits[n, token] - logits[n, allowed].logsumexp(0)
        if token in model.subwords.ends:  # END is certain after another end token
            break
    return log_probs


@pytest.mark.parametrize("cached", [True, False])
@torch.no_grad()
def test_sampling_and_scoring_have_the_librarys_log_probabilities(kind, cached):
    model, inputs = generator(kind)
    plain = transformers.AutoModelForImageTextToText.from_pretrained(kind).eval()
    model._caches &= cached
    memory = model.encode(inputs)
    assert ("keys 0" in memory) == (cached and kind != "qwen3_5")
    tokens = sample(model, memory, 2, 6)
    for ours in (stepwise_log_probs(model, memory, tokens), teacher_force(model, memory, tokens).log_prob()):
        for b, k in product(range(len(inputs)), range(2)):
            expected = plain_log_probs(model, plain, inputs[b], tokens[b, k].tolist())
            torch.testing.assert_close(ours[b, k], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_only_the_language_model_learns_and_a_photo_is_encoded_once(kind, lora_rank):
    model, inputs = generator(kind, lora_rank)
    tower = model.network.get_encoder("image")
    passes = []
    tower.register_forward_hook(lambda *_: passes.append(1))
    for _ in range(2):
        memory = model.encode(inputs)
        teacher_force(model, memory, sample(model, memory, 3, 4)).log_prob().sum().backward()
    assert len(passes) == len(inputs)
    assert not any(weight.requires_grad for weight in tower.parameters())
    trained = [weight for name, weight in model.named_parameters() if weight.requires_grad and "lora_A" not in name]
    assert trained and all(weight.grad.any() for weight in trained)
    assert beam_search(model, memory, 2, 4).shape == (3, 2, 4)


def test_a_replayed_graph_follows_new_photos(monkeypatch):
    replays = record_library_graphs(monkeypatch)
    eager, inputs = generator(tiny_vision_model("llava"), lora_rank=2)
    captured, _ = generator("llava", lora_rank=2)
    captured.set_speed(bf16=False, graphs=True)
    for prompts in (inputs, inputs[::-1]):
        ours, expected = (beam_search(model, model.encode(prompts), 1, 8) for model in (captured, eager))
        assert torch.equal(ours, expected)
    assert len(replays) == 2 and replays[0] is replays[1]
