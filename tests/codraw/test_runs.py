"""codraw_teller_rl.py from end to end."""

import importlib.util
import json
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from PIL import Image

import codraw_teller_rl as script
from common import load
from common.codraw.scenes import VARIANTS, parse_scene, picture_name, scene_similarity
from common.data.batches import Step
from common.errors import InputError

from codraw import test_networks
from helpers import assert_same_run, before_update, metrics, read_jsonl, same, terminate, train, weights
from small_runs import as_codraw

TOY = {key: as_codraw(game) for key, game in test_networks.TOY.items()}
KEYS = [key for key in TOY if int(key[-5:]) % 1200 < 16 or 1300 <= int(key[-5:]) < 1304]  # 16 train, 16 val, 4 test
GAMES = {key: TOY[key] for key in KEYS}
SKIPPED = {"drawer_epochs": None, "xe_epochs": None}
MARKUP = '</svg><script>alert("&amp;")</script>'
FLAGS = {  # for a run of under a second, with 2 updates in an epoch. At this rate, even so little makes a Drawer draw
    "data": "games.json", "run_dir": "run", "cuda": False, "eval_limit": 4, "min_count": 1, "max_length": 12,
    "width": 16, "embed_width": 8, "tag_width": 4, "drawer_width": 8, "batch_size": 4, "drawer_batch_size": 12,
    "drawer_epochs": 2, "xe_epochs": 2, "rl_epochs": 2, "drawer_lr": 0.3, "xe_lr": 0.05,
}  # fmt: skip


def write_games(games, path="games.json"):
    Path(path).write_text(json.dumps({"data": games}))


@pytest.fixture
def flags():
    write_games(GAMES)
    return dict(FLAGS)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The folder of one finished run with FLAGS. Tests only read it."""
    folder = tmp_path_factory.mktemp("codraw")
    write_games(GAMES, folder / "games.json")
    train(script, FLAGS, data=str(folder / "games.json"), run_dir=str(folder / "run"))
    return folder / "run"


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """The folder of a run on the toy task that is long enough to learn it."""
    folder = tmp_path_factory.mktemp("codraw") / "run"
    sizes = {"width": 48, "embed_width": 24, "tag_width": 12, "drawer_width": 24, "max_length": 40, "eval_every": 999}
    rates = {"drawer_lr": 0.02, "drawer_batch_size": 32, "xe_lr": 0.02, "lr": 3e-3, "dropout": 0, "drawer_dropout": 0.1}
    train(script, sizes | rates, run_dir=str(folder), cuda=False, drawer_epochs=6, xe_epochs=8, rl_epochs=1.5)
    return folder


def results_of(folder):
    return json.loads(Path(folder, "results.json").read_text())


def texts_in(folder):
    return [row["text"] for row in read_jsonl(Path(folder, "predictions.jsonl"))]


def scenes_in(folder):
    return [TOY[row["id"]]["abs_t"] for row in read_jsonl(Path(folder, "predictions.jsonl"))]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_rl_raises_the_toy_crosstalk_by_naming_details(learned):
    results = results_of(learned)
    before, after = (results[stage]["test"] for stage in ("before_rl", "after_rl"))
    assert results["metric"] == "similarity"
    assert after["similarity"] > max(before["similarity"] + 0.3, after["human"])
    assert results["final"] == results["after_rl"]  # RL validated once, at its end

    rows = read_jsonl(learned / "predictions.jsonl")
    messages = [message.split() for row in rows for message in row["messages"]]
    assert after["messages"] == len(messages) / 100
    assert after["vocabulary"] == len({word for message in messages for word in message})
    assert after["length"] == pytest.approx(sum(map(len, messages)) / len(messages))
    scenes = ([parse_scene(text) for text in (row["canvas"], TOY[row["id"]]["abs_t"])] for row in rows)
    rounded = [scene_similarity(*map(torch.tensor, pair)).item() for pair in scenes]  # which can make ties
    assert sum(rounded) / 100 == pytest.approx(after["similarity"], abs=0.05)


def test_when_rl_does_harm_the_best_is_the_start_and_final_shows_the_harm(learned):
    flags = {"init": str(learned / "best.pt"), "run_dir": "run", "cuda": False, "max_length": 40, "eval_limit": 8}
    results = script.main(script.Args(**flags, lr=0.5, rl_steps=3, output_scale=3))
    assert results["rl_updates"] == 3 and results["after_rl"] == results["before_rl"]
    assert results["final"]["test"]["similarity"] < results["before_rl"]["test"]["similarity"] - 1
    assert [weights(f"run/{name}.pt")["output_scale"] for name in ("best", "last")] == [1.5, 3]

    # The KL term's reference is still the first run's supervised Teller, and the skipped phases are on record.
    assert same(weights("run/best.pt", "supervised"), weights(learned / "xe.pt"))
    settings = torch.load("run/best.pt")["model"]["settings"]
    assert (settings["xe_epochs"], settings["width"]) == (0, 48)
    assert [results["seconds"][name] for name in ("drawer_a", "drawer_b", "xe")] == [0, 0, 0]


def test_the_temperature_reaches_the_sampled_scores_and_not_the_greedy_ones(learned):
    flags = {"init": str(learned / "best.pt"), "cuda": False, "max_length": 40, "eval_limit": 4, "rl_steps": 0}
    cold, hot = (train(script, flags, run_dir=f"at_{t}", temperature=t) for t in (1e-4, 5))
    assert cold["final"] == cold["before_rl"]
    cold, hot = cold["final"]["test"], hot["final"]["test"]
    assert cold["sampled_similarity"] == pytest.approx(cold["similarity"])
    assert hot["similarity"] == cold["similarity"] > hot["sampled_similarity"] + 1


def test_the_flags_of_the_networks_reach_them(flags, monkeypatch):
    seen = {}
    before_update(monkeypatch, "drawer_a", 1, seen.update)
    before_update(monkeypatch, "xe", 1, seen.update)
    changes = {"columns": 9, "rows": 8, "checklist": False, "dropout": 0.5, "message_length": 3, "min_count": 6}
    train(script, flags | changes, drawer_attention=False, drawer_dropout=0.1, rl_epochs=0)
    teller, drawer = seen["generator"], seen["drawer_a"]
    assert [table.weight.shape for table in teller.tags[4:]] == [(9, 4), (8, 4)]
    assert teller.checklist is None and drawer.per_word is None
    assert (teller.drop_word.p, teller.drop_state.p, drawer.dropout.p) == (0.5, 0.3, 0.1)
    assert (teller.words.embedding_dim, teller.from_hidden.in_features) == (8, 16)
    assert drawer.encoder.words.embedding_dim == 8

    said = [word for key in KEYS[:8] for turn in TOY[key]["dialog"] for word in turn["msg_t"].split()]
    assert set(torch.load("run/best.pt")["model"]["words"]["teller"]) == {
        word for word in said if said.count(word) >= 6
    } | {"\n"}
    assert teller.message_length == 3


@pytest.mark.parametrize("anneal_lr", [True, False])
def test_each_phase_has_its_rate_batches_and_dropout(anneal_lr, flags, monkeypatch):
    seen = []  # for each update: its learning rate, and for each network that ran its batch's size and its mode
    ran = set()
    optimizer_step = script.optimizer_step

    def watch(owner, name, size_of):
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda self, x, *rest: ran.add((size_of(x), self.training)) or method(self, x, *rest)
        )

    def watched_step(logger, network, optimizer, *rest):
        seen.append((optimizer.param_groups[0]["lr"], sorted(ran)))
        optimizer_step(logger, network, optimizer, *rest)

    set_lr = script.set_lr
    watch(script.Teller, "encode", len)
    watch(script.Drawer, "read", len)
    monkeypatch.setattr(script, "set_lr", lambda *arguments: ran.clear() or set_lr(*arguments))
    monkeypatch.setattr(script, "optimizer_step", watched_step)
    train(script, flags, anneal_lr=anneal_lr, lr=0.01, batch_size=2, xe_epochs=1, rl_steps=4, eval_every=9)

    shares = [1, 0.75, 0.5, 0.25] if anneal_lr else [1, 1, 1, 1]
    rates, passes = zip(*seen, strict=True)
    assert rates == pytest.approx([peak * share for peak in (0.3, 0.3, 0.05, 0.01) for share in shares])
    assert all(6 < size <= 12 and training for [(size, training)] in passes[:8])
    assert passes[8:12] == ([(2, True)],) * 4
    assert all((2, False) in each and not any(training for _, training in each) for each in passes[12:])


def test_the_rate_warms_up_for_a_twentieth_of_a_phase():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    rates = []
    for number in (0, 1, 5):
        script.set_lr(script.Args(), optimizer, 2.0, Step(number, 100, 10, 10, (1, "xe"), False))
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.4, 0.8, 1.9])


def test_the_seed_changes_every_network(flags, whole):
    train(script, flags, seed=2, rl_epochs=0)
    for name in ("generator", "drawer_a", "drawer_b"):
        assert not same(weights("run/xe.pt", name), weights(whole / "xe.pt", name))


@pytest.mark.parametrize(("half", "other"), ["ab", "ba"])
def test_no_agent_learns_from_the_other_half_or_from_test_games(half, other, flags):
    flags |= {"half": half, "eval_limit": 1, "max_length": 6, "xe_epochs": 0.5, "drawer_epochs": 0.5, "rl_epochs": 0}
    train(script, flags)
    changed = KEYS[-4:] + (KEYS[:8] if other == "a" else KEYS[8:16])
    reverse = {key: TOY[key] | {"dialog": TOY[key]["dialog"][::-1], "abs_t": TOY[KEYS[20]]["abs_t"]} for key in changed}
    write_games(GAMES | reverse)
    train(script, flags, run_dir="other")
    assert same(weights("run/last.pt"), weights("other/last.pt"))
    own, foreign = ([weights(f"{run}/best.pt", f"drawer_{name}") for run in ("run", "other")] for name in (half, other))
    assert same(*own) and not same(*foreign)


@pytest.mark.parametrize("half", "ab")
def test_rl_plays_with_the_own_drawer_and_the_other_judges(half, flags, monkeypatch):
    seen = []
    rl_update = script.rl_update
    monkeypatch.setattr(script, "rl_update", lambda *arguments: seen.append(arguments) or rl_update(*arguments))
    train(script, flags, half=half)
    *_, partner, _, batch = seen[0]
    own_scenes = [parse_scene(TOY[key]["abs_t"]).tolist() for key in (KEYS[:8] if half == "a" else KEYS[8:16])]
    assert all(scene in own_scenes for scene in batch.inputs.tolist())
    assert same(partner.state_dict(), weights("run/best.pt", f"drawer_{half}"))
    predictions = read_jsonl(Path("run/predictions.jsonl"))
    for row in predictions:
        target = torch.tensor(parse_scene(TOY[row["id"]]["abs_t"]))
        own = scene_similarity(partner.play([row["messages"]])[0, -1], target).item()
        assert own == pytest.approx(row["similarity_own"], abs=1e-4)
    assert any(abs(row["similarity"] - row["similarity_own"]) > 1e-4 for row in predictions)

    # The judge's score picks the checkpoints, and --predict takes the roles from the checkpoint.
    validations = [row for row in metrics("run") if "valid/similarity" in row]
    for name, phases in {"xe": ["xe"], "best": ["xe", "rl"]}.items():
        best = max(row["valid/similarity"] for row in validations if row["phase"] in phases)
        assert torch.load(f"run/{name}.pt")["progress"]["valid"]["similarity"] == best
    write_games({key: TOY[key] for key in KEYS[-4:]})
    script.main(script.Args(init="run/best.pt", predict="games.json", run_dir="new", cuda=False))
    assert read_jsonl(Path("new/predictions.jsonl")) == read_jsonl(Path("run/predictions.jsonl"))


@pytest.mark.parametrize(
    ("where", "number", "how"),
    [
        ("drawer_a", 3, "nan"), ("drawer_b", 1, "crash"), ("xe", 1, "crash"), ("xe", 4, "nan"), ("rl", 1, "signal"),
        ("rl", 3, "nan"),
    ],
)  # fmt: skip
def test_a_kill_or_a_nan_in_any_phase_loses_nothing(where, number, how, flags, whole, monkeypatch):
    """Each Drawer has 4 updates."""

    def stop(stateful):
        if how == "crash":
            sys.exit(9)
        elif how == "signal":
            terminate(stateful)
        else:
            for weight in stateful.get(where, stateful.get("generator")).parameters():
                weight.data.fill_(torch.nan)

    before_update(monkeypatch, where, number, stop)
    with pytest.raises(FloatingPointError if how == "nan" else SystemExit):
        train(script, flags)
    resumed = train(script, flags)
    assert_same_run("run", whole)
    assert resumed | {"seconds": 0} == results_of(whole) | {"seconds": 0}


def test_a_run_in_parts_equals_a_run_in_one(flags, whole, monkeypatch):
    monkeypatch.setattr(script.Rounds, "enough_epochs", lambda *_, **__: 1)  # the default is 300 updates
    first = train(script, flags | SKIPPED, init=str(whole / "drawer_a.pt"), run_dir="first", rl_epochs=0, xe_epochs=0)
    assert first["seconds"]["drawer_a"] == 0 < first["seconds"]["drawer_b"]  # only what it lacks is trained
    train(script, flags, init=str(whole / "drawer_b.pt"), run_dir="second", drawer_epochs=None, rl_epochs=0)
    third = train(script, flags | SKIPPED, init="second/xe.pt")
    assert third["after_rl"] == results_of(whole)["after_rl"] and third["final"] == results_of(whole)["final"]
    assert same(weights("run/last.pt"), weights(whole / "last.pt"))


def test_more_supervised_training_first_undoes_the_sharpening(learned):
    flags = {"init": str(learned / "best.pt"), "run_dir": "run", "cuda": False, "max_length": 40, "eval_limit": 2}
    train(script, flags, xe_epochs=0.01, rl_steps=1)
    assert [weights(path)["output_scale"] for path in (flags["init"], "run/xe.pt", "run/last.pt")] == [1.5, 1, 1.5]


def test_a_new_teller_for_the_drawers_of_a_checkpoint(flags, whole):
    drawers = str(whole / "drawer_b.pt")
    train(script, flags, init=drawers, drawer_epochs=None, width=10, half="b", rl_epochs=0)
    assert all(same(weights("run/best.pt", name), weights(drawers, name)) for name in ("drawer_a", "drawer_b"))
    assert weights("run/best.pt")["from_hidden.weight"].shape == (40, 10)
    with pytest.raises(InputError, match="holds no generator"):
        script.main(script.Args(init=drawers, predict="games.json"))


def test_the_nearest_drawer_changes_no_checkpoint(flags, whole):
    plain = results_of(whole)
    judged = train(script, flags, nearest_drawer=True)
    assert judged["best_step"] == plain["best_step"]
    assert plain["after_rl"]["test"].items() < judged["after_rl"]["test"].items()
    each = [row["similarity_nearest"] for row in read_jsonl(Path("run/predictions.jsonl"))]
    assert judged["after_rl"]["test"]["similarity_nearest"] == pytest.approx(sum(each) / len(each))
    assert judged["after_rl"]["test"]["drawer_nearest"] > 0


@pytest.mark.parametrize("rl_epochs", [0, 2])
def test_nothing_is_scored_twice_on_the_same_weights(rl_epochs, flags, monkeypatch):
    calls = []

    def watch(name, games_at):
        function = getattr(script, name)

        def watched(*arguments):
            network = arguments[0]
            total = sum(weight.double().sum().item() for weight in network.parameters())
            calls.append((name, total, arguments[games_at].examples[0]["id"]))
            return function(*arguments)

        monkeypatch.setattr(script, name, watched)

    watch("evaluate_teller", 4)
    watch("evaluate_drawer", 1)
    train(script, flags, rl_epochs=rl_epochs)
    assert len(set(calls)) == len(calls)

    # Each network has two validations in each phase, and none before it is trained.
    validations = [name for name, _, first_game in calls if first_game.startswith("val")]
    assert validations == ["evaluate_drawer"] * 4 + ["evaluate_teller"] * (2 + rl_epochs)


def test_predict_does_not_score_with_drawers_that_the_checkpoint_lacks(whole, capsys):
    Path("new.txt").write_text("\n".join(scenes_in(whole)))
    script.main(script.Args(init=whole / "last.pt", predict="new.txt", run_dir="new", cuda=False))
    assert texts_in("new") == load(whole / "last.pt", "cpu").generate(scenes_in(whole))
    assert read_jsonl(Path("new/predictions.jsonl"))[0].keys() == {"id", "text", "messages"}
    assert "holds no Drawers" in capsys.readouterr().out and not Path("new/games.html").exists()


def test_markup_stays_text_on_the_page_and_in_wandb(flags):
    scene = TOY[KEYS[0]]["abs_t"]
    game = {"abs_t": scene, "dialog": [{"msg_t": MARKUP, "abs_b": "", "abs_d": scene}]}
    write_games({key + MARKUP: game for key in KEYS})
    train(script, flags, xe_epochs=5, rl_epochs=0, track=True, drawer_epochs=6)
    page = Page("run/games.html")
    spoken = sum(text.count(MARKUP) for text in texts_in("run"))
    assert page.text.count(MARKUP) == 4 + 2 * spoken > 4  # 4 names, and 2 stages
    assert "script" not in dict(page.tags)
    (sent,) = Path("wandb").glob("offline-*/files/media/html/*.html")
    assert sent.read_text() == Path("run/games.html").read_text()


def test_predict_with_clip_art_fields_and_a_limit(learned):
    scenes = scenes_in(learned)[:5]
    Path("new.jsonl").write_text("".join(json.dumps({"picture": scene}) + "\n" for scene in scenes))
    Path("art").mkdir()
    for variant in VARIANTS:
        Image.new("RGB", (30, 20)).save(Path("art", picture_name(*variant)))
    flags = {"predict": "new.jsonl", "fields": ("abs_t=picture",), "clip_art": "art", "max_messages": 1, "cuda": False}
    script.main(script.Args(init=learned / "best.pt", run_dir="new", **flags))
    assert texts_in("new") == [text.partition("\n")[0] for text in texts_in(learned)[:5]]

    tags = Page("new/games.html").tags
    images = {f"#{a['id']}": a for tag, a in tags if tag == "image"}
    assert images.keys() == {a["href"] for tag, a in tags if tag == "use"} != set()
    assert all(a["href"].startswith("data:") and (a["x"], a["height"]) == ("-15.0", "20") for a in images.values())


def test_load_describes_strings_and_records_as_the_run_did(learned):
    scenes, texts = scenes_in(learned), texts_in(learned)
    model = load(learned / "best.pt", "cpu")
    random_state = torch.get_rng_state()
    assert model.generate(scenes + [{"abs_t": scene} for scene in scenes]) == 2 * texts  # more than one batch
    assert len(set(texts)) > 50 and model.generate([]) == [] and torch.equal(torch.get_rng_state(), random_state)

    short = load(learned / "best.pt", "cpu", max_length=2, fields=("abs_t=game.scene",))
    assert short.generate([{"game": {"scene": scenes[0]}}]) == [" ".join(texts[0].split()[:2])]

    for inputs, message in [(scenes[0], "takes a list"), (["", "a dog"], r"inputs\[1\]"), ([{"x": 1}], '"abs_t"')]:
        with pytest.raises(InputError, match=message):
            model.generate(inputs)
    for options, message in [({"beam_size": 2}, "no option beam_size"), ({"max_length": 0}, "above 0")]:
        with pytest.raises(InputError, match=message):
            load(learned / "best.pt", **options)


def test_load_takes_the_limits_of_the_run_or_else_the_defaults(whole):
    saved = torch.load(whole / "best.pt")
    saved["states"]["generator"]["output.bias"][5] = 1000  # it says one word for ever
    torch.save(saved, "stored.pt")
    del saved["model"]["settings"], saved["model"]["decoding"]
    torch.save(saved, "bare.pt")
    (stored,), (bare,) = (load(name, "cpu").generate(scenes_in(whole)[:1]) for name in ("stored.pt", "bare.pt"))
    assert len(stored.split()) == 12
    assert [len(message.split()) for message in bare.split("\n")] == [50] * 4


def edited_copy(edits, monkeypatch):
    source = Path(script.__file__).read_text()
    for old, new in edits.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    spec = importlib.util.spec_from_file_location("mine", "mine.py")
    mine = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "mine", mine)
    spec.loader.exec_module(mine)
    return mine


THIRD_PHASE = """    polish = Phase("polish", len(data.with_messages), args.batch_size, updates=2)
    optimizer = optim.Adam(teller.parameters(), lr=0.1)
    for step in run.steps(polish, generator=teller, optimizer=optimizer):
        xe_update(args, run.logger, teller, optimizer, data.with_messages.batch(step.index()))
        if step.validation_due:
            validate(polish)
    best_step = run.load("""


def test_a_copy_picks_by_its_own_score_and_resumes_a_phase_that_it_adds(flags, monkeypatch):
    edits = {
        'metric = "similarity"': 'metric = "age"',
        "evaluate_teller(teller, supervised, partner, judge, games, temperature, args.seed)": (
            'Evaluation({"age": run.state.global_step})'
        ),
        "    best_step = run.load(": THIRD_PHASE,
    }
    mine = edited_copy(edits, monkeypatch)
    before_update(monkeypatch, "polish", 2, lambda *_: sys.exit(9))
    with pytest.raises(SystemExit):
        train(mine, flags)
    results = train(mine, flags)
    assert (results["metric"], results["rl_updates"], results["best_step"]) == ("age", 4, 8 + 4 + 4 + 2)
    assert same(weights("run/best.pt"), weights("run/last.pt"))


OWN_TELLER = """
class Mirrored(Teller):
    def __init__(self, *arguments, gain, **sizes):
        super().__init__(*arguments, **sizes)
        self.gain = nn.Parameter(torch.tensor(gain))

    def encode(self, scenes, max_pieces=None):
        memory = super().encode(scenes, max_pieces)
        return memory | {"after": -self.gain * memory["after"]}


def choose_model("""


def test_a_teller_defined_in_a_copy_trains_resumes_predicts_and_loads(flags, monkeypatch):
    edits = {
        "def choose_model(": OWN_TELLER,
        "return Teller, sizes | {": 'return Mirrored, sizes | {"gain": args.gain, ',
        "    rows: Positive": "    gain: float = 1.0\n    rows: Positive",
    }
    mine = edited_copy(edits, monkeypatch)
    before_update(monkeypatch, "rl", 3, lambda *_: sys.exit(9))
    with pytest.raises(SystemExit):
        train(mine, flags, gain=2.0)
    assert mine.main(mine.Args(run_dir="run"))["rl_updates"] == 4
    assert 0 < abs(weights("run/last.pt")["gain"] - 2) < 0.5

    Path("new.txt").write_text("\n".join(scenes_in("run")))
    mine.main(mine.Args(init="run/best.pt", predict="new.txt", run_dir="new", cuda=False))
    model = load("run/best.pt", "cpu", generator_class=mine.Mirrored)
    assert texts_in("new") == model.generate(scenes_in("run")) == texts_in("run")
    train(mine, flags | SKIPPED, init="run/best.pt", run_dir="more", rl_epochs=0)
    assert texts_in("more") == texts_in("run")
    with pytest.raises(InputError, match="generator_class=Mirrored"):
        load("run/best.pt")
    with pytest.raises(InputError, match="is a Mirrored"):
        script.main(script.Args(init="run/best.pt", predict="new.txt"))


def test_games_under_other_names_train_alike(flags, whole):
    rows = [
        {"key": key, "part": key.partition("_")[0], "scene": game["abs_t"], "chat": game["dialog"]}
        for key, game in GAMES.items()
    ]
    Path("games.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(script, flags, data="games.jsonl", fields=("id=key", "split=part", "abs_t=scene", "dialog=chat"))
    assert_same_run("run", whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": 1}, "--samples 1"),
        ({"samples": 1, "baseline": "group"}, "--samples 1"),
        ({"samples": 1, "baseline": "constant", "piece_weight": 1}, "--piece-weight"),
        ({"gamma": 1.5}, "--gamma"),
        ({"message_length": 1}, "--message-length"),
        ({"clip_art": "."}, "--clip-art"),
        ({"drawer_epochs": 0}, "--drawer-epochs 0"),
        ({"min_count": 999}, "--min-count"),
    ],
)
def test_a_mistake_ends_with_status_2(changes, message, flags, refusal):
    assert message in refusal(script, flags | changes) and not Path("run").exists()
