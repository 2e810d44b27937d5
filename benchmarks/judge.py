"""Score a finished run's test outputs with a model that gave no reward, beside what people wrote.

    python -m benchmarks.judge runs/mine

It adds to judged.json in the folder, and `benchmarks.table` can then show its scores. They are, for
    captions:      `outside_finds_photo`, under a sentence encoder;
    text pairs:    `outside_perplexity`, under a language model;
    questions:     `outside_f1`, of a model that answers them, with the share of words copied from the passage;
    CoDraw:        `outside_similarity`, under a linear Drawer, also for a Teller that fills in a template.
"""

import re
import string
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import tyro
from torch.nn.functional import cross_entropy, normalize

from benchmarks import codraw_controls
from benchmarks.run_groups import Record, finished_run
from common.checkpoint import Checkpoint
from common.cli import Positive, launch
from common.codraw.data import Games, Rounds
from common.data.caption_files import CaptionReader
from common.data.text import RULES
from common.errors import InputError
from common.hub import from_pretrained, load_model
from common.metrics.text_stats import text_stats
from common.progress import progress
from common.questions.negatives import cloze
from common.questions.passages import Lexicon

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_QUESTIONS_AT_ONCE = 16
_WINDOW = 40  # the copy rate looks at so many words around the answer, as discriminator_rl.py does by default

_Texts = dict[str, list[str]]  # the test outputs of each stage
_Judged = dict[str, Any]  # for each stage, and for "people": its `scores`, and under `examples` each text's own


@dataclass
class Args:
    runs: tyro.conf.Positional[tuple[str, ...]] = ()
    """finished run folders"""
    model: str | None = None
    """a pretrained judge, by Hugging Face name or folder (default: all-MiniLM-L6-v2, distilgpt2 or flan-t5-base)"""
    every: Positive[int] = 1
    """for text pairs and questions: judge only every Nth test output"""
    only_after_rl: bool = False
    """for questions: judge only the outputs of best.pt, which saves time if several runs share their start"""
    bf16: bool = False
    """run the judge in bfloat16"""


def _load(args: Args, kind: str, default: str) -> tuple[Any, Any]:
    name = args.model or default
    model = load_model(kind, name, dtype=torch.bfloat16 if args.bf16 else torch.float32)
    return from_pretrained("AutoTokenizer", name), model.to(_DEVICE)


def _encode(tokenizer: Any, text: str, **options: Any) -> torch.Tensor:
    """One text's ids [1, T]."""
    return tokenizer(text, return_tensors="pt", **options).input_ids.to(_DEVICE)


def _mean_of(name: str, values: list[float]) -> dict[str, Any]:
    return {"scores": {name: fmean(values)}, "examples": {name: values}}


def _judge_captions(args: Args, run: Record, texts: _Texts) -> _Judged:
    """A caption finds its photo if it is nearer to the mean of that photo's references than to any other photo's.

    Each photo's first reference is left out of the mean, and is scored as people's caption.
    """
    references = [example["refs"] for example in run.examples(CaptionReader, run.rows("after_rl"))]
    if min(map(len, references)) < 2:
        raise InputError(f"{run.path}: the judge needs two or more references for each of the run's test images")
    texts["people"] = [refs[0] for refs in references]

    tokenizer, model = _load(args, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2")

    def stacked(captions: Iterable[str]) -> torch.Tensor:
        vectors = []
        for caption in captions:
            states = model(_encode(tokenizer, caption, truncation=True)).last_hidden_state
            vectors.append(states.float().mean(1))
        return normalize(torch.cat(vectors))

    photos = normalize(torch.stack([stacked(refs[1:]).mean(0) for refs in progress(references, "Judging")]))
    judged = {}
    for stage in texts:
        cosines = photos @ stacked(progress(texts[stage], f"Judging {stage}")).T  # [photos, captions]
        found = (cosines >= cosines.diagonal()).sum(0) == 1
        judged[stage] = _mean_of("outside_finds_photo", found.int().tolist())
    return judged


def _judge_pairs(args: Args, rows: list[Any], texts: _Texts) -> _Judged:
    """The perplexity per token of all judged outputs. Repeated text scores well, so also look at `repetition`."""
    if "refs" in rows[0]:
        texts["people"] = [row["refs"][0] for row in rows]
    tokenizer, model = _load(args, "AutoModelForCausalLM", "distilbert/distilgpt2")
    start = tokenizer.bos_token or tokenizer.eos_token

    def losses(text: str) -> torch.Tensor:
        ids = _encode(tokenizer, start + text, truncation=True, add_special_tokens=False)
        return cross_entropy(model(ids).logits[0, :-1].float(), ids[0, 1:], reduction="none")

    judged = {}
    for stage in texts:
        chosen = progress(texts[stage][:: args.every], f"Judging {stage}")
        loss = torch.cat(list(map(losses, chosen))).mean()
        judged[stage] = {"scores": {"outside_perplexity": loss.exp().item()}}
    if "people" in texts:
        judged["people"]["scores"] |= text_stats(texts["people"])
    return judged


def squad_f1(answer: str, truth: str) -> float:
    def words(text: str) -> Counter[str]:
        text = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", text).split())

    shared = (words(answer) & words(truth)).total()
    total = (words(answer) + words(truth)).total()
    return 200 * shared / total if total else 100.0


def _answers(args: Args, prompts: set[str]) -> dict[str, str]:
    """The judge's answer to each prompt."""
    tokenizer, model = _load(args, "AutoModelForSeq2SeqLM", "google/flan-t5-base")
    by_length = sorted(prompts, key=lambda prompt: (len(prompt), prompt))  # so that a batch needs little padding
    answers: dict[str, str] = {}
    for start in progress(range(0, len(by_length), _QUESTIONS_AT_ONCE), "Answering the questions"):
        batch = by_length[start : start + _QUESTIONS_AT_ONCE]
        inputs = tokenizer(batch, padding=True, return_tensors="pt").to(_DEVICE)
        outputs = model.generate(inputs.input_ids, attention_mask=inputs.attention_mask, max_new_tokens=20)
        answers |= dict(zip(batch, tokenizer.batch_decode(outputs, skip_special_tokens=True), strict=True))
    return answers


def _judge_questions(args: Args, rows: list[Any], texts: _Texts) -> _Judged:
    """The F1 of a model that answers each question from the whole passage.

    Copying from the passage scores well. To show how well, a cloze is judged too: the answer's sentence, with "what" in
    place of the answer.
    """
    lexicon = Lexicon(words=[], tags=[], tokenized=False, rules=RULES)
    passages = [lexicon.passage(row) for row in rows]
    others = {
        "people": [row["question"] for row in rows],
        "cloze": [f"{lexicon.join(cloze(passage))}?" for passage in passages],
    }
    texts = {"after_rl": texts["after_rl"]} if args.only_after_rl else texts | others

    def prompt(n: int, question: str) -> str:
        return f"Read this and answer the question\n\n{rows[n]['context']}\n\n{question}"

    chosen = range(0, len(rows), args.every)
    answers = _answers(args, {prompt(n, questions[n]) for questions in texts.values() for n in chosen})
    judged = {}
    for stage, questions in texts.items():
        f1s = [squad_f1(answers[prompt(n, questions[n])], rows[n]["answer"]) for n in chosen]
        judged[stage] = _mean_of("outside_f1", f1s)

    for stage in texts.keys() & others:  # the run has measured its own copy rate
        copied = []
        for n, passage in enumerate(passages):
            window = {word.lower() for word in passage.window(_WINDOW).words}
            copied += [word in window for word in lexicon.split(texts[stage][n].lower())]
        judged[stage]["scores"]["copy_rate"] = fmean(copied)
    return judged


def _judge_games(run: Record, rows: list[Any], texts: _Texts) -> _Judged:
    """The similarity of what a linear Drawer draws. Like the run's judge, it learns from the other half.

    People's messages and the template's also get `similarity`, under the run's judge.
    """
    checkpoint = Checkpoint.load(run.path / "best.pt")
    path = run.args["data"] and str(Path(run.config.get("cwd", "."), run.args["data"]))
    data = codraw_controls.read_games(path, run.args["half"], checkpoint, run.args.get("fields", ()))
    if data.fingerprint != run.fingerprint:
        raise InputError(f"{path}: it is not the data that {run.path} was trained on")
    games = Games(data.test.examples[: len(rows)], data.test.tokenizer, data.test.device)  # for --eval-limit
    linear = codraw_controls.train_linear_drawer(Rounds(data.other_half, games.device))
    neural = codraw_controls.neural_judge(checkpoint, run.args["half"])

    judged = {}
    for stage in texts:
        dialogues = [text.split("\n") for text in texts[stage]]
        judged[stage] = _mean_of("outside_similarity", codraw_controls.similarities(linear, dialogues, games))
    for stage, dialogues in codraw_controls.control_dialogues(games).items():
        examples = {
            "similarity": codraw_controls.similarities(neural, dialogues, games),
            "outside_similarity": codraw_controls.similarities(linear, dialogues, games),
        }
        scores = {name: fmean(values) for name, values in examples.items()}
        said = {"id": [game["id"] for game in games.examples], "text": list(map("\n".join, dialogues))}
        stats = text_stats([message for dialogue in dialogues for message in dialogue])
        judged[stage] = {"scores": scores | stats, "examples": examples | said}
    return judged


@torch.no_grad()
def main(args: Args) -> None:
    if not args.runs:
        raise InputError("Name at least one run folder")
    for run in map(finished_run, args.runs):
        stages = ["before_rl", "control", "after_rl"]
        texts = {stage: run.per_example(stage, "text") for stage in stages if stage in run.results}
        rows = run.rows("after_rl")
        if "cider_d" in rows[0]:
            judged = _judge_captions(args, run, texts)
        elif "src" in rows[0]:
            judged = _judge_pairs(args, rows, texts)
        elif "context" in rows[0]:
            judged = _judge_questions(args, rows, texts)
        elif "canvas" in rows[0]:
            judged = _judge_games(run, rows, texts)
        else:
            raise InputError(f"{run.path}: there is no judge for its task")
        run.add_judged(judged)

        print(run.path)
        names = judged["people" if "people" in judged else "after_rl"]["scores"]
        for stage in judged:
            print(f"  {stage:10}", *(f"{name} {run.scores(stage)[name]:.3f}" for name in names), sep="  ")


if __name__ == "__main__":
    launch(main, Args)
