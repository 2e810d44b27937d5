"""What text-to-text files mean. An example is a dict with an `id`, the input `src` and the wanted outputs, `refs`."""

import re
from pathlib import Path
from typing import ClassVar

from common.data.reader import Reader
from common.data.records import Header, Record, as_records, is_json, parallel_records, table_records
from common.data.splits import Example, Splits
from common.errors import InputError
from common.files import numbered_lines, read_text

_CODENN_ROW = re.compile(r"\d+\t(\d+)\t([^\t]*)\t(.*)\t[^\t]*")  # post, example, title, code, weight
_TAB_PAIR = re.compile(r"([^\t]*)\t([^\t]*)(\tCC-BY.*)?")  # Anki's files end each line with its licence
_SOURCE_FILE = re.compile(r"\.(src|source)(\.txt)?(\.gz)?$|^(src|source)\b.*\.txt(\.gz)?$", re.IGNORECASE)
# train.de or train.deu_Latn, but not a kind of file.
_LANGUAGE_FILE = re.compile(
    r"(.+)\.(?!(?:txt|[ct]sv|tab|dat|np[yz]|md|py|gz|zip|log|bak|ids)\b)([a-z]{2,3}(?:[-_]\w+)?)(\.gz)?"
)


class _PairReader(Reader):
    usual_columns: ClassVar = {
        "src": (
            "code_tokens",  # CodeSearchNet, whose `code` holds the docstring and would give the answer away
            "func_code_tokens",
            "src",
            "(source|input)(_text|_sentence|s)?|text|article|document|dialogue|context|question|prompt|instruction"
            "|snippet|mr|meaning_representation",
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

    def __init__(self, fields: tuple[str, ...], need_output: bool = True) -> None:
        super().__init__(fields, need_output)
        for language in self.given.get("src", []):  # --fields src=de finds train.de in a folder
            self.usual_files += rf"|\.{re.escape(language.lower())}(\.gz)?$"

    def choose(self, name: str, columns: list[str]) -> list[str]:
        if name == "src" and {"instruction", "input"} <= set(columns) and "src" not in columns:  # Alpaca
            return ["instruction", "input"]
        return super().choose(name, columns)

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
                f"Say which is the output, for example with --fields refs={others[0]}"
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

    def convert(self, records: list[Record]) -> list[Record]:
        for record in records:
            values = record.values
            example: Example = {"id": record.number}
            if "code_tokens" in values:  # CodeSearchNet
                example["id"] = values.get("url", record.number)
                if "partition" in values:
                    example["split"] = values["partition"]
            example |= values | {"src": record.text("src"), "refs": record.texts("refs")}
            if record.columns["src"] == ["snippet"] and "question_id" in values:  # CoNaLa
                example["id"] = values["question_id"]  # a question's snippets stay in one split
                if "refs" not in self.given and values.get("rewritten_intent"):
                    example["refs"] = [str(values["rewritten_intent"])]
            if "id" in record.columns:
                example["id"] = record.text("id")
            record.values = example
        return records


def _target_file(path: Path) -> Path:
    match = _SOURCE_FILE.search(path.name)
    assert match
    partner = match[0].lower().replace("src", "tgt", 1).replace("source", "target", 1)
    name = (path.name[: match.start()] + partner).removesuffix(".gz")
    for file in sorted(path.parent.iterdir()):
        if file.name.lower().removesuffix(".gz") == name.lower():
            return file
    raise InputError(f"{path}: there is no {name} beside it, with the wanted output for each line")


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
    return _PairReader(fields, need_refs).read_examples(path)


def read_pairs(path: Path, fields: tuple[str, ...] = ()) -> Splits:
    """The splits that a file or folder holds, which need not be all three."""
    return _PairReader(fields).read_splits(path)
