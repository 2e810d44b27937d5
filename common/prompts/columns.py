"""Which columns of a file hold the prompt, the photos and the references. A doubt is an error that lists them all."""

from collections.abc import Iterable
from pathlib import Path

from common.data.chats import is_chat
from common.data.input_columns import (
    INPUT_NAMES,
    OUTPUT_NAMES,
    PHOTO_NAMES,
    input_candidates,
    input_columns,
    named,
    texts_in,
)
from common.data.reader import Fields, columns_of, first_value, list_columns
from common.data.records import Record, plain_name
from common.errors import InputError
from common.prompts.photo_values import find_file, has_photo_name, is_embedded_photo, is_web_address, sources_in

REFERENCE_NAMES = ("refs", f"target(_text|_sentence|s)?|tgt|ref|references?|{OUTPUT_NAMES}|answers|solution|captions?")
_CAPTIONS = "text|description|sentences?|comment|raw"  # beside a photo that has no prompt
_PHOTO_NAMES = f"{PHOTO_NAMES}|file_name"
_OTHER_MEDIA = "videos?|audios?"


def _photo_columns(records: list[Record], columns: list[str], folders: list[Path], path: Path) -> list[str]:
    """The columns whose values are photos: one, or a numbered series such as image_1 and image_2."""
    at_hand: list[str] = []
    elsewhere: list[str] = []  # web addresses, or names of files that are not in the folders
    for column in columns:
        if column not in records[0].values and column.partition(".")[0] in at_hand + elsewhere:
            continue
        sources = [source for record in records for source in sources_in(record.get(column))]
        is_usual = bool(named(_PHOTO_NAMES, [column]))
        names = (source for source in sources if isinstance(source, str) and (is_usual or has_photo_name(source)))
        are_all_photo_names = bool(sources) and all(map(has_photo_name, sources))
        has_some_address = any(has_photo_name(source) or is_web_address(source) for source in sources)
        if any(map(is_embedded_photo, sources)) or any(find_file(name, folders) for name in names):
            at_hand.append(column)
        elif are_all_photo_names or (is_usual and has_some_address):
            elsewhere.append(column)

    found = at_hand or named(_PHOTO_NAMES, elsewhere) or elsewhere
    if _is_one_series(found):
        return sorted(found, key=lambda column: (len(column), column))
    distinct: list[str] = []
    for column in found:
        if not any(all(record.get(column) == record.get(other) for record in records) for other in distinct):
            distinct.append(column)
    if len(distinct) > 1:
        raise InputError(
            f"{path}: {' and '.join(distinct)} all hold photos. Name each that the model is to see, in order: "
            f"--fields photos=A photos=B. {list_columns(records, path)}"
        )
    return distinct


def _is_reference(value: object) -> bool:
    if isinstance(value, list):
        return is_chat(value) or all(isinstance(item, str) for item in value)
    return value is None or type(value) in (str, int, float)


def _is_one_series(columns: list[str]) -> bool:
    """Whether it is one column, or a numbered series such as image_1 and image_2."""
    return len({plain_name(column).rstrip("_0123456789") for column in columns}) == 1


def _reference_columns(records: list[Record], columns: list[str], patterns: Iterable[str]) -> list[str]:
    """One column or a numbered series. If there are two candidates, such as answer and solution, there are none."""
    for pattern in patterns:
        found = named(rf"({pattern})(_?\d+)?", columns)
        if found:
            are_texts = all(_is_reference(record.get(column)) for record in records for column in found)
            return found if are_texts and _is_one_series(found) else []
    return []


def _is_sentence(text: str) -> bool:
    return len(text.split()) > 2 or text.endswith(("?", "\N{FULLWIDTH QUESTION MARK}"))


def may_have_prompts(records: list[Record], columns: list[str]) -> bool:
    """Whether data with photos has more than their captions. `text` is a caption, unless it stands beside answers."""
    candidates = input_candidates(records, columns)
    if candidates != named("text", candidates) or (candidates and named("refs|answer|response|solution", columns)):
        return True
    captions = named(rf"({'|'.join([*REFERENCE_NAMES, _CAPTIONS])})(_?\d+)?(\..*)?", columns)
    others = texts_in([first_value(records, column) for column in columns if column not in captions])
    return any(_is_sentence(text) and not has_photo_name(text) for text in others)


def _is_photo(value: object, folders: list[Path]) -> bool:
    for source in sources_in(value):
        if is_embedded_photo(source) or (has_photo_name(source) and find_file(str(source), folders)):
            return True
    return False


def choose_columns(records: list[Record], path: Path, given: Fields, folders: list[Path], for_training: bool) -> Fields:
    """Each field's columns. `given` are those of --fields, where an empty list says that the field has none.

    Names of photos start at one of the `folders`.
    """
    fields = dict(given)
    taken = {column for columns in given.values() for column in columns}
    columns = [column for column in columns_of(records, path) if column not in taken]
    for name, pattern in {"system": "system(_prompt)?", "history": "history", "split": "split"}.items():
        fields.setdefault(name, named(pattern, columns)[:1])
    columns = [column for column in columns if column not in fields["system"] + fields["history"]]

    for column in named(_OTHER_MEDIA, columns):
        if first_value(records, column) is not None and "photos" not in given:
            raise InputError(
                f'{path}: the column "{column}" cannot reach the model, which gets only text and photos. '
                "To go on without it, give --fields photos=COLUMN, or photos= if there are none"
            )
    if "photos" not in fields:
        # A prompt or an answer may end like a photo's name. But a prompt that is a photo's whole path is that photo.
        prompts = named("|".join(INPUT_NAMES), columns)
        texts = {column for column in prompts if not _is_photo(records[0].get(column), folders)}
        texts |= {*named("|".join(REFERENCE_NAMES), columns), *taken}
        others = [column for column in columns if column.partition(".")[0] not in texts]
        fields["photos"] = _photo_columns(records, others, folders, path)
    columns = [column for column in columns if column.partition(".")[0] not in fields["photos"]]

    if "src" not in fields and fields["photos"] and not may_have_prompts(records, columns):
        # Where no captions are wanted, a column `text` is the prompt after all.
        fields["src"] = [] if for_training and "refs" not in given else named("text", columns)
    elif "src" not in fields:
        fields["src"] = input_columns(records, columns, path)
        if not fields["src"]:
            no_prompt = ", or give src= if the photos have no prompts" if fields["photos"] else ""
            raise InputError(
                f"{path}: cannot tell which column holds the prompt. Say which with --fields src=COLUMN{no_prompt}. "
                f"In a table with no header they are 1, 2 and so on. {list_columns(records, path)}"
            )

    columns = [column for column in columns if column not in fields["src"]]
    patterns = REFERENCE_NAMES if fields["src"] else (*REFERENCE_NAMES, _CAPTIONS)
    fields.setdefault("refs", _reference_columns(records, columns, patterns))
    return {name: chosen for name, chosen in fields.items() if chosen}
