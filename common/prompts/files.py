"""Reads files of prompts, caption files, folders of photos and Python values as examples."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from common.data.batches import Example
from common.data.caption_files import CaptionReader
from common.data.chats import PHOTO_PROMPT, add_context, as_input, input_and_reply, is_chat, is_photo_part, parts_of
from common.data.folders import find_files
from common.data.input_columns import INPUT_NAMES
from common.data.pair_files import example_of, read_pair_format, usual_pair_files
from common.data.photos import image_name, match, photos_in, split_of_photo, walk
from common.data.reader import Fields, Reader, columns_of, list_columns
from common.data.records import Record, plain_name
from common.errors import InputError
from common.prompts.columns import REFERENCE_NAMES, choose_columns, may_have_prompts
from common.prompts.examples import PromptExample, make_example, name_photos
from common.prompts.photo_values import Source, file_of, has_photo_name, sources_in


@dataclass
class Found:
    """An example as its file gives it."""

    example: PromptExample
    split: str | None = None  # that a column, a file or its photos' folder names
    record: Record | None = None
    has_own_id: bool = False


def _split_by_folders(found: list[Found], root: Path, root_counts: bool) -> list[Found]:
    """If the data holds nothing out, a photo's folder below `root` may name its split, as in test/1.jpg."""
    if all(one.split in (None, "train") for one in found):
        top = root.name if root_counts else ""
        for one in found:
            names = [photo.relative_to(root) for photo in one.example.photos if photo.is_relative_to(root)]
            splits = {split_of_photo(f"{top}/{name}") for name in names if not name.is_absolute()}
            one.split = next((split for split in ("test", "valid") if split in splits), one.split)
    return found


class _PromptReader(Reader):
    """Finds the files' records and columns. An entry NAME= in `fields` says that no column holds that field."""

    usual_columns: ClassVar = {
        "src": INPUT_NAMES,
        "refs": REFERENCE_NAMES,
        **dict.fromkeys(["photos", "system", "history", "id", "split"], ()),
    }
    input_field = "src"
    output_field = "refs"

    def __init__(self, fields: tuple[str, ...], path: Path, photos: str | None, for_training: bool) -> None:
        self.absent: Fields = {name: [] for name in self.usual_columns if f"{name}=" in fields}
        with_column = tuple(entry for entry in fields if entry.removesuffix("=") not in self.absent)
        super().__init__(with_column, need_output=False, keep_blanks=not for_training)
        self.usual_files = usual_pair_files(self)
        self.data_folder = path if path.is_dir() else path.parent
        self.photo_folder = Path(photos) if photos else self.data_folder
        self.for_training = for_training

    def photo_folders(self, file: Path) -> list[Path]:
        """Where the paths of photos in this file may start."""
        return [self.photo_folder, file.parent]

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        return read_pair_format(self, text, path)

    def match(self, records: list[Record], path: Path, required: list[str], strict: bool) -> Fields:
        given = self.absent | self.given_columns(records, path, required, strict)
        return choose_columns(records, path, given, self.photo_folders(path), self.for_training)

    def convert(self, records: list[Record]) -> list[Record]:
        for record in records:
            for column in record.columns.get("refs", []):
                if self.for_training and record.in_table and column.partition(".")[0] not in record.values:
                    raise InputError(f"{record.where}: it lacks {column!r}")
        return records


def _references(record: Record) -> list[str]:
    value = record.get(record.columns["refs"][0])
    if not is_chat(value):
        return record.texts("refs")
    return [as_input(value[-1:], record.where)["src"]]  # a completion, as TRL writes it


def _photo_sources(row: Example, in_columns: list[Source]) -> list[Source]:
    """An image part names its photo, or else takes the columns' next one."""
    sources: list[Source] = []
    waiting = list(in_columns)
    for message in row.get("src_messages", []):
        for part in filter(is_photo_part, parts_of(message)):
            source = sources_in(part)[:1] or waiting[:1]
            sources += source
            if source and source[0] in waiting:
                waiting.remove(source[0])
    return sources + waiting


def _from_record(reader: _PromptReader, record: Record, system: str | None) -> tuple[PromptExample, list[Source]]:
    """The record's example, and the photos that are still to be looked up for it."""

    def value_of(field: str) -> Any:
        columns = record.columns.get(field)
        return record.values.get(columns[0], record.get(columns[0])) if columns else None

    sides, refs = input_and_reply(record) if "src" in record.columns else ({"src": ""}, [])
    if "refs" in record.columns and (not refs or "refs" in reader.given or record.columns["refs"] == ["refs"]):
        refs = _references(record)
    if "refs" in reader.given:
        sides["refs"] = refs
    elif record.values.get("label") is False or record.values.get("kto_tag") is False:
        refs = []  # data for KTO marks an unwanted reply like this
    if record.values.get("objects") and ("<ref-object>" in sides["src"] or "<bbox>" in sides["src"]):
        raise InputError(f'{record.where}: the column "objects" is not filled in. Write its values into the prompt')

    in_columns = [source for column in record.columns.get("photos", []) for source in sources_in(record.get(column))]
    sources = _photo_sources(sides, in_columns)
    if sources and "src_messages" not in sides and not sides["src"].strip():
        sides["src"] = PHOTO_PROMPT

    row = add_context(example_of(reader, record, sides), value_of("system"), value_of("history"), record.where)
    example = make_example(row, system, record.where)
    example.refs = list(filter(str.strip, refs))
    return example, sources


def _from_records(reader: _PromptReader, records: list[Record], photos: str | None, system: str | None) -> list[Found]:
    found = []
    unmatched: list[tuple[Found, int, Source]] = []  # photos that are not at their path, each with its position
    for record in records:
        example, sources = _from_record(reader, record, system)
        one = Found(example, record.split, record, "id" in reader.other_columns)
        found.append(one)
        for position, source in enumerate(sources):
            file = file_of(source, reader.photo_folders(reader.data_folder / record.file), record.where)
            example.photos.append(file)
            if not file:
                unmatched.append((one, position, source))

    # Below --photos, a photo is also found by its id, or with fewer or more of its folders.
    index = photos_in(Path(photos)) if photos and unmatched else {}
    files = match([{"id": name} for _, _, name in unmatched], index)
    for (one, position, name), file in zip(unmatched, files, strict=True):
        if not file:
            raise InputError(
                f"{one.example.chat.name}: found no photo {name!r:.80} in {reader.photo_folder}. Paths start at "
                "--photos, or else at the data's folder. If the model is to get no photos, give --fields photos="
            )
        one.example.photos[position] = file
    return found


def _photo_example(row: Example, photo: Path, system: str | None) -> PromptExample:
    example = make_example(row, system, str(photo))
    example.photos = [photo]
    example.refs = row.get("refs", [])
    return example


def read_photos(path: str, system: str | None) -> list[Found]:
    """A folder of photos, or one photo."""
    photos = photos_in(Path(path))
    found = [Found(_photo_example({"id": name, "src": PHOTO_PROMPT}, photos[name], system)) for name in photos]
    return _split_by_folders(found, Path(path), root_counts=True)


def _from_captions(records: list[Record], photos: str, system: str | None, need_captions: bool) -> list[Found]:
    index = photos_in(Path(photos))
    found = []
    for record, photo in zip(records, match([record.values for record in records], index), strict=True):
        refs = list(filter(str.strip, record.values["refs"]))
        if need_captions and not refs:
            continue
        if not photo:
            raise InputError(f"--photos {photos}: found no photo, or several, for {image_name(record.values)}")
        example = _photo_example(record.values | {"src": PHOTO_PROMPT, "refs": refs}, photo, system)
        found.append(Found(example, record.split, record))
    if len(found) < len(records):
        print(f"Left out {len(records) - len(found):,} photos without a caption")
    return found


def _is_caption_file(path: str, fields: tuple[str, ...], flag: str) -> bool:
    """Whether the data that comes with --photos has no prompts."""
    given = dict(entry.partition("=")[::2] for entry in fields)
    if "photos" in given or "src" in given:
        return "photos" not in given and not given["src"]
    reader = CaptionReader(tuple(entry for entry in fields if entry.partition("=")[0] in CaptionReader.usual_columns))
    first_split, *_ = find_files(Path(path), reader.usual_files, flag).values()
    records = reader.raw_records(first_split[0])
    if not records:
        return True
    named_columns = {plain_name(entry.partition("=")[2]) for entry in fields}
    columns = [column for column in columns_of(records, first_split[0]) if plain_name(column) not in named_columns]
    return not may_have_prompts(records, columns)


def read_file(path: str, photos: str | None, fields: tuple[str, ...], system: str | None, flag: str) -> list[Found]:
    """The examples of the file or folder that `flag` names. Only --data may hold several splits."""

    def records_of(reader: Reader) -> list[list[Record]]:
        return list(reader.read_records(path).values()) if flag == "--data" else [reader.read_one_split(path, flag)]

    for_training = flag != "--predict"
    if photos and _is_caption_file(path, fields, flag):
        caption_fields = tuple(entry for entry in fields if entry != "src=")
        splits = records_of(CaptionReader(caption_fields, need_output=for_training))
        found = [one for records in splits for one in _from_captions(records, photos, system, for_training)]
        return _split_by_folders(found, Path(photos), root_counts=True)

    reader = _PromptReader(fields, Path(path), photos, for_training)
    records = [record for split in records_of(reader) for record in split]
    found = _from_records(reader, records, photos, system)
    if photos and not any(one.example.photos for one in found):
        raise InputError(
            f"--photos {photos}: cannot tell which column of {path} names the photos. "
            f"Say which with --fields photos=COLUMN. {list_columns(records, Path(path))}"
        )
    return _split_by_folders(found, reader.photo_folder, root_counts=bool(photos))


def read_inputs(
    path: str, fields: tuple[str, ...], system: str | None, photos: str | None = None
) -> list[PromptExample]:
    """For --predict: a file of prompts, a photo, or a folder of photos. Blank rows are kept."""
    files = walk(Path(path)) if os.path.isdir(path) else [Path(path)]
    if os.path.exists(path) and any(has_photo_name(file.name) for file in files):
        found = read_photos(path, system)
    else:
        found = read_file(path, photos, fields, system, "--predict")
    examples = [one.example for one in found]
    if any(example.photos for example in examples):
        name_photos(examples)
    return examples


def as_examples(inputs: list[Any], system: str | None, sees: bool) -> list[PromptExample]:
    """For `generate`: texts and chats. If the model `sees`: chats, photos, and pairs of a photo and its prompt."""
    examples = []
    for n, value in enumerate(inputs):
        where = f"inputs[{n}]"
        photos = []
        if sees and not isinstance(value, list):
            photo, value = value if isinstance(value, tuple) else (value, PHOTO_PROMPT)
            photos = [photo]
        example = make_example({"id": where} | as_input(value, where), system, where)
        for source in photos + _photos_in_parts(example):
            is_opened = not isinstance(source, Source)
            example.photos.append(source if is_opened else file_of(source, [Path()], where) or source)
        examples.append(example)
    return examples


def _photos_in_parts(example: PromptExample) -> list[Any]:
    """From Python, an image part may also hold a Path or a PIL image."""
    photos = []
    for message in example.chat.messages:
        for part in filter(is_photo_part, parts_of(message)):
            sources = sources_in(part)
            photo = sources[0] if sources else part.get("image") or part.get("path")
            if photo:
                photos.append(photo)
    return photos
