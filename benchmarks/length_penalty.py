"""A control for RL on BLEU: beam search with a length penalty.

    python -m benchmarks.length_penalty runs/mine

Plain beam search prefers short outputs, which BLEU punishes. So some of RL's gain could come from length alone.
This decodes the supervised model of a run of a2c_seq2seq.py with a beam that ranks by log p / length ** alpha.
It chooses alpha on validation, and adds the test scores to judged.json as the stage `length_penalty`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import tyro
from torch import Tensor

from benchmarks.run_groups import finished_run
from common import load
from common.cli import Positive, launch
from common.data.batches import Columns, Tensors
from common.errors import InputError
from common.evaluation import OUTPUTS_AT_ONCE
from common.metrics import bleu
from common.metrics.text_stats import text_stats
from common.models.generator import Generator, take_rows
from common.padding import END, PAD, START
from common.pairs.predict import Predictor
from common.pairs.splits import Batch, Split


@dataclass
class Args:
    run: tyro.conf.Positional[str]
    """a finished run of a2c_seq2seq.py"""
    beam_size: Positive[int] = 5
    """the width of the beam"""
    alphas: tuple[float, ...] = (0.5, 1.0, 1.5)
    """the exponents to try. 0 is plain beam search, and 1 ranks by the mean log-probability of a token"""


@torch.no_grad()
def penalised_beam_search(model: Generator, memory: Tensors, k: int, max_length: int, alpha: float) -> Tensor:
    """Each input's best output [B, max_length]. At every step, the K best by log p / length ** alpha are kept."""
    memory = {name: x.repeat_interleave(k, 0) for name, x in memory.items()}
    state = model.start(memory, max_length)
    any_tensor = next(iter(memory.values()))
    rows = torch.arange(len(any_tensor), device=any_tensor.device)
    first_row = rows[::k, None]  # of each input
    token = torch.full_like(rows, START)
    tokens = token.new_full((len(rows), max_length), PAD)
    ended = torch.zeros_like(rows, dtype=torch.bool)
    totals = torch.where(rows % k == 0, 0, -torch.inf)  # log p. Each input starts with a single hypothesis

    for t in range(max_length):
        logits, state = model.step(memory, state, token, t)
        log_probs = model.sampling_logits(logits).log_softmax(1)
        log_probs[ended] = -torch.inf  # an ended hypothesis can only add PAD, which costs nothing
        log_probs[ended, PAD] = 0

        gains, words = log_probs.topk(min(k, log_probs.shape[1]))  # [B * K, choices]
        candidates = totals[:, None] + gains
        lengths = (tokens != PAD).sum(1) + ~ended
        penalised = candidates / lengths[:, None] ** alpha
        best = penalised.view(len(first_row), -1).topk(k).indices  # [B, K]

        parent = (first_row + best // words.shape[1]).flatten()
        choice = (best % words.shape[1]).flatten()
        totals = candidates[parent, choice]
        token = words[parent, choice]
        state = take_rows(state, parent)
        tokens = tokens[parent]
        tokens[:, t] = token
        ended = (token == END) | (token == PAD)
        if ended.all():
            break
    return tokens[::k]


def _evaluate(predictor: Predictor, rows: list[Any], beam_size: int, alpha: float) -> dict[str, Any]:
    """Decode the inputs of a run's predictions again. The result has the form of a stage in judged.json."""
    model = predictor.model
    split = Split("held-out", rows, predictor.source, predictor.target, predictor.subwords, predictor.device)

    def decode(batch: Batch) -> Columns:
        best = penalised_beam_search(model, model.encode(batch.inputs), beam_size, split.target.max_length, alpha)
        return {"text": batch.texts(best[:, None])}

    with torch.no_grad():
        texts = split.map_batches(decode, OUTPUTS_AT_ONCE // beam_size, f"Decoding with alpha {alpha}")["text"]
    refs = [row["refs"] for row in rows]
    tokenizer = bleu.choose_tokenizer((ref for group in refs for ref in group), split.target.tokenized)
    counts = bleu.text_counts(texts, refs, bleu.TOKENIZERS[tokenizer])
    return {
        "scores": {"bleu": 100 * bleu.corpus_bleu(counts.sum(0)).item(), "alpha": alpha} | text_stats(texts),
        "examples": {"id": [row["id"] for row in rows], "text": texts, "bleu_counts": counts.int().tolist()},
    }


def main(args: Args) -> None:
    run = finished_run(args.run)
    predictor = load(run.path / "xe.pt")
    if not isinstance(predictor, Predictor) or "bleu" not in run.scores("before_rl"):
        raise InputError(f"{run.path}: not a run of a2c_seq2seq.py on data with references")

    valid = run.rows("predictions_valid")
    by_alpha = {alpha: _evaluate(predictor, valid, args.beam_size, alpha)["scores"]["bleu"] for alpha in args.alphas}
    alpha = max(args.alphas, key=by_alpha.__getitem__)
    test = _evaluate(predictor, run.rows("after_rl"), args.beam_size, alpha)
    run.add_judged({"length_penalty": test})

    for tried, score in by_alpha.items():
        print(f"alpha {tried}: validation BLEU {score:.2f}")
    print(f"With alpha {alpha}, test BLEU is {test['scores']['bleu']:.2f}")


if __name__ == "__main__":
    launch(main, Args)
