"""Score a finished run's test outputs with a pretrained model that gave no reward, beside what people wrote.

    python -m benchmarks.judge runs/mine

It writes judged.json into the folder, and `benchmarks.table` then knows its scores. They are, for
    captions:      `outside_finds_photo`, under a sentence encoder;
    text pairs:    `outside_perplexity`, under a language model;
    questions:     `outside_f1`, of a reader, beside the copy rate and a cloze's score.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import tyro
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.outside_reader import Rows, as_clozes, copy_rate, reader_f1
from benchmarks.run_groups import Record
from common.captions.files import read_captions
from common.cli import Positive, check_args, launch
from common.errors import InputError
from common.files import write_json
from common.hub import from_pretrained, load_model
from common.metrics.habits import word_habits

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_TEXTS_AT_ONCE = 32

# For each stage, and for "people": the `scores`, and under `examples` a judge's value for each text that it read.
_Judged = dict[str, dict[str, Any]]


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[Path, ...]]
    """finished run folders"""
    model: str | None = None
    """the judge, by Hugging Face name or folder (default: all-MiniLM-L6-v2, distilgpt2 or flan-t5-base)"""
    every: Positive[int] = 1
    """pairs and questions: judge only one test output in so many"""
    bf16: bool = False
    """run the judge in bfloat16"""


def _load(kind: str, name: str, bf16: bool) -> tuple[Any, Any]:
    dtype = torch.bfloat16 if bf16 else torch.float32
    model = load_model(kind, name, "--model", dtype=dtype).to(_DEVICE)
    return from_pretrained("AutoTokenizer", name, "--model"), model


def _by_length(texts: list[str]) -> list[list[str]]:
    """The different texts, in batches of a like length."""
    ordered = sorted(set(texts), key=lambda text: (len(text), text))
    return [ordered[start : start + _TEXTS_AT_ONCE] for start in range(0, len(ordered), _TEXTS_AT_ONCE)]


@torch.no_grad()
def _sentence_vectors(name: str, texts: list[str], bf16: bool) -> dict[str, Tensor]:
    tokenizer, model = _load("AutoModel", name, bf16)
    vectors: dict[str, Tensor] = {}
    for chunk in _by_length(texts):
        inputs = tokenizer(chunk, padding=True, truncation=True, return_tensors="pt").to(_DEVICE)
        states = model(**inputs).last_hidden_state.float()
        summed = (states * inputs.attention_mask[..., None]).sum(1)
        vectors |= dict(zip(chunk, normalize(summed).cpu(), strict=True))
    return vectors


def _test_references(run: Record, rows: Rows) -> list[list[str]]:
    flags = run.config["args"]
    if not flags["data"]:
        raise InputError(f"{run.path}: a run of the toy task has no captions on disk to judge against")
    path = Path(run.config.get("cwd", "."), flags["data"])
    splits = read_captions(path, tuple(flags.get("fields", ())))
    by_id = {example["id"]: example["refs"] for example in splits.get("test") or splits["train"]}
    references = [by_id.get(row["id"], []) for row in rows]
    if min(map(len, references)) < 2:
        raise InputError(f"{path}: the judge needs two or more references for each of the run's test images")
    return references


def _judge_captions(args: Args, run: Record, outputs: dict[str, Rows]) -> _Judged:
    """A caption finds its photo if it is nearer to the mean of that photo's references than to any other photo's.

    Each photo's first reference is left out of the mean, and stands for people.
    """
    references = _test_references(run, outputs["after_rl"])
    captions = {stage: [row["text"] for row in rows] for stage, rows in outputs.items()}
    captions["people"] = [refs[0] for refs in references]

    texts = [text for group in [*captions.values(), *references] for text in group]
    vectors = _sentence_vectors(args.model or "sentence-transformers/all-MiniLM-L6-v2", texts, args.bf16)
    photos = normalize(torch.stack([torch.stack([vectors[ref] for ref in refs[1:]]).mean(0) for refs in references]))

    judged = {}
    for stage, texts in captions.items():
        cosines = torch.stack([vectors[text] for text in texts]) @ photos.T
        found = ((cosines >= cosines.diagonal()[:, None]).sum(1) == 1).int().tolist()
        judged[stage] = {"scores": {"outside_finds_photo": fmean(found)}, "examples": {"outside_finds_photo": found}}
    return judged


@torch.no_grad()
def _log_probs(name: str, texts: list[str], bf16: bool) -> dict[str, Tensor]:
    """For each text, the log-probability of each of its tokens after the model's start token."""
    tokenizer, model = _load("AutoModelForCausalLM", name, bf16)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "right"
    start = tokenizer.bos_token or tokenizer.eos_token
    log_probs = {}
    for chunk in _by_length(texts):
        framed = [start + text for text in chunk]
        inputs = tokenizer(framed, padding=True, truncation=True, add_special_tokens=False, return_tensors="pt")
        inputs = inputs.to(_DEVICE)
        distributions = model(**inputs).logits[:, :-1].float().log_softmax(2)
        chosen = distributions.gather(2, inputs.input_ids[:, 1:, None])[..., 0]
        for text, values, real in zip(chunk, chosen, inputs.attention_mask[:, 1:], strict=True):
            log_probs[text] = values[real.bool()].cpu()
    return log_probs


def _judge_pairs(args: Args, outputs: dict[str, Rows]) -> _Judged:
    """Perplexity for each token, over all judged outputs. A loop has a low one, so read it beside `repetition`."""
    texts = {stage: [row["text"] for row in rows] for stage, rows in outputs.items()}
    if "refs" in outputs["after_rl"][0]:
        texts["people"] = [row["refs"][0] for row in outputs["after_rl"]]
    read = [text for group in texts.values() for text in group[:: args.every]]
    log_probs = _log_probs(args.model or "distilbert/distilgpt2", read, args.bf16)

    judged: _Judged = {}
    for stage, group in texts.items():
        tokens = torch.cat([log_probs[text] for text in group[:: args.every]])
        judged[stage] = {"scores": {"outside_perplexity": math.exp(-tokens.mean())}}
    if "people" in texts:
        judged["people"]["scores"] |= word_habits([text.split() for text in texts["people"]])
    return judged


def _judge_questions(args: Args, outputs: dict[str, Rows]) -> _Judged:
    examples = outputs["after_rl"]
    yardsticks = {"people": [row | {"text": row["question"]} for row in examples], "cloze": as_clozes(examples)}
    question_sets = outputs | yardsticks
    read = [rows[:: args.every] for rows in question_sets.values()]
    f1s = reader_f1(args.model or "google/flan-t5-base", read, args.bf16).tolist()

    judged: _Judged = {}
    for stage, f1 in zip(question_sets, f1s, strict=True):
        judged[stage] = {"scores": {"outside_f1": fmean(f1)}, "examples": {"outside_f1": f1}}
    for stage, rows in yardsticks.items():  # the run has measured its own
        judged[stage]["scores"]["copy_rate"] = copy_rate(rows)
    return judged


def _judge(args: Args, run: Record) -> _Judged:
    if not run.results:
        raise InputError(f"{run.path} is unfinished. Resume it first")
    stages = ["before_rl", "control", "after_rl"]
    outputs = {stage: run.predictions(stage) for stage in stages if stage in run.results}
    fields = outputs["after_rl"][0]
    if "cider_d" in fields:
        return _judge_captions(args, run, outputs)
    if "src" in fields:
        return _judge_pairs(args, outputs)
    if "context" in fields:
        return _judge_questions(args, outputs)
    raise InputError(f"{run.path}: its task has no pretrained judge. For CoDraw, run with --nearest-drawer")


def main(args: Args) -> None:
    args = check_args(args, "judge")
    if not args.runs:
        raise InputError("Name at least one run folder")
    for path in args.runs:
        judged = _judge(args, Record(path))
        write_json(path / "judged.json", judged)

        run = Record(path)
        print(path)
        names = list(judged.get("people", judged["after_rl"])["scores"])
        for stage in judged:
            scores = run.scores(stage, "test")
            print(f"  {stage:10}" + "  ".join(f"{name} {scores[name]:.3f}" for name in names))


if __name__ == "__main__":
    launch(main, Args)
