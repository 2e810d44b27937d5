"""The small discriminators. Each takes a batch and K questions on each of its passages, as word ids [B, K, T]."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, pad

from common.models.encoder import Encoder, Words
from common.padding import END, PAD, START, UNKNOWN, known
from common.questions.data import CASES, Batch

_UNKNOWN_WORDS = 20  # UNKNOWN stands for about so many of a passage's words. If it were one, rare words would be cheap
_MATCH_FEATURES = 5
_NEIGHBOURS = 5  # the words on each side that count towards the density of matches


def _density(weights: Tensor) -> Tensor:
    """A moving average along [N, L], scaled up to the size of the other features."""
    return avg_pool1d(weights, 2 * _NEIGHBOURS + 1, stride=1, padding=_NEIGHBOURS) * 4


def _matches(ours: Tensor, theirs: Tensor, vocab_size: int) -> Tensor:
    """How each of our words [N, A] occurs among theirs [N, B]: [N, A, _MATCH_FEATURES]. Unknown words match too."""
    same = (ours[:, :, None] == theirs[:, None]) & (ours > END)[:, :, None]  # [N, A, B]
    same_before = pad(same, (1, -1, 1, -1))  # whether the two words before them match
    occurs = same.any(2)
    occurs_as_pair = (same & same_before).any(2)

    # Ids go by frequency. A rare word's match weighs more, and the weight is shared between its occurrences.
    rarity = ours.clamp(1, vocab_size).log() / math.log(vocab_size)
    weights = same * rarity[:, :, None] ** 2 / same.sum(2, keepdim=True).clamp(min=1)
    density_here = _density(weights.sum(2))
    density_there = (same * _density(weights.sum(1))[:, None]).amax(2)  # at the word's best occurrence
    return torch.stack([rarity, occurs, occurs_as_pair, density_here, density_there], 2)


def _for_each_question(per_passage: Tensor, questions: Tensor) -> Tensor:
    """[B, ...] -> [B * K, ...]"""
    return per_passage.repeat_interleave(questions.shape[1], 0)


class LanguageModel(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(Words(vocab_size, width), width, layers=1, brnn="off", dropout=dropout)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, batch: Batch, questions: Tensor) -> Tensor:
        """The mean negative log-probability of each question's tokens, [B, K]."""
        words = known(questions.flatten(0, 1), self.head.out_features)
        previous = pad(words, (1, -1), value=START).masked_fill(words == PAD, PAD)
        states, _, _, _ = self.encoder(previous)
        real = words != PAD

        log_probs = self.head(self.dropout(states)).log_softmax(2)
        nll = -log_probs.gather(2, words[..., None]).squeeze(2)
        total = (nll * real).sum(1) + math.log(_UNKNOWN_WORDS) * (words == UNKNOWN).sum(1)
        lengths = real.sum(1).clamp(min=1)
        return (total / lengths).view(questions.shape[:2])


class _QuestionEncoder(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        words = Words(vocab_size, width // 2)
        self.encoder = Encoder(words, width, layers=1, brnn="concat", dropout=dropout, extra=_MATCH_FEATURES)

    def forward(self, questions: Tensor, passages: Tensor) -> Tensor:
        """[N, T] and [N, P] -> the first word's state beside the maximum over all words, [N, 2 * width]."""
        vocab_size = self.encoder.words.num_embeddings
        features = _matches(questions, passages, vocab_size)
        states, real, _, _ = self.encoder(known(questions, vocab_size), features)
        first = states[:, 0]
        pooled = states.masked_fill(~real[..., None], -torch.inf).max(1).values
        return torch.cat([first, pooled], 1)


class Classifier(nn.Module):
    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.question = _QuestionEncoder(vocab_size, width, dropout)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, batch: Batch, questions: Tensor) -> Tensor:
        """The logit that each question is a real one on its passage, [B, K]."""
        passages = _for_each_question(batch.passage, questions)
        encoded = self.question(questions.flatten(0, 1), passages)
        return self.head(encoded).view(questions.shape[:2])


class Reader(nn.Module):
    """After FastQA (Weissenborn et al., 2017): the passage is read with marks on the question's words."""

    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.question = _QuestionEncoder(vocab_size, width, dropout)
        self.dropout = nn.Dropout(dropout)
        words = self.question.encoder.words
        self.passage = Encoder(words, width, layers=1, brnn="concat", dropout=dropout, extra=_MATCH_FEATURES + CASES)
        self.modulate = nn.Linear(2 * width, 2 * width)
        self.head = nn.Linear(width, 2)

    def forward(self, batch: Batch, questions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities of the answer's first and last word [B, K, 2, P], and the real span [B, K, 2]."""
        vocab_size = self.passage.words.num_embeddings
        rows = questions.flatten(0, 1)
        passages = _for_each_question(batch.passage, questions)
        cases = _for_each_question(batch.passage_case, questions)

        # Read the passage, once for each question.
        one_hot_case = cases[..., None] == torch.arange(CASES, device=cases.device)
        features = torch.cat([_matches(passages, rows, vocab_size), one_hot_case], 2)
        states, real, _, _ = self.passage(known(passages, vocab_size), features)

        # The question scales and shifts those states.
        question = self.dropout(self.question(rows, passages))
        scale, shift = self.modulate(question)[:, None].chunk(2, 2)
        logits = self.head(shift.addcmul(states, 1 + scale).relu()).mT  # [B * K, 2, P]
        log_probs = logits.masked_fill(~real[:, None], -torch.inf).log_softmax(2)

        shape = questions.shape[:2]
        return log_probs.unflatten(0, shape), batch.span[:, None].expand(*shape, 2)
