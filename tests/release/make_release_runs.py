"""Run by conftest.py with the release on the path: write down its interface, and make runs with its own code.

    python make_release_runs.py RELEASE CASES_AS_JSON

Each case gets a folder with its data, its flags, and these run folders: `stopped_<phase>` for each stop,
`finished`, and `evaluated` and `predicted`, which start from the finished run's best.pt.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import os
import shutil
import signal
import sys
import typing
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

SPECIAL_METHODS = {"__init__", "__call__", "__len__", "__getitem__", "__iter__"}


def parameters(function):
    """The name, kind and default (None if there is none) of each."""
    rows = []
    for parameter in inspect.signature(function).parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        rows.append([parameter.name, parameter.kind.name, default])
    return rows


def flags(args_type):
    hints = typing.get_type_hints(args_type)
    described = {}
    for field in dataclasses.fields(args_type):
        hint = hints[field.name]
        choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
        default = None if field.default is dataclasses.MISSING else repr(field.default)
        described[field.name] = {"default": default, "choices": list(choices)}
    return described


def _describe_class(cls):
    if cls.__name__ == "Args":
        return {"flags": flags(cls)}

    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] not in ("common", "benchmarks"):
            continue
        for name in vars(base):
            if name in SPECIAL_METHODS or not name.startswith("_"):
                member = getattr(cls, name)
                is_ours = inspect.isfunction(member) or inspect.ismethod(member)
                members[name] = parameters(member) if is_ours else None
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return {"members": members, "fields": fields}


def _defined_names(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield from (x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))


def _interface(release):
    """Module -> public name -> what a caller may rely on."""
    modules = {}
    for path in [*release.glob("*.py"), *release.glob("common/**/*.py"), *release.glob("benchmarks/*.py")]:
        module_name = ".".join(path.relative_to(release).with_suffix("").parts).removesuffix(".__init__")
        module = importlib.import_module(module_name)
        assert Path(module.__file__) == path, f"{module_name} is not the release's"

        names = modules[module_name] = {}
        for name in _defined_names(path):
            if name.startswith("_") or name not in vars(module):  # the latter: a comprehension's variable
                continue
            value = getattr(module, name)
            if inspect.isfunction(value):
                names[name] = {"parameters": parameters(value)}
            elif inspect.isclass(value) and value.__module__ == module_name:
                names[name] = _describe_class(value)
            else:
                names[name] = {}
    return modules


def _run_until(script, args, function):
    """Stop the run as a user would, during the first call of that function."""
    original = getattr(script, function)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    with patch.object(script, function, interrupted), suppress(SystemExit):
        script.main(args)
    assert not Path("run/results.json").exists()


def _new_inputs(name, trained):
    """The value of --predict."""
    if "features" in trained:
        return trained["features"]
    if name != "codraw_teller_rl":
        return f"{trained['data']}/test.jsonl"
    games = json.loads(Path(trained["data"], "games.json").read_text())["data"]
    Path("scenes.txt").write_text("".join(game["abs_t"] + "\n" for game in list(games.values())[-4:]))
    return "scenes.txt"


def _make_runs(case):
    from small_runs import small_run

    script, trained = small_run(case["script"])
    shared = {name: trained[name] for name in ("cuda", "max_length")} | {"init": "finished/best.pt"}
    data = {name: trained[name] for name in ("data", "features", "window") if name in trained}
    evaluated = shared | data | case["task"] | {"rl_epochs": 0}
    predicted = shared | {"predict": _new_inputs(case["script"], trained)}
    trained |= case["task"] | case["model"]
    Path("flags.json").write_text(json.dumps({"finished": trained, "evaluated": evaluated, "predicted": predicted}))

    for phase, function in case["stops"].items():
        _run_until(script, script.Args(**trained), function)
        shutil.copytree("run", f"stopped_{phase}")
    script.main(script.Args(**trained))
    Path("run").rename("finished")
    script.main(script.Args(**evaluated, run_dir="evaluated"))
    script.main(script.Args(**predicted, run_dir="predicted"))


if __name__ == "__main__":
    output = Path.cwd()
    Path("interface.json").write_text(json.dumps(_interface(Path(sys.argv[1]))))
    for case_name, case in json.loads(sys.argv[2]).items():
        (output / case_name).mkdir()
        os.chdir(output / case_name)
        _make_runs(case)
