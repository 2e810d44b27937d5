"""A folder of photos as one file of features, which `--features` reads with no encoder at hand.

python -m benchmarks.encode_photos data/flickr8k/images data/flickr8k/dinov2_small.npz
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro

from common.captions.features import Location
from common.cli import check_args, launch
from common.data.photos import encode_photos
from common.errors import InputError
from common.files import atomic_write


@dataclass
class Args:
    photos: tyro.conf.Positional[Path]
    """a folder of photos"""
    output: tyro.conf.Positional[Path]
    """the .npz to write"""
    encoder: str = "facebook/dinov2-small"
    """a Hugging Face vision model, by name or folder"""


def main(args: Args) -> None:
    args = check_args(args, "encode_photos")
    if args.output.suffix != ".npz":
        raise InputError(f"{args.output}: name an .npz file")
    photos = Location.open(args.photos, "the folder").photos
    if not photos:
        raise InputError(f"{args.photos}: it holds no photos")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    features = []
    for cached in encode_photos(list(photos.values()), args.encoder, device, pooled=True):
        if isinstance(cached, InputError):
            raise cached
        features.append(np.load(cached))
    with atomic_write(args.output) as file:
        np.savez(file, ids=list(photos), features=np.stack(features))
    print(f"Wrote the features of {len(photos):,} photos to {args.output}")


if __name__ == "__main__":
    launch(main, Args)
