"""Our own splits of StaQC and SQuAD, from the files that their makers publish. See docs/datasets.md.

python -m benchmarks.make_splits staqc CoaCor data/staqc_sql
python -m benchmarks.make_splits squad downloads data/squad
"""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from common.cli import launch
from common.errors import InputError
from common.files import read_json, read_text, write_json, write_text

# StaQC. These of the paper's pools of 50 are held out: from its validation file for ours, and likewise for test.
_POOL_SIZE = 50
_VALID_POOLS = {5, 6, 7, 8, 10, 11, 12, 13, 14, 15, 16, 17, 19, 20, 21, 22, 23, 25, 27, 28, 32, 33, 34, 36, 40, 41}
_VALID_POOLS |= {45, 46, 47, 49, 52, 54, 55, 58, 60, 61, 63, 66, 68, 70}
_TEST_POOLS = set(range(43)) - {20, 25, 26}
# Our training split also lacks the snippets with these ids. 20 of them answer a question of CodeNN's DEV or EVAL set.
_LEFT_OUT = """
890 890 1122 1122 2048 2048 4438 4881 5961 7851 8158 8158 13353 14079 14674 14674 19806 20517 21147 21147 22211 23726
29922 37816 45891 48859 49501 53809 55419 66226 82330 86921 93124 102248 109783 111077 118238 118886
"""

# SQuAD. Training takes the first articles of the official training set, and the rest of the official dev set.
_TRAINING_ARTICLES = 44
_VALID_ARTICLES = (
    "Amazon_rainforest",
    "Prime_number",
    "Scottish_Parliament",
    "1973_oil_crisis",
    "Immune_system",
    "Islamism",
    "French_and_Indian_War",
    "European_Union_law",
)
_TEST_ARTICLES = (
    "Computational_complexity_theory",
    "Nikola_Tesla",
    "Victoria_(Australia)",
    "Yuan_dynasty",
    "Warsaw",
    "Chloroplast",
    "United_Methodist_Church",
    "Economic_inequality",
)


@dataclass
class Args:
    data_set: tyro.conf.Positional[Literal["staqc", "squad"]]
    """which one"""
    source: tyro.conf.Positional[str]
    """staqc: a checkout of LittleYUYU/CoaCor; squad: a folder with train-v1.1.json and dev-v1.1.json"""
    folder: tyro.conf.Positional[str]
    """where the splits go"""


def _matches(pattern: str, path: Path) -> list[tuple[str, str]]:
    """CoaCor's files are pickles in the text protocol. They are read as text, since unpickling can run code."""
    found = re.findall(pattern, read_text(path))
    if not found:
        raise InputError(f"{path}: not CoaCor's file of that name")
    return found


def _coacor_texts(folder: Path, split: str, side: str) -> list[tuple[str, str]]:
    """The id and the text of each row. `side` is qt, the question's title, or code."""
    words = {}
    for escaped, number in _matches(r"""S['"](.*)['"]\np\d+\nI(\d+)\n""", folder / f"sql.{side}.vocab.pkl"):
        words[number] = codecs.decode(escaped, "unicode_escape").encode("latin-1").decode()
    rows = _matches(r"\(I(\d+)\nS'([\d ]*)'\n", folder / f"sql.{split}.{side}.pkl")
    return [(row_id, " ".join(filter(None, map(words.get, numbers.split())))) for row_id, numbers in rows]


def _staqc(checkout: Path, folder: Path) -> None:
    source = checkout / "code/CodeRetrieval-Main/data"
    train = []
    splits: dict[str, list[tuple[str, str]]] = {"valid": [], "test": []}
    for theirs, ours, pools in (("val", "valid", _VALID_POOLS), ("test", "test", _TEST_POOLS)):
        rows = zip(_coacor_texts(source, theirs, "qt"), _coacor_texts(source, theirs, "code"), strict=True)
        for number, ((_, title), (code_id, code)) in enumerate(rows):
            if number // _POOL_SIZE in pools:
                splits[ours].append((title, code))
            elif code_id not in _LEFT_OUT.split():
                train.append((title, code))

    # Nothing that is held out is trained on. A question can have several snippets, and a snippet several questions.
    held_out = {text for pair in splits["valid"] + splits["test"] for text in pair}
    splits["train"] = [pair for pair in train if held_out.isdisjoint(pair)]

    for name, pairs in splits.items():
        write_text(folder / f"{name}.src", "".join(f"{code}\n" for _, code in pairs))
        write_text(folder / f"{name}.tgt", "".join(f"{title}\n" for title, _ in pairs))
        print(f"{name}: {len(pairs):,} pairs")


def _squad(source: Path, folder: Path) -> None:
    try:
        train = read_json(source / "train-v1.1.json")["data"][:_TRAINING_ARTICLES]
        dev = {article["title"]: article for article in read_json(source / "dev-v1.1.json")["data"]}
        valid = [dev.pop(title) for title in _VALID_ARTICLES]
        test = [dev.pop(title) for title in _TEST_ARTICLES]
    except (KeyError, TypeError) as error:
        raise InputError(f"{source}: these are not the official files of SQuAD v1.1 ({error!r})") from error

    for name, articles in {"train": [*train, *dev.values()], "valid": valid, "test": test}.items():
        write_json(folder / f"{name}.json", {"version": "1.1", "data": articles})
        print(f"{name}: {len(articles)} articles")


def main(args: Args) -> None:
    make = _staqc if args.data_set == "staqc" else _squad
    make(Path(args.source), Path(args.folder))


if __name__ == "__main__":
    launch(main, Args)
