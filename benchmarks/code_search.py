"""CoaCor's claim, tested from outside: do generated annotations help real questions to find code?

    python -m benchmarks.code_search runs/mine

Each test snippet's real title is a query, which should find that snippet among --pool-size. A snippet's score mixes two
cosines with the query: the code's, under the run's retriever, and its annotation's, under a frozen sentence encoder.
The annotation's share of the mix is chosen on validation. For each encoder, judged.json gets two mean reciprocal ranks:
    search_ENCODER:      of the mix;
    annotation_ENCODER:  of the annotations alone.
Its stages are the annotations before and after RL, and four controls:
    code_alone:        the retriever, with nothing mixed in;
    second_retriever:  the run's other retriever is mixed in, in place of annotations;
    rare_words:        the annotation is the snippet's rarest words;
    code_as_text:      the annotation is the snippet itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import tyro
from torch import Tensor

from benchmarks.run_groups import Record, finished_run
from common import load
from common.checkpoint import Checkpoint
from common.cli import launch
from common.data.batches import Tensors
from common.errors import InputError
from common.metrics.text_stats import text_stats
from common.pairs.predict import Predictor
from common.pairs.retriever import Retriever, pool_scores, reciprocal_rank
from common.pairs.splits import Side
from examples.title_reward import SentenceEncoder

ENCODERS = {  # each one's model, and the prefix that it expects before a text
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", ""),
    "e5": ("intfloat/e5-small-v2", "query: "),
}
STAGES = ("before_rl", "after_rl", "code_alone", "second_retriever", "rare_words", "code_as_text")
_RARE_WORDS = 8


@dataclass
class Args:
    run: tyro.conf.Positional[str]
    """a finished run of a2c_seq2seq.py with --reward retrieval"""
    stages: tuple[str, ...] = STAGES
    """the annotations and controls to score"""
    bf16: bool = False
    """run the sentence encoders in bfloat16"""


def rare_words(code: str, source: Side, target: Side) -> str:
    """The snippet's words that are rarest in the training titles. A vocabulary lists its most frequent words first."""
    words = set(source.split(code))
    rarest_first = [word for word in reversed(target.words) if word in words]
    return " ".join(rarest_first[:_RARE_WORDS])


def mixed_ranks(first: Tensors, second: Tensors) -> Tensor:
    """Two searches' cosines [N, pool] by split -> the reciprocal ranks [N] of their mix on the test split."""

    def ranks(split: str, weight: float) -> Tensor:
        # Some encoders' cosines lie much closer together than others', so each search is scaled to the same spread.
        start, end = (cosines[split] / cosines["valid"].std().clamp(min=1e-9) for cosines in (first, second))
        return reciprocal_rank(start.lerp(end, weight))

    weights = [twentieths / 20 for twentieths in range(21)]
    best_weight = max(weights, key=lambda weight: ranks("valid", weight).mean().item())
    return ranks("test", best_weight)


def _search_code(run: Record, name: str, predictor: Predictor, splits: dict[str, list[Any]]) -> Tensors:
    """The cosines [N, pool] of the titles and the snippets, by split, under the run's retriever of that name."""
    source, target = predictor.source, predictor.target
    is_bag = run.args["retriever_model"] == "bag"
    retriever = Retriever(target.words, source.words, run.args["retriever_width"], 0, is_bag)
    Checkpoint.load(run.path / "best.pt").restore(**{name: retriever})
    cosines = {}
    for split, rows in splits.items():
        queries = target.input_ids([row["refs"][0] for row in rows])
        snippets = source.input_ids([row["src"] for row in rows])
        cosines[split] = retriever.search(queries, snippets, run.args["pool_size"])
    return cosines


def main(args: Args) -> None:
    run = finished_run(args.run)
    if run.args.get("reward") != "retrieval":
        raise InputError(f"{run.path}: not a run of a2c_seq2seq.py with --reward retrieval")
    if unknown := set(args.stages) - set(STAGES):
        raise InputError(f"--stages {min(unknown)}: there are only {', '.join(STAGES)}")
    splits = {"valid": run.rows("predictions_valid"), "test": run.rows("after_rl")}
    supervised = load(run.path / "xe.pt")
    by_code = _search_code(run, "retriever", supervised, splits)

    annotators: dict[str, Callable[[list[Any]], list[str]]] = {
        "before_rl": lambda rows: supervised.generate([row["src"] for row in rows]),
        "after_rl": lambda rows: [row["text"] for row in rows],
        "rare_words": lambda rows: [rare_words(row["src"], supervised.source, supervised.target) for row in rows],
        "code_as_text": lambda rows: [row["src"] for row in rows],
    }
    encoders = {name: SentenceEncoder(model, prefix, args.bf16) for name, (model, prefix) in ENCODERS.items()}

    @cache
    def titles(encoder: str, split: str) -> Tensor:
        return encoders[encoder]([row["refs"][0] for row in splits[split]])

    judged = {}
    for stage in args.stages:
        ranks = {}
        stats = {}
        if stage in annotators:
            annotations = {split: annotators[stage](rows) for split, rows in splits.items()}
            stats = text_stats(annotations["test"])
            for name, encode in encoders.items():
                by_annotation = {}
                for split, texts in annotations.items():
                    by_annotation[split] = pool_scores(titles(name, split), encode(texts), run.args["pool_size"])
                ranks[f"search_{name}"] = mixed_ranks(by_code, by_annotation)
                ranks[f"annotation_{name}"] = reciprocal_rank(by_annotation["test"])
        else:  # no encoder takes part, so every encoder's column is the same
            mixed_in = _search_code(run, "judge", supervised, splits) if stage == "second_retriever" else by_code
            ranks = dict.fromkeys([f"search_{name}" for name in encoders], mixed_ranks(by_code, mixed_in))

        means = {name: values.mean().item() for name, values in ranks.items()}
        examples = {name: values.tolist() for name, values in ranks.items()}
        judged[stage] = {"scores": means | stats, "examples": examples | {"id": [row["id"] for row in splits["test"]]}}
        print(f"{stage:18}", *(f"{name} {mean:.3f}" for name, mean in means.items()), sep="  ")
    run.add_judged(judged)


if __name__ == "__main__":
    launch(main, Args)
