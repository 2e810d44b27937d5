"""A question generator's scores on the held-out splits."""

import re
from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from common import ranks
from common.data.splits import Example
from common.data.text import QUESTION_MARKS
from common.decoding import beam_search
from common.metrics.bleu import TOKENIZERS, corpus_bleu, text_counts
from common.metrics.habits import word_habits
from common.metrics.rouge import text_rouge_l
from common.models.generator import Tensors, frozen
from common.models.hugging_face import Pretrained, rows_at_once
from common.padding import END, FIRST_WORD, PAD, trim
from common.questions.audit import Rewards, join_batches
from common.questions.build import Asker
from common.questions.data import Batch, QuestionData, Split
from common.report import Evaluation, one_line
from common.scoring import teacher_force

HYPOTHESES = 128  # the most that are decoded at once, over all the beams of a batch
_SAMPLES = 5
_QUESTION_WORDS = ("what year", "what", "who", "when", "where", "which", "why", "how")
_QUESTION_WORD = re.compile(rf"\b({'|'.join(_QUESTION_WORDS)})(m|se)?\b")  # also "whom" and "whose"


class DecodingFlags(Protocol):
    eval_beam_size: int
    max_length: int


def in_words(model: Asker, memory: Tensors, batch: Batch, tokens: Tensor) -> tuple[Batch, Tensor]:
    """The generator's tokens [B, K, T] as the batch and the word ids that rewards take."""
    if isinstance(model, Pretrained):
        return batch.as_words(tokens)
    return batch, model.to_ids(memory, tokens)


def real_tokens(model: Asker, memory: Tensors, batch: Batch) -> Tensor:
    """The real questions in the generator's own tokens, [B, 1, T]."""
    if isinstance(model, Pretrained):
        return batch.subwords[1]
    return model.to_tokens(memory, batch.question)


def best_questions(model: Asker, memory: Tensors, batch: Batch, args: DecodingFlags) -> tuple[Batch, Tensor]:
    """`in_words` of each passage's best question, [B, 1, T]."""
    beams = beam_search(model, memory, args.eval_beam_size, args.max_length)
    return in_words(model, memory, batch, trim(beams[:, :1]))


def decoding_batches(split: Split, args: DecodingFlags, hypotheses: int = HYPOTHESES) -> tuple[Tensor, ...]:
    return ranks.chunks(len(split), hypotheses // args.eval_beam_size)


def copied_words(batch: Batch, questions: Tensor) -> Tensor:
    """Which of the word ids [B, K, T] are words of the generator's window."""
    in_window = (batch.source.ids == END).cumsum(1) == 0  # the answer follows END
    window = batch.source.ids * in_window  # [B, S]
    is_in_window = (questions[..., None] == window[:, None, None]).any(3)
    return is_in_window & (questions >= FIRST_WORD)


def _token_counts(model: Asker, memory: Tensors, batch: Batch, questions: Tensor) -> Tensors:
    """Sums over a batch, each of shape [1]: how the model predicts the real questions, and what its own ones hold."""
    targets = real_tokens(model, memory, batch)
    is_real = targets != PAD
    scored = teacher_force(model, memory, targets, forbid=False)

    counted = {
        "log_prob": scored.log_prob(),
        "predicted": (scored.likeliest() == targets) & is_real,
        "real": is_real,
        "copied": copied_words(batch, questions),
        "words": questions >= FIRST_WORD,
        "truncated": (questions != END).all(2),
    }
    return {name: values.sum()[None].cpu() for name, values in counted.items()}


def _question_word_shares(texts: list[str]) -> dict[str, float]:
    counts: Counter[str] = Counter()
    for text in texts:
        match = _QUESTION_WORD.search(text.lower())
        counts[match[1] if match else "other"] += 1
    return {f"asks_{word.replace(' ', '_')}": counts[word] / len(texts) for word in (*_QUESTION_WORDS, "other")}


def _predictions(examples: list[Example], texts: list[str], each: Tensors, bleu_counts: Tensor) -> list[dict[str, Any]]:
    rows = []
    for i, example in enumerate(examples):
        row = {"id": example["id"], "text": texts[i]}
        row |= {name: example[name] for name in ("context", "answer", "answer_start", "question") if name in example}
        row |= {name: values[i].item() for name, values in each.items()}
        row["bleu_counts"] = bleu_counts[i].int().tolist()
        rows.append(row)
    return rows


def _samples(predictions: list[dict[str, Any]]) -> list[dict[str, str]]:
    """A few, spread evenly over the split."""
    stride = max(1, len(predictions) // _SAMPLES)
    return [
        {
            "id": str(row["id"]),
            "input": one_line(row["answer"]),
            "output": row["text"],
            "reference": one_line(row["question"]),
        }
        for row in predictions[::stride][:_SAMPLES]
    ]


def evaluate(
    model: Asker,
    split: Split,
    args: DecodingFlags,
    rewards: Rewards,
    sampled_at_once: int | None = None,
    constant: str = "",
) -> Evaluation:
    """`sampled_at_once` are the samples of a micro-batch, which bound a pretrained generator's memory here too.

    `constant_rouge_l` is what the `constant` question would get.
    """

    def measure(index: Tensor) -> tuple[list[str], Tensors, Tensors]:
        batch = split.batch(index)
        memory = model.encode(batch.inputs)
        batch, questions = best_questions(model, memory, batch, args)
        counts = _token_counts(model, memory, batch, questions)
        earned = {name: values[:, 0].cpu() for name, values in rewards(batch, trim(questions)).items()}
        return batch.texts(questions), earned, counts

    # Ask about every passage.
    hypotheses = rows_at_once(model, HYPOTHESES, sampled_at_once)
    with frozen(model):
        parts = ranks.spread(measure, decoding_batches(split, args, hypotheses))
    texts = [text for batch_texts, _, _ in parts for text in batch_texts]
    each = join_batches([earned for _, earned, _ in parts])  # every example's scores
    counts = join_batches([batch_counts for _, _, batch_counts in parts])
    total = {name: values.double().sum() for name, values in counts.items()}

    # Compare the texts with the real questions.
    def tokenize(text: str) -> list[str]:
        return TOKENIZERS[split.bleu_tokenizer](text.lower())

    examples = [item.example for item in split.items]
    references = split.references
    bleu_counts = text_counts(texts, references, tokenize)
    each["rouge_l"] = 100 * text_rouge_l(texts, references, tokenize)

    words = [text.lower().rstrip(f"{QUESTION_MARKS} ").split() for text in texts]
    scores = {
        **{name: values.double().mean().item() for name, values in each.items()},
        "constant_rouge_l": 100 * text_rouge_l([constant] * len(texts), references, tokenize).mean().item(),
        "bleu4": 100 * corpus_bleu(bleu_counts.sum(0)).item(),
        "perplexity": (-total["log_prob"] / total["real"]).exp().item(),
        "token_accuracy": (total["predicted"] / total["real"]).item(),
        "copy_rate": (total["copied"] / total["words"].clamp(min=1)).item(),
        "question_mark": fmean(text.endswith(tuple(QUESTION_MARKS)) for text in texts),
        "positive": (each["reward"] > 0).double().mean().item(),
        **word_habits(words),
        "truncated": total["truncated"].item() / len(texts),
        **_question_word_shares(texts),
    }
    predictions = _predictions(examples, texts, each, bleu_counts)
    variants = {"bleu4": f"corpus, lower case, tok:{split.bleu_tokenizer}"}
    return Evaluation(scores, predictions, _samples(predictions), variants)


def _checksum(network: nn.Module) -> tuple[int, ...]:
    """For each tensor of trained weights, the sum of its bit patterns. Any update changes these."""
    sums = [weight.detach().view(torch.int32).sum() for weight in network.parameters() if weight.requires_grad]
    return tuple(torch.stack(sums).tolist())


class Evaluator:
    """`evaluate`, once for each split and state of the weights.

    The rewards make it slow, and a run comes back to the same weights: xe.pt and best.pt have been validated before,
    and best.pt is often the last model, or the one before RL.
    """

    def __init__(
        self, data: QuestionData, args: DecodingFlags, rewards: Rewards, sampled_at_once: int | None = None
    ) -> None:
        self._sampled_at_once = sampled_at_once
        self._splits = data.held_out
        self._constant = data.constant
        self._args = args
        self._rewards = rewards
        self._done: dict[tuple[str, tuple[int, ...]], Evaluation] = {}

    def _evaluate(self, model: Asker, name: str) -> Evaluation:
        key = (name, _checksum(model))
        if key not in self._done:
            split = self._splits[name]
            evaluation = evaluate(model, split, self._args, self._rewards, self._sampled_at_once, self._constant)
            if name == "valid":  # there can be many, and nothing reads their predictions
                evaluation = replace(evaluation, predictions=[])
            self._done[key] = evaluation
        return self._done[key]

    def validation(self, model: Asker) -> Evaluation:
        return self._evaluate(model, "valid")

    def held_out(self, model: Asker) -> dict[str, Evaluation]:
        return {name: self._evaluate(model, name) for name in self._splits}
