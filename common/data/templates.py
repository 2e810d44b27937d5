"""Puts a chat into a model's chat template, so that all of it reaches the model."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from common.data.chats import Chat, Message, is_photo_part, parts_of, text_of, user_message, with_system
from common.errors import InputError

PHOTO_MARK = "<image>"  # where a photo stands in a text, as LLaVA, LLaMA-Factory, ms-swift and verl write it
TEXT_MARK = "\ue000"  # stands for a message's text, to find out what a template does with it

_PHOTO_PART = {"type": "image"}


def _split_at_marks(text: str) -> list[dict[str, Any]]:
    """A line break beside a mark goes with it, as each template has its own way to set a photo apart."""
    parts: list[dict[str, Any]] = []
    for n, piece in enumerate(re.split(f"\n?{PHOTO_MARK}\n?", text)):
        if n:
            parts.append(_PHOTO_PART)
        if piece or not text:
            parts.append({"type": "text", "text": piece})
    return parts


def place_photos(chat: Chat, photo_count: int) -> Chat:
    """Each image part or <image> takes the next photo. Without any, the photos open the user's first message."""
    messages = []
    for message in chat.messages:
        parts: list[dict[str, Any]] = []
        for part in parts_of(message):
            parts += [_PHOTO_PART] if is_photo_part(part) else _split_at_marks(part["text"])
        messages.append(message | {"content": parts})

    places = sum(message["content"].count(_PHOTO_PART) for message in messages)
    if not places:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"] = [_PHOTO_PART] * photo_count + first["content"]
    elif places != photo_count:
        raise InputError(f"{chat.name}: it has {places} image parts or {PHOTO_MARK} marks, for {photo_count} photos")
    return replace(chat, messages=messages)


def _with_tool_calls(messages: list[Message]) -> list[Message]:
    """LLaMA-Factory and ms-swift write a call as JSON text. Templates have their own form for `tool_calls`."""
    messages = list(messages)
    for n, message in enumerate(messages[:-1]):
        if message["role"] == "assistant" and messages[n + 1]["role"] in ("assistant", "tool"):
            with suppress(ValueError, TypeError, KeyError):
                written = json.loads(text_of([message]))
                calls = written if isinstance(written, list) else [written]
                functions = [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
                tool_calls = [{"type": "function", "function": function} for function in functions]
                messages[n] = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    return messages


def _without_tool_calls(message: Message, as_text: bool) -> Message:
    """With `as_text`, each call becomes a line of JSON in the message."""
    if not message.get("tool_calls"):
        return message
    calls = [_json(call.get("function", call)) for call in message["tool_calls"]] if as_text else []
    return {"role": message["role"], "content": "\n".join([text_of([message]), *calls]).strip()}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


class ChatTemplate:
    """A tokeniser's template. `options` go to `apply_chat_template`, and errors name the `model`."""

    def __init__(self, tokenizer: Any, options: dict[str, Any], model: str) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._model = model
        self._shown_roles: set[str] = set()

    def _apply(self, chat: Chat) -> str:
        has_prefill = chat.messages[-1]["role"] == "assistant"
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages,
                chat.tools,
                add_generation_prompt=not has_prefill,
                continue_final_message=has_prefill,
                tokenize=False,
                **(self._options | chat.template_options),
            )
        except Exception as error:  # the template is the model's, and can raise anything
            raise InputError(f"{chat.name}: the chat template of --model {self._model} refuses it ({error})") from error

    @cached_property
    def needs_parts(self) -> bool:
        """Whether the template loses a content that is a plain text, as LLaVA's does."""
        with suppress(InputError):
            return TEXT_MARK not in self._apply(Chat([user_message(TEXT_MARK)]))
        return True

    def _text(self, chat: Chat, messages: list[Message]) -> str:
        """The chat's text, with these messages in place of its own."""
        if self.needs_parts:
            messages = [message | {"content": parts_of(message)} for message in messages]
        return self._apply(replace(chat, messages=messages))

    def _readable_calls(self, chat: Chat) -> list[Message]:
        """The messages with their calls of tools as `tool_calls` if the template shows those, and else as text."""
        with_calls = _with_tool_calls(chat.messages)
        if not any(message.get("tool_calls") for message in with_calls):
            return chat.messages
        without_calls = [_without_tool_calls(message, as_text=False) for message in with_calls]
        if self._text(chat, with_calls) != self._text(chat, without_calls):
            return with_calls
        return [_without_tool_calls(message, as_text=True) for message in chat.messages]

    def _check_roles(self, chat: Chat, messages: list[Message]) -> None:
        """Some templates pass over the messages of a role that they do not know. Each role is tried once."""
        roles = {message["role"] for message in messages if message["content"] and "tool_calls" not in message}
        for role in sorted(roles - self._shown_roles):
            marked = [message | {"content": TEXT_MARK} if message["role"] == role else message for message in messages]
            if TEXT_MARK not in self._text(chat, marked):
                raise InputError(f"{chat.name}: the chat template of --model {self._model} drops its {role} message")
            self._shown_roles.add(role)

    def ignores_tools(self, chat: Chat) -> bool:
        """Whether the template has no place for the chat's tools."""
        messages = self._readable_calls(chat)
        return self._text(chat, messages) == self._text(replace(chat, tools=None), messages)

    def render(self, chat: Chat) -> str:
        """The chat's text, up to where the assistant goes on."""
        messages = self._readable_calls(chat)
        if chat.tools and self.ignores_tools(chat):
            messages = with_system(messages, "\n".join(["You can call these tools:", *map(_json, chat.tools)]))
        self._check_roles(chat, messages)
        return self._text(chat, messages)

    @cached_property
    def _signs(self) -> list[str]:
        """Texts that a rendered prompt always holds: the template's first word, and what ends the user's turn."""
        opening, _, closing = self._text(Chat([]), [user_message(TEXT_MARK)]).partition(TEXT_MARK)
        closing = closing.strip()
        added_tokens = [token for token in self._tokenizer.get_added_vocab() if closing.startswith(token)]
        first_word = re.match(r"\W*\w*", opening.removeprefix(self._tokenizer.bos_token or "").strip())
        return [first_word[0] if first_word else "", max(added_tokens, key=len, default=closing)]

    def is_in(self, text: str) -> bool:
        """Whether the text has been put into the template already."""
        first_word, closing = self._signs
        return bool(closing) and first_word in text and closing in text
