"""Three ways to get the logits of the next token, for a batch of samples that grow by one token at a time.

Each has `logits` [N, V] for its N rows. `keep(rows)` drops or repeats rows, and `step(tokens)` reads a token for each.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from common.errors import require
from common.hub import Network
from common.prompts.cpu_copy import cpu_copy
from common.prompts.samples import Decoding, Inputs, Sample, accepted, rope_switch
from common.prompts.scoring import logits_of, padded, split_into_micro_batches, with_photos

_ROOM = 64  # a static cache grows by so many tokens at a time
_ROOM_FOR_GRAPHS = 256  # and by more with CUDA graphs, as each size needs a new graph


def is_plain_transformer(model: Network) -> bool:
    """Whether it is decoder-only, its cache holds only keys and values, and it uses the library's own masks."""
    if model.config.is_encoder_decoder or not model.is_backend_compatible():
        return False
    layers = require("transformers").DynamicCache(config=model.config).layers
    return {type(layer).__name__ for layer in layers} <= {"DynamicLayer", "DynamicSlidingWindowLayer"}


def _forward(model: Network, inputs: Inputs, cache: Any, positions: Tensor | None = None) -> tuple[Tensor, Any]:
    """The last position's logits [N, V], and the cache. The name of the cache's argument differs between models."""
    name = min(accepted(model, cache=cache, cache_params=cache, past_key_values=cache), default="cache")

    # With logits_to_keep=1 the library would slice, and torch would then copy a frozen output layer for each row.
    last = torch.full((1,), -1, device=model.device)
    optional = accepted(model, position_ids=positions, logits_to_keep=last)
    output = model(**inputs, **optional, **{name: cache}, use_cache=True)
    return output.logits[:, -1], next(value for value in output.values() if hasattr(value, "reorder_cache"))


class NoCache:
    """Reads the whole text again for each token. That is slow, and right for every model."""

    def __init__(self, model: Network, samples: list[Sample], decoding: Decoding) -> None:
        self._model = model
        self._decoding = decoding
        self._samples = [replace(sample, mask=[False] * len(sample.ids)) for sample in samples]

    @property
    def logits(self) -> Tensor:
        asked = [sample.followed_by([0], in_loss=True) for sample in self._samples]  # any token will do
        micro_batches = split_into_micro_batches(self._model, asked, self._decoding, None)
        logits = torch.cat([logits_of(self._model, one.rows, self._decoding) for one in micro_batches])
        return logits[torch.cat([one.sample_index for one in micro_batches]).argsort()]

    def keep(self, rows: Tensor) -> None:
        self._samples = [self._samples[row] for row in rows.tolist()]

    def step(self, tokens: Tensor) -> None:
        pairs = zip(self._samples, tokens.tolist(), strict=True)
        self._samples = [sample.followed_by([token], in_loss=False) for sample, token in pairs]


class LibraryCache:
    """The cache that the model makes for itself. A prompt with photos must come alone, as it cannot be padded."""

    def __init__(self, model: Network, samples: list[Sample], decoding: Decoding, cache: Any = None) -> None:
        self._model = model
        self._encoded = None
        if decoding.decoder_opening:
            self._read_source(samples, decoding.decoder_opening)
            return

        # The padding goes on the left, so that every row's next token has the same column.
        texts = [sample.prompt_ids + sample.ids for sample in samples]
        ids = padded([text[::-1] for text in texts], model.device).flip(1)
        self.mask = padded([[1] * len(text) for text in texts], model.device).flip(1)
        inputs = {"input_ids": ids, "attention_mask": self.mask}
        if samples[0].photo_inputs:
            inputs |= with_photos(model, samples[0], ids)
        positions = model._prepare_position_ids_for_generation(ids, inputs)  # some models give a photo fewer
        self.logits, self.cache = _forward(model, inputs, cache, positions)
        self.position = positions.reshape(-1, *ids.shape)[-1, :, -1:]  # [N, 1], of the last token read

    def _read_source(self, samples: list[Sample], opening: list[int]) -> None:
        """For an encoder-decoder. Its decoder takes no padding, so the samples' outputs must be equally long."""
        device = self._model.device
        ids = padded([sample.prompt_ids for sample in samples], device)
        self.mask = padded([[1] * len(sample.prompt_ids) for sample in samples], device)
        self._encoded = self._model.get_encoder()(input_ids=ids, attention_mask=self.mask)
        self.cache = None
        self._decode(ids.new_tensor([opening + sample.ids for sample in samples]))

    def _decode(self, ids: Tensor) -> None:
        inputs = {"encoder_outputs": self._encoded, "attention_mask": self.mask, "decoder_input_ids": ids}
        self.logits, self.cache = _forward(self._model, inputs, self.cache)

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.logits = self.logits[rows]
        self.mask = self.mask[rows]
        if self._encoded:
            self._encoded = type(self._encoded)(last_hidden_state=self._encoded.last_hidden_state[rows])
        else:
            self.position = self.position[rows]

    def step(self, tokens: Tensor) -> None:
        if self._encoded:
            self._decode(tokens[:, None])
            return
        self.mask = pad(self.mask, (0, 1), value=1)
        self.position = self.position + 1
        attends = any(hasattr(layer, "keys") for layer in self.cache.layers)  # Mamba would misread a mask of the past
        inputs = {"input_ids": tokens[:, None], "attention_mask": self.mask if attends else None}
        self.logits, self.cache = _forward(self._model, inputs, self.cache, self.position)


class StaticCache:
    """For a plain transformer: keys and values in buffers with room to spare, so that a step does not copy them.

    A step then has fixed shapes, and can be replayed as a CUDA graph. Rows that have ended stay in a graph's buffers
    until these are full.
    """

    def __init__(self, model: Network, samples: list[Sample], decoding: Decoding) -> None:
        transformers = require("transformers")
        self._model = model
        self._use_graphs = decoding.cuda_graphs and model._can_compile_fullgraph
        self._room = min(_ROOM_FOR_GRAPHS if self._use_graphs else _ROOM, decoding.max_length)

        # Prompts with photos are read one by one. From there on the batch is only text.
        has_photos = any(sample.photo_inputs for sample in samples)
        batches = [[sample] for sample in samples] if has_photos else [samples]
        parts = [LibraryCache(model, batch, decoding, transformers.DynamicCache()) for batch in batches]
        self._used = width = max(part.mask.shape[1] for part in parts)
        self._mask = torch.cat([pad(part.mask, (width - part.mask.shape[1], 0)) for part in parts])
        self._position = torch.cat([part.position for part in parts])
        self.logits = torch.cat([part.logits for part in parts])
        self._cache = transformers.DynamicCache()
        for n, layers in enumerate(zip(*(part.cache.layers for part in parts), strict=True)):
            keys = [pad(layer.keys, (0, 0, width - layer.keys.shape[2], 0)) for layer in layers]
            values = [pad(layer.values, (0, 0, width - layer.keys.shape[2], 0)) for layer in layers]
            self._cache.update(torch.cat(keys), torch.cat(values), n)
        self._rows = torch.arange(len(samples), device=model.device)  # those of the buffers that are still wanted

    def keep(self, rows: Tensor) -> None:
        self._rows = self._rows[rows]
        self.logits = self.logits[rows]

    def _reallocate(self) -> None:
        """New buffers for the rows that are still wanted, one layer at a time."""
        self._replay: Callable[[], Tensor] | None = None
        for n, old in enumerate(self._cache.layers):
            layer = self._cache.layers[n] = require("transformers").StaticLayer(self._used + self._room)
            layer.update(old.keys[self._rows, :, : self._used], old.values[self._rows, :, : self._used])
        self._mask = pad(self._mask[self._rows, : self._used], (0, self._room), value=1)
        self._position = self._position[self._rows]
        self._tokens = torch.zeros_like(self._position)
        self._rows = torch.arange(len(self._rows), device=self._rows.device)

    def _read_tokens(self) -> Tensor:
        inputs = {"input_ids": self._tokens, "attention_mask": self._mask}
        return _forward(self._model, inputs, self._cache, self._position)[0]

    def step(self, tokens: Tensor) -> None:
        is_full = self._used == self._mask.shape[1]
        if is_full or (len(self._rows) < len(self._mask) and not self._use_graphs):
            self._reallocate()
        self._tokens[self._rows, 0] = tokens
        self._position += 1
        self._used += 1
        logits = self._replay() if self._replay else self._read_tokens()
        self.logits = logits[self._rows]
        if self._use_graphs and not self._replay:  # this step has served to warm up
            self._replay = _captured(self._read_tokens)


def _captured(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The function as a CUDA graph. Capturing does not run it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, None, capture_error_mode="thread_local"):
        output = function()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


Stepper = NoCache | LibraryCache | StaticCache


def start_stepper(model: Network, samples: list[Sample], decoding: Decoding) -> Stepper:
    """The fastest way that is right for this model."""
    longest = max(len(sample.prompt_ids) + len(sample.ids) for sample in samples) + decoding.max_length
    if not decoding.use_cache or longest > rope_switch(model):
        return NoCache(model, samples, decoding)
    if is_plain_transformer(model):
        if decoding.use_cpu_copy and not torch.is_autocast_enabled("cpu"):
            model = cpu_copy(model)
        return StaticCache(model, samples, decoding)
    return LibraryCache(model, samples, decoding)
