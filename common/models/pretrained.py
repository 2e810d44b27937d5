"""Hugging Face models as generators, through the library's own `forward` and cache, and with LoRA through peft."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from common import ranks
from common.checkpoint import Checkpoint
from common.data.batches import Tensors
from common.data.subwords import VLM_CLASS, Subwords
from common.errors import InputError, require
from common.files import writing
from common.hub import load_model, loading
from common.models.generator import MASKED_LOGIT, Generator, frozen
from common.padding import END, FIRST_WORD, PAD, START, trim, without_end

_ADAPTER = "default"  # peft's name for a network's only adapter


def checksum(weights: Iterable[Tensor]) -> Tensor:
    total = torch.tensor(0)
    for weight in weights:
        bits = weight.float().view(torch.int32)
        total += bits.sum(dtype=torch.int32).cpu()
    return total


def _add_adapters(network: Any, part: nn.Module, rank: int) -> None:
    """LoRA (Hu et al., 2021) on the part's linear layers, but the output layer. The scale is 1, and they start at 0."""
    peft = require("peft")
    transposed = require("transformers.pytorch_utils").Conv1D  # GPT-2's linear layer
    kinds = nn.Linear | transposed
    linear = {layer for layer in part.modules() if isinstance(layer, kinds)}
    layers = {name: layer for name, layer in network.named_modules() if layer in linear}

    # The kernels of state-space layers read some weights directly, and would pass their adapters by.
    left_out = [network.get_output_embeddings()]
    for layer in network.modules():
        if hasattr(layer, "conv1d"):
            left_out += [getattr(layer, name, None) for name in ("dt_proj", "out_proj")]
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=[name for name, layer in layers.items() if layer not in left_out],
        task_type="SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(layer, transposed) for layer in layers.values()),
    )
    peft.inject_adapter_in_model(config, network, _ADAPTER)


def _merge_adapters(network: Any) -> Any:
    """In place. It then computes the same without them."""
    for name, layer in reversed(list(network.named_modules())):
        if hasattr(layer, "lora_A"):
            layer.merge()
            network.set_submodule(name, layer.base_layer)
    return network


def _move_to_end(tokens: Tensor, chosen: Tensor) -> Tensor:
    """In each row, the chosen tokens go after the others. Both keep their order."""
    return tokens.gather(1, chosen.argsort(dim=1, stable=True))


def last_position(ids: Tensor) -> Tensor:
    """For `logits_to_keep`. The number 1 would slice, and torch then copies a frozen output layer for each row."""
    return ids.new_full((1,), -1)


class HeldCache:
    """The library's cache as a part of a generator's state, whose rows beam search reorders. `network` fills it."""

    def __init__(self, network: Any, cache: Any = None) -> None:
        self.network = network
        self.cache = cache

    def index_select(self, _: int, rows: Tensor) -> "HeldCache":
        self.cache.reorder_cache(rows)
        return self


class Pretrained(Generator):
    """An encoder-decoder. With `init`, its weights are yet to be restored, and only LoRA's base model is downloaded."""

    logit_mask: Tensor

    def __init__(self, subwords: Subwords, init: Checkpoint | None, bf16: bool = False) -> None:
        super().__init__()
        self.subwords = subwords
        self.auto_class = subwords.auto_class
        with loading("--model", subwords.model) as transformers:
            if subwords.lora:
                self._load_with_adapters(bf16)
            elif init:
                kind = getattr(transformers, self.auto_class)
                self.network = kind.from_config(subwords.config, dtype=torch.float32, trust_remote_code=False)
                self._untie(init.states.get("generator", {}))
            else:
                self.network = load_model(self.auto_class, subwords.model).requires_grad_()
            self.train()

            # Sinusoidal tables, such as Marian's, are constants. Earlier releases trained them, so they are exported.
            for module in self.network.modules():
                if "Sinusoidal" in type(module).__name__:
                    module.requires_grad_(False)
            self.network._keys_to_ignore_on_save = None

            # Ids past the tokeniser's last would vanish from the text, and END stands for the end token.
            vocab_size = len(self.network.get_output_embeddings().weight)
            forbidden = torch.arange(vocab_size) >= len(subwords.tokenizer)
            self._set_up_decoder(forbidden)
            forbidden[subwords.end] = True
            self.register_buffer("logit_mask", MASKED_LOGIT * pad(forbidden, (FIRST_WORD, 0)), persistent=False)

        # The cache's name differs between models and versions, and a wrong one would be ignored without an error.
        self._arguments = set(inspect.signature(self.network.forward).parameters)
        names = self._arguments & {"cache", "cache_params", "past_key_values"}
        self._cache_argument = min(names, default="cache")
        self._caches = False  # until `set_speed` has tried it

    def _load_with_adapters(self, bf16: bool) -> None:
        """With --bf16 the frozen weights take half the memory. Their checksum tells which adapters belong to them."""
        lora = self.subwords.lora
        self.network = load_model(self.auto_class, lora["base"], dtype="auto" if bf16 else torch.float32)
        self._base_checksum = checksum(self.network.parameters())
        part = self.network.get_decoder() if self.auto_class == VLM_CLASS else self.network
        _add_adapters(self.network, part, lora["rank"])
        for weight in self.network.parameters():
            is_halved = bf16 and not weight.requires_grad
            weight.data = weight.data.to(torch.bfloat16 if is_halved else torch.float32)

    def _untie(self, saved: Tensors) -> None:
        """Flan-T5's configuration ties the output layer to the word vectors, though its weights differ."""
        layer = self.network.get_output_embeddings()
        names = [name for name, weight in self.named_parameters(remove_duplicate=False) if weight is layer.weight]
        if {*names} <= saved.keys() and not torch.equal(saved[names[0]], saved[names[-1]]):
            layer.weight = nn.Parameter(layer.weight.detach().clone())

    def _set_up_decoder(self, forbidden: Tensor) -> None:
        """Forbid the special tokens. Find what the decoder reads first: its start token, and in some a language tag."""
        subwords = self.subwords
        empty_output = subwords.tokenizer(text_target="").input_ids
        forbidden[subwords.tokenizer.all_special_ids] = True
        forbidden[empty_output] = False  # BART, for one, opens every output with a special token
        forbidden[list(subwords.language_tags.values())] = True

        start = getattr(self.network.config, "decoder_start_token_id", None)
        self._opening = [] if subwords.target_tag is None else [subwords.target_tag]
        if self._opening and empty_output[-1:] == self._opening:  # mBART's tag closes the labels and starts the decoder
            return
        if start is None:  # mBART-50 and T5Gemma work it out from the labels
            labels = torch.tensor([[*empty_output, subwords.end]])
            start = int(self.network.prepare_decoder_input_ids_from_labels(labels)[0, 0])
        self._opening.insert(0, start)

    def set_speed(self, bf16: bool, graphs: bool) -> None:
        """Decode with the cache only if that agrees with the plain pass, here on two inputs of unequal lengths."""
        self.bf16 = bf16
        words = FIRST_WORD + (self.logit_mask[FIRST_WORD:] == 0).nonzero()[-100:, 0]
        ends = words.new_tensor(self.subwords.ends) + FIRST_WORD
        words = words[~torch.isin(words, ends)]
        previous = pad(words[:4].view(2, 2), (1, 0), value=START)

        with loading("--model", self.subwords.model), frozen(self):
            inputs = self._trial_inputs(words)
            plain = self(self.encode(inputs), previous)[..., words].float()
            self._caches = True
            error = torch.inf
            with suppress(Exception):  # a cache that we do not know can raise nearly anything
                stepped = Generator.outputs(self, self.encode(inputs), previous)
                difference = stepped["logits"][..., words] - plain
                error = float(difference.abs().max() / plain.abs().max())
        self._caches = error < (0.1 if bf16 else 1e-3)

    def _trial_inputs(self, words: Tensor) -> Any:
        inputs = words[-8:].view(2, 4).clone()
        inputs[1, 2:] = PAD
        return inputs

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """With LoRA, only the adapters, and the checksum of the weights that they adapt."""
        state = super().state_dict(*arguments, **options)
        if not self.subwords.lora:
            return state
        adapters = {name: x for name, x in state.items() if ".lora_" in name}
        return adapters | {"base_checksum": self._base_checksum}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if state_dict.keys() != self.state_dict().keys():
            raise ValueError("it has other weights")
        if self.subwords.lora and state_dict["base_checksum"] != self._base_checksum:
            raise InputError(
                f"--model {self.subwords.lora['base']}: its weights have changed since the checkpoint's LoRA adapters "
                "were trained on them. Put the old ones back, or start from the run's export, its model/ folder"
            )
        return super().load_state_dict(state_dict, strict=False)

    def _ids(self, tokens: Tensor) -> Tensor:
        """Our ids as the model's."""
        ids = (tokens - FIRST_WORD).clamp(min=0)
        return ids.masked_fill(tokens == END, self.subwords.end)

    def _call(self, held: HeldCache | None, **inputs: Any) -> Tensor:
        """The network's logits. With a cache, it reads on from there."""
        if not held:
            return self.network(**inputs, use_cache=False).logits
        inputs[self._cache_argument] = held.cache
        output = held.network(**inputs, use_cache=True)
        held.cache = next(value for value in output.values() if hasattr(value, "reorder_cache"))
        return output.logits

    def encode(self, inputs: Tensor) -> Tensors:
        inputs = trim(inputs)
        mask = (inputs != PAD).long()
        encoded = self.network.get_encoder()(input_ids=self._ids(inputs), attention_mask=mask)
        self._encoder_output = type(encoded)
        return {"states": encoded.last_hidden_state, "mask": mask}

    def _decode(self, memory: Tensors, previous: Tensor, position: int, held: HeldCache | None) -> Tensors:
        """The `outputs` after `previous` [N, T], the first of which is at `position`."""
        ids = self._ids(previous).masked_fill(previous == START, self._opening[-1])
        if position == 0 and len(self._opening) == 2:
            ids = pad(ids, (1, 0), value=self._opening[0])
        encoded = self._encoder_output(last_hidden_state=memory["states"])
        logits = self._call(held, encoder_outputs=encoded, attention_mask=memory["mask"], decoder_input_ids=ids)
        return {"logits": logits[:, -previous.shape[1] :]}

    def start(self, memory: Tensors, max_length: int) -> Any:
        return {"cache": HeldCache(self.network)} if self._caches else {}

    def step(self, memory: Tensors, state: Any, previous: Tensor, position: int) -> tuple[Tensor, Any]:
        previous = previous[:, None]
        if "cache" in state:
            outputs = self._decode(memory, previous, position, state["cache"])
        else:  # read all that is written again
            state = {"written": torch.cat([*state.values(), previous], 1)}
            outputs = self.outputs(memory, state["written"])
        last = {name: x[:, -1] for name, x in outputs.items()}
        return self.to_logits(last), state

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        return self._decode(memory, previous, 0, None)

    def to_logits(self, outputs: Tensors) -> Tensor:
        """Our special tokens go in front. The end moves to END, and the other three are impossible."""
        place = self.subwords.end
        before, end, after = outputs["logits"].tensor_split([place, place + 1], -1)
        never = torch.full_like(end, MASKED_LOGIT)
        return torch.cat([never, never, end, never, before, never, after], -1)

    def _generation_config(self, beam_size: int, max_length: int, mask_repeats: bool) -> dict[str, Any]:
        """Our decoders' rules. The base model's own, such as a minimum length or an n-gram ban, are left out."""
        subwords = self.subwords
        forbidden = self.logit_mask[FIRST_WORD:].nonzero()[:, 0].tolist()
        forbidden.remove(subwords.end)
        options: dict[str, Any] = {"num_beams": beam_size, "max_new_tokens": max_length}
        if beam_size > 1:
            options |= {"length_penalty": 0.0, "renormalize_logits": True}
        if subwords.ends:
            options |= {"eos_token_id": subwords.ends, "pad_token_id": subwords.end}
        else:
            start, *tag = self._opening
            options |= {"eos_token_id": subwords.end, "pad_token_id": subwords.tokenizer.pad_token_id}
            options["decoder_start_token_id"] = start
            if tag:  # it is forced once, as a token more. A bad word gives way to that, and a suppressed one does not
                forbidden.remove(*tag)
                options |= {"forced_bos_token_id": tag[0], "bad_words_ids": [tag], "max_new_tokens": max_length + 1}

        # The ban also covers a prompt's tokens, and the start token, which is BART's end.
        if mask_repeats and options.get("decoder_start_token_id") in forbidden:
            options["no_repeat_ngram_size"] = 1
        elif mask_repeats:
            print("Warning: the exported model may repeat tokens. Its generation config cannot express --mask-repeats")
        return options | {"suppress_tokens": forbidden or None}

    def export(self, folder: Path, beam_size: int, max_length: int, mask_repeats: bool) -> None:
        """Save it in float32, so that `from_pretrained` loads it, and `generate` decodes as `beam_search` does.

        LoRA adapters are merged into those weights. They also go alone into `folder`/adapter, for peft.
        """
        if ranks.rank():
            return
        network = copy.deepcopy(self.network).cpu().float()
        options = self._generation_config(beam_size, max_length, mask_repeats)
        network.generation_config = require("transformers").GenerationConfig(**options)
        with writing(folder):
            if self.subwords.lora:
                config = network.peft_config[_ADAPTER]
                config.base_model_name_or_path = self.subwords.lora["base"]
                config.save_pretrained(str(folder / "adapter"))
                weights = require("peft").get_peft_model_state_dict(network, save_embedding_layers=False)
                named = {f"base_model.model.{name}": weight for name, weight in weights.items()}
                require("safetensors.torch").save_file(named, folder / "adapter/adapter_model.safetensors")
            _merge_adapters(network).save_pretrained(folder)
            (self.subwords.processor or self.subwords.tokenizer).save_pretrained(folder)


class DecoderOnly(Pretrained):
    """START stands for the prompt's last token. The model's other end tokens are written like words, before END.

    Where the cache is only keys and values, those of the prompt are the memory. They are computed once, with gradients,
    and all of the prompt's samples share them. Any other model reads the prompt with each sample.
    """

    _other_ends: Tensor

    def _set_up_decoder(self, forbidden: Tensor) -> None:
        other_ends = torch.tensor(self.subwords.ends[1:], dtype=torch.long) + FIRST_WORD
        self.register_buffer("_other_ends", other_ends, persistent=False)
        config = self.network.config.get_text_config()
        layers = require("transformers").DynamicCache(config=config).layers
        kinds = {type(layer).__name__ for layer in layers}
        self._shares = kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}

        # LongRoPE and dynamic RoPE change all positions of a pass that is longer than this. A cache misses that.
        rope = getattr(config, "rope_parameters", None) or {}
        self._switch = None
        if rope.get("rope_type") in ("longrope", "dynamic"):
            self._switch = rope.get("original_max_position_embeddings", self.subwords.positions)
        self.max_length = 0  # of an output, which the task sets

    def set_speed(self, bf16: bool, graphs: bool) -> None:
        """With graphs, decoding uses a static cache, and a copy of the network that has the adapters merged in."""
        super().set_speed(bf16, graphs)
        if self._caches and self._shares and not self._switch and self.network._can_compile_fullgraph:
            Generator.set_speed(self, bf16, graphs)
        if self.captured and self.subwords.lora:
            merged = _merge_adapters(copy.deepcopy(self.network)).eval()
            self._merged = lambda: merged  # as a function, it is no part of the weights, nor of a copy

    def _sampler(self) -> Any:
        if not (self.captured and self.subwords.lora):
            return self.network
        for name, layer in self.network.named_modules():
            if hasattr(layer, "lora_A"):
                merged = layer.base_layer.weight + layer.get_delta_weight(_ADAPTER)
                self._merged().get_submodule(name).weight.copy_(merged)
        return self._merged()

    def _read(self, ids: Tensor, mask: Tensor, first: int, held: HeldCache, keep: Any = 0) -> Tensor:
        """The logits after `ids` [N, T], or those to `keep`. They stand in `mask` from column `first` on."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"position_ids": positions.narrow(1, first, ids.shape[1]), "logits_to_keep": keep}
        inputs = {name: value for name, value in inputs.items() if name in self._arguments}
        return self._call(held, input_ids=ids, attention_mask=mask, **inputs)

    def _read_prompts(self, memory: Tensors, held: HeldCache) -> None:
        """Into the cache, but for their last tokens."""
        self._read(memory["ids"][:, :-1], memory["mask"][:, :-1], 0, held, last_position(memory["ids"]))

    def encode(self, inputs: Tensor) -> Tensors:
        """For the cache, the padding goes to the left, so that every output follows its prompt directly."""
        prompts = self.bucketed(pad(trim(inputs), (0, 1)))
        may_switch = self._switch and prompts.shape[1] + self.max_length > self._switch
        if may_switch or not self._caches:
            return {"prompt": prompts}
        padded = _move_to_end(prompts, prompts != PAD)
        memory = {"prompt": prompts, "ids": self._ids(padded), "mask": (padded != PAD).long()}
        if self._shares:
            held = HeldCache(self.network, require("transformers").DynamicCache())
            self._read_prompts(memory, held)
            for n, layer in enumerate(held.cache.layers):
                memory[f"keys {n}"] = layer.keys
                memory[f"values {n}"] = layer.values
        return memory

    def _prompt_cache(self, memory: Tensors, static_length: int = 0) -> Any:
        transformers = require("transformers")
        cache = transformers.DynamicCache()
        for n in range(sum(name.startswith("keys") for name in memory)):
            if static_length:
                cache.layers.append(transformers.StaticLayer(static_length))
                cache.layers[n].cumulative_length = memory["mask"].new_zeros(())
            cache.update(memory[f"keys {n}"], memory[f"values {n}"], n)
        return cache

    def start(self, memory: Tensors, max_length: int) -> Any:
        if "mask" not in memory:
            return {}
        held = HeldCache(self._sampler())
        if self._shares:
            length = memory["mask"].shape[1] + max_length
            held.cache = self._prompt_cache(memory, length if self.captured else 0)
        else:
            self._read_prompts(memory, held)
        return {"cache": held}

    def _decode(self, memory: Tensors, previous: Tensor, position: int, held: HeldCache | None) -> Tensors:
        has_ended = (previous[..., None] == self._other_ends).any(2)
        return {"logits": self._logits(memory, previous, position, held), "has ended": has_ended}

    def _logits(self, memory: Tensors, previous: Tensor, position: int, held: HeldCache | None) -> Tensor:
        if held:
            ids = torch.where(previous == START, memory["ids"][:, -1:], self._ids(previous))
            mask = pad(memory["mask"], (0, position + previous.shape[1] - 1), value=1)
            return self._read(ids, mask, mask.shape[1] - previous.shape[1], held)
        if self._switch:  # the other rows' lengths must play no part
            rows = zip(memory["prompt"].split(1), previous.split(1), strict=True)
            return torch.cat([self._plain_pass(*row) for row in rows])
        return self._plain_pass(memory["prompt"], previous)

    def _plain_pass(self, prompts: Tensor, previous: Tensor) -> Tensor:
        """Each output follows its prompt, and the padding comes last, where no causal model sees it."""
        tokens = torch.cat([prompts, without_end(previous[:, 1:])], 1)
        tokens = trim(_move_to_end(tokens, tokens == PAD))
        logits = self._call(None, input_ids=self._ids(tokens))

        prompt_ends = (prompts != PAD).sum(1, keepdim=True) - 1
        places = prompt_ends + torch.arange(previous.shape[1], device=tokens.device)
        places = places.clamp(max=tokens.shape[1] - 1)
        return logits.take_along_dim(places[..., None], 1)

    def outputs(self, memory: Tensors, previous: Tensor) -> Tensors:
        held = None
        if "keys 0" in memory:
            held = HeldCache(self.network, self._prompt_cache(memory))
        return self._decode(memory, previous, 0, held)

    def to_logits(self, outputs: Tensors) -> Tensor:
        logits = super().to_logits(outputs)
        if len(self._other_ends):
            is_end = torch.arange(logits.shape[-1], device=logits.device) == END
            logits = logits.masked_fill(outputs["has ended"][..., None] & ~is_end, MASKED_LOGIT)
        return logits


def build_pretrained(generator_class: Any, subwords: Subwords, init: Checkpoint | None, args: Any) -> Pretrained:
    """In the `generator_class`, if that is a script's own."""
    usual = DecoderOnly if subwords.ends else Pretrained
    if generator_class is None or generator_class.__module__.startswith("common."):
        generator_class = usual
    if not issubclass(generator_class, usual):
        raise InputError(
            f"--model brings the generator, so {generator_class.__name__} must derive from {usual.__name__}"
        )
    model = generator_class(subwords, init, args.bf16)
    model.max_length = args.max_length
    return model
