"""Calling a function in a fresh process, which has its own peak memory and can crash or hang alone."""

import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.errors import InputError


def in_own_process(function: Callable[..., Any], *arguments: Any, time_limit: float | None = None) -> Any:
    """The arguments and the result are JSON values. If it fails, the InputError has the end of what it said."""
    module = sys.modules[function.__module__].__spec__
    assert module
    job = json.dumps([module.name, function.__name__, arguments])
    command = [sys.executable, "-m", __name__, job]
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=time_limit
        )
    except subprocess.TimeoutExpired as error:
        raise InputError(f"{arguments[0]} did not end within {time_limit:.0f} s") from error
    if done.returncode:
        last_lines = "\n".join(done.stderr.splitlines()[-40:])
        raise InputError(f"{arguments[0]} ended with status {done.returncode}:\n{last_lines}")
    sys.stderr.write(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    module_name, function_name, job_arguments = json.loads(sys.argv[1])
    result = getattr(importlib.import_module(module_name), function_name)(*job_arguments)
    print(f"\n{json.dumps(result)}")
