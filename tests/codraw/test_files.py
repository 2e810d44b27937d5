"""Files of games and of scenes."""

import json
from pathlib import Path

import pytest

from common.codraw.files import GameReader
from common.codraw.scenes import placed_pieces
from common.errors import InputError

SUN = "s_3s.png,1,3,0,467,24,2,1"
BOY = "hb0_10s.png,0,10,2,100,250,1,0"
GAME = {"abs_t": f"1,{SUN}", "dialog": [{"msg_t": "a sun", "abs_b": "", "abs_d": f"1,{SUN}"}]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"abs_t": f"2,{BOY}"}, "announces 2"),
        ({"abs_t": f"2,{BOY},{BOY}"}, "boy twice"),
        ({"abs_t": "1,x,0,9,0,1,1,0,0"}, "no piece has type 0, object 9"),
        ({"abs_t": "1,x,0,1,0,1,1,3,0"}, "depth 3"),
        ({"abs_t": "1,x,0,1,0,nan,1,0,0"}, "off the canvas"),
        ({"abs_t": None}, '"abs_t"'),
        ({"dialog": [{"msg_t": 3}]}, 'round 1: it needs "msg_t"'),
    ],
)
def test_a_bad_game_is_named(change, message):
    Path("g.json").write_text(json.dumps({"data": {"train_7": GAME | change}}))
    with pytest.raises(InputError, match=f"g.json, game train_7.*{message}"):
        GameReader().read_splits("g.json")


@pytest.mark.parametrize(
    "text",
    [
        f"\n1,{SUN}\r\n",
        json.dumps({"id": 2, "abs_t": f"1,{SUN}", "data": "kept by the user"}),
        json.dumps({"data": {"2": {"abs_t": f"1,{SUN}"}}}),
        json.dumps({"count": 1, "data": {"2": {"abs_t": f"1,{SUN}"}}}, indent=1),
    ],
)
def test_scenes_to_describe(text):
    Path("scenes").write_text(text)
    (scene,) = GameReader(need_output=False).read_examples("scenes")
    assert str(scene["id"]) == "2" and placed_pieces(scene["target"]) == [[3, 467, 24, 2, 1, 0]]
