"""The three discriminators. Each exists as a small network that the script trains, and as a Hugging Face model.

Each is called with a batch and K questions on each of its passages, as word ids [B, K, T]. They return:
    fluency:       the mean negative log-probability of each question's tokens, [B, K];
    relevance:     the logit that each question is a real one on its passage, [B, K];
    answerability: the log-probabilities that the answer starts and ends at each of the passage's P positions,
                   [B, K, 2, P], and the real answer's first and last position, [B, K, 2].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, cross_entropy, pad

from common.data.text import detokenize
from common.errors import InputError
from common.hub import from_pretrained, load_model, loading
from common.models.layers import Encoder, Words
from common.padding import END, PAD, START, UNKNOWN, known, pad_rows, send
from common.questions.data import CASES, Batch

_LONGEST_ANSWER = 64  # words
_RARE_WORDS = 20  # roughly how many words of a passage are outside the vocabulary
_MATCH_FEATURES = 5
_NEIGHBOURS = 5  # the words on each side that count towards the density of matches


@dataclass
class Discriminators:
    """A discriminator is None if the reward does not use it."""

    fluency: Callable[[Batch, Tensor], Tensor] | None = None
    relevance: Callable[[Batch, Tensor], Tensor] | None = None
    answerability: Callable[[Batch, Tensor], tuple[Tensor, Tensor]] | None = None

    def small_networks(self) -> dict[str, nn.Module]:
        """The discriminators that the script trains and saves, by name. Hugging Face models are not among them."""
        return {name: network for name, network in vars(self).items() if isinstance(network, nn.Module)}


def best_span(log_probs: Tensor) -> Tensor:
    """A reader's log-probabilities [..., 2, P] -> the first and last position of its likeliest answer, [..., 2]."""
    starts, ends = log_probs.unbind(-2)

    # For each first word, the best last word among the next _LONGEST_ANSWER.
    ends = pad(ends, (0, _LONGEST_ANSWER - 1), value=-torch.inf)
    best_ends, offsets = ends.unfold(-1, _LONGEST_ANSWER, 1).max(-1)

    first = (starts + best_ends).argmax(-1, keepdim=True)
    last = first + offsets.gather(-1, first)
    return torch.cat([first, last], -1)


def span_log_prob(log_probs: Tensor, span: Tensor) -> Tensor:
    """The mean of the log-probabilities of a span's start and end. A span of -1 means no answer, and gets -inf."""
    chosen = log_probs.gather(-1, span.clamp(min=0)[..., None])  # [..., 2, 1]
    is_missing = span[..., 0] < 0
    return chosen.mean((-2, -1)).masked_fill(is_missing, -torch.inf)


# The small networks


def _density(weights: Tensor) -> Tensor:
    """A moving average along [N, L], scaled up to the size of the other features."""
    return avg_pool1d(weights, 2 * _NEIGHBOURS + 1, stride=1, padding=_NEIGHBOURS) * 4


def _match_features(words: Tensor, other_words: Tensor, vocab_size: int) -> Tensor:
    """Features [N, A, _MATCH_FEATURES] that say how each of `words` [N, A] occurs in `other_words` [N, B].

    Words outside the vocabulary match too, as each has an id of its own.
    """
    column = words[..., None]
    same = (column == other_words[:, None]) & (column > END)  # [N, A, B]
    same_before = pad(same, (1, -1, 1, -1))  # whether the two words before them match
    occurs = same.any(2)
    occurs_as_pair = (same & same_before).any(2)

    # Rarer words have higher ids. A rare word's match weighs more, and its occurrences share that weight.
    rarity = words.clamp(1, vocab_size).log() / math.log(vocab_size)
    occurrences = same.sum(2, keepdim=True).clamp(min=1)
    weights = same * rarity[..., None] ** 2 / occurrences
    density_here = _density(weights.sum(2))
    density_there = (same * _density(weights.sum(1))[:, None]).amax(2)  # at the word's best occurrence
    return torch.stack([rarity, occurs, occurs_as_pair, density_here, density_there], 2)


class LanguageModel(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(Words(vocab_size, width), width, dropout, brnn="off")
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, batch: Batch, questions: Tensor) -> Tensor:
        words = known(questions.flatten(0, 1), self.head.out_features)
        is_padding = words == PAD
        previous = pad(words, (1, -1), value=START).masked_fill(is_padding, PAD)
        states, _, _, _ = self.encoder(previous)
        logits = self.head(self.dropout(states)).flatten(0, 1)
        nll = cross_entropy(logits, words.flatten(), ignore_index=PAD, reduction="none")

        # All rare words share UNKNOWN's probability. If each got the whole of it, they would seem too fluent.
        rare_word_nll = math.log(_RARE_WORDS) * (words == UNKNOWN).sum(1)
        total = nll.view_as(words).sum(1) + rare_word_nll
        lengths = (~is_padding).sum(1).clamp(min=1)
        return (total / lengths).view(questions.shape[:2])


class _QuestionEncoder(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        words = Words(vocab_size, width // 2)
        self.encoder = Encoder(words, width, dropout, extra=_MATCH_FEATURES)

    def forward(self, questions: Tensor, passages: Tensor) -> Tensor:
        """[N, T] and [N, P] -> the first word's state and the maximum of all states, [N, 2 * width]."""
        vocab_size = self.encoder.words.num_embeddings
        features = _match_features(questions, passages, vocab_size)
        states, real, _, _ = self.encoder(known(questions, vocab_size), features)
        first = states[:, 0]
        pooled = states.masked_fill(~real[..., None], -torch.inf).max(1).values
        return torch.cat([first, pooled], 1)


class Classifier(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.question = _QuestionEncoder(vocab_size, width, dropout)
        self.head = nn.Sequential(
            nn.Dropout(dropout),
            nn.Linear(2 * width, width),
            nn.GELU(),
            nn.Linear(width, 1),
        )

    def forward(self, batch: Batch, questions: Tensor) -> Tensor:
        passages = batch.passage.repeat_interleave(questions.shape[1], 0)
        encoded = self.question(questions.flatten(0, 1), passages)
        return self.head(encoded).view(questions.shape[:2])


class Reader(nn.Module):
    """After FastQA (Weissenborn et al., 2017): each passage word has features that say if the question has it."""

    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.question = _QuestionEncoder(vocab_size, width, dropout)
        self.dropout = nn.Dropout(dropout)
        words = self.question.encoder.words
        self.passage = Encoder(words, width, dropout, extra=_MATCH_FEATURES + CASES)
        self.modulate = nn.Linear(2 * width, 2 * width)
        self.head = nn.Linear(width, 2)

    def forward(self, batch: Batch, questions: Tensor) -> tuple[Tensor, Tensor]:
        vocab_size = self.passage.words.num_embeddings
        rows = questions.flatten(0, 1)
        passages = batch.passage.repeat_interleave(questions.shape[1], 0)
        cases = batch.passage_case.repeat_interleave(questions.shape[1], 0)

        # Read the passage, once for each question.
        one_hot_case = cases[..., None] == torch.arange(CASES, device=cases.device)
        features = torch.cat([_match_features(passages, rows, vocab_size), one_hot_case], 2)
        states, real, _, _ = self.passage(known(passages, vocab_size), features)

        # The question scales and shifts those states.
        question = self.dropout(self.question(rows, passages))
        scale, shift = self.modulate(question)[:, None].chunk(2, 2)
        logits = self.head(shift.addcmul(states, 1 + scale).relu()).mT  # [B * K, 2, P]
        logits = logits.masked_fill(~real[:, None], -torch.inf)

        shape = questions.shape[:2]
        real_spans = batch.span[:, None].expand(*shape, 2)
        return logits.log_softmax(2).unflatten(0, shape), real_spans


# Hugging Face models. They read cased, detokenised text, which is what they were trained on


def _detokenized(batch: Batch, text: str) -> str:
    if batch.lexicon.tokenized:
        return detokenize(text[:1].upper() + text[1:])
    return text


def _passage_text(batch: Batch, words: list[str]) -> str:
    return _detokenized(batch, batch.lexicon.join(words))


def _question_texts(batch: Batch, questions: Tensor) -> list[str]:
    return [_detokenized(batch, text) for text in batch.texts(questions)]


class _Pretrained:
    auto_class: str  # the class in transformers that loads the model
    flag: str  # the flag that names the model, for error messages

    def __init__(self, name: str, device: str | torch.device, chunk_size: int, bf16: bool = False) -> None:
        self._tokenizer = from_pretrained("AutoTokenizer", name, self.flag)
        self._model = load_model(self.auto_class, name, self.flag, torch.bfloat16 if bf16 else torch.float32)
        with loading(f"{self.flag} {name} on --discriminator-device", str(device)):
            self._model.to(device)
        config = self._model.config
        is_masked_lm = self.auto_class.endswith("LM") and not getattr(config, "is_decoder", True)
        if is_masked_lm or config.num_labels > 2:
            raise InputError(f"{self.flag} {name}: this model was trained for another task. --help names one that fits")
        self._chunk_size = chunk_size
        self._max_length = min(512, getattr(config, "max_position_embeddings", 512))

    def _pairs(self, batch: Batch, questions: Tensor) -> Any:
        """The tokeniser's output for each of the B * K questions, followed by its passage."""
        passages = []
        for item in batch.items:
            passages += [_passage_text(batch, item.passage.words)] * questions.shape[1]
        return self._tokenizer(
            _question_texts(batch, questions), passages, truncation=True, max_length=self._max_length
        )

    @torch.no_grad()
    def _scores(self, encoded: Any, questions: Tensor, score: Callable[[Any, Any], Tensor]) -> Tensor:
        """Run the model on chunks of rows of similar length, and return `score(inputs, output)` as [B, K, ...]."""
        lengths = torch.tensor([len(row) for row in encoded["input_ids"]])
        order = lengths.argsort(stable=True)
        fills = {"input_ids": self._tokenizer.pad_token_id or 0}
        scores = []
        for chunk in order.split(self._chunk_size):
            inputs = {}
            for name, rows in encoded.items():
                padded = pad_rows([rows[i] for i in chunk], fills.get(name, 0))
                inputs[name] = send(padded, self._model.device)
            scores.append(score(inputs, self._model(**inputs)))
        in_order = torch.cat(scores)[order.argsort()]
        return in_order.to(questions.device).unflatten(0, questions.shape[:2])


class PretrainedLanguageModel(_Pretrained):
    auto_class = "AutoModelForCausalLM"
    flag = "--fluency-model"

    def __call__(self, batch: Batch, questions: Tensor) -> Tensor:
        """The end token is scored only for an empty question, as the model expects more text after a question."""

        def mean_nll(inputs: Any, output: Any) -> Tensor:
            logits = output.logits[:, :-1].float().mT
            targets = inputs["input_ids"][:, 1:]
            nll = cross_entropy(logits, targets, reduction="none")
            real = inputs["attention_mask"][:, 1:]
            return (nll * real).sum(1) / real.sum(1)

        end = self._tokenizer.eos_token_id
        start = self._tokenizer.bos_token_id
        if start is None:
            start = end
        rows = self._tokenizer(_question_texts(batch, questions), add_special_tokens=False).input_ids
        ids = []
        for row in rows:
            text = row or [end]
            ids.append([start, *text][: self._max_length])
        mask = [[1] * len(row) for row in ids]
        return self._scores({"input_ids": ids, "attention_mask": mask}, questions, mean_nll)


class PretrainedClassifier(_Pretrained):
    auto_class = "AutoModelForSequenceClassification"
    flag = "--relevance-model"

    def __call__(self, batch: Batch, questions: Tensor) -> Tensor:
        """The model has either one logit, or two classes of which the second means "relevant"."""
        encoded = self._pairs(batch, questions)
        logits = self._scores(encoded, questions, lambda _, output: output.logits.float())
        return logits[..., -1] - logits[..., :-1].sum(2)


class PretrainedReader(_Pretrained):
    auto_class = "AutoModelForQuestionAnswering"
    flag = "--answerability-model"

    def __call__(self, batch: Batch, questions: Tensor) -> tuple[Tensor, Tensor]:
        """Positions count the tokeniser's tokens here, and not words."""
        encoded = self._pairs(batch, questions)

        # In each row, find the passage's tokens (sequence 1 of the pair), and the answer's first and last token.
        in_passage = []
        spans = []
        for row in range(len(encoded.input_ids)):
            words, span, _ = batch.items[row // questions.shape[1]].passage
            stop = len(_passage_text(batch, words[: span.stop]))  # in characters
            length = len(_passage_text(batch, words[span.start : span.stop]))
            tokens = [encoded.char_to_token(row, character, 1) for character in range(stop - length, stop)]
            found = [token for token in tokens if token is not None] or [-1]
            spans.append([found[0], found[-1]])
            in_passage.append([sequence == 1 for sequence in encoded.sequence_ids(row)])
        shape = questions.shape[:2]
        outside = send(pad_rows(in_passage) == 0, questions.device).view(*shape, 1, -1)
        real_spans = send(torch.tensor(spans), questions.device).view(*shape, 2)

        def span_logits(_: Any, output: Any) -> Tensor:
            logits = torch.stack([output.start_logits, output.end_logits], 1).float()
            return pad(logits, (0, outside.shape[3] - logits.shape[2]))

        logits = self._scores(encoded, questions, span_logits)
        return logits.masked_fill(outside, -torch.inf).log_softmax(3), real_spans
