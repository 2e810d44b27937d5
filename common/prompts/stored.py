"""What a checkpoint records about its model and its lengths. Those of a2c_seq2seq.py record the same."""

from typing import Any

from common.checkpoint import Checkpoint
from common.data.subwords import Subwords
from common.errors import InputError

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
