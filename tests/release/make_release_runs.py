"""Run by conftest.py with the release on the path: make runs with its own code.

    python make_release_runs.py CASES_AS_JSON

Each case gets a folder with its data, its flags, and these run folders: `stopped_<phase>` for each stop,
`finished`, and `evaluated` and `predicted`, which start from the finished run's weights. The first decodes greedily,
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

import torch

_REWARD = """
def letters(texts, examples):
    return [sum(map(ord, text)) / 500 for text in texts]
"""


def _run_until(script, args, phase, function):
    """Stop the run as a user would, during the first call of that function in that phase."""
    original = getattr(script, function)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    with patch.object(script, function, interrupted), suppress(SystemExit):
        script.main(args)
    assert not Path("run/results.json").exists()
    if torch.load("run/last.pt")["progress"]["phase"] != phase:  # the critic's phase calls rl_update too
        _run_until(script, args, phase, function)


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


def _write_photos(count):
    """The folder photos/, and captions.csv with two captions for each."""
    from models.tiny_vision import noise_photo

    Path("photos").mkdir()
    lines = ["image,caption"]
    for n in range(count):
        noise_photo(n).save(f"photos/{n}.png")
        lines += [f"{n}.png,{'abcd'[n % 4]} {word}" for word in ("runs", "sits")]
    Path("captions.csv").write_text("\n".join(lines))


def _tiny_photo_encoder():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(**sizes, image_size=8, patch_size=4)
    transformers.SiglipVisionModel(config).save_pretrained("encoder")
    transformers.SiglipImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("encoder")
    return "encoder"


def _tiny_vision_model():
    """Its weights are large, so that its outputs depend on the photo."""
    import transformers

    from models.tiny_vision import tiny_vision_model

    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny_vision_model("llava"))
    for weight in model.parameters():
        weight.data += 0.5 * torch.randn_like(weight)
    model.save_pretrained("llava")
    return "llava"


def _script_flags(case):
    """One of the five scripts, and the flags of each of its runs."""
    from small_runs import small_run

    script, trained = small_run(case["script"])
    if case["data"] == "unsplit":
        _remove_splits(Path(trained["data"]))
    elif case["data"] == "captioned photos":
        _write_photos(24)
        trained |= {"data": "captions.csv", "features": ("photos",), "image_encoder": (_tiny_photo_encoder(),)}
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
    return script, {"finished": trained, "evaluated": evaluated, "predicted": predicted}


def _grpo_flags(case):
    """examples/grpo.py, and the flags of each of its runs. No data marks its splits."""
    from examples import grpo

    Path("reward.py").write_text(_REWARD)
    data = {"data": "prompts.jsonl", "reward_fn": "reward.py:letters"}
    new_inputs = "prompts.jsonl"
    texts = [f"say {'abcd'[n % 4] * (1 + n // 4)}" for n in range(16)]
    if case["data"] == "prompts":
        from small_runs import tiny_hugging_face

        model = tiny_hugging_face("llama", "base")
        chats = [[{"role": "system", "content": "B"}, {"role": "user", "content": text}] for text in texts[8:]]
        rows = [{"prompt": prompt} for prompt in texts[:8] + chats]
    else:
        model = _tiny_vision_model()
        _write_photos(12)
        rows = [{"prompt": text, "image": f"photos/{n % 12}.png"} for n, text in enumerate(texts)]
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if case["data"] == "captioned photos":
        data = {"data": "captions.csv", "photos": "photos"}
        new_inputs = "photos"

    shared = {"cuda": False, "max_length": 5}
    trained = {"run_dir": "run", "model": model, "batch_size": 2, "samples": 4, "rl_steps": 3, "lr": 0.03}
    runs = {"finished": shared | data | trained | case["model"]}
    shared["init"] = "finished/last.pt"  # after so few updates, best.pt may still be the untrained model
    runs["evaluated"] = shared | data | {"rl_steps": 0}
    if "predict" in grpo.Args.__dataclass_fields__:
        runs["predicted"] = shared | {"predict": new_inputs}
    return grpo, runs


def _make_runs(case):
    script, runs = _grpo_flags(case) if case["script"] == "examples.grpo" else _script_flags(case)
    Path("flags.json").write_text(json.dumps(runs))
    trained = runs.pop("finished")
    for phase, function in case["stops"].items():
        _run_until(script, script.Args(**trained), phase, function)
        shutil.copytree("run", f"stopped_{phase}")
    script.main(script.Args(**trained))
    Path("run").rename("finished")
    for folder, flags in runs.items():
        script.main(script.Args(**flags, run_dir=folder))


def _save_generators():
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
        torch.manual_seed(0)  # for the tiny pretrained models
        if case_name == "generators":
            _save_generators()
        else:
            _make_runs(case)
