"""Reads files of questions: tables, JSON, SQuAD, HotpotQA and parallel text files.

An example is a dict with an `id`, a `context`, an `answer` and a `question`.
"""

import re
from pathlib import Path
from typing import ClassVar

from common.data.reader import Reader
from common.data.records import Record, Row, as_records, first_item, is_array_of_objects, parallel_records
from common.errors import InputError

_SRC = re.compile(r"(?<![a-z])src(?![a-z])", re.IGNORECASE)


class QuestionReader(Reader):
    usual_columns: ClassVar = {
        "context": ("context", "passage|paragraph|story|support|document|article|text"),
        "question": ("question", "question_text|query"),
        "answer": ("answers", "answer", r"answers\.text|answer_text|correct_answer"),
        "answer_start": (),
        "id": (),
        "split": ("split",),
    }
    usual_files = rf"\.json|{_SRC.pattern}"
    input_field = "context"
    output_field = "question"

    def unpack(self, document: Row, path: Path) -> list[Record] | None:
        articles = document.get("data", [])
        if not is_array_of_objects(articles) or not any("paragraphs" in article for article in articles):
            return None
        rows = []
        for article in articles:  # SQuAD
            title = article.get("title")
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    rows.append({"title": title, "context": paragraph["context"]} | question)
        return as_records(rows, path, "record")

    def read_own_format(self, text: str, path: Path) -> list[Record] | None:
        if not _SRC.search(path.name) or ".json" in path.name.lower():
            return None
        files = {"context": path}
        for name, word in {"question": "tgt", "answer": "ans"}.items():
            partner = path.with_name(_SRC.sub(word, path.name))
            if partner.exists():
                files[name] = partner
            elif name == "question" and self.need_output:
                raise InputError(f"{path}: there is no {partner.name} beside it, with each line's question")
        records = parallel_records(files)
        for record in records:
            record.values = {"question": ""} | record.values
        return records

    def convert(self, records: list[Record]) -> list[Record]:
        answerable = []
        lost_facts = 0
        for record in records:
            default_id = record.values.get("_id", record.number)  # HotpotQA has an _id
            example = {"id": default_id, "answer": ""} | record.values
            try:
                if "supporting_facts" in example and record.columns["context"] == ["context"]:
                    sentences = _supporting_sentences(record)
                    lost_facts += sentences.count(None)
                    example["context"] = " ".join(filter(None, sentences))
                else:
                    example["context"] = record.text("context")
                answer = _first_answer(record)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise InputError(f"{record.where}: a field is missing, or of the wrong kind ({error})") from error
            if answer is None and self.keep_blanks:  # --predict keeps the row, and writes a blank question for it
                answer = {"context": "", "answer": ""}
            if answer is None:
                continue
            example |= answer | {"question": record.text("question")}

            if "id" in record.columns:
                example["id"] = record.text("id")
            if record.in_table and "tags" in example:
                example["tags"] = record.get("tags")
            record.values = example
            answerable.append(record)

        if len(answerable) < len(records):
            print(f"Left out {len(records) - len(answerable):,} unanswerable questions")
        if lost_facts:
            print(f"Left out {lost_facts:,} supporting facts that name no sentence")
        return answerable


def _supporting_sentences(record: Record) -> list[str | None]:
    """The sentences that HotpotQA's supporting facts point to. A fact that points to no sentence gives None."""
    context = record.get("context")
    facts = record.get("supporting_facts")
    if isinstance(context, dict):  # Hugging Face's export
        context = zip(context["title"], context["sentences"], strict=True)
        facts = zip(facts["title"], facts["sent_id"], strict=True)
    sentences = {}
    for title, texts in context:
        for n, text in enumerate(texts):
            sentences[title, n] = text.strip()
    return [sentences.get((title, n)) for title, n in facts]


def _first_answer(record: Record) -> Row | None:
    """The `answer`, and its `answer_start` if the record has one. None for a question that has no answer."""
    column = record.columns.get("answer", ["answer"])[0]
    if column == "answers" and column not in record.values:
        column = "answer"
    answer = first_item(record.get(column))

    found = {}
    if isinstance(answer, dict):  # SQuAD's first answer, or Hugging Face's parallel lists
        found["answer_start"] = first_item(answer.get("answer_start"))
        answer = first_item(answer["text"])
    elif record.in_table or "answer_start" in record.columns or "." in column:
        beside = re.sub(r"[^.]+$", "answer_start", column)  # as answers.answer_start is to answers.text
        start_column = record.columns.get("answer_start", [beside])[0]
        start = str(first_item(record.get(start_column)))
        start = start.removesuffix(".0")  # pandas writes a column with gaps as floats
        if start.isdecimal():
            found["answer_start"] = int(start)

    if answer == [] or (answer is None and column == "answers") or record.is_marked("is_impossible"):
        return None
    if not isinstance(answer, str | int | float | None):  # a spreadsheet exports a year as a number
        raise TypeError(f'"{column}" must be a string')
    return {"answer": "" if answer is None else str(answer)} | found
