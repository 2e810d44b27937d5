"""CoDraw's scene-to-sequence Teller. A whole monologue is one sequence, in which BREAK ends a message."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, softplus

from common.codraw.data import BREAK
from common.codraw.scenes import DEPTHS, HEIGHT, PIECES, SUBTYPES, WIDTH, present_first
from common.data.batches import Tensors
from common.data.text import Vocabulary
from common.models.generator import MASKED_LOGIT, Generator
from common.models.layers import lstm
from common.padding import END, PAD, START

_HEADS = 4
_TICK_SCALE = 30  # Adam moves every weight at the same pace, and a tick's must go far. This speeds them up
_TICK_SHIFT = 6  # so that every tick starts near 0
_FADING = 0.85  # how much of a piece's recent ticks is left after each word


def message_ends(tokens: Tensor, message_length: int) -> Tensor:
    """Which tokens [..., T] a new message follows: START, BREAK, and a word that fills its message."""
    places = torch.arange(tokens.shape[-1], device=tokens.device)
    breaks = (tokens == BREAK) | (tokens == START)
    last_break = torch.where(breaks, places, -1).cummax(-1).values
    full = (places - last_break) % message_length == 0
    return breaks | (full & (tokens > END))


def _two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs),
    )


class _Attention(nn.Module):
    """Multi-head attention to a scene's pieces."""

    def __init__(self, query_width: int, piece_width: int, head_width: int, dropout: float) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, _HEADS * head_width)
        self.keys_values = nn.Linear(piece_width, 2 * _HEADS * head_width)
        self.dropout = dropout

    def encode(self, pieces: Tensor) -> Tensor:
        """Piece vectors [B, P, E] -> their keys and values [B, 2, heads, P, D]."""
        keys_values = self.keys_values(pieces).unflatten(2, (2, _HEADS, -1))
        return keys_values.permute(0, 2, 3, 1, 4)

    def forward(self, x: Tensor, keys_values: Tensor, bias: Tensor) -> Tensor:
        """x [N, T, E] -> what it reads [N, T, heads * D]. `bias` [N, heads or 1, T or 1, P] is added to the scores."""
        keys, values = keys_values.unbind(1)
        queries = self.query(x).unflatten(2, (_HEADS, -1))
        queries = queries.transpose(1, 2)  # [N, heads, T, D]
        dropout = self.dropout if self.training else 0.0
        read = scaled_dot_product_attention(queries, keys, values, bias, dropout)
        return read.transpose(1, 2).flatten(2)


class _Checklist(nn.Module):
    """A table learns how far each word ticks off each piece. That shows the pieces that are left, and the topic."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.ticks = nn.Parameter(torch.zeros(vocab_size * PIECES))

    def forward(self, inputs: Tensor, pieces: Tensor, state: Tensors) -> Tensors:
        """Tokens [N, T] and piece indices [N, P] -> three sums of each piece's ticks, each [N, T, P].

        `said` has all ticks so far, `told` those before the open message, and in `recent` the older ones have faded.
        """
        entries = inputs[..., None] * PIECES + pieces[:, None]  # [N, T, P]
        ticks = self.ticks.gather(0, entries.flatten()).view_as(entries)
        ticks = softplus(_TICK_SCALE * ticks - _TICK_SHIFT)
        opening = inputs[..., None] == START

        if inputs.shape[1] == 1:  # a decoder's step
            said = state["said"] + ticks
            told = torch.where(opening, said, state["told"])
            recent = ticks.add(state["recent"], alpha=_FADING)
            return {"said": said, "told": told, "recent": recent}

        # The same for all steps at once. Ticks are positive, so of the messages' starts the latest has the most.
        said = state["said"] + ticks.cumsum(1)
        told = torch.where(opening, said, state["told"]).cummax(1).values
        times = torch.arange(inputs.shape[1], device=inputs.device)[:, None]
        delay = (times - times.T).clamp(min=0)  # [T, T]
        fading = (_FADING**delay).tril()
        recent = fading @ ticks + _FADING ** (times + 1) * state["recent"]
        return {"said": said, "told": told, "recent": recent}


class Teller(Generator):
    """An LSTM that attends to the scene's pieces `before` and `after` each of its steps.

    `dropout` is that of the word vectors. The other rates follow it in the paper's proportions.

    With `checklist`, the LSTM also reads the topic and the sum of the pieces that are left; all but one of the output's
    heads turn away from pieces that are told; and the pieces and the output each get a hidden layer.
    """

    output_scale: Tensor
    avoids_told: Tensor  # [heads, 1, 1]: 1 for the output's heads that turn away from told pieces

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
        self.vocabulary = Vocabulary(words)
        self.message_length = message_length
        self.grid = columns, rows
        vocab_size = len(self.vocabulary)
        tag_sizes = PIECES, SUBTYPES, DEPTHS, 2, columns, rows
        piece_width = len(tag_sizes) * tag_width
        context_width = _HEADS * tag_width

        self.tags = nn.ModuleList(nn.Embedding(size, tag_width) for size in tag_sizes)
        self.words = nn.Embedding(vocab_size, embed_width)
        self.checklist = _Checklist(vocab_size) if checklist else None
        self.before = _Attention(embed_width, piece_width, tag_width, 0.2 * dropout)
        self.after = _Attention(width, piece_width, tag_width, 0.2 * dropout)
        self.from_input = nn.Linear(embed_width + context_width, 4 * width)
        self.from_hidden = nn.Linear(width, 4 * width, bias=False)

        if checklist:
            self.refine = _two_layers(piece_width, 2 * piece_width, piece_width)
            self.left = nn.Linear(piece_width, context_width)
            self.topic = nn.Linear(piece_width, context_width)
            self.mix = nn.Sequential(
                nn.Linear(width + 2 * context_width, 2 * width),
                nn.GLU(),
                nn.LayerNorm(width),
            )
            self.output = nn.Linear(width, vocab_size)
            avoids_told = torch.arange(_HEADS) > 0
            self.register_buffer("avoids_told", avoids_told.float()[:, None, None], persistent=False)
        else:
            self.output = nn.Linear(width + context_width, vocab_size)
        self.register_buffer("output_scale", torch.ones(()))

        # The auxiliary loss's head: for each piece, the logits of being drawn and undrawn.
        self.undrawn = _two_layers(width, width, 2 * PIECES)
        self.drop_word = nn.Dropout(dropout)
        self.drop_piece = nn.Dropout(0.4 * dropout)
        self.drop_state = nn.Dropout(0.6 * dropout)

    def as_messages(self, tokens: Tensor, max_messages: int) -> tuple[Tensor, Tensor, list[list[str]]]:
        """Monologues [B, K, T] -> the same up to the limit, which tokens end a message, and B * K lists of texts."""
        ends = message_ends(tokens, self.message_length)
        ends[..., -1] = tokens[..., -1] > END  # the token limit ends a message too
        earlier_messages = ends.cumsum(2) - ends.long()
        tokens = tokens.masked_fill(earlier_messages >= max_messages, PAD)
        ends = ends & (tokens != PAD)

        # The one read of the device. It also shows how many columns hold more than padding.
        both = torch.stack([tokens, ends], 2)
        on_host = both.flatten(0, 1).cpu()  # [B * K, 2, T]
        lengths = (on_host[:, 0] != PAD).sum(1)
        longest = max(1, int(lengths.max()))
        dialogues = []
        for ids, end_marks in on_host[..., :longest].tolist():
            messages = []
            start = 0
            for stop, is_end in enumerate(end_marks, 1):
                if is_end:
                    words = self.vocabulary.decode(ids[start:stop])
                    messages.append(" ".join(words).strip())  # without BREAK's line break
                    start = stop
            dialogues.append(messages)
        return tokens[..., :longest], ends[..., :longest], dialogues

    @torch.no_grad()
    def rescale(self, scale: float) -> None:
        """Make the output layer `scale` times what was trained. A second call with the same scale changes nothing."""
        for weight in self.output.parameters():
            weight.mul_(scale / self.output_scale)
        self.output_scale.fill_(scale)

    def encode(self, scenes: Tensor, most_pieces: int | None = None) -> Tensors:
        """Scenes [B, 58, 6]. The most pieces that any of them has leaves the absent pieces out."""
        if self.captured and most_pieces:  # each count would get a CUDA graph
            most_pieces += -most_pieces % 8
        index = present_first(scenes, most_pieces)  # [B, P]
        pieces = scenes.take_along_dim(index[..., None], 1).long()  # [B, P, 6]
        present, x, y, depth, flip, subtype = pieces.unbind(2)

        # A piece's vector is those of its six tags, side by side. Its position is known only as a cell of the grid.
        columns, rows = self.grid
        column = (x * columns // WIDTH).clamp(0, columns - 1)
        row = (y * rows // HEIGHT).clamp(0, rows - 1)
        tags = index, subtype, depth, flip, column, row
        parts = [table(tag) for table, tag in zip(self.tags, tags, strict=True)]
        vectors = self.drop_piece(torch.cat(parts, 2))

        present = present[:, None].float()  # [B, 1, P]
        bias = MASKED_LOGIT * (1 - present[:, None])  # no head attends to an absent piece
        memory = {"present": present, "bias": bias}
        if self.checklist:
            vectors = vectors + self.refine(vectors)
            memory["index"] = index
            memory["left"] = self.left(vectors) * present.mT
            memory["topic"] = self.topic(vectors)
        memory["before"] = self.before.encode(vectors)
        memory["after"] = self.after.encode(vectors)
        return memory

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        present = memory["present"]
        rows = len(present)
        width = self.from_hidden.in_features
        state = {
            "h": present.new_zeros(rows, width),
            "c": present.new_zeros(rows, width),
            "words": present.new_zeros(rows, dtype=torch.long),  # how many the open message has
        }
        if self.checklist:
            for name in ("said", "told", "recent"):
                state[name] = torch.zeros_like(present)
        return state

    def _unroll(self, memory: Tensors, state: Tensors, inputs: Tensor) -> tuple[Tensors, Tensors]:
        """Inputs [N, T] -> outputs in which the end is allowed anywhere, and if T is 1 the next state."""
        bias = memory["bias"]
        words = self.drop_word(self.words(inputs))
        context = self.before(words, memory["before"], bias)

        if self.checklist:
            state = state | self.checklist(inputs, memory["index"], state)

            # The topic is a weighted mean of the pieces that were named last.
            claims = state["recent"].square() * memory["present"]
            shares = claims / (claims.sum(2, keepdim=True) + 0.01)
            topic = shares @ memory["topic"]
            context = context + topic

            # The LSTM sees the pieces that are left, and all of the output's heads but the first prefer them.
            told = state["told"]
            untold = (-told).exp()
            context = context + untold @ memory["left"]
            bias = bias.addcmul(told[:, None], self.avoids_told, value=-1)

        x = torch.cat([words, context], 2)
        weights = self.from_input.weight, self.from_hidden.weight, self.from_input.bias
        h, c = lstm(x, *weights, state["h"], state["c"])
        h = self.drop_state(h)

        read = [h, self.after(h, memory["after"], bias)]
        if self.checklist:
            read.append(topic)
        outputs = {"h": h, "read": torch.cat(read, 2)}
        return outputs, state | {"h": h[:, -1], "c": c}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        # A message opens after START or BREAK, and when the last one is full. Its first input is START.
        is_word = (previous != BREAK) & (previous != START)
        words = (state["words"] + 1) % self.message_length * is_word
        opening = words == 0
        inputs = previous.masked_fill(opening, START)

        outputs, state = self._unroll(memory, state, inputs[:, None])
        outputs = {"read": outputs["read"][:, 0], "no_end": _may_not_end(previous, opening)}
        return self.to_logits(outputs), state | {"words": words}

    def free_outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        """For supervised training: `outputs` in which the end is allowed anywhere. The LSTM's states are `h`."""
        opening = message_ends(previous, self.message_length)
        inputs = previous.masked_fill(opening, START)
        outputs, _ = self._unroll(memory, self.start(memory, 0), inputs)
        return outputs

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        opening = message_ends(previous, self.message_length)
        read = self.free_outputs(memory, previous)["read"]
        return {"read": read, "no_end": _may_not_end(previous, opening)}

    def to_logits(self, outputs: Tensors) -> Tensor:
        read = outputs["read"]
        if self.checklist:
            read = self.mix(read)
        logits = self.output(read)
        if "no_end" in outputs:
            with torch.no_grad():  # a constant leaves the gradient as it is, so autograd need not copy the logits
                logits[..., END].add_(outputs["no_end"], alpha=MASKED_LOGIT)
        return logits


def _may_not_end(previous: Tensor, opening: Tensor) -> Tensor:
    """The dialogue may end only in place of a message, and not of the first."""
    return ~opening | (previous == START)
