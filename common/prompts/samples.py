"""An output of the model, and the settings that sampling and scoring share. All ids are the model's own."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

from common.data.batches import Example
from common.data.chats import Chat, user_message
from common.data.subwords import Subwords
from common.data.templates import TEXT_MARK
from common.hub import Network

Inputs = dict[str, Any]  # keyword arguments for the model's `forward`


@dataclass(frozen=True)
class Decoding:
    """How outputs are written. `prepare_decoding` makes one, and `dataclasses.replace` changes it."""

    subwords: Subwords
    max_length: int  # the most tokens that one call of `sample` or `extend` adds to an output
    temperature: float  # 0 is greedy
    ends: list[int]  # the ids that end an output
    forbidden: Tensor  # the ids that are never written
    decoder_opening: list[int]  # what an encoder-decoder's decoder reads first. Other models have none
    use_cache: bool = False
    use_cpu_copy: bool = False
    cuda_graphs: bool = False
    longest_packed_row: int = 0  # outputs can be scored side by side in a row of at most so many tokens


@dataclass(frozen=True)
class Sample:
    """A prompt, and the tokens that follow it."""

    example: Example  # the row of data, as a reward gets it
    prompt_ids: list[int]
    photo_inputs: Inputs = field(default_factory=dict)  # what else the model is given for a prompt with photos
    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)  # True for each of `ids` that counts in the loss
    log_probs: list[float] = field(default_factory=list)  # of each of `ids` when it was sampled, or else 0

    def followed_by(self, ids: list[int], in_loss: bool, log_probs: list[float] | None = None) -> Self:
        """A longer sample. A tool's reply, say, is added with `in_loss=False`."""
        return replace(
            self,
            ids=self.ids + ids,
            mask=self.mask + [in_loss] * len(ids),
            log_probs=self.log_probs + (log_probs or [0.0] * len(ids)),
        )

    def with_reply(self, text: str, decoding: Decoding, role: str = "user") -> Self:
        """End the model's turn, add a message in the chat template, and open its next turn, all outside the loss."""
        turns = [user_message("?"), {"role": "assistant", "content": TEXT_MARK}, {"role": role, "content": text}]
        _, _, rendered = decoding.subwords.render(Chat(turns)).partition(TEXT_MARK)
        ids = decoding.subwords.tokenizer(rendered, add_special_tokens=False).input_ids
        if ids[0] in decoding.ends and not self.is_truncated(decoding):  # the model has written that itself
            ids = ids[1:]
        return self.followed_by(ids, in_loss=False)

    def is_truncated(self, decoding: Decoding) -> bool:
        return self.ids[-1] not in decoding.ends

    def text(self, decoding: Decoding) -> str:
        """All that follows the prompt, without end tokens. A caption is stripped of the spaces around it."""
        text = decoding.subwords.decode(self.ids)
        return text.strip() if decoding.subwords.processor else text


def accepted(model: Network, **inputs: Any) -> Inputs:
    """Those of the inputs that the model's `forward` names. It would ignore any other without an error."""
    names = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in names}


def rope_switch(model: Network) -> float:
    """LongRoPE and dynamic RoPE change all positions in a pass that is longer than this, which a cache would miss."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("longrope", "dynamic"):
        return rope.get("original_max_position_embeddings", config.max_position_embeddings)
    return float("inf")
