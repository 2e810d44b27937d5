"""From files to the splits of a text-to-text run: blanks are left out, inputs held out, and equal rows joined."""

from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

from common.data.holdout import Description, Placement, hold_out, placement_of
from common.data.splits import Example, Splits
from common.errors import InputError, NoOutputs
from common.files import MOST_REFERENCES, check_outputs
from common.migration import is_older, older_splits
from common.pairs.files import PairReader, PromptReader


@dataclass
class Examples:
    splits: Splits  # train, valid, test, and each of the --eval-files under its own name
    rows: Splits  # the splits that the user gave, with every row of their files
    record: Description  # what a checkpoint keeps of the splits


def _without_blanks(examples: list[Example], name: str, has_refs: bool) -> list[Example]:
    kept = []
    blank_refs = 0
    for example in examples:
        if has_refs:
            check_outputs(example["refs"], f"{name}, example {example['id']}")
            refs = [ref for ref in example["refs"] if ref.strip()]
            blank_refs += len(example["refs"]) - len(refs)
            example = example | {"refs": refs}
        if example["src"].strip() and (not has_refs or refs):
            kept.append(example)

    blank = len(examples) - len(kept)
    if has_refs and (blank_refs or blank):
        print(f"{name}: left out {blank_refs:,} blank references, and {blank:,} pairs with a blank side")
    elif blank:
        print(f"{name}: left out {blank:,} blank inputs")
    if not kept:
        needed = "both an input and a reference" if has_refs else "an input"
        raise InputError(f"{name}: no example has {needed}. Add some")
    return kept


def _joined(rows: list[Example], name: str, reader: PairReader) -> list[Example]:
    """Rows that differ only in their references, as one example. Past the limit of references, another begins."""
    examples = []
    latest: dict[str, Example] = {}
    for row in rows:
        identity = reader.identity(row)
        example = latest.get(identity)
        if example and len(example["refs"]) + len(row["refs"]) <= MOST_REFERENCES:
            example["refs"] += row["refs"]
        else:
            latest[identity] = row | {"refs": list(row["refs"])}
            examples.append(latest[identity])
    if len(examples) < len(rows):
        print(f"{name}: {len(rows):,} rows are {len(examples):,} examples, as equal inputs share their references")
    return examples


def _input(example: Example) -> str:
    return example["src"]


def _id(example: Example) -> str:
    return str(example["id"])


def _ids_are_groups(examples: list[Example], reader: PairReader) -> bool:
    """Whether the data gives different inputs one id, as CoNaLa does to a question's snippets."""
    pairs = {(_id(example), _input(example)) for example in examples}
    return "id" in reader.other_columns and len(pairs) > len(set(map(_id, examples)))


def _older_placement(init: Description | None) -> Placement | None:
    """How an older checkpoint's run split its data, by row number, if that data is still where the run found it."""
    if not init or not is_older(init) or not init.get("settings", {}).get("data"):
        return None
    settings = init["settings"]
    has_refs = bool(init["target"]["words"])
    reader = (PairReader if has_refs else PromptReader)(tuple(settings["fields"]))
    with suppress(InputError), redirect_stdout(StringIO()):
        rows = reader.read_splits(Path(settings["data"]))
        found = {name: _without_blanks(rows[name], name, has_refs) for name in rows}
        return placement_of(older_splits(found, "id"), found, _input)
    return None


def read_data(path: Path, fields: tuple[str, ...], needs_refs: bool) -> tuple[Splits, PairReader]:
    """The splits that --data has, and the reader that found them. It reads prompts if there are no references."""
    reader = PairReader(fields)
    try:
        return reader.read_splits(path), reader
    except NoOutputs as error:
        if needs_refs:
            raise InputError(f"{error}\nTo train without references, give --reward-fn") from error
    print("--data has no references, so there is no supervised phase, and only --reward-fn scores the outputs")
    reader = PromptReader(fields)
    return reader.read_splits(path), reader


def split_examples(
    rows: Splits,
    reader: PairReader,
    init: Description | None,
    resumed: Description | None,
    eval_files: tuple[str, ...] = (),
) -> Examples:
    """`rows` are what `reader` found in --data. `init` and `resumed` describe --init and a stopped run."""
    found = {name: _without_blanks(rows[name], f"--data ({name})", reader.reads_refs) for name in rows}
    group_of = _id if _ids_are_groups(found.get("train", []), reader) else None

    rows = dict(rows)
    readers = {}
    for path in map(Path, eval_files):
        name = path.name.partition(".")[0]
        while name in ("train", "valid", "test", *found):
            name += "_file"
        readers[name] = type(reader)(reader.fields)
        rows[name] = readers[name].read_examples(path)
        found[name] = _without_blanks(rows[name], f"--eval-files {path}", reader.reads_refs)

    splits, record = hold_out(found, _input, init, resumed, group_of, older_placement=_older_placement(init))
    if reader.reads_refs and not is_older(resumed):
        splits = {name: _joined(splits[name], name, readers.get(name, reader)) for name in splits}
    return Examples(splits, rows, record)
