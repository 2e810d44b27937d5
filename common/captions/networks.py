"""The five captioners. Each takes (vocab_size, feature_widths, dropout), and then its own sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, scaled_dot_product_attention

from common.data.batches import Tensors
from common.models.generator import Generator
from common.models.layers import lstm, lstm_cell
from common.padding import END, FIRST_WORD

Regions = tuple[Tensor, Tensor]  # a source's vectors [B, R, D], and which of them are real [B, R]


class TiedWords(nn.Module):
    """One table of word vectors, for reading tokens and for predicting them."""

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        vectors = torch.randn(vocab_size, width)
        self.weight = nn.Parameter(vectors * 0.5 * width**-0.5)

        # Ids go by frequency, so the bias starts at Zipf's law. Otherwise the layers learn that and ignore the input.
        ranks = torch.arange(vocab_size) - END
        zipf = -1.2 * ranks.clamp(min=1).log()
        self.bias = nn.Parameter(torch.where(ranks < 0, -10, zipf))

    def embed(self, tokens: Tensor) -> Tensor:
        return nn.functional.embedding(tokens, self.weight) * self.weight.shape[1] ** 0.5

    def logits(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden, self.weight, self.bias)


def region_projection(feature_width: int, width: int, dropout: float) -> nn.Module:
    """Brings a source's regions, whatever their scale, to the model's width."""
    return nn.Sequential(
        nn.LayerNorm(feature_width, elementwise_affine=False),
        nn.Linear(feature_width, width),
        nn.ReLU(),
        nn.LayerNorm(width),
        nn.Dropout(dropout),
    )


def pool(sources: Sequence[Regions]) -> Tensor:
    """One vector for each image [B, D]: each source's first region (a class token, say), and its regions' mean."""
    parts = []
    for regions, real in sources:
        total = (regions * real[..., None]).sum(1)
        mean = total / real.sum(1, keepdim=True)
        parts += [regions[:, 0], mean]
    return torch.cat([layer_norm(part, part.shape[1:]) for part in parts], 1)


class Summary(nn.Module):
    """An image's pooled features, brought to the model's width."""

    center: Tensor | None  # the mean of the training images' pooled features

    def __init__(self, feature_widths: list[int], width: int, dropout: float, centered: bool = False) -> None:
        super().__init__()
        pooled_width = 2 * sum(feature_widths)
        self.register_buffer("center", torch.zeros(pooled_width) if centered else None)
        self.linear = nn.Linear(pooled_width, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, sources: Sequence[Regions]) -> Tensor:
        pooled = pool(sources)
        if self.center is not None:
            pooled = layer_norm(pooled - self.center, pooled.shape[1:])
        return self.norm(self.linear(self.dropout(pooled)))


# Show and Tell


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

    def center_on(self, mean_features: Tensor) -> None:
        """With `center_features`, this mean is subtracted from every image's pooled features."""
        self.summary.get_buffer("center").copy_(mean_features)

    def encode(self, inputs: Sequence[Regions]) -> Tensors:
        """The image's share of the gates is halved, to be small at first beside the word's."""
        image = self.summary(inputs)
        width = image.shape[1]
        scale, shift, gates = self.from_image(image).split([width, width, 4 * width], 1)
        return {"image": image, "gates": 0.5 * gates, "scale": scale, "shift": 0.1 * shift}

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        zeros = torch.zeros_like(memory["scale"])
        return {"h": zeros, "c": zeros}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        words = self.words.embed(previous)
        gates = self.from_input(words) + memory["gates"] + self.from_hidden(state["h"])
        h, c = lstm_cell(gates, state["c"])
        state = {"h": h, "c": c}
        return self.to_logits(memory | state), state

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        """torch's LSTM takes no gates from outside, so it reads the image beside each word."""
        words = self.words.embed(previous)
        image, scale, shift = (memory[name][:, None].expand_as(words) for name in ("image", "scale", "shift"))
        x = torch.cat([words, image], 2)

        gates = slice(2 * self.from_image.in_features, None)
        from_input = torch.cat([self.from_input.weight, 0.5 * self.from_image.weight[gates]], 1)
        bias = self.from_input.bias + 0.5 * self.from_image.bias[gates]
        h, _ = lstm(x, from_input, self.from_hidden.weight, bias, **self.start(memory, 0))
        return {"h": h, "scale": scale, "shift": shift}

    def to_logits(self, outputs: Tensors) -> Tensor:
        h = outputs["h"]
        output = self.norm(h + outputs["shift"] + self.query(h) * outputs["scale"])
        return self.words.logits(self.dropout(output))


# The review network (Yang et al., 2016), and the recurrent fusion network (Jiang et al., 2018) that extends it


class _Attention(nn.Module):
    """Additive attention. A caller with many queries computes the keys once."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = max(1, width // 4)
        self.key = nn.Linear(width, inner)
        self.query = nn.Linear(width, inner, bias=False)
        self.score = nn.Linear(inner, 1, bias=False)

    def forward(self, h: Tensor, values: Tensor, real: Tensor | None = None, keys: Tensor | None = None) -> Tensor:
        """The state h [N, D] reads values [N, R, D], of which `real` [N, R] count -> [N, D]."""
        if keys is None:
            keys = self.key(values)
        query = self.query(h)[:, None]
        scores = self.score((keys + query).tanh())  # [N, R, 1]
        if real is not None:
            scores = scores.masked_fill(~real[..., None], -torch.inf)
        return (scores.softmax(1) * values).sum(1)


class _ReviewCell(nn.Module):
    """One step, with weights of its own: an LSTM cell that reads `context` and attends to each source."""

    def __init__(self, width: int, context_width: int, sources: int) -> None:
        super().__init__()
        self.attentions = nn.ModuleList(_Attention(width) for _ in range(sources))
        self.gates = nn.Linear(context_width + sources * width, 4 * width)

    def forward(self, context: Tensor, h: Tensor, c: Tensor, sources: Sequence[Any]) -> tuple[Tensor, Tensor]:
        reads = [attention(h, *source) for attention, source in zip(self.attentions, sources, strict=True)]
        gates = self.gates(torch.cat([context, *reads], 1))
        return lstm_cell(gates, c)


class ReviewNet(Generator):
    """Review steps turn the regions into thought vectors, and the decoder attends only to those.

    The memory's `top_words` [B, heads, C] scores the C most frequent words, for the scripts' auxiliary loss.
    """

    def __init__(
        self, vocab_size: int, feature_widths: list[int], dropout: float, width: int, review_steps: int, top_words: int
    ) -> None:
        super().__init__()
        self.summaries = nn.ModuleList(Summary([d], width, dropout) for d in feature_widths)
        self.projections = nn.ModuleList(region_projection(d, width, dropout) for d in feature_widths)
        self.review = nn.ModuleList(_ReviewCell(width, width, len(feature_widths)) for _ in range(review_steps))
        self.top_words = nn.Linear(width, min(top_words, vocab_size - FIRST_WORD))
        self.words = TiedWords(vocab_size, width)
        self.attention = _Attention(width)
        self.from_input = nn.Linear(width, 4 * width)
        self.from_hidden = nn.Linear(2 * width, 4 * width, bias=False)  # reads the state, and what it attended to
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def _read(self, inputs: Sequence[Regions]) -> tuple[list[Tensor], list[Regions]]:
        """Each source's summary and regions, at the model's width."""
        summaries = [summary([source]) for summary, source in zip(self.summaries, inputs, strict=True)]
        sources = []
        for projection, (regions, real) in zip(self.projections, inputs, strict=True):
            sources.append((projection(regions), real))
        return summaries, sources

    def _review(self, hs: list[Tensor], cs: list[Tensor], sources: Sequence[Any], top_words: list[Tensor]) -> Tensors:
        """The memory, from each source's state and regions. `top_words` are the scores of any earlier heads."""
        h = torch.stack(hs).mean(0)
        c = torch.stack(cs).mean(0)
        steps = []
        for cell in self.review:
            h, c = cell(h, h, c, sources)
            steps.append(h)
        thoughts = torch.stack(steps, 1)  # [B, steps, width]

        last_head = self.top_words(thoughts).amax(1)
        scores = torch.stack([*top_words, last_head], 1)
        keys = self.attention.key(thoughts)
        return {"h": h, "c": c, "thoughts": thoughts, "keys": keys, "top_words": scores}

    def encode(self, inputs: Sequence[Regions]) -> Tensors:
        summaries, sources = self._read(inputs)
        return self._review(summaries, summaries, sources, [])

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {"h": memory["h"], "c": memory["c"]}

    def _advance(self, memory: Tensors, state: Tensors, from_word: Tensor) -> Tensors:
        read = self.attention(state["h"], memory["thoughts"], keys=memory["keys"])
        gates = from_word + self.from_hidden(torch.cat([state["h"], read], 1))
        h, c = lstm_cell(gates, state["c"])
        return {"h": h, "c": c}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        words = self.dropout(self.words.embed(previous))
        state = self._advance(memory, state, self.from_input(words))
        return self.to_logits(state), state

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        words = self.dropout(self.words.embed(previous))
        state = memory
        steps = []
        for from_word in self.from_input(words).unbind(1):
            state = self._advance(memory, state, from_word)
            steps.append(state["h"])
        return {"h": torch.stack(steps, 1)}

    def to_logits(self, outputs: Tensors) -> Tensor:
        output = self.norm(outputs["h"])
        return self.words.logits(self.dropout(output))


class Fusion(ReviewNet):
    """Stage I reviews each source while reading the states of all. Stage II is the review network over its results."""

    def __init__(
        self,
        vocab_size: int,
        feature_widths: list[int],
        dropout: float,
        width: int,
        fusion_steps: int,
        review_steps: int,
        top_words: int,
    ) -> None:
        super().__init__(vocab_size, feature_widths, dropout, width, review_steps, top_words)
        count = len(feature_widths)
        self.fuse = nn.ModuleList(_ReviewCell(width, count * width, 1) for _ in range(fusion_steps * count))
        self.source_top_words = nn.ModuleList(nn.Linear(width, self.top_words.out_features) for _ in range(count))

    def encode(self, inputs: Sequence[Regions]) -> Tensors:
        hs, sources = self._read(inputs)
        cs = list(hs)

        # Stage I. `fuse` holds one cell for each step and source.
        steps = []
        for first in range(0, len(self.fuse), len(sources)):
            joined = torch.cat(hs, 1)
            for m, source in enumerate(sources):
                cell = self.fuse[first + m]
                hs[m], cs[m] = cell(joined, hs[m], cs[m], [source])
            steps.append(torch.stack(hs))
        by_source = torch.stack(steps, 2).unbind()  # each is [B, steps, width]

        # Stage II reviews each source's thought vectors in place of its regions.
        reviewed = []
        top_words = []
        for head, thoughts in zip(self.source_top_words, by_source, strict=True):
            reviewed.append((thoughts,))
            top_words.append(head(thoughts).amax(1))
        return self._review(hs, cs, reviewed, top_words)


def top_words_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """The auxiliary loss of those two, summed over the references.

    Of the C most frequent words, each one in a reference should outscore those that are not by a margin of 1.
    scores [B, heads, C], targets [B, refs, T]
    """
    _, heads, size = scores.shape
    top_words = torch.arange(size, device=scores.device) + FIRST_WORD  # ids are in order of frequency
    present = (targets[..., None] == top_words).any(2)  # [B, refs, C]

    # List each reference's top words. The lists are P long, and `is_word` is 0 on their padding.
    most = min(targets.shape[2], size)
    is_word, words = present.float().topk(most)  # [B, refs, P]
    scores = scores.float().transpose(0, 1)
    scores = scores[:, :, None].expand(-1, *present.shape)  # [heads, B, refs, C]
    present_scores = scores.gather(3, words.expand(heads, -1, -1, -1))  # [heads, B, refs, P]
    absent_scores = scores.masked_fill(present, -torch.inf)

    violations = absent_scores[..., None, :] + (1 - present_scores[..., None])  # [heads, B, refs, P, C]
    hinges = violations.relu_().mean(4).mean(0)
    return (hinges * is_word).sum()


# The transformer, and the meshed-memory transformer (Cornia et al., 2020) that extends it


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int, real: Tensor | None = None, causal: bool = False) -> Tensor:
    """Queries [N, T, D] over keys and values [N, S, D], of which `real` [N, S] count -> [N, T, D]."""
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))  # [N, heads, T, D / heads]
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
        read = _attend(q, k, v, self.heads, real)
        return self.feed_forward(self.after_self(x, read))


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
        reads = []
        for level in image.unbind(1):
            k, v = level.chunk(2, -1)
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

    def encode(self, inputs: Sequence[Regions]) -> Tensors:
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
        x = self.words.embed(previous) + _sinusoids(positions, self.width)
        x = self.dropout(x)
        for i, layer in enumerate(self.decoder):
            cache = state.get(f"cache{i}")
            x = layer(x, memory[f"image{i}"], memory["real"], cache, position)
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


MODELS = {
    "show_tell": ShowTell,
    "transformer": Transformer,
    "review_net": ReviewNet,
    "fusion": Fusion,
    "meshed": Meshed,
}
