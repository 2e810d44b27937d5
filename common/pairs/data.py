"""A text-to-text data set, ready to train on: both sides as ids, and a vocabulary for each."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.cli import RewardFn
from common.data.placement import send
from common.data.ragged import Ragged
from common.data.splits import Example, Splits, min_count_for, stable_hash
from common.data.subwords import Messages, Subwords, choose_subwords
from common.data.text import RULES, Vocabulary, composed, describe_splitting, join_words, looks_tokenized, split_words
from common.errors import InputError, warn_if_cut
from common.metrics.bleu import choose_tokenizer
from common.padding import END, FIRST_WORD, known, trim
from common.pairs.files import PairReader
from common.pairs.splits import Examples, read_data, split_examples
from common.pairs.toy import toy_pairs

_LONGEST_INPUT = 120  # tokens: the default limit of the small model
_LONGEST_WORDS = 1024  # beside a pretrained generator, the critic and the retrievers read at most so many words
LONGEST_REFERENCE = 4  # times the length limit; an output earns next to nothing against a longer one
_CODE = re.compile(r"[={}]|\w\(|\bselect .* from ", re.IGNORECASE | re.DOTALL)


@dataclass
class Side:
    """How the inputs, or the outputs, turn into ids and back."""

    words: list[str]
    tokenized: bool  # whether spaces already part the tokens
    max_length: int
    subwords: Subwords | None = None  # the tokens of a pretrained generator; the other networks still read words
    rules: int = 1  # the version of `split_words` that the vocabulary was counted with

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    @property
    def description(self) -> dict[str, Any]:
        return {"words": self.words, "tokenized": self.tokenized, "max_length": self.max_length, "rules": self.rules}

    def split(self, text: str) -> list[str]:
        return split_words(text, self.tokenized, self.rules)

    def ragged(self, groups: list[list[list[str]]], limit: int = 0) -> Ragged:
        """Groups of sentences as ids, cut to `limit` or else `max_length`. Each unknown word has an id of its own."""
        limit = limit or self.max_length
        shortened = [[words[:limit] for words in group] for group in groups]
        return Ragged.from_lists(Vocabulary(self.words).ids(shortened)).cut(limit)

    def encode(self, groups: list[list[list[str]]], limit: int = 0) -> Tensor:
        """The same, padded to [groups, sentences, length]."""
        return self.ragged(groups, limit).padded()

    def known(self, ids: Tensor) -> Tensor:
        """The ids as a model reads them: cut to `max_length`, and with UNKNOWN for rare words."""
        return trim(known(ids[..., : self.max_length], len(self)).long())

    def decode(self, tokens: Tensor) -> list[str]:
        """The generator's tokens [N, T] as text."""
        if self.subwords:
            return self.subwords.decode(tokens)
        return [join_words(words, self.tokenized) for words in Vocabulary(self.words).decode(tokens)]

    def as_words(self, tokens: Tensor) -> Tensor:
        """The generator's tokens [N, T] as the word ids that a retriever reads."""
        if not self.subwords:
            return tokens
        groups = [[self.split(text)] for text in self.decode(tokens)]
        return send(self.known(self.encode(groups)[:, 0]), tokens.device)

    def inputs(self, texts: Sequence[str | Messages], name: str, output_length: int = 0) -> Ragged | None:
        """What a pretrained generator reads for these inputs, or None if the generator reads words."""
        subwords = self.subwords
        if not subwords:
            return None
        prompts = [subwords.prompt(src=text) if isinstance(text, str) else subwords.chat(text) for text in texts]
        rows = subwords.input_ids(prompts, self.max_length + subwords.prompt_length(), name, output_length)
        return Ragged.from_lists([row] for row in rows)


@dataclass
class Batch:
    """On the device, and padded only to the batch's own longest text."""

    index: Tensor  # [B]: the examples' numbers in their split
    examples: list[Example]
    sources: Tensor  # [B, S]
    refs: Tensor  # [B, refs, L]: references in their real words, to score against
    targets: Tensor  # [B, refs, T]: the same, cut to the length limit and with UNKNOWN for rare words, to imitate
    subwords: tuple[Tensor, ...] = ()  # for a pretrained generator, the sources and targets in its own tokens

    @property
    def inputs(self) -> Tensor:
        """What the generator reads."""
        return self.subwords[0] if self.subwords else self.sources

    @property
    def labels(self) -> Tensor:
        """What the generator imitates."""
        return self.subwords[1] if self.subwords else self.targets

    def split(self, size: int | None) -> list["Batch"]:
        """Micro-batches of at most `size` examples, or the whole batch if that is None."""
        if size is None:
            return [self]
        return [self._part(slice(start, start + size)) for start in range(0, len(self.index), size)]

    def _part(self, rows: slice) -> "Batch":
        return Batch(
            index=self.index[rows],
            examples=self.examples[rows],
            sources=self.sources[rows],
            refs=self.refs[rows],
            targets=self.targets[rows],
            subwords=tuple(ids[rows] for ids in self.subwords),
        )


@dataclass
class Split:
    """All of a split's examples, on the host. `Batch` says what the fields hold."""

    examples: list[Example]
    sources: Tensor
    refs: Ragged
    targets: Ragged
    device: torch.device  # where its batches go
    subwords: tuple[Ragged, Ragged] | tuple[()] = ()
    bleu_tokenizer: str = "none"  # sacrebleu's name for the one that suits the data set
    has_refs: bool = True  # if not, `refs` and `targets` hold an empty one for each example
    is_code: bool = False  # whether the data set's inputs are source code

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def inputs(self) -> Ragged:
        """What the generator reads."""
        return self.subwords[0] if self.subwords else Ragged.from_padded(self.sources[:, None])

    def batch(self, index: Tensor) -> Batch:
        def rows(table: Tensor | Ragged) -> Tensor:
            return send(trim(table[index]), self.device)

        subwords: tuple[Tensor, ...] = ()
        if self.subwords:
            prompts, labels = self.subwords
            subwords = (rows(prompts)[:, 0], rows(labels))
        return Batch(
            index=send(index, self.device),
            examples=[self.examples[i] for i in index.tolist()],
            sources=rows(self.sources),
            refs=rows(self.refs),
            targets=rows(self.targets),
            subwords=subwords,
        )


@dataclass
class PairData:
    train: Split
    held_out: dict[str, Split]  # valid, test and the --eval-files
    source: Side
    target: Side
    fingerprint: str
    examples: Examples
    min_count: int | None = None  # if this run counted a vocabulary

    @property
    def description(self) -> dict[str, Any]:
        """What a checkpoint must know about the model's inputs and outputs."""
        description: dict[str, Any] = {
            "task": "text to text",
            "source": self.source.description,
            "target": self.target.description,
            **self.examples.record,
        }
        if self.target.subwords:
            description["pretrained"] = self.target.subwords.description
        return description

    @property
    def settings(self) -> dict[str, Any]:
        """The flags whose values the data or --init have settled."""
        settings: dict[str, Any] = {"max_source_length": self.source.max_length, "max_length": self.target.max_length}
        if self.min_count:
            settings["min_count"] = self.min_count
        if self.target.subwords:
            pretrained = self.target.subwords.description
            settings["model"] = pretrained["model"]
            settings["prompt"] = pretrained["prompt"]
            settings["languages"] = tuple(pretrained.get("languages", ()))
            if self.target.subwords.lora:
                settings["lora_rank"] = self.target.subwords.lora["rank"]
        return settings


class SideFlags(Protocol):
    model: str | None
    prompt: str
    lora_rank: int
    max_source_length: int | None
    max_length: int | None


class DataFlags(SideFlags, Protocol):
    data: str | None
    eval_files: tuple[str, ...]
    eval_limit: int | None
    tokenized: Literal["auto", "yes", "no"]
    min_count: int | None
    reward_fn: RewardFn


def stored_side(description: dict[str, Any], subwords: Subwords | None, max_length: int | None) -> Side:
    """A side from its `description` in a checkpoint, with another length limit if one is given."""
    side = Side(**description, subwords=subwords)
    return replace(side, words=composed(side.words), max_length=max_length or side.max_length)


def stored_sides(args: SideFlags, description: dict[str, Any], subwords: Subwords | None) -> tuple[Side, Side]:
    """The source and target of a checkpoint, with the length limits of the flags if those are given."""
    source = stored_side(description["source"], subwords, args.max_source_length)
    target = stored_side(description["target"], subwords, args.max_length)
    return source, target


def new_sides(
    args: SideFlags, subwords: Subwords | None, references: list[str], longest_output: int = 50
) -> tuple[Side, Side]:
    """A source and a target that have no words yet. Their length limits are the flags', or else the model's own."""
    longest_input = _LONGEST_INPUT
    if subwords:
        longest_input = subwords.input_limit
        longest_output = subwords.output_limit(references)
    source = Side([], False, args.max_source_length or longest_input, subwords, RULES)
    target = Side([], False, args.max_length or longest_output, subwords, RULES)
    return source, target


def _with_words(side: Side, texts: list[str], tokenized: str, min_count: int) -> Side:
    """The side with a vocabulary that is counted on these texts. `tokenized` is that flag."""
    side = replace(side, tokenized=tokenized == "yes", rules=RULES)
    if tokenized == "auto":
        side.tokenized = looks_tokenized(texts, RULES)
    side.words = Vocabulary.count(map(side.split, texts), min_count).words
    if not side.words:
        raise InputError(f"--min-count {min_count}: no word is that frequent in the training text. Lower it")
    return side


def _looks_like_code(texts: list[str]) -> bool:
    sample = texts[:1000]
    return sum(bool(_CODE.search(text)) for text in sample) > len(sample) / 2


def encode_texts(side: Side, groups: list[list[str]], name: str, limit: int = 0) -> Ragged:
    """`Side.ragged` for texts. It prints how much of them the model cannot read."""
    # Interned, so that all occurrences of a word share one string in memory.
    sentences = [[list(map(sys.intern, side.split(text))) for text in group] for group in groups]
    encoded = side.ragged(sentences, limit)

    cut = sum(len(words) >= side.max_length for group in sentences for words in group)
    unknown = (encoded.ids >= len(side)).sum() / (encoded.ids >= FIRST_WORD).sum().clamp(min=1)
    print(f"{name}: {len(encoded.lengths):,}, of which {cut:,} cut to {side.max_length} tokens; {unknown:.1%} unknown")
    if not side.subwords:
        warn_if_cut(name, cut, len(encoded.lengths), side.max_length)
    return encoded


def encode_sources(source: Side, texts: list[str], name: str) -> Tensor:
    """Inputs as the word ids that a model reads, [N, S]."""
    if source.subwords:
        source = replace(source, max_length=min(source.max_length, _LONGEST_WORDS))
    return source.known(encode_texts(source, [[text] for text in texts], name).first_rows())


def text_or_chat(example: Example) -> str | Messages:
    return example.get("src_messages") or example["src"]


def _encode_split(
    examples: list[Example], name: str, source: Side, target: Side, device: torch.device, has_refs: bool
) -> Split:
    nothing = Ragged.from_lists([[END]] for _ in examples)
    split = Split(examples, nothing.first_rows(), nothing, nothing, device, has_refs=has_refs)
    if source.words:  # there are none if only a pretrained generator reads the inputs
        split.sources = encode_sources(source, [example["src"] for example in examples], f"{name} inputs")
    if has_refs:
        outputs = [example["refs"] for example in examples]
        split.refs = encode_texts(target, outputs, f"{name} references", LONGEST_REFERENCE * target.max_length)
        split.targets = replace(split.refs, ids=known(split.refs.ids, len(target))).cut(target.max_length)

    prompts = source.inputs([text_or_chat(example) for example in examples], f"{name} inputs", target.max_length)
    if prompts is not None and target.subwords:
        labels = nothing
        if has_refs:
            labels = Ragged.from_lists(target.subwords.target_ids(outputs, target.max_length, f"{name} references"))
        split.subwords = (prompts, labels)
    return split


def encode_splits(
    splits: Splits, source: Side, target: Side, device: torch.device, eval_limit: int | None, has_refs: bool
) -> tuple[Split, dict[str, Split]]:
    """The training split, and the others by name."""
    train = _encode_split(splits["train"], "train", source, target, device, has_refs)
    held_out = {}
    for name, examples in splits.items():
        if name == "train":
            continue
        if eval_limit and eval_limit < len(examples):
            print(f"{name}: --eval-limit takes the first {eval_limit:,} of {len(examples):,} examples")
            examples = examples[:eval_limit]
        held_out[name] = _encode_split(examples, name, source, target, device, has_refs)
    return train, held_out


def _fingerprint(splits: Splits, every_field: bool) -> str:
    """A hash of what the run reads. Only a user's reward function reads every field."""
    if every_field:
        return f"{stable_hash(splits):016x}"
    texts = [(name, example["src"], example["refs"]) for name in splits for example in splits[name]]
    return f"{stable_hash(texts):016x}"


def load_pairs(
    args: DataFlags,
    init: Checkpoint | None,
    device: torch.device,
    longest_output: int = 50,
    fields: tuple[str, ...] = (),
    languages: tuple[str, ...] = (),
    resumed: dict[str, Any] | None = None,
) -> PairData:
    """Load what the flags name, and print what was found.

    `longest_output` is the small model's default of --max-length. `resumed` is the description of a stopped run.
    """
    if args.data:
        rows, reader = read_data(Path(args.data), fields, needs_refs=not args.reward_fn)
    else:
        print("No --data: using a small generated toy task")
        rows, reader = toy_pairs(), PairReader(fields)
        reader.other_columns.add("id")
    examples = split_examples(rows, reader, init.model if init else None, resumed, args.eval_files)
    splits = examples.splits
    has_refs = reader.reads_refs
    train_inputs = [example["src"] for example in splits["train"]]
    train_outputs = [ref for example in splits["train"] for ref in example["refs"]] if has_refs else []

    subwords = choose_subwords(args, init, ("src",), languages)
    earlier = resumed or (init.model if init else None)
    if earlier:
        source, target = stored_sides(args, earlier, subwords)
    elif has_refs or subwords:
        source, target = new_sides(args, subwords, train_outputs, longest_output)
    else:
        raise InputError("--data has no references to learn to write from. Name a pretrained model with --model")

    # A vocabulary that no checkpoint brings is counted on the training split.
    min_count = None
    if not source.words or (has_refs and not target.words):
        min_count = args.min_count or min_count_for(len(train_inputs), most=2)
        if not source.words:
            source = _with_words(source, train_inputs, args.tokenized, min_count)
        if has_refs and not target.words:
            target = _with_words(target, train_outputs, args.tokenized, min_count)
    for name, side in (("Inputs", source), ("Outputs", target)):
        if side.words:
            print(f"{name}: {len(side.words):,} words, {describe_splitting(side.tokenized, side.rules)}")

    bleu_tokenizer = choose_tokenizer(train_outputs, target.tokenized) if has_refs else "none"
    train, held_out = encode_splits(splits, source, target, device, args.eval_limit, has_refs)
    for split in (train, *held_out.values()):
        split.bleu_tokenizer = bleu_tokenizer
        split.is_code = _looks_like_code(train_inputs)
    fingerprint = _fingerprint(splits, every_field=bool(args.reward_fn))
    return PairData(train, held_out, source, target, fingerprint, examples, min_count)
