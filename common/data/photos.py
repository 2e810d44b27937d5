"""Photos: finding, opening and showing them, and their features, which a vision model encodes once, into a cache."""

import base64
import hashlib
import io
import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from common import ranks
from common.data.batches import Example
from common.data.splits import PhotoId, split_named
from common.errors import InputError, require
from common.files import read_json, write_bytes
from common.hub import from_pretrained, load_model
from common.progress import progress

PHOTO_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".avif", ".heic", ".heif", ".jxl", ".jp2",
    ".bmp", ".gif", ".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm",
)  # fmt: skip
_GRID = 2  # a photo becomes one global vector and _GRID x _GRID regions
_BATCH = 16
_STYLE = """body{font:16px system-ui,sans-serif;margin:24px;display:grid;gap:24px;
grid-template-columns:repeat(auto-fill,minmax(240px,1fr))}figure{margin:0;overflow-wrap:anywhere}
img{width:100%;height:240px;object-fit:contain;background:#eee}small{display:block;color:#666}"""


def walk(folder: Path) -> Iterator[Path]:
    """Every file below a folder, through links, without hidden ones."""
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir():
            yield from walk(path)
        else:
            yield path


def photos_in(path: Path) -> dict[str, Path]:
    """The photos below a folder, by their names in it, or the one photo that the path names."""
    if path.is_file():
        return {path.name: path}
    files = list(walk(path))
    photos = [file for file in files if file.suffix.lower() in PHOTO_SUFFIXES]
    if not photos:
        raise InputError(f"{path}: found no photos there ({' '.join(PHOTO_SUFFIXES)})")
    if len(photos) < len(files):
        print(f"{path}: passed over {len(files) - len(photos)} files of other kinds")
    return {file.relative_to(path).as_posix(): file for file in photos}


def split_of_photo(name: str) -> str | None:
    """The split that a folder in a photo's relative path names, as in test/1.jpg or images/val/cats/1.jpg."""
    *folders, _ = name.replace("\\", "/").split("/")
    return next(filter(None, map(split_named, reversed(folders))), None)


def existing_spelling(path: Path) -> Path:
    """The path as the disk spells it. macOS writes an accented letter as two characters, and most tables as one."""
    spellings = [path, *(Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))]
    return next(filter(os.path.exists, spellings), path)


def _endings(name: str) -> list[str]:
    """The name without its extension and leading zeros, with fewer and fewer folders: a/01.jpg -> a/1, 1."""
    name = unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
    if name.lower().endswith(PHOTO_SUFFIXES):
        name = name.rpartition(".")[0]
    name = re.sub(r"(?:^|(?<=/))0+(?=\d+$)", "", name)  # leading zeros
    parts = name.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def image_name(example: Example) -> str:
    return str(example.get("file_name", example["id"]))


def match(examples: list[Example], index: dict[str, Any]) -> list[Any]:
    """Each example's entry in `index`, or None. Matches by file name, or by id if that finds more."""
    by_bare_name = defaultdict(list)
    by_ending = defaultdict(list)
    for key in index:
        endings = _endings(key)
        by_bare_name[endings[0]].append(key)
        for ending in endings:
            by_ending[ending].append(key)

    def find(name: str) -> Any:
        """The one key that matches. Either may leave out leading folders, but the folders in both must agree."""
        if name in index:
            return name
        whole, *shorter = _endings(name)
        found = by_ending[whole][:2]
        for ending in shorter:
            found += by_bare_name[ending][:2]
        return found[0] if len(found) == 1 else None

    def find_all(names: list[str]) -> list[Any]:
        keys = {name: find(name) for name in names}
        claims = Counter(keys.values())
        for name, key in keys.items():
            if name != key and claims[key] > 1:  # a.jpg and a.png must not share the features called a
                keys[name] = None
        return [index.get(keys[name]) for name in names]

    by_file_name = find_all(list(map(image_name, examples)))
    by_id = find_all([str(example["id"]) for example in examples])
    return min(by_file_name, by_id, key=lambda found: found.count(None))


def open_photo(photo: Any) -> Any:
    """A path or a PIL image as a viewer shows it: upright, in 8-bit RGB, with transparency over white."""
    pil = require("PIL.Image")
    try:
        image = photo if isinstance(photo, pil.Image) else pil.open(photo)
        has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
        if image.mode in ("I", "F") and not has_16_bits:
            raise ValueError("its pixels are 32-bit or signed numbers, with no fixed white. Save it with 8 or 16 bits")
        image = require("PIL.ImageOps").exif_transpose(image)
        if has_16_bits:  # `convert` would clip them to white
            image = pil.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if not image.has_transparency_data:
            return image.convert("RGB")
        white = pil.new("RGBA", image.size, "white")
        return pil.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, AttributeError, pil.DecompressionBombError) as error:
        raise InputError(f"{photo}: not a readable image ({error})") from error


def photo_page(photos: list[Any], rows: list[dict[str, Any]]) -> str:
    """One self-contained HTML page, with each photo above its row's text and id."""
    parts = [f'<!doctype html><meta charset="utf-8"><title>Captions</title><style>{_STYLE}</style>']
    for path, row in zip(photos, rows, strict=True):
        photo = open_photo(path)
        photo.thumbnail((400, 400))
        jpeg = io.BytesIO()
        photo.save(jpeg, "JPEG")
        encoded = base64.b64encode(jpeg.getvalue()).decode()
        image = f'<img alt="" src="data:image/jpeg;base64,{encoded}">'
        text = f"<figcaption>{escape(row['text'])}<small>{escape(str(row['id']))}</small></figcaption>"
        parts.append(f"<figure>{image}{text}</figure>")
    return "\n".join(parts)


def _pool(hidden: Tensor, pooled: Tensor | None = None) -> Tensor:
    """A vision model's last layer -> the global vector, and then the regions [B, 1 + _GRID ** 2, D].

    The model's own `pooled` output is the global vector, if it is as wide as a region.
    """
    if hidden.ndim == 4:  # a convolutional map [B, D, H, W]
        grid = hidden
        whole = hidden.mean((2, 3))
    else:  # [B, tokens, D]: a square of patches, after a class token if there is one
        side = int(hidden.shape[1] ** 0.5)
        grid = hidden[:, -side * side :].mT.unflatten(2, (side, side))
        has_class_token = hidden.shape[1] > side * side
        whole = hidden[:, 0] if has_class_token else hidden.mean(1)
    if pooled is not None and pooled.numel() == whole.numel():
        whole = pooled.flatten(1)
    regions = adaptive_avg_pool2d(grid, _GRID).flatten(2).mT
    return torch.cat([whole[:, None], regions], 1)


def photo_encoder(name: str, device: torch.device, pooled: bool) -> Callable[[list[Any]], Any]:
    """A function from the results of `open_photo` to their features [N, regions, D], in float16.

    With `pooled`, the first region is the model's pooled output.
    """
    processor = from_pretrained("AutoImageProcessor", name, "--image-encoder")
    model: Any = load_model("AutoModel", name, "--image-encoder")
    model = getattr(model, "vision_model", model)  # CLIP and its like also have a text model
    model.eval().to(device)

    @torch.no_grad()
    def encode(photos: list[Any]) -> Any:
        # Resize to the model's input size without the usual centre crop, which hides things that captions mention.
        height, width = processor(photos[0], return_tensors="pt").pixel_values.shape[2:]
        photos = [photo.resize((width, height)) for photo in photos]
        pixels = processor(photos, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        output = model(pixels.to(device))
        whole = output.get("pooler_output") if pooled else None
        return _pool(output.last_hidden_state, whole).half().cpu().numpy()

    return encode


def cache_folder(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "seqrl", name)


def _identify(path: Path) -> PhotoId | InputError:
    try:
        photo = open_photo(path)
    except InputError as error:
        return error
    pixels = hashlib.sha256(f"{photo.size}".encode() + photo.tobytes())
    return PhotoId(pixels.hexdigest(), hashlib.sha256(path.read_bytes()).hexdigest())


def _version(path: Path) -> str:
    """Changes when the file is edited or replaced."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ""  # opening it will say what is wrong
    return f"{path.name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def identify_photos(paths: Iterable[Path], skip_unreadable: bool = False) -> dict[Path, PhotoId]:
    """Checks that each photo opens, and hashes it. The hashes are cached, in one file for each folder of photos."""
    versions = {path: _version(path) for path in paths}
    cache_files = {}
    caches: dict[Path, dict[str, Any]] = {}
    for folder in {path.parent for path in versions}:
        digest = hashlib.sha256(os.fsencode(os.path.abspath(folder))).hexdigest()[:32]
        file = cache_files[folder] = cache_folder("photo_ids") / f"{digest}.json"
        caches[folder] = read_json(file) if file.exists() else {}

    new = [path for path, version in versions.items() if version not in caches[path.parent]]
    threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        for path, result in zip(progress(new, "Checking photos"), threads.map(_identify, new), strict=True):
            if isinstance(result, PhotoId):
                caches[path.parent][versions[path]] = result
            elif not skip_unreadable:
                raise result
    finally:
        threads.shutdown(cancel_futures=True)
        for folder in {path.parent for path in new}:
            with suppress(InputError):  # a cache that cannot be written only costs time
                write_bytes(cache_files[folder], json.dumps(caches[folder]).encode())

    entries = {path: caches[path.parent].get(version) for path, version in versions.items()}
    return {path: PhotoId(*entry) for path, entry in entries.items() if entry}


def _cache_file(photo: Path, encoder: str, pooled: bool) -> Path:
    """Named by the path, size and time of the photo and of a local encoder's weights, so that an edit is noticed."""
    key: list[object] = [encoder, _GRID]
    if pooled:
        key.append("pooled")
    for file in filter(Path.exists, [photo, *sorted(Path(encoder).glob("*.safetensors"))]):
        status = file.stat()
        key.append((str(file.resolve()), status.st_size, status.st_mtime_ns))
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    return cache_folder(Path(encoder).name) / f"{digest}.npy"


def encode_photos(photos: list[Path], name: str, device: torch.device, pooled: bool) -> dict[Path, Path | InputError]:
    """For each photo, the cached `.npy` of its features, or the reason why it has none.

    Each rank first encodes its share, and then whatever its own machine's cache still lacks.
    """
    encode = None  # the model is loaded only if a photo needs it
    files = {photo: _cache_file(photo, name, pooled) for photo in photos}
    problems: dict[Path, InputError] = {}
    own_share = list(files)[ranks.rank() :: ranks.count()]
    for share in (own_share, files):
        missing = [photo for photo in share if not files[photo].exists() and photo not in problems]
        if missing:
            print(f"Encoding photos with {name}: {len(missing):,} to go")
        for start in progress(range(0, len(missing), _BATCH), "Encoding batches of photos"):
            opened = {}
            for photo in missing[start : start + _BATCH]:
                try:
                    opened[photo] = open_photo(photo)
                except InputError as error:
                    problems[photo] = error
            if not opened:
                continue
            encode = encode or photo_encoder(name, device, pooled)
            for photo, features in zip(opened, encode(list(opened.values())), strict=True):
                npy = io.BytesIO()
                np.save(npy, features)
                write_bytes(files[photo], npy.getvalue())
        ranks.all_reduce_max(0)  # wait for the others
    return files | problems
