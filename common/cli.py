"""The command line: parse a script's `Args`, check its numbers, and turn a user's mistake into a short message."""

import dataclasses
import io
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import tyro

from common.errors import InputError

_Args = TypeVar("_Args")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def changed_flags(args: Any) -> dict[str, Any]:
    """The fields of `args` that differ from their defaults."""
    return {f.name: getattr(args, f.name) for f in dataclasses.fields(args) if getattr(args, f.name) != f.default}


def check_numbers(args: Any, positive: str, below_one: str) -> None:
    """Every number must be finite and not negative. `positive` and `below_one` are names with spaces between."""
    for name, value in vars(args).items():
        if isinstance(value, int | float):
            low, high = name in positive.split(), name in below_one.split()
            if not 0 <= value < (1 if high else math.inf) or (low and value == 0):
                need = ("above 0" if low else "0 or more") + (" and below 1" if high else "")
                raise InputError(f"{flag(name)} must be a finite number, {need}, not {value}")


def launch(main: Callable[[_Args], None], args_type: type[_Args]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log file gets each line at once, in whatever encoding it has
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        main(tyro.cli(args_type))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except FloatingPointError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
