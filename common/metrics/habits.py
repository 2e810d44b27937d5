"""Statistics of outputs that show when a policy games its reward: length, repetition and dangling endings."""

from statistics import fmean

from torch import Tensor

from common.padding import END

_DANGLING = frozenset("a an the in for at of with before after on upon near to is are am and".split())  # noqa: SIM905


def _repeats(words: list[str]) -> bool:
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) < len(trigrams)


def _dangles(words: list[str]) -> bool:
    return bool(words) and words[-1] in _DANGLING


def habits(tokens: Tensor, outputs: list[list[str]]) -> dict[str, float]:
    """`word_habits`, and the share of `tokens` [N, T] that never ended. `outputs` are their words."""
    truncated = (tokens != END).all(1)
    return word_habits(outputs) | {"truncated": fmean(truncated.tolist())}


def word_habits(outputs: list[list[str]]) -> dict[str, float]:
    """Mean words per output, then shares of the outputs from 0 to 1."""
    return {
        "length": fmean(map(len, outputs)),
        "repetition": fmean(map(_repeats, outputs)),
        "distinct": len(set(map(tuple, outputs))) / len(outputs),
        "dangling": fmean(map(_dangles, outputs)),
    }
