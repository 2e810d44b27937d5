"""Reads text-to-text data files into examples.

An example is a dict with an `id`, the input `src` and its references, `refs`. If the input is a chat, its messages
are in `src_messages`, and `src` is their text.
"""

import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from common.data.batches import Example
from common.data.reader import Fields, Reader
from common.data.records import (
    Header,
    Record,
    as_records,
    is_array_of_objects,
    is_json,
    parallel_records,
    plain_name,
    table_records,
)
from common.data.splits import split_named
from common.errors import InputError, NoOutputs
from common.files import numbered_lines, read_text

_CODENN_ROW = re.compile(r"\d+\t(\d+)\t([^\t]*)\t(.*)\t[^\t]*")  # post, example, title, code, weight
_TAB_PAIR = re.compile(r"([^\t]*)\t([^\t]*)(\tCC-BY.*)?")  # Anki's files end each line with its licence
_SOURCE_FILE = re.compile(r"\.(src|source)(\.txt)?(\.gz)?$|^(src|source)\b.*\.txt(\.gz)?$", re.IGNORECASE)
# A file name that ends in a language code, such as train.de or train.deu_Latn. Common file extensions are no codes.
_LANGUAGE_FILE = re.compile(
    r"(.+)\.(?!(?:txt|[ct]sv|tab|dat|np[yz]|md|py|gz|zip|log|bak|ids)\b)([a-z]{2,3}(?:[-_]\w+)?)(\.gz)?"
)
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


def _as_message(message: Any, where: str) -> Example:
    """In the form that chat templates read. Its `content` may be null beside `tool_calls`."""
    if not isinstance(message, dict):
        message = {}
    if "from" in message:  # ShareGPT
        speaker = str(message["from"])
        message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}
    if not message.get("role") or not {"content", "tool_calls"} & message.keys():
        raise InputError(f'{where}: expected a text, or messages that each have a "role" and a "content"')

    # Parquet gives every message the keys of all the others, as nulls.
    message = {name: part for name, part in message.items() if part is not None}
    message.setdefault("content", "")
    return message


def as_input(value: Any, where: str) -> Example:
    """The `src` of a text, and also the `src_messages` of a chat."""
    if isinstance(value, str):
        return {"src": value}
    if not is_array_of_objects(value):
        value = [None]  # which is refused
    chat = [_as_message(message, where) for message in value]
    texts = []
    for message in chat:
        content = message["content"]
        if is_array_of_objects(content):
            texts += [part.get("text") or "" for part in content]
        else:
            texts.append(str(content))
    return {"src": "\n".join(texts), "src_messages": chat}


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

    @property
    def usual_files(self) -> str:  # type: ignore[override]
        """--fields src=de also finds train.de in a folder."""
        given = map(re.escape, self.given.get("src", []))
        suffixes = "|".join(["src|source|jsonl", *given]).lower()
        return rf"\.({suffixes})(\.gz)?$|\.src\.txt$|^src\b.*\.txt$"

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
            _, reply = _input_and_reply(records[0])
            if not reply:
                raise
            fields["refs"] = fields["src"]
        if "src" not in self.given and "refs" not in records[0].values:
            self._check_source_column(records, path, fields)
        return fields

    def _check_source_column(self, records: list[Record], path: Path, fields: Fields) -> None:
        """Many data sets use `source` or `src` for where a row came from. So a longer text is a candidate as well."""
        column = fields["src"][0]
        if plain_name(column) not in ("source", "src"):
            return
        characters: Counter[str] = Counter()
        for record in records:
            for name, value in record.values.items():
                if isinstance(value, str) and not split_named(value):
                    characters[name] += len(value)
        taken = [*chain(*fields.values()), *self.usual_matches("refs", list(characters)), "id"]
        longer = [name for name in characters if name not in taken and characters[name] > characters[column]]
        if longer and characters[column]:
            listing = "".join(f"\n  {name}: {records[0].values.get(name)!r:.60}" for name in [column, *longer])
            raise InputError(
                f"{path}: cannot tell which column holds src. Say which with --fields src=COLUMN. "
                f"The candidates are:{listing}"
            )

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        if source := _SOURCE_FILE.search(path.name):
            files = {"src": path}
            if self.need_output:
                files["refs"] = _target_file(path, source)
            return parallel_records(files)
        if is_json(text, path):
            return None
        lines = [line for line in text.split("\n") if line.strip()]
        if _CODENN_ROW.fullmatch(lines[0].strip()):
            return _read_codenn(text, path)
        if files := self._language_files(path):
            return parallel_records(files)

        # Otherwise it may be two tab-separated columns without a header, unless its first line could be a header.
        cells = [cell.strip('" ') for cell in lines[0].split("\t")]
        names_a_field = self.usual_matches("src", cells) or self.usual_matches("refs", cells)
        are_names = all(re.fullmatch(r"\w+", cell, re.ASCII) for cell in cells)
        are_pairs = all(cells) and all(map(_TAB_PAIR.fullmatch, lines))
        if self.given or names_a_field or are_names or not are_pairs:
            return None
        print(f"{path}: no header, so each line is an input, a tab and its output")
        names = ["src", "refs", "licence"][: len(cells)]
        return table_records(text, path, Header(0, "\t", names))

    def _language_files(self, path: Path) -> dict[str, Path]:
        """The parallel files of a file such as train.de, by column name. Empty if the name has no language code."""
        own = _LANGUAGE_FILE.fullmatch(path.name)
        if not own or not self.need_output:
            return {}
        others = {}
        for file in sorted(path.parent.iterdir()):
            match = _LANGUAGE_FILE.fullmatch(file.name)
            if match and match[1] == own[1] and file != path:
                others[match[2]] = file
        if not others:
            return {}

        # Each file becomes a column. The column's name is the language if --fields names one, and else src or refs.
        files = {own[2] if "src" in self.given else "src": path}
        if len(others) == 1 and "refs" not in self.given:
            [files["refs"]] = others.values()
            return files
        for language in self.given.get("refs", [""]):
            if language not in others:
                names = " and ".join(others)
                raise InputError(f"{path}: beside it are {names}. Say which is the output, with --fields refs=LANGUAGE")
            files[language] = others[language]
        return files

    def convert(self, records: list[Record]) -> list[Record]:
        replies = 0
        for record in records:
            sides, reply = _input_and_reply(record)
            replies += bool(reply)
            if self.need_output or "refs" in self.given:
                sides["refs"] = _references(record, reply)
            record.values = self._example(record, sides)
        if replies and not self.need_output:
            print(f"Left out the assistant's last reply in {replies:,} chats")
        return records

    def _example(self, record: Record, sides: Example) -> Example:
        """An id, the record's columns, and `sides`: `src` and `refs`. Stored runs hash the keys in this order."""
        values = record.values
        example: Example = {"id": record.number}
        if "code_tokens" in values:  # CodeSearchNet
            example["id"] = values.get("url", record.number)
            if "partition" in values:
                example["split"] = values["partition"]
        example |= values | sides

        if record.columns["src"] == ["snippet"] and "question_id" in values:  # CoNaLa
            example["id"] = values["question_id"]  # a question's snippets stay in one split
            self.other_columns.add("id")
            rewritten = values.get("rewritten_intent")
            if rewritten and self.need_output and "refs" not in self.given:
                example["refs"] = [str(rewritten)]
        if "id" in record.columns:
            example["id"] = record.text("id")
        return example


def _input_and_reply(record: Record) -> tuple[Example, list[str]]:
    """A chat's last message is the reply if it is the assistant's. In a column called prompt, it is a prefill."""
    column, *more = record.columns["src"]
    value = record.get(column)
    is_chat = is_array_of_objects(value) and not more
    if is_chat and record.in_table:  # a cell of code may only look like a list of objects
        is_chat = isinstance(value[0], dict) and bool({"role", "from"} & value[0].keys())
    if not is_chat:
        return {"src": record.text("src")}, []

    last = _as_message(value[-1], record.where)
    if last["role"] != "assistant" or column == "prompt":
        return as_input(value, record.where), []
    reply = as_input([last], record.where)["src"]
    return as_input(value[:-1], record.where), [reply]


def _references(record: Record, reply: list[str]) -> list[str]:
    column, *_ = record.columns.get("refs", [""])
    if column == record.columns["src"][0]:
        return reply
    value = record.get(column)
    if is_array_of_objects(value) and not record.in_table:  # a completion, in TRL's layout
        return [as_input(value[-1:], record.where)["src"]]
    return record.texts("refs")


def _target_file(path: Path, source: re.Match[str]) -> Path:
    partner = source[0].lower().replace("src", "tgt", 1).replace("source", "target", 1)
    name = path.name[: source.start()] + partner.removesuffix(".gz")
    for file in sorted(path.parent.iterdir()):
        if file.name.lower().removesuffix(".gz") == name.lower():
            return file
    raise NoOutputs(f"{path}: there is no {name} beside it, with the wanted output for each line")


def _read_codenn(text: str, path: Path) -> list[Record]:
    # CodeNN's DEV and EVAL sets have several references for each example, in a file ref.txt.
    refs: dict[str, list[str]] = {}
    ref_file = path.with_name("ref.txt")
    if ref_file.exists():
        for _, line in numbered_lines(read_text(ref_file)):
            name, _, ref = line.partition("\t")
            refs.setdefault(name, []).append(ref)

    rows = []
    for number, line in numbered_lines(text):
        match = _CODENN_ROW.fullmatch(line)
        if not match:
            raise InputError(f"{path}, line {number}: expected CodeNN's five fields with tabs between")
        name, title, code = match.groups()
        example = {
            "id": name,
            "src": code.replace("\\n", "\n"),
            "refs": refs.get(name, [title]),
        }
        rows.append((number, example))
    return as_records(rows, path, numbered=True)
