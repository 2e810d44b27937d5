"""Readers of caption files. Each gives examples, dicts with `id` and `refs`, under the name of their split."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from common.data.splits import SPLIT_NAMES, Example, Splits, by_split_field
from common.errors import InputError
from common.files import check_outputs, numbered_lines, parse_json, parse_json_lines, read_text

_IMAGE_COLUMNS = ("image", "image_name", "file_name", "filename", "file", "photo", "image_id", "id")
_CAPTION_COLUMNS = ("caption", "comment", "text", "description")
_FLICKR_LINE = re.compile(r"([^\t]+)#\d+\t?(?:(?<=\t)(.*)|$)")
_FORMATS = "JSON Lines, Karpathy or COCO JSON, Flickr8k.token.txt, or a CSV with the header image,caption"


def _checked(example: Any, where: str) -> Example:
    if not isinstance(example, dict) or type(example.get("id")) not in (str, int):
        raise InputError(f'{where}: needs an "id" that is a string or an integer')
    if not isinstance(example.get("refs"), list) or not all(isinstance(ref, str) for ref in example["refs"]):
        raise InputError(f'{where}: needs "refs", the captions, as a list of strings')
    return example


def _grouped(pairs: list[tuple[str, str]]) -> list[Example]:
    refs: dict[str, list[str]] = {}
    for name, caption in pairs:
        refs.setdefault(name, []).append(caption)
    return [{"id": name, "refs": captions} for name, captions in refs.items()]


def _read_jsonl(text: str, path: Path) -> list[Example]:
    return [_checked(record, f"{path}, line {n}") for n, record in parse_json_lines(text, path)]


def _read_karpathy(root: dict[str, Any]) -> list[Example]:
    return [
        {
            "id": image["cocoid"] if "cocoid" in image else image["imgid"],
            "refs": [s["raw"] if "raw" in s else " ".join(s["tokens"]) for s in image["sentences"]],
            "file_name": image["filename"],
            "split": image["split"],
        }
        for image in root["images"]
    ]


def _read_coco(root: dict[str, Any], path: Path) -> list[Example]:
    examples = [{**image, "refs": []} for image in root["images"]]
    by_id = {example["id"]: example for example in examples}
    for note in root["annotations"]:
        if note["image_id"] not in by_id:
            raise InputError(f'{path}: a caption is for image {note["image_id"]!r}, which "images" does not list')
        by_id[note["image_id"]]["refs"].append(note["caption"])
    return examples


def _read_json(text: str, path: Path) -> list[Example]:
    if re.match(r"\s*\{.*\}[^\S\n]*\n\s*[^\s,}\]]", text):  # a whole object on the first line, and then more
        return _read_jsonl(text, path)
    root = parse_json(text, path)
    if "images" not in root or "refs" in root:
        return _read_jsonl(text, path)
    try:
        examples = _read_coco(root, path) if "annotations" in root else _read_karpathy(root)
    except (KeyError, TypeError) as error:
        problem = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: not COCO captions or Karpathy JSON: {problem}") from error
    return [_checked(example, f"{path}, image {n}") for n, example in enumerate(examples, 1)]


def _read_flickr(text: str, path: Path) -> list[Example]:
    pairs = []
    for number, line in numbered_lines(text):
        if not (match := _FLICKR_LINE.match(line)):
            raise InputError(f"{path}, line {number}: expected a file name, #, a number, a tab and a caption")
        pairs.append((match[1], match[2] or ""))
    return _grouped(pairs)


def _apply_flickr_lists(examples: list[Example], lists: list[Path]) -> list[Example]:
    by_id, listed = {example["id"]: example for example in examples}, []
    for file in lists:
        if not (names := numbered_lines(read_text(file))):
            raise InputError(f"{file}: it lists no images. Fill it or delete it")
        for number, name in names:
            if name not in by_id:
                raise InputError(f"{file}, line {number}: {name} has no captions")
            listed.append({**by_id[name], "split": file.name.split(".")[1].removesuffix("Images")})
    if unlisted := len(by_id.keys() - {example["id"] for example in listed}):
        print(f"Left out {unlisted} images that are in no split list")
    return listed


def _find_header(text: str) -> tuple[int, str, list[str], str, str] | None:
    """A CSV's header, perhaps below a title: its line number, the delimiter, all columns and the two that we need."""
    for number, line in enumerate(text.split("\n", 20)[:20], 1):
        for delimiter in ",;\t|":
            names = [re.sub(r"[ -]", "_", name.strip('" ').lower()) for name in line.split(delimiter)]
            image, caption = ([name for name in known if name in names] for known in (_IMAGE_COLUMNS, _CAPTION_COLUMNS))
            if image and caption:
                return number, delimiter, names, image[0], caption[0]
    return None


def _read_csv(text: str, path: Path) -> list[Example]:
    if not (header := _find_header(text)):
        raise InputError(f"--data {path}: not a format that seqrl reads: {_FORMATS}")
    first, delimiter, names, image, caption = header
    body = "".join(text.split("\n", first)[first:])
    reader, pairs = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True), []
    fields: dict[str, dict[str, str]] = {}
    line = first + 1  # where the next row starts
    try:
        for row in reader:
            cells = dict(zip(names, map(str.strip, row), strict=False))
            if "".join(row).strip():
                if any(row[len(names) :]) or caption not in cells or not cells.get(image):
                    raise csv.Error(f"expected the columns {delimiter.join(names)!r}")
                name = cells.pop(image)
                pairs.append((name, cells.pop(caption)))
                if fields.setdefault(name, cells).get("split") != cells.get("split"):
                    raise InputError(f"{path}, line {line}: {name} is in two splits. Keep an image's captions together")
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Quote a caption that holds {delimiter!r} or '\"'") from error
    return [fields[example["id"]] | example for example in _grouped(pairs)]


def _read_file(path: Path) -> list[Example]:
    text = read_text(path)
    if text.lstrip().startswith("{"):
        examples = _read_json(text, path)
    elif _FLICKR_LINE.match(text.lstrip().partition("\n")[0]):
        examples, lists = _read_flickr(text, path), sorted(path.parent.glob("Flickr_8k.*Images.txt*"))
        examples = _apply_flickr_lists(examples, lists) if lists else examples
    else:
        examples = _read_csv(text, path) if text.strip() else []
    if not examples:
        raise InputError(f"{path}: it holds no captions")
    for example in examples:
        check_outputs(example["refs"], f"{path}, image {example['id']}")
    return examples


def _only(files: list[Path], folder: Path) -> Path:
    if len(files) > 1:
        raise InputError(
            f"--data {folder}: it holds both {files[0].name} and {files[1].name}. Name one, or move one out"
        )
    return files[0]


def read_captions(path: Path, fields: tuple[str, ...] = ()) -> Splits:
    """The splits that a file or folder holds, which need not be all three."""
    if not path.exists():
        raise InputError(f"--data {path}: no such file or folder")
    if not path.is_dir():
        return by_split_field(_read_file(path), path)
    files = [
        f for f in sorted(path.iterdir()) if re.fullmatch(r"[^.].*\.(jsonl?|csv|tsv|txt|token)(\.gz)?", f.name, re.I)
    ]
    by_split: dict[str, list[Path]] = {}
    for file in files:  # train.jsonl, val.csv, captions_train2017.json
        match = re.fullmatch(r"(?:captions_)?([a-z]+)\d*\.\w+(\.gz)?", file.name.lower())
        if match and match[1] in SPLIT_NAMES:
            by_split.setdefault(SPLIT_NAMES[match[1]], []).append(file)
    if "train" in by_split:
        return {split: _read_file(_only(found, path)) for split, found in by_split.items()}
    known = [f for f in files if re.match(r"captions|dataset_|flickr8k\.token|.*\.(csv|jsonl)", f.name, re.I)]
    if not known:
        raise InputError(f"--data {path}: found no train.jsonl or other caption file in it. Name the file: {_FORMATS}")
    return read_captions(_only(known, path))
