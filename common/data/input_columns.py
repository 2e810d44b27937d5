"""Which columns hold the input of a text pair or a prompt. A doubt is an error that lists them all."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from common.data.chats import input_and_reply, is_chat
from common.data.reader import first_value, list_columns
from common.data.records import Record, plain_name
from common.errors import InputError

# Columns that may be the input. Of several that hold the same text, the first is taken.
INPUT_NAMES = (
    "(func_)?code_tokens",  # CodeSearchNet, whose `code` holds the docstring and would give the answer away
    "src",
    "prompt",
    "instruction|question|(source|input)(_text|_sentence|s)?|article|document|dialogue|context|snippet|mr"
    "|meaning_representation",
    "messages|conversations?|chat",
    "problem|query|text",
)
# Never the whole input, but the model would need them.
_PART_NAMES = (
    r"choices|options|(choice|option)_?[a-j\d]|(op|answer_?)?[a-e]"  # of a multiple-choice question
    "|hint|passages?|contexts|paragraphs?|story|body|table|schema"
)
TARGET_NAMES = r"(target(_text|_sentence|s)?|tgt|trg|refs?|references?)(_?\d+)?"
OUTPUT_NAMES = "outputs?|output_text|output_sentence|summary|highlights|completion|response|answer"
PHOTO_NAMES = r"(image|img|photo|picture)s?(_?\d+|_path|_url|_file|_name)?"
_NEVER_INPUTS = rf"{TARGET_NAMES}|({OUTPUT_NAMES}|solution)(_?\d+)?|(.*_)?id|split|partition|set|subset|fold"


def named(pattern: str, columns: Iterable[str]) -> list[str]:
    return [column for column in columns if re.fullmatch(pattern, plain_name(column))]


def texts_in(value: object) -> list[str]:
    """The texts and numbers in a value, in lists and objects too, with single spaces."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in texts_in(item)]
    return [" ".join(str(value).split())] if isinstance(value, str | int | float) else []


def _texts(record: Record, column: str) -> list[str]:
    """What the column would give the model. A chat's last reply is no part of that."""
    value = record.get(column)
    if is_chat(value):
        value = input_and_reply(replace(record, columns={"src": [column]}))[0]["src"]
    return texts_in(value)


def _holds(records: list[Record], outer: list[str], inner: str) -> bool:
    """Whether the text of the columns `outer` contains that of `inner`, in every record."""
    for record in records:
        whole = " ".join(text for column in outer for text in _texts(record, column))
        if not all(text in whole for text in _texts(record, inner)):
            return False
    return True


def _holds_labels(records: list[Record], column: str) -> bool:
    """Whether every value is one word or an address."""
    return all(text.isascii() and " " not in text for record in records for text in _texts(record, column))


def _other_texts(records: list[Record], column: str, columns: list[str]) -> list[str]:
    """The other columns that could be the input under any name: those that hold more than numbers."""
    others = [name for name in columns if name != column and not named(_NEVER_INPUTS, [name.partition(".")[0]])]
    return [name for name in others if re.search(r"[^\d.-]", "".join(texts_in(first_value(records, name))))]


def input_candidates(records: list[Record], columns: list[str]) -> list[str]:
    """Best first. Beside other texts, a `source` or `src` of labels only says where a row came from."""
    candidates = [column for pattern in INPUT_NAMES for column in named(pattern, columns)]
    candidates = [column for column in candidates if first_value(records, column) is not None] or candidates[:1]
    if {"src", "refs"} <= records[0].values.keys():  # seqrl's own format, in which `text` is a prediction
        return [column for column in candidates if column != "text"]
    for column in named("source|src", candidates):
        if _other_texts(records, column, columns) and _holds_labels(records, column):
            candidates.remove(column)
    return candidates


def input_columns(records: list[Record], columns: list[str], path: Path) -> list[str]:
    """The first candidate, provided that no other column may hold a part of the input which it lacks."""
    candidates = input_candidates(records, columns)
    if not candidates:
        return []
    chosen = candidates[:1]
    if {"instruction", "input"} <= set(columns) and "src" not in candidates:  # Alpaca
        chosen = ["instruction", "input"]

    others = candidates + named(_PART_NAMES, columns)
    if named("source|src", chosen) and not named(TARGET_NAMES, records[0].values):
        others += _other_texts(records, chosen[0], columns)
    rivals = []
    for column in dict.fromkeys(others):
        # Data sets often add the whole exchange as `text`, beside the input that it began with.
        is_copy = named("text", [column]) and _holds(records, [column], chosen[0])
        if column not in chosen and not is_copy and not _holds(records, chosen, column):
            rivals.append(column)
    if rivals:
        raise InputError(
            f"{path}: cannot tell whether the input is {' or '.join(chosen + rivals)}. Say which with "
            f"--fields src=COLUMN, or join several: --fields src=A src=B. {list_columns(records, path)}"
        )
    return chosen
