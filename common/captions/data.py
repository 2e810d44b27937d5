"""Captions and their images' features, as splits of ids and batches."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common import ranks
from common.captions.features import Index, Source, open_index, open_sources
from common.captions.networks import Regions, pool
from common.captions.toy import toy_captions
from common.checkpoint import Checkpoint
from common.data import batches
from common.data.batches import Example, gc_paused, stable_hash
from common.data.caption_files import CaptionReader
from common.data.photos import identify_photos, image_name, match, split_of_photo
from common.data.preview import print_first_input
from common.data.splits import Images, Splits, hold_out, older_splits, placement_of, split_in_name
from common.data.text import (
    Vocabulary,
    caption_text,
    caption_words,
    choose_splitting,
    default_min_count,
    frequent_words,
)
from common.errors import InputError, report_cut
from common.migration import is_older
from common.padding import END, PAD, known, pad_groups, send
from common.progress import progress

_READER = ThreadPoolExecutor(1)


class CaptionVocabulary(Vocabulary):
    """The words that a captioner can write. `splitting` says how a text is split into words, and joined again."""

    def __init__(self, words: list[str], splitting: dict[str, Any]) -> None:
        super().__init__(words)
        self.splitting = splitting

    def text(self, ids: list[int]) -> str:
        return caption_text(self.decode(ids), **self.splitting)


@dataclass
class Batch(batches.Batch):
    """Its `inputs` are the `Regions` of each source. Its `targets` are cut, and have UNKNOWN for rare words."""

    images: Tensor  # [B]: the images' numbers in their split
    refs: Tensor  # [B, refs, L]: whole references with their rare words, to score against
    vocabulary: CaptionVocabulary

    @property
    def reference_count(self) -> Tensor:
        """Under torchrun it is the mean over the processes, as the gradients are."""
        is_real = self.targets[..., 0] != PAD
        return ranks.average(is_real.sum())

    def texts(self, tokens: Tensor) -> list[str]:
        return list(map(self.vocabulary.text, tokens.flatten(0, 1).tolist()))

    def input_text(self, example: Example) -> Any:
        return example.get("photo") or example["id"]


class Split(batches.Split):
    """The images that have the numbers `places` among the `examples`, and in each of the `sources` of features."""

    def __init__(
        self,
        examples: list[Example],
        sources: list[Source],
        places: list[int],
        vocabulary: CaptionVocabulary,
        max_length: int,
        device: torch.device,
    ) -> None:
        self.examples = [examples[i] for i in places]
        self.sources = sources
        self.places = places
        self.vocabulary = vocabulary
        self.max_length = max_length
        self.device = device
        self.refs = [[[END]]] * len(places)  # an empty caption each, unless the loader sets real ones
        self._ahead: dict[tuple[int, ...], Future[list[Regions]]] = {}

    def _read(self, index: list[int]) -> list[Regions]:
        features = []
        for source in self.sources:
            arrays = [torch.from_numpy(source[self.places[i]]) for i in index]
            regions = pad_sequence(arrays, batch_first=True)
            counts = torch.tensor(list(map(len, arrays)))
            real = torch.arange(regions.shape[1]) < counts[:, None]
            features.append((regions, real))
        return features

    def batch(self, index: list[int], upcoming: list[int] | None = None) -> Batch:
        """The features of the `upcoming` batch are read in the background."""
        ahead = self._ahead.pop(tuple(index), None)
        features = ahead.result() if ahead else self._read(index)
        if upcoming:
            self._ahead = {tuple(upcoming): _READER.submit(self._read, upcoming)}

        examples = [self.examples[i] for i in index]
        inputs = tuple((send(regions, self.device), send(real, self.device)) for regions, real in features)
        images = send(torch.tensor(index), self.device)
        refs = send(pad_groups([self.refs[i] for i in index]), self.device)
        targets = known(refs[..., : self.max_length], len(self.vocabulary))
        return Batch(examples, inputs, targets, images, refs, self.vocabulary)

    def pooled(self, index: Tensor) -> Tensor:
        """One vector for each of these images."""
        parts = [pool(self._read(chunk.tolist())) for chunk in progress(index.split(256), "Reading features")]
        return torch.cat(parts).to(self.device)

    def mean_features(self) -> Tensor:
        """The mean of `pooled`, over about 10,000 of the images."""
        stride = max(1, len(self) // 10_000)
        return self.pooled(torch.arange(0, len(self), stride)).mean(0)


@dataclass
class CaptionData:
    train: Split
    valid: Split
    test: Split
    vocabulary: CaptionVocabulary
    feature_widths: list[int]  # of each source
    min_count: int  # how often a word must occur in training to be in a new vocabulary
    description: dict[str, Any]  # what a checkpoint records of the data
    fingerprint: str  # a hash of all that training reads


def check_widths(sources: list[Source], expected: list[int]) -> None:
    widths = [source.width for source in sources]
    if widths != expected:
        raise InputError(f"the features are {widths} wide, and the model reads {expected}")


def _split_by_folders(examples: list[Example], indexes: list[tuple[str, Index]]) -> Splits:
    """An image is in the split that its folder names, as in test/1.jpg. All others are training images."""
    names = [split_of_photo(image_name(example)) for example in examples]
    for path, index in indexes:
        folder = Path(path).name if Path(path).is_dir() else ""
        named = {key: split_of_photo(f"{folder}/{key}") for key in index}
        if any(named.values()):
            names = [split or name for split, name in zip(match(examples, named), names, strict=True)]
    splits: Splits = {}
    for example, name in zip(examples, names, strict=True):
        splits.setdefault(name or "train", []).append(example)
    return splits


def _hold_out_images(
    found: Splits, names_splits: bool, indexes: list[tuple[str, Index]], start: Checkpoint | None, will_train: bool
) -> tuple[Splits, dict[str, Any]]:
    """`hold_out` for images. A photo is known by its pixels, and an image that has only features by its name."""
    examples = [example for split in found.values() for example in split]
    paths: dict[int, Path] = {}  # by the example's `id()`
    for _, index in reversed(indexes):
        if not any(map(callable, index.values())):
            paths |= {id(example): path for example, path in zip(examples, match(examples, index), strict=True) if path}
    photo_ids = identify_photos(paths.values(), skip_unreadable=True)  # `open_sources` reports the unreadable

    def input_of(example: Example) -> Images:
        path = paths.get(id(example))
        return Images([photo_ids[path]] if path in photo_ids else [], image_name(example))

    older_placement = None
    if start and is_older(start.model):
        older_placement = placement_of(older_splits(found), found, input_of)

    # Unless the captions' files or columns name splits, the folders may. A resumed run splits as it did when it began.
    by_folders = start.model["split_by_folders"] if start and start.is_resumed else True
    if by_folders and not names_splits:
        found = _split_by_folders(examples, indexes)
    splits, record = hold_out(found, input_of, start, will_train=will_train, older_placement=older_placement)
    return splits, record | {"split_by_folders": by_folders}


def _with_words(splits: Splits, splitting: dict[str, Any]) -> tuple[list[Example], list[Any]]:
    """The examples that have a caption with a word, and for each its split, its id and those captions' words."""
    examples = []
    images = []
    empty = 0
    for name in splits:
        ids = set()
        for example in progress(splits[name], f"Reading the {name} captions"):
            image = example["id"]
            if str(image) in ids:
                raise InputError(f"--data: the id {image} occurs twice in the {name} split. Give each image one entry")
            ids.add(str(image))

            sentences = [caption_words(text, **splitting) for text in example["refs"]]
            empty += sentences.count([])
            captions = [list(map(sys.intern, words)) for words in sentences if words]
            if captions:
                examples.append(example)
                images.append((name, image, captions))

    uncaptioned = sum(map(len, splits.values())) - len(examples)
    if empty or uncaptioned:
        print(f"Left out {empty} captions without a word, and {uncaptioned} images without a caption")
    if not examples:
        raise InputError("--data: no caption has a word")
    return examples, images


def _print_first_input(split: Split) -> None:
    batch = split.batch([0])
    shapes = " and ".join(f"{regions.shape[1]} x {regions.shape[2]}" for regions, _ in batch.inputs)
    image = batch.input_text(batch.examples[0])
    print_first_input(f"{image}, as {shapes} features", 1, batch.examples[0]["refs"][0])


@gc_paused()
def load_captions(
    path: str | None,
    features: tuple[str, ...],
    *,
    fields: tuple[str, ...],
    image_encoders: tuple[str, ...],
    skip_missing: bool,
    min_count: int | None,
    max_length: int,
    eval_limit: int | None,
    device: torch.device,
    start: Checkpoint | None = None,
    will_train: bool = True,
    reward_reads_columns: bool = False,
) -> CaptionData:
    """Read the captions at `path`, or without one generate the toy task, and print what was found.

    The checkpoint `start` brings the vocabulary and the split. If the reward reads the data's other columns, they
    count in the fingerprint too.
    """
    saved = start.model if start else {}
    if path:
        records = CaptionReader(fields).read_records(path)
        found = {name: [record.values for record in records[name]] for name in records}
        names_splits = any(record.split or split_in_name(record.file.name) for record in chain(*records.values()))
        indexes = [(source, open_index(Path(source))) for source in features]
    else:
        print("No --data: using a small generated toy task")
        found, index = toy_captions()
        names_splits = True
        indexes = [("the toy task", {name: array.copy for name, array in index.items()})]
    if bool(path) != bool(features):
        raise InputError("--data (the captions) and --features (their images or features) go together. Give both")

    # Split the data, and the captions into words.
    splits, record = _hold_out_images(found, names_splits, indexes, start, will_train)
    texts = (text for example in splits["train"] for text in example["refs"])
    splitting = saved.get("splitting") or choose_splitting(texts)
    examples, images = _with_words(splits, splitting)
    split_of, _, captions = zip(*images, strict=True)

    # Look up each image in each source of features.
    pooled = saved.get("pooled_output", True)
    sources, usable = open_sources(indexes, examples, image_encoders, skip_missing, device, pooled)
    has_photos = isinstance(examples[usable[0]].get("photo"), Path)
    feature_widths = saved.get("feature_widths") or [source.width for source in sources]
    check_widths(sources, feature_widths)
    places = {}
    for name in splits:
        places[name] = [i for i in usable if split_of[i] == name]
        if splits[name] and not places[name]:
            raise InputError(f"--data: no image of the {name} split has both a caption and features")
    print("Examples: " + ", ".join(f"{name} {len(places[name]):,}" for name in places))

    # Turn the words into ids.
    train_captions = [words for i in places["train"] for words in captions[i]]
    min_count = min_count or default_min_count(len(train_captions), most=5)
    vocabulary = CaptionVocabulary(saved.get("words") or frequent_words(train_captions, min_count), splitting)

    def make_split(kept: list[int]) -> Split:
        split = Split(examples, sources, kept, vocabulary, max_length, device)
        split.refs = vocabulary.ids(captions[i] for i in kept)
        return split

    train = make_split(places["train"])
    valid = make_split(places["valid"][:eval_limit])
    test = make_split(places["test"][:eval_limit])
    vocabulary.report("train captions", train.refs)
    report_cut("train captions", [len(words) + 1 for words in train_captions], max_length)
    _print_first_input(train or test)

    description = {
        "task": "captioning",
        "words": vocabulary.words,
        "feature_widths": feature_widths,
        "image_encoder": list(image_encoders) if has_photos else saved.get("image_encoder", []),
        "pooled_output": pooled,
        "splitting": splitting,
        **record,
    }
    read: list[object] = [(images, [source.checksum for source in sources])]
    if reward_reads_columns:
        read.append(splits)
    fingerprint = f"{stable_hash(*read):016x}"
    return CaptionData(train, valid, test, vocabulary, feature_widths, min_count, description, fingerprint)
