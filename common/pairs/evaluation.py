"""Using a text-to-text model without training it: scoring a split, searching by its outputs, and new inputs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.checkpoint import Checkpoint
from common.data.text import space_out
from common.decoding import beam_search
from common.files import write_jsonl, write_text
from common.metrics.bleu import bleu_counts, codenn_bleu, corpus_bleu, sentence_bleu, text_counts, tokenize_13a
from common.metrics.habits import habits
from common.metrics.retrieval import pool_scores, reciprocal_rank
from common.models.generator import Generator, frozen
from common.padding import FIRST_WORD, PAD, trim, without_end
from common.pairs.build import build_networks
from common.pairs.data import PairData, Side, Split, encode_side, saved_sides
from common.pairs.files import read_pair_file
from common.pairs.retriever import Retriever
from common.report import Evaluation, one_line
from common.scoring import teacher_force

_ROWS = 250  # hypotheses decoded at once
_SAMPLES = 5


def _tokenize(text: str) -> list[str]:
    return tokenize_13a(space_out(text))


def generate(model: Generator, sources: Tensor, args: Any, target: Side, mask_repeats: bool = False) -> Tensor:
    """The best output for each source [N, S], without dropout: [N, max_length], in input order, on the host."""
    order, device = (sources != PAD).sum(1).argsort(stable=True), next(model.parameters()).device
    search = (args.eval_beam_size, target.max_length, mask_repeats or args.mask_repeats)

    def best(index: Tensor) -> Tensor:
        return beam_search(model, model.encode(trim(sources[order[index]]).to(device)), *search)[:, 0].cpu()

    with frozen(model):
        return torch.cat(ranks.spread(best, ranks.chunks(len(order), _ROWS // args.eval_beam_size)))[order.argsort()]


def constant_output(data: PairData) -> str:
    """The one text with the best sentence BLEU on some training references, built word by word."""
    refs = trim(without_end(data.train.refs[:: max(1, len(data.train) // 200)]))
    words, text = torch.arange(FIRST_WORD, len(data.target))[:60, None], torch.zeros(0, dtype=torch.long)
    tried = []
    for _ in range(min(data.target.max_length, 20)):
        options = torch.cat([text.expand(len(words), -1), words], 1)
        scores = sentence_bleu(bleu_counts(options.expand(len(refs), -1, -1), refs)).mean(0)
        text = options[scores.argmax()]
        tried.append((scores.max().item(), replace(data.target, subwords=None).decode(text[None])[0]))
    print(f"The constant baseline always writes: {max(tried)[1]}")
    return max(tried)[1]


def _perplexity(model: Generator, split: Split) -> float:
    def sums(index: Tensor) -> Tensor:
        batch = split.batch(index)
        log_prob = teacher_force(model, model.encode(batch.inputs), batch.labels, forbid=False).log_prob()
        return torch.stack([log_prob.sum(), (batch.labels != PAD).sum()]).cpu()

    with frozen(model):
        total, count = torch.stack(ranks.spread(sums, ranks.chunks(len(split), _ROWS // 4))).sum(0)
    return (-total.double() / count).exp().item()


def search_scores(retriever: Retriever, queries: Tensor, documents: Tensor, pool_size: int) -> Tensor:
    """Cosines [N, pool] of each query with its own document, then with the rest of its pool."""
    with frozen(retriever):
        return pool_scores(retriever.query.many(queries), retriever.document.many(documents), pool_size).cpu()


def evaluate(
    model: Generator, split: Split, args: Any, target: Side, constant: str, retrievers: dict[str, Retriever]
) -> Evaluation:
    """Every BLEU times 100, against the references' original text. A `retriever` gives `mrr`, a `judge` `judge_mrr`."""
    tokens, refs = generate(model, split.inputs, args, target), [example["refs"] for example in split.examples]
    texts, tokenize = target.decode(tokens), str.split if target.tokenized else _tokenize
    counts, constants = text_counts(texts, refs, tokenize), [constant] * len(split)
    each = {}
    for name, retriever in retrievers.items():
        words = target.as_words(tokens)
        found = reciprocal_rank(search_scores(retriever, words, split.sources, args.pool_size))
        each[f"{name}_mrr".removeprefix("retriever_")] = found.double() * (words[:, 0] >= FIRST_WORD)
    each |= {"sentence_bleu": 100 * sentence_bleu(counts), "codenn_bleu": 100 * codenn_bleu(texts, refs)}
    scores = {
        "bleu": 100 * corpus_bleu(counts.sum(0)).item(),
        "constant_bleu": 100 * corpus_bleu(text_counts(constants, refs, tokenize).sum(0)).item(),
        **{name: values.mean().item() for name, values in each.items()},
        "constant_codenn_bleu": 100 * codenn_bleu(constants, refs).mean().item(),
        "perplexity": _perplexity(model, split),
        **habits(tokens, [text.split() for text in texts]),
    }
    rows: list[dict[str, Any]] = [
        {"id": example["id"], "text": texts[i], "src": example["src"], "refs": refs[i]}
        | {name: values[i].item() for name, values in each.items()}
        | {"bleu_counts": counts[i].int().tolist()}
        for i, example in enumerate(split.examples)
    ]
    samples = [
        {
            "id": str(row["id"]),
            "input": one_line(row["src"]),
            "output": row["text"],
            "reference": one_line(row["refs"][0]),
        }
        for row in rows[:_SAMPLES]
    ]
    corpus = f"corpus, tok:{'none' if target.tokenized else '13a'}"
    return Evaluation(scores, rows, samples, {"bleu": corpus, "constant_bleu": corpus, "sentence_bleu": "add-one"})


def write_outputs(folder: Path, name: str, rows: list[dict[str, Any]]) -> None:
    """The rows as JSON Lines, their texts alone for sacrebleu, and ids and texts for CodeNN's scorer."""
    write_jsonl(folder / f"{name}.jsonl", rows)
    write_text(folder / f"{name}.txt", "".join(f"{row['text']}\n" for row in rows))
    write_text(folder / f"{name}.tsv", "".join(f"{one_line(str(row['id']))}\t{row['text']}\n" for row in rows))


def predict(args: Any, init: Checkpoint, sizes: dict[str, Any], device: torch.device, folder: Path) -> None:
    """Write an output for every input in `args.predict`. A blank input gets a blank output."""
    source, target = saved_sides(args, init)
    model = build_networks(args, sizes, source, target, init, device).generator
    examples = read_pair_file(Path(args.predict), need_refs=False)
    sources = source.inputs([example["src"] for example in examples], "inputs")
    if sources is None:
        sources = source.known(encode_side(source, [[example["src"]] for example in examples], "inputs")[:, 0])
    pairs = zip(examples, target.decode(generate(model, sources, args, target)), strict=True)
    rows = [{"id": e["id"], "text": text if e["src"].strip() else "", "src": e["src"]} for e, text in pairs]
    write_outputs(folder, "predictions", rows)
    print(f"Wrote {len(rows):,} outputs to {folder / 'predictions.txt'}")
