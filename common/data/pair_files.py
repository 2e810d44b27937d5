"""Text formats that hold inputs and outputs without naming columns: parallel files, CodeNN's TSV, and tabbed pairs."""

import re
from pathlib import Path

from common.data.batches import Example
from common.data.reader import Reader
from common.data.records import Header, Record, as_records, is_json, parallel_records, table_records
from common.errors import InputError, NoOutputs
from common.files import numbered_lines, read_text

_CODENN_ROW = re.compile(r"\d+\t(\d+)\t([^\t]*)\t(.*)\t[^\t]*")  # post, example, title, code, weight
_TAB_PAIR = re.compile(r"([^\t]*)\t([^\t]*)(\tCC-BY.*)?")  # Anki's files end each line with its licence
_SOURCE_FILE = re.compile(r"\.(src|source)(\.txt)?(\.gz)?$|^(src|source)\b.*\.txt(\.gz)?$", re.IGNORECASE)
# train.de or train.deu_Latn, but not a kind of file.
_LANGUAGE_FILE = re.compile(
    r"(.+)\.(?!(?:txt|[ct]sv|tab|dat|np[yz]|md|py|gz|zip|log|bak|ids)\b)([a-z]{2,3}(?:[-_]\w+)?)(\.gz)?"
)


def usual_pair_files(reader: Reader) -> str:
    """A pattern for the names of data files in a folder. With --fields src=de, it also matches train.de."""
    given = map(re.escape, reader.given.get("src", []))
    suffixes = "|".join(["src|source|jsonl", *given]).lower()
    return rf"\.({suffixes})(\.gz)?$|\.src\.txt$|^src\b.*\.txt$"


def example_of(reader: Reader, record: Record, sides: Example) -> Example:
    """The record's id, its columns, and the `sides`, such as `src`. Fingerprints depend on the order of these keys."""
    values = record.values
    example: Example = {"id": record.number}
    if "code_tokens" in values:  # CodeSearchNet
        example["id"] = values.get("url", record.number)
        if "partition" in values:
            example["split"] = values["partition"]
    example |= values | sides

    if record.columns.get("src") == ["snippet"] and "question_id" in values:  # CoNaLa
        example["id"] = values["question_id"]  # so that a question's snippets stay in one split
        reader.other_columns.add("id")
    if "id" in record.columns:
        example["id"] = record.text("id")
    return example


def read_pair_format(reader: Reader, text: str, path: Path) -> list[Record] | None:
    """The records of a file in one of these formats, with the columns `src` and `refs`. None for any other file."""
    if source := _SOURCE_FILE.search(path.name):
        files = {"src": path}
        if reader.need_output:
            files["refs"] = _target_file(path, source)
        return parallel_records(files)
    if is_json(text, path):
        return None
    lines = [line for line in text.split("\n") if line.strip()]
    if _CODENN_ROW.fullmatch(lines[0].strip()):
        return _read_codenn(text, path)
    if files := _language_files(reader, path):
        return parallel_records(files)

    # Two columns, whose first line could be neither a title nor a header.
    cells = [cell.strip('" ') for cell in lines[0].split("\t")]
    names_a_field = reader.usual_matches("src", cells) or reader.usual_matches("refs", cells)
    are_names = all(re.fullmatch(r"\w+", cell, re.ASCII) for cell in cells)
    are_pairs = all(cells) and all(map(_TAB_PAIR.fullmatch, lines))
    if reader.given or names_a_field or are_names or not are_pairs:
        return None
    print(f"{path}: no header, so each line is an input, a tab and its output")
    names = ["src", "refs", "licence"][: len(cells)]
    return table_records(text, path, Header(0, "\t", names))


def _language_files(reader: Reader, path: Path) -> dict[str, Path]:
    """For train.de, it and the files of the other languages that are wanted. Empty if it is not such a file."""
    own = _LANGUAGE_FILE.fullmatch(path.name)
    if not own or not reader.need_output:
        return {}
    others = {}
    for file in sorted(path.parent.iterdir()):
        match = _LANGUAGE_FILE.fullmatch(file.name)
        if match and match[1] == own[1] and file != path:
            others[match[2]] = file
    if not others:
        return {}

    # Each file becomes a column, by the name that --fields has for it.
    files = {own[2] if "src" in reader.given else "src": path}
    if len(others) == 1 and "refs" not in reader.given:
        [files["refs"]] = others.values()
        return files
    for language in reader.given.get("refs", [""]):
        if language not in others:
            names = " and ".join(others)
            raise InputError(f"{path}: beside it are {names}. Say which is the output, with --fields refs=LANGUAGE")
        files[language] = others[language]
    return files


def _target_file(path: Path, source: re.Match[str]) -> Path:
    partner = source[0].lower().replace("src", "tgt", 1).replace("source", "target", 1)
    name = path.name[: source.start()] + partner.removesuffix(".gz")
    for file in sorted(path.parent.iterdir()):
        if file.name.lower().removesuffix(".gz") == name.lower():
            return file
    raise NoOutputs(f"{path}: there is no {name} beside it, with the wanted output for each line")


def _read_codenn(text: str, path: Path) -> list[Record]:
    # DEV and EVAL have several references, in any order.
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
