"""A text-to-text data set, ready to train on: both sides as ids, and a vocabulary for each."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.cli import RewardFn, refuse_unused
from common.data.placement import send
from common.data.ragged import Ragged
from common.data.splits import Example, Splits, complete_splits, stable_hash
from common.data.subwords import Messages, Subwords, choose_subwords
from common.data.text import RULES, Vocabulary, composed, describe_splitting, join_words, looks_tokenized, split_words
from common.errors import InputError, NoOutputs
from common.files import check_outputs
from common.metrics.bleu import choose_tokenizer
from common.padding import END, FIRST_WORD, known, trim
from common.pairs.files import read_pair_file, read_pairs, read_prompt_file, read_prompts
from common.pairs.toy import toy_pairs

_LONGEST_INPUT = 120  # tokens: the default length limit follows the data, up to this
LONGEST_PROMPT = 1024  # the default limit of a decoder-only model's inputs, and of inputs without references
FREE_LENGTH = 64  # the default limit of outputs where there are no references
LONGEST_REFERENCE = 4  # times the length limit; an output earns next to nothing against a longer one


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

    def inputs(self, texts: Sequence[str | Messages], name: str, output_length: int = 0) -> Tensor | None:
        """What a pretrained generator reads for these inputs, or None if the generator reads words."""
        subwords = self.subwords
        if not subwords:
            return None
        prompts = [subwords.prompt(src=text) if isinstance(text, str) else subwords.chat(text) for text in texts]
        return subwords.inputs(prompts, self.max_length + subwords.prompt_length(), name, output_length)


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
    subwords: tuple[Tensor, Ragged] | tuple[()] = ()
    bleu_tokenizer: str = "none"  # sacrebleu's name for the one that suits the data set
    has_refs: bool = True  # if not, `refs` and `targets` hold an empty one for each example

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def inputs(self) -> Tensor:
        """What the generator reads."""
        return self.subwords[0] if self.subwords else self.sources

    def batch(self, index: Tensor) -> Batch:
        def rows(table: Tensor | Ragged) -> Tensor:
            return send(trim(table[index]), self.device)

        return Batch(
            index=send(index, self.device),
            examples=[self.examples[i] for i in index.tolist()],
            sources=rows(self.sources),
            refs=rows(self.refs),
            targets=rows(self.targets),
            subwords=tuple(rows(table) for table in self.subwords),
        )


@dataclass
class PairData:
    train: Split
    held_out: dict[str, Split]  # valid, test and the --eval-files
    source: Side
    target: Side
    fingerprint: str

    @property
    def description(self) -> dict[str, Any]:
        """What a checkpoint must know about the model's inputs and outputs."""
        description: dict[str, Any] = {
            "task": "text to text",
            "source": self.source.description,
            "target": self.target.description,
        }
        if self.target.subwords:
            description["pretrained"] = self.target.subwords.description
        return description

    @property
    def settings(self) -> dict[str, Any]:
        """The flags whose values the data or --init have settled."""
        settings: dict[str, Any] = {"max_source_length": self.source.max_length, "max_length": self.target.max_length}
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
    min_count: int
    reward_fn: RewardFn


def _choose_subwords(args: SideFlags, init: Checkpoint | None, languages: tuple[str, ...]) -> Subwords | None:
    lstm_flags = ("width", "source_vectors", "target_vectors", "label_smoothing")
    return choose_subwords(args, init, fields=("src",), idle=lstm_flags, languages=languages)


def stored_side(description: dict[str, Any], subwords: Subwords | None, max_length: int | None) -> Side:
    """A side from its `description` in a checkpoint, with another length limit if one is given."""
    side = Side(**description, subwords=subwords)
    return replace(side, words=composed(side.words), max_length=max_length or side.max_length)


def saved_sides(args: SideFlags, init: Checkpoint, languages: tuple[str, ...] = ()) -> tuple[Side, Side]:
    """The source and target of --init, once it is clear that no flag asks for other vocabularies."""
    refuse_unused(args, "min_count", "tokenized", because="with --init, which brings the vocabularies")
    subwords = _choose_subwords(args, init, languages)
    source = stored_side(init.model["source"], subwords, args.max_source_length)
    target = stored_side(init.model["target"], subwords, args.max_length)
    return source, target


def splitting_rules(stored_model: dict[str, Any] | None) -> int:
    """The version of `split_words` for a new vocabulary. A resumed run keeps the one that it began with."""
    if stored_model is None:
        return RULES
    return Side(**stored_model["source"]).rules


def _new_side(
    args: DataFlags, texts: list[str], max_length: int | None, longest: int, subwords: Subwords | None, rules: int
) -> Side:
    """Count a vocabulary. Without `max_length`, the limit fits 99.9% of the texts, but is at most `longest`."""
    tokenized = args.tokenized == "yes"
    if args.tokenized == "auto":
        tokenized = looks_tokenized(texts, rules)
    sentences = [split_words(text, tokenized, rules) for text in texts]
    words = Vocabulary.count(sentences, args.min_count).words
    if not words:
        raise InputError(f"--min-count {args.min_count}: no word is that frequent in the training text. Lower it")

    lengths = [len(sentence) + 1 for sentence in sentences]  # with the end token
    if subwords:
        lengths = subwords.lengths(texts)
    usual_length = sorted(lengths)[math.ceil(0.999 * len(lengths)) - 1]
    return Side(words, tokenized, max_length or min(usual_length, longest), subwords, rules)


def _without_blanks(examples: list[Example], name: str) -> list[Example]:
    kept = []
    blank_refs = 0
    for example in examples:
        check_outputs(example["refs"], f"{name}, example {example['id']}")
        refs = [ref for ref in example["refs"] if ref.strip()]
        blank_refs += len(example["refs"]) - len(refs)
        if refs and example["src"].strip():
            kept.append(example | {"refs": refs})

    blank_pairs = len(examples) - len(kept)
    if blank_refs or blank_pairs:
        print(f"{name}: left out {blank_refs:,} blank references, and {blank_pairs:,} pairs with a blank side")
    if not kept:
        raise InputError(f"{name}: no example has both an input and a reference. Add some")
    return kept


def without_blank_inputs(examples: list[Example], name: str) -> list[Example]:
    kept = [example for example in examples if example["src"].strip()]
    if len(kept) < len(examples):
        print(f"{name}: left out {len(examples) - len(kept):,} blank inputs")
    if not kept:
        raise InputError(f"{name}: no example has an input. Add some")
    return kept


def _read_data(args: DataFlags, fields: tuple[str, ...]) -> tuple[Splits, bool]:
    """The splits that --data has, and whether they have references."""
    if not args.data:
        print("No --data: using a small generated toy task")
        return toy_pairs(), True
    try:
        return read_pairs(Path(args.data), fields), True
    except NoOutputs as error:
        if not args.reward_fn:
            raise InputError(f"{error}. To train without references, give --reward-fn") from error
    print("--data has no references, so there is no supervised phase, and only --reward-fn scores the outputs")
    return read_prompts(Path(args.data), fields), False


def _read_splits(args: DataFlags, fields: tuple[str, ...]) -> tuple[Splits, bool]:
    """train, valid and test, and then each of the --eval-files under its own name; and if they have references."""
    found, has_refs = _read_data(args, fields)
    usable = _without_blanks if has_refs else without_blank_inputs
    splits = complete_splits({name: usable(found[name], f"--data ({name})") for name in found})

    for path in map(Path, args.eval_files):
        name = path.name.partition(".")[0]
        while name in splits:
            name += "_file"
        examples = read_pair_file(path, fields=fields) if has_refs else read_prompt_file(path, fields)
        splits[name] = usable(examples, f"--eval-files {path}")
    return splits, has_refs


def encode_texts(side: Side, groups: list[list[str]], name: str, limit: int = 0) -> Ragged:
    """`Side.ragged` for texts. It prints how much of them the model cannot read."""
    # Interned, so that all occurrences of a word share one string in memory.
    sentences = [[list(map(sys.intern, side.split(text))) for text in group] for group in groups]
    encoded = side.ragged(sentences, limit)

    cut = sum(len(words) >= side.max_length for group in sentences for words in group)
    unknown = (encoded.ids >= len(side)).sum() / (encoded.ids >= FIRST_WORD).sum().clamp(min=1)
    print(f"{name}: {len(encoded.lengths):,}, of which {cut:,} cut to {side.max_length} tokens; {unknown:.1%} unknown")
    return encoded


def encode_sources(source: Side, texts: list[str], name: str) -> Tensor:
    """Inputs as the word ids that a model reads, [N, S]."""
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
    seen_inputs = {example["src"] for example in splits["train"]}
    held_out = {}
    for name, examples in splits.items():
        if name == "train":
            continue
        if eval_limit and eval_limit < len(examples):
            print(f"{name}: --eval-limit takes the first {eval_limit:,} of {len(examples):,} examples")
            examples = examples[:eval_limit]
        held_out[name] = _encode_split(examples, name, source, target, device, has_refs)

        overlap = sum(example["src"] in seen_inputs for example in examples)
        if overlap:
            print(f"Warning: {overlap:,} {name} inputs also occur in the training split, which can raise the scores")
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
    rules: int = RULES,
) -> PairData:
    """Load what the flags name, and print what was found. `longest_output` caps the default of --max-length."""
    splits, has_refs = _read_splits(args, fields)
    train_inputs = [example["src"] for example in splits["train"]]
    train_outputs = [ref for example in splits["train"] for ref in example["refs"]] if has_refs else []

    # The vocabularies come from the checkpoint, or from the training split alone.
    if init:
        source, target = saved_sides(args, init, languages)
        subwords = target.subwords
    else:
        subwords = _choose_subwords(args, None, languages)
        if not (has_refs or subwords):
            raise InputError("--data has no references to learn to write from. Name a pretrained model with --model")
        source = Side([], False, args.max_source_length or 0, subwords, rules)
        target = Side([], False, args.max_length or 0, subwords, rules)

    # A pretrained generator's checkpoint can lack one too.
    if not source.words:
        if subwords and (subwords.ends or not has_refs):
            source.max_length = source.max_length or LONGEST_PROMPT
        source = _new_side(args, train_inputs, source.max_length, _LONGEST_INPUT, subwords, rules)
    if has_refs and not target.words:
        target = _new_side(args, train_outputs, target.max_length, longest_output, subwords, rules)
    target.max_length = target.max_length or FREE_LENGTH
    for name, side in (("Inputs", source), ("Outputs", target)):
        if side.words:
            print(f"{name}: {len(side.words):,} words, {describe_splitting(side.tokenized, side.rules)}")

    bleu_tokenizer = choose_tokenizer(train_outputs, target.tokenized) if has_refs else "none"
    train, held_out = encode_splits(splits, source, target, device, args.eval_limit, has_refs)
    for split in (train, *held_out.values()):
        split.bleu_tokenizer = bleu_tokenizer
    return PairData(train, held_out, source, target, _fingerprint(splits, every_field=bool(args.reward_fn)))
