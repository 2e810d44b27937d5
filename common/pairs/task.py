"""The text-to-text task: its networks, its scores and its files."""

import copy
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from common.cli import fill_in
from common.data.batches import Columns, Example, Tensors, stable_hash
from common.data.splits import Splits
from common.data.subwords import Subwords, choose_subwords
from common.data.text import RULES, default_min_count, frequent_words, is_tokenized, join_words, split_words
from common.errors import InputError, NoOutputs
from common.files import json_lines, numbered_lines, read_text, write_text
from common.metrics import bleu
from common.metrics.rouge import text_rouge_l
from common.models.pretrained import build_pretrained
from common.padding import FIRST_WORD, chunks, pad_groups, without_end
from common.pairs.data import Batch, Side, Split, split_examples
from common.pairs.files import PairReader, as_input
from common.pairs.retriever import Retriever, reciprocal_rank
from common.pairs.seq2seq import Seq2Seq
from common.pairs.toy import toy_pairs
from common.report import Evaluation, Stages, one_line
from common.task import Task

_SHAPE = ("embed_width", "layers", "brnn", "attention", "input_feeding", "modern")  # the actor's and the critic's
_SIZE_OWNERS = {"critic_width": "critic", "retriever_width": "retriever", "retriever_model": "retriever"}
_CODE = re.compile(r"[={}]|\w\(|\bselect .* from ", re.IGNORECASE | re.DOTALL)


def _cell(value: object) -> str:
    """A cell that a spreadsheet takes for no formula, and that opens no quotation."""
    text = one_line(value)
    if text.startswith('"'):
        return '"' + text.replace('"', '""') + '"'
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _output_files(name: str, predictions: list[Example], rows: list[Example]) -> dict[str, str]:
    """The predictions as JSON Lines, their texts alone for sacrebleu, and ids and texts for CodeNN's scorer.

    The last two have a line for each of the `rows` of the user's file. It is blank for a row that was left out.
    """
    text_of = {prediction["src"]: prediction["text"] for prediction in predictions}
    lines = [(row["id"], row.get("written", text_of.get(row["src"], ""))) for row in rows]
    return {
        f"{name}.jsonl": json_lines(predictions),
        f"{name}.txt": "".join(f"{one_line(text)}\n" for _, text in lines),
        f"{name}.tsv": "".join(f"{_cell(row_id)}\t{_cell(text)}\n" for row_id, text in lines),
    }


class TextToText(Task):
    """Its `networks` are the generator, and any of `critic`, `retriever` and `judge` that a script adds."""

    rows: Splits  # the splits that the user gave, with every row of their files
    has_refs: bool

    def build(self, generator_class: Any) -> Any:
        args = self.args
        source, target = self.description["source"], self.description["target"]
        fill_in(args, max_source_length=source["max_length"], max_length=target["max_length"], fields=())
        self.source = Side(source, args.max_source_length)
        self.target = Side(target, args.max_length)
        self.subwords = Subwords(self.description["pretrained"]) if "pretrained" in self.description else None
        if self.subwords:
            return build_pretrained(generator_class, self.subwords, self.init, args)
        return self._seq2seq(generator_class or Seq2Seq, len(self.target), "width")

    def _seq2seq(self, kind: Any, output_tokens: int, width: str, **options: bool) -> Seq2Seq:
        sizes = self.description["architecture"]
        if not issubclass(kind, Seq2Seq):
            raise InputError(f"{kind.__name__} is a pretrained generator. Name its model with --model")
        shape = {name: sizes[name] for name in _SHAPE}
        return kind((len(self.source), output_tokens), self.args.dropout, sizes[width], **shape, **options)

    def build_critic(self) -> Seq2Seq:
        """It reads the inputs in words, and the outputs in the actor's tokens. Both then get their starting weights."""
        args = self.args
        output_tokens = len(self.model.never) if self.subwords else len(self.target)
        critic = self._seq2seq(Seq2Seq, output_tokens, "critic_width", critic=True)
        for network in [] if self.init else [critic] if self.subwords else [self.model, critic]:
            for module in network.modules() if args.init_range else ():
                for weight in [] if isinstance(module, nn.LayerNorm) else module.parameters(recurse=False):
                    nn.init.uniform_(weight, -args.init_range, args.init_range)
            if args.source_vectors:
                _set_word_vectors(network.encoder.words, Path(args.source_vectors), self.source)
            if args.target_vectors and not self.subwords:
                _set_word_vectors(network.words, Path(args.target_vectors), self.target)
        return self.helper("critic", critic)

    def build_retriever(self, name: str, documents: Side) -> Retriever:
        """One that finds those documents by the references."""
        args = self.args
        bag = args.retriever_model == "bag"
        return self.helper(name, Retriever(self.target.words, documents.words, args.retriever_width, args.dropout, bag))

    def annotate(self, folder: Path | None) -> dict[str, Split]:
        """Every split with the generator's outputs as its sources. They repeat no token, and also go to the folder."""
        annotated = {}
        for name, split in {"train": self.train, **self.held_out}.items():
            texts = self.write(split, self.args.eval_beam_size, mask_repeats=True)["text"]
            annotated[name] = copy.copy(split)
            annotated[name].sources = self.target.as_read(self.target.encode([[text] for text in texts]))
            if folder:
                rows = [{"id": row["id"], "text": text} for row, text in zip(split.examples, texts, strict=True)]
                write_text(folder / f"annotations_{name}.jsonl", json_lines(rows))
        return annotated

    @cached_property
    def _constant(self) -> str:
        """The one text with the best sentence BLEU on some training references, built from 60 frequent words."""
        groups = [group[:5] for group in self.train.refs[:: max(1, len(self.train) // 200)]]
        refs = [without_end(pad_groups([groups[i] for i in index])) for index in chunks(groups, len(groups))]
        words = torch.arange(FIRST_WORD, len(self.target))[:60, None]
        text = words[:0, 0]
        tried = []
        for _ in range(min(self.target.max_length, 20)):
            options = torch.cat([text.expand(len(words), -1), words], 1)  # the text so far, and one more word
            counts = torch.cat([bleu.bleu_counts(options.expand(len(chunk), -1, -1), chunk) for chunk in refs])
            scores = bleu.sentence_bleu(counts).mean(0)
            text = options[scores.argmax()]
            tried.append((scores.max().item(), join_words(self.target.decode(text.tolist()), self.target.tokenized)))
        return max(tried)[1]

    def score_batch(self, batch: Batch, memory: Tensors, tokens: Tensor) -> Tensors:
        return super().score_batch(batch, memory, tokens) | {"words": batch.words(tokens)}

    def score(self, split: Split, each: Columns, tokens: list[list[int]], fit: dict[str, float]) -> Evaluation:
        """BLEU and ROUGE-L times 100, against the references' original text, beside those of the constant output."""
        words = each.pop("words")
        each["src"] = [example["src"] for example in split.examples]
        if not self.has_refs:
            return self.evaluation(split, each, {})
        for name, key in {"retriever": "mrr", "judge": "judge_mrr"}.items():
            if name in self.networks:
                ranks = reciprocal_rank(self.networks[name].search(words, split.sources, self.args.pool_size))
                each[key] = (ranks * torch.tensor([row[0] >= FIRST_WORD for row in words])).tolist()

        sample = self.train.examples[:1000]
        tokenizer = bleu.choose_tokenizer((ref for example in sample for ref in example["refs"]), self.target.tokenized)
        is_code = fmean(bool(_CODE.search(example["src"])) for example in sample) > 0.5
        refs = each["refs"] = [example["refs"] for example in split.examples]
        scores = {}
        for prefix, texts in {"constant_": [self._constant] * len(split), "": each["text"]}.items():
            counts = bleu.text_counts(texts, refs, bleu.TOKENIZERS[tokenizer])
            own = {"sentence_bleu": 100 * bleu.sentence_bleu(counts)}
            if is_code or self.args.bleu_variant == "codenn":
                own["codenn_bleu"] = 100 * bleu.codenn_bleu(texts, refs)
            scores[f"{prefix}bleu"] = 100 * bleu.corpus_bleu(counts.sum(0)).item()
            scores |= {prefix + name: values.mean().item() for name, values in own.items()}
        own |= {"rouge_l": text_rouge_l(texts, refs, bleu.TOKENIZERS[tokenizer]), "bleu_counts": counts.int()}
        each |= {name: values.tolist() for name, values in own.items()}
        scores["perplexity"] = torch.tensor(fit["xe_loss"]).double().exp().item()
        return self.evaluation(split, each, scores, bleu=f"corpus, tok:{tokenizer}", sentence_bleu="add-one")

    def shown(self, example: Example) -> tuple[str, str]:
        return example["src"], example["refs"][0] if self.has_refs else ""

    def closing_files(self, stages: Stages) -> dict[str, str]:
        files = {}
        for split, evaluation in stages["after_rl"].items():
            rows = self.rows.get(split, evaluation.predictions)[: self.args.eval_limit]
            files |= _output_files(f"predictions_{split}".removesuffix("_test"), evaluation.predictions, rows)
        return files

    def _texts(self, examples: list[Example]) -> list[str]:
        texts = self.write(Split(self, "new", examples, has_refs=False), self.args.eval_beam_size)["text"]
        return [text if example["src"].strip() else "" for example, text in zip(examples, texts, strict=True)]

    def texts_for(self, inputs: list[Any]) -> list[str]:
        """Each input is a text or a list of chat messages. A blank input gets a blank output."""
        return self._texts([as_input(value, f"inputs[{n}]") for n, value in enumerate(inputs)])

    def predicted_files(self) -> dict[str, str]:
        examples = PairReader(self.args.fields, need_output=False, keep_blanks=True).read_examples(self.args.predict)
        texts = self._texts(examples)
        rows = [{"id": row["id"], "text": text, "src": row["src"]} for row, text in zip(examples, texts, strict=True)]
        return _output_files("predictions", rows, [row | {"written": row["text"]} for row in rows])


TASK = TextToText


@torch.no_grad()
def _set_word_vectors(table: Any, path: Path, side: Side) -> None:
    """From word2vec's or GloVe's text format."""
    ids = {word: i for i, word in enumerate(side.words, FIRST_WORD)}
    width = table.embedding_dim
    found = 0
    for number, line in numbered_lines(read_text(path)):
        word, *numbers = line.rsplit(maxsplit=width)  # a few of GloVe's words hold spaces
        if word in ids and not re.fullmatch(r"\d+ \d+", line):  # which is word2vec's header
            try:
                vector = torch.tensor(list(map(float, numbers))).view(width)
                torch._assert(vector.isfinite().all(), "not finite")
            except (ValueError, RuntimeError, AssertionError) as error:
                raise InputError(f"{path}, line {number}: expected --embed-width {width} finite numbers") from error
            table.weight[ids[word]] = vector / table.scale
            found += 1
    if not found:
        raise InputError(f"{path}: it has no vector of --embed-width {width} for any word of the vocabulary")
    print(f"{path}: vectors for {found:,} of {len(ids):,} words")


def _read(args: Any, toy: Callable[[], Splits], has_refs: bool) -> tuple[Splits, PairReader]:
    """The splits that --data has, and the reader that found them. With --reward-fn, references may be missing."""
    reader = PairReader(args.fields, has_refs)
    if not args.data:
        print("No --data: using a small generated toy task")
        reader.other_columns.add("id")
        return toy(), reader
    try:
        return reader.read_splits(args.data), reader
    except NoOutputs as error:
        if not args.reward_fn:
            raise InputError(f"{error}\nTo train without references, give --reward-fn") from error
    print("--data has no references, so there is no supervised phase, and only --reward-fn scores the outputs")
    return _read(args, toy, has_refs=False)


def load_pairs(
    run: Any, generator_class: Any = None, toy: Callable[[], Splits] = toy_pairs, has_refs: bool = True
) -> TextToText:
    """Load what the flags name, print what was found, and build the generator."""
    args = run.args
    fill_in(args, eval_files=())
    rows, reader = _read(args, toy, has_refs)
    has_refs = reader.need_output
    splits, record = split_examples(run, rows, reader)
    texts = {"source": [example["src"] for example in splits["train"]]}
    texts["target"] = [ref for example in splits["train"] for ref in example["refs"]] if has_refs else []

    # The sizes are the flags', but those of --init for the networks that it holds.
    description = {"task": "text to text", **record}
    if hasattr(args, "width"):
        saved = run.init.model.get("architecture", {}) if run.init else {}
        run.inherit({name: saved[name] for name in saved if _SIZE_OWNERS.get(name, "generator") in run.init.states})
        description["architecture"] = {name: getattr(args, name) for name in ("width", *_SIZE_OWNERS, *_SHAPE)}

    # The length limits are the flags', or else the checkpoint's, or else the model's own.
    subwords = choose_subwords(run, "src")
    limits = {"source": 120, "target": 20 if getattr(args, "reward", None) == "retrieval" else 50}
    if subwords:
        description["pretrained"] = subwords.description
        limits = {"source": subwords.input_limit, "target": subwords.output_limit(texts["target"])}
    elif not (has_refs or run.earlier) or "architecture" not in description:
        raise InputError("there are no references to learn to write from. Name a pretrained model with --model")

    # A vocabulary that no checkpoint brings is counted on the training split.
    for name, limit_flag in {"source": "max_source_length", "target": "max_length"}.items():
        side = {"words": [], "tokenized": False, "max_length": limits[name], "rules": RULES} | run.earlier.get(name, {})
        side["max_length"] = getattr(args, limit_flag) or side["max_length"]
        if texts[name] and not side["words"] and "architecture" in description:
            fill_in(args, min_count=default_min_count(len(texts["source"]), most=2))
            tokenized = is_tokenized(texts[name], args.tokenized)
            words = frequent_words((split_words(text, tokenized, RULES) for text in texts[name]), args.min_count)
            side |= {"words": words, "tokenized": tokenized, "rules": RULES}
        description[name] = side

    task = TextToText(args, description, run.init, run.device, generator_class)
    task.add_data(run, splits, lambda name, examples: Split(task, name, examples, has_refs))
    task.rows = rows
    task.has_refs = has_refs
    if has_refs and args.reward != "retrieval":
        task.constant_metric = "sentence_bleu"

    # Only a reward of one's own reads every field.
    is_own = args.reward_fn or not has_refs
    read = splits if is_own else [(name, row["src"], row["refs"]) for name in splits for row in splits[name]]
    task.fingerprint = f"{stable_hash(read):016x}"
    return task
