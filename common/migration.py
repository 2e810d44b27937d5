"""Taking up runs and checkpoints from before `hold_out` recorded its splits. Nothing here applies to newer ones."""

from typing import Any

from common.data.splits import SPLITS, Splits, stable_hash

# A run that does not record these flags ran without the terms that they weigh.
_NEWER_TERMS = ("kl_coef", "nll_weight", "repeat_penalty", "bleu_weight", "copy_penalty")


def is_older(description: dict[str, Any] | None) -> bool:
    """Whether a checkpoint's `model` entry is from that time."""
    return description is not None and "splits" not in description


def with_flags(config: dict[str, Any]) -> dict[str, Any]:
    """config.json as it is written today. The first release recorded only the flags as they were given."""
    if "flags" in config:
        return config
    flags = dict.fromkeys(_NEWER_TERMS, 0.0) | config["args"]
    if flags.get("critic_epochs", 0) is None:
        flags["critic_epochs"] = 0.0 if flags["init"] else 0.1
    return config | {"flags": flags}


def best_score(score: float, valid: dict[str, float]) -> float:
    """A checkpoint's score by today's metric, given its `valid` scores. For text pairs, it was corpus BLEU."""
    if score == valid.get("bleu"):
        return valid["sentence_bleu"]
    return score


def older_splits(found: Splits, field: str) -> Splits:
    """Each missing split took a tenth of the values of `field`, in the order of their hashes."""
    splits: Splits = {"train": [], **found}
    missing = [name for name in SPLITS if name not in splits]
    keys = sorted({str(example[field]) for example in splits["train"]}, key=stable_hash)
    size = min(max(2, len(keys) // 10), 5000)
    for n, name in enumerate(missing):
        held_out = set(keys[n * size : (n + 1) * size])
        splits[name] = [example for example in splits["train"] if str(example[field]) in held_out]
        splits["train"] = [example for example in splits["train"] if str(example[field]) not in held_out]
    return {name: splits[name] for name in SPLITS} | splits
