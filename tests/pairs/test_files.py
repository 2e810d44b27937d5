"""What the columns and formats of text-to-text files mean."""

import json
from pathlib import Path

import pytest

from common.errors import InputError
from common.pairs.files import read_pair_file

from helpers import read_pairs


def read(files, *fields, path=None):
    """The training pairs of `path`, or else of the first file."""
    for name, text in files.items():
        Path(name).write_bytes((text if isinstance(text, str) else json.dumps(text)).encode())
    examples = read_pairs(Path(path or next(iter(files))), fields)["train"]
    return [(example["src"], *example["refs"]) for example in examples]


@pytest.mark.parametrize(
    "names",
    [("a.src", "a.tgt"), ("train.source", "train.target"), ("src-train.txt", "tgt-train.txt"), ("t.de", "t.en"),
     ("t.deu_Latn", "t.eng_Latn")],
)  # fmt: skip
def test_parallel_files_stay_aligned_at_a_stray_carriage_return(names):
    files = dict(zip(names, ["a\rb\nc\nd\n", "1\n2\n3\r4\n"], strict=True))
    assert read(files) == [("a b", "1"), ("c", "2"), ("d", "3 4")]


def test_with_a_third_language_it_asks_which():
    files = {"train.de": "Hund\n", "train.en": "dog\n", "train.fr": "chien\n", "train.txt": "notes\n"}
    with pytest.raises(InputError, match=r"the languages en and fr\. .* --fields refs=LANGUAGE"):
        read(files)
    assert read(files, "refs=fr") == [("Hund", "chien")]
    Path("train.txt").unlink()
    assert read({}, "src=fr", "refs=en", path=".") == [("chien", "dog")]


@pytest.mark.parametrize("licence", ["", "\tCC-BY 2.0 (France) Attribution: tatoeba.org"])
def test_two_columns_with_no_header(licence):
    assert read({"deu.txt": f'Go.\tGeh.{licence}\n"No\tNein{licence}\n'}) == [("Go.", "Geh."), ('"No', "Nein")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"article": "a", "highlights": "b", "id": "x"}, ("a", "b")),
        ({"instruction": "Do.", "input": "a", "output": "b", "text": "Do. a b"}, ("Do.\na", "b")),
        ({"instruction": "Do.", "input": "", "output": "b"}, ("Do.", "b")),
        ({"snippet": "a", "intent": "b", "rewritten_intent": None, "question_id": 1}, ("a", "b")),
        ({"snippet": "a", "intent": "b", "rewritten_intent": "c", "question_id": 1}, ("a", "c")),
        ({"code": "a # b", "code_tokens": ["a", "("], "docstring_tokens": ["b", "c"]}, ("a (", "b c")),
        ({"question": "a", "answer": 42}, ("a", "42")),
        ({"src": "a", "refs": '["a call"]'}, ("a", '["a call"]')),
    ],
)
def test_the_columns_of_known_data_sets(row, expected):
    assert read({"a.json": [row]}) == [expected]


def test_examples_keep_the_order_of_keys_that_fingerprints_hash():
    rows = [{"refs": ["b"], "x": 1, "src": "a"}]
    rows += [{"code_tokens": ["a"], "docstring_tokens": ["b"], "partition": "train", "url": "u"}]
    keys = [["id", "refs", "x", "src"], ["id", "split", *rows[1], "src", "refs"]]
    for row, expected in zip(rows, keys, strict=True):
        Path("a.jsonl").write_text(json.dumps(row))
        assert list(read_pair_file(Path("a.jsonl"))[0]) == expected


def test_a_file_to_evaluate_may_be_a_folder_of_shards_but_not_of_splits():
    Path("test1.csv").write_text("src,tgt\na,b\n")
    Path("test2.csv").write_text("src,tgt\nc,d\n")
    assert [(example["id"], example["src"]) for example in read_pair_file(Path())] == [(1, "a"), (2, "c")]
    Path("train.csv").write_text("src,tgt\ne,f\n")
    with pytest.raises(InputError, match="several splits"):
        read_pair_file(Path())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.src": "1\n2\n", "a.tgt": "1\n"}, "has 2 lines and .* has 1"),
        ({"a.src": "1\n"}, "no a.tgt beside it"),
        ({"a.src": "\n", "a.tgt": "\n"}, "no examples"),
        ({"a.jsonl": '{"src": "x", "refs": []}\n{"refs": []}'}, "line 2: it lacks 'src'"),
        ({"a.jsonl": '{"src": ["x"], "refs": []}'}, 'line 1: "src" must be a string'),
        ({"a.json": "[1]"}, "record 1: expected an object"),
        ({"a.txt": "1\t2\ta\tb\t0\n1\t2\ta\n"}, "line 2: expected CodeNN's"),
        ({"a.tsv": "english\tgerman\nA dog\tEin Hund\n"}, "--fields src=COLUMN refs=COLUMN(?s:.*)german: 'Ein Hund'"),
        ({"a.csv": "context,question,answer\na,b,c\n"}, "which column holds src"),
    ],
)
def test_a_bad_file_is_named(files, message):
    with pytest.raises(InputError, match=message):
        read(files)
