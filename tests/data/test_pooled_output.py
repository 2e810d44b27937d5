"""A photo's first region is its encoder's pooled output, but not for the first release's models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import scst
from common import load
from common.captions import predict
from common.data import photos

from helpers import train, write_jsonl

CPU = torch.device("cpu")
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
PHOTO = Image.new("RGB", (32, 32), "red")


def saved(model):
    model.save_pretrained("encoder")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    Path("encoder/preprocessor_config.json").write_text(json.dumps(processor))
    return model.eval()


@pytest.fixture
def siglip():
    return saved(transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**SIZES, intermediate_size=16)))


def test_the_first_region_is_the_pooled_output(siglip):
    pixels = torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1).expand(1, 3, 32, 32)
    with torch.no_grad():
        output = siglip(pixels)
    new, old = (photos.photo_encoder("encoder", CPU, pooled)([PHOTO])[0] for pooled in (True, False))
    np.testing.assert_allclose(new[0], output.pooler_output[0], atol=1e-2)
    np.testing.assert_allclose(old[0], output.last_hidden_state[0].mean(0), atol=1e-2)
    np.testing.assert_array_equal(new[1:], old[1:])


def test_a_pooler_that_was_never_trained_is_not_used():
    saved(transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, intermediate_size=16)))
    new, old = (photos.photo_encoder("encoder", CPU, pooled)([PHOTO]) for pooled in (True, False))
    np.testing.assert_array_equal(new, old)


@pytest.mark.usefixtures("siglip")
def test_an_older_checkpoint_goes_on_seeing_what_it_was_trained_on(monkeypatch):
    Path("photos").mkdir()
    for n in range(8):
        PHOTO.resize((32, 32 + n)).save(f"photos/{n}.png")
    write_jsonl(Path("captions.jsonl"), [{"id": f"{n}.png", "refs": ["a red photo"]} for n in range(8)])
    asked = []
    photo_encoder = photos.photo_encoder

    def watched(name, device, pooled):
        asked.append(pooled)
        return photo_encoder(name, device, pooled)

    monkeypatch.setattr(photos, "photo_encoder", watched)
    monkeypatch.setattr(predict, "photo_encoder", watched)
    flags = {"data": "captions.jsonl", "features": ("photos",), "rl_epochs": 0, "cuda": False}
    train(scst, flags, image_encoder=("encoder",), min_count=1, width=8, xe_epochs=1, run_dir="new")
    load("new/best.pt").generate([PHOTO])
    assert asked == [True, True]

    checkpoint = torch.load("new/best.pt", weights_only=True)
    del checkpoint["model"]["pooled_output"]
    torch.save(checkpoint, "old.pt")
    train(scst, flags, init="old.pt", run_dir="continued")  # it cannot take the cached features
    load("continued/best.pt").generate([PHOTO])
    assert asked == [True, True, False, False]
