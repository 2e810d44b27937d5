"""Statistics of outputs that show when a policy games its reward: length, repetition, variety and endings."""

from statistics import fmean

from torch import Tensor

from common.padding import END

_DANGLING = frozenset("a an the in for at of with before after on upon near to is are am and".split())  # noqa: SIM905

_HABITS = {"repetition": "repeat a trigram", "truncated": "hit the length limit", "dangling": "end in mid-sentence"}
_VARIETY = {"distinct": "the share of different outputs", "vocabulary": "the number of different words"}
_MUCH_MORE = 0.05  # a habit is much worse if it grows by this share of the outputs, and by half of what it was
_MUCH_LESS = 0.75  # variety is much worse below this share of what it was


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
    """Mean words per output, the number of different words, and then shares of the outputs from 0 to 1."""
    return {
        "length": fmean(map(len, outputs)),
        "vocabulary": len({word for words in outputs for word in words}),
        "repetition": fmean(map(_repeats, outputs)),
        "distinct": len(set(map(tuple, outputs))) / len(outputs),
        "dangling": fmean(map(_dangles, outputs)),
    }


def worse_habits(before: dict[str, float], after: dict[str, float]) -> list[str]:
    """A sentence for each of the scores above that RL made much worse."""
    measured = before.keys() & after.keys()
    sentences = []
    for name, habit in _HABITS.items():
        if name in measured and after[name] - before[name] > max(_MUCH_MORE, before[name] / 2):
            sentences.append(f"after RL, {after[name]:.0%} of the outputs {habit}, and before it {before[name]:.0%}")
    for name, measure in _VARIETY.items():
        if name in measured and after[name] < _MUCH_LESS * before[name]:
            sentences.append(f"RL lowered {measure} from {round(before[name], 2):,} to {round(after[name], 2):,}")
    return sentences
