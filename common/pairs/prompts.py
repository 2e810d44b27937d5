"""Prompts for a pretrained generator that learns from a reward alone, with no other network beside it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from common.checkpoint import Checkpoint
from common.data.splits import Splits, stable_hash
from common.data.subwords import choose_subwords
from common.errors import InputError
from common.pairs.data import PairData, SideFlags, encode_splits, new_sides
from common.pairs.files import PromptReader
from common.pairs.splits import split_examples


class _PromptFlags(SideFlags, Protocol):
    data: str | None
    fields: tuple[str, ...]
    eval_limit: int | None


def load_prompts(
    args: _PromptFlags,
    init: Checkpoint | None,
    device: torch.device,
    toy: Callable[[], Splits],
    resumed: dict[str, Any] | None = None,
) -> PairData:
    """`load_pairs` without references or vocabularies of words. Without --data, the examples are the `toy`'s."""
    reader = PromptReader(args.fields)
    if args.data:
        rows = reader.read_splits(Path(args.data))
    else:
        print("No --data: using a small generated toy task")
        rows = toy()
    examples = split_examples(rows, reader, init.model if init else None, resumed)

    if init and "pretrained" not in init.model:
        raise InputError(f"--init {init.path}: this script needs a pretrained generator, and that holds a small one")
    subwords = choose_subwords(args, init, fields=("src",))
    if not subwords:
        raise InputError("this script needs a pretrained generator. Name one with --model, or its run with --init")
    source, target = new_sides(args, subwords, references=[])
    source.rules = target.rules = 1  # no text is split into words here, and stored runs have this value
    if init:
        source.max_length = args.max_source_length or init.model["source"]["max_length"]
        target.max_length = args.max_length or init.model["target"]["max_length"]

    train, held_out = encode_splits(examples.splits, source, target, device, args.eval_limit, has_refs=False)
    return PairData(train, held_out, source, target, f"{stable_hash(examples.splits):016x}", examples)
