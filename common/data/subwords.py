"""A Hugging Face model's own tokeniser or processor: chats and references to the model's ids, and ids to text."""

import re
import tempfile
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from common.data.chats import PHOTO_PROMPT, Chat, Message, is_photo_part, parts_of, text_of, user_message
from common.data.templates import TEXT_MARK, ChatTemplate, place_photos
from common.errors import InputError, report_cut, require, warn
from common.hub import from_pretrained
from common.migration import refuse_resume
from common.padding import Groups, Rows
from common.progress import progress

VLM_CLASS = "AutoModelForImageTextToText"

PROMPT_FIELD = re.compile(r"\{(\w+)\}")  # in --prompt
_MOST_CHARACTERS_PER_TOKEN = 20  # on average over a text. Only speed depends on it


def language_tags(tokenizer: Any) -> dict[str, int]:
    """A multilingual tokeniser's language codes, each with its token's id. Other tokenisers have none."""
    if not hasattr(tokenizer, "src_lang"):
        return {}
    named = tokenizer.special_tokens_map.values()  # NLLB's codes are all its other special tokens
    codes = {code: tokenizer.convert_tokens_to_ids(code) for code in tokenizer.all_special_tokens if code not in named}
    return getattr(tokenizer, "lang_code_to_id", codes)


def _characters(text: str) -> set[str]:
    return set("".join(unicodedata.normalize("NFC", text).split()))


def _user_turns(messages: list[Message]) -> list[int]:
    return [n for n, message in enumerate(messages) if message["role"] == "user"]


def can_see(config: Any) -> bool:
    mapping = require("transformers").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return type(config) in mapping and not config.is_encoder_decoder


@contextmanager
def folder_with(files: dict[str, bytes]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content)
        yield folder


def files_of(*savable: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        for thing in savable:
            thing.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).glob("*.*")}


def _with_content(chat: Chat, position: int, content: object) -> Chat:
    messages = list(chat.messages)
    messages[position] = messages[position] | {"content": content}
    return replace(chat, messages=messages)


class Subwords:
    """All ids are the model's own. `description` is a checkpoint's `pretrained` entry, which has these keys:

    model, prompt, system: the values of those flags.
    files: the configuration and the tokeniser, so that a checkpoint needs no download.
    languages: a multilingual model's codes for the inputs and for the outputs.
    lora: the `rank` of the model's adapters, and the name or absolute folder of their `base`.
    ends: the ids of a decoder-only model's end tokens. A reference is closed by the first.
    sees: true if the model is given photos. The files then hold its processor too.
    template: the options of `apply_chat_template`. Among them is the template, with the run's first day as its date.
    reader: the version of the rules by which rows became prompts. Earlier releases stored none.

    `older_run` is the last.pt of a run that such a release began, and that is now resumed.
    """

    def __init__(self, description: dict[str, Any], older_run: Path | None = None) -> None:
        self.description = description
        self.older_run = older_run
        self.model: str = description["model"]
        self.system: str | None = description.get("system")
        self.lora: dict[str, Any] = description.get("lora", {})
        self.ends: list[int] = description.get("ends", [])
        with folder_with(description["files"]) as folder:
            self.config = from_pretrained("AutoConfig", folder, f"--model {self.model}, stored in")
            self.tokenizer = from_pretrained("AutoTokenizer", folder, f"--model {self.model}, stored in")
            self.processor: Any = from_pretrained("AutoProcessor", folder) if description.get("sees") else None
        self.end: int = self.ends[0] if self.ends else self.tokenizer.eos_token_id
        self.positions: int = getattr(self.config.get_text_config(), "max_position_embeddings", 2**20)
        self.input_limit = min(self.positions, self.tokenizer.model_max_length)  # T5 has no table of positions
        self.template = None
        if self.ends and self.tokenizer.chat_template:
            self.template = ChatTemplate(self.tokenizer, description.get("template", {}), self.model)

        # The outputs' language tag is given to the decoder, so it is no part of a target.
        self.language_tags = language_tags(self.tokenizer)
        self.target_tag = None
        if "languages" in description:
            self.tokenizer.src_lang, self.tokenizer.tgt_lang = description["languages"]
            self.target_tag = self.language_tags[self.tokenizer.tgt_lang]

    @property
    def auto_class(self) -> str:
        """The class of transformers that loads the model. Some vision-language models have none for text alone."""
        if not self.ends:
            return "AutoModelForSeq2SeqLM"
        is_causal = type(self.config) in require("transformers").MODEL_FOR_CAUSAL_LM_MAPPING
        return VLM_CLASS if self.processor or (can_see(self.config) and not is_causal) else "AutoModelForCausalLM"

    def prompt(self, **fields: str) -> str:
        """--prompt with these fields. Any other is empty."""
        return PROMPT_FIELD.sub(lambda match: fields.get(match[1], ""), self.description["prompt"])

    def output_limit(self, references: list[str]) -> int:
        """The default of --max-length: twice the longest reference and at least 64, as far as the model has room."""
        longest = max(map(len, self._targets(references or [""])))
        room = self.positions // 2 if self.ends else self.input_limit
        return min(max(2 * longest, 64), room)

    def save(self, folder: Path) -> None:
        """Write the tokeniser or processor. In its chat template, --template-options have become the defaults."""
        saved = self.processor or self.tokenizer
        template = saved.chat_template
        if isinstance(template, str):
            for name, value in self.description.get("template", {}).items():
                if name != "chat_template":
                    default = f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
                    saved.chat_template = default + saved.chat_template
        try:
            saved.save_pretrained(folder)
        finally:
            saved.chat_template = template

    # Inputs

    def _wrapped(self, chat: Chat) -> Chat:
        """Put the text of the user's last message into --prompt. A --prompt without {src} replaces PHOTO_PROMPT."""
        if self.description["prompt"] == "{src}":
            return chat
        position = max(_user_turns(chat.messages), default=-1)
        message = chat.messages[position]
        before, has_field, after = self.description["prompt"].partition("{src}")
        if not has_field:
            return _with_content(chat, position, before) if message["content"] == PHOTO_PROMPT else chat
        if not isinstance(message["content"], list):
            return _with_content(chat, position, self.prompt(src=text_of([message])))

        # What stands before {src} joins the first text part, and what follows it joins the last.
        parts = [dict(part) for part in message["content"]]
        if all(map(is_photo_part, parts)):
            parts.append({"type": "text", "text": ""})
        texts = [part for part in parts if not is_photo_part(part)]
        whole = "\n".join(part["text"] for part in texts)
        texts[0]["text"] = before + texts[0]["text"]
        texts[-1]["text"] += after.replace("{src}", whole)
        return _with_content(chat, position, parts)

    def _needs_template(self, chat: Chat) -> bool:
        if not chat.is_text:
            return True
        return self.template is not None and not self.template.is_in(text_of(chat.messages))

    def render(self, chat: Chat) -> str:
        """The text that the model reads for a chat. --prompt is not applied."""
        if not self._needs_template(chat):
            return text_of(chat.messages)
        if not self.template:
            raise InputError(
                f"{chat.name}: it is a chat, or has a system message or a history, and "
                f"--model {self.model} has no chat template"
            )
        if self.older_run and chat.tools and self.template.ignores_tools(chat):
            refuse_resume(self.older_run, f'dropped the column "tools" ({chat.name})')
        return self.template.render(chat)

    def _lacks_start(self, text: str) -> bool:
        return not text.startswith(self.tokenizer.bos_token or TEXT_MARK)

    def render_with_photos(self, chat: Chat, photo_count: int) -> str:
        """The text that the processor gets, in which each photo is still one placeholder."""
        chat = self._wrapped(chat)
        if self._needs_template(chat):
            chat = replace(place_photos(chat, photo_count), is_text=False)
        return self.render(chat)

    def process(self, chat: Chat, photos: list[Any]) -> dict[str, Tensor]:
        """What the model's processor makes of a chat and its opened photos, as a batch of one."""
        text = self.render_with_photos(chat, len(photos))
        try:
            processed = self.processor(
                text=[text],
                images=[photos] if photos else None,
                add_special_tokens=self._lacks_start(text),
                return_tensors="pt",
            )
        except Exception as error:  # the processor is the model's, and can raise anything
            raise InputError(f"{chat.name}: the processor of --model {self.model} refuses it ({error!r})") from error
        placeholder = getattr(self.config, "image_token_id", None)
        if placeholder is not None and bool(photos) != (placeholder in processed["input_ids"]):
            raise InputError(f"{chat.name}: its {len(photos)} photos do not match the placeholders in {text!r:.200}")
        return {name: tensor for name, tensor in processed.items() if name != "labels"}

    def _ids(self, chat: Chat, wrap: bool) -> list[int]:
        text = self.render(self._wrapped(chat) if wrap else chat)
        if not self.template:
            return self.tokenizer(text, split_special_tokens=True).input_ids or [self.end]  # never an empty input
        # A text model's template brings the start token. One that is made for a processor leaves it to that.
        add_start = self.template.needs_parts and self._lacks_start(text)
        return self.tokenizer(text, add_special_tokens=add_start).input_ids

    def _keeps_start(self, chat: Chat) -> bool:
        """An older run of a decoder-only model goes on as it began, with the end of a long text."""
        return chat.is_text and not (self.older_run and self.ends)

    def _cut(self, chat: Chat, limit: int, ids_of: Callable[[Chat], list[int]]) -> list[int]:
        """The ids of a chat that is too long for a decoder-only model. Every text keeps its role.

        The oldest exchanges go first. Then the longest message loses its start. A plain text loses its end instead.
        """
        turns = _user_turns(chat.messages)

        def without_exchanges(count: int) -> Chat:
            return replace(chat, messages=chat.messages[: turns[0]] + chat.messages[turns[count] :])

        if len(turns) > 1:
            counts = range(len(turns) - 1)
            chat = without_exchanges(
                bisect_left(counts, True, key=lambda n: len(ids_of(without_exchanges(n))) <= limit)
            )

        while len(row := ids_of(chat)) > limit:
            excess = len(row) - limit
            texts = [message["content"] for message in chat.messages]
            text = max(texts, key=len)
            if not text or (self.template and self.template.is_in(text)):
                raise InputError(
                    f"{chat.name}: it is over {limit:,} tokens long, and to cut it would break its template"
                )
            ids = self.tokenizer(text, add_special_tokens=False).input_ids
            kept = self.tokenizer.decode(ids[:-excess] if self._keeps_start(chat) else ids[excess:])
            chat = _with_content(chat, texts.index(text), kept[: len(text) - 1])  # always shorter, so the loop ends
        return row

    def _without_excess(self, chat: Chat, limit: int) -> Chat:
        """Each content as one text. Megabytes take long to tokenise, so what is sure to be cut is dropped unread."""
        most = _MOST_CHARACTERS_PER_TOKEN * limit
        messages = []
        for message in chat.messages:
            if any(map(is_photo_part, parts_of(message))):
                raise InputError(f"{chat.name}: it has an image part, and this run gives its model no photos")
            text = text_of([message])
            if len(text) > most and not (self.template and self.template.is_in(text)):
                kept = text[:most] if self._keeps_start(chat) else text[-most:]
                if len(self.tokenizer(kept).input_ids) > limit:
                    text = kept
            messages.append(message | {"content": text})
        return replace(chat, messages=messages)

    def check_room(self, output_length: int) -> int:
        """How many positions an input may take, beside an output of this length."""
        if output_length + bool(self.ends) > self.positions:
            raise InputError(f"--max-length {output_length}: --model {self.model} has only {self.positions} positions")
        return self.positions - output_length if self.ends else self.positions

    def input_ids(self, chats: list[Chat], limit: int, output_length: int, name: str, wrap: bool = True) -> Rows:
        """The ids of each chat, cut to `limit` tokens beyond the template's own, and to the room beside an output.

        With `wrap`, --prompt is applied. `name` is what the count of cut inputs calls them.
        """

        def ids_of(chat: Chat) -> list[int]:
            return self._ids(chat, wrap)

        overhead = len(ids_of(Chat([user_message("")], is_text=True)))
        limit = min(limit + overhead, self.check_room(output_length))
        rows = []
        lengths = []
        for chat in progress(chats, f"Tokenising the {name}"):
            chat = self._without_excess(chat, limit)
            row = ids_of(chat)
            lengths.append(len(row))
            if len(row) > limit and self.ends:
                row = self._cut(chat, limit, ids_of)
            elif len(row) > limit:  # an encoder's input keeps its end token, and any language tag after that
                closing = 2 if row[-1] in self.language_tags.values() else 1
                row = row[: limit - closing] + row[-closing:]
            rows.append(row)
        report_cut(name, lengths, limit)
        return rows

    def as_read(self, ids: Sequence[int]) -> str:
        """An input's ids as text, with all special tokens."""
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    # Outputs

    def _targets(self, texts: list[str]) -> Rows:
        """Each ends with the end token, which T5Gemma's tokeniser and decoder-only ones do not add."""
        rows = self.tokenizer(text_target=texts, add_special_tokens=not self.ends, split_special_tokens=True).input_ids
        left_out = (self.target_tag, self.end)
        return [[i for i in row if i not in left_out] + [self.end] for row in rows]

    def target_ids(self, groups: list[list[str]], limit: int, name: str) -> Groups:
        """Groups of references as ids. Each is closed by the end token, unless it is cut to `limit`."""
        texts = [text for group in groups for text in group]
        rows = self._targets(texts) if texts else []
        report_cut(name, list(map(len, rows)), limit)

        # Find the characters that the tokeniser loses, by decoding one reference for each character.
        row_with: dict[str, list[int]] = {}
        for text, row in zip(texts, rows, strict=True):
            row_with |= dict.fromkeys(_characters(text), row)
        written = self.tokenizer.batch_decode(list(row_with.values()), skip_special_tokens=True)
        lost = sorted(row_with.keys() - _characters("".join(written)))
        if lost:
            warn(f"--model {self.model} can never write these characters of the {name}: {' '.join(lost[:30])!r}")

        cut_rows = (row[:limit] for row in rows)
        return [list(islice(cut_rows, len(group))) for group in groups]

    def decode(self, ids: Sequence[int]) -> str:
        """An output's text, without end tokens. A decoder-only model's keeps its spaces and line breaks."""
        kept = [i for i in ids if i not in self.ends]
        text = self.tokenizer.decode(kept, skip_special_tokens=not self.ends, clean_up_tokenization_spaces=False)
        return text if self.ends else " ".join(text.split())
