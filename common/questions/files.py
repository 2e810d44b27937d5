"""Readers of question files. Each gives examples: dicts with `id`, `context`, `answer` and `question`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.data.splits import SPLIT_NAMES, Example, Splits, by_split_field
from common.errors import InputError
from common.files import aligned_lines, all_lines, numbered_lines, parse_json, parse_json_lines, read_text

_FORMATS = "JSON Lines with context, answer and question, SQuAD or HotpotQA JSON, or a src file beside its tgt"
_SRC = re.compile(r"(?<![a-z])src(?![a-z])", re.IGNORECASE)


def _squad(document: Any) -> Iterator[Example]:
    for article in document["data"]:
        for paragraph in article["paragraphs"]:
            for record in paragraph["qas"]:
                yield {"title": article.get("title"), "context": paragraph["context"]} | record


def _supporting_sentences(record: Example) -> tuple[str, int]:
    """HotpotQA's passage, and how many of its supporting facts name a sentence that does not exist."""
    context, facts = record["context"], record["supporting_facts"]
    if isinstance(context, dict):  # Hugging Face's export
        context = zip(context["title"], context["sentences"], strict=True)
        facts = zip(facts["title"], facts["sent_id"], strict=True)
    sentences = {(title, n): text.strip() for title, texts in context for n, text in enumerate(texts)}
    found = [sentences.get((title, n)) for title, n in facts]
    return " ".join(filter(None, found)), found.count(None)


def _example(record: Any, number: int, need_questions: bool) -> tuple[Example | None, int]:
    """The record in our form, or None if it is marked as having no answer, and its count of missing sentences."""
    example, missing = {"id": record.get("_id", number), "answer": ""} | record, 0
    if "supporting_facts" in record:
        example["context"], missing = _supporting_sentences(record)
    if "answers" in record:
        answers = record["answers"]
        if isinstance(answers, dict):  # Hugging Face's parallel lists
            answers = [dict(zip(answers, values, strict=True)) for values in zip(*answers.values(), strict=True)]
        if record.get("is_impossible") or not answers:
            return None, missing
        example |= {"answer": answers[0]["text"], "answer_start": answers[0].get("answer_start")}
    if not need_questions:
        example.setdefault("question", "")
    if type(example["answer"]) in (int, float):  # a year, as a spreadsheet exports it
        example["answer"] = str(example["answer"])
    for name in ("context", "answer", "question"):
        if not isinstance(example[name], str):
            raise TypeError(f'"{name}" must be a string')
    return example, missing


def _read_json(text: str, path: Path, need_questions: bool) -> list[Example]:
    lines, unit, examples, missing = numbered_lines(text), "line", [], 0
    where = f"{path}"
    try:
        if re.fullmatch(r"\{.*\}", lines[0][1]) and (len(lines) > 1 or '"paragraphs"' not in text):
            records = parse_json_lines(text, path)
        else:
            document, unit = parse_json(text, path), "record"
            records = list(enumerate(document if isinstance(document, list) else _squad(document), 1))
        for number, record in records:
            where = f"{path}, {unit} {number}"
            example, lost = _example(record, number, need_questions)
            examples += [example] if example else []
            missing += lost
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{where}: {problem}. seqrl reads {_FORMATS}") from error
    if len(examples) < len(records):
        print(f"{path}: left out {len(records) - len(examples):,} unanswerable questions")
    if missing:
        print(f"{path}: left out {missing:,} supporting facts that name no sentence")
    return examples


def read_question_file(path: Path, need_questions: bool = True, fields: tuple[str, ...] = ()) -> list[Example]:
    """Without `need_questions`, any other text file is one passage on each line."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path}: it holds no examples")
    if _SRC.search(path.name) and ".json" not in path.name.lower():
        names = {"context": "src", "question": "tgt", "answer": "ans"}
        files = {field: path.with_name(_SRC.sub(name, path.name)) for field, name in names.items()}
        if need_questions and not files["question"].exists():
            raise InputError(f"{path}: there is no {files['question'].name} beside it, with each line's question")
        files = {field: file for field, file in files.items() if file.exists()} | {"context": path}
        rows = (dict(zip(files, row, strict=True)) for row in aligned_lines(*files.values()))
        return [{"id": n, "answer": "", "question": ""} | row for n, row in enumerate(rows, 1)]
    if re.match(r'\s*(\[\s*)?\{\s*"', text) or ".json" in path.name.lower():
        return _read_json(text, path, need_questions)
    if need_questions:
        raise InputError(f"{path}: not a format that seqrl reads: {_FORMATS}")
    return [{"id": n, "context": line, "answer": "", "question": ""} for n, line in enumerate(all_lines(text), 1)]


def read_questions(path: Path, fields: tuple[str, ...] = ()) -> Splits:
    """The splits that a file or folder holds. There, a file's name has its split: dev-v1.1.json, src-train.txt."""
    if not path.exists():
        raise InputError(f"--data {path}: no such file or folder")
    if not path.is_dir():
        return by_split_field(read_question_file(path), path)
    found: dict[str, Path] = {}
    files = [f for f in sorted(path.glob("[!.]*")) if _SRC.search(f.name) or ".json" in f.name.lower()]
    for file in files:
        for split in {SPLIT_NAMES[word] for word in re.findall("[a-z]+", file.name.lower()) if word in SPLIT_NAMES}:
            if found.setdefault(split, file) != file:
                raise InputError(f"--data {path}: it holds both {found[split].name} and {file.name}. Move one out")
    if "train" in found:
        return {split: read_question_file(file) for split, file in found.items()}
    if len(files) != 1:
        raise InputError(f"--data {path}: found no file with train in its name. Name one file: {_FORMATS}")
    return read_questions(files[0])
