"""The small discriminators. Each takes a batch and K questions on each of its passages, as word ids [B, K, T]."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, one_hot, pad

from common.models.encoder import Encoder, Words
from common.models.generator import Dropout
from common.padding import END, PAD, START, UNKNOWN, known
from common.questions.data import CASES, Batch

_UNKNOWN_WORDS = 20  # about so many occur in a passage; if UNKNOWN stood for one word, rare words would be cheap
_MATCH_FEATURES = 5


def _matches(ours: Tensor, theirs: Tensor, vocab_size: int) -> Tensor:
    """How each of our words [N, A] occurs among theirs [N, B]: [N, A, _MATCH_FEATURES]. Unknown words match too."""
    same = (ours[:, :, None] == theirs[:, None]) & (ours > END)[:, :, None]
    rarity = ours.clamp(1, vocab_size).log() / math.log(vocab_size)
    weights = same * rarity[:, :, None] ** 2 / same.sum(2, keepdim=True).clamp(min=1)
    here, there = (avg_pool1d(weights.sum(dim), 11, 1, 5) * 4 for dim in (2, 1))  # how densely the matches lie
    as_pair = (same & pad(same, (1, -1, 1, -1))).any(2)
    return torch.stack([rarity, same.any(2), as_pair, here, (same * there[:, None]).amax(2)], 2)


class LanguageModel(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder, self.dropout = Encoder(Words(vocab_size, width), width, 1, "off", dropout), Dropout(dropout)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, batch: Batch, questions: Tensor) -> Tensor:
        """The mean negative log-probability of each question's tokens, [B, K]."""
        words = known(questions.flatten(0, 1), self.head.out_features)
        states, _, _, _ = self.encoder(pad(words, (1, -1), value=START) * (words != PAD))
        words = words[:, : states.shape[1]]
        logits = self.head(self.dropout(states)).flatten(0, 1)
        nll = nn.functional.cross_entropy(logits, words.flatten(), ignore_index=PAD, reduction="none").view_as(words)
        total = nll.sum(1) + math.log(_UNKNOWN_WORDS) * (words == UNKNOWN).sum(1)
        return (total / (words != PAD).sum(1).clamp(min=1)).view(questions.shape[:2])


class _QuestionEncoder(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(Words(vocab_size, width // 2), width, 1, "concat", dropout, extra=_MATCH_FEATURES)

    def forward(self, questions: Tensor, passages: Tensor) -> Tensor:
        """[N, T] and [N, P] -> [N, 2 * width]"""
        size = self.encoder.words.num_embeddings
        states, real, _, _ = self.encoder(known(questions, size), _matches(questions, passages, size))
        return torch.cat([states[:, 0], states.masked_fill(~real[..., None], -torch.inf).max(1).values], 1)


class Classifier(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.question = _QuestionEncoder(vocab_size, width, dropout)
        self.head = nn.Sequential(Dropout(dropout), nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, batch: Batch, questions: Tensor) -> Tensor:
        """The logit that each question is a real one on its passage, [B, K]."""
        passages = batch.passage.repeat_interleave(questions.shape[1], 0)
        return self.head(self.question(questions.flatten(0, 1), passages)).view(questions.shape[:2])


class Reader(nn.Module):
    """After FastQA (Weissenborn et al., 2017): the passage is read with marks on the question's words."""

    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.question, self.dropout = _QuestionEncoder(vocab_size, width, dropout), Dropout(dropout)
        self.passage = Encoder(self.question.encoder.words, width, 1, "concat", dropout, extra=_MATCH_FEATURES + CASES)
        self.modulate, self.head = nn.Linear(2 * width, 2 * width), nn.Linear(width, 2)

    def forward(self, batch: Batch, questions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities of the answer's first and last word [B, K, 2, P], and the real span [B, K, 2]."""
        (b, k, _), size, questions = questions.shape, self.passage.words.num_embeddings, questions.flatten(0, 1)
        passages, case = (x.repeat_interleave(k, 0) for x in (batch.passage, batch.passage_case))
        features = torch.cat([_matches(passages, questions, size), one_hot(case, CASES)], 2)
        states, real, _, _ = self.passage(known(passages, size), features)
        scale, shift = self.modulate(self.dropout(self.question(questions, passages)))[:, None].chunk(2, 2)
        logits = self.head(shift.addcmul(states, 1 + scale).relu()).mT.masked_fill(~real[:, None], -torch.inf)
        return logits.log_softmax(2).unflatten(0, (b, k)), batch.span[:, None].expand(b, k, 2)
