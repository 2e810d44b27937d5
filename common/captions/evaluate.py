"""A captioner's scores, as the COCO scorer computes them."""

import math

import torch
from torch import Tensor

from common.captions.data import Split
from common.captions.retriever import PhotoRetriever
from common.evaluation import Evaluation, decode_and_score, make_evaluation
from common.metrics.bleu import bleu_counts, coco_bleu
from common.metrics.cider import CiderD
from common.metrics.rouge import rouge_l
from common.models.generator import Generator
from common.padding import Groups, chunks, known, pad_groups, pad_rows, without_end
from common.rewards import Reward


def _without_end(groups: Groups) -> Groups:
    return [[row[:-1] for row in group] for group in groups]


def training_cider_d(train: Split, count_end_token: bool) -> CiderD:
    """CIDEr-D for a reward, which weighs n-grams by their frequency in the training references."""
    return CiderD(train.refs if count_end_token else _without_end(train.refs), train.device)


def best_constant_caption(train: Split) -> list[int]:
    """Of about 200 training captions, the one with the best CIDEr-D as the caption of every image."""
    if not train:
        return []
    stride = math.ceil(len(train) / 200)
    groups = []
    for group in _without_end(train.refs[::stride]):
        groups.append([row[: train.max_length] for row in group[:5]])
    refs = pad_groups(groups)
    captions = known(refs[:, 0], len(train.vocabulary))
    candidates = captions.expand(len(refs), -1, -1)
    scores = CiderD(groups)(candidates, torch.arange(len(refs)), refs)  # [N, N]
    scores.fill_diagonal_(0)  # a caption would win on its own image
    return captions[scores.mean(0).argmax()].tolist()


def _coco_scores(split: Split, captions: list[list[int]], constant: list[int]) -> list[Tensor]:
    """For each image: its caption's CIDEr-D, ROUGE-L and counts for BLEU, and the constant caption's CIDEr-D."""
    groups = _without_end(split.refs)
    cider_d = CiderD(groups)
    parts = []
    for index in chunks(groups, 250):
        refs = pad_groups([groups[i] for i in index])
        rows = [row for i in index for row in (captions[i], constant)]
        both = without_end(pad_rows(rows)).unflatten(0, (-1, 2))  # [N, 2, T]
        own = both[:, :1]
        own_cider, constant_cider = (100 * cider_d(both, torch.tensor(index), refs)).unbind(1)
        parts.append((own_cider, 100 * rouge_l(own, refs)[:, 0], bleu_counts(own, refs)[:, 0], constant_cider))
    return [torch.cat(column).double() for column in zip(*parts, strict=True)]


def evaluate_captions(
    model: Generator,
    split: Split,
    beam_size: int,
    constant: list[int],
    reward: Reward | None = None,
    retriever: PhotoRetriever | None = None,
) -> Evaluation:
    """The COCO scorer's metrics times 100. They leave out the end token, and weigh n-grams by the split's references.

    The scores also have `constant_cider_d` for the `constant` caption, `reward` with a reward, and `finds_photo`
    with a retriever.
    """
    decoded = decode_and_score(model, split, beam_size, split.max_length, reward)
    cider, rouge, counts, constant_cider = _coco_scores(split, decoded.tokens, constant)
    columns = {
        "id": [example["id"] for example in split.examples],
        "text": decoded.texts,
        **decoded.rewards,
        "cider_d": cider.tolist(),
        "rouge_l": rouge.tolist(),
        "bleu4": (100 * coco_bleu(counts)[:, 3]).tolist(),
    }
    if retriever:
        columns["finds_photo"] = retriever.finds_photo(split, decoded.tokens).tolist()

    bleus = coco_bleu(counts.sum(0)).tolist()
    scores = {f"bleu{order}": 100 * bleu for order, bleu in enumerate(bleus, 1)}
    if constant:
        scores["constant_cider_d"] = constant_cider.mean().item()
    scores["xe_loss"] = decoded.xe_loss
    references = [example["refs"][0] for example in split.examples]
    return make_evaluation(columns, scores, decoded.truncated, [""] * len(split), references)
