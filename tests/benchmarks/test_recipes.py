"""Every recipe runs, at a tiny size."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import discriminator_rl
from common.cli import launch
from common.padding import END
from common.questions.discriminators import Discriminators
from examples import grpo

from helpers import ROOT, command_line
from models.tiny_vision import noise_photo, tiny_vision_model
from small_runs import small_run
from tiny_models import tiny_hugging_face

RECIPES = sorted(path.stem for path in ROOT.glob("benchmarks/recipes/*.sh"))
SMALLER = {"retriever_width": 4, "retriever_epochs": 1, "search_epochs": 1, "critic_epochs": 1, "drawer_epochs": 1}


def command_of(recipe, *flags):
    """What the recipe hands to `python`."""
    Path("python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    Path("python").chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}", "SEQRL_DATA": "my data"}
    path = ROOT / f"benchmarks/recipes/{recipe}.sh"
    return subprocess.check_output([path, *flags], env=environment, text=True).splitlines()


def test_there_is_one_for_each_data_set_and_each_paper():
    papers = ["paper_coacor", "paper_codraw", "paper_rfnet", "paper_xie", "paper_xmodaler"]
    assert sorted(["codraw", "flickr8k", "flickr8k_vlm", "multi30k", "squad", "staqc", *papers]) == RECIPES


@pytest.mark.parametrize("recipe", sorted({*RECIPES} - {"flickr8k_vlm"}))
def test_it_trains_with_the_flags_that_it_is_given(recipe, monkeypatch, tmp_path):
    path, *words = command_of(recipe)
    assert words[words.index("--data") + 1].startswith("my data/")

    script, flags = small_run(Path(path).stem)
    flags |= {name: value for name, value in SMALLER.items() if f"--{name.replace('_', '-')}" in words}
    if recipe == "squad":
        flags |= {"model": tiny_hugging_face("t5", tmp_path / "t5"), "answerability_model": None, "lora_rank": 2}
    flags |= {"rl_steps": 2}
    monkeypatch.setattr(sys, "argv", command_of(recipe, *command_line(flags)))
    launch(script.main, script.Args)

    assert json.loads(Path("run/results.json").read_text())["rl_updates"] == 2
    settings = json.loads(Path("run/config.json").read_text())["args"]
    assert settings["batch_size"] == flags["batch_size"]
    guards = {"paper_coacor": ["kl_coef", "nll_weight", "repeat_penalty", "bleu_weight"], "paper_xie": ["copy_penalty"]}
    assert not any(settings[name] for name in guards.get(recipe, []))


def test_xies_fluency_term_stays_as_small_as_the_other_terms(monkeypatch):
    """Under the small language model, SQuAD's real questions have perplexities from 6 to 1,016, and typically 57."""
    given = []
    monkeypatch.setattr(sys, "argv", command_of("paper_xie"))
    launch(given.append, discriminator_rl.Args)

    perplexities = torch.tensor([[6.0, 57.0, 1016.0]])
    batch = SimpleNamespace(to_word_ids=lambda tokens: (batch, tokens), count_copied=lambda _: torch.zeros(2, 1, 3))
    fluency_alone = Discriminators(fluency=lambda *_: perplexities.log())
    rewards = discriminator_rl.learned_reward(given[0], fluency_alone, batch, torch.full((1, 3, 2), END))
    best, typical, worst = rewards["reward"][0].tolist()
    assert -1.5 < worst < -0.5 and abs(typical) < 0.1 and 0.5 < best < 1.5


def test_the_vision_language_recipe_takes_the_first_photos(monkeypatch):
    data = Path("my data/flickr8k")
    (data / "images").mkdir(parents=True)
    captions = []
    for split, size in {"train": 301, "dev": 2, "test": 2}.items():
        names = [f"{split}{n}.png" for n in range(size)]
        (data / f"Flickr_8k.{split}Images.txt").write_text("\n".join(names))
        for name in names[:300]:  # so the last training photo is missing
            noise_photo(len(captions)).save(data / "images" / name)
            captions.append(f"{name}#0\ta dog")
    (data / "Flickr8k.token.txt").write_text("\n".join(captions))
    Path("reward.py").write_text("def length(texts, examples):\n    return list(map(len, texts))")

    flags = {"model": tiny_vision_model("llava"), "processor_options": (), "reward_fn": "reward.py:length"}
    flags |= {"rl_steps": 2, "cuda": False, "run_dir": "run"}
    monkeypatch.setattr(sys, "argv", command_of("flickr8k_vlm", *command_line(flags)))
    launch(grpo.main, grpo.Args)
    results = json.loads(Path("run/results.json").read_text())
    assert results["rl_updates"] == 2
    assert {"reward_cider_d", "reward_own"} <= results["after_rl"]["test"].keys()
