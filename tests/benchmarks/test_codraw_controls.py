"""The template Teller and the linear Drawer."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks import codraw_controls as controls
from benchmarks import judge, table
from common.codraw.data import Rounds, stack
from common.codraw.scenes import BOY, GIRL, NAMES, PIECES
from common.errors import InputError

from helpers import read_jsonl, train, write_jsonl
from small_runs import small_run


@pytest.fixture(autouse=True)
def _short_training(monkeypatch):
    monkeypatch.setattr(controls, "_UPDATES", 100)
    monkeypatch.setattr(controls, "_BATCH_SIZE", 16)
    monkeypatch.setattr(controls, "_LR", 0.3)


def scene_of(pieces):
    """Each piece's x, y, depth, flip and subtype."""
    scene = torch.zeros(PIECES, 6)
    for piece, fields in pieces.items():
        scene[piece] = torch.tensor([1, *fields])
    return scene


def test_the_template_names_every_attribute_even_off_the_canvas():
    pieces = {NAMES.index("sun"): (-40, -124, 0, 1, 0), NAMES.index("spring rider"): (250, 250, 2, 0, 0)}
    pieces |= {BOY: (100, 150, 1, 0, 13), GIRL: (598, 704, 1, 1, 30)}
    assert controls.template_messages(scene_of(pieces)) == [
        "large sun on far left at top facing left",
        "small bee in middle facing right",
        "medium sad boy kicking on left at horizon facing right",
        "medium angry girl waving on far right at bottom facing left",
    ]


def test_the_linear_drawer_combines_words_that_it_learned_apart():
    cat, dog = NAMES.index("cat"), NAMES.index("dog")
    taught = {
        "big cat left": {cat: (100, 300, 0, 0, 0)},
        "big dog right": {dog: (400, 300, 0, 0, 0)},
        "small dog left": {dog: (100, 300, 2, 0, 0)},
        "small cat right": {cat: (400, 300, 2, 0, 0)},
        "big cat right": {cat: (400, 300, 0, 0, 0)},
        "small dog right": {dog: (400, 300, 2, 0, 0)},
        "sad boy kicking": {BOY: (250, 100, 1, 1, 13)},
        "hello": {},
    }
    empty = scene_of({}).numpy()
    turns = [{"message": text, "before": empty, "after": scene_of(drawn).numpy()} for text, drawn in taught.items()]
    rounds = Rounds([{"rounds": turns}] * 3, torch.device("cpu"))
    drawer = controls.train_linear_drawer(rounds)

    dialogues = [["small cat left", "big cat right", "sad boy kicking"], ["hello", "", "unheard"], []]
    drawn = drawer.draw(dialogues)
    expected = stack([scene_of({cat: (100, 300, 2, 0, 0), BOY: (250, 100, 1, 1, 13)}).numpy(), empty, empty])
    assert torch.equal(drawn[..., [0, 3, 4, 5]], expected[..., [0, 3, 4, 5]])
    torch.testing.assert_close(drawn, expected, atol=60, rtol=0)  # pixels
    assert torch.equal(controls.train_linear_drawer(rounds).draw(dialogues), drawn)


def test_a_run_is_judged_beside_both_controls(capsys, monkeypatch):
    script, flags = small_run("codraw_teller_rl")
    results = train(script, flags, eval_limit=4, drawer_epochs=4, drawer_lr=0.3)
    data = controls.read_games(flags["data"], "a", None)

    # Let RL have said just what people said, and the supervised Teller nothing.
    people = ["\n".join(messages) for messages in controls.control_dialogues(data.test)["people"][:4]]
    for name, texts in {"predictions": people, "before_rl": [""] * 4}.items():
        path = Path(f"run/{name}.jsonl")
        write_jsonl(path, [row | {"text": text} for row, text in zip(read_jsonl(path), texts, strict=True)])

    learned_from = []
    train_drawer = controls.train_linear_drawer

    def watched(rounds):
        learned_from.extend(turn["message"] for turn in rounds.examples)
        return train_drawer(rounds)

    monkeypatch.setattr(controls, "train_linear_drawer", watched)
    judge.main(judge.Args(("run",)))
    assert learned_from == [turn["message"] for turn in data.rounds["drawer_b"].examples]
    scores = {stage: found["scores"] for stage, found in json.loads(Path("run/judged.json").read_text()).items()}
    assert scores["before_rl"]["outside_similarity"] == 0
    assert scores["after_rl"]["outside_similarity"] == scores["people"]["outside_similarity"] > 1
    assert scores["people"]["similarity"] == pytest.approx(results["after_rl"]["test"]["drawer_b"])
    assert scores["people"]["similarity"] != pytest.approx(results["after_rl"]["test"]["drawer_a"])

    table.main(table.Args(("RL=run",), columns=("outside_similarity",), before=True, against="Template"))
    ours, template = (scores[stage]["outside_similarity"] for stage in ("after_rl", "template"))
    assert f"| RL | 1 | {ours:.2f} | {ours - template:+.2f} (" in capsys.readouterr().out

    path = Path(flags["data"], "games.json")
    path.write_text(path.read_text().replace("left", "west"))
    with pytest.raises(InputError, match="not the data that run was trained on"):
        judge.main(judge.Args(("run",)))


def test_the_command_scores_people_and_the_template_under_both_drawers(capsys):
    script, flags = small_run("codraw_teller_rl")
    results = train(script, flags, drawer_epochs=4, drawer_lr=0.3, xe_epochs=0, rl_epochs=0)
    controls.main(controls.Args(flags["data"], drawers="run/drawer_b.pt"))
    head, _, neural, linear = capsys.readouterr().out.splitlines()[-4:]
    assert head == "| Drawer | people | template |"
    assert neural.startswith(f"| judge | {results['after_rl']['test']['drawer_b']:.2f} |")
    assert float(linear.split("|")[2]) > 1
    with pytest.raises(InputError, match="does not hold drawer_b"):
        controls.main(controls.Args(flags["data"], drawers="run/drawer_a.pt"))
