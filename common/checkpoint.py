"""Checkpoint files: tensors and plain values only, versioned, and written atomically."""

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from common import ranks
from common.errors import InputError
from common.files import atomic_write

_FORMAT = 1


@dataclass
class Checkpoint:
    path: Path
    model: dict[str, Any]  # what it takes to build the networks again: task, architecture, vocabulary, inputs
    states: dict[str, Any]  # state dicts by name: "generator", and in last.pt also "optimizer" and the like
    progress: dict[str, Any]  # how far the run had come

    def save(self) -> None:
        if ranks.rank():
            return
        buffer = io.BytesIO()  # so that a full disk is a plain OSError, and not an error inside torch's writer
        torch.save({"format": _FORMAT, "model": self.model, "states": self.states, "progress": self.progress}, buffer)
        with atomic_write(self.path) as file:
            file.write(buffer.getbuffer())

    @classmethod
    def load(cls, path: Path, role: str = "checkpoint", task: str | None = None) -> "Checkpoint":
        """`role` is what an error calls the file: the flag that named it, say. A model for another task is refused."""
        if not path.is_file():
            raise InputError(f"{role} {path}: no such file. Name a checkpoint, such as a run folder's best.pt")
        try:
            with zipfile.ZipFile(path) as archive:  # torch does not compare the checksums that it writes
                if any(member.compress_type for member in archive.infolist()) or archive.testzip():
                    raise ValueError("not as torch wrote it")
            saved = torch.load(path, map_location="cpu", weights_only=True)
            version = int(saved["format"])
            parts = [dict(saved[name]) for name in ("model", "states", "progress") if version <= _FORMAT]
        except Exception as error:  # a damaged archive can raise nearly anything
            raise InputError(f"{role} {path}: damaged, or not a seqrl checkpoint") from error
        if version > _FORMAT:
            raise InputError(f"{role} {path}: its format {version} is from a newer seqrl. Upgrade to read it")
        if task and parts[0].get("task") != task:
            raise InputError(f"{role} {path}: its model is for {parts[0].get('task')}, and this script is for {task}")
        return cls(path, *parts)

    def restore(self, **targets: Any) -> None:
        """Load each named network or optimiser from the state saved under its name."""
        for name, target in targets.items():
            try:
                target.load_state_dict(self.states[name])
            except (KeyError, RuntimeError, ValueError) as error:
                raise InputError(f"{self.path}: it holds no {name} that fits this script's ({error})") from error
