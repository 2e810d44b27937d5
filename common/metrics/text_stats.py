"""Statistics of outputs that show when a policy games its reward: length, repetition, variety and endings."""

from statistics import fmean

_DANGLING = frozenset("a an the in for at of with before after on upon near to is are am and".split())  # noqa: SIM905

_HABITS = {"repetition": "repeat a trigram", "truncated": "hit the length limit", "dangling": "end in mid-sentence"}
_VARIETY = {"distinct": "the share of different outputs", "vocabulary": "the number of different words"}
_MUCH_MORE = 0.05  # a habit is much worse if it grows by this share of the outputs, and by half of what it was
_MUCH_LESS = 0.75  # variety is much worse below this share of what it was


def _repeats(words: list[str]) -> bool:
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(set(trigrams)) < len(trigrams)


def text_stats(texts: list[str]) -> dict[str, float]:
    """Mean words in a text, the number of different words, and then shares of the texts from 0 to 1."""
    outputs = [text.split() for text in texts]
    return {
        "length": fmean(map(len, outputs)),
        "vocabulary": len({word for words in outputs for word in words}),
        "repetition": fmean(map(_repeats, outputs)),
        "distinct": len(set(map(tuple, outputs))) / len(outputs),
        "dangling": fmean(not _DANGLING.isdisjoint(words[-1:]) for words in outputs),
    }


def worsened_text_stats(before: dict[str, float], after: dict[str, float]) -> list[str]:
    """A sentence for each of the scores above that RL made much worse. An evaluation need not have them."""
    sentences = []
    for name, habit in _HABITS.items():
        old = before.get(name, 0)
        new = after.get(name, 0)
        if new - old > max(_MUCH_MORE, old / 2):
            sentences.append(f"after RL, {new:.0%} of the outputs {habit}, and before it {old:.0%}")
    for name, measure in _VARIETY.items():
        old = before.get(name, 0)
        new = after.get(name, 0)
        if new < _MUCH_LESS * old:
            sentences.append(f"RL lowered {measure} from {round(old, 2):,} to {round(new, 2):,}")
    return sentences
