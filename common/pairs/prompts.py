"""Prompts for a pretrained generator that learns from a reward alone, with no other network beside it."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from common.checkpoint import Checkpoint
from common.data.splits import Splits, complete_splits, stable_hash
from common.data.subwords import choose_subwords, is_pretrained
from common.errors import InputError
from common.pairs.data import (
    FREE_LENGTH,
    LONGEST_PROMPT,
    PairData,
    Side,
    SideFlags,
    encode_splits,
    without_blank_inputs,
)
from common.pairs.files import read_prompts


class _PromptFlags(SideFlags, Protocol):
    data: str | None
    fields: tuple[str, ...]
    eval_limit: int | None


def load_prompts(
    args: _PromptFlags, init: Checkpoint | None, device: torch.device, toy: Callable[[], Splits]
) -> PairData:
    """`load_pairs` without references or vocabularies of words. Without --data, the examples are the `toy`'s."""
    if args.data:
        found = read_prompts(Path(args.data), args.fields)
    else:
        print("No --data: using a small generated toy task")
        found = toy()
    splits = complete_splits({name: without_blank_inputs(found[name], f"--data ({name})") for name in found})

    subwords = choose_subwords(args, init, fields=("src",), idle=()) if is_pretrained(args, init) else None
    if not subwords:
        raise InputError("this script needs a pretrained generator. Name one with --model, or its run with --init")
    source = Side([], tokenized=False, max_length=LONGEST_PROMPT, subwords=subwords)
    target = Side([], tokenized=False, max_length=FREE_LENGTH, subwords=subwords)
    if init:
        source.max_length = init.model["source"]["max_length"]
        target.max_length = init.model["target"]["max_length"]
    source.max_length = args.max_source_length or source.max_length
    target.max_length = args.max_length or target.max_length

    train, held_out = encode_splits(splits, source, target, device, args.eval_limit, has_refs=False)
    return PairData(train, held_out, source, target, f"{stable_hash(splits):016x}")
