"""The scores of a question generator, and of the small discriminators, on held-out examples."""

import math
import re
from collections import Counter
from collections.abc import Callable
from statistics import fmean

import torch
from torch import Tensor, nn

from common.data.batches import Tensors
from common.data.text import QUESTION_MARKS
from common.evaluation import OUTPUTS_AT_ONCE, Evaluation, decode_and_score, make_evaluation
from common.metrics import bleu
from common.metrics.rouge import text_rouge_l
from common.metrics.text_stats import text_stats
from common.models.generator import Generator, frozen
from common.padding import PAD
from common.questions.data import Batch, Split
from common.questions.discriminators import best_span
from common.questions.negatives import with_false_questions
from common.rewards import Reward

_SHOWN_FIELDS = ("context", "answer", "answer_start", "question")  # an example's fields in predictions.jsonl
_QUESTION_WORDS = ("what year", "what", "who", "when", "where", "which", "why", "how", "other")
_QUESTION_WORD = re.compile(r"\b(what year|what|who|when|where|which|why|how)(?:m|se)?\b")  # also "whom" and "whose"
_PASSAGES_AT_ONCE = 64  # that a discriminator reads


# The generator


def best_constant_question(train: Split) -> str | None:
    """Of about 50 training questions, the one with the best ROUGE-L against the others."""
    if not train:
        return None
    stride = math.ceil(len(train) / 50)
    questions = [example["question"].lower() for example in train.examples[::stride]]
    references = [[question] for question in questions]

    def total_rouge_l(text: str) -> float:
        return text_rouge_l([text] * len(questions), references, bleu.tokenize_13a).sum().item()

    return max(questions, key=total_rouge_l)


def _question_word_shares(texts: list[str]) -> dict[str, float]:
    matches = map(_QUESTION_WORD.search, texts)
    counts = Counter(match[1] if match else "other" for match in matches)
    return {f"asks_{word.replace(' ', '_')}": counts[word] / len(texts) for word in _QUESTION_WORDS}


def evaluate_questions(
    model: Generator,
    split: Split,
    beam_size: int,
    constant: str | None,
    reward: Reward,
    outputs_at_once: int = OUTPUTS_AT_ONCE,
) -> Evaluation:
    """The reward and its terms, the real questions' perplexity, and text scores, which are computed in lower case.

    With a `constant` question, `constant_rouge_l` is the score of asking that question on every passage.
    """

    def reward_and_word_counts(batch: Batch, tokens: Tensor) -> Tensors:
        _, questions = batch.to_word_ids(tokens)
        copied, words = batch.count_copied(questions)
        return reward(batch, tokens) | {"copied": copied, "words": words}

    max_length = split.preprocessing.max_length
    decoded = decode_and_score(model, split, beam_size, max_length, reward_and_word_counts, False, outputs_at_once)
    copied = sum(decoded.rewards.pop("copied"))
    words = sum(decoded.rewards.pop("words"))

    # Each question's own scores. They use one of sacrebleu's tokenisers, even if the data is already tokenised.
    texts = [text.lower() for text in decoded.texts]
    references = [[question.lower() for question in group] for group in split.references]
    tokenize = bleu.TOKENIZERS[split.bleu_tokenizer]
    counts = bleu.text_counts(texts, references, tokenize)
    columns = {
        "id": [example["id"] for example in split.examples],
        "text": decoded.texts,
        **decoded.rewards,
        "rouge_l": text_rouge_l(texts, references, tokenize).tolist(),
        "bleu_counts": counts.int().tolist(),
    }

    # The scores of the whole split.
    scores = {}
    if constant:
        scores["constant_rouge_l"] = text_rouge_l([constant] * len(texts), references, tokenize).mean().item()
    scores |= {
        "bleu4": 100 * bleu.corpus_bleu(counts.sum(0)).item(),
        "perplexity": torch.tensor(decoded.xe_loss, dtype=torch.double).exp().item(),  # math.exp could overflow
        "token_accuracy": decoded.token_accuracy,
        "copy_rate": copied / max(1, words),
        "question_mark": fmean(text.endswith(tuple(QUESTION_MARKS)) for text in texts),
        "positive": fmean(value > 0 for value in decoded.rewards["reward"]),
        **_question_word_shares(texts),
    }
    answers = [example["answer"] for example in split.examples]
    questions = [example["question"] for example in split.examples]
    evaluation = make_evaluation(columns, scores, decoded.truncated, answers, questions)
    evaluation.variants["bleu4"] = f"corpus, lower case, tok:{split.bleu_tokenizer}"
    for prediction, example in zip(evaluation.predictions, split.examples, strict=True):
        prediction |= {name: example[name] for name in _SHOWN_FIELDS if name in example}

    # `length`, `dangling` and the other text statistics leave out the closing question mark.
    evaluation.scores |= text_stats([text.rstrip(f"{QUESTION_MARKS} ") for text in texts])
    return evaluation


# The small discriminators


def _score_questions(score: Callable[[Batch, Tensor], Tensor], split: Split, kinds: tuple[str, ...] = ()) -> Tensor:
    """The scores [N, 1 + kinds] of each real question and its false ones. NaN marks one that could not be made."""

    def score_batch(batch: Batch) -> Tensors:
        seed = str(batch.examples[0]["id"])  # so that every validation has the same false questions
        questions = with_false_questions(batch, split, kinds, seed)
        return {"scores": score(batch, questions).where(questions[..., 0] != PAD, torch.nan)}

    return torch.tensor(split.map_batches(score_batch, _PASSAGES_AT_ONCE, "Evaluating")["scores"])


def _as_evaluation(means: Tensors) -> Evaluation:
    return Evaluation({name: mean.nan_to_num().item() for name, mean in means.items()})


def evaluate_language_model(network: nn.Module, split: Split) -> Evaluation:
    with frozen(network):
        log_perplexities = _score_questions(network, split)
    return _as_evaluation({"perplexity": log_perplexities.mean().exp()})


def evaluate_classifier(network: nn.Module, split: Split, kinds: tuple[str, ...]) -> Evaluation:
    """`ranked` is how often a real question scores above a false one on its passage. `f1` is for the real class."""
    with frozen(network):
        logits = _score_questions(network, split, kinds)
    wins = (logits[:, :1] > logits[:, 1:]).sum(0)  # [kinds]
    comparisons = (~logits[:, 1:].isnan()).sum(0)
    accepted = logits > 0
    means = {
        "ranked": wins.sum() / comparisons.sum(),
        "f1": 2 * accepted[:, 0].sum() / (accepted.sum() + len(logits)),
    }
    for n, kind in enumerate(kinds):
        if comparisons[n]:
            means[f"ranked_{kind}"] = wins[n] / comparisons[n]
    return _as_evaluation(means)


def evaluate_reader(network: nn.Module, split: Split) -> Evaluation:
    """F1 and exact match of the answer's positions. So the right words at another place in the passage are wrong."""

    def span_f1(batch: Batch, questions: Tensor) -> Tensor:
        log_probs, span = network(batch, questions)
        first, last = best_span(log_probs).unbind(2)
        real_first, real_last = span.unbind(2)
        shared = last.minimum(real_last) - first.maximum(real_first) + 1
        both_lengths = last - first + real_last - real_first + 2
        f1 = 2 * shared.clamp(min=0) / both_lengths
        return f1.where(real_first >= 0, torch.nan)

    with frozen(network):
        scores = _score_questions(span_f1, split)
    f1 = scores[~scores.isnan()]
    return _as_evaluation({"f1": f1.mean(), "exact": (f1 == 1).float().mean()})
