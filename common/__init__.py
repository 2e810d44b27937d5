"""What the scripts share: a core that knows no task, and a folder for each task. See docs/architecture.md."""

import importlib
import os
from pathlib import Path
from typing import Any

import torch

from common.checkpoint import Checkpoint
from common.errors import InputError

__all__ = ["load"]

_COUNTS = ("max_length", "eval_beam_size", "beam_size", "message_length", "max_messages", "passage_length")
_OTHER_OPTIONS = ("mask_repeats", "image_encoder", "fields", "model")


def _task_folder(description: dict[str, Any]) -> str | None:
    match description.get("task"):
        case "captioning":
            return "captions"
        case "text to text":  # examples/grpo.py has no small networks, and so no architecture
            return "pairs" if "architecture" in description else "prompts"
        case "photos to text":
            return "prompts"
        case "questions" | "codraw" as task:
            return task
    return None


def load(
    path: str | os.PathLike[str], device: str | torch.device | None = None, generator_class: Any = None, **options: Any
) -> Any:
    """A checkpoint's generator, as an object with `generate(inputs)`. It is on a GPU if there is one.

    It decodes as its run did, unless the `options` say otherwise: `beam_size`, `max_length`, `image_encoder` and so on.
    """
    for name, value in options.items():
        if name not in _COUNTS + _OTHER_OPTIONS:
            raise InputError(f"load: there is no option {name}")
        if name in _COUNTS and value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"load: {name} must be a whole number above 0, not {value!r}")
    given = {name: value for name, value in options.items() if value is not None}
    if "beam_size" in given:
        given.setdefault("eval_beam_size", given.pop("beam_size"))

    checkpoint = Checkpoint.load(Path(path))
    folder = _task_folder(checkpoint.model)
    if not folder:
        raise InputError(f"{path}: it holds no generator. Name a run's best.pt")
    checkpoint.require_generator()
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    predict = importlib.import_module(f"common.{folder}.predict")
    return predict.load_model(checkpoint, device, generator_class, checkpoint.model["decoding"] | given)
