"""A captioning data set, ready to train on: references as ids, a vocabulary, and features by batch."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.cli import changed_flags
from common.data.caption_files import read_captions
from common.data.features import Location, Source
from common.data.splits import Example, Splits, complete_splits, stable_hash
from common.data.text import Vocabulary, ptb_tokenize
from common.data.toy_captions import toy_captions
from common.errors import InputError
from common.padding import FIRST_WORD, PAD, UNKNOWN


@dataclass
class Batch:
    images: Tensor  # [B]: the images' numbers in their split
    features: list[tuple[Tensor, Tensor]]  # for each source, regions [B, R, D] and which are real [B, R]
    refs: Tensor  # [B, refs, L]: whole references in their real words, to score against
    targets: Tensor  # [B, refs, T]: the same, cut to the length limit and with UNKNOWN for rare words, to imitate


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

    def batch(self, index: Tensor) -> Batch:
        refs = self.refs[index].to(self.device)
        targets = refs.masked_fill(refs >= self.vocab_size, UNKNOWN)[..., : self.max_length].long()
        return Batch(index.to(self.device), self.features(index), refs, targets)


@dataclass
class CaptionData:
    train: Split
    valid: Split
    test: Split
    vocabulary: Vocabulary
    description: dict[str, Any]  # what a checkpoint must know about the model's inputs and outputs
    fingerprint: str


def _tokenize(examples: list[Example], split: str) -> dict[str, list[list[str]]]:
    """Each example's references as words, by id. A reference without a word, and an example without one, is left out."""
    if twice := [name for name, count in Counter(str(example["id"]) for example in examples).items() if count > 1]:
        raise InputError(f"--data: the id {twice[0]} occurs twice in the {split} split. Give each image one entry")
    shared: dict[str, str] = {}  # one string for each distinct word keeps a large corpus small
    words = {
        str(example["id"]): [[shared.setdefault(w, w) for w in ref] for ref in map(ptb_tokenize, example["refs"]) if ref]
        for example in examples
    }
    blank = sum(len(example["refs"]) for example in examples) - sum(map(len, words.values()))
    if (bare := sum(not refs for refs in words.values())) or blank:
        print(f"{split}: left out {blank} captions without a word, and {bare} images without a caption")
    return {name: refs for name, refs in words.items() if refs}


def open_sources(
    locations: list[Location], examples: list[Example], args: Any, init: Checkpoint | None, device: torch.device
) -> tuple[list[Source], list[str]]:
    """The examples' features from every location, checked against the model of `init`, and the encoders used."""
    photos, given = any(location.photos for location in locations), "image_encoder" in changed_flags(args)
    encoders = (init and init.model["image_encoder"]) or list(args.image_encoder)
    if given and not photos:
        raise InputError("--image-encoder needs a folder of photos to encode. Leave the flag out")
    if not args.image_encoder or (given and encoders != list(args.image_encoder)):
        raise InputError(f"--image-encoder: name a model, and with --init the ones that it was trained on: {encoders}")
    if photos and init and not init.model["image_encoder"]:
        print(f"The model of --init was trained on stored features. Taking them to be from {' and '.join(encoders)}")
    sources = [s for place in locations for s in place.sources(examples, tuple(encoders), args.skip_missing, device)]
    return sources, encoders if photos else []


def check_widths(sources: list[Source], init: Checkpoint | None) -> None:
    widths = [source.width for source in sources]
    if init and widths != init.model["feature_widths"]:
        raise InputError(
            f"{sources[0].label}: the sources are {widths} wide, and the model of --init reads "
            f"{init.model['feature_widths']}. Give it the kind of features that it was trained on"
        )


def load_captions(args: Any, init: Checkpoint | None, device: torch.device) -> CaptionData:
    """Load what the flags name, and print what was found. The vocabulary is that of `init`, or the training split's."""
    if bool(args.data) != bool(args.features):
        raise InputError("--data (the captions) and --features (their images or features) go together. Give both")
    splits: Splits
    splits, toy_features = (complete_splits(read_captions(Path(args.data))), []) if args.data else toy_captions()
    words = {name: _tokenize(examples, name) for name, examples in splits.items()}
    tagged = [(name, example) for name, examples in splits.items() for example in examples if str(example["id"]) in words[name]]
    examples = [example for _, example in tagged]
    locations = [Location.open(Path(path), "--features") for path in args.features]
    if not args.data:
        print("No --data: using a small generated toy task")
        locations = [Location("the toy task (no --data)", {}, {e["id"]: x.copy for e, x in zip(examples, toy_features, strict=True)})]
    sources, encoders = open_sources(locations, examples, args, init, device)
    check_widths(sources, init)
    places: dict[str, list[int]] = {name: [] for name in splits}
    for i, (name, _) in enumerate(tagged):
        if not any(i in source.problems for source in sources):
            places[name].append(i)
    for name in ("valid", "test"):
        if args.eval_limit and len(places[name]) > args.eval_limit:
            print(f"{name}: --eval-limit keeps the first {args.eval_limit} of {len(places[name])} images")
            del places[name][args.eval_limit :]
    ids = {name: [str(examples[i]["id"]) for i in kept] for name, kept in places.items()}
    refs = {name: [words[name][i] for i in ids[name]] for name in splits}
    if empty := [name for name in splits if not refs[name]]:
        raise InputError(f"--data: no image of the {empty[0]} split has both a caption and features")
    if init and "min_count" in changed_flags(args):
        raise InputError("--min-count: the vocabulary comes from --init. Leave the flag out")
    sentences = (ref for group in refs["train"] for ref in group)
    vocabulary = Vocabulary(init.model["words"]) if init else Vocabulary.count(sentences, args.min_count)
    if not vocabulary.words:
        raise InputError(f"--min-count {args.min_count}: no word is that frequent in the training captions. Lower it")
    ready = {
        name: Split([examples[i] for i in kept], sources, kept, device, vocabulary.encode(refs[name]), len(vocabulary), args.max_length)
        for name, kept in places.items()
    }
    for name, split in ready.items():
        lengths, unknown = (split.refs != PAD).sum(-1), (split.refs >= len(vocabulary)).sum() / (split.refs >= FIRST_WORD).sum()
        cut = f", {(lengths > args.max_length).sum():,} cut to --max-length for the supervised phase" * (name == "train")
        print(f"{name}: {len(split):,} images, {(lengths > 0).sum():,} captions{cut}, {unknown:.1%} unknown words")
    if overlap := sum(map(len, ids.values())) - len(set().union(*ids.values())):
        print(f"Warning: {overlap} images are in more than one split, so the scores will be too high")
    widths = [source.width for source in sources]
    print(f"{len(vocabulary.words):,} words; features {' and '.join(map(str, widths))} wide")
    description = {
        "words": vocabulary.words,
        "vocab_size": len(vocabulary),
        "feature_widths": widths,
        "image_encoder": encoders or (init.model["image_encoder"] if init else []),
    }
    fingerprint = f"{stable_hash(ids, refs, [source.checksum for source in sources]):016x}"
    return CaptionData(ready["train"], ready["valid"], ready["test"], vocabulary, description, fingerprint)
