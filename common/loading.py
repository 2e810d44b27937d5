"""`from common import load`: a trained model, from any script's checkpoint."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from common.checkpoint import Checkpoint
from common.errors import InputError

_FOLDERS = {"captioning": "captions", "text to text": "pairs", "questions": "questions", "codraw": "codraw"}


class TrainedModel(Protocol):
    def generate(self, inputs: Sequence[Any]) -> list[str]:
        """A text for each input, which is a photo, a string, a record or a scene, according to the task."""


def load(path: str | os.PathLike[str], device: str | torch.device | None = None, **options: Any) -> TrainedModel:
    """The checkpoint's generator, on a GPU if there is one. `options` are those of `load` in the task's predict.py."""
    checkpoint = Checkpoint.load(Path(path))
    task = checkpoint.model.get("task")
    if task not in _FOLDERS or "generator" not in checkpoint.states:
        raise InputError(f"checkpoint {path}: it holds no generator. Name a run's best.pt")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    predict = importlib.import_module(f"common.{_FOLDERS[task]}.predict")
    return predict.load(checkpoint, torch.device(device), **options)
