"""A Hugging Face vision-language model as a generator. Its vision tower is frozen, and sees a photo once."""

import copy
import hashlib
import inspect
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from common import ranks
from common.data.batches import Tensors
from common.data.photos import cache_folder
from common.errors import InputError, require
from common.files import write_bytes
from common.models.generator import frozen
from common.models.pretrained import DecoderOnly, HeldCache, checksum, last_position

Prompt = dict[str, Any]  # what the library's `forward` is given for one prompt


class _Prompts(list[Prompt]):
    """As a part of the memory, whose rows are repeated and picked."""

    def index_select(self, _: int, rows: Tensor) -> "_Prompts":
        return _Prompts(self[row] for row in rows.tolist())

    def repeat_interleave(self, times: int, _: int) -> "_Prompts":
        return _Prompts(prompt for prompt in self for _ in range(times))


class VisionLanguage(DecoderOnly):
    """Each prompt goes through the library on its own, so photos of any size and number need no padding.

    The memory is then its keys and values, and the logits of the first token. From there on, the batch is only text.
    A model with any other cache reads the prompt again for each token.
    """

    def _set_up_decoder(self, forbidden: Tensor) -> None:
        super()._set_up_decoder(forbidden)
        network = self.network
        if "mm_encoder_outputs" not in inspect.signature(network.forward).parameters:
            raise InputError(f"--model {self.subwords.model}: its forward pass cannot take photos that are encoded")

        # In an output, a placeholder would ask for a photo.
        for name in ("image_token_id", "video_token_id", "audio_token_id"):
            if placeholder := getattr(network.config, name, None):
                forbidden[placeholder : placeholder + 1] = True  # it may lie past the outputs

        writing = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
        self._tower = [weight.requires_grad_(False) for weight in network.parameters() if weight not in writing]

    def set_speed(self, bf16: bool, graphs: bool) -> None:
        self._tower_name = f"{self.network.config.model_type}_{int(checksum(self._tower)):x}_{bf16}"
        super().set_speed(bf16, graphs)

    def _trial_inputs(self, words: Tensor) -> Any:
        photo = require("PIL.Image").linear_gradient("L").convert("RGB")
        texts = ["What is shown here?", "Why?"]
        return [self.subwords.process({"src": text}, [photo]) for text in texts]

    def _encoded(self, processed: Prompt) -> Prompt:
        """The processor's output on the device, with the vision tower's in place of the pixels. That is cached."""
        device = self.logit_mask.device
        prompt = {name: x.to(device) for name, x in processed.items()}
        tower = self.network.base_model.get_image_features
        names = [name for name in inspect.signature(tower).parameters if name in prompt]
        if not names:  # it has no photo
            return prompt

        digest = hashlib.sha256()
        for name in names:
            digest.update(f"{name} {processed[name].shape}".encode() + processed[name].numpy().tobytes())
        file = cache_folder(self._tower_name) / f"{digest.hexdigest()[:32]}.pt"
        if not file.exists():
            with frozen(self), self.autocast():
                output = tower(**{name: prompt[name] for name in names}, return_dict=True)
            write_bytes(file, ranks.to_bytes(vars(output) | {"last_hidden_state": None}))
        features = require("transformers.modeling_outputs").BaseModelOutputWithPooling()
        for name, value in torch.load(file, device, weights_only=True).items():
            features[name] = value

        others = {name: x for name, x in prompt.items() if not name.startswith(("pixel_", "image_patches"))}
        return others | {"mm_encoder_outputs": {"image": features}}

    def _read_prompt(self, prompt: Prompt) -> Tensors:
        """Its memory. Some models give a photo fewer positions than tokens, so the library numbers them."""
        positions = self.network._prepare_position_ids_for_generation(prompt["input_ids"], prompt)
        held = HeldCache(self.network, require("transformers").DynamicCache())
        logits = self._call(held, **prompt, position_ids=positions, logits_to_keep=last_position(positions))
        memory = {"first": logits[:, -1:], "last position": positions.flatten()[-1].view(1, 1)}
        for n, layer in enumerate(held.cache.layers):
            memory[f"keys {n}"] = layer.keys
            memory[f"values {n}"] = layer.values
        return memory

    def encode(self, inputs: Any) -> Any:
        prompts = _Prompts(map(self._encoded, inputs))
        lengths = self.logit_mask.new_tensor([prompt["input_ids"].shape[1] for prompt in prompts])
        if self._switch or not (self._caches and self._shares):
            return {"lengths": lengths, "prompts": prompts}

        # The padding goes to the left.
        is_real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]
        mask = self.bucketed(is_real.long()).flip(1)
        each = list(map(self._read_prompt, prompts))
        memory = {"mask": mask}
        for name in each[0]:
            rows = [one[name] for one in each]
            if name.startswith(("keys", "values")):
                rows = [pad(row, (0, 0, mask.shape[1] - row.shape[2], 0)) for row in rows]
            memory[name] = torch.cat(rows)
        return memory

    def _logits(self, memory: Any, previous: Tensor, position: int, held: HeldCache | None) -> Tensor:
        ids = self._ids(previous)
        if not held:
            groups = [list(group) for _, group in groupby(memory["prompts"], id)]
            written = ids[:, 1:].split(list(map(len, groups)))
            return torch.cat([self._continued(group[0], rows) for group, rows in zip(groups, written, strict=True)])

        # START is not read, as the memory has what follows it.
        logits = [] if position else [memory["first"]]
        first = max(position, 1)
        end = position + previous.shape[1]
        if first < end:
            mask = pad(memory["mask"], (0, end - 1), value=1)
            positions = memory["last position"] + torch.arange(first, end, device=mask.device)
            unread = ids[:, first - position :]
            logits.append(self._call(held, input_ids=unread, attention_mask=mask, position_ids=positions))
        return torch.cat(logits, 1)

    def _continued(self, prompt: Prompt, written: Tensor) -> Tensor:
        """The plain pass on one prompt and each of the outputs `written` [K, T]: logits [K, T + 1, V]."""
        samples, steps = written.shape
        ids, inputs = self.network._expand_inputs_for_generation(samples, **copy.deepcopy(prompt))
        for name, x in inputs.items():
            if name.endswith(("attention_mask", "token_type_ids")):
                is_suffix = self.network.config.model_type == "paligemma"  # its type 0 is the prompt's, seen both ways
                inputs[name] = pad(x, (0, steps), value=name == "attention_mask" or is_suffix)
        logits = self._call(None, input_ids=torch.cat([ids, written], 1), logits_to_keep=steps + 1, **inputs)
        return logits[:, -steps - 1 :]
