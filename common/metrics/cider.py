"""CIDEr-D (Vedantam et al., 2015), equal to the COCO scorer's."""

import math
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from common.data.batches import Example
from common.data.text import Vocabulary, caption_words, choose_splitting
from common.metrics.ngrams import ORDERS, match_ngrams
from common.padding import PAD, Groups, chunks, pad_groups

_SIGMA = 6.0
_BASE = 2**31  # two numbers below it make one key, first * _BASE + second, which is exact in 64 bits
_LAST_KEY = _BASE**2


class CiderD:
    """Scores candidates against `references`, which also give the document frequencies. On one image, all get 0.

    END is a word like any other: leave it in both candidates and references, or take it out of both.
    """

    def __init__(self, references: Groups, device: torch.device | None = None) -> None:
        counts = torch.tensor(list(map(len, references)), dtype=torch.long)
        rows = list(chain(*references))
        lengths = torch.tensor(list(map(len, rows)), dtype=torch.long)
        ids = torch.from_numpy(np.fromiter(chain(*rows), np.int64))
        image_of_row = torch.repeat_interleave(counts)
        row_ends = lengths.cumsum(0)
        unseen_idf = math.log(max(1, len(references)))  # a run that only evaluates has no training references

        # For each occurrence of an n-gram: its reference, where it starts, and its rank among the n-grams.
        row = torch.repeat_interleave(lengths)
        start = torch.arange(len(row))
        rank = torch.zeros_like(row)
        self._keys = []
        self._idf = []
        squared_norms = []
        for order in range(ORDERS):
            # An n-gram's key joins the rank of its first n - 1 words to its last word.
            fits = start + order < row_ends[row]
            row = row[fits]
            start = start[fits]
            occurrences = rank[fits] * _BASE + ids[start + order]
            keys, rank = occurrences.unique(return_inverse=True)

            # An image's references together are one document.
            with_image = image_of_row[row] * _BASE + rank
            in_documents = with_image.unique() % _BASE
            frequency = in_documents.bincount(minlength=len(keys))
            idf = (unseen_idf - frequency.double().log()).float()
            idf[idf < 1e-12] = 0  # in every document: exactly 0, however the two logarithms were rounded

            # Each distinct n-gram of each reference, and how often it occurs there.
            pairs, count = (row * _BASE + rank).unique(return_counts=True)
            squares = (count * idf[pairs % _BASE]) ** 2
            sums = torch.zeros(len(lengths)).index_add_(0, pairs // _BASE, squares)
            squared_norms.append(sums)

            # A last entry above every key stands for all unseen n-grams.
            self._keys.append(pad(keys, (0, 1), value=_LAST_KEY).to(device))
            self._idf.append(pad(idf, (0, 1), value=unseen_idf).to(device))

        self._norms = torch.stack(squared_norms).sqrt().to(device)  # [ORDERS, all references]
        self._first_row = (counts.cumsum(0) - counts).to(device)  # [images]

    def _weights(self, rows: Tensor) -> Tensor:
        """The idf of the n-gram at each position: [N, T] -> [ORDERS, T, N]."""
        steps = rows.shape[1]
        words = pad(rows.long(), (0, ORDERS)).T.contiguous()
        key = words[:steps]
        weights = []
        for order, (keys, idf) in enumerate(zip(self._keys, self._idf, strict=True), 1):
            rank = torch.searchsorted(keys, key)
            is_unseen = keys.take(rank) != key
            rank.masked_fill_(is_unseen, len(keys) - 1)
            weights.append(idf.take(rank))
            key = words[order : order + steps].add(rank, alpha=_BASE)
        return torch.stack(weights)

    def _reference_norms(self, images: Tensor, per_image: int) -> Tensor:
        """[ORDERS, R, B, 1]. A row of padding gets some other row's norm, which is harmless: it matches nothing."""
        slots = torch.arange(per_image, device=images.device)
        rows = self._first_row[images, None] + slots  # [B, R]
        rows = rows.clamp(max=self._norms.shape[1] - 1)
        return self._norms[:, rows].mT[..., None]

    def _new_norms(self, references: Tensor) -> Tensor:
        """Like `_reference_norms`, for references that the scorer was not built from."""
        counts, _ = match_ngrams(references, references[:, :1])
        weights = self._weights(references.flatten(0, 1))
        norms = (weights**2 * counts[:, :, 0]).sum(1).sqrt()  # [ORDERS, B * R]
        return norms.unflatten(1, references.shape[:2]).mT[..., None]

    def __call__(self, candidates: Tensor, images: Tensor | None, references: Tensor) -> Tensor:
        """candidates [B, K, T] for the images numbered [B], whose `references` are [B, R, L] -> [B, K], from 0 to 10.

        Papers print 100 times that. Without `images`, the references may be any.
        """
        shape = candidates.shape[:2]

        # The cosine of tf-idf vectors, with the candidate's counts clipped to the reference's.
        # The sums run over positions, so an n-gram that occurs `own` times is divided by `own`.
        own, theirs = match_ngrams(candidates, references)
        weights = self._weights(candidates.flatten(0, 1))
        squares = weights[:, :, None] ** 2  # [ORDERS, T, 1, B * K]
        clipped = torch.minimum(own, theirs)
        terms = clipped * theirs * (squares / own.clamp(min=1))
        dot = terms.sum(1).unflatten(2, shape)  # [ORDERS, R, B, K]
        own_norms = (squares * own).sum(1).sqrt().unflatten(2, shape)
        if images is None:
            their_norms = self._new_norms(references)
        else:
            their_norms = self._reference_norms(images, references.shape[1])
        norms = own_norms * their_norms
        cosine = (dot / norms.clamp(min=1e-20)).mean(0)  # [R, B, K]

        # A Gaussian penalty on the difference in length, and then the mean over the real references.
        lengths = (references != PAD).sum(-1).T[..., None]  # [R, B, 1]
        difference = (candidates != PAD).sum(-1) - lengths
        penalty = torch.exp(-(difference**2) / (2 * _SIGMA**2))
        real_references = (lengths > 0).sum(0).clamp(min=1)
        return 10 * (cosine * penalty).sum(0) / real_references


class TextCiderD:
    """CIDEr-D on strings, as a reward: (texts, examples) -> each text's score against its example's `refs`.

    `references` has each training image's captions, which give the document frequencies. With `end_token`, the end
    of a text counts as a word, so a reward cannot be raised by stopping in mid-phrase. Reported scores leave it out.
    """

    def __init__(self, references: list[list[str]], end_token: bool = False) -> None:
        self._end_token = end_token
        self._splitting: dict[str, Any] = choose_splitting(chain(*references))
        groups = list(map(self._words, references))
        words = {word: None for group in groups for caption in group for word in caption}
        self._vocabulary = Vocabulary(list(words))
        self._cider_d = CiderD(self._ids(groups))

    def _words(self, texts: list[str]) -> list[list[str]]:
        return [caption_words(text, **self._splitting) for text in texts]

    def _ids(self, groups: list[list[list[str]]]) -> Groups:
        ids = self._vocabulary.ids(groups)  # each ends with END
        return ids if self._end_token else [[row[:-1] for row in group] for group in ids]

    def __call__(self, texts: list[str], examples: list[Example]) -> list[float]:
        pairs = zip(texts, examples, strict=True)
        groups = self._ids([self._words([text, *example["refs"]]) for text, example in pairs])
        for group, example in zip(groups, examples, strict=True):
            if self._end_token and example.get("truncated"):  # a text that was cut has no end
                group[0] = group[0][:-1]
        scores = []
        for index in chunks(groups, 250):
            ids = pad_groups([groups[i] for i in index])
            scores += self._cider_d(ids[:, :1], None, ids[:, 1:]).flatten().tolist()
        return scores
