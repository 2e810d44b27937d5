"""The ways in which a cell or a message's part gives a photo: a path, a file:// address, base64 text or bytes."""

import base64
import hashlib
import io
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from common.data.photos import PHOTO_SUFFIXES, cache_folder, existing_spelling
from common.data.records import parse_cell
from common.errors import InputError, require
from common.files import write_bytes

Source = str | bytes  # a photo's name or address, or the content of its file

_KEYS = ("bytes", "image", "path", "url", "image_url")  # under which an object holds its photo
_BASE64 = re.compile(r"data:image/[^,]*;base64,|(?=/9j/|iVBORw0KGgo|R0lGOD|UklGR)")  # JPEG, PNG, GIF or WebP
_WEB = ("http://", "https://")


def sources_in(value: Any) -> list[Source]:
    """The names and contents that a cell or a part holds, in lists and objects too."""
    if isinstance(value, str):
        value = parse_cell(value)
    if isinstance(value, list):
        return [source for item in value for source in sources_in(item)]
    if isinstance(value, dict):
        return sources_in(next(filter(None, map(value.get, _KEYS)), None))
    if type(value) is int:  # an id, for --photos
        return [str(value)]
    return [value] if value and isinstance(value, Source) else []


def is_web_address(source: Source) -> bool:
    return isinstance(source, str) and source.startswith(_WEB)


def is_embedded_photo(source: Source) -> bool:
    if isinstance(source, str):
        return bool(_BASE64.match(source))
    try:
        require("PIL.Image").open(io.BytesIO(source))
    except OSError:
        return False
    return True


def has_photo_name(source: Source) -> bool:
    return isinstance(source, str) and source.lower().endswith(PHOTO_SUFFIXES)


def find_file(name: str, folders: list[Path]) -> Path | None:
    """The file of this name in the first of the folders that has one."""
    if name.startswith("file://"):
        address = urlparse(name)
        name = address.netloc.removeprefix("localhost") + url2pathname(address.path)
    files = (existing_spelling(folder / name) for folder in folders)
    return next(filter(os.path.isfile, files), None)


def file_of(source: Source, folders: list[Path], where: str) -> Path | None:
    """The photo's file, or None if there is none of that name. An embedded photo is written to the cache."""
    if is_web_address(source):
        raise InputError(f"{where}: the photo {source!r:.80} is a web address, and nothing is downloaded")
    if isinstance(source, str):
        prefix = _BASE64.match(source)
        if not prefix:
            return find_file(source, folders)
        try:
            source = base64.b64decode(source[prefix.end() :])
        except ValueError as error:
            raise InputError(f"{where}: a photo is not valid base64 ({error})") from error
    if not is_embedded_photo(source):
        raise InputError(f"{where}: an embedded photo is not a readable image")
    file = cache_folder("photos") / f"{hashlib.sha256(source).hexdigest()}.jpg"
    if not file.exists():
        write_bytes(file, source)
    return file
