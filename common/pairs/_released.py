"""What only copies of the released a2c_seq2seq.py call."""

from dataclasses import replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.pairs import data


class _Flags(data.DataFlags, Protocol):
    reward: Literal["bleu", "retrieval"]


def _padded(split: data.Split) -> data.Split:
    """Those copies index a split's references as one tensor."""
    tables: dict[str, Any] = {"refs": split.refs.padded(), "targets": split.targets.padded()}
    if split.subwords:
        prompts, labels = split.subwords
        tables["subwords"] = (prompts, labels.padded())
    return replace(split, **tables)


def load_pairs(args: _Flags, init: Checkpoint | None, device: torch.device) -> data.PairData:
    longest_output = 20 if args.reward == "retrieval" else 50
    pairs = data.load_pairs(args, init, device, longest_output, rules=1)  # so that their stopped runs resume
    held_out = {name: _padded(split) for name, split in pairs.held_out.items()}
    return replace(pairs, train=_padded(pairs.train), held_out=held_out)


def encode_side(side: data.Side, groups: list[list[str]], name: str, limit: int = 0) -> Tensor:
    return data.encode_texts(side, groups, name, limit).padded()
