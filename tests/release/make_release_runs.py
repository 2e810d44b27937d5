"""Run by conftest.py with the release on the path: make runs with its own code.

    python make_release_runs.py CASES_AS_JSON

Each case gets a folder with its data, its flags, and these run folders: `stopped_<phase>` for each stop,
`finished`, and `evaluated` and `predicted`, which start from the finished run's best.pt. The first decodes greedily,
and the second by beam search. The case "generators" gets a file with each architecture's weights and outputs.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch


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
        return str(min(Path(trained["data"]).glob("*.jsonl")))
    games = json.loads(Path(trained["data"], "games.json").read_text())["data"]
    Path("scenes.txt").write_text("".join(game["abs_t"] + "\n" for game in list(games.values())[-4:]))
    return "scenes.txt"


def _remove_splits(folder):
    """Leave one file that marks no splits and numbers no rows, so that the release must choose what to hold out."""
    games = folder / "games.json"
    if games.exists():
        data = json.loads(games.read_text())["data"]
        games.write_text(json.dumps({"data": {f"game{n}": game for n, game in enumerate(data.values())}}))
        return
    rows = []
    for file in sorted(folder.glob("*.jsonl")):
        rows += map(json.loads, file.read_text().splitlines())
        file.unlink()
    for row in rows:
        if "src" in row:
            del row["id"]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _make_runs(case):
    from small_runs import small_run

    script, trained = small_run(case["script"])
    if case["unsplit"]:
        _remove_splits(Path(trained["data"]))
    shared = {name: trained[name] for name in ("cuda", "max_length")} | {"init": "finished/best.pt"}
    data = {name: trained[name] for name in ("data", "features", "window") if name in trained}
    evaluated = shared | data | case["task"] | {"rl_epochs": 0}
    predicted = shared | {"predict": _new_inputs(case["script"], trained)}
    if hasattr(script.Args, "eval_beam_size"):
        predicted["eval_beam_size"] = 3
    trained |= case["task"] | case["model"]
    if case["pretrained"]:
        from small_runs import tiny_hugging_face

        trained = {name: value for name, value in trained.items() if name != "width"}
        trained |= case["pretrained"] | {"model": tiny_hugging_face(case["pretrained"]["model"], "base")}
    Path("flags.json").write_text(json.dumps({"finished": trained, "evaluated": evaluated, "predicted": predicted}))

    for phase, function in case["stops"].items():
        _run_until(script, script.Args(**trained), function)
        shutil.copytree("run", f"stopped_{phase}")
    script.main(script.Args(**trained))
    Path("run").rename("finished")
    script.main(script.Args(**evaluated, run_dir="evaluated"))
    script.main(script.Args(**predicted, run_dir="predicted"))


def _save_generators():
    import torch

    from common.decoding import beam_search, greedy, sample
    from common.scoring import teacher_force

    from models.test_generators import ALL, GENERATORS
    from pairs.test_updates import SOURCES, network

    GENERATORS["seq2seq with two layers"] = lambda: (network(input_feeding=False, layers=2), SOURCES.__getitem__)
    saved = {}
    for name, build in GENERATORS.items():
        model, inputs = build()
        with torch.no_grad():
            memory = model.encode(inputs(ALL))
            samples = sample(model, memory, 12, 8)
            saved[name] = {
                "pretrained": model.subwords.description if hasattr(model, "subwords") else None,
                "inputs": torch.stack(inputs(ALL), 1) if name == "pointer" else inputs(ALL),
                "weights": model.state_dict(),
                "order": [key for key, _ in model.named_parameters()],
                "greedy": greedy(model, memory, 8),
                "beams": beam_search(model, memory, 3, 8),
                "samples": samples,
                "log_prob": teacher_force(model, memory, samples).log_prob(),
            }
    torch.save(saved, "generators.pt")


if __name__ == "__main__":
    output = Path.cwd()
    for case_name, case in json.loads(sys.argv[1]).items():
        (output / case_name).mkdir()
        os.chdir(output / case_name)
        if case_name == "generators":
            _save_generators()
        else:
            _make_runs(case)
