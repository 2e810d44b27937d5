"""The transformer captioner, and the meshed-memory transformer (Cornia et al., 2020) that extends it."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from common.models.generator import Dropout, Generator, Position, Regions, Tensors, TiedWords, region_projection
from common.padding import OneStep, Packing


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int, real: Tensor | None = None, causal: bool = False) -> Tensor:
    """Queries [N, T, D] over keys and values [N, S, D], of which `real` [N, S] count -> [N, T, D]."""
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    mask = None if real is None else real[:, None, None]
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal).transpose(1, 2).flatten(2)


def _sinusoids(positions: Tensor, width: int) -> Tensor:
    angles = positions[:, None] * 1e4 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]


class _Residual(nn.Module):
    """The end of every block: project the update, drop out, add and normalise."""

    def __init__(self, inner: int, width: int, dropout: float) -> None:
        super().__init__()
        self.linear, self.dropout, self.norm = nn.Linear(inner, width), Dropout(dropout), nn.LayerNorm(width)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        return self.norm(x + self.dropout(self.linear(update)))


class _Layer(nn.Module):
    """The weights of self-attention and of the feed-forward block."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.after_self = nn.Linear(width, 3 * width), _Residual(width, width, dropout)
        self.expand, self.after_expand = nn.Linear(width, 4 * width), _Residual(4 * width, width, dropout)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.after_expand(x, self.expand(x).relu())


class _EncoderLayer(_Layer):
    def __init__(self, width: int, heads: int, dropout: float, slots: int) -> None:
        super().__init__(width, heads, dropout)
        self.slots = nn.Parameter(torch.randn(2, slots, width) * 0.1) if slots else None  # learned keys and values
        for weight in [*self.after_self.linear.parameters(), *self.after_expand.linear.parameters()]:
            nn.init.zeros_(weight)  # the layer starts as the identity, so the decoder sees the image from the start

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.slots is not None:
            slot_k, slot_v = self.slots[:, None].expand(-1, len(x), -1, -1)
            k, v = torch.cat([k, slot_k], 1), torch.cat([v, slot_v], 1)
            real = pad(real, (0, slot_k.shape[1]), value=True)
        return self.feed_forward(self.after_self(x, _attend(q, k, v, self.heads, real)))


class _DecoderLayer(_Layer):
    def __init__(self, width: int, heads: int, dropout: float, gates: int) -> None:
        super().__init__(width, heads, dropout)
        self.cross_q, self.cross_kv = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.after_cross = _Residual(width, width, dropout)
        self.gates = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(gates))

    def forward(
        self, x: Tensor, packing: Packing, image: Tensor, real: Tensor, cache: Tensor | None, position: Position
    ) -> Tensor:
        """x [M, D] is packed. image [N, levels, R, 2D] and cache [N, max_length, 2D] hold keys, then values."""
        q, kv = packing.unpack(self.qkv(x)).tensor_split([x.shape[1]], -1)
        filled = None
        if cache is not None and isinstance(position, Tensor):  # the whole cache, whatever the step
            filled = (torch.arange(cache.shape[1], device=x.device) <= position)[None]
            kv = cache.index_copy_(1, position[None], kv.to(cache.dtype))
        elif cache is not None:
            cache[:, position] = kv[:, 0]
            kv = cache[:, : position + 1]
        k, v = kv.chunk(2, -1)
        x = self.after_self(x, packing.pack(_attend(q, k, v, self.heads, filled, causal=cache is None)))
        q = packing.unpack(self.cross_q(x))
        levels = [level.chunk(2, -1) for level in image.unbind(1)]
        reads = [self.after_cross(x, packing.pack(_attend(q, k, v, self.heads, real))) for k, v in levels]
        if not self.gates:
            return self.feed_forward(reads[0])
        gated = [gate(torch.cat([x, read], 1)).sigmoid() * read for gate, read in zip(self.gates, reads, strict=True)]
        return self.feed_forward(torch.stack(gated).sum(0) / len(gated) ** 0.5)


class Transformer(Generator):
    """An encoder over the regions of all sources, and a decoder that attends to its last layer."""

    def __init__(
        self, vocab_size: int, feature_widths: list[int], dropout: float, width: int, layers: int, heads: int
    ) -> None:
        super().__init__()
        self.width, self.levels = width, 1  # the decoder reads the last `levels` layers of the encoder
        self.projections = nn.ModuleList(region_projection(d, width, dropout) for d in feature_widths)
        self.encoder = nn.ModuleList(_EncoderLayer(width, heads, dropout, slots=0) for _ in range(layers))
        self.decoder = nn.ModuleList(_DecoderLayer(width, heads, dropout, gates=0) for _ in range(layers))
        self.words, self.dropout = TiedWords(vocab_size, width), Dropout(dropout)

    def encode(self, inputs: list[Regions]) -> Tensors:
        x = torch.cat([project(x) for project, (x, _) in zip(self.projections, inputs, strict=True)], 1)
        real, outputs = torch.cat([real for _, real in inputs], 1), []
        for layer in self.encoder:
            x = layer(x, real)
            outputs.append(x)
        levels = torch.stack(outputs[-self.levels :], 1)  # [B, levels, R, D]
        keys = {f"image{i}": layer.get_submodule("cross_kv")(levels) for i, layer in enumerate(self.decoder)}
        return {"real": real, **keys}

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        shape = (len(memory["real"]), max_length, 2 * self.width)
        return {f"cache{i}": memory["image0"].new_zeros(shape) for i in range(len(self.decoder))}

    def _decode(
        self, memory: Tensors, state: Tensors, previous: Tensor, packing: Packing, position: Position
    ) -> Tensor:
        positions = position + torch.arange(previous.shape[1], device=previous.device)
        x = self.dropout(packing.pack(self.words.embed(previous) + _sinusoids(positions, self.width)))
        for i, layer in enumerate(self.decoder):
            x = layer(x, packing, memory[f"image{i}"], memory["real"], state.get(f"cache{i}"), position)
        return self.words.logits(x)

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        if isinstance(position, Tensor):  # a CUDA graph must not write to its inputs
            state = {name: cache.clone() for name, cache in state.items()}
        return self._decode(memory, state, previous[:, None], OneStep(previous), position), state

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        return self._decode(memory, {}, previous, packing, 0)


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
