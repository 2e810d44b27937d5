"""The Teller, which turns a scene into messages. It writes all of a game's messages as one sequence of tokens."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, softplus

from common.codraw.scenes import DEPTHS, HEIGHT, PIECES, SUBTYPES, WIDTH, present_first
from common.codraw.tokenizer import BREAK, message_ends
from common.data.batches import Tensors
from common.models.generator import MASKED_LOGIT, Generator
from common.models.layers import lstm
from common.padding import END, FIRST_WORD, START

_HEADS = 4

# The checklist's constants. A tick is softplus(_TICK_SCALE * weight - _TICK_SHIFT).
_TICK_SCALE = 30  # acts as a higher learning rate for these weights, which must change more than the others
_TICK_SHIFT = 6  # so that every tick starts near 0
_FADING = 0.85  # the sum of a piece's recent ticks is multiplied by this after each word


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
    """Tracks how much the Teller has said about each piece.

    A learned table holds a "tick" for each word and piece: a positive number, large if the word names that piece.
    """

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.ticks = nn.Parameter(torch.zeros(vocab_size * PIECES))

    def forward(self, inputs: Tensor, pieces: Tensor, state: Tensors) -> Tensors:
        """Tokens [N, T] and piece indices [N, P] -> three sums of each piece's ticks, each [N, T, P].

        `said` sums all ticks so far, `told` those of the finished messages, and `recent` gives older ticks less weight.
        """
        entries = inputs[..., None] * PIECES + pieces[:, None]  # [N, T, P]
        ticks = self.ticks.gather(0, entries.flatten()).view_as(entries)
        ticks = softplus(_TICK_SCALE * ticks - _TICK_SHIFT)
        starts_message = inputs[..., None] == START

        if inputs.shape[1] == 1:  # one step of decoding
            said = state["said"] + ticks
            told = torch.where(starts_message, said, state["told"])
            recent = ticks.add(state["recent"], alpha=_FADING)
            return {"said": said, "told": told, "recent": recent}

        # The same for all steps at once. `said` only grows, so `cummax` finds its value at the latest message's start.
        said = state["said"] + ticks.cumsum(1)
        told = torch.where(starts_message, said, state["told"]).cummax(1).values
        times = torch.arange(inputs.shape[1], device=inputs.device)[:, None]
        delay = (times - times.T).clamp(min=0)  # [T, T]
        fading = (_FADING**delay).tril()
        recent = fading @ ticks + _FADING ** (times + 1) * state["recent"]
        return {"said": said, "told": told, "recent": recent}


class Teller(Generator):
    """An LSTM that attends to the scene's pieces `before` and `after` each of its steps.

    `dropout` is the rate for word vectors. The other rates are fractions of it, in the paper's proportions.
    A piece is described by six "tags": which piece it is, its subtype, depth and flip, and its column and row.

    `checklist` adds three things to the paper's Teller:
    - The LSTM also reads the pieces that were just named (the "topic"), and those that are not yet described.
    - After the LSTM, all attention heads but the first avoid the pieces that earlier messages described.
    - The piece vectors and the output each get a hidden layer.
    """

    output_scale: Tensor
    avoids_told: Tensor  # [heads, 1, 1]: 1 for the attention heads that avoid the pieces already described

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
        self.message_length = message_length
        self.grid = columns, rows
        vocab_size = FIRST_WORD + len(words)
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

    @torch.no_grad()
    def rescale(self, scale: float) -> None:
        """Multiply the logits by `scale`, by changing the output layer. This replaces any earlier scale."""
        for weight in self.output.parameters():
            weight.mul_(scale / self.output_scale)
        self.output_scale.fill_(scale)

    def encode(self, scenes: Tensor, max_pieces: int | None = None) -> Tensors:
        """Encode scenes [B, 58, 6]. `max_pieces`, the number of pieces in the fullest scene, only saves time."""
        if self.captured and max_pieces:  # each count needs its own CUDA graph, so round up to a multiple of 8
            max_pieces += -max_pieces % 8
        index = present_first(scenes, max_pieces)  # [B, P]
        pieces = scenes.take_along_dim(index[..., None], 1).long()  # [B, P, 6]
        present, x, y, depth, flip, subtype = pieces.unbind(2)

        # A piece's vector joins the embeddings of its six tags. The Teller sees its position only as a grid cell.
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
            "words": present.new_zeros(rows, dtype=torch.long),  # how many words the current message has
        }
        if self.checklist:
            for name in ("said", "told", "recent"):
                state[name] = torch.zeros_like(present)
        return state

    def unroll(self, memory: Tensors, state: Tensors, inputs: Tensor) -> tuple[Tensors, Tensors]:
        """Run the decoder over input tokens [N, T]. Returns its outputs, and the next state, valid only if T is 1.

        The outputs are "h" [N, T, width], the LSTM's states, and "read" [N, T, ...], from which the logits are made.
        """
        bias = memory["bias"]
        words = self.drop_word(self.words(inputs))
        context = self.before(words, memory["before"], bias)

        if self.checklist:
            state = state | self.checklist(inputs, memory["index"], state)

            # The topic is a weighted mean of the pieces that were named last.
            recency = state["recent"].square() * memory["present"]
            shares = recency / (recency.sum(2, keepdim=True) + 0.01)
            topic = shares @ memory["topic"]
            context = context + topic

            # The LSTM reads the pieces that are not yet described, and the attention after it is biased towards them.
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
        # A message starts after START, after BREAK, and when the previous message is full. Its first input is START.
        is_word = (previous != BREAK) & (previous != START)
        words = (state["words"] + 1) % self.message_length * is_word
        starts_message = words == 0
        inputs = previous.masked_fill(starts_message, START)

        outputs, state = self.unroll(memory, state, inputs[:, None])
        outputs = {"read": outputs["read"][:, 0], "no_end": _may_not_end(previous, starts_message)}
        return self.to_logits(outputs), state | {"words": words}

    def unmasked_outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        """For supervised training: like `outputs`, but END is never masked. The LSTM's states are under "h"."""
        starts_message = message_ends(previous, self.message_length)
        inputs = previous.masked_fill(starts_message, START)
        outputs, _ = self.unroll(memory, self.start(memory, 0), inputs)
        return outputs

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        starts_message = message_ends(previous, self.message_length)
        read = self.unmasked_outputs(memory, previous)["read"]
        return {"read": read, "no_end": _may_not_end(previous, starts_message)}

    def to_logits(self, outputs: Tensors) -> Tensor:
        read = outputs["read"]
        if self.checklist:
            read = self.mix(read)
        logits = self.output(read)
        if "no_end" in outputs:
            with torch.no_grad():  # adding a constant does not change the gradient, so autograd can skip it
                logits[..., END].add_(outputs["no_end"], alpha=MASKED_LOGIT)
        return logits


def _may_not_end(previous: Tensor, starts_message: Tensor) -> Tensor:
    """END is allowed only between messages, and not before the first message."""
    return ~starts_message | (previous == START)
