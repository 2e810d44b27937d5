"""Prompts as splits of examples."""

from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from operator import attrgetter
from pathlib import Path
from typing import Any

from common.checkpoint import Checkpoint
from common.data.batches import Example, stable_hash
from common.data.chats import PHOTO_PROMPT
from common.data.photos import identify_photos, image_name
from common.data.splits import SPLITS, Images, PhotoId, Placement, Splits, hold_out, older_splits, placement_of
from common.errors import InputError
from common.migration import is_older
from common.prompts.examples import PromptExample, make_example, name_photos
from common.prompts.files import Found, read_file, read_photos
from common.prompts.older_runs import check_resumable, fields_as_begun

TEXT_TASK = "text to text"
PHOTO_TASK = "photos to text"

PromptSplits = dict[str, list[PromptExample]]


@dataclass
class PromptData:
    train: list[PromptExample]
    valid: list[PromptExample]
    test: list[PromptExample]
    extra: PromptSplits  # the test sets of --eval-files, by name
    has_photos: bool
    has_text: bool  # false if there are only photos, without prompts
    description: dict[str, Any]  # what a checkpoint records: the task, and which inputs are in which split
    fingerprint: str  # changes with the data, so that a resume can notice


def _by_split(found: list[Found]) -> PromptSplits:
    splits: PromptSplits = {}
    for one in found:
        splits.setdefault(one.split or "train", []).append(one.example)
    return splits


def _usable(examples: list[PromptExample], name: str) -> list[PromptExample]:
    """Leave out blank prompts, and join the rows that give one photo a caption each."""
    kept = [example for example in examples if example.row["src"].strip() or example.photos]
    if len(kept) < len(examples):
        print(f"{name}: left out {len(examples) - len(kept):,} examples with a blank prompt")

    joined = []
    captioned: dict[tuple[Path, ...], PromptExample] = {}
    for example in kept:
        is_caption = example.row["src"] == PHOTO_PROMPT and example.refs and "refs" not in example.row
        first = captioned.setdefault(tuple(example.photos), example) if is_caption else example
        if first is example:
            joined.append(example)
        else:
            first.refs += example.refs
    if len(joined) < len(kept):
        print(f"{name}: {len(kept):,} captions are the references of {len(joined):,} photos")
    return joined


def _text(example: PromptExample) -> str:
    return example.row["src"]


def _older_placement(init: Checkpoint | None) -> Placement | None:
    """Where a checkpoint that records no splits had its inputs, if its data is still where its run found it."""
    if init and not init.is_resumed and is_older(init.model) and init.model["settings"].get("data"):
        settings = init.model["settings"]
        with suppress(InputError), redirect_stdout(StringIO()):
            rows = read_file(settings["data"], None, (*settings["fields"], "photos="), None, "--data")
            found = {name: _usable(examples, name) for name, examples in _by_split(rows).items()}
            return placement_of(older_splits(found, attrgetter("id")), found, _text)
    return None


def _fingerprint(splits: PromptSplits, photo_ids: dict[Path, PhotoId]) -> str:
    """A hash of every row, with its photos' contents in place of their paths. Stored runs pin its exact form."""
    if not photo_ids:
        rows = {name: [example.row for example in examples] for name, examples in splits.items()}
        return f"{stable_hash(rows):016x}"
    named_rows: list[tuple[str, Example]] = []
    for name, examples in splits.items():
        for example in examples:
            contents = [photo_ids[photo].file for photo in example.photos] or _text(example)
            row = example.row | {"photos": [contents], "photo": contents}
            if isinstance(row.get("refs"), str):
                row["refs"] = [row["refs"]]
            named_rows.append((name, row))
    return f"{stable_hash(named_rows):016x}"


def load_prompts(
    data: str | None,
    photos: str | None = None,
    fields: tuple[str, ...] = (),
    eval_files: tuple[str, ...] = (),
    system: str | None = None,
    start: Checkpoint | None = None,
    toy: Callable[[], Splits] = dict,
    will_train: bool = True,
) -> PromptData:
    """Read what the flags of these names give, check every photo, and hold out the splits that the data lacks.

    `start` is the checkpoint that the run resumes or starts from. Without data or photos, `toy` makes the rows.
    """
    if start and start.is_resumed:
        fields = fields_as_begun(start, fields)
    if data:
        rows = read_file(data, photos, fields, system, "--data")
    elif photos:
        rows = read_photos(photos, system)
    else:
        print("No --data: using a small generated toy task")
        rows = []
        for name, toy_rows in toy().items():
            rows += [Found(make_example(row, system, f"example {row['id']}"), name) for row in toy_rows]
    if start and start.is_resumed:
        check_resumable(start, rows)
    found = _by_split(rows)
    for path in eval_files:
        name = Path(path).name.partition(".")[0]
        while name in found or name in SPLITS:
            name += "_file"
        found[name] = [one.example for one in read_file(path, photos, fields, system, "--eval-files")]
    found = {name: _usable(examples, name) for name, examples in found.items()}

    everything = [example for examples in found.values() for example in examples]
    photo_ids = identify_photos(dict.fromkeys(photo for example in everything for photo in example.photos))
    if photo_ids:
        name_photos(everything)
    has_text = any(_text(example) != PHOTO_PROMPT for example in everything)

    def input_of(example: PromptExample) -> object:
        if not example.photos:
            return _text(example)
        return Images([photo_ids[photo] for photo in example.photos], "" if has_text else image_name(example.row))

    # Data may give different prompts one id, as CoNaLa does to the snippets of a question. They then stay together.
    with_ids = [one.example for one in rows if one.has_own_id and one.split in (None, "train")]
    prompts = {(str(example.id), _text(example)) for example in with_ids}
    shares_ids = not photo_ids and len(prompts) > len(dict(prompts))
    splits, record = hold_out(
        found,
        input_of,
        start,
        attrgetter("id") if shares_ids else None,
        will_train=will_train,
        older_key=attrgetter("id"),
        older_placement=_older_placement(start),
    )
    print("Prompts: " + ", ".join(f"{len(examples):,} {name}" for name, examples in splits.items()))

    sees = photo_ids or (start and start.model["task"] == PHOTO_TASK)
    return PromptData(
        train=splits["train"],
        valid=splits["valid"],
        test=splits["test"],
        extra={name: examples for name, examples in splits.items() if name not in SPLITS},
        has_photos=bool(photo_ids),
        has_text=has_text,
        description={"task": PHOTO_TASK if sees else TEXT_TASK, **record},
        fingerprint=_fingerprint(splits, photo_ids),
    )
