"""Chats: how rows of data spell them, and the one form in which a tokeniser gets them."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from common.data.batches import Example
from common.data.records import Record, is_array_of_objects, parse_cell
from common.errors import InputError

Message = dict[str, Any]  # has a "role" and a "content", which is a text or a list of parts

PHOTO_PROMPT = "Describe this photo in one short sentence."  # for a photo that comes without a prompt
CONTEXT_COLUMNS = ("system", "system_prompt", "history")

_MESSAGE_KEYS = {"role", "from", "human", "user"}
# Other projects' names of roles -> those that chat templates know
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "observation": "tool",
    "tool_response": "tool",
}


@dataclass
class Chat:
    """One input of a pretrained model."""

    messages: list[Message]
    is_text: bool = False  # it was given as a plain text, which is now one user message
    tools: list[Any] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    name: str = "an input"  # what an error calls it


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": str(content)}]


def is_photo_part(part: dict[str, Any]) -> bool:
    return "image" in str(part.get("type")) or bool(part.get("image"))


def text_of(messages: list[Message]) -> str:
    """The texts of all messages, with a line for each part."""
    return "\n".join(part.get("text") or "" for message in messages for part in parts_of(message))


def is_chat(value: Any) -> bool:
    return is_array_of_objects(value) and isinstance(value[0], dict) and bool(_MESSAGE_KEYS & value[0].keys())


def _as_message(message: Any, where: str) -> Message:
    if not isinstance(message, dict):
        message = {}
    if "from" in message:  # ShareGPT
        names = {"from": "role", "value": "content"}
        message = {names[key]: message[key] for key in names if key in message}
    if not message.get("role") or not {"content", "tool_calls"} & message.keys():
        raise InputError(f'{where}: expected a text, or messages that each have a "role" and a "content"')

    # Parquet gives every message the keys of all the others, as nulls.
    message = {key: value for key, value in message.items() if value is not None}
    role = str(message["role"]).strip().lower()
    if not re.fullmatch(r"\w+", role, re.ASCII):
        raise InputError(f"{where}: a message has the role {role!r:.40}. Expected one such as user or assistant")
    message["role"] = _ROLES.get(role, role)
    message.setdefault("content", "")
    for part in parts_of(message):
        if not isinstance(part, dict) or not (is_photo_part(part) or isinstance(part.get("text"), str)):
            raise InputError(f"{where}: a message has a part that is neither a text nor an image: {part!r:.80}")
    return message


def as_messages(value: Any, where: str) -> list[Message]:
    """A chat in the form that chat templates read."""
    messages = []
    for item in value if is_array_of_objects(value) else [None]:
        if isinstance(item, dict) and "role" not in item and {"human", "user"} & item.keys():  # a whole exchange
            speakers = [role for role in ("human", "user", "assistant") if item.get(role) is not None]
            messages += [_as_message({"role": role, "content": item[role]}, where) for role in speakers]
        else:
            messages.append(_as_message(item, where))
    return messages


def as_input(value: Any, where: str) -> Example:
    """An example's `src` for a text. For a chat, its messages are `src_messages`, and `src` is their text."""
    if isinstance(value, str):
        return {"src": value}
    messages = as_messages(value, where)
    return {"src": text_of(messages), "src_messages": messages}


def _joined(record: Record) -> str:
    """Several columns as one input, with a line for each. So has each item of a list of texts. An object is JSON."""
    lines = []
    for column in record.columns["src"]:
        value = record.values.get(column, record.get(column))
        if is_chat(value):
            raise InputError(f'{record.where}: "{column}" is a chat, which cannot be joined with other columns')
        if isinstance(value, list) and column.endswith("tokens"):
            value = " ".join(map(str, value))
        for item in value if isinstance(value, list) else [value]:
            if item not in (None, ""):
                lines.append(item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str))
    return "\n".join(lines)


def input_and_reply(record: Record) -> tuple[Example, list[str]]:
    """`as_input` of the record's `src` field, and the text of the assistant's message if the chat ends with one.

    In a column called prompt, that message is no reply but a prefill: it stays, and the model continues it.
    """
    column, *more_columns = record.columns["src"]
    if more_columns:
        return {"src": _joined(record)}, []
    value = record.get(column)
    # In a table, a cell of code may only look like a list of objects.
    holds_chat = is_chat(value) if record.in_table else is_array_of_objects(value)
    if not holds_chat:
        return {"src": record.text("src")}, []

    messages = as_messages(value, record.where)
    if messages[-1]["role"] != "assistant" or column == "prompt":
        return as_input(messages, record.where), []
    return as_input(messages[:-1], record.where), [text_of(messages[-1:])]


def with_system(messages: list[Message], system: str) -> list[Message]:
    """Many templates allow only one system message, so the text goes in front of any that the chat has."""
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    own = text_of(messages[:1])
    if system in own:
        return messages
    return [{"role": "system", "content": f"{system}\n\n{own}"}, *messages[1:]]


def _earlier_turns(history: Any, where: str) -> list[Message]:
    if is_chat(history):
        return as_messages(history, where)
    messages = []
    for turn in history if isinstance(history, list) else [history]:
        if not isinstance(turn, list) or list(map(type, turn)) != [str, str]:
            raise InputError(f'{where}: "history" must be a list of messages, or of [question, reply] pairs')
        messages += [user_message(turn[0]), {"role": "assistant", "content": turn[1]}]
    return messages


def add_context(example: Example, system: Any, history: Any, where: str) -> Example:
    """Put a system message and earlier turns into the example's `src_messages`. Its `src` stays as it is."""
    history = parse_cell(history) if isinstance(history, str) else history
    if not (system or history):
        return example
    messages = example.get("src_messages") or [user_message(example["src"])]
    if history:
        first_turn = 1 if messages[0]["role"] == "system" else 0
        messages = messages[:first_turn] + _earlier_turns(history, where) + messages[first_turn:]
    if system:
        if not isinstance(system, str):
            raise InputError(f'{where}: "system" must be a text')
        messages = with_system(messages, system)
    return example | {"src_messages": messages}


def with_context(example: Example, where: str) -> Example:
    """`add_context` for the `CONTEXT_COLUMNS`."""
    return add_context(example, example.get("system") or example.get("system_prompt"), example.get("history"), where)


def _json_column(example: Example, column: str, kind: type, name: str) -> Any:
    """A list or an object, which tables and LLaMA-Factory's files hold as JSON text."""
    value = example.get(column)
    if value and isinstance(value, str):
        value = parse_cell(value.strip())
    if value and not isinstance(value, kind):
        raise InputError(f'{name}: "{column}" must be a JSON {"list" if kind is list else "object"}')
    return value or None


def chat_of(example: Example, name: str | None = None) -> Chat:
    """The example's `src_messages` or `src`, with its columns `tools` and `chat_template_kwargs`."""
    name = name or f"example {example.get('id')}"
    tools = _json_column(example, "tools", list, name)
    if tools:
        try:
            tools = [json.loads(tool) if isinstance(tool, str) else tool for tool in tools]
        except ValueError as error:
            raise InputError(f'{name}: "tools" must be a JSON list of objects ({error})') from error
    options = _json_column(example, "chat_template_kwargs", dict, name) or {}
    messages = example.get("src_messages") or [user_message(example["src"])]
    return Chat(messages, "src_messages" not in example, tools, options, name)
