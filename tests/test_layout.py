"""The core knows no task, and a script loads only its own."""

import ast
import importlib
import sys

import pytest

from helpers import ROOT

TASK_OF = {
    "scst": "captions",
    "beam_baseline": "captions",
    "a2c_seq2seq": "pairs",
    "discriminator_rl": "questions",
    "codraw_teller_rl": "codraw",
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
        return [name for name in sys.modules if name.partition(".")[0] in ("common", script)]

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
