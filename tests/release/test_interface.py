"""Every public module, name, argument and flag of the release is still there."""

import dataclasses
import importlib
import json

import pytest
import tyro

from release.make_release_runs import flags, parameters
from small_runs import SCRIPTS

_COLLECTING = ("VAR_POSITIONAL", "VAR_KEYWORD")


def _changed_parameters(released, function):
    """Released parameters keep their place, name and default. A new one comes after them, and is optional."""
    today = parameters(function)
    by_name = {name: (kind, default) for name, kind, default in today}
    for place, (name, kind, default) in enumerate(released):
        if kind in _COLLECTING:
            if all(row[1] != kind for row in today):
                yield f"*{name} is gone"
        elif kind == "POSITIONAL_ONLY" and place < len(today):
            continue
        elif name not in by_name:
            yield f"argument {name} is gone"
        elif kind == "POSITIONAL_OR_KEYWORD" and [row[:2] for row in today[place : place + 1]] != [[name, kind]]:
            yield f"argument {name} has moved"
        elif default is not None and by_name[name][1] != default:
            yield f"the default of {name} was {default}"

    known = {row[0] for row in released}
    for place, (name, kind, default) in enumerate(today):
        renamed = place < len(released) and released[place][1] == "POSITIONAL_ONLY"
        if name not in known and not renamed and default is None and kind not in _COLLECTING:
            yield f"the new argument {name} has no default"


def _changed_flags(released, args_type):
    today = flags(args_type)
    for name, flag in released.items():
        if name not in today:
            yield f"flag {name} is gone"
        elif today[name]["default"] != flag["default"]:
            yield f"the default of flag {name} was {flag['default']}"
        elif today[name]["choices"] and not set(flag["choices"]) <= set(today[name]["choices"]):
            yield f"flag {name} had the choices {flag['choices']}"


def _changes(released, value):
    if "parameters" in released:
        yield from _changed_parameters(released["parameters"], value)
    if "flags" in released:
        yield from _changed_flags(released["flags"], value)
    if released.get("fields"):
        today = [field.name for field in dataclasses.fields(value)]
        if today[: len(released["fields"])] != released["fields"]:
            yield f"its first fields were {released['fields']}"
    for name, member in released.get("members", {}).items():
        if not hasattr(value, name):
            yield f"{name} is gone"
        elif member is not None:
            yield from (f"{name}: {change}" for change in _changed_parameters(member, getattr(value, name)))


@pytest.mark.parametrize("part", [*SCRIPTS, "common", "benchmarks"])
def test_public_names_arguments_and_flags_remain(release, part):
    interface = json.loads((release / "interface.json").read_text())
    modules = [name for name in interface if name.partition(".")[0] == part]
    assert modules

    broken = []
    for module_name in modules:
        module = importlib.import_module(module_name)
        for name, released in interface[module_name].items():
            changes = _changes(released, getattr(module, name)) if hasattr(module, name) else ["it is gone"]
            broken += [f"{module_name}.{name}: {change}" for change in changes]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_alias_of_the_learning_rate_remains(name):
    script = importlib.import_module(name)
    assert tyro.cli(script.Args, args=["--learning-rate", "0.25"]).lr == 0.25


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda a, b=1, c=2: None, []),
        (lambda a=0, b=1: None, []),
        (lambda a: None, ["argument b is gone"]),
        (lambda a, b=2: None, ["the default of b was 1"]),
        (lambda a, c=2, b=1: None, ["argument b has moved"]),
        (lambda a, *, b=1: None, ["argument b has moved"]),
        (lambda a, b=1, *, c: None, ["the new argument c has no default"]),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(today, expected):
    assert list(_changed_parameters(parameters(lambda a, b=1: None), today)) == expected
