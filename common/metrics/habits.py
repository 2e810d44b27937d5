"""What no reward sees: the habits that a policy falls into when it games one."""

from statistics import fmean

from torch import Tensor

from common.padding import END

_DANGLING = frozenset("a an the in for at of with before after on upon near to is are am and".split())  # noqa: SIM905


def _repeats(words: list[str]) -> bool:
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) < len(trigrams)


def habits(tokens: Tensor, outputs: list[list[str]]) -> dict[str, float]:
    """`word_habits`, and the share of `tokens` [N, T] that never ended. `outputs` are their words."""
    return word_habits(outputs) | {"truncated": fmean((tokens != END).all(1).tolist())}


def word_habits(outputs: list[list[str]]) -> dict[str, float]:
    """Mean words per output, then shares of the outputs from 0 to 1."""
    return {
        "length": fmean(map(len, outputs)),
        "repetition": fmean(map(_repeats, outputs)),
        "distinct": len(set(map(tuple, outputs))) / len(outputs),
        "dangling": fmean(bool(words) and words[-1] in _DANGLING for words in outputs),
    }
