"""From `--features` to batches: find each image in each source, check it, and pad its regions."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable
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
from common.data.placement import keep, pinned, room, send, take
from common.data.splits import Example
from common.errors import InputError

_CPU = torch.device("cpu")
_SKIP = "--skip-missing leaves such images out"


def _as_regions(array: np.ndarray, where: str) -> np.ndarray:
    """A vector, regions or a grid as [R, D], without the rows of zeros that pad its end."""
    if array.dtype.kind not in "fiu" or not 1 <= array.ndim <= 3 or not array.size:
        raise InputError(f"{where}: expected numbers shaped (D,), (R, D) or (H, W, D), not {array.dtype} {array.shape}")
    with np.errstate(over="ignore"):
        regions = array.reshape(-1, array.shape[-1]).astype(np.float32)
    if not np.isfinite(regions).all():
        raise InputError(f"{where}: the features hold NaN or infinity")
    return regions[: 1 + np.flatnonzero(regions.any(1)).max(initial=0)]


class Source:
    """One source's features. Images are numbered by their place in `readers`.

    If they fit, they become one table on the device. Otherwise they stay on disk, and are read batch by batch.
    """

    def __init__(
        self,
        label: str,
        names: list[str],
        readers: list[Reader | InputError],
        check_all: bool = False,
        device: torch.device = _CPU,
    ) -> None:
        self.label, self._names, self._readers = label, names, readers
        self.width, self.checksum = 0, 0
        self.problems = {i: reader for i, reader in enumerate(readers) if isinstance(reader, InputError)}
        self._ahead: dict[tuple[int, ...], Future[tuple[Tensor, Tensor]]] = {}
        self._thread = ThreadPoolExecutor(1)
        held, fits, size, first = [torch.zeros(0)] * len(readers), True, 0, 0
        for i in range(len(readers)):
            if i not in self.problems and (fits or check_all):
                try:
                    regions = self._read(i)
                except InputError as error:
                    self.problems[i] = error
                    continue
                if not self.width:
                    self.width, size, first = regions.shape[1], regions.nbytes * len(readers), i
                    fits = size <= max(room(device), room(_CPU))
                if i == first or check_all or size <= room(_CPU):  # the same on every device
                    self.checksum = zlib.crc32(regions.tobytes(), self.checksum)
                if fits:
                    held[i] = torch.from_numpy(regions)
        self._counts = torch.tensor([len(regions) for regions in held])
        self._table: Tensor | None = None
        if fits and self.width and 4 * len(held) * self.width * int(self._counts.max()) <= 4 * size + room(_CPU):
            self._table = keep(pad_sequence([x.view(-1, self.width) for x in held], batch_first=True), device)

    def _read(self, i: int) -> np.ndarray:
        reader, where = self._readers[i], f"{self.label}, image {self._names[i]}"
        if isinstance(reader, InputError):
            raise reader
        regions = _as_regions(reader(), where)
        if self.width not in (0, regions.shape[1]):
            raise InputError(f"{where}: its features are {regions.shape[1]} wide, and the first image's {self.width}")
        return regions

    def _load(self, images: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
        arrays = [torch.from_numpy(self._read(i)) for i in images]
        return pinned(pad_sequence(arrays, batch_first=True), device), torch.tensor([len(array) for array in arrays])

    def prefetch(self, images: Iterable[int], device: torch.device) -> None:
        """Start to read a later `batch` in the background."""
        if self._table is None:
            self._ahead = {(images := tuple(images)): self._thread.submit(self._load, images, device)}

    def batch(self, images: Iterable[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Regions [B, R, D], and which of them are real [B, R]."""
        images = tuple(images)
        if self._table is not None:
            counts = self._counts[index := torch.tensor(images)]
            regions = take(self._table[:, : counts.max()] if device.type == "cpu" else self._table, index, device)
        else:
            regions, counts = self._ahead.pop(images).result() if images in self._ahead else self._load(images, device)
        return send(regions, device), send(torch.arange(regions.shape[1]) < counts[:, None], device)


def _bare(name: str) -> str:
    """What stays the same when a photo's name is given to its features: `val/000042.jpg` -> `val/42`."""
    name = name.replace("\\", "/").removeprefix("./")
    name = name.rpartition(".")[0] if name.lower().endswith(PHOTO_SUFFIXES) else name
    return re.sub(r"(?:^|(?<=/))0+(?=\d+$)", "", name)


def _match(examples: list[Example], keys: Iterable[str]) -> list[str | None]:
    """Each example's key in a source, which may name its images by id or by file name: whichever finds more."""
    exact, by_base = set(keys), dict[str, list[tuple[str, str]]]()
    for key in exact:
        by_base.setdefault(_bare(key).rpartition("/")[2], []).append((key, "/" + _bare(key)))

    def find(name: str) -> str | None:
        """One side may give more of the folders than the other, but those that both give must agree."""
        ours = "/" + _bare(name)
        found = [
            k
            for k, theirs in by_base.get(ours.rpartition("/")[2], [])
            if ours.endswith(theirs) or theirs.endswith(ours)
        ]
        return found[0] if len(found) == 1 else None

    def find_all(field: str) -> list[str | None]:
        names = [str(example.get(field, example["id"])) for example in examples]
        found = {name: name if name in exact else find(name) for name in names}
        claims = Counter(found.values())  # a.jpg and a.png must not share the features called a
        return [found[name] if name in exact or claims[found[name]] == 1 else None for name in names]

    return min(find_all("file_name"), find_all("id"), key=lambda found: found.count(None))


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
            return cls(label, {path.name: path}, {}) if _is_photo(path) else cls(label, {}, index_file(path))
        files = list(_walk(path))
        photos, arrays = list(filter(_is_photo, files)), list(filter(is_feature_file, files))
        if not photos and not arrays:
            raise InputError(
                f"{label}: it holds no photos ({' '.join(PHOTO_SUFFIXES)}) and no .npy, .npz or .tsv files"
            )
        used = photos if len(photos) > len(arrays) else arrays
        if others := sorted(set(files) - set(used)):
            print(f"{label}: passed over {len(others)} files of other kinds, such as {others[0].name}")
        if used is photos:
            return cls(label, {photo.relative_to(path).as_posix(): photo for photo in photos}, {})
        return cls(label, {}, index_folder(path, arrays))

    def sources(
        self, examples: list[Example], encoders: list[str], skip_missing: bool, device: torch.device
    ) -> list[Source]:
        """One source, or for photos one for each encoder. An image without features is an error or is skipped."""
        names = [str(example.get("file_name", example["id"])) for example in examples]
        keys = _match(examples, self.photos or self.index)
        missing = {
            i: InputError(f"{self.label}: found nothing, or more than one match, for image {names[i]}")
            for i, key in enumerate(keys)
            if key is None
        }
        _refuse(missing, len(keys), skip_missing)  # now, and not after an hour of encoding
        sources = []
        for encoder in encoders if self.photos else [""]:
            readers: dict[str | None, Reader | InputError] = dict(self.index.items())
            if self.photos:
                wanted = [key for key in keys if key is not None]
                for key, file in zip(
                    wanted, encode_photos([self.photos[k] for k in wanted], encoder, device), strict=True
                ):
                    readers[key] = partial(read_array, file) if isinstance(file, Path) else file
            source = Source(
                self.label, names, [missing.get(i) or readers[key] for i, key in enumerate(keys)], skip_missing, device
            )
            _refuse(source.problems, len(keys), skip_missing)
            sources.append(source)
            if source.problems:
                print(f"Left out {len(source.problems)} images. The first: {next(iter(source.problems.values()))}")
        return sources


def _is_photo(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


def _walk(folder: Path) -> Iterable[Path]:
    """Every file below a folder, through links, without hidden ones."""
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from _walk(path) if path.is_dir() else [path]


def _refuse(problems: dict[int, InputError], total: int, skip_missing: bool) -> None:
    if problems and (not skip_missing or len(problems) == total):
        listed = "\n".join(str(problem) for problem in list(problems.values())[:5])
        remedy = "check the path and the ids" if len(problems) == total else _SKIP
        raise InputError(f"{len(problems)} of {total} images have no usable features ({remedy}):\n{listed}")
