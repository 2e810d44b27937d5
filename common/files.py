"""The one way to read a text file, and the one way to write any file."""

import codecs
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from common.errors import InputError


def read_text(path: Path) -> str:
    """The file's text with plain line ends. It may be gzipped, and UTF-8 or (with a byte-order mark) UTF-16."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot read it ({error})") from error
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text, as it holds zero bytes. Save the file as UTF-8")
    return re.sub("\r\n?", "\n", text)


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
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {first_line}: not usable JSON ({error})") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole, so a kill or a full disk leaves the old one intact."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write it ({error.strerror})") from error


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
