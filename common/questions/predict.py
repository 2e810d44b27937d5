"""Asking about new passages with a trained generator: for --predict, and for `common.load`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from common import ranks
from common.checkpoint import Checkpoint
from common.data.splits import Example
from common.data.subwords import stored_subwords
from common.errors import InputError
from common.files import predicting_into, write_jsonl, write_text
from common.models.generator import frozen
from common.models.hugging_face import rows_at_once
from common.questions.build import Asker, GeneratorFlags, build_generator, generator_from
from common.questions.data import LengthFlags, Lexicon, ModelFlags, Split, generator_subwords, stored_lexicon
from common.questions.evaluation import HYPOTHESES, DecodingFlags, best_questions, decoding_batches
from common.questions.files import read_question_file
from common.questions.pointer import PointerGenerator
from common.report import one_line

_RECORD = '{"context": "...", "answer": "..."}'


class _WritingFlags(LengthFlags, DecodingFlags, Protocol):
    pass


@dataclass
class QuestionWriter:
    model: Asker
    lexicon: Lexicon
    flags: _WritingFlags
    needs_answers: bool
    device: torch.device

    def generate(self, inputs: Sequence[str | Mapping[str, Any]]) -> list[str]:
        """A question for each record with a "context" and an "answer". A string is a passage without an answer."""
        if isinstance(inputs, str | Mapping):
            raise InputError(f"generate: pass a list of records, such as [{_RECORD}]")
        examples = [_as_example(record, number) for number, record in enumerate(inputs)]
        return self.ask(examples, "generate")

    def ask(self, examples: list[Example], origin: str) -> list[str]:
        """A blank passage gets a blank question. An error names the `origin` of the examples."""
        usable = [example for example in examples if example["context"].strip()]
        if not usable:
            return ["" for _ in examples]
        for example in usable:
            if self.needs_answers and not example["answer"].strip():
                raise InputError(
                    f"{origin}: example {example['id']} has no answer, which this model needs. "
                    f"Give records such as {_RECORD}"
                )
        split = Split("Passages", usable, self.lexicon, self.flags, self.device)

        def ask_batch(index: Tensor) -> list[str]:
            batch = split.batch(index)
            memory = self.model.encode(batch.inputs)
            batch, questions = best_questions(self.model, memory, batch, self.flags)
            return batch.texts(questions)

        hypotheses = rows_at_once(self.model, HYPOTHESES)
        with frozen(self.model):
            parts = ranks.spread(ask_batch, decoding_batches(split, self.flags, hypotheses))
        texts = (text for part in parts for text in part)
        return [next(texts) if example["context"].strip() else "" for example in examples]


def _as_example(record: object, number: int) -> Example:
    if isinstance(record, str):
        record = {"context": record}
    if not isinstance(record, Mapping) or not isinstance(record.get("context"), str):
        raise InputError(f'generate: input {number} has no "context" that is a string. Give records such as {_RECORD}')
    answer = record.get("answer", "")
    if not isinstance(answer, str | int | float):
        raise InputError(f'generate: the "answer" of input {number} must be a string, not {answer!r}')
    return {"id": number, **record, "answer": str(answer), "question": ""}


@dataclass
class _Settings:
    """What writing a question takes of a run's flags. The defaults are for checkpoints that stored none."""

    window: int
    passage_length: int = 100
    max_length: int = 30
    eval_beam_size: int = 1
    answer: str = "sep"


def _run_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    stored = checkpoint.model["reading"] | checkpoint.model["architecture"] | checkpoint.model.get("settings", {})
    return {name: stored[name] for name in _Settings.__annotations__ if name in stored}


def load(
    checkpoint: Checkpoint,
    device: torch.device,
    generator_class: type[Asker] = PointerGenerator,
    beam_size: int | None = None,
    max_length: int | None = None,
) -> QuestionWriter:
    """The checkpoint's generator. It decodes as its run did, unless `beam_size` or `max_length` says otherwise."""
    for name, value in {"beam_size": beam_size, "max_length": max_length}.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"load: {name} must be a whole number above 0, not {value!r}")
    settings = _Settings(**_run_settings(checkpoint))
    settings.eval_beam_size = beam_size or settings.eval_beam_size
    settings.max_length = max_length or settings.max_length

    lexicon = stored_lexicon(checkpoint.model)
    if "pretrained" in checkpoint.model:
        lexicon.subwords = stored_subwords(checkpoint.model["pretrained"])
    architecture = checkpoint.model["architecture"]
    model = generator_from(architecture, lexicon, 0.0, checkpoint, generator_class).to(device).eval()
    return QuestionWriter(model, lexicon, settings, architecture["answer"] != "none", device)


class PredictFlags(GeneratorFlags, ModelFlags, _WritingFlags, Protocol):
    predict: str | None


def predict(
    args: PredictFlags,
    init: Checkpoint,
    device: torch.device,
    folder: Path,
    fields: tuple[str, ...] = (),
    languages: tuple[str, ...] = (),
    generator_class: type[Asker] = PointerGenerator,
) -> None:
    """Write a question for every passage in the file of --predict. `args` must hold the checkpoint's settings."""
    lexicon = stored_lexicon(init.model)
    lexicon.subwords = generator_subwords(args, init, languages)
    examples = read_question_file(Path(str(args.predict)), need_questions=False, fields=fields)
    if not any(example["context"].strip() for example in examples):
        raise InputError(f"--predict {args.predict}: it holds no passages")

    model = build_generator(args, lexicon, init, device, generator_class)
    flags = _Settings(**_run_settings(init))
    flags.max_length = args.max_length or flags.max_length
    flags.eval_beam_size = args.eval_beam_size
    writer = QuestionWriter(model, lexicon, flags, args.answer != "none", device)
    with predicting_into(folder, ("predictions.jsonl", "predictions.txt"), args.predict):
        texts = writer.ask(examples, f"--predict {args.predict}")
        rows = []
        for example, text in zip(examples, texts, strict=True):
            rows.append({"id": example["id"], "text": text, "answer": example["answer"]})
        write_jsonl(folder / "predictions.jsonl", rows)
        write_text(folder / "predictions.txt", "".join(f"{one_line(text)}\n" for text in texts))
    print(f"Wrote {len(rows):,} questions to {folder / 'predictions.txt'}")
