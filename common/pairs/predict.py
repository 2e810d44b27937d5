"""A trained text-to-text model at work on new inputs: for --predict, and for `common.load`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from common.checkpoint import Checkpoint
from common.data.ragged import Ragged
from common.data.subwords import Messages, choose_subwords, stored_subwords
from common.errors import InputError
from common.files import predicting_into
from common.pairs.build import Actor, build_generator
from common.pairs.data import Side, SideFlags, encode_sources, stored_side, stored_sides, text_or_chat
from common.pairs.evaluation import DecodingFlags, generate, write_outputs
from common.pairs.files import chat_text, is_chat, read_pair_file
from common.pairs.seq2seq import Seq2Seq


@dataclass
class TextToText:
    model: Actor
    source: Side
    target: Side
    eval_beam_size: int
    mask_repeats: bool

    def generate(self, inputs: Sequence[str | Messages]) -> list[str]:
        """An output for each input, which is a text or a list of chat messages. A blank input gets a blank output."""
        if isinstance(inputs, str) or not all(isinstance(item, str) or is_chat(item) for item in inputs):
            raise InputError('generate: this model reads text. Pass a list of strings, such as ["a b", "c"]')
        if len(inputs) == 0:
            return []

        texts = [item if isinstance(item, str) else chat_text(item) for item in inputs]
        sources = self.source.inputs(inputs, "inputs", self.target.max_length)
        if sources is None:
            sources = Ragged.from_padded(encode_sources(self.source, texts, "inputs")[:, None])
        outputs = self.target.decode(generate(self.model, sources, self, self.target))
        return [output if text.strip() else "" for text, output in zip(texts, outputs, strict=True)]


def _restore(
    checkpoint: Checkpoint, sizes: dict[str, Any], source: Side, target: Side, generator_class: type[Actor]
) -> Actor:
    model = build_generator(sizes, source, target, 0.0, checkpoint, generator_class)
    checkpoint.restore(generator=model)
    return model.eval()


def load(
    checkpoint: Checkpoint,
    device: torch.device,
    generator_class: type[Actor] = Seq2Seq,
    beam_size: int | None = None,
    mask_repeats: bool | None = None,
    max_length: int | None = None,
) -> TextToText:
    """The checkpoint's actor. It decodes as its run's evaluations did, unless the last three arguments are given."""
    for name, value in (("beam_size", beam_size), ("max_length", max_length)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"load: {name} must be a whole number above 0, not {value!r}")

    settings = checkpoint.model.get("settings", {})  # the first releases stored none
    if beam_size is None:
        beam_size = settings.get("eval_beam_size", 1)
    if mask_repeats is None:
        mask_repeats = settings.get("mask_repeats", False)

    subwords = None
    if "pretrained" in checkpoint.model:
        subwords = stored_subwords(checkpoint.model["pretrained"])
    source = stored_side(checkpoint.model["source"], subwords, None)
    target = stored_side(checkpoint.model["target"], subwords, max_length)
    model = _restore(checkpoint, checkpoint.model.get("architecture", {}), source, target, generator_class)
    return TextToText(model.to(device), source, target, beam_size, mask_repeats)


class _PredictFlags(SideFlags, DecodingFlags, Protocol):
    bf16: bool
    predict: str | None


def predict(
    args: _PredictFlags,
    init: Checkpoint,
    sizes: dict[str, Any],
    device: torch.device,
    folder: Path,
    fields: tuple[str, ...] = (),
    languages: tuple[str, ...] = (),
    generator_class: type[Actor] = Seq2Seq,
) -> None:
    """Write an output for every input in the file that --predict names."""
    source, target = stored_sides(args, init.model, choose_subwords(args, init, ("src",), languages))
    model = _restore(init, sizes, source, target, generator_class).to(device)
    model.set_speed(args.bf16, graphs=False)
    writer = TextToText(model, source, target, args.eval_beam_size, args.mask_repeats)

    examples = read_pair_file(Path(str(args.predict)), need_refs=False, fields=fields)
    with predicting_into(folder, ("predictions.jsonl", "predictions.txt", "predictions.tsv"), args.predict):
        texts = writer.generate([text_or_chat(example) for example in examples])
        rows = []
        for example, text in zip(examples, texts, strict=True):
            rows.append({"id": example["id"], "text": text, "src": example["src"]})
        write_outputs(folder, "predictions", rows)
    print(f"Wrote {len(rows):,} outputs to {folder / 'predictions.txt'}")
