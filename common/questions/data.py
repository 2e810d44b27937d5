"""Loads question data, cuts each passage to what the generator and the discriminators read, and makes batches."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.data import batches
from common.data.batches import Example, gc_paused, stable_hash
from common.data.preview import print_first_input
from common.data.records import MOST_REFERENCES, check_outputs
from common.data.splits import hold_out
from common.data.subwords import Subwords
from common.data.text import default_min_count
from common.errors import report_cut
from common.metrics.bleu import choose_tokenizer
from common.migration import is_older
from common.models.shifted_ids import ShiftedIds
from common.padding import END, FIRST_WORD, UNKNOWN, Groups, Rows, known, pad_groups, pad_rows, send, trim
from common.progress import progress
from common.questions.files import QuestionReader
from common.questions.passages import YES_NO, Lexicon, Passage, build_lexicon
from common.questions.toy import toy_questions

DEFAULT_MAX_LENGTH = 30  # for the small generator

# The values of the case feature.
CASES = 6
_LOWER_CASE, _CAPITALISED, _ALL_CAPITALS, _YEAR, _NUMBER, _PUNCTUATION = range(CASES)

# The values of the position feature: the passage lacks its answer; the word is part of the answer that is appended to
# the passage; and then one value for each distance from the answer, from -_FARTHEST to _FARTHEST.
_NO_ANSWER, _APPENDED, _FIRST_DISTANCE = range(3)
_FARTHEST = 12
POSITIONS = _FIRST_DISTANCE + 2 * _FARTHEST + 1


def window_ids(source: Tensor) -> Tensor:
    """The word ids [B, S] of the window in `Batch.source`. END and the answer after it become PAD."""
    ids = source[:, 0]
    in_window = (ids == END).cumsum(1) == 0
    return ids * in_window


def to_copy_tokens(ids: Tensor, window: Tensor, vocab_size: int) -> Tensor:
    """Word ids [B, T] -> a copying generator's tokens. A rare word is `vocab_size` plus its position in the window."""
    found, position = (ids[..., None] == window[:, None]).max(2)
    copied = torch.where(found, vocab_size + position, UNKNOWN)
    return torch.where(ids < vocab_size, ids, copied)


class Item(NamedTuple):
    """An example, split into words."""

    example: Example
    question: list[str]
    passage: Passage  # cut to what the discriminators read


@dataclass
class Batch(batches.Batch):
    items: list[Item]
    source: Tensor  # [B, 4, S]: the word ids of the window, END and the answer; then their position, case and tag
    passage: Tensor  # [B, P]: the word ids that the discriminators read
    passage_case: Tensor  # [B, P]: the case feature of those words
    span: Tensor  # [B, 2]: the answer's first and last position in `passage`, or -1 if it is not there
    question: Tensor  # [B, 1, T]: the real question's word ids
    lexicon: Lexicon
    subwords: Subwords | None
    takes_word_ids: bool = False  # whether `texts` and rewards get word ids with this batch, not the generator's tokens
    decoded: list[str] | None = None  # a pretrained generator's exact texts, as word ids lose their case

    def to_word_ids(self, tokens: Tensor) -> tuple["Batch", Tensor]:
        """The generator's tokens [B, K, T] -> a copy of this batch that takes word ids, and the tokens as word ids."""
        if self.takes_word_ids:
            return self, tokens
        if not self.subwords:
            tokens = trim(tokens)
            positions = tokens - len(self.lexicon)
            copied = self.source[:, :1].take_along_dim(positions.clamp(min=0), 2)
            return replace(self, takes_word_ids=True), torch.where(positions < 0, tokens, copied)

        texts = ShiftedIds(self.subwords).decode(tokens)
        rows = []
        for text, row in zip(texts, tokens.flatten(0, 1).tolist(), strict=True):
            ids = self.lexicon.word_ids(self.lexicon.split(text))
            if END in row:
                ids.append(END)
            rows.append(ids or [UNKNOWN])
        questions = send(pad_rows(rows), tokens.device).unflatten(0, tokens.shape[:2])
        return replace(self, takes_word_ids=True, decoded=texts), questions

    def texts(self, tokens: Tensor) -> list[str]:
        batch, questions = self.to_word_ids(tokens.to(self.source.device))
        if batch.decoded:
            return batch.decoded
        texts = []
        for group, item in zip(questions.tolist(), self.items, strict=True):
            texts += self.lexicon.texts(group, item.passage)
        return texts

    def count_copied(self, questions: Tensor) -> tuple[Tensor, Tensor]:
        """Word ids [B, K, T] -> how many of a question's words are in the window, and how many it has. Both [B, K]."""
        is_word = questions >= FIRST_WORD
        window = window_ids(self.source)[:, None, None]
        in_window = (questions[..., None] == window).any(3)
        return (in_window & is_word).sum(2), is_word.sum(2)

    def input_text(self, example: Example) -> str:
        return f"{example['answer']}: {example['context']}"


@cache
def _case(word: str) -> int:
    if word[0].isdecimal():
        return _YEAR if re.fullmatch(r"\d{4}", word) else _NUMBER
    if re.match(r"\W", word):
        return _PUNCTUATION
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
    """One example's four rows of `Batch.source`. The row of tags is shorter, and gets padded."""
    words, span, tags = window
    positions = [_position(place, span) for place in range(len(words))]
    return [
        [*lexicon.word_ids(words), END, *lexicon.word_ids(answer)],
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
    """The window's text, with asterisks around the answer."""
    words, span, _ = window
    if not span:
        return lexicon.join(words)
    before = words[: span.start]
    answer = words[span.start : span.stop]
    after = words[span.stop :]
    parts = before, ["*"], answer, ["*"], after
    return " ".join(lexicon.join(part) for part in parts if part)


@dataclass
class Preprocessing:
    """How examples become ids."""

    lexicon: Lexicon
    subwords: Subwords | None  # a pretrained generator's tokeniser and prompt
    window: int  # how many words of a passage the generator reads
    passage_length: int  # how many the discriminators read
    max_length: int  # the most tokens in a question
    hide_answer: bool  # whether the generator must ask without knowing the answer
    can_copy: bool  # whether the generator has tokens for positions in its window
    device: torch.device


class Split(batches.Split):
    """Each passage is cut to a window for the generator, and to a longer one for the discriminators."""

    def __init__(self, name: str, examples: list[Example], preprocessing: Preprocessing) -> None:
        self.examples = examples
        self.preprocessing = preprocessing
        self.references = [[example["question"]] for example in examples]  # what BLEU and ROUGE compare with
        self.bleu_tokenizer = "13a"  # the name of the tokeniser for those scores
        self.items: list[Item] = []
        self.sources: Groups = []
        self._passages: Groups = []
        self._spans: Groups = []
        lexicon = preprocessing.lexicon
        subwords = preprocessing.subwords
        prompts = []
        cut: Counter[str] = Counter()
        for example in progress(examples, f"Reading the {name} passages"):
            check_outputs([example["question"]], f"{name}, example {example['id']}")
            whole = lexicon.passage(example)
            cut["--window"] += len(whole.words) > preprocessing.window
            cut["--passage-length"] += len(whole.words) > preprocessing.passage_length

            # What the generator reads. Without the answer, its window is the start of the passage.
            answer = example["answer"]
            shown = whole
            if preprocessing.hide_answer:
                answer = ""
                shown = whole._replace(span=range(0))
            window = shown.window(preprocessing.window)
            answer_words = lexicon.split(answer)[: preprocessing.window]
            self.sources.append(_source_rows(window, answer_words, lexicon))
            if subwords:
                context = lexicon.join(window.words)
                prompt = subwords.prompt(answer=answer, context=context, marked=_marked(window, lexicon))
                prompts.append({"id": example["id"], "src": prompt})

            # What the discriminators read.
            passage = whole.window(preprocessing.passage_length)
            words = YES_NO + passage.words
            self.items.append(Item(example, lexicon.split(example["question"]), passage))
            self._passages.append([lexicon.word_ids(words), list(map(_case, words))])
            self._spans.append([_reader_span(passage.span, example["answer"])])
        self.refs = [[self.question_ids(item.question)] for item in self.items]

        self.unanswerable = self._spans.count([[-1, -1]])
        if examples:
            cuts = ", ".join(f"{count:,} are cut to {limit}" for limit, count in cut.items())
            print(f"{name} passages: {cuts}, and {self.unanswerable:,} do not contain their answer")
        max_length = preprocessing.max_length
        if subwords and examples:
            ids = ShiftedIds(subwords)
            rows = ids.input_ids(prompts, subwords.input_limit, max_length, f"{name} prompts", wrap=False)
            self._prompts = [[row] for row in rows]
            self._labels = ids.target_ids(self.references, max_length, f"{name} questions")
        else:
            report_cut(f"{name} questions", [len(item.question) + 1 for item in self.items], max_length)

    def question_ids(self, words: list[str]) -> list[int]:
        """The words' ids and END, cut to --max-length. No words give no ids."""
        if not words:
            return []
        ids = [*self.preprocessing.lexicon.word_ids(words), END]
        return ids[: self.preprocessing.max_length]

    def batch(self, index: list[int]) -> Batch:
        preprocessing = self.preprocessing
        lexicon = preprocessing.lexicon

        def rows(table: Groups) -> Tensor:
            return send(pad_groups([table[i] for i in index]), preprocessing.device)

        inputs = source = rows(self.sources)
        question = rows(self.refs)
        if preprocessing.subwords:
            inputs = rows(self._prompts)[:, 0]
            targets = rows(self._labels)
        elif preprocessing.can_copy:
            targets = to_copy_tokens(question[:, 0], window_ids(source), len(lexicon))[:, None]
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
            subwords=preprocessing.subwords,
        )

    def first_input(self) -> str:
        """The first example's input, as the generator reads it."""
        if subwords := self.preprocessing.subwords:
            return subwords.as_read([i - FIRST_WORD for i in self._prompts[0][0]])
        return self.preprocessing.lexicon.as_read(self.sources[0][0])


@dataclass
class QuestionData:
    train: Split
    valid: Split
    test: Split
    lexicon: Lexicon
    max_length: int  # the most tokens in a question
    min_count: int  # in how many passages a word must occur to enter a new vocabulary
    description: dict[str, Any]  # what a checkpoint records of the data
    fingerprint: str  # a hash of all examples


def _pooled_references(examples: list[Example], reader: QuestionReader) -> list[list[str]]:
    """Examples that differ only in their question are references for each other."""
    questions = defaultdict(list)
    for example in examples:
        questions[reader.identity(example)].append(example["question"])
    return [questions[reader.identity(example)][:MOST_REFERENCES] for example in examples]


@gc_paused()
def load_questions(
    path: str | None,
    *,
    fields: tuple[str, ...],
    subwords: Subwords | None,
    tokenized: str,
    vocab_size: int,
    min_count: int | None,
    with_tags: bool,
    window: int,
    passage_length: int,
    max_length: int | None,
    hide_answer: bool,
    can_copy: bool,
    eval_limit: int | None,
    device: torch.device,
    start: Checkpoint | None = None,
    will_train: bool = True,
) -> QuestionData:
    """Read the examples at `path`, or without one generate the toy task, and print what was found.

    The checkpoint `start` brings the vocabulary and the split.
    """
    reader = QuestionReader(fields)
    if path:
        found = reader.read_splits(path)
    else:
        print("No --data: using a small generated toy task")
        found = toy_questions()
    for name, rows in found.items():
        with_passage = [row for row in rows if row["context"].strip()]
        found[name] = [row for row in with_passage if row["question"].strip()]
        if blank := len(rows) - len(found[name]):
            print(f"Left out {blank:,} {name} examples with a blank passage or question")

    # All questions on one passage go to the same split.
    passage_of = itemgetter("context")
    splits, record = hold_out(found, passage_of, start, will_train=will_train, older_key=passage_of)
    print("Examples: " + ", ".join(f"{name} {len(examples):,}" for name, examples in splits.items()))

    # The vocabulary and the defaults come from the training split, unless the run only evaluates and has none.
    examples = splits["train"] or splits["test"]
    text_count = len(set(map(passage_of, examples))) + len(examples)
    min_count = min_count or default_min_count(text_count, most=3)
    if subwords:
        max_length = max_length or subwords.output_limit([example["question"] for example in examples])
    max_length = max_length or DEFAULT_MAX_LENGTH
    if start:
        lexicon = Lexicon.from_description(start.model)
    else:
        lexicon = build_lexicon(examples, vocab_size, min_count, tokenized, with_tags)

    preprocessing = Preprocessing(lexicon, subwords, window, passage_length, max_length, hide_answer, can_copy, device)
    train = Split("train", splits["train"], preprocessing)
    valid = Split("valid", splits["valid"][:eval_limit], preprocessing)
    test = Split("test", splits["test"][:eval_limit], preprocessing)
    resumes_older_run = start and start.is_resumed and is_older(start.model)  # it had one reference for each example
    for split in (valid, test):
        split.bleu_tokenizer = choose_tokenizer(map(itemgetter("question"), examples), tokenized=False)
        if path and not resumes_older_run:
            split.references = _pooled_references(split.examples, reader)
    lexicon.report("train passages", [rows[:1] for rows in train.sources])
    shown = train or test
    print_first_input(shown.first_input(), None, shown.examples[0]["question"])

    description = {"task": "questions", **lexicon.description(), **record}
    if subwords:
        description["pretrained"] = subwords.description
    fingerprint = f"{stable_hash(splits):016x}"
    return QuestionData(train, valid, test, lexicon, max_length, min_count, description, fingerprint)
