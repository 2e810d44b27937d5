"""A question data set, ready to train on. Every word has an id, whatever its case; networks know the first few."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.cli import inherit
from common.data.placement import keep, send, take
from common.data.splits import Example, complete_splits, stable_hash
from common.data.subwords import Subwords, choose_subwords
from common.data.text import composed, join_words, looks_tokenized, split_words
from common.errors import InputError
from common.files import check_outputs
from common.padding import END, FIRST_WORD, PAD, UNKNOWN, trim
from common.questions.files import read_questions
from common.questions.passages import Passage, mid_sentence, read_passage, usual_spellings
from common.questions.toy import toy_questions

_SHAPES = (r"\d{4}$", r"\d", r"\W")  # a year, another number, a sign; words are lower case, capitalised or all capitals
_FARTHEST = 12  # words further than this from the answer share a position
_LONGEST_PROMPT = 512
CASES, POSITIONS = len(_SHAPES) + 3, 2 * _FARTHEST + 3
YES_NO = ["yes", "no"]  # these open the discriminators' passage, so that such an answer is a span too


@cache
def _case(word: str) -> int:
    shapes = (3 + n for n, shape in enumerate(_SHAPES) if re.match(shape, word))
    return next(shapes, word[0].isupper() + (len(word) > 1 and word.isupper()))


def _table(rows: Iterable[list[int]]) -> Tensor:
    rows = list(rows)
    array = np.full((len(rows), max([1, *map(len, rows)])), PAD, np.int32)
    for place, row in zip(array, rows, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(array)


def _padded(rows: Iterable[list[int]], device: torch.device) -> Tensor:
    return send(_table(rows).long(), device)


def _contexts(window: Passage, tokenized: bool) -> dict[str, str]:
    """The window as text: plain, and with its answer between asterisks."""
    words, span = window.words, window.span
    parts = [words[: span.start], ["*"], words[span.start : span.stop], ["*"], words[span.stop :]] if span else [words]
    marked = " ".join(join_words(part, tokenized) for part in parts if part)
    return {"context": join_words(words, tokenized), "marked": marked}


@dataclass
class Lexicon:
    words: list[str]  # the vocabulary, most frequent first, each in its usual spelling
    tags: list[str]
    tokenized: bool
    subwords: Subwords | None = None  # the tokens of a pretrained generator

    def __post_init__(self) -> None:
        self._spellings = [""] * FIRST_WORD + self.words  # these two grow with every new word
        self._ids = {word.lower(): i for i, word in enumerate(self.words, FIRST_WORD)}

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def ids(self, words: list[str]) -> list[int]:
        for word in words:
            if self._ids.setdefault(word.lower(), len(self._spellings)) == len(self._spellings):
                self._spellings.append(word)
        return [self._ids[word.lower()] for word in words]

    def text(self, ids: list[int], passage: Passage) -> str:
        """The question, with each word spelled as in the middle of the passage's sentences, or else as usual."""
        rare = {word.lower(): word for word in passage.words if self._ids.get(word.lower(), 0) >= len(self)}
        spellings, words = rare | passage.spellings, [self._spellings[i] for i in ids if i >= FIRST_WORD]
        text = join_words([spellings.get(word.lower(), word) for word in words], self.tokenized)
        return text if self.tokenized else text[:1].upper() + text[1:]


class Source(NamedTuple):
    """What the generator reads, all [B, S]: the window's words, END and the answer's words, and their features."""

    ids: Tensor
    position: Tensor
    case: Tensor
    tag: Tensor


@dataclass
class Item:
    example: Example
    question: list[str]
    passage: Passage  # the discriminators' window
    source: list[list[int]]  # the rows of `Source`
    span: tuple[int, int]  # the answer's first and last word after YES_NO is put in front, or -1


@dataclass
class Batch:
    items: list[Item]
    lexicon: Lexicon
    source: Source
    passage: Tensor  # [B, P]
    passage_case: Tensor  # [B, P]
    span: Tensor  # [B, 2]
    question: Tensor  # [B, 1, T]
    subwords: tuple[Tensor, ...] = ()  # for a pretrained generator, its prompt and the question in its own tokens
    written: list[str] | None = None  # and the text that it wrote, which word ids would spell differently

    @property
    def inputs(self) -> Any:
        """What the generator reads."""
        return self.subwords[0] if self.subwords else self.source

    def as_words(self, tokens: Tensor) -> tuple["Batch", Tensor]:
        """A pretrained generator's tokens [B, K, T] as word ids, and the batch to reward them with."""
        assert self.lexicon.subwords
        flat, lexicon = tokens.flatten(0, 1).cpu(), self.lexicon
        texts, ended = self.lexicon.subwords.decode(flat), (flat == END).any(1).tolist()
        rows = (
            lexicon.ids(split_words(text, lexicon.tokenized)) + [END] * end or [UNKNOWN]
            for text, end in zip(texts, ended, strict=True)
        )
        return replace(self, written=texts), _padded(rows, tokens.device).unflatten(0, tokens.shape[:2])

    def texts(self, questions: Tensor) -> list[str]:
        """Word ids [B, K, T] -> B * K texts."""
        if self.written is not None:
            return self.written
        groups = zip(questions.tolist(), self.items, strict=True)
        return [self.lexicon.text(ids, item.passage) for group, item in groups for ids in group]


class Split:
    def __init__(self, name: str, examples: list[Example], lexicon: Lexicon, args: Any, device: torch.device) -> None:
        self.lexicon, self.device, self._max_length = lexicon, device, args.max_length
        self.items, cut, tags = [], Counter[str](), {tag: n for n, tag in enumerate(lexicon.tags, 1)}
        prompts = []
        for example in examples:
            check_outputs([example["question"]], f"{name}, example {example['id']}")
            whole = read_passage(example, lexicon.tokenized, bool(tags))
            question, answer = (split_words(example[field], lexicon.tokenized) for field in ("question", "answer"))
            window, passage = whole.window(args.window), whole.window(args.passage_length)
            span, answer = window.span, answer[: args.window]
            distances = (min(i - span.start, 0) + max(i + 1 - span.stop, 0) for i in range(len(window.words)))
            positions = [2 + _FARTHEST + max(-_FARTHEST, min(d, _FARTHEST)) if span else 0 for d in distances]
            source = [
                [*lexicon.ids(window.words), END, *lexicon.ids(answer)],
                positions + [1] * (1 + len(answer)),
                [*map(_case, window.words), 0, *map(_case, answer)],
                [tags.get(tag, 0) for tag in window.tags],
            ]
            source[3] += [0] * (len(source[0]) - len(source[3]))
            place = (YES_NO.index(word),) * 2 if (word := example["answer"].strip().lower()) in YES_NO else (-1, -1)
            place = (passage.span[0] + len(YES_NO), passage.span[-1] + len(YES_NO)) if passage.span else place
            self.items.append(Item(example, question, passage, source, place))
            if lexicon.subwords:
                prompts.append(
                    lexicon.subwords.prompt(answer=example["answer"], **_contexts(window, lexicon.tokenized))
                )
            cut.update({
                f"passages cut to --window {args.window}": len(whole.words) > args.window,
                f"cut to --passage-length {args.passage_length}": len(whole.words) > args.passage_length,
                f"questions cut to --max-length {args.max_length}": len(question) >= args.max_length,
            })  # fmt: skip
        read = [i >= len(lexicon) for item in self.items for i in item.source[0]]
        counts = "".join(f"; {count:,} {what}" for what, count in cut.items() if count)
        print(f"{name}: {len(examples):,} examples; {np.mean(read):.1%} of their words unknown{counts}")
        if lost := [item.example["id"] for item in self.items if item.span[0] < 0]:
            print(f"{name}: {len(lost):,} passages do not hold their answer, first {lost[0]}. No reader can find it")
        passages = [YES_NO + item.passage.words for item in self.items]
        tables = [
            *map(_table, zip(*(item.source for item in self.items), strict=True)),
            _table(map(lexicon.ids, passages)),
            _table(list(map(_case, words)) for words in passages),
            _table(list(item.span) for item in self.items),
            _table(self._question(item.question) for item in self.items)[:, None],
        ]
        if lexicon.subwords:
            tables.append(lexicon.subwords.inputs(prompts, _LONGEST_PROMPT, f"{name} prompts"))
            tables.append(
                lexicon.subwords.targets([[e["question"]] for e in examples], args.max_length, f"{name} questions")
            )
        self._tables = [keep(table, device) for table in tables]

    def __len__(self) -> int:
        return len(self.items)

    def source_lengths(self) -> Tensor:
        return torch.tensor([len(item.source[0]) for item in self.items])

    def _question(self, words: list[str]) -> list[int]:
        return [*self.lexicon.ids(words), END][: self._max_length] if words else []

    def questions(self, groups: list[list[list[str]]]) -> Tensor:
        """B groups of K questions as ids [B, K, T], each closed by END, unless it is empty or cut off by the limit."""
        return _padded(map(self._question, chain(*groups)), self.device).unflatten(0, (len(groups), -1))

    def batch(self, index: Tensor) -> Batch:
        rows = (take(table, index, self.device).long() for table in self._tables)
        ids, position, case, tag, passage, passage_case, span, question, *subwords = rows
        ids, passage = trim(ids), trim(passage)
        source = Source(ids, *(x[:, : ids.shape[1]] for x in (position, case, tag)))
        read = passage, passage_case[:, : passage.shape[1]], span
        items = [self.items[i] for i in index.tolist()]
        return Batch(items, self.lexicon, source, *read, trim(question), tuple(map(trim, subwords)))


@dataclass
class QuestionData:
    train: Split
    held_out: dict[str, Split]
    description: dict[str, Any]  # what a checkpoint must know about the model's inputs and outputs
    fingerprint: str


def _subwords(args: Any, init: Checkpoint | None) -> Subwords | None:
    idle = "width embed_width answer position_feature case_feature tag_feature copy coverage coverage_weight"
    return choose_subwords(args, init, "answer context marked", idle)


def _new_lexicon(examples: list[Example], args: Any) -> Lexicon:
    """A word counts once for each passage that has it, in the text or in a question, so that topics weigh little."""
    texts = (example[field] for example in examples for field in ("context", "question"))
    tokenized = looks_tokenized(texts) if args.tokenized == "auto" else args.tokenized == "yes"
    groups: dict[str, list[str]] = {}
    for example in examples:
        groups.setdefault(example["context"], [example["context"]]).append(example["question"])
    sentences = [[split_words(text, tokenized) for text in group] for group in groups.values()]
    counts = Counter(word for group in sentences for word in {word.lower() for words in group for word in words})
    spellings = usual_spellings([word for group in sentences for words in group for word in mid_sentence(words)])
    ranked = sorted((word for word in counts if counts[word] >= args.min_count), key=lambda w: (-counts[w], w))
    if not ranked:
        raise InputError(f"--min-count {args.min_count}: no word is in that many training passages. Lower it")
    tagged = (read_passage(example, tokenized, True) for example in examples if args.tag_feature)
    tags = sorted({tag for passage in tagged for tag in passage.tags})
    words = [spellings.get(word, word) for word in ranked[: args.vocab_size]]
    return Lexicon(words, tags, tokenized, _subwords(args, None))


def saved_lexicon(args: Any, init: Checkpoint) -> Lexicon:
    """It also puts the checkpoint's settings for reading text into `args`."""
    vars(args).update(inherit(args, init.model["reading"]))
    saved = init.model["lexicon"]
    return Lexicon(**saved | {"words": composed(saved["words"])}, subwords=_subwords(args, init))


def load_questions(args: Any, init: Checkpoint | None, device: torch.device) -> QuestionData:
    """Load what the flags name, and print what was found."""
    if not args.data:
        print("No --data: using a small generated toy task")
    found = read_questions(Path(args.data)) if args.data else toy_questions()
    splits = {name: [e for e in found[name] if e["context"].strip() and e["question"].strip()] for name in found}
    if blank := sum(len(found[name]) - len(splits[name]) for name in found):
        print(f"Left out {blank:,} examples with a blank passage or question")
    splits = complete_splits(splits, key="context")
    lexicon = saved_lexicon(args, init) if init else _new_lexicon(splits["train"], args)
    print(f"{len(lexicon.words):,} words, split at spaces{'' if lexicon.tokenized else ' and punctuation'}")
    ready, seen = {}, {example["context"] for example in splits["train"]}
    for name, examples in splits.items():
        limit = None if name == "train" else args.eval_limit
        limited = f" (--eval-limit, of {len(examples):,})" * (len(examples[:limit]) < len(examples))
        ready[name] = Split(name + limited, examples[:limit], lexicon, args, device)
        if name != "train" and (overlap := sum(example["context"] in seen for example in examples)):
            print(f"Warning: {overlap:,} {name} passages also occur in the training split, which can raise the scores")
    saved = {name: getattr(lexicon, name) for name in ("words", "tags", "tokenized")}
    reading = {name: getattr(args, name) for name in ("tokenized", "vocab_size", "min_count", "window")}
    description = {"task": "questions", "lexicon": saved, "reading": reading}
    description |= {"pretrained": lexicon.subwords.description} if lexicon.subwords else {}
    return QuestionData(ready.pop("train"), ready, description, f"{stable_hash(splits):016x}")
