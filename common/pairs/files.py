"""Reads text-to-text data files into examples.

An example is a dict with an `id`, the input `src` and its references, `refs`. If the input is a chat, its messages
are in `src_messages`, and `src` is their text.
"""

from pathlib import Path
from typing import ClassVar

from common.data.chats import as_input, input_and_reply
from common.data.input_columns import INPUT_NAMES, OUTPUT_NAMES, PHOTO_NAMES, TARGET_NAMES, input_columns, named
from common.data.pair_files import example_of, read_pair_format, usual_pair_files
from common.data.reader import Fields, Reader, columns_of, first_value, list_columns
from common.data.records import Record, is_array_of_objects
from common.errors import InputError, NoOutputs


class PairReader(Reader):
    """Without `need_output`, only the input's column is checked and converted. The others are kept as they are."""

    usual_columns: ClassVar = {
        "src": INPUT_NAMES,
        "refs": (
            "docstring_tokens",
            "func_documentation_tokens",
            "refs",
            f"{TARGET_NAMES}|{OUTPUT_NAMES}|human_reference|abstract|intent",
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

    def given_columns(self, records: list[Record], path: Path, required: list[str], strict: bool) -> Fields:
        """Those that --fields names, and the input's, which depend on the values too."""
        fields = super().given_columns(records, path, required, strict)
        if "src" not in fields:
            taken = {column for given in fields.values() for column in given}
            columns = [column for column in columns_of(records, path) if column not in taken]
            for column in named(PHOTO_NAMES, columns):
                if first_value(records, column) is not None:
                    raise InputError(
                        f'{path}: the column "{column}" cannot reach the model, which gets only text. To go on '
                        f"without it, name the input with --fields src=COLUMN. {list_columns(records, path)}"
                    )
            fields["src"] = input_columns(records, columns, path)
        return fields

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
        return fields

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
