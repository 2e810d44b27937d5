"""Finding images' features, and holding them."""

import base64
import cProfile
import pstats
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from common.captions import features
from common.captions.feature_files import index_file
from common.captions.features import Location, Source, join_locations
from common.errors import InputError

CPU = torch.device("cpu")


def source_of(arrays):
    return Source("features", [str(i) for i in range(len(arrays))], [array.copy for array in arrays])


def random_path(rng):
    return "/".join([*rng.choices("ab", k=rng.randint(0, 2)), rng.choice("123")])


def test_a_name_matches_the_one_key_whose_folders_agree():
    rng = random.Random(0)
    for _ in range(500):
        keys = {random_path(rng) for _ in range(4)}
        name = random_path(rng)
        agreeing = [key for key in keys if f"/{key}".endswith(f"/{name}") or f"/{name}".endswith(f"/{key}")]
        expected = agreeing[0] if len(agreeing) == 1 else None
        assert features._match([{"id": f"{name}.jpg"}], keys) == [expected]


def test_matching_video_frames_takes_linear_work():
    def calls(count):
        examples = [{"id": f"v{i}/0001.jpg"} for i in range(count)]
        keys = [f"v{i}/0001" for i in range(count)]
        with cProfile.Profile() as profile:
            assert features._match(examples, keys) == keys
        return pstats.Stats(profile).total_calls

    few = calls(50)
    assert calls(200) <= 4 * few


def test_a_table_has_no_padding_and_gives_the_batches_of_the_disk(monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [rng.random((count, 3), np.float32) + 1 for count in [2, 1, 500, *rng.integers(1, 5, 50)]]
    in_memory = source_of(arrays)
    assert in_memory._table.nbytes == sum(array.nbytes for array in arrays) + arrays[1].nbytes

    monkeypatch.setattr(features, "room", lambda device: 0)
    on_disk = source_of(arrays)
    assert on_disk._table is None
    for images in ([0, 1], [2, 0, 2], range(3, 53)):
        torch.testing.assert_close(in_memory.batch(images, CPU), on_disk.batch(images, CPU), rtol=0, atol=0)


def test_features_far_larger_than_the_first_stay_on_disk(monkeypatch):
    monkeypatch.setattr(features, "room", lambda device: 100)
    arrays = [np.ones((1, 1), np.float32)] + [np.ones((50, 1), np.float32)] * 9
    source = source_of(arrays)
    assert source._table is None
    assert source.batch([0, 9], CPU)[1].sum(1).tolist() == [1, 50]


def tsv_row(name, value, damaged=False):
    data = base64.b64encode(np.full((2, 4), value, "<f4")).decode()
    return f"{name}\t9\t9\t2\tAAAA\t{data[:-7] if damaged else data}\n"


def test_of_a_repeated_row_the_one_that_decodes_is_kept(capsys):
    rows = [tsv_row("a", 9, True), tsv_row("a", 1), tsv_row("b", 2), tsv_row("b", 9, True), tsv_row("c", 3)]
    Path("test.tsv").write_text("".join(rows))
    index = index_file(Path("test.tsv"))
    assert {name: read().mean() for name, read in index.items()} == {"a": 1, "b": 2, "c": 3}
    assert "passed over 2 damaged copies" in capsys.readouterr().out

    Path("test.tsv").write_text("".join([*rows, tsv_row("c", 4)]))
    with pytest.raises(InputError, match="features for c twice"):
        index_file(Path("test.tsv"))


def test_parts_of_a_source_are_joined_and_whole_sources_are_not():
    def stored(label, names):
        return Location(label, {}, dict.fromkeys(names, np.ones(1).copy))

    def labels(*locations):
        return [location.label for location in join_locations(list(locations), [{"id": name} for name in "abcd"])]

    train, valid, whole = stored("train", "abc"), stored("valid", "d"), stored("whole", "abcd")
    assert labels(train, whole, valid) == ["train and valid", "whole"]
    assert labels(train, train, valid, valid) == ["train and valid"] * 2
    assert labels(whole, stored("misnamed", "xyz")) == ["whole", "misnamed"]  # so that it is refused, and not ignored
    with pytest.raises(InputError, match="no image is in all of these: train; photos"):
        labels(train, Location("photos", {"d.jpg": Path("d.jpg")}, {}))
