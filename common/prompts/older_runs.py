"""Runs that were begun before prompts had a reader of their own."""

from collections.abc import Iterator
from typing import Any

from common.checkpoint import Checkpoint
from common.data.chats import PHOTO_PROMPT
from common.migration import is_older, predates_chats, refuse_resume
from common.prompts.files import Found


def _misreadings(description: dict[str, Any], one: Found) -> Iterator[str]:
    """What the version that wrote this description did wrong with the example."""
    settings = description["settings"]
    example = one.example
    values = one.record.values if one.record else {}
    columns = one.record.columns if one.record else {}
    has_prompt = example.row["src"] != PHOTO_PROMPT

    if is_older(description) and example.chat.messages[-1]["role"] == "assistant":
        yield "dropped the last assistant message, which is a prefill"
    for column in columns.get("system", []) + columns.get("history", []):
        if values.get(column):
            yield f'dropped the column "{column}"'
    has_newer_name = columns.get("src") in (["problem"], ["query"])
    if has_newer_name and not any(entry.startswith("src=") for entry in settings["fields"]):
        for column in values.keys() & {"src", "source"}:
            yield f'took the column "{column}" for the prompt'
    if settings.get("photos") and has_prompt:
        yield f"replaced the prompt with {PHOTO_PROMPT!r}"
    if not settings.get("photos") and not has_prompt and "src" not in columns:
        yield "took the caption for the prompt"
    if example.photos and one.split != (one.record and one.record.split):
        yield f"trained on the photos in the {one.split} folder"


def fields_as_begun(last: Checkpoint, fields: tuple[str, ...]) -> tuple[str, ...]:
    """A run that began on text goes on without photos. One that recorded no splits did not read references."""
    if last.model["task"] == "text to text":
        fields = (*fields, "photos=")
    if is_older(last.model):
        fields = tuple(entry for entry in fields if not entry.startswith("refs="))
    return fields


def check_resumable(last: Checkpoint, rows: list[Found]) -> None:
    """A stopped run that had misread its data cannot go on, now that the data is read rightly."""
    if predates_chats(last.model):
        for one in rows:
            for cause in _misreadings(last.model, one):
                refuse_resume(last.path, f"{cause} ({one.example.chat.name})")
