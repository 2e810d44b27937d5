"""Passages and questions as ids. Every word has an id, whatever its case, and the networks know the first few."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.data import batches
from common.data.batches import Example
from common.data.records import check_outputs
from common.data.subwords import Subwords
from common.data.text import GLUE, SENTENCE_ENDS, Vocabulary, join_words, split_words
from common.errors import InputError, report_cut
from common.padding import END, FIRST_WORD, UNKNOWN, Groups, Rows, known, pad_groups, pad_rows, send, trim

# The case feature.
CASES = 6
_LOWER_CASE, _CAPITALISED, _ALL_CAPITALS, _YEAR, _NUMBER, _SIGN = range(CASES)

# The position feature. Its other values are a word's distance from the answer, from -_FARTHEST to _FARTHEST.
_NO_ANSWER, _APPENDED, _FIRST_DISTANCE = range(3)
_FARTHEST = 12
POSITIONS = _FIRST_DISTANCE + 2 * _FARTHEST + 1

YES_NO = ["yes", "no"]  # these open the discriminators' passage, so that such an answer is a span too
_SENTENCE_END = re.compile(f"[{re.escape(SENTENCE_ENDS)}]")
_split_words = lru_cache(64)(split_words)  # the questions on a passage mostly follow each other


def usual_spellings(*texts: list[str]) -> dict[str, str]:
    """Each word in lower case -> its most frequent spelling where it opens no sentence."""
    counts: Counter[str] = Counter()
    for words in texts:
        counts.update(word for before, word in pairwise(words) if not _SENTENCE_END.search(before))
    return {word.lower(): word for word, _ in reversed(counts.most_common())}


class Passage(NamedTuple):
    words: list[str]
    span: range  # the answer's words; empty if the passage does not hold it
    tags: list[str]  # one for each word, or none

    def window(self, size: int) -> "Passage":
        """At most `size` words, with the answer in the middle."""
        margin = max(0, size - len(self.span)) // 2
        start = min(self.span.start - margin, len(self.words) - size)
        start = max(0, start)
        stop = start + size
        answer_stop = min(self.span.stop, stop)
        span = range(self.span.start - start, answer_stop - start)
        return Passage(self.words[start:stop], span, self.tags[start:stop])


def _answer_offset(example: Example) -> int | None:
    """The character at which the answer starts: as stated, or as whole words, or in any case, or inside a word."""
    context = example["context"]
    answer = re.escape(example["answer"].strip())
    if not answer:
        return None
    stated = example.get("answer_start")
    if type(stated) is int and stated >= 0 and context.startswith(example["answer"], stated):
        return stated
    if answer.lower() in YES_NO:
        return None

    whole_words = rf"(?<!\w){answer}(?!\w)"
    for pattern in (whole_words, f"(?i){whole_words}", answer):
        if match := re.search(pattern, context):
            return match.start()
    return None


def _characters(text: str) -> int:
    return len("".join(unicodedata.normalize("NFC", text).split()))


def tags_of(example: Example) -> list[str]:
    """The data has one for each stretch between spaces."""
    tags = example.get("tags")
    count = len(example["context"].split())
    if not isinstance(tags, list) or len(tags) != count:
        raise InputError(f'--tag-feature: example {example["id"]} needs {count} "tags", one for each context word')
    return list(map(str, tags))


class Lexicon(Vocabulary):
    """Its words are each in their usual spelling. `description` is a checkpoint's."""

    def __init__(self, description: dict[str, Any]) -> None:
        stored = description["lexicon"]
        super().__init__(stored["words"])
        self.tags = {tag: n for n, tag in enumerate(stored["tags"], 1)}
        self.tokenized = stored["tokenized"]
        self.rules = description["rules"]
        self._spellings = dict(enumerate(self.words, FIRST_WORD))  # these two grow with every new word
        self._ids = {word.lower(): i for i, word in self._spellings.items()}

    def split(self, text: str) -> list[str]:
        return _split_words(text, self.tokenized, self.rules)

    def join(self, words: list[str]) -> str:
        return join_words(words, self.tokenized)

    def number(self, words: list[str]) -> list[int]:
        """A word outside the vocabulary gets an id of its own, so that it can be copied and matched."""
        ids = []
        for word in words:
            i = self._ids.setdefault(word.lower(), FIRST_WORD + len(self._spellings))
            self._spellings.setdefault(i, word)
            ids.append(i)
        return ids

    def texts(self, questions: Rows, passage: Passage) -> list[str]:
        """Each word is spelled as in the middle of the passage's sentences, or else as usual."""
        in_passage = {}
        for word in passage.words:
            if self._ids[word.lower()] >= len(self):  # a rare word has no usual spelling
                in_passage[word.lower()] = word
        in_passage |= usual_spellings(passage.words)

        texts = []
        for ids in questions:
            usual = [self._spellings[i] for i in ids if i >= FIRST_WORD]
            words = [in_passage.get(word.lower(), word) for word in usual]
            text = self.join(words)
            if not self.tokenized:
                text = text[:1].upper() + text[1:]
            texts.append(text)
        return texts

    def passage(self, example: Example) -> Passage:
        context = example["context"]
        words = self.split(context)
        span = range(0)
        offset = _answer_offset(example)
        if offset is not None:
            # The offsets count characters, without spaces.
            start = _characters(context[:offset])
            ends = list(accumulate(len(word.strip(GLUE)) for word in words))
            first = bisect_right(ends, start)
            last = bisect_left(ends, start + _characters(example["answer"]))
            span = range(first, min(last + 1, len(words)))

        tags = []
        if self.tags:
            for tag, stretch in zip(tags_of(example), context.split(), strict=True):
                tags += [tag for _ in self.split(stretch)]
        return Passage(words, span, tags)


def copyable(source: Tensor) -> Tensor:
    """The ids [B, S] of the generator's window, without END and the answer after it."""
    ids = source[:, 0]
    in_window = (ids == END).cumsum(1) == 0
    return ids * in_window


def as_tokens(ids: Tensor, window: Tensor, vocab_size: int) -> Tensor:
    """Word ids [B, T] as a copying generator writes them. A rare word is `vocab_size` plus its place in the window."""
    found, place = (ids[..., None] == window[:, None]).max(2)
    copied = torch.where(found, vocab_size + place, UNKNOWN)
    return torch.where(ids < vocab_size, ids, copied)


class Item(NamedTuple):
    example: Example
    question: list[str]
    passage: Passage  # the discriminators' window


@dataclass
class Batch(batches.Batch):
    items: list[Item]
    source: Tensor  # [B, 4, S]: the window's words, END and the answer's words, and their position, case and tag
    passage: Tensor  # [B, P]
    passage_case: Tensor  # [B, P]
    span: Tensor  # [B, 2]: the answer's first and last word in the passage, or -1
    question: Tensor  # [B, 1, T]: the real one, as word ids
    lexicon: Lexicon
    subwords: Subwords | None
    has_words: bool = False  # whether the questions that come with it are word ids, and not the generator's tokens
    written: list[str] | None = None  # what a pretrained generator wrote, which word ids would spell differently

    def in_words(self, tokens: Tensor) -> tuple["Batch", Tensor]:
        """The generator's tokens [B, K, T] as word ids, and the batch that goes with those."""
        if self.has_words:
            return self, tokens
        if not self.subwords:
            tokens = trim(tokens)
            places = tokens - len(self.lexicon)
            copied = self.source[:, :1].take_along_dim(places.clamp(min=0), 2)
            return replace(self, has_words=True), torch.where(places < 0, tokens, copied)

        texts = self.subwords.decode(tokens)
        rows = []
        for text, written in zip(texts, tokens.flatten(0, 1).tolist(), strict=True):
            ids = self.lexicon.number(self.lexicon.split(text))
            if END in written:
                ids.append(END)
            rows.append(ids or [UNKNOWN])
        questions = send(pad_rows(rows), tokens.device).unflatten(0, tokens.shape[:2])
        return replace(self, has_words=True, written=texts), questions

    def texts(self, tokens: Tensor) -> list[str]:
        batch, questions = self.in_words(tokens.to(self.source.device))
        if batch.written:
            return batch.written
        texts = []
        for group, item in zip(questions.tolist(), self.items, strict=True):
            texts += self.lexicon.texts(group, item.passage)
        return texts

    def count_copied(self, questions: Tensor) -> tuple[Tensor, Tensor]:
        """Word ids [B, K, T] -> how many of each question's words are in the generator's window, and of how many."""
        is_word = questions >= FIRST_WORD
        window = copyable(self.source)[:, None, None]
        in_window = (questions[..., None] == window).any(3)
        return (in_window & is_word).sum(2), is_word.sum(2)

    def input_text(self, example: Example) -> str:
        return f"{example['answer']}: {example['context']}"


@cache
def _case(word: str) -> int:
    if word[0].isdecimal():
        return _YEAR if re.fullmatch(r"\d{4}", word) else _NUMBER
    if re.match(r"\W", word):
        return _SIGN
    capitals = word[0].isupper() + (len(word) > 1 and word.isupper())
    return (_LOWER_CASE, _CAPITALISED, _ALL_CAPITALS)[capitals]


def _position(place: int, answer: range) -> int:
    if not answer:
        return _NO_ANSWER
    distance = 0
    if place < answer[0]:
        distance = max(place - answer[0], -_FARTHEST)
    if place > answer[-1]:
        distance = min(place - answer[-1], _FARTHEST)
    return _FIRST_DISTANCE + _FARTHEST + distance


def _source_rows(window: Passage, answer: list[str], lexicon: Lexicon) -> Rows:
    """One example's rows of `Batch.source`. Padding fills up the last."""
    words, span, tags = window
    positions = [_position(place, span) for place in range(len(words))]
    return [
        [*lexicon.number(words), END, *lexicon.number(answer)],
        positions + [_APPENDED] * (1 + len(answer)),
        [*map(_case, words), _LOWER_CASE, *map(_case, answer)],
        [lexicon.tags.get(tag, 0) for tag in tags],
    ]


def _reader_span(span: range, answer: str) -> list[int]:
    """One example's `Batch.span`."""
    if span:
        return [len(YES_NO) + span[0], len(YES_NO) + span[-1]]
    answer = answer.strip().lower()
    place = YES_NO.index(answer) if answer in YES_NO else -1
    return [place, place]


def _marked(window: Passage, lexicon: Lexicon) -> str:
    """Its text, with asterisks around the answer."""
    words, span, _ = window
    if not span:
        return lexicon.join(words)
    before = words[: span.start]
    answer = words[span.start : span.stop]
    after = words[span.stop :]
    parts = before, ["*"], answer, ["*"], after
    return " ".join(lexicon.join(part) for part in parts if part)


class Split(batches.Split):
    """Each passage is cut to a window for the generator, and to a longer one for the discriminators."""

    def __init__(self, task: Any, name: str, examples: list[Example]) -> None:
        self.task = task
        self.examples = examples
        self.items: list[Item] = []
        self.sources: Groups = []
        self._passages: Groups = []
        self._spans: Groups = []
        args = task.args
        lexicon = task.lexicon
        subwords = task.subwords
        prompts = []
        cut: Counter[str] = Counter()
        for example in examples:
            check_outputs([example["question"]], f"{name}, example {example['id']}")
            whole = lexicon.passage(example)
            answer = example["answer"]
            cut["--window"] += len(whole.words) > args.window
            cut["--passage-length"] += len(whole.words) > args.passage_length

            # What the generator reads. Without the answer, that is the passage's start.
            shown = whole._replace(span=range(0)) if args.answer == "none" else whole
            window = shown.window(args.window)
            answer_words = lexicon.split(answer)[: args.window]
            self.sources.append(_source_rows(window, answer_words, lexicon))
            if subwords:
                context = lexicon.join(window.words)
                prompt = subwords.prompt(answer=answer, context=context, marked=_marked(window, lexicon))
                prompts.append({"src": prompt})

            # What the discriminators read.
            passage = whole.window(args.passage_length)
            words = YES_NO + passage.words
            self.items.append(Item(example, lexicon.split(example["question"]), passage))
            self._passages.append([lexicon.number(words), list(map(_case, words))])
            self._spans.append([_reader_span(passage.span, answer)])
        self.refs = [[self.question_ids(item.question)] for item in self.items]

        self.unanswerable = self._spans.count([[-1, -1]])
        cuts = ", ".join(f"{count:,} are cut to {limit}" for limit, count in cut.items())
        print(f"{name} passages: {cuts}, and {self.unanswerable:,} do not hold their answer")
        if subwords:
            rows = subwords.input_ids(prompts, subwords.input_limit, args.max_length, f"{name} prompts", wrap=False)
            self._prompts = [[row] for row in rows]
            questions = [[example["question"]] for example in examples]
            self._labels = subwords.target_ids(questions, args.max_length, f"{name} questions")
        else:
            lengths = [len(item.question) + 1 for item in self.items]
            report_cut(f"{name} questions", lengths, args.max_length)

    def question_ids(self, words: list[str]) -> list[int]:
        """It is closed by END, unless it is empty or cut off by the limit."""
        if not words:
            return []
        ids = [*self.task.lexicon.number(words), END]
        return ids[: self.task.args.max_length]

    def batch(self, index: list[int]) -> Batch:
        task = self.task
        lexicon = task.lexicon

        def rows(table: Groups) -> Tensor:
            return send(pad_groups([table[i] for i in index]), task.device)

        inputs = source = rows(self.sources)
        question = rows(self.refs)
        if task.subwords:
            inputs = rows(self._prompts)[:, 0]
            targets = rows(self._labels)
        elif task.args.copy:
            targets = as_tokens(question[:, 0], copyable(source), len(lexicon))[:, None]
        else:
            targets = known(question, len(lexicon))

        items = [self.items[i] for i in index]
        passage, case = rows(self._passages).unbind(1)
        return Batch(
            examples=[item.example for item in items],
            inputs=inputs,
            targets=targets,
            items=items,
            source=source,
            passage=passage,
            passage_case=case,
            span=rows(self._spans)[:, 0],
            question=question,
            lexicon=lexicon,
            subwords=task.subwords,
        )
