"""A user's mistake is an `InputError`. Anything else that is raised is a bug, and keeps its traceback.

What should worry the user, and need not stop the run, goes through `warn`.
"""

import importlib
from typing import Any

_FEW = 0.05  # a length limit may cut this share of the texts without a warning

warnings: list[str] = []  # those of the current run, for its results.json


class InputError(Exception):
    """A bad flag or file. The message names the culprit and the remedy; scripts print it and exit with status 2."""


class NoOutputs(InputError):
    """The data has inputs, but no references. A caller that can do without them reads it again."""


def warn(sentence: str) -> None:
    print(f"Warning: {sentence}")
    if sentence not in warnings:
        warnings.append(sentence)


def warn_if_cut(name: str, cut: int, total: int, limit: int) -> None:
    if cut > _FEW * total:
        warn(f"{cut / total:.0%} of the {name} are cut to {limit:,} tokens")


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this needs {module}: run `pip install -e '.[{extra}]'` in the seqrl folder") from error
