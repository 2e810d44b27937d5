"""The commands of docs/datasets.md."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from benchmarks import encode_photos, make_splits
from common.errors import InputError


def write_coacor(rows):
    """`rows` has the (title, code) pairs of each file. CoaCor's were written by Python 2, whose strings differ."""
    folder = Path("CoaCor/code/CodeRetrieval-Main/data")
    folder.mkdir(parents=True)
    for side, column in {"qt": 0, "code": 1}.items():
        words = sorted({word for pairs in rows.values() for pair in pairs for word in pair[column].split()})
        ids = {word: n for n, word in enumerate(words)}
        entries = "".join(f"S{repr(word.encode())[1:]}\np{n + 1}\nI{n}\ns" for word, n in ids.items())
        (folder / f"sql.{side}.vocab.pkl").write_text(f"(dp0\n{entries}.")
        for split, pairs in rows.items():
            texts = [" ".join(str(ids[word]) for word in pair[column].split()) for pair in pairs]
            entries = "".join(f"(I{n}\nS'{text}'\np{2 * n + 1}\ntp{2 * n + 2}\na" for n, text in enumerate(texts))
            (folder / f"sql.{split}.{side}.pkl").write_text(f"(lp0\n{entries}.")
    return folder


def test_staqc_holds_out_whole_pools_and_trains_on_nothing_of_theirs():
    valid = [(f"title {n}", f"code {n}") for n in range(300)]
    valid[0] = ("it 's \\ é", "select")
    valid[1] = (valid[250][0], "other code")
    valid[2] = ("other title", "test code")
    write_coacor({"val": valid, "test": [("test title", "test code")]})
    make_splits.main(make_splits.Args("staqc", "CoaCor", "out"))

    def pairs(split):
        sides = [Path(f"out/{split}.{side}").read_text().splitlines() for side in ("tgt", "src")]
        return list(zip(*sides, strict=True))

    assert pairs("valid") == valid[250:]
    assert pairs("test") == [("test title", "test code")]
    assert pairs("train") == [valid[0], *valid[3:250]]


def test_another_pickle_is_refused_and_not_loaded():
    folder = write_coacor({"val": [("a", "b")], "test": [("a", "b")]})
    (folder / "sql.val.qt.pkl").write_bytes(pickle.dumps(Path("x"), protocol=0))
    with pytest.raises(InputError, match=r"sql\.val\.qt\.pkl"):
        make_splits.main(make_splits.Args("staqc", "CoaCor", "out"))


def test_squad_is_split_as_ours_is(real_data):
    ours = {
        name: json.loads((real_data / f"squad/{name}.json").read_text())["data"] for name in ("train", "valid", "test")
    }
    unused = {"title": "a later article", "paragraphs": []}
    Path("train-v1.1.json").write_text(json.dumps({"data": [*ours["train"][:44], unused]}))
    Path("dev-v1.1.json").write_text(json.dumps({"data": ours["test"][::-1] + ours["train"][44:] + ours["valid"]}))
    make_splits.main(make_splits.Args("squad", ".", "out"))
    assert {name: json.loads(Path(f"out/{name}.json").read_text())["data"] for name in ours} == ours


def test_other_files_than_squads_are_refused():
    for name in ("train", "dev"):
        Path(f"{name}-v1.1.json").write_text('{"data": []}')
    with pytest.raises(InputError, match=r"not the official files .*Amazon"):
        make_splits.main(make_splits.Args("squad", ".", "out"))


def test_encoded_photos_match_the_stored_features(real_data):
    stored = np.load(real_data / "flickr8k/dinov2_small.npz")
    Path("photos").mkdir()
    for name in stored["ids"][:2]:
        Path("photos", name).symlink_to(real_data / "flickr8k/images" / name)
    encode_photos.main(encode_photos.Args("photos", "features.npz"))

    written = np.load("features.npz")
    assert written["ids"].tolist() == stored["ids"][:2].tolist()
    for ours, theirs in zip(written["features"], stored["features"][:2], strict=True):
        assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.85  # the photos were saved again since
