"""Captioning a split and scoring it, and handing captions to an own reward as text."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.captions.data import Batch, CaptionData, Images, Split
from common.captions.retriever import PhotoRetriever
from common.data.text import Vocabulary, caption_text
from common.decoding import beam_search
from common.files import write_json
from common.metrics.bleu import bleu_counts, coco_bleu
from common.metrics.cider import CiderD
from common.metrics.habits import habits
from common.metrics.rouge import rouge_l
from common.models.generator import Generator, frozen
from common.own_reward import OwnReward
from common.padding import PAD, UNKNOWN, without_end
from common.report import Evaluation, one_line
from common.scoring import teacher_force

Reward = Callable[[Batch, Tensor], Tensor]  # a batch and its captions [B, K, T] -> rewards [B, K]
_ROWS = 250  # captions that are decoded or scored at once
_IMAGES_FORCED = 32  # images whose references are teacher-forced at once
_SAMPLES = 5  # captions that every evaluation shows
_CONSTANT_IMAGES = 200  # the constant caption is chosen on at most so many
_CONSTANT_REFS = 5  # and on so many references of each


def best_captions(model: Generator, images: Images, beam_size: int, max_length: int) -> Tensor:
    """The best caption of each image, without dropout: [images, max_length], on the host."""

    def caption(index: Tensor) -> Tensor:
        memory = model.encode(images.features(index))
        return beam_search(model, memory, beam_size, max_length)[:, 0].cpu()

    chunks = ranks.chunks(len(images), _ROWS // beam_size)
    with frozen(model):
        return torch.cat(ranks.spread(caption, chunks))


def _score(tokens: Tensor, split: Split) -> tuple[Tensor, Tensor, Tensor]:
    """For each image's caption: CIDEr-D [N] and ROUGE-L [N] times 100, and the counts for BLEU [N, 9]."""
    refs = split.refs.without_end()
    cider_d = CiderD(refs)
    cider, rouge, counts = [], [], []
    for index in refs.chunks(_ROWS):
        captions = without_end(tokens[index, None])  # [B, 1, T]
        chunk_refs = refs[index]
        cider.append(cider_d(captions, index, chunk_refs)[:, 0])
        rouge.append(rouge_l(captions, chunk_refs)[:, 0])
        counts.append(bleu_counts(captions, chunk_refs)[:, 0])
    return 100 * torch.cat(cider), 100 * torch.cat(rouge), torch.cat(counts).double()


def constant_caption(train: Split) -> Tensor:
    """Of some training captions, the one with the best CIDEr-D as the caption of every image: [T]."""
    index = torch.arange(0, len(train), math.ceil(len(train) / _CONSTANT_IMAGES))
    refs = without_end(train.refs.cut(train.max_length)[index][:, :_CONSTANT_REFS])  # [N, refs, T]
    captions = refs[:, 0].masked_fill(refs[:, 0] >= train.vocab_size, UNKNOWN)
    scores = CiderD(refs)(captions.expand(len(refs), -1, -1), torch.arange(len(refs)), refs)  # [N, N]
    scores.fill_diagonal_(0)  # a caption would win on its own image
    return captions[scores.mean(0).argmax()]


def _xe_loss(model: Generator, split: Split) -> float:
    """The cross-entropy of the references, for each of their tokens."""

    def sums(index: Tensor) -> Tensor:
        batch = split.batch(index)
        scored = teacher_force(model, model.encode(batch.features), batch.targets, forbid=False)
        return torch.stack([scored.log_prob().sum(), (batch.targets != PAD).sum()]).cpu()

    with frozen(model):
        parts = ranks.spread(sums, split.refs.chunks(_IMAGES_FORCED))
    log_prob, token_count = torch.stack(parts).double().sum(0)
    return (-log_prob / token_count).item()


def evaluate(
    model: Generator,
    split: Split,
    vocabulary: Vocabulary,
    beam_size: int,
    retriever: PhotoRetriever | None = None,
    constant: Tensor | None = None,
) -> Evaluation:
    """The COCO scorer's metrics times 100: no end token, and document frequencies from the split itself.

    A `retriever` adds `finds_photo`: the share of captions that find their own photo first, among the split's.
    A `constant` caption adds `constant_cider_d`.
    """
    tokens = best_captions(model, split, beam_size, split.max_length)
    words = vocabulary.decode(tokens)
    cider, rouge, counts = _score(tokens, split)

    scores = {"cider_d": cider.mean().item()}
    if constant is not None:
        constant_cider, _, _ = _score(constant.expand(len(split), -1), split)
        scores["constant_cider_d"] = constant_cider.mean().item()
    corpus_bleu = 100 * coco_bleu(counts.sum(0))
    for order, bleu in enumerate(corpus_bleu.tolist(), 1):
        scores[f"bleu{order}"] = bleu
    scores["rouge_l"] = rouge.mean().item()
    scores["xe_loss"] = _xe_loss(model, split)
    if retriever:
        found = retriever.finds_photo(split, tokens).double()
        scores["finds_photo"] = found.mean().item()
    scores |= habits(tokens, words)

    sentence_bleu = 100 * coco_bleu(counts)[:, 3]
    predictions = []
    samples = []
    for i, example in enumerate(split.examples):
        text = caption_text(words[i], **split.splitting)
        own_scores = {"cider_d": cider[i].item(), "bleu4": sentence_bleu[i].item(), "rouge_l": rouge[i].item()}
        if retriever:
            own_scores["finds_photo"] = found[i].item()
        predictions.append({"id": example["id"], "text": text, **own_scores})
        if i < _SAMPLES:
            samples.append({"id": str(example["id"]), "output": text, "reference": one_line(example["refs"][0])})
    return Evaluation(scores, predictions, samples)


def on_captions(function: OwnReward, data: CaptionData) -> Reward:
    """--reward-fn as a reward on the tokens of a training batch."""

    def reward(batch: Batch, tokens: Tensor) -> Tensor:
        captions = data.vocabulary.decode(tokens.flatten(0, 1))
        texts = [caption_text(words, **data.train.splitting) for words in captions]
        examples = [data.train.examples[i] for i in batch.images.tolist()]
        return function(texts, examples, tokens.device)

    return reward


def write_coco_results(folder: Path, predictions: list[dict[str, Any]]) -> None:
    """The file that the official COCO scorer reads."""
    results = [{"image_id": row["id"], "caption": row["text"]} for row in predictions]
    write_json(folder / "coco_results.json", results)
