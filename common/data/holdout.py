"""Which examples are held out. That follows from their inputs, and from what --init has learned.

A checkpoint records under "splits" the hashes of the inputs that it learned from, and of those that were held out
automatically.
"""

import unicodedata
from collections.abc import Callable
from typing import Any

import torch

from common.data.splits import SPLITS, Example, Splits, stable_hash
from common.errors import InputError, warn
from common.migration import is_older, older_splits

Description = dict[str, Any]  # a checkpoint's `model` entry
InputOf = Callable[[Example], object]
Placement = dict[int, str]  # an input's hash -> its split

_HASHES = 2**63
_SHARE = 0.1  # of the inputs, for each missing split
_FEWEST = 2
_MOST = 5000


def _hash(content: object) -> int:
    """Texts that differ only in case, spaces or the encoding of accents are one input."""
    words = unicodedata.normalize("NFC", str(content)).casefold().split()
    return stable_hash(" ".join(words))


def _draw(lots: set[int], name: str, taken: int) -> list[int]:
    """The test split has the lowest tenth of all possible hashes, and the validation split the highest.

    The split already has `taken` lots. Its bounds count from the same end, so that a new lot can push another out of
    the split, and never into it.
    """
    distances = {lot: lot if name == "test" else _HASHES - lot for lot in lots}
    size = sum(distance < _SHARE * _HASHES for distance in distances.values())
    size = min(max(size, _FEWEST - taken), _MOST - taken)
    return sorted(lots, key=distances.__getitem__)[: max(size, 0)]


def _split_off(
    examples: list[Example], missing: list[str], input_of: InputOf, group_of: InputOf, earlier: Placement
) -> Splits:
    """The examples as a training split and the `missing` ones. An input that was placed `earlier` stays there."""
    # A lot is the hash of a group. Equal inputs share one, even if they are in several groups.
    inputs = [_hash(input_of(example)) for example in examples]
    lot_of: dict[int, int] = {}
    for key, example in zip(inputs, examples, strict=True):
        lot_of[key] = min(_hash(group_of(example)), lot_of.get(key, _HASHES))

    # Training comes last, so it wins a lot whose inputs were in several splits.
    places: dict[int, str] = {}
    for name in [*missing, "train"]:
        places |= {lot: name for key, lot in lot_of.items() if earlier.get(key) == name}
    for name in missing:
        free = set(lot_of.values()) - places.keys()
        taken = list(places.values()).count(name)
        places |= dict.fromkeys(_draw(free, name, taken), name)

    splits: Splits = {name: [] for name in ["train", *missing]}
    for key, example in zip(inputs, examples, strict=True):
        splits[places.get(lot_of[key], "train")].append(example)
    return splits


def placement_of(splits: Splits, found: Splits, input_of: InputOf) -> Placement:
    """The training inputs, and those of the splits that were not `found` in the data."""
    placement: Placement = {}
    for name in ("test", "valid", "train"):
        if name == "train" or name not in found:
            placement |= {_hash(input_of(example)): name for example in splits[name]}
    return placement


def _recorded(init: Description) -> Placement:
    return {key: name for name, keys in init["splits"].items() for key in keys.tolist()}


def _record(placement: Placement) -> Description:
    keys = {name: sorted(key for key in placement if placement[key] == name) for name in SPLITS}
    return {"splits": {name: torch.tensor(keys[name], dtype=torch.long) for name in SPLITS}}


def hold_out(
    found: Splits,
    input_of: InputOf,
    init: Description | None = None,
    resumed: Description | None = None,
    group_of: InputOf | None = None,
    older_field: str = "id",
    older_placement: Placement | None = None,
) -> tuple[Splits, Description]:
    """train, valid, test and any other splits that were `found`, and what a checkpoint must record of them.

    Examples with the same `group_of` stay together, as do those with the same `input_of`.
    Older runs split by `older_field`. An older `init` is taken to have split this data, unless its placement is given.
    """
    if is_older(resumed):
        return older_splits(found, older_field), {}

    earlier: Placement = {}
    if is_older(init):
        earlier = older_placement or placement_of(older_splits(found, older_field), found, input_of)
    elif init:
        earlier = _recorded(init)

    # Take the missing splits out of the training data.
    examples = found.get("train", [])
    missing = [name for name in ("test", "valid") if name not in found]
    splits = found | _split_off(examples, missing, input_of, group_of or input_of, earlier)
    splits = {name: splits[name] for name in SPLITS} | splits
    if examples and not all(splits[name] for name in ["train", *missing]):
        raise InputError(_too_few(examples, input_of, group_of, earlier))
    for name in missing:
        print(f"No {name} split: held out {len(splits[name]):,} of the training examples, chosen by their content")

    # Where the data's own splits overlap, that is the user's choice. What only --init has learned is left out.
    placement = placement_of(splits, found, input_of)
    trained = {key for key in placement if placement[key] == "train"}
    learned = {key for key in earlier if earlier[key] == "train"}
    for name in splits:
        if name != "train":
            splits[name] = _unlearned(splits[name], name, input_of, trained, learned)
        if not splits[name]:
            raise InputError(f"--data: the {name} split has no usable examples. Add some")
    return splits, _record(earlier | placement | dict.fromkeys(learned, "train"))


def _too_few(examples: list[Example], input_of: InputOf, group_of: InputOf | None, earlier: Placement) -> str:
    groups = {_hash((group_of or input_of)(example)) for example in examples}
    learned = sum(earlier.get(_hash(input_of(example))) == "train" for example in examples)
    message = f"--data: the {len(examples):,} examples have {len(groups):,} different {'ids' if group_of else 'inputs'}"
    if learned:
        message += f", and --init has learned from {learned:,} of the examples"
    return f"{message}. That leaves too few to fill train, valid and test. Add others, or give the splits yourself"


def _unlearned(
    examples: list[Example], name: str, input_of: InputOf, trained: set[int], learned: set[int]
) -> list[Example]:
    """The held-out examples, without those that --init has `learned` and the data does not call training data."""
    keys = [_hash(input_of(example)) for example in examples]
    overlap = sum(key in trained for key in keys)
    if overlap:
        warn(f"{overlap:,} {name} inputs also occur in the training split, which can raise the scores")

    kept = [example for key, example in zip(keys, examples, strict=True) if key in trained or key not in learned]
    if examples and not kept:
        raise InputError(f"--init has learned from every input of the {name} split, so none can be scored as held out")
    if len(kept) < len(examples):
        warn(f"{len(examples) - len(kept):,} {name} examples are left out, as --init has learned from their inputs")
    return kept
