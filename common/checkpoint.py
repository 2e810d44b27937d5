"""Checkpoint files: tensors and plain values only, versioned, and written atomically."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import torch

from common import ranks
from common.errors import InputError
from common.files import parse_json_lines, read_text, write_bytes
from common.migration import upgrade_description, upgrade_progress

FORMAT = 1

_T = TypeVar("_T")


@dataclass
class Checkpoint:
    path: Path
    model: dict[str, Any]  # the description: what it takes to build the networks again
    states: dict[str, Any]  # state dicts by name: "generator", and in last.pt also "optimizer" and the like
    progress: dict[str, Any]  # how far the run had come
    is_resumed: bool = False  # whether it is the last.pt of the run that is now resumed

    def save(self) -> None:
        if ranks.rank():
            return
        data = ranks.to_bytes({"format": FORMAT, "model": self.model, "states": self.states, "progress": self.progress})
        if torch.cuda.is_initialized():  # store host tensors, which load anywhere
            data = ranks.to_bytes(ranks.from_bytes(data))
        write_bytes(self.path, data)

    @classmethod
    def load(cls, path: Path, role: str = "checkpoint") -> "Checkpoint":
        """`role` is what an error calls the file: the flag that named it, say. Only the first rank reads it."""
        model, states, progress = ranks.broadcast(lambda: _read(path, role))
        upgrade_description(model)
        return cls(path, model, states, progress)

    def require_generator(self) -> None:
        if "generator" not in self.states:
            raise InputError(f"{self.path}: it holds no generator. Name a run's best.pt")

    def restore(self, **targets: Any) -> None:
        """Load each named network or optimiser from the state saved under its name."""
        for name, target in targets.items():
            try:
                target.load_state_dict(self.states[name])
            except (KeyError, RuntimeError, ValueError) as error:
                raise InputError(f"{self.path}: it holds no {name} that fits this script's ({error})") from error


def decoding_from(kind: Callable[..., _T], options: dict[str, Any]) -> _T:
    """A task's `Decoding` dataclass from the options of `load`, some of which are for other tasks."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: options[name] for name in names if name in options})


def load_task_checkpoint(path: Path, tasks: tuple[str, ...]) -> Checkpoint:
    """The checkpoint of --init, which must hold a model for one of these tasks."""
    checkpoint = Checkpoint.load(path, "--init")
    its_task = checkpoint.model.get("task")
    if its_task not in tasks:
        raise InputError(f"--init {path}: its model is for {its_task}, not for {tasks[0]}")
    return checkpoint


def load_last(folder: Path) -> Checkpoint | None:
    """The checkpoint that the folder's run resumes from. None if it stopped before it saved one."""
    if not ranks.broadcast((folder / "last.pt").exists):
        return None
    last = Checkpoint.load(folder / "last.pt", "--run-dir")
    last.is_resumed = True

    def logged_rows() -> list[dict[str, Any]]:
        path = folder / "metrics.jsonl"
        whole_lines = read_text(path).rpartition("\n")[0] if path.exists() else ""
        return [row for _, row in parse_json_lines(whole_lines, path)]

    def saved_scores(name: str) -> dict[str, float]:
        return Checkpoint.load(folder / f"{name}.pt").progress["valid"]

    upgrade_progress(last.progress, last.model, lambda: ranks.broadcast(logged_rows), saved_scores)
    return last


def _read(path: Path, role: str) -> list[dict[str, Any]]:
    if not path.is_file():
        raise InputError(f"{role} {path}: no such file. Name a checkpoint, such as a run folder's best.pt")
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not compare the checksums that it writes
            if any(member.compress_type for member in archive.infolist()) or archive.testzip():
                raise ValueError("not as torch wrote it")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        if saved["format"] <= FORMAT:
            return [dict(saved[name]) for name in ("model", "states", "progress")]
    except Exception as error:  # a damaged archive can raise nearly anything
        raise InputError(f"{role} {path}: damaged, or not a seqrl checkpoint") from error
    raise InputError(f"{role} {path}: its format {saved['format']} is from a newer seqrl. Upgrade to read it")
