"""A user's mistake is an `InputError`. Anything else that is raised is a bug, and keeps its traceback."""

import importlib
from typing import Any


class InputError(Exception):
    """A bad flag or file. The message names the culprit and the remedy; scripts print it and exit with status 2."""


class NoOutputs(InputError):
    """The data has inputs, but no references. A caller that can do without them reads it again."""


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this needs {module}: run `pip install -e '.[{extra}]'` in the seqrl folder") from error
