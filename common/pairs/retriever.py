"""Two towers that map queries and documents to unit vectors, whose product is their cosine, and their ranking."""

from typing import Any

import torch
from torch import Tensor, nn

from common.models.generator import frozen
from common.models.layers import BagOfWords, Encoder, Words
from common.padding import FIRST_WORD, Rows, pad_rows, send, without_end

_ROWS = 500  # texts encoded at once, outside training


def reciprocal_rank(scores: Tensor) -> Tensor:
    """scores [..., pool], with the right answer first -> [...]. A tie counts against it."""
    rank = (scores >= scores[..., :1]).sum(-1)
    return 1 / rank.clamp(min=1)


def pool_scores(queries: Tensor, documents: Tensor, size: int) -> Tensor:
    """Each query [N, D] against its own document [N, D] and then the others of its pool -> [N, size].

    Pools are consecutive blocks. A short last block borrows from the one before it, so nothing is left out.
    """
    size = min(size, len(queries))
    rows = torch.arange(len(queries))[:, None]
    block_start = (rows // size * size).clamp(max=len(queries) - size)
    pools = block_start + (rows - block_start + torch.arange(size)) % size  # each wraps around its block
    columns = [(queries * documents[column]).sum(1) for column in pools.T]
    return torch.stack(columns, 1)


class _Tower(nn.Module):
    """CoaCor's: an LSTM, with a maximum over its states."""

    def __init__(self, words: list[str], width: int, dropout: float) -> None:
        super().__init__()
        table = Words(FIRST_WORD + len(words), width)
        self.encoder = Encoder(table, width, dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        states, real, _, _ = self.encoder(without_end(tokens))
        states = states.masked_fill(~real[..., None], -torch.inf)
        pooled = states.max(1).values
        centred = pooled - pooled.mean(1, keepdim=True)
        return nn.functional.normalize(self.dropout(centred))


class Retriever(nn.Module):
    """Each tower maps texts [N, T] to [N, width]. Bags of words learn in seconds, and see a document's word pairs."""

    query: Any
    document: Any

    def __init__(
        self,
        query_words: list[str],
        document_words: list[str],
        width: int,
        dropout: float,
        bag: bool,
    ) -> None:
        super().__init__()
        if not bag:
            self.query = _Tower(query_words, width, dropout)
            self.document = _Tower(document_words, width, dropout)
            return
        self.query = BagOfWords(query_words, width, dropout)
        self.document = BagOfWords(document_words, width, dropout, True)

        # A word that both bags have starts with one large vector, so that it matches itself before any training.
        document_ids = {word: i for i, word in enumerate(document_words, FIRST_WORD)}
        for i, word in enumerate(query_words, FIRST_WORD):
            if word in document_ids:
                vector = 0.1 * torch.randn(width)
                self.query.weight.data[i] = vector
                self.document.weight.data[document_ids[word]] = vector

    def vectors(self, tower: nn.Module, texts: Rows) -> Tensor:
        """Those of any number of texts, without dropout or gradients."""
        device = next(self.parameters()).device
        parts = []
        with frozen(self):
            for start in range(0, len(texts), _ROWS):
                tokens = pad_rows(texts[start : start + _ROWS])
                parts.append(tower(send(tokens, device)))
        return torch.cat(parts)

    def search(self, queries: Rows, documents: Rows, pool_size: int) -> Tensor:
        """`pool_scores` of texts, on the host."""
        query_vectors = self.vectors(self.query, queries).cpu()
        document_vectors = self.vectors(self.document, documents).cpu()
        return pool_scores(query_vectors, document_vectors, pool_size)
