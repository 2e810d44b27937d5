"""A file as records, whatever its format: JSON, a table, Parquet or parallel text."""

import ast
import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from common.data.splits import split_in_name
from common.errors import InputError, require
from common.files import aligned_lines, parse_json, parse_json_lines

Row = dict[str, Any]
_MOST_COLUMNS = 1000

# A whole object on the first line, and then more.
_JSON_LINES = re.compile(r"\s*\{.*\}[^\S\n]*\n\s*[^\s,}\]]")
# In what NumPy prints: the wrapping of an array, or else a value and the colon that may follow it.
_PRINTED = re.compile(
    r"""array\(|(?:dtype=[^)]*)?\)[\s,]*|(b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*"|[\]}]|[\w.+-]+)\s*(:)?[\s,]*"""
)


@dataclass(slots=True)
class Record:
    """One row of a file."""

    values: Row
    where: str  # the file and line, for messages
    number: int  # its id, if it has no other
    split: Any = None  # as the file itself marks it
    in_table: bool = False  # then all values are text, even lists and objects
    file: Path = Path()  # below the folder that the user named
    columns: dict[str, list[str]] = field(default_factory=dict)  # the columns that hold each field

    def get(self, column: str) -> Any:
        """The column's value, or None. Dots reach into nested values."""
        if column not in self.values and "." in column:
            parent, _, key = column.rpartition(".")
            return _inside(self.get(parent), key)
        if self.in_table:
            return _parse_cell(self.values.get(column))
        return self.values.get(column)

    def is_marked(self, column: str) -> bool:
        return str(self.values.get(column)).lower() in ("true", "1")

    def text(self, name: str) -> str:
        """A field that is one text. Several columns give a line each."""
        parts = [self._text(column) for column in self.columns.get(name, [])]
        return "\n".join(filter(None, parts))

    def texts(self, name: str) -> list[str]:
        """A field that is several texts: one from each column, or from each item of a list."""
        columns = self.columns.get(name, [])
        texts = []
        for column in columns:
            value = self.get(column)
            if isinstance(value, list) and not column.endswith("tokens"):
                texts += self._strings(value, column)
            elif self._text(column) or len(columns) == 1:
                texts.append(self._text(column))
        return texts

    def _text(self, column: str) -> str:
        value = self.get(column)
        if isinstance(value, list) and column.endswith("tokens"):
            return " ".join(self._strings(value, column))
        value = self.values.get(column, value)  # a cell that only looks like a list is text too
        if value is None:
            return ""
        if type(value) not in (str, int, float):
            raise InputError(f'{self.where}: "{column}" must be a string. Name a column of text with --fields')
        return str(value)

    def _strings(self, items: list[Any], column: str) -> list[str]:
        if not all(isinstance(item, str) for item in items):
            raise InputError(f'{self.where}: "{column}" must be a list of strings. Name one with --fields')
        return items


def _inside(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return value.get(key)
    if not isinstance(value, list):
        return None
    if key.isdecimal():
        return dict(enumerate(value)).get(int(key))
    return [_inside(item, key) for item in value]


def _parse_cell(cell: Any) -> Any:
    """The list or object that a cell spells, or else the cell. `datasets` and pandas write them as NumPy prints."""
    if not re.match(r"""\[\s*(['"{\]]|array)|\{\s*['"]""", cell or ""):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy leaves out the commas, so put one after every value.
    python = _PRINTED.sub(lambda match: match[1] + (match[2] or ",") if match[1] else "", cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        [value] = ast.literal_eval(python)
        return value
    return cell


def as_records(rows: Iterable[tuple[int, Any]], path: Path, unit: str = "line") -> list[Record]:
    """Records from numbered rows."""
    records = []
    for number, row in rows:
        where = f"{path}, {unit} {number}"
        if not isinstance(row, dict):
            raise InputError(f"{where}: expected an object with named fields")
        records.append(Record(row, where, number))
    return records


def is_json(text: str, path: Path) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text) or re.search(r"\.jsonl?(\.gz)?$", path.name.lower()))


def json_records(text: str, path: Path, unpack: Callable[[Row, Path], list[Record] | None]) -> list[Record]:
    """JSON Lines, an array, an object of splits, or an object with a structure that `unpack` knows."""
    if _JSON_LINES.match(text):
        return as_records(parse_json_lines(text, path), path)
    document = parse_json(text, path)
    if isinstance(document, list):
        rows = [{"text": row} if isinstance(row, str) else row for row in document]
        return as_records(enumerate(rows, 1), path, "record")
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected a JSON array or object")

    try:
        records = unpack(document, path)
    except KeyError as error:
        raise InputError(f"{path}: the field {error} is missing") from error
    except (TypeError, AttributeError) as error:
        raise InputError(f"{path}: a value is of the wrong kind ({error})") from error
    if records is not None:
        return records

    arrays = {key: rows for key, rows in document.items() if is_array_of_objects(rows)}
    if list(arrays) == ["data"]:
        return as_records(enumerate(arrays["data"], 1), path, "record")
    if not any(map(split_in_name, arrays)):
        return as_records([(1, document)], path)
    records = []
    for key, rows in arrays.items():
        for record in as_records(enumerate(rows, 1), path, f"{key} record"):
            record.split = split_in_name(key) or key
            records.append(record)
    return records


def is_array_of_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def parquet_records(path: Path) -> list[Record]:
    arrow = require("pyarrow", "parquet")
    try:
        rows = require("pyarrow.parquet", "parquet").ParquetFile(path).read().to_pylist()
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read it as Parquet ({error})") from error
    return as_records(enumerate(rows, 1), path, "row")


def parallel_records(files: dict[str, Path]) -> list[Record]:
    """Line n of all the files is record n."""
    paths = list(files.values())
    if len(paths) > 1:
        print(f"Aligning {' with '.join(map(str, paths))}")
    rows = (dict(zip(files, lines, strict=True)) for lines in aligned_lines(*paths))
    return as_records(enumerate(rows, 1), paths[0])


def plain_name(column: str) -> str:
    """Column names are compared in this form."""
    return re.sub(r"[ -]", "_", column.strip().lower())


def _rows(text: str, delimiter: str, **options: Any) -> Any:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole article
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **options)


@dataclass
class Header:
    line: int  # 0 for a table without one
    delimiter: str
    names: list[str]


def possible_headers(text: str, path: Path) -> list[Header]:
    """Each of the first lines, cut at each delimiter. A title may stand above the real header."""
    delimiters = "\t,;|" if ".tsv" in path.suffixes else ",;\t|"  # a table of one column takes the first
    headers = []
    for number, line in enumerate(text.split("\n", 20)[:20], 1):
        for delimiter in delimiters:
            cells = next(_rows(line + "\n", delimiter))
            headers.append(Header(number, delimiter, list(map(plain_name, cells))))
    return headers


def numbered_header(text: str) -> Header:
    """For a table without one: its columns are called 1, 2 and so on."""
    first = text.strip("\n").partition("\n")[0]
    delimiter = "\t" if "\t" in first else max(",;|", key=first.count)
    width = len(next(_rows(text.strip("\n"), delimiter)))
    return Header(0, delimiter, [str(n + 1) for n in range(width)])


def check_width(columns: int, path: Path) -> None:
    if columns > _MOST_COLUMNS:
        raise InputError(f"{path}: it has {columns:,} columns, and the limit is {_MOST_COLUMNS:,}")


def table_records(text: str, path: Path, header: Header, keep_blanks: bool = False) -> list[Record]:
    """With `keep_blanks`, a row of empty cells is a record too. In a table of one column, that is a blank line."""
    check_width(sum(map(bool, header.names)), path)
    names: list[str] = []
    for position, name in enumerate(header.names, 1):
        if name and name in names:  # caption,caption reads as numbered columns
            name = f"{name}_{position}"
        names.append(name)
    width = max((position for position, name in enumerate(names, 1) if name), default=0)
    body = "".join(text.split("\n", header.line)[header.line :])
    if header.line > 1:
        print(f"{path}: taking line {header.line} as the header, and passing over the lines above it")

    stray_quote = _line_of_stray_quote(body, header)
    advice = f"Quote a text that holds {header.delimiter!r} or '\"', and double the quotes inside it"
    if stray_quote and header.delimiter == ",":
        raise InputError(f"{path}, line {stray_quote}: a text opens with a quote, and does not end with it. {advice}")
    if stray_quote:
        print(f"{path}: taking quotes as part of the text, as line {stray_quote} has a stray one")
    quoting = csv.QUOTE_NONE if stray_quote else csv.QUOTE_MINIMAL
    csv_rows = _rows(body.rstrip("\n"), header.delimiter, strict=True, quoting=quoting)

    records: list[Record] = []
    long_rows = []
    line = header.line + 1  # where the next row starts
    try:
        for row in csv_rows:
            cells = [cell.strip() for cell in row or [""]]
            where = f"{path}, line {line}"
            if any(cells[width:]):
                raise InputError(f"{where}: expected the columns {', '.join(names[:width])}, and found more. {advice}")
            if len(cells) < width:
                where += f" has {len(cells)} of {width} columns"
            if header.line + csv_rows.line_num > line:
                long_rows.append(line)
            repeats_header = header.line and list(map(plain_name, cells)) == header.names  # as joined files do
            is_row = any(cells) or (keep_blanks and len(cells) >= width)
            if is_row and not repeats_header:
                records.append(Record(dict(zip(names, cells, strict=False)), where, len(records) + 1, in_table=True))
            line = header.line + csv_rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. {advice}") from error
    if not records:
        raise InputError(f"{path}: it holds no examples below its header")
    if long_rows:
        print(f"{path}: {len(long_rows):,} rows have a quoted text of several lines, first at line {long_rows[0]}")
    return records


def _line_of_stray_quote(body: str, header: Header) -> int | None:
    """Many tab-separated files quote nothing. If each line is a whole row, an opening quote must not join lines."""
    lines = body.split("\n")
    if any(line.count(header.delimiter) != len(header.names) - 1 for line in lines if line.strip()):
        return None
    for number, (line, following) in enumerate(pairwise([*lines, ""]), header.line + 1):
        # A text of two lines may hold a comma in just the right place, but hardly a tab.
        if header.delimiter != "\t" and line.count('"') % 2 and following.count('"') % 2:
            continue
        cells = map(str.strip, line.split(header.delimiter))
        if any(cell.startswith('"') and not re.fullmatch(r'("[^"]*")+', cell) for cell in cells):
            return number
    return None
