from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from examples import grpo

from models.tiny_vision import noise_photo, tiny_vision_model
from tiny_models import tiny_hugging_face


@pytest.fixture(scope="session")
def model_folders(tmp_path_factory):
    """The tiny models that no test changes. The llava's template reads only parts, as the real one's does."""
    folder = tmp_path_factory.mktemp("models")
    with chdir(folder):
        return {
            "text": str(folder / tiny_hugging_face("llama", "llama")),
            "photos": str(folder / tiny_vision_model("llava")),
        }


@pytest.fixture
def photos():
    """Ten photos, by their paths."""
    Path("photos").mkdir()
    paths = [f"photos/{n}.png" for n in range(10)]
    for n, path in enumerate(paths):
        noise_photo(n).save(path)
    return paths


@dataclass
class Seen:
    """What the model and the reward got in a run."""

    texts: list = field(default_factory=list)  # each prompt's ids as text, where a photo is four times <image>
    examples: list = field(default_factory=list)
    results: dict | None = None


@pytest.fixture
def run(model_folders, monkeypatch):
    """Runs grpo.py for one update. `model` is "text", "photos" or a folder."""
    real_sample = grpo.sample

    def run_grpo(model="text", **flags):
        seen = Seen()

        def sample(network, prompts, count, decoding):
            seen.texts += [decoding.subwords.as_read(prompt.ids) for prompt in prompts]
            return real_sample(network, prompts, count, decoding)

        def reward(texts, examples):
            seen.examples += examples
            return [len(text) for text in texts]

        monkeypatch.setattr(grpo, "sample", sample)
        usual = {"rl_steps": 1, "batch_size": 2, "samples": 2, "max_length": 3, "cuda": False, "run_dir": "run"}
        usual |= {"model": model_folders.get(model, model), "reward_fn": reward}
        seen.results = grpo.main(grpo.Args(**usual | flags))
        return seen

    return run_grpo
