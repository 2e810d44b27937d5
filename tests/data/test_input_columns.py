"""Pairs and prompts choose their input alike: the model gets all of it, or the run is refused."""

from pathlib import Path

import pytest

from common.errors import InputError
from common.pairs.files import PairReader
from common.prompts.files import read_file

from helpers import write_jsonl


@pytest.fixture(params=["pairs", "prompts"])
def input_of(request):
    def read(row, *fields):
        write_jsonl(Path("a.jsonl"), [row] * 2)
        if request.param == "pairs":
            return PairReader(fields, need_output=False).read_examples("a.jsonl")[0]["src"]
        return read_file("a.jsonl", None, fields, None, "--data")[0].example.columns["src"]

    return read


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"choices": ["up", "down"]}, "up\ndown"),
        ({"options": {"A": "up"}}, '{"A": "up"}'),
        ({"context": {"sentences": [["up"]]}}, '{"sentences": [["up"]]}'),
        ({"A": 3}, "3"),
        *[({name: "up"}, "up") for name in ("option_a", "opb", "answerC", "Body", "story", "schema")],
    ],
)
def test_a_part_of_the_input_is_joined_or_the_run_is_refused(part, text, input_of):
    [column] = part
    row = {"question": "where?", "answer": "so"} | part
    with pytest.raises(InputError, match=f"question or {column}.*--fields src=A src=B"):
        input_of(row)
    assert input_of(row, "src=question", f"src={column}") == f"where?\n{text}"


def test_a_prompt_that_holds_its_parts_is_the_input(input_of):
    row = {"prompt": "where? A up", "question": "where?", "choices": {"label": ["A"], "text": ["up"]}}
    assert input_of(row) == "where? A up"


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"source": "an old contest of ours", "sum": "1+1", "answer": "2"}, "sum"),
        ({"src": "an old contest of ours", "sum": "1+1", "answer": "2"}, "sum"),
        ({"source": "https://a.invalid/1", "word": "Hund", "target": "dog"}, "word"),
        ({"source": "old exams", "question": "why?"}, "question"),
        ({"src": "exams", "question": "why?", "refs": ["so"]}, "question"),
        ({"instruction": "say", "input": "a", "output": "so", "prompt": "say a so"}, "instruction"),
    ],
)
def test_a_doubt_is_refused(row, column, input_of):
    with pytest.raises(InputError, match=rf"--fields src=COLUMN(?s:.*)\n  {column}: "):
        input_of(row)
    assert input_of(row, f"src={column}") == row[column]


@pytest.mark.parametrize(
    "row",
    [
        {"source": "Hund", "target": "dog", "pair_id": "a1", "score": 0.5},
        {"source": "ein Hund", "target": "dog", "note": "a longer text than the input"},
        {"source": "ein Hund", "summary": "a longer text than the input"},
    ],
)
def test_source_is_the_input_beside_a_target_or_as_the_only_text(row, input_of):
    assert input_of(row) == row["source"]


def test_a_chats_system_message_is_not_lost_to_a_column_that_repeats_its_question(input_of):
    chat = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "why?"}]
    row = {"prompt": "why?", "messages": chat}
    with pytest.raises(InputError, match="prompt or messages"):
        input_of(row)
    assert input_of(row, "src=messages") == "be brief\nwhy?"


def test_pairs_refuse_photos_until_their_input_is_named():
    write_jsonl(Path("a.jsonl"), [{"images": ["1.png"], "problem": "why?", "answer": "so"}] * 2)
    with pytest.raises(InputError, match='"images" cannot reach the model'):
        PairReader().read_examples("a.jsonl")
    assert PairReader(("src=problem",)).read_examples("a.jsonl")[0]["src"] == "why?"
