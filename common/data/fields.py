"""Which column holds which field: what --fields says, or else the column with a usual name."""

import re
import shlex
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from common.data.records import Record, check_width, plain_name
from common.errors import InputError, NoOutputs

Columns = dict[str, list[str]]  # a field -> the columns that hold it
_LISTED = 40  # columns in a message
_SHOWN = 60  # characters of each one's value


class Fields:
    # Each field's usual columns as patterns, best first. Two columns that match one pattern are a question to the user.
    usual_columns: ClassVar[dict[str, tuple[str, ...]]]
    input_field: ClassVar[str]
    output_field: ClassVar[str]

    def __init__(self, fields: tuple[str, ...], need_output: bool = True) -> None:
        self.need_output = need_output
        self.given: Columns = {}
        for entry in fields:
            name, _, column = entry.partition("=")
            if name not in self.usual_columns or not column:
                names = ", ".join(self.usual_columns)
                raise InputError(f"--fields {entry}: write NAME=COLUMN, where NAME is one of {names}")
            self.given.setdefault(name, []).append(column)

    def usual_matches(self, name: str, columns: list[str]) -> list[str]:
        """The columns that match the field's first pattern with a match. References may be numbered."""
        number = r"(_?\d+)?" if name == "refs" else ""
        for pattern in self.usual_columns[name]:
            matches = [column for column in columns if re.fullmatch(f"({pattern}){number}", plain_name(column))]
            if matches:
                return matches
        return []

    def count_named(self, header: list[str]) -> int:
        """For how many of the input and the output a table's header has a column."""
        count = 0
        for name in (self.input_field, self.output_field):
            given = {plain_name(column) for column in self.given.get(name, [])}
            given |= {column.partition(".")[0] for column in given}
            if given.intersection(header) or self.usual_matches(name, header):
                count += 1
        return count

    def choose(self, name: str, columns: list[str]) -> list[str]:
        """The columns that hold a field which --fields does not name. Empty if there are none, or it is unclear."""
        if name == self.output_field and not self.need_output:
            columns = [column for column in columns if column == name]
        matches = self.usual_matches(name, columns)
        unnumbered = {plain_name(column).rstrip("_0123456789") for column in matches}
        if len(unnumbered) > 1:
            return []
        return matches

    def match(self, records: list[Record], path: Path, required: list[str], strict: bool) -> Columns:
        """Each field's columns. Unless `strict`, the file may lack a column that --fields names for another file."""
        columns = _column_names(records, path)
        spellings = {plain_name(column): column for column in columns}

        chosen: Columns = {}
        for name, given in self.given.items():
            wanted = [column if column in columns else spellings.get(plain_name(column), column) for column in given]
            absent = [column for column in wanted if column not in columns and not _has_values(records, column)]
            if not absent:
                chosen[name] = wanted
            elif strict or (name in required and name not in columns):
                raise InputError(
                    f"--fields {name}={absent[0]}: {path} has no such column. {_listing(records, columns)}"
                )

        for name in self.usual_columns:
            if name not in chosen:
                chosen[name] = self.choose(name, _unused(columns, chosen))

        unclear = [name for name in required if not chosen[name]]
        if not unclear:
            return {name: chosen[name] for name in self.usual_columns if chosen[name]}

        form = " ".join(f"{name}=COLUMN" for name in unclear)
        message = f"{path}: cannot tell which column holds {' and '.join(unclear)}. Say which with --fields {form}"
        if records[0].in_table and not any(chosen.values()):
            message += ". In a table with no header they are 1, 2 and so on"
        message += f". {_listing(records, columns)}"
        if unclear == [self.output_field] and not self.usual_matches(self.output_field, _unused(columns, chosen)):
            raise NoOutputs(message)
        raise InputError(message)


def as_flag(columns: Columns) -> str:
    return shlex.join(f"{name}={column}" for name in columns for column in columns[name])


def first_item(value: Any) -> Any:
    """A list's first item. Anything else stays as it is."""
    if isinstance(value, list) and value:
        return value[0]
    return value


def _column_names(records: list[Record], path: Path) -> list[str]:
    """All columns, and with dots the keys inside them."""
    columns = list(dict.fromkeys(column for record in records for column in record.values))
    check_width(len(columns), path)
    for column in columns.copy():
        value = first_item(records[0].get(column))
        if isinstance(value, dict):
            columns += [f"{column}.{key}" for key in value]
    return columns


def _listing(records: list[Record], columns: list[str]) -> str:
    """A line for each column, with the start of its first value."""
    lines = ["Its columns are:"]
    for column in columns[:_LISTED]:
        values = (record.get(column) for record in records)
        first = next((value for value in values if value not in (None, "")), "")
        lines.append(f"  {column}: {first!r:.{_SHOWN}}")
    if len(columns) > _LISTED:
        lines.append(f"  and {len(columns) - _LISTED:,} more")
    return "\n".join(lines)


def _unused(columns: list[str], chosen: Columns) -> list[str]:
    taken = set(chain(*chosen.values()))
    return [column for column in columns if column not in taken]


def _has_values(records: list[Record], column: str) -> bool:
    return any(first_item(record.get(column)) not in (None, []) for record in records)
