"""Readers of text-to-text files. Each gives examples: dicts with `id`, `src` and `refs`."""

import re
from pathlib import Path
from typing import Any

from common.data.splits import SPLIT_NAMES, Example, Splits, by_split_field
from common.errors import InputError
from common.files import aligned_lines, all_lines, numbered_lines, parse_json_lines, read_text

_FORMATS = "JSON Lines with src and refs, a .src file beside its .tgt, CodeNN's TSV, or CodeSearchNet's JSON Lines"
_DATA_FILE = r"\.(src|jsonl|tsv|txt)(\.gz)?"
_CODENN_ROW = re.compile(r"\d+\t(\d+)\t([^\t]*)\t(.*)\t[^\t]*")  # post, example, title, code, weight


def _read_record(record: Any, number: int, path: Path, need_refs: bool) -> Example:
    where = f"{path}, line {number}"
    if not isinstance(record, dict):
        raise InputError(f'{where}: expected an object with "src" and "refs"')
    if "code_tokens" in record:  # CodeSearchNet, whose `code` holds the docstring and would give the answer away
        try:
            texts = {"src": " ".join(record["code_tokens"]), "refs": [" ".join(record.get("docstring_tokens", []))]}
        except TypeError as error:
            raise InputError(f'{where}: "code_tokens" and "docstring_tokens" must be lists of strings') from error
        split = {"split": record["partition"]} if "partition" in record else {}
        record = {"id": record.get("url", number)} | split | record | texts
    example = {"id": number} | ({} if need_refs else {"refs": []}) | record
    if not isinstance(example.get("src"), str):
        raise InputError(f'{where}: needs "src", the input, as a string')
    if not isinstance(example.get("refs"), list) or not all(isinstance(ref, str) for ref in example["refs"]):
        raise InputError(f'{where}: needs "refs", the wanted outputs, as a list of strings')
    return example


def _read_parallel(path: Path) -> list[Example]:
    stem = path.name.removesuffix(".gz")[: -len(".src")]
    partners = [
        file for file in path.parent.iterdir() if file.name.lower() in (f"{stem}.tgt".lower(), f"{stem}.tgt.gz".lower())
    ]
    if not partners:
        raise InputError(f"{path}: there is no {stem}.tgt beside it, with the wanted output for each line")
    return [{"id": n, "src": src, "refs": [ref]} for n, (src, ref) in enumerate(aligned_lines(path, partners[0]), 1)]


def _read_codenn(text: str, path: Path) -> list[Example]:
    examples: list[Example] = []
    for number, line in numbered_lines(text):
        if not (row := _CODENN_ROW.fullmatch(line)):
            raise InputError(f"{path}, line {number}: expected CodeNN's five fields with tabs between")
        examples.append({"id": row[1], "src": row[3].replace("\\n", "\n"), "refs": [row[2]]})
    if (file := path.with_name("ref.txt")).exists():  # DEV and EVAL have several references, in any order
        refs: dict[str, list[str]] = {}
        for _, line in numbered_lines(read_text(file)):
            name, _, ref = line.partition("\t")
            refs.setdefault(name, []).append(ref)
        examples = [example | {"refs": refs.get(example["id"], example["refs"])} for example in examples]
    return examples


def read_pair_file(path: Path, need_refs: bool = True, fields: tuple[str, ...] = ()) -> list[Example]:
    """Without `need_refs`, any other text file is one input on each line, blank ones too."""
    text = read_text(path)
    first, parallel = text.strip().partition("\n")[0], re.search(r"\.src(\.gz)?$", path.name, re.I)
    if not first:
        raise InputError(f"{path}: it holds no examples")
    if parallel and need_refs:
        return _read_parallel(path)
    if not parallel and (re.match(r'\{\s*"', first) or ".jsonl" in path.suffixes):
        return [_read_record(record, n, path, need_refs) for n, record in parse_json_lines(text, path)]
    if not parallel and _CODENN_ROW.fullmatch(first):
        return _read_codenn(text, path)
    if need_refs:
        raise InputError(f"{path}: not a format that seqrl reads: {_FORMATS}")
    return [{"id": n, "src": line, "refs": []} for n, line in enumerate(all_lines(text), 1)]


def read_pairs(path: Path, fields: tuple[str, ...] = ()) -> Splits:
    """The splits that a file or folder holds, which need not be all three."""
    if not path.exists():
        raise InputError(f"--data {path}: no such file or folder")
    if not path.is_dir():
        return by_split_field(read_pair_file(path), path)
    entries = sorted(path.iterdir())
    found: dict[str, list[Path]] = {}
    for entry in entries:  # train.src, val.jsonl
        if match := re.fullmatch(f"({'|'.join(SPLIT_NAMES)}){_DATA_FILE}", entry.name.lower()):
            if (split := SPLIT_NAMES[match[1]]) in found:
                raise InputError(f"--data {path}: it holds both {found[split][0].name} and {entry.name}. Move one out")
            found[split] = [entry]
    for entry in entries:  # CodeSearchNet's train/python_train_0.jsonl.gz
        if entry.name.lower() in SPLIT_NAMES and (shards := sorted(entry.glob("[!.]*.jsonl*"))):
            found.setdefault(SPLIT_NAMES[entry.name.lower()], shards)
    if "train" in found:
        return {
            split: [example for file in files for example in read_pair_file(file)] for split, files in found.items()
        }
    files = [entry for entry in entries if re.fullmatch(r"[^.].*\.(src|jsonl)(\.gz)?", entry.name.lower())]
    if len(files) != 1:
        raise InputError(f"--data {path}: found no train.src or train.jsonl in it. Name one file: {_FORMATS}")
    return read_pairs(files[0])
