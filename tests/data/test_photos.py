"""From a folder of photos to a page of captions."""

import json
import os
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import scst
from common.data import photos
from common.data.photos import existing_spelling, identify_photos, match, open_photo, photo_page, photos_in
from common.errors import InputError
from examples import grpo

from helpers import read_jsonl, train, write_jsonl
from models.tiny_vision import tiny_vision_model
from small_runs import main_locals

CPU = torch.device("cpu")


def encode_photos(files, encoder, device):
    return list(photos.encode_photos(files, encoder, device, pooled=True).values())


@pytest.fixture
def encoders():
    """Two tiny random vision models, saved as Hugging Face folders: one with tokens and one with a feature map."""
    vit = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8, initializer_range=0.5
    )
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[12], depths=[1])
    for name, config in {"vit": vit, "resnet": resnet}.items():
        transformers.AutoModel.from_config(config).save_pretrained(name)
        processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
        Path(name, "preprocessor_config.json").write_text(json.dumps(processor))
    return "vit", "resnet"


def paint(folder, count):
    Path(folder).mkdir()
    colours = {Path(folder, f"{n:02}.png"): ["red", "green", "blue"][n % 3] for n in range(count)}
    for n, (path, colour) in enumerate(colours.items()):
        Image.new("RGB", (40 + n, 30), colour).save(path)
    return colours


def test_odd_photos_look_as_they_do_in_a_viewer():
    upright = Image.new("L", (32, 16), 255)
    upright.paste(100, (0, 0, 16, 16))
    clear = upright.convert("RGBA")
    clear.paste((9, 9, 9, 0), (16, 0, 32, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.save("grey.png")
    upright.convert("CMYK").save("cmyk.jpg", quality=98)
    clear.save("alpha.png")
    clear.save("palette.gif")
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save("deep.tif")
    Image.fromarray(np.asarray(upright).astype(np.uint16) * 257).save("deep.pgm")
    upright.rotate(90, expand=True).save("turned.jpg", exif=exif, quality=98)
    for path in Path().iterdir():
        shown = np.asarray(open_photo(path), float)
        np.testing.assert_allclose(shown, upright.convert("RGB"), atol=3, err_msg=path.name)
        with Image.open(path) as image:
            assert np.array_equal(open_photo(image), shown)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_tiff_without_a_fixed_white_is_refused(dtype):
    Image.fromarray(np.full((4, 4), 200, dtype)).save("deep.tif")
    with pytest.raises(InputError, match=r"deep\.tif: .*32-bit"):
        open_photo("deep.tif")


def test_rarer_formats_are_photos_and_other_files_are_counted(capsys):
    names = ["a.jfif", "b.avif", "c.ppm", "d.JPG"]
    for name in names:
        Image.new("RGB", (8, 8), "red").save(name)
    Path("notes.txt").touch()
    found = photos_in(Path())
    assert list(found) == names and "passed over 1 files" in capsys.readouterr().out
    for path in found.values():
        np.testing.assert_allclose(open_photo(path).getpixel((4, 4)), (255, 0, 0), atol=4)


def test_a_name_matches_whichever_way_its_accents_are_encoded():
    composed, decomposed = "café.png", "cafe\u0301.png"
    assert match([{"id": composed}], {decomposed: 1}) == match([{"id": decomposed}], {composed: 1}) == [1]
    Path(decomposed).write_text("found")
    assert existing_spelling(Path(composed)).read_text() == "found"


def test_a_photo_is_known_by_its_pixels_and_is_decoded_only_until_it_is_cached(monkeypatch):
    red = Image.new("RGB", (4, 6), "red")
    red.save("a.png")
    red.convert("RGBA").save("a.tif")
    Image.new("RGB", (6, 4), "red").save("wide.png")
    paths = [Path("a.png"), Path("a.tif"), Path("wide.png")]
    png, tiff, wide = identify_photos(paths).values()
    assert png.pixels == tiff.pixels != wide.pixels and png.file != tiff.file

    opened = []
    monkeypatch.setattr(photos, "open_photo", lambda path: opened.append(path) or open_photo(path))
    red.save("wide.png", dpi=(72, 72))
    assert [one.pixels for one in identify_photos(paths).values()] == [png.pixels] * 3
    assert opened == [Path("wide.png")]

    Path("a.tif").write_bytes(b"")
    with pytest.raises(InputError, match=r"a\.tif: not a readable image"):
        identify_photos(paths)
    assert list(identify_photos(paths, skip_unreadable=True)) == [Path("a.png"), Path("wide.png")]


def test_each_photo_is_encoded_once_and_a_stopped_encoding_resumes(encoders, monkeypatch):
    files, opened = list(paint("photos", 20)), []

    def open_or_stop(path):
        opened.append(path)
        if len(opened) == 18:
            raise KeyboardInterrupt
        return open_photo(path)

    monkeypatch.setattr(photos, "open_photo", open_or_stop)
    with pytest.raises(KeyboardInterrupt):
        encode_photos(files, "vit", CPU)
    arrays = [np.load(file) for file in encode_photos(files, "vit", CPU)]
    assert opened[18:] == files[16:] and arrays[0].shape == (5, 16)
    assert np.allclose(arrays[0], arrays[18], atol=0.01) and not np.allclose(arrays[0], arrays[1], atol=0.01)
    Image.new("RGB", (9, 9), "green").save(files[0])
    assert np.allclose(np.load(encode_photos(files, "vit", CPU)[0]), arrays[1], atol=0.01)
    assert opened[22:] == files[:1]


def encode_as_rank(rank, files, cache):
    """With an encoder that signs its work. A cache for each rank is as on two machines."""
    os.environ |= {"XDG_CACHE_HOME": cache.format(rank), "GLOO_SOCKET_IFNAME": "lo"}
    photos.photo_encoder = lambda *_: lambda images: np.array([[[image.width, rank]] for image in images], np.float16)
    torch.distributed.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    results = encode_photos(files, "signing", CPU)
    found = [np.load(file)[0].tolist() if isinstance(file, Path) else str(file) for file in results]
    Path(f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("cache", ["shared", "own{}"])
def test_ranks_with_one_cache_share_the_encoding_and_each_gets_every_photo(cache):
    files = list(paint("photos", 40))
    files[20].write_bytes(b"")
    torch.multiprocessing.start_processes(encode_as_rank, (files, cache), nprocs=2, start_method="fork")
    for rank in range(2):
        found = json.loads(Path(f"{rank}.json").read_text())
        assert "20.png: not a readable image" in found.pop(20)
        assert found == [[40 + n, n % 2 if cache == "shared" else rank] for n in range(40) if n != 20]


def test_photos_and_a_csv_become_captions_for_new_photos(encoders):
    rows = [f"{path.name},A plain {colour} picture of it\n" for path, colour in paint("photos", 40).items()]
    Path("more").mkdir()  # a second folder, as COCO has
    for path in sorted(Path("photos").iterdir())[30:]:
        path.rename("more" / path.relative_to("photos"))
    Path("captions.csv").write_text("image,caption\n" + "".join(rows))
    flags = {
        "data": "captions.csv",
        "features": ("photos", "more"),
        "image_encoder": encoders,
        "model": "fusion",
        "width": 16,
        "fusion_steps": 1,
        "review_steps": 1,
        "control_beam_size": 0,
    }
    scst.main(scst.Args(**flags, run_dir="run", xe_epochs=20, xe_lr=0.02, rl_epochs=1, batch_size=8, eval_every=80))
    colours = paint("new", 3)
    Path("new/broken.jpg").write_bytes(Path("new/00.png").read_bytes()[:50])
    with pytest.raises(InputError, match=r"broken\.jpg: not a readable image"):
        scst.main(scst.Args(init="run/best.pt", predict=("new",), run_dir="out"))
    for _ in range(2):  # the same command may be repeated
        scst.main(scst.Args(init="run/best.pt", predict=("new",), run_dir="out", skip_missing=True))
    expected = [{"id": path.name, "text": f"a plain {colour} picture of it"} for path, colour in colours.items()]
    assert read_jsonl(Path("out/predictions.jsonl")) == expected
    assert Path("out/captions.html").read_text().count("<img") == 3
    before = Path("run/predictions.jsonl").read_bytes()
    with pytest.raises(InputError, match="--run-dir run"):
        scst.main(scst.Args(init="run/best.pt", predict=("new",), run_dir="run", skip_missing=True))
    assert Path("run/predictions.jsonl").read_bytes() == before


QUICK = {"image_encoder": ("vit",), "width": 8, "xe_epochs": 1, "rl_epochs": 0, "control_beam_size": 0}


def noise_photos(folder, names_of, **options):
    """30 photos, each saved under all `names_of(n)`, and their captions in FOLDER.csv. Returns the run's flags."""
    rows = ["image,caption"]
    for n in range(30):
        for name in names_of(n):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            pixels = np.random.RandomState(n).randint(0, 256, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(Path(folder, name), **options)
            rows.append(f"{Path(name).name},photo number {n}")
    Path(f"{folder}.csv").write_text("\n".join(rows))
    return QUICK | {"data": f"{folder}.csv", "features": (folder,), "run_dir": f"{folder}_run"}


def numbers_in_test(flags):
    return sorted(
        int(Path(row["id"]).stem.split()[0]) for row in read_jsonl(Path(flags["run_dir"], "predictions.jsonl"))
    )


@pytest.mark.usefixtures("encoders")
def test_copies_of_a_photo_stay_together_and_init_knows_them_renamed_or_as_features():
    twice = noise_photos("twice", lambda n: [f"{n}.png", f"{n} copy.png"])
    train(scst, twice)
    held_out = sorted(set(numbers_in_test(twice)))
    assert numbers_in_test(twice) == sorted(held_out * 2)

    # As the user's own test split, all of them are offered. Those that were learned are left out.
    renamed = noise_photos("renamed", lambda n: [f"test/{n} trip.png"], dpi=(72, 72))
    np.savez("features.npz", ids=[f"{n}.png" for n in range(30)], features=np.ones((30, 5, 16)))
    write_jsonl(Path("test.jsonl"), [{"id": f"{n}.png", "refs": ["a photo"]} for n in range(30)])
    as_features = QUICK | {"data": "test.jsonl", "features": ("features.npz",), "run_dir": "features_run"}
    for flags in (renamed, as_features):
        train(scst, flags, init="twice_run/best.pt", xe_epochs=0)
        assert set(held_out) <= set(numbers_in_test(flags)) and len(numbers_in_test(flags)) < 15
    assert numbers_in_test(renamed) == numbers_in_test(as_features)


@pytest.mark.usefixtures("encoders")
@pytest.mark.parametrize("features", [("photos",), ("photos/train", "photos/val", "photos/test")])
def test_photos_are_in_the_splits_that_their_folders_name_unless_the_captions_name_others(features, capsys):
    flags = noise_photos("photos", lambda n: [f"{['test', 'val', 'train'][min(n // 5, 2)]}/{n}.png"])
    train(scst, flags, features=features)
    assert numbers_in_test(flags) == [0, 1, 2, 3, 4]
    assert "train 20, valid 5, test 5" in capsys.readouterr().out

    rows = [{"id": f"{n}.png", "refs": ["a photo"], "split": "test" if n > 26 else "train"} for n in range(30)]
    write_jsonl(Path("marked.jsonl"), rows)
    flags |= {"data": "marked.jsonl", "features": features, "run_dir": "marked_run"}
    train(scst, flags)
    assert numbers_in_test(flags) == [27, 28, 29]


@pytest.mark.usefixtures("encoders")
def test_scst_and_grpo_hold_out_the_same_photos_of_one_file():
    flags = noise_photos("photos", lambda n: [f"{n}.png"])
    ours = main_locals(scst, flags).data
    theirs = main_locals(grpo, {"data": flags["data"], "photos": "photos", "model": tiny_vision_model("llava")}).data
    for name in ("train", "valid", "test"):
        assert [example["id"] for example in getattr(ours, name).examples] == [one.id for one in getattr(theirs, name)]


@pytest.mark.usefixtures("encoders")
def test_predict_with_a_file_of_ids_writes_those_ids():
    train(scst, noise_photos("photos", lambda n: [f"{n}.png"]))
    images = [{"id": 700 + n, "file_name": f"{n}.png"} for n in (9, 2, 5)]
    Path("image_info.json").write_text(json.dumps({"images": images}))
    init = "photos_run/best.pt"
    scst.main(scst.Args(init=init, predict=("photos",), run_dir="all"))
    scst.main(scst.Args(init=init, predict=("image_info.json",), features=("photos",), run_dir="ids"))
    texts = {row["id"]: row["text"] for row in read_jsonl(Path("all/predictions.jsonl"))}
    expected = [{"image_id": image["id"], "caption": texts[image["file_name"]]} for image in images]
    assert json.loads(Path("ids/coco_results.json").read_text()) == expected


def test_markup_stays_text_on_the_page():
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(photo_page(list(paint("photos", 1)), [{"id": '"><b>.jpg', "text": "<script>x</script> &amp;"}]))
    assert not {"b", "script"} & set(tags) and texts[-2:] == ["<script>x</script> &amp;", '"><b>.jpg']


def test_a_folder_that_is_no_vision_model_is_named():
    Path("empty").mkdir()
    with pytest.raises(InputError, match="--image-encoder empty"):
        encode_photos(list(paint("photos", 1)), "empty", CPU)


def test_the_default_encoder_gives_the_published_flickr8k_features(real_data):
    """They were computed before the photos were compressed again, so they agree closely and not exactly."""
    stored = np.load(real_data / "flickr8k/dinov2_small.npz")
    files = encode_photos(
        [real_data / "flickr8k/images" / name for name in stored["ids"][:4]], scst.Args.image_encoder[0], CPU
    )
    ours, theirs = (torch.tensor(np.stack(x)).float() for x in ([np.load(f) for f in files], stored["features"][:4]))
    assert torch.cosine_similarity(ours, theirs, dim=2).min() > 0.9
