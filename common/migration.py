"""What runs and checkpoints of earlier releases lack. Nothing here changes a newer one."""

import unicodedata
from typing import Any

# A run that does not record these flags ran without the terms that they weigh.
_NEWER_TERMS = ("kl_coef", "nll_weight", "repeat_penalty", "bleu_weight", "copy_penalty")


def upgrade_description(description: dict[str, Any]) -> None:
    """A missing key means version 1 of the text rules, no pooled output of the photo encoder, and LSTM retrievers."""
    description.setdefault("settings", {})
    match description.get("task"):
        case "captioning":
            words = description["words"]
            characters = sum(len(word) == 1 and not word.isascii() for word in words) > len(words) / 2
            description.setdefault("splitting", {"rules": 1, "characters": characters})
            description.setdefault("pooled_output", False)
        case "text to text":
            description.get("architecture", {}).setdefault("retriever_model", "lstm")
            for side in (description["source"], description["target"]):
                side.setdefault("rules", 1)
                _compose(side["words"])
        case "questions":
            description.setdefault("rules", 1)
            _compose(description["lexicon"]["words"])
        case "codraw":
            description.setdefault("splitting", {"rules": 1, "characters": True})


def _compose(words: list[str]) -> None:
    """Give a vocabulary its accents as texts now have them, unless it has both forms."""
    taken = set(words)
    for i, word in enumerate(words):
        composed = unicodedata.normalize("NFC", word)
        if composed not in taken:
            words[i] = composed


def upgrade_config(config: dict[str, Any]) -> None:
    """The first release recorded only the flags as they were given."""
    flags = dict.fromkeys(_NEWER_TERMS, 0.0) | config["args"]
    if flags.get("critic_epochs", 0) is None:
        flags["critic_epochs"] = 0.0 if flags["init"] else 0.1
    config.setdefault("flags", flags)


def is_older(description: dict[str, Any] | None) -> bool:
    """Whether a checkpoint is from before runs recorded their splits, and picked pairs' models by sentence BLEU."""
    return description is not None and "splits" not in description
