"""What a checkpoint records about its model, as those of a2c_seq2seq.py do, and the defaults that follow from it."""

from typing import Any

import torch

from common.checkpoint import Checkpoint
from common.data.subwords import Subwords
from common.errors import InputError
from common.hub import adapted_model

_USUAL_MAX_LENGTH = 1024


def describe(subwords: Subwords, max_source_length: int, max_length: int) -> dict[str, Any]:
    """For a run's description. `source` and `target` are as a2c_seq2seq.py has them, but without a vocabulary."""
    side = {"words": [], "tokenized": False}
    return {
        "pretrained": subwords.description,
        "source": side | {"max_length": max_source_length},
        "target": side | {"max_length": max_length},
        "decoding": {"max_length": max_length},
    }


def default_lengths(subwords: Subwords, start: Checkpoint | None) -> tuple[int, int]:
    """The most tokens in a prompt and in an output: the checkpoint's, or else lengths that suit the model."""
    if not start:
        return subwords.input_limit, min(_USUAL_MAX_LENGTH, subwords.positions // 2)
    source = start.model.get("source", {"max_length": subwords.input_limit})
    return source["max_length"], start.model["decoding"]["max_length"]


def require_pretrained(start: Checkpoint, model: str | None) -> None:
    """The checkpoint must hold a Hugging Face model. Only with LoRA may --model name another place for it."""
    saved = start.model.get("pretrained")
    if not saved:
        raise InputError(f"{start.path}: it holds a small model of a2c_seq2seq.py, and no Hugging Face model")
    if model not in (None, saved["model"]) and "lora" not in saved:
        raise InputError(f"--model {model}: {start.path} holds all the weights of {saved['model']}. Leave the flag out")


def sees(checkpoint: Checkpoint) -> bool:
    """Whether its model was trained on photos."""
    return bool(checkpoint.model["pretrained"].get("sees"))


def suits_bf16(model: str | None, start: Checkpoint | None) -> bool:
    """Whether bfloat16 is the default on this GPU. It would round away an adapter that was given as --model."""
    base = model
    if start:  # only LoRA loads a base model again
        lora = start.model["pretrained"].get("lora")
        base = lora and (model or lora["base"])
    return torch.cuda.is_bf16_supported(including_emulation=False) and not (base and adapted_model(base))
