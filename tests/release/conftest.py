"""The releases, taken from git history, and what their own code makes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from helpers import ROOT
from release.release_cases import CASES


def _git(*words):
    return subprocess.run(["git", "-C", str(ROOT), *words], capture_output=True, timeout=300)


def _archive(release):
    """The release as a tar file. SEQRL_REQUIRE_RELEASE turns its absence from a skip into a failure."""
    required = os.environ.get("SEQRL_REQUIRE_RELEASE")
    try:
        done = _git("archive", release)
        if done.returncode and required and _git("rev-parse", "--is-shallow-repository").stdout.strip() == b"true":
            _git("fetch", "--unshallow")
            done = _git("archive", release)
        if not done.returncode:
            return done.stdout
        reason = done.stderr.decode().strip()
    except FileNotFoundError:
        reason = "git is not installed"

    message = f"this tree's git history lacks the release {release} ({reason})"
    if required:
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def _make(folder, release, cases):
    code = folder / "code"
    archive = _archive(release)
    code.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", str(code)], input=archive, check=True)

    # -P keeps this folder off the path, where its conftest.py would hide the release's.
    program = Path(__file__).with_name("make_release_runs.py")
    command = [sys.executable, "-P", str(program), json.dumps(cases)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(code), str(code / "tests")]),
        "XDG_CACHE_HOME": str(folder / "cache"),
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stderr, pytrace=False)
    (folder / "complete").touch()


@pytest.fixture
def release(request, case, tmp_path_factory):
    """A folder with the runs of this case's release, for each case that a chosen test needs."""
    commit = CASES[case]["release"]
    chosen = {item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")}
    cases = {name: CASES[name] for name in CASES if name in chosen and CASES[name]["release"] == commit}
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent

    folder = shared / commit
    with FileLock(shared / f"{commit}.lock"):
        if not (folder / "code").exists():
            _make(folder, commit, cases)
    assert (folder / "complete").exists(), "the release's runs failed: see the first test that needed them"
    return folder
