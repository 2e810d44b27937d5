"""Caption files, feature files and batches."""

import base64
import csv
import gzip
import io
import json
import os
import random
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from captions.loading import caption_data, read_captions, whole

import scst
from common.captions import features
from common.checkpoint import Checkpoint
from common.data.batches import Step
from common.errors import InputError
from common.files import write_bytes
from common.padding import END, UNKNOWN

from helpers import train, write_jsonl

SPLITS = {"train": [3, 14, 15, 92], "valid": [65, 35], "test": [89, 79]}
IDS = [i for ids in SPLITS.values() for i in ids]
NAME = {i: f"COCO_{i:06}.jpg" for i in IDS}
REFS = {i: [f'A "big", wet dog; n{i}.', "Un chien près un café", "The dog runs"][: 2 + i % 2] for i in IDS}
ARRAYS = {i: np.random.RandomState(i).randn(2 + 2 * (i % 3), 5).astype(np.float32) for i in IDS}


def write_captions(layout):
    folder = Path(layout)
    folder.mkdir()
    if layout == "jsonl":
        for split, ids in SPLITS.items():
            write_jsonl(folder / f"{split}.jsonl", [{"id": i, "file_name": NAME[i], "refs": REFS[i]} for i in ids])
    elif layout == "karpathy":
        names = ["train", "restval", "train", "restval", "val", "val", "test", "test"]
        images = [
            {"cocoid": i, "imgid": n, "filename": NAME[i], "split": split, "sentences": [{"raw": r} for r in REFS[i]]}
            for n, (i, split) in enumerate(zip(IDS, names, strict=True))
        ]
        (folder / "dataset_coco.json").write_text(json.dumps({"images": images}, indent=1, ensure_ascii=False))
    elif layout == "coco":
        for split, ids in zip(["train", "val", "test"], SPLITS.values(), strict=True):
            notes = [{"image_id": i, "caption": ref} for i in reversed(ids) for ref in REFS[i]]
            root = {"images": [{"id": i, "file_name": NAME[i]} for i in ids], "annotations": notes}
            (folder / f"captions_{split}2017.json").write_text(json.dumps(root))
    elif layout == "flickr":
        lines = [f"{NAME[i]}#{n}\t{ref}\n" for i in sorted(IDS) for n, ref in enumerate(REFS[i])]
        (folder / "Flickr8k.token.txt").write_text("".join(lines) + "unlisted.jpg.1#0\tA cat\n")
        for split, ids in zip(["train", "dev", "test"], SPLITS.values(), strict=True):
            (folder / f"Flickr_8k.{split}Images.txt").write_text("".join(NAME[i] + "\n" for i in ids))
    else:
        rows = [[NAME[i], ref, split] for split, ids in SPLITS.items() for i in ids for ref in REFS[i]]
        with (folder / "captions.txt").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([["image", "caption", "split"], *rows])
    return folder


def tsv_row(name, array):
    boxes, data = (base64.b64encode(x.tobytes()).decode() for x in (np.zeros((len(array), 4), np.float32), array))
    return f"{name}\t640\t480\t{len(array)}\t{boxes}\t{data}\r\n"


def write_features(layout, names=NAME, arrays=ARRAYS):
    path, arrays = Path(f"features_{layout}"), {str(names[i]): x for i, x in reversed(arrays.items())}
    if layout in ("npz", "compressed"):
        padded = np.stack([np.pad(x, ((0, 7 - len(x)), (0, 0))) for x in arrays.values()])
        with path.open("wb") as file:
            (np.savez if layout == "npz" else np.savez_compressed)(file, ids=list(arrays), features=padded)
    elif layout.startswith("hdf5"):
        with h5py.File(path, "w") as file:
            for name, x in arrays.items():
                file.update({name: x} if layout == "hdf5" else {f"{name}_features": x, f"{name}_boxes": x[:, :4]})
    elif layout == "tsv":
        path.write_text("".join(tsv_row(*row) for row in arrays.items()))
    else:
        path.mkdir()
        for n, (name, x) in enumerate(arrays.items()):
            if layout == "shards":
                with (path / f"all.tsv.{n % 2}").open("a") as file:
                    file.write(tsv_row(name, x))
            elif layout == "npy":
                np.save(path / f"{name.removesuffix('.jpg')}.npy", x)
            else:
                np.savez(path / f"{name}.npz", feat=x.reshape(2, -1, 5), boxes=x[:, :4])
    return path


CAPTION_LAYOUTS = ["jsonl", "karpathy", "coco", "flickr", "csv"]
FEATURE_LAYOUTS = ["npz", "compressed", "npy", "grids", "hdf5", "hdf5_m2", "tsv", "shards"]


def load(data, source, **flags):
    return caption_data(**{"data": str(data), "features": (str(source),), "min_count": 2} | flags)


def batches(data):
    found = map(whole, [data.train, data.valid, data.test])
    return [(batch.inputs, batch.targets, batch.refs, batch.images) for batch in found]


@pytest.mark.parametrize("lazy", [False, True])
def test_every_layout_gives_identical_batches(lazy, monkeypatch):
    monkeypatch.setattr(features, "_ROOM", 0 if lazy else 10**9)
    captions, sources = list(map(write_captions, CAPTION_LAYOUTS)), list(map(write_features, FEATURE_LAYOUTS))
    expected = batches(load(captions[0], sources[0]))
    [(regions, real)] = expected[0][0]
    assert all(np.array_equal(regions[n, real[n]], ARRAYS[i]) for n, i in enumerate(SPLITS["train"]))
    for folder in captions:
        for source in sources:
            torch.testing.assert_close(batches(load(folder, source)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("layout", FEATURE_LAYOUTS)
def test_features_may_be_named_by_integer_ids(layout):
    data = load(write_captions("karpathy"), write_features(layout, {i: i for i in IDS}))
    assert [example["id"] for example in data.test.examples] == [89, 79]
    assert np.array_equal(data.test.batch([1]).inputs[0][0][0], ARRAYS[79])


@pytest.mark.parametrize("layout", ["npz", "npy", "hdf5", "tsv"])
def test_a_large_source_is_read_only_when_a_batch_needs_it(layout, monkeypatch):
    monkeypatch.setattr(features, "_ROOM", 0)
    data = load(write_captions("csv"), write_features(layout, arrays=ARRAYS | {79: ARRAYS[79] * np.nan}))
    with pytest.raises(InputError, match=f"{NAME[79]}: .*NaN"):
        data.test.batch([1])


def test_vocabulary_references_and_targets(capsys):
    data = load(write_captions("jsonl"), write_features("npz"), max_length=5)
    words, batch = data.vocabulary.words, data.train.batch([0])
    assert words[:2] == ["un", "dog"] and "café" in words and "n3" not in words
    ids = [4 + words.index(word) for word in ["a", "big", "wet", "dog"]]
    assert batch.targets[0, 0].tolist() == [*ids, UNKNOWN]
    assert batch.refs[0, 0, :6].tolist() == [*ids, len(data.vocabulary), END]
    assert "8 of the 10 train captions are cut to 5" in capsys.readouterr().out


def test_an_odd_example_pads_only_its_own_batch():
    folder = write_captions("jsonl")
    rows = [{"id": i, "file_name": NAME[i], "refs": ["A dog"]} for i in SPLITS["train"]]
    rows[2]["refs"] *= 200
    rows[3]["refs"] = ["dog " * 900]
    write_jsonl(folder / "train.jsonl", rows)
    split = load(folder, write_features("npz")).train
    shapes = [tuple(split.batch(index).refs.shape) for index in ([0, 1], [0, 2], [3])]
    assert shapes == [(2, 1, 3), (2, 200, 3), (1, 1, 901)]
    assert split.batch([3]).targets.shape == (1, 1, 20)
    assert sum(len(row) for group in split.refs for row in group) == 202 * 3 + 901


def test_a_checkpoint_keeps_its_way_of_splitting_words():
    folder, source = write_captions("jsonl"), write_features("npz")
    write_jsonl(folder / "train.jsonl", [{"id": NAME[i], "refs": ["كلب، قط"]} for i in SPLITS["train"]])
    flags = {"data": str(folder), "features": (str(source),), "min_count": 1, "width": 8}
    train(scst, flags, run_dir="run", xe_epochs=0, rl_epochs=0)
    first = load(folder, source, init="run/xe.pt").train.batch([0])
    assert first.texts(first.targets) == ["كلب ، قط"]

    checkpoint = Checkpoint.load(Path("run/xe.pt"))
    checkpoint.model |= {"splitting": {"rules": 1, "characters": False}, "words": ["كلب،", "قط", "other"]}
    checkpoint.save()
    assert load(folder, source, init="run/xe.pt").train.batch([0]).targets.tolist() == [[[4, 5, END]]]


def test_captions_without_a_word_are_counted_or_refused(capsys):
    folder, source = write_captions("jsonl"), write_features("npz")
    write_jsonl(folder / "train.jsonl", [{"id": NAME[3], "refs": ["a a", "..."]}, {"id": NAME[14], "refs": ["?"]}])
    assert len(load(folder, source).train) == 1
    assert "Left out 2 captions without a word, and 1 images" in capsys.readouterr().out
    for split, ids in SPLITS.items():
        write_jsonl(folder / f"{split}.jsonl", [{"id": NAME[i], "refs": ["."]} for i in ids])
    with pytest.raises(InputError, match="no caption has a word"):
        load(folder, source)


@pytest.mark.parametrize("layout", CAPTION_LAYOUTS)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
        lambda text: gzip.compress(text.rstrip().encode()),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(layout, save):
    folder = write_captions(layout)
    clean = read_captions(folder)
    for file in folder.iterdir():
        file.write_bytes(save(file.read_text()))
    assert read_captions(folder) == clean


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_spreadsheets_csv(delimiter):
    text = io.StringIO()
    rows = [["My photos", ""], ["", ""], ["Caption", "File Name"], ['A; "b",\nc', "1.jpg"], ["", ""], ["D", " 1.jpg "]]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    Path("photos.csv").write_text(text.getvalue())
    assert read_captions(Path("photos.csv")) == {"train": [{"id": "1.jpg", "refs": ['A; "b",\nc', "D"]}]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", CAPTION_LAYOUTS + FEATURE_LAYOUTS)
def test_damaged_files_give_only_clear_errors(layout):
    rng, refused = random.Random(0), 0
    data = write_captions(layout if layout in CAPTION_LAYOUTS else "jsonl")
    source = write_features(layout if layout in FEATURE_LAYOUTS else "npz")
    target = data if layout in CAPTION_LAYOUTS else source
    for _ in range(24):
        file = rng.choice(sorted(target.iterdir())) if target.is_dir() else target
        clean = file.read_bytes()
        at = rng.randrange(len(clean))
        file.write_bytes(clean[:at] + rng.choice([b"", clean[at + 9 :], rng.randbytes(1) + clean[at + 1 :]]))
        try:
            load(data, source)
        except InputError:
            refused += 1
        file.write_bytes(clean)
    assert refused > 2


def test_missing_and_damaged_features_are_named_or_skipped(capsys):
    data, source = write_captions("coco"), write_features("tsv", arrays={i: ARRAYS[i] for i in IDS if i != 14})
    with pytest.raises(InputError, match=f"(?s)--skip-missing.*{NAME[14]}"):
        load(data, source)
    source.write_text(source.read_text() + tsv_row(NAME[14], ARRAYS[14])[:-5])
    with pytest.raises(InputError, match=f"image {NAME[14]}: .*line 8"):
        load(data, source)
    split = load(data, source, skip_missing=True).train
    assert [example["id"] for example in split.examples] == [3, 15, 92]
    assert np.array_equal(split.batch([1]).inputs[0][0][0], ARRAYS[15])
    assert "Left out 1 images" in capsys.readouterr().out


def test_an_image_never_gets_the_features_of_a_namesake():
    def found(names, keys):
        return features.match([{"id": name} for name in names], {key: key for key in keys})

    names = ["dogs/1.jpg", "cats/1.jpg", "cats/2.jpg", 3]
    assert found(names, ["dogs/1.jpg", "2", "003.png"]) == ["dogs/1.jpg", None, "2", "003.png"]
    assert found(names[:2], ["dogs/1", "cats/1"]) == ["dogs/1", "cats/1"]
    assert found(names[1:2], ["dogs/1.jpg"]) == [None]
    assert found(["a.jpg", "a.png"], ["a"]) == [None, None]


def test_pickled_features_are_refused():
    np.savez("objects.npz", ids=np.array(list(NAME.values()), dtype=object), features=np.ones((8, 5)))
    with pytest.raises(InputError, match="not plain NumPy data"):
        load(write_captions("csv"), "objects.npz")


def test_each_epoch_has_every_example_once_in_a_new_order():
    order = [i for number in range(6) for i in Step(number, 6, 3, 10, (1, "xe"), False).index()]
    first, second = order[:10], order[10:]
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    Path("file").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match="No space"):
        write_bytes(Path("file"), b"new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_coco_val2017_loads_whole(real_data):
    examples = read_captions(real_data / "coco/captions_val2017.json")["train"]
    assert (len(examples), sum(len(example["refs"]) for example in examples)) == (5000, 25_014)
