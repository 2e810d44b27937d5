"""Prompts with photos, for a vision-language model. An example also has `photos`, a list of paths, and its `photo`."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from common.cli import fill_in
from common.data import batches
from common.data.batches import Columns, Example, stable_hash
from common.data.caption_files import CaptionReader
from common.data.photos import PHOTO_SUFFIXES, cache_folder, image_name, match, open_photo, photo_page, photos_in
from common.data.records import parse_cell
from common.data.splits import Splits, hold_out
from common.data.subwords import Subwords, choose_subwords
from common.errors import InputError
from common.files import json_lines, write_bytes
from common.metrics.cider import TextCiderD
from common.models.vision import VisionLanguage
from common.padding import pad_groups, send
from common.pairs.files import PairReader, as_input
from common.report import Evaluation, Stages
from common.task import Task

TASK_NAME = "photos to text"
_INSTRUCTION = "Describe this photo in one short sentence."  # for a photo that comes without a prompt
_COLUMNS = ("images", "image", "photos", "photo", "image_path", "file_name")
_ON_PAGE = 200  # photos in a run's captions.html


def _file_of(value: Any, folder: Path) -> Path | None:
    """The file that a cell or a message's part names. A photo that Parquet holds as bytes is written to the cache."""
    if not isinstance(value, dict):
        return folder / value if value and isinstance(value, str) else None
    if isinstance(value.get("bytes"), bytes):
        file = cache_folder("photos") / f"{hashlib.sha256(value['bytes']).hexdigest()}.jpg"
        if not file.exists():
            write_bytes(file, value["bytes"])
        return file
    return _file_of(value.get("image") or value.get("path") or value.get("url") or value.get("image_url"), folder)


def _with_photos(example: Example, photos: list[Any]) -> Example:
    return example | {"photos": photos, "photo": photos[0] if photos else None}


def _parts(example: Example) -> list[Any]:
    contents = [message["content"] for message in example.get("src_messages", [])]
    return [part for content in contents if isinstance(content, list) for part in content]


def find_photos(example: Example, data: str) -> Example:
    """Those that its chat's parts name, or else a column. Their paths start at the folder that holds the `data`."""
    folder = Path(data) if os.path.isdir(data) else Path(data).parent
    cells: list[Any] = [_parts(example)]
    for column in _COLUMNS:
        cell = example.get(column)
        cells.append(parse_cell(cell) if isinstance(cell, str) else cell)
    for cell in cells:
        files = [_file_of(value, folder) for value in (cell if isinstance(cell, list) else [cell])]
        if any(files):
            break
    return _with_photos(example, list(filter(None, files)))


def prompts_with_photos(rows: Splits, data: str) -> Splits:
    """Empty if the rows are only text: no chat has an image part, and no file is named like a photo."""
    found = {name: [find_photos(row, data) for row in rows[name]] for name in rows}
    for example in chain(*found.values()):
        has_part = any("image" in str(part.get("type")) for part in _parts(example))
        if has_part or str(example["photo"]).lower().endswith(PHOTO_SUFFIXES):
            return found
    return {}


def _bare_photos(path: str) -> list[Example]:
    photos = photos_in(Path(path))
    return [_with_photos({"id": name, "src": _INSTRUCTION}, [photos[name]]) for name in photos]


def captioned_photos(args: Any) -> Splits:
    """The folder --photos, with the captions of --data if there is one."""
    if not args.data:
        return {"train": _bare_photos(args.photos)}
    index = photos_in(Path(args.photos))
    splits: Splits = {}
    for name, examples in CaptionReader(args.fields).read_splits(args.data).items():
        splits[name] = []
        for example, file in zip(examples, match(examples, index), strict=True):
            refs = list(filter(str.strip, example["refs"]))
            if refs and not file:
                raise InputError(f"--photos {args.photos}: found no photo, or several, for {image_name(example)}")
            if refs:
                splits[name].append(_with_photos(example | {"src": _INSTRUCTION, "refs": refs}, [file]))
        if len(splits[name]) < len(examples):
            print(f"{name}: left out {len(examples) - len(splits[name]):,} photos without a caption")
    return splits


def _content(photo: Path) -> str:
    """A hash of the file, which must open."""
    open_photo(photo)
    return hashlib.sha256(photo.read_bytes()).hexdigest()


@dataclass
class Batch(batches.Batch):
    """Its `inputs` are what the model's processor makes of each example."""

    subwords: Subwords

    def texts(self, tokens: Tensor) -> list[str]:
        return [text.strip() for text in self.subwords.decode(tokens)]

    def model_ids(self, tokens: Tensor) -> list[list[int]]:
        return self.subwords.model_ids(tokens)

    def input_text(self, example: Example) -> Any:
        return example["photo"] or example["src"]


class Split(batches.Split):
    def __init__(self, task: "PhotosToText", name: str, examples: list[Example]) -> None:
        self.task = task
        self.examples = examples
        refs = [example["refs"] if task.has_refs else [""] for example in examples]
        self.refs = task.subwords.target_ids(refs, task.args.max_length, f"{name} references")

    def _processed(self, example: Example) -> Any:
        args = self.task.args
        subwords = self.task.subwords
        processed = subwords.process(example, list(map(open_photo, example["photos"])))
        length = processed["input_ids"].shape[1]
        limit = min(args.max_source_length, subwords.positions - args.max_length)
        if length > limit:
            raise InputError(f"example {example['id']}: with its photos it has {length:,} tokens, of at most {limit:,}")
        return processed

    def batch(self, index: list[int]) -> Batch:
        examples = [self.examples[i] for i in index]
        inputs = list(map(self._processed, examples))
        targets = pad_groups([self.refs[i] for i in index])
        return Batch(examples, inputs, send(targets, self.task.device), self.task.subwords)


class PhotosToText(Task):
    has_refs = False

    def build(self, generator_class: Any) -> Any:
        self.subwords = Subwords(self.description["pretrained"])
        fill_in(self.args, max_source_length=self.subwords.positions, max_length=64, fields=())
        return (generator_class or VisionLanguage)(self.subwords, self.init, self.args.bf16)

    def score(self, split: Split, each: Columns, tokens: list[list[int]], fit: dict[str, float]) -> Evaluation:
        """With references, the COCO scorer's CIDEr-D times 100, whose document frequencies are the split's own."""
        if self.has_refs:
            cider_d = TextCiderD([example["refs"] for example in split.examples])
            each["cider_d"] = [100 * score for score in cider_d(each["text"], split.examples)]
        each["photo"] = [example["photo"] for example in split.examples]
        return self.evaluation(split, each, {})

    def shown(self, example: Example) -> tuple[str, str]:
        reference = example["refs"][0] if self.has_refs else ""
        return example["src"], reference

    def closing_files(self, stages: Stages) -> dict[str, str]:
        return _page(stages["after_rl"]["test"].predictions[:_ON_PAGE])

    def _texts(self, examples: list[Example]) -> list[str]:
        return self.write(Split(self, "new", examples), self.args.eval_beam_size)["text"]

    def texts_for(self, inputs: list[Any]) -> list[str]:
        """Each input is a photo (a path or a PIL image), a pair of a photo and its prompt, or a chat."""
        examples = []
        for n, value in enumerate(inputs):
            name = f"inputs[{n}]"
            if isinstance(value, list):
                example = find_photos(as_input(value, name), ".")
            else:
                photo, prompt = value if isinstance(value, tuple) else (value, _INSTRUCTION)
                example = _with_photos(as_input(prompt, name), [photo])
            examples.append(example | {"id": name})
        return self._texts(examples)

    def predicted_files(self) -> dict[str, str]:
        """--predict names a photo, a folder of photos, or a file of prompts."""
        path = self.args.predict
        if os.path.isdir(path) or path.lower().endswith(PHOTO_SUFFIXES):
            examples = _bare_photos(path)
        else:
            prompts = PairReader(self.args.fields, need_output=False).read_examples(path)
            examples = [find_photos(example, path) for example in prompts]

        rows = []
        for example, text in zip(examples, self._texts(examples), strict=True):
            rows.append({"id": example["id"], "text": text, "photo": example["photo"]})
        return {"predictions.jsonl": json_lines(rows)} | _page(rows)


TASK = PhotosToText


def _page(predictions: list[Example]) -> dict[str, str]:
    rows = [row for row in predictions if row["photo"]]
    return {"captions.html": photo_page([row["photo"] for row in rows], rows)}


def load_photos(run: Any, found: Splits) -> PhotosToText:
    """Check the photos of the splits that were `found`, hold some out, and build the generator."""
    subwords = choose_subwords(run, "src", sees=True)
    if not subwords or not subwords.processor:
        raise InputError("the data has photos, and the model of --init was trained without. Name one with --model")
    rows = list(chain(*found.values()))
    files = list({file: None for row in rows for file in row["photos"]})
    with ThreadPoolExecutor() as threads:
        contents = dict(zip(files, threads.map(_content, files), strict=True))

    # All prompts about one photo stay in one split.
    def input_of(example: Example) -> object:
        return [contents[file] for file in example["photos"]] or example["src"]

    splits, record = hold_out(found, input_of, run)
    description = {"task": TASK_NAME, "pretrained": subwords.description, **record}
    task = PhotosToText(run.args, description, run.init, run.device, None)
    for row in rows:
        if isinstance(row.get("refs"), str):
            row["refs"] = [row["refs"]]
    task.has_refs = all(row.get("refs") for row in rows)
    task.add_data(run, splits, partial(Split, task))

    read = []
    for name, examples in splits.items():
        read += [(name, _with_photos(example, [input_of(example)])) for example in examples]
    task.fingerprint = f"{stable_hash(read):016x}"
    return task
