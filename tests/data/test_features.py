"""Finding images' features, and holding them."""

import base64
import cProfile
import pstats
import random
from pathlib import Path

import numpy as np
import pytest

from common.captions import features
from common.captions.features import Source, open_index, open_sources
from common.errors import InputError


def source_of(arrays):
    return Source([str(i) for i in range(len(arrays))], [array.copy for array in arrays])


def match(examples, keys):
    return features.match(examples, {key: key for key in keys})


def random_path(rng):
    return "/".join([*rng.choices("ab", k=rng.randint(0, 2)), rng.choice("123")])


def test_a_name_matches_the_one_key_whose_folders_agree():
    rng = random.Random(0)
    for _ in range(500):
        keys = {random_path(rng) for _ in range(4)}
        name = random_path(rng)
        agreeing = [key for key in keys if f"/{key}".endswith(f"/{name}") or f"/{name}".endswith(f"/{key}")]
        expected = agreeing[0] if len(agreeing) == 1 else None
        assert match([{"id": f"{name}.jpg"}], keys) == [expected]


def test_matching_video_frames_takes_linear_work():
    def calls(count):
        examples = [{"id": f"v{i}/0001.jpg"} for i in range(count)]
        keys = [f"v{i}/0001" for i in range(count)]
        with cProfile.Profile() as profile:
            assert match(examples, keys) == keys
        return pstats.Stats(profile).total_calls

    few = calls(50)
    assert calls(200) <= 4 * few


def test_features_are_held_without_padding_and_equal_those_on_disk(monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [rng.random((count, 3), np.float32) + 1 for count in [2, 1, 500, *rng.integers(1, 5, 50)]]
    in_memory = source_of(arrays)
    assert sum(x.nbytes for x in in_memory._cache.values()) == sum(array.nbytes for array in arrays)

    monkeypatch.setattr(features, "_ROOM", 0)
    on_disk = source_of(arrays)
    assert not on_disk._cache
    for i, array in enumerate(arrays):
        assert np.array_equal(in_memory[i], array) and np.array_equal(on_disk[i], array)


def test_features_far_larger_than_the_first_stay_on_disk(monkeypatch):
    monkeypatch.setattr(features, "_ROOM", 100)
    source = source_of([np.ones((1, 1), np.float32)] + [np.ones((50, 1), np.float32)] * 9)
    assert list(source._cache) == [0, 1]
    assert [len(source[0]), len(source[9])] == [1, 50]


def tsv_row(name, value, damaged=False):
    data = base64.b64encode(np.full((2, 4), value, "<f4")).decode()
    return f"{name}\t9\t9\t2\tAAAA\t{data[:-7] if damaged else data}\n"


def test_of_a_repeated_row_the_one_that_decodes_is_kept():
    rows = [tsv_row("a", 9, True), tsv_row("a", 1), tsv_row("b", 2), tsv_row("b", 9, True), tsv_row("c", 3)]
    Path("test.tsv").write_text("".join(rows))
    index = open_index(Path("test.tsv"))
    assert {name: read().mean() for name, read in index.items()} == {"a": 1, "b": 2, "c": 3}

    Path("test.tsv").write_text("".join([*rows, tsv_row("c", 4)]))
    with pytest.raises(InputError, match="features for c twice"):
        open_index(Path("test.tsv"))


def test_parts_of_a_source_are_joined_and_whole_sources_are_not():
    def stored(value, names):
        return f"path{value}", dict.fromkeys(names, np.full(1, value).copy)

    def values(*indexes):
        examples = [{"id": name} for name in "abcd"]
        sources, usable = open_sources(list(indexes), examples, (), False, None, True)
        return [[source[i].item() for i in usable] for source in sources]

    train, valid, whole = stored(1, "abc"), stored(2, "d"), stored(3, "abcd")
    assert values(train, whole, valid) == [[1, 1, 1, 2], [3, 3, 3, 3]]
    assert values(train, train, valid, valid) == [[1, 1, 1, 2]] * 2
    with pytest.raises(InputError, match="path4: found nothing"):
        values(whole, stored(4, "xyz"))
    with pytest.raises(InputError, match=r"path1: found nothing.* for d"):
        values(train, ("photos", {"d.jpg": Path("d.jpg")}))
