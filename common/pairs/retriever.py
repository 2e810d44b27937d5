"""A two-tower retriever, which scores a query against a document by the cosine of their vectors."""

import torch
from torch import Tensor, nn

from common.models.generator import frozen
from common.models.layers import BagOfWords, Encoder, Words
from common.padding import FIRST_WORD, Rows, pad_rows, send, without_end
from common.progress import progress

_BATCH_SIZE = 500  # texts encoded at once, outside training


def reciprocal_rank(scores: Tensor) -> Tensor:
    """scores [..., pool], with the right answer first -> [...]. The right answer loses ties."""
    rank = (scores >= scores[..., :1]).sum(-1)
    return 1 / rank.clamp(min=1)


def pool_scores(queries: Tensor, documents: Tensor, size: int) -> Tensor:
    """The cosines [N, size] of each query [N, D] with a pool of documents [N, D], its own document first.

    A pool is a block of consecutive documents. If the last block is short, it is filled up from the one before it.
    """
    size = min(size, len(queries))
    rows = torch.arange(len(queries))[:, None]
    block_start = (rows // size * size).clamp(max=len(queries) - size)
    pools = block_start + (rows - block_start + torch.arange(size)) % size  # a block, starting at the query's own
    columns = [(queries * documents[column]).sum(1) for column in pools.T]
    return torch.stack(columns, 1)


class _Tower(nn.Module):
    """CoaCor's text encoder: an LSTM, with max pooling over its states."""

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
    """The towers `query` and `document` each map texts [N, T] to unit vectors [N, width].

    They are LSTMs, or with `bag` bags of words, which learn in seconds. The document's bag also counts bigrams.
    """

    query: _Tower | BagOfWords
    document: _Tower | BagOfWords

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

        # A word that is in both vocabularies starts with the same vector in both towers, so it matches from the start.
        document_ids = {word: i for i, word in enumerate(document_words, FIRST_WORD)}
        for i, word in enumerate(query_words, FIRST_WORD):
            if word in document_ids:
                vector = 0.1 * torch.randn(width)
                self.query.weight.data[i] = vector
                self.document.weight.data[document_ids[word]] = vector

    def vectors(self, tower: nn.Module, texts: Rows) -> Tensor:
        """One tower's vectors [N, width] for any number of texts, without dropout or gradients."""
        device = next(self.parameters()).device
        parts = []
        with frozen(self):
            for start in progress(range(0, len(texts), _BATCH_SIZE), "encoding for retrieval"):
                tokens = pad_rows(texts[start : start + _BATCH_SIZE])
                parts.append(tower(send(tokens, device)))
        return torch.cat(parts)

    def search(self, queries: Rows, documents: Rows, pool_size: int) -> Tensor:
        """Encode the texts, and return their `pool_scores` [N, pool_size] on the CPU."""
        query_vectors = self.vectors(self.query, queries).cpu()
        document_vectors = self.vectors(self.document, documents).cpu()
        return pool_scores(query_vectors, document_vectors, pool_size)
