"""Hugging Face models as discriminators. They are called like the small ones, and read cased, detokenised text."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from common.data.placement import send
from common.data.text import detokenize, join_words
from common.errors import InputError
from common.hub import from_pretrained, load_model
from common.padding import pad_rows
from common.questions.data import Batch
from common.questions.passages import Passage

_LONGEST = 512  # tokens in one input
_NO_SPAN = [-1, -1]


def _natural(batch: Batch, text: str) -> str:
    """Text as people write it, which is what these models were trained on."""
    if batch.lexicon.tokenized:
        return detokenize(text[:1].upper() + text[1:])
    return text


def _joined(batch: Batch, words: list[str]) -> str:
    return _natural(batch, join_words(words, batch.lexicon.tokenized))


def _question_texts(batch: Batch, questions: Tensor) -> list[str]:
    return [_natural(batch, text) for text in batch.texts(questions)]


def _answer_characters(batch: Batch, passage: Passage) -> range:
    """Where the answer stands in the passage's text. Empty if it does not."""
    if not passage.span:
        return range(0)
    stop = len(_joined(batch, passage.words[: passage.span.stop]))
    length = len(_joined(batch, passage.words[passage.span.start : passage.span.stop]))
    return range(stop - length, stop)


class _Pretrained:
    _auto_class: str  # the class in transformers that loads it
    _wanted: str  # what kind of model it must be, for the error message

    def __init__(self, name: str, role: str, device: torch.device, chunk_size: int) -> None:
        self._tokenizer = from_pretrained("AutoTokenizer", name, role)
        self._model = load_model(self._auto_class, name, role)
        if not self._fits():
            raise InputError(f"{role} {name}: it was not trained for this. Name {self._wanted}")

        self._model.to(device)
        self._device = device
        self._chunk_size = chunk_size
        self._longest = min(_LONGEST, getattr(self._model.config, "max_position_embeddings", _LONGEST))

    def _fits(self) -> bool:
        return True

    def _encode_pairs(self, batch: Batch, questions: Tensor) -> Any:
        """The tokeniser's output for each of the B * K questions, followed by its passage."""
        passages = []
        for item in batch.items:
            passages += [_joined(batch, item.passage.words)] * questions.shape[1]
        return self._tokenizer(_question_texts(batch, questions), passages, truncation=True, max_length=self._longest)

    @torch.no_grad()
    def _in_chunks(
        self, encoded: Mapping[str, list[list[int]]], score: Callable[[dict[str, Tensor]], Tensor]
    ) -> Tensor:
        """`score` of the model's padded inputs, for some rows of similar length at a time, in the rows' own order."""
        lengths = torch.tensor([len(row) for row in encoded["input_ids"]])
        order = lengths.argsort(stable=True)
        fills = {"input_ids": self._tokenizer.pad_token_id or 0}

        scores = []
        for chunk in order.split(self._chunk_size):
            inputs = {}
            for name, rows in encoded.items():
                padded = pad_rows([rows[i] for i in chunk.tolist()], fills.get(name, 0))
                inputs[name] = send(padded.long(), self._device)
            scores.append(score(inputs))
        return torch.cat(scores)[send(order.argsort(), self._device)]


class LanguageModel(_Pretrained):
    _auto_class = "AutoModelForCausalLM"
    _wanted = "a left-to-right language model, such as distilbert/distilgpt2"

    def _fits(self) -> bool:
        return self._tokenizer.eos_token_id is not None and getattr(self._model.config, "is_decoder", True)

    def _mean_nll(self, inputs: dict[str, Tensor]) -> Tensor:
        log_probs = self._model(**inputs).logits.log_softmax(2)[:, :-1]
        nll = -log_probs.gather(2, inputs["input_ids"][:, 1:, None]).squeeze(2)
        real = inputs["attention_mask"][:, 1:]
        return (nll * real).sum(1) / real.sum(1)

    def __call__(self, batch: Batch, questions: Tensor) -> Tensor:
        """The mean negative log-probability of each question's tokens, [B, K].

        The end is scored only if the question is empty: in running text, a question is rarely the last line.
        """
        end = self._tokenizer.eos_token_id
        start = self._tokenizer.bos_token_id
        if start is None:
            start = end

        ids = []
        for row in self._tokenizer(_question_texts(batch, questions), add_special_tokens=False).input_ids:
            framed = [start, *row] if row else [start, end]
            ids.append(framed[: self._longest])
        encoded = {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}

        nll = self._in_chunks(encoded, self._mean_nll)
        return send(nll, questions.device).view(questions.shape[:2])


class Classifier(_Pretrained):
    _auto_class = "AutoModelForSequenceClassification"
    _wanted = (
        "a model that gives a question and a passage one or two logits, such as cross-encoder/ms-marco-MiniLM-L6-v2"
    )

    def _fits(self) -> bool:
        return self._model.config.num_labels <= 2

    def _logit(self, inputs: dict[str, Tensor]) -> Tensor:
        """Of two classes, the second is "relevant"."""
        logits = self._model(**inputs).logits
        if logits.shape[1] == 1:
            return logits[:, 0]
        return logits[:, 1] - logits[:, 0]

    def __call__(self, batch: Batch, questions: Tensor) -> Tensor:
        """The logit that each question is relevant to its passage, [B, K]."""
        logits = self._in_chunks(self._encode_pairs(batch, questions), self._logit)
        return send(logits, questions.device).view(questions.shape[:2])


class Reader(_Pretrained):
    _auto_class = "AutoModelForQuestionAnswering"
    _wanted = "an extractive reader, such as distilbert/distilbert-base-cased-distilled-squad"

    def __call__(self, batch: Batch, questions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities of the answer's first and last token [B, K, 2, L], and the real span [B, K, 2]."""
        encoded = self._encode_pairs(batch, questions)
        answers = [_answer_characters(batch, item.passage) for item in batch.items]

        # Which of each row's tokens are the passage's (the pair's sequence 1), and which of those the answer's.
        in_passage = []
        spans = []
        for row in range(len(encoded.input_ids)):
            in_passage.append([sequence == 1 for sequence in encoded.sequence_ids(row)])
            tokens = [encoded.char_to_token(row, place, 1) for place in answers[row // questions.shape[1]]]
            found = [token for token in tokens if token is not None]
            spans.append([found[0], found[-1]] if found else _NO_SPAN)
        outside = send(pad_rows(in_passage, fill=0) == 0, questions.device)  # [B * K, L]

        def span_logits(inputs: dict[str, Tensor]) -> Tensor:
            output = self._model(**inputs)
            logits = torch.stack([output.start_logits, output.end_logits], 1)
            return pad(logits, (0, outside.shape[1] - logits.shape[2]))

        logits = send(self._in_chunks(encoded, span_logits), questions.device)
        log_probs = logits.masked_fill(outside[:, None], -torch.inf).log_softmax(2)
        shape = questions.shape[:2]
        return log_probs.unflatten(0, shape), send(torch.tensor(spans), questions.device).unflatten(0, shape)
