"""A script's flags: their types and ranges, the checks on them, and the command line that sets them."""

import ast
import copy
import dataclasses
import inspect
import math
import os
import sys
import typing
from collections.abc import Callable
from itertools import pairwise
from numbers import Integral, Real
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar

import torch
import tyro
from torch import nn, optim

from common import ranks
from common.errors import InputError

_T = TypeVar("_T")


class _Range(NamedTuple):
    words: str
    holds: Callable[[Any], bool]


# A flag's valid range is part of its type: `lr: Positive[float]`. A number without one only has to be finite.
Positive = Annotated[_T, _Range("above 0", lambda x: x > 0)]
NonNegative = Annotated[_T, _Range("0 or more", lambda x: x >= 0)]
BelowOne = Annotated[_T, _Range("0 or more and below 1", lambda x: 0 <= x < 1)]
AtMostOne = Annotated[_T, _Range("from 0 to 1", lambda x: 0 <= x <= 1)]
Epochs = Annotated[_T, _Range("from 0 to a billion", lambda x: 0 <= x <= 1e9)]
LearningRate = Annotated[Positive[_T], tyro.conf.arg(aliases=["--learning-rate"])]

# `Auto[float]` is None until `fill_in` is called, and its help states the default. mypy treats it as never None.
if TYPE_CHECKING:
    Auto = Annotated[_T | Any, None]
else:
    Auto = Annotated[_T | None, None]

# On a resume, only flags of these two types may differ. A path may change, as the data is checked by its hash.
MayChange = Annotated[_T, "may change"]
MayMove = Annotated[_T, "may move"]

# On the command line a reward is FILE.py:FUNCTION. From Python it can also be the function itself.
RewardFn = Annotated[Any, tyro.conf.arg(metavar="FILE.py:FUNCTION", constructor_factory=lambda: str | None)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def fill_in(args: Any, **defaults: Any) -> None:
    """Give these values to the flags that are still None. A flag that already has a value keeps it."""
    for name, value in defaults.items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)


def given_flags(args: Any) -> set[str]:
    """The flags that were typed on the command line, or that do not have their default value."""
    given = {name for name in getattr(args, "typed", ()) if getattr(args, name, None) is not None}
    return given | {field.name for field in dataclasses.fields(args) if getattr(args, field.name) != field.default}


def inherit(args: Any, values: dict[str, Any]) -> None:
    """Give the flags of these names the values that the model of --init has. A flag that was given must agree."""
    given = given_flags(args)
    for name, value in values.items():
        if name in given and getattr(args, name) != value:
            raise InputError(f"{flag(name)} {getattr(args, name)}: the model of --init has {value}. Leave the flag out")
        setattr(args, name, value)
    if values:
        print(f"From --init: {', '.join(f'{name} {value}' for name, value in values.items())}")


def may_differ_on_resume(args: Any, finished: bool) -> set[str]:
    """The flags whose type is MayChange, and until the run is finished those whose type is MayMove."""
    marks = ["may change"] if finished else ["may change", "may move"]
    hints = typing.get_type_hints(type(args), include_extras=True)
    return {name for name, hint in hints.items() if any(mark in _parts(hint) for mark in marks)}


def checked_copy(args: _T) -> _T:
    """A copy, so that filling in defaults does not change the caller's `Args`."""
    args = copy.copy(args)
    check_args(args)
    return args


def check_args(args: Any) -> None:
    """Bring values from Python or JSON into the form that the command line gives, and refuse those out of range."""
    hints = typing.get_type_hints(type(args), include_extras=True)
    for field in dataclasses.fields(args):
        value = getattr(args, field.name)
        is_tuple = isinstance(field.default, tuple)
        items = value if is_tuple and isinstance(value, list | tuple) else [value]
        items = tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in items)
        if "" in items and field.default in (None, ()) and field.name != "wandb_entity":
            raise InputError(f"{flag(field.name)} is empty (is a shell variable unset?). Give a value or omit it")
        parts = _parts(hints[field.name])
        for item in () if value is None and (NoneType in parts or Any in parts) else items:
            _check_value(field.name, item, parts)
        setattr(args, field.name, items if is_tuple else items[0])


def _parts(hint: Any) -> list[Any]:
    """A type, and all that it is made of: other types, ranges, and the choices of a Literal."""
    return [typing.get_origin(hint) or hint, *(part for inner in typing.get_args(hint) for part in _parts(inner))]


def _check_value(name: str, value: Any, parts: list[Any]) -> None:
    if Literal in parts and value not in parts:
        raise InputError(f"{flag(name)} {value}: not among the choices that --help lists")
    for kind in (bool, str):
        if kind in parts and not isinstance(value, kind):
            raise InputError(f"{flag(name)} must be a {kind.__name__}, not {value!r}")
    if float in parts or int in parts:
        ranges = [part for part in parts if isinstance(part, _Range)]
        is_number = isinstance(value, Real if float in parts else Integral) and abs(value) < math.inf  # type: ignore
        if not is_number or not all(limits.holds(value) for limits in ranges):
            needs = ["a finite number" if float in parts else "a whole number", *(limits.words for limits in ranges)]
            raise InputError(f"{flag(name)} must be {', '.join(needs)}, not {value!r}")


def build_optimizer(name: str, network: nn.Module, options: tuple[str, ...], **defaults: Any) -> optim.Optimizer:
    """torch's optimiser of that name. `options` is --optimizer-options, such as `betas=0.9,0.999 eps=1e-9`."""
    kind = next(kind for key, kind in vars(optim).items() if key.lower() == name and isinstance(kind, type))
    try:
        for option in options:
            key, _, value = option.partition("=")
            defaults[key] = ast.literal_eval(value)
        return kind(network.parameters(), lr=0.0, **defaults)  # the training loop sets the learning rate
    except (TypeError, ValueError, SyntaxError, IndexError, RuntimeError) as error:
        raise InputError(f"--optimizer-options {' '.join(options)}: {error}") from error


def _docstrings(args_type: type) -> dict[str, str]:
    """Each flag's docstring as one line. tyro would keep the source's line ends."""
    definition: Any = ast.parse(inspect.getsource(args_type)).body[0]
    texts = {}
    for field, below in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
            texts[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return texts


def _print_help(args_type: Any) -> None:
    """Print the help and exit. An empty default is not shown, and nor is None as a choice."""
    hints = typing.get_type_hints(args_type, include_extras=True)
    docstrings = _docstrings(args_type)
    fields = []
    for field in dataclasses.fields(args_type):
        default_hint = "" if field.default in (None, ()) else None
        shown_as = tyro.conf.arg(help=docstrings.get(field.name), help_behavior_hint=default_hint)
        fields.append((field.name, Annotated[hints[field.name], shown_as], field.default))
    shown = dataclasses.make_dataclass("Args", fields, bases=(args_type,))
    description = inspect.getdoc(sys.modules.get(args_type.__module__)) or ""
    summary = description.partition("\n\n")[0]
    tyro.cli(shown, args=["--help"], description=summary, config=(tyro.conf.DisallowNone,))


def _parse(args_type: Any) -> Any:
    """The command line as `Args`. Its attribute `typed` has the names of all flags that were typed."""
    hints = typing.get_type_hints(args_type)
    words = []
    typed = set()
    for word in sys.argv[1:]:
        option, _, value = word.partition("=")
        name = option[2:].replace("-", "_").replace("learning_rate", "lr") if option.startswith("--") else ""
        typed.add(name.removeprefix("no_"))

        # A wandb agent writes --track=True and --features=['a', 'b'], which tyro would refuse.
        default = getattr(args_type, name, None)
        if bool in _parts(hints.get(name)) and value.lower() in ("true", "false"):
            words.append(flag(name if value.lower() == "true" else f"no_{name}"))
        elif isinstance(default, tuple) and value.startswith("["):
            try:
                words += [option, *map(str, ast.literal_eval(value))]
            except (ValueError, SyntaxError) as error:
                raise InputError(f"{word}: not a list. Write {option} a b") from error
        else:
            words.append(word)

    if {"-h", "--help"} & set(words):
        _print_help(args_type)
    args = tyro.cli(args_type, args=words)
    check_args(args)
    args.typed = typed
    return args


def launch(main: Callable[[_T], object], args_type: type[_T]) -> None:
    """Run `main` on the command line's flags. A user's mistake ends with a short message and status 2."""
    if "__file__" not in sys._getframe(1).f_globals:  # a script that was pasted into a notebook
        print("There is no command line here. Call main(Args(...)) to train")
        return
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    try:
        main(_parse(args_type))
        ranks.leave()
    except FloatingPointError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os._exit(141)
    except Exception as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            error = InputError("out of memory. Lower --micro-batch-size (or --micro-batch-tokens), a length or a size")
        if not isinstance(error, InputError) and "File name too long" not in str(error):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
