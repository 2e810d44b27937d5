"""What all tasks' readers share: reading the files, matching columns to fields, and sorting rows into splits."""

import re
import shlex
from collections.abc import Container, Iterable
from itertools import chain
from pathlib import Path
from typing import ClassVar

from common.data import records as formats
from common.data.batches import Example
from common.data.folders import find_files
from common.data.records import Header, Record, Row, first_item, plain_name
from common.data.splits import Splits, split_named
from common.errors import InputError, NoOutputs
from common.files import read_text

Fields = dict[str, list[str]]  # a field -> the columns that hold it

_LINE_OF_NAMES = re.compile(r'[\w."]*([,;\t|] ?[\w."]+)+\n')
_OTHER_SPLIT_COLUMNS = ("partition", "set", "subset", "fold")  # these count only if they hold names of splits


def _is_among(columns: Iterable[str], names: Container[str]) -> bool:
    """Whether one of the columns, or the outer column of a nested one, is among the names."""
    return any(column in names or column.partition(".")[0] in names for column in columns)


def columns_of(records: list[Record], path: Path) -> list[str]:
    """All columns, and after them the keys inside the first record's objects, as `column.key`."""
    columns = list(dict.fromkeys(column for record in records for column in record.values))
    formats.check_width(len(columns), path)
    for column in columns.copy():
        value = first_item(records[0].get(column))
        if isinstance(value, dict):
            columns += [f"{column}.{key}" for key in value]
    return columns


def first_value(records: list[Record], column: str) -> object:
    """The column's first value that is not empty, or None."""
    for record in records:
        value = record.get(column)
        if first_item(value) not in (None, "", []):
            return value
    return None


def list_columns(records: list[Record], path: Path) -> str:
    """For an error: each column, with the start of its first value."""
    lines = [f"\n  {column}: {first_value(records, column)!r:.60}" for column in columns_of(records, path)[:40]]
    return "Its columns are:" + "".join(lines)


class Reader:
    """A subclass names a task's fields and their usual columns, and turns records into examples.

    `fields` is --fields. Without `need_output`, a file may hold inputs alone. With `keep_blanks`, empty rows stay.
    """

    # For each field, patterns of its usual columns, best first. If two columns match one pattern, the user must choose.
    usual_columns: ClassVar[dict[str, tuple[str, ...]]]
    usual_files: str  # a pattern for the names of the task's data files
    input_field: str
    output_field: str

    def __init__(self, fields: tuple[str, ...] = (), need_output: bool = True, keep_blanks: bool = False) -> None:
        self.need_output = need_output
        self.keep_blanks = keep_blanks
        self.other_columns: set[str] = set()  # of the files read so far: those that hold neither input nor output
        self.given: Fields = {}
        for entry in fields:
            name, _, column = entry.partition("=")
            if name not in self.usual_columns or not column:
                names = ", ".join(self.usual_columns)
                raise InputError(f"--fields {entry}: write NAME=COLUMN, where NAME is one of {names}")
            self.given.setdefault(name, []).append(column)

    def unpack(self, document: Row, path: Path) -> list[Record] | None:
        """The records of a JSON object with a structure of the task's own, or None."""

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        """The records of a text format of the task's own, or None."""

    def convert(self, records: list[Record]) -> list[Record]:
        """The records that give an example, with that example as their values."""
        raise NotImplementedError

    def has_output(self, example: Example) -> bool:
        return any(example[self.output_field])

    def identity(self, example: Example) -> str:
        """Equal for examples that differ only in their output, and in no other column."""
        names = self.other_columns | self.usual_columns.keys() - {self.output_field, "id", "split"}
        return repr([example.get(name) for name in sorted(names)])

    def read_records(self, path: str | Path) -> dict[str, list[Record]]:
        """The records of each split that a file or folder holds. Their `split` is None if nothing names one."""
        splits: dict[str, list[Record]] = {}
        files_by_split = find_files(Path(path), self.usual_files, "--data")
        has_training_files = bool(files_by_split.keys() & {None, "train"})
        for named, files in files_by_split.items():
            # A test set's outputs are often withheld, so beside training data it need not have every column.
            is_held_out = named in ("valid", "test")
            strict = not (is_held_out and has_training_files)
            records = self._read(files, Path(path), strict and self.need_output, strict)
            marks = [split_named(record.split) for record in records]
            if is_held_out and len(set(marks)) == 1:  # a test file whose rows all say "train"
                marks = [named] * len(marks)
            must_be_marked = named is None and any(record.split for record in records)
            for record, mark in zip(records, marks, strict=True):
                if must_be_marked and not mark:
                    raise InputError(f"{record.where} has the split {record.split!r}. Use train, valid or test")
                record.split = mark or named
                splits.setdefault(record.split or "train", []).append(record)

        for name in ("valid", "test"):
            if self.need_output and name in splits and not any(self.has_output(row.values) for row in splits[name]):
                print(f'Passed over the {name} split, as none of its examples has "{self.output_field}"')
                del splits[name]
        return splits

    def read_splits(self, path: str | Path) -> Splits:
        """The examples of each split that a file or folder holds, which need not be all three."""
        return {name: [record.values for record in records] for name, records in self.read_records(path).items()}

    def read_one_split(self, path: str | Path, flag: str) -> list[Record]:
        """All the records of a file, or of a folder of shards. Errors name the `flag`."""
        files, *others = find_files(Path(path), self.usual_files, flag).values()
        if others:
            raise InputError(f"{flag} {path}: it holds several splits. Name the file or folder of one")
        return self._read(files, Path(path), self.need_output, strict=False)

    def read_examples(self, path: str | Path, flag: str = "--predict") -> list[Example]:
        return [record.values for record in self.read_one_split(path, flag)]

    def _read(self, files: list[Path], root: Path, need_output: bool, strict: bool) -> list[Record]:
        required = [self.input_field]
        if need_output:
            required.append(self.output_field)
        records: list[Record] = []
        for path in files:
            shard = self.raw_records(path)
            if not shard:
                raise InputError(f"{path}: it holds no examples")
            fields = self.match(shard, path, required, strict)
            chosen = shlex.join(f"{name}={column}" for name in fields for column in fields[name])
            print(f"Read {len(shard):,} records from {path}: {chosen}")

            others = {column for record in shard for column in record.values}
            for name in fields.keys() - {"id"}:
                others -= {column.partition(".")[0] for column in fields[name]}
            self.other_columns |= others | (fields.keys() & {"id"})

            file = path.relative_to(root if root.is_dir() else root.parent)
            # In a split's folder each shard counts from 1, as the fingerprints of stored runs have it.
            first_number = 0 if split_named(file.parent) else len(records)
            for record in shard:
                record.columns = fields
                record.file = file
                record.number += first_number
                for name in required:
                    if name in fields and not _is_among(fields[name], record.values):
                        raise InputError(f"{record.where}: it lacks {fields[name][0]!r}")
                if record.split in (None, "train"):  # a column can hold a row out, but cannot undo that
                    marks = map(record.values.get, _OTHER_SPLIT_COLUMNS)
                    other_mark = next(filter(split_named, marks), record.split)
                    record.split = record.text("split") or other_mark
            records += shard
        return self.convert(records)

    def raw_records(self, path: Path) -> list[Record]:
        """One file's rows, with the columns as they are."""
        if formats.is_columnar(path):
            return formats.columnar_records(path)
        text = read_text(path)
        if not text.strip():
            return []
        records = self.read_own_format(text, path)
        if records is not None:
            return records
        if formats.is_json(text, path):
            return formats.json_records(text, path, self.unpack)

        header = max(formats.possible_headers(text, path), key=self._header_score)
        fields_named, short_names = self._header_score(header)
        is_table = re.search(r"\.[ct]sv(\.gz)?$", path.name.lower())
        given_input, *_ = self.given.get(self.input_field, [""])
        if fields_named < 2 and re.fullmatch(r"[1-9]\d?", given_input):
            header = formats.numbered_header(text)
        elif not is_table and self.need_output and not fields_named and short_names < 2:
            raise NoOutputs(
                f"{path}: not a format that seqrl reads (see docs/data.md). If it is a table with no header, "
                f"number its columns: --fields {self.input_field}=1 {self.output_field}=2"
            )
        elif not is_table and not self.need_output:
            # Inputs may be plain lines, and one of code, such as "select id, text from t", is no header.
            has_header = header.line == 1 and fields_named and (self.given or _LINE_OF_NAMES.match(text))
            if not has_header:
                return formats.parallel_records({self.input_field: path})
        return formats.table_records(text, path, header, self.keep_blanks)

    def _header_score(self, header: Header) -> tuple[int, int]:
        """The best header names the input and the output. Among equals, it has the most names, all of them short."""
        named = 0
        for name in (self.input_field, self.output_field):
            given = map(plain_name, self.given.get(name, []))
            if _is_among(given, header.names) or self.usual_matches(name, header.names):
                named += 1
        if any(len(name) > 30 for name in header.names):
            return named, 0
        return named, len(set(header.names) - {""})

    def usual_matches(self, name: str, columns: list[str]) -> list[str]:
        """The columns that match the field's first pattern with a match. References may be numbered."""
        number = r"(_?\d+)?" if name == "refs" else ""
        for pattern in self.usual_columns[name]:
            matches = [column for column in columns if re.fullmatch(f"({pattern}){number}", plain_name(column))]
            if matches:
                return matches
        return []

    def choose(self, name: str, columns: list[str]) -> list[str]:
        """The columns that hold a field which --fields does not name. Empty if there are none, or it is unclear."""
        if name == self.output_field and not self.need_output:
            columns = [column for column in columns if column == name]
        matches = self.usual_matches(name, columns)
        unnumbered = {plain_name(column).rstrip("_0123456789") for column in matches}
        return matches if len(unnumbered) == 1 else []

    def given_columns(self, records: list[Record], path: Path, required: list[str], strict: bool) -> Fields:
        """The columns that --fields names. Unless `strict`, the file may lack one that is meant for another file."""
        columns = columns_of(records, path)
        spellings = {plain_name(column): column for column in columns}
        chosen: Fields = {}
        for name, given in self.given.items():
            wanted = [column if column in columns else spellings.get(plain_name(column), column) for column in given]
            absent = [column for column in wanted if column not in columns and first_value(records, column) is None]
            if not absent:
                chosen[name] = wanted
            elif strict or (name in required and name not in columns):
                raise InputError(
                    f"--fields {name}={absent[0]}: {path} has no such column. {list_columns(records, path)}"
                )
        return chosen

    def match(self, records: list[Record], path: Path, required: list[str], strict: bool) -> Fields:
        """Each field's columns: those that --fields names, or else the usual ones."""
        columns = columns_of(records, path)
        chosen = self.given_columns(records, path, required, strict)
        for name in self.usual_columns:
            taken = set(chain(*chosen.values()))
            unused = [column for column in columns if column not in taken]
            chosen.setdefault(name, self.choose(name, unused))

        unclear = [name for name in required if not chosen[name]]
        if unclear:
            form = " ".join(f"{name}=COLUMN" for name in unclear)
            has_none = unclear == [self.output_field] and not self.usual_matches(self.output_field, unused)
            kind = NoOutputs if has_none else InputError
            raise kind(
                f"{path}: cannot tell which column holds {' and '.join(unclear)}. Say which with --fields {form}. "
                f"In a table with no header they are 1, 2 and so on. {list_columns(records, path)}"
            )
        return {name: chosen[name] for name in self.usual_columns if chosen[name]}
