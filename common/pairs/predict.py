"""A trained text-to-text generator on new inputs, for --predict and `common.load`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from common.checkpoint import Checkpoint, decoding_from
from common.data.batches import Example
from common.data.chats import as_input
from common.data.choose_subwords import choose_subwords
from common.data.output_files import output_files
from common.data.subwords import Subwords
from common.errors import input_list
from common.evaluation import OUTPUTS_AT_ONCE, decode
from common.models.generator import Generator, require_class
from common.models.pretrained import DecoderOnly, Pretrained
from common.pairs.data import check_context_columns
from common.pairs.files import PairReader
from common.pairs.seq2seq import Seq2Seq
from common.pairs.splits import Side, Split

_PRETRAINED_OUTPUTS_AT_ONCE = 32


@dataclass
class Decoding:
    """How a generator reads and writes. A checkpoint records its run's."""

    max_source_length: int
    max_length: int
    eval_beam_size: int = 1
    mask_repeats: bool = False


def saved_decoding(checkpoint: Checkpoint, options: dict[str, Any] | None = None) -> Decoding:
    """The checkpoint's way of decoding, with any `options` in place of its values."""
    saved = checkpoint.model
    limits = {"max_source_length": saved["source"]["max_length"], "max_length": saved["target"]["max_length"]}
    return decoding_from(Decoding, limits | saved["decoding"] | (options or {}))


class Predictor:
    """The checkpoint's generator, built as a `model_class`. `subwords` are those of a pretrained one."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        decoding: Decoding,
        device: torch.device,
        model_class: Any,
        subwords: Subwords | None,
        bf16: bool = False,
    ) -> None:
        checkpoint.require_generator()
        require_class(checkpoint, model_class)
        saved = checkpoint.model
        self.args = decoding
        self.device = device
        self.subwords = subwords
        self.source = Side(saved["source"], decoding.max_source_length)
        self.target = Side(saved["target"], decoding.max_length)

        if subwords:
            self.model: Generator = model_class(subwords, checkpoint, bf16)
        else:
            self.model = model_class((len(self.source), len(self.target)), 0.0, **saved["actor_sizes"])
        checkpoint.restore(generator=self.model)
        self.model.to(device).eval()

    def _texts(self, examples: list[Example]) -> list[str]:
        """A blank input gets a blank output."""
        decoding = self.args
        split = Split("new", examples, self.source, self.target, self.subwords, self.device, has_refs=False)
        at_once = _PRETRAINED_OUTPUTS_AT_ONCE if self.subwords else OUTPUTS_AT_ONCE
        texts = decode(self.model, split, decoding.eval_beam_size, decoding.max_length, decoding.mask_repeats, at_once)
        return [text if example["src"].strip() else "" for example, text in zip(examples, texts, strict=True)]

    def generate(self, inputs: Iterable[Any]) -> list[str]:
        """An output for each input, which is a text or a list of chat messages."""
        examples = [{"id": n} | as_input(value, f"inputs[{n}]") for n, value in enumerate(input_list(inputs))]
        return self._texts(examples) if examples else []

    def predict(self, path: str, fields: tuple[str, ...]) -> dict[str, str]:
        """What --predict writes for the inputs at `path`, as the files' texts by name."""
        reader = PairReader(fields, need_output=False, keep_blanks=True)
        examples = reader.read_examples(path)
        check_context_columns(examples, reader, self.subwords)
        rows = []
        for example, text in zip(examples, self._texts(examples), strict=True):
            rows.append({"id": example["id"], "text": text, "src": example["src"]})
        return output_files("predictions", rows, rows)


def load_model(
    checkpoint: Checkpoint, device: torch.device, generator_class: Any, options: dict[str, Any]
) -> Predictor:
    subwords = choose_subwords(options.get("model"), checkpoint)
    usual_class: type[Generator] = Seq2Seq
    if subwords:
        usual_class = Pretrained if subwords.config.is_encoder_decoder else DecoderOnly
    decoding = saved_decoding(checkpoint, options)
    predictor = Predictor(checkpoint, decoding, device, generator_class or usual_class, subwords)
    predictor.model.set_speed(bf16=False, graphs=False)
    return predictor
