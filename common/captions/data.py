"""A captioning data set, ready to train on: references as ids, a vocabulary, and features by batch."""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from common.captions.features import Location, Source, join_locations
from common.captions.files import read_captions
from common.captions.toy import toy_captions
from common.checkpoint import Checkpoint
from common.cli import changed_flags
from common.data.holdout import hold_out
from common.data.placement import send
from common.data.ragged import Ragged
from common.data.splits import SPLITS, Example, Splits, min_count_for, stable_hash
from common.data.text import Vocabulary, caption_words, choose_splitting, describe_caption_splitting
from common.errors import InputError, warn_if_cut
from common.models.generator import Regions
from common.padding import FIRST_WORD, known


class ImageFlags(Protocol):
    image_encoder: tuple[str, ...]
    skip_missing: bool


class DataFlags(ImageFlags, Protocol):
    data: str | None
    features: tuple[str, ...]
    min_count: int | None
    max_length: int
    eval_limit: int | None


@dataclass
class Batch:
    images: Tensor  # [B]: the images' numbers in their split
    features: list[Regions]  # for each source, regions [B, R, D] and which are real [B, R]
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

    def features(self, index: Tensor) -> list[Regions]:
        places = [self.places[i] for i in index.tolist()]
        return [source.batch(places, self.device) for source in self.sources]

    def prefetch(self, index: Tensor) -> None:
        """Start to read these examples' features, if they are on disk."""
        places = [self.places[i] for i in index.tolist()]
        for source in self.sources:
            source.prefetch(places, self.device)


@dataclass
class Split(Images):
    refs: Ragged  # each image's references as ids, on the host
    vocab_size: int
    max_length: int
    splitting: dict[str, Any]  # how its captions were split into words

    def batch(self, index: Tensor, upcoming: Tensor | None = None) -> Batch:
        """Features on disk are meanwhile read for the `upcoming` batch."""
        features = self.features(index)
        if upcoming is not None:
            self.prefetch(upcoming)
        refs = send(self.refs[index], self.device)
        targets = known(refs[..., : self.max_length], self.vocab_size)
        return Batch(send(index, self.device), features, refs, targets)


@dataclass
class CaptionData:
    train: Split
    valid: Split
    test: Split
    vocabulary: Vocabulary
    description: dict[str, Any]  # what a checkpoint must know about the model's inputs and outputs
    fingerprint: str
    min_count: int | None  # if this run counted the vocabulary


class _Captioned(NamedTuple):
    """An image that has at least one caption."""

    split: str
    example: Example
    refs: list[list[str]]  # the captions' words


def _read(args: DataFlags, fields: tuple[str, ...]) -> tuple[Splits, list[Location]]:
    """The captions of the splits that the data has, and where their images' features are."""
    if args.data and not Path(args.data).exists():
        raise InputError(f"--data {args.data}: no such file or folder")
    if bool(args.data) != bool(args.features):
        raise InputError("--data (the captions) and --features (their images or features) go together. Give both")
    if args.data:
        splits = read_captions(Path(args.data), fields)
        return splits, [Location.open(Path(path), "--features") for path in args.features]

    print("No --data: using a small generated toy task")
    splits, arrays = toy_captions()
    readers = {name: array.copy for name, array in arrays.items()}
    return splits, [Location("the toy task (no --data)", {}, dict(readers))]


def _photo(example: Example) -> object:
    return example.get("file_name", example["id"])


def _tokenize(examples: list[Example], split: str, splitting: dict[str, Any]) -> list[_Captioned]:
    """The examples with their captions as words. Empty captions are left out, and so are images with only those."""
    for image, count in Counter(str(example["id"]) for example in examples).items():
        if count > 1:
            raise InputError(f"--data: the id {image} occurs twice in the {split} split. Give each image one entry")

    captioned = []
    empty_captions = 0
    for example in examples:
        refs = []
        for text in example["refs"]:
            words = caption_words(text, **splitting)
            if words:
                refs.append(list(map(sys.intern, words)))  # one string for all occurrences of a word saves memory
            else:
                empty_captions += 1
        if refs:
            captioned.append(_Captioned(split, example, refs))

    empty_images = len(examples) - len(captioned)
    if empty_captions or empty_images:
        print(
            f"{split}: left out {empty_captions} captions without a word, and {empty_images} images without a caption"
        )
    return captioned


def _choose_encoders(args: ImageFlags, init: Checkpoint | None, has_photos: bool) -> list[str]:
    """The models that encode photos: those that --init was trained on, or else the flag's."""
    trained_on = init.model["image_encoder"] if init else []
    encoders = trained_on or list(args.image_encoder)
    flag_given = "image_encoder" in changed_flags(args)
    if not args.image_encoder or (flag_given and encoders != list(args.image_encoder)):
        raise InputError(f"--image-encoder: name a model, and with --init the ones that it was trained on: {encoders}")

    if not has_photos:
        return trained_on
    if init and not trained_on:
        print(f"The model of --init was trained on stored features. Taking them to be from {' and '.join(encoders)}")
    return encoders


def reads_pooled_output(description: dict[str, Any] | None) -> bool:
    """Whether a photo's first region is its encoder's pooled output. It is for a new model, which has no description.

    The first release took the class token or the mean of the patches, and its models go on seeing that.
    """
    return description is None or description.get("pooled_output", False)


def open_images(
    locations: list[Location],
    examples: list[Example],
    args: ImageFlags,
    init: Checkpoint | None,
    device: torch.device,
    pooled: bool = False,
) -> tuple[list[Source], list[int], list[str]]:
    """The sources that the locations give, the numbers of the examples that all of them have, and the encoders."""
    encoders = _choose_encoders(args, init, has_photos=any(location.photos for location in locations))
    sources = []
    for location in join_locations(locations, examples):
        sources += location.sources(examples, encoders, args.skip_missing, device, pooled)

    widths = [source.width for source in sources]
    if init and widths != init.model["feature_widths"]:
        raise InputError(
            f"{locations[0].label}: the sources are {widths} wide, and the model of --init reads "
            f"{init.model['feature_widths']}. Give it the kind of features that it was trained on"
        )
    unusable = {i for source in sources for i in source.problems}
    usable = [i for i in range(len(examples)) if i not in unusable]
    return sources, usable, encoders


def _count_words(train: list[_Captioned], min_count: int | None) -> tuple[Vocabulary, int]:
    """The vocabulary, and the --min-count that it has."""
    captions = [ref for image in train for ref in image.refs]
    min_count = min_count or min_count_for(len(captions), most=5)
    vocabulary = Vocabulary.count(captions, min_count)
    if not vocabulary.words:
        raise InputError(f"--min-count {min_count}: no word is that frequent in the training captions. Lower it")
    return vocabulary, min_count


def _print_split(name: str, split: Split, available: int) -> None:
    lengths = split.refs.lengths
    unknown = (split.refs.ids >= split.vocab_size).sum() / (split.refs.ids >= FIRST_WORD).sum()
    parts = [f"{len(split):,} images", f"{len(lengths):,} captions"]
    if len(split) < available:
        parts[0] += f" (--eval-limit, of {available:,})"
    if name == "train":
        cut = int((lengths > split.max_length).sum())
        parts.append(f"{cut:,} targets cut to --max-length")
        warn_if_cut("train captions", cut, len(lengths), split.max_length)
    print(f"{name}: {', '.join(parts)}, {unknown:.1%} unknown")


def _fingerprint(images: list[_Captioned], sources: list[Source], splits: Splits, own_reward: bool) -> str:
    """A hash of all that training reads. An own reward reads every field of the examples."""
    captions = [(image.split, image.example["id"], image.refs) for image in images]
    checksums = [source.checksum for source in sources]
    parts: list[object] = [(captions, checksums)]
    if own_reward:
        parts.append(splits)
    return f"{stable_hash(*parts):016x}"


def load_captions(
    args: DataFlags,
    init: Checkpoint | None,
    device: torch.device,
    fields: tuple[str, ...] = (),
    resumed: dict[str, Any] | None = None,
) -> CaptionData:
    """Load what the flags name, and print what was found.

    `fields` is --fields. `resumed` is the description of a stopped run, whose way of reading words and photos is kept.
    """
    # Captions become words, and each image is looked up in each source of features.
    found, locations = _read(args, fields)
    splits, record = hold_out(found, _photo, init.model if init else None, resumed)
    train_texts = (ref for example in splits["train"] for ref in example["refs"])
    earlier = init.model if init else resumed
    splitting = choose_splitting(train_texts, earlier)
    pooled = reads_pooled_output(earlier)
    print(f"Captions: {describe_caption_splitting(**splitting)}")
    images = [image for name in SPLITS for image in _tokenize(splits[name], name, splitting)]
    examples = [image.example for image in images]
    sources, usable, encoders = open_images(locations, examples, args, init, device, pooled)

    # Each split's images, by their number in `images` and in the sources.
    places = {name: [i for i in usable if images[i].split == name] for name in SPLITS}
    for name in SPLITS:
        if not places[name]:
            raise InputError(f"--data: no image of the {name} split has both a caption and features")

    if init:
        vocabulary, min_count = Vocabulary(init.model["words"]), args.min_count
    else:
        vocabulary, min_count = _count_words([images[i] for i in places["train"]], args.min_count)
    widths = [source.width for source in sources]
    print(f"{len(vocabulary.words):,} words; features {' and '.join(map(str, widths))} wide")

    def make_split(name: str, limit: int | None) -> Split:
        kept = places[name][:limit]
        kept_examples = [examples[i] for i in kept]
        refs = Ragged.from_lists(vocabulary.ids(images[i].refs for i in kept))
        split = Split(kept_examples, sources, kept, device, refs, len(vocabulary), args.max_length, splitting)
        _print_split(name, split, available=len(places[name]))
        return split

    train = make_split("train", limit=None)
    valid = make_split("valid", args.eval_limit)
    test = make_split("test", args.eval_limit)

    description = {
        "task": "captioning",
        "words": vocabulary.words,
        "feature_widths": widths,
        "image_encoder": encoders,
        "pooled_output": pooled,
        "splitting": splitting,
        **record,
    }
    own_reward = bool(getattr(args, "reward_fn", None))  # a copy of a script need not have this flag
    fingerprint = _fingerprint(images, sources, splits, own_reward)
    return CaptionData(train, valid, test, vocabulary, description, fingerprint, min_count)
