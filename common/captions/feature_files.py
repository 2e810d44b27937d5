"""Readers of feature files. Each only builds an index, from an image's name to a function that reads its array."""

import base64
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from common.errors import InputError, require
from common.files import MOST_UNPACKED

Reader = Callable[[], np.ndarray]
Index = dict[str, Reader]
_ARRAY_KEYS = ("feat", "features", "z", "x", "arr_0")


@contextmanager
def _reading(where: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged header or archive can raise nearly anything
        reason = str(error)
        if "pickle" in reason:
            reason = "it is not plain NumPy data; save strings and numbers, not objects"
        raise InputError(f"{where}: cannot read features from it ({reason})") from error


def _can_read(reader: Reader) -> bool:
    try:
        reader()
    except InputError:
        return False
    return True


def _index(path: Path, entries: list[tuple[str, Reader]]) -> Index:
    """Of a repeated image, the entry that can be read is kept. The official bottom-up TSVs have damaged copies."""
    index: Index = {}
    damaged = []
    for name, reader in entries:
        if name not in index:
            index[name] = reader
            continue
        if _can_read(reader):
            if _can_read(index[name]):
                raise InputError(f"{path}: it holds features for {name} twice. Remove one")
            index[name] = reader
        damaged.append(name)
    if damaged:
        print(f"{path}: passed over {len(damaged)} damaged copies of repeated images, such as {damaged[0]}")
    return index


def _check_unpacked(archive: zipfile.ZipFile) -> None:
    unpacked = sum(member.file_size for member in archive.infolist() if member.compress_type)
    if unpacked > MOST_UNPACKED:
        raise ValueError(f"it unpacks to over {MOST_UNPACKED:,} bytes; save it with np.savez, which is read in place")


def read_array(path: Path) -> np.ndarray:
    """One image's `.npy` or `.npz`."""
    with _reading(path), path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        _check_unpacked(loaded.zip)
        keys = [key for key in _ARRAY_KEYS if key in loaded] or loaded.files
        if len(keys) != 1:
            raise ValueError(f"it holds {loaded.files}; name one array 'features'")
        return loaded[keys[0]]


def _read_bytes(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _read_row(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype, row: int) -> np.ndarray:
    size = int(np.prod(shape)) * dtype.itemsize
    with _reading(path):
        data = _read_bytes(path, offset + row * size, size)
        return np.frombuffer(data, dtype).reshape(shape)


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The array's shape, whether it is in Fortran order, and its type."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _member_offset(path: Path, member: zipfile.ZipInfo) -> int:
    """Where its content starts: after a header of 30 bytes, whose last 4 give the sizes of two fields that follow."""
    name_size, extra_size = struct.unpack("<HH", _read_bytes(path, member.header_offset + 26, 4))
    return member.header_offset + 30 + name_size + extra_size


def _index_npz(path: Path) -> Index:
    """Rows are read in place if the archive is not compressed. Otherwise there is no way but to unpack it whole."""
    with _reading(path), path.open("rb") as handle, np.load(handle, allow_pickle=False) as file:
        _check_unpacked(file.zip)
        if not {"ids", "features"} <= set(file.files):
            raise ValueError(f"it needs the arrays 'ids' and 'features', and holds {file.files}")
        names = [i.decode() if isinstance(i, bytes) else str(i) for i in file["ids"].tolist()]

        member = file.zip.getinfo("features.npy")
        with file.zip.open(member) as stream:
            shape, fortran_order, dtype = _npy_header(stream)
            header_size = stream.tell()
        if shape[:1] != (len(names),):
            raise ValueError(f"it has {len(names)} ids, but features of shape {shape}")

        read_row: Callable[[int], np.ndarray]
        if member.compress_type == zipfile.ZIP_STORED and not fortran_order and not dtype.hasobject:
            offset = _member_offset(path, member) + header_size
            read_row = partial(_read_row, path, offset, shape[1:], dtype)
        else:
            read_row = file["features"].__getitem__
        return _index(path, [(name, partial(read_row, row)) for row, name in enumerate(names)])


def _index_hdf5(path: Path) -> Index:
    """One dataset for each image, named `<id>` or `<id>_features`."""
    h5py = require("h5py", "hdf5")
    with _reading(path):
        file = h5py.File(path, "r")
        names = [name for name in file if name.endswith("_features")] or list(file)

    def read(name: str) -> np.ndarray:
        with _reading(f"{path}, dataset {name}"):
            return np.asarray(file[name][()])

    return {name.removesuffix("_features"): partial(read, name) for name in names}


def _read_tsv_row(path: Path, number: int, name: str, offset: int, size: int) -> np.ndarray:
    with _reading(f"{path}, line {number} (image {name})"):
        _, _, _, boxes, _, features = _read_bytes(path, offset, size).strip().split(b"\t")
        data = base64.b64decode(features, validate=True)
        return np.frombuffer(data, "<f4").reshape(int(boxes), -1)


def _tsv_rows(path: Path) -> Iterator[tuple[str, Reader]]:
    """Bottom-up attention's TSV. It is read as bytes, because rows are found again by their offsets."""
    offset = 0
    with _reading(path), path.open("rb", buffering=2**20) as file:
        for number, line in enumerate(file, 1):
            name = line[:256].partition(b"\t")[0].decode("utf-8-sig").strip()
            if name and name != "image_id":
                yield name, partial(_read_tsv_row, path, number, name, offset, len(line))
            offset += len(line)


def is_feature_file(path: Path) -> bool:
    return bool(re.search(r"\.(np[yz]|tsv(\.\d+)?)$", path.name))


def index_folder(folder: Path, files: list[Path]) -> Index:
    """One `.npy` or `.npz` for each image, or shards of a TSV."""
    entries: list[tuple[str, Reader]] = []
    for file in files:
        if file.suffix in (".npy", ".npz"):
            name = file.relative_to(folder).with_suffix("").as_posix()
            entries.append((name, partial(read_array, file)))
        else:
            entries += _tsv_rows(file)
    return _index(folder, entries)


def index_file(path: Path) -> Index:
    """One file with every image's features, recognised by its first bytes."""
    with _reading(path):
        head = _read_bytes(path, 0, 512)
    if head.startswith(b"PK"):
        return _index_npz(path)
    if head.startswith(b"\x89HDF"):
        return _index_hdf5(path)
    if re.match(rb"\s*([^\t\n]+\t){4}", head):
        return _index(path, list(_tsv_rows(path)))
    raise InputError(f"{path}: not an .npz of 'ids' and 'features', an HDF5 file or an unpacked bottom-up TSV")
