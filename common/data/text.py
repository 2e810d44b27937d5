"""Text to words to ids, and back.

A checkpoint must split text as it did in training, so the rules have a version, which it stores:
version 1 splits at Latin punctuation and a few other signs, and version 2 at the punctuation of every script.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import chain, islice

from common.errors import InputError
from common.padding import END, FIRST_WORD, Groups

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
GLUE = "\uffed"  # marks the side of a sign on which there was no space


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
    """Both versions split ASCII text alike, and version 1 is faster."""
    return _compiled(1 if text.isascii() else rules)


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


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


def mostly_unspaced(texts: list[str]) -> bool:
    """Whether most texts are in a script without spaces: splitting it into characters more than doubles the words."""
    doubled = sum(len(space_characters(text, RULES, True).split()) > 2 * len(text.split()) for text in texts)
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


def choose_splitting(texts: Iterable[str]) -> dict[str, int | bool]:
    """Arguments for `caption_words`. `characters` is set for a script without spaces that is not yet segmented."""
    sample = list(islice(texts, 1000))
    characters = mostly_unspaced(sample) and not _is_segmented(sample)
    if characters:
        print("The texts are in a script without spaces, so each character is a token")
    return {"rules": RULES, "characters": characters}


# Captions: lower case, without English punctuation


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


def is_tokenized(texts: Iterable[str], given: str = "auto", name: str = "text") -> bool:
    """Whether the texts mostly have spaces around their punctuation. `given` ("yes" or "no") overrides the guess."""
    sample = "\n".join(islice(texts, 5000))
    patterns = _patterns(sample, RULES)
    looks_so = len(patterns.apart.findall(sample)) > len(patterns.attached.findall(sample))
    tokenized = looks_so if given == "auto" else given == "yes"
    print(f"Splitting {name} at spaces" if tokenized else f"Splitting {name} at spaces and punctuation")
    return tokenized


def split_words(text: str, tokenized: bool, rules: int) -> list[str]:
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
                sign = GLUE + sign
            if sign and i + 1 < len(pieces) and pieces[i + 1][0]:  # a following sign has the mark itself
                sign += GLUE
            words.append(word or sign)
    return words


def join_words(words: list[str], tokenized: bool) -> str:
    """The inverse of `split_words`, except that any whitespace becomes one space."""
    text = " ".join(words)
    if tokenized:
        return text
    return re.sub(f" ?{GLUE} ?", "", text)


def detokenize(text: str) -> str:
    """Undo the tokenisation of English text: remove the spaces that a person would not have typed."""
    for sign, name in [*_BRACKETS.items(), ('"', "`` "), ('"', " ''")]:
        text = re.sub(name, sign, text, flags=re.IGNORECASE)
    before_closing = rf" (?=[.,?!;:%)\]}}]|{_compiled(1).clitic})"
    after_opening = r"(?<=[(\[{$]) "
    return re.sub(f"{before_closing}|{after_opening}", "", text)


def default_min_count(texts: int, most: int) -> int:
    """Lower on small data, where most words are rare."""
    return min(1 + texts // 2000, most)


def frequent_words(sentences: Iterable[Iterable[str]], min_count: int) -> list[str]:
    """The words that occur at least `min_count` times, most frequent first."""
    counts = Counter(chain.from_iterable(sentences))
    del counts["<unk>"]
    frequent = [word for word in counts if counts[word] >= min_count]
    if not frequent:
        raise InputError(f"--min-count {min_count}: no word is that frequent in the training text. Lower it")
    return sorted(frequent, key=lambda word: (-counts[word], word))


class Vocabulary:
    """The four special ids, then `words`, most frequent first."""

    def __init__(self, words: list[str]) -> None:
        self.words = words

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def ids(self, groups: Iterable[list[list[str]]]) -> Groups:
        """Groups of sentences as ids, each sentence closed by END.

        A word outside the vocabulary gets an id of its own past the last one, which no model can write.
        So references keep their real words, and an unknown word never matches anything.
        """
        known = {word: i for i, word in enumerate(self.words, FIRST_WORD)}

        def sentence_ids(sentence: list[str]) -> list[int]:
            ids = [known.setdefault(word, FIRST_WORD + len(known)) for word in sentence]
            return [*ids, END]

        return [list(map(sentence_ids, group)) for group in groups]

    def decode(self, ids: list[int]) -> list[str]:
        return [self.words[i - FIRST_WORD] for i in ids if i >= FIRST_WORD]

    def report(self, name: str, groups: Groups) -> None:
        """Print the number of these texts, and the share of their words that are unknown."""
        ids = [i for group in groups[:10_000] for row in group for i in row if i != END]
        unknown = sum(i >= len(self) for i in ids) / max(1, len(ids))
        print(f"{name}: {sum(map(len, groups)):,}, with {unknown:.1%} of their words unknown")
