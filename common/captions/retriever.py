"""A small retriever that finds photos by their captions, for the discriminability reward and for `finds_photo`.

It is a function of the training split and the seed. So it is fitted anew whenever a run starts or resumes, in a few
seconds, and no checkpoint holds it.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, normalize

from common.captions.data import Batch, CaptionData, Images
from common.captions.show_tell import pool, pool_images
from common.data.splits import stable_hash
from common.models.bag_of_words import BagOfWords
from common.padding import PAD

_WIDTH = 256
_SCALE = 15  # logits are cosines times this
_DROPOUT = 0.2
_EPOCHS = 12
_BATCH_SIZE = 256  # photos, each with up to _MOST_REFS captions
_MOST_REFS = 5
_LR = 5e-3
_MOST_PHOTOS = 20_000  # it learns from an even sample of a larger split
_MOST_RIVALS = 2_000  # the training photos that a caption must tell its own photo from


def _even_sample(count: int, most: int) -> Tensor:
    size = min(count, most)
    return torch.arange(size) * count // size


class PhotoRetriever(nn.Module):
    """A bag of words against a linear map of the photo's features. It does not see word order."""

    rivals: Tensor  # [R]: numbers in the training split
    rival_vectors: Tensor  # [R, width]

    def __init__(self, words: list[str], summary_width: int) -> None:
        super().__init__()
        self.caption = BagOfWords(words, _WIDTH, _DROPOUT)
        self.project = nn.Linear(summary_width, _WIDTH)

    def photo(self, summaries: Tensor) -> Tensor:
        return normalize(self.project(dropout(summaries, _DROPOUT, self.training)))

    @torch.no_grad()
    def log_prob(self, batch: Batch, tokens: Tensor) -> Tensor:
        """log p(photo | caption) for a training batch's captions [B, K, T], among the photo and its rivals: [B, K]."""
        captions = self.caption(tokens.flatten(0, 1)).unflatten(0, tokens.shape[:2])  # [B, K, width]
        photos = self.photo(pool(batch.features))
        own = captions @ photos[..., None]  # [B, K, 1]
        is_own = batch.images[:, None, None] == self.rivals
        others = (captions @ self.rival_vectors.T).masked_fill(is_own, -torch.inf)  # [B, K, R]
        logits = _SCALE * torch.cat([own, others], 2)
        return logits.log_softmax(2)[..., 0]

    @torch.no_grad()
    def finds_photo(self, images: Images, tokens: Tensor) -> Tensor:
        """Whether each caption [N, T] is nearer to its own photo than to every other of these N images."""
        numbers = torch.arange(len(images))
        photos = self.photo(pool_images(images, numbers))
        captions = self.caption.many(tokens)
        found = []
        for chunk in numbers.to(photos.device).split(_BATCH_SIZE):
            cosines = captions[chunk] @ photos.T
            own = cosines.gather(1, chunk[:, None])
            found.append((cosines >= own).sum(1) == 1)
        return torch.cat(found).cpu()


def _contrastive_loss(retriever: PhotoRetriever, summaries: Tensor, refs: Tensor) -> Tensor:
    """Each reference [B, refs, T] should pick its own photo out of the batch."""
    photos, rows, _ = refs.shape
    captions = retriever.caption(refs.flatten(0, 1))
    logits = _SCALE * captions @ retriever.photo(summaries).T  # [B * refs, B]
    labels = torch.arange(photos, device=refs.device).repeat_interleave(rows)
    is_real = refs[..., 0].flatten() != PAD
    losses = cross_entropy(logits, labels, reduction="none")
    return (losses * is_real).sum() / is_real.sum()


def fit_retriever(data: CaptionData, seed: int) -> PhotoRetriever:
    """Train it on the training split's references, and freeze it. Every rank makes the same one."""
    train = data.train
    index = _even_sample(len(train), _MOST_PHOTOS)
    summaries = pool_images(train, index)
    refs = train.refs.cut(train.max_length)

    torch.manual_seed(stable_hash(seed, "retriever"))
    retriever = PhotoRetriever(data.vocabulary.words, summaries.shape[1]).to(train.device)
    optimizer = torch.optim.Adam(retriever.parameters(), eps=1e-5, fused=True)
    batches = [batch for _ in range(_EPOCHS) for batch in torch.randperm(len(index)).split(_BATCH_SIZE)]
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = _LR * (1 - step / len(batches))
        batch_refs = refs[index[batch]][:, :_MOST_REFS].to(train.device)
        loss = _contrastive_loss(retriever, summaries[batch.to(train.device)], batch_refs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    retriever.requires_grad_(False).eval()

    rivals = _even_sample(len(index), _MOST_RIVALS)
    retriever.register_buffer("rivals", index[rivals].to(train.device))
    retriever.register_buffer("rival_vectors", retriever.photo(summaries[rivals.to(train.device)]))
    return retriever
