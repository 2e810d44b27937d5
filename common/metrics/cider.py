"""CIDEr-D (Vedantam et al., 2015), equal to the COCO scorer's."""

import math
import warnings

import torch
from torch import Tensor

from common.metrics.ngrams import ORDERS, match_ngrams
from common.padding import PAD, trim

_SIGMA = 6.0
_BASE = 2**31  # an n-gram's key is (the rank of its first n - 1 words) * _BASE + its last word: exact in 64 bits


class CiderD:
    """Scores candidates against `references` [images, R, L], which also give the document frequencies.

    An image with fewer than R references has rows of padding. END is a word like any other: leave it in
    both candidates and references, or take it out of both.
    """

    def __init__(self, references: Tensor, device: torch.device | None = None) -> None:
        images, per_image, _ = references.shape
        if images < 2:
            warnings.warn("CIDEr-D is always 0 on one image: every n-gram is in every document", stacklevel=2)
        device = device or references.device
        self._references, self._unseen = references.to(device), math.log(images)
        self._keys, self._idf, norms = [], [], []
        rows = references.flatten(0, 1)
        row, position = (rows != PAD).nonzero().T
        rank = torch.zeros_like(row)
        for order in range(ORDERS):
            word = torch.nn.functional.pad(rows, (0, order))[row, position + order]
            row, position, key = (x[word != PAD] for x in (row, position, rank * _BASE + word))
            keys, rank = key.unique(return_inverse=True)
            pairs, count = (row * _BASE + rank).unique(return_counts=True)  # (reference, n-gram)
            documents = (pairs // _BASE // per_image * _BASE + pairs % _BASE).unique() % _BASE
            idf = (self._unseen - documents.bincount(minlength=len(keys)).double().log()).float()
            idf[idf < 1e-12] = 0  # in every document: exactly 0, however the two logarithms were rounded
            norms.append(idf.new_zeros(len(rows)).index_add_(0, pairs // _BASE, (count * idf[pairs % _BASE]) ** 2))
            # A last entry above every key stands for all unseen n-grams.
            self._keys.append(torch.cat([keys, keys.new_tensor([2**63 - 1])]).to(device))
            self._idf.append(torch.cat([idf, idf.new_tensor([self._unseen])]).to(device))
        self._norms = torch.stack(norms).sqrt().unflatten(1, (images, per_image)).to(device)  # [ORDERS, images, R]

    def _weights(self, rows: Tensor) -> Tensor:
        """The idf of the n-gram at each position: [N, T] -> [ORDERS, T, N]."""
        words = torch.nn.functional.pad(rows, (0, ORDERS)).T.contiguous()
        rank, weights = torch.zeros_like(words[:-ORDERS], dtype=torch.long), []
        for order, (keys, idf) in enumerate(zip(self._keys, self._idf, strict=True)):
            key = rank * _BASE + words[order : order - ORDERS]
            rank = torch.searchsorted(keys, key)
            rank = rank.masked_fill(keys.take(rank) != key, len(keys) - 1)
            weights.append(idf.take(rank))
        return torch.stack(weights)

    def __call__(self, candidates: Tensor, images: Tensor) -> Tensor:
        """candidates [B, K, T] for the images numbered [B] -> [B, K], from 0 to 10. Papers print 100 times that."""
        candidates, references = trim(candidates), trim(self._references[images])
        own, theirs = match_ngrams(candidates, references)
        squares = self._weights(candidates.flatten(0, 1))[:, :, None] ** 2  # [ORDERS, T, 1, B * K]
        # These sums run over positions, so an n-gram that occurs `own` times is met `own` times.
        dot = (torch.minimum(own, theirs) * theirs * (squares / own.clamp(min=1))).sum(1)  # [ORDERS, R, B * K]
        norm = (squares * own).sum(1).sqrt()
        shape = candidates.shape[:2]
        norms = norm.unflatten(2, shape) * self._norms[:, images].mT[..., None]
        cosine = (dot.unflatten(2, shape) / norms.clamp(min=1e-20)).mean(0)  # [R, B, K]
        lengths = (references != PAD).sum(-1).T[..., None]  # [R, B, 1]
        penalty = torch.exp(-(((candidates != PAD).sum(-1) - lengths) ** 2) / (2 * _SIGMA**2))
        return 10 * (cosine * penalty).sum(0) / (lengths > 0).sum(0).clamp(min=1)
