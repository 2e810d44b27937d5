"""A small retriever that finds photos by their captions, for the discriminability reward and for `finds_photo`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, normalize

from common.captions.data import Batch, Split
from common.captions.networks import pool
from common.data.batches import stable_hash
from common.models.layers import BagOfWords
from common.padding import PAD, Rows, pad_groups, pad_rows
from common.progress import progress

_WIDTH = 256
_SCALE = 15  # logits are cosines times this
_DROPOUT = 0.2
_EPOCHS = 12
_BATCH_SIZE = 256  # photos, each with up to 5 captions
_LR = 5e-3


def _even_sample(count: int, most: int) -> Tensor:
    size = min(count, most)
    return torch.arange(size) * count // size


class PhotoRetriever(nn.Module):
    """A bag of words against a linear map of the photo's features. It does not see word order.

    It is a function of the training split and the seed. So it is fitted anew whenever a run starts or resumes, to at
    most 20,000 photos, and no checkpoint holds it.
    """

    def __init__(self, train: Split, seed: int) -> None:
        super().__init__()
        index = _even_sample(len(train), 20_000)
        summaries = train.pooled(index)
        device = summaries.device
        torch.manual_seed(stable_hash(seed, "retriever"))
        self.caption = BagOfWords(train.vocabulary.words, _WIDTH, _DROPOUT).to(device)
        self.project = nn.Linear(summaries.shape[1], _WIDTH).to(device)

        # Each reference should pick its own photo out of the batch.
        optimizer = torch.optim.Adam(self.parameters(), eps=1e-5, fused=True)
        batches: list[Tensor] = []
        for _ in range(_EPOCHS):
            batches += torch.randperm(len(index)).split(_BATCH_SIZE)
        for step, batch in enumerate(progress(batches, "Fitting the retriever")):
            groups = [train.refs[i][:5] for i in index[batch]]
            refs = pad_groups(groups)[..., : train.max_length].to(device)
            captions = self.caption(refs.flatten(0, 1))
            logits = _SCALE * captions @ self.photo(summaries[batch]).T  # [B * refs, B]
            labels = torch.arange(len(refs), device=device)
            labels = labels[:, None].where(refs[..., 0] != PAD, -1)
            cross_entropy(logits, labels.flatten(), ignore_index=-1).backward()
            optimizer.param_groups[0]["lr"] = _LR * (1 - step / len(batches))
            optimizer.step()
            optimizer.zero_grad()
        self.requires_grad_(False).eval()

        # The training photos that a caption must tell its own photo from.
        rivals = _even_sample(len(index), 2000)
        self._rivals = index[rivals].to(device)
        self._rival_vectors = self.photo(summaries[rivals])

    def photo(self, summaries: Tensor) -> Tensor:
        return normalize(self.project(dropout(summaries, _DROPOUT, self.training)))

    def log_prob(self, batch: Batch, tokens: Tensor) -> Tensor:
        """log p(photo | caption) for a training batch's captions [B, K, T], among the photo and its rivals: [B, K]."""
        captions = self.caption(tokens.flatten(0, 1))
        captions = captions.unflatten(0, tokens.shape[:2])  # [B, K, width]
        photos = self.photo(pool(batch.inputs))
        own = captions @ photos[..., None]  # [B, K, 1]
        is_own = batch.images[:, None, None] == self._rivals
        others = captions @ self._rival_vectors.T  # [B, K, R]
        others = others.masked_fill(is_own, -torch.inf)
        logits = _SCALE * torch.cat([own, others], 2)
        return logits.log_softmax(2)[..., 0]

    def finds_photo(self, split: Split, tokens: Rows) -> Tensor:
        """1 for each caption that is nearer to its own photo than to every other of the split, and else 0."""
        photos = self.photo(split.pooled(torch.arange(len(split))))
        captions = self.caption(pad_rows(tokens).to(photos.device))
        cosines = captions @ photos.T
        as_near = cosines >= cosines.diagonal()[:, None]
        return (as_near.sum(1) == 1).float()
