"""Examples as the model's own ids. Every prompt is checked, or cut to the length limit, before any is used."""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.data.photos import open_photo
from common.data.preview import print_first_input
from common.data.subwords import Subwords
from common.errors import InputError, require
from common.padding import Groups
from common.progress import progress
from common.prompts.data import PromptData
from common.prompts.examples import PromptExample, require_references

_MARGIN = 16  # tokens. An estimated length that comes this near to the limit is measured


@dataclass(eq=False)
class Prompt:
    example: PromptExample
    subwords: Subwords
    known_ids: list[int] | None = None  # None until the processor has run, for a model that has one

    def inputs(self) -> dict[str, Tensor]:
        """The arguments of the model's forward pass, as a batch of one. Photos are opened anew each time."""
        if not self.subwords.processor:
            return {"input_ids": torch.tensor([self.ids])}
        inputs = self.subwords.process(self.example.chat, list(map(open_photo, self.example.photos)))
        self.known_ids = inputs["input_ids"][0].tolist()
        return inputs

    @property
    def ids(self) -> list[int]:
        """With the placeholders of its photos."""
        if self.known_ids is None:
            return self.inputs()["input_ids"][0].tolist()
        return self.known_ids


def _size(photo: object) -> tuple[int, int]:
    """Only the file's header is read, if it can be."""
    try:
        with require("PIL.Image").open(photo) as image:
            return image.size
    except (OSError, AttributeError):
        return open_photo(photo).size


def _check_lengths(prompts: list[Prompt], limit: int, name: str) -> None:
    """The processor is slow, so it runs once for each size of photo, and on prompts that are near the limit."""
    photo_tokens: dict[tuple[tuple[int, int], ...], int] = {}
    for prompt in progress(prompts, f"Checking the {name} prompts"):
        example = prompt.example
        text = prompt.subwords.render_with_photos(example.chat, len(example.photos))
        if len(text) > 100 * limit:
            raise InputError(f"{example.chat.name}: its {len(text):,} characters are far over {limit:,} tokens")
        text_tokens = len(prompt.subwords.tokenizer(text).input_ids)
        sizes = tuple(map(_size, example.photos))
        if sizes not in photo_tokens or not sizes or text_tokens + photo_tokens[sizes] > limit - _MARGIN:
            length = len(prompt.ids)
            photo_tokens[sizes] = length - text_tokens
            if length > limit:
                raise InputError(
                    f"{example.chat.name}: with its photos it has {length:,} tokens, of at most {limit:,}. That is "
                    "--max-source-length, or the positions that the model has beside --max-length"
                )


def encode_prompts(
    examples: list[PromptExample], subwords: Subwords, max_source_length: int | None, max_length: int, name: str
) -> list[Prompt]:
    """A text model's prompts are cut to the limit. A model with a processor refuses one that is too long."""
    if subwords.processor:
        prompts = [Prompt(example, subwords) for example in examples]
        room = subwords.check_room(max_length)
        _check_lengths(prompts, min(max_source_length or room, room), name)
        return prompts

    for example in examples:
        if example.photos:
            raise InputError(
                f"{example.chat.name}: it has a photo, and the model was trained without. "
                "To leave the photos out, give --fields photos="
            )
    chats = [example.chat for example in examples]
    rows = subwords.input_ids(chats, max_source_length or subwords.input_limit, max_length, f"{name} inputs")
    return [Prompt(example, subwords, ids) for example, ids in zip(examples, rows, strict=True)]


def reference_ids(examples: list[PromptExample], subwords: Subwords, max_length: int, name: str) -> Groups:
    """Each example's references. One that is not cut to `max_length` is closed by the end token."""
    require_references(examples, "--xe-steps")
    return subwords.target_ids([example.refs for example in examples], max_length, f"{name} references")


def show_first(prompt: Prompt) -> None:
    example = prompt.example
    subwords = prompt.subwords
    if example.photos:  # with one placeholder for a photo, where the ids have hundreds
        text = subwords.render_with_photos(example.chat, len(example.photos))
    else:
        text = subwords.as_read(prompt.ids)
    print_first_input(text, len(example.photos), example.refs[0] if example.refs else None)


def encode_splits(
    data: PromptData, subwords: Subwords, max_source_length: int, max_length: int, eval_limit: int | None
) -> tuple[list[Prompt], dict[str, tuple[Prompt, ...]]]:
    """The training prompts, and the first `eval_limit` of every other split by its name. Prints the first prompt."""
    train = encode_prompts(data.train, subwords, max_source_length, max_length, "train")
    held_out: dict[str, tuple[Prompt, ...]] = {}
    for name, examples in {"valid": data.valid, "test": data.test, **data.extra}.items():
        if name == "test" and examples == data.valid:  # data with only a test split is evaluated once
            held_out[name] = held_out["valid"]
        else:
            held_out[name] = tuple(encode_prompts(examples[:eval_limit], subwords, max_source_length, max_length, name))
    show_first((train or held_out["test"])[0])
    return train, held_out
