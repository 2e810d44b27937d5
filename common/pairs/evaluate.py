"""A text-to-text generator's scores, and the files of its outputs."""

import re
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from common.data.batches import Columns
from common.data.output_files import output_files
from common.evaluation import OUTPUTS_AT_ONCE, Evaluation, decode_and_score, make_evaluation
from common.metrics import bleu
from common.metrics.rouge import text_rouge_l
from common.models.generator import Generator
from common.padding import FIRST_WORD, chunks, pad_groups, without_end
from common.pairs.data import PairData
from common.pairs.retriever import Retriever, reciprocal_rank
from common.pairs.splits import Split
from common.rewards import Reward

_CODE = re.compile(r"[={}]|\w\(|\bselect .* from ", re.IGNORECASE | re.DOTALL)


@dataclass
class BleuSettings:
    """How BLEU is reported. That is the same for every split."""

    tokenizer: str = "13a"  # sacrebleu's name for it
    codenn: bool = False  # whether CodeNN's variant is reported too
    constant: str | None = None  # one fixed output, whose scores a model should beat


def best_constant_output(train: Split) -> str:
    """A text with a high sentence BLEU on about 200 training examples, built greedily from 60 frequent words."""
    stride = max(1, len(train) // 200)
    groups = [group[:5] for group in train.refs[::stride]]
    refs = []
    for index in chunks(groups, len(groups)):
        chunk = pad_groups([groups[i] for i in index])
        refs.append(without_end(chunk))

    # Append the word that helps most, again and again. Then take the length that scored best.
    words = torch.arange(FIRST_WORD, len(train.target))[:60, None]
    text = torch.empty(0, dtype=torch.long)
    tried = []
    for _ in range(min(train.target.max_length, 20)):
        options = torch.cat([text.expand(len(words), -1), words], 1)
        counts = [bleu.bleu_counts(options.expand(len(chunk), -1, -1), chunk) for chunk in refs]
        scores = bleu.sentence_bleu(torch.cat(counts)).mean(0)
        text = options[scores.argmax()]
        tried.append((scores.max().item(), train.target.text(text.tolist())))
    return max(tried)[1]


def choose_bleu_settings(data: PairData, codenn: bool) -> BleuSettings:
    """The tokeniser suits the references' script. CodeNN's BLEU is also reported if the inputs look like code."""
    if not data.has_refs:
        return BleuSettings()
    sample = (data.train or data.test).examples[:1000]
    tokenizer = bleu.choose_tokenizer((ref for example in sample for ref in example["refs"]), data.target.tokenized)
    is_code = fmean(bool(_CODE.search(example["src"])) for example in sample) > 0.5
    return BleuSettings(tokenizer, codenn or is_code, best_constant_output(data.train) if data.train else None)


def _bleu_scores(
    texts: list[str], refs: list[list[str]], settings: BleuSettings
) -> tuple[float, dict[str, Tensor], Tensor]:
    """Corpus BLEU, each kind of sentence BLEU for every text, and every text's n-gram counts."""
    counts = bleu.text_counts(texts, refs, bleu.TOKENIZERS[settings.tokenizer])
    by_example = {"sentence_bleu": 100 * bleu.sentence_bleu(counts)}
    if settings.codenn:
        by_example["codenn_bleu"] = 100 * bleu.codenn_bleu(texts, refs)
    return 100 * bleu.corpus_bleu(counts.sum(0)).item(), by_example, counts


def _reference_scores(
    texts: list[str], refs: list[list[str]], settings: BleuSettings
) -> tuple[Columns, dict[str, float]]:
    """Each example's scores against its references, and those of the whole split."""
    scores = {}
    if settings.constant is not None:
        scores["constant_bleu"], by_example, _ = _bleu_scores([settings.constant] * len(texts), refs, settings)
        scores |= {f"constant_{name}": values.mean().item() for name, values in by_example.items()}

    scores["bleu"], by_example, counts = _bleu_scores(texts, refs, settings)
    scores |= {name: values.mean().item() for name, values in by_example.items()}
    columns: Columns = {name: values.tolist() for name, values in by_example.items()}
    columns["rouge_l"] = text_rouge_l(texts, refs, bleu.TOKENIZERS[settings.tokenizer]).tolist()
    columns["bleu_counts"] = counts.int().tolist()
    return columns, scores


def evaluate_pairs(
    model: Generator,
    split: Split,
    beam_size: int,
    settings: BleuSettings,
    *,
    mask_repeats: bool = False,
    reward: Reward | None = None,
    retrievers: dict[str, Retriever] | None = None,
    pool_size: int = 50,
    outputs_at_once: int = OUTPUTS_AT_ONCE,
) -> Evaluation:
    """`bleu`, `sentence_bleu` and `rouge_l` from 0 to 100, against the references' original text, and `perplexity`.

    With a reward, the scores also have `reward`. Each of the `retrievers` adds a score under its key: the mean
    reciprocal rank of an input among `pool_size`, with the model's output as the query.
    """
    max_length = split.target.max_length
    decoded = decode_and_score(model, split, beam_size, max_length, reward, mask_repeats, outputs_at_once)
    inputs = [example["src"] for example in split.examples]
    columns: Columns = {"id": [example["id"] for example in split.examples], "text": decoded.texts}
    columns |= decoded.rewards | {"src": inputs}
    if not split.has_refs:
        return make_evaluation(columns, {}, decoded.truncated, inputs, [""] * len(split))

    for name, retriever in (retrievers or {}).items():
        queries = split.target.input_ids(decoded.texts) if split.subwords else decoded.tokens
        has_words = torch.tensor([row[0] >= FIRST_WORD for row in queries])
        cosines = retriever.search(queries, split.sources, pool_size)
        columns[name] = (reciprocal_rank(cosines) * has_words).tolist()

    refs = columns["refs"] = [example["refs"] for example in split.examples]
    by_example, scores = _reference_scores(decoded.texts, refs, settings)
    scores["perplexity"] = torch.tensor(decoded.xe_loss).double().exp().item()
    evaluation = make_evaluation(columns | by_example, scores, decoded.truncated, inputs, [group[0] for group in refs])
    evaluation.variants = {"bleu": f"corpus, tok:{settings.tokenizer}", "sentence_bleu": "add-one"}
    return evaluation


def prediction_files(data: PairData, evaluations: dict[str, Evaluation]) -> dict[str, str]:
    """Each split's outputs, as texts by file name. The .txt and .tsv have a line for each row of the user's file."""
    files: dict[str, str] = {}
    for split, evaluation in evaluations.items():
        predictions = lines = evaluation.predictions
        if predictions and split in data.file_rows:
            lines = []
            for row_id, number in data.file_rows[split]:
                lines.append({"id": row_id, "text": "" if number is None else predictions[number]["text"]})
        name = "predictions" if split == "test" else f"predictions_{split}"
        files |= output_files(name, predictions, lines)
    return files
