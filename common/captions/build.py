"""From flags, or from a checkpoint, to a captioner."""

import inspect
from typing import Any

from common.captions.review import Fusion, ReviewNet
from common.captions.show_tell import ShowTell
from common.captions.transformer import Meshed, Transformer
from common.checkpoint import Checkpoint
from common.cli import inherit, refuse_idle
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


def _sizes(model: str) -> list[str]:
    """The flags that size a model: its constructor's arguments after `dropout`."""
    return list(inspect.signature(_MODELS[model]).parameters)[3:]


def choose_architecture(args: Any, init: Checkpoint | None) -> dict[str, Any]:
    """The model's name and sizes: the checkpoint's, or else the flags'. A flag that would be ignored is refused."""
    chosen = {name: getattr(args, name) for name in ("model", *_sizes(args.model))}
    chosen = inherit(args, init.model["architecture"]) if init else chosen
    idle = [f"{size} {size}_weight" for model in _MODELS for size in _sizes(model) if size not in chosen]
    refuse_idle(args, " ".join(idle), f"to the model {chosen['model']}")  # --top-words-weight goes with --top-words
    if chosen["width"] % chosen.get("heads", 1):
        raise InputError(f"--width {chosen['width']} must be a multiple of --heads {chosen['heads']}")
    return chosen


def build_captioner(description: dict[str, Any], dropout: float = 0.0, init: Checkpoint | None = None) -> Generator:
    """The model that a checkpoint's `model` entry describes, with the weights of `init` if there is one."""
    sizes, vocab_size = dict(description["architecture"]), FIRST_WORD + len(description["words"])
    model = _MODELS[sizes.pop("model")](vocab_size, description["feature_widths"], dropout, **sizes)
    if init:
        init.restore(generator=model)
    return model
