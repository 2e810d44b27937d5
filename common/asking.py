"""Using a question generator without training it: scoring a split, and asking about new passages."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.audit import Rewards
from common.checkpoint import Checkpoint
from common.data.question_files import read_question_file
from common.data.questions import Batch, Split, saved_lexicon
from common.data.text import Vocabulary
from common.decoding import beam_search
from common.errors import InputError
from common.files import write_jsonl, write_text
from common.metrics.bleu import corpus_bleu, text_counts, tokenize_13a
from common.metrics.habits import habits
from common.metrics.rouge import rouge_l
from common.models.generator import Tensors, frozen
from common.models.pointer import PointerGenerator
from common.models.question_networks import build_generator
from common.padding import FIRST_WORD, PAD, trim, without_end
from common.report import Evaluation, one_line
from common.scoring import teacher_force

_ROWS, _SAMPLES = 128, 5
_QUESTION_WORDS = ("what year", "what", "who", "when", "where", "which", "why", "how")


def _ask(model: PointerGenerator, split: Split, args: Any) -> Iterator[tuple[Batch, Tensors, Tensor]]:
    """Each batch, its memory, and its best questions as word ids [B, 1, max_length]."""
    for batch in map(split.batch, torch.arange(len(split)).split(max(1, _ROWS // args.eval_beam_size))):
        memory = model.encode(batch.source)
        yield (
            batch,
            memory,
            model.to_ids(memory, beam_search(model, memory, args.eval_beam_size, args.max_length)[:, :1]),
        )


def _tokenize(text: str) -> list[str]:
    return tokenize_13a(text.lower())


def _question_word(text: str) -> str:
    match = re.search(rf"\b({'|'.join(_QUESTION_WORDS)})(m|se)?\b", text.lower())
    return match[1] if match else "other"


def evaluate(model: PointerGenerator, split: Split, args: Any, rewards: Rewards) -> Evaluation:
    parts, questions, texts, sums = [], [], [], torch.zeros(5, dtype=torch.double)
    with frozen(model):
        for batch, memory, ids in _ask(model, split, args):
            parts.append(rewards(batch, trim(ids)))
            questions.append(ids[:, 0].cpu())
            texts += batch.texts(ids)
            targets = model.to_tokens(memory, batch.question)
            scored, real, written = (
                teacher_force(model, memory, targets, forbid=False),
                targets != PAD,
                ids >= FIRST_WORD,
            )
            copied = (ids[..., None] == memory["ids"][:, None, None]).any(3) & written
            counted = scored.log_prob(), (scored.likeliest() == targets) & real, real, copied, written
            sums += torch.stack([x.sum() for x in counted]).cpu()
    examples, each = (
        [item.example for item in split.items],
        {name: torch.cat([p[name][:, 0] for p in parts]) for name in parts[0]},
    )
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
        **habits(torch.cat(questions), [text.lower().rstrip("? ").split() for text in texts]),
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
    with frozen(model):
        asked = _ask(model, Split("Passages", usable, lexicon, args, device), args)
        texts = iter([text for batch, _, ids in asked for text in batch.texts(ids)])
    rows = [
        {"id": e["id"], "text": next(texts) if e["context"].strip() else "", "answer": e["answer"]} for e in examples
    ]
    write_jsonl(folder / "predictions.jsonl", rows)
    write_text(folder / "predictions.txt", "".join(f"{row['text']}\n" for row in rows))
    print(f"Wrote {len(rows):,} questions to {folder / 'predictions.txt'}")
