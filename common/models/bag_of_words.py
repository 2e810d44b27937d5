"""A text encoder for retrieval that adds up the vectors of a text's features, as fastText does."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize, pad

from common.data.placement import send
from common.padding import FIRST_WORD, PAD, trim

_STEM_LETTERS = 4
_PAIR_BUCKETS = 2**15  # pairs of words are hashed into so many vectors
_PRIME = 1_000_003
_ROWS = 500  # texts encoded at once, outside training


def _distinct(features: Tensor) -> Tensor:
    """Each row [N, F] in sorted order, with PAD in place of every repeat."""
    features = features.sort(1).values
    repeats = features == pad(features, (1, -1))
    return features.masked_fill(repeats, PAD)


class BagOfWords(nn.Module):
    """The features are a text's words, their first letters, and with `pairs` every two neighbouring words.

    Each counts once, so repeating a word changes nothing. In training, `dropout` leaves whole features out.
    """

    stems: Tensor  # [V]: the feature of each word's first letters

    def __init__(self, words: list[str], width: int, dropout: float, pairs: bool = False) -> None:
        super().__init__()
        self.dropout = dropout
        self.pairs = pairs

        # The table has the rows of the words, then those of the stems, then those of the pairs.
        vocab_size = FIRST_WORD + len(words)
        stem_numbers: dict[str, int] = {}
        stems = [PAD] * FIRST_WORD
        for word in words:
            number = stem_numbers.setdefault(word[:_STEM_LETTERS].lower(), len(stem_numbers))
            stems.append(vocab_size + number)
        self.register_buffer("stems", torch.tensor(stems), persistent=False)
        self.first_pair = vocab_size + len(stem_numbers)
        rows = self.first_pair + (_PAIR_BUCKETS if pairs else 0)
        self.weight = nn.Parameter(0.02 * torch.randn(rows, width))

    def _features(self, tokens: Tensor) -> Tensor:
        """[N, T] -> [N, F]. Special tokens, and ids past the vocabulary, give none."""
        is_word = (tokens >= FIRST_WORD) & (tokens < len(self.stems))
        words = tokens.long() * is_word
        features = [words, self.stems[words]]
        if self.pairs:
            buckets = (words[:, :-1] * _PRIME + words[:, 1:]) % _PAIR_BUCKETS
            is_pair = is_word[:, :-1] & is_word[:, 1:]
            features.append((self.first_pair + buckets) * is_pair)
        return _distinct(torch.cat(features, 1))

    def forward(self, tokens: Tensor) -> Tensor:
        """[N, T] -> unit vectors [N, width]. A text without features gives zeros."""
        features = self._features(tokens)
        if self.training:
            dropped = torch.rand(features.shape, device=features.device) < self.dropout
            features = features.masked_fill(dropped, PAD)
        return normalize(embedding_bag(features, self.weight, mode="sum", padding_idx=PAD))

    def many(self, tokens: Tensor) -> Tensor:
        """The same for any number of texts, from any device."""
        return torch.cat([self(send(trim(chunk), self.weight.device)) for chunk in tokens.split(_ROWS)])
