"""The sampler and the scorer on tiny random models of many families, against the library's plain forward pass."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from common import errors
from common.data.chats import text_of
from common.data.choose_subwords import choose_subwords
from common.data.subwords import Subwords
from common.errors import InputError
from common.models.hugging_face import load_network
from common.prompts import steppers
from common.prompts.encoding import Prompt, encode_prompts
from common.prompts.examples import make_example
from common.prompts.sampling import extend, sample
from common.prompts.scoring import score, split_into_micro_batches
from common.prompts.trial import prepare_decoding

from fake_graphs import _Graph
from models.tiny_vision import CONFIGS, noise_photo, tiny_vision_model
from tiny_models import DECODERS, ENCODER_DECODERS, UNUSUAL, tiny_hugging_face, unusual

TEXTS = ["a", "a much longer one", "a much", "two"]
WITH_PHOTOS = {"a": [(0, (8, 8))], "a much longer one": [(1, (8, 16))], "two": [(2, (8, 8)), (3, (8, 8))]}
FAMILIES = [*DECODERS, *ENCODER_DECODERS, *(f"seeing {kind}" for kind in CONFIGS)]
SIDE_BY_SIDE = ["llama", "qwen3", "granite", "cohere", "gpt2", "seeing llava", "seeing qwen3_vl"]


def process_as_qwen(subwords, chat, photos):
    """In place of `Subwords.process`, as Qwen's own processor needs torchvision. Photos keep their sizes."""
    resizer = transformers.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 200})
    pixels = resizer(photos, return_tensors="pt")
    parts = [f"<boi>{'<image>' * (grid.prod() // 4)}<eoi>" for grid in pixels.image_grid_thw]
    ids = subwords.tokenizer("".join(parts) + text_of(chat.messages), return_tensors="pt").input_ids
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": (ids == 4).long(), **pixels}


@pytest.fixture
def family(monkeypatch):
    """Builds a model with its decoding, prompts of unequal lengths, and the same model as the library loads it."""

    def build(kind, lora_rank=0, max_length=8, **settings):
        sees = kind.startswith("seeing ")
        if sees:
            folder = tiny_vision_model(kind.removeprefix("seeing "))
        else:
            folder = (
                unusual(kind) if kind in UNUSUAL else tiny_hugging_face(kind, kind, **DECODERS.get(kind, {}) | settings)
            )
        if kind.startswith("seeing qwen"):
            monkeypatch.setattr(Subwords, "process", process_as_qwen)
        subwords = choose_subwords(folder, None, lora_rank=lora_rank, sees=sees)
        examples = [make_example({"id": text, "src": text}, None, text) for text in (WITH_PHOTOS if sees else TEXTS)]
        if sees:
            for example in examples:
                example.photos = [noise_photo(*photo) for photo in WITH_PHOTOS[example.id]]
            prompts = [Prompt(example, subwords) for example in examples]
        else:
            prompts = encode_prompts(examples, subwords, None, max_length, "test")
        model = load_network(subwords)
        decoding = prepare_decoding(model, subwords, max_length, temperature=1.0)
        plain = getattr(transformers, subwords.auto_class).from_pretrained(folder).eval()
        return SimpleNamespace(model=model, decoding=decoding, prompts=prompts, plain=plain)

    return build


def plain_log_probs(built, one, at_once=True):
    """Of a sample's tokens, among those that may be written. They come from one pass, or from one for each token."""
    plain = built.plain
    [prompt] = [prompt.inputs() for prompt in built.prompts if prompt.example.id == one.example["id"]]

    def logits_before(written):
        ids = torch.tensor([written[:-1]], dtype=torch.long)
        if plain.config.is_encoder_decoder:
            previous = torch.tensor([[plain.config.decoder_start_token_id, *written[:-1]]])
            return plain(**prompt, decoder_input_ids=previous, use_cache=False).logits[0]
        more = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": torch.zeros_like(ids)}
        more["token_type_ids"] = torch.full_like(ids, plain.config.model_type == "paligemma")  # 1 is its suffix
        inputs = {name: torch.cat([x, more[name]], 1) if name in more else x for name, x in prompt.items()}
        return plain(**inputs).logits[0, -len(written) :]

    if at_once:
        logits = logits_before(one.ids)
    else:
        logits = torch.stack([logits_before(one.ids[: n + 1])[n] for n in range(len(one.ids))])
    logits = logits.index_fill(1, built.decoding.forbidden, -torch.inf) / built.decoding.temperature
    return logits.log_softmax(1)[range(len(one.ids)), one.ids]


def scored(built, samples, max_tokens):
    """For each sample, the log-probabilities of its tokens that count. And the passes."""
    passes = split_into_micro_batches(built.model, samples, built.decoding, max_tokens)
    log_prob = torch.cat([score(built.model, one, built.decoding)[0] for one in passes])
    index = torch.cat([one.sample_index for one in passes])
    return [log_prob[index == n] for n in range(len(samples))], passes


def assert_close(ours, expected):
    torch.testing.assert_close(torch.as_tensor(ours), expected, atol=1e-4, rtol=0)


def gradient(model, log_probs):
    advantages = torch.randn(len(log_probs), generator=torch.Generator().manual_seed(0))
    model.zero_grad()
    sum(advantage * log_prob.sum() for advantage, log_prob in zip(advantages, log_probs, strict=True)).backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("kind", FAMILIES)
def test_sampling_scoring_and_the_gradient_are_those_of_the_plain_pass(family, kind, monkeypatch):
    """The prompts are longer than the windows of gemma2, mistral, gpt_oss, gpt_neo and gemma3."""
    monkeypatch.setattr(steppers, "_ROOM", 3)  # so that a static cache has to grow
    errors.warnings.clear()
    built = family(kind)
    assert built.decoding.use_cache and not errors.warnings

    # With a token of the first sample as another end, some rows leave early.
    torch.manual_seed(0)
    first, *_ = sample(built.model, built.prompts, 3, replace(built.decoding, max_length=2))
    built.decoding = replace(built.decoding, ends=[*built.decoding.ends, first.ids[-1]])
    torch.manual_seed(0)
    samples = sample(built.model, built.prompts, 3, built.decoding)
    assert len({len(one.ids) for one in samples}) > 1
    expected = [plain_log_probs(built, one) for one in samples]
    for one, log_probs in zip(samples, expected, strict=True):
        assert not set(one.ids[:-1]) & set(built.decoding.ends)
        assert_close(one.log_probs, plain_log_probs(built, one, at_once=False) if kind == "phi3" else log_probs)

    plain_gradient = gradient(built.plain, expected)
    for max_tokens in (1, 64, 1000):
        ours, passes = scored(built, samples, max_tokens)
        assert_close(torch.cat(ours), torch.cat(expected))
        found = gradient(built.model, ours)
        assert found
        torch.testing.assert_close(found, {name: plain_gradient[name] for name in found}, atol=2e-4, rtol=1e-3)
    if kind != "phi3":  # which shares a prompt only below the length at which its positions change
        shares_prompts = any(len(row) > 1 for one in passes for row in one.rows)
        assert shares_prompts == (kind in (*SIDE_BY_SIDE, *ENCODER_DECODERS))


@pytest.mark.parametrize("kind", ["llama", "t5", "seeing llava", "seeing paligemma"])
@torch.no_grad()
def test_sampling_without_a_cache_has_the_same_log_probabilities(family, kind):
    built = family(kind, max_length=4)
    for one in sample(built.model, built.prompts, 2, replace(built.decoding, use_cache=False)):
        assert_close(one.log_probs, plain_log_probs(built, one))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "seeing llava"])
@torch.no_grad()
def test_a_cpus_rearranged_copy_samples_as_the_model_with_its_adapters_does(family, kind):
    built = family(kind, lora_rank=2, max_length=4)
    reads_the_weight_itself = kind == "gpt2"  # so the trial turns the copy down
    assert built.decoding.use_cpu_copy == (torch.backends.mkldnn.is_available() and not reads_the_weight_itself)
    for name, weight in built.model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.3)
    built.plain = built.model
    for use_cpu_copy in {False, built.decoding.use_cpu_copy}:
        for one in sample(built.model, built.prompts, 2, replace(built.decoding, use_cpu_copy=use_cpu_copy)):
            assert_close(one.log_probs, plain_log_probs(built, one))


@torch.no_grad()
def test_outputs_lie_side_by_side_only_within_a_sliding_window(family):
    built = family("gemma2", sliding_window=48)
    samples = sample(built.model, built.prompts, 3, replace(built.decoding, max_length=5, ends=[]))
    assert len(built.prompts[0].ids) + 10 <= 48 < len(built.prompts[1].ids)
    for some, shares in ((samples[:3], True), (samples, False)):
        ours, passes = scored(built, some, 1000)
        assert any(len(row) > 1 for one in passes for row in one.rows) == shares
        assert_close(torch.cat(ours), torch.cat([plain_log_probs(built, one) for one in some]))


@pytest.mark.parametrize("kind", ["llama", "mamba", "t5", "seeing qwen3_vl", "seeing qwen3_5"])
@torch.no_grad()
def test_a_sample_goes_on_after_tokens_that_do_not_count(family, kind):
    built = family(kind, max_length=3)
    built.decoding = replace(built.decoding, temperature=2.0)
    first = sample(built.model, built.prompts, 2, built.decoding)
    replied = [one.followed_by([20] * (n % 3), in_loss=False) for n, one in enumerate(first)]
    samples = extend(built.model, replied, built.decoding)
    for earlier, one, ours in zip(replied, samples, scored(built, samples, 1000)[0], strict=True):
        assert one.mask == earlier.mask + [True] * (len(one.ids) - len(earlier.ids))
        expected = plain_log_probs(built, one)[one.mask]
        assert_close(ours, expected)
        assert_close(torch.tensor(one.log_probs)[one.mask], expected)


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_adapter_learns_and_a_photo_is_encoded_once(family, kind):
    built = family(kind, lora_rank=2, max_length=3)
    tower_passes = []
    if kind.startswith("seeing"):
        built.model.get_encoder("image").register_forward_hook(lambda *_: tower_passes.append(1))
        sample(built.model, built.prompts, 1, built.decoding)
    found = gradient(built.model, scored(built, sample(built.model, built.prompts, 2, built.decoding), 64)[0])
    assert len(tower_passes) == (len(built.prompts) if kind.startswith("seeing") else 0)
    adapters = [name for name, _ in built.model.named_parameters() if "lora_B" in name]
    assert adapters and all(found[name].any() for name in adapters)
    assert all("lora_" in name and "vis" not in name for name in found)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_encoder_decoder_samples_what_it_scores(family, kind):
    built = family(kind, max_length=4)
    samples = sample(built.model, built.prompts, 2, built.decoding)
    ours, _ = scored(built, samples, 64)
    sampled = torch.tensor([x for one in samples for x in one.log_probs])
    torch.testing.assert_close(sampled, torch.cat(ours), atol=1e-4, rtol=1e-4)
    gradient(built.model, ours)
    assert built.model.get_output_embeddings().weight.grad.any()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "seeing llava"])
def test_a_prompt_is_read_once_and_rows_leave_as_they_end(family, kind):
    built = family(kind)
    read = []
    built.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    samples = sample(built.model, built.prompts, 8, replace(built.decoding, ends=list(range(10, 20))))
    written = sum(len(one.ids) for one in samples)
    prompt_tokens = len(built.prompts) * max(len(prompt.ids) for prompt in built.prompts)
    assert sum(read) <= prompt_tokens + written - len(samples) and written < 6 * len(samples)
    read.clear()
    scored(built, samples[:8], 1000)
    assert sum(read) == len(built.prompts[0].ids) - 1 + sum(len(one.ids) for one in samples[:8])


def test_a_cache_that_disagrees_with_the_plain_pass_is_not_used(family, monkeypatch):
    update = transformers.StaticLayer.update
    monkeypatch.setattr(transformers.StaticLayer, "update", lambda layer, k, v, *_, **__: update(layer, k, -v))
    built = family("llama", max_length=3)
    assert not built.decoding.use_cache and "cache disagrees" in errors.warnings[-1]
    for one in sample(built.model, built.prompts, 1, built.decoding):
        assert_close(one.log_probs, plain_log_probs(built, one))


@pytest.mark.parametrize("kind", ["llama", "seeing llava"])
def test_activation_checkpointing_works_or_names_the_cause(family, kind):
    built = family(kind, lora_rank=2)
    built.model.activation_checkpointing_enable()
    samples = sample(built.model, built.prompts, 2, built.decoding)
    with pytest.raises(InputError, match=r"model\.train\(\)"):
        scored(built, samples, 64)

    built.model.train()
    samples = sample(built.model, built.prompts, 2, built.decoding)
    for one in samples:
        assert_close(one.log_probs, plain_log_probs(built, one))
    found = gradient(built.model, scored(built, samples, 64)[0])
    built.model.activation_checkpointing_disable()
    torch.testing.assert_close(found, gradient(built.model, scored(built, samples, 64)[0]))


@pytest.fixture
def replays(monkeypatch):
    """CUDA graphs on a CPU. As on a GPU, capturing leaves every tensor as it was."""
    replayed = []

    @contextmanager
    def capture(graph, pool, capture_error_mode):
        before = []

        class Remember(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                if function._schema.is_mutable:
                    with _disable_current_modes():
                        before.append((args[0], args[0].clone()))
                return function(*args, **(kwargs or {}))

        with graph, Remember():
            yield
        for tensor, values in reversed(before):
            tensor.copy_(values)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: _Graph(replayed))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    return replayed


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "seeing llava"])
def test_a_graph_holds_one_step_and_gives_the_plain_log_probabilities(family, kind, replays, monkeypatch):
    monkeypatch.setattr(steppers, "_ROOM_FOR_GRAPHS", 5)
    built = family(kind, lora_rank=2, max_length=11)
    decoding = replace(built.decoding, cuda_graphs=True, use_cpu_copy=False, ends=[15])
    samples = sample(built.model, built.prompts, 4, decoding)
    assert len(replays) == 8 and len(set(replays)) == 2
    assert len({len(one.ids) for one in samples}) > 1
    for one in samples:
        assert_close(one.log_probs, plain_log_probs(built, one))
