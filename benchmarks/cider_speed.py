"""Times the CIDEr-D reward on one thread, beside ruotianluo/cider's cached scorer if given its checkout.

    python -m benchmarks.cider_speed --data flickr8k --peer ../cider

The candidates are real captions of other images, about as long as samples and as varied.
"""

import math
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from common.captions.files import read_captions
from common.captions.toy import toy_captions
from common.cli import launch
from common.data.text import RULES, Vocabulary, caption_words
from common.errors import InputError
from common.metrics.cider import CiderD


@dataclass
class Args:
    data: Path | None = None
    """a caption file or folder (default: the toy task)"""
    peer: Path | None = None
    """a checkout of github.com/ruotianluo/cider"""
    images: int = 50
    """images in a batch, with 5 candidates each"""
    batches: int = 30
    """batches to take the median over; each is new, so that no cache is warm for it"""


def _strings(rows: Tensor) -> list[str]:
    return [" ".join(str(i) for i in row if i) for row in rows.tolist() if any(row)]


def _peer(checkout: Path, refs: Tensor) -> Callable[[Tensor, Tensor], Callable[[], Tensor]]:
    """The peer's scorer with document frequencies ready. Turning ids into its strings is left out of its time."""
    if not (checkout / "pyciderevalcap").is_dir():
        raise InputError(f"--peer {checkout}: not a checkout of ruotianluo/cider")
    sys.path.insert(0, str(checkout))
    from pyciderevalcap.ciderD import ciderD, ciderD_scorer

    texts, scorer = [_strings(rows) for rows in refs], ciderD.CiderD()
    counts = Counter(gram for image in texts for gram in {g for text in image for g in ciderD_scorer.precook(text)})
    cached = scorer.cider_scorer  # as if it had loaded them from its cache file
    cached.df_mode, cached.ref_len = "cached", math.log(len(refs))
    cached.document_frequency = defaultdict(float, counts)

    def prepare(candidates: Tensor, images: Tensor) -> Callable[[], Tensor]:
        truth = dict(enumerate(texts[i] for i in images.repeat_interleave(candidates.shape[1])))
        rows = [{"image_id": i, "caption": [text]} for i, text in enumerate(_strings(candidates.flatten(0, 1)))]
        return lambda: torch.from_numpy(scorer.compute_score(truth, rows)[1])

    return prepare


def main(args: Args) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    examples = (read_captions(args.data) if args.data else toy_captions()[0])["train"]
    words = [[caption_words(ref, RULES, characters=False) for ref in example["refs"]] for example in examples]
    refs = Vocabulary([]).encode(words)
    cider_d, peer = CiderD(refs), _peer(args.peer, refs) if args.peer else None
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(args.batches):
        images = torch.randint(len(refs), (args.images,))
        candidates = refs[torch.randint(len(refs), (args.images, 5)), 0, :20].long()
        calls = {"seqrl": partial(cider_d, candidates, images)} | ({"peer": peer(candidates, images)} if peer else {})
        scores = []
        for name, call in calls.items():
            start = time.perf_counter()
            scores.append(call().flatten().float())
            seconds[name].append(time.perf_counter() - start)
        if peer:
            torch.testing.assert_close(*scores, atol=1e-5, rtol=0)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {1000 * median:.1f} ms for {5 * args.images} captions")
    if peer:
        print(f"{medians['peer'] / medians['seqrl']:.1f} times as fast, with the same scores to 1e-5")


if __name__ == "__main__":
    launch(main, Args)
