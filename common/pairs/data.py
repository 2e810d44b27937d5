"""Text pairs as splits of examples, and as ids: blanks are left out, inputs held out, and equal rows joined."""

from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.data import batches
from common.data.batches import Example
from common.data.records import MOST_REFERENCES, check_outputs
from common.data.splits import Placement, Splits, hold_out, older_splits, placement_of
from common.data.subwords import Subwords
from common.data.text import Vocabulary, join_words, split_words
from common.errors import InputError, report_cut
from common.migration import is_older
from common.padding import UNKNOWN, Groups, Rows, known, pad_groups, pad_rows, send
from common.pairs.files import PairReader

_LONGEST_WORDS = 1024  # beside a pretrained generator, the critic and the retrievers read at most so many words
_LONGEST_REFERENCE = 4  # times the length limit; an output earns next to nothing against a longer one


def _without_blanks(examples: list[Example], name: str, has_refs: bool) -> list[Example]:
    kept = []
    for example in examples:
        if has_refs:
            check_outputs(example["refs"], f"{name}, example {example['id']}")
            example = example | {"refs": [ref for ref in example["refs"] if ref.strip()]}
        if example["src"].strip() and (not has_refs or example["refs"]):
            kept.append(example)
    if len(kept) < len(examples):
        print(f"{name}: left out {len(examples) - len(kept):,} examples with a blank side")
    return kept


def _joined(rows: list[Example], name: str, reader: PairReader) -> list[Example]:
    """Rows that differ only in their references, as one example. Past the limit of references, another begins."""
    examples = []
    latest: dict[str, Example] = {}
    for row in rows:
        identity = reader.identity(row)
        if identity in latest and len(latest[identity]["refs"] + row["refs"]) <= MOST_REFERENCES:
            latest[identity]["refs"] += row["refs"]
        else:
            latest[identity] = row
            examples.append(row)
    if len(examples) < len(rows):
        print(f"{name}: {len(rows):,} rows are {len(examples):,} examples, as equal inputs share their references")
    return examples


def _older_placement(init: dict[str, Any]) -> Placement | None:
    """How an older checkpoint's run split its data, by row number, if that data is still where the run found it."""
    settings = init["settings"]
    if is_older(init) and settings.get("data"):
        reader = PairReader(settings["fields"], need_output=bool(init["target"]["words"]))
        with suppress(InputError), redirect_stdout(StringIO()):
            rows = reader.read_splits(settings["data"])
            found = {name: _without_blanks(rows[name], name, reader.need_output) for name in rows}
            return placement_of(older_splits(found), found, itemgetter("src"))
    return None


def split_examples(run: Any, rows: Splits, reader: PairReader) -> tuple[Splits, dict[str, Any]]:
    """`hold_out` for the `rows` that `reader` found in --data. Those of --eval-files are added to them."""
    readers = dict.fromkeys(("train", "valid", "test"), reader)
    for path in run.args.eval_files:
        name = Path(path).name.partition(".")[0]
        while name in readers:
            name += "_file"
        readers[name] = PairReader(run.args.fields, reader.need_output)
        rows[name] = readers[name].read_examples(path, "--eval-files")
    found = {name: _without_blanks(rows[name], name, reader.need_output) for name in rows}

    # Data may give different inputs one id, as CoNaLa does to a question's snippets. They then stay together.
    inputs = {(str(example["id"]), example["src"]) for example in found.get("train", [])}
    has_groups = "id" in reader.other_columns and len(inputs) > len(dict(inputs))
    older_placement = run.init and _older_placement(run.init.model)
    group_of = itemgetter("id") if has_groups else None
    splits, record = hold_out(found, itemgetter("src"), run, group_of, older_placement=older_placement)
    if reader.need_output and not is_older(run.resumed):
        splits = {name: _joined(splits[name], name, readers[name]) for name in splits}
    return splits, record


class Side(Vocabulary):
    """How the inputs, or the outputs, turn into word ids and back. `description` is their entry in a checkpoint."""

    def __init__(self, description: dict[str, Any], max_length: int) -> None:
        super().__init__(description["words"])
        self.tokenized = description["tokenized"]
        self.rules = description["rules"]
        self.max_length = max_length

    def split(self, text: str) -> list[str]:
        return split_words(text, self.tokenized, self.rules)

    def encode(self, groups: list[list[str]]) -> Groups:
        """Groups of texts as ids, in which each unknown word has an id of its own."""
        return self.ids([self.split(text) for text in group] for group in groups)

    def as_read(self, groups: Groups, beside_subwords: bool = False) -> Rows:
        """The first of each group as a network reads it: cut, and with UNKNOWN for rare words."""
        size = len(self)
        limit = min(self.max_length, _LONGEST_WORDS) if beside_subwords else self.max_length
        return [[i if i < size else UNKNOWN for i in group[0][:limit]] for group in groups]


@dataclass
class Batch(batches.Batch):
    """A pretrained generator's `inputs` and `targets` are in its own tokens. The other fields are always in words."""

    index: Tensor  # [B]: the examples' numbers in their split
    sources: Tensor  # [B, S]
    refs: Tensor  # [B, refs, L]: references in their real words, to score against
    queries: Tensor  # [B, refs, T]: the same, cut to the length limit and with UNKNOWN for rare words
    target: Side
    subwords: Subwords | None

    def texts(self, tokens: Tensor) -> list[str]:
        if self.subwords:
            return self.subwords.decode(tokens)
        return [join_words(self.target.decode(row), self.target.tokenized) for row in tokens.flatten(0, 1).tolist()]

    def words(self, tokens: Tensor) -> Tensor:
        """The generator's tokens [B, K, T] as the word ids that a retriever reads, [B * K, T]."""
        if not self.subwords:
            return tokens.flatten(0, 1)
        groups = self.target.encode([[text] for text in self.texts(tokens)])
        return send(pad_rows(self.target.as_read(groups)), tokens.device)

    def model_ids(self, tokens: Tensor) -> Rows:
        return self.subwords.model_ids(tokens) if self.subwords else super().model_ids(tokens)

    def input_text(self, example: Example) -> Any:
        return example["src"]


class Split(batches.Split):
    """Without references, each example has an empty one."""

    def __init__(self, task: Any, name: str, examples: list[Example], has_refs: bool) -> None:
        self.examples = examples
        self.device: torch.device = task.device
        self.target: Side = task.target
        self.subwords: Subwords | None = task.subwords
        limit = self.target.max_length

        inputs = task.source.encode([[example["src"]] for example in examples])
        outputs = [example["refs"] if has_refs else [""] for example in examples]
        refs = self.target.encode(outputs)
        self.sources = task.source.as_read(inputs, bool(self.subwords))
        self.refs = [[row[: _LONGEST_REFERENCE * limit] for row in group] for group in refs]
        if self.subwords:
            self.prompts = self.subwords.input_ids(examples, task.source.max_length, limit, f"{name} inputs")
            self.labels = self.subwords.target_ids(outputs, limit, f"{name} references")
        else:
            task.source.report(f"{name} inputs", inputs)
            report_cut(f"{name} inputs", [len(row) for [row] in inputs], task.source.max_length)
            report_cut(f"{name} references", [len(row) for group in refs for row in group], limit)

    def duplicates(self) -> Tensor:
        """[N, 2]. Examples with equal inputs share their first number, and those with equal references their second."""
        numbers: dict[tuple[int, ...], int] = {}
        pairs = zip(self.sources, self.target.as_read(self.refs), strict=True)
        kinds = [[numbers.setdefault(tuple(row), len(numbers)) for row in pair] for pair in pairs]
        return send(torch.tensor(kinds), self.device)

    def batch(self, index: list[int]) -> Batch:
        sources = inputs = send(pad_rows([self.sources[i] for i in index]), self.device)
        refs = send(pad_groups([self.refs[i] for i in index]), self.device)
        queries = targets = known(refs[..., : self.target.max_length], len(self.target))
        if self.subwords:
            inputs = send(pad_rows([self.prompts[i] for i in index]), self.device)
            targets = send(pad_groups([self.labels[i] for i in index]), self.device)
        examples = [self.examples[i] for i in index]
        numbers = send(torch.tensor(index), self.device)
        return Batch(examples, inputs, targets, numbers, sources, refs, queries, self.target, self.subwords)
