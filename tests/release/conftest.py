"""The release, taken from git history, and what its own code makes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from helpers import ROOT
from release.release_cases import CASES

RELEASE = "f6448c3"


def _git(*words):
    return subprocess.run(["git", "-C", str(ROOT), *words], capture_output=True, timeout=300)


def _archive():
    """The release as a tar file. SEQRL_REQUIRE_RELEASE turns its absence from a skip into a failure."""
    required = os.environ.get("SEQRL_REQUIRE_RELEASE")
    try:
        done = _git("archive", RELEASE)
        if done.returncode and required and _git("rev-parse", "--is-shallow-repository").stdout.strip() == b"true":
            _git("fetch", "--unshallow")
            done = _git("archive", RELEASE)
        if not done.returncode:
            return done.stdout
        reason = done.stderr.decode().strip()
    except FileNotFoundError:
        reason = "git is not installed"

    message = f"this tree's git history lacks the release {RELEASE} ({reason})"
    if required:
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def _make(folder, cases):
    code = folder / "code"
    archive = _archive()
    code.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", str(code)], input=archive, check=True)

    # -P keeps this folder off the path, where its conftest.py would hide the release's.
    program = Path(__file__).with_name("make_release_runs.py")
    command = [sys.executable, "-P", str(program), str(code), json.dumps(cases)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(code), str(code / "tests")]),
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stderr, pytrace=False)
    (folder / "complete").touch()


@pytest.fixture(scope="session")
def release(request, tmp_path_factory):
    """A folder with the release's `code`, its `interface.json`, and its runs of each case that a chosen test needs."""
    chosen = {item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")}
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent

    folder = shared / "release"
    with FileLock(shared / "release.lock"):
        if not (folder / "code").exists():
            _make(folder, {name: case for name, case in CASES.items() if name in chosen})
    assert (folder / "complete").exists(), "the release's runs failed: see the first test that needed them"
    return folder
