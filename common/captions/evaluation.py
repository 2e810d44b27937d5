"""Using a captioner without training it: scoring a split, and captioning new images."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.captions.build import build_captioner, choose_architecture
from common.captions.data import Batch, CaptionData, Images, Split, open_images
from common.captions.features import Location
from common.checkpoint import Checkpoint
from common.data.text import Vocabulary, ptb_detokenize
from common.decoding import beam_search
from common.errors import InputError
from common.files import write_json, write_jsonl, write_text
from common.metrics.bleu import bleu_counts, coco_bleu
from common.metrics.cider import CiderD
from common.metrics.habits import habits
from common.metrics.rouge import rouge_l
from common.models.generator import Generator, frozen
from common.models.speedups import speed_up
from common.own_reward import OwnReward
from common.padding import without_end
from common.report import Evaluation, photo_page

Reward = Callable[[Batch, Tensor], Tensor]  # a batch and its captions [B, K, T] -> rewards [B, K]
_ROWS = 250  # hypotheses decoded at once
_SAMPLES = 5


def _caption(model: Generator, images: Images, beam_size: int, max_length: int) -> Tensor:
    """The best caption of each image, without dropout: [images, max_length], on the host."""

    def best(index: Tensor) -> Tensor:
        return beam_search(model, model.encode(images.features(index)), beam_size, max_length)[:, 0].cpu()

    with frozen(model):
        return torch.cat(ranks.spread(best, ranks.chunks(len(images), _ROWS // beam_size)))


def evaluate(model: Generator, split: Split, vocabulary: Vocabulary, beam_size: int) -> Evaluation:
    """The COCO scorer's metrics times 100: no end token, and document frequencies from the split itself."""
    tokens = _caption(model, split, beam_size, split.max_length)
    candidates, refs = without_end(tokens)[:, None], without_end(split.refs)
    cider_d, chunks = CiderD(refs), torch.arange(len(split)).split(_ROWS)
    cider = 100 * torch.cat([cider_d(candidates[i], i) for i in chunks])[:, 0]
    rouge = 100 * torch.cat([rouge_l(candidates[i], refs[i]) for i in chunks])[:, 0]
    counts = torch.cat([bleu_counts(candidates[i], refs[i]) for i in chunks])[:, 0].double()
    bleu = {f"bleu{n}": value for n, value in enumerate((100 * coco_bleu(counts.sum(0))).tolist(), 1)}
    words = vocabulary.decode(tokens)
    each = zip(
        split.examples, words, cider.tolist(), (100 * coco_bleu(counts)[:, 3]).tolist(), rouge.tolist(), strict=True
    )
    rows = [
        {"id": e["id"], "text": ptb_detokenize(w), "cider_d": c, "bleu4": b, "rouge_l": r} for e, w, c, b, r in each
    ]
    samples = [
        {"id": str(row["id"]), "output": row["text"], "reference": " ".join(example["refs"][0].split())}
        for row, example in zip(rows[:_SAMPLES], split.examples, strict=False)
    ]
    scores = {"cider_d": cider.mean().item(), **bleu, "rouge_l": rouge.mean().item(), **habits(tokens, words)}
    return Evaluation(scores, rows, samples)


def on_captions(function: OwnReward, data: CaptionData) -> Reward:
    def reward(batch: Batch, tokens: Tensor) -> Tensor:
        texts = list(map(ptb_detokenize, data.vocabulary.decode(tokens.flatten(0, 1))))
        return function(texts, [data.train.examples[i] for i in batch.images.tolist()], tokens.device)

    return reward


def write_coco_results(folder: Path, predictions: list[dict[str, Any]]) -> None:
    """The file that the official COCO scorer reads."""
    write_json(folder / "coco_results.json", [{"image_id": row["id"], "caption": row["text"]} for row in predictions])


def predict(args: Any, init: Checkpoint | None, device: torch.device, folder: Path) -> None:
    """Caption every image in `args.predict`, and for photos write a page that shows them."""
    if init is None or args.data or args.features or args.track:
        raise InputError("--predict needs --init, a trained model, and goes without --data, --features and --track")
    choose_architecture(args, init)
    locations = [Location.open(Path(path), "--predict") for path in args.predict]
    photos, names = locations[0].photos, list(locations[0].photos or locations[0].index)
    if not names:
        raise InputError(f"{locations[0].label}: it holds no images")
    examples = [{"id": name} for name in names]
    sources, places, _ = open_images(locations, examples, args, init, device)
    images = Images([examples[i] for i in places], sources, places, device)
    speed_up(args, model := build_captioner(init.model, init=init).to(device))
    tokens = _caption(model, images, args.eval_beam_size, args.max_length)
    texts = map(ptb_detokenize, Vocabulary(init.model["words"]).decode(tokens))
    rows = [{"id": names[i], "text": text} for i, text in zip(places, texts, strict=True)]
    write_jsonl(folder / "predictions.jsonl", rows)
    write_coco_results(folder, rows)
    if photos:
        write_text(folder / "captions.html", photo_page([(photos[row["id"]], row["id"], row["text"]) for row in rows]))
    print(f"Wrote {len(rows):,} captions to {folder / ('captions.html' if photos else 'predictions.jsonl')}")
