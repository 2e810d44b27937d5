"""CoDraw's scene-to-sequence Teller. A whole monologue is one sequence, in which BREAK ends a message."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, softplus

from common.codraw.data import BREAK
from common.codraw.scenes import (
    DEPTH,
    DEPTHS,
    FLIP,
    HEIGHT,
    PIECES,
    PRESENT,
    SUBTYPE,
    SUBTYPES,
    WIDTH,
    X,
    Y,
    present_first,
)
from common.data.text import Vocabulary
from common.models.generator import NEVER, Dropout, Generator, Position, Tensors
from common.models.recurrence import lstm_scan
from common.padding import END, START, OneStep, Packing

_HEADS = 4
_TICK_SPEED = 30  # a tick has far to go from its start near 0, and Adam moves every weight at the same pace
_FADING = 0.85  # how much of a piece's claim to be the topic is left after each word


def message_ends(tokens: Tensor, message_length: int) -> Tensor:
    """Which tokens [..., T] a new message follows: START, BREAK, and a word that fills its message."""
    places, breaks = torch.arange(tokens.shape[-1], device=tokens.device), (tokens == BREAK) | (tokens == START)
    since = places - torch.where(breaks, places, -1).cummax(-1).values
    return breaks | ((since % message_length == 0) & (tokens > END))


class _Attention(nn.Module):
    def __init__(self, query_width: int, piece_width: int, head_width: int, dropout: float) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, _HEADS * head_width)
        self.keys_values, self.dropout = nn.Linear(piece_width, 2 * _HEADS * head_width), Dropout(dropout)

    def encode(self, pieces: Tensor) -> Tensor:
        """[B, 2, heads, P, D]"""
        return self.keys_values(pieces).unflatten(2, (2, _HEADS, -1)).permute(0, 2, 3, 1, 4)

    def forward(self, x: Tensor, pieces: Tensor, bias: Tensor, packing: Packing) -> Tensor:
        """`bias` [N, heads or 1, T or 1, P] is added to the scores."""
        queries, (keys, values) = (
            packing.unpack(self.query(x)).unflatten(2, (_HEADS, -1)).transpose(1, 2),
            pieces.unbind(1),
        )
        if x.is_cpu:  # P is too short for a CPU's vector instructions, so the softmax runs along the first dimension
            scores = queries @ keys.mT * keys.shape[3] ** -0.5 + bias
            read = self.dropout(scores.transpose(0, 3).softmax(0).transpose(0, 3)) @ values
        else:
            read = scaled_dot_product_attention(queries, keys, values, bias, self.dropout.p * self.training)
        return packing.pack(read.transpose(1, 2).flatten(2))


class _Checklist(nn.Module):
    """A table learns how far each word ticks off each piece. That shows the pieces that are left, and the topic."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.ticks = nn.Parameter(torch.zeros(vocab_size * PIECES))

    def forward(self, inputs: Tensor, pieces: Tensor, state: Tensors) -> Tensors:
        """Each is [N, T, P]: all ticks so far (`said`), those before the open message (`told`), and `recent` ones."""
        ticks = self.ticks.gather(0, (inputs[..., None] * PIECES + pieces[:, None]).flatten())
        ticks = softplus(_TICK_SPEED * ticks.view(*inputs.shape, -1) - 6)
        said, times = state["said"] + ticks.cumsum(1), torch.arange(inputs.shape[1], device=inputs.device)[:, None]
        told = torch.where(inputs[..., None] == START, said, state["told"]).cummax(1).values
        recent = (_FADING ** (times - times.T).clamp(min=0)).tril() @ ticks + _FADING ** (times + 1) * state["recent"]
        return {"said": said, "told": told, "recent": recent}


class Teller(Generator):
    """`dropout` is that of the word vectors. The other rates follow it in the paper's proportions.

    With `checklist`, the LSTM also reads the topic and the sum of the pieces that are left; all but one of the output's
    heads turn away from pieces that are told; and the pieces and the output each get a hidden layer.
    """

    output_scale: Tensor

    def __init__(
        self,
        words: list[str],
        dropout: float,
        message_length: int,
        width: int,
        embed_width: int,
        tag_width: int,
        columns: int,
        rows: int,
        checklist: bool,
    ) -> None:
        super().__init__()
        self.vocabulary, self.message_length, self.grid = Vocabulary(words), message_length, (columns, rows)
        size, piece, context = len(self.vocabulary), 6 * tag_width, _HEADS * tag_width
        self.tags = nn.ModuleList(nn.Embedding(n, tag_width) for n in (PIECES, SUBTYPES, DEPTHS, 2, columns, rows))
        self.words, self.checklist = nn.Embedding(size, embed_width), _Checklist(size) if checklist else None
        self.before, self.after = (_Attention(n, piece, tag_width, 0.2 * dropout) for n in (embed_width, width))
        self.from_input = nn.Linear(embed_width + context, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width, bias=False)
        if checklist:
            self.refine = nn.Sequential(nn.Linear(piece, 2 * piece), nn.ReLU(), nn.Linear(2 * piece, piece))
            self.left, self.topic = nn.Linear(piece, context), nn.Linear(piece, context)
            self.mix = nn.Sequential(nn.Linear(width + 2 * context, 2 * width), nn.GLU(), nn.LayerNorm(width))
        self.output = nn.Linear(width if checklist else width + context, size)
        self.undrawn = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2 * PIECES))
        self.drop_word, self.drop_piece, self.drop_state = (Dropout(dropout * share) for share in (1, 0.4, 0.6))
        self.register_buffer("output_scale", torch.ones(()))

    @torch.no_grad()
    def rescale(self, scale: float) -> None:
        """Make the output layer `scale` times what was trained. A second call with the same scale changes nothing."""
        for weight in self.output.parameters():
            weight.mul_(scale / self.output_scale)
        self.output_scale.fill_(scale)

    def encode(self, scenes: Tensor) -> Tensors:
        index, (columns, rows) = present_first(scenes), self.grid
        pieces = scenes.take_along_dim(index[..., None], 1).long()  # [B, P, 6]
        column = (pieces[..., X] * columns // WIDTH).clamp(0, columns - 1)
        row = (pieces[..., Y] * rows // HEIGHT).clamp(0, rows - 1)
        tags = index, pieces[..., SUBTYPE], pieces[..., DEPTH], pieces[..., FLIP], column, row
        vectors = self.drop_piece(torch.cat([table(tag) for table, tag in zip(self.tags, tags, strict=True)], 2))
        memory = {"present": pieces[:, None, :, PRESENT].float()}  # [B, 1, P]
        if self.checklist:
            vectors = vectors + self.refine(vectors)
            memory |= {"index": index, "left": self.left(vectors), "topic": self.topic(vectors)}
        return memory | {"before": self.before.encode(vectors), "after": self.after.encode(vectors)}

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        """`words` counts those of the open message."""
        present = memory["present"]
        state = {name: present.new_zeros(len(present), self.from_hidden.in_features) for name in "hc"}
        state |= {name: torch.zeros_like(present) for name in ("said", "told", "recent") if self.checklist}
        return state | {"words": present.new_zeros(len(present), dtype=torch.long)}

    def _unroll(self, memory: Tensors, state: Tensors, inputs: Tensor, packing: Packing) -> tuple[Tensor, Tensors]:
        """Inputs [N, T] -> packed logits [M, V], and a state whose h [M, H] is that of every step."""
        e, present = self.drop_word(self.words(packing.pack(inputs))), memory["present"]
        bias = NEVER * (1 - present[:, None])
        context = self.before(e, memory["before"], bias, packing)
        if self.checklist:
            state = state | self.checklist(inputs, memory["index"], state)
            claims = state["recent"].square() * present
            topic = packing.pack(claims / (claims.sum(2, keepdim=True) + 0.01) @ memory["topic"])
            context = context + topic + packing.pack((-state["told"]).exp() * present @ memory["left"])
            bias = bias - state["told"][:, None] * (torch.arange(_HEADS, device=e.device) > 0)[:, None, None]
        gates = self.from_input(torch.cat([e, context], 1))
        h, c = lstm_scan(gates, self.from_hidden.weight, state["h"], state["c"], packing.rows)
        h = self.drop_state(h)
        read = torch.cat([h, self.after(h, memory["after"], bias, packing)], 1)
        read = self.mix(torch.cat([read, topic], 1)) if self.checklist else read
        return self.output(read), state | {"h": h, "c": c}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        words = (state["words"] + 1) % self.message_length * ((previous != BREAK) & (previous != START))
        logits, state = self._unroll(memory, state, previous.masked_fill(words == 0, START)[:, None], OneStep(previous))
        return _end_only_between(logits, previous, words == 0), state | {"words": words}

    def with_states(self, memory: Tensors, previous: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        """For supervised training: logits in which the end is allowed anywhere, and the states [M, H]."""
        inputs = previous.masked_fill(message_ends(previous, self.message_length), START)
        logits, state = self._unroll(memory, self.start(memory, 0), inputs, packing)
        return logits, state["h"]

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        opening = packing.pack(message_ends(previous, self.message_length))
        return _end_only_between(self.with_states(memory, previous, packing)[0], packing.pack(previous), opening)


def _end_only_between(logits: Tensor, previous: Tensor, opening: Tensor) -> Tensor:
    """The dialogue may end only in place of a message, and not of the first."""
    with torch.no_grad():  # adding a constant leaves the gradient as it is, so autograd need not copy the logits
        logits[:, END] += NEVER * (~opening | (previous == START))
    return logits
