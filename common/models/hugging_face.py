"""A pretrained Hugging Face encoder-decoder as a generator."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from common import ranks
from common.checkpoint import Checkpoint
from common.data.subwords import Subwords
from common.errors import InputError, require
from common.hub import load_model, loading
from common.models import lora
from common.models.generator import NEVER, Generator, Tensors
from common.padding import END, FIRST_WORD, PAD, START, trim

_ROWS = 32  # outputs that are decoded at once, where no flag says how many


def _opening(network: Any, subwords: Subwords) -> list[int]:
    """The model's ids that its decoder reads before it writes: its start token, and in some a language tag."""
    start = getattr(network.config, "decoder_start_token_id", None)
    empty_output = subwords.tokenizer(text_target="").input_ids
    if subwords.target_tag is not None and empty_output[-1] == subwords.target_tag:
        return [subwords.target_tag]  # mBART, whose tag closes the labels and starts the decoder
    if start is None:  # mBART-50 and T5Gemma work it out from the labels
        labels = torch.tensor([[*empty_output, subwords.tokenizer.eos_token_id]])
        start = int(network.prepare_decoder_input_ids_from_labels(labels)[0, 0])
    if subwords.target_tag is None:
        return [start]
    return [start, subwords.target_tag]


def _forbidden(network: Any, subwords: Subwords) -> Tensor:
    """Which of the model's ids [V] would vanish from the text: special ones, and those past the tokeniser's last."""
    tokenizer = subwords.tokenizer
    forbidden = torch.arange(network.get_output_embeddings().out_features) >= len(tokenizer)
    forbidden[tokenizer.all_special_ids] = True
    forbidden[tokenizer(text_target="").input_ids] = False  # BART, for one, opens every output with a special token
    forbidden[subwords.language_ids] = True
    forbidden[tokenizer.eos_token_id] = True  # END stands for it
    return forbidden


def _freeze_position_tables(network: Any) -> None:
    """Sinusoidal tables, such as Marian's, are constants, but `from_pretrained` leaves them trainable."""
    for module in network.modules():
        if "Sinusoidal" in type(module).__name__:
            module.requires_grad_(False)
    network._keys_to_ignore_on_save = None  # earlier releases trained them, so an export must hold them


def as_cache(state: Tensors, kind: str) -> Any:
    """The library's cache, from the keys and values that `as_state` took out of it."""
    transformers = require("transformers", "pretrained")
    cache = transformers.DynamicCache()
    while f"{kind} keys {len(cache.layers)}" in state:
        layer = transformers.DynamicLayer()
        layer.keys = state[f"{kind} keys {len(cache.layers)}"]
        layer.values = state[f"{kind} values {len(cache.layers)}"]
        layer.is_initialized = True
        cache.layers.append(layer)
    return cache


def as_state(cache: Any, kind: str) -> Tensors:
    """A cache's tensors, whose rows the decoders can repeat and reorder. `kind` is "self" or "cross"."""
    state = {}
    for i, layer in enumerate(cache.layers):
        state[f"{kind} keys {i}"] = layer.keys
        state[f"{kind} values {i}"] = layer.values
    return state


class Pretrained(Generator):
    """With `init`, the weights are yet to be restored from it, and nothing is downloaded unless it holds only LoRA."""

    _AUTO_CLASS = "AutoModelForSeq2SeqLM"
    never: Tensor

    def __init__(self, subwords: Subwords, init: Checkpoint | None) -> None:
        super().__init__()
        self.subwords = subwords
        if subwords.ends and self._AUTO_CLASS == Pretrained._AUTO_CLASS:
            name = type(self).__name__
            raise InputError(f"--model {subwords.model} has no encoder, so {name} must derive from DecoderOnly")

        if subwords.lora:
            self.network = load_model(self._AUTO_CLASS, subwords.lora["base"], "--model").train()
            self._base_checksum = lora.checksum(self.network)
            with loading("--model", subwords.model):
                lora.add_adapters(self.network, subwords.lora["rank"])
        elif init:
            with loading("--model", subwords.model) as transformers:
                kind = getattr(transformers, self._AUTO_CLASS)
                self.network = kind.from_config(subwords.config, dtype=torch.float32, trust_remote_code=False)
            self._untie(init.states.get("generator", {}))
        else:
            self.network = load_model(self._AUTO_CLASS, subwords.model, "--model").train()
        _freeze_position_tables(self.network)

        never = pad(self._set_up_decoder(), (FIRST_WORD, 0))
        self.register_buffer("never", NEVER * never, persistent=False)

        # Its name differs between versions of transformers, and the wrong one would be ignored without an error.
        arguments = inspect.signature(self.network.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"

    def _set_up_decoder(self) -> Tensor:
        """Find how an output opens and ends. Returns which of the model's ids [V] are never written."""
        self._opening = _opening(self.network, self.subwords)
        self._end = self.subwords.tokenizer.eos_token_id
        return _forbidden(self.network, self.subwords)

    def set_speed(self, bf16: bool, graphs: bool) -> None:
        """Frozen weights in bfloat16 take half the memory. There are no graphs, as the library's cache grows."""
        if bf16 and self.subwords.lora:
            for weight in self.parameters():
                if not weight.requires_grad:
                    weight.data = weight.data.bfloat16()

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """With LoRA, only the adapters, and a checksum of the weights that they adapt."""
        state = super().state_dict(*arguments, **options)
        if not self.subwords.lora:
            return state
        adapters = {name: weight for name, weight in state.items() if ".lora_" in name}
        return adapters | {"base_checksum": self._base_checksum}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if not self.subwords.lora:
            return super().load_state_dict(state_dict, strict, assign)
        adapters = dict(state_dict)
        if adapters.keys() != self.state_dict().keys():
            raise ValueError("other LoRA adapters")
        if adapters.pop("base_checksum") != self._base_checksum:
            raise InputError(
                f"--model {self.subwords.lora['base']}: its weights have changed since the checkpoint's LoRA adapters "
                "were trained on them. Put the old ones back, or start from the run's export, its model/ folder"
            )
        return super().load_state_dict(adapters, strict=False, assign=assign)

    def _untie(self, saved: Tensors) -> None:
        """Flan-T5's configuration ties the output layer to the word vectors, though its weights differ."""
        layer = self.network.get_output_embeddings()
        names = [name for name, weight in self.named_parameters(remove_duplicate=False) if weight is layer.weight]
        words = saved.get(names[0])
        output = saved.get(names[-1])
        if words is not None and output is not None and not torch.equal(words, output):
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())

    def _ids(self, tokens: Tensor) -> Tensor:
        """Our ids as the model's."""
        ids = (tokens.long() - FIRST_WORD).clamp(min=0)
        ids = ids.masked_fill(tokens == START, self._opening[-1])
        return ids.masked_fill(tokens == END, self._end)

    def encode(self, inputs: Tensor) -> Tensors:
        inputs = trim(inputs)
        mask = inputs != PAD
        encoded = self.network.get_encoder()(input_ids=self._ids(inputs), attention_mask=mask)
        return {"states": encoded.last_hidden_state, "mask": mask}

    def _decode(self, memory: Tensors, previous: Tensor, cache: Any, from_start: bool) -> Tensor:
        """The model's logits [N, T, V]."""
        ids = self._ids(previous)
        if from_start and len(self._opening) == 2:
            ids = pad(ids, (1, 0), value=self._opening[0])
        output = self.network(
            encoder_outputs=require("transformers.modeling_outputs", "pretrained").BaseModelOutput(memory["states"]),
            attention_mask=memory["mask"],
            decoder_input_ids=ids,
            use_cache=cache is not None,
            **{self._cache_argument: cache},
        )
        return output.logits[:, -previous.shape[1] :]

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: int) -> tuple[Tensor, Tensors]:
        own = as_cache(state, "self")
        cross = as_cache(state, "cross")
        cache = require("transformers", "pretrained").EncoderDecoderCache(own, cross)
        logits = self._decode(memory, previous[:, None], cache, from_start=not state)
        return self.to_logits({"logits": logits[:, 0]}), as_state(own, "self") | as_state(cross, "cross")

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        return {"logits": self._decode(memory, previous, None, from_start=True)}

    def to_logits(self, outputs: Tensors) -> Tensor:
        """Our special tokens go in front. The end moves to END, and the other three are impossible."""
        before, end, after = outputs["logits"].tensor_split([self._end, self._end + 1], -1)
        never = torch.full_like(end, NEVER)
        return torch.cat([never, never, end, never, before, never, after], -1)

    def _warn_of_repeats(self) -> None:
        print("Warning: the exported model may repeat tokens. Its generation config cannot express --mask-repeats")

    def _generation_options(self, forbidden: list[int], max_length: int | None, mask_repeats: bool) -> dict[str, Any]:
        """The part of the generation config that depends on the kind of model."""
        options = {
            "decoder_start_token_id": self._opening[0],
            "eos_token_id": self._end,
            "pad_token_id": self.subwords.tokenizer.pad_token_id,
            "suppress_tokens": forbidden,
        }
        if len(self._opening) == 2:
            # The language tag is forced once, as a token more. A bad word gives way to that; a suppressed one does not.
            tag = self._opening[1]
            forbidden.remove(tag)
            options |= {"forced_bos_token_id": tag, "bad_words_ids": [[tag]]}
            if max_length:
                options["max_new_tokens"] = max_length + 1
        if mask_repeats and self._opening[0] in forbidden:
            options["no_repeat_ngram_size"] = 1
        elif mask_repeats:  # the ban would cover the start token, which is also BART's end
            self._warn_of_repeats()
        return options

    def _generation_config(self, beam_size: int, max_length: int | None, mask_repeats: bool) -> Any:
        """Our decoders' rules. The base model's own, such as a minimum length or an n-gram ban, are left out."""
        forbidden = self.never[FIRST_WORD:].nonzero()[:, 0].tolist()
        forbidden.remove(self._end)
        options: dict[str, Any] = {"num_beams": beam_size, "max_new_tokens": max_length}
        if beam_size > 1:
            options |= {"length_penalty": 0.0, "renormalize_logits": True}
        options |= self._generation_options(forbidden, max_length, mask_repeats)
        return require("transformers", "pretrained").GenerationConfig(**options)

    def export(
        self, folder: Path, beam_size: int = 1, max_length: int | None = None, mask_repeats: bool = False
    ) -> None:
        """Save it so that `from_pretrained` loads it, and `generate` decodes as `beam_search` with these arguments.

        LoRA adapters are merged into those weights. They also go alone into `folder`/adapter, for peft.
        """
        if ranks.rank():
            return
        self.network.generation_config = self._generation_config(beam_size, max_length, mask_repeats)

        # Tied weights must stay one tensor on the host, or they would be saved twice.
        weights = self.network.state_dict(keep_vars=True)
        on_host = {id(weight): weight.detach().cpu().float() for weight in weights.values()}
        state = {name: on_host[id(weight)] for name, weight in weights.items()}
        try:
            if self.subwords.lora:
                state = lora.merged(self.network, state)
                lora.save_adapters(self.network, folder / "adapter", self.subwords.lora["base"])
            self.network.save_pretrained(folder, state_dict=state)
            self.subwords.tokenizer.save_pretrained(folder)
        except Exception as error:  # safetensors has an error class of its own
            raise InputError(f"{folder}: cannot write it ({error})") from error


def rows_at_once(model: Generator, most: int, in_training: int | None = None) -> int:
    """How many outputs to decode at once in an evaluation. A small generator takes the `most`.

    A pretrained one takes no more than it samples at once `in_training`, so that the micro-batch bounds its memory.
    """
    if not isinstance(model, Pretrained):
        return most
    return min(most, in_training or _ROWS)
