"""The core knows no task, a script loads only its own, and what common/ reads of `Args` is declared."""

import ast
import importlib
import os
import re
import subprocess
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
# Only common/ reads these: the core the first, and the script's task the second.
SHARED_FIELDS = ["wandb_entity", "min_count"]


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


@pytest.mark.parametrize("part", ["core", *TASKS])
def test_no_function_takes_args_of_any_type(part):
    assert [path.name for path in files_of(part) if re.search(r"(?<![\w*])args: Any\b", path.read_text())] == []


def test_mypy_rejects_a_copy_that_drops_a_field_which_common_reads(tmp_path):
    copies = {}
    for script in TASK_OF:
        for field in SHARED_FIELDS:
            source, dropped = re.subn(rf"^    {field}: .*\n", "", (ROOT / f"{script}.py").read_text(), flags=re.M)
            assert dropped == 1
            copy = tmp_path / f"{script}_without_{field}.py"
            copy.write_text(source)
            copies[copy] = field

    command = [sys.executable, "-m", "mypy", *map(str, copies)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"MYPYPATH": str(ROOT)}, capture_output=True, text=True)
    accepted = [
        copy.name
        for copy, field in copies.items()
        if not re.search(rf"{copy.name}:\d+: note: .* missing following .*\n.*note: +{field}$", done.stdout, re.M)
    ]
    assert not accepted, done.stdout + done.stderr
