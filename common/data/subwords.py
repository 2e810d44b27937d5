"""A Hugging Face model's own tokeniser. Its ids stand after our four special ones, and its end is END."""

import os
import re
import tempfile
import unicodedata
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from common.checkpoint import Checkpoint
from common.cli import inherit
from common.errors import InputError, warn, warn_if_cut
from common.hub import from_pretrained, loading
from common.padding import END, FIRST_WORD

Messages = list[dict[str, str]]  # a chat: each has a "role" and a "content"

FREE_LENGTH = 64  # the least that the default limit of outputs allows

_FIELD = re.compile(r"\{(\w+)\}")
_LISTED = 30  # characters or language codes in one message


def _load_files(model: str, files: dict[str, bytes]) -> tuple[Any, Any]:
    """The configuration and the tokeniser that `_save_files` gave."""
    role = f"--model {model}, stored in"
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content)
        return from_pretrained("AutoConfig", folder, role), from_pretrained("AutoTokenizer", folder, role)


def _save_files(config: Any, tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).glob("*.*")}


def _language_tags(tokenizer: Any) -> dict[str, int]:
    """A multilingual tokeniser's language codes, each with its token's id. Other tokenisers have none."""
    if not hasattr(tokenizer, "src_lang"):
        return {}
    if hasattr(tokenizer, "lang_code_to_id"):
        return tokenizer.lang_code_to_id
    named = tokenizer.special_tokens_map.values()  # NLLB's codes are all its other special tokens
    codes = [token for token in tokenizer.all_special_tokens if token not in named]
    return {code: tokenizer.convert_tokens_to_ids(code) for code in codes}


def _abridged(items: list[str]) -> str:
    text = " ".join(items[:_LISTED])
    if len(items) > _LISTED:
        text += f" and {len(items) - _LISTED:,} more"
    return text


def _characters(text: str) -> set[str]:
    return set("".join(unicodedata.normalize("NFC", text).split()))


class Subwords:
    """`files` are the model's configuration and tokeniser, so that a checkpoint needs no download.

    `languages` are a multilingual model's codes for the inputs and for the outputs.
    `lora` has the `rank` of the model's adapters, and the name or absolute folder of their `base`.
    `ends` are the ids of a decoder-only model's end tokens, the tokeniser's first.
    """

    def __init__(
        self,
        model: str,
        prompt: str,
        files: dict[str, bytes],
        languages: Sequence[str] = (),
        lora: dict[str, Any] | None = None,
        ends: Sequence[int] = (),
    ) -> None:
        self.description: dict[str, Any] = {"model": model, "prompt": prompt, "files": files}
        if lora:
            self.description["lora"] = lora
        if ends:
            self.description["ends"] = list(ends)
        self.lora = lora
        self.ends = list(ends)
        self.model = model
        self._prompt = prompt
        self.config, self.tokenizer = _load_files(model, files)
        self.longest = getattr(self.config, "max_position_embeddings", 2**20)

        # The outputs' language tag is given to the decoder, so it is no part of a target.
        self.language_ids: list[int] = []
        self.target_tag: int | None = None
        if languages:
            self.description["languages"] = list(languages)
            self.tokenizer.src_lang, self.tokenizer.tgt_lang = languages
            tags = _language_tags(self.tokenizer)
            self.language_ids = list(tags.values())
            self.target_tag = tags[languages[1]]

    @property
    def settings(self) -> dict[str, Any]:
        """The flags that chose it."""
        return {"model": self.model, "prompt": self._prompt, "lora_rank": self.lora["rank"] if self.lora else 0}

    @property
    def input_limit(self) -> int:
        """The model's own. T5 has no table of positions, and its tokeniser states it."""
        return min(self.longest, self.tokenizer.model_max_length)

    def output_limit(self, references: list[str]) -> int:
        """The default of --max-length: twice the longest reference, as far as the model has room."""
        lengths = map(len, self._targets(references)) if references else [0]
        room = self.longest // 2 if self.ends else self.input_limit  # without an encoder, the input needs room too
        return min(max(2 * max(lengths), FREE_LENGTH), room)

    def prompt(self, **fields: str) -> str:
        return _FIELD.sub(lambda match: fields[match[1]], self._prompt)

    def chat(self, messages: Messages) -> Messages:
        """The chat, with its last message as the {src} of the prompt."""
        *earlier, last = messages
        return [*earlier, last | {"content": self.prompt(src=last["content"])}]

    def prompt_length(self) -> int:
        """The tokens of the prompt alone."""
        return len(self._sources([_FIELD.sub("", self._prompt)])[0])

    def _report(self, name: str, rows: list[list[int]], limit: int) -> None:
        unknown = 0
        if self.tokenizer.unk_token_id not in self.ends:  # GPT-2 names its end token for both
            unknown = sum(row.count(self.tokenizer.unk_token_id) for row in rows)
        share = unknown / max(1, sum(map(len, rows)))
        cut = sum(len(row) > limit for row in rows)
        print(f"{name}, in --model's tokens: {cut:,} of {len(rows):,} cut to {limit}; {share:.1%} unknown")
        warn_if_cut(name, cut, len(rows), limit)

    def _report_unwritable(self, name: str, texts: list[str], rows: list[list[int]]) -> None:
        """Name the characters that do not come back from the tokeniser, each tried in one text that has it."""
        row_with = {character: row for text, row in zip(texts, rows, strict=True) for character in _characters(text)}
        written = self.tokenizer.batch_decode(list(row_with.values()), skip_special_tokens=True)
        lost = row_with.keys() - _characters("".join(written))
        if not lost:
            return
        affected = sum(not lost.isdisjoint(_characters(text)) for text in texts)
        shown = [sign if sign.isprintable() else f"U+{ord(sign):04X}" for sign in sorted(lost)]
        warn(
            f"--model {self.model} can never write these characters, which are in {affected:,} of the "
            f"{len(texts):,} {name}: {_abridged(shown)}"
        )

    def _sources(self, texts: Sequence[str | Messages]) -> list[list[int]]:
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"--model {self.model} has no chat template. Name one that has, or give inputs as text")
        return self.tokenizer(texts, split_special_tokens=True).input_ids

    def _input_room(self, output_length: int) -> int:
        return self.longest

    def _cut(self, row: list[int], limit: int) -> list[int]:
        """It keeps its last token, the tokeniser's mark of the end, and a language tag after that."""
        closing = 2 if row[-1] in self.language_ids else 1
        return row[: max(0, limit - closing)] + row[-closing:]

    def input_ids(
        self, texts: Sequence[str | Messages], limit: int, name: str, output_length: int = 0
    ) -> list[list[int]]:
        """Each is cut to `limit`, or to what the model can read if it is to write so long an output."""
        limit = min(limit, self._input_room(output_length))
        rows = self._sources(texts)
        self._report(name, rows, limit)
        rows = [self._cut(row, limit) if len(row) > limit else row for row in rows]
        return [[i + FIRST_WORD for i in row] for row in rows]

    def _targets(self, texts: list[str]) -> list[list[int]]:
        end = self.tokenizer.eos_token_id
        rows = self.tokenizer(text_target=texts, split_special_tokens=True).input_ids
        for row in rows:
            if self.target_tag in row:
                row.remove(self.target_tag)
            if end not in row:  # T5Gemma's tokeniser does not add it
                row.append(end)
        return rows

    def target_ids(self, groups: list[list[str]], limit: int, name: str) -> list[list[list[int]]]:
        """Groups of references as ids, each closed by END unless it is cut."""
        texts = [text for group in groups for text in group]
        rows = self._targets(texts)
        self._report(name, rows, limit)
        self._report_unwritable(name, texts, rows)

        end = self.tokenizer.eos_token_id
        ours = ([END if i == end else i + FIRST_WORD for i in row[:limit]] for row in rows)
        return [list(islice(ours, len(group))) for group in groups]

    def decode(self, tokens: Tensor) -> list[str]:
        rows = [[i - FIRST_WORD for i in row if i >= FIRST_WORD] for row in tokens.tolist()]
        texts = self.tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [" ".join(text.split()) for text in texts]


class _DecoderOnlySubwords(Subwords):
    """Inputs go through the chat template, if there is one. Outputs keep their spaces and line ends."""

    def _sources(self, texts: Sequence[str | Messages]) -> list[list[int]]:
        if not self.tokenizer.chat_template:
            return [row or [self.ends[0]] for row in super()._sources(texts)]  # it needs a token to continue from
        chats = [[{"role": "user", "content": text}] if isinstance(text, str) else text for text in texts]
        try:
            return self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
        except Exception as error:  # the template is the model's, and can raise anything
            raise InputError(f"--model {self.model}: its chat template refuses an input ({error})") from error

    def _input_room(self, output_length: int) -> int:
        if output_length >= self.longest:
            raise InputError(
                f"--max-length {output_length}: --model {self.model} has only {self.longest} positions for the input "
                "and the output together. Lower it"
            )
        return self.longest - output_length

    def _cut(self, row: list[int], limit: int) -> list[int]:
        """It keeps the opening of the template and the prompt, and then its end, which the model is to continue."""
        [empty] = self._sources([_FIELD.sub("", self._prompt)])
        opening = 0
        while opening < min(len(empty), limit - 1) and row[opening] == empty[opening]:
            opening += 1
        return row[:opening] + row[opening - limit :]

    def _targets(self, texts: list[str]) -> list[list[int]]:
        rows = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True).input_ids
        return [[*row, self.ends[0]] for row in rows]

    def decode(self, tokens: Tensor) -> list[str]:
        rows = [[i - FIRST_WORD for i in row if i >= FIRST_WORD] for row in tokens.tolist()]
        rows = [[i for i in row if i not in self.ends] for row in rows]
        return [self.tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in rows]


def stored_subwords(description: dict[str, Any]) -> Subwords:
    """From their `description`, as a checkpoint holds it."""
    kind = _DecoderOnlySubwords if description.get("ends") else Subwords
    return kind(**description)


class _ModelFlags(Protocol):
    model: str | None
    prompt: str
    lora_rank: int


def is_pretrained(args: _ModelFlags, init: Checkpoint | None) -> bool:
    if init:
        return "pretrained" in init.model
    return bool(args.model)


def _check_languages(model: str, tokenizer: Any, languages: Sequence[str]) -> None:
    codes = sorted(_language_tags(tokenizer))
    if codes and (len(languages) != 2 or not set(languages) <= set(codes)):
        # For a misspelt code, such as de for deu_Latn, list the like ones.
        wrong = tuple(language[:2].lower() for language in languages if language not in codes)
        similar = [code for code in codes if code.startswith(wrong)]
        raise InputError(
            f"--model {model} needs its languages named: give --languages INPUT OUTPUT, "
            f"two of its codes, such as {_abridged(similar or codes)}"
        )


def _check_writes_text(model: str, config: Any) -> None:
    with loading("--model", model) as transformers:
        if not config.is_encoder_decoder and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(
                f"--model {model}: this {config.model_type} model does not write text. Name an encoder-decoder such "
                "as google/flan-t5-small, or a decoder-only model such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )


def _end_tokens(model: str, config: Any, tokenizer: Any) -> list[int]:
    """All that end a decoder-only model's output. A chat model often names more in its generation config."""
    with loading("--model", model) as transformers:
        try:
            named = transformers.GenerationConfig.from_pretrained(model).eos_token_id
        except OSError:  # it has none
            named = getattr(config, "eos_token_id", None)
    others = [named] if isinstance(named, int) else named or []
    ends = [i for i in dict.fromkeys([tokenizer.eos_token_id, *others]) if i is not None and 0 <= i < len(tokenizer)]
    if not ends:
        raise InputError(f"--model {model}: it has no end token, so it cannot be a generator. Name a model that has")
    return ends


def _new_subwords(model: str, prompt: str, fields: Sequence[str], languages: Sequence[str], lora_rank: int) -> Subwords:
    used = set(_FIELD.findall(prompt))
    if not used or not used <= set(fields):
        allowed = ", ".join("{" + field + "}" for field in fields)
        raise InputError(f"--prompt {prompt}: its fields must be among {allowed}, and one is needed")

    config = from_pretrained("AutoConfig", model, "--model")
    _check_writes_text(model, config)
    tokenizer = from_pretrained("AutoTokenizer", model, "--model")
    _check_languages(model, tokenizer, languages)
    files = _save_files(config, tokenizer)
    description: dict[str, Any] = {"model": model, "prompt": prompt, "files": files}
    if _language_tags(tokenizer):
        description["languages"] = languages
    if not config.is_encoder_decoder:
        description["ends"] = _end_tokens(model, config, tokenizer)
    if lora_rank:
        base = os.path.abspath(model) if os.path.isdir(model) else model
        description["lora"] = {"rank": lora_rank, "base": base}
    return stored_subwords(description)


def choose_subwords(
    args: _ModelFlags, init: Checkpoint | None, fields: Sequence[str], languages: Sequence[str] = ()
) -> Subwords | None:
    """Those of --model or --init, if the generator is pretrained. `fields` may stand in the prompt."""
    if not is_pretrained(args, init):
        if args.model:
            raise InputError(f"--model {args.model}: --init brings another generator. Give one of the two")
        return None
    if init is None:
        return _new_subwords(str(args.model), args.prompt, fields, languages, args.lora_rank)

    saved = init.model["pretrained"]
    subwords = stored_subwords(saved)
    inherit(args, subwords.settings)
    if languages and subwords.language_ids and list(languages) != saved["languages"]:
        raise InputError(f"--languages {' '.join(languages)}: the model of --init has others. Leave the flag out")
    return subwords
