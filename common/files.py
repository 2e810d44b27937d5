"""The one way to read a text file, and the one way to write any file."""

import codecs
import gzip
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import ranks
from common.errors import InputError

MOST_UNPACKED = 2**31  # bytes
_LONGEST_LINE = 10**7  # characters
_DEEPEST = 100  # levels of JSON


def read_text(path: Path) -> str:
    """The file's text with plain line ends. It may be gzipped, and UTF-8 or (with a byte-order mark) UTF-16."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(path) as file:
                data = file.read(MOST_UNPACKED)
                if file.read(1):
                    raise InputError(f"{path}: it unpacks to over {MOST_UNPACKED:,} bytes. Unpack it first")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot read it ({error})") from error
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text, as it holds zero bytes. Save the file as UTF-8")

    # A carriage return ends lines in an old Mac file. Among line feeds it is a stray, which must not split its line.
    text = text.replace("\r\n", "\n")
    text = text.replace("\r", "\n" if text.count("\r") > text.count("\n") else " ")
    if not re.match(r"\s*[\[{]", text):  # one line may hold a whole JSON document
        _check_lines(text, path)
    return text.replace("\n\ufeff", "\n")  # files that were joined


def _check_lines(text: str, path: Path) -> None:
    for number, line in numbered_lines(text):
        if len(line) > _LONGEST_LINE:
            raise InputError(f"{path}, line {number}: longer than {_LONGEST_LINE:,} characters. Split or remove it")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise InputError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)})") from error

    if text.count("[") + text.count("{") <= _DEEPEST:
        return value
    level = [value]
    for _ in range(_DEEPEST):
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for siblings in children for child in siblings if type(child) in (list, dict)]
    if level:
        raise InputError(f"{path}, line {first_line}: not usable JSON, as it is nested over {_DEEPEST} deep")
    return value


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json_lines(text: str, path: Path) -> list[tuple[int, Any]]:
    """The value on each line that is not blank, with the line's number."""
    _check_lines(text, path)
    return [(number, parse_json(line, path, number)) for number, line in numbered_lines(text)]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write it ({error.strerror}). Mend that, and repeat the command") from error


def write_bytes(path: Path, data: bytes) -> None:
    """The file takes its name only once it is whole, so a kill or a full disk leaves the old one intact."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Of several ranks, only the first writes."""
    if not ranks.rank():
        write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def json_lines(rows: Iterable[Any]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def write_predictions(folder: Path, files: dict[str, str], source: str) -> None:
    """For --predict, which has read `source`. It replaces only what it wrote there itself, and never its input."""

    def digests() -> dict[str, str]:
        return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in paths if file.is_file()}

    paths = [folder / name for name in files]
    record = folder / ".predicted"
    written = read_json(record) if record.exists() else {}
    for name, digest in digests().items():
        if written.get(name) != digest or (folder / name).resolve() == Path(source).resolve():
            raise InputError(f"--run-dir {folder}: --predict would replace your {name}. Name another folder")
    for name, text in files.items():
        write_text(folder / name, text)
    write_json(record, digests())
    print(f"Wrote {' and '.join(files)} in {folder}")
