"""Batches and splits of text pairs, as ids."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from common.data import batches
from common.data.batches import Example
from common.data.chats import add_context, with_context
from common.data.subwords import Subwords
from common.data.text import Vocabulary, join_words, split_words
from common.errors import report_cut
from common.models.shifted_ids import ShiftedIds
from common.padding import FIRST_WORD, UNKNOWN, Groups, Rows, known, pad_groups, pad_rows, send
from common.progress import progress

_LONGEST_SOURCE = 1024  # the most words that the critic and the retrievers read beside a pretrained generator
_LONGEST_REFERENCE = 4  # times the length limit. An output earns next to nothing against a longer reference


class Side(Vocabulary):
    """Turns the inputs, or the outputs, into word ids and back. `description` is their entry in a checkpoint."""

    def __init__(self, description: dict[str, Any], max_length: int) -> None:
        super().__init__(description["words"])
        self.tokenized: bool = description["tokenized"]
        self.rules: int = description["rules"]
        self.max_length = max_length

    def split(self, text: str) -> list[str]:
        return split_words(text, self.tokenized, self.rules)

    def encode(self, groups: list[list[str]]) -> Groups:
        """Groups of texts as ids. Each unknown word gets an id of its own, so that BLEU can tell them apart."""
        return self.ids(list(map(self.split, group)) for group in progress(groups, "Splitting texts into words"))

    def text(self, ids: list[int]) -> str:
        return join_words(self.decode(ids), self.tokenized)

    def first_as_input(self, groups: Groups) -> Rows:
        """The first text of each group as a network reads it: cut to the limit, and with UNKNOWN for rare words."""
        size = len(self)
        rows = []
        for first, *_ in groups:
            cut = first[: self.max_length]
            rows.append([i if i < size else UNKNOWN for i in cut])
        return rows

    def input_ids(self, texts: list[str]) -> Rows:
        groups = self.encode([[text] for text in texts])
        return self.first_as_input(groups)


@dataclass
class Batch(batches.Batch):
    """A pretrained generator's `inputs` and `targets` are in its own tokens. The other fields are always in words."""

    index: Tensor  # [B]: the examples' numbers in their split
    sources: Tensor  # [B, S]: the inputs, for the critic and the retrievers
    refs: Tensor  # [B, refs, L]: the references with their rare words, to score against
    queries: Tensor  # [B, refs, T]: the references cut to the length limit, and with UNKNOWN for rare words
    target: Side
    subwords: ShiftedIds | None  # of a pretrained generator

    def texts(self, tokens: Tensor) -> list[str]:
        if self.subwords:
            return self.subwords.decode(tokens)
        rows = tokens.flatten(0, 1).tolist()
        return list(map(self.target.text, rows))

    def words(self, tokens: Tensor) -> Tensor:
        """The generator's tokens [B, K, T] as the word ids that a retriever reads, [B * K, T]."""
        if not self.subwords:
            return tokens.flatten(0, 1)
        rows = self.target.input_ids(self.texts(tokens))
        return send(pad_rows(rows), tokens.device)

    def model_ids(self, tokens: Tensor) -> Rows:
        if self.subwords:
            return self.subwords.model_ids(tokens)
        return super().model_ids(tokens)

    def input_text(self, example: Example) -> str:
        return example["src"]


def _with_earlier_messages(example: Example, subwords: Subwords) -> Example:
    """Add the columns `system` and `history`, and the system message that a run of examples/grpo.py has stored."""
    if not subwords.template:
        return example
    where = f"example {example.get('id')}"
    return add_context(with_context(example, where), subwords.system, None, where)


class Split(batches.Split):
    """`name` labels what it prints. Without `has_refs`, each example counts as having one empty reference."""

    def __init__(
        self,
        name: str,
        examples: list[Example],
        source: Side,
        target: Side,
        subwords: Subwords | None,
        device: torch.device,
        has_refs: bool = True,
    ) -> None:
        self.examples = examples
        self.source = source
        self.target = target
        self.subwords = ShiftedIds(subwords) if subwords else None
        self.device = device
        self.has_refs = has_refs
        limit = target.max_length

        # The critic, the retrievers and the rewards read word ids, even if the generator is pretrained.
        inputs = source.encode([[example["src"]] for example in examples])
        self.sources = source.first_as_input(inputs)
        outputs = [example["refs"] if has_refs else [""] for example in examples]
        self.refs = []
        lengths: list[int] = []
        for group in target.encode(outputs):
            self.refs.append([row[: _LONGEST_REFERENCE * limit] for row in group])
            lengths += map(len, group)

        if self.subwords:
            self.sources = [row[:_LONGEST_SOURCE] for row in self.sources]
            chats = [_with_earlier_messages(example, self.subwords.subwords) for example in examples]
            self.prompts = self.subwords.input_ids(chats, source.max_length, limit, f"{name} inputs")
            self.labels = self.subwords.target_ids(outputs, limit, f"{name} references")
        else:
            source.report(f"{name} inputs", inputs)
            report_cut(f"{name} inputs", [len(row) for [row] in inputs], source.max_length)
            report_cut(f"{name} references", lengths, limit)

    def first_input(self) -> str:
        """The first example's input as the generator reads it, turned back into text."""
        if self.subwords:
            return self.subwords.subwords.as_read([i - FIRST_WORD for i in self.prompts[0]])
        words = []
        for i in self.sources[0]:
            words += ["<unk>"] if i == UNKNOWN else self.source.decode([i])
        return join_words(words, self.source.tokenized)

    def with_sources(self, outputs: list[str]) -> Self:
        """A copy in which a retriever finds these outputs, one for each example, in place of the inputs."""
        split = copy.copy(self)
        split.sources = self.target.input_ids(outputs)
        return split

    def text_ids(self) -> Tensor:
        """[N, 2]: a number for each example's input, and one for its first reference. Equal texts get equal numbers."""
        numbers: dict[tuple[int, ...], int] = {}
        pairs = []
        for pair in zip(self.sources, self.target.first_as_input(self.refs), strict=True):
            pairs.append([numbers.setdefault(tuple(row), len(numbers)) for row in pair])
        return send(torch.tensor(pairs), self.device)

    def batch(self, index: list[int]) -> Batch:
        inputs = sources = send(pad_rows([self.sources[i] for i in index]), self.device)
        refs = send(pad_groups([self.refs[i] for i in index]), self.device)
        targets = queries = known(refs[..., : self.target.max_length], len(self.target))
        if self.subwords:
            inputs = send(pad_rows([self.prompts[i] for i in index]), self.device)
            targets = send(pad_groups([self.labels[i] for i in index]), self.device)
        examples = [self.examples[i] for i in index]
        numbers = send(torch.tensor(index), self.device)
        return Batch(examples, inputs, targets, numbers, sources, refs, queries, self.target, self.subwords)
