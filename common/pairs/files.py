"""What text-to-text files mean. An example is a dict with an `id`, the input `src` and the wanted outputs, `refs`.

If the input is a chat, its messages are in `src_messages`, and `src` is their text.
"""

import re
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
    table_records,
)
from common.errors import InputError, NoOutputs
from common.files import numbered_lines, read_text

_CODENN_ROW = re.compile(r"\d+\t(\d+)\t([^\t]*)\t(.*)\t[^\t]*")  # post, example, title, code, weight
_TAB_PAIR = re.compile(r"([^\t]*)\t([^\t]*)(\tCC-BY.*)?")  # Anki's files end each line with its licence
_SOURCE_FILE = re.compile(r"\.(src|source)(\.txt)?(\.gz)?$|^(src|source)\b.*\.txt(\.gz)?$", re.IGNORECASE)
# train.de or train.deu_Latn, but not a kind of file.
_LANGUAGE_FILE = re.compile(
    r"(.+)\.(?!(?:txt|[ct]sv|tab|dat|np[yz]|md|py|gz|zip|log|bak|ids)\b)([a-z]{2,3}(?:[-_]\w+)?)(\.gz)?"
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def as_input(value: Any, where: str) -> Example:
    """The `src` of a text, and also the `src_messages` of a chat, which may be in ShareGPT's form."""
    if isinstance(value, str):
        return {"src": value}
    chat = []
    texts = []
    for message in value if is_array_of_objects(value) else [None]:
        if isinstance(message, dict) and "from" in message:
            message = {"role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message.get("value")}
        if not isinstance(message, dict) or "role" not in message or not {"content", "tool_calls"} & message.keys():
            raise InputError(f'{where}: expected a text, or messages that each have a "role" and a "content"')
        content = message.get("content") or ""
        chat.append({name: part for name, part in message.items() if part is not None} | {"content": content})
        texts += [part.get("text") or "" for part in content] if isinstance(content, list) else [str(content)]
    return {"src": "\n".join(texts), "src_messages": chat}


class PairReader(Reader):
    """Without `need_output`, every column but the input's stays as it is, whatever it holds."""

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
    input_field = "src"
    output_field = "refs"

    @property
    def usual_files(self) -> str:  # type: ignore[override]
        """--fields src=de also finds train.de in a folder."""
        suffixes = "|".join(["src|source|jsonl", *map(re.escape, self.given.get("src", []))]).lower()
        return rf"\.({suffixes})(\.gz)?$|\.src\.txt$|^src\b.*\.txt$"

    def choose(self, name: str, columns: list[str]) -> list[str]:
        if name == "src" and {"instruction", "input"} <= set(columns) and "src" not in columns:  # Alpaca
            return ["instruction", "input"]
        return super().choose(name, columns)

    def match(self, records: list[Record], path: Path, required: list[str], strict: bool) -> Fields:
        """A chat that ends with the assistant's reply brings its reference, unless a column has one."""
        try:
            return super().match(records, path, required, strict)
        except NoOutputs:
            fields = super().match(records, path, ["src"], strict)
            if not _input_and_reply(records[0], fields["src"])[1]:
                raise
            return fields | {"refs": fields["src"]}

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        lines = [line for line in text.split("\n") if line.strip()]
        source = _SOURCE_FILE.search(path.name)
        if source:
            return parallel_records(
                {"src": path, "refs": _target_file(path, source)} if self.need_output else {"src": path}
            )
        if is_json(text, path):
            return None
        if _CODENN_ROW.fullmatch(lines[0].strip()):
            return _read_codenn(text, path)
        if files := self._language_files(path):
            return parallel_records(files)

        # Two columns, whose first line could be neither a title nor a header.
        cells = [cell.strip('" ') for cell in lines[0].split("\t")]
        is_header = self.usual_matches("src", cells) or self.usual_matches("refs", cells)
        is_header = is_header or not all(cells) or all(re.fullmatch(r"\w+", cell, re.ASCII) for cell in cells)
        if self.given or is_header or not all(map(_TAB_PAIR.fullmatch, lines)):
            return None
        print(f"{path}: no header, so each line is an input, a tab and its output")
        return table_records(text, path, Header(0, "\t", ["src", "refs", "licence"][: len(cells)]))

    def _language_files(self, path: Path) -> dict[str, Path]:
        """For train.de, it and the files of the other languages that are wanted. Empty if it is not such a file."""
        own = _LANGUAGE_FILE.fullmatch(path.name)
        if not own or not self.need_output:
            return {}
        siblings = map(_LANGUAGE_FILE.fullmatch, sorted(file.name for file in path.parent.iterdir() if file != path))
        others = {match[2]: path.with_name(match[0]) for match in siblings if match and match[1] == own[1]}
        source = {own[2] if "src" in self.given else "src": path}
        if len(others) == 1 and "refs" not in self.given:
            return source | {"refs": others.popitem()[1]}
        wanted = self.given.get("refs", [""])
        if others and not others.keys() >= set(wanted):
            names = " and ".join(others)
            raise InputError(f"{path}: beside it are {names}. Say which is the output, with --fields refs=LANGUAGE")
        return source | {language: others[language] for language in wanted} if others else {}

    def convert(self, records: list[Record]) -> list[Record]:
        replies = 0
        for record in records:
            values = record.values
            sides, reply = _input_and_reply(record, record.columns["src"])
            replies += bool(reply)
            if self.need_output:
                column, *_ = record.columns.get("refs", [""])
                if column == record.columns["src"][0]:
                    sides["refs"] = reply
                elif is_array_of_objects(record.get(column)) and not record.in_table:  # a completion, in TRL's layout
                    sides["refs"] = [as_input(record.get(column)[-1:], record.where)["src"]]
                else:
                    sides["refs"] = record.texts("refs")

            example: Example = {"id": record.number}
            if "code_tokens" in values:  # CodeSearchNet
                example["id"] = values.get("url", record.number)
                example |= {"split": values["partition"]} if "partition" in values else {}
            example |= values | sides
            if record.columns["src"] == ["snippet"] and "question_id" in values:  # CoNaLa
                example["id"] = values["question_id"]  # a question's snippets stay in one split
                self.other_columns.add("id")
                if self.need_output and "refs" not in self.given and values.get("rewritten_intent"):
                    example["refs"] = [str(values["rewritten_intent"])]
            if "id" in record.columns:
                example["id"] = record.text("id")
            record.values = example
        if replies and not self.need_output:
            print(f"Left out the assistant's last reply in {replies:,} chats")
        return records


def _input_and_reply(record: Record, columns: list[str]) -> tuple[Example, list[str]]:
    """A chat's last message is the reply if it is the assistant's. In a column called prompt, it is a prefill."""
    value = record.get(columns[0])
    if len(columns) > 1 or not is_array_of_objects(value) or (record.in_table and not {"role", "from"} & set(value[0])):
        record.columns = record.columns | {"src": columns}
        return {"src": record.text("src")}, []
    sides = as_input(value, record.where)
    if sides["src_messages"][-1]["role"] != "assistant" or columns == ["prompt"]:
        return sides, []
    return as_input(value[:-1], record.where), [as_input(value[-1:], record.where)["src"]]


def _target_file(path: Path, source: re.Match[str]) -> Path:
    partner = source[0].lower().replace("src", "tgt", 1).replace("source", "target", 1)
    name = (path.name[: source.start()] + partner).removesuffix(".gz")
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
    return as_records(rows, path, numbered=True)
