"""The captioning task: its data as ids and batches, its scores and its files."""

import inspect
import json
import math
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common import ranks
from common.captions.features import Source, open_index, open_sources
from common.captions.networks import MODELS, Regions, ShowTell, pool
from common.captions.retriever import PhotoRetriever
from common.captions.toy import toy_captions
from common.cli import fill_in
from common.data import batches
from common.data.batches import Columns, Example, stable_hash
from common.data.caption_files import CaptionReader
from common.data.photos import image_name, open_photo, photo_encoder, photo_page
from common.data.splits import Splits, hold_out
from common.data.text import (
    Vocabulary,
    caption_text,
    caption_words,
    choose_splitting,
    default_min_count,
    frequent_words,
)
from common.errors import InputError, report_cut
from common.files import json_lines
from common.metrics.bleu import bleu_counts, coco_bleu
from common.metrics.cider import CiderD
from common.metrics.rouge import rouge_l
from common.padding import END, FIRST_WORD, PAD, Groups, Rows, chunks, known, pad_groups, pad_rows, send, without_end
from common.report import Evaluation, Stages
from common.task import Task

_READER = ThreadPoolExecutor(1)
_ENCODERS = ("facebook/dinov2-small",)


@dataclass
class Batch(batches.Batch):
    """Its `inputs` are the `Regions` of each source. Its `targets` are cut, and have UNKNOWN for rare words."""

    images: Tensor  # [B]: the images' numbers in their split
    refs: Tensor  # [B, refs, L]: whole references in their real words, to score against
    task: "Captioning"

    @property
    def reference_count(self) -> Tensor:
        """Under torchrun it is the mean over the processes, as the gradients are."""
        is_real = self.targets[..., 0] != PAD
        return ranks.average(is_real.sum())

    def texts(self, tokens: Tensor) -> list[str]:
        splitting = self.task.description["splitting"]
        sentences = map(self.task.vocabulary.decode, tokens.flatten(0, 1).tolist())
        return [caption_text(words, **splitting) for words in sentences]

    def input_text(self, example: Example) -> Any:
        return example.get("photo") or example["id"]


class Split(batches.Split):
    """Those of the `examples` that have the numbers `places`, in the `sources` too."""

    def __init__(self, task: "Captioning", examples: list[Example], sources: list[Source], places: list[int]) -> None:
        widths = [source.width for source in sources]
        expected = task.description["feature_widths"]
        if widths != expected:
            raise InputError(f"the features are {widths} wide, and the model reads {expected}")
        self.task = task
        self.sources = sources
        self.places = places
        self.examples = [examples[i] for i in places]
        self.refs = [[[END]]] * len(places)  # until it is given captions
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
        """The features of the `upcoming` batch are read meanwhile."""
        ahead = self._ahead.pop(tuple(index), None)
        features = ahead.result() if ahead else self._read(index)
        if upcoming:
            self._ahead = {tuple(upcoming): _READER.submit(self._read, upcoming)}

        task = self.task
        device = task.device
        examples = [self.examples[i] for i in index]
        inputs = tuple((send(regions, device), send(real, device)) for regions, real in features)
        images = send(torch.tensor(index), device)
        refs = send(pad_groups([self.refs[i] for i in index]), device)
        targets = known(refs[..., : task.args.max_length], len(task.vocabulary))
        return Batch(examples, inputs, targets, images, refs, task)

    def pooled(self, index: Tensor) -> Tensor:
        """One vector for each of many images."""
        parts = [pool(self._read(chunk.tolist())) for chunk in index.split(256)]
        return torch.cat(parts).to(self.task.device)


def _without_end(groups: Groups) -> Groups:
    return [[row[:-1] for row in group] for group in groups]


def _coco_scores(split: Split, tokens: Rows) -> list[Tensor]:
    """For each image's caption: CIDEr-D [N] and ROUGE-L [N] times 100, and the counts for BLEU [N, 9]."""
    groups = _without_end(split.refs)
    cider_d = CiderD(groups)
    parts = []
    for index in chunks(groups, 250):
        captions = pad_rows([tokens[i] for i in index])
        captions = without_end(captions)[:, None]
        refs = pad_groups([groups[i] for i in index])
        cider = 100 * cider_d(captions, torch.tensor(index), refs)
        rouge = 100 * rouge_l(captions, refs)
        parts.append((cider, rouge, bleu_counts(captions, refs)))
    columns = zip(*parts, strict=True)
    return [torch.cat(column)[:, 0].double() for column in columns]


def _coco_results(predictions: list[Example]) -> dict[str, str]:
    """The file that the official COCO scorer reads."""
    rows = [{"image_id": row["id"], "caption": row["text"]} for row in predictions]
    return {"coco_results.json": json.dumps(rows)}


class Captioning(Task):
    options: ClassVar = {"max_length": 20, "image_encoder": _ENCODERS}
    constant_metric = "cider_d"
    retriever: Any = None  # a PhotoRetriever, if the reward uses it

    def build(self, generator_class: Any) -> Any:
        description = self.description
        self.vocabulary = Vocabulary(description["words"])

        # A model that was trained on photos brings its encoders.
        given = self.args.image_encoder
        given = (given,) if isinstance(given, str) else tuple(given)
        encoders = tuple(description["image_encoder"]) or given
        if given not in (encoders, _ENCODERS):
            raise InputError(f"--image-encoder {' '.join(given)}: the model was trained on {' '.join(encoders)}")
        self.args.image_encoder = encoders

        sizes = dict(description["architecture"])
        name = sizes.pop("model")
        if not generator_class and ("generator_class" in description or name not in MODELS):
            return ShowTell(FIRST_WORD, [1], 0.0, 1)  # which the check of its class refuses
        model_class = generator_class or MODELS[name]
        return model_class(len(self.vocabulary), description["feature_widths"], self.args.dropout, **sizes)

    @cached_property
    def cider_d(self) -> CiderD:
        """With the training split's document frequencies."""
        refs = self.train.refs
        if not self.args.reward_end_token:
            refs = _without_end(refs)
        return CiderD(refs, self.device)

    @cached_property
    def _constant(self) -> list[int]:
        """Of some training captions, the one with the best CIDEr-D as the caption of every image."""
        stride = math.ceil(len(self.train) / 200)
        groups = []
        for group in _without_end(self.train.refs[::stride]):
            groups.append([row[: self.args.max_length] for row in group[:5]])
        refs = pad_groups(groups)
        captions = known(refs[:, 0], len(self.vocabulary))
        candidates = captions.expand(len(refs), -1, -1)
        scores = CiderD(groups)(candidates, torch.arange(len(refs)), refs)  # [N, N]
        scores.fill_diagonal_(0)  # a caption would win on its own image
        return captions[scores.mean(0).argmax()].tolist()

    def score(self, split: Split, each: Columns, tokens: Rows, fit: dict[str, float]) -> Evaluation:
        """The COCO scorer's metrics times 100: no end token, and document frequencies from the split itself."""
        cider, rouge, counts = _coco_scores(split, tokens)
        each["cider_d"] = cider.tolist()
        each["rouge_l"] = rouge.tolist()
        each["bleu4"] = (100 * coco_bleu(counts)[:, 3]).tolist()
        if self.retriever:
            each["finds_photo"] = self.retriever.finds_photo(split, tokens).tolist()

        bleus = coco_bleu(counts.sum(0)).tolist()
        scores = {f"bleu{order}": 100 * bleu for order, bleu in enumerate(bleus, 1)}
        constant, _, _ = _coco_scores(split, [self._constant] * len(split))
        scores["constant_cider_d"] = constant.mean().item()
        scores["xe_loss"] = fit["xe_loss"]
        return self.evaluation(split, each, scores)

    def shown(self, example: Example) -> tuple[str, str]:
        return "", example["refs"][0]

    def closing_files(self, stages: Stages) -> dict[str, str]:
        return _coco_results(stages["after_rl"]["test"].predictions)

    @cached_property
    def _encoders(self) -> list[Any]:
        names = self.args.image_encoder
        print(f"Encoding photos with {' and '.join(names)}")
        return [photo_encoder(name, self.device, self.description["pooled_output"]) for name in names]

    def _arrays(self, image: Any) -> list[np.ndarray]:
        """One input's array for each source."""
        if isinstance(image, tuple):
            return [array for part in image for array in self._arrays(part)]
        if isinstance(image, Tensor):
            image = image.detach().cpu().float().numpy()
        if isinstance(image, np.ndarray):
            return [image]
        photo = open_photo(image)
        return [encode([photo])[0] for encode in self._encoders]

    def texts_for(self, inputs: list[Any]) -> list[str]:
        """Each input is a photo (a path or a PIL image) or its features. A tuple of those gives several sources."""
        names = [f"inputs[{n}]" for n in range(len(inputs))]
        columns: list[list[Any]] = [[] for _ in self.description["feature_widths"]]
        for name, image in zip(names, inputs, strict=True):
            arrays = self._arrays(image)
            if len(arrays) != len(columns):
                raise InputError(f"{name}: it gives {len(arrays)} sources, and the model reads {len(columns)}")
            for column, array in zip(columns, arrays, strict=True):
                column.append(array.copy)

        sources = [Source(names, column) for column in columns]
        for source in sources:
            for problem in source.problems.values():
                raise problem
        examples = [{"id": name} for name in names]
        split = Split(self, examples, sources, list(range(len(names))))
        return self.write(split, self.args.eval_beam_size)["text"]

    def predicted_files(self) -> dict[str, str]:
        """The images are those of all paths if one path gives the model its sources, and else those of the first."""
        args = self.args
        indexes = [(path, open_index(Path(path))) for path in args.predict]
        _, first = indexes[0]
        has_photos = not any(map(callable, first.values()))
        sources_in_path = len(args.image_encoder) if has_photos else 1
        names = dict(first)
        if sources_in_path == len(self.description["feature_widths"]):
            for path, index in indexes[1:]:
                for name in names.keys() & index:
                    raise InputError(f"--predict {path}: an earlier path also holds {name}")
                names |= index
        examples = [{"id": name} for name in names]
        sources, usable = open_sources(indexes, examples, args, self.device, self.description["pooled_output"])
        split = Split(self, examples, sources, usable)

        texts = self.write(split, args.eval_beam_size)["text"]
        rows = []
        for example, text in zip(split.examples, texts, strict=True):
            rows.append({"id": example["id"], "text": text})
        files = {"predictions.jsonl": json_lines(rows)} | _coco_results(rows)
        if has_photos:
            photos = [example["photo"] for example in split.examples]
            files["captions.html"] = photo_page(photos, rows)
        return files


TASK = Captioning


def _size_names(model_class: type) -> list[str]:
    """The constructor's parameters after (self, vocab_size, feature_widths, dropout), and those that it hands on."""
    constructor = inspect.getfullargspec(model_class)
    names = constructor.args[4:] + constructor.kwonlyargs
    if constructor.varkw:
        names += _size_names(model_class.__mro__[1])
    return names


def _architecture(run: Any, generator_class: Any) -> dict[str, Any]:
    """The model's name, and its sizes: the flags that its constructor names. --init brings its own."""
    args = run.args
    inherited = {}
    if run.init:
        saved = run.init.model["architecture"]
        inherited = {name: saved[name] for name in saved if hasattr(args, name)}

    # A class of one's own gets the default learning rates of the --model that it derives from.
    if generator_class:
        inherited.pop("model", None)
        args.model = generator_class.__name__
        for name, base in MODELS.items():
            if issubclass(generator_class, base):
                args.model = name
    run.inherit(inherited)

    model_class = generator_class or MODELS.get(args.model, ShowTell)
    names = _size_names(model_class)
    sizes = {name: getattr(args, name) for name in names if hasattr(args, name)}
    if sizes.get("width", 0) % sizes.get("heads", 1):
        raise InputError(f"--width {args.width} must be a multiple of --heads {args.heads}")
    return {"model": args.model} | sizes


def _captioned(splits: Splits, splitting: dict[str, Any]) -> tuple[list[Example], list[Any]]:
    """The examples that have a caption with a word, and for each its split, its id and those captions' words."""
    examples = []
    images = []
    empty = 0
    for name in splits:
        ids = set()
        for example in splits[name]:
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


def load_captions(run: Any, generator_class: Any = None) -> Captioning:
    """Load what the flags name, print what was found, and build the captioner."""
    args = run.args
    earlier = run.earlier
    architecture = _architecture(run, generator_class)
    if args.data:
        found = CaptionReader(args.fields).read_splits(args.data)
        indexes = [(path, open_index(Path(path))) for path in args.features]
    else:
        print("No --data: using a small generated toy task")
        found, index = toy_captions()
        indexes = [("the toy task", {name: array.copy for name, array in index.items()})]
    if bool(args.data) != bool(args.features):
        raise InputError("--data (the captions) and --features (their images or features) go together. Give both")

    # Captions become words.
    splits, record = hold_out(found, image_name, run)
    texts = (text for example in splits["train"] for text in example["refs"])
    splitting = earlier.get("splitting") or choose_splitting(texts)
    examples, images = _captioned(splits, splitting)
    split_of, _, captions = zip(*images, strict=True)

    # Each image is looked up in each source of features.
    encoders = earlier.get("image_encoder", [])
    if run.init and encoders:
        run.inherit({"image_encoder": tuple(encoders)})
    pooled = earlier.get("pooled_output", True)
    sources, usable = open_sources(indexes, examples, args, run.device, pooled)
    if isinstance(examples[usable[0]].get("photo"), Path):
        encoders = list(args.image_encoder)
    places = {}
    for name in splits:
        places[name] = [i for i in usable if split_of[i] == name]
        if not places[name]:
            raise InputError(f"--data: no image of the {name} split has both a caption and features")

    train_captions = [words for i in places["train"] for words in captions[i]]
    fill_in(args, min_count=default_min_count(len(train_captions), most=5))
    description = {
        "task": "captioning",
        "words": earlier.get("words") or frequent_words(train_captions, args.min_count),
        "feature_widths": earlier.get("feature_widths") or [source.width for source in sources],
        "image_encoder": encoders,
        "pooled_output": pooled,
        "splitting": splitting,
        "architecture": architecture,
        **record,
    }
    task = Captioning(args, description, run.init, run.device, generator_class)

    def make_split(name: str, kept: list[int]) -> Split:
        split = Split(task, examples, sources, kept)
        split.refs = task.vocabulary.ids(captions[i] for i in kept)
        return split

    task.add_data(run, places, make_split)
    train = task.train
    task.vocabulary.report("train captions", train.refs)
    lengths = [len(words) + 1 for words in train_captions]
    report_cut("train captions", lengths, args.max_length)
    if architecture.get("center_features") and not run.init:  # the mean of about 10,000 images
        stride = max(1, len(train) // 10_000)
        sample = torch.arange(0, len(train), stride)
        task.model.summary.center.copy_(train.pooled(sample).mean(0))
    if args.discriminability_weight:
        task.retriever = PhotoRetriever(task.vocabulary.words, train, args.max_length, args.seed)

    # The fingerprint covers all that training reads. Only a reward of one's own reads every field.
    checksums = [source.checksum for source in sources]
    parts: list[object] = [(images, checksums)]
    if run.own_reward:
        parts.append(splits)
    task.fingerprint = f"{stable_hash(*parts):016x}"
    return task
