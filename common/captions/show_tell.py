"""Show and Tell, and the parts that it shares with the other LSTM captioners."""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from common.captions.data import Images
from common.models.generator import Generator, Regions, Tensors, TiedWords
from common.models.recurrence import lstm, lstm_cell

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
        self.dropout = nn.Dropout(dropout)

    def forward(self, sources: list[Regions]) -> Tensor:
        pooled = pool(sources)
        if self.center is not None:
            pooled = layer_norm(pooled - self.center, pooled.shape[1:])
        return self.norm(self.linear(self.dropout(pooled)))


class ShowTell(Generator):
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
        self.dropout = nn.Dropout(dropout)

    def encode(self, inputs: list[Regions]) -> Tensors:
        """The image's share of the gates is halved, to be small at first beside the word's."""
        image = self.summary(inputs)
        width = image.shape[1]
        scale, shift, gates = self.from_image(image).split([width, width, 4 * width], 1)
        return {"image": image, "gates": 0.5 * gates, "scale": scale, "shift": 0.1 * shift}

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {"h": torch.zeros_like(memory["scale"]), "c": torch.zeros_like(memory["scale"])}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        gates = self.from_input(self.words.embed(previous)) + memory["gates"] + self.from_hidden(state["h"])
        h, c = lstm_cell(gates, state["c"])
        logits = self.to_logits({"h": h, "scale": memory["scale"], "shift": memory["shift"]})
        return logits, {"h": h, "c": c}

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        """torch's LSTM takes no gates from outside, so it reads the image beside each word."""
        words = self.words.embed(previous)
        at_each_step = {name: memory[name][:, None].expand_as(words) for name in ("image", "scale", "shift")}
        x = torch.cat([words, at_each_step.pop("image")], 2)

        gates = slice(2 * self.from_image.in_features, None)
        from_input = torch.cat([self.from_input.weight, 0.5 * self.from_image.weight[gates]], 1)
        bias = self.from_input.bias + 0.5 * self.from_image.bias[gates]
        h, _ = lstm(x, from_input, self.from_hidden.weight, bias, **self.start(memory, 0))
        return {"h": h, **at_each_step}

    def to_logits(self, outputs: Tensors) -> Tensor:
        h = outputs["h"]
        output = self.norm(h + outputs["shift"] + self.query(h) * outputs["scale"])
        return self.words.logits(self.dropout(output))
