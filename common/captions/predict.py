"""Captioning new images with a trained model: --predict, and `load` for Python."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from common.captions.build import ModelFlags, build_captioner, choose_architecture
from common.captions.data import ImageFlags, Images, open_images, reads_pooled_output
from common.captions.evaluation import best_captions, write_coco_results
from common.captions.features import Location, Source
from common.checkpoint import Checkpoint
from common.data.photos import load_encoder, open_photo
from common.data.text import Vocabulary, caption_text, choose_splitting
from common.errors import InputError
from common.files import predicting_into, write_jsonl, write_text
from common.models.generator import Generator
from common.report import photo_page

# Older checkpoints do not record their run's settings. These were the defaults.
_OLD_SETTINGS = {"max_length": 20, "eval_beam_size": 1, "image_encoder": ["facebook/dinov2-small"]}
_CHUNK = 16  # inputs of `generate` whose photos are in memory at once


class PredictFlags(ModelFlags, ImageFlags, Protocol):
    predict: tuple[str, ...]
    data: str | None
    features: tuple[str, ...]
    track: bool
    max_length: int
    eval_beam_size: int


@dataclass
class Captioner:
    """A trained model, with all that it takes to caption new images."""

    model: Generator
    description: dict[str, Any]  # the checkpoint's `model` entry
    device: torch.device
    beam_size: int
    max_length: int
    image_encoders: list[str]  # each turns a photo into one source
    _encoders: list[Callable[..., np.ndarray]] = field(default_factory=list, init=False)  # loaded for the first photo

    def generate(self, inputs: Iterable[Any]) -> list[str]:
        """A caption for each input: a photo (a path or a PIL image), or its features (an array or a tensor).

        For a model of several sources, an input may be a tuple of those, in the order of --features.
        """
        if isinstance(inputs, str | PathLike) or not isinstance(inputs, Iterable):
            raise InputError("generate takes a list of photos or feature arrays. Put a single one in a list")
        inputs = list(inputs)
        texts = []
        for first in range(0, len(inputs), _CHUNK):
            texts += self.caption(self._images(inputs[first : first + _CHUNK], first))
        return texts

    def caption(self, images: Images) -> list[str]:
        tokens = best_captions(self.model, images, self.beam_size, self.max_length)
        vocabulary = Vocabulary(self.description["words"])
        splitting = choose_splitting([], self.description)
        return [caption_text(words, **splitting) for words in vocabulary.decode(tokens)]

    def _features(self, image: Any, name: str) -> list[np.ndarray]:
        """One input's array for each source."""
        if isinstance(image, tuple):
            return [array for part in image for array in self._features(part, name)]
        if isinstance(image, Tensor):
            return [image.detach().cpu().float().numpy()]
        if isinstance(image, np.ndarray):
            return [image]

        if isinstance(image, str | PathLike):
            photo = open_photo(Path(image))
        elif hasattr(image, "getbands"):  # a PIL image. Pillow is an extra, so its class is not at hand
            photo = open_photo(image)
        else:
            raise InputError(f"{name} is a {type(image).__name__}. Give a photo's path, a PIL image or a feature array")
        if not self._encoders:
            if not self.description["image_encoder"]:
                encoders = " and ".join(self.image_encoders)
                print(f"The model was trained on stored features. Taking them to be from {encoders}")
            pooled = reads_pooled_output(self.description)
            self._encoders = [load_encoder(encoder, self.device, pooled) for encoder in self.image_encoders]
        return [encode([photo])[0] for encode in self._encoders]

    def _images(self, inputs: list[Any], first: int) -> Images:
        """These inputs as checked features. `first` is the first one's place among all, for messages."""
        names = [f"inputs[{first + i}]" for i in range(len(inputs))]
        expected = self.description["feature_widths"]
        rows = []
        for image, name in zip(inputs, names, strict=True):
            arrays = self._features(image, name)
            widths = [width for array in arrays for width in array.shape[-1:]]
            if widths != expected:
                raise InputError(
                    f"{name}: its sources are {widths} wide, and the model reads {expected}. "
                    "Give it the kind of features that it was trained on, as a tuple if there are several"
                )
            rows.append(arrays)

        sources = []
        for arrays_of_source in zip(*rows, strict=True):
            source = Source("generate", names, [array.copy for array in arrays_of_source], True, self.device)
            for problem in source.problems.values():
                raise problem
            sources.append(source)
        return Images([{"id": name} for name in names], sources, list(range(len(names))), self.device)


def load(
    checkpoint: Checkpoint,
    device: torch.device,
    generator_class: type[Generator] | None = None,
    beam_size: int | None = None,
    max_length: int | None = None,
    image_encoder: str | Sequence[str] = (),
) -> Captioner:
    """The checkpoint's model. By default it decodes as its run's evaluation did.

    `generator_class` is for a model that a copy of a script defines. `image_encoder` names the models that encode
    photos, if the captioner was trained on stored features.
    """
    description = checkpoint.model
    settings = _OLD_SETTINGS | description.get("settings", {})
    if beam_size is None:
        beam_size = settings["eval_beam_size"]
    if max_length is None:
        max_length = settings["max_length"]
    for name, number in {"beam_size": beam_size, "max_length": max_length}.items():
        if not isinstance(number, int) or number < 1:
            raise InputError(f"{name} must be a whole number above 0, not {number!r}")

    named = [image_encoder] if isinstance(image_encoder, str) else list(image_encoder)
    trained_on = description["image_encoder"]
    if named and trained_on and named != trained_on:
        raise InputError(f"image_encoder: the model was trained on {trained_on}. Leave the option out")
    encoders = trained_on or named or list(settings["image_encoder"])

    model = build_captioner(description, init=checkpoint, generator_class=generator_class).to(device).eval()
    return Captioner(model, description, device, beam_size, max_length, encoders)


def _open_locations(args: PredictFlags, init: Checkpoint) -> list[Location]:
    """Several paths are several sources of the same images, unless one path gives the model all its sources."""
    locations = [Location.open(Path(path), "--predict") for path in args.predict]
    encoders = init.model["image_encoder"] or args.image_encoder
    sources = len(init.model["feature_widths"])
    photos_suffice = all(location.photos for location in locations) and sources == len(encoders)
    features_suffice = not any(location.photos for location in locations) and sources == 1
    if len(locations) == 1 or not (photos_suffice or features_suffice):
        return locations

    joined = Location("--predict", {}, {})
    for location in locations:
        for name in location.photos or location.index:
            if name in joined.photos or name in joined.index:
                raise InputError(f"{location.label}: an earlier path also holds {name}. Give each a run of its own")
        joined.photos |= location.photos
        joined.index |= location.index
    return [joined]


def predict(
    args: PredictFlags,
    init: Checkpoint | None,
    device: torch.device,
    folder: Path,
    generator_class: type[Generator] | None = None,
) -> None:
    """Caption every image in `args.predict`, and for photos write a page that shows them."""
    if init is None or args.data or args.features or args.track:
        raise InputError("--predict needs --init, a trained model, and goes without --data, --features and --track")
    choose_architecture(args, init, generator_class)  # refuses a flag that asks for another model

    captioner = load(init, device, generator_class, args.eval_beam_size, args.max_length)

    locations = _open_locations(args, init)
    photos = locations[0].photos
    examples = [{"id": name} for name in photos or locations[0].index]
    if not examples:
        raise InputError(f"{locations[0].label}: it holds no images")

    names = ["predictions.jsonl", "coco_results.json"]
    if photos:
        names.append("captions.html")
    with predicting_into(folder, names):
        sources, places, _ = open_images(locations, examples, args, init, device, reads_pooled_output(init.model))
        images = Images([examples[i] for i in places], sources, places, device)
        texts = captioner.caption(images)
        rows = [{"id": example["id"], "text": text} for example, text in zip(images.examples, texts, strict=True)]

        shown = folder / "predictions.jsonl"
        write_jsonl(shown, rows)
        write_coco_results(folder, rows)
        if photos:
            shown = folder / "captions.html"
            write_text(shown, photo_page([(photos[row["id"]], row["id"], row["text"]) for row in rows]))
    print(f"Wrote {len(rows):,} captions to {shown}")
