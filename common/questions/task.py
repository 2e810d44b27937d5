"""The question-generation task: its networks, its scores and its files."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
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
_PREDICTED = ("context", "answer", "answer_start", "question")  # an example's fields in predictions.jsonl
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
        tags = len(self.lexicon.tags) + 1  # 0 stands for any other
        return generator_class(len(self.lexicon), tags, self.args.dropout, **shape)

    def build_discriminator(self, name: str, model: str | None) -> Any:
        """That Hugging Face model, or else a small network, which checkpoints then hold."""
        args = self.args
        small_class, pretrained_class = DISCRIMINATORS[name]
        if model:
            device = args.discriminator_device or self.device
            return pretrained_class(model, flag(f"{name}_model"), device, args.chunk_size)
        network = small_class(len(self.lexicon), args.discriminator_width, args.dropout)
        self.networks[name] = self.helper(name, network)
        return network

    @cached_property
    def _constant(self) -> str:
        """Of some training questions, the one that is most like the others."""
        stride = math.ceil(len(self.train) / 50)
        questions = [example["question"].lower() for example in self.train.examples[::stride]]
        references = [[question] for question in questions]

        def likeness(text: str) -> float:
            return text_rouge_l([text] * len(questions), references, bleu.tokenize_13a).sum().item()

        return max(questions, key=likeness)

    def _references(self, examples: list[Example]) -> list[list[str]]:
        identity = self.reader.identity if self.reader else id
        questions = defaultdict(list)
        for example in examples:
            questions[identity(example)].append(example["question"].lower())
        return [questions[identity(example)][:MOST_REFERENCES] for example in examples]

    def score_batch(self, batch: Batch, memory: Tensors, tokens: Tensor) -> Tensors:
        _, questions = batch.in_words(tokens)
        copied, words = batch.count_copied(questions)
        scores = super().score_batch(batch, memory, tokens)
        return scores | {"copied": copied[:, 0], "words": words[:, 0]}

    def score(self, split: Split, each: Columns, tokens: list[list[int]], fit: dict[str, float]) -> Evaluation:
        """In lower case. One of sacrebleu's tokenisers does for it, even if the data has its own tokens."""
        texts = [text.lower() for text in each["text"]]
        references = self._references(split.examples)
        train_questions = (example["question"] for example in self.train.examples)
        tokenizer = bleu.choose_tokenizer(train_questions, tokenized=False)
        tokenize = bleu.TOKENIZERS[tokenizer]

        # Each question's own scores.
        counts = bleu.text_counts(texts, references, tokenize)
        each["rouge_l"] = text_rouge_l(texts, references, tokenize).tolist()
        each["bleu_counts"] = counts.int().tolist()

        # The scores of the whole split.
        constant = text_rouge_l([self._constant] * len(texts), references, tokenize)
        copied = sum(each.pop("copied"))
        words = sum(each.pop("words"))
        scores = {
            "constant_rouge_l": constant.mean().item(),
            "bleu4": 100 * bleu.corpus_bleu(counts.sum(0)).item(),
            "perplexity": torch.tensor(fit["xe_loss"], dtype=torch.double).exp().item(),
            "token_accuracy": fit["token_accuracy"],
            "copy_rate": copied / max(1, words),
            "question_mark": fmean(text.endswith(tuple(QUESTION_MARKS)) for text in texts),
            "positive": fmean(reward > 0 for reward in each["reward"]),
        }
        matches = map(_QUESTION_WORD.search, texts)
        asks = Counter(match[1] if match else "other" for match in matches)
        for word in _QUESTION_WORDS:
            scores[f"asks_{word.replace(' ', '_')}"] = asks[word] / len(texts)
        evaluation = self.evaluation(split, each, scores, bleu4=f"corpus, lower case, tok:{tokenizer}")
        for prediction, example in zip(evaluation.predictions, split.examples, strict=True):
            prediction |= {name: example[name] for name in _PREDICTED if name in example}

        # `evaluate` goes on to measure `length`, `dangling` and the like on these, without the closing question mark.
        each["text"] = [text.rstrip(f"{QUESTION_MARKS} ") for text in texts]
        return evaluation

    def shown(self, example: Example) -> tuple[str, str]:
        return example["answer"], example["question"]

    def texts_for(self, inputs: list[Any]) -> list[str]:
        """Each input is a record with a "context" and an "answer", or a passage alone. A blank one gets a blank."""
        usable = {}
        for number, given in enumerate(inputs):
            if not isinstance(given, Mapping):
                given = {"context": given}
            context = given.get("context")
            answer = given.get("answer", "")
            if not isinstance(context, str) or not isinstance(answer, str | int | float):
                raise InputError(f'input {number} needs a "context" and an "answer" that are strings')
            if not context.strip():
                continue
            example = {"id": number, **given, "answer": str(answer), "question": ""}
            if self.args.answer != "none" and not example["answer"].strip():
                raise InputError(f'example {example["id"]} has no "answer", which this model needs')
            usable[number] = example

        texts = {}
        if usable:
            split = Split(self, "new", list(usable.values()))
            written = self.write(split, self.args.eval_beam_size)
            texts = dict(zip(usable, written["text"], strict=True))
        return [texts.get(number, "") for number in range(len(inputs))]

    def predicted_files(self) -> dict[str, str]:
        reader = QuestionReader(self.args.fields, need_output=False, keep_blanks=True)
        examples = reader.read_examples(self.args.predict)
        texts = self.texts_for(examples)
        rows = []
        for example, text in zip(examples, texts, strict=True):
            rows.append({"id": example["id"], "text": text, "answer": example["answer"]})
        return {
            "predictions.jsonl": json_lines(rows),
            "predictions.txt": "".join(f"{one_line(text)}\n" for text in texts),
        }


TASK = Asking


def _new_lexicon(examples: list[Example], args: Any) -> dict[str, Any]:
    """A word counts once for each passage that has it, in the text or in a question, so that topics weigh little."""
    all_texts = chain.from_iterable(map(itemgetter("context", "question"), examples))
    tokenized = is_tokenized(all_texts, args.tokenized)
    topics: dict[str, list[list[str]]] = {}  # the words of each passage, and of its questions
    tags = set()
    for example in examples:
        context = example["context"]
        if context not in topics:
            topics[context] = [split_words(context, tokenized, RULES)]
        topics[context].append(split_words(example["question"], tokenized, RULES))
        if args.tag_feature:
            tags.update(tags_of(example))

    words_of_topics = []
    for texts in topics.values():
        words_of_topics.append({word.lower() for word in chain(*texts)})
    frequent = frequent_words(words_of_topics, args.min_count)[: args.vocab_size]
    spellings = usual_spellings(*chain(*topics.values()))
    words = [spellings.get(word, word) for word in frequent]
    return {"words": words, "tags": sorted(tags), "tokenized": tokenized}


def load_questions(run: Any, generator_class: Any = None) -> Asking:
    """Load what the flags name, print what was found, and build the generator."""
    args = run.args
    if run.init:
        saved = run.init.model["architecture"] | run.init.model["reading"]
        if not DISCRIMINATORS.keys() & run.init.states:
            del saved["discriminator_width"]
        run.inherit(saved)

    # Read the examples, and split them by passage.
    reader = QuestionReader(args.fields)
    if args.data:
        found = reader.read_splits(args.data)
    else:
        print("No --data: using a small generated toy task")
        found = toy_questions()
    for name, rows in found.items():
        found[name] = [row for row in rows if row["context"].strip() and row["question"].strip()]
        if blank := len(rows) - len(found[name]):
            print(f"Left out {blank:,} {name} examples with a blank passage or question")
    splits, record = hold_out(found, itemgetter("context"), run, older_field="context")
    train = splits["train"]

    # Describe the generator, as its checkpoints will.
    description = {"task": "questions", "rules": run.earlier.get("rules", RULES), **record}
    subwords = choose_subwords(run, "answer", "context", "marked")
    if subwords:
        description["pretrained"] = subwords.description
        fill_in(args, max_length=subwords.output_limit([example["question"] for example in train]))
    texts = len({example["context"] for example in train}) + len(train)
    fill_in(args, min_count=default_min_count(texts, most=3))
    fill_in(args, window=256 if args.answer == "none" else 40)
    description["lexicon"] = run.earlier.get("lexicon") or _new_lexicon(train, args)
    description["reading"] = {name: getattr(args, name) for name in _READING}
    description["architecture"] = {name: getattr(args, name) for name in (*_SHAPE, "discriminator_width")}

    task = Asking(args, description, run.init, run.device, generator_class)
    task.add_data(run, splits, lambda name, examples: Split(task, name, examples))
    source_ids = [rows[:1] for rows in task.train.sources]
    task.lexicon.report("train passages", source_ids)
    task.fingerprint = f"{stable_hash(splits):016x}"
    if args.data and not is_older(run.resumed):
        task.reader = reader
    return task
