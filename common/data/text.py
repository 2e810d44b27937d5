"""Text to words to ids, and back."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from common.padding import END, FIRST_WORD

# A letter is whatever is not space, punctuation or a symbol. (`\w` would split Hindi words at their vowel signs.)
_LETTER = r"[^\s!-/:-@\[-^`{-~¡-©«-¹»-¿।\u2010-\u2bff\u3000-\u3003\uff01\uff0c\uff1f]"
_CLITIC = rf"(?:n't|'(?:s|re|ve|ll|d|m))(?!{_LETTER})"
_TOKEN = re.compile(
    rf"""(?:[a-z](?:\.[a-z])+|st|mr|mrs|ms|dr|jr|mt|ft|vs|etc|inc|co|ave|blvd)\.(?!{_LETTER})  # u.s.  st.
    | {_CLITIC} | 'n' | '\d0s | o'clock
    | \d*(?:[.,:]\d+)+(?:-{_LETTER}+)*                                # 3.50  1,000  3:30
    | (?:(?!{_CLITIC}){_LETTER})+(?:(?:[-/]|\.(?=[a-z])){_LETTER}+)*  # dog  black-and-white  boy/girl
    | [?!]+ | \S""",
    re.VERBOSE,
)
_TWO_WORDS = re.compile(r"\b(can(?=not\b)|gon(?=na\b)|wan(?=na\b)|got(?=ta\b))")
_PLAIN = str.maketrans("‘’“”–—…", "''\"\"  .", "\u00ad\u200b\ufeff")  # noqa: RUF001
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_DELETED = frozenset("'\"`.?!,:;-")
_UNSPACED = r"\u0e00-\u0eff\u3001-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese: a token for each character
_PIECE = re.compile(rf"((?<!{_LETTER}|>)<unk>(?!{_LETTER})|(?:(?![{_UNSPACED}]){_LETTER})+)|(.)")
_APART = rf"(?<!\S)[.,?!;:()](?!\S)|[{_UNSPACED}] (?=[{_UNSPACED}])"
_ATTACHED = rf"\w[.,?!;:)](?!\S)|\w\(|[{_UNSPACED}]{{4}}"
_GLUE = "\uffed"


def space_out(text: str) -> str:
    """Composed accents, and a word for each character of a script without spaces, unless its words are parted."""
    if text.isascii():
        return text
    text = unicodedata.normalize("NFC", text)
    return text if re.search(f"[{_UNSPACED}] [{_UNSPACED}]", text) else re.sub(f"[{_UNSPACED}]", r" \g<0> ", text)


def lacks_spaces(texts: Iterable[str]) -> bool:
    """Whether most are in a script without spaces, and nobody has parted their words."""
    sample = list(islice(texts, 1000))
    return 2 * sum(len(space_out(text).split()) > 2 * len(text.split()) for text in sample) > len(sample)


def composed(words: list[str]) -> list[str]:
    """A saved vocabulary with its accents as `split_words` gives them, unless it has both forms."""
    taken = set(words)
    return [word if (form := unicodedata.normalize("NFC", word)) in taken else form for word in words]


def ptb_tokenize(text: str) -> list[str]:
    """Lower-cased Penn Treebank tokens without punctuation, as the COCO scorer makes them with Java."""
    text = _TWO_WORDS.sub(r"\1 ", unicodedata.normalize("NFC", text).lower().translate(_PLAIN))
    return [_BRACKETS.get(token, token) for token in _TOKEN.findall(text) if token not in _DELETED]


def ptb_detokenize(words: list[str]) -> str:
    """Readable text that `ptb_tokenize` turns back into `words`."""
    text = re.sub(rf"(?<=[a-z]) (?={_CLITIC}(?! {_CLITIC}))", "", " ".join(words))
    for bracket, name in _BRACKETS.items():
        text = text.replace(name, bracket)
    return text if re.search(f"[{_UNSPACED}]{{2}}", text) else re.sub(f"(?<=[{_UNSPACED}]) (?=[{_UNSPACED}])", "", text)


def looks_tokenized(texts: Iterable[str]) -> bool:
    """Whether punctuation mostly stands between spaces, and the text has no script that is written without them."""
    sample = "\n".join(islice(texts, 5000))
    apart, attached = (len(re.findall(pattern, sample)) for pattern in (_APART, _ATTACHED))
    return apart >= attached


def split_words(text: str, tokenized: bool) -> list[str]:
    """Text that is not `tokenized` is cut at punctuation, which is marked where it touched its neighbours."""
    chunks, words = unicodedata.normalize("NFC", text).split(), []
    if tokenized:
        return chunks
    for chunk in chunks:
        pieces = _PIECE.findall(chunk)  # (a word, "") or ("", a sign)
        for i, (word, sign) in enumerate(pieces):
            words.append(word or _GLUE * (i > 0) + sign + _GLUE * (i + 1 < len(pieces) and bool(pieces[i + 1][0])))
    return words


def join_words(words: list[str], tokenized: bool) -> str:
    """The inverse of `split_words`, but for the kind and number of spaces."""
    return " ".join(words) if tokenized else re.sub(f" ?{_GLUE} ?", "", " ".join(words))


def detokenize(text: str) -> str:
    """Text whose tokens stand between spaces, as a person would have typed it."""
    for sign, name in [*_BRACKETS.items(), ('"', "`` "), ('"', " ''")]:
        text = re.sub(name, sign, text, flags=re.IGNORECASE)
    return re.sub(rf" (?=[.,?!;:%)\]}}]|{_CLITIC})|(?<=[(\[{{$]) ", "", text)


def word_ends(words: list[str]) -> list[int]:
    """For the result of `split_words`, the number of characters up to each word's end, without spaces."""
    return list(accumulate(len(word.strip(_GLUE)) for word in words))


class Vocabulary:
    """The four special ids, then `words`, most frequent first."""

    def __init__(self, words: list[str]) -> None:
        self.words = words

    @classmethod
    def count(cls, sentences: Iterable[list[str]], min_count: int) -> "Vocabulary":
        counts = Counter(word for sentence in sentences for word in sentence if word != "<unk>")
        return cls(sorted((word for word in counts if counts[word] >= min_count), key=lambda w: (-counts[w], w)))

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def encode(self, groups: list[list[list[str]]]) -> Tensor:
        """Groups of sentences as padded ids [groups, sentences, length], each sentence closed by END.

        A word outside the vocabulary gets an id of its own past the last one, which no model can write.
        So references keep their real words, and an unknown word never matches anything.
        """
        ids = {word: i for i, word in enumerate(self.words, FIRST_WORD)}
        longest = max(len(sentence) for group in groups for sentence in group)
        array = np.zeros((len(groups), max(map(len, groups)), longest + 1), np.int32)
        for rows, group in zip(array, groups, strict=True):
            for row, sentence in zip(rows, group, strict=False):
                row[: len(sentence) + 1] = [*(ids.setdefault(word, FIRST_WORD + len(ids)) for word in sentence), END]
        return torch.from_numpy(array)

    def decode(self, tokens: Tensor) -> list[list[str]]:
        return [[self.words[i - FIRST_WORD] for i in row if i >= FIRST_WORD] for row in tokens.tolist()]
