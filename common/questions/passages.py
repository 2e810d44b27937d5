"""One example's text as words: where its answer is, and the window around that."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

from common.data.splits import Example
from common.data.text import SENTENCE_ENDS, split_words, word_ends
from common.errors import InputError

_SENTENCE_END = re.compile(f"[{re.escape(SENTENCE_ENDS)}]")
_split_passage = lru_cache(64)(split_words)  # the questions on a passage mostly follow each other


def mid_sentence(words: list[str]) -> list[str]:
    """The words that do not open a sentence, so that a capital is part of their spelling."""
    return [word for before, word in pairwise(words) if not _SENTENCE_END.search(before)]


def usual_spellings(words: list[str]) -> dict[str, str]:
    """Each word in lower case -> its most frequent spelling."""
    spellings: dict[str, str] = {}
    for word, _ in Counter(words).most_common():
        spellings.setdefault(word.lower(), word)
    return spellings


@dataclass
class Passage:
    words: list[str]
    span: range  # the answer's words; empty if the passage does not hold it
    tags: list[str]  # one for each word, or none

    def window(self, size: int) -> "Passage":
        """At most `size` words, with the answer in the middle."""
        margin = max(0, size - len(self.span)) // 2
        start = min(self.span.start - margin, len(self.words) - size)
        start = max(0, start)
        stop = start + size
        span = range(self.span.start - start, min(self.span.stop, stop) - start)
        return Passage(self.words[start:stop], span, self.tags[start:stop])

    def opening(self, size: int) -> "Passage":
        """The first `size` words, with no trace of where the answer is."""
        return Passage(self.words[:size], range(0), self.tags[:size])

    @cached_property
    def spellings(self) -> dict[str, str]:
        return usual_spellings(mid_sentence(self.words))


def _answer_offset(example: Example) -> int | None:
    """The character at which the answer starts in the passage."""
    context = example["context"]
    answer = example["answer"].strip()
    if not answer:
        return None

    stated = example.get("answer_start")
    if type(stated) is int and stated >= 0 and context.startswith(example["answer"], stated):
        return stated
    if answer.lower() in ("yes", "no"):
        return None

    # Look for it as whole words, then the same in any case, then inside a word.
    anywhere = re.escape(answer)
    whole_words = rf"(?<!\w){anywhere}(?!\w)"
    for pattern in (whole_words, f"(?i){whole_words}", anywhere):
        if match := re.search(pattern, context):
            return match.start()
    return None


def _characters(text: str) -> int:
    """Its length as `word_ends` counts: with composed accents, and without spaces."""
    return sum(map(len, unicodedata.normalize("NFC", text).split()))


def _answer_span(example: Example, words: list[str]) -> range:
    offset = _answer_offset(example)
    if offset is None:
        return range(0)
    start = _characters(example["context"][:offset])
    stop = start + _characters(example["answer"])
    ends = word_ends(words)
    first = bisect_right(ends, start)
    last = bisect_left(ends, stop)
    return range(first, min(last + 1, len(words)))


def _word_tags(example: Example, tokenized: bool, rules: int) -> list[str]:
    """The data has a tag for each stretch between spaces. All the words that it splits into get that tag."""
    given = example.get("tags")
    chunks = example["context"].split()
    if not isinstance(given, list) or len(given) != len(chunks):
        raise InputError(
            f'--tag-feature: example {example["id"]} needs {len(chunks)} "tags", one for each context word'
        )
    tags = []
    for tag, chunk in zip(given, chunks, strict=True):
        for _ in split_words(chunk, tokenized, rules):
            tags.append(str(tag))
    return tags


def read_passage(example: Example, tokenized: bool, with_tags: bool, rules: int = 1) -> Passage:
    words = _split_passage(example["context"], tokenized, rules)
    tags = _word_tags(example, tokenized, rules) if with_tags else []
    return Passage(words, _answer_span(example, words), tags)
