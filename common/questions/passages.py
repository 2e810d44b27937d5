"""One example's text as words: where its answer is, and the window around that."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise

from common.data.splits import Example
from common.data.text import split_words, word_ends
from common.errors import InputError

_words = lru_cache(64)(split_words)  # the questions on a passage mostly follow each other


def mid_sentence(words: list[str]) -> list[str]:
    """The words whose capitals are their own."""
    return [word for before, word in pairwise(words) if not re.search(r"[.?!]", before)]


def usual_spellings(words: list[str]) -> dict[str, str]:
    """Each word in lower case -> its most frequent spelling."""
    return {word.lower(): word for word, _ in reversed(Counter(words).most_common())}


@dataclass
class Passage:
    words: list[str]
    span: range  # the answer's words; empty if the passage does not hold it
    tags: list[str]  # one for each word, or none

    def window(self, size: int) -> "Passage":
        """At most `size` words, with the answer in the middle."""
        start = self.span.start - max(0, size - len(self.span)) // 2
        start = max(0, min(start, len(self.words) - size))
        span = range(self.span.start - start, min(self.span.stop - start, size))
        return replace(self, words=self.words[start:][:size], span=span, tags=self.tags[start:][:size])

    @cached_property
    def spellings(self) -> dict[str, str]:
        return usual_spellings(mid_sentence(self.words))


def _answer_offset(example: Example) -> int:
    """The stated offset if the answer is there. Otherwise its first place as whole words, or else anywhere, or -1."""
    context, answer, stated = example["context"], example["answer"].strip(), example.get("answer_start")
    if type(stated) is int and stated >= 0 and answer and context.startswith(example["answer"], stated):
        return stated
    if answer.lower() in ("", "yes", "no"):
        return -1
    text = re.escape(answer)
    matches = (re.search(pattern, context) for pattern in (rf"(?<!\w){text}(?!\w)", rf"(?i)(?<!\w){text}(?!\w)", text))
    return next((match.start() for match in matches if match), -1)


def read_passage(example: Example, tokenized: bool, with_tags: bool) -> Passage:
    context, offset = example["context"], _answer_offset(example)
    words, span, tags = _words(context, tokenized), range(0), []
    if offset >= 0:
        texts = (unicodedata.normalize("NFC", text) for text in (context[:offset], example["answer"]))
        (before, size), ends = (len("".join(text.split())) for text in texts), word_ends(words)
        span = range(bisect_right(ends, before), min(bisect_left(ends, before + size) + 1, len(words)))
    if with_tags:
        given, chunks = example.get("tags"), context.split()
        if not isinstance(given, list) or len(given) != len(chunks):
            raise InputError(
                f'--tag-feature: example {example["id"]} needs {len(chunks)} "tags", one for each context word'
            )
        tags = [str(tag) for tag, chunk in zip(given, chunks, strict=True) for _ in split_words(chunk, tokenized)]
    return Passage(words, span, tags)
