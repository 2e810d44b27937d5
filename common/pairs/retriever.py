"""Two towers that map queries and documents to unit vectors, whose product is their cosine."""

import torch
from torch import Tensor, nn

from common.data.placement import send
from common.models.bag_of_words import BagOfWords
from common.models.encoder import Encoder, Words
from common.padding import FIRST_WORD, trim, without_end

_ROWS = 500  # texts encoded at once, outside training


class _Tower(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(Words(vocab_size, width), width, layers=1, brnn="concat", dropout=dropout)
        self.dropout = nn.Dropout(dropout)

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
    """CoaCor's: each tower is an LSTM, with a maximum over its states."""

    def __init__(self, query_vocab_size: int, document_vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.query = _Tower(query_vocab_size, width, dropout)
        self.document = _Tower(document_vocab_size, width, dropout)


class BagRetriever(nn.Module):
    """The same with bags of words, which learn in seconds. A document's word order counts, through its pairs."""

    def __init__(self, query_words: list[str], document_words: list[str], width: int, dropout: float) -> None:
        super().__init__()
        self.query = BagOfWords(query_words, width, dropout)
        self.document = BagOfWords(document_words, width, dropout, pairs=True)

        # A word that both sides have starts with one large vector, so that it matches itself before any training.
        document_ids = {word: i for i, word in enumerate(document_words, FIRST_WORD)}
        with torch.no_grad():
            for i, word in enumerate(query_words, FIRST_WORD):
                if word in document_ids:
                    vector = 0.1 * torch.randn(width)
                    self.query.weight[i] = vector
                    self.document.weight[document_ids[word]] = vector


AnyRetriever = Retriever | BagRetriever
