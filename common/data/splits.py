"""The names of the splits, the defaults that follow the size of the training split, and the order of its batches."""

import hashlib
import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.errors import InputError

Example = dict[str, Any]
Splits = dict[str, list[Example]]
SPLITS = ("train", "valid", "test")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "restval": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
    "testing": "test",
}
_TEXTS_PER_COUNT = 2000


def stable_hash(*parts: object) -> int:
    """63 bits that are the same in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big") >> 1


def split_named(mark: object) -> str | None:
    return SPLIT_NAMES.get(str(mark).strip().lower())


def split_in_name(name: str) -> str | None:
    """The split of a name like dev-v1.1.json. None if it names no split, or several."""
    splits = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES}
    if len(splits) == 1:
        return splits.pop()
    return None


def by_split_field(examples: list[Example], path: Path) -> Splits:
    """Sort examples by their `split` field. Where none has one, all are training data."""
    if not any("split" in example for example in examples):
        return {"train": examples}
    splits: Splits = {}
    for example in examples:
        mark = example.get("split")
        name = split_named(mark)
        if name is None:
            raise InputError(f"{path}: {example['id']} has the split {mark!r}. Use train, valid or test")
        splits.setdefault(name, []).append(example)
    return splits


def min_count_for(texts: int, most: int) -> int:
    """The default of --min-count. Among few texts, most words are rare."""
    return min(1 + texts // _TEXTS_PER_COUNT, most)


def _updates_per_epoch(examples: int, batch_size: int) -> int:
    return math.ceil(examples / (batch_size * ranks.count()))


def enough_epochs(epochs: float, updates: int, examples: int, batch_size: int) -> float:
    """A phase's default length: `epochs`, or on small data as many as make `updates`."""
    return max(epochs, updates / _updates_per_epoch(examples, batch_size))


@lru_cache(maxsize=2)  # this epoch, and the next for prefetching
def _epoch_order(examples: int, seed: int, keys: Tensor | None) -> Tensor:
    order = torch.randperm(examples, generator=torch.Generator().manual_seed(seed))
    if keys is None:
        return order
    return order[keys[order].argsort(stable=True)]


class Batches:
    """This rank's examples in each update: a function of (seed, phase, step, rank), so there is no state to save.

    Every rank takes up to `batch_size`, and all take equally many. To that end, a few examples may come twice.
    The phase lasts `epochs`, or exactly `updates` if that is given.
    """

    def __init__(
        self, examples: int, batch_size: int, epochs: float, seed: int, phase: str, updates: int | None = None
    ) -> None:
        self._examples = examples
        self._key = (seed, phase)
        self.per_epoch = _updates_per_epoch(examples, batch_size)
        if updates is not None:
            self.updates = updates
        elif epochs > 0:
            self.updates = max(round(epochs * self.per_epoch), 1)
        else:
            self.updates = 0

    def __getitem__(self, step: int) -> Tensor:
        return self.sorted_by(None, step)

    def sorted_by(self, keys: Tensor | None, step: int) -> Tensor:
        """The step's examples if its epoch goes from the lowest key to the highest. Ties stay shuffled."""
        epoch, batch = divmod(step, self.per_epoch)
        order = _epoch_order(self._examples, stable_hash(*self._key, epoch), keys)

        # Sizes differ by at most one, so that no tiny last batch takes a full step.
        size, larger_batches = divmod(self._examples, self.per_epoch)
        first = batch * size + min(batch, larger_batches)
        if batch < larger_batches:
            size += 1

        share = math.ceil(size / ranks.count())
        places = (ranks.rank() * share + torch.arange(share)) % size
        return order[first + places]
