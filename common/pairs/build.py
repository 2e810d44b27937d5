"""From flags, or from a checkpoint, to the networks of a text-to-text run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import nn

from common.checkpoint import Checkpoint
from common.cli import flag, inherit
from common.data.text import Vocabulary
from common.errors import InputError
from common.models.decoder_only import pretrained_class
from common.models.encoder import Directions
from common.models.hugging_face import Pretrained
from common.pairs.data import PairData, Side
from common.pairs.retriever import AnyRetriever, BagRetriever, Retriever
from common.pairs.seq2seq import Seq2Seq
from common.pairs.word_vectors import read_word_vectors

Actor = Seq2Seq | Pretrained

_SHAPE = ("embed_width", "layers", "brnn", "attention", "input_feeding", "modern")  # the actor's and the critic's


@dataclass
class Networks:
    generator: Actor
    critic: Seq2Seq
    retriever: AnyRetriever  # finds inputs by their references, and gives the reward
    judge: AnyRetriever  # the same, trained apart
    searcher: AnyRetriever  # finds the generator's outputs by the references


class _SizeFlags(Protocol):
    width: int
    critic_width: int
    retriever_width: int
    retriever_model: Literal["lstm", "bag"]
    embed_width: int
    layers: int
    brnn: Directions
    attention: bool
    input_feeding: bool
    modern: bool


class _NetworkFlags(Protocol):
    bf16: bool
    compile: bool
    dropout: float
    init_range: float
    source_vectors: str | None
    target_vectors: str | None


def choose_sizes(args: _SizeFlags, init: Checkpoint | None) -> dict[str, Any]:
    """The flags' sizes, but the checkpoint's for the networks that it holds."""
    sizes: dict[str, Any] = {
        "width": args.width,
        "critic_width": args.critic_width,
        "retriever_width": args.retriever_width,
        "retriever_model": args.retriever_model,
        "embed_width": args.embed_width,
        "layers": args.layers,
        "brnn": args.brnn,
        "attention": args.attention,
        "input_feeding": args.input_feeding,
        "modern": args.modern,
    }
    if init:
        owners = {"critic_width": "critic", "retriever_width": "retriever", "retriever_model": "retriever"}
        held = [name for name in sizes if owners.get(name, "generator") in init.states]
        saved = init.model.get("architecture")  # a pretrained generator that was trained alone has none
        if saved:
            saved = {"retriever_model": "lstm"} | saved  # the only kind in the first release
            sizes |= inherit(args, {name: saved[name] for name in held})

    halved = ["retriever_width"]
    if sizes["brnn"] == "concat":
        halved = ["width", "critic_width", "retriever_width"]
    for name in halved:
        if sizes[name] % 2:
            raise InputError(f"{flag(name)} {sizes[name]} must be even: each direction gets half")
    return sizes


def build_generator(
    sizes: dict[str, Any],
    source: Side,
    target: Side,
    dropout: float,
    init: Checkpoint | None,
    generator_class: type[Actor] = Seq2Seq,
) -> Actor:
    """The actor, before `init`'s weights are restored. A class of one's own derives from `Seq2Seq` or `Pretrained`."""
    if target.subwords and generator_class is Seq2Seq:
        generator_class = pretrained_class(target.subwords)
    if init:
        init.require_class(generator_class)

    if issubclass(generator_class, Pretrained):
        if not target.subwords:
            raise InputError(f"{generator_class.__name__} is a pretrained generator. Name its model with --model")
        return generator_class(target.subwords, init)
    if target.subwords:
        raise InputError(f"--model brings the generator, so {generator_class.__name__} must derive from Pretrained")
    shape = {name: sizes[name] for name in _SHAPE}
    return generator_class((len(source), len(target)), dropout, sizes["width"], **shape)


def build_pretrained(data: PairData, init: Checkpoint | None, device: torch.device, bf16: bool) -> Pretrained:
    """A pretrained generator alone, with the weights of `init` if there is one."""
    actor = build_generator({}, data.source, data.target, 0.0, init)
    assert isinstance(actor, Pretrained)
    if init:
        init.restore(generator=actor)
    actor.to(device).set_speed(bf16, graphs=False)
    return actor


def _start_uniform(network: nn.Module, bound: float) -> None:
    for module in network.modules():
        if not isinstance(module, nn.LayerNorm):
            for weight in module.parameters(recurse=False):
                nn.init.uniform_(weight, -bound, bound)


def _set_starting_weights(args: _NetworkFlags, lstms: list[Seq2Seq], source: Side, target: Side, width: int) -> None:
    if args.init_range:
        for network in lstms:
            _start_uniform(network, args.init_range)
    if args.source_vectors:
        ids, vectors = read_word_vectors(Path(args.source_vectors), Vocabulary(source.words), width)
        for network in lstms:
            network.encoder.words.overwrite(ids, vectors)
    if args.target_vectors and not target.subwords:
        ids, vectors = read_word_vectors(Path(args.target_vectors), Vocabulary(target.words), width)
        for network in lstms:
            network.words.overwrite(ids, vectors)


def build_networks(
    args: _NetworkFlags,
    sizes: dict[str, Any],
    source: Side,
    target: Side,
    init: Checkpoint | None,
    device: torch.device,
    generator_class: type[Actor] = Seq2Seq,
) -> Networks:
    """With the weights of `init` for those that it holds."""
    actor = build_generator(sizes, source, target, args.dropout, init, generator_class)

    # The critic reads the inputs in words, and the outputs in the actor's tokens.
    output_tokens = len(actor.never) if isinstance(actor, Pretrained) else len(target)
    shape = {name: sizes[name] for name in _SHAPE}
    critic = Seq2Seq((len(source), output_tokens), args.dropout, sizes["critic_width"], **shape, critic=True)
    lstms = [critic] if isinstance(actor, Pretrained) else [actor, critic]
    if not init:
        _set_starting_weights(args, lstms, source, target, sizes["embed_width"])

    def retriever(documents: Side) -> AnyRetriever:
        if sizes.get("retriever_model") == "bag":
            return BagRetriever(target.words, documents.words, sizes["retriever_width"], args.dropout)
        return Retriever(len(target), len(documents), sizes["retriever_width"], args.dropout)

    networks = Networks(actor, critic, retriever=retriever(source), judge=retriever(source), searcher=retriever(target))
    for name, network in vars(networks).items():
        if init and (name == "generator" or name in init.states):
            init.restore(**{name: network})
        network.to(device)
    actor.set_speed(args.bf16, args.compile)
    return networks
