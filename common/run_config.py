"""config.json: the flags and the code that a run was made with, and whether a new command is that same run."""

import hashlib
import json
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import InputError
from common.files import parse_json, read_text, write_text
from common.migration import with_flags

_MEMORY_FLAGS = ("micro_batch_size", "slice_size", "chunk_size")
_TRACKING_FLAGS = ("track", "wandb_project_name", "wandb_entity", "keep_checkpoints")
FREE_FLAGS = ("run_dir", "cuda", "compile", *_MEMORY_FLAGS, *_TRACKING_FLAGS)  # a resume may change these
DATA_FLAGS = ("data", "features", "eval_files")  # the data may move: its fingerprint says whether it is the same
FILE_FLAGS = (*DATA_FLAGS, "init", "reward_fn", "clip_art", "source_vectors", "target_vectors")
_PER_NETWORK = ("drawer_epochs", "search_epochs")  # their defaults depend on --init in a way that no number records
_PUBLISHED = ("README.md", "docs", "benchmarks/results")  # `benchmarks.reproduce` rewrites these between its runs
_FUNCTION = "the function "
_COMMON = Path(__file__).parent

Config = dict[str, Any]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_json(flags: dict[str, Any]) -> dict[str, Any]:
    """The values in JSON's types. Of a function, only the name is kept."""

    def describe(value: object) -> str:
        if callable(value):
            return _FUNCTION + getattr(value, "__name__", type(value).__name__)
        return str(value)

    return json.loads(json.dumps(flags, default=describe))


def read_config(folder: Path, script: str) -> Config | None:
    """The folder's config.json, if it has one."""
    path = folder / "config.json"
    if not os.path.exists(path):
        return None
    config = parse_json(read_text(path), path)
    if not isinstance(config, dict) or config.get("script") != script or not isinstance(config.get("args"), dict):
        raise InputError(f"--run-dir {folder}: it is not a run of {script}. Name a new folder")
    return with_flags(config)


def stored_flags(folder: Path, script: str, names: set[str]) -> dict[str, Any]:
    """The values of these flags in the folder's run, if it holds one. Paths are made to work from here.

    A default is the one that the run filled in, so it stands even if the script's has changed.
    """
    config = read_config(folder, script)
    if config is None:
        return {}
    flags = {name: value for name, value in config["flags"].items() if name in names}
    for name, value in flags.items():
        if value is None and name not in _PER_NETWORK:
            flags[name] = config["args"].get(name)
    if str(flags.get("reward_fn")).startswith(_FUNCTION):
        raise InputError(f"--run-dir {folder}: its reward is {flags['reward_fn']}. Repeat the call that started it")

    started_in = Path(config.get("cwd", Path.cwd()))
    if started_in != Path.cwd():
        for name in FILE_FLAGS:
            if isinstance(flags.get(name), list):
                flags[name] = [_seen_from(started_in, path) for path in flags[name]]
            elif flags.get(name):
                flags[name] = _seen_from(started_in, flags[name])
    print(f"Taking the other flags from {folder / 'config.json'}")
    return flags


def _seen_from(folder: Path, path: str) -> str:
    return str(folder / path) if _exists(folder / path) else path


def _exists(path: Path) -> bool:
    file_of_function = str(path).rpartition(":")[0]  # FILE.py:FUNCTION
    return os.path.exists(path) or os.path.isfile(file_of_function)


def _places(value: Any, folder: str) -> list[Path]:
    paths = value if isinstance(value, list) else [value]
    return [Path(folder, path).resolve() for path in paths if path]


def differing_flag(config: Config, flags: dict[str, Any], changed: set[str], finished: bool) -> str | None:
    """How the first of `flags` that makes another run than the stored one differs. `changed` are not at default."""
    for name, new in flags.items():
        if name in FREE_FLAGS:
            continue
        if name not in config["flags"] and name not in changed:  # the flag is newer than the run
            continue
        old = config["flags"].get(name, "left out")
        if new in (old, config["args"].get(name, old)):
            continue
        if name in FILE_FLAGS and old and new:
            old_places = _places(old, config.get("cwd", "."))
            if old_places == _places(new, "."):
                continue
            # A finished run does not load the data to compare it, so other data passes only if its own is gone.
            if name in DATA_FLAGS and not (finished and all(map(_exists, old_places))):
                continue
        return f"{flag(name)} {old}, not {new}"
    return None


def _git(*words: str) -> str:
    command = ["git", "--git-dir", str(_COMMON.parent / ".git"), *words]
    return subprocess.check_output(command, cwd=_COMMON.parent, text=True, stderr=subprocess.DEVNULL).strip()


def _commit() -> str:
    """The checkout's commit, with -dirty added if a tracked file outside the docs and stored results has edits."""
    commit = _git("describe", "--always", "--abbrev=40")
    left_out = [f":(exclude){path}" for path in _PUBLISHED]
    edited = _git("diff", "--name-only", "HEAD", "--", *left_out)
    return f"{commit}-dirty" if edited else commit


def describe_checkout() -> Config:
    """The commit, whether the checkout has edits, and the libraries' versions."""
    try:
        commit = _commit()
    except (OSError, subprocess.CalledProcessError):
        commit = None
    return {
        "commit": commit,
        "dirty": commit.endswith("-dirty") if commit else None,
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__},
    }


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def record_code(config: Config, folder: Path, sources: dict[str, tuple[str, str]], step: int) -> None:
    """Add the code that runs from update `step` on to `config["code"]`, where it is new, and say what has changed.

    `sources` has a file name and a text for the script and perhaps the reward. They are copied to the folder.
    Of `common/`, only a hash is kept.
    """
    library = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_COMMON.rglob("*.py"))))
    hashes = {role: sha256(text) for role, (_, text) in sources.items()} | {"common": library.hexdigest()}
    for role, digest in hashes.items():
        versions = config.setdefault("code", {}).setdefault(role, [])
        if versions and versions[-1]["sha256"] == digest:
            continue
        version: Config = {"sha256": digest, "from_step": step}
        if role in sources:
            version["file"] = _keep_copy(folder, *sources[role])
        if versions and role in sources:
            kept = f"{folder / versions[-1]['file']} and {folder / version['file']}"
            print(f"Warning: the {role} has changed since update {step:,}. The run goes on, and keeps {kept}")
        elif versions:
            print(f"Warning: common/ has changed since update {step:,}. The run goes on")
        versions.append(version)


def _keep_copy(folder: Path, name: str, text: str) -> str:
    """Write code/NAME.py, or code/NAME_2.py and so on if that is taken."""
    copy = f"code/{name}.py"
    number = 1
    while (folder / copy).exists() and read_text(folder / copy) != text:
        number += 1
        copy = f"code/{name}_{number}.py"
    write_text(folder / copy, text)
    return copy
