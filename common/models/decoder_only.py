"""A pretrained Hugging Face decoder-only model as a generator.

The memory is the prompt's keys and values. They are computed once, with gradients, and all its samples share them.
The model is given one flat list of tokens with their positions, so on a CPU it spends nothing on padding. Only
attention needs to know the rows, and it is replaced by ours.

Shapes: N rows, S tokens in a prompt, T tokens that are read now, L keys, M listed tokens, H heads of D values.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from common import padding
from common.checkpoint import Checkpoint
from common.data.subwords import Subwords
from common.errors import InputError, require
from common.models.generator import NEVER, Position, Tensors, frozen
from common.models.hugging_face import Pretrained
from common.padding import END, FIRST_WORD, PAD, START, OneStep, Packing

_HIDDEN = 2**30  # as a key's position, it comes after every query
_WINDOW_IN_MASK = ("doge", "llama4_text", "phimoe", "qwen2_moe")  # these tell only their own masks of their windows

# A name such as "keys 3", and those of the new tokens [N, H, T, D] -> all that these attend to [N, H, L, D]
_Join = Callable[[str, Tensor], Tensor]


class _Attention:
    """Causal attention for every layer of one pass. `distances` [N, T, L] are how far each key precedes each query."""

    def __init__(self, distances: Tensor, packing: Packing, join: _Join) -> None:
        self._distances = distances
        self._packing = packing
        self._join = join
        self._masks: dict[int | None, Tensor] = {}
        self._layer = 0

    def _mask(self, window: int | None, group: int) -> Tensor:
        if window not in self._masks:
            visible = self._distances >= 0
            if window:
                visible &= self._distances < window
            self._masks[window] = visible.repeat(1, group, 1)[:, None]  # [N, 1, group * T, L]
        return self._masks[window]

    def _by_row(self, x: Tensor) -> Tensor:
        """[1, H, M, D] -> [N, H, T, D]"""
        return self._packing.unpack(x[0].transpose(0, 1)).transpose(1, 2)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        """[1, H, M, D] -> [1, M, H, D]"""
        queries = self._by_row(queries)
        keys = self._join(f"keys {self._layer}", self._by_row(keys))
        values = self._join(f"values {self._layer}", self._by_row(values))
        self._layer += 1

        # A group of query heads that shares its keys goes as one head with more queries. So no key is copied.
        rows, heads, steps, _ = queries.shape
        group = heads // keys.shape[1]
        attended = scaled_dot_product_attention(
            queries.reshape(rows, heads // group, group * steps, -1),
            keys,
            values,
            self._mask(options.get("sliding_window"), group),
            dropout_p=options.get("dropout", 0.0),
            scale=options.get("scaling"),
        )
        attended = attended.reshape(rows, heads, steps, -1).transpose(1, 2)
        return self._packing.pack(attended)[None]


_attention: ContextVar[_Attention] = ContextVar("attention")


def _attend(
    _layer: object, query: Tensor, key: Tensor, value: Tensor, *_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """An attention function as transformers calls it."""
    return _attention.get()(query, key, value, options), None


class _SharedOpening(Packing):
    """Lists only once the tokens with which a prompt opens like the first, such as a chat template's system message."""

    def __init__(self, prompts: Tensor) -> None:
        self._shared = (prompts == prompts[:1]).cumprod(1).bool()  # [N, S]
        self._shared[0] = False
        super().__init__((prompts != PAD) & ~self._shared)

    def unpack(self, x: Tensor) -> Tensor:
        x = super().unpack(x)  # [N, S, H, D]
        return torch.where(self._shared[..., None, None], x[:1], x)


class DecoderOnly(Pretrained):
    """START stands for the prompt's last token, which is read again as the first step.

    END is the tokeniser's end token. The model's other end tokens are written like words, and then END must follow.
    """

    _AUTO_CLASS = "AutoModelForCausalLM"
    _other_ends: Tensor

    def __init__(self, subwords: Subwords, init: Checkpoint | None) -> None:
        super().__init__(subwords, init)
        other_ends = torch.tensor(subwords.ends[1:], dtype=torch.long) + FIRST_WORD
        self.register_buffer("_other_ends", other_ends, persistent=False)
        require("transformers", "pretrained").AttentionInterface.register("seqrl", _attend)
        if not init:
            self._check_against_plain_forward()

    def _set_up_decoder(self) -> Tensor:
        self._end = self.subwords.ends[0]
        forbidden = torch.arange(self.network.get_output_embeddings().out_features) >= len(self.subwords.tokenizer)
        forbidden[self._end] = True  # END stands for it
        return forbidden

    def _check_against_plain_forward(self) -> None:
        """Refuse a model whose tokens meet outside attention, as in a recurrence, or that has its own attention."""
        refusal = InputError(
            f"--model {self.subwords.model}: seqrl cannot run this {self.subwords.config.model_type} model. "
            "Name one with plain causal attention, such as HuggingFaceTB/SmolLM2-135M-Instruct"
        )
        config = self.network.config
        window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
        if window and config.model_type in _WINDOW_IN_MASK:  # a short text would not show it
            raise refusal

        allowed = (self.never[FIRST_WORD:] == 0).nonzero()[:, 0]
        words = [i for i in allowed[-100:].tolist() if i not in self.subwords.ends]
        ids = torch.tensor((10 * words)[:10]).view(2, 5)
        prompts = ids[:, :3] + FIRST_WORD
        previous = pad(ids[:, 3:] + FIRST_WORD, (1, 0), value=START)
        packing = Packing(previous != PAD)
        try:
            with frozen(self):
                expected = packing.pack(self.network(input_ids=ids, use_cache=False).logits[:, 2:, allowed])
                logits = self(self.encode(prompts), previous, packing)[:, allowed + FIRST_WORD]
        except Exception as error:  # an architecture that we do not know can raise nearly anything
            raise refusal from error
        if not (logits - expected).abs().max() < 1e-3 * expected.abs().max():
            raise refusal

    def _read(self, ids: Tensor, positions: Tensor, key_positions: Tensor, packing: Packing, join: _Join) -> Tensor:
        """The model's ids and their positions [N, T], and the positions of the keys [N, L] -> last states [M, width]"""
        distances = positions[:, :, None] - key_positions[:, None]
        config = self.network.config
        its_own = config._attn_implementation
        config._attn_implementation = "seqrl"
        outer = _attention.set(_Attention(distances, packing, join))
        try:
            output = self.network.base_model(
                input_ids=packing.pack(ids)[None], position_ids=packing.pack(positions)[None], use_cache=False
            )
        finally:
            _attention.reset(outer)
            config._attn_implementation = its_own
        return output.last_hidden_state[0]

    def encode(self, inputs: Tensor) -> Tensors:
        prompts = padding.trim(inputs)
        ids = (prompts.long() - FIRST_WORD).clamp(min=0)
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        last = (prompts != PAD).sum(1, keepdim=True) - 1  # [N, 1]
        memory = {
            "last id": ids.gather(1, last),
            "last position": last,
            "positions": positions.masked_fill(positions >= last, _HIDDEN),
        }

        def remember(name: str, new: Tensor) -> Tensor:
            memory[name] = new.contiguous()
            return memory[name]

        packing = _SharedOpening(prompts) if padding.reads_are_free(prompts) else Packing(prompts != PAD)
        self._read(ids, positions, positions, packing, remember)
        return memory

    def _continue(self, memory: Tensors, previous: Tensor, steps: int, packing: Packing, join: _Join) -> Tensor:
        """What `head` reads after `previous` [N, T], which are the latest of so many `steps`: [M, width + 1]."""
        ids = (previous.long() - FIRST_WORD).clamp(min=0)
        ids = torch.where(previous == START, memory["last id"], ids)
        positions = memory["last position"] + torch.arange(steps, device=ids.device)  # [N, steps]
        key_positions = torch.cat([memory["positions"], positions], 1)
        states = self._read(ids, positions[:, -ids.shape[1] :], key_positions, packing, join)

        has_ended = (previous[..., None] == self._other_ends).any(2)
        return torch.cat([states, packing.pack(has_ended)[:, None]], 1)

    def head(self, outputs: Tensor) -> Tensor:
        logits = super().head(outputs[:, :-1])
        if len(self._other_ends):
            has_ended = outputs[:, -1:] > 0
            is_end = torch.arange(logits.shape[1], device=logits.device) == END
            logits = logits.masked_fill(has_ended & ~is_end, NEVER)
        return logits

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        """The prompt's keys and values, with room for the output's."""
        cached = [name for name in memory if name.startswith(("keys", "values"))]
        return {name: pad(memory[name], (0, 0, 0, max_length)) for name in cached}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        steps = int(position) + 1
        filled = memory["positions"].shape[1] + steps

        def append(name: str, new: Tensor) -> Tensor:
            state[name][:, :, filled - 1 : filled] = new
            return state[name][:, :, :filled]

        outputs = self._continue(memory, previous[:, None], steps, OneStep(previous), append)
        return self.head(outputs), state

    def outputs(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        def after_prompt(name: str, new: Tensor) -> Tensor:
            return torch.cat([memory[name], new], 2)

        return self._continue(memory, previous, previous.shape[1], packing, after_prompt)

    def _generation_options(self, forbidden: list[int], max_length: int | None, mask_repeats: bool) -> dict[str, Any]:
        if mask_repeats:  # a ban would cover the prompt's tokens too
            self._warn_of_repeats()
        return {"eos_token_id": self.subwords.ends, "pad_token_id": self._end, "suppress_tokens": forbidden or None}


def pretrained_class(subwords: Subwords) -> type[Pretrained]:
    """The generator for this kind of model."""
    return Pretrained if subwords.config.is_encoder_decoder else DecoderOnly
