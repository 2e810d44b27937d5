"""A trained question generator on new passages, for --predict and `common.load`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from common.checkpoint import Checkpoint, decoding_from
from common.data.choose_subwords import choose_subwords
from common.data.subwords import Subwords
from common.errors import InputError, input_list
from common.evaluation import OUTPUTS_AT_ONCE, decode, one_line
from common.files import json_lines
from common.models.generator import Generator, require_class, restore_generator
from common.models.pretrained import pretrained_generator
from common.questions.data import DEFAULT_MAX_LENGTH, Preprocessing, Split
from common.questions.files import QuestionReader
from common.questions.passages import Lexicon
from common.questions.pointer import PointerGenerator

_PRETRAINED_OUTPUTS_AT_ONCE = 32


@dataclass
class Decoding:
    """How a question generator reads passages and writes. A checkpoint records its run's."""

    max_length: int = DEFAULT_MAX_LENGTH
    eval_beam_size: int = 1
    passage_length: int = 100


class QuestionWriter:
    """The checkpoint's generator. A pretrained one needs its `subwords`. Without a `model_class`, it is built in."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        decoding: Decoding,
        device: torch.device,
        subwords: Subwords | None,
        model_class: Any = None,
        bf16: bool = False,
        graphs: bool = False,
    ) -> None:
        checkpoint.require_generator()
        self.args = decoding
        lexicon = Lexicon.from_description(checkpoint.model)
        settings = dict(checkpoint.model["architecture"])
        del settings["discriminator_width"]

        self.model: Generator
        if subwords:
            self.model = (model_class or pretrained_generator)(subwords, checkpoint, bf16)
        else:
            model_class = model_class or PointerGenerator
            require_class(checkpoint, model_class)
            self.model = model_class(len(lexicon), lexicon.tag_count, 0.0, **settings)
        restore_generator(checkpoint, self.model)
        self.model.to(device).eval().set_speed(bf16, graphs)

        reading = checkpoint.model["reading"]
        self._preprocessing = Preprocessing(
            lexicon,
            subwords,
            reading["window"],
            decoding.passage_length,
            decoding.max_length,
            hide_answer=reading["answer"] == "none",
            can_copy=False,  # this only concerns the targets, and there are none
            device=device,
        )

    def generate(self, inputs: Iterable[Any]) -> list[str]:
        """A question for each input, which is a record with a "context" and an "answer", or a passage alone.

        A blank passage gets a blank question.
        """
        inputs = input_list(inputs)
        examples = {}
        for number, given in enumerate(inputs):
            if not isinstance(given, Mapping):
                given = {"context": given}
            context = given.get("context")
            answer = given.get("answer", "")
            if not isinstance(context, str) or not isinstance(answer, str | int | float):
                raise InputError(f'input {number} needs a "context" and an "answer" that are strings')
            if not context.strip():
                continue
            example = {"id": number, **given, "answer": str(answer), "question": ""}
            if not self._preprocessing.hide_answer and not example["answer"].strip():
                raise InputError(f'example {example["id"]} has no "answer", which this model needs')
            examples[number] = example

        texts = {}
        if examples:
            split = Split("new", list(examples.values()), self._preprocessing)
            at_once = _PRETRAINED_OUTPUTS_AT_ONCE if self._preprocessing.subwords else OUTPUTS_AT_ONCE
            decoding = self.args
            questions = decode(self.model, split, decoding.eval_beam_size, decoding.max_length, outputs_at_once=at_once)
            texts = dict(zip(examples, questions, strict=True))
        return [texts.get(number, "") for number in range(len(inputs))]

    def predict(self, path: str, fields: tuple[str, ...]) -> dict[str, str]:
        """What --predict writes, as the files' texts by name."""
        examples = QuestionReader(fields, need_output=False, keep_blanks=True).read_examples(path)
        texts = self.generate(examples)
        rows = []
        for example, text in zip(examples, texts, strict=True):
            rows.append({"id": example["id"], "text": text, "answer": example["answer"]})
        return {
            "predictions.jsonl": json_lines(rows),
            "predictions.txt": "".join(f"{one_line(text)}\n" for text in texts),
        }


def load_model(
    checkpoint: Checkpoint, device: torch.device, generator_class: Any, options: dict[str, Any]
) -> QuestionWriter:
    subwords = choose_subwords(options.get("model"), checkpoint)
    return QuestionWriter(checkpoint, decoding_from(Decoding, options), device, subwords, generator_class)
