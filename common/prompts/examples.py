"""The one kind of example that every layout of prompts becomes."""

from dataclasses import dataclass, field
from typing import Any

from common.data.batches import Example
from common.data.chats import Chat, add_context, chat_of
from common.errors import InputError


@dataclass
class PromptExample:
    chat: Chat
    row: Example  # the user's columns, with `id`, the prompt's text as `src`, and a chat's messages as `src_messages`
    photos: list[Any] = field(default_factory=list)  # paths. `generate` also takes PIL images
    refs: list[str] = field(default_factory=list)

    @property
    def id(self) -> object:
        return self.row["id"]

    @property
    def columns(self) -> Example:
        """What a reward gets as `examples[i]`."""
        return self.row | {"refs": self.refs} if self.refs else self.row


def make_example(row: Example, system: str | None, where: str) -> PromptExample:
    """An example of a row that has `id` and `src`. `system` is --system, and errors call the example `where`."""
    row = add_context(row, system, None, where)
    return PromptExample(chat_of(row, where), row)


def name_photos(examples: list[PromptExample]) -> None:
    """Show each example's photos to rewards, as the columns `photos` and `photo`."""
    for example in examples:
        example.row["photos"] = example.photos
        example.row["photo"] = example.photos[0] if example.photos else None


def require_references(examples: list[PromptExample], purpose: str) -> None:
    for example in examples:
        if not example.refs:
            raise InputError(
                f"{purpose} needs references, and {example.chat.name} has none. "
                "They are a chat's last reply, or the column that --fields refs=COLUMN names"
            )
