"""From `--features` to batches: find each image in each source, check it, and pad its regions."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.captions.feature_files import Index, Reader, index_file, index_folder, is_feature_file, read_array
from common.data.photos import PHOTO_SUFFIXES, encode_photos
from common.data.placement import pinned, room, send, take
from common.data.splits import Example
from common.errors import InputError

_CPU = torch.device("cpu")


def _as_regions(array: np.ndarray, where: str) -> np.ndarray:
    """A vector, regions or a grid as [R, D], without the rows of zeros that pad its end."""
    if array.dtype.kind not in "fiu" or not 1 <= array.ndim <= 3 or not array.size:
        raise InputError(f"{where}: expected numbers shaped (D,), (R, D) or (H, W, D), not {array.dtype} {array.shape}")
    with np.errstate(over="ignore"):
        regions = array.reshape(-1, array.shape[-1]).astype(np.float32)
    if not np.isfinite(regions).all():
        raise InputError(f"{where}: the features hold NaN or infinity")
    last_real = np.flatnonzero(regions.any(1)).max(initial=0)
    return regions[: last_real + 1]


class _Table:
    """All images' regions end to end, without padding. It is filled where it will stay, so the host has no copy."""

    def __init__(self, images: int, first: np.ndarray, device: torch.device) -> None:
        self._starts = np.zeros(images, np.int64)
        self._counts = np.zeros(images, np.int64)
        # Row 0 is what batches are padded with. There is room for as many regions in each image as in the first.
        self._rows = torch.empty(1 + images * len(first), first.shape[1], device=device)
        self._rows[0].zero_()
        self._used = 1

    @property
    def nbytes(self) -> int:
        return self._rows[: self._used].nbytes

    def add(self, image: int, regions: np.ndarray) -> None:
        end = self._used + len(regions)
        if end > len(self._rows):
            larger = self._rows.new_empty(end * 3 // 2, regions.shape[1])
            larger[: self._used] = self._rows[: self._used]
            self._rows = larger
        self._rows[self._used : end].copy_(torch.from_numpy(regions))
        self._starts[image] = self._used
        self._counts[image] = len(regions)
        self._used = end

    def batch(self, images: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Their regions [B, R, D], and how many are real [B]."""
        counts = self._counts[images]
        slots = np.arange(counts.max())
        rows = np.where(slots < counts[:, None], self._starts[images, None] + slots, 0)  # [B, R]
        regions = take(self._rows, torch.from_numpy(rows).flatten(), device)
        return regions.unflatten(0, rows.shape), torch.from_numpy(counts)


class Source:
    """One source's features. Images are numbered by their place in `readers`.

    If they fit, they become one table on the device. Otherwise they stay on disk, and are read batch by batch; then
    only the first image is checked now, unless `check_all` is set.
    """

    def __init__(
        self,
        label: str,
        names: list[str],
        readers: list[Reader | InputError],
        check_all: bool = False,
        device: torch.device = _CPU,
    ) -> None:
        self.label = label
        self.width = 0
        self.checksum = 0
        self.problems = {i: reader for i, reader in enumerate(readers) if isinstance(reader, InputError)}
        self._names = names
        self._readers = readers
        self._table: _Table | None = None
        self._ahead: dict[tuple[int, ...], Future[tuple[Tensor, Tensor]]] = {}
        self._thread = ThreadPoolExecutor(1)
        self._scan(check_all, device)

    def _usable(self) -> Iterator[tuple[int, np.ndarray]]:
        """Read the images one by one, and note the problems."""
        for i in range(len(self._readers)):
            try:
                yield i, self._read(i)
            except InputError as error:
                self.problems[i] = error

    def _scan(self, check_all: bool, device: torch.device) -> None:
        """Check the images, and set the width, the checksum and the table."""
        images = self._usable()
        first = next(images, None)
        if first is None:
            return

        # The first image gives the width, and an estimate of the size.
        i, regions = first
        self.width = regions.shape[1]
        self.checksum = zlib.crc32(regions.tobytes())
        size = regions.nbytes * len(self._readers)
        if size <= max(room(device), room(_CPU)):
            self._table = _Table(len(self._readers), regions, device if size <= room(device) else _CPU)
            self._table.add(i, regions)
        elif not check_all:
            return

        checksum_all = check_all or size <= room(_CPU)  # so that it does not depend on the device
        largest_table = 4 * size + room(_CPU)
        for i, regions in images:
            if checksum_all:
                self.checksum = zlib.crc32(regions.tobytes(), self.checksum)
            if self._table and self._table.nbytes > largest_table:
                self._table = None  # the first image was far smaller than the others
            if self._table:
                self._table.add(i, regions)

    def _read(self, i: int) -> np.ndarray:
        reader = self._readers[i]
        if isinstance(reader, InputError):
            raise reader
        where = f"{self.label}, image {self._names[i]}"
        regions = _as_regions(reader(), where)
        if self.width not in (0, regions.shape[1]):
            raise InputError(f"{where}: its features are {regions.shape[1]} wide, and the first image's {self.width}")
        return regions

    def _load(self, images: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
        arrays = [torch.from_numpy(self._read(i)) for i in images]
        counts = torch.tensor([len(array) for array in arrays])
        return pinned(pad_sequence(arrays, batch_first=True), device), counts

    def prefetch(self, images: Iterable[int], device: torch.device) -> None:
        """Start to read a later `batch` in the background."""
        if self._table is None:
            images = tuple(images)
            self._ahead = {images: self._thread.submit(self._load, images, device)}

    def batch(self, images: Iterable[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Regions [B, R, D], and which of them are real [B, R]. R is the most that these images have."""
        images = tuple(images)
        if self._table is not None:
            regions, counts = self._table.batch(list(images), device)
        elif images in self._ahead:
            regions, counts = self._ahead.pop(images).result()
        else:
            regions, counts = self._load(images, device)
        real = torch.arange(regions.shape[1]) < counts[:, None]
        return send(regions, device), send(real, device)


def _bare(name: str) -> str:
    """What stays the same when a photo's name is given to its features: `val/000042.jpg` -> `val/42`."""
    name = name.replace("\\", "/").removeprefix("./")
    if name.lower().endswith(PHOTO_SUFFIXES):
        name = name.rpartition(".")[0]
    return re.sub(r"(?:^|(?<=/))0+(?=\d+$)", "", name)


def _endings(name: str) -> list[str]:
    """The bare name with fewer and fewer of its folders: `a/b/01.jpg` -> `a/b/1`, `b/1`, `1`."""
    parts = _bare(name).split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def _image_name(example: Example) -> str:
    return str(example.get("file_name", example["id"]))


def _match(examples: list[Example], keys: Iterable[str]) -> list[str | None]:
    """Each example's key in a source, which may name its images by id or by file name: whichever finds more."""
    exact = set(keys)
    by_bare_name = defaultdict(list)
    by_ending = defaultdict(list)
    for key in exact:
        endings = _endings(key)
        by_bare_name[endings[0]].append(key)
        for ending in endings:
            by_ending[ending].append(key)

    def find(name: str) -> str | None:
        """One side may give more of the folders than the other, but those that both give must agree."""
        if name in exact:
            return name
        whole, *shorter = _endings(name)
        found = by_ending.get(whole, [])[:2]  # two are enough to show that it is ambiguous
        for ending in shorter:
            found += by_bare_name.get(ending, [])[:2]
        return found[0] if len(found) == 1 else None

    def find_all(names: list[str]) -> list[str | None]:
        found = {name: find(name) for name in names}
        claims = Counter(found.values())
        for name, key in found.items():
            if key != name and claims[key] > 1:  # a.jpg and a.png must not share the features called a
                found[name] = None
        return [found[name] for name in names]

    by_file_name = find_all([_image_name(example) for example in examples])
    by_id = find_all([str(example["id"]) for example in examples])
    return min(by_file_name, by_id, key=lambda found: found.count(None))


@dataclass
class Location:
    """What one path holds: photos that are yet to be encoded, or else an index of features."""

    label: str
    photos: dict[str, Path]
    index: Index

    @classmethod
    def open(cls, path: Path, flag: str) -> "Location":
        label = f"{flag} {path}"
        if not path.exists():
            raise InputError(f"{label}: no such file or folder")
        if not path.is_dir():
            if _is_photo(path):
                return cls(label, {path.name: path}, {})
            return cls(label, {}, index_file(path))

        # A folder holds whichever it has more of.
        files = list(_walk(path))
        photos = list(filter(_is_photo, files))
        arrays = list(filter(is_feature_file, files))
        if not photos and not arrays:
            suffixes = " ".join(PHOTO_SUFFIXES)
            raise InputError(f"{label}: it holds no photos ({suffixes}) and no .npy, .npz or .tsv files")
        used = max(arrays, photos, key=len)
        others = sorted(set(files) - set(used))
        if others:
            print(f"{label}: passed over {len(others)} files of other kinds, such as {others[0].name}")
        if used is photos:
            return cls(label, {photo.relative_to(path).as_posix(): photo for photo in photos}, {})
        return cls(label, {}, index_folder(path, arrays))

    def _encoded(
        self, keys: list[str], encoder: str, device: torch.device, pooled: bool
    ) -> dict[str, Reader | InputError]:
        """For each of these photos, the reader of its features, or the reason why it has none."""
        files = encode_photos([self.photos[key] for key in keys], encoder, device, pooled)
        readers = [partial(read_array, file) if isinstance(file, Path) else file for file in files]
        return dict(zip(keys, readers, strict=True))

    def sources(
        self,
        examples: list[Example],
        encoders: list[str],
        skip_missing: bool,
        device: torch.device,
        pooled: bool = False,
    ) -> list[Source]:
        """One source, or for photos one for each encoder. An image without features is an error or is skipped."""
        names = [_image_name(example) for example in examples]
        keys = _match(examples, self.photos or self.index)
        missing = {
            i: InputError(f"{self.label}: found nothing, or more than one match, for image {names[i]}")
            for i, key in enumerate(keys)
            if key is None
        }
        _refuse(missing, len(keys), skip_missing)  # now, and not after an hour of encoding

        def open_source(index: Mapping[str, Reader | InputError]) -> Source:
            readers = [missing[i] if key is None else index[key] for i, key in enumerate(keys)]
            source = Source(self.label, names, readers, skip_missing, device)
            _refuse(source.problems, len(keys), skip_missing)
            if source.problems:
                first = next(iter(source.problems.values()))
                print(f"Left out {len(source.problems)} images. The first: {first}")
            return source

        if not self.photos:
            return [open_source(self.index)]
        found = [key for key in keys if key is not None]
        return [open_source(self._encoded(found, encoder, device, pooled)) for encoder in encoders]


def join_locations(locations: list[Location], examples: list[Example]) -> list[Location]:
    """Those that hold different examples, such as train2017 and val2017, become one. The others stay separate."""
    if len(locations) == 1:
        return locations

    joined: list[Location] = []
    held: list[set[int]] = []  # the numbers of the examples that each of those has
    for location in locations:
        keys = _match(examples, location.photos or location.index)
        ours = {i for i, key in enumerate(keys) if key is not None}
        for n, (other, theirs) in enumerate(zip(joined, held, strict=True)):
            same_kind = bool(location.photos) == bool(other.photos)
            if same_kind and ours and theirs and ours.isdisjoint(theirs):
                print(f"{other.label} and {location.label} hold different images, and are read as one source")
                label = f"{other.label} and {location.label}"
                joined[n] = Location(label, other.photos | location.photos, other.index | location.index)
                theirs.update(ours)
                break
        else:
            joined.append(location)
            held.append(ours)

    if all(held) and not set.intersection(*held):
        labels = "; ".join(location.label for location in joined)
        raise InputError(f"no image is in all of these: {labels}. Give photos for all images, or features for all")
    return joined


def _is_photo(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


def _walk(folder: Path) -> Iterable[Path]:
    """Every file below a folder, through links, without hidden ones."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path)
        else:
            yield path


def _refuse(problems: dict[int, InputError], total: int, skip_missing: bool) -> None:
    """Raise for images without features, unless they may be skipped and some are left."""
    if not problems:
        return
    if len(problems) == total:
        remedy = "check the path and the ids"
    elif not skip_missing:
        remedy = "--skip-missing leaves such images out"
    else:
        return
    listed = "\n".join(map(str, list(problems.values())[:5]))
    raise InputError(f"{len(problems)} of {total} images have no usable features ({remedy}):\n{listed}")
