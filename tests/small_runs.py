"""Flags and data for a run of any script that takes a second or so."""

import importlib
import inspect
import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from common.codraw.scenes import format_scene
from common.codraw.toy import toy_games
from common.pairs.toy import toy_pairs
from common.questions.toy import toy_questions
from common.run import Run

from helpers import write_jsonl
from tiny_models import tiny_hugging_face

TEXT_SCRIPTS = ["scst", "beam_baseline", "a2c_seq2seq", "discriminator_rl"]
SCRIPTS = [*TEXT_SCRIPTS, "codraw_teller_rl"]
ALL_SCRIPTS = [*SCRIPTS, "grpo"]
RECORD_FLAGS = {"exp_name", "seed", "run_dir", "track", "wandb_project_name", "wandb_entity"}  # which `Run` reads
DISCRIMINATORS = {f"{name}_epochs": 1 for name in ("fluency", "relevance", "answerability")} | {
    "discriminator_width": 4
}
_pairs, _questions, _games = cache(toy_pairs), cache(toy_questions), cache(toy_games)


def _captions():
    animals = ["dog", "big cat", "very old fox", "pig"]
    return {
        split: [
            {"id": f"{split}{n}", "refs": [f"A {animals[n % 4]} {verb}." for verb in ("runs", "sits", "eats")[n % 3 :]]}
            for n in range(16)
        ]
        for split in ("train", "valid", "test")
    }


def as_codraw(game):
    """A toy game as CoDraw's file has it."""
    dialog = [
        {"msg_t": turn["message"], "abs_b": format_scene(turn["before"]), "abs_d": format_scene(turn["after"])}
        for turn in game["rounds"]
    ]
    return {"abs_t": format_scene(game["target"]), "dialog": dialog}


def longer_is_better(texts, examples):
    return [len(text) for text in texts]


def _grpo_run(folder):
    for split, size in {"train": 16, "valid": 4, "test": 4}.items():
        write_jsonl(folder / f"{split}.jsonl", [{"prompt": split + "a" * n} for n in range(size)])
    Path("length.py").write_text(inspect.getsource(longer_is_better))
    flags = {"data": str(folder), "run_dir": "run", "cuda": False, "model": tiny_hugging_face("llama", "llama")}
    flags |= {"reward_fn": "length.py:longer_is_better", "max_length": 6, "samples": 3, "rl_steps": 3, "lora_rank": 2}
    return importlib.import_module("examples.grpo"), flags


def small_run(name, folder="."):
    """The script, and its `Args` fields. There are 16 training examples, and each has the extra field `own`."""
    folder = Path(folder, name.partition("_")[0])
    folder.mkdir(exist_ok=True)
    if name == "grpo":
        return _grpo_run(folder)
    flags = {"data": str(folder), "run_dir": "run", "cuda": False, "width": 8, "batch_size": 4, "max_length": 8}
    flags |= {"xe_epochs": 1, "rl_epochs": 1, "xe_lr": 0.03, "min_count": 1}
    if name == "codraw_teller_rl":
        toy = _games()
        games = {game["id"]: as_codraw(game) for game in toy["train"][:32] + toy["valid"][:6] + toy["test"][-6:]}
        (folder / "games.json").write_text(json.dumps({"data": games}))
        sizes = {"embed_width": 8, "tag_width": 2, "drawer_width": 4, "drawer_batch_size": 20, "drawer_epochs": 1}
        return importlib.import_module(name), flags | sizes
    splits = {"a2c_seq2seq": _pairs, "discriminator_rl": _questions}.get(name, _captions)()
    for split, examples in splits.items():
        rows = [example | {"own": [split, n]} for n, example in enumerate(examples[: 16 if split == "train" else 6])]
        write_jsonl(folder / f"{split}.jsonl", rows)
    if name == "a2c_seq2seq":
        flags |= {"embed_width": 8, "critic_width": 4}
    elif name == "discriminator_rl":
        flags |= {"embed_width": 8, "window": 10} | DISCRIMINATORS
    else:
        ids = [example["id"] for examples in splits.values() for example in examples]
        np.savez(folder / "features.npz", ids=ids, features=[np.eye(4)[[n % 4, n % 3]] for n in range(len(ids))])
        flags["features"] = (str(folder / "features.npz"),)
    return importlib.import_module(name), flags


def main_locals(script, flags):
    """The local variables of the script's `main` when it starts its run, such as `args`, `data` and `model`."""
    found = {}

    def stop(*_):
        found.update(sys._getframe(1).f_locals)
        raise StopIteration

    with patch.object(Run, "start", stop), suppress(StopIteration):
        script.main(script.Args(**flags))
    return SimpleNamespace(**found)


def without(flags, *names):
    return {name: value for name, value in flags.items() if name not in names}
