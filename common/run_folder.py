"""A run folder's name and its config.json, which has the flags and the code that the run was made with."""

import hashlib
import itertools
import json
import platform
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.cli import flag
from common.errors import InputError
from common.files import read_json, read_text, write_text, writing
from common.migration import upgrade_config

Config = dict[str, Any]

# A resume may change these. The files may move until the run is finished, since their fingerprints are compared.
FREE_FLAGS = {"run_dir", "cuda", "compile", "micro_batch_size", "slice_size", "chunk_size", "keep_checkpoints"}
FREE_FLAGS |= {"track", "wandb_project_name", "wandb_entity"}
FILE_FLAGS = {"data", "features", "photos", "eval_files"}

_RUN_FILES = ("*.pt", "*.json*", "*.html", "predictions*", "model")  # a new run needs these names free
_PER_NETWORK = ("drawer_epochs", "search_epochs")  # their defaults depend on --init in a way that no number records
_COMMON = Path(__file__).parent


def new_folder(args: Any) -> str:
    """Make runs/DATA__EXPERIMENT__SEED__TIME. Another agent of a sweep may have taken the same second."""
    data_name = Path(args.data or "toy").absolute().name.partition(".")[0]
    stamps = itertools.count(int(time.time()))
    while True:
        folder = Path(f"runs/{data_name}__{args.exp_name}__{args.seed}__{next(stamps)}")
        with writing(folder), suppress(FileExistsError):
            folder.mkdir(parents=True)
            return str(folder)


def as_json(args: Any) -> dict[str, Any]:
    """The flags in JSON's types. Of a function, only the name is kept."""

    def describe(value: Any) -> Any:
        if callable(value):
            return f"the function {getattr(value, '__name__', type(value).__name__)}"
        return value.item() if isinstance(value, np.generic) else str(value)

    return json.loads(json.dumps(vars(args), default=describe))


def read_config(folder: Path, script: str) -> Config:
    """The folder's config.json. It is empty if the folder is free for a new run."""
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


def take_up_flags(args: Any, given: set[str], config: Config, finished: bool) -> None:
    """A flag that is left out gets the run's own value, and one that is given must have it."""
    free = FREE_FLAGS if finished else FREE_FLAGS | FILE_FLAGS
    for name, new in as_json(args).items():
        old = config["flags"].get(name)
        filled_in = config["args"].get(name, old)
        if name in given and name not in free and new not in (old, filled_in):
            raise InputError(
                f"--run-dir {args.run_dir}: that run has {flag(name)} {old}, not {new}. "
                "Give --run-dir alone to resume it, or name a new folder"
            )
        if name not in given and name in config["flags"]:
            setattr(args, name, filled_in if old is None and name not in _PER_NETWORK else old)


def _git(*words: str) -> str | None:
    """What git says of the checkout, if there is one."""
    command = ["git", "--git-dir", ".git", *words]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, cwd=_COMMON.parent, text=True, stderr=subprocess.DEVNULL).strip()
    return None


def record_code(folder: Path, sources: dict[str, str], step: int) -> Config:
    """Copy the script and the reward into code/, and return what config.json says of the code.

    `sources` are their texts by name. One that has changed since the run began is kept beside the first.
    """
    for name, text in sources.items():
        copy = folder / f"code/{name}.py"
        if step and copy.exists() and read_text(copy) != text:
            print(f"Warning: {name} has changed since the run began. The run goes on, and keeps both in {copy.parent}")
            copy = copy.with_stem(f"{name}_from_{step}")
        write_text(copy, text)

    texts = [*sources.values(), *map(read_text, sorted(_COMMON.rglob("*.py")))]
    commit = _git("rev-parse", "HEAD")
    return {
        "commit": commit,
        "dirty": commit and bool(_git("diff", "--name-only", "HEAD", "--", "*.py", "*.sh")),
        "code": hashlib.sha256("".join(texts).encode()).hexdigest(),
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__},
    }
