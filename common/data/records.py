"""A file as records, whatever its format: JSON, a table, Parquet, Arrow or parallel text."""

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
from typing import Any, NamedTuple

from common.data.splits import split_in_name
from common.errors import InputError, require
from common.files import parse_json, parse_json_lines, read_text

Row = dict[str, Any]
MOST_REFERENCES = 1000  # of one example
_MOST_COLUMNS = 1000
_LONGEST_OUTPUT = 10**4  # characters

# A whole object on the first line, and then more.
_JSON_LINES = re.compile(r"\s*\{.*\}[^\S\n]*\n\s*[^\s,}\]]")
# In NumPy's printed form, matches `array(` and `dtype=...)`, or else one value and the colon that may follow it.
_PRINTED = re.compile(
    r"""array\(|(?:dtype=[^)]*)?\)[\s,]*|(b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*"|[\]}]|[\w.+-]+)\s*(:)?[\s,]*"""
)


@dataclass(slots=True)
class Record:
    """One row of a file."""

    values: Row
    where: str  # the file and line, for messages
    number: int  # its id, if it has no other
    split: Any = None  # the split that the file gives this row, if any
    in_table: bool = False  # then all values are text, even lists and objects
    file: Path = Path()  # relative to the folder that the user named
    columns: dict[str, list[str]] = field(default_factory=dict)  # the columns that hold each field

    def get(self, column: str) -> Any:
        """The column's value, or None. Dots reach into nested values."""
        if column not in self.values and "." in column:
            parent, _, key = column.rpartition(".")
            return _inside(self.get(parent), key)
        value = self.values.get(column)
        return parse_cell(value) if self.in_table else value

    def is_marked(self, column: str) -> bool:
        return str(self.values.get(column)).lower() in ("true", "1")

    def text(self, name: str) -> str:
        """A field that is one text. Several columns give a line each."""
        lines = map(self._text, self.columns.get(name, []))
        return "\n".join(filter(None, lines))

    def texts(self, name: str) -> list[str]:
        """A field that is several texts: one from each column, or from each item of a list."""
        columns = self.columns.get(name, [])
        texts = []
        for column in columns:
            if isinstance(self.get(column), list) and not column.endswith("tokens"):
                texts += self._strings(column)
            elif self._text(column) or len(columns) == 1:
                texts.append(self._text(column))
        return texts

    def _text(self, column: str) -> str:
        value = self.get(column)
        if isinstance(value, list) and column.endswith("tokens"):
            return " ".join(self._strings(column))
        value = self.values.get(column, value)  # a cell that only looks like a list is text too
        if value is not None and type(value) not in (str, int, float):
            raise InputError(f'{self.where}: "{column}" must be a string. Name a column of text with --fields')
        return "" if value is None else str(value)

    def _strings(self, column: str) -> list[str]:
        items = self.get(column)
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


def parse_cell(cell: Any) -> Any:
    """Parse a cell that holds a list or an object, as JSON or as `datasets` and pandas print it. Others stay."""
    if re.match(r"""\[\s*(['"{\]]|array)|\{\s*['"]""", cell or ""):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy leaves out the commas, so put one after every value.
            spelled = _PRINTED.sub(lambda match: match[1] + (match[2] or ",") if match[1] else "", cell)
            [cell] = ast.literal_eval(spelled)
    return cell


def first_item(value: Any) -> Any:
    """A list's first item. Anything else stays as it is."""
    return value[0] if isinstance(value, list) and value else value


def is_array_of_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def check_outputs(texts: list[str], where: str) -> None:
    """A batch is padded to its most and longest references, so a stray example could fill the memory."""
    if len(texts) > MOST_REFERENCES:
        raise InputError(f"{where}: it has over {MOST_REFERENCES:,} references, which is the limit")
    if any(len(text) > _LONGEST_OUTPUT for text in texts):
        raise InputError(f"{where}: a text of over {_LONGEST_OUTPUT:,} characters is too long to learn. Shorten it")


def check_width(columns: int, path: Path) -> None:
    if columns > _MOST_COLUMNS:
        raise InputError(f"{path}: it has {columns:,} columns, and the limit is {_MOST_COLUMNS:,}")


def as_records(rows: Iterable[Any], path: Path, unit: str = "line", numbered: bool = False) -> list[Record]:
    """Rows are numbered from 1. With `numbered`, each is already a pair (number, row)."""
    records = []
    for number, row in rows if numbered else enumerate(rows, 1):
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
        return as_records(parse_json_lines(text, path), path, numbered=True)
    document = parse_json(text, path)
    if isinstance(document, list):
        objects = [{"text": row} if isinstance(row, str) else row for row in document]
        return as_records(objects, path, "record")
    try:
        records = unpack(document, path)
        arrays = {key: rows for key, rows in document.items() if is_array_of_objects(rows)}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: a field is missing, or of the wrong kind ({error})") from error
    if records is not None:
        return records
    if list(arrays) == ["data"]:
        return as_records(arrays["data"], path, "record")
    if not any(map(split_in_name, arrays)):
        return as_records([document], path)

    records = []
    for key, rows in arrays.items():
        for record in as_records(rows, path, f"{key} record"):
            record.split = split_in_name(key) or key
            records.append(record)
    return records


def is_columnar(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".arrow")


def columnar_records(path: Path) -> list[Record]:
    """A Parquet file, or an Arrow stream as `save_to_disk` of `datasets` writes it."""
    is_arrow = path.suffix.lower() == ".arrow"
    library = require("pyarrow.ipc" if is_arrow else "pyarrow.parquet", "parquet")
    try:
        table = library.open_stream(path.read_bytes()).read_all() if is_arrow else library.ParquetFile(path).read()
        rows = table.to_pylist()
    except Exception as error:  # a damaged file can raise nearly anything
        raise InputError(f"{path}: cannot read it as {'Arrow' if is_arrow else 'Parquet'} ({error})") from error
    return as_records(rows, path, "row")


def parallel_records(files: dict[str, Path]) -> list[Record]:
    """Line n of every file makes record n. A file may have extra lines only if they are blank."""
    sides = {path: read_text(path).removesuffix("\n").split("\n") for path in files.values()}
    rows = [dict(zip(files, lines, strict=True)) for lines in zip(*sides.values(), strict=False)]
    counts = " and ".join(f"{path} has {len(lines):,} lines" for path, lines in sides.items())
    for lines in sides.values():
        if "".join(lines[len(rows) :]).strip():
            raise InputError(f"{counts}. Align them")
    print(counts)
    return as_records(rows, next(iter(sides)))


def plain_name(column: str) -> str:
    """Column names are compared in this form."""
    return re.sub(r"[ -]", "_", column.strip().lower())


class Header(NamedTuple):
    line: int  # 0 for a table without a header
    delimiter: str
    names: list[str]


def _rows(text: str, delimiter: str, **options: Any) -> Any:
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole article
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **options)


def possible_headers(text: str, path: Path) -> Iterable[Header]:
    """Each of the first lines, cut at each delimiter. A title may stand above the real header."""
    delimiters = "\t,;|" if ".tsv" in path.suffixes else ",;\t|"  # a table of one column takes the first
    for number, line in enumerate(text.split("\n", 20)[:20], 1):
        for delimiter in delimiters:
            cells = next(_rows(line + "\n", delimiter))
            yield Header(number, delimiter, list(map(plain_name, cells)))


def numbered_header(text: str) -> Header:
    """For a table without a header: its columns are called 1, 2 and so on."""
    text = text.strip("\n")
    first = text.partition("\n")[0]
    delimiter = "\t" if "\t" in first else max(",;|", key=first.count)
    cells = next(_rows(text, delimiter))
    return Header(0, delimiter, [str(n + 1) for n in range(len(cells))])


def table_records(text: str, path: Path, header: Header, keep_blanks: bool = False) -> list[Record]:
    """With `keep_blanks`, a row of empty cells is a record too. In a table of one column, that is a blank line."""
    check_width(sum(map(bool, header.names)), path)
    names: list[str] = []
    width = 0  # as far as the last column with a name
    for position, name in enumerate(header.names, 1):
        if name:
            width = position
        if name and name in names:  # caption,caption are numbered columns
            name += f"_{position}"
        names.append(name)
    below = text.split("\n", header.line)[header.line :]
    body = "".join(below).rstrip("\n")
    if header.line > 1:
        print(f"{path}: taking line {header.line} as the header, and passing over the lines above it")

    stray_quote = _line_of_stray_quote(body, header)
    advice = f"Quote a text that holds {header.delimiter!r} or '\"', and double the quotes inside it"
    if stray_quote and header.delimiter == ",":
        raise InputError(f"{path}, line {stray_quote}: a text opens with a quote, and does not end with it. {advice}")
    quoting: int = csv.QUOTE_MINIMAL
    if stray_quote:
        print(f"{path}: taking quotes as part of the text, as line {stray_quote} has a stray one")
        quoting = csv.QUOTE_NONE
    csv_rows = _rows(body, header.delimiter, strict=True, quoting=quoting)

    records: list[Record] = []
    line = header.line + 1  # where the next row starts
    try:
        for row in csv_rows:
            cells = [cell.strip() for cell in row or [""]]
            where = f"{path}, line {line}"
            if any(cells[width:]):
                raise InputError(f"{where}: expected the columns {', '.join(names[:width])}, and found more. {advice}")
            if len(cells) < width:
                where += f" has {len(cells)} of {width} columns"
            repeats_header = header.line and list(map(plain_name, cells)) == header.names  # as joined files do
            is_kept = any(cells) or (keep_blanks and len(cells) >= width)
            if is_kept and not repeats_header:
                values = dict(zip(names, cells, strict=False))
                records.append(Record(values, where, len(records) + 1, in_table=True))
            line = header.line + csv_rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. {advice}") from error
    return records


def _line_of_stray_quote(body: str, header: Header) -> int | None:
    """The first line with an unclosed quote, if each line is a whole row. Such a file uses no quoting."""
    lines = body.split("\n")
    delimiters = len(header.names) - 1
    if any(line.count(header.delimiter) != delimiters for line in lines if line.strip()):
        return None
    for number, (line, following) in enumerate(pairwise([*lines, ""]), header.line + 1):
        # A quoted text of two lines can by chance have a row's number of commas in each, but hardly of tabs.
        goes_on = header.delimiter != "\t" and line.count('"') % 2 and following.count('"') % 2
        cells = map(str.strip, line.split(header.delimiter))
        is_open = any(cell.startswith('"') and not re.fullmatch(r'("[^"]*")+', cell) for cell in cells)
        if is_open and not goes_on:
            return number
    return None
