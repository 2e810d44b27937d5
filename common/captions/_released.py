"""What only copies of the released scripts call."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from common.captions import data, evaluation
from common.captions import predict as prediction
from common.checkpoint import Checkpoint
from common.data.ragged import Ragged
from common.data.text import Vocabulary, choose_splitting
from common.models.generator import Generator
from common.report import Evaluation

_RELEASED_RUN: dict[str, Any] = {}  # a description without "splitting", which stands for the released rules


@dataclass
class Split(data.Images):
    """Its references are one padded tensor."""

    refs: Tensor  # [images, refs, L], on the host
    vocab_size: int
    max_length: int

    @cached_property
    def splitting(self) -> dict[str, Any]:
        return choose_splitting([], _RELEASED_RUN)

    @cached_property
    def _ragged(self) -> data.Split:
        refs = Ragged.from_padded(self.refs)
        return data.Split(
            self.examples,
            self.sources,
            self.places,
            self.device,
            refs,
            self.vocab_size,
            self.max_length,
            self.splitting,
        )

    def batch(self, index: Tensor, upcoming: Tensor | None = None) -> data.Batch:
        """Every batch is padded as far as the whole split."""
        batch = self._ragged.batch(index, upcoming)
        _, rows, length = self.refs.shape
        missing_rows = rows - batch.refs.shape[1]
        refs = pad(batch.refs, (0, length - batch.refs.shape[2], 0, missing_rows))
        targets = pad(batch.targets, (0, min(length, self.max_length) - batch.targets.shape[2], 0, missing_rows))
        return replace(batch, refs=refs.int(), targets=targets)


def _padded(split: data.Split) -> Any:
    refs = split.refs.padded().int()
    padded = Split(split.examples, split.sources, split.places, split.device, refs, split.vocab_size, split.max_length)
    padded.splitting = split.splitting
    return padded


def load_captions(args: data.DataFlags, init: Checkpoint | None, device: torch.device) -> data.CaptionData:
    loaded = data.load_captions(args, init, device, resumed=_RELEASED_RUN)
    return replace(loaded, train=_padded(loaded.train), valid=_padded(loaded.valid), test=_padded(loaded.test))


def evaluate(model: Generator, split: Split, vocabulary: Vocabulary, beam_size: int) -> Evaluation:
    return evaluation.evaluate(model, split._ragged, vocabulary, beam_size)


def predict(args: prediction.PredictFlags, init: Checkpoint | None, device: torch.device, folder: Path) -> None:
    """The flags alone say how to decode, whatever the checkpoint's run did."""
    if init:
        init = replace(init, model=init.model | {"settings": {}})
    prediction.predict(args, init, device, folder)
