"""A script's flags: their types and ranges, the checks on them, and the command line that sets them."""

import ast
import dataclasses
import errno
import io
import math
import numbers
import os
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol, TypeVar

import torch
import tyro

from common import ranks
from common.errors import InputError
from common.process import discard_output
from common.run_config import flag, stored_flags


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


_Args = TypeVar("_Args", bound=_Dataclass)
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class _Range:
    words: str
    holds: Callable[[float], bool]


# A flag's range stands on its field: `lr: Positive[float]`. A number without one only has to be finite.
Positive = Annotated[_T, _Range("above 0", lambda x: x > 0)]
NonNegative = Annotated[_T, _Range("0 or more", lambda x: x >= 0)]
BelowOne = Annotated[_T, _Range("0 or more and below 1", lambda x: 0 <= x < 1)]
AtMostOne = Annotated[_T, _Range("from 0 to 1", lambda x: 0 <= x <= 1)]
Epochs = Annotated[_T, _Range("from 0 to a billion", lambda x: 0 <= x <= 1e9)]

# `Auto[float]` is None until the script calls `fill_in`, and its help states the default. mypy takes it as filled in.
if TYPE_CHECKING:
    Auto = Annotated[_T | Any, None]
else:
    Auto = Annotated[_T | None, tyro.conf.arg(help_behavior_hint="")]

# On the command line a reward is FILE.py:FUNCTION. From Python it can also be the function itself.
RewardFn = Annotated[
    str | Callable[..., Any] | None,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="FILE.py:FUNCTION",
        instance_from_str=lambda words: None if words[0] == "None" else words[0],
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
    ),
]

_typed: set[str] = set()  # while `launch` runs a script, the fields that its command line names


def changed_flags(args: object) -> dict[str, Any]:
    """The fields of `args` that differ from their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(typing.cast(_Dataclass, args))}
    return {name: getattr(args, name) for name in defaults if getattr(args, name) != defaults[name]}


def given_flags(args: object) -> dict[str, Any]:
    """`changed_flags`, and those that were typed with their default value."""
    typed = {name: value for name, value in vars(args).items() if name in _typed and value is not None}
    return changed_flags(args) | typed


def fill_in(args: _Args, **defaults: Any) -> _Args:
    """A copy of `args`, with these values in the fields that are still None."""
    missing = {name: value for name, value in defaults.items() if getattr(args, name) is None}
    return dataclasses.replace(args, **missing)


def inherit(args: object, saved: dict[str, Any]) -> dict[str, Any]:
    """`saved`, the settings that come with --init, once it is clear that no flag asks for others."""
    for name, value in given_flags(args).items():
        if name in saved and saved[name] != value:
            raise InputError(f"{flag(name)} {value}: the model of --init has {saved[name]}. Leave the flag out")
    print(f"From --init: {', '.join(f'{name} {value}' for name, value in saved.items())}")
    return saved


def check_args(args: _Args, script: str) -> _Args:
    """A checked copy of `args`, whether it comes from the command line or from Python.

    If `run_dir` holds a run of `script`, the copy has that run's value for each flag that is not given.
    """
    hints = typing.get_type_hints(type(args), include_extras=True)
    values = {}
    for field in dataclasses.fields(args):
        value = _checked(field.name, getattr(args, field.name), hints[field.name])
        names_something = field.default in (None, ()) and field.name != "wandb_entity"
        if names_something and "" in (value if isinstance(value, tuple) else [value]):
            raise InputError(f"{flag(field.name)} is empty, as an unset shell variable gives. Name it, or leave it out")
        values[field.name] = value
    args = dataclasses.replace(args, **values)

    given = given_flags(args)
    if "run_dir" in given and "predict" not in given:
        stored = stored_flags(Path(given["run_dir"]), script, values.keys() - given.keys())
        args = dataclasses.replace(args, **{name: _checked(name, stored[name], hints[name]) for name in stored})
    return args


def _unwrap(hint: Any) -> tuple[list[Any], list[_Range]]:
    """The types that a field's annotation allows, and its ranges."""
    origin = typing.get_origin(hint)
    if origin not in (Annotated, UnionType, typing.Union):
        return [hint], []
    types: list[Any] = []
    ranges: list[_Range] = []
    for part in typing.get_args(hint):
        if isinstance(part, _Range):
            ranges.append(part)
        elif origin is not Annotated or not types:  # what follows an Annotated's type is for tyro
            inner_types, inner_ranges = _unwrap(part)
            types += inner_types
            ranges += inner_ranges
    return types, ranges


def _checked(name: str, value: Any, hint: Any) -> Any:
    """The value as the command line would give it. Types that no script here uses pass unchecked."""
    types, ranges = _unwrap(hint)
    if value is None and NoneType in types:
        return None
    if callable(value) and any(typing.get_origin(kind) is Callable for kind in types):
        return value
    kinds = [kind for kind in types if kind is not NoneType and typing.get_origin(kind) is not Callable]
    kind = kinds[0] if len(kinds) == 1 else Any

    if kind == tuple[str, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked(name, item, str) for item in items)
    if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
        raise InputError(f"{flag(name)} {value}: choose among {', '.join(map(str, typing.get_args(kind)))}")
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind in (str, bool) and not isinstance(value, kind):
        raise InputError(f"{flag(name)} must be a {kind.__name__}, not {value!r}")
    if kind in (int, float):
        return _checked_number(name, value, kind, ranges)
    return value


def _checked_number(name: str, value: Any, kind: type, ranges: list[_Range]) -> float:
    is_number = isinstance(value, numbers.Integral if kind is int else numbers.Real)
    if not is_number or not abs(value) < math.inf or not all(limits.holds(value) for limits in ranges):
        needs = ["a whole number" if kind is int else "a finite number", *(limits.words for limits in ranges)]
        raise InputError(f"{flag(name)} must be {', '.join(needs)}, not {value!r}")
    return kind(value)


def _from_sweep(words: list[str], args_type: type[_Dataclass]) -> list[str]:
    """A wandb agent writes --track=True and --features=['a', 'b'], which tyro would refuse."""
    defaults = {flag(field.name): field.default for field in dataclasses.fields(args_type)}
    plain = []
    for word in words:
        name, _, value = word.partition("=")
        name = name.replace("_", "-")
        default = defaults.get(name)
        if isinstance(default, bool) and value.lower() == "true":
            plain.append(name)
        elif isinstance(default, bool) and value.lower() == "false":
            plain.append(f"--no-{name[2:]}")
        elif isinstance(default, tuple) and value.startswith("[") and value.endswith("]"):
            try:
                plain += [name, *map(str, ast.literal_eval(value))]
            except (ValueError, SyntaxError) as error:
                raise InputError(f"{word}: not a list. Write {name} a b, or {name}=['a', 'b']") from error
        else:
            plain.append(word)
    return plain


def _named_fields(words: list[str]) -> set[str]:
    names = [word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")]
    return {"lr" if name == "learning_rate" else name.removeprefix("no_") for name in names}


def _explanation(error: Exception) -> str | None:
    """What to tell the user of an error that is no bug."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        return "out of memory. Set a smaller --micro-batch-size, or lower the lengths or the model's sizes"
    if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
        return f"{error.filename}: the name is too long for the file system"
    return None


def launch(main: Callable[[_Args], object], args_type: type[_Args]) -> None:
    """Run `main` on the command line's flags. A user's mistake ends with a short message and status 2."""
    caller = sys._getframe(1).f_globals
    if caller.get("__name__") == "__main__" and "__file__" not in caller:  # a script that was pasted into a notebook
        print("There is no command line here. Call main(Args(...)) to train")
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log file gets each line at once, in whatever encoding it has
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        words = _from_sweep(sys.argv[1:], args_type)
        _typed.update(_named_fields(words))
        main(tyro.cli(args_type, args=words))
        ranks.leave()
    except FloatingPointError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        discard_output()
        sys.exit(141)
    except Exception as error:
        explanation = _explanation(error)
        if explanation is None:
            raise
        print(f"error: {explanation}", file=sys.stderr)
        sys.exit(2)
    finally:
        _typed.clear()
