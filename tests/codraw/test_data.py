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

from common import errors
from common.checkpoint import Checkpoint
from common.codraw.data import IGNORED, before_the_peek, human_messages, load_games, stack
from common.codraw.drawer import Drawer
from common.codraw.evaluate import reference_scores
from common.codraw.scenes import format_scene, parse_scene, placed_pieces, scene_similarity
from common.codraw.tokenizer import BREAK, Decoding
from common.data.text import frequent_words
from common.migration import upgrade_description
from common.padding import END

from helpers import read_jsonl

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


def data_of(games=None, path=None, resumed=None, **limits):
    """Of a list of games, the first half is the Teller's. `resumed` is the description in a stopped run's last.pt."""
    if games:
        path = "g.json"
        keyed = {f"train_{n}": game for n, game in enumerate(games)} | {"val_8": GAME, "test_9": GAME}
        Path(path).write_text(json.dumps({"data": keyed}))
    start = resumed and Checkpoint(Path("last.pt"), resumed, {}, {}, is_resumed=True)
    options = {"fields": (), "half": "a", "min_count": 1, "eval_limit": None, "device": torch.device("cpu")}
    return load_games(path, limits=Decoding(**limits), start=start, **options)


def ids_of(games):
    return [game["id"] for game in games]


def random_scene(rng):
    scene = np.zeros((58, 6), np.int16)
    for piece in rng.sample([*range(15, 22), 0, 57], rng.randint(0, 6)):
        subtype = rng.randrange(35) * (piece in (18, 19))
        scene[piece] = 1, rng.randrange(-100, 700, 100), rng.randrange(0, 500, 50), *rng.choices((0, 1), k=2), subtype
    return scene


def by_the_formula(first, second):
    a, b = ({row[0]: row[1:] for row in placed_pieces(scene)} for scene in (first, second))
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
    a, b = stack(first), stack(second)
    expected = [by_the_formula(*pair) for pair in zip(first, second, strict=True)]
    assert scene_similarity(a, b).tolist() == pytest.approx(expected, abs=1e-5)
    assert scene_similarity(b, a).tolist() == pytest.approx(expected, abs=1e-5)
    assert scene_similarity(a[:9, None], b[None, :9]).diagonal().tolist() == pytest.approx(expected[:9], abs=1e-5)


@pytest.mark.parametrize("distance_weight", [1, 4])
def test_a_message_that_changes_nothing_gains_exactly_0(distance_weight):
    """A gain of one rounding error would spare it the penalty."""
    sizes = torch.tensor([2, 500, 400, 3, 2, 35])
    for messages in 4 * [*range(3, 15)]:
        targets = (torch.rand(13, 1, 1, 58, 6) * sizes).floor()
        targets[..., 8:, :] = 0
        canvases = (torch.rand(13, 3, 1, 58, 6) * sizes).floor()
        canvases[..., 9:, :] = 0
        scores = scene_similarity(canvases.repeat(1, 1, messages, 1, 1), targets, 8, distance_weight)
        assert not scores.diff().any()


def test_similarity_matches_the_original_code(real_data):
    rows = read_jsonl(real_data / "codraw/scene_similarity_reference.jsonl")
    scores = scene_similarity(*(stack(parse_scene(row[k]) for row in rows) for k in ("pred", "target")))
    assert sum(row["similarity"] is not None for row in rows) == 299
    assert scores.tolist() == pytest.approx([row["similarity"] or 0 for row in rows], abs=1e-5)


def test_the_real_games_have_the_known_counts_and_human_scores(real_data):
    data = data_of(path=str(real_data / "codraw"))
    assert data.fingerprint == "220a2447d425f13851da022901d1c97ab17821b0b3138a46ab4db2bea243eef7"
    scores = {name: reference_scores(data, games) for name, games in data.held_out.items()}
    assert [len(games) for games in data.held_out.values()] == [1002, 1002]
    assert [scores[name]["human"] for name in ("test", "valid")] == pytest.approx([4.173860, 4.196871], abs=1e-5)
    assert [scores["test"][name] for name in ("human_before_peek", "no_positions")] == pytest.approx(
        [3.97, 4.41], abs=0.005
    )

    words = data.description["words"]
    assert [ids_of(data.train.examples)[-1], ids_of(data.other_half)[-1]] == ["train_05016", "train_10017"]
    assert [len(words[name]) for name in ("drawer_a", "drawer_b")] == [2898, 3164]
    assert [len(data.rounds[name]) for name in ("drawer_a", "drawer_b")] == [26555, 29739]
    assert len(words["teller"]) - 1 == 2522
    told = (message for game in data.other_half for message in human_messages(before_the_peek(game)))
    assert len(frequent_words(map(str.split, told), 1)) == 2764


def test_the_toy_games_keep_the_fingerprint_that_stored_runs_have():
    assert data_of().fingerprint == "94da8393441a52f2bb556909775de35cc4dfbf25176c78d9a6e38215acbc35a9"


def test_scene_strings_with_their_oddities():
    assert placed_pieces(parse_scene(f"1,{BOY}")) == [[18, 100, 250, 1, 0, 10]]
    palette = "s_7s.png,1,7,0,-10000,-10000,0,0,a_1s.png,2,1,4,-10000,30,0,0,t_0s.png,3,0,7,5,-10000.2,0,0"
    assert placed_pieces(parse_scene(f"4,{palette},p_2s.png,4,2,1,-40.5,703.5,2,1,")) == [[10, -40, 704, 2, 1, 0]]
    assert not parse_scene("").any() and not parse_scene(f"3,{palette},").any()
    rng = random.Random(1)
    assert all((parse_scene(format_scene(s)) == s).all() for s in (random_scene(rng) for _ in range(100)))


def test_what_each_agent_learns_from_a_game():
    data = data_of([GAME, GAME])
    rounds = data.rounds["drawer_a"].batch([0, 1, 2])
    words = Drawer(["a", "sun"], 2, False, 0).word_ids(rounds.messages)
    assert words.tolist() == [[4, 0], [4, 5], [5, 0]]  # unknown words are deleted
    assert [[p[0] for p in placed_pieces(scene)] for scene in rounds.canvases] == [
        [],
        [18],
        [],
    ]  # each round's own abs_b
    assert [[p[0] for p in placed_pieces(scene)] for scene in rounds.added] == [
        [18],
        [3],
        [3],
    ]  # the boy's move is ignored
    assert data.words["teller"] == ["\n", "a", "boy", "sun"]
    batch = data.with_messages.batch([0])
    assert batch.targets.tolist() == [[[5, 6, BREAK, 5, 7, BREAK, END]]]
    assert batch.word_dropout.flatten().tolist() == pytest.approx([1 / 3, 1 / 2, 0, 1 / 3, 1 / 2, 0, 0])
    assert batch.undrawn[0][:, [18, 3]].tolist() == [[1, 1], [0, 1], [0, 0]] and (batch.undrawn != IGNORED).sum() == 6


def test_the_first_scene_is_printed_with_the_messages_that_the_teller_imitates(capsys):
    data_of([GAME | {"dialog": []}, GAME, GAME, GAME])
    scene = "  small sun, 93% across, 6% down, mirrored\n  medium angry boy, kicking, 20% across, 62% down\n"
    assert scene + "Its first reference: a boy | a sun\n" in capsys.readouterr().out


def test_cuts_are_counted(capsys):
    data = data_of([GAME, GAME | {"dialog": []}, GAME, GAME], message_length=2, max_length=3)
    assert len(data.with_messages) == 1 and data.with_messages.batch([0]).targets.tolist() == [[[5, BREAK, 5]]]
    assert "imitates 1 of its 2 games" in capsys.readouterr().out
    assert errors.warnings[-2:] == [
        "2 of the 2 train messages are cut to 2 tokens",
        "1 of the 1 train games are cut to 3 tokens",
    ]


def test_one_long_game_pads_only_the_batches_that_hold_it():
    turn = {"msg_t": "a boy", "abs_b": "", "abs_d": f"1,{BOY}"}
    long = GAME | {"dialog": [turn | {"msg_t": "a " * 900}, *[turn] * 40]}
    data = data_of([GAME, long, GAME, GAME])
    drawer = Drawer(data.words["drawer_a"], 2, False, 0)
    batches = [data.rounds["drawer_a"].batch([0, n]) for n in (1, 3)]
    assert [drawer.word_ids(batch.messages).shape for batch in batches] == [(2, 2), (2, 900)]
    short, both = data.with_messages.batch([0]), data.with_messages.batch([0, 1])
    assert (short.targets.shape, both.targets.shape, short.max_pieces) == ((1, 1, 7), (2, 1, 171), 2)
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
    new = data_of(path="g.json")
    stored = data_of(path="g.json", resumed=new.description | {"splitting": {"rules": 2, "characters": True}})
    first_release = {name: value for name, value in new.description.items() if name not in ("splitting", "splits")}
    upgrade_description(first_release)
    old = data_of(path="g.json", resumed=first_release)
    last_messages = [human_messages(data.held_out["test"].examples[0])[-1] for data in (new, old, stored)]
    assert last_messages[:2] == [expected, released] and ("太" not in odd or "太 阳" in last_messages[2])
    assert new.fingerprint == old.fingerprint


def test_halves_go_by_key_however_the_file_is_saved():
    keys = ["train_3", "val_8", "train_1", "test_9", "train_10", "train_2", "train_0"]
    text = json.dumps({"data": dict.fromkeys(keys, GAME)}, indent=1)
    Path("plain.json").write_text(text)
    Path("folder").mkdir()
    Path("folder/CoDraw_1_0.json.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-16")))
    plain, packed = data_of(path="plain.json"), data_of(path="folder")
    assert ids_of(plain.train.examples) == ["train_0", "train_1"]
    assert ids_of(plain.other_half) == ["train_10", "train_2", "train_3"]
    assert plain.fingerprint == packed.fingerprint
    Path("plain.json").write_text(text.replace("467", "466"))
    assert data_of(path="plain.json").fingerprint != packed.fingerprint
