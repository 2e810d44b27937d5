"""The names of the splits, and which examples are held out when the data does not say.

An example's split follows from a hash of its input. A checkpoint records, under "splits", the hashes of the inputs
that it was trained on and of those that were held out here. A run that starts from the checkpoint keeps to that record.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch

from common.checkpoint import Checkpoint
from common.data.batches import Example, stable_hash
from common.errors import InputError, warn
from common.migration import is_older

_E = TypeVar("_E")  # an example of any type
Splits = dict[str, list[Example]]
Placement = dict[int, str]  # an input's hash -> its split

SPLITS = ("train", "valid", "test")
_SPELLINGS = {
    "train": ("train", "training", "restval"),
    "valid": ("valid", "validation", "val", "dev"),
    "test": ("test", "testing"),
}
_HASH_RANGE = 2**63
_FEWEST = 2  # groups in a split that is made here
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


class PhotoId(NamedTuple):
    pixels: str  # a hash of the decoded photo
    file: str  # a hash of the file's bytes


@dataclass
class Images:
    """The input of an example that has images. Feature files have no `photos`, and are known by `name` alone."""

    photos: Sequence[PhotoId]
    name: str = ""


@dataclass(slots=True)
class _Hashes:
    """The hashes of one example's input."""

    whole: int  # of the text, the name, or the set of photos
    parts: list[int]  # examples that share one of these have the same input, or a photo in common
    recorded: list[int]  # what a checkpoint records of the input
    looked_up: list[int]  # under which a checkpoint may have recorded it. The first two are of the whole input


def _hash(content: object) -> int:
    """Texts that differ only in case, spaces or the encoding of accents get the same hash."""
    words = unicodedata.normalize("NFC", str(content)).casefold().split()
    return stable_hash(" ".join(words))


def _hashes(content: object) -> _Hashes:
    if not isinstance(content, Images):
        text = _hash(content)
        return _Hashes(text, [text], [text], [text])

    # A name is compared only if one side has no pixels to compare: two datasets may both have a 1.jpg.
    features_name = _hash(content.name)
    photo_name = features_name ^ 1  # a different hash of the same name
    if not content.photos:
        return _Hashes(features_name, [features_name], [features_name], [features_name, photo_name])

    # The file's hash still finds a JPEG that another decoder gives slightly different pixels.
    whole = _hash(sorted({photo.pixels for photo in content.photos}))
    pixels = [_hash(photo.pixels) for photo in content.photos]
    files = [_hash([photo.file]) for photo in content.photos]
    all_files = _hash([photo.file for photo in content.photos])
    hashes = _Hashes(whole, pixels, [whole, *pixels, *files], [whole, all_files, *pixels, *files])
    if content.name:
        hashes.recorded.append(photo_name)
        hashes.looked_up.append(features_name)
    return hashes


def _missing(found: dict[str, list[_E]]) -> list[str]:
    return [name for name in ("test", "valid") if name not in found]


def _moved(found: dict[str, list[_E]], names: list[str]) -> dict[str, list[_E]]:
    """Move training example i to the split `names[i]`."""
    splits: dict[str, list[_E]] = {name: [] for name in SPLITS}
    splits |= found | {"train": []}
    for name, example in zip(names, found.get("train", []), strict=True):
        splits[name].append(example)
    return splits


def _groups(inputs: list[_Hashes], labels: list[int]) -> list[int]:
    """Examples that share an input, a photo or a label form a group. Returns each example's group, as a hash."""
    parent = {label: label for label in labels}

    def root(label: int) -> int:
        while parent[label] != label:
            parent[label] = parent[parent[label]]
            label = parent[label]
        return label

    first_label: dict[int, int] = {}
    for hashes, label in zip(inputs, labels, strict=True):
        for key in hashes.parts:
            low, high = sorted([root(label), root(first_label.setdefault(key, label))])
            parent[high] = low

    # The lowest of several labels tends to be low, and so to go to the test split. Hash it again.
    roots = list(map(root, labels))
    joined = {lowest for lowest, label in zip(roots, labels, strict=True) if lowest != label}
    return [_hash(lowest) if lowest in joined else lowest for lowest in roots]


def _choose_splits(inputs: list[_Hashes], labels: list[int], missing: list[str], earlier: Placement) -> list[str]:
    """The split of each training example. A group that was placed `earlier` stays where it was."""
    groups = _groups(inputs, labels)
    if len(set(groups)) <= _FEWEST * len(missing) and any(len(hashes.parts) > 1 for hashes in inputs):
        print("Shared photos link nearly all examples, so only those with the same set of photos stay in one split")
        inputs = [replace(hashes, parts=[hashes.whole], looked_up=hashes.looked_up[:2]) for hashes in inputs]
        groups = _groups(inputs, labels)

    # "train" comes last, so a group that was in several splits is never scored.
    places: Placement = {}
    for name in [*missing, "train"] if earlier else []:
        for hashes, group in zip(inputs, groups, strict=True):
            if name in map(earlier.get, hashes.looked_up):
                places[group] = name
    learned = list(places.values()).count("train")
    [(largest, size)] = Counter(groups).most_common(1)
    if size > len(groups) / 2:  # holding it out would leave little to train on
        places.setdefault(largest, "train")

    # Test takes the lowest tenth of all possible hashes, and validation the highest. The limits on a split's size
    # count from the same end, so adding data can push an example out of a split, and never into it.
    for name in missing:
        end = 0 if name == "test" else _HASH_RANGE
        free = sorted(set(groups) - places.keys(), reverse=bool(end))
        size = sum(abs(group - end) < 0.1 * _HASH_RANGE for group in free)
        taken = list(places.values()).count(name)
        size = max(size, _FEWEST - taken)
        size = min(size, max(0, _MOST - taken))
        places |= dict.fromkeys(free[:size], name)

    names = [places.get(group, "train") for group in groups]
    if set(names) != {"train", *missing}:
        of_init = f", and --init was trained on {learned:,} of those" if learned else ""
        raise InputError(
            f"--data: the {len(inputs):,} examples have {len(set(groups)):,} different inputs{of_init}. That is too "
            "few to fill train, valid and test. Examples that share an input, a photo or an id count as one"
        )
    return names


def _recorded_split(hashes: _Hashes, missing: list[str], record: Placement) -> str:
    """The split that a resumed run gave this training example when it began."""
    places = [record[key] for key in hashes.looked_up if key in record]
    return places[0] if places and places[0] in missing else "train"


def older_splits(found: dict[str, list[_E]], key: Callable[[Any], object] = itemgetter("id")) -> dict[str, list[_E]]:
    """The splits of a run that recorded none: each missing split took a tenth of the `key`s, in their hashes' order."""
    values = [str(key(example)) for example in found.get("train", [])]
    free = sorted(set(values), key=stable_hash)
    size = min(max(_FEWEST, len(free) // 10), _MOST)
    places: dict[str, str] = {}
    for name in reversed(_missing(found)):
        places |= dict.fromkeys(free[:size], name)
        free = free[size:]
    return _moved(found, [places.get(value, "train") for value in values])


def placement_of(
    splits: dict[str, list[_E]], found: dict[str, list[_E]], input_of: Callable[[_E], object]
) -> Placement:
    """Where the training inputs are, and the inputs of the splits that were not `found` in the data."""
    placement: Placement = {}
    for name in [*_missing(found), "train"]:
        for example in splits[name]:
            placement |= dict.fromkeys(_hashes(input_of(example)).recorded, name)
    return placement


def _without_learned(
    splits: dict[str, list[_E]], hashes_of: Callable[[_E], _Hashes], learned: set[int]
) -> dict[str, list[_E]]:
    """Leave out what only --init has `learned`. Where the data's own splits overlap, that is the user's choice."""
    trained = {key for example in splits["train"] for key in hashes_of(example).parts}
    if learned:
        learned = learned.difference(*(hashes_of(example).looked_up for example in splits["train"]))

    kept = {"train": splits["train"]}
    for name, examples in splits.items():
        if name == "train":
            continue
        kept[name] = [example for example in examples if learned.isdisjoint(hashes_of(example).looked_up)]
        overlap = sum(not trained.isdisjoint(hashes_of(example).parts) for example in examples)
        left_out = len(examples) - len(kept[name])
        if overlap:
            warn(f"{overlap:,} {name} inputs also occur in the training split, which can raise the scores")
        if left_out:
            warn(f"{left_out:,} {name} examples are left out, as --init has learned from their inputs")
        if not kept[name]:
            cause = ", as --init has learned from every input of it" if examples else ""
            raise InputError(f"--data: the {name} split has no usable examples{cause}")
    return kept


def _only_held_out(found: dict[str, list[_E]], will_train: bool) -> dict[str, list[_E]]:
    """Data without a training split can only be scored. If it has just one of valid and test, that serves as both."""
    scored = found.get("test") or found.get("valid")
    if "train" in found or not scored:
        raise InputError("--data: the train split has no usable examples")
    if will_train:
        raise InputError(
            f"--data: a file, folder or column marks all of it as {' or '.join(found)}, so there is no train split. "
            "To only score a trained model on it, set every phase's epochs or steps to 0"
        )
    for name in _missing(found):
        print(f"No {name} split: the same {len(scored):,} examples are scored as valid and as test")
    return {"train": [], "valid": list(scored), "test": list(scored)} | found


def hold_out(
    found: dict[str, list[_E]],
    input_of: Callable[[_E], object],
    start: Checkpoint | None,
    group_of: Callable[[_E], object] | None = None,
    *,
    will_train: bool = True,
    older_key: Callable[[Any], object] = itemgetter("id"),
    older_placement: Placement | None = None,
) -> tuple[dict[str, list[_E]], dict[str, Any]]:
    """Returns train, valid, test and any other splits that were `found`, and what a checkpoint records of them.

    `input_of` gives an example's text, or its `Images`. Examples with the same input, a photo in common or the same
    `group_of` go to the same split. `start` is the last.pt of a stopped run, or else the checkpoint of --init.

    A checkpoint that records no splits is assumed to have split this data by `older_key`, unless `older_placement`
    says how it split its own.
    """
    is_resumed = bool(start and start.is_resumed)
    earlier: Placement = {}
    if start and is_older(start.model):
        if is_resumed and found.get("train"):
            return older_splits(found, older_key), {}
        earlier = older_placement or placement_of(older_splits(found, older_key), found, input_of)
    elif start:
        for name, keys in start.model["splits"].items():
            earlier |= dict.fromkeys(keys.tolist(), name)
    if not found.get("train"):
        found = _only_held_out(found, will_train)

    hashes = {id(example): _hashes(input_of(example)) for examples in found.values() for example in examples}
    inputs = [hashes[id(example)] for example in found["train"]]
    missing = _missing(found)
    if is_resumed or not missing:
        names = [_recorded_split(one, missing, earlier) for one in inputs]
    elif group_of:
        names = _choose_splits(inputs, [_hash(group_of(example)) for example in found["train"]], missing, earlier)
    else:
        names = _choose_splits(inputs, [one.whole for one in inputs], missing, earlier)
    if is_resumed and not set(missing) <= set(names):
        raise InputError("--data: the data has changed since the run in --run-dir began. Name a new folder")
    for name in missing:
        print(f"No {name} split: held out {names.count(name):,} of the training examples, chosen by their content")

    learned = {key for key, name in earlier.items() if name == "train"}
    splits = _without_learned(_moved(found, names), lambda example: hashes[id(example)], learned)
    if start and is_resumed and "splits" in start.model:
        return splits, {"splits": start.model["splits"]}

    # The record goes on from the earlier one. An input that was ever trained on stays in "train".
    placement = dict(earlier)
    for one, name in zip(inputs, names, strict=True):
        for key in one.recorded:
            if placement.get(key) != "train":
                placement[key] = name
    record = {}
    for name in SPLITS:
        keys = sorted(key for key in placement if placement[key] == name)
        record[name] = torch.tensor(keys, dtype=torch.long)
    return splits, {"splits": record}
