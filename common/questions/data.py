"""A question data set, ready to train on. Every word has an id, whatever its case; networks know the first few."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from common.checkpoint import Checkpoint
from common.cli import fill_in
from common.data.holdout import hold_out
from common.data.placement import send
from common.data.ragged import Ragged
from common.data.splits import Example, Splits, min_count_for, stable_hash
from common.data.subwords import Subwords, choose_subwords
from common.data.text import RULES, composed, describe_splitting, join_words, looks_tokenized, split_words
from common.errors import InputError, warn_if_cut
from common.files import MOST_REFERENCES, check_outputs
from common.metrics.bleu import choose_tokenizer, tokenize_13a
from common.metrics.rouge import text_rouge_l
from common.migration import is_older
from common.padding import END, FIRST_WORD, UNKNOWN, pad_rows
from common.questions.files import QuestionReader
from common.questions.passages import Passage, mid_sentence, read_passage, usual_spellings
from common.questions.toy import toy_questions

# The case feature.
CASES = 6
_LOWER_CASE, _CAPITALISED, _ALL_CAPITALS, _YEAR, _NUMBER, _SIGN = range(CASES)

# The position feature. Its other values are a word's distance from the answer, from -_FARTHEST to _FARTHEST.
_NO_ANSWER, _APPENDED, _FIRST_DISTANCE = range(3)
_FARTHEST = 12
POSITIONS = _FIRST_DISTANCE + 2 * _FARTHEST + 1

YES_NO = ["yes", "no"]  # these open the discriminators' passage, so that such an answer is a span too
_LONGEST_QUESTION = 30  # tokens: the default limit of the small generator
_CONSTANT_QUESTIONS = 50  # the constant question is chosen among at most so many
_PROMPT_FIELDS = ("answer", "context", "marked")


@dataclass
class Lexicon:
    words: list[str]  # the vocabulary, most frequent first, each in its usual spelling
    tags: list[str]
    tokenized: bool
    subwords: Subwords | None = None  # the tokens of a pretrained generator
    rules: int = 1  # the version of `split_words` that made the vocabulary

    def __post_init__(self) -> None:
        # These two grow with every new word.
        self._spellings = dict(enumerate(self.words, FIRST_WORD))
        self._ids = {word.lower(): i for i, word in self._spellings.items()}

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def split(self, text: str) -> list[str]:
        return split_words(text, self.tokenized, self.rules)

    def ids(self, words: list[str]) -> list[int]:
        """A word outside the vocabulary gets an id of its own, so that it can be copied and matched."""
        ids = []
        for word in words:
            key = word.lower()
            if key not in self._ids:
                self._ids[key] = FIRST_WORD + len(self._spellings)
                self._spellings[self._ids[key]] = word
            ids.append(self._ids[key])
        return ids

    def text(self, ids: list[int], passage: Passage) -> str:
        """The question, with each word spelled as in the middle of the passage's sentences, or else as usual."""
        rare = [word for word in passage.words if self._ids.get(word.lower(), 0) >= len(self)]
        in_passage = {word.lower(): word for word in rare} | passage.spellings
        usual = [self._spellings[i] for i in ids if i >= FIRST_WORD]
        words = [in_passage.get(word.lower(), word) for word in usual]
        text = join_words(words, self.tokenized)
        if self.tokenized:
            return text
        return text[:1].upper() + text[1:]


class Source(NamedTuple):
    """What the generator reads, all [B, S]: the window's words, END and the answer's words, and their features."""

    ids: Tensor
    position: Tensor
    case: Tensor
    tag: Tensor


@dataclass
class Item:
    example: Example
    question: list[str]
    passage: Passage  # the discriminators' window
    source: list[list[int]]  # the rows of `Source`
    span: tuple[int, int]  # the answer's first and last word after YES_NO is put in front, or -1


@dataclass
class Batch:
    """Each tensor is on the device, and as wide as this batch's longest text."""

    items: list[Item]
    lexicon: Lexicon
    source: Source
    passage: Tensor  # [B, P]
    passage_case: Tensor  # [B, P]
    span: Tensor  # [B, 2]
    question: Tensor  # [B, 1, T]
    subwords: tuple[Tensor, ...] = ()  # for a pretrained generator, its prompt and the question in its own tokens
    written: list[str] | None = None  # and the text that it wrote, which word ids would spell differently

    @property
    def inputs(self) -> Any:
        """What the generator reads."""
        return self.subwords[0] if self.subwords else self.source

    def split(self, size: int | None) -> list["Batch"]:
        """Micro-batches of at most so many passages."""
        if size is None or size >= len(self.items):
            return [self]
        return [self._part(slice(start, start + size)) for start in range(0, len(self.items), size)]

    def _part(self, rows: slice) -> "Batch":
        return Batch(
            items=self.items[rows],
            lexicon=self.lexicon,
            source=Source(*(table[rows] for table in self.source)),
            passage=self.passage[rows],
            passage_case=self.passage_case[rows],
            span=self.span[rows],
            question=self.question[rows],
            subwords=tuple(table[rows] for table in self.subwords),
        )

    def as_words(self, tokens: Tensor) -> tuple["Batch", Tensor]:
        """A pretrained generator's tokens [B, K, T] as word ids, and the batch to reward them with."""
        assert self.lexicon.subwords
        on_host = tokens.flatten(0, 1).cpu()
        texts = self.lexicon.subwords.decode(on_host)
        rows = []
        for text, written in zip(texts, on_host.tolist(), strict=True):
            ids = self.lexicon.ids(self.lexicon.split(text))
            if END in written:
                ids.append(END)
            rows.append(ids or [UNKNOWN])
        questions = _to_device(rows, tokens.device).unflatten(0, tokens.shape[:2])
        return replace(self, written=texts), questions

    def texts(self, questions: Tensor) -> list[str]:
        """Word ids [B, K, T] -> B * K texts."""
        if self.written is not None:
            return self.written
        texts = []
        for item, group in zip(self.items, questions.tolist(), strict=True):
            texts += [self.lexicon.text(ids, item.passage) for ids in group]
        return texts


def _to_device(rows: Iterable[list[int]], device: torch.device) -> Tensor:
    return send(pad_rows(rows).long(), device)


@cache
def _case(word: str) -> int:
    if re.match(r"\d{4}$", word):
        return _YEAR
    if re.match(r"\d", word):
        return _NUMBER
    if re.match(r"\W", word):
        return _SIGN
    capitals = word[0].isupper() + (len(word) > 1 and word.isupper())
    return (_LOWER_CASE, _CAPITALISED, _ALL_CAPITALS)[capitals]


def _position(place: int, answer: range) -> int:
    if not answer:
        return _NO_ANSWER
    distance = 0
    if place < answer[0]:
        distance = max(place - answer[0], -_FARTHEST)
    elif place > answer[-1]:
        distance = min(place - answer[-1], _FARTHEST)
    return _FIRST_DISTANCE + _FARTHEST + distance


def _source_rows(window: Passage, answer: list[str], lexicon: Lexicon, tag_ids: dict[str, int]) -> list[list[int]]:
    """One example's rows of `Source`."""
    ids = [*lexicon.ids(window.words), END, *lexicon.ids(answer)]
    positions = [_position(place, window.span) for place in range(len(window.words))]
    positions += [_APPENDED for _ in range(1 + len(answer))]
    cases = [*map(_case, window.words), _LOWER_CASE, *map(_case, answer)]
    tags = [tag_ids.get(tag, 0) for tag in window.tags]
    tags += [0 for _ in range(len(ids) - len(tags))]
    return [ids, positions, cases, tags]


def _reader_span(passage: Passage, answer: str) -> tuple[int, int]:
    """`Item.span`."""
    if passage.span:
        return len(YES_NO) + passage.span[0], len(YES_NO) + passage.span[-1]
    answer = answer.strip().lower()
    if answer in YES_NO:
        return YES_NO.index(answer), YES_NO.index(answer)
    return -1, -1


def _prompt(subwords: Subwords, window: Passage, answer: str, tokenized: bool) -> str:
    """What a pretrained generator reads."""
    words = window.words
    span = window.span
    parts = [words]
    if span:
        parts = [words[: span.start], ["*"], words[span.start : span.stop], ["*"], words[span.stop :]]
    marked = " ".join(join_words(part, tokenized) for part in parts if part)
    return subwords.prompt(answer=answer, context=join_words(words, tokenized), marked=marked)


class LengthFlags(Protocol):
    window: int
    passage_length: int
    max_length: int

    @property
    def answer(self) -> str: ...  # read-only, so that a script may narrow it to its choices


class Split:
    """Examples as ids. They stay on the host without padding, and `batch` pads a few and sends them to the device."""

    def __init__(
        self,
        name: str,
        examples: list[Example],
        lexicon: Lexicon,
        args: LengthFlags,
        device: torch.device,
        bleu_tokenizer: str = "13a",
    ) -> None:
        self.lexicon = lexicon
        self.device = device
        self.bleu_tokenizer = bleu_tokenizer
        self._max_length = args.max_length
        self.references = [[example["question"]] for example in examples]  # what a written question is scored against

        # Cut each passage to a window for the generator, and to a longer one for the discriminators.
        self.items: list[Item] = []
        cut: Counter[str] = Counter()
        hides_answer = args.answer == "none"
        prompts = []
        tag_ids = {tag: n for n, tag in enumerate(lexicon.tags, 1)}
        for example in examples:
            check_outputs([example["question"]], f"{name}, example {example['id']}")
            whole = read_passage(example, lexicon.tokenized, bool(tag_ids), lexicon.rules)
            window = whole.opening(args.window) if hides_answer else whole.window(args.window)
            passage = whole.window(args.passage_length)
            question = lexicon.split(example["question"])
            answer = lexicon.split(example["answer"])[: args.window]

            source = _source_rows(window, answer, lexicon, tag_ids)
            span = _reader_span(passage, example["answer"])
            self.items.append(Item(example, question, passage, source, span))
            if lexicon.subwords:
                prompts.append(_prompt(lexicon.subwords, window, example["answer"], lexicon.tokenized))

            cut[f"passages cut to --window {args.window}"] += len(whole.words) > args.window
            if hides_answer:
                cut["answers past that window"] += whole.span.stop > args.window
            cut[f"cut to --passage-length {args.passage_length}"] += len(whole.words) > args.passage_length
            cut[f"questions cut to --max-length {args.max_length}"] += len(question) >= args.max_length
        self._report(name, cut)
        if not lexicon.subwords:
            too_long = sum(len(item.question) >= args.max_length for item in self.items)
            warn_if_cut(f"{name} questions", too_long, len(self), args.max_length)

        self._sources = Ragged.from_lists(item.source for item in self.items)
        self._passages = Ragged.from_lists(self._passage_rows(item.passage) for item in self.items)
        self._questions = Ragged.from_lists([self._question_ids(item.question)] for item in self.items)
        self._spans = torch.tensor([item.span for item in self.items])
        if lexicon.subwords:
            limit = lexicon.subwords.input_limit
            inputs = lexicon.subwords.input_ids(prompts, limit, f"{name} prompts", args.max_length)
            questions = [[example["question"]] for example in examples]
            targets = lexicon.subwords.target_ids(questions, args.max_length, f"{name} questions")
            self._prompts = Ragged.from_lists([ids] for ids in inputs)
            self._targets = Ragged.from_lists(targets)

    def __len__(self) -> int:
        return len(self.items)

    def _passage_rows(self, passage: Passage) -> list[list[int]]:
        words = YES_NO + passage.words
        return [self.lexicon.ids(words), [_case(word) for word in words]]

    def _question_ids(self, words: list[str]) -> list[int]:
        if not words:
            return []
        return [*self.lexicon.ids(words), END][: self._max_length]

    def _report(self, name: str, cut: Counter[str]) -> None:
        """Print its size, and what was cut or could not be found."""
        known = len(self.lexicon)
        words = sum(len(item.source[0]) for item in self.items)
        unknown = sum(i >= known for item in self.items for i in item.source[0])
        facts = [f"{len(self):,} examples", f"{unknown / words:.1%} of their words unknown"]
        facts += [f"{count:,} {what}" for what, count in cut.items() if count]
        print(f"{name}: {'; '.join(facts)}")

        lost = [item.example["id"] for item in self.items if item.span[0] < 0]
        if lost:
            print(f"{name}: {len(lost):,} passages do not hold their answer, first {lost[0]}. No reader can find it")

    def source_lengths(self) -> Tensor:
        return torch.tensor([len(item.source[0]) for item in self.items])

    def questions(self, groups: list[list[list[str]]]) -> Tensor:
        """B groups of K questions as ids [B, K, T], each closed by END, unless it is empty or cut off by the limit."""
        rows = [self._question_ids(words) for group in groups for words in group]
        return _to_device(rows, self.device).unflatten(0, (len(groups), -1))

    def batch(self, index: Tensor) -> Batch:
        """`index` is on the host."""
        items = [self.items[i] for i in index.tolist()]
        source = Source(*send(self._sources[index], self.device).unbind(1))
        passage, passage_case = send(self._passages[index], self.device).unbind(1)
        span = send(self._spans[index], self.device)
        question = send(self._questions[index], self.device)
        batch = Batch(items, self.lexicon, source, passage, passage_case, span, question)
        if self.lexicon.subwords:
            prompt = send(self._prompts[index][:, 0], self.device)
            target = send(self._targets[index], self.device)
            batch.subwords = (prompt, target)
        return batch


@dataclass
class QuestionData:
    train: Split
    held_out: dict[str, Split]
    description: dict[str, Any]  # what a checkpoint must know about the model's inputs and outputs
    fingerprint: str
    settings: dict[str, Any]  # the flags whose values the data or --init have settled
    constant: str  # the training question that is most like the others


class ModelFlags(Protocol):
    model: str | None
    prompt: str
    lora_rank: int


class DataFlags(LengthFlags, ModelFlags, Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]
    data: str | None
    tokenized: Literal["auto", "yes", "no"]
    vocab_size: int
    min_count: int
    tag_feature: bool
    eval_limit: int | None


def _new_lexicon(examples: list[Example], args: DataFlags) -> Lexicon:
    tokenized = args.tokenized == "yes"
    if args.tokenized == "auto":
        texts = (example[field] for example in examples for field in ("context", "question"))
        tokenized = looks_tokenized(texts, RULES)

    # A word counts once for each passage that has it, in the text or in a question, so that topics weigh little.
    questions: dict[str, list[str]] = {}
    for example in examples:
        questions.setdefault(example["context"], []).append(example["question"])
    counts: Counter[str] = Counter()
    inner_words = []
    for context in questions:
        seen: set[str] = set()
        for text in (context, *questions[context]):
            words = split_words(text, tokenized, RULES)
            seen.update(word.lower() for word in words)
            inner_words += mid_sentence(words)
        counts.update(seen)

    frequent = [word for word, count in counts.items() if count >= args.min_count]
    if not frequent:
        raise InputError(f"--min-count {args.min_count}: no word is in that many training passages. Lower it")
    frequent.sort(key=lambda word: (-counts[word], word))
    spellings = usual_spellings(inner_words)
    vocabulary = [spellings.get(word, word) for word in frequent[: args.vocab_size]]

    tags: set[str] = set()
    if args.tag_feature:
        for example in examples:
            tags.update(read_passage(example, tokenized, with_tags=True, rules=RULES).tags)
    return Lexicon(vocabulary, sorted(tags), tokenized, rules=RULES)


def stored_lexicon(description: dict[str, Any]) -> Lexicon:
    """From a checkpoint's `model` entry, without the subwords of a pretrained generator."""
    saved = description["lexicon"]
    return Lexicon(composed(saved["words"]), saved["tags"], saved["tokenized"], rules=description.get("rules", 1))


def generator_subwords(args: ModelFlags, init: Checkpoint | None, languages: tuple[str, ...] = ()) -> Subwords | None:
    """Those of --model or --init, if the generator is pretrained."""
    return choose_subwords(args, init, _PROMPT_FIELDS, languages)


def _read_splits(path: str | None, reader: QuestionReader) -> Splits:
    """The splits that the data has."""
    if path:
        found = reader.read_splits(Path(path))
    else:
        print("No --data: using a small generated toy task")
        found = toy_questions()

    splits = {}
    blank = 0
    for name, examples in found.items():
        with_passage = [example for example in examples if example["context"].strip()]
        splits[name] = [example for example in with_passage if example["question"].strip()]
        blank += len(examples) - len(splits[name])
    if blank:
        print(f"Left out {blank:,} examples with a blank passage or question")
    return splits


def _shared_references(examples: list[Example], reader: QuestionReader) -> list[list[str]]:
    """For each example, the questions of all that have its passage and answer, and no column to tell them apart."""
    questions: dict[str, list[str]] = {}
    for example in examples:
        questions.setdefault(reader.identity(example), []).append(example["question"])
    return [questions[reader.identity(example)][:MOST_REFERENCES] for example in examples]


def _constant_question(examples: list[Example]) -> str:
    stride = math.ceil(len(examples) / _CONSTANT_QUESTIONS)
    questions = [example["question"] for example in examples[::stride]]
    references = [[question.lower()] for question in questions]

    def likeness(question: str) -> float:
        return text_rouge_l([question.lower()] * len(references), references, tokenize_13a).sum().item()

    return max(questions, key=likeness)


def _description(lexicon: Lexicon, args: DataFlags) -> dict[str, Any]:
    description = {
        "task": "questions",
        "lexicon": {"words": lexicon.words, "tags": lexicon.tags, "tokenized": lexicon.tokenized},
        "rules": lexicon.rules,
        "reading": {
            "tokenized": args.tokenized,
            "vocab_size": args.vocab_size,
            "min_count": args.min_count,
            "window": args.window,
        },
    }
    if lexicon.subwords:
        description["pretrained"] = lexicon.subwords.description
    return description


def load_questions(
    args: DataFlags,
    init: Checkpoint | None,
    device: torch.device,
    fields: tuple[str, ...] = (),
    languages: tuple[str, ...] = (),
    resumed: dict[str, Any] | None = None,
) -> QuestionData:
    """Load what the flags name, and print what was found.

    With `init`, `args` must hold its settings already. `resumed` is the description that a stopped run has stored.
    """
    reader = QuestionReader(fields)
    found = _read_splits(args.data, reader)
    passage_of = itemgetter("context")
    splits, record = hold_out(found, passage_of, init.model if init else None, resumed, older_field="context")
    questions = [example["question"] for example in splits["train"]]

    subwords = generator_subwords(args, init, languages)
    longest_question = subwords.output_limit(questions) if subwords else _LONGEST_QUESTION
    passages = set(map(passage_of, splits["train"]))
    args = fill_in(args, max_length=longest_question, min_count=min_count_for(len(passages) + len(questions), most=3))

    earlier = resumed or (init.model if init else None)
    lexicon = stored_lexicon(earlier) if earlier else _new_lexicon(splits["train"], args)
    lexicon.subwords = subwords
    print(f"{len(lexicon.words):,} words, {describe_splitting(lexicon.tokenized, lexicon.rules)}")

    train = Split("train", splits["train"], lexicon, args, device)

    # One of sacrebleu's tokenisers scores both splits, even if the data has its own tokens.
    bleu_tokenizer = choose_tokenizer(questions, tokenized=False)
    held_out = {}
    for name in ("valid", "test"):
        examples = splits[name]
        kept = examples[: args.eval_limit]
        label = name
        if len(kept) < len(examples):
            label += f" (--eval-limit, of {len(examples):,})"
        held_out[name] = Split(label, kept, lexicon, args, device, bleu_tokenizer)
        if args.data and not is_older(resumed):
            held_out[name].references = _shared_references(kept, reader)

    description = _description(lexicon, args) | record
    settings = {"max_length": args.max_length, "min_count": args.min_count}
    if subwords:
        settings |= subwords.settings
    constant = _constant_question(splits["train"])
    return QuestionData(train, held_out, description, f"{stable_hash(splits):016x}", settings, constant)
