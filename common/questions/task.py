"""The question-generation task: its networks, its scores and its files."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from operator import itemgetter
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor

from common.cli import fill_in, flag
from common.data.batches import Columns, Example, Tensors, stable_hash
from common.data.records import MOST_REFERENCES
from common.data.splits import hold_out
from common.data.subwords import Subwords, choose_subwords
from common.data.text import QUESTION_MARKS, RULES, default_min_count, frequent_words, is_tokenized, split_words
from common.errors import InputError
from common.files import json_lines
from common.metrics import bleu
from common.metrics.rouge import text_rouge_l
from common.migration import is_older
from common.models.pretrained import build_pretrained
from common.questions.data import Batch, Lexicon, Split, tags_of, usual_spellings
from common.questions.discriminators import DISCRIMINATORS
from common.questions.files import QuestionReader
from common.questions.pointer import PointerGenerator
from common.questions.toy import toy_questions
from common.report import Evaluation, one_line
from common.task import Task

_SHAPE = ("width", "embed_width", "answer", "position_feature", "case_feature", "tag_feature", "copy", "coverage")
_READING = ("tokenized", "vocab_size", "min_count", "window")
_QUESTION_WORDS = ("what year", "what", "who", "when", "where", "which", "why", "how", "other")
_QUESTION_WORD = re.compile(r"\b(what year|what|who|when|where|which|why|how)(?:m|se)?\b")  # also "whom" and "whose"


class Asking(Task):
    options: ClassVar = {"passage_length": 100, "max_length": 30}
    constant_metric = "rouge_l"
    reader: QuestionReader | None = None  # if examples that it cannot tell apart share their questions as references

    def build(self, generator_class: Any) -> Any:
        description = self.description
        shape = {name: description["architecture"][name] for name in _SHAPE}
        vars(self.args).update(shape, window=description["reading"]["window"])
        self.lexicon = Lexicon(description)
        self.subwords = Subwords(description["pretrained"]) if "pretrained" in description else None
        if self.subwords:
            return build_pretrained(generator_class, self.subwords, self.init, self.args)
        generator_class = generator_class or PointerGenerator
        if not issubclass(generator_class, PointerGenerator):
            raise InputError(f"{generator_class.__name__} is a pretrained generator. Name its model with --model")
        if shape["answer"] == "none":  # a word's distance from the answer would give it away
            shape["position_feature"] = False
        return generator_class(len(self.lexicon), len(self.lexicon.tags) + 1, self.args.dropout, **shape)

    def build_discriminator(self, name: str, model: str | None) -> Any:
        """That Hugging Face model, or else a small network, which checkpoints then hold."""
        args = self.args
        small_class, pretrained_class = DISCRIMINATORS[name]
        if model:
            return pretrained_class(
                model, flag(f"{name}_model"), args.discriminator_device or self.device, args.chunk_size
            )
        self.networks[name] = self.helper(name, small_class(len(self.lexicon), args.discriminator_width, args.dropout))
        return self.networks[name]

    @cached_property
    def _constant(self) -> str:
        """Of some training questions, the one that is most like the others."""
        questions = [example["question"].lower() for example in self.train.examples[:: math.ceil(len(self.train) / 50)]]
        references = [[question] for question in questions]
        return max(
            questions,
            key=lambda text: text_rouge_l([text] * len(questions), references, bleu.tokenize_13a).sum().item(),
        )

    def score_batch(self, batch: Batch, memory: Tensors, tokens: Tensor) -> Tensors:
        return super().score_batch(batch, memory, tokens) | {
            "copy_rate": batch.copy_rate(batch.in_words(tokens)[1])[:, 0]
        }

    def score(self, split: Split, each: Columns, tokens: list[list[int]], fit: dict[str, float]) -> Evaluation:
        """In lower case. One of sacrebleu's tokenisers does for it, even if the data has its own tokens."""
        texts = [text.lower() for text in each["text"]]
        identities = list(map(self.reader.identity if self.reader else id, split.examples))
        questions: dict[object, list[str]] = {}
        for identity, example in zip(identities, split.examples, strict=True):
            questions.setdefault(identity, []).append(example["question"].lower())
        references = [questions[identity][:MOST_REFERENCES] for identity in identities]

        tokenizer = bleu.choose_tokenizer((example["question"] for example in self.train.examples), tokenized=False)
        tokenize = bleu.TOKENIZERS[tokenizer]
        counts = bleu.text_counts(texts, references, tokenize)
        each |= {"rouge_l": text_rouge_l(texts, references, tokenize).tolist(), "bleu_counts": counts.int().tolist()}
        for name in ("context", "answer", "answer_start", "question"):
            each[name] = [example.get(name, math.nan) for example in split.examples]
        asks = Counter([*_QUESTION_WORD.findall(text), "other"][0] for text in texts)
        scores = {
            "constant_rouge_l": text_rouge_l([self._constant] * len(texts), references, tokenize).mean().item(),
            "bleu4": 100 * bleu.corpus_bleu(counts.sum(0)).item(),
            "perplexity": torch.tensor(fit["xe_loss"]).double().exp().item(),
            "token_accuracy": fit["token_accuracy"],
            "question_mark": fmean(text.endswith(tuple(QUESTION_MARKS)) for text in texts),
            "positive": fmean(reward > 0 for reward in each["reward"]),
            **{f"asks_{word.replace(' ', '_')}": asks[word] / len(texts) for word in _QUESTION_WORDS},
        }
        evaluation = self.evaluation(split, each, scores, bleu4=f"corpus, lower case, tok:{tokenizer}")
        each["text"] = [text.rstrip(f"{QUESTION_MARKS} ") for text in texts]  # for the habits
        return evaluation

    def shown(self, example: Example) -> tuple[str, str]:
        return example["answer"], example["question"]

    def texts_for(self, inputs: list[Any]) -> list[str]:
        """Each input is a record with a "context" and an "answer", or a passage alone. A blank one gets a blank."""
        examples = []
        for number, given in enumerate(inputs):
            record = {"id": number, "answer": "", **(given if isinstance(given, Mapping) else {"context": given})}
            if not isinstance(record.get("context"), str) or not isinstance(record["answer"], str | int | float):
                raise InputError(f'input {number} needs a "context" and an "answer" that are strings')
            examples.append(record | {"answer": str(record["answer"]), "question": ""})
        usable = [example for example in examples if example["context"].strip()]
        for example in usable:
            if self.args.answer != "none" and not example["answer"].strip():
                raise InputError(
                    f'example {example["id"]} has no "answer", which this model needs beside its "context"'
                )
        texts = iter(self.write(Split(self, "new", usable), self.args.eval_beam_size)["text"] if usable else [])
        return [next(texts) if example["context"].strip() else "" for example in examples]

    def predicted_files(self) -> dict[str, str]:
        examples = QuestionReader(self.args.fields, need_output=False, keep_blanks=True).read_examples(
            self.args.predict
        )
        texts = self.texts_for(examples)
        rows = [
            {"id": row["id"], "text": text, "answer": row["answer"]} for row, text in zip(examples, texts, strict=True)
        ]
        return {
            "predictions.jsonl": json_lines(rows),
            "predictions.txt": "".join(f"{one_line(text)}\n" for text in texts),
        }


TASK = Asking


def _new_lexicon(examples: list[Example], args: Any) -> dict[str, Any]:
    """A word counts once for each passage that has it, in the text or in a question, so that topics weigh little."""
    tokenized = is_tokenized(
        (example[field] for example in examples for field in ("context", "question")), args.tokenized
    )
    texts: dict[str, list[list[str]]] = {}
    for example in examples:
        if example["context"] not in texts:
            texts[example["context"]] = [split_words(example["context"], tokenized, RULES)]
        texts[example["context"]].append(split_words(example["question"], tokenized, RULES))
    topics = ({word.lower() for words in group for word in words} for group in texts.values())
    spellings = usual_spellings(*(words for group in texts.values() for words in group))
    words = [spellings.get(word, word) for word in frequent_words(topics, args.min_count)[: args.vocab_size]]
    tags = {tag for example in examples for tag in tags_of(example)} if args.tag_feature else ()
    return {"words": words, "tags": sorted(tags), "tokenized": tokenized}


def load_questions(run: Any, generator_class: Any = None) -> Asking:
    """Load what the flags name, print what was found, and build the generator."""
    args = run.args
    if run.init:
        saved = run.init.model["architecture"] | run.init.model["reading"]
        if not DISCRIMINATORS.keys() & run.init.states:
            del saved["discriminator_width"]
        run.inherit(saved)
    reader = QuestionReader(args.fields)
    if not args.data:
        print("No --data: using a small generated toy task")
    rows = reader.read_splits(args.data) if args.data else toy_questions()
    found = {name: [row for row in rows[name] if row["context"].strip() and row["question"].strip()] for name in rows}
    if found != rows:
        print(
            f"Left out {sum(len(rows[name]) - len(found[name]) for name in rows):,} examples with a blank passage or question"
        )
    splits, record = hold_out(found, itemgetter("context"), run, older_field="context")
    train = splits["train"]

    description = {"task": "questions", "rules": run.earlier.get("rules", RULES), **record}
    subwords = choose_subwords(run, "answer", "context", "marked")
    if subwords:
        description["pretrained"] = subwords.description
        fill_in(args, max_length=subwords.output_limit([example["question"] for example in train]))
    texts = len({example["context"] for example in train}) + len(train)
    fill_in(args, min_count=default_min_count(texts, most=3), window=256 if args.answer == "none" else 40)
    description["lexicon"] = run.earlier.get("lexicon") or _new_lexicon(train, args)
    description["reading"] = {name: getattr(args, name) for name in _READING}
    description["architecture"] = {name: getattr(args, name) for name in (*_SHAPE, "discriminator_width")}

    task = Asking(args, description, run.init, run.device, generator_class)
    task.add_data(run, splits, lambda name, examples: Split(task, name, examples))
    task.lexicon.report("train passages", [rows[:1] for rows in task.train.sources])
    task.fingerprint = f"{stable_hash(splits):016x}"
    if args.data and not is_older(run.resumed):
        task.reader = reader
    return task
