"""From flags, or from a checkpoint, to the networks of a question-generation run."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import torch
from torch import nn

from common.checkpoint import Checkpoint
from common.cli import flag, inherit
from common.errors import InputError
from common.models.decoder_only import pretrained_class
from common.models.hugging_face import Pretrained
from common.questions import discriminators
from common.questions import pretrained_discriminators as pretrained
from common.questions.data import Lexicon
from common.questions.pointer import PointerGenerator

Asker = PointerGenerator | Pretrained
Discriminators = dict[str, Callable[..., Any]]

_DISCRIMINATOR_NAMES = ("fluency", "relevance", "answerability")


class SizeFlags(Protocol):
    width: int
    embed_width: int
    answer: Literal["sep", "enc", "none"]
    position_feature: bool
    case_feature: bool
    tag_feature: bool
    copy: bool
    coverage: bool
    coverage_weight: float
    discriminator_width: int


class GeneratorFlags(SizeFlags, Protocol):
    dropout: float
    bf16: bool
    compile: bool


class _DiscriminatorFlags(Protocol):
    reward_fn: str | Callable[..., Any] | None
    fluency_gamma: float
    relevance_gamma: float
    answerability_gamma: float
    fluency_model: str | None
    relevance_model: str | None
    answerability_model: str | None
    discriminator_device: str | None
    chunk_size: int
    discriminator_width: int
    dropout: float


def checkpoint_settings(args: object, init: Checkpoint) -> dict[str, Any]:
    """The flags that --init sets: how text is read, and the sizes of the networks that it holds."""
    sizes = dict(init.model["architecture"])
    if not any(name in init.states for name in _DISCRIMINATOR_NAMES):
        del sizes["discriminator_width"]
    return inherit(args, sizes | init.model["reading"])


def describe_networks(args: SizeFlags) -> dict[str, Any]:
    """The architecture, as a checkpoint stores it."""
    for name, width in {"--width": args.width, "--discriminator-width": args.discriminator_width}.items():
        if width % 2:
            raise InputError(f"{name} {width} must be even: each direction gets half")
    return {
        "width": args.width,
        "embed_width": args.embed_width,
        "answer": args.answer,
        "position_feature": args.position_feature,
        "case_feature": args.case_feature,
        "tag_feature": args.tag_feature,
        "copy": args.copy,
        "coverage": args.coverage,
        "discriminator_width": args.discriminator_width,
    }


def generator_from(
    architecture: dict[str, Any],
    lexicon: Lexicon,
    dropout: float,
    init: Checkpoint | None,
    generator_class: type[Asker],
) -> Asker:
    """On the host, and with the weights of `init` if there is one."""
    if lexicon.subwords and generator_class is PointerGenerator:
        generator_class = pretrained_class(lexicon.subwords)
    if init:
        init.require_class(generator_class)

    generator: Asker
    if issubclass(generator_class, Pretrained):
        if not lexicon.subwords:
            raise InputError(f"{generator_class.__name__} is a pretrained generator. Name its model with --model")
        generator = generator_class(lexicon.subwords, init)
    else:
        if lexicon.subwords:
            raise InputError(f"--model brings the generator, so {generator_class.__name__} must derive from Pretrained")
        shape = dict(architecture)
        del shape["discriminator_width"]
        if shape["answer"] == "none":  # a word's distance from the answer would give it away
            shape["position_feature"] = False
        generator = generator_class(len(lexicon), len(lexicon.tags) + 1, dropout, **shape)

    if init:
        init.restore(generator=generator)
    return generator


def build_generator(
    args: GeneratorFlags,
    lexicon: Lexicon,
    init: Checkpoint | None,
    device: torch.device,
    generator_class: type[Asker] = PointerGenerator,
) -> Asker:
    generator = generator_from(describe_networks(args), lexicon, args.dropout, init, generator_class).to(device)
    generator.set_speed(args.bf16, args.compile)
    return generator


def _discriminator_device(name: str | None, default: torch.device) -> torch.device:
    try:
        return torch.zeros(1, device=name or default).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"--discriminator-device {name}: there is no such device") from error


def build_discriminators(
    args: _DiscriminatorFlags, lexicon: Lexicon, init: Checkpoint | None, device: torch.device
) -> Discriminators:
    """Those whose weight is not 0, and none beside --reward-fn. The small ones are `nn.Module`s."""
    if args.reward_fn:
        return {}
    pretrained_device = _discriminator_device(args.discriminator_device, device)
    kinds: list[tuple[float, str | None, Any, Any]] = [
        (args.fluency_gamma, args.fluency_model, discriminators.LanguageModel, pretrained.LanguageModel),
        (args.relevance_gamma, args.relevance_model, discriminators.Classifier, pretrained.Classifier),
        (args.answerability_gamma, args.answerability_model, discriminators.Reader, pretrained.Reader),
    ]

    built: Discriminators = {}
    for name, (gamma, model, small_class, large_class) in zip(_DISCRIMINATOR_NAMES, kinds, strict=True):
        if gamma and model:
            built[name] = large_class(model, flag(f"{name}_model"), pretrained_device, args.chunk_size)
        elif gamma:
            network: nn.Module = small_class(len(lexicon), args.discriminator_width, args.dropout)
            if init and name in init.states:
                init.restore(**{name: network})
            built[name] = network.to(device).eval()
    return built
