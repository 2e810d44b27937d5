"""From flags, or from a checkpoint, to a captioner."""

import inspect
from typing import Any, Protocol

import torch

from common.captions.data import Images
from common.captions.review import Fusion, ReviewNet
from common.captions.show_tell import ShowTell, pool_images
from common.captions.transformer import Meshed, Transformer
from common.checkpoint import Checkpoint
from common.cli import flag, inherit
from common.errors import InputError
from common.models.generator import Generator
from common.padding import FIRST_WORD

_MODELS: dict[str, type[Generator]] = {
    "show_tell": ShowTell,
    "transformer": Transformer,
    "review_net": ReviewNet,
    "fusion": Fusion,
    "meshed": Meshed,
}
_CENTER_SAMPLE = 10_000  # the mean features are those of about this many images, spread evenly over the split


class ModelFlags(Protocol):
    """A model reads the sizes that its constructor names."""

    width: int
    layers: int
    heads: int
    memory_slots: int
    review_steps: int
    fusion_steps: int
    top_words: int

    @property
    def model(self) -> str: ...  # read-only, so that a script may narrow it to its choices


def _size_names(model_class: type) -> list[str]:
    """The constructor's parameters after (self, vocab_size, feature_widths, dropout)."""
    constructor = inspect.getfullargspec(model_class)
    names = constructor.args[4:] + constructor.kwonlyargs
    if constructor.varkw:  # it hands its **kwargs on to its base class
        names += _size_names(model_class.__mro__[1])
    return names


def _model_name(generator_class: type[Generator]) -> str:
    """The --model that the class derives from, whose default learning rates it then gets. Or else its own name."""
    names = {model_class: name for name, model_class in _MODELS.items()}
    for base in generator_class.__mro__:
        if base in names:
            return names[base]
    return generator_class.__name__


def _read_sizes(args: ModelFlags, model_class: type[Generator]) -> dict[str, Any]:
    """The value of each of the constructor's sizes: the flag of that name, or else the constructor's default."""
    parameters = inspect.signature(model_class).parameters
    sizes = {}
    for name in _size_names(model_class):
        if hasattr(args, name):
            sizes[name] = getattr(args, name)
        elif name in parameters and parameters[name].default is inspect.Parameter.empty:
            raise InputError(f"{model_class.__name__} takes `{name}`, and there is no {flag(name)}. Add it to Args")
    return sizes


def choose_architecture(
    args: ModelFlags, init: Checkpoint | None, generator_class: type[Generator] | None = None
) -> dict[str, Any]:
    """The model's name and sizes: the checkpoint's, or else the flags'.

    A `generator_class` takes the place of --model. It may start from a checkpoint of its base class.
    """
    if generator_class:
        sizes = _read_sizes(args, generator_class)
        if init:
            saved = init.model["architecture"]
            sizes |= inherit(args, {name: saved[name] for name in sizes if name in saved})
        architecture = {"model": _model_name(generator_class), **sizes}
    elif init:
        init.require_class(Generator)  # refuses a class from a copy of the script
        architecture = inherit(args, init.model["architecture"])
    else:
        architecture = {"model": args.model, **_read_sizes(args, _MODELS[args.model])}

    if architecture.get("width", 0) % architecture.get("heads", 1):
        raise InputError(f"--width {architecture['width']} must be a multiple of --heads {architecture['heads']}")
    return architecture


def build_captioner(
    description: dict[str, Any],
    dropout: float = 0.0,
    init: Checkpoint | None = None,
    generator_class: type[Generator] | None = None,
) -> Generator:
    """The model that a checkpoint's `model` entry describes, with the weights of `init` if there is one."""
    sizes = dict(description["architecture"])
    name = sizes.pop("model")
    if init:
        init.require_class(generator_class or Generator)
    model_class = generator_class or _MODELS[name]
    vocab_size = FIRST_WORD + len(description["words"])

    model = model_class(vocab_size, description["feature_widths"], dropout, **sizes)
    if init:
        init.restore(generator=model)
    return model


def set_feature_center(model: Generator, train: Images) -> None:
    """For --center-features. The mean becomes part of the model, and so of its checkpoints."""
    stride = max(1, len(train) // _CENTER_SAMPLE)
    sample = torch.arange(0, len(train), stride)
    pooled = pool_images(train, sample)
    model.get_buffer("summary.center").copy_(pooled.mean(0))
