"""A captioning data set, ready to train on: references as ids, a vocabulary, and features by batch."""

import sys
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.captions.features import Location, Source
from common.captions.files import read_captions
from common.captions.toy import toy_captions
from common.checkpoint import Checkpoint
from common.cli import changed_flags
from common.data.placement import keep, send, take
from common.data.splits import SPLITS, Example, complete_splits, stable_hash
from common.data.text import Vocabulary, lacks_spaces, ptb_tokenize, space_out
from common.errors import InputError
from common.padding import FIRST_WORD, PAD, UNKNOWN


@dataclass
class Batch:
    images: Tensor  # [B]: the images' numbers in their split
    features: list[tuple[Tensor, Tensor]]  # for each source, regions [B, R, D] and which are real [B, R]
    refs: Tensor  # [B, refs, L]: whole references in their real words, to score against
    targets: Tensor  # [B, refs, T]: the same, cut to the length limit and with UNKNOWN for rare words, to imitate

    def split(self, size: int | None) -> list["Batch"]:
        """Micro-batches of at most so many images."""
        if size is None:
            return [self]
        parts = []
        for start in range(0, len(self.images), size):
            rows = slice(start, start + size)
            features = [(regions[rows], real[rows]) for regions, real in self.features]
            parts.append(Batch(self.images[rows], features, self.refs[rows], self.targets[rows]))
        return parts


@dataclass
class Images:
    """Examples with their features."""

    examples: list[Example]
    sources: list[Source]
    places: list[int]  # each example's number in the sources
    device: torch.device

    def __len__(self) -> int:
        return len(self.examples)

    def features(self, index: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [source.batch([self.places[i] for i in index.tolist()], self.device) for source in self.sources]


@dataclass
class Split(Images):
    refs: Tensor  # [images, refs, L], on the host
    vocab_size: int
    max_length: int

    @cached_property
    def _kept(self) -> Tensor:
        return keep(self.refs, self.device)

    def batch(self, index: Tensor, upcoming: Tensor | None = None) -> Batch:
        """Features on disk are meanwhile read for the `upcoming` batch."""
        refs, features = take(self._kept, index, self.device), self.features(index)
        if upcoming is not None:
            for source in self.sources:
                source.prefetch([self.places[i] for i in upcoming.tolist()], self.device)
        targets = refs.masked_fill(refs >= self.vocab_size, UNKNOWN)[..., : self.max_length].long()
        return Batch(send(index, self.device), features, refs, targets)


@dataclass
class CaptionData:
    train: Split
    valid: Split
    test: Split
    vocabulary: Vocabulary
    description: dict[str, Any]  # what a checkpoint must know about the model's inputs and outputs
    fingerprint: str


def _tokenize(examples: list[Example], split: str, unspaced: bool) -> list[list[list[str]]]:
    """Each example's references as words, without the empty ones."""
    if twice := [name for name, count in Counter(str(example["id"]) for example in examples).items() if count > 1]:
        raise InputError(f"--data: the id {twice[0]} occurs twice in the {split} split. Give each image one entry")
    texts = (map(space_out, example["refs"]) if unspaced else example["refs"] for example in examples)
    words = [[list(map(sys.intern, ref)) for ref in map(ptb_tokenize, refs) if ref] for refs in texts]
    blank = sum(len(example["refs"]) for example in examples) - sum(map(len, words))
    if blank or [] in words:
        print(f"{split}: left out {blank} captions without a word, and {words.count([])} images without a caption")
    return words


def open_images(
    locations: list[Location], examples: list[Example], args: Any, init: Checkpoint | None, device: torch.device
) -> tuple[list[Source], list[int], list[str]]:
    """The sources that the locations give, the numbers of the examples that all of them have, and the encoders."""
    photos, known = any(location.photos for location in locations), init.model["image_encoder"] if init else []
    encoders, given = known or list(args.image_encoder), "image_encoder" in changed_flags(args)
    if given and not photos:
        raise InputError("--image-encoder needs a folder of photos to encode. Leave the flag out")
    if not args.image_encoder or (given and encoders != list(args.image_encoder)):
        raise InputError(f"--image-encoder: name a model, and with --init the ones that it was trained on: {encoders}")
    if photos and init and not known:
        print(f"The model of --init was trained on stored features. Taking them to be from {' and '.join(encoders)}")
    sources = [s for location in locations for s in location.sources(examples, encoders, args.skip_missing, device)]
    widths = [source.width for source in sources]
    if init and widths != init.model["feature_widths"]:
        raise InputError(
            f"{locations[0].label}: the sources are {widths} wide, and the model of --init reads "
            f"{init.model['feature_widths']}. Give it the kind of features that it was trained on"
        )
    usable = [i for i in range(len(examples)) if not any(i in source.problems for source in sources)]
    return sources, usable, encoders if photos else known


def _vocabulary(refs: list[list[list[str]]], args: Any, init: Checkpoint | None) -> Vocabulary:
    if init and "min_count" in changed_flags(args):
        raise InputError("--min-count: the vocabulary comes from --init. Leave the flag out")
    vocabulary = Vocabulary(init.model["words"]) if init else Vocabulary.count(chain(*refs), args.min_count)
    if not vocabulary.words:
        raise InputError(f"--min-count {args.min_count}: no word is that frequent in the training captions. Lower it")
    return vocabulary


def load_captions(args: Any, init: Checkpoint | None, device: torch.device) -> CaptionData:
    """Load what the flags name, and print what was found."""
    if bool(args.data) != bool(args.features):
        raise InputError("--data (the captions) and --features (their images or features) go together. Give both")
    if args.data:
        splits = complete_splits(read_captions(Path(args.data)))
        locations = [Location.open(Path(path), "--features") for path in args.features]
    else:
        print("No --data: using a small generated toy task")
        splits, arrays = toy_captions()
        locations = [Location("the toy task (no --data)", {}, {name: x.copy for name, x in arrays.items()})]
    unspaced = lacks_spaces(ref for example in splits["train"] for ref in example["refs"])
    rows = [
        (name, example, refs)
        for name, examples in splits.items()
        for example, refs in zip(examples, _tokenize(examples, name, unspaced), strict=True)
        if refs
    ]
    sources, usable, encoders = open_images(locations, [example for _, example, _ in rows], args, init, device)
    vocabulary = _vocabulary([rows[i][2] for i in usable if rows[i][0] == "train"], args, init)
    widths, ready = [source.width for source in sources], []
    print(f"{len(vocabulary.words):,} words; features {' and '.join(map(str, widths))} wide")
    for name in SPLITS:
        if not (found := [i for i in usable if rows[i][0] == name]):
            raise InputError(f"--data: no image of the {name} split has both a caption and features")
        places = found if name == "train" else found[: args.eval_limit]
        refs = vocabulary.encode([rows[i][2] for i in places])
        ready.append(
            Split([rows[i][1] for i in places], sources, places, device, refs, len(vocabulary), args.max_length)
        )
        lengths, unknown = (refs != PAD).sum(-1), (refs >= len(vocabulary)).sum() / (refs >= FIRST_WORD).sum()
        limited = f" (--eval-limit, of {len(found):,})" * (places != found)
        cut = f", {(lengths > args.max_length).sum():,} targets cut to --max-length" * (name == "train")
        print(f"{name}: {len(places):,} images{limited}, {(lengths > 0).sum():,} captions{cut}, {unknown:.1%} unknown")
    if overlap := len(rows) - len({str(example.get("file_name", example["id"])) for _, example, _ in rows}):
        print(f"Warning: {overlap} images occur again, which raises the scores if it is in another split")
    description = {"task": "captioning", "words": vocabulary.words, "feature_widths": widths, "image_encoder": encoders}
    content = [(name, example["id"], refs) for name, example, refs in rows], [source.checksum for source in sources]
    fingerprint = stable_hash(content, *[splits] * bool(getattr(args, "reward_fn", None)))  # that sees every field
    return CaptionData(ready[0], ready[1], ready[2], vocabulary, description, f"{fingerprint:016x}")
