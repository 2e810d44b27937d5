"""Hugging Face models as discriminators. They are called like the small ones, and read cased, detokenised text."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from common.data.text import detokenize, join_words
from common.errors import InputError
from common.hub import loading
from common.questions.data import Batch

_LONGEST = 512  # tokens in one input


def _natural(batch: Batch, text: str) -> str:
    return detokenize(text[:1].upper() + text[1:]) if batch.lexicon.tokenized else text


def _texts(batch: Batch, questions: Tensor) -> tuple[list[str], list[str]]:
    """B * K questions, and each one's passage."""
    passages = [join_words(item.passage.words, batch.lexicon.tokenized) for item in batch.items]
    repeated = [_natural(batch, text) for text in passages for _ in range(questions.shape[1])]
    return [_natural(batch, text) for text in batch.texts(questions)], repeated


class _Pretrained:
    _kind: str  # the class in transformers that loads it

    def __init__(self, name: str, role: str, device: torch.device, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        with loading(role, name) as transformers:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self._model, found = getattr(transformers, self._kind).from_pretrained(
                name, use_safetensors=True, dtype=torch.float32, output_loading_info=True
            )
        if found["missing_keys"] or not self._fits():
            raise InputError(f"{role} {name}: it was not trained for this. Name {self.__doc__}")
        self._model.to(device)
        self._longest = min(_LONGEST, getattr(self._model.config, "max_position_embeddings", _LONGEST))

    def _fits(self) -> bool:
        return True

    def _chunks(self, encoded: Any) -> Iterator[tuple[list[int], dict[str, Tensor], Any]]:
        """Some rows of like length at a time: their numbers, their padded inputs, and the model's output."""
        order = sorted(range(len(encoded["input_ids"])), key=lambda row: len(encoded["input_ids"][row]))
        for start in range(0, len(order), self._chunk_size):
            rows, inputs = order[start : start + self._chunk_size], {}
            for name, values in encoded.items():
                filler = (self._tokenizer.pad_token_id or 0) * (name == "input_ids")
                padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(values[row]) for row in rows], True, filler)
                inputs[name] = padded.to(self._model.device)
            with torch.no_grad():
                output = self._model(**inputs)
            yield rows, inputs, output


class LanguageModel(_Pretrained):
    """a left-to-right language model, such as distilbert/distilgpt2"""

    _kind = "AutoModelForCausalLM"

    def _fits(self) -> bool:
        return self._tokenizer.eos_token_id is not None and getattr(self._model.config, "is_decoder", True)

    def __call__(self, batch: Batch, questions: Tensor) -> Tensor:
        """The end is scored only if the question is empty: in running text, a question is rarely the last line."""
        end, texts = self._tokenizer.eos_token_id, _texts(batch, questions)[0]
        start = end if self._tokenizer.bos_token_id is None else self._tokenizer.bos_token_id
        ids = [
            [start, *(row or [end])][: self._longest]
            for row in self._tokenizer(texts, add_special_tokens=False).input_ids
        ]
        means = torch.zeros(len(ids))
        for rows, inputs, output in self._chunks({"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}):
            real, targets = inputs["attention_mask"][:, 1:], pad(inputs["input_ids"], (-1, 1))
            nll = cross_entropy(output.logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
            means[rows] = ((nll[:, :-1] * real).sum(1) / real.sum(1)).cpu()
        return means.view(questions.shape[:2]).to(questions.device)


class Classifier(_Pretrained):
    """a model that gives a question and a passage one or two logits, such as cross-encoder/ms-marco-MiniLM-L6-v2"""

    _kind = "AutoModelForSequenceClassification"

    def _fits(self) -> bool:
        return self._model.config.num_labels <= 2

    def __call__(self, batch: Batch, questions: Tensor) -> Tensor:
        logits = torch.zeros(questions.shape[:2].numel())
        encoded = self._tokenizer(*_texts(batch, questions), truncation=True, max_length=self._longest)
        for rows, _, output in self._chunks(encoded):
            logits[rows] = (output.logits[:, -1] - output.logits[:, :-1].sum(1)).cpu()
        return logits.view(questions.shape[:2]).to(questions.device)


class Reader(_Pretrained):
    """an extractive reader, such as distilbert/distilbert-base-cased-distilled-squad"""

    _kind = "AutoModelForQuestionAnswering"

    def __call__(self, batch: Batch, questions: Tensor) -> tuple[Tensor, Tensor]:
        encoded = self._tokenizer(*_texts(batch, questions), truncation=True, max_length=self._longest)
        (b, k, _), longest = questions.shape, max(map(len, encoded.input_ids))
        logits, spans = torch.full((b * k, 2, longest), -torch.inf), torch.full((b * k, 2), -1)
        for rows, _, output in self._chunks(encoded):
            for row, both in zip(rows, torch.stack([output.start_logits, output.end_logits], 1).cpu(), strict=True):
                inside = [i for i, part in enumerate(encoded.sequence_ids(row)) if part == 1]
                logits[row, :, inside] = both[:, inside]
                if span := (passage := batch.items[row // k].passage).span:
                    parts = passage.words[: span.stop], passage.words[span.start : span.stop]
                    stop, size = (len(_natural(batch, join_words(part, batch.lexicon.tokenized))) for part in parts)
                    found = [token for c in range(stop - size, stop) if (token := encoded.char_to_token(row, c, 1))]
                    spans[row] = torch.tensor([found[0], found[-1]] if found else -1)
        return logits.log_softmax(2).unflatten(0, (b, k)).to(questions.device), spans.view(b, k, 2).to(questions.device)
