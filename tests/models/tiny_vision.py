"""Tiny random vision-language models whose tokens are characters, each saved with a processor."""

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}:{% for part in message.content %}"
    "{{ 'PHOTO' if part.type == 'image' else part.text }}{% endfor %}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
_SPECIAL = ["<unk>", "<turn>", "</s>", "</turn>", "<image>", "<video>", "<boi>", "<eoi>", "<s>", "<pad>"]
_TOKENS = [*_SPECIAL, *" \n:?.abcdefghijklmnopqrstuvwxyz"]
_TEXT = {"vocab_size": len(_TOKENS), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": 8, "eos_token_id": 2, "pad_token_id": 9}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}
_QWEN_TOWER = {"depth": 2, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 16}
_QWEN_ROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_QWEN_IDS = {"image_token_id": 4, "video_token_id": 5, "vision_start_token_id": 6, "vision_end_token_id": 7}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4, "linear_value_head_dim": 4}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}

# In gemma3 a photo's tokens see each other, and in paligemma the whole prompt's do. The Qwens number positions on
# three axes, the first adds the photo to several layers, and the second has recurrent layers.
CONFIGS = {
    "llava": {"text_config": _TEXT, "vision_config": _TOWER, "image_token_id": 4},
    "gemma3": {
        "text_config": _TEXT | {"sliding_window": 12},
        "vision_config": _TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": 4,
        "boi_token_index": 6,
        "eoi_token_index": 7,
    },
    "paligemma": {
        "text_config": _TEXT | {"vocab_size": 1200},  # its processor adds tokens
        "vision_config": _TOWER | {"model_type": "siglip_vision_model"},
        "image_token_index": 4,
        "projection_dim": 16,
    },
    "qwen3_vl": {
        "text_config": _TEXT | {"rope_parameters": _QWEN_ROPE},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        **_QWEN_IDS,
    },
    "qwen3_5": {
        "text_config": _TEXT | _LINEAR | {"rope_parameters": _QWEN_ROPE},
        "vision_config": _QWEN_TOWER,
        **_QWEN_IDS,
    },
}


def noise_photo(seed, size=(8, 8)):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (*size, 3), np.uint8))


def _processor(kind):
    ids = {token: n for n, token in enumerate(_TOKENS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(_SPECIAL)
    names = {"eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>", "pad_token": "<pad>"}
    extra = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=extra, **names)
    square = {"height": 8, "width": 8}
    if kind == "gemma3":
        resizer = transformers.Gemma3ImageProcessorPil(size=square)
        return transformers.Gemma3Processor(resizer, tokenizer, _TEMPLATE.replace("PHOTO", "<boi>"), 4)
    resizer = transformers.SiglipImageProcessorPil(size=square, image_seq_length=4)
    if kind == "paligemma":
        return transformers.PaliGemmaProcessor(resizer, tokenizer)
    return transformers.LlavaProcessor(resizer, tokenizer, 4, "full", _TEMPLATE.replace("PHOTO", "<image>"))


def tiny_vision_model(kind):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(kind)
    _processor(kind).save_pretrained(kind)
    return kind


def process_as_qwen(subwords, example, photos):
    """In place of `Subwords.process`, as Qwen's own processor needs torchvision. Photos keep their sizes."""
    resizer = transformers.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 200})
    pixels = resizer(photos, return_tensors="pt")
    parts = [f"<boi>{'<image>' * (grid.prod() // 4)}<eoi>" for grid in pixels.image_grid_thw]
    ids = subwords.tokenizer("".join(parts) + example["src"], return_tensors="pt").input_ids
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": (ids == 4).long(), **pixels}
