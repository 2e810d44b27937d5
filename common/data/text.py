"""Text to words to ids, and back.

A checkpoint must split text as it did in training, so the rules have a version, which it stores:
1 knows the punctuation of Latin scripts and a little more, and 2 that of every script.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, islice
from typing import Any

from torch import Tensor

from common.data.ragged import Ragged
from common.padding import END, FIRST_WORD

RULES = 2  # the version for a new vocabulary

# Unicode's punctuation outside ASCII. There is none past U+1FFFF.
_PUNCTUATION = "".join(sign for sign in map(chr, range(0x80, 0x20000)) if unicodedata.category(sign)[0] == "P")


def _marks(names: str) -> str:
    """The punctuation outside ASCII whose Unicode name matches the pattern."""
    return "".join(sign for sign in _PUNCTUATION if re.search(names, unicodedata.name(sign)))


QUESTION_MARKS = "?" + _marks("(?<!INVERTED )(?<!INITIAL )QUESTION MARK")
SENTENCE_ENDS = ".!" + QUESTION_MARKS + _marks("FULL STOP|DANDA|(?<!INVERTED )(?<!INITIAL )EXCLAMATION MARK")
_CLAUSE_ENDS = SENTENCE_ENDS + ",;:" + _marks("COMMA|COLON")

# Scripts that are written without spaces between words, as ranges for a pattern.
_KANA_AND_HAN = r"\u3001-\u30ff\u3400-\u9fff"
_THAI_AND_LAO = r"\u0e00-\u0eff"
_RARE_KANA_AND_HAN = r"\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
_UNSPACED_ALPHABETS = _THAI_AND_LAO + r"\u0f00-\u109f\u1780-\u17ff"  # also Tibetan, Burmese and Khmer

# Punctuation and symbols under both versions of the rules.
_SIGNS = r"!-/:-@\[-^`{-~¡-©«-¹»-¿।\u2010-\u2bff\u3000-\u3003\uff01\uff0c\uff1f"

_TWO_WORDS = re.compile(r"\b(can(?=not\b)|gon(?=na\b)|wan(?=na\b)|got(?=ta\b))")
_PLAIN = str.maketrans("‘’“”–—…", "''\"\"  .", "\u00ad\u200b\ufeff")  # noqa: RUF001
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_DELETED = frozenset("'\"`.?!,:;-")  # by the COCO scorer
_GLUE = "\uffed"  # marks the side of a sign on which there was no space


class _Patterns:
    """The regular expressions of one version of the rules."""

    def __init__(self, rules: int) -> None:
        # A letter is whatever is no space or sign. (`\w` would split Hindi words at their vowel signs.)
        if rules == 1:
            letter = rf"[^\s{_SIGNS}]"
            unspaced = f"[{_KANA_AND_HAN}{_THAI_AND_LAO}]"
            word_end = r"\w"
            marks = ".,?!;:"
        else:
            letter = rf"[^\s{_SIGNS}{_PUNCTUATION}]"
            unspaced = f"[{_KANA_AND_HAN}{_RARE_KANA_AND_HAN}{_UNSPACED_ALPHABETS}]"
            word_end = letter
            marks = _CLAUSE_ENDS

        self.clitic = clitic = rf"(?:n't|'(?:s|re|ve|ll|d|m))(?!{letter})"
        self.ptb_token = re.compile(
            rf"""(?:[a-z](?:\.[a-z])+|st|mr|mrs|ms|dr|jr|mt|ft|vs|etc|inc|co|ave|blvd)\.(?!{letter})  # u.s.  st.
            | {clitic} | 'n' | '\d0s | o'clock
            | \d*(?:[.,:]\d+)+(?:-{letter}+)*                              # 3.50  1,000  3:30
            | (?:(?!{clitic}){letter})+(?:(?:[-/]|\.(?=[a-z])){letter}+)*  # dog  black-and-white  boy/girl
            | [?!]+ | \S""",
            re.VERBOSE,
        )
        # The first group is a word. The second is a sign, or one character of a script without spaces.
        self.piece = re.compile(rf"((?<!{letter}|>)<unk>(?!{letter})|(?:(?!{unspaced}){letter})+)|(.)")

        self.unspaced = re.compile(unspaced)
        self.unspaced_pair = re.compile(unspaced + unspaced)
        self.gap = re.compile(f"(?<={unspaced}) (?={unspaced})")

        # Evidence that text is already tokenised, and that it is not.
        self.apart = re.compile(rf"(?<!\S)[{marks}()](?!\S)|{unspaced} (?={unspaced})")
        self.attached = re.compile(rf"{word_end}[{marks})](?!\S)|{word_end}[(\[\]]|{unspaced}{{4}}")


_compiled = cache(_Patterns)


def _patterns(text: str, rules: int) -> _Patterns:
    """The versions agree on ASCII, where the first is faster."""
    return _compiled(1 if text.isascii() else rules)


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def composed(words: list[str]) -> list[str]:
    """A saved vocabulary with its accents as `split_words` gives them, unless it has both forms."""
    taken = set(words)
    return [word if _compose(word) in taken else _compose(word) for word in words]


# Scripts without spaces


def space_characters(text: str, rules: int, characters: bool) -> str:
    """With `characters`, compose accents, and make a word of each character of a script without spaces."""
    if not characters or text.isascii():
        return text
    text = _compose(text)
    patterns = _compiled(rules)
    if rules == 1 and patterns.gap.search(text):
        return text  # version 1 takes one space to mean that this text's words are already separated
    return patterns.unspaced.sub(r" \g<0> ", text)


def space_out(text: str) -> str:
    """`space_characters` by version 1 of the rules."""
    return space_characters(text, rules=1, characters=True)


def mostly_unspaced(texts: list[str], rules: int) -> bool:
    """Whether a word for each character of a script without spaces would more than double most texts' words."""
    doubled = sum(len(space_characters(text, rules, True).split()) > 2 * len(text.split()) for text in texts)
    return doubled > len(texts) / 2


def _is_segmented(texts: list[str]) -> bool:
    """Whether the spaces in a script without spaces separate words. Thai, for one, has them between clauses."""
    patterns = _compiled(RULES)
    with_gaps = [text for text in texts if patterns.gap.search(text)]
    if len(with_gaps) < len(texts) / 2:
        return False

    # Words average under 3 syllables, and clauses more. A syllable is one kana or Han character, or about 3 letters.
    sample = " ".join(with_gaps)
    letters = len(re.findall(f"[{_UNSPACED_ALPHABETS}]", sample))
    syllables = len(patterns.unspaced.findall(sample)) - letters + letters / 3
    return syllables < 3 * len(sample.split())


def lacks_spaces(texts: Iterable[str], rules: int = 1) -> bool:
    """Whether most texts are in a script without spaces, and nobody has separated their words."""
    sample = list(islice(texts, 1000))
    if rules > 1 and _is_segmented(sample):
        return False
    return mostly_unspaced(sample, rules)


# Captions: lower case, without English punctuation


def choose_splitting(texts: Iterable[str], description: dict[str, Any] | None = None) -> dict[str, Any]:
    """The arguments of `caption_words` for a data set, by its training texts or by a checkpoint's `description`."""
    if description is None:
        return {"rules": RULES, "characters": lacks_spaces(texts, RULES)}
    if "splitting" in description:
        return description["splitting"]
    return {"rules": 1, "characters": lacks_spaces(texts)}


def describe_caption_splitting(rules: int, characters: bool) -> str:
    description = describe_splitting(tokenized=False, rules=rules)
    if characters:
        description += ", with a token for each character of a script without spaces"
    return description


def caption_words(text: str, rules: int, characters: bool) -> list[str]:
    """Lower-cased Penn Treebank tokens without punctuation, as the COCO scorer makes them with Java."""
    text = space_characters(text, rules, characters)
    text = _compose(text).lower().translate(_PLAIN)
    text = _TWO_WORDS.sub(r"\1 ", text)
    tokens = _patterns(text, rules).ptb_token.findall(text)
    return [_BRACKETS.get(token, token) for token in tokens if token not in _DELETED]


def caption_text(words: list[str], rules: int, characters: bool) -> str:
    """Readable text that `caption_words` turns back into `words`."""
    text = " ".join(words)
    patterns = _patterns(text, rules)
    text = re.sub(rf"(?<=[a-z]) (?={patterns.clitic}(?! {patterns.clitic}))", "", text)
    for bracket, name in _BRACKETS.items():
        text = text.replace(name, bracket)

    if rules == 1:
        characters = not patterns.unspaced_pair.search(text)  # version 1 decides for each text
    if characters:
        text = patterns.gap.sub("", text)
    return text


# Other text: case and punctuation are kept, so that outputs can be joined up again


def looks_tokenized(texts: Iterable[str], rules: int = 1) -> bool:
    """Whether punctuation, and the words of a script without spaces, mostly stand between spaces."""
    sample = "\n".join(islice(texts, 5000))
    patterns = _patterns(sample, rules)
    return len(patterns.apart.findall(sample)) > len(patterns.attached.findall(sample))


def describe_splitting(tokenized: bool, rules: int) -> str:
    if tokenized:
        return "split at spaces"
    if rules == 1:
        return "split at spaces and punctuation, by the checkpoint's older rules"
    return "split at spaces and punctuation"


def split_words(text: str, tokenized: bool, rules: int = 1) -> list[str]:
    """Text that is not `tokenized` is also cut at signs, which are marked where they touched their neighbours."""
    chunks = _compose(text).split()
    if tokenized:
        return chunks

    find_pieces = _patterns(text, rules).piece.findall
    words = []
    for chunk in chunks:
        pieces = find_pieces(chunk)  # each is (a word, "") or ("", a sign)
        for i, (word, sign) in enumerate(pieces):
            if sign and i > 0:
                sign = _GLUE + sign
            if sign and i + 1 < len(pieces) and pieces[i + 1][0]:  # a following sign has the mark itself
                sign += _GLUE
            words.append(word or sign)
    return words


def join_words(words: list[str], tokenized: bool) -> str:
    """The inverse of `split_words`, but for the kind and number of spaces."""
    text = " ".join(words)
    if tokenized:
        return text
    return re.sub(f" ?{_GLUE} ?", "", text)


def detokenize(text: str) -> str:
    """English whose tokens stand between spaces, as a person would have typed it."""
    for sign, name in [*_BRACKETS.items(), ('"', "`` "), ('"', " ''")]:
        text = re.sub(name, sign, text, flags=re.IGNORECASE)
    before_closing = rf" (?=[.,?!;:%)\]}}]|{_compiled(1).clitic})"
    after_opening = r"(?<=[(\[{$]) "
    return re.sub(f"{before_closing}|{after_opening}", "", text)


def word_ends(words: list[str]) -> list[int]:
    """For the result of `split_words`, the number of characters up to each word's end, without spaces."""
    return list(accumulate(len(word.strip(_GLUE)) for word in words))


class Vocabulary:
    """The four special ids, then `words`, most frequent first."""

    def __init__(self, words: list[str]) -> None:
        self.words = words

    @classmethod
    def count(cls, sentences: Iterable[list[str]], min_count: int) -> "Vocabulary":
        counts = Counter(word for sentence in sentences for word in sentence)
        del counts["<unk>"]
        frequent = [word for word in counts if counts[word] >= min_count]
        return cls(sorted(frequent, key=lambda word: (-counts[word], word)))

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def ids(self, groups: Iterable[list[list[str]]]) -> list[list[list[int]]]:
        """Groups of sentences as ids, each sentence closed by END.

        A word outside the vocabulary gets an id of its own past the last one, which no model can write.
        So references keep their real words, and an unknown word never matches anything.
        """
        known = {word: i for i, word in enumerate(self.words, FIRST_WORD)}

        def sentence_ids(sentence: list[str]) -> list[int]:
            ids = [known.setdefault(word, FIRST_WORD + len(known)) for word in sentence]
            return [*ids, END]

        return [list(map(sentence_ids, group)) for group in groups]

    def encode(self, groups: list[list[list[str]]]) -> Tensor:
        """`ids`, padded to [groups, sentences, length]."""
        return Ragged.from_lists(self.ids(groups)).padded().int()

    def decode(self, tokens: Tensor) -> list[list[str]]:
        return [[self.words[i - FIRST_WORD] for i in row if i >= FIRST_WORD] for row in tokens.tolist()]
