"""The one way to read a text file, and the one way to write any file."""

import codecs
import gzip
import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from common import ranks
from common.errors import InputError

MOST_UNPACKED = 2**31  # bytes
_LONGEST_LINE = 10**7  # characters
_LONGEST_OUTPUT = 10**4
MOST_REFERENCES = 1000  # of one example
_DEEPEST = 100


def _unpack(data: bytes, path: Path) -> bytes:
    parts = []
    with gzip.open(io.BytesIO(data)) as file:
        while part := file.read(2**24):
            parts.append(part)
            if len(parts) * 2**24 > MOST_UNPACKED:
                raise InputError(
                    f"{path}: it unpacks to over {MOST_UNPACKED:,} bytes. If that is right, unpack it first"
                )
    return b"".join(parts)


def read_text(path: Path) -> str:
    """The file's text with plain line ends. It may be gzipped, and UTF-8 or (with a byte-order mark) UTF-16."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = _unpack(data, path)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot read it ({error})") from error
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text, as it holds zero bytes. Save the file as UTF-8")

    # A carriage return ends lines in an old Mac file. Among line feeds it is a stray, which must not split its line.
    text = text.replace("\r\n", "\n")
    is_old_mac = text.count("\r") > text.count("\n")
    text = text.replace("\r", "\n" if is_old_mac else " ")
    text = text.replace("\n\ufeff", "\n")  # files that were joined
    if len(text) > _LONGEST_LINE and not re.match(r"\s*[\[{]", text):  # one line may hold a whole JSON document
        _check_lines(text, path)
    return text


def _check_lines(text: str, path: Path) -> None:
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > _LONGEST_LINE:
            raise InputError(f"{path}, line {number}: longer than {_LONGEST_LINE:,} characters. Split or remove it")


def check_outputs(texts: list[str], where: str) -> None:
    """A batch is padded to its most and longest references, so a stray example could fill the memory."""
    if len(texts) > MOST_REFERENCES:
        raise InputError(f"{where}: it has over {MOST_REFERENCES:,} references, which is the limit")
    if any(len(text) > _LONGEST_OUTPUT for text in texts):
        raise InputError(f"{where}: a text of over {_LONGEST_OUTPUT:,} characters is too long to learn. Shorten it")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def all_lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def aligned_lines(*paths: Path) -> list[tuple[str, ...]]:
    """The files' lines side by side. Only blank lines may be left over."""
    sides = {path: all_lines(read_text(path)) for path in paths}
    rows = list(zip(*sides.values(), strict=False))
    if any(line.strip() for side in sides.values() for line in side[len(rows) :]):
        counts = " and ".join(f"{path} has {len(side):,} lines" for path, side in sides.items())
        raise InputError(f"{counts}. Align them")
    return rows


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    too_deep = f"{path}, line {first_line}: not usable JSON, as it is nested over {_DEEPEST} deep"
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise InputError(too_deep) from error
    except ValueError as error:
        raise InputError(f"{path}, line {first_line}: not usable JSON ({error})") from error
    if text.count("[") + text.count("{") > _DEEPEST and _is_too_deep(value):
        raise InputError(too_deep)
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        children: list[Any] = []
        for parent in level:
            if isinstance(parent, dict):
                children += parent.values()
            elif isinstance(parent, list):
                children += parent
        level = [child for child in children if type(child) in (list, dict)]
    return bool(level)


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


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole, so a kill or a full disk leaves the old one intact."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Of several ranks, only the first writes."""
    if not ranks.rank():
        with atomic_write(path) as file:
            file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    files = [folder / name for name in names]
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()}


@contextmanager
def predicting_into(folder: Path, names: Iterable[str], source: str | None = None) -> Iterator[None]:
    """For --predict, which reads `source` and writes these files. It replaces only what it wrote there itself."""
    record = folder / ".predicted"

    def check() -> None:
        written = parse_json(read_text(record), record) if record.exists() else {}
        for name, digest in _digests(folder, names).items():
            is_source = source and (folder / name).resolve() == Path(source).resolve()
            if is_source or written.get(name) != digest:
                raise InputError(f"--run-dir {folder}: --predict would replace your {name}. Name another folder")

    ranks.from_first(check)
    yield
    write_json(record, _digests(folder, names))
