"""Checkpoint files: tensors and plain values only, versioned, and written atomically."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.errors import InputError
from common.files import atomic_write

_FORMAT = 1


def _on_host(value: Any, copies: dict[tuple[Any, ...], Tensor]) -> Any:
    """`value` with its tensors on the host, so that the file loads anywhere. Tied weights stay one tensor."""
    if isinstance(value, dict):
        return {key: _on_host(item, copies) for key, item in value.items()}
    if isinstance(value, list):
        return [_on_host(item, copies) for item in value]
    if not isinstance(value, Tensor) or value.is_cpu:
        return value
    identity = (value.data_ptr() or id(value), value.dtype, value.shape, value.stride())
    if identity not in copies:
        copies[identity] = value.cpu()
    return copies[identity]


@dataclass
class Checkpoint:
    path: Path
    model: dict[str, Any]  # what it takes to build the networks again: task, architecture, vocabulary, inputs
    states: dict[str, Any]  # state dicts by name: "generator", and in last.pt also "optimizer" and the like
    progress: dict[str, Any]  # how far the run had come

    def save(self) -> None:
        if ranks.rank():
            return
        contents = {"format": _FORMAT, "model": self.model, "states": self.states, "progress": self.progress}
        with atomic_write(self.path) as file:
            try:
                torch.save(_on_host(contents, {}), file)
            except RuntimeError as error:
                if isinstance(error.__context__, OSError):  # such as a full disk, after which torch's writer fails too
                    raise error.__context__ from None
                raise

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
        checkpoint = cls(path, *parts)
        its_task = checkpoint.model.get("task")
        if task and its_task != task:
            raise InputError(f"{role} {path}: its model is for {its_task}, and this script is for {task}")
        return checkpoint

    def require_class(self, generator_class: type) -> None:
        """Refuse to put the weights into another class than they were trained in, which may well have their shapes."""
        trained_in = self.model.get("generator_class")
        if trained_in and trained_in not in [base.__name__ for base in generator_class.__mro__]:
            raise InputError(
                f"{self.path}: its generator is a {trained_in}. Use the script that defines that class, "
                f"or load(..., generator_class={trained_in})"
            )

    def restore(self, **targets: Any) -> None:
        """Load each named network or optimiser from the state saved under its name."""
        for name, target in targets.items():
            try:
                target.load_state_dict(self.states[name])
            except (KeyError, RuntimeError, ValueError) as error:
                raise InputError(f"{self.path}: it holds no {name} that fits this script's ({error})") from error
