"""The captioning task: its data as ids and batches, its scores and its files."""

import inspect
import json
import math
import sys
from collections import Counter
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
from common.captions.features import Source, image_name, open_index, open_sources
from common.captions.files import CaptionReader
from common.captions.networks import MODELS, Regions, pool
from common.captions.retriever import PhotoRetriever
from common.captions.toy import toy_captions
from common.cli import fill_in
from common.data import batches
from common.data.batches import Columns, Example, stable_hash
from common.data.photos import open_photo, photo_encoder, photo_page
from common.data.splits import hold_out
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
from common.padding import FIRST_WORD, PAD, Groups, chunks, known, pad_groups, pad_rows, send, without_end
from common.report import Evaluation, Stages
from common.task import Task

_READER = ThreadPoolExecutor(1)


@dataclass
class Batch(batches.Batch):
    """Its `inputs` are the `Regions` of each source. Its `targets` are cut, and have UNKNOWN for rare words."""

    images: Tensor  # [B]: the images' numbers in their split
    refs: Tensor  # [B, refs, L]: whole references in their real words, to score against
    task: "Captioning"

    @property
    def reference_count(self) -> Tensor:
        """Under torchrun it is the mean over the processes, as the gradients are."""
        return ranks.average((self.targets[..., 0] != PAD).sum())

    def texts(self, tokens: Tensor) -> list[str]:
        splitting = self.task.description["splitting"]
        return [caption_text(self.task.vocabulary.decode(row), **splitting) for row in tokens.flatten(0, 1).tolist()]

    def input_text(self, example: Example) -> Any:
        return example.get("photo") or example["id"]


class Split(batches.Split):
    """`places` are the examples' numbers in the `sources`, and `captions` their references' words."""

    def __init__(
        self,
        task: "Captioning",
        examples: list[Example],
        sources: list[Source],
        places: list[int],
        captions: Any = None,
    ) -> None:
        widths = [source.width for source in sources]
        if widths != task.description["feature_widths"]:
            raise InputError(
                f"the features are {widths} wide, and the model reads {task.description['feature_widths']}"
            )
        self.task = task
        self.sources = sources
        self.places = places
        self.examples = [examples[i] for i in places]
        self.refs = task.vocabulary.ids(captions[i] if captions else [[]] for i in places)
        self._ahead: dict[tuple[int, ...], Future[list[Regions]]] = {}

    def _read(self, index: list[int]) -> list[Regions]:
        features = []
        for source in self.sources:
            arrays = [torch.from_numpy(source[self.places[i]]) for i in index]
            counts = torch.tensor(list(map(len, arrays)))
            features.append((pad_sequence(arrays, batch_first=True), torch.arange(int(counts.max())) < counts[:, None]))
        return features

    def batch(self, index: list[int], upcoming: list[int] | None = None) -> Batch:
        """The features of the `upcoming` batch are read meanwhile."""
        device = self.task.device
        ahead = self._ahead.pop(tuple(index), None)
        features = ahead.result() if ahead else self._read(index)
        if upcoming:
            self._ahead = {tuple(upcoming): _READER.submit(self._read, upcoming)}
        inputs = tuple((send(regions, device), send(real, device)) for regions, real in features)
        refs = send(pad_groups([self.refs[i] for i in index]), device)
        targets = known(refs[..., : self.task.args.max_length], len(self.task.vocabulary))
        return Batch(
            [self.examples[i] for i in index], inputs, targets, send(torch.tensor(index), device), refs, self.task
        )

    def pooled(self, index: Tensor) -> Tensor:
        """One vector for each of many images."""
        return torch.cat([pool(self._read(chunk.tolist())) for chunk in index.split(256)]).to(self.task.device)


def _without_end(groups: Groups) -> Groups:
    return [[row[:-1] for row in group] for group in groups]


def _coco_scores(split: Split, tokens: list[list[int]]) -> list[Tensor]:
    """For each image's caption: CIDEr-D [N] and ROUGE-L [N] times 100, and the counts for BLEU [N, 9]."""
    groups = _without_end(split.refs)
    cider_d = CiderD(groups)
    parts = []
    for index in chunks(groups, 250):
        captions = without_end(pad_rows([tokens[i] for i in index]))[:, None]
        refs = pad_groups([groups[i] for i in index])
        cider = cider_d(captions, torch.tensor(index), refs)
        parts.append((100 * cider, 100 * rouge_l(captions, refs), bleu_counts(captions, refs)))
    return [torch.cat(column)[:, 0].double() for column in zip(*parts, strict=True)]


def _coco_results(predictions: list[Example]) -> dict[str, str]:
    """The file that the official COCO scorer reads."""
    return {"coco_results.json": json.dumps([{"image_id": row["id"], "caption": row["text"]} for row in predictions])}


class Captioning(Task):
    options: ClassVar = {"max_length": 20, "image_encoder": ("facebook/dinov2-small",)}
    constant_metric = "cider_d"
    retriever: Any = None  # a PhotoRetriever, if the reward uses it

    def build(self, generator_class: Any) -> Any:
        self.vocabulary = Vocabulary(self.description["words"])
        encoders = self.description["image_encoder"] or self.args.image_encoder
        self.args.image_encoder = (encoders,) if isinstance(encoders, str) else tuple(encoders)
        sizes = dict(self.description["architecture"])
        model_class = MODELS.get(sizes.pop("model"), MODELS["show_tell"])
        if not generator_class and "generator_class" in self.description:
            return MODELS["show_tell"](FIRST_WORD, [1], 0.0, 1)  # which the check of its class refuses
        return (generator_class or model_class)(
            len(self.vocabulary), self.description["feature_widths"], self.args.dropout, **sizes
        )

    @cached_property
    def cider_d(self) -> CiderD:
        """With the training split's document frequencies."""
        return CiderD(self.train.refs if self.args.reward_end_token else _without_end(self.train.refs), self.device)

    @cached_property
    def _constant(self) -> list[int]:
        """Of some training captions, the one with the best CIDEr-D as the caption of every image."""
        groups = _without_end(self.train.refs[:: math.ceil(len(self.train) / 200)])
        groups = [[row[: self.args.max_length] for row in group[:5]] for group in groups]
        refs = pad_groups(groups)
        captions = known(refs[:, 0], len(self.vocabulary))
        scores = CiderD(groups)(captions.expand(len(refs), -1, -1), torch.arange(len(refs)), refs)  # [N, N]
        scores.fill_diagonal_(0)  # a caption would win on its own image
        return captions[scores.mean(0).argmax()].tolist()

    def score(self, split: Split, each: Columns, tokens: list[list[int]], fit: dict[str, float]) -> Evaluation:
        """The COCO scorer's metrics times 100: no end token, and document frequencies from the split itself."""
        cider, rouge, counts = _coco_scores(split, tokens)
        each |= {
            "cider_d": cider.tolist(),
            "rouge_l": rouge.tolist(),
            "bleu4": (100 * coco_bleu(counts)[:, 3]).tolist(),
        }
        if self.retriever:
            each["finds_photo"] = self.retriever.finds_photo(split, tokens).tolist()
        scores = {f"bleu{order}": 100 * bleu for order, bleu in enumerate(coco_bleu(counts.sum(0)).tolist(), 1)}
        scores["constant_cider_d"] = _coco_scores(split, [self._constant] * len(split))[0].mean().item()
        return self.evaluation(split, each, scores | {"xe_loss": fit["xe_loss"]})

    def shown(self, example: Example) -> tuple[str, str]:
        return "", example["refs"][0]

    def closing_files(self, stages: Stages) -> dict[str, str]:
        return _coco_results(stages["after_rl"]["test"].predictions)

    @cached_property
    def _encoders(self) -> list[Any]:
        print(f"Encoding photos with {' and '.join(self.args.image_encoder)}")
        return [photo_encoder(name, self.device, self.description["pooled_output"]) for name in self.args.image_encoder]

    def _arrays(self, image: Any) -> list[np.ndarray]:
        if isinstance(image, tuple):
            return [array for part in image for array in self._arrays(part)]
        if isinstance(image, Tensor | np.ndarray):
            return [torch.as_tensor(image).detach().cpu().float().numpy()]
        photo = open_photo(image)
        return [encode([photo])[0] for encode in self._encoders]

    def texts_for(self, inputs: list[Any]) -> list[str]:
        """Each input is a photo (a path or a PIL image) or its features. A tuple of those gives several sources."""
        names = [f"inputs[{n}]" for n in range(len(inputs))]
        columns = zip(*map(self._arrays, inputs), strict=False)
        sources = [Source(names, [array.copy for array in column]) for column in columns]
        for problem in (problem for source in sources for problem in source.problems.values()):
            raise problem
        split = Split(self, [{"id": name} for name in names], sources, list(range(len(names))))
        return self.write(split, self.args.eval_beam_size)["text"]

    def predicted_files(self) -> dict[str, str]:
        """The images are those of all paths if one path gives the model its sources, and else those of the first."""
        indexes = {path: open_index(Path(path)) for path in self.args.predict}
        first, *_ = indexes.values()
        has_photos = not any(map(callable, first.values()))
        is_enough = len(self.description["feature_widths"]) == (len(self.args.image_encoder) if has_photos else 1)
        names = [name for index in (indexes.values() if is_enough else [first]) for name in index]
        examples = [{"id": name} for name in dict.fromkeys(names)]
        sources = open_sources(indexes, examples, self.args, self.device, self.description["pooled_output"])
        split = Split(self, examples, sources, _usable(sources))

        texts = self.write(split, self.args.eval_beam_size)["text"]
        rows = [{"id": example["id"], "text": text} for example, text in zip(split.examples, texts, strict=True)]
        files = {"predictions.jsonl": json_lines(rows)} | _coco_results(rows)
        if has_photos:
            files["captions.html"] = photo_page([example["photo"] for example in split.examples], rows)
        return files


TASK = Captioning


def _usable(sources: list[Source]) -> list[int]:
    return sorted(set.intersection(*(set(source.usable) for source in sources)))


def _size_names(model_class: type) -> list[str]:
    """The constructor's parameters after (self, vocab_size, feature_widths, dropout), and those that it hands on."""
    constructor = inspect.getfullargspec(model_class)
    names = constructor.args[4:] + constructor.kwonlyargs
    return names + _size_names(model_class.__mro__[1]) if constructor.varkw else names


def _architecture(run: Any, generator_class: Any) -> dict[str, Any]:
    """The model's name, and its sizes: the flags that its constructor names. --init brings its own."""
    args = run.args
    if generator_class:  # it gets the default learning rates of the --model that it derives from
        bases = [name for base in generator_class.__mro__ for name in MODELS if MODELS[name] is base]
        args.model = bases[0] if bases else generator_class.__name__
    if run.init:
        saved = run.init.model["architecture"]
        run.inherit(
            {name: saved[name] for name in saved if hasattr(args, name) and not (generator_class and name == "model")}
        )
    names = _size_names(generator_class or MODELS.get(args.model, MODELS["show_tell"]))
    sizes = {name: getattr(args, name) for name in names if hasattr(args, name)}
    if sizes.get("width", 0) % sizes.get("heads", 1):
        raise InputError(f"--width {args.width} must be a multiple of --heads {args.heads}")
    return {"model": args.model} | sizes


def load_captions(run: Any, generator_class: Any = None) -> Captioning:
    """Load what the flags name, print what was found, and build the captioner."""
    args = run.args
    architecture = _architecture(run, generator_class)
    if args.data:
        found = CaptionReader(args.fields).read_splits(args.data)
        indexes = {path: open_index(Path(path)) for path in args.features}
    else:
        print("No --data: using a small generated toy task")
        found, arrays = toy_captions()
        indexes = {"the toy task": {name: array.copy for name, array in arrays.items()}}
    if bool(args.data) != bool(args.features):
        raise InputError("--data (the captions) and --features (their images or features) go together. Give both")
    splits, record = hold_out(found, image_name, run)
    splitting = run.earlier.get("splitting") or choose_splitting(ref for row in splits["train"] for ref in row["refs"])

    # Captions become words. Those without any are left out, and so are images with only such.
    images = []
    for name, examples in splits.items():
        for image, count in Counter(str(example["id"]) for example in examples).most_common(1):
            if count > 1:
                raise InputError(f"--data: the id {image} occurs twice in the {name} split. Give each image one entry")
        for example in examples:
            sentences = (caption_words(text, **splitting) for text in example["refs"])
            images.append((name, example, [list(map(sys.intern, words)) for words in sentences if words]))
    empty = sum(len(example["refs"]) - len(refs) for _, example, refs in images)
    if empty or not all(refs for *_, refs in images):
        print(
            f"Left out {empty} captions without a word, and {sum(not refs for *_, refs in images)} images without a caption"
        )
    split_of, examples, captions = map(list, zip(*(image for image in images if image[2]), strict=True))

    # Each image is looked up in each source of features.
    if run.init and run.init.model["image_encoder"]:
        run.inherit({"image_encoder": tuple(run.init.model["image_encoder"])})
    pooled = run.earlier.get("pooled_output", True)
    sources = open_sources(indexes, examples, args, run.device, pooled)
    places = {name: [i for i in _usable(sources) if split_of[i] == name] for name in splits}
    for name in places:
        if not places[name]:
            raise InputError(f"--data: no image of the {name} split has both a caption and features")

    train_captions = [words for i in places["train"] for words in captions[i]]
    fill_in(args, min_count=default_min_count(len(train_captions), most=5))
    has_photos = isinstance(examples[0].get("photo"), Path)
    description = {
        "task": "captioning",
        "words": run.earlier.get("words") or frequent_words(train_captions, args.min_count),
        "feature_widths": run.earlier.get("feature_widths") or [source.width for source in sources],
        "image_encoder": list(args.image_encoder) if has_photos else run.earlier.get("image_encoder", []),
        "pooled_output": pooled,
        "splitting": splitting,
        "architecture": architecture,
        **record,
    }
    task = Captioning(args, description, run.init, run.device, generator_class)
    task.add_data(run, places, lambda _, kept: Split(task, examples, sources, kept, captions))
    task.vocabulary.report("train captions", task.train.refs)
    report_cut("train captions", [len(words) + 1 for words in train_captions], args.max_length)
    if architecture.get("center_features") and not run.init:  # the mean of about 10,000 images
        sample = torch.arange(0, len(task.train), max(1, len(task.train) // 10_000))
        task.model.summary.center.copy_(task.train.pooled(sample).mean(0))
    if args.discriminability_weight:
        task.retriever = PhotoRetriever(task.vocabulary.words, task.train, args.max_length, args.seed)

    # Only a reward of one's own reads every field.
    read = list(zip(split_of, (example["id"] for example in examples), captions, strict=True))
    parts = [(read, [source.checksum for source in sources]), splits]
    task.fingerprint = f"{stable_hash(*parts[: 2 if run.own_reward else 1]):016x}"
    return task
