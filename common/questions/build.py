"""From flags, or from a checkpoint, to the networks of a question-generation run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from common.checkpoint import Checkpoint
from common.cli import flag, inherit, refuse_idle
from common.errors import InputError
from common.models.hugging_face import Pretrained
from common.models.speedups import speed_up
from common.questions import discriminators
from common.questions import pretrained_discriminators as pretrained
from common.questions.data import Lexicon
from common.questions.pointer import PointerGenerator

Asker = PointerGenerator | Pretrained
Discriminators = dict[str, Callable[..., Any]]
_KINDS: dict[str, tuple[Any, Any]] = {
    "fluency": (discriminators.LanguageModel, pretrained.LanguageModel),
    "relevance": (discriminators.Classifier, pretrained.Classifier),
    "answerability": (discriminators.Reader, pretrained.Reader),
}
_SHAPE = ("width", "embed_width", "answer", "position_feature", "case_feature", "tag_feature", "copy", "coverage")


def choose_sizes(args: Any, init: Checkpoint | None) -> dict[str, Any]:
    """The flags' sizes, but the checkpoint's for the networks that it holds. Those are also put into `args`."""
    if init:
        held = [*_SHAPE, *["discriminator_width"] * any(name in init.states for name in _KINDS)]
        vars(args).update(inherit(args, {name: init.model["architecture"][name] for name in held}))
    for name in ("width", "discriminator_width"):
        if getattr(args, name) % 2:
            raise InputError(f"{flag(name)} {getattr(args, name)} must be even: each direction gets half")
    if not args.coverage:
        refuse_idle(args, "coverage_weight", "with --no-coverage")
    return {name: getattr(args, name) for name in (*_SHAPE, "discriminator_width")}


def build_generator(args: Any, lexicon: Lexicon, init: Checkpoint | None, device: torch.device) -> Asker:
    shape = {name: getattr(args, name) for name in _SHAPE}
    shape["position_feature"] &= args.answer != "none"
    generator: Asker
    if lexicon.subwords:
        generator = Pretrained(lexicon.subwords, init)
    else:
        generator = PointerGenerator(len(lexicon), len(lexicon.tags) + 1, args.dropout, **shape)
    if init:
        init.restore(generator=generator)
    speed_up(args, generator.to(device))
    return generator


def build_discriminators(args: Any, lexicon: Lexicon, init: Checkpoint | None, device: torch.device) -> Discriminators:
    """Those whose weight is not 0, and none beside --reward-fn. The small ones are `nn.Module`s."""
    try:
        elsewhere = torch.zeros(1, device=args.discriminator_device or device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--discriminator-device {args.discriminator_device}: there is no such device") from error
    built: Discriminators = {}
    for name, (small, large) in () if getattr(args, "reward_fn", None) else _KINDS.items():
        if source := getattr(args, f"{name}_model"):
            built[name] = large(source, flag(f"{name}_model"), elsewhere, args.chunk_size)
        elif getattr(args, f"{name}_gamma"):
            network: nn.Module = small(len(lexicon), args.discriminator_width, args.dropout)
            if init and name in init.states:
                init.restore(**{name: network})
            built[name] = network.to(device).eval()
    return built
