"""Show and Tell, and the parts that it shares with the other LSTM captioners."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from common.captions.data import Images
from common.models.generator import Dropout, Generator, Position, Regions, Tensors, TiedWords, once_per_rollout
from common.models.recurrence import Lstm
from common.padding import OneStep, Packing

_IMAGES_AT_ONCE = 256


def pool(sources: list[Regions]) -> Tensor:
    """One vector for each image [B, D]: each source's first region (a class token, say), and its regions' mean."""
    parts = []
    for regions, real in sources:
        mean = (regions * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        parts += [regions[:, 0], mean]
    return torch.cat([layer_norm(part, part.shape[1:]) for part in parts], 1)


def pool_images(images: Images, index: Tensor) -> Tensor:
    """`pool` for many images of a split [N, D]. Their features are read a chunk at a time."""
    pooled = []
    for chunk in index.split(_IMAGES_AT_ONCE):
        features = images.features(chunk)
        pooled.append(pool(features))
    return torch.cat(pooled)


class Summary(nn.Module):
    """An image's pooled features, brought to the model's width."""

    center: Tensor | None  # the mean of the training images' pooled features

    def __init__(self, feature_widths: list[int], width: int, dropout: float, centered: bool = False) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(2 * sum(feature_widths)) if centered else None)
        self.linear = nn.Linear(2 * sum(feature_widths), width)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def forward(self, sources: list[Regions]) -> Tensor:
        pooled = pool(sources)
        if self.center is not None:
            pooled = layer_norm(pooled - self.center, pooled.shape[1:])
        return self.norm(self.linear(self.dropout(pooled)))


class Recurrent(Generator):
    """A cached step and teacher forcing are one computation, `_unroll`, over one position or over all."""

    @abstractmethod
    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor, packing: Packing) -> tuple[Tensor, Tensors]:
        """Previous tokens [N, T] -> packed logits [M, V], and if T is 1 the next state."""

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        return self._unroll(memory, state, previous[:, None], OneStep(previous))

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        state = self.start(memory, previous.shape[1])
        logits, _ = self._unroll(memory, state, previous, packing)
        return logits


class ShowTell(Recurrent):
    """Vinyals et al. (2015), modernised: the image enters the gates of every step, and scales and shifts the output."""

    def __init__(
        self, vocab_size: int, feature_widths: list[int], dropout: float, width: int, center_features: bool = False
    ) -> None:
        super().__init__()
        self.summary = Summary(feature_widths, width, dropout, center_features)
        self.words = TiedWords(vocab_size, width)
        nn.init.zeros_(self.words.bias)  # the image reaches the output directly, so Zipf's law is not needed
        self.from_input = nn.Linear(width, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width, bias=False)
        self.from_image = nn.Linear(width, 6 * width)  # the scale, the shift and the four gates
        self.query = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    @once_per_rollout
    def _lstm(self) -> Lstm:
        """It reads the word and the image. The image's share is halved, to be small at first beside the word's."""
        gates = slice(2 * self.from_image.in_features, None)
        weights = [self.from_input.weight, 0.5 * self.from_image.weight[gates]]
        bias = self.from_input.bias + 0.5 * self.from_image.bias[gates]
        return Lstm(weights, self.from_hidden.weight, bias)

    def encode(self, inputs: list[Regions]) -> Tensors:
        image = self.summary(inputs)
        output_rows = slice(2 * image.shape[1])
        for_output = linear(image, self.from_image.weight[output_rows], self.from_image.bias[output_rows])
        scale, shift = for_output.chunk(2, 1)
        _, from_image = self._lstm().inputs
        return {"image": from_image(image), "scale": scale, "shift": 0.1 * shift}

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {"h": torch.zeros_like(memory["scale"]), "c": torch.zeros_like(memory["scale"])}

    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor, packing: Packing) -> tuple[Tensor, Tensors]:
        memory = {name: packing.repeat(x) for name, x in memory.items()}  # a row for each token
        lstm = self._lstm()
        from_word, _ = lstm.inputs
        words = from_word(self.words.embed(packing.pack(previous)))
        h, c = lstm.scan([words, memory["image"]], state["h"], state["c"], packing.rows)

        output = self.norm((h + memory["shift"]).addcmul(self.query(h), memory["scale"]))
        return self.words.logits(self.dropout(output)), {"h": h, "c": c}
