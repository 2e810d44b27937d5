"""The question generator: a GRU encoder-decoder with attention, coverage and a copy gate.

It reads word ids, which go past its vocabulary of V words. It writes tokens: a word's id if it is in the vocabulary,
and otherwise V plus the word's first place in the source.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from common.models.encoder import Encoder, Words
from common.models.generator import Dropout, Generator, Position, Tensors
from common.models.recurrence import at_every_step, first_rows, gru_cell
from common.padding import END, PAD, UNKNOWN, OneStep, Packing, known
from common.questions.data import CASES, POSITIONS, Source

_FEATURE_WIDTH = 16
_ATTENTION_WIDTH = 64
_FLOOR = 1e-20  # added to every probability, so that its logarithm is finite


class PointerGenerator(Generator):
    def __init__(
        self,
        vocab_size: int,
        tags: int,
        dropout: float,
        width: int,
        embed_width: int,
        answer: str,
        position_feature: bool,
        case_feature: bool,
        tag_feature: bool,
        copy: bool,
        coverage: bool,
    ) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.answer = answer
        self.coverage = coverage
        self.dropout = Dropout(dropout)

        # The encoder reads each word with its features, which are named after the fields of `Source`.
        self.features = nn.ModuleDict()
        if position_feature:
            self.features["position"] = Words(POSITIONS, _FEATURE_WIDTH)
        if case_feature:
            self.features["case"] = Words(CASES, _FEATURE_WIDTH)
        if tag_feature:
            self.features["tag"] = Words(tags, _FEATURE_WIDTH)
        self.words = Words(vocab_size, embed_width)
        extra = _FEATURE_WIDTH * len(self.features)
        self.encoder = Encoder(self.words, width, layers=1, brnn="concat", dropout=dropout, gru=True, extra=extra)

        # The decoder's first state, and its GRU.
        self.first = nn.Linear(embed_width if answer == "enc" else width, width)
        self.from_word = nn.Linear(embed_width, 3 * width)
        self.from_context = nn.Linear(width, 3 * width, bias=False)
        self.from_state = nn.Linear(width, 3 * width, bias=False)

        # Additive attention. A source word's history is whether it would continue a copy, and its coverage.
        self.key = nn.Linear(width, _ATTENTION_WIDTH)
        self.query = nn.Linear(width, _ATTENTION_WIDTH, bias=False)
        self.from_history = nn.Linear(2 if coverage else 1, _ATTENTION_WIDTH, bias=False)
        self.energy = nn.Linear(_ATTENTION_WIDTH, 1, bias=False)

        # A maxout layer, the tied output layer, and the copy gate.
        self.readout = nn.Linear(embed_width + 2 * width, 2 * embed_width)
        self.norm = nn.LayerNorm(embed_width)
        self.head = nn.Linear(embed_width, vocab_size)
        self.head.weight = self.words.weight
        self.gate = nn.Linear(2 * width, 1) if copy else None

    def to_tokens(self, memory: Tensors, ids: Tensor) -> Tensor:
        """Word ids [B, K, T] as the model writes them. What it can neither write nor copy is UNKNOWN."""
        if self.gate is None:
            return known(ids, self.vocab_size)
        found, place = (ids[..., None] == memory["ids"][:, None, None]).max(3)
        copied = torch.where(found, self.vocab_size + place, UNKNOWN)
        return torch.where(ids < self.vocab_size, ids, copied)

    def to_ids(self, memory: Tensors, tokens: Tensor) -> Tensor:
        """The way back: tokens [B, K, T] as word ids."""
        place = (tokens - self.vocab_size).clamp(min=0)
        copied = memory["ids"][:, None].take_along_dim(place, 2)
        return torch.where(tokens < self.vocab_size, tokens, copied)

    def encode(self, inputs: Source) -> Tensors:
        words = known(inputs.ids, self.vocab_size)
        appended = (inputs.ids == END).cumsum(1) > 0  # END, and the answer after it
        if self.training:  # a word that the model cannot read teaches it to copy by context
            hidden = torch.rand_like(words, dtype=torch.float) < self.dropout.p / 2
            words = words.masked_fill(hidden & (words > END), UNKNOWN)

        # Read the window, and with --answer sep the answer too.
        features = None
        if self.features:
            features = torch.cat([table(getattr(inputs, name)) for name, table in self.features.items()], 2)
        read = words if self.answer == "sep" else words.masked_fill(appended, PAD)
        states, real, final, _ = self.encoder(read, features)

        # The decoder starts from the sum of the answer's word vectors, or from the encoder's last state.
        if self.answer == "enc":
            in_answer = appended & (words > END)
            summary = (self.words(words) * in_answer[..., None]).sum(1)
        else:
            summary = final[:, 0]

        memory = {
            "states": self.dropout(states),
            "keys": self.key(states),
            "real": real,
            "h": self.first(summary).tanh(),
            "ids": inputs.ids.masked_fill(appended, PAD)[:, : real.shape[1]],  # what can be copied
        }
        memory["tokens"] = self.to_tokens(memory, memory["ids"][:, None])[:, 0]
        return memory

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        covered = torch.zeros_like(memory["real"], dtype=torch.float)
        return {"h": memory["h"], "context": torch.zeros_like(memory["h"]), "covered": covered}

    def _energies(self, keys: Tensor, h: Tensor, follows: Tensor, covered: Tensor) -> Tensor:
        """Attention's logits [N, S]."""
        history = [follows.float()]
        if self.coverage:
            history.append(covered)
        summed = keys + self.query(h)[:, None] + self.from_history(torch.stack(history, 2))
        return self.energy(summed.tanh())[..., 0]

    def _logits(self, words: Tensor, state_and_context: Tensor, energies: Tensor, source: Tensor) -> Tensor:
        """[M, V], or with the copy gate log-probabilities [M, V + S]. `source` [M, S] is what each step can copy."""
        readout = self.readout(torch.cat([words, self.dropout(state_and_context)], 1))
        maxout = torch.maximum(*readout.chunk(2, 1))
        logits = self.head(self.dropout(self.norm(maxout)))
        if self.gate is None:
            return logits

        # P(w) = (1 - gate) * P_vocabulary(w) + gate * the pointer's weight on w
        gate = self.gate(state_and_context).float().sigmoid()
        pointer = energies.float().masked_fill(source == PAD, -torch.inf).softmax(1)
        mixture = pad((1 - gate) * logits.float().softmax(1), (0, source.shape[1]))
        return mixture.scatter_add_(1, source, gate * pointer).add_(_FLOOR).log()

    def _unroll(
        self, memory: Tensors, state: Tensors, previous: Tensor, packing: Packing
    ) -> tuple[Tensor, Tensor, Tensors]:
        """Previous tokens [N, T] -> logits [M, ...], attention [M, S], and the state after the last step."""
        h = state["h"]
        context = state["context"]
        covered = state["covered"]
        previous = packing.pack(previous)
        words = self.dropout(self.words(known(previous, self.vocab_size)))
        from_context = at_every_step(self.from_context.weight)
        from_state = at_every_step(self.from_state.weight)

        steps = []
        from_words = self.from_word(words).split(packing.rows)
        for from_word, token in zip(from_words, previous.split(packing.rows), strict=True):
            rows = len(token)
            live = {name: first_rows(memory[name], rows) for name in ("keys", "states", "real", "tokens")}
            h = gru_cell(from_word + from_context(context[:rows]), from_state(h[:rows]), h[:rows])

            follows = pad(live["tokens"] == token[:, None], (1, -1))  # the words that would continue a copy
            energies = self._energies(live["keys"], h, follows, covered[:rows])
            attention = energies.masked_fill(~live["real"], -torch.inf).softmax(1)  # [rows, S]
            context = (attention[:, None] @ live["states"])[:, 0]
            covered = covered[:rows] + attention
            steps.append((torch.cat([h, context], 1), energies, attention, live["tokens"]))

        state_and_context, energies, attention, source = (torch.cat(parts) for parts in zip(*steps, strict=True))
        logits = self._logits(words, state_and_context, energies, source)
        return logits, attention, {"h": h, "context": context, "covered": covered}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        logits, _, state = self._unroll(memory, state, previous[:, None], OneStep(previous))
        return logits, state

    def with_attention(self, memory: Tensors, previous: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        """Teacher forcing: the logits, and every step's attention [M, S]."""
        state = self.start(memory, previous.shape[1])
        logits, attention, _ = self._unroll(memory, state, previous, packing)
        return logits, attention

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        logits, _ = self.with_attention(memory, previous, packing)
        return logits
