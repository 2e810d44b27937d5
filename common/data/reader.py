"""The one reader of data: it finds the files, reads their records, matches columns to fields and sorts the splits."""

import re
import shlex
from itertools import chain
from pathlib import Path
from typing import ClassVar

from common.data.folders import find_files
from common.data.records import (
    Header,
    Record,
    Row,
    as_records,
    is_json,
    json_records,
    parquet_records,
    plain_name,
    possible_headers,
    table_records,
)
from common.data.splits import Example, Splits, split_named
from common.errors import InputError
from common.files import all_lines, read_text

_OTHER_SPLIT_COLUMNS = ("partition", "set", "subset", "fold")  # these count only if they hold names of splits


class Reader:
    """Each task's files.py says in a subclass what its fields are called, and what they mean."""

    # Each field's usual columns as patterns, best first. Two columns that match one pattern are a question to the user.
    usual_columns: ClassVar[dict[str, tuple[str, ...]]]
    usual_files: str  # a pattern for the names of its data files
    input_field: ClassVar[str]
    output_field: ClassVar[str]

    def __init__(self, fields: tuple[str, ...], need_output: bool = True) -> None:
        self.need_output = need_output
        self.given: dict[str, list[str]] = {}
        for entry in fields:
            name, _, column = entry.partition("=")
            if name not in self.usual_columns or not column:
                names = ", ".join(self.usual_columns)
                raise InputError(f"--fields {entry}: write NAME=COLUMN, where NAME is one of {names}")
            self.given.setdefault(name, []).append(column)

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
        for named, files in find_files(path, self.usual_files).items():
            # The outputs of a test set are often withheld.
            for_training = named in (None, "train")
            records = self._read(files, path, need_output=for_training, strict=for_training)
            if not records:
                splits.setdefault(named or "train", [])
            for record, split in zip(records, _splits_of(records, named), strict=True):
                splits.setdefault(split, []).append(record.values)

        for name in ("valid", "test"):
            if splits.get(name) and not any(self.has_output(example) for example in splits[name]):
                print(f'Passed over the {name} split, as none of its examples has "{self.output_field}"')
                del splits[name]
        return splits

    def has_output(self, example: Example) -> bool:
        return any(example[self.output_field])

    def read_examples(self, path: Path) -> list[Example]:
        """All the examples of a file, or of a folder of shards."""
        found = find_files(path, self.usual_files)
        if len(found) > 1:
            raise InputError(f"{path}: it holds several splits. Name the file or folder of one")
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
            columns = self._match(shard, path, required, strict)
            print(f"Read {len(shard):,} records from {path}: {_as_flag(columns)}")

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
        fields_found, short_names = self._header_score(header)
        if fields_found < 2 and self.given.get(self.input_field, [""])[0] in map(str, range(1, 100)):
            delimiter = "\t" if "\t" in text else ","  # columns by number: there is no header
            width = len(text.strip().partition("\n")[0].split(delimiter))
            return table_records(text, path, Header(0, delimiter, [str(n + 1) for n in range(width)]))

        # Inputs to predict may be plain lines, and one of code, such as "select id, text from t", is no header.
        named_as_table = re.search(r"\.[ct]sv(\.gz)?$", path.name.lower())
        only_names = short_names > 1 and not re.match(r".*\w \w", text)
        starts_as_table = header.line == 1 and fields_found and (only_names or self.given)
        if self.need_output or named_as_table or starts_as_table:
            return table_records(text, path, header)
        print(f"{path}: taking each line as one input")
        return as_records(enumerate(({self.input_field: line} for line in all_lines(text)), 1), path)

    def _header_score(self, header: Header) -> tuple[int, int]:
        """How many of the input and the output it names. Among equals, a row of nothing but short names is best."""
        found = 0
        for name in (self.input_field, self.output_field):
            given = [plain_name(column) for column in self.given.get(name, [])]
            named = any(column in header.names or column.partition(".")[0] in header.names for column in given)
            found += named or bool(self.usual_matches(name, header.names))
        if all(re.fullmatch(r"[\w.]{0,24}", name) for name in header.names):
            return found, len(set(header.names) - {""})
        return found, 0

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
        if len({plain_name(column).rstrip("_0123456789") for column in matches}) > 1:
            return []
        return matches

    def _match(self, records: list[Record], path: Path, required: list[str], strict: bool) -> dict[str, list[str]]:
        """The columns of each field. Unless `strict`, the file may lack a column that --fields names for another."""
        columns = _column_names(records)
        listing = f"Its columns are {', '.join(columns[:40])}"
        spellings = {plain_name(column): column for column in columns} | {column: column for column in columns}

        chosen = {}
        for name, wanted in self.given.items():
            wanted = [spellings.get(column) or spellings.get(plain_name(column), column) for column in wanted]
            absent = [c for c in wanted if c not in columns and all(r.get(c) is None for r in records)]
            if not absent:
                chosen[name] = wanted
            elif strict or (name in required and name not in columns):
                raise InputError(f"--fields {name}={absent[0]}: {path} has no such column. {listing}")

        for name in self.usual_columns:
            taken = list(chain(*chosen.values()))
            if name not in chosen and (found := self.choose(name, [c for c in columns if c not in taken])):
                chosen[name] = found
        chosen = {name: chosen[name] for name in self.usual_columns if name in chosen}

        unclear = [name for name in required if name not in chosen]
        if unclear:
            # Suggest a column that matched, or else the first unused one that holds words.
            suggested = dict(self.given)
            for name in unclear:
                taken = list(chain(*chosen.values(), *suggested.values()))
                unused = [column for column in columns if column not in taken]
                with_words = [column for column in unused if _holds_words(records[0], column)]
                suggested[name] = (self.usual_matches(name, unused) or with_words or unused or ["COLUMN"])[:1]
            advice = f"Say which, for example with --fields {_as_flag(suggested)}"
            if records[0].in_table and not chosen:
                advice = f"In a table with no header they are 1, 2 and so on. {advice}"
            raise InputError(f"{path}: cannot tell which column holds {' and '.join(unclear)}. {listing}. {advice}")
        return chosen


def _column_names(records: list[Record]) -> list[str]:
    """All columns, and with dots the keys inside them."""
    columns = list(dict.fromkeys(column for record in records for column in record.values))
    for column in columns.copy():
        value = records[0].get(column)
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, dict):
            columns += [f"{column}.{key}" for key in value]
    return columns


def _holds_words(record: Record, column: str) -> bool:
    value = record.get(column)
    if isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, str) and any(map(str.isalpha, value))


def _as_flag(columns: dict[str, list[str]]) -> str:
    return shlex.join(f"{name}={column}" for name in columns for column in columns[name])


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
