"""Training, validation and test splits, and the order of training batches."""

import hashlib
import math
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
SPLIT_NAMES = {"train": "train", "restval": "train", "test": "test"} | dict.fromkeys(
    ("valid", "val", "dev", "validation"), "valid"
)
_MOST_HELD_OUT = 5000


def stable_hash(*parts: object) -> int:
    """63 bits that are the same in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big") >> 1


def by_split_field(examples: list[Example], path: Path) -> Splits:
    """Sort examples by their `split` field. Where none has one, all are training data."""
    if not any("split" in example for example in examples):
        return {"train": examples}
    splits: Splits = {}
    for example in examples:
        name = SPLIT_NAMES.get(str(example.get("split")).strip().lower())
        if name is None:
            raise InputError(
                f"{path}: {example['id']} has the split {example.get('split')!r}. Use train, valid or test"
            )
        splits.setdefault(name, []).append(example)
    return splits


def complete_splits(splits: Splits, key: str = "id") -> Splits:
    """All three splits. A missing one takes a tenth of the training examples, chosen by a hash of their `key` field."""
    splits = {"train": []} | splits
    ranked = sorted({str(example[key]) for example in splits["train"]}, key=stable_hash)
    size = min(max(2, len(ranked) // 10), _MOST_HELD_OUT)
    for name in SPLITS:
        if name not in splits:
            held_out, ranked = set(ranked[:size]), ranked[size:]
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
    return order if keys is None else order[keys[order].argsort(stable=True)]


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
        size, larger = divmod(self._examples, self.per_epoch)  # even sizes: no tiny last batch takes a full step
        first, size = batch * size + min(batch, larger), size + (batch < larger)
        share = math.ceil(size / ranks.count())
        places = first + (ranks.rank() * share + torch.arange(share)) % size
        return _epoch_order(self._examples, stable_hash(*self._key, epoch), keys)[places]
