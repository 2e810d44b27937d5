"""A run's folder: its name, its lock, and whether the run in it is this one. Only the first rank touches it."""

import errno
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from common import ranks
from common.cli import changed_flags, flag
from common.errors import InputError
from common.files import parse_json, read_text, write_json, writing

FORMAT = 1
_FREE_ON_RESUME = ("run_dir", "cuda", "compile", "track", "wandb_project_name", "wandb_entity", "keep_checkpoints")


def _commit() -> str | None:
    root = Path(__file__).parents[1]
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "--git-dir", str(root / ".git"), "describe", "--always", "--dirty", "--abbrev=40"]
        return subprocess.check_output(command, cwd=root, text=True, stderr=subprocess.DEVNULL).strip()
    return None


def _new_name(args: Any) -> str:
    source = args.predict or args.data or "toy"
    source = Path(source if isinstance(source, str) else source[0]).absolute().name.partition(".")[0]
    name, stamp = f"runs/{source}__{args.exp_name}__{args.seed}__", int(time.time())
    while Path(f"{name}{stamp}").exists():
        stamp += 1
    return f"{name}{stamp}"


class RunFolder:
    """`settings` are `args` as they were given, in JSON's types."""

    def __init__(self, args: Any, script: str, settings: dict[str, Any], former: dict[str, Any]) -> None:
        self._former = former
        self._args, self._script, self._settings, self._given = args, script, settings, set(changed_flags(args))
        self._lock: BinaryIO | None = None
        self.path = Path(args.run_dir or ranks.from_first(lambda: _new_name(args)))
        self.finished = ranks.from_first(self._inspect)

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"--run-dir {self.path}: {reason}")

    def _inspect(self) -> bool:
        """Refuse what can be refused before the data is loaded, and say whether the run is finished."""
        if self.path.exists() and not self.path.is_dir():
            raise self._refusal("it is a file. Name a folder")
        finished = bool(self._read_config()) and (self.path / "results.json").exists()
        if (self.path / ".lock").exists() and not finished:
            self._take_lock()
        return finished

    def _take_lock(self) -> None:
        """The system frees it when the process ends, however that comes."""
        if self._lock:
            return
        with writing(self.path):
            self._lock = (self.path / ".lock").open("ab")
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(self._lock.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                os.lockf(self._lock.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._refusal("another process is using it. Wait for that one, or name a new folder") from error
            print(f"Warning: {self.path} cannot be locked ({error.strerror}), so start no second process on it")

    def _read_config(self) -> dict[str, Any] | None:
        """The folder's config.json, if it has one. It must be this very command's."""
        path = self.path / "config.json"
        if not path.exists():
            if not self._args.predict and (any(self.path.glob("*.pt")) or any(self.path.glob("*.json*"))):
                raise self._refusal("it holds other files, and no run to resume. Name a new folder")
            return None
        config = parse_json(read_text(path), path)
        if (
            not isinstance(config, dict)
            or config.get("script") != self._script
            or not isinstance(config.get("args"), dict)
        ):
            raise self._refusal(f"it is not a run of {self._script}. Name a new folder")
        for name, new in self._settings.items():
            old = config["args"].get(name, "left out" if name in self._given else new)  # a flag newer than the run
            if name not in _FREE_ON_RESUME and old != new and (new, old) != (None, self._former.get(name)):
                raise self._refusal(
                    f"that run has {flag(name)} {old}, not {new}. Repeat its flags to resume it, or name a new folder"
                )
        return config

    def _claim(self, fingerprint: str) -> str:
        with writing(self.path):
            while not self._args.run_dir:  # a sweep's other agents may have picked the same name meanwhile
                with suppress(FileExistsError):
                    self.path.mkdir(parents=True)
                    break
                self.path = Path(_new_name(self._args))
            self.path.mkdir(parents=True, exist_ok=True)
        self._take_lock()
        if (earlier := self._read_config()) is None:
            versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
            config = {"format": FORMAT, "script": self._script, "args": self._settings, "commit": _commit()}
            config |= {"versions": versions, "data_fingerprint": fingerprint, "ranks": ranks.count()}
            write_json(self.path / "config.json", config)
        elif earlier.get("data_fingerprint") != fingerprint:
            raise self._refusal("the data has changed since that run began. Name a new folder")
        elif earlier.get("ranks", 1) != ranks.count():
            raise self._refusal(f"that run has {earlier.get('ranks', 1)} processes, not {ranks.count()}. Start as many")
        for partial in self.path.glob(".*.partial"):  # left by a kill while saving
            partial.unlink()
        return str(self.path)

    def open(self, fingerprint: str) -> None:
        """Make and lock the folder. A run that it holds must have the same data."""
        self.path = Path(ranks.from_first(lambda: self._claim(fingerprint)))
        if ranks.from_first(lambda: fingerprint) != fingerprint:
            raise InputError(f"--data: rank {ranks.rank()} reads other data than rank 0. Give every machine the same")

    def append_metrics(self, row: bytes, after: int) -> None:
        """Put the row after so many bytes. What came later is of updates that are now done again."""
        path = self.path / "metrics.jsonl"
        if not ranks.rank():
            with writing(path), path.open("ab") as file:
                file.truncate(min(file.tell(), after))
                file.write(row)

    def close(self) -> None:
        if self._lock:
            self._lock.close()
