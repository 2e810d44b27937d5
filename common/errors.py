"""A user's mistake is an `InputError`. Anything else that is raised is a bug, and keeps its traceback.

What should worry the user, and need not stop the run, goes through `warn`.
"""

import importlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from common.interrupts import print_line

warnings: list[str] = []  # those of the current run, for its results.json


class InputError(Exception):
    """A bad flag or file. The message names it. Scripts print that, and exit with status 2."""


class NoOutputs(InputError):
    """The data has inputs, but no references. A caller that can do without them reads it again."""


def warn(sentence: str) -> None:
    print_line(f"Warning: {sentence}")
    warnings.append(sentence)


def report_cut(name: str, lengths: list[int], limit: int) -> None:
    """Print how many of these texts are too long. More than a twentieth is a warning."""
    cut = sum(length > limit for length in lengths)
    if cut:
        report = warn if cut > len(lengths) / 20 else print
        report(f"{cut:,} of the {len(lengths):,} {name} are cut to {limit:,} tokens")


def input_list(inputs: Iterable[Any]) -> list[Any]:
    """The argument of a loaded model's `generate`. A lone text or record would be taken apart, so it is refused."""
    if isinstance(inputs, str | os.PathLike | Mapping) or not isinstance(inputs, Iterable):
        raise InputError("generate takes a list of inputs. Put a single one in brackets")
    return list(inputs)


def require(module: str, extra: str = "pretrained") -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this needs {module}: run `pip install -e '.[{extra}]'` in the seqrl folder") from error
