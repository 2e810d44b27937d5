"""From `--features` to arrays: the four formats, finding each image in each source, and checking it."""

import base64
import math
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.data.batches import Example
from common.data.photos import PHOTO_SUFFIXES, encode_photos, image_name, match, walk
from common.errors import InputError, require
from common.files import MOST_UNPACKED
from common.progress import progress

Index = dict[str, Any]  # an image's name -> the path of its photo, or a function that reads its array
Entries = Iterable[tuple[str, Any]]  # the same as pairs, in which a name may come twice
_ARRAY_KEYS = ("feat", "features", "z", "x", "arr_0")
_ROOM = 2**29  # a source of up to this many bytes is cached in memory


@contextmanager
def _reading(where: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged header or archive can raise nearly anything
        reason = "it is not plain NumPy data" if "pickle" in str(error) else error
        raise InputError(f"{where}: cannot read features from it ({reason})") from error


def _load(path: Path) -> Any:
    loaded = np.load(path, allow_pickle=False)
    if hasattr(loaded, "zip"):
        unpacked = sum(member.file_size for member in loaded.zip.infolist() if member.compress_type)
        if unpacked > MOST_UNPACKED:
            raise ValueError(f"it unpacks to over {MOST_UNPACKED:,} bytes; save it with np.savez")
    return loaded


def _read_array(path: Path) -> np.ndarray:
    """One image's `.npy` or `.npz`."""
    loaded = _load(path)
    if isinstance(loaded, np.ndarray):
        return loaded
    keys = [key for key in _ARRAY_KEYS if key in loaded] or loaded.files
    if len(keys) != 1:
        raise ValueError(f"{path} holds {loaded.files}; name one array 'features'")
    return loaded[keys[0]]


def _read_bytes(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _npz_entries(path: Path) -> Entries:
    """Rows are read in place if the archive is not compressed. Otherwise there is no way but to unpack it whole."""
    file = _load(path)
    names = file["ids"].tolist()
    member = file.zip.getinfo("features.npy")
    stream = file.zip.open(member)
    np.lib.format.read_magic(stream)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    if shape[0] != len(names):
        raise ValueError(f"it has {len(names)} ids, but features of shape {shape}")

    # A member starts with a header of 30 bytes, whose last 4 give the sizes of two fields that follow it.
    field_sizes = struct.unpack("<HH", _read_bytes(path, member.header_offset + 26, 4))
    start = member.header_offset + 30 + sum(field_sizes) + stream.tell()
    size = math.prod(shape[1:]) * dtype.itemsize
    unpacked = None
    if member.compress_type or fortran_order or dtype.hasobject:
        unpacked = file["features"]

    def read(row: int) -> np.ndarray:
        if unpacked is not None:
            return unpacked[row]
        data = _read_bytes(path, start + row * size, size)
        return np.frombuffer(data, dtype).reshape(shape[1:])

    for row, name in enumerate(names):
        if isinstance(name, bytes):
            name = name.decode()
        yield str(name), partial(read, row)


def _tsv_entries(path: Path) -> Entries:
    """Bottom-up attention's TSV. It is read as bytes, because rows are found again by their offsets."""

    def read(number: int, offset: int, size: int) -> np.ndarray:
        with _reading(f"{path}, line {number}"):
            row = _read_bytes(path, offset, size).strip()
            _, _, _, boxes, _, features = row.split(b"\t")
            data = base64.b64decode(features, validate=True)
            return np.frombuffer(data, "<f4").reshape(int(boxes), -1)

    offset = 0
    with path.open("rb", buffering=2**20) as file:
        for number, line in enumerate(file, 1):
            name = line[:256].partition(b"\t")[0].decode("utf-8-sig").strip()
            if name and name != "image_id":
                yield name, partial(read, number, offset, len(line))
            offset += len(line)


def _folder_entries(folder: Path) -> Entries:
    """A folder holds photos or arrays, whichever it has more of."""
    files = list(walk(folder))
    photos = [file for file in files if file.suffix.lower() in PHOTO_SUFFIXES]
    arrays = [file for file in files if re.search(r"\.(np[yz]|tsv(\.\d+)?)$", file.name)]
    used = max(arrays, photos, key=len)
    if len(used) < len(files):
        print(f"{folder}: passed over {len(files) - len(used)} files of other kinds")
    for file in used:
        name = file.relative_to(folder).as_posix()
        if used is photos:
            yield name, file
        elif ".np" in file.suffix:
            yield name[:-4], partial(_read_array, file)
        else:
            yield from _tsv_entries(file)


def _hdf5_entries(path: Path) -> Entries:
    """One dataset for each image, named `<id>` or `<id>_features`."""
    file = require("h5py", "hdf5").File(path, "r")
    names = [name for name in file if name.endswith("_features")]
    for name in names or file:
        yield name.removesuffix("_features"), partial(lambda name: file[name][()], name)


def _entries(path: Path) -> Entries:
    if path.suffix.lower() in PHOTO_SUFFIXES:
        return [(path.name, path)]
    if path.is_dir():
        return _folder_entries(path)
    head = _read_bytes(path, 0, 512)
    if head.startswith(b"PK"):
        return _npz_entries(path)
    if head.startswith(b"\x89HDF"):
        return _hdf5_entries(path)
    if re.match(rb"\s*([^\t\n]+\t){4}", head):
        return _tsv_entries(path)
    raise ValueError("not an .npz of 'ids' and 'features', an HDF5 file or an unpacked bottom-up TSV")


def open_index(path: Path) -> Index:
    """The images that a path holds. The official TSVs repeat some images: the copy that can be read is kept."""
    with _reading(path):
        entries = list(_entries(path))
    if not entries:
        raise InputError(f"{path}: it holds no photos ({' '.join(PHOTO_SUFFIXES)}) and no .npy, .npz or .tsv files")
    index: Index = {}
    for name, entry in entries:
        if name in index:
            damaged = Source([name, name], [index[name], entry]).problems
            if not damaged:
                raise InputError(f"{path}: it holds features for {name} twice. Remove one")
            if 1 in damaged:
                continue
        index[name] = entry
    return index


class Source:
    """One source's features, by image number. Each reader is a function, a `.npy` file, or the error of its image.

    Features that fit are cached in memory. Of larger ones only the first is checked now, unless `check_all` is set.
    """

    def __init__(self, names: list[str], readers: list[Any], check_all: bool = True) -> None:
        self.width = 0
        self.checksum = 0
        self._names = names
        self._readers = readers
        self._cache: dict[int, np.ndarray] = {}
        self.problems = {i: reader for i, reader in enumerate(readers) if isinstance(reader, InputError)}
        for i in progress(range(len(readers)), "Reading features"):
            if i in self.problems:
                continue
            try:
                regions = self[i]
            except InputError as error:
                self.problems[i] = error
                continue
            self.checksum = zlib.crc32(regions.tobytes(), self.checksum)

            # The first image gives the width, and an estimate of the size. That may be low, so the cache has a cap.
            if not self.width:
                self.width = regions.shape[1]
                fits = regions.nbytes * len(readers) <= _ROOM
                room = 4 * _ROOM
            room -= regions.nbytes
            if fits and room > 0:
                self._cache[i] = regions
            if not fits and not check_all:
                break

    def __getitem__(self, i: int) -> np.ndarray:
        """A vector, regions or a grid as [R, D], without the rows of zeros that pad its end."""
        if i in self._cache:
            return self._cache[i]
        reader = self._readers[i]
        with _reading(f"image {self._names[i]}"), np.errstate(over="ignore"):
            array = np.asarray(reader() if callable(reader) else np.load(reader))
            if array.dtype.kind not in "fiu" or not 1 <= array.ndim <= 3 or not array.size:
                raise ValueError(f"expected numbers shaped (D,), (R, D) or (H, W, D), not {array.dtype} {array.shape}")
            width = array.shape[-1]
            regions = array.reshape(-1, width).astype(np.float32)
            if not np.isfinite(regions).all():
                raise ValueError("they hold NaN or infinity")
            if self.width not in (0, width):
                raise ValueError(f"they are {width} wide, and the first image's {self.width}")
        last = np.flatnonzero(regions.any(1)).max(initial=0)
        return regions[: last + 1]


def _refuse(problems: list[InputError], total: int, skip_missing: bool) -> None:
    """Raise for images without features, unless they may be skipped and some are left."""
    listed = "\n".join(map(str, problems[:5]))
    if len(problems) == total:
        raise InputError(f"none of the {total} images has usable features. Check the path and the ids:\n{listed}")
    if problems and not skip_missing:
        raise InputError(f"{len(problems)} images have no usable features. --skip-missing leaves them out:\n{listed}")


def _are_parts(first: list[Any], second: list[Any]) -> bool:
    """Whether two paths are parts of one source: they hold different images, all as photos or all as arrays."""
    kinds = {callable(entry) for entry in first + second if entry}
    overlap = any(map(all, zip(first, second, strict=True)))
    return any(first) and any(second) and not overlap and len(kinds) == 1


def open_sources(
    indexes: list[tuple[str, Index]],
    examples: list[Example],
    image_encoders: tuple[str, ...],
    skip_missing: bool,
    device: torch.device,
    pooled: bool,
) -> tuple[list[Source], list[int]]:
    """Returns a source for each path (for photos, one for each encoder), and the numbers of the usable examples.

    Paths that hold different images, such as train2017 and val2017, are one source. Examples get their `photo`'s path.
    """
    columns: list[tuple[str, list[Any]]] = []
    for path, index in indexes:
        entries = match(examples, index)
        for _, other in columns:
            if _are_parts(other, entries):
                other[:] = [theirs or ours for theirs, ours in zip(other, entries, strict=True)]
                break
        else:
            columns.append((path, entries))

    # Missing images are refused now, and not after an hour of encoding.
    names = list(map(image_name, examples))
    sources = []
    for path, entries in columns:
        missing = []
        photos = []
        for i, entry in enumerate(entries):
            if not entry:
                entries[i] = InputError(f"{path}: found nothing, or several matches, for {names[i]}")
                missing.append(entries[i])
            elif isinstance(entry, Path):
                examples[i] = examples[i] | {"photo": entry}
                photos.append(entry)
        _refuse(missing, len(names), skip_missing)

        if not photos:
            sources.append(Source(names, entries, skip_missing))
            continue
        for encoder in image_encoders:
            cached = encode_photos(photos, encoder, device, pooled)
            readers = [cached.get(entry, entry) for entry in entries]
            sources.append(Source(names, readers, skip_missing))

    problems: dict[int, InputError] = {}
    for source in sources:
        problems |= source.problems
    _refuse(list(problems.values()), len(names), skip_missing)
    if problems:
        print(f"Left out {len(problems)} images. The first: {problems[min(problems)]}")
    return sources, [i for i in range(len(names)) if i not in problems]
