"""A Hugging Face model's own tokeniser and chat template. Its ids stand after our four special ones."""

import ast
import os
import re
import tempfile
import time
import unicodedata
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from common.data.batches import Example
from common.errors import InputError, report_cut, require, warn
from common.hub import base_model, from_pretrained, loading
from common.padding import END, FIRST_WORD, PAD, Groups, Rows

Messages = list[dict[str, Any]]  # a chat: each has a "role" and a "content"

VLM_CLASS = "AutoModelForImageTextToText"

_PHOTO = {"type": "image"}  # a part of a message
_FIELD = re.compile(r"\{(\w+)\}")
_TODAY = re.compile(r"""strftime_now\(["'](.*?)["']\)""")  # how a chat template prints the date
_MARK = "\ue000"  # stands for a message's text, to find what a template puts around it


def _language_tags(tokenizer: Any) -> dict[str, int]:
    """A multilingual tokeniser's language codes, each with its token's id. Other tokenisers have none."""
    if not hasattr(tokenizer, "src_lang"):
        return {}
    named = tokenizer.special_tokens_map.values()  # NLLB's codes are all its other special tokens
    codes = {code: tokenizer.convert_tokens_to_ids(code) for code in tokenizer.all_special_tokens if code not in named}
    return getattr(tokenizer, "lang_code_to_id", codes)


def _characters(text: str) -> set[str]:
    return set("".join(unicodedata.normalize("NFC", text).split()))


def _from_user(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def _user_turns(chat: Messages) -> list[int]:
    return [n for n, message in enumerate(chat) if message["role"] == "user"]


def _can_see(config: Any) -> bool:
    mapping = require("transformers").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return type(config) in mapping and not config.is_encoder_decoder


def _with_placeholders(chat: Messages, photos: int, name: object) -> Messages:
    """Each message as a list of parts. If none stands for a photo, the photos open the user's first message."""
    messages = []
    placed = 0
    for message in chat:
        parts = message["content"]
        if not isinstance(parts, list):
            parts = [{"type": "text", "text": parts}]
        parts = [_PHOTO if "image" in str(part.get("type")) else part for part in parts]
        placed += parts.count(_PHOTO)
        messages.append(message | {"content": parts})
    if placed not in (0, photos):
        raise InputError(f"example {name}: its chat has {placed} image parts, for {photos} photos")
    first = messages[min(_user_turns(chat), default=0)]
    first["content"] = [_PHOTO] * (photos - placed) + first["content"]
    return messages


class Subwords:
    """From a checkpoint's `pretrained` entry, which has these keys:

    model, prompt: the flags. files: the configuration and the tokeniser, so that a checkpoint needs no download.
    languages: a multilingual model's codes for the inputs and for the outputs.
    lora: the `rank` of the model's adapters, and the name or absolute folder of their `base`.
    ends: the ids of a decoder-only model's end tokens. END stands for the first.
    sees: true if the model is given photos. The files then hold its processor too.
    template: the options of `apply_chat_template`. Among them is the template, with the run's first day as its date.
    """

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description
        self.model: str = description["model"]
        self.lora: dict[str, Any] = description.get("lora", {})
        self.ends: list[int] = description.get("ends", [])
        with tempfile.TemporaryDirectory() as folder:
            for name, content in description["files"].items():
                Path(folder, Path(name).name).write_bytes(content)
            self.config = from_pretrained("AutoConfig", folder, f"--model {self.model}, stored in")
            self.tokenizer = from_pretrained("AutoTokenizer", folder, f"--model {self.model}, stored in")
            self.processor: Any = from_pretrained("AutoProcessor", folder) if description.get("sees") else None
        self.end: int = self.ends[0] if self.ends else self.tokenizer.eos_token_id
        self.positions: int = getattr(self.config.get_text_config(), "max_position_embeddings", 2**20)
        self.input_limit = min(self.positions, self.tokenizer.model_max_length)  # T5 has no table of positions

        # The outputs' language tag is given to the decoder, so it is no part of a target.
        self.language_tags = _language_tags(self.tokenizer)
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
        return VLM_CLASS if self.processor or (_can_see(self.config) and not is_causal) else "AutoModelForCausalLM"

    def prompt(self, **fields: str) -> str:
        """--prompt with these fields. Any other is empty."""
        return _FIELD.sub(lambda match: fields.get(match[1], ""), self.description["prompt"])

    def output_limit(self, references: list[str]) -> int:
        """The default of --max-length: twice the longest reference and at least 64, as far as the model has room."""
        longest = max(map(len, self._targets(references or [""])))
        room = self.positions // 2 if self.ends else self.input_limit
        return min(max(2 * longest, 64), room)

    # Inputs

    def _chat_text(self, chat: Messages, example: Example) -> str:
        """The chat in its template, ready for the assistant's turn. If that has begun, it is continued."""
        options = self.description.get("template", {}) | (example.get("chat_template_kwargs") or {})
        has_begun = chat[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                chat,
                example.get("tools"),
                add_generation_prompt=not has_begun,
                continue_final_message=has_begun,
                tokenize=False,
                **options,
            )
        except Exception as error:  # the template is the model's, and can raise anything
            raise InputError(f"--model {self.model}: its chat template refuses an input ({error})") from error

    def _is_rendered(self, text: str) -> bool:
        """Whether the text holds what the chat template closes a user's message with."""
        rendered = self._chat_text(_from_user(_MARK), {})
        closing = rendered.partition(_MARK)[2].split()
        return bool(closing) and closing[0] in text

    def _wrapped(self, chat: Messages, wrap: bool) -> tuple[Messages, Any]:
        """The chat, and the user's last message. With `wrap`, that goes into --prompt as its {src}."""
        chat = list(map(dict, chat))
        last = chat[max(_user_turns(chat), default=-1)]
        if wrap and isinstance(last["content"], str):
            last["content"] = self.prompt(src=last["content"])
        return chat, last["content"]

    def process(self, example: Example, photos: list[Any]) -> dict[str, Tensor]:
        """What the model's processor makes of an input and its photos, as a batch of one."""
        chat, text = self._wrapped(example.get("src_messages") or _from_user(example["src"]), wrap=True)
        if self.tokenizer.chat_template or "src_messages" in example:
            text = self._chat_text(_with_placeholders(chat, len(photos), example.get("id")), example)
        has_start = text.startswith(self.tokenizer.bos_token or _MARK)
        images = [photos] if photos else None
        processed = self.processor(text=[text], images=images, add_special_tokens=not has_start, return_tensors="pt")
        return {name: x for name, x in processed.items() if name != "labels"}

    def _ids(self, chat: Messages, example: Example, wrap: bool) -> list[int]:
        chat, text = self._wrapped(chat, wrap)
        if self.ends and self.tokenizer.chat_template:
            if "src_messages" in example or not self._is_rendered(text):
                text = self._chat_text(chat, example)
            return self.tokenizer(text, add_special_tokens=False).input_ids
        if "src_messages" in example:
            raise InputError(f"--model {self.model} has no chat template. Name one that has, or give inputs as text")
        return self.tokenizer(text, split_special_tokens=True).input_ids or [self.end]  # something to continue from

    def _shorten(self, chat: Messages, excess: int, name: str) -> Messages:
        """Drop the oldest exchange, or else the start of the longest message. So no text changes its speaker."""
        turns = _user_turns(chat)
        if len(turns) > 1:
            return chat[: turns[0]] + chat[turns[1] :]
        chat = list(map(dict, chat))
        longest = max(chat, key=lambda message: len(message["content"]))
        text = longest["content"]
        if not text or not isinstance(text, str) or (self.tokenizer.chat_template and self._is_rendered(text)):
            raise InputError(f"one of the {name} is {excess:,} tokens too long, and to cut it would break its template")
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        kept = self.tokenizer.decode(ids[excess:])
        longest["content"] = kept[: len(text) - 1]
        return chat

    def input_ids(self, examples: list[Example], limit: int, output_length: int, name: str, wrap: bool = True) -> Rows:
        """The ids of each `src`, or `src_messages`. They are cut to `limit`, and to the room beside an output."""
        if output_length + bool(self.ends) > self.positions:
            raise InputError(f"--max-length {output_length}: --model {self.model} has only {self.positions} positions")
        limit += len(self._ids(_from_user(""), {}, wrap))
        room = self.positions - output_length if self.ends else self.positions
        limit = min(limit, room)
        rows = []
        lengths = []
        for example in examples:
            chat = example.get("src_messages") or _from_user(example["src"])
            row = self._ids(chat, example, wrap)
            lengths.append(len(row))
            if len(row) > limit and not self.ends:  # it keeps the mark of its end, and a language tag after that
                closing = 2 if row[-1] in self.language_tags.values() else 1
                row = row[: limit - closing] + row[-closing:]
            while len(row) > limit:
                chat = self._shorten(chat, len(row) - limit, name)
                row = self._ids(chat, example, wrap)
            rows.append([i + FIRST_WORD for i in row])
        report_cut(name, lengths, limit)
        return rows

    # Outputs

    def _targets(self, texts: list[str]) -> Rows:
        """Each ends with the end token, which T5Gemma's tokeniser and decoder-only ones do not add."""
        rows = self.tokenizer(text_target=texts, add_special_tokens=not self.ends, split_special_tokens=True).input_ids
        left_out = (self.target_tag, self.end)
        return [[i for i in row if i not in left_out] + [self.end] for row in rows]

    def target_ids(self, groups: list[list[str]], limit: int, name: str) -> Groups:
        """Groups of references as ids, each closed by END unless it is cut."""
        texts = [text for group in groups for text in group]
        rows = self._targets(texts)
        report_cut(name, list(map(len, rows)), limit)

        # Name the characters that do not come back from the tokeniser, each tried in one text that has it.
        row_with: dict[str, list[int]] = {}
        for text, row in zip(texts, rows, strict=True):
            row_with |= dict.fromkeys(_characters(text), row)
        written = self.tokenizer.batch_decode(list(row_with.values()), skip_special_tokens=True)
        lost = sorted(row_with.keys() - _characters("".join(written)))
        if lost:
            warn(f"--model {self.model} can never write these characters of the {name}: {' '.join(lost[:30])!r}")

        ours = ([END if i == self.end else i + FIRST_WORD for i in row[:limit]] for row in rows)
        return [list(islice(ours, len(group))) for group in groups]

    def model_ids(self, tokens: Tensor) -> Rows:
        """Samples [..., T] in the model's own ids, with their end token."""
        rows = []
        for ours in tokens.flatten(0, -2).tolist():
            row = [self.end if i == END else i - FIRST_WORD for i in ours if i != PAD]
            if len(row) > 1 and row[-2] in self.ends:  # another end token, after which END is certain
                row.pop()
            rows.append(row)
        return rows

    def decode(self, tokens: Tensor) -> list[str]:
        """A decoder-only model's texts keep their spaces and line ends."""
        texts = []
        for row in self.model_ids(tokens):
            ids = [i for i in row if i not in self.ends]
            text = self.tokenizer.decode(ids, skip_special_tokens=not self.ends, clean_up_tokenization_spaces=False)
            texts.append(text if self.ends else " ".join(text.split()))
        return texts


def _end_tokens(model: str, config: Any, tokenizer: Any) -> list[int]:
    """All that end a decoder-only model's output. That which closes a turn in its chat template comes first."""
    named = getattr(config.get_text_config(), "eos_token_id", None)
    with suppress(InputError):  # not every model has a generation config
        named = from_pretrained("GenerationConfig", model).eos_token_id
    if not isinstance(named, list):
        named = [named]
    ends = [tokenizer.eos_token_id, *named]
    with suppress(Exception):  # nor a chat template that takes plain text
        chat = [*_from_user("?"), {"role": "assistant", "content": _MARK}]
        rendered = tokenizer.apply_chat_template(chat, tokenize=False)
        closing = rendered.partition(_MARK)[2].strip()
        first = tokenizer(closing, add_special_tokens=False).input_ids[0]
        if first in tokenizer.added_tokens_decoder:
            ends.insert(0, first)
    ends = [i for i in dict.fromkeys(ends) if i is not None and 0 <= i < len(tokenizer)]
    if not ends:
        raise InputError(f"--model {model}: it has no end token, so it cannot be a generator. Name a model that has")
    return ends


def _literals(flag: str, given: tuple[str, ...]) -> dict[str, Any]:
    """Options such as size=3, with their values."""
    options = {}
    for option in given:
        with loading(flag, option):
            name, value = option.split("=", 1)
            options[name] = ast.literal_eval(value)
    return options


def _template_options(template: Any, given: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    if isinstance(template, str):
        options["chat_template"] = _TODAY.sub(lambda match: repr(time.strftime(match[1])), template)
    return options | _literals("--template-options", given)


def _describe(args: Any, fields: set[str], sees: bool) -> dict[str, Any]:
    used = set(_FIELD.findall(args.prompt))
    if not (used or sees) or not used <= fields:
        raise InputError(f"--prompt {args.prompt}: it needs one or more of the fields {sorted(fields)}, and no other")
    base = base_model(args.model)
    config = from_pretrained("AutoConfig", base)
    has_tokenizer = base == args.model or Path(args.model, "tokenizer_config.json").exists()
    reader = tokenizer = from_pretrained("AutoTokenizer", args.model if has_tokenizer else base)
    description = {"model": args.model, "prompt": args.prompt}
    if sees:
        if not _can_see(config):
            raise InputError(f"--model {args.model}: the data has photos, so name a decoder-only vision-language model")
        reader = from_pretrained("AutoProcessor", base, **_literals("--processor-options", args.processor_options))
        tokenizer = reader.tokenizer
        tokenizer.chat_template = reader.chat_template
        description["sees"] = True
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        reader.save_pretrained(folder)
        description["files"] = {file.name: file.read_bytes() for file in Path(folder).glob("*.*")}

    codes = _language_tags(tokenizer)
    if codes:
        languages = description["languages"] = list(getattr(args, "languages", ()))
        if len(languages) != 2 or not set(languages) <= codes.keys():
            raise InputError(f"--model {args.model} needs --languages INPUT OUTPUT, of these: {' '.join(codes)}")
    if not config.is_encoder_decoder:
        description["ends"] = _end_tokens(base, config, tokenizer)
        description["template"] = _template_options(tokenizer.chat_template, args.template_options)
    if args.lora_rank:
        place = os.path.abspath(args.model) if os.path.isdir(args.model) else args.model
        description["lora"] = {"rank": args.lora_rank, "base": place}
    return description


def choose_subwords(run: Any, *fields: str, sees: bool = False) -> Subwords | None:
    """Those of --model, or of the checkpoint, if the generator is pretrained. `fields` may stand in --prompt."""
    if not run.earlier:
        return Subwords(_describe(run.args, set(fields), sees)) if run.args.model else None
    saved = run.earlier.get("pretrained", {})
    if run.init:
        settings = {"model": saved.get("model"), "lora_rank": saved.get("lora", {}).get("rank", 0)}
        if saved:
            settings |= {"prompt": saved["prompt"], "languages": tuple(saved.get("languages", ()))}
        run.inherit(settings)
    return Subwords(saved) if saved else None
