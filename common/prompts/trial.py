"""Finds out which shortcuts give the same result as a model's plain forward pass, by trying them on two prompts."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from common import ranks
from common.data.chats import Chat, user_message
from common.data.subwords import Subwords
from common.errors import require, warn
from common.hub import Network, loading
from common.models.generator import frozen
from common.models.hugging_face import decoder_opening, forbidden_tokens
from common.prompts.samples import Decoding, Sample
from common.prompts.steppers import is_plain_transformer, start_stepper
from common.prompts.vision_tower import photo_inputs


def prepare_decoding(
    model: Network, subwords: Subwords, max_length: int, temperature: float = 0.0, cuda_graphs: bool = False
) -> Decoding:
    """For a model that is on its device. A temperature of 0 is greedy."""
    with loading("--model", subwords.model), frozen(model), ranks.without_tf32():
        is_forbidden = forbidden_tokens(model, subwords)
        forbidden = is_forbidden.nonzero()[:, 0].to(model.device)
        opening = decoder_opening(model, subwords) if model.config.is_encoder_decoder else []
        plain = Decoding(subwords, 3, temperature, subwords.ends or [subwords.end], forbidden, opening)

        words = (~is_forbidden).nonzero()[-10:, 0]
        prompts = _prompts(model, subwords, words.tolist())
        expected = _logits(model, prompts, words, plain)

        def is_right(shortcut: Decoding) -> bool:
            with suppress(Exception):  # a model that we do not know can raise nearly anything
                error = (_logits(model, prompts, words, shortcut) - expected).abs().max() / expected.abs().max()
                return bool(error < (1e-3 if model.dtype == torch.float32 else 0.1))
            return False

        # The fastest way to sample that is right, and then the fastest way to score.
        cached = replace(plain, use_cache=True)
        ways = [cached]
        if model.device.type == "cpu" and model.dtype == torch.float32:
            ways.insert(0, replace(cached, use_cpu_copy=True))
        decoding = next(filter(is_right, ways), plain)
        longest = _longest_packed_row(model, subwords, prompts[0])
        if longest and not is_right(replace(plain, longest_packed_row=longest)):
            longest = 0
    if not decoding.use_cache:
        warn(f"--model {subwords.model}: its cache disagrees with its plain pass, so it samples slowly, without one")
    cuda_graphs = cuda_graphs and model.device.type == "cuda"
    return replace(decoding, max_length=max_length, cuda_graphs=cuda_graphs, longest_packed_row=longest)


def _longest_packed_row(model: Network, subwords: Subwords, prompt: Sample) -> int:
    """The scorer's mask replaces the model's own, so it serves only as far as that is the ordinary causal mask."""
    if model.config.is_encoder_decoder:  # there a row's outputs only share the encoder's result
        return subwords.positions
    config = model.config.get_text_config()
    sees_both_ways = "token_type_ids" in prompt.photo_inputs or getattr(config, "use_bidirectional_attention", None)
    if sees_both_ways or not is_plain_transformer(model):
        return 0
    layers = require("transformers").DynamicCache(config=model.config).layers
    return min(getattr(layer, "sliding_window", subwords.positions) for layer in layers)


def _prompts(model: Network, subwords: Subwords, words: list[int]) -> list[Sample]:
    """Two of unequal lengths. A model that cannot pad photos reads each prompt alone, and so gets one."""
    if not subwords.processor:
        return [Sample({}, words[4:7]), Sample({}, words[7:9])]
    photo = require("PIL.Image").linear_gradient("L").convert("RGB")
    prompts = []
    for text in ("Why not?", "Why?"):
        processed = subwords.process(Chat([user_message(text)], is_text=True), [photo])
        prompts.append(Sample({}, processed["input_ids"][0].tolist(), photo_inputs(model, subwords, processed)))
    return prompts if is_plain_transformer(model) else prompts[:1]


def _logits(model: Network, prompts: list[Sample], words: Tensor, decoding: Decoding) -> Tensor:
    """The logits after each prompt, which is continued in two ways by two tokens."""
    rows = torch.arange(len(prompts), device=model.device).repeat_interleave(2)
    stepper = start_stepper(model, prompts, decoding)
    stepper.keep(rows)
    for step in range(2):
        stepper.step(words[step : step + len(rows)].to(model.device))
    return stepper.logits[:, words].float()
