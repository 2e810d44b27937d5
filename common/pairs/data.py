"""Loads text pairs: leaves out blank rows, holds out inputs, joins rows with equal inputs, and builds vocabularies."""

from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from common.checkpoint import Checkpoint
from common.data.batches import Example, gc_paused, stable_hash
from common.data.chats import CONTEXT_COLUMNS
from common.data.preview import print_first_input
from common.data.records import MOST_REFERENCES, check_outputs
from common.data.splits import SPLITS, Placement, Splits, hold_out, older_splits, placement_of
from common.data.subwords import Subwords
from common.data.text import RULES, default_min_count, frequent_words, is_tokenized, split_words
from common.errors import InputError, NoOutputs
from common.migration import is_older, refuse_resume
from common.pairs.files import PairReader
from common.pairs.splits import Side, Split
from common.pairs.toy import toy_pairs
from common.progress import progress


@dataclass
class PairData:
    train: Split
    held_out: dict[str, Split]  # "valid", "test", and one for each of the extra files to evaluate on
    source: Side
    target: Side
    has_refs: bool
    min_count: int  # how often a word must occur in training to be in a new vocabulary
    file_rows: dict[str, list[tuple[object, int | None]]]  # see `_file_rows`
    description: dict[str, Any]  # what a checkpoint records of the data
    fingerprint: str  # a hash of all that training reads

    @property
    def valid(self) -> Split:
        return self.held_out["valid"]

    @property
    def test(self) -> Split:
        return self.held_out["test"]


def _read(path: str | None, fields: tuple[str, ...], may_lack_refs: bool) -> tuple[Splits, PairReader]:
    """The rows of each split that the data has, and the reader that found them."""
    reader = PairReader(fields)
    if not path:
        print("No --data: using a small generated toy task")
        reader.other_columns.add("id")
        return toy_pairs(), reader
    try:
        return reader.read_splits(path), reader
    except NoOutputs as error:
        if not may_lack_refs:
            raise InputError(f"{error}\nTo train without references, give --reward-fn") from error
    print("--data has no references, so there is no supervised phase, and only --reward-fn scores the outputs")
    reader = PairReader(fields, need_output=False)
    return reader.read_splits(path), reader


def check_context_columns(rows: list[Example], reader: PairReader, subwords: Subwords | None) -> None:
    """Only a chat template reads `system` and `history`. For other models, --fields must say what the input is."""
    for column in CONTEXT_COLUMNS:
        if column not in reader.other_columns or not any(row.get(column) for row in rows):
            continue
        if subwords and subwords.template:
            refuse_resume(subwords.older_run, f'dropped the column "{column}"')
        elif "src" not in reader.given:
            raise InputError(
                f'the column "{column}" would not reach this model, which has no chat template. Say which column is '
                "the input with --fields src=COLUMN, or join several: --fields src=A src=B"
            )


def _without_blanks(rows: Splits, has_refs: bool) -> Splits:
    splits: Splits = {}
    for name, examples in rows.items():
        kept = splits[name] = []
        for example in examples:
            if has_refs:
                check_outputs(example["refs"], f"{name}, example {example['id']}")
                refs = list(filter(str.strip, example["refs"]))
                example = example | {"refs": refs}
            if example["src"].strip() and (not has_refs or refs):
                kept.append(example)
        if len(kept) < len(examples):
            print(f"{name}: left out {len(examples) - len(kept):,} examples with a blank input or no reference")
    return splits


def _older_placement(start: Checkpoint | None, fields: tuple[str, ...]) -> Placement | None:
    """Older checkpoints do not record their splits. If their run's data is still there, split it as that run did."""
    if not start or start.is_resumed or not is_older(start.model) or not start.model["settings"].get("data"):
        return None
    settings = start.model["settings"]
    for columns in (settings["fields"], fields):  # columns that the run had guessed may now have to be named
        reader = PairReader(columns, need_output=bool(start.model["target"]["words"]))
        with suppress(InputError), redirect_stdout(StringIO()):
            rows = reader.read_splits(settings["data"])
            found = _without_blanks(rows, reader.need_output)
            return placement_of(older_splits(found), found, itemgetter("src"))
    return None


def _has_shared_ids(examples: list[Example]) -> bool:
    """Whether different inputs have the same id, as the snippets for one question have in CoNaLa."""
    pairs = {(str(example["id"]), example["src"]) for example in examples}
    return len(pairs) > len(dict(pairs))


def _join_equal_inputs(rows: list[Example], name: str, reader: PairReader) -> list[Example]:
    """Rows that differ only in their references become one example, as far as the limit on references allows."""
    examples = []
    latest: dict[str, Example] = {}
    for row in rows:
        identity = reader.identity(row)
        same = latest.get(identity)
        if same and len(same["refs"] + row["refs"]) <= MOST_REFERENCES:
            same["refs"] += row["refs"]
        else:
            latest[identity] = row
            examples.append(row)
    if len(examples) < len(rows):
        print(f"{name}: {len(rows):,} rows are {len(examples):,} examples, as equal inputs share their references")
    return examples


def _file_rows(rows: list[Example], split: Split, reader: PairReader) -> list[tuple[object, int | None]]:
    """For each row of the user's file: its id, and its example's number in the split, or None if it was left out."""
    numbers = {reader.identity(example): n for n, example in enumerate(split.examples)}
    return [(row["id"], numbers.get(reader.identity(row))) for row in rows]


def _describe_side(
    name: str, saved: dict[str, Any], texts: list[str], max_length: int, tokenized: str, min_count: int
) -> dict[str, Any]:
    """A checkpoint's entry for a `Side`. The vocabulary is the `saved` one, or else is counted on the `texts`."""
    side = {"words": [], "tokenized": False, "rules": RULES} | saved | {"max_length": max_length}
    if texts and not side["words"]:
        at_spaces = is_tokenized(texts, tokenized, name)
        sentences = (split_words(text, at_spaces, RULES) for text in progress(texts, "Counting words"))
        side.update(words=frequent_words(sentences, min_count), tokenized=at_spaces, rules=RULES)
    return side


@gc_paused()
def load_pairs(
    path: str | None,
    subwords: Subwords | None,
    *,
    eval_files: tuple[str, ...],
    fields: tuple[str, ...],
    tokenized: str,
    min_count: int | None,
    max_source_length: int,
    max_length: int | None,
    eval_limit: int | None,
    device: torch.device,
    start: Checkpoint | None = None,
    will_train: bool = True,
    has_own_reward: bool = False,
) -> PairData:
    """Read the pairs at `path`, or without one generate the toy task, and print what was found.

    `subwords` are those of a pretrained generator, for which `max_length` may be None: it then fits the references.
    The checkpoint `start` brings the vocabularies and the split. With `has_own_reward`, the data may lack references,
    and all its columns count in the fingerprint.
    """
    rows, reader = _read(path, fields, has_own_reward)
    has_refs = reader.need_output
    readers = dict.fromkeys(SPLITS, reader)
    for file in eval_files:
        name = Path(file).name.partition(".")[0]
        while name in readers:
            name += "_file"
        readers[name] = PairReader(fields, has_refs)
        rows[name] = readers[name].read_examples(file, "--eval-files")
    for name in rows:
        check_context_columns(rows[name], readers[name], subwords)

    # Split the data. Examples with the same id go to the same split.
    found = _without_blanks(rows, has_refs)
    by_id = "id" in reader.other_columns and _has_shared_ids(found.get("train", []))
    group_of = itemgetter("id") if by_id else None
    older = _older_placement(start, fields)
    splits, record = hold_out(found, itemgetter("src"), start, group_of, will_train=will_train, older_placement=older)
    resumes_older_run = start and start.is_resumed and is_older(start.model)  # such a run began without joining rows
    if has_refs and not resumes_older_run:
        splits = {name: _join_equal_inputs(splits[name], name, readers[name]) for name in splits}
    print("Examples: " + ", ".join(f"{name} {len(examples):,}" for name, examples in splits.items()))

    # Build the vocabularies. A pretrained generator has its own, but the critic and the retrievers need these too.
    sources = [example["src"] for example in splits["train"]]
    targets = list(chain.from_iterable(example["refs"] for example in splits["train"])) if has_refs else []
    if not (targets or start or subwords):
        raise InputError("--data has no training references, so the model must come from --model or --init")
    min_count = min_count or default_min_count(len(sources), most=2)
    if not max_length:
        assert subwords
        max_length = subwords.output_limit(targets)
    saved = start.model if start else {}
    description = {"task": "text to text", **record}
    description["source"] = _describe_side(
        "inputs", saved.get("source", {}), sources, max_source_length, tokenized, min_count
    )
    description["target"] = _describe_side(
        "references", saved.get("target", {}), targets, max_length, tokenized, min_count
    )
    if subwords:
        description["pretrained"] = subwords.description
    source = Side(description["source"], max_source_length)
    target = Side(description["target"], max_length)

    # Turn the texts into ids.
    train = Split("train", splits["train"], source, target, subwords, device, has_refs)
    held_out = {}
    file_rows = {}
    for name, examples in splits.items():
        if name != "train":
            held_out[name] = Split(name, examples[:eval_limit], source, target, subwords, device, has_refs)
        if name != "train" and name in rows:
            file_rows[name] = _file_rows(rows[name][:eval_limit], held_out[name], readers[name])
    shown = train or held_out["test"]
    print_first_input(shown.first_input(), None, shown.examples[0]["refs"][0] if has_refs else None)

    read: object = splits
    if not has_own_reward:
        read = [(name, example["src"], example["refs"]) for name in splits for example in splits[name]]
    fingerprint = f"{stable_hash(read):016x}"
    return PairData(train, held_out, source, target, has_refs, min_count, file_rows, description, fingerprint)
