"""What runs and checkpoints of earlier releases lack. Nothing here changes a newer one."""

import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.errors import InputError

# A run that does not record these flags ran without the terms that they weigh.
_NEWER_TERMS = ("kl_coef", "nll_weight", "repeat_penalty", "bleu_weight", "copy_penalty")
# Before checkpoints had an entry "decoding", they decoded by the flags of these names.
_DECODING_FLAGS = ("max_length", "eval_beam_size", "mask_repeats", "message_length", "max_messages", "passage_length")
_HELPERS = ("critic_", "retriever_")  # in the architecture of a text-to-text run, the other sizes are the actor's


def upgrade_description(description: dict[str, Any]) -> None:
    """A missing key means version 1 of the text rules, no pooled output of the photo encoder, and LSTM retrievers."""
    settings = description.setdefault("settings", {})
    decoding = {name: settings[name] for name in _DECODING_FLAGS if settings.get(name) is not None}
    match description.get("task"):
        case "captioning":
            words = description["words"]
            characters = sum(len(word) == 1 and not word.isascii() for word in words) > len(words) / 2
            description.setdefault("splitting", {"rules": 1, "characters": characters})
            description.setdefault("pooled_output", False)
            description.setdefault("split_by_folders", False)
            decoding = {name: decoding[name] for name in decoding.keys() & {"max_length", "eval_beam_size"}}
            if encoders := description["image_encoder"] or settings.get("image_encoder"):
                decoding["image_encoder"] = tuple(encoders)
        case "text to text":
            architecture = description.get("architecture", {})
            architecture.setdefault("retriever_model", "lstm")
            actor_sizes = {name: size for name, size in architecture.items() if not name.startswith(_HELPERS)}
            description.setdefault("actor_sizes", actor_sizes)
            for side in (description["source"], description["target"]):
                side.setdefault("rules", 1)
                _compose(side["words"])
        case "questions":
            description.setdefault("rules", 1)
            description["reading"].setdefault("answer", description["architecture"].get("answer"))
            _compose(description["lexicon"]["words"])
            decoding.pop("mask_repeats", None)
        case "codraw":
            description.setdefault("splitting", {"rules": 1, "characters": True})
            decoding = {name: decoding[name] for name in decoding.keys() - {"eval_beam_size", "mask_repeats"}}
    description.setdefault("decoding", decoding)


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

    # These have a default for each network, and earlier releases recorded only the largest.
    for name in config["flags"].keys() & {"drawer_epochs", "search_epochs"}:
        config["args"][name] = config["flags"][name]


def upgrade_progress(
    progress: dict[str, Any],
    description: dict[str, Any],
    logged_rows: Callable[[], list[dict[str, Any]]],
    saved_scores: Callable[[str], dict[str, float]],
) -> None:
    """Make last.pt's `progress` a `RunState`. The two functions read metrics.jsonl, and a checkpoint's validation."""
    if "first_steps" in progress:
        return
    progress["file_sizes"] = {f"{name}.jsonl": progress.pop(f"{name}_bytes", 0) for name in ("metrics", "rollouts")}
    progress["validations_since_best"] = progress.pop("stale")
    progress["notes"] = {"final": progress.pop("final")} if "final" in progress else {}

    # A phase began where the last row of the one before it was logged.
    first_steps = progress["first_steps"] = {}
    previous_step = 0
    for row in logged_rows():
        if row["phase"] == progress["phase"]:
            break
        first_steps.setdefault(row["phase"], previous_step)
        previous_step = row["global_step"]
    first_steps[progress["phase"]] = progress["global_step"] - progress["step"]

    # Pairs' models were picked by corpus BLEU, and are now picked by sentence BLEU.
    if is_older(description) and "source" in description:
        for name in progress["best"].keys() & {"xe", "best"}:
            scores = saved_scores(name)
            if progress["best"][name] == scores.get("bleu") and "mrr" not in scores:
                progress["best"][name] = scores["sentence_bleu"]


def predates_chats(description: dict[str, Any]) -> bool:
    """Whether a checkpoint is from before all of a row's chat reached a pretrained model."""
    return "reader" not in description.get("pretrained", {})


def refuse_resume(last: Path | None, cause: str) -> None:
    """A stopped run that had misread its data cannot go on. `last` is its last.pt, or None if it is no such run."""
    if last:
        raise InputError(
            f"--run-dir {last.parent}: the version of seqrl that began this run {cause}, so the run cannot be "
            "resumed. Its checkpoints still work with --init"
        )


def is_older(description: dict[str, Any] | None) -> bool:
    """Whether a checkpoint is from before runs recorded their splits, and picked pairs' models by sentence BLEU."""
    return description is not None and "splits" not in description
