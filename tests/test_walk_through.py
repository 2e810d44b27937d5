"""docs/your_own.md, followed as a reader would: its files, its edits and its commands, in order."""

import ast
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

from helpers import ROOT, metrics


def edit(path, diff):
    lines = diff.splitlines()
    old = "\n".join(line[1:] for line in lines if line[:1] in " -")
    new = "\n".join(line[1:] for line in lines if line[:1] in " +")
    assert path.read_text().count(old) == 1, old
    assert sum(line[:1] == "+" for line in lines) <= 20
    path.write_text(path.read_text().replace(old, new))


def run(command, monkeypatch):
    program, *words = shlex.split(command.replace("\\\n", ""))
    if program == "cp":
        shutil.copy(*words)
    elif words[0] == "-m":
        monkeypatch.setattr(sys, "argv", words[1:])
        monkeypatch.delitem(sys.modules, words[1], raising=False)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_path(words[0], run_name="__main__")


def test_from_a_copy_to_a_table_through_four_edits(monkeypatch, capsys):
    page = (ROOT / "docs/your_own.md").read_text().partition("## A pretrained model")[0]
    (_, reward), *blocks, (_, from_python) = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    shutil.copy(ROOT / "scst.py", ".")
    Path("rewards.py").write_text(reward)
    for language, text in blocks:
        if language == "diff":
            edit(Path("mine.py"), text)
        else:
            run(text, monkeypatch)

    parts, gru = (json.loads(Path("runs", name, "results.json").read_text()) for name in ("parts", "gru"))
    assert parts["after_rl"]["test"]["reward"] > parts["before_rl"]["test"]["reward"]
    assert {"charts/reward_overlap", "charts/reward_length"} <= metrics("runs/parts")[-2].keys()
    assert metrics("runs/mixed")[-2]["losses/nll"] > 0
    assert gru["before_rl"]["valid"]["cider_d"] > gru["before_rl"]["valid"]["constant_cider_d"] + 20
    polished = json.loads(Path("runs/polished/results.json").read_text())
    picked_by = {row["phase"]: row["valid/varied_cider_d"] for row in metrics("runs/polished") if "samples" in row}
    assert list(picked_by) == ["xe", "rl", "polish"]
    assert polished["after_rl"]["valid"]["varied_cider_d"] >= max(picked_by.values())
    assert f"| GRU | 1 | {gru['after_rl']['test']['cider_d']:.2f} |" in capsys.readouterr().out
    assert "Mixed" in Path("curves.svg").read_text()

    monkeypatch.syspath_prepend(Path.cwd())
    exec(from_python, {})
    del sys.modules["mine"]
    captions = ast.literal_eval(capsys.readouterr().out.splitlines()[-1])
    predictions = Path("runs/more/predictions.jsonl").read_text().splitlines()[:2]
    assert captions == [json.loads(line)["text"] for line in predictions]
