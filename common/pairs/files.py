"""Reads text-to-text data files into examples.

An example is a dict with an `id`, the input `src` and its references, `refs`. If the input is a chat, its messages
are in `src_messages`, and `src` is their text.
"""

from collections import Counter
from itertools import chain
from pathlib import Path
from typing import ClassVar

from common.data.chats import as_input, input_and_reply
from common.data.pair_files import example_of, read_pair_format, usual_pair_files
from common.data.reader import Fields, Reader, list_columns
from common.data.records import Record, is_array_of_objects, plain_name
from common.errors import InputError, NoOutputs

_NEVER_INPUTS = ("id", "partition", "set", "subset", "fold")


class PairReader(Reader):
    """Without `need_output`, only the input's column is checked and converted. The others are kept as they are."""

    usual_columns: ClassVar = {
        "src": (
            "code_tokens",  # CodeSearchNet, whose `code` holds the docstring and would give the answer away
            "func_code_tokens",
            "src|(source|input)(_text|_sentence|s)?|text|article|document|dialogue|context|question|problem|prompt"
            "|instruction|snippet|mr|meaning_representation|messages|conversations?|chat",
        ),
        "refs": (
            "docstring_tokens",
            "func_documentation_tokens",
            "refs",
            "(target|output)(_text|_sentence|s)?|tgt|trg|ref|references?|human_reference|summary|highlights"
            "|abstract|answer|completion|response|intent",
        ),
        "id": (),
        "split": ("split",),
    }
    input_field = "src"
    output_field = "refs"

    def __init__(self, fields: tuple[str, ...] = (), need_output: bool = True, keep_blanks: bool = False) -> None:
        super().__init__(fields, need_output, keep_blanks)
        self.usual_files = usual_pair_files(self)

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        return read_pair_format(self, text, path)

    def choose(self, name: str, columns: list[str]) -> list[str]:
        if name == "src" and {"src", "refs"} <= set(columns):  # seqrl's own format
            return ["src"]
        if name == "src" and {"instruction", "input"} <= set(columns) and "src" not in columns:  # Alpaca
            return ["instruction", "input"]
        return super().choose(name, columns)

    def match(self, records: list[Record], path: Path, required: list[str], strict: bool) -> Fields:
        """If no column holds references, but the chats end with the assistant's reply, that reply is the reference."""
        try:
            fields = super().match(records, path, required, strict)
        except NoOutputs:
            fields = super().match(records, path, ["src"], strict)
            records[0].columns = fields
            _, reply = input_and_reply(records[0])
            if not reply:
                raise
            fields["refs"] = fields["src"]
        if "src" not in self.given and self._may_say_origin(records, fields):
            raise InputError(
                f"{path}: cannot tell which column holds src. Say which with --fields src=COLUMN. "
                f"{list_columns(records, path)}"
            )
        return fields

    def _may_say_origin(self, records: list[Record], fields: Fields) -> bool:
        """Whether `source` or `src` may only say where a row came from, as an unused column's texts are longer."""
        column = fields["src"][0]
        if plain_name(column) not in ("source", "src") or "refs" in records[0].values:
            return False
        longer: Counter[str] = Counter()  # for each column, the rows in which it has the longer text
        for record in records:
            source = str(record.values.get(column))
            for name, value in record.values.items():
                is_text = isinstance(value, str) and any(map(str.isalpha, value))  # a table's numbers are strings too
                if is_text and len(value) > len(source):
                    longer[name] += 1
        used = [*chain(*fields.values()), *self.usual_matches("refs", list(longer)), *_NEVER_INPUTS]
        return any(rows > len(records) / 2 for name, rows in longer.items() if name not in used)

    def convert(self, records: list[Record]) -> list[Record]:
        replies = 0
        for record in records:
            sides, reply = input_and_reply(record)
            replies += bool(reply)
            if self.need_output or "refs" in self.given:
                sides["refs"] = self._references(record, reply)
            record.values = example_of(self, record, sides)
        if replies and not self.need_output:
            print(f"Left out the assistant's last reply in {replies:,} chats")
        return records

    def _references(self, record: Record, reply: list[str]) -> list[str]:
        is_conala = record.columns["src"] == ["snippet"] and "question_id" in record.values
        if is_conala and record.values.get("rewritten_intent") and "refs" not in self.given:
            return [str(record.values["rewritten_intent"])]
        column, *_ = record.columns.get("refs", [""])
        if column == record.columns["src"][0]:
            return reply
        value = record.get(column)
        if is_array_of_objects(value) and not record.in_table:  # a completion, in TRL's layout
            return [as_input(value[-1:], record.where)["src"]]
        return record.texts("refs")
