"""From flags, or from a checkpoint, to the networks of a text-to-text run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.checkpoint import Checkpoint
from common.cli import flag, inherit, refuse_idle
from common.data.text import Vocabulary
from common.errors import InputError
from common.models.hugging_face import Pretrained
from common.models.speedups import speed_up
from common.pairs.data import Side
from common.pairs.retriever import Retriever
from common.pairs.seq2seq import Seq2Seq
from common.pairs.word_vectors import read_word_vectors

_SHAPE = ("embed_width", "layers", "brnn", "attention", "input_feeding", "modern")
_WIDTHS = {"width": "generator", "critic_width": "critic", "retriever_width": "retriever"}


@dataclass
class Networks:
    generator: Seq2Seq | Pretrained
    critic: Seq2Seq
    retriever: Retriever  # finds inputs by their references, and gives the reward
    judge: Retriever  # the same, trained apart
    searcher: Retriever  # finds the generator's outputs by the references


def choose_sizes(args: Any, init: Checkpoint | None) -> dict[str, Any]:
    """The flags' sizes, but the checkpoint's for the networks that it holds."""
    sizes = {name: getattr(args, name) for name in (*_WIDTHS, *_SHAPE)}
    if init:
        refuse_idle(args, "init_range source_vectors target_vectors", "with --init, which brings the weights")
        held = [name for name in sizes if _WIDTHS.get(name, "generator") in init.states]
        sizes |= inherit(args, {name: init.model["architecture"][name] for name in held})
    for name in _WIDTHS:
        if sizes[name] % 2 and (sizes["brnn"] == "concat" or name == "retriever_width"):
            raise InputError(f"{flag(name)} {sizes[name]} must be even: each direction gets half")
    return sizes


def build_networks(
    args: Any, sizes: dict[str, Any], source: Side, target: Side, init: Checkpoint | None, device: torch.device
) -> Networks:
    """With the weights of `init` for those that it holds."""
    vocab_sizes, shape = (len(source), len(target)), {name: sizes[name] for name in _SHAPE}
    actor: Seq2Seq | Pretrained
    if target.subwords:  # the critic reads the inputs in words, and the outputs in the actor's tokens
        actor = Pretrained(target.subwords, init)
        vocab_sizes = len(source), len(actor.never)
    else:
        actor = Seq2Seq(vocab_sizes, args.dropout, sizes["width"], **shape)
    critic = Seq2Seq(vocab_sizes, args.dropout, sizes["critic_width"], **shape, critic=True)
    for module in [*([] if target.subwords else actor.modules()), *critic.modules()] if args.init_range else []:
        for weight in [] if isinstance(module, nn.LayerNorm) else module.parameters(recurse=False):
            nn.init.uniform_(weight, -args.init_range, args.init_range)
    for path, side, table in ((args.source_vectors, source, "encoder.words"), (args.target_vectors, target, "words")):
        if path:
            ids, vectors = read_word_vectors(Path(path), Vocabulary(side.words), sizes["embed_width"])
            for network in (actor, critic):
                words: Any = network.get_submodule(table)
                words.overwrite(ids, vectors)
    documents = (source, source, target)
    retrievers = (Retriever(len(target), len(side), sizes["retriever_width"], args.dropout) for side in documents)
    networks = Networks(actor, critic, *retrievers)
    for name, network in vars(networks).items():
        if init and (name in init.states or name == "generator"):
            init.restore(**{name: network})
        network.to(device)
    speed_up(args, actor, critic)
    return networks
