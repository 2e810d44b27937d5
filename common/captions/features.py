"""From `--features` to arrays: the four formats, finding each image in each source, and checking it."""

import base64
import re
import struct
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.data.batches import Example
from common.data.photos import PHOTO_SUFFIXES, encode_photos
from common.errors import InputError, require
from common.files import MOST_UNPACKED

Entries = list[tuple[str, Any]]  # an image's name, and the path of its photo or a function that reads its array
_ARRAY_KEYS = ("feat", "features", "z", "x", "arr_0")
_ROOM = 2**29  # a source of up to so many bytes is held in memory


@contextmanager
def _reading(where: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged header or archive can raise nearly anything
        reason = "it is not plain NumPy data" if "pickle" in str(error) else error
        raise InputError(f"{where}: cannot read features from it ({reason})") from error


def _load(path: Path) -> Any:
    loaded = np.load(path, allow_pickle=False)
    members = loaded.zip.infolist() if hasattr(loaded, "zip") else []
    if sum(member.file_size for member in members if member.compress_type) > MOST_UNPACKED:
        raise ValueError(f"it unpacks to over {MOST_UNPACKED:,} bytes; save it with np.savez, which is read in place")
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
    names = [name.decode() if isinstance(name, bytes) else str(name) for name in file["ids"].tolist()]
    member = file.zip.getinfo("features.npy")
    stream = file.zip.open(member)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    if shape[0] != len(names):
        raise ValueError(f"it has {len(names)} ids, but features of shape {shape}")
    if member.compress_type != zipfile.ZIP_STORED or fortran_order or dtype.hasobject:
        return list(zip(names, (row.copy for row in file["features"]), strict=True))

    # A member starts with a header of 30 bytes, whose last 4 give the sizes of two fields that follow it.
    field_sizes = struct.unpack("<HH", _read_bytes(path, member.header_offset + 26, 4))
    start = member.header_offset + 30 + sum(field_sizes) + stream.tell()
    size = int(np.prod(shape[1:])) * dtype.itemsize

    def read(row: int) -> np.ndarray:
        return np.frombuffer(_read_bytes(path, start + row * size, size), dtype).reshape(shape[1:])

    return [(name, partial(read, row)) for row, name in enumerate(names)]


def _tsv_entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Bottom-up attention's TSV. It is read as bytes, because rows are found again by their offsets."""

    def read(number: int, offset: int, size: int) -> np.ndarray:
        with _reading(f"{path}, line {number}"):
            _, _, _, boxes, _, features = _read_bytes(path, offset, size).strip().split(b"\t")
            return np.frombuffer(base64.b64decode(features, validate=True), "<f4").reshape(int(boxes), -1)

    offset = 0
    with path.open("rb", buffering=2**20) as file:
        for number, line in enumerate(file, 1):
            name = line[:256].partition(b"\t")[0].decode("utf-8-sig").strip()
            if name and name != "image_id":
                yield name, partial(read, number, offset, len(line))
            offset += len(line)


def _walk(folder: Path) -> Iterator[Path]:
    """Every file below a folder, through links, without hidden ones."""
    for path in sorted(folder.glob("[!.]*")):
        yield from _walk(path) if path.is_dir() else [path]


def _entries(path: Path) -> Entries:
    if path.suffix.lower() in PHOTO_SUFFIXES:
        return [(path.name, path)]
    if not path.is_dir():
        head = _read_bytes(path, 0, 512)
        if head.startswith(b"PK"):
            return _npz_entries(path)
        if head.startswith(b"\x89HDF"):  # one dataset for each image, named `<id>` or `<id>_features`
            file = require("h5py", "hdf5").File(path, "r")
            names = [name for name in file if name.endswith("_features")] or list(file)
            return [(name.removesuffix("_features"), partial(lambda name: file[name][()], name)) for name in names]
        if not re.match(rb"\s*([^\t\n]+\t){4}", head):
            raise ValueError("not an .npz of 'ids' and 'features', an HDF5 file or an unpacked bottom-up TSV")
        return list(_tsv_entries(path))

    # A folder holds whichever it has more of.
    files = list(_walk(path))
    photos = [file for file in files if file.suffix.lower() in PHOTO_SUFFIXES]
    arrays = [file for file in files if re.search(r"\.(np[yz]|tsv(\.\d+)?)$", file.name)]
    used = max(arrays, photos, key=len)
    if len(used) < len(files):
        print(f"{path}: passed over {len(files) - len(used)} files of other kinds")
    entries: Entries = []
    for file in used:
        name = file.relative_to(path).as_posix()
        if used is photos:
            entries.append((name, file))
        else:
            entries += [(name[:-4], partial(_read_array, file))] if ".np" in file.suffix else _tsv_entries(file)
    return entries


def open_index(path: Path) -> dict[str, Any]:
    """The entries by name. Of a repeated image, the copy that can be read is kept, as the official TSVs need."""
    with _reading(path):
        entries = _entries(path)
    if not entries:
        raise InputError(f"{path}: it holds no photos ({' '.join(PHOTO_SUFFIXES)}) and no .npy, .npz or .tsv files")
    index: dict[str, Any] = {}
    for name, entry in entries:
        if name in index and Source([name] * 2, [index[name], entry]).usable == [0, 1]:
            raise InputError(f"{path}: it holds features for {name} twice. Remove one")
        if name not in index or Source([name], [entry]).usable:
            index[name] = entry
    return index


def _endings(name: str) -> list[str]:
    """What stays when a photo's name is given to its features, with fewer and fewer folders: a/01.jpg -> a/1, 1."""
    name = name.replace("\\", "/").removeprefix("./")
    if name.lower().endswith(PHOTO_SUFFIXES):
        name = name.rpartition(".")[0]
    parts = re.sub(r"(?:^|(?<=/))0+(?=\d+$)", "", name).split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def image_name(example: Example) -> str:
    return str(example.get("file_name", example["id"]))


def match(examples: list[Example], index: dict[str, Any]) -> list[Any]:
    """Each example's entry, or None. A source may name its images by id or by file name: whichever finds more."""
    by_bare_name = defaultdict(list)
    by_ending = defaultdict(list)
    for key in index:
        by_bare_name[_endings(key)[0]].append(key)
        for ending in _endings(key):
            by_ending[ending].append(key)

    def find(name: str) -> str | None:
        """One side may give more of the folders than the other, but those that both give must agree."""
        whole, *shorter = _endings(name)
        found = by_ending[whole][:2] + [key for ending in shorter for key in by_bare_name[ending][:2]]
        return found[0] if len(found) == 1 else None

    def find_all(names: list[str]) -> list[Any]:
        keys = {name: name if name in index else find(name) for name in names}
        claims = Counter(keys.values())  # a.jpg and a.png must not share the features called a
        return [index.get(keys[name] or "") if name in index or claims[keys[name]] == 1 else None for name in names]

    by_file_name = find_all(list(map(image_name, examples)))
    by_id = find_all([str(example["id"]) for example in examples])
    return min(by_file_name, by_id, key=lambda found: found.count(None))


class Source:
    """One source's features, by the images' numbers. A reader may also be the reason why there is none.

    If they fit, they are held in memory. Otherwise only the first is checked now, unless `check_all` is set.
    """

    def __init__(self, names: list[str], readers: list[Callable[[], Any] | InputError], check_all: bool = True) -> None:
        self.width = 0
        self.checksum = 0
        self.problems = {i: reader for i, reader in enumerate(readers) if isinstance(reader, InputError)}
        self._names = names
        self._readers: list[Any] = readers
        self._held: dict[int, np.ndarray] = {}
        room = 0
        for i in sorted(set(range(len(readers))) - self.problems.keys()):
            try:
                regions = self[i]
            except InputError as error:
                self.problems[i] = error
                continue
            if not self.width:  # the first image gives the width, and an estimate of the size
                self.width = regions.shape[1]
                fits = regions.nbytes * len(readers) <= _ROOM
                room = 4 * _ROOM if fits else 0
            self.checksum = zlib.crc32(regions.tobytes(), self.checksum)
            room -= regions.nbytes
            if room > 0:
                self._held[i] = regions
            elif not fits and not check_all:
                break
        self.usable = [i for i in range(len(readers)) if i not in self.problems]

    def __getitem__(self, i: int) -> np.ndarray:
        """A vector, regions or a grid as [R, D], without the rows of zeros that pad its end."""
        if i in self._held:
            return self._held[i]
        with _reading(f"image {self._names[i]}"), np.errstate(over="ignore"):
            array = np.asarray(self._readers[i]())
            if array.dtype.kind not in "fiu" or not 1 <= array.ndim <= 3 or not array.size:
                raise ValueError(f"expected numbers shaped (D,), (R, D) or (H, W, D), not {array.dtype} {array.shape}")
            regions = array.reshape(-1, array.shape[-1]).astype(np.float32)
            if not np.isfinite(regions).all():
                raise ValueError("they hold NaN or infinity")
            if self.width not in (0, regions.shape[1]):
                raise ValueError(f"they are {regions.shape[1]} wide, and the first image's {self.width}")
        return regions[: np.flatnonzero(regions.any(1)).max(initial=0) + 1]


def _refuse(problems: list[InputError], total: int, skip_missing: bool) -> None:
    """Raise for images without features, unless they may be skipped and some are left."""
    if problems and (len(problems) == total or not skip_missing):
        remedy = "check the path and the ids" if len(problems) == total else "--skip-missing leaves such images out"
        listed = "\n".join(map(str, problems[:5]))
        raise InputError(f"{len(problems)} of {total} images have no usable features ({remedy}):\n{listed}")


def open_sources(
    indexes: dict[str, dict[str, Any]], examples: list[Example], args: Any, device: torch.device, pooled: bool
) -> list[Source]:
    """A source for each path's index, or for photos one for each --image-encoder. Examples get their `photo`'s path.

    Paths that hold different images, such as train2017 and val2017, are one source.
    """
    columns: dict[str, list[Any]] = {}
    for path, index in indexes.items():
        entries = match(examples, index)
        for other in columns.values():
            pairs = list(zip(other, entries, strict=True))
            if any(entries) and not any(map(all, pairs)) and len({callable(x) for x in other + entries if x}) == 1:
                other[:] = [theirs or ours for theirs, ours in pairs]
                break
        else:
            columns[path] = entries

    names = list(map(image_name, examples))
    sources = []
    for path, entries in columns.items():
        missing = {
            i: InputError(f"{path}: found nothing, or several matches, for {names[i]}")
            for i, entry in enumerate(entries)
            if not entry
        }
        _refuse(list(missing.values()), len(names), args.skip_missing)  # now, and not after an hour of encoding
        photos = [entry for entry in entries if isinstance(entry, Path)]
        for encoder in args.image_encoder if photos else [None]:
            cached = encode_photos(photos, encoder, device, pooled) if photos else {}
            readers = [missing.get(i) or cached.get(entry, entry) for i, entry in enumerate(entries)]
            readers = [partial(_read_array, reader) if isinstance(reader, Path) else reader for reader in readers]
            sources.append(Source(names, readers, args.skip_missing))
            problems = list(sources[-1].problems.values())
            _refuse(problems, len(names), args.skip_missing)
            if problems:
                print(f"Left out {len(problems)} images. The first: {problems[0]}")
        for i, entry in enumerate(entries if photos else []):
            examples[i] = examples[i] | {"photo": entry}
    return sources
