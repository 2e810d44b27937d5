"""A text-to-text data set, ready to train on: both sides as ids, and a vocabulary for each."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.cli import refuse_idle
from common.data.placement import keep, send, take
from common.data.splits import Example, Splits, complete_splits, stable_hash
from common.data.subwords import Subwords, choose_subwords
from common.data.text import Vocabulary, composed, join_words, looks_tokenized, split_words
from common.errors import InputError
from common.files import check_outputs
from common.padding import FIRST_WORD, known, trim
from common.pairs.files import read_pair_file, read_pairs
from common.pairs.toy import toy_pairs

_LONGEST_REFERENCE = 4  # times the length limit; an output earns next to nothing against a longer one


@dataclass
class Side:
    """How the inputs, or the outputs, turn into ids and back. With `subwords`, the generator's tokens are those."""

    words: list[str]
    tokenized: bool
    max_length: int
    subwords: Subwords | None = None

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def encode(self, groups: list[list[list[str]]], limit: int = 0) -> Tensor:
        """[groups, sentences, length], cut to the limit. Each unknown word has an id of its own."""
        limit = limit or self.max_length
        return Vocabulary(self.words).encode([[words[:limit] for words in group] for group in groups])[..., :limit]

    def known(self, ids: Tensor) -> Tensor:
        """The ids as a model reads them."""
        return trim(known(ids, len(self))[..., : self.max_length].long())

    def decode(self, tokens: Tensor) -> list[str]:
        """The generator's tokens [N, T] as text."""
        if self.subwords:
            return self.subwords.decode(tokens)
        return [join_words(words, self.tokenized) for words in Vocabulary(self.words).decode(tokens)]

    def split(self, text: str) -> list[str]:
        return split_words(text, self.tokenized)

    def as_words(self, tokens: Tensor) -> Tensor:
        """The generator's tokens [N, T] as the word ids that a retriever reads."""
        if not self.subwords:
            return tokens
        return self.known(self.encode([[self.split(text)] for text in self.decode(tokens)]))[:, 0].to(tokens.device)

    def inputs(self, texts: list[str], name: str) -> Tensor | None:
        """What a pretrained generator reads for these inputs."""
        if not self.subwords:
            return None
        limit = self.max_length + self.subwords.lengths([self.subwords.prompt(src="")])[0]
        return self.subwords.inputs([self.subwords.prompt(src=text) for text in texts], limit, name)


@dataclass
class Batch:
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
        """What it imitates."""
        return self.subwords[1] if self.subwords else self.targets


@dataclass
class Split:
    examples: list[Example]
    sources: Tensor  # these three are on the host
    refs: Tensor
    targets: Tensor
    device: torch.device
    subwords: tuple[Tensor, ...] = ()

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def inputs(self) -> Tensor:
        return self.subwords[0] if self.subwords else self.sources

    @cached_property
    def _kept(self) -> list[Tensor]:
        return [keep(x, self.device) for x in (self.sources, self.refs, self.targets, *self.subwords)]

    def batch(self, index: Tensor) -> Batch:
        sources, refs, targets, *subwords = (trim(take(x, index, self.device)) for x in self._kept)
        examples = [self.examples[i] for i in index.tolist()]
        return Batch(send(index, self.device), examples, sources, refs, targets, tuple(subwords))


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
        sides = {"source": self.source, "target": self.target}
        saved = {name: {k: v for k, v in vars(side).items() if k != "subwords"} for name, side in sides.items()}
        pretrained = {"pretrained": self.target.subwords.description} if self.target.subwords else {}
        return {"task": "text to text"} | saved | pretrained


def _subwords(args: Any, init: Checkpoint | None) -> Subwords | None:
    return choose_subwords(args, init, fields="src", idle="width source_vectors target_vectors label_smoothing")


def saved_sides(args: Any, init: Checkpoint) -> tuple[Side, Side]:
    """The checkpoint's, with the length limits of the flags if they give any."""
    refuse_idle(args, "min_count tokenized", "with --init, which brings the vocabularies")
    subwords = _subwords(args, init)
    source, target = (Side(**init.model[name], subwords=subwords) for name in ("source", "target"))
    source.words, target.words = composed(source.words), composed(target.words)
    source.max_length = args.max_source_length or source.max_length
    target.max_length = args.max_length or target.max_length
    return source, target


def _new_side(texts: list[str], args: Any, max_length: int | None, most: int, subwords: Subwords | None) -> Side:
    tokenized = looks_tokenized(texts) if args.tokenized == "auto" else args.tokenized == "yes"
    sentences = [split_words(text, tokenized) for text in texts]
    if not (words := Vocabulary.count(sentences, args.min_count).words):
        raise InputError(f"--min-count {args.min_count}: no word is that frequent in the training text. Lower it")
    lengths = subwords.lengths(texts) if subwords else [len(sentence) + 1 for sentence in sentences]
    usual = sorted(lengths)[math.ceil(0.999 * len(lengths)) - 1]
    return Side(words, tokenized, max_length or min(usual, most), subwords)


def _without_blanks(examples: list[Example], name: str) -> list[Example]:
    for example in examples:
        check_outputs(example["refs"], f"{name}, example {example['id']}")
    kept: list[Example] = [example | {"refs": [ref for ref in example["refs"] if ref.strip()]} for example in examples]
    blank = sum(len(old["refs"]) - len(new["refs"]) for old, new in zip(examples, kept, strict=True))
    kept = [example for example in kept if example["src"].strip() and example["refs"]]
    if blank or len(kept) < len(examples):
        print(f"{name}: left out {blank:,} blank references, and {len(examples) - len(kept):,} pairs with a blank side")
    if not kept:
        raise InputError(f"{name}: no example has both an input and a reference. Add some")
    return kept


def _read(args: Any) -> Splits:
    if not args.data:
        print("No --data: using a small generated toy task")
    splits = read_pairs(Path(args.data)) if args.data else toy_pairs()
    splits = complete_splits({name: _without_blanks(found, f"--data ({name})") for name, found in splits.items()})
    for path in map(Path, args.eval_files):
        name = path.name.partition(".")[0]
        while name in splits:
            name += "_file"
        splits[name] = _without_blanks(read_pair_file(path), f"--eval-files {path}")
    return splits


def encode_side(side: Side, groups: list[list[str]], name: str, limit: int = 0) -> Tensor:
    """`Side.encode` for texts. It prints how much of them the model cannot read."""
    words = [[list(map(sys.intern, split_words(text, side.tokenized))) for text in group] for group in groups]
    ids, cut = side.encode(words, limit), sum(len(sentence) >= side.max_length for sentence in chain(*words))
    unknown = (ids >= len(side)).sum() / (ids >= FIRST_WORD).sum().clamp(min=1)
    print(f"{name}: {sum(map(len, words)):,}, of which {cut:,} cut to {side.max_length} tokens; {unknown:.1%} unknown")
    return ids


def load_pairs(args: Any, init: Checkpoint | None, device: torch.device) -> PairData:
    """Load what the flags name, and print what was found."""
    splits = _read(args)
    inputs = [example["src"] for example in splits["train"]]
    if init:
        source, target = saved_sides(args, init)
    else:
        subwords = _subwords(args, None)
        source = _new_side(inputs, args, args.max_source_length, 120, subwords)
        outputs = [ref for example in splits["train"] for ref in example["refs"]]
        target = _new_side(outputs, args, args.max_length, 20 if args.reward == "retrieval" else 50, subwords)
    for name, side in {"Inputs": source, "Outputs": target}.items():
        print(f"{name}: {len(side.words):,} words, split at spaces{'' if side.tokenized else ' and punctuation'}")
    ready, seen = {}, set(inputs)
    for name, found in splits.items():
        examples = found if name == "train" else found[: args.eval_limit]
        limited = f" (--eval-limit, of {len(found):,})" * (len(examples) < len(found))
        sources = encode_side(source, [[example["src"]] for example in examples], f"{name} inputs{limited}")[:, 0]
        texts, limit = [example["refs"] for example in examples], _LONGEST_REFERENCE * target.max_length
        refs = encode_side(target, texts, f"{name} references", limit)
        ready[name] = Split(examples, source.known(sources), refs, target.known(refs), device)
        if target.subwords and (own := source.inputs([e["src"] for e in examples], f"{name} inputs")) is not None:
            ready[name].subwords = own, target.subwords.targets(texts, target.max_length, f"{name} references").long()
        if name != "train" and (overlap := sum(example["src"] in seen for example in examples)):
            print(f"Warning: {overlap:,} {name} inputs also occur in the training split, which can raise the scores")
    content = [(name, example["src"], example["refs"]) for name, examples in splits.items() for example in examples]
    fingerprint = stable_hash(splits if getattr(args, "reward_fn", None) else content)  # that sees every field
    return PairData(ready.pop("train"), ready, source, target, f"{fingerprint:016x}")
