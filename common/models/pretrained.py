"""Hugging Face models as generators, through the library's own `forward` and cache.

A generator's tokens are our ids, which shifted_ids.py explains. What goes into the network is in the model's own.
"""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from common import ranks
from common.checkpoint import Checkpoint
from common.data.batches import Tensors
from common.data.subwords import Subwords
from common.errors import warn
from common.hub import loading
from common.models.export import export
from common.models.generator import MASKED_LOGIT, Generator, frozen
from common.models.hugging_face import Weights, decoder_opening, forbidden_tokens, load_network
from common.models.shifted_ids import ShiftedIds
from common.padding import END, FIRST_WORD, PAD, START, trim, without_end


class _Cache:
    """The library's cache, as a part of a generator's state. Beam search reorders a state with `index_select`."""

    contents: Any = None

    def index_select(self, _: int, rows: Tensor) -> "_Cache":
        self.contents.reorder_cache(rows)
        return self


class Pretrained(Weights, Generator):
    """An encoder-decoder, and the base class of `DecoderOnly`. `network` is the library's model."""

    logit_mask: Tensor

    def __init__(self, subwords: Subwords, start: Checkpoint | None = None, bf16: bool = False) -> None:
        super().__init__(load_network(subwords, start, bf16).train())
        self.subwords = subwords
        self.ids = ShiftedIds(subwords)
        with loading("--model", subwords.model):
            forbidden = forbidden_tokens(self.network, subwords)
            self._opening = decoder_opening(self.network, subwords) if subwords.config.is_encoder_decoder else []
        forbidden[subwords.end] = True  # END stands for it
        self.register_buffer("logit_mask", MASKED_LOGIT * pad(forbidden, (FIRST_WORD, 0)), persistent=False)

        # The cache's name differs between models, and a wrong one would be ignored without an error.
        self._arguments = set(inspect.signature(self.network.forward).parameters)
        self._cache_argument = min(self._arguments & {"cache", "cache_params", "past_key_values"}, default="cache")
        self._uses_cache = False  # until `set_speed` has tried it

    def set_speed(self, bf16: bool, graphs: bool) -> None:
        """Decode with the cache if that agrees with the plain pass. There are no CUDA graphs."""
        self.bf16 = bf16
        with loading("--model", self.subwords.model), frozen(self), ranks.without_tf32():
            self._uses_cache = self._cache_agrees()
        if not self._uses_cache:
            warn(
                f"--model {self.subwords.model}: in a trial, its cache did not give the logits of its plain pass. "
                "So decoding reads the whole text again for each token, which is slow"
            )

    def _cache_agrees(self) -> bool:
        """Try it for three steps, on two inputs of unequal lengths. The second has two outputs."""
        words = FIRST_WORD + (self.logit_mask[FIRST_WORD:] == 0).nonzero()[-100:, 0]
        words = words[~torch.isin(words - FIRST_WORD, words.new_tensor(self.subwords.ends))]
        inputs = words[-8:].view(2, 4).clone()
        inputs[1, 2:] = PAD
        previous = pad(words[:6].view(3, 2), (1, 0), value=START)
        memory = self.encode(inputs[[0, 1, 1]])
        plain = self(memory, previous)[..., words].float()

        self._uses_cache = True
        try:
            stepped = Generator.outputs(self, memory, previous)["logits"][..., words]
        except Exception:  # a cache that we do not know can raise nearly anything
            return False
        is_halved = any(weight.dtype == torch.bfloat16 for weight in self.parameters())
        tolerance = 0.1 if is_halved else 1e-3
        return bool((stepped - plain).abs().max() < tolerance * plain.abs().max())

    def export(self, folder: Path, beam_size: int, max_length: int, mask_repeats: bool, merged: bool = True) -> None:
        """Save the network for its own library. It then stays on the host, with any adapters merged in."""
        export(self.network, self.subwords, folder, max_length, beam_size, mask_repeats, merged)

    def _own_ids(self, tokens: Tensor) -> Tensor:
        """Our ids as the model's. PAD and START become 0, which callers mask or replace."""
        ids = (tokens - FIRST_WORD).clamp(min=0)
        return ids.masked_fill(tokens == END, self.subwords.end)

    def _call(self, cache: _Cache | None, **inputs: Any) -> Tensor:
        """The network's logits. With a cache, it reads on from there."""
        if not cache:
            return self.network(**inputs, use_cache=False).logits
        inputs[self._cache_argument] = cache.contents
        output = self.network(**inputs, use_cache=True)
        cache.contents = next(value for value in output.values() if hasattr(value, "reorder_cache"))
        return output.logits

    def encode(self, inputs: Tensor) -> Tensors:
        inputs = trim(inputs)
        mask = (inputs != PAD).long()
        encoded = self.network.get_encoder()(input_ids=self._own_ids(inputs), attention_mask=mask)
        self._encoder_output_class = type(encoded)
        return {"states": encoded.last_hidden_state, "mask": mask}

    def _decode(self, memory: Tensors, previous: Tensor, position: int, cache: _Cache | None) -> Tensors:
        """The `outputs` after `previous` [N, T], the first of which is at `position`."""
        ids = self._own_ids(previous).masked_fill(previous == START, self._opening[-1])
        if position == 0 and len(self._opening) == 2:
            ids = pad(ids, (1, 0), value=self._opening[0])
        encoded = self._encoder_output_class(last_hidden_state=memory["states"])
        logits = self._call(cache, encoder_outputs=encoded, attention_mask=memory["mask"], decoder_input_ids=ids)
        return {"logits": logits[:, -previous.shape[1] :]}

    def start(self, memory: Tensors, max_length: int) -> Any:
        return {"cache": _Cache()} if self._uses_cache else {}

    def step(self, memory: Tensors, state: Any, previous: Tensor, position: int) -> tuple[Tensor, Any]:
        previous = previous[:, None]
        if "cache" in state:
            outputs = self._decode(memory, previous, position, state["cache"])
        else:
            written = torch.cat([state["written"], previous], 1) if position else previous
            state = {"written": written}
            outputs = self.outputs(memory, written)
        last = {name: x[:, -1] for name, x in outputs.items()}
        return self.to_logits(last), state

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        return self._decode(memory, previous, 0, None)

    def to_logits(self, outputs: Tensors) -> Tensor:
        """Our four special tokens go in front. The end token's logit moves to END, and the other three get none."""
        place = self.subwords.end
        before, end, after = outputs["logits"].tensor_split([place, place + 1], -1)
        never = torch.full_like(end, MASKED_LOGIT)
        return torch.cat([never, never, end, never, before, never, after], -1)


def _move_to_end(tokens: Tensor, chosen: Tensor) -> Tensor:
    """In each row, the chosen tokens go after the others. Both keep their order."""
    return tokens.gather(1, chosen.argsort(dim=1, stable=True))


class DecoderOnly(Pretrained):
    """The memory is the prompt, which scoring reads again with each output. START stands for the prompt's last token.

    END is the model's first end token. Its other end tokens are written like words, and then END is certain.
    """

    _other_ends: Tensor

    def __init__(self, subwords: Subwords, start: Checkpoint | None = None, bf16: bool = False) -> None:
        super().__init__(subwords, start, bf16)
        other_ends = torch.tensor(subwords.ends[1:], dtype=torch.long) + FIRST_WORD
        self.register_buffer("_other_ends", other_ends, persistent=False)

        # In a pass that is longer than this, LongRoPE and dynamic RoPE encode every position differently.
        self._rope_limit = torch.inf
        rope = getattr(subwords.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") in ("longrope", "dynamic"):
            self._rope_limit = rope.get("original_max_position_embeddings", subwords.positions)

    def encode(self, inputs: Tensor) -> Tensors:
        return {"prompts": trim(inputs)}

    def start(self, memory: Tensors, max_length: int) -> Any:
        if memory["prompts"].shape[1] + max_length > self._rope_limit:  # the cached positions would be out of date
            return {}
        return super().start(memory, max_length)

    def _decode(self, memory: Tensors, previous: Tensor, position: int, cache: _Cache | None) -> Tensors:
        prompts = memory["prompts"]
        if cache and position:
            logits = self._cached_step(prompts, previous, position, cache)
        elif cache:  # read each prompt once, and repeat its cache for its samples
            distinct, rows = prompts.unique_consecutive(return_inverse=True, dim=0)
            logits = self._cached_step(distinct, previous, position, cache)[rows]
            cache.index_select(0, rows)
        elif prompts.shape[1] + previous.shape[1] > self._rope_limit:  # the other rows' lengths must play no part
            logits = torch.cat(list(map(self._plain_pass, prompts.split(1), previous.split(1))))
        else:
            logits = self._plain_pass(prompts, previous)
        return {"logits": logits, "has ended": torch.isin(previous, self._other_ends)}

    def _accepted(self, **options: Tensor) -> Tensors:
        """Those of the options that the network's `forward` takes."""
        return {name: value for name, value in options.items() if name in self._arguments}

    def _cached_step(self, prompts: Tensor, previous: Tensor, position: int, cache: _Cache) -> Tensor:
        """The first step reads the prompts. Their padding goes to the left, so that each output follows directly."""
        prompts = _move_to_end(prompts, prompts != PAD)
        ids = self._own_ids(previous if position else prompts)
        mask = pad((prompts != PAD).long(), (0, position), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)

        # A tensor picks the last column. The number 1 would slice, and torch then copies a frozen output layer.
        options = self._accepted(position_ids=positions[:, -ids.shape[1] :], logits_to_keep=ids.new_full((1,), -1))
        return self._call(cache, input_ids=ids, attention_mask=mask, **options)[:, -1:]

    def _plain_pass(self, prompts: Tensor, previous: Tensor) -> Tensor:
        """Each output follows its prompt. The padding comes last, where no causal model sees it."""
        tokens = torch.cat([prompts, without_end(previous[:, 1:])], 1)
        tokens = trim(_move_to_end(tokens, tokens == PAD))
        length = tokens.shape[1]
        prompt_ends = (prompts != PAD).sum(1, keepdim=True) - 1
        options = self._accepted(logits_to_keep=torch.arange(int(prompt_ends.min()), length, device=tokens.device))
        logits = self._call(None, input_ids=self._own_ids(tokens), **options)

        # Each row's logits, from its prompt's last token on. Columns count from the right, as the first may be cut.
        columns = prompt_ends + torch.arange(previous.shape[1], device=tokens.device)
        columns = columns.clamp(max=length - 1) - length
        rows = torch.arange(len(tokens), device=tokens.device)
        return logits[rows[:, None], columns]

    def to_logits(self, outputs: Tensors) -> Tensor:
        logits = super().to_logits(outputs)
        if len(self._other_ends):
            is_end = torch.arange(logits.shape[-1], device=logits.device) == END
            logits = logits.masked_fill(outputs["has ended"][..., None] & ~is_end, MASKED_LOGIT)
        return logits


def pretrained_generator(subwords: Subwords, start: Checkpoint | None = None, bf16: bool = False) -> Pretrained:
    """The generator for this kind of model."""
    kind = Pretrained if subwords.config.is_encoder_decoder else DecoderOnly
    return kind(subwords, start, bf16)
