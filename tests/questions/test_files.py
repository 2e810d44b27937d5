"""What the columns and structures of question files mean."""

import json
from pathlib import Path

import pytest

from common.errors import InputError
from common.questions.files import QuestionReader

ROW = {"context": "a b a", "question": "q"}


def read(content, *fields, name="a.json"):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return QuestionReader(fields).read_examples(name)


@pytest.mark.parametrize(
    ("columns", "answer", "start"),
    [
        ({}, "", None),
        ({"answer": 1889}, "1889", None),
        ({"answers": ["b", "a"]}, "b", None),
        ({"answers": [{"text": "a", "answer_start": 4}]}, "a", 4),
        ({"answers": {"text": ["a"], "answer_start": [4]}, "answer": None}, "a", 4),
        ({"answers.text": ["a"], "answers.answer_start": [4]}, "a", 4),
    ],
)
def test_the_forms_of_an_answer(columns, answer, start):
    [example] = read([ROW | columns])
    assert (example["answer"], example.get("answer_start")) == (answer, start)


def test_a_tables_cells_get_their_meaning():
    text = "context,question,answer,at,tags,is_impossible,key\na b,q,b,2.0,['X' 'Y'],False,k\na,r,a,0,['X'],True,l\n"
    [example] = read(text, "answer_start=at", "id=key", name="a.csv")
    assert (example["answer_start"], example["tags"], example["id"]) == (2, ["X", "Y"], "k")


def test_squad_keeps_its_order_of_keys_and_counts_unanswerable_questions(capsys):
    qas = [{"question": "q", "id": "x", "answers": [{"text": "a", "answer_start": 0}]}]
    qas += [{"question": "r", "answers": []}, qas[0] | {"is_impossible": True}]
    [example] = read({"data": [{"title": "T", "paragraphs": [{"context": "a", "qas": qas}]}]})
    assert list(example) == ["id", "answer", "title", "context", "question", "answers", "answer_start"]
    assert "Left out 2 unanswerable" in capsys.readouterr().out


def test_hotpotqa_as_datasets_writes_it_to_csv(capsys):
    context = (
        "{'title': array(['A', 'B'], dtype=object), "
        "'sentences': array([array(['x', ' y'], dtype=object), array(['z'], dtype=object)],\n      dtype=object)}"
    )
    facts = "{'title': array(['B', 'A', 'A'], dtype=object), 'sent_id': array([0, 1, 9], dtype=int32)}"
    [example] = read(f'question,answer,context,supporting_facts\nq,no,"{context}","{facts}"\n', name="a.csv")
    assert example["context"] == "z y"
    assert "Left out 1 supporting facts" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"context": "a", "question": "b"}\n{"context": "a"}', "line 2: it lacks 'question'"),
        ("a.jsonl", '{"context": "a", "question": "b"}\n{"context": ', "line 2: not valid JSON"),
        ("a.jsonl", '{"context": ["a"], "question": "b"}', '"context" must be a string'),
        ("a.jsonl", '{"context": "a", "question": "b", "answers": {"value": "a"}}', "is missing.*'text'"),
        ("a.json", '{"data": [{"paragraphs": [{}]}]}', "is missing.*'qas'"),
        ("a.src", "a", "no a.tgt beside it"),
    ],
)
def test_a_bad_file_is_named(name, text, message):
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        read(text, name=name)
