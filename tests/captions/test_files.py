"""What the columns and structures of caption files mean."""

import json
from pathlib import Path

import pytest
from captions.loading import read_captions

from common.errors import InputError


def read(text, *fields):
    Path("a").write_text(text if isinstance(text, str) else json.dumps(text))
    return read_captions(Path("a"), fields)


@pytest.mark.parametrize(
    ("header", "refs"),
    [("description,comment", ["x"]), ("comment,description", ["y"]), ("comment_number,comment", ["y"]),
     ("caption,caption", ["x", "y"]), ("Caption 1,Caption 2", ["x", "y"])],
)  # fmt: skip
def test_which_columns_are_captions(header, refs):
    assert read(f"image,{header}\na.jpg,x,y\n")["train"][0]["refs"] == refs


def test_examples_keep_the_order_of_keys_that_fingerprints_hash():
    [own] = read({"note": 1, "refs": ["x"], "image": "a.jpg", "id": 7})["train"]
    assert list(own.items()) == [("note", 1), ("refs", ["x"]), ("image", "a.jpg"), ("id", 7)]
    [rows] = read("caption,id,image,My Note\nx,1,a.jpg,n\ny,2,a.jpg,m\n")["train"]
    assert list(rows.items()) == [("id", "a.jpg"), ("my_note", "n"), ("refs", ["x", "y"])]


def test_flagged_captions_are_left_out_and_counted(capsys):
    notes = [
        {"image_id": 1, "caption": "spam", "is_rejected": True, "is_precanned": False},
        {"image_id": 1, "caption": "good", "is_rejected": False, "is_precanned": False},
        {"image_id": 1, "caption": "stock", "is_rejected": False, "is_precanned": True},
    ]
    table = "\n".join(",".join(map(str, row)) for row in [notes[0], *(note.values() for note in notes)])
    for content in ({"images": [{"id": 1}], "annotations": notes}, notes, table):
        assert [example["refs"] for example in read(content)["train"]] == [["good"]]
        assert "Left out 2 captions" in capsys.readouterr().out


def test_a_coco_split_without_annotations_is_passed_over(capsys):
    images = {"images": [{"id": 1, "file_name": "a.jpg"}]}
    Path("train.json").write_text(json.dumps(images | {"annotations": [{"image_id": 1, "caption": "x"}]}))
    Path("test.json").write_text(json.dumps(images))
    assert read_captions(Path()) == {"train": [{"id": 1, "file_name": "a.jpg", "refs": ["x"]}]}
    assert "Passed over the test split" in capsys.readouterr().out


def test_image_folders_keep_namesakes_apart():
    for split in ("train", "test"):
        Path("each", split).mkdir(parents=True)
        Path("each", split, "metadata.csv").write_text("file_name,text\n1.jpg,x\n")
    Path("metadata.csv").write_text("file_name,text\ntrain/1.jpg,x\ntest/1.jpg,x\n")
    expected = {split: [{"id": f"{split}/1.jpg", "refs": ["x"]}] for split in ("train", "test")}
    assert read_captions(Path("each")) == read_captions(Path("metadata.csv")) == expected


def test_an_image_column_gives_its_path_and_fields_give_a_file_name():
    row = {"image": {"bytes": None, "path": "a.jpg"}, "text": "x", "photo_file": "b.jpg"}
    assert read([row])["train"][0]["id"] == "a.jpg"
    assert read([row], "file_name=photo_file")["train"][0]["file_name"] == "b.jpg"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"id": 1, "refs": ["a"]}\n\n{"id": 2, "refs": [3]}', 'line 3: "refs" must be a list of strings'),
        ('{"id": 1, "refs": ["a"]}\n{"id": 2,', "line 2: not valid JSON"),
        ('{"id": 1.5, "refs": ["a"]}', 'line 1: needs an "id"'),
        ('{"images": [{"id": 1}], "annotations": [{"image_id": 2, "caption": "a"}]}', "for image 2"),
        ('{"images": [{"imgid": 1}]}', "is missing.*'sentences'"),
        ("1.jpg#0\ta\n1.jpg b", "line 2: expected a file name"),
        ("image,caption,split\n1.jpg,a,train\n1.jpg,b,test", "line 3: 1.jpg is in two splits"),
        ("id,refs,file_name\n1,a,x.jpg\n1,b,y.jpg", "line 3: the id 1 occurs twice"),
        ("audiocap_id,youtube_id,start_time,caption\n5,clip,30,a", "--fields id=COLUMN(?s:.*)youtube_id: 'clip'"),
        ('{"train": [{"id": "a", "report": "b"}]}', "--fields refs=COLUMN(?s:.*)report: 'b'"),
    ],
)
def test_a_bad_file_is_named(content, message):
    with pytest.raises(InputError, match=f"^a[,:].*{message}"):
        read(content)
