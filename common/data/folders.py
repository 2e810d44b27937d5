"""Which files of a folder hold the data, and of which split."""

import re
from pathlib import Path

from common.data.splits import split_in_name, split_named
from common.errors import InputError

_DATA_FILE = r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt|token)(\.gz)?$"
_VERSION_OR_YEAR = r"(?<![a-z])v\d|(?<!\d)(19|20)\d\d(?!\d)"
_PARTNER_FILE = r"(?<![a-z])(tgt|target|ans)(?![a-z])"  # of parallel text
_BOOKKEEPING = r"^((dataset_(infos?|dict)|state)\.json|cache-.*\.arrow)$"  # what `datasets` saves beside the data


def _has(pattern: str, file: Path) -> bool:
    return bool(re.search(pattern, file.name.lower()))


def _series(file: Path) -> str:
    """The file's name without its shard number. A version or a year marks different data, not a shard."""
    name = file.name.lower().replace("restval", "train")
    name = re.sub(r"-\d+-of-\d+(-[0-9a-f]+)?", "", name)
    if re.search(_VERSION_OR_YEAR, name):
        return name
    return re.sub(r"[-_.]?(part|shard)?[-_]?\d+(?=\.)", "", name)


def _split_of_stem(file: Path) -> str | None:
    """The split of a file that is named after nothing else: train.csv, or train-00001-of-00002.parquet."""
    return split_named(_series(file).removesuffix(".gz").rpartition(".")[0])


def _held_out_split(path: Path) -> str | None:
    """The held-out split that the named file or folder itself is, as test.jsonl and test/ are."""
    split = split_named(path.name) if path.is_dir() else _split_of_stem(path)
    return None if split == "train" else split


def find_files(path: Path, usual: str, flag: str) -> dict[str | None, list[Path]]:
    """The files of each split. If their names give no split, they are all under None.

    Folders often hold other files too. The pattern `usual` matches the usual names of the task's data files.
    """
    if not path.exists():
        raise InputError(f"{flag} {path}: no such file or folder")
    if not path.is_dir():
        return {_held_out_split(path): [path]}

    def is_named_plainly(file: Path) -> bool:
        """train.csv, train-00001-of-00002.parquet, or train/anything.jsonl."""
        return bool(_split_of_stem(file)) or (file.parent != path and not _has(r"\.txt", file))

    def rank(file: Path) -> tuple[bool, ...]:
        return not is_named_plainly(file), file.parent != path, not _has(usual, file)

    # Look in the folder, and in its folders that are named after a split.
    entries = sorted(path.glob("[!.]*"))
    for folder in entries.copy():
        if split_named(folder.name):
            entries += sorted(folder.glob("[!.]*"))
    files = [file for file in entries if file.is_file() and _has(f"{usual}|{_DATA_FILE}", file)]
    files = [file for file in files if not _has(_BOOKKEEPING, file)]
    likely = [file for file in files if _has(usual, file) or is_named_plainly(file) or not _has(r"\.txt", file)]
    for inner in (path / "data", path / "annotations"):
        if inner.is_dir() and not likely:
            return find_files(inner, usual, flag)
    if not files:
        raise InputError(f"{flag} {path}: found no train.jsonl or its like in it. Name the file to read")

    # Of the files that could be a split, take the most plainly named.
    found: dict[str | None, list[Path]] = {}
    for file in sorted(likely or files, key=rank):
        split = split_in_name(file.relative_to(path).parts[0])
        best = found.setdefault(split, [])
        if not best or rank(file) == rank(best[0]):
            best.append(file)
    unnamed = found.pop(None, [])
    if unnamed:
        train = found.get("train")
        if not train or rank(unnamed[0]) < rank(train[0]):  # the data is in the files whose names give no split
            usual_files = [file for file in files if _has(usual, file)]
            found = {_held_out_split(path): usual_files or likely or files}

    for first, *others in found.values():
        for other in others:
            in_one_split_folder = first.parent == other.parent != path and first.suffix == other.suffix
            if _series(first) != _series(other) and not in_one_split_folder:
                raise InputError(f"{flag} {path}: it holds both {first} and {other}. Name one, or move one out")
    for file in sorted(set(files).difference(*found.values())):
        if (file in likely or split_in_name(file.name)) and not _has(_PARTNER_FILE, file):
            print(f"Passed over {file}")
    return found
