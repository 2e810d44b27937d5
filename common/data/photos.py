"""Photos to features: a Hugging Face vision model encodes each photo once, into a cache."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d
from tqdm import tqdm

from common import ranks
from common.errors import InputError, require
from common.files import atomic_write
from common.hub import from_pretrained, load_model

if TYPE_CHECKING:
    from PIL.Image import Image

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_GRID = 2  # a photo becomes one global vector and _GRID x _GRID regions
_BATCH = 16


def _as_shown(image: Image) -> Image:
    pil = require("PIL.Image", "pretrained")
    image = require("PIL.ImageOps", "pretrained").exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = pil.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = pil.new("RGBA", image.size, "white")
    return pil.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def open_photo(path: Path | Image) -> Image:
    """A file or a PIL image as a viewer shows it: upright, in 8-bit RGB, with transparency over white."""
    pil = require("PIL.Image", "pretrained")
    try:
        if isinstance(path, pil.Image):
            return _as_shown(path)
        with pil.open(path) as file:
            return _as_shown(file)
    except (OSError, ValueError, SyntaxError, pil.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable image ({error})") from error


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


def load_encoder(name: str, device: torch.device, pooled: bool = False) -> Callable[[list[Image]], np.ndarray]:
    """A function from the results of `open_photo` to their features [N, regions, D], in float16.

    With `pooled`, the first region is the model's pooled output, if it has one.
    """
    bicubic = require("PIL.Image", "pretrained").BICUBIC
    processor = from_pretrained("AutoImageProcessor", name, "--image-encoder")
    model = load_model("AutoModel", name, "--image-encoder")
    model = getattr(model, "vision_model", model)  # CLIP and its like also have a text model
    model = model.eval().to(device, memory_format=torch.channels_last)

    @torch.no_grad()
    def encode(photos: list[Image]) -> np.ndarray:
        # Squeeze to the model's input size: its usual centre crop would hide things that captions mention.
        height, width = processor(photos[0], return_tensors="pt").pixel_values.shape[2:]
        photos = [photo.resize((width, height), bicubic) for photo in photos]
        pixels = processor(photos, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        output = model(pixels.to(device, memory_format=torch.channels_last))
        pooler_output = output.get("pooler_output") if pooled else None
        return _pool(output.last_hidden_state, pooler_output).half().cpu().numpy()

    return encode


def _cache_file(photo: Path, encoder: str, pooled: bool) -> Path:
    """Named by the path, size and time of the photo and of a local encoder's weights, so that an edit is noticed."""
    key: list[object] = [encoder, _GRID]
    if pooled:
        key.append("pooled")
    for file in [photo, *sorted(Path(encoder).glob("*.safetensors"))]:
        status = file.stat()
        key.append((str(file.resolve()), status.st_size, status.st_mtime_ns))
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "seqrl" / Path(encoder).name / f"{digest}.npy"


def _store(file: Path, features: np.ndarray) -> None:
    if not file.exists():
        with atomic_write(file) as out:
            np.save(out, features)


def _uncached(files: list[Path]) -> list[int]:
    """The numbers of the files that some rank lacks. Ranks on different machines may have a cache each."""
    ours = [i for i, file in enumerate(files) if not file.exists()]
    each_rank = ranks.spread(lambda _: ours, range(ranks.count()))
    return sorted(set(chain(*each_rank)))


def encode_photos(
    photos: list[Path], encoder: str, device: torch.device, pooled: bool = False
) -> list[Path | InputError]:
    """For each photo, the cached `.npy` of its features, or the reason why it has none.

    Under torchrun every rank must call it with the same photos, and each encodes a share of them.
    """
    distinct = list(dict.fromkeys(photos))
    files = [_cache_file(photo, encoder, pooled) for photo in distinct]
    results: dict[Path, Path | InputError] = dict(zip(distinct, files, strict=True))
    load_once = cache(load_encoder)

    def encode_batch(numbers: list[int]) -> dict[int, Tensor | str]:
        """For each photo, its features or its error message."""
        encode = load_once(encoder, device, pooled)
        outcomes: dict[int, Tensor | str] = {}
        opened = {}
        for i in numbers:
            try:
                opened[i] = open_photo(distinct[i])
            except InputError as error:
                outcomes[i] = str(error)
        if opened:
            for i, features in zip(opened, encode(list(opened.values())), strict=True):
                _store(files[i], features)
                outcomes[i] = torch.from_numpy(features)
        return outcomes

    todo = _uncached(files)
    if todo:
        print(f"Encoding {len(todo):,} photos with {encoder}")
    batches = [todo[start : start + _BATCH] for start in range(0, len(todo), _BATCH)]

    # The ranks exchange their results after one batch each, so none waits long enough to time out.
    hidden = ranks.rank() > 0 or not todo or None  # None shows the bar only on a terminal
    with tqdm(desc=f"encoding with {encoder}", total=len(files), initial=len(files) - len(todo), disable=hidden) as bar:
        for start in range(0, len(batches), ranks.count()):
            for outcomes in ranks.spread(encode_batch, batches[start : start + ranks.count()]):
                for i, outcome in outcomes.items():
                    if isinstance(outcome, str):
                        results[distinct[i]] = InputError(outcome)
                    else:
                        _store(files[i], outcome.numpy())
                bar.update(len(outcomes))
    return [results[photo] for photo in photos]
