"""codraw_teller_rl.py from end to end."""

import json
import os
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from PIL import Image

import codraw_teller_rl as script
from common.cli import launch
from common.codraw.scenes import parse_scene, picture_name
from common.codraw.similarity import scene_similarity
from common.codraw.toy import toy_games

from helpers import ROOT, assert_same_run, before_update, command_line, read_jsonl, same, train, weights

TOY = toy_games()["data"]
KEYS = [key for key in TOY if int(key[-5:]) % 1200 < 16 or 1300 <= int(key[-5:]) < 1304]
SKIPPED = {"drawer_epochs": None, "xe_epochs": None}
MARKUP = '</svg><script>alert("&amp;")</script>'


def write_games(games):
    Path("games.json").write_text(json.dumps({"data": games}))


@pytest.fixture
def flags():
    """For a run of a second or so, with 2 updates in an epoch. At this rate, even so little makes a Drawer draw."""
    write_games({key: TOY[key] for key in KEYS})
    sizes = {"width": 16, "embed_width": 8, "tag_width": 4, "drawer_width": 8, "max_length": 12, "min_count": 1}
    steps = {"batch_size": 4, "drawer_batch_size": 12, "drawer_epochs": 2, "xe_epochs": 2, "rl_epochs": 2}
    steps |= {"drawer_lr": 0.3}
    return {"data": "games.json", "run_dir": "run", "cuda": False, "eval_limit": 4, "xe_lr": 0.05} | sizes | steps


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_rl_raises_the_toy_crosstalk_by_naming_details():
    sizes = {"width": 48, "embed_width": 24, "tag_width": 12, "drawer_width": 24, "max_length": 40, "eval_every": 999}
    rates = {"drawer_lr": 0.02, "drawer_batch_size": 32, "xe_lr": 0.02, "lr": 3e-3, "dropout": 0, "drawer_dropout": 0.1}
    results = train(script, {"run_dir": "run", "drawer_epochs": 6, "xe_epochs": 8, "rl_epochs": 1.5} | sizes | rates)
    before, after = (results[stage]["test"] for stage in ("before_rl", "after_rl"))
    assert results["metric"] == "similarity" and after["similarity"] > max(before["similarity"] + 0.3, after["human"])
    rows = read_jsonl(Path("run/predictions.jsonl"))
    messages = [message.split() for row in rows for message in row["messages"]]
    assert after["messages"] == len(messages) / 100 and after["vocabulary"] == len({w for m in messages for w in m})
    assert after["length"] == pytest.approx(sum(map(len, messages)) / len(messages))
    scenes = ([parse_scene(text) for text in (row["canvas"], TOY[row["id"]]["abs_t"])] for row in rows)
    rounded = [scene_similarity(*map(torch.tensor, pair)).item() for pair in scenes]  # which can make ties
    assert sum(rounded) / 100 == pytest.approx(after["similarity"], abs=0.05)


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2}, {"half": "b"}, {"min_count": 3}, {"message_length": 3}, {"max_messages": 1}, {"max_length": 8},
        {"anneal_lr": False}, {"drawer_attention": False}, {"drawer_dropout": 0}, {"drawer_lr": 0.1}, {"rows": 8},
        {"position_weight": 1}, {"columns": 9}, {"dropout": 0}, {"label_smoothing": 0.5}, {"aux_weight": 0},
        {"lr": 0.1}, {"samples": 2}, {"baseline": "constant"}, {"baseline_value": 0}, {"gamma": 0.5},
        {"utterance_penalty": 1}, {"uninformative_penalty": 1}, {"output_scale": 3}, {"kl_coef": 3},
        {"max_grad_norm": 1e-4}, {"checklist": False},
    ],
    ids=str,
)  # fmt: skip
def test_each_flag_changes_training(change, flags):
    flags |= {"drawer_epochs": 1, "xe_epochs": 1, "rl_epochs": 1, "eval_limit": 1, "keep_checkpoints": True}
    flags |= {"baseline": "constant"} if "baseline_value" in change else {}
    train(script, flags)
    train(script, flags, run_dir="changed", **change)
    ours, theirs = (
        [weights(f"{run}/step_{n}.pt")["output.bias"].tolist() for n in (6, 8)] for run in ("run", "changed")
    )
    assert ours != theirs  # at the end of each of the Teller's phases


@pytest.mark.parametrize(("half", "other"), ["ab", "ba"])
def test_no_agent_learns_from_the_other_half_or_from_test_games(half, other, flags):
    flags |= {"half": half, "xe_epochs": 0.5, "drawer_epochs": 0.5, "rl_epochs": 0}
    train(script, flags)
    changed = KEYS[-4:] + (KEYS[:8] if other == "a" else KEYS[8:16])
    reverse = {key: TOY[key] | {"dialog": TOY[key]["dialog"][::-1], "abs_t": TOY[KEYS[20]]["abs_t"]} for key in changed}
    write_games({key: TOY[key] for key in KEYS} | reverse)
    train(script, flags, run_dir="other")
    assert same(*(weights(f"{run}/last.pt") for run in ("run", "other")))
    own, foreign = ([weights(f"{run}/best.pt", f"drawer_{name}") for run in ("run", "other")] for name in (half, other))
    assert same(*own) and not same(*foreign)


@pytest.mark.parametrize("half", "ab")
def test_rl_plays_with_the_own_drawer_and_the_other_judges(half, flags, monkeypatch):
    partners = []
    before_update(monkeypatch, script, "rl", 1, lambda *arguments: partners.append(arguments[4]))
    train(script, flags, half=half)
    assert same(partners[0].state_dict(), weights("run/best.pt", f"drawer_{half}"))
    for row in read_jsonl(Path("run/predictions.jsonl")):
        target = torch.tensor(parse_scene(TOY[row["id"]]["abs_t"]))
        own = scene_similarity(partners[0].play([row["messages"]])[0, -1], target).item()
        assert own == pytest.approx(row["similarity_own"], abs=1e-4) and own != pytest.approx(
            row["similarity"], abs=1e-4
        )


@pytest.mark.parametrize("how", ["crash", signal.SIGTERM, "nan"])
@pytest.mark.parametrize(
    ("where", "number"), [("_drawer_update", 3), ("_drawer_update", 5), ("xe", 1), ("xe", 4), ("rl", 1), ("rl", 3)]
)
def test_a_kill_or_a_nan_in_any_phase_loses_nothing(where, number, how, flags, monkeypatch):
    """Each Drawer has 4 updates."""
    whole = train(script, flags, run_dir="whole")

    def stop(_, network, *arguments):
        if how == "nan":
            for weight in network.parameters():
                weight.data.fill_(torch.nan)
        else:
            sys.exit(9) if how == "crash" else os.kill(os.getpid(), how)

    before_update(monkeypatch, script, where, number, stop)
    with pytest.raises(FloatingPointError if how == "nan" else SystemExit):
        train(script, flags)
    resumed = train(script, flags)
    assert_same_run("run", "whole")
    assert resumed | {"seconds": 0} == whole | {"seconds": 0}


def test_a_killed_process_resumes_exactly(flags):
    flags |= {"drawer_epochs": 10, "xe_epochs": 8, "rl_epochs": 8}
    command, log = [sys.executable, str(ROOT / "codraw_teller_rl.py"), *command_line(flags)], Path("run/metrics.jsonl")
    for phase in ("drawer_b", "xe", "rl"):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while not log.exists() or log.read_text().count(f'"phase": "{phase}"') < 4:
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
        assert not Path("run/results.json").exists()
    train(script, flags)
    train(script, flags, run_dir="whole")
    assert_same_run("run", "whole")


def test_a_run_in_parts_equals_a_run_in_one(flags):
    flags |= {"columns": 9, "rows": 8}  # here RL beats the supervised Teller, so that best.pt is a rescaled one
    whole = train(script, flags, run_dir="whole", lr=0.03)
    train(script, flags, run_dir="first", rl_epochs=0)
    second = train(script, flags | SKIPPED, init="first/xe.pt", lr=0.03)
    assert second["after_rl"] == whole["after_rl"] and same(weights("run/last.pt"), weights("whole/last.pt"))
    third = train(script, flags | SKIPPED, init="run/best.pt", run_dir="third", rl_epochs=0)
    assert third["before_rl"] == third["after_rl"] == whole["after_rl"] != whole["before_rl"]
    train(script, flags, init="run/best.pt", run_dir="fourth", drawer_epochs=None)
    assert [weights(path)["output_scale"] for path in ("run/best.pt", "fourth/xe.pt", "fourth/last.pt")] == [
        1.5,
        1,
        1.5,
    ]


def test_a_new_teller_for_the_drawers_of_a_checkpoint(flags):
    train(script, flags, run_dir="first", rl_epochs=0)
    train(script, flags, init="first/drawer_b.pt", drawer_epochs=None, width=10, half="b")
    assert all(same(*(weights(f"{run}/best.pt", f"drawer_{h}") for run in ("run", "first"))) for h in "ab")
    with pytest.raises(script.InputError, match="holds no Teller"):
        script.main(script.Args(init="first/drawer_b.pt", predict="games.json"))
    assert weights("run/best.pt")["from_hidden.weight"].shape == (40, 10)


def test_markup_stays_text_on_the_page_and_in_wandb(flags):
    scene = TOY[KEYS[0]]["abs_t"]
    game = {"abs_t": scene, "dialog": [{"msg_t": MARKUP, "abs_b": "", "abs_d": scene}]}
    write_games({key + MARKUP: game for key in KEYS})
    train(script, flags, xe_epochs=5, rl_epochs=0, track=True, drawer_epochs=6)
    page = Page("run/games.html")
    spoken = sum(row["text"].count(MARKUP) for row in read_jsonl(Path("run/predictions.jsonl")))
    assert page.text.count(MARKUP) == 4 + 2 * spoken > 4 and "script" not in dict(page.tags)  # 4 names, and 2 stages
    (sent,) = Path("wandb").glob("offline-*/files/media/html/*.html")
    assert sent.read_text() == Path("run/games.html").read_text()


def test_predict_with_clip_art(flags):
    train(script, flags)
    rows = read_jsonl(Path("run/predictions.jsonl"))[::-1]
    Path("new.txt").write_text("".join(TOY[row["id"]]["abs_t"] + "\n" for row in rows))
    Path("art").mkdir()
    for name in {picture_name(piece, subtype * (piece in (18, 19))) for piece in range(58) for subtype in range(35)}:
        Image.new("RGB", (30, 20)).save(Path("art", name))
    script.main(script.Args(init="run/best.pt", predict="new.txt", run_dir="new", max_length=12, clip_art="art"))
    assert [row["messages"] for row in read_jsonl(Path("new/predictions.jsonl"))] == [row["messages"] for row in rows]
    tags = Page("new/games.html").tags
    images = {f"#{a['id']}": a for tag, a in tags if tag == "image"}
    assert images.keys() == {a["href"] for tag, a in tags if tag == "use"} != set()
    assert all(a["href"].startswith("data:") and (a["x"], a["height"]) == ("-15.0", "20") for a in images.values())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lr nan", "--lr"), ("--batch-size 0", "--batch-size"), ("--samples 1", "Raise --samples"),
        ("--data nowhere", "--data nowhere"), ("--init games.json", "--init games.json"), ("--gamma 1.5", "--gamma"),
        ("--clip-art .", "--clip-art"), ("--baseline-value 1", "--baseline-value"), ("--predict x", "needs --init"),
        ("--drawer-epochs 0", "--drawer-epochs 0"), ("--min-count 999", "--min-count"),
    ],
)  # fmt: skip
def test_a_mistake_ends_with_status_2(words, message, flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["codraw_teller_rl.py", *command_line(flags), *words.split()])
    with pytest.raises(SystemExit, match="2"):
        launch(script.main, script.Args)
    assert message in capsys.readouterr().err and not Path("run").exists()
