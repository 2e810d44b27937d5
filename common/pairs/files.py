"""What text-to-text files mean. An example is a dict with an `id`, the input `src` and the wanted outputs, `refs`.

If the input is a chat, its messages are in `src_messages`, and `src` is their text.
"""

import re
from pathlib import Path
from typing import ClassVar

from common.data.fields import Columns
from common.data.reader import Reader
from common.data.records import (
    Header,
    Record,
    as_records,
    is_array_of_objects,
    is_json,
    parallel_records,
    table_records,
)
from common.data.splits import Example
from common.data.subwords import Messages
from common.errors import InputError, NoOutputs
from common.files import numbered_lines, read_text

_CODENN_ROW = re.compile(r"\d+\t(\d+)\t([^\t]*)\t(.*)\t[^\t]*")  # post, example, title, code, weight
_TAB_PAIR = re.compile(r"([^\t]*)\t([^\t]*)(\tCC-BY.*)?")  # Anki's files end each line with its licence
_SOURCE_FILE = re.compile(r"\.(src|source)(\.txt)?(\.gz)?$|^(src|source)\b.*\.txt(\.gz)?$", re.IGNORECASE)
# train.de or train.deu_Latn, but not a kind of file.
_LANGUAGE_FILE = re.compile(
    r"(.+)\.(?!(?:txt|[ct]sv|tab|dat|np[yz]|md|py|gz|zip|log|bak|ids)\b)([a-z]{2,3}(?:[-_]\w+)?)(\.gz)?"
)


class PairReader(Reader):
    usual_columns: ClassVar = {
        "src": (
            "code_tokens",  # CodeSearchNet, whose `code` holds the docstring and would give the answer away
            "func_code_tokens",
            "src",
            "(source|input)(_text|_sentence|s)?|text|article|document|dialogue|context|question|prompt|instruction"
            "|snippet|mr|meaning_representation",
            "messages|conversations?|chat",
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
    usual_files = r"\.(src|source|jsonl)(\.gz)?$|\.src\.txt$|^src\b.*\.txt$"
    input_field = "src"
    output_field = "refs"
    reads_refs = True

    def __init__(self, fields: tuple[str, ...], need_output: bool = True, keep_blanks: bool = False) -> None:
        super().__init__(fields, need_output and self.reads_refs, keep_blanks)
        self.fields = fields
        for language in self.given.get("src", []):  # --fields src=de finds train.de in a folder
            self.usual_files += rf"|\.{re.escape(language.lower())}(\.gz)?$"

    def choose(self, name: str, columns: list[str]) -> list[str]:
        if name == "src" and {"instruction", "input"} <= set(columns) and "src" not in columns:  # Alpaca
            return ["instruction", "input"]
        return super().choose(name, columns)

    def match(self, records: list[Record], path: Path, required: list[str], strict: bool) -> Columns:
        """A chat that ends with the assistant's turn brings its reference, unless a column has one."""
        try:
            return super().match(records, path, required, strict)
        except NoOutputs:
            columns = super().match(records, path, ["src"], strict)
            chat = _chat(records[0], columns["src"])
            if not chat or chat[-1]["role"] != "assistant":
                raise
            return columns | {"refs": columns["src"]}

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        first = text.strip().partition("\n")[0]
        source = _SOURCE_FILE.search(path.name)
        if source and not self.need_output:
            return parallel_records({"src": path})
        if source:
            return parallel_records({"src": path, "refs": _target_file(path)})
        if is_json(text, path):
            return None
        if _CODENN_ROW.fullmatch(first):
            return _read_codenn(text, path)
        languages = self._language_files(path)
        if languages:
            return parallel_records(languages)
        if self._is_tab_pairs(text):
            print(f"{path}: no header, so each line is an input, a tab and its output")
            return table_records(text, path, Header(0, "\t", ["src", "refs", "licence"][: first.count("\t") + 1]))
        return None

    def _language_files(self, path: Path) -> dict[str, Path]:
        """For train.de, it and the files of the other languages that are wanted. Empty if it is not such a file."""
        own = _LANGUAGE_FILE.fullmatch(path.name)
        if not own or not self.need_output:
            return {}
        siblings = map(_LANGUAGE_FILE.fullmatch, sorted(file.name for file in path.parent.iterdir()))
        files = {match[2]: path.with_name(match[0]) for match in siblings if match and match[1] == own[1]}
        others = [language for language in files if language != own[2]]
        if not others:
            return {}
        wanted = self.given.get("refs", others[:1])
        if not set(wanted) <= set(others) or (len(others) > 1 and "refs" not in self.given):
            raise InputError(
                f"{path}: beside it are the languages {' and '.join(others)}. "
                "Say which is the output, with --fields refs=LANGUAGE"
            )
        source = own[2] if "src" in self.given else "src"
        if "refs" not in self.given:
            return {source: path, "refs": files[wanted[0]]}
        return {source: path} | {language: files[language] for language in wanted}

    def _is_tab_pairs(self, text: str) -> bool:
        """Two columns, whose first line could be neither a title nor a header."""
        lines = [line for line in text.split("\n") if line.strip()]
        if self.given or not all(map(_TAB_PAIR.fullmatch, lines)):
            return False
        cells = [cell.strip('" ') for cell in lines[0].split("\t")]
        if self.usual_matches("src", cells) or self.usual_matches("refs", cells):
            return False
        return all(cells) and not all(re.fullmatch(r"\w+", cell, re.ASCII) for cell in cells)

    def _sides(self, record: Record) -> Example:
        """The input, and the references if they are read."""
        chat = _chat(record, record.columns["src"])
        replies = []
        if chat and chat[-1]["role"] == "assistant":
            replies.append(chat.pop()["content"])
            if not chat:
                raise InputError(f"{record.where}: its chat has only the assistant's message. Put the user's before it")

        sides: Example = {"src": chat_text(chat) if chat else record.text("src")}
        if chat:
            sides["src_messages"] = chat
        if self.reads_refs:
            has_own_column = record.columns.get("refs") not in (None, record.columns["src"])
            sides["refs"] = replies if chat and not has_own_column else _references(record)
        return sides

    def convert(self, records: list[Record]) -> list[Record]:
        for record in records:
            values = record.values
            example: Example = {"id": record.number}
            if "code_tokens" in values:  # CodeSearchNet
                example["id"] = values.get("url", record.number)
                if "partition" in values:
                    example["split"] = values["partition"]
            example |= values | self._sides(record)
            if record.columns["src"] == ["snippet"] and "question_id" in values:  # CoNaLa
                example["id"] = values["question_id"]  # a question's snippets stay in one split
                self.other_columns.add("id")
                if self.reads_refs and "refs" not in self.given and values.get("rewritten_intent"):
                    example["refs"] = [str(values["rewritten_intent"])]
            if "id" in record.columns:
                example["id"] = record.text("id")
            record.values = example
        return records


class PromptReader(PairReader):
    """Every column but the input's stays as it is, whatever it holds."""

    reads_refs = False


def is_chat(value: object) -> bool:
    def is_message(item: object) -> bool:
        return isinstance(item, dict) and isinstance(item.get("role"), str) and isinstance(item.get("content"), str)

    return isinstance(value, list) and len(value) > 0 and all(map(is_message, value))


def chat_text(chat: Messages) -> str:
    return "\n".join(message["content"] for message in chat)


def _chat(record: Record, columns: list[str]) -> Messages:
    """The messages that the input's column holds, or none if it holds something else."""
    value = record.get(columns[0]) if len(columns) == 1 else None
    if is_chat(value):
        return list(value or [])
    if is_array_of_objects(value) and not record.in_table:
        raise InputError(f'{record.where}: each message in "{columns[0]}" needs a "role" and a "content", both strings')
    return []


def _references(record: Record) -> list[str]:
    """A column of messages, such as a `completion` in TRL's layout, gives the last of them."""
    columns = record.columns.get("refs", [])
    if len(columns) == 1 and is_chat(record.get(columns[0])):
        return [record.get(columns[0])[-1]["content"]]
    return record.texts("refs")


def _target_file(path: Path) -> Path:
    match = _SOURCE_FILE.search(path.name)
    assert match
    partner = match[0].lower().replace("src", "tgt", 1).replace("source", "target", 1)
    name = (path.name[: match.start()] + partner).removesuffix(".gz")
    for file in sorted(path.parent.iterdir()):
        if file.name.lower().removesuffix(".gz") == name.lower():
            return file
    raise NoOutputs(f"{path}: there is no {name} beside it, with the wanted output for each line")


def _read_codenn(text: str, path: Path) -> list[Record]:
    # DEV and EVAL have several references, in any order.
    refs: dict[str, list[str]] = {}
    if path.with_name("ref.txt").exists():
        for _, line in numbered_lines(read_text(path.with_name("ref.txt"))):
            name, _, ref = line.partition("\t")
            refs.setdefault(name, []).append(ref)

    rows = []
    for number, line in numbered_lines(text):
        match = _CODENN_ROW.fullmatch(line)
        if not match:
            raise InputError(f"{path}, line {number}: expected CodeNN's five fields with tabs between")
        name, title, code = match.groups()
        rows.append((number, {"id": name, "src": code.replace("\\n", "\n"), "refs": refs.get(name, [title])}))
    return as_records(rows, path)


def read_pair_file(path: Path, need_refs: bool = True, fields: tuple[str, ...] = ()) -> list[Example]:
    """Without `need_refs`, a text file in no other format is one input on each line, blank ones too."""
    return PairReader(fields, need_refs, keep_blanks=not need_refs).read_examples(path)
