"""Captioning new images, by --predict and by `load`, also with a model class of one's own."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import beam_baseline
import scst
from common import load
from common.captions import predict
from common.captions.networks import ShowTell, Transformer
from common.checkpoint import Checkpoint
from common.data import photos
from common.errors import InputError
from common.models.generator import Generator

from helpers import ROOT, assert_same_run, read_jsonl, stop_before, train

COLOURS = ["red", "green", "blue"]


def texts(folder):
    return [row["text"] for row in read_jsonl(Path(folder, "predictions.jsonl"))]


def features_of_test_split(flags):
    return np.load(flags["features"][0])["features"][-12:]


def test_generate_and_predict_decode_as_the_run_did(flags):
    train(scst, flags, xe_epochs=6, rl_epochs=0, max_length=2, eval_beam_size=3)
    arrays = features_of_test_split(flags)
    expected = texts("run")
    assert len(set(expected)) > 2 and {len(text.split()) for text in expected} == {2}

    model = load("run/best.pt")
    assert (model.args.eval_beam_size, model.args.max_length) == (3, 2)
    assert model.generate(arrays) == expected
    assert model.generate([*torch.tensor(arrays), *arrays]) == expected + expected
    assert model.generate([]) == []
    assert load("run/best.pt", max_length=1).generate(arrays[:1]) == ["a"]

    scst.main(scst.Args(init="run/best.pt", predict=flags["features"], run_dir="out"))
    assert texts("out")[-12:] == expected
    scst.main(scst.Args(init="run/best.pt", predict=flags["features"], run_dir="short", max_length=1))
    assert set(texts("short")) == {"a"}


def test_a_released_checkpoint_generates_what_predict_writes():
    path = ROOT / "tests/release/first_release/scst/best.pt"
    arrays = np.random.RandomState(0).randn(5, 2, 4)
    np.savez("new.npz", ids=list("abcde"), features=arrays)
    scst.main(scst.Args(init=path, predict="new.npz", run_dir="out"))
    assert not Checkpoint.load(path).model["settings"]
    assert load(path).generate(arrays) == texts("out") and any(texts("out"))


def test_several_sources_and_bad_inputs(flags):
    train(scst, flags, features=flags["features"] * 2, rl_epochs=0)
    model = load("run/best.pt")
    arrays = features_of_test_split(flags)
    assert model.generate([(array, array) for array in arrays]) == texts("run")

    good = (arrays[0], arrays[0])
    for inputs, message in [
        ("dog.jpg", "a list of inputs"),
        ([good, arrays[0]], r"inputs\[1\]: it gives 1 sources, and the model reads 2"),
        ([good, good * 2], r"inputs\[1\]: it gives 4 sources"),
        ([(arrays[0], arrays[0, :, :5])], r"are \[7, 5\] wide, and the model reads \[7, 7\]"),
        ([good] * 20 + [(arrays[0], arrays[0] * np.nan)], r"inputs\[20\].*NaN"),
        ([None], "None: not a readable image"),
        (["nowhere.jpg"], r"nowhere\.jpg: not a readable image"),
    ]:
        with pytest.raises(InputError, match=message):
            model.generate(inputs)
    with pytest.raises(InputError, match="beam_size must be"):
        load("run/best.pt", beam_size=0)


def mean_colour(images):
    """It stands in for a vision model, which tests/data/test_photos.py has."""
    return np.stack([np.asarray(image).mean((0, 1))[None] / 255 for image in images]).astype(np.float16)


def paint(folder, numbers):
    Path(folder).mkdir()
    for n in numbers:
        Image.new("RGB", (8, 8), COLOURS[n % 3]).save(f"{folder}/{n}.png")


def test_two_photo_folders_train_and_photos_are_captioned(monkeypatch):
    loaded = []
    for module in (photos, predict):
        monkeypatch.setattr(module, "photo_encoder", lambda name, *_: loaded.append(name) or mean_colour)
    paint("train2017", range(24))
    paint("val2017", range(24, 36))
    splits = 30 * ["train"] + 3 * ["valid"] + 3 * ["test"]
    rows = [f"{n}.png,All {COLOURS[n % 3]},{split}\n" for n, split in enumerate(splits)]
    Path("captions.csv").write_text("image,caption,split\n" + "".join(rows))
    flags = {"data": "captions.csv", "features": ("train2017", "val2017"), "image_encoder": ("mean",), "width": 16}
    train(scst, flags, run_dir="run", xe_epochs=10, xe_lr=0.03, rl_epochs=0, batch_size=8, eval_every=40, dropout=0)

    loaded.clear()
    model = load("run/best.pt")
    inputs = ["train2017/0.png", Path("val2017/25.png"), Image.new("P", (5, 9), (0, 0, 255))]
    assert model.generate(inputs) == ["all red", "all green", "all blue"]
    assert loaded == ["mean"]
    with pytest.raises(InputError, match="trained on mean"):
        load("run/best.pt", image_encoder="other")

    scst.main(scst.Args(init="run/best.pt", predict=("val2017", "train2017/2.png"), run_dir="out"))
    expected = [{"id": f"{n}.png", "text": f"all {COLOURS[n % 3]}"} for n in [*range(24, 36), 2]]
    assert read_jsonl(Path("out/predictions.jsonl")) == expected
    with pytest.raises(InputError, match=r"also holds 25\.png"):
        scst.main(scst.Args(init="run/best.pt", predict=("val2017", "val2017/25.png"), run_dir="twice"))


def test_an_own_reward_sees_the_photo_and_the_encoder_is_remembered_past_a_missing_one(monkeypatch):
    monkeypatch.setattr(photos, "photo_encoder", lambda *_: mean_colour)
    paint("photos", range(1, 12))
    splits = 8 * ["train"] + 2 * ["valid"] + 2 * ["test"]
    rows = [f"{n}.png,All {COLOURS[n % 3]},{split}\n" for n, split in enumerate(splits)]
    Path("captions.csv").write_text("image,caption,split\n" + "".join(rows))
    seen = {}

    def reward(texts, examples):
        seen.update({example["id"]: example["photo"] for example in examples})
        return list(map(len, texts))

    flags = {"data": "captions.csv", "features": ("photos",), "image_encoder": ("mean",), "skip_missing": True}
    train(scst, flags, reward_fn=reward, run_dir="run", width=8, xe_epochs=1, rl_epochs=1)
    assert seen == {f"{n}.png": Path(f"photos/{n}.png") for n in range(1, 12)}
    assert all(row["input"] == f"photos/{row['id']}" for row in read_jsonl(Path("run/rollouts.jsonl")))
    assert Checkpoint.load(Path("run/best.pt")).model["image_encoder"] == ["mean"]


class Bigram(Generator):
    """The next word follows from the image and the last word."""

    def __init__(self, vocab_size, feature_widths, dropout, width, gain=2.0):
        super().__init__()
        self.gain = gain
        self.image = torch.nn.Linear(feature_widths[0], width)
        self.words = torch.nn.Embedding(vocab_size, width)
        self.output = torch.nn.Linear(width, vocab_size)

    def encode(self, inputs):
        regions, _ = inputs[0]
        return {"image": self.gain * self.image(regions[:, 0])}

    def start(self, memory, max_length):
        return {}

    def step(self, memory, state, previous, position):
        return self.output((memory["image"] + self.words(previous)).tanh()), state

    def forward(self, memory, previous):
        return self.output((memory["image"][:, None] + self.words(previous)).tanh())


@pytest.mark.parametrize("script", [scst, beam_baseline])
def test_an_own_class_trains_resumes_predicts_and_loads(script, flags, monkeypatch):
    flags |= {"xe_epochs": 5, "xe_lr": 0.05, "eval_every": 6, "control_beam_size": 0}
    with monkeypatch.context() as patch:
        patch.setattr(script, "choose_model", lambda args: (Bigram, {"width": args.width}))
        results = train(script, flags, run_dir="whole")
        assert results["after_rl"]["test"]["cider_d"] > 100

        stop_before(script, flags, "rl", 8)
        script.main(script.Args(run_dir="run"))
        assert_same_run("run", "whole")

        script.main(script.Args(init="run/best.pt", predict=flags["features"], run_dir="out"))
        assert texts("out")[-12:] == texts("run")

    assert load("run/best.pt", generator_class=Bigram).generate(features_of_test_split(flags)) == texts("run")
    for options in ({}, {"generator_class": ShowTell}):
        with pytest.raises(InputError, match="generator_class=Bigram"):
            load("run/best.pt", **options)
    with pytest.raises(InputError, match="its generator is a Bigram"):
        train(script, flags, run_dir="refused", init="run/best.pt")


def test_a_subclass_takes_its_bases_sizes_rates_and_checkpoints(flags, monkeypatch):
    class Mine(Transformer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    flags |= {"xe_epochs": 1, "rl_epochs": 0}
    base = train(scst, flags, model="transformer", layers=1, run_dir="base")
    choose_model = scst.choose_model
    monkeypatch.setattr(scst, "choose_model", lambda args: (Mine, choose_model(args)[1]))
    assert train(scst, flags, init="base/best.pt", xe_epochs=0)["after_rl"] == base["after_rl"]
    description = Checkpoint.load(Path("run/best.pt")).model
    assert description["architecture"] == {"model": "transformer", "width": 16, "layers": 1, "heads": 4}
    assert description["settings"]["lr"] == 2e-4
    with pytest.raises(InputError, match="generator_class=Mine"):  # although the weights would fit
        load("run/best.pt")
