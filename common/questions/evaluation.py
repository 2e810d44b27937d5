"""Using a question generator without training it: scoring a split, and asking about new passages."""

import re
from collections import Counter
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.checkpoint import Checkpoint
from common.data.text import Vocabulary, space_out
from common.decoding import beam_search
from common.errors import InputError
from common.files import write_jsonl, write_text
from common.metrics.bleu import corpus_bleu, text_counts, tokenize_13a
from common.metrics.habits import word_habits
from common.metrics.rouge import rouge_l
from common.models.generator import Tensors, frozen
from common.padding import END, FIRST_WORD, PAD, trim, without_end
from common.questions.audit import Rewards
from common.questions.build import Asker, build_generator
from common.questions.data import Batch, Split, saved_lexicon
from common.questions.files import read_question_file
from common.questions.pointer import PointerGenerator
from common.report import Evaluation, one_line
from common.scoring import teacher_force

_ROWS, _SAMPLES = 128, 5
_QUESTION_WORDS = ("what year", "what", "who", "when", "where", "which", "why", "how")


def in_words(model: Asker, memory: Tensors, batch: Batch, tokens: Tensor) -> tuple[Batch, Tensor]:
    """The generator's tokens [B, K, T] as the batch and the word ids that rewards take."""
    return (batch, model.to_ids(memory, tokens)) if isinstance(model, PointerGenerator) else batch.as_words(tokens)


def _ask(model: Asker, batch: Batch, args: Any) -> tuple[Tensors, Batch, Tensor]:
    """The batch's memory, and `in_words` of its best questions."""
    memory = model.encode(batch.inputs)
    tokens = beam_search(model, memory, args.eval_beam_size, args.max_length)[:, :1]
    return memory, *in_words(model, memory, batch, tokens)


def _chunks(split: Split, args: Any) -> tuple[Tensor, ...]:
    return ranks.chunks(len(split), _ROWS // args.eval_beam_size)


def _tokenize(text: str) -> list[str]:
    return tokenize_13a(space_out(text).lower())


def _question_word(text: str) -> str:
    match = re.search(rf"\b({'|'.join(_QUESTION_WORDS)})(m|se)?\b", text.lower())
    return match[1] if match else "other"


def evaluate(model: Asker, split: Split, args: Any, rewards: Rewards) -> Evaluation:
    def measure(index: Tensor) -> tuple[Tensors, list[str], list[bool], Tensor]:
        memory, batch, ids = _ask(model, split.batch(index), args)
        targets = model.to_tokens(memory, batch.question) if isinstance(model, PointerGenerator) else batch.subwords[1]
        scored, real, written = teacher_force(model, memory, targets, forbid=False), targets != PAD, ids >= FIRST_WORD
        passage = batch.source.ids * ((batch.source.ids == END).cumsum(1) == 0)
        copied = (ids[..., None] == passage[:, None, None]).any(3) & written
        counted = scored.log_prob(), (scored.likeliest() == targets) & real, real, copied, written
        scores = {name: x[:, 0].cpu() for name, x in rewards(batch, trim(ids)).items()}
        return (
            scores,
            batch.texts(ids),
            (ids[:, 0] != END).all(1).tolist(),
            torch.stack([x.sum() for x in counted]).cpu(),
        )

    with frozen(model):
        parts, worded, unfinished, counted = zip(*ranks.spread(measure, _chunks(split, args)), strict=True)
    examples, texts, sums = (
        [item.example for item in split.items],
        [*chain(*worded)],
        torch.stack(counted).double().sum(0),
    )
    each = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    refs, kinds = [[example["question"]] for example in examples], Counter(map(_question_word, texts))
    counts = text_counts(texts, refs, _tokenize)
    pairs = without_end(
        Vocabulary([]).encode([[_tokenize(a), _tokenize(b)] for a, (b,) in zip(texts, refs, strict=True)])
    )
    each["rouge_l"] = 100 * rouge_l(pairs[:, :1], pairs[:, 1:])[:, 0]
    scores = {
        **{name: values.double().mean().item() for name, values in each.items()},
        "bleu4": 100 * corpus_bleu(counts.sum(0)).item(),
        "perplexity": (-sums[0] / sums[2]).exp().item(),
        "token_accuracy": (sums[1] / sums[2]).item(),
        "copy_rate": (sums[3] / sums[4].clamp(min=1)).item(),
        "question_mark": sum(text.endswith("?") for text in texts) / len(texts),
        "positive": (each["reward"] > 0).double().mean().item(),
        **word_habits([text.lower().rstrip("? ").split() for text in texts]),
        "truncated": fmean(chain(*unfinished)),
        **{f"asks_{word.replace(' ', '_')}": kinds[word] / len(texts) for word in (*_QUESTION_WORDS, "other")},
    }
    rows: list[dict[str, Any]] = [
        {"id": example["id"], "text": texts[i], **{name: example[name] for name in ("context", "answer", "question")}}
        | {name: values[i].item() for name, values in each.items()}
        | {"bleu_counts": counts[i].int().tolist()}
        for i, example in enumerate(examples)
    ]
    samples = [
        {
            "id": str(row["id"]),
            "input": one_line(row["answer"]),
            "output": row["text"],
            "reference": one_line(row["question"]),
        }
        for row in rows[:: max(1, len(rows) // _SAMPLES)][:_SAMPLES]
    ]
    return Evaluation(scores, rows, samples, {"bleu4": "corpus, lower case, tok:13a"})


def predict(args: Any, init: Checkpoint, device: torch.device, folder: Path) -> None:
    """Write a question for every passage in `args.predict`. A blank passage gets a blank question."""
    lexicon, examples = saved_lexicon(args, init), read_question_file(Path(args.predict), need_questions=False)
    model, usable = build_generator(args, lexicon, init, device), [e for e in examples if e["context"].strip()]
    if not usable:
        raise InputError(f"--predict {args.predict}: it holds no passages")
    if args.answer != "none" and (lacking := [example for example in usable if not example["answer"].strip()]):
        raise InputError(
            f"--predict {args.predict}: example {lacking[0]['id']} has no answer, which this model needs. "
            'Use JSON Lines with "context" and "answer"'
        )
    split = Split("Passages", usable, lexicon, args, device)

    def ask(index: Tensor) -> list[str]:
        _, batch, ids = _ask(model, split.batch(index), args)
        return batch.texts(ids)

    with frozen(model):
        texts = chain(*ranks.spread(ask, _chunks(split, args)))
    rows = [
        {"id": e["id"], "text": next(texts) if e["context"].strip() else "", "answer": e["answer"]} for e in examples
    ]
    write_jsonl(folder / "predictions.jsonl", rows)
    write_text(folder / "predictions.txt", "".join(f"{row['text']}\n" for row in rows))
    print(f"Wrote {len(rows):,} questions to {folder / 'predictions.txt'}")
