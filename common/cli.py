"""The command line: parse a script's `Args`, check its numbers, and turn a user's mistake into a short message."""

import ast
import dataclasses
import io
import math
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import tyro

from common import ranks
from common.errors import InputError

_Args = TypeVar("_Args")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def changed_flags(args: Any) -> dict[str, Any]:
    """The fields of `args` that differ from their defaults."""
    return {f.name: getattr(args, f.name) for f in dataclasses.fields(args) if getattr(args, f.name) != f.default}


def inherit(args: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """`saved`, the settings that come with --init, once it is clear that no flag asks for others."""
    for name, value in changed_flags(args).items():
        if saved.get(name, value) != value:
            raise InputError(f"{flag(name)} {value}: the model of --init has {saved[name]}. Leave the flag out")
    print(f"From --init: {', '.join(f'{name} {value}' for name, value in saved.items())}")
    return saved


def refuse_idle(args: Any, names: str, reason: str) -> None:
    """Refuse the flags among `names`, which have spaces between, because they would do nothing."""
    for name in changed_flags(args):
        if name in names.split():
            raise InputError(f"{flag(name)} means nothing {reason}. Leave the flag out")


def check_numbers(args: Any, positive: str, below_one: str, at_most_one: str = "") -> None:
    """Every number must be finite and not negative. The other arguments are names with spaces between."""
    for name, value in vars(args).items():
        if isinstance(value, int | float):
            low, below, at_most = (name in names.split() for names in (positive, below_one, at_most_one))
            if not 0 <= value < (1 if below else math.inf) or (low and value == 0) or (at_most and value > 1):
                need = ("above 0" if low else "0 or more") + " and below 1" * below + " and at most 1" * at_most
                raise InputError(f"{flag(name)} must be a finite number, {need}, not {value}")


def _from_sweep(words: list[str], args_type: Any) -> list[str]:
    """A wandb agent writes --track=True and --features=['a', 'b'], which tyro would refuse."""
    defaults, plain = {flag(field.name): field.default for field in dataclasses.fields(args_type)}, []
    for word in words:
        name, _, value = word.partition("=")
        default = defaults.get(name := name.replace("_", "-"))
        if isinstance(default, bool) and value.lower() in ("true", "false"):
            plain.append(name if value.lower() == "true" else f"--no-{name[2:]}")
        elif isinstance(default, tuple) and re.fullmatch(r"\[.*\]", value):
            try:
                plain += [name, *map(str, ast.literal_eval(value))]
            except (ValueError, SyntaxError) as error:
                raise InputError(f"{word}: not a list. Write {name} a b, or {name}=['a', 'b']") from error
        else:
            plain.append(word)
    return plain


def launch(main: Callable[[_Args], None], args_type: type[_Args]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log file gets each line at once, in whatever encoding it has
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        main(tyro.cli(args_type, args=_from_sweep(sys.argv[1:], args_type)))
        ranks.leave()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except FloatingPointError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
