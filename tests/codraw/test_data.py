"""Scenes, their similarity, and the file of games."""

import gzip
import json
import math
import random
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch

from codraw_teller_rl import Args
from common.codraw.data import (
    BREAK,
    IGNORED,
    Monologues,
    Rounds,
    drawer_words,
    last_canvas,
    load_games,
    script,
    stack_scenes,
    teller_words,
)
from common.codraw.files import games_in, read_games
from common.codraw.scenes import format_scene, parse_scene, placed
from common.codraw.similarity import scene_similarity
from common.padding import END

from helpers import filled, read_jsonl

CPU = torch.device("cpu")
BOY, SUN = "hb0_10s.png,0,10,2,100,250,1,0", "s_3s.png,1,3,0,467,24,2,1"
GAME = {
    "abs_t": f"2,{BOY},{SUN}",
    "dialog": [
        {"msg_t": "", "abs_b": "", "abs_d": ""},
        {"msg_t": "a boy", "abs_b": "", "abs_d": f"1,{BOY},"},
        {"msg_t": "a sun", "abs_b": f"1,{BOY},", "abs_d": f"2,{BOY.replace('100', '7')},{SUN},"},
        {"msg_t": "nice sun", "abs_b": "", "abs_d": f"1,{SUN},", "peeked": True},
    ],
}


def random_scene(rng):
    scene = np.zeros((58, 6), np.int16)
    for piece in rng.sample([*range(15, 22), 0, 57], rng.randint(0, 6)):
        subtype = rng.randrange(35) * (piece in (18, 19))
        scene[piece] = 1, rng.randrange(-100, 700, 100), rng.randrange(0, 500, 50), *rng.choices((0, 1), k=2), subtype
    return scene


def by_the_formula(first, second):
    a, b = ({row[0]: row[1:] for row in placed(scene)} for scene in (first, second))
    shared, total = sorted(a.keys() & b.keys()), 0
    for i in shared:
        (x, y, depth, flip, kind), (x2, y2, depth2, flip2, kind2) = a[i], b[i]
        total += 5 - (flip != flip2) - (depth != depth2) - min(1, math.dist((x / 500, y / 400), (x2 / 500, y2 / 400)))
        total -= (kind // 5 != kind2 // 5) / 2 + (kind % 5 != kind2 % 5) / 2
    swaps = sum((a[i][k] - a[j][k]) * (b[i][k] - b[j][k]) <= 0 for i, j in combinations(shared, 2) for k in (0, 1))
    return total / len(a | b) - swaps / max(1, len(a | b) * (len(shared) - 1)) if shared else 0


def test_similarity_follows_the_formula_and_is_symmetric():
    rng = random.Random(0)
    first, second = ([parse_scene("")] + [random_scene(rng) for _ in range(200)] for _ in range(2))
    a, b = stack_scenes(first, CPU), stack_scenes(second, CPU)
    expected = [by_the_formula(*pair) for pair in zip(first, second, strict=True)]
    assert scene_similarity(a, b).tolist() == pytest.approx(expected, abs=1e-5)
    assert scene_similarity(b, a).tolist() == pytest.approx(expected, abs=1e-5)
    assert scene_similarity(a[:9, None], b[None, :9]).diagonal().tolist() == pytest.approx(expected[:9], abs=1e-5)


def test_similarity_matches_the_original_code(real_data):
    rows = read_jsonl(real_data / "codraw/scene_similarity_reference.jsonl")
    scores = scene_similarity(*(stack_scenes([parse_scene(row[k]) for row in rows], CPU) for k in ("pred", "target")))
    assert sum(row["similarity"] is not None for row in rows) == 299
    assert scores.tolist() == pytest.approx([row["similarity"] or 0 for row in rows], abs=1e-5)


def test_the_real_games_have_the_known_counts_and_human_scores(real_data):
    data = load_games(str(real_data / "codraw"), None)
    for name, mean in {"test": 4.173860, "valid": 4.196871}.items():
        games = data.held_out[name]
        drawn, targets = [last_canvas(game) for game in games], [game["target"] for game in games]
        scores = scene_similarity(stack_scenes(drawn, CPU), stack_scenes(targets, CPU))
        assert len(games) == 1002 and scores.mean().item() == pytest.approx(mean, abs=1e-5)
    for name, facts in {"a": ("train_05016", 2898, 26555, 2522), "b": ("train_10017", 3164, 29739, 2764)}.items():
        half = data.halves[name]
        counts = len(drawer_words(half)), sum(len(script(game)) for game in half), len(teller_words(half, 1)) - 1
        assert (half[-1]["id"], *counts) == facts


def test_scene_strings_with_their_oddities():
    assert placed(parse_scene(f"1,{BOY}")) == [[18, 100, 250, 1, 0, 10]]
    palette = "s_7s.png,1,7,0,-10000,-10000,0,0,a_1s.png,2,1,4,-10000,30,0,0,t_0s.png,3,0,7,5,-10000.2,0,0"
    assert placed(parse_scene(f"4,{palette},p_2s.png,4,2,1,-40.5,703.5,2,1,")) == [[10, -40, 704, 2, 1, 0]]
    assert not parse_scene("").any() and not parse_scene(f"3,{palette},").any()
    rng = random.Random(1)
    assert all((parse_scene(format_scene(s)) == s).all() for s in (random_scene(rng) for _ in range(100)))


def test_what_each_agent_learns_from_a_game():
    Path("g.json").write_text(json.dumps({"data": {"x": GAME}}))
    games = read_games(Path("g.json"))
    words, before, added = Rounds(games, {"a": 4, "sun": 5}, CPU).batch(torch.arange(3))
    assert words.tolist() == [[4, 0], [4, 5], [5, 0]]  # unknown words are deleted
    assert [[p[0] for p in placed(scene)] for scene in before] == [[], [18], []]  # each round's own abs_b
    assert [[p[0] for p in placed(scene)] for scene in added] == [[18], [3], [3]]  # the boy's move is ignored
    assert teller_words(games, 1) == ["\n", "a", "boy", "sun"]
    batch = Monologues(games, ["\n", "a", "boy", "sun"], filled(Args()), CPU).batch(torch.tensor([0]))
    assert batch.tokens.tolist() == [[[5, 6, BREAK, 5, 7, BREAK, END]]]
    assert batch.rarity.flatten().tolist() == pytest.approx([1 / 3, 1 / 2, 0, 1 / 3, 1 / 2, 0, 0])
    assert batch.undrawn[0][:, [18, 3]].tolist() == [[1, 1], [0, 1], [0, 0]] and (batch.undrawn != IGNORED).sum() == 6


def test_cuts_are_counted(capsys):
    Path("g.json").write_text(json.dumps({"data": {"x": GAME, "silent": GAME | {"dialog": []}}}))
    cut = Monologues(read_games(Path("g.json")), ["\n", "a"], filled(Args(message_length=2, max_length=3)), CPU)
    assert cut.batch(torch.tensor([0])).tokens.tolist() == [[[5, BREAK, 5]]]
    out = capsys.readouterr().out
    assert "1 more have no message" in out and "2 messages by --message-length, 1 games by --max-length" in out


def test_one_long_game_pads_only_the_batches_that_hold_it():
    turn = {"msg_t": "a boy", "abs_b": "", "abs_d": f"1,{BOY}"}
    long = GAME | {"dialog": [turn | {"msg_t": "a " * 900}, *[turn] * 40]}
    games = games_in({"data": {"1": GAME, "2": long}}, Path("g.json"))
    rounds = Rounds(games, {"a": 4}, torch.device("meta"))
    assert [rounds.batch(torch.tensor([0, n]))[0].shape for n in (1, 3)] == [(2, 1), (2, 900)]
    monologues = Monologues(games, ["\n", "a"], filled(Args()), torch.device("meta"))
    short, both = monologues.batch(torch.tensor([0])), monologues.batch(torch.tensor([0, 1]))
    assert (short.tokens.shape, both.tokens.shape, short.most_pieces) == ((1, 1, 7), (2, 1, 171), 2)
    assert (short.undrawn.shape, both.undrawn.shape) == ((1, 3, 58), (2, 42, 58))


@pytest.mark.parametrize(
    ("usual", "odd", "expected", "released"),
    [
        ("左边有一个男孩", "太阳 在右边", "太 阳 在 右 边", "太阳 在右边"),
        ("左边 有 一个 男孩", "太阳", "太阳", "太 阳"),
        ("a boy", "cafe\u0301", "caf\u00e9", "caf\u00e9"),
    ],
)
def test_one_rule_splits_all_messages_and_a_checkpoint_keeps_its_own(usual, odd, expected, released):
    dialog = [{"msg_t": text, "abs_b": "", "abs_d": ""} for text in (usual, usual, usual, odd)]
    keys = ["train_1", "train_2", "val_3", "test_4"]
    Path("g.json").write_text(json.dumps({"data": dict.fromkeys(keys, GAME | {"dialog": dialog})}))
    new = load_games("g.json", None)
    stored = load_games("g.json", None, resumed={"splitting": {"rules": 2, "characters": True}})
    old = load_games("g.json", None, resumed={})
    last_messages = [script(data.held_out["test"][0])[-1] for data in (new, old, stored)]
    assert last_messages[:2] == [expected, released] and ("太" not in odd or "太 阳" in last_messages[2])
    assert new.fingerprint == old.fingerprint


def test_halves_go_by_key_however_the_file_is_saved():
    keys = ["train_3", "val_8", "train_1", "test_9", "train_10", "train_2", "train_0"]
    text = json.dumps({"data": dict.fromkeys(keys, GAME)}, indent=1)
    Path("plain.json").write_text(text)
    Path("folder").mkdir()
    Path("folder/CoDraw_1_0.json.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-16")))
    plain, packed = load_games("plain.json", None), load_games("folder", None)
    assert [[game["id"][6:] for game in half] for half in plain.halves.values()] == [["0", "1"], ["10", "2", "3"]]
    assert plain.fingerprint == packed.fingerprint
    Path("plain.json").write_text(text.replace("467", "466"))
    assert load_games("plain.json", None).fingerprint != packed.fingerprint
