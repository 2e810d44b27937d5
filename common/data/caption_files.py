"""Reads the formats of caption files. An example is a dict with the image's `id` and its captions, `refs`."""

import re
from pathlib import Path
from typing import ClassVar

from common.data.reader import Reader
from common.data.records import Record, Row, as_records, check_outputs, is_array_of_objects, is_json
from common.data.splits import split_named
from common.errors import InputError
from common.files import numbered_lines, read_text

_FLICKR_LINE = re.compile(r"([^\t]+)#\d+(?:\t(.*)|$)")
_FLAGS = ("is_rejected", "is_precanned")  # VizWiz: spam, and the stock sentence for an unusable photo


class CaptionReader(Reader):
    usual_columns: ClassVar = {
        "id": (
            "image", "image_name", "file_name", "filename", "file", "photo", "image_id", "id",
            "image_path|img|img_id|img_path|path|video_id",
        ),
        "refs": (
            "refs", "caption", "text", "description", "captions", r"sentences[._]raw",
            "sentences?|references?|ref|raw", "comment",
        ),
        "file_name": (),
        "split": ("split",),
    }  # fmt: skip
    usual_files = r"^(captions|dataset_|flickr8k\.token).*\.(jsonl?|csv|tsv|txt|token)(\.gz)?$|\.(csv|jsonl)(\.gz)?$"
    input_field = "id"
    output_field = "refs"

    def choose(self, name: str, columns: list[str]) -> list[str]:
        # Beside `refs`, `id` is the image's. Elsewhere it often numbers the captions, so a file name is better.
        if name == "id" and "id" in columns and "refs" in columns:
            return ["id"]
        return super().choose(name, columns)

    def unpack(self, document: Row, path: Path) -> list[Record] | None:
        images = document.get("images", [])
        if "refs" in document or not is_array_of_objects(images):
            return None
        if "annotations" not in document and any("imgid" in image or "cocoid" in image for image in images):
            return as_records(map(_karpathy_row, images), path, "image")

        # COCO. A flagged caption gets a row of its own, to be counted like one of any other format.
        rows = [image | {"refs": []} for image in images]
        by_id = {row["id"]: row for row in rows}
        for note in document.get("annotations", []):
            name = note["image_id"]
            if name not in by_id:
                raise InputError(f'{path}: a caption is for image {name!r}, which "images" does not list')
            row = by_id[name]
            if any(map(note.get, _FLAGS)):
                rows.append(note | row | {"refs": [note["caption"]]})
            else:
                row["refs"].append(note["caption"])
        return as_records(rows, path, "image")

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        first_line = text.lstrip().partition("\n")[0]
        if is_json(text, path) or not _FLICKR_LINE.match(first_line):
            return None
        images: dict[str, Record] = {}
        for number, line in numbered_lines(text):
            where = f"{path}, line {number}"
            match = _FLICKR_LINE.match(line)
            if not match:
                raise InputError(f"{where}: expected a file name, #, a number, a tab and a caption")
            name, caption = match.groups("")
            image = images.setdefault(name, Record({"id": name, "refs": []}, where, number))
            image.values["refs"].append(caption)
        return _in_flickr_lists(images, path.parent)

    def convert(self, records: list[Record]) -> list[Record]:
        """Gather each image's captions in its first record."""
        images: dict[tuple[str, str | None], Record] = {}
        first_marks: dict[str, object] = {}
        flagged = 0
        for record in records:
            refs = record.texts("refs")
            if any(map(record.is_marked, _FLAGS)):
                flagged += len(refs)
                refs = []
            example = _without_captions(record)

            # In an image folder, names start at the metadata file, and a photo's top folder may be its split.
            if record.file.stem == "metadata" and record.columns["id"] == ["file_name"]:
                example["id"] = (record.file.parent / str(example["id"])).as_posix()
                record.split = record.split or split_named(example["id"].partition("/")[0])
            name = str(example["id"])

            split = split_named(record.split)
            first_mark = first_marks.setdefault(name, record.split)
            if split_named(first_mark) != split and "refs" not in record.values:
                raise InputError(f"{record.where}: {name} is in two splits, {first_mark!r} and {record.split!r}")
            record.values = example
            image = images.setdefault((name, split), record).values
            file_name = image.get("file_name")
            if example.get("file_name", file_name) != file_name:
                raise InputError(f"{record.where}: the id {name} occurs twice, for two files. Give each its own")
            image["refs"] += refs
            check_outputs(image["refs"], f"{record.where}, image {name}")
        if flagged:
            print(f"Left out {flagged:,} captions marked {' or '.join(_FLAGS)}")
        return list(images.values())


def _karpathy_row(image: Row) -> Row:
    refs = []
    for sentence in image["sentences"]:
        refs.append(sentence["raw"] if "raw" in sentence else " ".join(sentence["tokens"]))
    name = image["cocoid"] if "cocoid" in image else image["imgid"]
    return {"id": name, "refs": refs, "file_name": image["filename"], "split": image["split"]}


def _in_flickr_lists(images: dict[str, Record], folder: Path) -> list[Record]:
    """The images that Flickr8k's lists put in a split, or all if there are no lists."""
    lists = sorted(folder.glob("Flickr_8k.*Images.txt*"))
    if not lists:
        return list(images.values())
    listed = []
    for file in lists:
        split = file.name.split(".")[1].removesuffix("Images")
        lines = numbered_lines(read_text(file))
        if not lines:
            raise InputError(f"{file}: it lists no images")
        for number, name in lines:
            where = f"{file}, line {number}"
            if name not in images:
                raise InputError(f"{where}: {name} has no captions")
            listed.append(Record(images[name].values | {"split": split}, where, number))
    unlisted = images.keys() - {record.values["id"] for record in listed}
    if unlisted:
        print(f"Left out {len(unlisted)} images that are in no split list")
    return listed


def _without_captions(record: Record) -> Row:
    """The record as an example with its `id`, an empty `refs`, and its other columns."""
    id_column = record.columns["id"][0]
    name = record.get(id_column)
    if isinstance(name, dict):  # an image column of Hugging Face
        name = name.get("path")
    if type(name) not in (str, int) or name == "":
        raise InputError(f'{record.where}: needs an "id" that is a string or an integer, and "{id_column}" is not')

    example = dict(record.values)
    if "refs" not in example:
        for column in (id_column, *record.columns.get("refs", [])):
            example.pop(column, None)
    example |= {"id": name, "refs": []}
    if "file_name" in record.columns:
        example["file_name"] = record.text("file_name")
    return example
