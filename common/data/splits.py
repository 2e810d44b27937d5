"""The names of the splits, and which examples are held out. That follows from their inputs, and from --init.

A checkpoint records under "splits" the hashes of the inputs that it learned from, and of those that were held out
automatically.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import torch

from common.data.batches import Example, stable_hash
from common.errors import InputError, warn
from common.migration import is_older

Splits = dict[str, list[Example]]
InputOf = Callable[[Example], object]
Placement = dict[int, str]  # an input's hash -> its split

SPLITS = ("train", "valid", "test")
_SPELLINGS = {
    "train": ("train", "training", "restval"),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test", "testing"),
}
_HASHES = 2**63
_FEWEST = 2  # inputs in a split that is made here
_MOST = 5000


def split_named(mark: object) -> str | None:
    word = str(mark).strip().lower()
    for name, spellings in _SPELLINGS.items():
        if word in spellings:
            return name
    return None


def split_in_name(name: str) -> str | None:
    """The split of a name like dev-v1.1.json. None if it names no split, or several."""
    words = re.findall("[a-z]+", name.lower())
    splits = set(map(split_named, words)) - {None}
    return splits.pop() if len(splits) == 1 else None


def _hash(content: object) -> int:
    """Texts that differ only in case, spaces or the encoding of accents are one input."""
    words = unicodedata.normalize("NFC", str(content)).casefold().split()
    return stable_hash(" ".join(words))


def _missing(found: Splits) -> list[str]:
    return [name for name in ("test", "valid") if name not in found]


def _moved(found: Splits, names: list[str]) -> Splits:
    """Put each training example into the split that `names` has for it."""
    splits: Splits = {name: [] for name in SPLITS}
    splits |= found | {"train": []}
    for name, example in zip(names, found.get("train", []), strict=True):
        splits[name].append(example)
    return splits


def _split_off(found: Splits, input_of: InputOf, group_of: InputOf, earlier: Placement) -> Splits:
    """Take the missing splits out of the training data. An input that was placed `earlier` stays there."""
    missing = _missing(found)

    # A lot is the hash of a group. Equal inputs share one, even if they are in several groups.
    keys = []
    lot_of: dict[int, int] = {}
    for example in found.get("train", []):
        key = _hash(input_of(example))
        lot = _hash(group_of(example))
        keys.append(key)
        lot_of[key] = min(lot, lot_of.get(key, lot))
    lots = set(lot_of.values())

    # Training comes last, so it wins a lot whose inputs were in several splits.
    places: Placement = {}
    for name in [*missing, "train"]:
        for key, lot in lot_of.items():
            if earlier.get(key) == name:
                places[lot] = name

    # Test has the lowest tenth of all possible hashes, and validation the highest. A split's bounds count from the
    # same end, so that a new lot can push another out of the split, and never into it.
    for name in missing:
        end = 0 if name == "test" else _HASHES
        free = sorted(lots - places.keys(), reverse=bool(end))
        size = sum(abs(lot - end) < 0.1 * _HASHES for lot in free)
        taken = list(places.values()).count(name)
        size = max(size, _FEWEST - taken)
        size = min(size, max(0, _MOST - taken))
        places |= dict.fromkeys(free[:size], name)

    names = [places.get(lot_of[key], "train") for key in keys]
    if keys and set(names) != {"train", *missing}:
        learned = sum(earlier.get(key) == "train" for key in keys)
        raise InputError(
            f"--data: the {len(keys):,} examples have {len(lots):,} different inputs or ids, and "
            f"--init has learned from {learned:,}. That is too few to fill train, valid and test"
        )
    for name in missing:
        print(f"No {name} split: held out {names.count(name):,} of the training examples, chosen by their content")
    return _moved(found, names)


def older_splits(found: Splits, field: str = "id") -> Splits:
    """In earlier releases each missing split took a tenth of the values of `field`, in the order of their hashes."""
    values = [str(example[field]) for example in found["train"]]
    free = sorted(set(values), key=stable_hash)
    size = min(max(_FEWEST, len(free) // 10), _MOST)
    places: dict[str, str] = {}
    for name in reversed(_missing(found)):
        places |= dict.fromkeys(free[:size], name)
        free = free[size:]
    return _moved(found, [places.get(value, "train") for value in values])


def placement_of(splits: Splits, found: Splits, input_of: InputOf) -> Placement:
    """The training inputs, and those of the splits that were not `found` in the data."""
    placement = {}
    for name in [*_missing(found), "train"]:
        for example in splits[name]:
            placement[_hash(input_of(example))] = name
    return placement


def hold_out(
    found: Splits,
    input_of: InputOf,
    run: Any,
    group_of: InputOf | None = None,
    older_field: str = "id",
    older_placement: Placement | None = None,
) -> tuple[Splits, dict[str, Any]]:
    """train, valid, test and any other splits that were `found`, and what a checkpoint must record of them.

    Examples with the same `group_of` stay together, as do those with the same `input_of`.
    Older runs split by `older_field`. An older --init is taken to have split this data, unless its placement is given.
    """
    if is_older(run.resumed):
        return older_splits(found, older_field), {}
    earlier: Placement = {}
    if run.init and is_older(run.init.model):
        earlier = older_placement or placement_of(older_splits(found, older_field), found, input_of)
    elif run.init:
        for name, hashes in run.init.model["splits"].items():
            earlier |= dict.fromkeys(hashes.tolist(), name)
    splits = _split_off(found, input_of, group_of or input_of, earlier)

    # Where the data's own splits overlap, that is the user's choice. What only --init has learned is left out.
    placement = placement_of(splits, found, input_of)
    trained = {key for key in placement if placement[key] == "train"}
    learned = {key for key in earlier if earlier[key] == "train"} - trained
    for name, examples in splits.items():
        kept = splits[name] = []
        overlap = 0
        for example in examples:
            key = _hash(input_of(example))
            overlap += key in trained
            if key not in learned:
                kept.append(example)
        if overlap and name != "train":
            warn(f"{overlap:,} {name} inputs also occur in the training split, which can raise the scores")
        if len(kept) < len(examples):
            warn(f"{len(examples) - len(kept):,} {name} examples are left out, as --init has learned from their inputs")
        if not kept:
            cause = "--init has learned from every input of it" if examples else "Add some"
            raise InputError(f"--data: the {name} split has no usable examples. {cause}")

    placement = earlier | placement | dict.fromkeys(learned, "train")
    record = {}
    for name in SPLITS:
        keys = sorted(key for key in placement if placement[key] == name)
        record[name] = torch.tensor(keys, dtype=torch.long)
    return splits, {"splits": record}
