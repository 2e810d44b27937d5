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
from common.data.splits import SPLITS, Placement, Splits, hold_out, older_splits, placement_of
from common.data.subwords import Subwords
from common.data.text import Vocabulary, join_words, split_words
from common.errors import InputError, report_cut
from common.migration import is_older
from common.padding import UNKNOWN, Groups, Rows, known, pad_groups, pad_rows, send
from common.pairs.files import PairReader

_LONGEST_WORDS = 1024  # beside a pretrained generator, the critic and the retrievers read at most so many words
_LONGEST_REFERENCE = 4  # times the length limit; an output earns next to nothing against a longer one


def _without_blanks(rows: Splits, has_refs: bool) -> Splits:
    splits: Splits = {}
    for name, examples in rows.items():
        kept = splits[name] = []
        for example in examples:
            if has_refs:
                check_outputs(example["refs"], f"{name}, example {example['id']}")
                refs = list(filter(str.strip, example["refs"]))
                example = example | {"refs": refs}
            if example["src"].strip() and (not has_refs or refs):
                kept.append(example)
        if len(kept) < len(examples):
            print(f"{name}: left out {len(examples) - len(kept):,} examples with a blank side")
    return splits


def _joined(rows: list[Example], name: str, reader: PairReader) -> list[Example]:
    """Rows that differ only in their references, as one example. Past the limit of references, another begins."""
    examples = []
    latest: dict[str, Example] = {}
    for row in rows:
        identity = reader.identity(row)
        same = latest.get(identity)
        if same and len(same["refs"] + row["refs"]) <= MOST_REFERENCES:
            same["refs"] += row["refs"]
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
            found = _without_blanks(rows, reader.need_output)
            return placement_of(older_splits(found), found, itemgetter("src"))
    return None


def split_examples(run: Any, rows: Splits, reader: PairReader) -> tuple[Splits, dict[str, Any]]:
    """`hold_out` for the `rows` that `reader` found in --data. Those of --eval-files are added to them."""
    readers = dict.fromkeys(SPLITS, reader)
    for path in run.args.eval_files:
        name = Path(path).name.partition(".")[0]
        while name in readers:
            name += "_file"
        readers[name] = PairReader(run.args.fields, reader.need_output)
        rows[name] = readers[name].read_examples(path, "--eval-files")
    found = _without_blanks(rows, reader.need_output)

    # Data may give different inputs one id, as CoNaLa does to a question's snippets. They then stay together.
    inputs = {(str(example["id"]), example["src"]) for example in found.get("train", [])}
    group_of = None
    if "id" in reader.other_columns and len(inputs) > len(dict(inputs)):
        group_of = itemgetter("id")
    older_placement = run.init and _older_placement(run.init.model)
    splits, record = hold_out(found, itemgetter("src"), run, group_of, older_placement=older_placement)

    if reader.need_output and not is_older(run.resumed):
        for name in splits:
            splits[name] = _joined(splits[name], name, readers[name])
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
        return self.ids(list(map(self.split, group)) for group in groups)

    def text(self, ids: list[int]) -> str:
        return join_words(self.decode(ids), self.tokenized)

    def as_read(self, groups: Groups) -> Rows:
        """The first of each group as a network reads it: cut, and with UNKNOWN for rare words."""
        size = len(self)
        rows = []
        for first, *_ in groups:
            cut = first[: self.max_length]
            rows.append([i if i < size else UNKNOWN for i in cut])
        return rows

    def read(self, texts: list[str]) -> Rows:
        groups = self.encode([[text] for text in texts])
        return self.as_read(groups)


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
        rows = tokens.flatten(0, 1).tolist()
        return list(map(self.target.text, rows))

    def words(self, tokens: Tensor) -> Tensor:
        """The generator's tokens [B, K, T] as the word ids that a retriever reads, [B * K, T]."""
        if not self.subwords:
            return tokens.flatten(0, 1)
        rows = self.target.read(self.texts(tokens))
        return send(pad_rows(rows), tokens.device)

    def model_ids(self, tokens: Tensor) -> Rows:
        if self.subwords:
            return self.subwords.model_ids(tokens)
        return super().model_ids(tokens)

    def input_text(self, example: Example) -> Any:
        return example["src"]


class Split(batches.Split):
    """Without references, each example has an empty one."""

    def __init__(self, task: Any, name: str, examples: list[Example], has_refs: bool) -> None:
        self.examples = examples
        self.device: torch.device = task.device
        self.target: Side = task.target
        self.subwords: Subwords | None = task.subwords
        source: Side = task.source
        limit = self.target.max_length

        # Every split has its words, which the critic, the retrievers and the rewards read.
        inputs = source.encode([[example["src"]] for example in examples])
        self.sources = source.as_read(inputs)
        outputs = [example["refs"] if has_refs else [""] for example in examples]
        self.refs = []
        lengths: list[int] = []
        for group in self.target.encode(outputs):
            self.refs.append([row[: _LONGEST_REFERENCE * limit] for row in group])
            lengths += map(len, group)

        if self.subwords:
            self.sources = [row[:_LONGEST_WORDS] for row in self.sources]
            self.prompts = self.subwords.input_ids(examples, source.max_length, limit, f"{name} inputs")
            self.labels = self.subwords.target_ids(outputs, limit, f"{name} references")
        else:
            source.report(f"{name} inputs", inputs)
            report_cut(f"{name} inputs", [len(row) for [row] in inputs], source.max_length)
            report_cut(f"{name} references", lengths, limit)

    def duplicates(self) -> Tensor:
        """[N, 2]. Examples with equal inputs share their first number, and those with equal references their second."""
        numbers: dict[tuple[int, ...], int] = {}
        kinds = []
        for pair in zip(self.sources, self.target.as_read(self.refs), strict=True):
            kinds.append([numbers.setdefault(tuple(row), len(numbers)) for row in pair])
        return send(torch.tensor(kinds), self.device)

    def batch(self, index: list[int]) -> Batch:
        def take(items: list[Any], to_tensor: Any) -> Tensor:
            chosen = [items[i] for i in index]
            return send(to_tensor(chosen), self.device)

        sources = take(self.sources, pad_rows)
        refs = take(self.refs, pad_groups)
        queries = known(refs[..., : self.target.max_length], len(self.target))
        return Batch(
            examples=[self.examples[i] for i in index],
            inputs=take(self.prompts, pad_rows) if self.subwords else sources,
            targets=take(self.labels, pad_groups) if self.subwords else queries,
            index=send(torch.tensor(index), self.device),
            sources=sources,
            refs=refs,
            queries=queries,
            target=self.target,
            subwords=self.subwords,
        )
