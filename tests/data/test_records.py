"""What every task's reader must do alike: folders, splits, tables, and the choice of columns."""

import json
import re
import sys
from pathlib import Path

import pytest
from captions.loading import read_captions, read_pairs, read_questions

from common.errors import InputError
from common.pairs.files import PairReader
from common.questions.files import QuestionReader


class Task:
    """A reader, and the usual names of its input and output columns."""

    def __init__(self, reader, input_field, input_column, output_column):
        self.reader = reader
        self.input_field = input_field
        self.columns = [input_column, output_column]
        self.output_field = "question" if output_column == "question" else "refs"

    def row(self, name, **extra):
        return dict(zip(self.columns, [name, f"out {name}"], strict=True)) | extra

    def write(self, files):
        """Each file as JSON Lines. A row is a name, or a name and its split."""
        for file, rows in files.items():
            rows = [self.row(row) if isinstance(row, str) else self.row(row[0], split=row[1]) for row in rows]
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def names(self, path="."):
        splits = self.reader(Path(path))
        return {split: "".join(e[self.input_field] for e in examples) for split, examples in splits.items()}

    def table(self, text, *fields):
        """Inputs and outputs of a table in which IN and OUT stand for the usual names."""
        Path("a.txt").write_bytes(text.replace("IN", self.columns[0]).replace("OUT", self.columns[1]).encode())
        examples = self.reader(Path("a.txt"), fields)["train"]
        return [(e[self.input_field], "".join(e[self.output_field])) for e in examples]


@pytest.fixture(params=["captions", "pairs", "questions"])
def task(request):
    return {
        "captions": Task(read_captions, "id", "image", "caption"),
        "pairs": Task(read_pairs, "src", "source", "target"),
        "questions": Task(read_questions, "context", "context", "question"),
    }[request.param]


MARKED = [("a", "train"), ("b", "Val"), ("c", "test")]
ABC = {"train": "a", "valid": "b", "test": "c"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"train.jsonl": MARKED}, ABC),
        ({"train_val_test.jsonl": MARKED}, ABC),
        ({"test.jsonl": MARKED}, ABC),
        ({"train_val_test.jsonl": "abc"}, {"train": "abc"}),
        ({"train.jsonl": "a", "train2.jsonl": "b", "restval.jsonl": "c"}, {"train": "cab"}),
        ({"my_train.jsonl": "a", "dev-v1.1.json": "b", "test/x.jsonl": "c"}, ABC),
        ({"train.jsonl": "a", "dev.jsonl": [("b", "train")], "test.jsonl": [("c", "hard")]}, ABC),
        ({"annotations/train.json": "a", "annotations/val.json": "b", "annotations/test.json": "c"}, ABC),
    ],
)
def test_splits_are_neither_mixed_nor_lost(task, files, expected, capsys):
    task.write(files)
    assert task.names() == expected
    printed = capsys.readouterr().out
    assert all(f"from {file}: {task.input_field}={task.columns[0]}" in printed for file in files)


def test_another_column_gives_the_split_if_it_holds_names_of_splits(task):
    Path("a.json").write_text(json.dumps([task.row(name, partition=split) for name, split in MARKED]))
    assert task.names() == ABC
    Path("a.json").write_text(json.dumps([task.row(name, subset="SQuAD") for name in "ab"]))
    assert task.names() == {"train": "ab"}


def test_a_file_that_is_not_read_is_named(task, capsys):
    task.write({"train.jsonl": "a", "train_old.jsonl": "b", "test.jsonl": "c", "test2016.jsonl": "d"})
    assert task.names() == {"train": "a", "test": "c"}
    assert re.findall("Passed over (.*)", capsys.readouterr().out) == ["test2016.jsonl", "train_old.jsonl"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train-v1.0.jsonl": "a", "train-v1.1.jsonl": "b"}, "holds both"),
        ({"train2014.jsonl": "a", "train2017.jsonl": "b"}, "holds both"),
        ({"train.jsonl": "a", "val.jsonl": "b", "dev.jsonl": "c"}, "holds both"),
        ({"all.jsonl": "a", "test.jsonl": "b"}, "holds both"),
        ({"train.jsonl": "a", "valid.jsonl": ""}, "valid.jsonl: it holds no examples"),
        ({"a.jsonl": [("a", "train"), ("b", "holdout")]}, "line 2 has the split 'holdout'"),
        ({"a.jsonl": [("a", "train"), "b"]}, "line 2 has the split None"),
        ({"notes.md": ""}, "found no train.jsonl or its like"),
    ],
)
def test_an_unclear_folder_is_refused(task, files, message):
    task.write(files)
    with pytest.raises(InputError, match=message):
        task.names()


def test_an_object_of_splits_loses_none(task):
    Path("a.json").write_text(json.dumps({"train": [task.row("a")], "holdout": [task.row("b")]}))
    with pytest.raises(InputError, match="the split 'holdout'"):
        task.names()


def test_a_split_without_outputs_is_passed_over(task, capsys):
    task.write({"train.jsonl": "a"})
    Path("test.csv").write_text(f"{task.columns[0]}\nb\n")
    assert task.names() == {"train": "a"}
    assert "Passed over the test split" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "outputs"),
    [
        ('IN\tOUT\na\t"Open sign\nb\tdog\nc\ta pizza of 12"\n', ['"Open sign', "dog", 'a pizza of 12"']),
        ('IN\tOUT\na\t"Open\nb\t12"\n', ['"Open', '12"']),
        ('IN|OUT\na|"Hi" he said\nb|"Bye"\n', ['"Hi" he said', '"Bye"']),
        ('IN\tOUT\na\t"x ""y"""\nb\t"two\nlines"\n', ['x "y"', "two\nlines"]),
        ('IN,OUT\na,"two\nlines, here"\n', ["two\nlines, here"]),
        ("IN\tOUT\na\tstray\rreturn\nb\tdog\n", ["stray return", "dog"]),
        ("My data;\n;\nsep=;\n IN ;OUT;\na;x, y;\n;;\nIN;OUT;\nb;z\n", ["x, y", "z"]),
        ("IN,OUT\na,[1] is cited\nb,['tis] so\n", ["[1] is cited", "['tis] so"]),
        ("IN,OUT\na,['x' __import__('os')]\n", ["['x' __import__('os')]"]),
    ],
)
def test_tables(task, text, outputs):
    assert task.table(text) == list(zip("abc", outputs, strict=False))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("IN,OUT,\na,A dog, wet and happy\n", "line 2: expected the columns .* and found more"),
        ("IN|n|OUT\na|0|x\nb|1   y\n", "line 3 has 2 of 3 columns"),
        ('IN,OUT\na,"Open sign\nb,dog\nc,a pizza of 12"\n', "line 2: a text opens with a quote"),
        ('IN,OUT\na,"x, y\nb,z\n', "line 2: unexpected end"),
        ("hello", "not a format"),
    ],
)
def test_a_broken_row_is_named(task, text, message):
    with pytest.raises(InputError, match=f"a.txt.*{message}"):
        task.table(text)


def test_a_cell_may_hold_a_whole_article():
    Path("a.csv").write_text(f"article,summary\n{'word ' * 50_000}end,short\n")
    assert len(read_pairs(Path("a.csv"))["train"][0]["src"]) == 250_003


def test_the_refusal_lists_the_columns_with_their_first_values_and_guesses_nothing(task):
    with pytest.raises(InputError) as error:
        task.table(f"Title\nrow,Left (DE),right\n1,,{'x' * 99}\n2,b,y\n")
    advice, *columns = str(error.value).splitlines()
    assert re.findall(r"=(\w+)", advice) == ["COLUMN", "COLUMN"]
    assert columns == ["  row: '1'", "  left_(de): 'b'", f"  right: '{'x' * 59}"]


def test_columns_go_by_number_in_a_table_with_no_header(task):
    fields = [f"{task.input_field}=3", f"{task.output_field}=1"]
    assert task.table("x\t1\ta\ny\t2\tb\n", *fields) == [("a", "x"), ("b", "y")]


@pytest.mark.parametrize(
    ("fields", "message"),
    [("split", "write NAME=COLUMN"), ("colour=a", "NAME is one of"), ("split=part", "no such column. Its columns are")],
)
def test_bad_fields_are_refused(task, fields, message):
    with pytest.raises(InputError, match=f"--fields {fields}: .*{message}"):
        task.table("IN,OUT\na,x\n", fields)


@pytest.mark.parametrize(("reader", "name"), [(PairReader, "src"), (QuestionReader, "context")])
def test_inputs_to_predict(reader, name):
    def inputs(file, text, *fields):
        Path(file).write_bytes(text.encode())
        return [example[name] for example in reader(fields, need_output=False, keep_blanks=True).read_examples(file)]

    assert inputs("a.json", json.dumps([{"text": "a"}, {"text": "b"}], indent=1)) == ["a", "b"]
    assert inputs("a.json", '["a", "b"]') == ["a", "b"]
    assert inputs("a.csv", "text\na\nb\n") == inputs("a.txt", "n,text\n1,a\n2,b\n") == ["a", "b"]
    assert inputs("a.csv", "text\na\n\nb\n") == ["a", "", "b"]
    assert inputs("a.txt", "a\rb\n\nc\n") == ["a b", "", "c"]
    for first in ("text", "[Applause] text", "select id, text, source from t"):
        assert inputs("a.txt", f"{first}\nb\n") == [first, "b"]

    # The --fields of the training data may stay on the command line.
    fields = [f"{name}=body", "split=part"]
    assert inputs("a.csv", "body\na\n", *fields) == inputs("a.jsonl", json.dumps({name: "a"}), *fields) == ["a"]
    assert inputs("a.txt", "a\n", *fields) == ["a"]


def test_a_missing_file_is_named_with_its_flag():
    readers = {"--data": read_pairs, "--predict": PairReader().read_examples}
    readers["--eval-files"] = lambda path: PairReader().read_examples(path, "--eval-files")
    for flag, read in readers.items():
        with pytest.raises(InputError, match=f"^{flag} nowhere: no such file or folder"):
            read(Path("nowhere"))


def test_parquet_problems_are_named(monkeypatch):
    Path("a.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(InputError, match=r"a\.parquet: cannot read it as Parquet"):
        read_pairs(Path("a.parquet"))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"\[parquet\]"):
        read_pairs(Path("a.parquet"))


def test_too_many_columns_or_references_are_refused():
    Path("a.csv").write_text("image,caption," + ",".join(f"x{n}" for n in range(1000)) + "\na,b\n")
    with pytest.raises(InputError, match="the limit is 1,000"):
        read_captions("a.csv")
    Path("a.json").write_text(json.dumps({"id": "a", "refs": ["b"] * 1001}))
    with pytest.raises(InputError, match="over 1,000 references"):
        read_captions("a.json")
