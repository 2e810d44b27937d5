"""No held-out score is of an input that was learned from, however the user's file is edited."""

import csv
import json
import random
from pathlib import Path

import pytest

import a2c_seq2seq as a2c
import discriminator_rl
from common.errors import InputError
from examples import grpo

from helpers import read_jsonl, same, train, weights, write_jsonl
from small_runs import ALL_SCRIPTS, SCRIPTS, small_run, tiny_hugging_face, without

TINY = {"data": "pairs.csv", "run_dir": "run", "width": 8, "embed_width": 8, "xe_epochs": 1, "rl_epochs": 0}
TINY |= {"control_beam_size": 0, "eval_every": 50}


def quick_run(name):
    """`small_run`, without the beam search control and with one update of the critic's pretraining."""
    script, flags = small_run(name)
    quick = {"control_beam_size": 0, "critic_epochs": 0.25}
    return script, flags | {flag: value for flag, value in quick.items() if hasattr(script.Args, flag)}


def write_csv(rows, header=("source", "target"), path="pairs.csv"):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def noise(rows, seed=0):
    """Targets that have nothing to do with their inputs."""
    rng = random.Random(seed)

    def words(count):
        return " ".join(f"w{rng.randrange(40)}" for _ in range(count))

    return [(words(4), words(5)) for _ in range(rows)]


def predictions(folder="run"):
    return read_jsonl(Path(folder, "predictions.jsonl"))


@pytest.mark.parametrize("with_ids", [False, True])
def test_repeated_rows_of_noise_are_not_learned_by_heart_and_then_tested(with_ids):
    rows = noise(60) * 5
    random.Random(0).shuffle(rows)
    if with_ids:
        write_csv([(n, *row) for n, row in enumerate(rows)], ("id", "source", "target"))
    else:
        write_csv(rows)
    results = train(a2c, TINY, width=48, embed_width=48, xe_epochs=40, xe_lr=0.02, eval_files=("pairs.csv",))
    assert results["final"]["pairs"]["bleu"] > 50  # it did learn its training rows
    assert results["final"]["test"]["bleu"] < 10


def test_rows_with_equal_inputs_are_one_example_unless_a_column_tells_them_apart():
    rows = [(f"name {n}", f"{word} {n}", word) for n in range(20) for word in ("a", "b", "c")]
    write_csv([row[:2] for row in rows])
    train(a2c, TINY)
    assert all([ref[0] for ref in row["refs"]] == ["a", "b", "c"] for row in predictions())

    write_csv(rows, ("source", "target", "style"))
    train(a2c, TINY, run_dir="apart")
    assert [row["src"] for row in predictions("apart")] == [row["src"] for row in predictions() for _ in range(3)]


def test_outputs_line_up_with_a_test_file_that_has_equal_and_blank_rows():
    Path("data").mkdir()
    words = ["ant", "bee", "cat", "dog"]
    for name in ("train", "valid"):
        write_csv([(f"{word} {name} {n}", word) for word in words for n in range(4)], path=f"data/{name}.csv")
    write_csv([("bee", "x"), ("ant", "y"), ("", "z"), ("bee", "bee"), ("dog", "dog")], path="data/test.csv")
    train(a2c, TINY, data="data", width=32, embed_width=32, xe_epochs=40, xe_lr=0.02)
    assert Path("run/predictions.txt").read_text().splitlines() == ["bee", "ant", "", "bee", "dog"]
    assert [row["refs"] for row in predictions()] == [["x", "bee"], ["y"], ["dog"]]


def test_different_inputs_with_one_id_stay_together():
    write_csv([(n // 4, f"input {n}", "out") for n in range(80)], ("id", "source", "target"))
    train(a2c, TINY)
    ids = [row["id"] for row in predictions()]
    assert all(ids.count(name) == 4 for name in ids)

    write_csv([("same", f"input {n}", "out") for n in range(20)], ("id", "source", "target"))
    with pytest.raises(InputError, match="20 examples have 1 different inputs"):
        train(a2c, TINY, run_dir="refused")


def test_questions_on_one_answer_are_each_others_references():
    questions = ["who built it ?", "it was made by whom ?"]
    rows = [(f"ada built bridge {n} .", "ada", question) for n in range(20) for question in questions]
    write_csv(rows, ("context", "answer", "question"))
    no_discriminators = {f"{name}_gamma": 0 for name in ("fluency", "relevance", "answerability")}
    results = train(discriminator_rl, TINY | no_discriminators, width=32, xe_epochs=40, xe_lr=0.02)
    assert results["after_rl"]["test"]["rouge_l"] == pytest.approx(100)


def test_init_on_a_file_with_one_more_row_on_top_tests_on_the_same_rows():
    write_csv(noise(150))
    train(a2c, TINY, run_dir="first")
    write_csv([("w1 w2 w3 w4", "w5"), *noise(150)])
    train(a2c, TINY, init="first/xe.pt", xe_epochs=0)
    assert {row["src"] for row in predictions()} - {"w1 w2 w3 w4"} == {row["src"] for row in predictions("first")}


def move_two_training_examples_to_test(folder):
    """Returns their ids."""
    games_file = folder / "games.json"
    if games_file.exists():
        games = json.loads(games_file.read_text())["data"]
        moved = {f"test_{key}": games.pop(key) for key in list(games)[:2]}
        games_file.write_text(json.dumps({"data": games | moved}))
        return set(moved)

    rows = read_jsonl(folder / "train.jsonl")
    field = next(name for name in ("src", "context", "id") if name in rows[0])
    inputs = {row[field] for row in rows[:2]}
    moved = [row for row in rows if row[field] in inputs]
    write_jsonl(folder / "train.jsonl", [row for row in rows if row not in moved])
    write_jsonl(folder / "test.jsonl", moved + read_jsonl(folder / "test.jsonl"))
    return {row["id"] for row in moved}


@pytest.mark.parametrize("name", [*SCRIPTS, "grpo"])
def test_what_init_learned_is_left_out_of_the_users_own_test_split(name):
    script, flags = quick_run("a2c_seq2seq" if name == "grpo" else name)
    if name == "grpo":
        script = grpo
        flags = {"data": flags["data"], "model": tiny_hugging_face("gpt2", "gpt2"), "max_length": 2}
        flags |= {"reward_fn": lambda texts, examples: [len(text) for text in texts]}
    train(script, flags, run_dir="first", rl_steps=0)
    moved = move_two_training_examples_to_test(Path(flags["data"]))

    results = train(script, flags, run_dir="run", init="first/best.pt", rl_steps=0)
    assert [row["id"] for row in predictions()] == [row["id"] for row in predictions("first")]
    assert f"{len(moved)} test examples are left out, as --init has learned from their inputs" in results["warnings"]


@pytest.mark.parametrize("name", ALL_SCRIPTS)
def test_a_lone_test_file_is_never_trained_on_and_is_scored_whole(name):
    script, flags = quick_run(name)
    first = train(script, flags, run_dir="first", rl_steps=0)
    folder = Path(flags["data"])
    if name == "codraw_teller_rl":
        games = json.loads((folder / "games.json").read_text())["data"]
        only_test = {key: game for key, game in games.items() if key.startswith("test")}
        (folder / "games.json").write_text(json.dumps({"data": only_test}))
    else:
        (folder / "train.jsonl").unlink()
        (folder / "valid.jsonl").unlink()

    flags = without(flags, *(flag for flag in flags if flag.endswith("epochs"))) | {"init": "first/best.pt"}
    with pytest.raises(InputError, match="marks all of it as test"):
        train(script, flags, rl_steps=1)
    results = train(script, flags, rl_steps=0)
    assert predictions() == predictions("first")
    assert same(weights("run/best.pt"), weights("first/best.pt"))
    assert results["after_rl"]["test"]["length"] == first["after_rl"]["test"]["length"]


def test_two_ids_of_one_photo_stay_in_one_split():
    script, flags = quick_run("scst")
    photos = [row["id"] for path in Path(flags["data"]).glob("*.jsonl") for row in read_jsonl(path)]
    rows = [{"id": f"{photo}-{n}", "file_name": photo, "refs": ["a dog"]} for photo in photos for n in range(2)]
    write_jsonl(Path("twice.jsonl"), rows)
    train(script, flags, data="twice.jsonl", rl_epochs=0)
    tested = [row["id"].partition("-")[0] for row in predictions()]
    assert all(tested.count(photo) == 2 for photo in tested)
