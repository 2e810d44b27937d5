"""The benchmark that has a pretrained model answer generated questions."""

import re
from pathlib import Path

import pytest

from benchmarks import outside_reader

from helpers import write_jsonl


@pytest.mark.parametrize(
    ("answer", "truth", "f1"),
    [("The Eiffel tower.", "eiffel Tower", 1), ("in May 1889", "1889", 0.5), ("x x y", "x z", 0.4), ("", "Paris", 0)],
)
def test_f1_is_squads(answer, truth, f1):
    assert outside_reader._f1(answer, truth) == pytest.approx(f1)


@pytest.mark.usefixtures("real_data")
def test_the_right_questions_beat_the_wrong_ones(capsys):
    context = "Eiffel built the tower in Paris in 1889."
    asked = {"1889": "When was the tower built?", "Paris": "In which city is the tower?"}
    for name, texts in {"swapped": reversed(asked.values()), "right": asked.values()}.items():
        rows = [
            {"context": context, "answer": a, "text": q, "bleu_counts": []} for a, q in zip(asked, texts, strict=True)
        ]
        Path(name).mkdir()
        write_jsonl(Path(name, "predictions.jsonl"), rows)
    outside_reader.main(outside_reader.Args((Path("swapped"), Path("right")), reader="google/flan-t5-small"))
    rows = re.findall(r"^ *(\d+)\.\d\d .* copy rate (\S+)  (.*)", capsys.readouterr().out, re.MULTILINE)
    assert rows[:2] == [("0", "0.46", "swapped"), ("100", "0.46", "right")]
    assert rows[2][1:] == ("0.78", "a cloze")
