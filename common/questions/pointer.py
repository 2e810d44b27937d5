"""The question generator: a GRU encoder-decoder with attention, coverage and a copy gate.

It reads word ids. The ids below V are its vocabulary, and rarer words have higher ids. It writes tokens: the token of a
word in the vocabulary is its id, and the token of a rare word is V plus the word's first position in the source.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from common.data.batches import Tensors
from common.models.generator import MASKED_LOGIT, Generator
from common.models.layers import Encoder, Words, gru_cell
from common.padding import END, PAD, UNKNOWN, known
from common.questions.data import CASES, POSITIONS, to_copy_tokens, window_ids

_FEATURE_WIDTH = 16
_ATTENTION_WIDTH = 64
_FLOOR = 1e-20  # added to the pointer's weights, so that their logarithms are finite


class PointerGenerator(Generator):
    def __init__(
        self,
        vocab_size: int,
        tag_count: int,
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
        self.dropout = nn.Dropout(dropout)

        # The encoder reads each word's embedding together with the embeddings of its features.
        self.features = nn.ModuleDict()
        if position_feature and answer != "none":  # a word's distance from the answer would reveal the answer
            self.features["position"] = Words(POSITIONS, _FEATURE_WIDTH)
        if case_feature:
            self.features["case"] = Words(CASES, _FEATURE_WIDTH)
        if tag_feature:
            self.features["tag"] = Words(tag_count, _FEATURE_WIDTH)
        self.words = Words(vocab_size, embed_width)
        extra = _FEATURE_WIDTH * len(self.features)
        self.encoder = Encoder(self.words, width, dropout, gru=True, extra=extra)

        # The decoder's first state, and its GRU.
        self.first = nn.Linear(embed_width if answer == "enc" else width, width)
        self.from_word = nn.Linear(embed_width, 3 * width)
        self.from_context = nn.Linear(width, 3 * width, bias=False)
        self.from_state = nn.Linear(width, 3 * width, bias=False)

        # Additive attention. It also sees each source word's history: whether the word follows the one that was just
        # written, and with `coverage` how much attention it has had so far.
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

    def encode(self, inputs: Tensor) -> Tensors:
        """`inputs` is `Batch.source`, [B, 4, S]."""
        inputs = self.bucketed(inputs.mT).mT
        ids, position, case, tag = inputs.unbind(1)
        words = known(ids, self.vocab_size)
        appended = (words == END).cumsum(1) > 0  # END, and the answer after it
        if self.training:  # hide some words, so that the model learns to copy unknown words from their context
            hidden = torch.rand_like(words, dtype=torch.float) < self.dropout.p / 2
            words = words.masked_fill(hidden & (words > END), UNKNOWN)

        # Read the window, and with --answer sep the answer too.
        features = None
        if self.features:
            rows = {"position": position, "case": case, "tag": tag}
            vectors = [table(rows[name]) for name, table in self.features.items()]
            features = torch.cat(vectors, 2)
        read = words if self.answer == "sep" else words.masked_fill(appended, PAD)
        states, real, final, _ = self.encoder(read, features)

        # The decoder starts from the sum of the answer's word vectors, or from the encoder's last state.
        if self.answer == "enc":
            in_answer = appended & (words > END)
            summary = (self.words(words) * in_answer[..., None]).sum(1)
        else:
            summary = final[:, 0]

        window = window_ids(inputs)
        tokens = known(window, self.vocab_size)
        if self.gate:
            tokens = to_copy_tokens(window, window, self.vocab_size)
        memory = {
            "states": self.dropout(states),
            "keys": self.key(states),
            "padding": torch.where(real, 0.0, -torch.inf),  # added to attention's energies
            "h": self.first(summary).tanh(),
            "token_before": pad(tokens, (1, -1), value=-1),
        }
        if self.gate:
            memory |= self._copy_tables(tokens)
        return memory

    def _copy_tables(self, tokens: Tensor) -> Tensors:
        """Lookup tables that turn attention over the source's positions [B, S] into probabilities of tokens.

        A word may occur several times. `same` sums its attention, and `column` sends that sum from the word's first
        position to the word's token. The later positions go to the spare columns V + position, which `unused` masks.
        """
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        is_word = tokens != PAD
        same = tokens[:, :, None] == tokens[:, None]  # [B, S, S]
        is_first = is_word & ~same.tril(-1).any(2)
        return {
            "same": same.float(),
            "not_copyable": torch.where(is_word, 0.0, -torch.inf)[:, None],
            "unused": torch.where(is_first, 0.0, MASKED_LOGIT)[:, None],
            "column": torch.where(is_first, tokens, self.vocab_size + positions)[:, None],
        }

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {
            "h": memory["h"],
            "context": torch.zeros_like(memory["h"]),
            "covered": torch.zeros_like(memory["padding"]),
        }

    def _unroll(self, memory: Tensors, state: Tensors, previous: Tensor) -> tuple[Tensors, Tensors]:
        """Previous tokens [N, T] -> the `outputs`, and the state after the last step."""
        words = self.dropout(self.words(known(previous, self.vocab_size)))
        follows = (memory["token_before"][:, None] == previous[..., None]).float()  # source words after `previous`
        h = state["h"]
        context = state["context"]
        covered = state["covered"]

        # The GRU and its attention go token by token.
        steps = []
        from_words = self.from_word(words).unbind(1)
        histories = follows[..., None].unbind(1)
        for from_word, history in zip(from_words, histories, strict=True):
            h = gru_cell(from_word + self.from_context(context), self.from_state(h), h)

            if self.coverage:
                history = torch.cat([history, covered[..., None]], 2)
            summed = memory["keys"] + self.query(h)[:, None] + self.from_history(history)  # [N, S, A]

            # This is energy(tanh(x)), written with tanh(x) = 2 sigmoid(2x) - 1 because some CPUs compute a sigmoid ten
            # times as fast. The -1 shifts all energies equally, which the softmax ignores.
            energies = 2 * self.energy((2 * summed).sigmoid()).squeeze(2)
            attention = (energies + memory["padding"]).softmax(1)  # [N, S]
            context = (attention[:, None] @ memory["states"]).squeeze(1)
            covered = covered + attention
            steps.append((h, context, energies, attention))

        state = {"h": h, "context": context, "covered": covered}
        h, context, energies, attention = (torch.stack(parts, 1) for parts in zip(*steps, strict=True))
        outputs = {
            "words": words,
            "state": torch.cat([h, context], 2),
            "attention": attention,
        }
        if not self.gate:
            return outputs, state

        by_position = (energies + memory["not_copyable"]).softmax(2)  # [N, T, S]
        by_word = (by_position @ memory["same"]).float()
        outputs["pointer"] = (by_word + _FLOOR).log() + memory["unused"]
        outputs["column"] = memory["column"].expand_as(by_position)
        return outputs, state

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        outputs, state = self._unroll(memory, state, previous[:, None])
        outputs = {name: x[:, 0] for name, x in outputs.items()}
        return self.to_logits(outputs), state

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        """What `to_logits` needs for every step, and the `attention` [N, T, S] for the coverage loss."""
        outputs, _ = self._unroll(memory, self.start(memory, 0), previous)
        return outputs

    def to_logits(self, outputs: Tensors) -> Tensor:
        """Logits [..., V + S] of P(w) = (1 - g) * P_vocabulary(w) + g * P_pointer(w), where g = sigmoid(gate).

        Logits need not be normalised, so this returns the log of P(w) / (1 - g), which is P_vocabulary(w) +
        exp(gate) * P_pointer(w). Then only the columns of the source's S words need to change, and not all V.
        """
        state = self.dropout(outputs["state"])
        readout = self.readout(torch.cat([outputs["words"], state], -1))
        maxout = torch.maximum(*readout.chunk(2, -1))
        logits = self.head(self.dropout(self.norm(maxout)))
        if not self.gate:
            return logits

        columns = outputs["column"]
        logits = pad(logits.float(), (0, columns.shape[-1]), value=MASKED_LOGIT)
        log_probs = logits.log_softmax(-1)
        copied = self.gate(outputs["state"]) + outputs["pointer"]  # [..., S]
        mixed = log_probs.gather(-1, columns).logaddexp(copied)
        return log_probs.scatter(-1, columns, mixed)
