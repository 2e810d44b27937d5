"""Which files of a folder hold the data, and of which split."""

import re
from pathlib import Path

from common.data.splits import SPLIT_NAMES, split_in_name
from common.errors import InputError

_DATA_FILE = r"\.(jsonl?|ndjson|csv|tsv|parquet|txt|token)(\.gz)?$"
_VERSION_OR_YEAR = r"(?<![a-z])v\d|(?<!\d)(19|20)\d\d(?!\d)"
_PARTNER_FILE = r"(?<![a-z])(tgt|target|ans)(?![a-z])"  # of parallel text


def _series(file: Path) -> str:
    """The name that a file shares with its fellow shards. Versions and years are different data, not shards."""
    name = file.name.lower().replace("restval", "train")
    name = re.sub(r"-\d+-of-\d+(-[0-9a-f]+)?", "", name)
    if re.search(_VERSION_OR_YEAR, name):
        return name
    return re.sub(r"[-_.]?(part|shard)?[-_]?\d+(?=\.)", "", name)


def find_files(path: Path, usual: str, flag: str) -> dict[str | None, list[Path]]:
    """The shards of each split, or under None those whose names give no split.

    Folders often hold other files too. The pattern `usual` matches the names that the task's data mostly has.
    """
    if not path.exists():
        raise InputError(f"{flag} {path}: no such file or folder")
    if not path.is_dir():
        return {None: [path]}

    def is_usual(file: Path) -> bool:
        return bool(re.search(usual, file.name.lower()))

    def is_text(file: Path) -> bool:
        return ".txt" in file.name.lower()

    def is_named_plainly(file: Path) -> bool:
        """train.csv, train-00001-of-00002.parquet, or train/anything.jsonl."""
        stem = _series(file).removesuffix(".gz").rpartition(".")[0]
        return stem in SPLIT_NAMES or (file.parent != path and not is_text(file))

    def rank(file: Path) -> tuple[bool, ...]:
        return not is_named_plainly(file), file.parent != path, not is_usual(file)

    def split_of(file: Path) -> str | None:
        return split_in_name(file.relative_to(path).parts[0])

    # Look in the folder, and in its folders that are named after a split.
    folders = [path, *(entry for entry in sorted(path.iterdir()) if entry.name.lower() in SPLIT_NAMES)]
    entries = [entry for folder in folders for entry in sorted(folder.glob("[!.]*")) if entry.is_file()]
    files = [file for file in entries if is_usual(file) or re.search(_DATA_FILE, file.name.lower())]
    likely = [file for file in files if is_usual(file) or is_named_plainly(file) or not is_text(file)]
    for inner in (path / "data", path / "annotations"):
        if inner.is_dir() and not likely:
            return find_files(inner, usual, flag)
    if not files:
        names = ", ".join(entry.name for entry in entries[:6]) or "no file"
        raise InputError(f"{flag} {path}: found no train.jsonl or its like, but {names}. Name the file to read")

    # Of the files that could be a split, take those that are named best.
    found: dict[str | None, list[Path]] = {}
    for file in sorted(likely or files, key=rank):
        best = found.setdefault(split_of(file), [])
        if not best or rank(file) == rank(best[0]):
            best.append(file)
    unnamed = found.pop(None, [])
    if "train" not in found or (unnamed and rank(unnamed[0]) < rank(found["train"][0])):
        found = {None: list(filter(is_usual, files)) or likely or files}

    for first, *others in found.values():
        for other in others:
            in_one_split_folder = first.parent == other.parent != path and first.suffix == other.suffix
            if _series(first) != _series(other) and not in_one_split_folder:
                raise InputError(f"{flag} {path}: it holds both {first} and {other}. Name one, or move one out")

    taken = {file for shards in found.values() for file in shards}
    for file in files:
        could_be_data = file in likely or split_in_name(file.name)
        if could_be_data and file not in taken and not re.search(_PARTNER_FILE, file.name.lower()):
            print(f"Passed over {file}")
    return found
