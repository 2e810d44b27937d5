"""The one reader of data: it finds the files, reads their records, matches columns to fields and sorts the splits."""

import re
from pathlib import Path

from common.data.fields import Columns, Fields, as_flag
from common.data.folders import find_files
from common.data.records import (
    Header,
    Record,
    Row,
    as_records,
    is_json,
    json_records,
    numbered_header,
    parquet_records,
    possible_headers,
    table_records,
)
from common.data.splits import Example, Splits, split_named
from common.errors import InputError, NoOutputs
from common.files import all_lines, read_text

_LINE_OF_NAMES = re.compile(r'[\w."]*([,;\t|] ?[\w."]+)+\n')
_OTHER_SPLIT_COLUMNS = ("partition", "set", "subset", "fold")  # these count only if they hold names of splits


class Reader(Fields):
    """Each task's files.py says in a subclass what its fields are called, and what they mean."""

    usual_files: str  # a pattern for the names of the task's data files

    def __init__(self, fields: tuple[str, ...], need_output: bool = True, keep_blanks: bool = False) -> None:
        """`keep_blanks` is for --predict, whose outputs must line up with the rows."""
        super().__init__(fields, need_output)
        self.keep_blanks = keep_blanks
        self.other_columns: set[str] = set()  # of the files read so far: those that hold neither input nor output

    def unpack(self, document: Row, path: Path) -> list[Record] | None:
        """The records of a JSON object with a structure of the task's own, or None."""
        return None

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        """The records of a text format of the task's own, or None."""
        return None

    def convert(self, records: list[Record]) -> list[Record]:
        """The records that give an example, with that example as their values."""
        raise NotImplementedError

    def read_splits(self, path: Path) -> Splits:
        """The splits that a file or folder holds, which need not be all three."""
        splits: Splits = {}
        for named, files in find_files(path, self.usual_files, "--data").items():
            # A test set's outputs are often withheld, so only training data must have every column.
            for_training = named in (None, "train")
            records = self._read(files, path, need_output=for_training and self.need_output, strict=for_training)
            if not records:
                splits.setdefault(named or "train", [])
            for record, split in zip(records, _splits_of(records, named), strict=True):
                splits.setdefault(split, []).append(record.values)

        for name in ("valid", "test"):
            if self.need_output and splits.get(name) and not any(self.has_output(example) for example in splits[name]):
                print(f'Passed over the {name} split, as none of its examples has "{self.output_field}"')
                del splits[name]
        return splits

    def has_output(self, example: Example) -> bool:
        return any(example[self.output_field])

    def identity(self, example: Example) -> str:
        """Examples that share it differ only in their output: they have one input, and no column tells them apart."""
        names = self.other_columns | self.usual_columns.keys() - {self.output_field, "id", "split"}
        return repr([example.get(name) for name in sorted(names)])

    def read_examples(self, path: Path) -> list[Example]:
        """All the examples of a file, or of a folder of shards."""
        flag = "--eval-files" if self.need_output else "--predict"
        found = find_files(path, self.usual_files, flag)
        if len(found) > 1:
            raise InputError(f"{flag} {path}: it holds several splits. Name the file or folder of one")
        [files] = found.values()
        records = self._read(files, path, self.need_output, strict=False)
        marks = {split_named(record.split) or "" for record in records} - {""}
        if len(marks) > 1 and self.need_output:
            print(f"Warning: {path} marks rows as {' and '.join(sorted(marks))}, and all are taken together")
        return [record.values for record in records]

    def _read(self, files: list[Path], root: Path, need_output: bool, strict: bool) -> list[Record]:
        required = [self.input_field]
        if need_output:
            required.append(self.output_field)
        records: list[Record] = []
        for path in files:
            shard = self._records(path)
            if not shard:
                raise InputError(f"{path}: it holds no examples")
            columns = self.match(shard, path, required, strict)
            print(f"Read {len(shard):,} records from {path}: {as_flag(columns)}")
            self.other_columns |= _other_columns(shard, columns)

            file = path.relative_to(root if root.is_dir() else root.parent)
            # In a split's folder each shard counts from 1, as the fingerprints of stored runs have it.
            first_number = 0 if split_named(file.parent) else len(records)
            for record in shard:
                record.columns = columns
                record.file = file
                record.number += first_number
                _check_and_mark(record, required)
            records += shard
        return self.convert(records)

    def _records(self, path: Path) -> list[Record]:
        if path.suffix.lower() == ".parquet":
            return parquet_records(path)
        text = read_text(path)
        if not text.strip():
            return []
        records = self.read_own_format(text, path)
        if records is not None:
            return records
        if is_json(text, path):
            return json_records(text, path, self.unpack)

        header = max(possible_headers(text, path), key=self._header_score)
        fields_named, short_names = self._header_score(header)
        if fields_named < 2 and re.fullmatch(r"[1-9]\d?", self.given.get(self.input_field, [""])[0]):
            return table_records(text, path, numbered_header(text), self.keep_blanks)
        if re.search(r"\.[ct]sv(\.gz)?$", path.name.lower()):
            return table_records(text, path, header, self.keep_blanks)

        if self.need_output:
            if not fields_named and short_names < 2:
                raise NoOutputs(
                    f"{path}: not a format that seqrl reads (see docs/data.md). If it is a table with no header, "
                    f"number its columns: --fields {self.input_field}=1 {self.output_field}=2"
                )
            return table_records(text, path, header)

        # Inputs to predict may be plain lines, and one of code, such as "select id, text from t", is no header.
        if header.line == 1 and fields_named and (self.given or _LINE_OF_NAMES.match(text)):
            return table_records(text, path, header, self.keep_blanks)
        print(f"{path}: taking each line as one input")
        rows = [{self.input_field: line} for line in all_lines(text)]
        return as_records(enumerate(rows, 1), path)

    def _header_score(self, header: Header) -> tuple[int, int]:
        """The header names the input and the output. Failing that, it is the widest row of short texts."""
        short_names = 0
        if all(len(name) <= 30 for name in header.names):
            short_names = len(set(header.names) - {""})
        return self.count_named(header.names), short_names


def _other_columns(records: list[Record], columns: Columns) -> set[str]:
    """A column of ids is among them, also as "id"."""
    texts = [column for name in columns.keys() - {"id"} for column in columns[name]]
    with_parents = {*texts, *(column.partition(".")[0] for column in texts)}
    others = {column for record in records for column in record.values} - with_parents
    return others | (columns.keys() & {"id"})


def _check_and_mark(record: Record, required: list[str]) -> None:
    for name in required:
        columns = record.columns[name]
        if not any(column in record.values or column.partition(".")[0] in record.values for column in columns):
            raise InputError(f"{record.where}: it lacks {columns[0]!r}")

    # Its own column can take a record out of the training split, but not put it in.
    if record.split in (None, "train"):
        others = filter(split_named, map(record.values.get, _OTHER_SPLIT_COLUMNS))
        record.split = record.text("split") or next(others, record.split)


def _splits_of(records: list[Record], named: str | None) -> list[str]:
    """Each record's split, from its own mark and from the split that its file is `named` after."""
    marks = [split_named(record.split) for record in records]
    if named is None and any(record.split for record in records):
        for record, mark in zip(records, marks, strict=True):
            if mark is None:
                raise InputError(f"{record.where} has the split {record.split!r}. Use train, valid or test")

    # A test file whose rows all say "train" was cut from training data, and is still the test file.
    if named in ("valid", "test") and len(set(marks)) == 1:
        return [named] * len(records)
    splits = [mark or named or "train" for mark in marks]
    moved = len(splits) - splits.count(named or "")
    if named and moved:
        print(f"{moved:,} examples in the {named} files are marked as another split, and go there")
    return splits
