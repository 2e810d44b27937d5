"""From --model and its flags, or from a checkpoint, to the description that a `Subwords` is opened from."""

import ast
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.checkpoint import Checkpoint
from common.data.chats import user_message
from common.data.subwords import PROMPT_FIELD, Subwords, can_see, files_of, folder_with, language_tags
from common.data.templates import TEXT_MARK
from common.errors import InputError, warn
from common.hub import base_model, from_pretrained
from common.migration import predates_chats

_TODAY = re.compile(r"""strftime_now\(["'](.*?)["']\)""")  # how a chat template prints the date


def _end_tokens(model: str, config: Any, tokenizer: Any) -> list[int]:
    """Every token that ends a decoder-only model's output. The one that closes a turn in its template comes first."""
    named = getattr(config.get_text_config(), "eos_token_id", None)
    with suppress(InputError):  # not every model has a generation config
        named = from_pretrained("GenerationConfig", model).eos_token_id
    if not isinstance(named, list):
        named = [named]
    ends = [tokenizer.eos_token_id, *named]
    with suppress(Exception):  # nor a chat template that takes plain text
        chat = [user_message("?"), {"role": "assistant", "content": TEXT_MARK}]
        rendered = tokenizer.apply_chat_template(chat, tokenize=False)
        closing = rendered.partition(TEXT_MARK)[2].strip()
        first = tokenizer(closing, add_special_tokens=False).input_ids[0]
        if first in tokenizer.added_tokens_decoder:
            ends.insert(0, first)
    ends = [i for i in dict.fromkeys(ends) if i is not None and 0 <= i < len(tokenizer)]
    if not ends:
        raise InputError(f"--model {model}: it has no end token, so it cannot be a generator. Name a model that has")
    return ends


def _parse_options(flag: str, given: tuple[str, ...]) -> dict[str, Any]:
    """("size=3",) -> {"size": 3}."""
    options = {}
    for option in given:
        name, _, value = option.partition("=")
        try:
            options[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError) as error:
            raise InputError(
                f"{flag} {option}: write NAME=VALUE, with a Python value such as False or 'low'"
            ) from error
    return options


def _lora_base(model: str) -> str:
    return os.path.abspath(model) if os.path.isdir(model) else model


def _describe(model: str, languages: tuple[str, ...], lora_rank: int, sees: bool) -> dict[str, Any]:
    """The description of a model as it comes. A peft adapter's own tokeniser or processor wins over its base's."""
    base = base_model(model)
    config = from_pretrained("AutoConfig", base)
    description: dict[str, Any] = {"model": model}
    if sees:
        if not can_see(config):
            raise InputError(
                f"--model {model}: the data has photos, and this is no decoder-only vision-language model. "
                "To train without the photos, give --fields photos="
            )
        has_own = any(Path(model).glob("*processor_config.json"))
        processor = from_pretrained("AutoProcessor", model if has_own else base)
        tokenizer = processor.tokenizer
        tokenizer.chat_template = processor.chat_template
        description |= {"sees": True, "files": files_of(config, processor)}
    else:
        has_own = Path(model, "tokenizer_config.json").exists()
        tokenizer = from_pretrained("AutoTokenizer", model if has_own else base)
        if can_see(config) and not tokenizer.chat_template:
            with suppress(InputError):  # older models keep the template with their processor, if they have one
                tokenizer.chat_template = getattr(from_pretrained("AutoProcessor", base), "chat_template", None)
        description["files"] = files_of(config, tokenizer)

    codes = language_tags(tokenizer)
    if codes:
        if len(languages) != 2 or not set(languages) <= codes.keys():
            raise InputError(f"--model {model} needs --languages INPUT OUTPUT, of these: {' '.join(codes)}")
        description["languages"] = list(languages)
    if not config.is_encoder_decoder:
        description["ends"] = _end_tokens(base, config, tokenizer)
        description["template"] = {}
        if isinstance(tokenizer.chat_template, str):
            with_date = _TODAY.sub(lambda match: repr(time.strftime(match[1])), tokenizer.chat_template)
            description["template"]["chat_template"] = with_date
    if lora_rank:
        description["lora"] = {"rank": lora_rank, "base": _lora_base(model)}
    return description


def _check_prompt(prompt: str, fields: tuple[str, ...], has_text: bool) -> None:
    used = set(PROMPT_FIELD.findall(prompt))
    if (has_text and not used) or not used <= set(fields):
        names = " ".join(f"{{{name}}}" for name in fields)
        raise InputError(f"--prompt {prompt}: it needs one or more of the fields {names} for the input, and no other")


def _with_options(
    description: dict[str, Any], system: str | None, for_template: tuple[str, ...], for_processor: tuple[str, ...]
) -> dict[str, Any]:
    """The description with --system, --template-options and --processor-options."""
    description = dict(description)
    if system:
        description["system"] = system
    if for_template:
        if "chat_template.jinja" not in description["files"] or "ends" not in description:
            raise InputError(f"--template-options: --model {description['model']} has no chat template")
        description["template"] = description.get("template", {}) | _parse_options("--template-options", for_template)
    if for_processor:
        if not description.get("sees"):
            raise InputError("--processor-options: the data has no photos, so no processor is used")
        options = _parse_options("--processor-options", for_processor)
        with folder_with(description["files"]) as folder:
            processor = from_pretrained("AutoProcessor", folder, "--processor-options, for the copy in", **options)
        description["files"] = description["files"] | files_of(processor)
    return description


def model_flags(checkpoint: Checkpoint) -> dict[str, Any]:
    """The flags that a checkpoint's model fixes, for `inherit`. LoRA's base may have moved, so it fixes no --model."""
    saved = checkpoint.model.get("pretrained", {})
    flags = {"lora_rank": saved.get("lora", {}).get("rank", 0)}
    if "lora" not in saved:
        flags["model"] = saved.get("model")
    flags |= {name: saved[name] for name in ("prompt", "system") if name in saved}
    if saved.get("languages"):
        flags["languages"] = tuple(saved["languages"])
    return flags


def choose_subwords(
    model: str | None,
    start: Checkpoint | None,
    *,
    prompt: str = "{src}",
    fields: tuple[str, ...] = ("src",),
    system: str | None = None,
    languages: tuple[str, ...] = (),
    lora_rank: int = 0,
    template_options: tuple[str, ...] = (),
    processor_options: tuple[str, ...] = (),
    sees: bool = False,
    has_text: bool = True,
) -> Subwords | None:
    """The subwords of the checkpoint `start`, or else of `model`. None if the generator is not pretrained.

    `fields` are those that may stand in `prompt`. `sees` says that the data has photos, and `has_text` that it has
    prompts of its own. The options and `system` also apply to a checkpoint, and `model` relocates its LoRA base.
    """
    if start and "pretrained" in start.model:
        description = dict(start.model["pretrained"])
        if model and "lora" in description and model != description["model"]:
            description |= {"model": model, "lora": description["lora"] | {"base": _lora_base(model)}}
        if sees and not description.get("sees"):
            raise InputError(f"the data has photos, and {start.path} was trained without. Start from a --model")
    elif model and not start:
        _check_prompt(prompt, fields, has_text)
        description = _describe(model, languages, lora_rank, sees) | {"prompt": prompt}
    else:
        return None

    if start and start.is_resumed:
        subwords = Subwords(description, start.path if predates_chats(start.model) else None)
    else:
        subwords = Subwords(_with_options(description, system, template_options, processor_options) | {"reader": 2})
    if can_see(subwords.config) and not sees:
        warn(f"--model {subwords.model} can read photos, and gets none from this data")
    return subwords
