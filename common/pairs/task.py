"""The text-to-text task: its networks, its scores and its files."""

import copy
import math
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from common.cli import fill_in
from common.data.batches import Columns, Example, Tensors, stable_hash
from common.data.splits import Splits
from common.data.subwords import Subwords, choose_subwords
from common.data.text import RULES, default_min_count, frequent_words, is_tokenized, split_words
from common.errors import InputError, NoOutputs
from common.files import json_lines, numbered_lines, read_text, write_text
from common.metrics import bleu
from common.metrics.rouge import text_rouge_l
from common.models.pretrained import build_pretrained
from common.padding import FIRST_WORD, chunks, pad_groups, without_end
from common.pairs import photos
from common.pairs.data import Batch, Side, Split, split_examples
from common.pairs.files import PairReader, as_input
from common.pairs.retriever import Retriever, reciprocal_rank
from common.pairs.seq2seq import Seq2Seq
from common.pairs.toy import toy_pairs
from common.report import Evaluation, Stages, one_line
from common.task import Task

_SHAPE = ("embed_width", "layers", "brnn", "attention", "input_feeding", "modern")  # the actor's and the critic's
_SIZE_OWNERS = {  # the other sizes are the generator's
    "critic_width": "critic",
    "retriever_width": "retriever",
    "retriever_model": "retriever",
}
_CODE = re.compile(r"[={}]|\w\(|\bselect .* from ", re.IGNORECASE | re.DOTALL)


def _cell(value: object) -> str:
    """A cell that a spreadsheet takes for no formula, and that opens no quotation."""
    text = one_line(value)
    if text.startswith('"'):
        return '"' + text.replace('"', '""') + '"'
    if text.startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text


def _output_files(name: str, predictions: list[Example], lines: list[Example]) -> dict[str, str]:
    """The predictions as JSON Lines. Then of the `lines`, texts for sacrebleu, and ids and texts for CodeNN."""
    texts = [one_line(line["text"]) + "\n" for line in lines]
    table = [f"{_cell(line['id'])}\t{_cell(line['text'])}\n" for line in lines]
    return {
        f"{name}.jsonl": json_lines(predictions),
        f"{name}.txt": "".join(texts),
        f"{name}.tsv": "".join(table),
    }


class TextToText(Task):
    """Its `networks` are the generator, and any of `critic`, `retriever` and `judge` that a script adds."""

    rows: Splits  # the splits that the user gave, with every row of their files
    has_refs: bool

    def build(self, generator_class: Any) -> Any:
        args = self.args
        source = self.description["source"]
        target = self.description["target"]
        fill_in(args, max_source_length=source["max_length"], max_length=target["max_length"], fields=())
        self.source = Side(source, args.max_source_length)
        self.target = Side(target, args.max_length)
        self.subwords = None
        if "pretrained" in self.description:
            self.subwords = Subwords(self.description["pretrained"])
            return build_pretrained(generator_class, self.subwords, self.init, args)

        kind = generator_class or Seq2Seq
        if not issubclass(kind, Seq2Seq):
            raise InputError(f"{kind.__name__} is a pretrained generator. Name its model with --model")
        return self._seq2seq(kind, len(self.target), "width")

    def _seq2seq(self, kind: Any, output_tokens: int, width: str, **options: bool) -> Seq2Seq:
        sizes = self.description["architecture"]
        shape = {name: sizes[name] for name in _SHAPE}
        vocab_sizes = len(self.source), output_tokens
        return kind(vocab_sizes, self.args.dropout, sizes[width], **shape, **options)

    def build_critic(self) -> Seq2Seq:
        """It reads the inputs in words, and the outputs in the actor's tokens. Both then get their starting weights."""
        output_tokens = len(self.model.logit_mask if self.subwords else self.target)
        critic = self._seq2seq(Seq2Seq, output_tokens, "critic_width", critic=True)
        if not self.init:
            if not self.subwords:
                self._set_starting_weights(self.model)
            self._set_starting_weights(critic)
        return self.helper("critic", critic)

    def _set_starting_weights(self, network: Seq2Seq) -> None:
        args = self.args
        for module in network.modules():
            if args.init_range and not isinstance(module, nn.LayerNorm):
                for weight in module.parameters(recurse=False):
                    nn.init.uniform_(weight, -args.init_range, args.init_range)
        if args.source_vectors:
            _set_word_vectors(network.encoder.words, Path(args.source_vectors), self.source)
        if args.target_vectors and not self.subwords:
            _set_word_vectors(network.words, Path(args.target_vectors), self.target)

    def build_retriever(self, name: str, documents: Side) -> Retriever:
        """One that finds those documents by the references."""
        args = self.args
        bag = args.retriever_model == "bag"
        retriever = Retriever(self.target.words, documents.words, args.retriever_width, args.dropout, bag)
        return self.helper(name, retriever)

    def annotate(self, folder: Path | None) -> dict[str, Split]:
        """Every split with the generator's outputs as its sources. They repeat no token, and also go to the folder."""
        annotated = {}
        for name, split in {"train": self.train, **self.held_out}.items():
            texts = self.write(split, self.args.eval_beam_size, mask_repeats=True)["text"]
            annotated[name] = copy.copy(split)
            annotated[name].sources = self.target.read(texts)
            if folder:
                pairs = zip(split.examples, texts, strict=True)
                rows = [{"id": example["id"], "text": text} for example, text in pairs]
                write_text(folder / f"annotations_{name}.jsonl", json_lines(rows))
        return annotated

    @cached_property
    def constant_output(self) -> str:
        """The one text with the best sentence BLEU on some training references, built from 60 frequent words."""
        stride = max(1, len(self.train) // 200)
        groups = [group[:5] for group in self.train.refs[::stride]]
        refs = []
        for index in chunks(groups, len(groups)):
            chunk = pad_groups([groups[i] for i in index])
            refs.append(without_end(chunk))

        # Add the best word again and again, and then take the best of the lengths.
        words = torch.arange(FIRST_WORD, len(self.target))[:60, None]
        text = words[:0, 0]
        tried = []
        for _ in range(min(self.target.max_length, 20)):
            options = torch.cat([text.expand(len(words), -1), words], 1)
            counts = [bleu.bleu_counts(options.expand(len(chunk), -1, -1), chunk) for chunk in refs]
            scores = bleu.sentence_bleu(torch.cat(counts)).mean(0)
            text = options[scores.argmax()]
            tried.append((scores.max().item(), self.target.text(text.tolist())))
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
                retriever: Any = self.networks[name]
                cosines = retriever.search(words, split.sources, self.args.pool_size)
                has_words = torch.tensor([row[0] >= FIRST_WORD for row in words])
                each[key] = (reciprocal_rank(cosines) * has_words).tolist()

        # The training data decides how BLEU splits words, and whether CodeNN's BLEU is reported.
        sample = self.train.examples[:1000]
        sample_refs = (ref for example in sample for ref in example["refs"])
        tokenizer = bleu.choose_tokenizer(sample_refs, self.target.tokenized)
        tokenize = bleu.TOKENIZERS[tokenizer]
        is_code = fmean(bool(_CODE.search(example["src"])) for example in sample) > 0.5

        # The model's outputs come last, so their values for each example are those that stay.
        refs = each["refs"] = [example["refs"] for example in split.examples]
        constant = [self.constant_output] * len(split)
        scores = {}
        for prefix, texts in {"constant_": constant, "": each["text"]}.items():
            counts = bleu.text_counts(texts, refs, tokenize)
            scores[f"{prefix}bleu"] = 100 * bleu.corpus_bleu(counts.sum(0)).item()
            by_example = {"sentence_bleu": 100 * bleu.sentence_bleu(counts)}
            if is_code or self.args.bleu_variant == "codenn":
                by_example["codenn_bleu"] = 100 * bleu.codenn_bleu(texts, refs)
            for name, values in by_example.items():
                scores[prefix + name] = values.mean().item()
                each[name] = values.tolist()
        each["rouge_l"] = text_rouge_l(texts, refs, tokenize).tolist()
        each["bleu_counts"] = counts.int().tolist()
        scores["perplexity"] = torch.tensor(fit["xe_loss"]).double().exp().item()
        return self.evaluation(split, each, scores, bleu=f"corpus, tok:{tokenizer}", sentence_bleu="add-one")

    def shown(self, example: Example) -> tuple[str, str]:
        reference = example["refs"][0] if self.has_refs else ""
        return example["src"], reference

    def closing_files(self, stages: Stages) -> dict[str, str]:
        """The text files have a line for each row of the user's file. It is blank for a row that was left out."""
        files: dict[str, str] = {}
        for split, evaluation in stages["after_rl"].items():
            predictions = lines = evaluation.predictions
            if split in self.rows:
                text_of = {row["src"]: row["text"] for row in predictions}
                rows = self.rows[split][: self.args.eval_limit]
                lines = [{"id": row["id"], "text": text_of.get(row["src"], "")} for row in rows]
            name = "predictions" if split == "test" else f"predictions_{split}"
            files |= _output_files(name, predictions, lines)
        return files

    def _predictions(self, examples: list[Example]) -> list[Example]:
        """A blank input gets a blank output."""
        split = Split(self, "new", examples, has_refs=False)
        texts = self.write(split, self.args.eval_beam_size)["text"]
        rows = []
        for example, text in zip(examples, texts, strict=True):
            if not example["src"].strip():
                text = ""
            rows.append({"id": example.get("id"), "text": text, "src": example["src"]})
        return rows

    def texts_for(self, inputs: list[Any]) -> list[str]:
        """Each input is a text or a list of chat messages."""
        examples = [as_input(value, f"inputs[{n}]") for n, value in enumerate(inputs)]
        return [row["text"] for row in self._predictions(examples)]

    def predicted_files(self) -> dict[str, str]:
        reader = PairReader(self.args.fields, need_output=False, keep_blanks=True)
        rows = self._predictions(reader.read_examples(self.args.predict))
        return _output_files("predictions", rows, rows)


TASK = TextToText


@torch.no_grad()
def _set_word_vectors(table: Any, path: Path, side: Side) -> None:
    """From word2vec's or GloVe's text format."""
    ids = {word: i for i, word in enumerate(side.words, FIRST_WORD)}
    width = table.embedding_dim
    found = 0
    for number, line in numbered_lines(read_text(path)):
        word, *numbers = line.rsplit(maxsplit=width)  # a few of GloVe's words hold spaces
        if word not in ids or re.fullmatch(r"\d+ \d+", line):  # which is word2vec's header
            continue
        try:
            vector = list(map(float, numbers))
        except ValueError:
            vector = []
        if len(vector) != width or not all(map(math.isfinite, vector)):
            raise InputError(f"{path}, line {number}: expected --embed-width {width} finite numbers")
        table.weight[ids[word]] = torch.tensor(vector) / table.scale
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


def _architecture(run: Any) -> dict[str, Any]:
    """The sizes are the flags', but those of --init for the networks that it holds."""
    if run.init:
        inherited = {}
        for name, size in run.init.model.get("architecture", {}).items():
            if _SIZE_OWNERS.get(name, "generator") in run.init.states:
                inherited[name] = size
        run.inherit(inherited)
    return {name: getattr(run.args, name) for name in ("width", *_SIZE_OWNERS, *_SHAPE)}


def _describe_side(run: Any, name: str, texts: list[str], limit: int | None, usual_limit: int) -> dict[str, Any]:
    """The entry of a `Side`. What no checkpoint brings is counted on the training `texts`, if there are any."""
    args = run.args
    side = {"words": [], "tokenized": False, "max_length": usual_limit, "rules": RULES}
    side |= run.earlier.get(name, {})
    if limit:
        side["max_length"] = limit
    if texts and not side["words"] and hasattr(args, "width"):
        tokenized = is_tokenized(texts, args.tokenized)
        sentences = (split_words(text, tokenized, RULES) for text in texts)
        side.update(words=frequent_words(sentences, args.min_count), tokenized=tokenized, rules=RULES)
    return side


def load_pairs(
    run: Any,
    generator_class: Any = None,
    toy: Callable[[], Splits] = toy_pairs,
    has_refs: bool = True,
) -> Any:
    """Load what the flags name, print what was found, and build the generator.

    A script without --width has no small networks, and so no vocabulary of words. One with --photos gets a
    `PhotosToText` if its data has any.
    """
    args = run.args
    fill_in(args, eval_files=())
    if getattr(args, "photos", None):
        return photos.load_photos(run, photos.captioned_photos(args))
    rows, reader = _read(args, toy, has_refs)
    resumes_on_text = run.resumed and run.resumed["task"] != photos.TASK_NAME
    if hasattr(args, "photos") and args.data and not resumes_on_text:
        found = photos.prompts_with_photos(rows, args.data)
        if found:
            return photos.load_photos(run, found)
    if run.earlier.get("task") == photos.TASK_NAME:
        raise InputError("the model of --init was trained on photos, and the data has none")
    has_refs = reader.need_output
    splits, record = split_examples(run, rows, reader)
    sources = [example["src"] for example in splits["train"]]
    targets = []
    if has_refs:
        targets = [ref for example in splits["train"] for ref in example["refs"]]

    description = {"task": "text to text", **record}
    if hasattr(args, "width"):
        description["architecture"] = _architecture(run)
        fill_in(args, min_count=default_min_count(len(sources), most=2))

    # The length limits are the flags', or else the checkpoint's, or else these.
    source_limit = 120
    is_retrieval = getattr(args, "reward", None) == "retrieval"
    target_limit = 20 if is_retrieval else 50
    subwords = choose_subwords(run, "src")
    if subwords:
        description["pretrained"] = subwords.description
        source_limit = subwords.input_limit
        target_limit = subwords.output_limit(targets)
    elif not (has_refs or run.earlier) or not hasattr(args, "width"):
        raise InputError("there are no references to learn to write from. Name a pretrained model with --model")
    description["source"] = _describe_side(run, "source", sources, args.max_source_length, source_limit)
    description["target"] = _describe_side(run, "target", targets, args.max_length, target_limit)

    task = TextToText(args, description, run.init, run.device, generator_class)
    task.add_data(run, splits, partial(Split, task, has_refs=has_refs))
    task.rows = rows
    task.has_refs = has_refs
    if has_refs and not is_retrieval:
        task.constant_metric = "sentence_bleu"

    # Only a reward of one's own reads every field.
    read: object = splits
    if has_refs and not args.reward_fn:
        read = [(name, row["src"], row["refs"]) for name in splits for row in splits[name]]
    task.fingerprint = f"{stable_hash(read):016x}"
    return task
