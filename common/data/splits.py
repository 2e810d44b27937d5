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
_SPELLINGS = {"train": "train|training|restval", "valid": "valid|validation|val|dev", "test": "test|testing"}
_HASHES = 2**63
_FEWEST = 2  # inputs in a split that is made here
_MOST = 5000


def split_named(mark: object) -> str | None:
    return next((name for name in SPLITS if re.fullmatch(_SPELLINGS[name], str(mark).strip().lower())), None)


def split_in_name(name: str) -> str | None:
    """The split of a name like dev-v1.1.json. None if it names no split, or several."""
    splits = set(map(split_named, re.findall("[a-z]+", name.lower()))) - {None}
    return splits.pop() if len(splits) == 1 else None


def _hash(content: object) -> int:
    """Texts that differ only in case, spaces or the encoding of accents are one input."""
    words = unicodedata.normalize("NFC", str(content)).casefold().split()
    return stable_hash(" ".join(words))


def _split_off(found: Splits, input_of: InputOf, group_of: InputOf, earlier: Placement) -> Splits:
    """Take the missing splits out of the training data. An input that was placed `earlier` stays there."""
    examples = found.get("train", [])
    missing = [name for name in ("test", "valid") if name not in found]

    # A lot is the hash of a group. Equal inputs share one, even if they are in several groups.
    inputs = [_hash(input_of(example)) for example in examples]
    lot_of: dict[int, int] = {}
    for key, example in zip(inputs, examples, strict=True):
        lot_of[key] = min(_hash(group_of(example)), lot_of.get(key, _HASHES))

    # Training comes last, so it wins a lot whose inputs were in several splits.
    places: Placement = {}
    for name in [*missing, "train"]:
        places |= {lot: name for key, lot in lot_of.items() if earlier.get(key) == name}

    # Test has the lowest tenth of all possible hashes, and validation the highest. A split's bounds count from the
    # same end, so that a new lot can push another out of the split, and never into it.
    for name in missing:
        free = sorted(set(lot_of.values()) - places.keys(), reverse=name == "valid")
        size = sum((lot if name == "test" else _HASHES - lot) < 0.1 * _HASHES for lot in free)
        taken = list(places.values()).count(name)
        size = max(0, min(max(size, _FEWEST - taken), _MOST - taken))
        places |= dict.fromkeys(free[:size], name)

    splits: Splits = {name: [] for name in SPLITS} | found | {"train": []}
    for key, example in zip(inputs, examples, strict=True):
        splits[places.get(lot_of[key], "train")].append(example)
    if examples and not all(splits[name] for name in ["train", *missing]):
        learned = sum(earlier.get(key) == "train" for key in inputs)
        raise InputError(
            f"--data: the {len(examples):,} examples have {len(set(lot_of.values())):,} different inputs or ids, and "
            f"--init has learned from {learned:,}. That is too few to fill train, valid and test"
        )
    for name in missing:
        print(f"No {name} split: held out {len(splits[name]):,} of the training examples, chosen by their content")
    return splits


def older_splits(found: Splits, field: str = "id") -> Splits:
    """In earlier releases each missing split took a tenth of the values of `field`, in the order of their hashes."""
    keys = sorted({str(example[field]) for example in found["train"]}, key=stable_hash)
    size = min(max(_FEWEST, len(keys) // 10), _MOST)
    missing = [name for name in SPLITS if name not in found]
    places = dict(zip(keys, (name for name in missing for _ in range(size)), strict=False))
    splits: Splits = {name: [] for name in SPLITS} | found | {"train": []}
    for example in found["train"]:
        splits[places.get(str(example[field]), "train")].append(example)
    return splits


def placement_of(splits: Splits, found: Splits, input_of: InputOf) -> Placement:
    """The training inputs, and those of the splits that were not `found` in the data."""
    names = [name for name in ("test", "valid") if name not in found]
    return {_hash(input_of(example)): name for name in [*names, "train"] for example in splits[name]}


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
        earlier = {key: name for name, keys in run.init.model["splits"].items() for key in keys.tolist()}
    splits = _split_off(found, input_of, group_of or input_of, earlier)

    # Where the data's own splits overlap, that is the user's choice. What only --init has learned is left out.
    placement = placement_of(splits, found, input_of)
    learned = {key for key in earlier if earlier[key] == "train" and placement.get(key) != "train"}
    for name, examples in splits.items():
        keys = [_hash(input_of(example)) for example in examples]
        overlap = sum(placement.get(key) == "train" for key in keys)
        if overlap and name != "train":
            warn(f"{overlap:,} {name} inputs also occur in the training split, which can raise the scores")
        splits[name] = [example for key, example in zip(keys, examples, strict=True) if key not in learned]
        left_out = len(examples) - len(splits[name])
        if left_out:
            warn(f"{left_out:,} {name} examples are left out, as --init has learned from their inputs")
        if not splits[name]:
            cause = "--init has learned from every input of it" if left_out else "Add some"
            raise InputError(f"--data: the {name} split has no usable examples. {cause}")

    placement = earlier | placement | dict.fromkeys(learned, "train")
    hashes = {name: sorted(key for key in placement if placement[key] == name) for name in SPLITS}
    return splits, {"splits": {name: torch.tensor(hashes[name], dtype=torch.long) for name in SPLITS}}
