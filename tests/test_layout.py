"""The core knows no task, a script loads only its own, and only the script reads its flags."""

import ast
import dataclasses
import graphlib
import importlib
import sys

import pytest

from helpers import ROOT
from small_runs import RECORD_FLAGS

TASK_OF = {
    "scst": "captions",
    "beam_baseline": "captions",
    "a2c_seq2seq": "pairs",
    "discriminator_rl": "questions",
    "codraw_teller_rl": "codraw",
    "examples.grpo": "prompts",
}
TASKS = sorted(set(TASK_OF.values()))


def files_of(part):
    """The Python files of a task's folder, or of the core."""
    files = sorted(ROOT.glob("common/**/*.py"))
    if part == "core":
        return [path for path in files if path.parent.name not in TASKS]
    return [path for path in files if path.parent.name == part]


def imported_by(path):
    """The dotted name of everything that the file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", ["core", *TASKS])
def test_no_module_imports_another_task(part):
    forbidden = tuple(f"common.{name}." for name in TASKS if name != part)
    assert files_of(part)
    for path in files_of(part):
        names = [f"{name}." for name in imported_by(path)]
        assert [name for name in names if name.startswith(forbidden)] == [], path


@pytest.mark.parametrize("script", TASK_OF)
def test_importing_a_script_loads_only_its_own_task(script, monkeypatch):
    def project_modules():
        return [name for name in sys.modules if name.partition(".")[0] in ("common", script.partition(".")[0])]

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in project_modules():
        monkeypatch.delitem(sys.modules, name)
    try:
        importlib.import_module(script)
        loaded = project_modules()
    finally:
        for name in project_modules():
            del sys.modules[name]

    assert [task for task in TASKS if f"common.{task}" in loaded] == [TASK_OF[script]]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_common_has_no_circle_of_imports():
    files = {module_name(path): path for path in ROOT.glob("common/**/*.py")}
    graph = {}
    for module, path in files.items():
        names = [name if name in files else name.rpartition(".")[0] for name in imported_by(path)]
        graph[module] = files.keys() & names
    assert "common.checkpoint" in graph["common.run"]
    graphlib.TopologicalSorter(graph).prepare()  # it raises a CycleError that names the circle


def flags_read_in(path):
    """Each NAME of an `args.NAME` that is read, and of a `getattr` or `hasattr` on `args`."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            if ast.unparse(node.value) in ("args", "run.args", "self._record"):
                names.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = node.args[:2]
            if "args" in ast.unparse(owner) and isinstance(name, ast.Constant):
                names.add(name.value)
    return names


def flags_of(script):
    return {field.name for field in dataclasses.fields(importlib.import_module(script).Args)}


@pytest.mark.parametrize("script", TASK_OF)
def test_a_script_reads_every_flag_of_its_method(script):
    path = ROOT / f"{script.replace('.', '/')}.py"
    assert flags_of(script) - RECORD_FLAGS - flags_read_in(path) == set()


def test_common_reads_only_the_flags_of_the_record():
    method_flags = set().union(*map(flags_of, TASK_OF)) - RECORD_FLAGS
    assert flags_read_in(ROOT / "common/run.py") == RECORD_FLAGS
    for path in ROOT.glob("common/**/*.py"):
        assert flags_read_in(path) & method_flags == set(), path
        parameters = {node.arg for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.arg)}
        if path.name not in ("cli.py", "run.py", "run_folder.py"):
            assert not parameters & {"args", "run"}, path
