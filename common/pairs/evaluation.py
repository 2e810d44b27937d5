"""Scoring a text-to-text model on a split, and writing its outputs."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from common import ranks
from common.data.placement import send
from common.data.ragged import Ragged
from common.data.splits import Example
from common.decoding import beam_search
from common.files import write_jsonl, write_text
from common.metrics.bleu import TOKENIZERS, bleu_counts, codenn_bleu, corpus_bleu, sentence_bleu, text_counts
from common.metrics.habits import habits
from common.metrics.retrieval import pool_scores, reciprocal_rank
from common.metrics.rouge import text_rouge_l
from common.models.generator import Generator, frozen
from common.models.hugging_face import rows_at_once
from common.padding import FIRST_WORD, PAD, without_end
from common.pairs.data import LONGEST_REFERENCE, PairData, Side, Split
from common.pairs.retriever import AnyRetriever
from common.report import Evaluation, one_line
from common.scoring import teacher_force

_ROWS = 250  # hypotheses decoded at once
_SHOWN = 5  # examples that every evaluation shows

# The search for the constant baseline
_CONSTANT_EXAMPLES = 200  # it is fitted to about so many
_CONSTANT_REFS = 5  # and to at most so many references of each
_CONSTANT_WORDS = 60  # the most frequent ones are tried
_CONSTANT_LENGTH = 20


class DecodingFlags(Protocol):
    eval_beam_size: int
    mask_repeats: bool


class _EvaluationFlags(DecodingFlags, Protocol):
    pool_size: int

    @property
    def bleu_variant(self) -> str: ...  # read-only, so that a script may narrow it to its choices


def generate(
    model: Generator,
    sources: Ragged,
    args: DecodingFlags,
    target: Side,
    mask_repeats: bool = False,
    sampled_at_once: int | None = None,
) -> Tensor:
    """The best output for each source, without dropout: [N, max_length], in input order, on the host.

    `sampled_at_once` are the samples of a micro-batch, which bound a pretrained generator's memory here too.
    """
    device = next(model.parameters()).device
    mask_repeats = mask_repeats or args.mask_repeats
    order = sources.lengths.argsort(stable=True)  # so that sources of a like length share a batch

    def best_outputs(index: Tensor) -> Tensor:
        memory = model.encode(send(sources[order[index]][:, 0], device))
        beams = beam_search(model, memory, args.eval_beam_size, target.max_length, mask_repeats)
        return beams[:, 0].cpu()

    chunks = ranks.chunks(len(order), rows_at_once(model, _ROWS, sampled_at_once) // args.eval_beam_size)
    with frozen(model):
        outputs = torch.cat(ranks.spread(best_outputs, chunks))
    return outputs[order.argsort()]


def constant_output(data: PairData) -> str:
    """The one text with the best sentence BLEU on some training references, built word by word."""
    if not data.train.has_refs:
        return ""
    target = replace(data.target, subwords=None)
    stride = max(1, len(data.train) // _CONSTANT_EXAMPLES)
    sentences = []
    for example in data.train.examples[::stride]:
        sentences.append([target.split(ref) for ref in example["refs"][:_CONSTANT_REFS]])
    refs = target.ragged(sentences, LONGEST_REFERENCE * target.max_length)
    chunks = [without_end(refs[index]) for index in refs.chunks(len(refs))]  # a long reference pads few others

    words = torch.arange(FIRST_WORD, len(target))[:_CONSTANT_WORDS, None]
    text = torch.zeros(0, dtype=torch.long)
    tried = []
    for _ in range(min(target.max_length, _CONSTANT_LENGTH)):
        options = torch.cat([text.expand(len(words), -1), words], 1)  # the text so far, and one more word
        counts = torch.cat([bleu_counts(options.expand(len(chunk), -1, -1), chunk) for chunk in chunks])
        scores = sentence_bleu(counts).mean(0)
        text = options[scores.argmax()]
        tried.append((scores.max().item(), target.decode(text[None])[0]))

    _, best_text = max(tried)
    print(f"constant_bleu scores this fixed output, which no model wrote: {best_text}")
    return best_text


def _perplexity(model: Generator, split: Split, sampled_at_once: int | None) -> float:
    def sums(index: Tensor) -> Tensor:
        batch = split.batch(index)
        log_prob = teacher_force(model, model.encode(batch.inputs), batch.labels, forbid=False).log_prob()
        return torch.stack([log_prob.sum(), (batch.labels != PAD).sum()]).cpu()

    chunks = ranks.chunks(len(split), rows_at_once(model, _ROWS, sampled_at_once) // 4)
    with frozen(model):
        log_prob, token_count = torch.stack(ranks.spread(sums, chunks)).sum(0)
    return (-log_prob.double() / token_count).exp().item()


def search_scores(retriever: AnyRetriever, queries: Tensor, documents: Tensor, pool_size: int) -> Tensor:
    """Cosines [N, pool] of each query with its own document, then with the rest of its pool."""
    with frozen(retriever):
        query_vectors = retriever.query.many(queries)
        document_vectors = retriever.document.many(documents)
        return pool_scores(query_vectors, document_vectors, pool_size).cpu()


def _shown(row: dict[str, Any]) -> dict[str, str]:
    shown = {"id": str(row["id"]), "input": one_line(row["src"]), "output": row["text"].replace("\n", "\\n")}
    if "refs" in row:
        shown["reference"] = one_line(row["refs"][0])
    return shown


def evaluate_outputs(
    model: Generator, split: Split, args: DecodingFlags, target: Side, sampled_at_once: int | None = None
) -> Evaluation:
    """The outputs, and the scores that need no references."""
    tokens = generate(model, split.inputs, args, target, sampled_at_once=sampled_at_once)
    texts = target.decode(tokens)
    rows = []
    for example, text in zip(split.examples, texts, strict=True):
        rows.append({"id": example["id"], "text": text, "src": example["src"]})
    scores = habits(tokens, [text.split() for text in texts])
    return Evaluation(scores, rows, [_shown(row) for row in rows[:_SHOWN]])


def evaluate(
    model: Generator,
    split: Split,
    args: _EvaluationFlags,
    target: Side,
    constant: str,
    retrievers: dict[str, AnyRetriever],
    sampled_at_once: int | None = None,
) -> Evaluation:
    """BLEU and ROUGE-L times 100, against the references' original text.

    A `retriever` gives `mrr`, and a `judge` `judge_mrr`.
    """
    if not split.has_refs:
        return evaluate_outputs(model, split, args, target, sampled_at_once)
    tokens = generate(model, split.inputs, args, target, sampled_at_once=sampled_at_once)
    texts = target.decode(tokens)
    refs = [example["refs"] for example in split.examples]
    tokenize = TOKENIZERS[split.bleu_tokenizer]
    counts = text_counts(texts, refs, tokenize)

    # The scores that each example has.
    per_example = {}
    for name, retriever in retrievers.items():
        words = target.as_words(tokens)
        rank_scores = reciprocal_rank(search_scores(retriever, words, split.sources, args.pool_size))
        has_words = words[:, 0] >= FIRST_WORD
        key = "mrr" if name == "retriever" else f"{name}_mrr"
        per_example[key] = rank_scores.double() * has_words
    per_example["sentence_bleu"] = 100 * sentence_bleu(counts)
    per_example["rouge_l"] = 100 * text_rouge_l(texts, refs, tokenize).double()
    if split.is_code or args.bleu_variant == "codenn":
        per_example["codenn_bleu"] = 100 * codenn_bleu(texts, refs)

    # Those of the whole split, beside what the constant output would get.
    constants = [constant] * len(split)
    constant_counts = text_counts(constants, refs, tokenize)
    scores = {
        "bleu": 100 * corpus_bleu(counts.sum(0)).item(),
        "constant_bleu": 100 * corpus_bleu(constant_counts.sum(0)).item(),
        **{name: values.mean().item() for name, values in per_example.items()},
        "constant_sentence_bleu": 100 * sentence_bleu(constant_counts).mean().item(),
    }
    if "codenn_bleu" in scores:
        scores["constant_codenn_bleu"] = 100 * codenn_bleu(constants, refs).mean().item()
    scores["perplexity"] = _perplexity(model, split, sampled_at_once)
    scores |= habits(tokens, [text.split() for text in texts])

    rows = []
    for i, example in enumerate(split.examples):
        row = {"id": example["id"], "text": texts[i], "src": example["src"], "refs": refs[i]}
        row |= {name: values[i].item() for name, values in per_example.items()}
        row["bleu_counts"] = counts[i].int().tolist()
        rows.append(row)

    corpus = f"corpus, tok:{split.bleu_tokenizer}"
    variants = {"bleu": corpus, "constant_bleu": corpus, "sentence_bleu": "add-one"}
    return Evaluation(scores, rows, [_shown(row) for row in rows[:_SHOWN]], variants)


def _cell(value: object) -> str:
    """A cell that a spreadsheet takes for no formula, and that opens no quotation."""
    text = one_line(str(value))
    if text.startswith(("=", "+", "-", "@")):
        return f"'{text}"
    if text.startswith('"'):
        return '"' + text.replace('"', '""') + '"'
    return text


def write_outputs(
    folder: Path, name: str, predictions: list[dict[str, Any]], rows: list[Example] | None = None
) -> None:
    """The predictions as JSON Lines, their texts alone for sacrebleu, and ids and texts for CodeNN's scorer.

    The last two have a line for each of the `rows` of the user's file. It is blank for a row that was left out.
    """
    lines = [(prediction["id"], prediction["text"]) for prediction in predictions]
    if rows:
        text_of = {prediction["src"]: prediction["text"] for prediction in predictions}
        lines = [(row["id"], text_of.get(row["src"], "")) for row in rows]
    write_jsonl(folder / f"{name}.jsonl", predictions)
    write_text(folder / f"{name}.txt", "".join(f"{one_line(text)}\n" for _, text in lines))
    write_text(folder / f"{name}.tsv", "".join(f"{_cell(row_id)}\t{_cell(text)}\n" for row_id, text in lines))


def write_annotations(folder: Path, name: str, split: Split, texts: list[str]) -> None:
    """The text that the generator wrote for each example of a split, for a search index."""
    rows = [{"id": example["id"], "text": text} for example, text in zip(split.examples, texts, strict=True)]
    write_jsonl(folder / f"annotations_{name}.jsonl", rows)
