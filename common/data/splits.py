"""Training, validation and test splits, and the order of training batches."""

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
_MOST_HELD_OUT = 5000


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


def complete_splits(splits: Splits, key: str = "id") -> Splits:
    """All three splits. A missing one takes a tenth of the training examples, chosen by a hash of their `key` field."""
    splits = {"train": []} | splits
    missing = [name for name in SPLITS if name not in splits]
    keys = sorted({str(example[key]) for example in splits["train"]}, key=stable_hash)
    size = min(max(2, len(keys) // 10), _MOST_HELD_OUT)
    if 0 < len(keys) <= size * len(missing):
        raise InputError(
            f"--data: the {len(splits['train']):,} training examples have only {len(keys)} different {key}s, too few "
            f"to hold out {' and '.join(missing)}, as examples with the same {key} stay together. "
            f"Add examples with other {key}s, or give the splits yourself"
        )

    for n, name in enumerate(missing):
        held_out = set(keys[n * size : (n + 1) * size])
        splits[name] = [example for example in splits["train"] if str(example[key]) in held_out]
        splits["train"] = [example for example in splits["train"] if str(example[key]) not in held_out]
        print(f"No {name} split: held out {len(splits[name])} training examples, chosen by a hash of their {key}s")

    for name in SPLITS:
        if not splits[name]:
            raise InputError(f"--data: the {name} split has no usable examples. Add some")
    return {name: splits[name] for name in SPLITS}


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
        self.per_epoch = math.ceil(examples / (batch_size * ranks.count()))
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
