"""A pretrained Hugging Face encoder-decoder as a generator."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from common import padding, ranks
from common.checkpoint import Checkpoint
from common.data.subwords import Subwords
from common.errors import InputError, require
from common.hub import loading
from common.models.generator import NEVER, Generator, Position, Tensors
from common.padding import END, FIRST_WORD, PAD, START, Packing


class Pretrained(Generator):
    """With `init`, nothing is downloaded, and the weights are yet to be restored from it."""

    never: Tensor

    def __init__(self, subwords: Subwords, init: Checkpoint | None) -> None:
        super().__init__()
        self.subwords, config, tokenizer = subwords, subwords.config, subwords.tokenizer
        with loading("--model", subwords.model) as transformers:
            kind, options = transformers.AutoModelForSeq2SeqLM, {"dtype": torch.float32, "trust_remote_code": False}
            if init:
                self.network = kind.from_config(config, **options)
                self._untie(init.states.get("generator", {}))
            else:
                self.network = kind.from_pretrained(subwords.model, use_safetensors=True, **options).train()
        self._first, self._end = config.decoder_start_token_id, tokenizer.eos_token_id
        never = torch.arange(self.network.get_output_embeddings().out_features) >= len(tokenizer)
        never[tokenizer.all_special_ids] = True  # they would vanish from the text
        never[tokenizer(text_target="").input_ids[:-1]] = False  # but BART, say, opens every output with one
        self.register_buffer("never", NEVER * pad(never, (FIRST_WORD, 0)), persistent=False)

    def _untie(self, saved: Tensors) -> None:
        """Flan-T5's configuration ties the output layer to the word vectors, though its weights differ."""
        layer = self.network.get_output_embeddings()
        names = [name for name, weight in self.named_parameters(remove_duplicate=False) if weight is layer.weight]
        if names[0] in saved and names[-1] in saved and not torch.equal(saved[names[0]], saved[names[-1]]):
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())

    def _ids(self, tokens: Tensor) -> Tensor:
        ids = (tokens.long() - FIRST_WORD).clamp(min=0)
        return ids.masked_fill(tokens == START, self._first).masked_fill(tokens == END, self._end)

    def encode(self, inputs: Tensor) -> Tensors:
        inputs = padding.trim(inputs)
        encoded = self.network.get_encoder()(input_ids=self._ids(inputs), attention_mask=inputs != PAD)
        return {"states": encoded.last_hidden_state, "real": inputs != PAD}

    def _decode(self, memory: Tensors, previous: Tensor, cache: Any) -> Tensor:
        """What the output layer would read [N, T, D]. The layer itself is given no position, and costs nothing."""
        read = []

        def intercept(_: object, inputs: tuple[Tensor]) -> Tensor:
            read.append(inputs[0])
            return inputs[0][:, :0]

        with self.network.get_output_embeddings().register_forward_pre_hook(intercept):
            self.network(
                encoder_outputs=(memory["states"],),
                attention_mask=memory["real"],
                decoder_input_ids=self._ids(previous),
                cache=cache,
                use_cache=cache is not None,
            )
        return read[0]

    def head(self, outputs: Tensor) -> Tensor:
        """Our special tokens go in front. The end moves to END, and the other three are impossible."""
        layer = self.network.get_output_embeddings()
        bias = getattr(self.network, "final_logits_bias", layer.bias)
        before, end, after = linear(outputs, layer.weight, bias).split(
            [self._end, 1, layer.out_features - self._end - 1], 1
        )
        never = torch.full_like(end, NEVER)
        return torch.cat([never, never, end, never, before, never, after], 1)

    def start(self, memory: Tensors, max_length: int) -> Tensors:
        return {}

    def step(self, memory: Tensors, state: Tensors, previous: Tensor, position: Position) -> tuple[Tensor, Tensors]:
        """The state is the model's cache, taken apart so that the decoders can drop and reorder its rows."""
        transformers = require("transformers", "pretrained")
        caches = {kind: transformers.DynamicCache() for kind in ("self", "cross")}
        for kind, cache in caches.items():
            for i in range(len(state) // 4):
                keys, values = state[f"{kind} keys {i}"], state[f"{kind} values {i}"]
                cache.update(keys[:, :, :0], values[:, :, :0], i)  # makes the layer, without a copy
                cache.layers[i].keys, cache.layers[i].values = keys, values
        outputs = self._decode(memory, previous[:, None], transformers.EncoderDecoderCache(*caches.values()))
        layers = ((kind, i, layer) for kind, cache in caches.items() for i, layer in enumerate(cache.layers))
        state = {f"{kind} {part} {i}": getattr(layer, part) for kind, i, layer in layers for part in ("keys", "values")}
        return self.head(outputs[:, 0]), state

    def outputs(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        """Teacher forcing, up to the head."""
        return packing.pack(self._decode(memory, previous, None))

    def forward(self, memory: Tensors, previous: Tensor, packing: Packing) -> Tensor:
        return self.head(self.outputs(memory, previous, packing))

    def export(self, folder: Path) -> None:
        """Save it so that `from_pretrained` loads it."""
        if ranks.rank():
            return
        try:
            self.network.save_pretrained(folder)
            self.subwords.tokenizer.save_pretrained(folder)
        except Exception as error:  # safetensors has an error class of its own
            raise InputError(f"{folder}: cannot write it ({error})") from error
