"""A folder of photos as one file of features, which `--features` reads with no encoder at hand.

python -m benchmarks.encode_photos data/flickr8k/images data/flickr8k/dinov2_small.npz
"""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro

from common.captions.features import open_index
from common.cli import launch
from common.data.photos import encode_photos
from common.errors import InputError
from common.files import write_bytes


@dataclass
class Args:
    photos: tyro.conf.Positional[str]
    """a folder of photos"""
    output: tyro.conf.Positional[str]
    """the .npz to write"""
    encoder: str = "facebook/dinov2-small"
    """a Hugging Face vision model, by name or folder"""


def main(args: Args) -> None:
    if not args.output.endswith(".npz"):
        raise InputError(f"{args.output}: name an .npz file")
    photos = open_index(Path(args.photos))
    if not all(isinstance(photo, Path) for photo in photos.values()):
        raise InputError(f"{args.photos}: it holds no photos")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    features = []
    for cached in encode_photos(list(photos.values()), args.encoder, device, pooled=True).values():
        if isinstance(cached, InputError):
            raise cached
        features.append(np.load(cached))
    file = io.BytesIO()
    np.savez(file, ids=list(photos), features=features)
    write_bytes(Path(args.output), file.getvalue())
    print(f"Wrote the features of {len(photos):,} photos to {args.output}")


if __name__ == "__main__":
    launch(main, Args)
