"""A trained model on new prompts or photos, for --predict and `common.load`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch

from common.checkpoint import Checkpoint, decoding_from
from common.data.batches import Example
from common.data.choose_subwords import choose_subwords
from common.data.output_files import output_files
from common.data.subwords import Subwords
from common.errors import InputError, input_list
from common.hub import Network
from common.models.export import generation_rules
from common.models.hugging_face import load_network
from common.prompts.encoding import Prompt, encode_prompts
from common.prompts.evaluate import in_batches, photo_files
from common.prompts.examples import PromptExample
from common.prompts.files import as_examples, read_inputs
from common.prompts.samples import Decoding, Sample
from common.prompts.sampling import Sampler, sample
from common.prompts.stored import default_lengths, require_pretrained, sees
from common.prompts.trial import prepare_decoding


@dataclass
class Limits:
    """How much a model reads and writes. A checkpoint of a2c_seq2seq.py may also ask for beams and for no repeats."""

    max_source_length: int
    max_length: int
    eval_beam_size: int = 1
    mask_repeats: bool = False


class Predictor:
    """Writes greedily, `batch_size` outputs at a time. `limits` has the fields of `Limits`."""

    def __init__(
        self,
        model: Network,
        subwords: Subwords,
        limits: dict[str, Any],
        sampler: Sampler = sample,
        batch_size: int = 32,
        cuda_graphs: bool = False,
    ) -> None:
        self.model = model
        self.args = decoding_from(Limits, limits)
        self._subwords = subwords
        self._sampler = sampler
        self._batch_size = batch_size
        self._decoding = prepare_decoding(model, subwords, self.args.max_length, cuda_graphs=cuda_graphs)

    def _search(self, prompt: Prompt, decoding: Decoding) -> Sample:
        """Beam search and the ban on repeats are left to the library's `generate`."""
        limits = self.args
        rules = generation_rules(
            self.model, self._subwords, limits.max_length, limits.eval_beam_size, limits.mask_repeats
        )
        self.model.generation_config = rules  # or the base model's own rules would fill in the gaps
        inputs = {name: tensor.to(self.model.device) for name, tensor in prompt.inputs().items()}
        written = self.model.generate(**inputs)[0, len(decoding.decoder_opening or prompt.ids) :]
        return Sample(prompt.example.columns, prompt.ids).followed_by(written.tolist(), in_loss=False)

    def _texts(self, examples: list[PromptExample]) -> list[str]:
        """A blank input gets a blank output."""
        limits = self.args
        decoding = replace(self._decoding, max_length=limits.max_length)

        def write(batch: Sequence[Prompt]) -> list[Example]:
            if limits.eval_beam_size > 1 or limits.mask_repeats:
                outputs = [self._search(prompt, decoding) for prompt in batch]
            else:
                outputs = self._sampler(self.model, batch, 1, decoding)
            return [{"text": output.text(decoding)} for output in outputs]

        has_input = [bool(example.photos or example.columns["src"].strip()) for example in examples]
        asked = list(compress(examples, has_input))
        prompts = encode_prompts(asked, self._subwords, limits.max_source_length, limits.max_length, "new")
        rows = iter(in_batches(write, prompts, self._batch_size, "Predicting"))
        return [next(rows)["text"] if is_asked else "" for is_asked in has_input]

    def generate(self, inputs: Iterable[Any]) -> list[str]:
        """A text for each input: a text or a chat, and for a model that sees, a photo or a pair (photo, prompt)."""
        return self._texts(as_examples(input_list(inputs), self._subwords.system, bool(self._subwords.processor)))

    def predict(self, path: str, fields: tuple[str, ...], photos: str | None) -> dict[str, str]:
        """What --predict writes, as the files' texts by name. `path` is a file of prompts, a photo or a folder."""
        examples = read_inputs(path, fields, self._subwords.system, photos)
        shown = "photo" if self._subwords.processor else "src"
        rows = []
        for example, text in zip(examples, self._texts(examples), strict=True):
            rows.append({"id": example.id, "text": text, shown: example.columns.get(shown)})
        return output_files("predictions", rows, rows) | photo_files(rows)


def load_model(
    checkpoint: Checkpoint, device: torch.device, generator_class: Any, options: dict[str, Any]
) -> Predictor:
    if generator_class:
        raise InputError(f"{checkpoint.path}: its generator is the library's own model, and takes no generator_class")
    require_pretrained(checkpoint, options.get("model"))
    subwords = choose_subwords(options.get("model"), checkpoint, sees=sees(checkpoint))
    assert subwords
    max_source_length, _ = default_lengths(subwords, checkpoint)
    limits = options | {"max_source_length": max_source_length}
    return Predictor(load_network(subwords, checkpoint).to(device), subwords, limits)
