"""A run's folder: its name, its lock, and whether the run in it is this one. Only the first rank touches it."""

import time
from pathlib import Path
from typing import Any, Protocol

import filelock

from common import ranks
from common.cli import changed_flags
from common.errors import InputError
from common.files import write_json, writing
from common.run_config import (
    FILE_FLAGS,
    FREE_FLAGS,
    Config,
    describe_checkout,
    differing_flag,
    read_config,
    record_code,
)

FORMAT = 1
_RUN_FILES = ("*.pt", "*.json*", "*.html", "predictions*", "model")  # a new run needs these names free


class FolderFlags(Protocol):
    exp_name: str
    seed: int
    run_dir: str | None
    data: str | None

    @property
    def predict(self) -> str | tuple[str, ...] | None: ...


def _new_name(args: FolderFlags) -> str:
    source = args.predict or args.data or "toy"
    if not isinstance(source, str):
        source = source[0]
    data_name = Path(source).absolute().name.partition(".")[0]
    prefix = f"runs/{data_name}__{args.exp_name}__{args.seed}__"
    stamp = int(time.time())
    while Path(f"{prefix}{stamp}").exists():
        stamp += 1
    return f"{prefix}{stamp}"


class RunFolder:
    """`settings` are `args` as they were given, in JSON's types."""

    def __init__(self, args: FolderFlags, script: str, settings: dict[str, Any]) -> None:
        self._args = args
        self._script = script
        self._flags = settings
        self._lock: filelock.BaseFileLock | None = None
        self.config: Config = {}
        self.path = Path(args.run_dir or ranks.from_first(lambda: _new_name(args)))
        self.finished = ranks.from_first(self._inspect)

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"--run-dir {self.path}: {reason}")

    def _inspect(self) -> bool:
        """Refuse what can be refused before the data is loaded, and say whether the run is finished."""
        try:
            is_file = self.path.exists() and not self.path.is_dir()
        except OSError as error:
            raise self._refusal(f"{error.strerror}. Name another folder") from error
        if is_file:
            raise self._refusal("it is a file. Name a folder")
        finished = self._read_config() is not None and (self.path / "results.json").exists()
        if (self.path / ".lock").exists() and not finished:
            self._take_lock()
        return finished

    def _take_lock(self) -> None:
        """The system frees it when the process ends, however that comes. A process may resume its own run."""
        self._lock = filelock.FileLock(self.path.resolve() / ".lock", thread_local=False, is_singleton=True)
        with writing(self.path):
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout as error:
                raise self._refusal("another process is using it. Wait for that one, or name a new folder") from error
            except NotImplementedError:
                print(f"Warning: {self.path} cannot be locked, so start no second process on it")

    def _read_config(self) -> Config | None:
        """The folder's config.json, if it has one. It must be this very command's."""
        config = read_config(self.path, self._script)
        if config is None:
            taken = [file.name for pattern in _RUN_FILES for file in self.path.glob(pattern)]
            if taken and not self._args.predict:
                raise self._refusal(f"it holds {taken[0]}, and no run to resume. Name a new folder")
            return None

        finished = (self.path / "results.json").exists()
        difference = differing_flag(config, self._flags, set(changed_flags(self._args)), finished)
        if difference:
            raise self._refusal(f"that run has {difference}. Give --run-dir alone to resume it, or name a new folder")
        return config

    def _make(self) -> None:
        with writing(self.path):
            if self._args.run_dir:
                self.path.mkdir(parents=True, exist_ok=True)
                return
            while True:
                try:
                    self.path.mkdir(parents=True)
                    return
                except FileExistsError:  # another agent of a sweep has picked the same name meanwhile
                    self.path = Path(_new_name(self._args))

    def _claim(self, fingerprint: str) -> str:
        self._make()
        self._take_lock()
        earlier = self._read_config()
        if earlier is None or not (self.path / "last.pt").exists():  # nothing has been learned yet
            self.config = {"format": FORMAT, "script": self._script, "args": self._flags, "flags": self._flags}
            self.config |= describe_checkout()
            self.config |= {"data_fingerprint": fingerprint, "ranks": ranks.count(), "cwd": str(Path.cwd())}
            write_json(self.path / "config.json", self.config)
        elif earlier.get("data_fingerprint") != fingerprint:
            raise self._refusal("the data has changed since that run began. Name a new folder")
        elif earlier.get("ranks", 1) != ranks.count():
            raise self._refusal(f"that run has {earlier.get('ranks', 1)} processes, not {ranks.count()}. Start as many")
        else:
            self.config = earlier
        for partial in self.path.glob(".*.partial"):  # left by a kill while saving
            partial.unlink()
        return str(self.path)

    def open(self, fingerprint: str) -> None:
        """Make and lock the folder. A run that it holds must have the same data."""
        self.path = Path(ranks.from_first(lambda: self._claim(fingerprint)))
        if ranks.from_first(lambda: fingerprint) != fingerprint:
            raise InputError(f"--data: rank {ranks.rank()} reads other data than rank 0. Give every machine the same")

    def record(self, resolved: dict[str, Any], sources: dict[str, tuple[str, str]], step: int) -> None:
        """Write down what runs from update `step` on: the settings with their defaults filled in, and the code."""
        if ranks.rank():
            return
        record_code(self.config, self.path, sources, step)
        self.config["args"] = resolved
        self.config["flags"] |= {name: self._flags[name] for name in (*FREE_FLAGS, *FILE_FLAGS) if name in self._flags}
        self.config["cwd"] = str(Path.cwd())
        write_json(self.path / "config.json", self.config)

    def append_metrics(self, row: bytes, after: int) -> None:
        """Put the row after so many bytes. What came later is of updates that are now done again."""
        if ranks.rank():
            return
        path = self.path / "metrics.jsonl"
        with writing(path), path.open("ab") as file:
            file.truncate(min(file.tell(), after))
            file.write(row)

    def close(self) -> None:
        if self._lock:
            self._lock.release(force=True)
