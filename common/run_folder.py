"""A run folder's name, its lock, and its config.json, which has the flags and the code that the run was made with."""

import dataclasses
import hashlib
import itertools
import json
import os
import platform
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import filelock
import numpy as np
import torch

from common import ranks
from common.checkpoint import FORMAT
from common.cli import check_args, flag, given_flags, may_differ_on_resume
from common.errors import InputError, warn
from common.files import read_json, read_text, write_json, write_text, writing
from common.migration import upgrade_config

Config = dict[str, Any]

_RUN_FILES = ("*.pt", "*.json*", "*.html", "predictions*", "model")  # a new run needs these names free
_COMMON = Path(__file__).parent


class RecordFlags(Protocol):
    """The only flags that `Run` reads. Every script has them."""

    exp_name: str
    seed: int
    run_dir: str | None
    track: bool
    wandb_project_name: str
    wandb_entity: str | None


def new_folder(data: str | None, exp_name: str, seed: int) -> str:
    """Make runs/DATA__EXPERIMENT__SEED__TIME. If another run has taken this second, take the next."""
    data_name = Path(data or "toy").absolute().name.partition(".")[0]

    def make() -> str:
        stamps = itertools.count(int(time.time()))
        while True:
            folder = Path(f"runs/{data_name}__{exp_name}__{seed}__{next(stamps)}")
            with writing(folder), suppress(FileExistsError):
                folder.mkdir(parents=True)
                return str(folder)

    return ranks.broadcast(make)


def holds(folder: Path, name: str) -> bool:
    return ranks.broadcast((folder / name).exists)


class Lock:
    """Keeps other processes out of a folder. The system frees it when this process ends, however that comes."""

    def acquire(self, folder: Path) -> None:
        ranks.broadcast(lambda: self._acquire(folder))

    def _acquire(self, folder: Path) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # As a singleton, the lock lets a process resume its own run.
            self._file = filelock.FileLock(folder.resolve() / ".lock", thread_local=False, is_singleton=True)
            try:
                self._file.acquire(blocking=False)
            except filelock.Timeout as error:
                raise InputError(f"--run-dir {folder}: another process is using it. Name a new folder") from error
            except NotImplementedError:
                warn(f"{folder} cannot be locked, so start no second process on it")

    def release(self) -> None:
        if not ranks.rank():
            self._file.release(force=True)


def as_json(args: Any) -> dict[str, Any]:
    """The flags in JSON's types. Of a function, only the name is kept."""

    def describe(value: Any) -> Any:
        if callable(value):
            return f"the function {getattr(value, '__name__', type(value).__name__)}"
        return value.item() if isinstance(value, np.generic) else str(value)

    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(args)}
    return json.loads(json.dumps(flags, default=describe))


def read_config(folder: Path, script: str) -> Config:
    """The folder's config.json. It is empty if the folder is free for a new run."""
    return ranks.broadcast(lambda: _read_config(folder, script))


def _read_config(folder: Path, script: str) -> Config:
    if folder.is_file():
        raise InputError(f"--run-dir {folder}: it is a file. Name a folder")
    if not (folder / "config.json").exists():
        for file in itertools.chain(*map(folder.glob, _RUN_FILES)):
            raise InputError(f"--run-dir {folder}: it holds {file.name}, and no run to resume. Name a new folder")
        return {}
    config = read_json(folder / "config.json")
    if not isinstance(config, dict) or config.get("script") != script or not isinstance(config.get("args"), dict):
        raise InputError(f"--run-dir {folder}: it is not a run of {script}. Name a new folder")
    upgrade_config(config)
    return config


def restore_flags(args: Any, config: Config, finished: bool) -> None:
    """For a resume: a flag that is left out gets the run's own value, and one that is given must have that value."""
    given = given_flags(args)
    free = {"run_dir", "track", "wandb_project_name", "wandb_entity"} | may_differ_on_resume(args, finished)
    for name, new in as_json(args).items():
        old = config["flags"].get(name)
        filled_in = config["args"].get(name, old)
        if name in given and name not in free and new not in (old, filled_in):
            raise InputError(
                f"--run-dir {args.run_dir}: that run has {flag(name)} {old}, not {new}. "
                "Give --run-dir alone to resume it, or name a new folder"
            )
        if name not in given and name in config["flags"]:
            setattr(args, name, filled_in if old is None else old)
    check_args(args)


def check_resume(folder: Path, config: Config, fingerprint: str) -> None:
    """A run goes on only with the data and the number of processes that it began with."""
    processes = config.get("ranks", 1)
    if processes != ranks.count():
        raise InputError(f"--run-dir {folder}: that run has {processes} processes, not {ranks.count()}. Start as many")
    if config["data_fingerprint"] != fingerprint:
        raise InputError(f"--run-dir {folder}: the data has changed since that run began. Name a new folder")


def _git(*words: str) -> str | None:
    """What git says of the checkout, if there is one."""
    command = ["git", "--git-dir", ".git", *words]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, cwd=_COMMON.parent, text=True, stderr=subprocess.DEVNULL).strip()
    return None


def write_config(folder: Path, entries: Config, sources: dict[str, str], step: int) -> Config:
    """Write config.json with these entries and the code's version, and return it.

    `sources` are the texts of the script and the reward, by name. They are copied into code/. One that has changed
    since the run began is kept beside its first version.
    """
    for name, text in sources.items():
        copy = folder / f"code/{name}.py"
        if step and copy.exists() and read_text(copy) != text:
            warn(f"{name} has changed since the run began. The run goes on, and keeps both in {copy.parent}")
            copy = copy.with_stem(f"{name}_from_{step}")
        write_text(copy, text)

    texts = [*sources.values(), *map(read_text, sorted(_COMMON.rglob("*.py")))]
    commit = _git("rev-parse", "HEAD")
    config = {
        "format": FORMAT,
        **entries,
        "ranks": ranks.count(),
        "cwd": os.getcwd(),
        "commit": commit,
        "dirty": commit and bool(_git("diff", "--name-only", "HEAD", "--", "*.py", "*.sh")),
        "code": hashlib.sha256("".join(texts).encode()).hexdigest(),
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__},
    }
    write_json(folder / "config.json", config)
    if not ranks.rank():  # another rank would delete a file that the first is just writing
        for file in folder.glob(".*.partial"):  # left by a kill while saving
            file.unlink(missing_ok=True)
    return config
