"""The question generator: a GRU encoder-decoder with attention, coverage and a copy gate.

It reads word ids, which go past its vocabulary of V words. It writes tokens: a word's id if it is in the vocabulary,
and otherwise V plus the word's first place in the source.
"""

import torch
from torch import Tensor, nn

from common.models.encoder import Encoder, Words
from common.models.generator import Dropout, Generator, Position, Tensors
from common.models.recurrence import at_every_step, first_rows, gru_cell
from common.padding import END, PAD, UNKNOWN, Packing, known
from common.questions.data import CASES, POSITIONS, Source

_FEATURE_WIDTH, _ATTENTION_WIDTH = 16, 64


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
        self.vocab_size, self.answer, self.coverage, self.dropout = vocab_size, answer, coverage, Dropout(dropout)
        sizes = {"position": POSITIONS * position_feature, "case": CASES * case_feature, "tag": tags * tag_feature}
        self.features = nn.ModuleDict({name: Words(size, _FEATURE_WIDTH) for name, size in sizes.items() if size})
        self.words, extra = Words(vocab_size, embed_width), _FEATURE_WIDTH * len(self.features)
        self.encoder = Encoder(self.words, width, 1, "concat", dropout, gru=True, extra=extra)
        self.first = nn.Linear(embed_width if answer == "enc" else width, width)
        self.from_word = nn.Linear(embed_width, 3 * width)
        self.from_context, self.from_state = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.key, self.query = nn.Linear(width, _ATTENTION_WIDTH), nn.Linear(width, _ATTENTION_WIDTH, bias=False)
        self.from_history = nn.Linear(1 + coverage, _ATTENTION_WIDTH, bias=False)
        self.energy = nn.Linear(_ATTENTION_WIDTH, 1, bias=False)
        self.readout, self.norm = nn.Linear(embed_width + 2 * width, 2 * embed_width), nn.LayerNorm(embed_width)
        self.head = nn.Linear(embed_width, vocab_size)
        self.head.weight = self.words.weight
        self.gate = nn.Linear(2 * width, 1) if copy else None

    def to_tokens(self, memory: Tensors, ids: Tensor) -> Tensor:
        """Word ids [B, K, T] as the model writes them. What it can neither write nor copy is UNKNOWN."""
        found, place = (ids[..., None] == memory["ids"][:, None, None]).max(3)
        copied = torch.where(found & bool(self.gate), self.vocab_size + place, UNKNOWN)
        return torch.where(ids < self.vocab_size, ids, copied)

    def to_ids(self, memory: Tensors, tokens: Tensor) -> Tensor:
        copied = memory["ids"][:, None].take_along_dim((tokens - self.vocab_size).clamp(min=0), 2)
        return torch.where(tokens < self.vocab_size, tokens, copied)

    def encode(self, inputs: Source) -> Tensors:
        words, appended = known(inputs.ids, self.vocab_size), (inputs.ids == END).cumsum(1) > 0
        if self.training:  # a word that the model cannot read teaches it to copy by context
            words = words.masked_fill((torch.rand_like(words.float()) < self.dropout.p / 2) & (words > END), UNKNOWN)
        features = [table(getattr(inputs, name)) for name, table in self.features.items()]
        read = words if self.answer == "sep" else words.masked_fill(appended, PAD)
        states, real, h, _ = self.encoder(read, torch.cat(features, 2) if features else None)
        h = (self.words(words) * (appended & (words > END))[..., None]).sum(1) if self.answer == "enc" else h[:, 0]
        memory = {"states": self.dropout(states), "keys": self.key(states), "real": real, "h": self.first(h).tanh()}
        memory["ids"] = inputs.ids.masked_fill(appended, PAD)[:, : real.shape[1]]  # what can be copied
        return memory | {"tokens": self.to_tokens(memory, memory["ids"][:, None])[:, 0]}

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {"h": memory["h"], "context": torch.zeros_like(memory["h"]), "covered": memory["real"] * 0.0}

    def _unroll(
        self, memory: Tensors, state: Tensors, previous: Tensor, packing: Packing | None
    ) -> tuple[Tensor, Tensor, Tensors]:
        h, context, covered, steps = state["h"], state["context"], state["covered"], []
        previous, rows = (packing.pack(previous), packing.rows) if packing else (previous, [len(previous)])
        words = self.dropout(self.words(known(previous, self.vocab_size)))
        from_context, from_state = at_every_step(self.from_context.weight), at_every_step(self.from_state.weight)
        for gates, token in zip(self.from_word(words).split(rows), previous.split(rows), strict=True):
            n = len(gates)
            keys, states, real, tokens = (first_rows(memory[name], n) for name in ("keys", "states", "real", "tokens"))
            h = gru_cell(gates + from_context(context[:n]), from_state(h[:n]), h[:n])
            follows = nn.functional.pad(tokens == token[:, None], (1, -1))  # the words that would continue a copy
            history = torch.stack([follows.float(), *[covered[:n]] * self.coverage], 2)
            energies = self.energy((keys + self.query(h)[:, None] + self.from_history(history)).tanh())[..., 0]
            attention = energies.masked_fill(~real, -torch.inf).softmax(1)  # [n, S]
            context, covered = (attention[:, None] @ states)[:, 0], covered[:n] + attention
            steps.append((torch.cat([h, context], 1), energies, attention, tokens))
        both, energies, attention, tokens = (torch.cat(parts) for parts in zip(*steps, strict=True))
        maxout = torch.maximum(*self.readout(torch.cat([words, self.dropout(both)], 1)).chunk(2, 1))
        logits = self.head(self.dropout(self.norm(maxout)))
        if self.gate:  # P(w) = (1 - g) P_vocabulary(w) + g * the pointer's weight on w
            g, pointer = (
                self.gate(both).float().sigmoid(),
                energies.float().masked_fill(tokens == PAD, -torch.inf).softmax(1),
            )
            mixture = nn.functional.pad((1 - g) * logits.float().softmax(1), (0, tokens.shape[1]))
            logits = mixture.scatter_add_(1, tokens, g * pointer).add_(1e-20).log()
        return logits, attention, {"h": h, "context": context, "covered": covered}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        logits, _, state = self._unroll(memory, state, previous, None)
        return logits, state

    def with_attention(self, memory: Tensors, previous: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        return self._unroll(memory, self.start(memory, previous.shape[1]), previous, packing)[:2]

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        return self.with_attention(memory, previous, packing)[0]
