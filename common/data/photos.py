"""Photos to features: a Hugging Face vision model encodes each photo once, into a cache."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from tqdm import tqdm

from common.errors import InputError, require
from common.files import atomic_write

if TYPE_CHECKING:
    from PIL.Image import Image

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_GRID = 2  # a photo becomes one global vector and _GRID x _GRID regions
_BATCH = 16


def open_photo(path: Path) -> Image:
    """The photo as a viewer shows it: upright, in 8-bit RGB, with transparency over white."""
    pil, ops = require("PIL.Image", "pretrained"), require("PIL.ImageOps", "pretrained")
    try:
        with pil.open(path) as file:
            image = ops.exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = pil.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, pil.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable image ({error})") from error


def _load_encoder(name: str, device: torch.device) -> Callable[[list[Image]], np.ndarray]:
    transformers = require("transformers", "pretrained")
    transformers.logging.set_verbosity_error()  # it would list the classifier's weights, which are not needed
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name, use_safetensors=True, dtype=torch.float32)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"--image-encoder {name}: cannot load it as a vision model ({error})") from error
    model = getattr(model, "vision_model", model).eval().to(device, memory_format=torch.channels_last)

    @torch.no_grad()
    def encode(photos: list[Image]) -> np.ndarray:
        # Squeeze to the model's input size: its usual centre crop would hide things that captions mention.
        height, width = processor(photos[0], return_tensors="pt").pixel_values.shape[2:]
        photos = [photo.resize((width, height), require("PIL.Image", "pretrained").BICUBIC) for photo in photos]
        pixels = processor(photos, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        hidden = model(pixels.to(device, memory_format=torch.channels_last)).last_hidden_state
        if hidden.ndim == 4:  # a convolutional map [B, D, H, W]
            whole, grid = hidden.mean((2, 3)), hidden
        else:  # [B, tokens, D]: a square of patches, after a class token if there is one
            side = int(hidden.shape[1] ** 0.5)
            grid = hidden[:, -side * side :].mT.unflatten(2, (side, side))
            whole = hidden[:, 0] if hidden.shape[1] > side * side else hidden.mean(1)
        regions = torch.nn.functional.adaptive_avg_pool2d(grid, _GRID).flatten(2).mT
        return torch.cat([whole[:, None], regions], 1).half().cpu().numpy()

    return encode


def _cache_file(photo: Path, encoder: str) -> Path:
    """Named by the photo's path, size and time, so that an edited photo is encoded again."""
    local = Path(encoder)
    files = [photo, *sorted(local.glob("*.safetensors"))]
    key = repr([encoder, _GRID, *((str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files)])
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "seqrl" / local.name / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"


def encode_photos(photos: list[Path], encoder: str, device: torch.device) -> list[Path | InputError]:
    """For each photo, the cached `.npy` of its features, or the reason why it has none."""
    results: dict[Path, Path | InputError] = {photo: _cache_file(photo, encoder) for photo in photos}
    todo = [(photo, file) for photo, file in results.items() if isinstance(file, Path) and not file.exists()]
    if todo:
        print(f"Encoding {len(todo):,} photos with {encoder}")
        encode = _load_encoder(encoder, device)
        with tqdm(
            desc=f"encoding with {encoder}", total=len(results), initial=len(results) - len(todo), disable=None
        ) as bar:
            for start in range(0, len(todo), _BATCH):
                opened = {}
                for photo, file in todo[start : start + _BATCH]:
                    try:
                        opened[file] = open_photo(photo)
                    except InputError as error:
                        results[photo] = error
                    bar.update()
                for file, features in zip(opened, encode(list(opened.values())) if opened else [], strict=True):
                    with atomic_write(file) as out:
                        np.save(out, features)
    return [results[photo] for photo in photos]
