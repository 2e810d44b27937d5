"""A trained captioner on new images, for --predict and `common.load`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.captions.data import CaptionVocabulary, Split, check_widths
from common.captions.features import Index, Source, open_index, open_sources
from common.captions.networks import MODELS
from common.checkpoint import Checkpoint, decoding_from
from common.data.batches import Example
from common.data.caption_files import CaptionReader
from common.data.output_files import coco_results
from common.data.photos import open_photo, photo_encoder, photo_page
from common.errors import InputError, input_list
from common.evaluation import decode
from common.files import json_lines
from common.models.generator import Generator, require_class
from common.progress import progress


@dataclass
class Decoding:
    """How a captioner reads photos and writes. A checkpoint records its run's."""

    max_length: int = 20
    eval_beam_size: int = 1
    image_encoder: tuple[str, ...] = ("facebook/dinov2-small",)


class Captioner:
    """The checkpoint's generator. Without a `model_class`, it is one of the built-in models."""

    def __init__(
        self, checkpoint: Checkpoint, decoding: Decoding, device: torch.device, model_class: Any = None
    ) -> None:
        checkpoint.require_generator()
        saved = checkpoint.model
        encoders = decoding.image_encoder
        decoding.image_encoder = (encoders,) if isinstance(encoders, str) else tuple(encoders)
        if saved["image_encoder"] and list(decoding.image_encoder) != saved["image_encoder"]:
            given = " ".join(decoding.image_encoder)
            raise InputError(f"--image-encoder {given}: the model was trained on {' '.join(saved['image_encoder'])}")
        self.args = decoding
        self.device = device
        self.vocabulary = CaptionVocabulary(saved["words"], saved["splitting"])
        self._feature_widths = saved["feature_widths"]
        self._pooled_output = saved["pooled_output"]

        sizes = dict(saved["architecture"])
        name = sizes.pop("model")
        model_class = model_class or MODELS.get(name, Generator)
        require_class(checkpoint, model_class)
        self.model: Generator = model_class(len(self.vocabulary), self._feature_widths, 0.0, **sizes)
        checkpoint.restore(generator=self.model)
        self.model.to(device).eval()

    def _captions(self, examples: list[Example], sources: list[Source], places: list[int]) -> list[str]:
        check_widths(sources, self._feature_widths)
        decoding = self.args
        split = Split(examples, sources, places, self.vocabulary, decoding.max_length, self.device)
        return decode(self.model, split, decoding.eval_beam_size, decoding.max_length)

    @cached_property
    def _encoders(self) -> list[Callable[[list[Any]], np.ndarray]]:
        decoding = self.args
        print(f"Encoding photos with {' and '.join(decoding.image_encoder)}")
        return [photo_encoder(name, self.device, self._pooled_output) for name in decoding.image_encoder]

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

    def generate(self, inputs: Iterable[Any]) -> list[str]:
        """A caption for each photo (a path or a PIL image) or array of features. A tuple gives several sources."""
        inputs = input_list(inputs)
        if not inputs:
            return []
        names = [f"inputs[{n}]" for n in range(len(inputs))]
        columns: list[list[Any]] = [[] for _ in self._feature_widths]
        for n in progress(range(len(inputs)), "Reading the images"):
            arrays = self._arrays(inputs[n])
            if len(arrays) != len(columns):
                raise InputError(f"{names[n]}: it gives {len(arrays)} sources, and the model reads {len(columns)}")
            for column, array in zip(columns, arrays, strict=True):
                column.append(array.copy)

        sources = [Source(names, column) for column in columns]
        for source in sources:
            for problem in source.problems.values():
                raise problem
        return self._captions([{"id": name} for name in names], sources, list(range(len(names))))

    def _every_image(self, indexes: list[tuple[str, Index]]) -> list[Example]:
        """If one path gives the model all of its sources, the images of every path. Otherwise those of the first."""
        _, first = indexes[0]
        has_photos = not any(map(callable, first.values()))
        sources_in_path = len(self.args.image_encoder) if has_photos else 1
        names = dict(first)
        if sources_in_path == len(self._feature_widths):
            for path, index in indexes[1:]:
                for name in names.keys() & index:
                    raise InputError(f"--predict {path}: an earlier path also holds {name}")
                names |= index
        return [{"id": name} for name in names]

    def predict(
        self, paths: tuple[str, ...], features: tuple[str, ...], fields: tuple[str, ...], skip_missing: bool
    ) -> dict[str, str]:
        """What --predict writes, as the files' texts by name.

        The `paths` hold photos or features. If `features` holds those instead, the `paths` are files of images' ids.
        """
        decoding = self.args
        indexes = [(path, open_index(Path(path))) for path in features or paths]
        if features:
            reader = CaptionReader(fields, need_output=False)
            examples = [example for path in paths for example in reader.read_examples(path)]
        else:
            examples = self._every_image(indexes)
        sources, usable = open_sources(
            indexes, examples, decoding.image_encoder, skip_missing, self.device, self._pooled_output
        )

        texts = self._captions(examples, sources, usable)
        rows = [{"id": examples[i]["id"], "text": text} for i, text in zip(usable, texts, strict=True)]
        files = {"predictions.jsonl": json_lines(rows)} | coco_results(rows)
        if isinstance(examples[usable[0]].get("photo"), Path):
            files["captions.html"] = photo_page([examples[i]["photo"] for i in usable], rows)
        return files


def load_model(
    checkpoint: Checkpoint, device: torch.device, generator_class: Any, options: dict[str, Any]
) -> Captioner:
    return Captioner(checkpoint, decoding_from(Decoding, options), device, generator_class)
