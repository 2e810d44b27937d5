"""The transformer captioner, and the meshed-memory transformer (Cornia et al., 2020) that extends it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from common.models.generator import Generator, Regions, Tensors, TiedWords, region_projection


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """[N, T, D] -> [N, heads, T, D / heads]"""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int, real: Tensor | None = None, causal: bool = False) -> Tensor:
    """Queries [N, T, D] over keys and values [N, S, D], of which `real` [N, S] count -> [N, T, D]."""
    q, k, v = (_split_heads(x, heads) for x in (q, k, v))
    mask = None if real is None else real[:, None, None]
    read = scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    return read.transpose(1, 2).flatten(2)


def _sinusoids(positions: Tensor, width: int) -> Tensor:
    exponents = torch.arange(0, width, 2, device=positions.device) / width
    angles = positions[:, None] * 1e4**-exponents
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]


class _Residual(nn.Module):
    """The end of every block: project the update, drop out, add and normalise."""

    def __init__(self, inner: int, width: int, dropout: float) -> None:
        super().__init__()
        self.linear = nn.Linear(inner, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        return self.norm(x + self.dropout(self.linear(update)))


class _Layer(nn.Module):
    """The weights of self-attention and of the feed-forward block."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.after_self = _Residual(width, width, dropout)
        self.expand = nn.Linear(width, 4 * width)
        self.after_expand = _Residual(4 * width, width, dropout)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.after_expand(x, self.expand(x).relu())


class _EncoderLayer(_Layer):
    def __init__(self, width: int, heads: int, dropout: float, slots: int) -> None:
        super().__init__(width, heads, dropout)
        self.slots = nn.Parameter(torch.randn(2, slots, width) * 0.1) if slots else None  # learned keys and values

        # The layer starts as the identity, so that the decoder sees the image from the first update.
        for block in (self.after_self, self.after_expand):
            nn.init.zeros_(block.linear.weight)
            nn.init.zeros_(block.linear.bias)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.slots is not None:
            slot_k, slot_v = self.slots[:, None].expand(-1, len(x), -1, -1)
            k = torch.cat([k, slot_k], 1)
            v = torch.cat([v, slot_v], 1)
            real = pad(real, (0, slot_k.shape[1]), value=True)
        x = self.after_self(x, _attend(q, k, v, self.heads, real))
        return self.feed_forward(x)


class _DecoderLayer(_Layer):
    def __init__(self, width: int, heads: int, dropout: float, gates: int) -> None:
        super().__init__(width, heads, dropout)
        self.cross_q = nn.Linear(width, width)
        self.cross_kv = nn.Linear(width, 2 * width)
        self.after_cross = _Residual(width, width, dropout)
        self.gates = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(gates))

    def _read_words(self, x: Tensor, cache: Tensor | None, position: int) -> Tensor:
        q, kv = self.qkv(x).tensor_split([x.shape[2]], -1)
        if cache is not None:
            cache[:, position] = kv[:, 0]
            kv = cache[:, : position + 1]

        k, v = kv.chunk(2, -1)
        read = _attend(q, k, v, self.heads, causal=cache is None)
        return self.after_self(x, read)

    def _read_image(self, x: Tensor, image: Tensor, real: Tensor) -> Tensor:
        q = self.cross_q(x)
        levels = [level.chunk(2, -1) for level in image.unbind(1)]
        reads = []
        for k, v in levels:
            read = _attend(q, k, v, self.heads, real)
            reads.append(self.after_cross(x, read))
        if not self.gates:
            return reads[0]

        # Meshed: a gate weighs what was read from each of the encoder's layers.
        gated = []
        for gate, read in zip(self.gates, reads, strict=True):
            weight = gate(torch.cat([x, read], 2)).sigmoid()
            gated.append(weight * read)
        return torch.stack(gated).sum(0) / len(gated) ** 0.5

    def forward(self, x: Tensor, image: Tensor, real: Tensor, cache: Tensor | None, position: int) -> Tensor:
        """x [N, T, D]. image [N, levels, R, 2D] and cache [N, max_length, 2D] hold keys, then values."""
        x = self._read_words(x, cache, position)
        x = self._read_image(x, image, real)
        return self.feed_forward(x)


class Transformer(Generator):
    """An encoder over the regions of all sources, and a decoder that attends to its last layer."""

    def __init__(
        self, vocab_size: int, feature_widths: list[int], dropout: float, width: int, layers: int, heads: int
    ) -> None:
        super().__init__()
        self.width = width
        self.levels = 1  # the decoder reads the last `levels` layers of the encoder
        self.projections = nn.ModuleList(region_projection(d, width, dropout) for d in feature_widths)
        self.encoder = nn.ModuleList(_EncoderLayer(width, heads, dropout, slots=0) for _ in range(layers))
        self.decoder = nn.ModuleList(_DecoderLayer(width, heads, dropout, gates=0) for _ in range(layers))
        self.words = TiedWords(vocab_size, width)
        self.dropout = nn.Dropout(dropout)

    def encode(self, inputs: list[Regions]) -> Tensors:
        features, masks = zip(*inputs, strict=True)
        projected = [projection(x) for projection, x in zip(self.projections, features, strict=True)]
        x = self.bucketed(torch.cat(projected, 1))
        real = self.bucketed(torch.cat(masks, 1))

        outputs = []
        for layer in self.encoder:
            x = layer(x, real)
            outputs.append(x)
        levels = torch.stack(outputs[-self.levels :], 1)  # [B, levels, R, D]

        # Each decoder layer's keys and values of the image.
        memory = {"real": real}
        for i, layer in enumerate(self.decoder):
            memory[f"image{i}"] = layer.get_submodule("cross_kv")(levels)
        return memory

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        shape = (len(memory["real"]), max_length, 2 * self.width)
        return {f"cache{i}": memory["image0"].new_zeros(shape) for i in range(len(self.decoder))}

    def _decode(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> Tensor:
        """Previous tokens [N, T], the first of them at `position` -> the last layer's states [N, T, D]."""
        positions = torch.arange(position, position + previous.shape[1], device=previous.device)
        x = self.dropout(self.words.embed(previous) + _sinusoids(positions, self.width))
        for i, layer in enumerate(self.decoder):
            x = layer(x, memory[f"image{i}"], memory["real"], state.get(f"cache{i}"), position)
        return x

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        x = self._decode(memory, state, previous[:, None], position)
        return self.to_logits({"x": x[:, 0]}), state

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        return {"x": self._decode(memory, {}, previous, 0)}

    def to_logits(self, outputs: Tensors) -> Tensor:
        return self.words.logits(outputs["x"])


class Meshed(Transformer):
    """Encoder attention also sees learned memory slots, and the decoder reads every encoder layer through gates."""

    def __init__(
        self,
        vocab_size: int,
        feature_widths: list[int],
        dropout: float,
        width: int,
        layers: int,
        heads: int,
        memory_slots: int,
    ) -> None:
        super().__init__(vocab_size, feature_widths, dropout, width, 0, heads)
        self.levels = layers
        self.encoder.extend(_EncoderLayer(width, heads, dropout, memory_slots) for _ in range(layers))
        self.decoder.extend(_DecoderLayer(width, heads, dropout, gates=layers) for _ in range(layers))
