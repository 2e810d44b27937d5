"""Two towers that map queries and documents to unit vectors, whose product is their cosine."""

import torch
from torch import Tensor, nn

from common.data.placement import send
from common.models.encoder import Encoder, Words
from common.models.generator import Dropout
from common.padding import trim, without_end

_ROWS = 500  # texts encoded at once, outside training


class _Tower(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(Words(vocab_size, width), width, layers=1, brnn="concat", dropout=dropout)
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        """[N, T] -> [N, width]"""
        states, real, _, _ = self.encoder(without_end(tokens))
        pooled = states.masked_fill(~real[..., None], -torch.inf).max(1).values
        centred = pooled - pooled.mean(1, keepdim=True)
        return nn.functional.normalize(self.dropout(centred))

    def many(self, tokens: Tensor) -> Tensor:
        """The same for any number of texts, from any device."""
        device = self.encoder.words.weight.device
        return torch.cat([self(send(trim(chunk), device)) for chunk in tokens.split(_ROWS)])


class Retriever(nn.Module):
    def __init__(self, query_vocab_size: int, document_vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.query = _Tower(query_vocab_size, width, dropout)
        self.document = _Tower(document_vocab_size, width, dropout)
