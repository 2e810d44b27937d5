"""Which examples are held out: by their content, by their photos' pixels, and by what a checkpoint records."""

import hashlib
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from common.checkpoint import Checkpoint
from common.data.batches import stable_hash
from common.data.folders import find_files
from common.data.splits import Images, PhotoId, hold_out
from common.errors import InputError


@dataclass
class Row:
    label: str
    content: object


def checkpoint(record, is_resumed=False):
    return Checkpoint(Path("any.pt"), record, {}, {}, is_resumed)


def place_of_each(contents, start=None):
    """`contents` is a dict of labelled inputs, or texts. Returns each label's split, and the record."""
    labelled = contents if isinstance(contents, dict) else {text: text for text in contents}
    rows = [Row(*pair) for pair in labelled.items()]
    splits, record = hold_out({"train": rows}, lambda row: row.content, start, older_key=lambda row: row.label)
    return {row.label: name for name in splits for row in splits[name]}, record


def photo(pixels, file=None):
    return PhotoId(f"pixels{pixels}", hashlib.sha256(str(file or pixels).encode()).hexdigest())


def released_record(places):
    """What the last release recorded: one hash for each input, of a photo's name or of a list of files' hashes."""
    keys = {name: [stable_hash(key) for key in places if places[key] == name] for name in ("train", "valid", "test")}
    return {"splits": {name: torch.tensor(keys[name]) for name in keys}}


def by_remainder(n):
    return ["test", "test", "valid", "valid", "test", "train", "train", "valid"][n % 8]


@pytest.mark.parametrize("size", [5, 8, 30, 400])
def test_adding_and_reordering_rows_takes_none_out_of_training(size):
    for seed in range(20):
        rng = random.Random(seed)
        texts = [str(rng.random()) for _ in range(size)]
        more = texts + [str(rng.random()) for _ in range(rng.randrange(2 * size))]
        rng.shuffle(more)
        (before, _), (after, _) = place_of_each(texts), place_of_each(more)
        assert min(list(before.values()).count(name) for name in ("valid", "test")) >= 2
        assert all(after[text] == "train" for text in texts if before[text] == "train")
        assert place_of_each(texts[::-1])[0] == before


def test_a_missing_split_takes_about_a_tenth_and_at_most_5000():
    for size, least, most in [(5000, 440, 560), (60_000, 5000, 5000)]:
        places = list(place_of_each(map(str, range(size)))[0].values())
        assert least <= places.count("valid") <= most and least <= places.count("test") <= most


def test_case_spaces_and_the_encoding_of_accents_make_no_other_input():
    spellings = [[f"café {n}", f"CAFÉ  {n}", f" cafe\u0301 {n}"] for n in range(50)]
    places, _ = place_of_each(text for texts in spellings for text in texts)
    assert all(len({places[text] for text in texts}) == 1 for texts in spellings)


def test_an_input_keeps_its_split_through_a_chain_of_checkpoints():
    texts = list(map(str, range(12)))
    first, record = place_of_each(texts)
    _, record = place_of_each([f"other {n}" for n in range(30)], checkpoint(record))
    trained = [text for text in texts if first[text] == "train"]
    assert place_of_each(texts, checkpoint(record))[0] == first
    with pytest.raises(InputError, match=f"--init was trained on {len(trained)} of those"):
        place_of_each(trained, checkpoint(record))


def test_too_few_inputs_are_not_blamed_on_an_init_that_was_not_given():
    with pytest.raises(InputError, match="2 examples have 2 different inputs") as refusal:
        place_of_each(["a", "b"])
    assert "--init" not in str(refusal.value)


def test_examples_that_share_any_photo_stay_together():
    chain = {"ab": "ab", "ba": "ba", "cd": "cd", "d": "d", "bc": "bc"}
    rows = {(n, key): Images([photo(f"{n}{one}") for one in chain[key]]) for n in range(40) for key in chain}
    places, _ = place_of_each(rows)
    assert all(len({places[n, key] for key in chain}) == 1 for n in range(40))


def test_linked_examples_are_held_out_as_often_as_others_and_never_if_they_are_most_of_the_data():
    rows = {(n, k): Images([photo(n), photo(f"{n} {k}")]) for n in range(500) for k in range(5)}
    places = list(place_of_each(rows)[0].values())
    assert 150 < places.count("test") < 350 and 150 < places.count("valid") < 350

    for seed in range(30):
        rows = {n: Images([photo(f"{seed} {n}"), photo("shared" if n < 20 else f"own {n}")]) for n in range(30)}
        places, _ = place_of_each(rows)
        assert {places[n] for n in range(20)} == {"train"}


def test_if_photos_link_all_examples_each_set_of_photos_stays_together_with_a_warning(capsys):
    rows = {(n, step): Images([photo(n), photo((n + 1) % 12)][::step]) for n in range(12) for step in (1, -1)}
    places, record = place_of_each(rows)
    assert all(places[n, 1] == places[n, -1] for n in range(12))
    assert "test inputs also occur in the training split" in capsys.readouterr().out
    for is_resumed in (True, False):
        assert place_of_each(rows, checkpoint(record, is_resumed))[0] == places


def test_a_photos_name_and_file_play_no_part_in_its_split():
    named, _ = place_of_each({n: Images([photo(n)], f"{n}.png") for n in range(60)})
    resaved, _ = place_of_each({n: Images([photo(n, f"resaved {n}")]) for n in range(60)})
    assert named == resaved


KINDS = {
    "photos": lambda n: Images([photo(n)], f"{n}.png"),
    "features": lambda n: Images([], f"{n}.png"),
    "renamed": lambda n: Images([photo(n, f"resaved {n}")], f"trip_{n}.png"),
    "decoded differently": lambda n: Images([photo(f"other {n}", str(n))], f"trip_{n}.png"),
}


@pytest.mark.parametrize(
    "kinds",
    [
        ["photos", "features"],
        ["features", "photos"],
        ["photos", "renamed"],
        ["photos", "decoded differently"],
        ["features", "photos", "renamed"],
    ],
    ids=", ".join,
)
def test_an_image_keeps_its_split_however_the_next_run_is_given_it(kinds):
    first, record = place_of_each({n: KINDS[kinds[0]](n) for n in range(60)})
    for kind in kinds[1:]:
        later, record = place_of_each({n: KINDS[kind](n) for n in range(60)}, checkpoint(record))
        assert later == first


def test_other_photos_with_the_same_names_are_not_taken_as_learned():
    _, record = place_of_each({n: KINDS["photos"](n) for n in range(60)})
    others = {n: Images([photo(f"other {n}")], f"{n}.png") for n in range(60)}
    places, _ = place_of_each(others, checkpoint(record))
    alone, _ = place_of_each(others)
    assert {n for n in alone if alone[n] != "train"} >= {n for n in places if places[n] != "train"}
    assert list(places.values()).count("test") >= 2


@pytest.mark.parametrize("key_of", [lambda n: f"{n}.png", lambda n: str([photo(0, f"file {n}").file])])
def test_the_last_releases_record_of_names_or_files_is_obeyed(key_of):
    """It split some photos from their copies. A resume must keep that, and --init must score neither copy."""
    rows = {n: Images([photo(n // 2, f"file {n}")], f"{n}.png") for n in range(100)}
    began_with = {n: by_remainder(n) for n in rows}
    record = released = released_record({key_of(n): began_with[n] for n in rows})
    for _ in range(2):
        places, record = place_of_each(rows, checkpoint(record, is_resumed=True))
        assert places == began_with

    places, _ = place_of_each(rows, checkpoint(released))
    learned = {n // 2 for n in rows if began_with[n] == "train"}
    assert all(places[n] == "train" for n in rows if n // 2 in learned)


def test_a_run_that_began_from_init_resumes_with_the_same_rows():
    first, record = place_of_each(map(str, range(40)))
    found = {"train": [str(n) for n in range(20, 90)], "test": [str(n) for n in range(20)]}
    began_with, record = hold_out(found, str, checkpoint(record))
    assert began_with["test"] == [text for text in found["test"] if first[text] != "train"]
    assert hold_out(found, str, checkpoint(record, is_resumed=True))[0] == began_with


def test_a_run_that_recorded_no_splits_resumes_with_the_tenths_of_its_ids():
    ids = sorted(map(str, range(50)), key=stable_hash)
    places, record = place_of_each({name: "one input" for name in ids}, checkpoint({}, is_resumed=True))
    assert [places[name] for name in ids] == ["valid"] * 5 + ["test"] * 5 + ["train"] * 40
    assert record == {}


def test_data_without_a_train_split_is_scored_whole_or_refused():
    found = {"test": list("abcdefgh")}
    with pytest.raises(InputError, match="marks all of it as test"):
        hold_out(found, str, None)
    splits, record = hold_out(found, str, None, will_train=False)
    assert splits == {"train": [], "valid": found["test"], "test": found["test"]}
    assert not len(record["splits"]["train"])


@pytest.mark.parametrize(
    ("files", "named", "expected"),
    [
        ("d/test.jsonl", "d", ["test"]),
        ("d/test.jsonl", "d/test.jsonl", ["test"]),
        ("d/test/rows.jsonl", "d", ["test"]),
        ("d/test/rows.jsonl", "d/test", ["test"]),
        ("d/dev-v1.1.json d/test-00000-of-00001.parquet", "d", ["test", "valid"]),
        ("d/train_val_test.jsonl", "d", [None]),
        ("d/captions_val2017.json", "d/captions_val2017.json", [None]),
    ],
)
def test_a_lone_held_out_file_keeps_its_split(files, named, expected):
    for file in map(Path, files.split()):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert sorted(find_files(Path(named), r"\.jsonl$", "--data")) == expected
