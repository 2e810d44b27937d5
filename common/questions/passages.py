"""Splits passages and questions into words, finds the answer among them, and gives every word an id."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from operator import itemgetter
from typing import Any, NamedTuple, Self

from common.data.batches import Example
from common.data.text import (
    GLUE,
    RULES,
    SENTENCE_ENDS,
    Vocabulary,
    frequent_words,
    is_tokenized,
    join_words,
    split_words,
)
from common.errors import InputError
from common.padding import END, FIRST_WORD, Rows
from common.progress import progress

YES_NO = ["yes", "no"]  # the discriminators read these two words before the passage, so that a reader can point to them
_SENTENCE_END = re.compile(f"[{re.escape(SENTENCE_ENDS)}]")
_split_words = lru_cache(64)(split_words)  # consecutive examples often have the same passage


def usual_spellings(*texts: list[str]) -> dict[str, str]:
    """Maps each word in lower case to its most frequent spelling. The first words of sentences are not counted."""
    counts: Counter[str] = Counter()
    for words in texts:
        counts.update(word for before, word in pairwise(words) if not _SENTENCE_END.search(before))
    return {word.lower(): word for word, _ in reversed(counts.most_common())}


class Passage(NamedTuple):
    words: list[str]
    span: range  # the positions of the answer's words; empty if the answer is not in the passage
    tags: list[str]  # one for each word, or empty without --tag-feature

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
    """The character at which the answer starts in the passage, or None.

    That is `answer_start` if the answer is really there. Otherwise the answer is searched for: first as whole words,
    then ignoring case, and then also inside words.
    """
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


def _length_without_spaces(text: str) -> int:
    return len("".join(unicodedata.normalize("NFC", text).split()))


def _tags(example: Example) -> list[str]:
    """The example's "tags", which must have an entry for each space-separated word of its passage."""
    tags = example.get("tags")
    count = len(example["context"].split())
    if not isinstance(tags, list) or len(tags) != count:
        raise InputError(f'--tag-feature: example {example["id"]} needs {count} "tags", one for each context word')
    return list(map(str, tags))


class Lexicon(Vocabulary):
    """Gives every word an id, ignoring case. `words` is the networks' vocabulary, each word in its usual spelling.

    A word outside the vocabulary gets a new id when it is first seen, so that it can still be copied and matched.
    `tokenized` and `rules` say how text is split into words (see common/data/text.py).
    """

    def __init__(self, words: list[str], tags: list[str], tokenized: bool, rules: int) -> None:
        super().__init__(words)
        self.tags = {tag: n for n, tag in enumerate(tags, 1)}
        self.tag_count = len(tags) + 1  # the id 0 is for unknown tags
        self.tokenized = tokenized
        self.rules = rules
        self._spellings = dict(enumerate(self.words, FIRST_WORD))
        self._ids = {word.lower(): i for i, word in self._spellings.items()}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        return cls(**description["lexicon"], rules=description["rules"])

    def description(self) -> dict[str, Any]:
        """What a checkpoint stores."""
        lexicon = {"words": self.words, "tags": list(self.tags), "tokenized": self.tokenized}
        return {"lexicon": lexicon, "rules": self.rules}

    def split(self, text: str) -> list[str]:
        return _split_words(text, self.tokenized, self.rules)

    def join(self, words: list[str]) -> str:
        return join_words(words, self.tokenized)

    def word_ids(self, words: list[str]) -> list[int]:
        ids = []
        for word in words:
            i = self._ids.setdefault(word.lower(), FIRST_WORD + len(self._spellings))
            self._spellings.setdefault(i, word)
            ids.append(i)
        return ids

    def texts(self, questions: Rows, passage: Passage) -> list[str]:
        """Word ids as text. A word gets the case that it has in the passage, or else its usual case."""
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

    def as_read(self, ids: list[int]) -> str:
        """Word ids as text that shows END, and which words are outside the vocabulary."""
        words = []
        for i in ids:
            word = "<end>" if i == END else self._spellings[i]
            words.append(word if i < len(self) else f"<unk:{word}>")
        return self.join(words)

    def passage(self, example: Example) -> Passage:
        context = example["context"]
        words = self.split(context)
        span = range(0)
        offset = _answer_offset(example)
        if offset is not None:
            # Find the words that the answer's characters fall in. Spaces are not counted.
            start = _length_without_spaces(context[:offset])
            ends = list(accumulate(len(word.strip(GLUE)) for word in words))
            first = bisect_right(ends, start)
            last = bisect_left(ends, start + _length_without_spaces(example["answer"]))
            span = range(first, min(last + 1, len(words)))

        tags = []
        if self.tags:
            for tag, spaced_word in zip(_tags(example), context.split(), strict=True):
                tags += [tag for _ in self.split(spaced_word)]
        return Passage(words, span, tags)


def build_lexicon(examples: list[Example], vocab_size: int, min_count: int, tokenized: str, with_tags: bool) -> Lexicon:
    """The most frequent words of the training examples. `tokenized` is "yes", "no" or "auto".

    A passage and its questions count a word only once, so that the words of one topic do not fill the vocabulary.
    """
    all_texts = chain.from_iterable(map(itemgetter("context", "question"), examples))
    has_tokens = is_tokenized(all_texts, tokenized)
    topics: dict[str, list[list[str]]] = {}  # the words of each passage, and of its questions
    tags = set()
    for example in progress(examples, "Counting words"):
        context = example["context"]
        if context not in topics:
            topics[context] = [split_words(context, has_tokens, RULES)]
        topics[context].append(split_words(example["question"], has_tokens, RULES))
        if with_tags:
            tags.update(_tags(example))

    words_of_topics = []
    for texts in topics.values():
        words_of_topics.append({word.lower() for word in chain(*texts)})
    frequent = frequent_words(words_of_topics, min_count)[:vocab_size]
    spellings = usual_spellings(*chain(*topics.values()))
    words = [spellings.get(word, word) for word in frequent]
    return Lexicon(words, sorted(tags), has_tokens, RULES)
