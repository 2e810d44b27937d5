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
from common.padding import END, FIRST_WORD, UNKNOWN, Groups, Rows, known, pad_groups, send, trim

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
    counts = Counter(word for words in texts for before, word in pairwise(words) if not _SENTENCE_END.search(before))
    return {word.lower(): word for word, _ in reversed(counts.most_common())}


class Passage(NamedTuple):
    words: list[str]
    span: range  # the answer's words; empty if the passage does not hold it
    tags: list[str]  # one for each word, or none

    def window(self, size: int) -> "Passage":
        """At most `size` words, with the answer in the middle."""
        margin = max(0, size - len(self.span)) // 2
        start = max(0, min(self.span.start - margin, len(self.words) - size))
        stop = start + size
        span = range(self.span.start - start, min(self.span.stop, stop) - start)
        return Passage(self.words[start:stop], span, self.tags[start:stop])


def _answer_offset(example: Example) -> int | None:
    """The character at which the answer starts: as stated, or as whole words, or in any case, or inside a word."""
    answer = re.escape(example["answer"].strip())
    stated = example.get("answer_start")
    if answer and type(stated) is int and stated >= 0 and example["context"].startswith(example["answer"], stated):
        return stated
    if answer.lower() not in ("", *YES_NO):
        for pattern in (rf"(?<!\w){answer}(?!\w)", rf"(?i)(?<!\w){answer}(?!\w)", answer):
            if match := re.search(pattern, example["context"]):
                return match.start()
    return None


def _characters(text: str) -> int:
    return len("".join(unicodedata.normalize("NFC", text).split()))


def tags_of(example: Example) -> list[str]:
    """The data has one for each stretch between spaces."""
    count = len(example["context"].split())
    if not isinstance(example.get("tags"), list) or len(example["tags"]) != count:
        raise InputError(f'--tag-feature: example {example["id"]} needs {count} "tags", one for each context word')
    return list(map(str, example["tags"]))


class Lexicon(Vocabulary):
    """Its words are each in their usual spelling. `description` is a checkpoint's."""

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__(description["lexicon"]["words"])
        self.tags = {tag: n for n, tag in enumerate(description["lexicon"]["tags"], 1)}
        self.tokenized = description["lexicon"]["tokenized"]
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
            ids.append(self._ids.setdefault(word.lower(), FIRST_WORD + len(self._spellings)))
            self._spellings.setdefault(ids[-1], word)
        return ids

    def texts(self, questions: Rows, passage: Passage) -> list[str]:
        """Each word is spelled as in the middle of the passage's sentences, or else as usual."""
        rare = {word.lower(): word for word in passage.words if self._ids[word.lower()] >= len(self)}
        in_passage = rare | usual_spellings(passage.words)
        texts = []
        for ids in questions:
            usual = [self._spellings[i] for i in ids if i >= FIRST_WORD]
            text = self.join([in_passage.get(word.lower(), word) for word in usual])
            texts.append(text if self.tokenized else text[:1].upper() + text[1:])
        return texts

    def passage(self, example: Example) -> Passage:
        words = self.split(example["context"])
        span = range(0)
        offset = _answer_offset(example)
        if offset is not None:
            start = _characters(example["context"][:offset])
            ends = list(accumulate(len(word.strip(GLUE)) for word in words))
            last = bisect_left(ends, start + _characters(example["answer"]))
            span = range(bisect_right(ends, start), min(last + 1, len(words)))
        stretches = zip(tags_of(example), example["context"].split(), strict=True) if self.tags else ()
        return Passage(words, span, [tag for tag, stretch in stretches for _ in self.split(stretch)])


def copyable(source: Tensor) -> Tensor:
    """The ids [B, S] of the generator's window, without END and the answer after it."""
    return source[:, 0] * ((source[:, 0] == END).cumsum(1) == 0)


def as_tokens(ids: Tensor, window: Tensor, vocab_size: int) -> Tensor:
    """Word ids [B, K, T] as a copying generator writes them. A rare word is `vocab_size` plus its place in the window."""
    found, place = (ids[..., None] == window[:, None, None]).max(3)
    return torch.where(ids < vocab_size, ids, torch.where(found, vocab_size + place, UNKNOWN))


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
            copied = self.source[:, :1].take_along_dim((tokens - len(self.lexicon)).clamp(min=0), 2)
            return replace(self, has_words=True), torch.where(tokens < len(self.lexicon), tokens, copied)

        texts = self.subwords.decode(tokens)
        groups = []
        for text, has_ended in zip(texts, (tokens == END).any(2).flatten().tolist(), strict=True):
            ids = self.lexicon.number(self.lexicon.split(text))
            groups.append([[*ids, END] if has_ended else ids or [UNKNOWN]])
        questions = send(pad_groups(groups), tokens.device).view(*tokens.shape[:2], -1)
        return replace(self, has_words=True, written=texts), questions

    def texts(self, tokens: Tensor) -> list[str]:
        batch, questions = self.in_words(tokens.to(self.source.device))
        groups = zip(questions.tolist(), self.items, strict=True)
        return batch.written or [text for group, item in groups for text in self.lexicon.texts(group, item.passage)]

    def copy_rate(self, questions: Tensor) -> Tensor:
        """The share of the words [B, K, T] of each question that are in the generator's window."""
        is_word = questions >= FIRST_WORD
        in_window = (questions[..., None] == copyable(self.source)[:, None, None]).any(3)
        return (in_window & is_word).sum(2) / is_word.sum(2).clamp(min=1)

    def input_text(self, example: Example) -> str:
        return f"{example['answer']}: {example['context']}"


@cache
def _case(word: str) -> int:
    for pattern, case in {r"\d{4}$": _YEAR, r"\d": _NUMBER, r"\W": _SIGN}.items():
        if re.match(pattern, word):
            return case
    capitals = word[0].isupper() + (len(word) > 1 and word.isupper())
    return (_LOWER_CASE, _CAPITALISED, _ALL_CAPITALS)[capitals]


def _source_rows(window: Passage, answer: list[str], lexicon: Lexicon) -> Rows:
    """One example's rows of `Batch.source`. Padding fills up the last."""
    positions = []
    for place in range(len(window.words)):
        distance = min(place - window.span.start, 0) + max(place - window.span.stop + 1, 0)
        distance = min(max(distance, -_FARTHEST), _FARTHEST)
        positions.append(_FIRST_DISTANCE + _FARTHEST + distance if window.span else _NO_ANSWER)
    return [
        [*lexicon.number(window.words), END, *lexicon.number(answer)],
        positions + [_APPENDED] * (1 + len(answer)),
        [*map(_case, window.words), _LOWER_CASE, *map(_case, answer)],
        [lexicon.tags.get(tag, 0) for tag in window.tags],
    ]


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
        prompts = []
        longer = 0
        for example in examples:
            check_outputs([example["question"]], f"{name}, example {example['id']}")
            whole = lexicon.passage(example)
            longer += len(whole.words) > args.window
            window = (whole._replace(span=range(0)) if args.answer == "none" else whole).window(args.window)
            self.sources.append(_source_rows(window, lexicon.split(example["answer"])[: args.window], lexicon))

            words, span, _ = passage = whole.window(args.passage_length)
            self.items.append(Item(example, lexicon.split(example["question"]), passage))
            self._passages.append([lexicon.number(YES_NO + words), list(map(_case, YES_NO + words))])
            answer = example["answer"].strip().lower()
            places = [len(YES_NO) + place for place in span] or [YES_NO.index(answer) if answer in YES_NO else -1]
            self._spans.append([[places[0], places[-1]]])

            if task.subwords:
                words, span, _ = window
                parts = [words[: span.start], ["*"], words[span.start : span.stop], ["*"], words[span.stop :]]
                context = lexicon.join(words)
                marked = " ".join(map(lexicon.join, filter(None, parts))) if span else context
                prompts.append({"src": task.subwords.prompt(answer=example["answer"], context=context, marked=marked)})
        self.refs = [self.question_ids([item.question]) for item in self.items]

        self.unanswerable = self._spans.count([[-1, -1]])
        print(f"{name}: {longer:,} passages are cut to --window, and {self.unanswerable:,} do not hold their answer")
        if task.subwords:
            limit = task.subwords.input_limit
            rows = task.subwords.input_ids(prompts, limit, args.max_length, f"{name} prompts", wrap=False)
            self._prompts = [[row] for row in rows]
            questions = [[example["question"]] for example in examples]
            self._labels = task.subwords.target_ids(questions, args.max_length, f"{name} questions")
        else:
            report_cut(f"{name} questions", [len(item.question) + 1 for item in self.items], args.max_length)

    def question_ids(self, questions: list[list[str]]) -> Rows:
        """Each is closed by END, unless it is empty or cut off by the limit."""
        return [
            [*self.task.lexicon.number(words), END][: self.task.args.max_length] if words else [] for words in questions
        ]

    def batch(self, index: list[int]) -> Batch:
        task = self.task

        def rows(table: Groups) -> Tensor:
            return send(pad_groups([table[i] for i in index]), task.device)

        inputs = source = rows(self.sources)
        question = rows(self.refs)
        if task.subwords:
            inputs = rows(self._prompts)[:, 0]
            targets = rows(self._labels)
        elif task.args.copy:
            targets = as_tokens(question, copyable(source), len(task.lexicon))
        else:
            targets = known(question, len(task.lexicon))
        items = [self.items[i] for i in index]
        passage, case = rows(self._passages).unbind(1)
        examples = [item.example for item in items]
        span = rows(self._spans)[:, 0]
        return Batch(
            examples, inputs, targets, items, source, passage, case, span, question, task.lexicon, task.subwords
        )
