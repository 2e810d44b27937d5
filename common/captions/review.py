"""The review network (Yang et al., 2016) and the recurrent fusion network (Jiang et al., 2018) that extends it."""

import torch
from torch import Tensor, nn

from common.captions.show_tell import Summary
from common.models.generator import Generator, Regions, Tensors, TiedWords, region_projection
from common.models.recurrence import lstm_cell
from common.padding import FIRST_WORD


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

    def forward(self, context: Tensor, h: Tensor, c: Tensor, sources: list[Regions]) -> tuple[Tensor, Tensor]:
        inputs = [context]
        for attention, (regions, real) in zip(self.attentions, sources, strict=True):
            inputs.append(attention(h, regions, real))
        return lstm_cell(self.gates(torch.cat(inputs, 1)), c)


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

    def _read(self, inputs: list[Regions]) -> tuple[list[Tensor], list[Regions]]:
        """Each source's summary and regions, at the model's width."""
        summaries = [summary([source]) for summary, source in zip(self.summaries, inputs, strict=True)]
        sources = []
        for projection, (regions, real) in zip(self.projections, inputs, strict=True):
            sources.append((projection(regions), real))
        return summaries, sources

    def _review(self, hs: list[Tensor], cs: list[Tensor], sources: list[Regions], top_words: list[Tensor]) -> Tensors:
        """The memory, from each source's state and regions. `top_words` are the scores of any earlier heads."""
        h = torch.stack(hs).mean(0)
        c = torch.stack(cs).mean(0)
        steps = []
        for cell in self.review:
            h, c = cell(h, h, c, sources)
            steps.append(h)
        thoughts = torch.stack(steps, 1)  # [B, steps, width]

        scores = torch.stack([*top_words, self.top_words(thoughts).amax(1)], 1)
        keys = self.attention.key(thoughts)
        return {"h": h, "c": c, "thoughts": thoughts, "keys": keys, "top_words": scores}

    def encode(self, inputs: list[Regions]) -> Tensors:
        summaries, sources = self._read(inputs)
        return self._review(summaries, summaries, sources, [])

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {"h": memory["h"], "c": memory["c"]}

    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor) -> tuple[Tensor, Tensors]:
        """Previous tokens [N, T] -> every h [N, T, H], and the last state."""
        h = state["h"]
        c = state["c"]
        steps = []
        for from_word in self.from_input(self.dropout(self.words.embed(previous))).unbind(1):
            read = self.attention(h, memory["thoughts"], keys=memory["keys"])
            h, c = lstm_cell(from_word + self.from_hidden(torch.cat([h, read], 1)), c)
            steps.append(h)
        return torch.stack(steps, 1), {"h": h, "c": c}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        _, state = self._unroll(memory, state, previous[:, None])
        return self.to_logits(state), state

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        h, _ = self._unroll(memory, self.start(memory, 0), previous)
        return {"h": h}

    def to_logits(self, outputs: Tensors) -> Tensor:
        return self.words.logits(self.dropout(self.norm(outputs["h"])))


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

    def encode(self, inputs: list[Regions]) -> Tensors:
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
        top_words = []
        reviewed = []
        for head, thoughts in zip(self.source_top_words, by_source, strict=True):
            top_words.append(head(thoughts).amax(1))
            all_real = torch.ones_like(thoughts[..., 0], dtype=torch.bool)
            reviewed.append((thoughts, all_real))
        return self._review(hs, cs, reviewed, top_words)
