"""Splits and their batches, and which examples each update takes."""

import copy
import gc
import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from common import ranks
from common.padding import PAD, Groups, chunks

Example = dict[str, Any]
Tensors = dict[str, Tensor]  # batch first, so that rows can be repeated and reordered
Columns = dict[str, list[Any]]  # for each name, a value for each example


def stable_hash(*parts: object) -> int:
    """63 bits that are the same in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big") >> 1


@contextmanager
def gc_paused() -> Iterator[None]:
    """For loaders. They make millions of lists that all stay, and the garbage collector would scan them many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def row_of(columns: Columns, number: int) -> dict[str, Any]:
    """One example's values, but for those that are NaN."""
    row = {name: values[number] for name, values in columns.items()}
    return {name: value for name, value in row.items() if value == value}


def _take(value: Any, rows: slice) -> Any:
    if isinstance(value, tuple):
        return tuple(_take(part, rows) for part in value)
    return value[rows] if isinstance(value, Tensor | list) else value


@dataclass
class Batch:
    """Its tensors are on the device, and padded only to its own longest text. Each task adds fields."""

    examples: list[Example]
    inputs: Any  # what the generator's `encode` reads
    targets: Tensor  # [B, refs, T]: what the generator imitates, in its own tokens

    def __len__(self) -> int:
        return len(self.examples)

    def split(self, size: int | None) -> list[Self]:
        """Micro-batches of at most `size` examples, or the whole batch if that is None."""
        size = size or len(self)
        parts = []
        for start in range(0, len(self), size):
            part = copy.copy(self)
            for name, value in vars(self).items():
                setattr(part, name, _take(value, slice(start, start + size)))
            parts.append(part)
        return parts

    def texts(self, tokens: Tensor) -> list[str]:
        """The generator's tokens [B, K, T] as B * K texts."""
        raise NotImplementedError

    def model_ids(self, tokens: Tensor) -> list[list[int]]:
        """The same as ids of the generator's own tokeniser."""
        return [[i for i in row if i != PAD] for row in tokens.flatten(0, 1).tolist()]

    def input_text(self, example: Example) -> Any:
        """What a person is shown of an example's input."""
        raise NotImplementedError


class Split:
    """Examples, with their ids on the host and without padding."""

    examples: list[Example]
    refs: Groups

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, index: list[int]) -> Any:
        raise NotImplementedError

    def enough_epochs(self, epochs: float, updates: int, batch_size: int) -> float:
        """A phase's default length: `epochs`, or on small data as many as make `updates`."""
        return max(epochs, updates / updates_per_epoch(len(self), batch_size))

    def map_batches(self, function: Callable[[Any], dict[str, Any]], size: int, label: str) -> Columns:
        """Join what `function` gives for batches of up to `size` examples: named lists or tensors, with a row for each.

        The ranks share the work, and its progress is shown under the `label`.
        """

        def on_host(index: list[int]) -> Columns:
            columns = function(self.batch(index))
            return {name: x.tolist() if isinstance(x, Tensor) else x for name, x in columns.items()}

        per_rank = math.ceil(len(self) / ranks.count())
        parts = ranks.distributed_map(on_host, chunks(self.refs, min(size, per_rank)), label)
        return {name: [value for part in parts for value in part[name]] for name in parts[0]}


def updates_per_epoch(examples: int, batch_size: int) -> int:
    return math.ceil(examples / (batch_size * ranks.count()))


@lru_cache(maxsize=2)  # this epoch, and the next for reading ahead
def _epoch_order(examples: int, seed: int, keys: Tensor | None) -> Tensor:
    order = torch.randperm(examples, generator=torch.Generator().manual_seed(seed))
    if keys is None:
        return order
    return order[keys[order].argsort(stable=True)]


@dataclass
class Step:
    """One update of a phase. Its examples are a function of (seed, phase, number, rank), so no state is saved."""

    number: int  # from 0
    total: int
    per_epoch: int
    examples: int
    seed: tuple[int, str]
    validation_due: bool

    @property
    def progress(self) -> float:
        """The share of the phase that is done, from 0 to 1."""
        return self.number / self.total

    @property
    def warm_up_and_decay(self) -> float:
        """The usual factor of a learning rate: up to 1 in the first twentieth of the phase, and then down to 0."""
        return min((self.number + 1) / (0.05 * self.total), 1 - self.progress)

    def index(self, ahead: int = 0, sort_keys: Tensor | None = None) -> list[int]:
        """This rank's examples in this update, or in one `ahead`. With `sort_keys`, an epoch goes from the lowest."""
        epoch, batch = divmod(self.number + ahead, self.per_epoch)
        order = _epoch_order(self.examples, stable_hash(*self.seed, epoch), sort_keys)

        # Sizes differ by at most one, so that no tiny last batch takes a full step.
        # All ranks take equally many examples. To that end, a few may come twice.
        joined = order.tensor_split(self.per_epoch)[batch]
        share = math.ceil(len(joined) / ranks.count())
        places = ranks.rank() * share + torch.arange(share)
        return joined[places % len(joined)].tolist()


@dataclass
class Phase:
    """A stretch of training on so many examples. It lasts so many `epochs`, or else exactly so many `updates`."""

    name: str  # labels its rows in the log, and seeds its updates
    examples: int
    batch_size: int  # on each rank
    epochs: float = 0.0
    updates: int | None = None
    eval_every: int | None = None  # updates between validations. The last update always has one

    @property
    def per_epoch(self) -> int:
        return updates_per_epoch(self.examples, self.batch_size)

    @property
    def total(self) -> int:
        """The number of updates."""
        if self.updates is not None:
            return self.updates
        return max(round(self.epochs * self.per_epoch), 1) if self.epochs else 0

    @property
    def log_every(self) -> int:
        return min(max(self.total // 30, 1), 10)

    def step(self, number: int, seed: int) -> Step:
        # On small data an epoch is a few updates, and a long phase would do little but validate.
        eval_every = self.eval_every or max(self.per_epoch, min(25, self.total // 20))
        validation_due = number + 1 == self.total or (number + 1) % eval_every == 0
        return Step(number, self.total, self.per_epoch, self.examples, (seed, self.name), validation_due)
