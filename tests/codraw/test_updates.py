"""The Teller, the Drawer, and the arithmetic of codraw_teller_rl.py."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch

import codraw_teller_rl as script
from common.codraw.data import BREAK, Monologues, Rounds, drawer_words, teller_words
from common.codraw.drawer import Drawer
from common.codraw.evaluation import as_messages
from common.codraw.files import games_in
from common.codraw.similarity import scene_similarity
from common.codraw.teller import Teller
from common.codraw.toy import toy_games
from common.decoding import greedy, sample
from common.models.recurrence import lstm_cell, lstm_scan
from common.padding import END, PAD, START
from common.scoring import teacher_force

from helpers import OneDevice, frozen, gradient

CPU, A, B = torch.device("cpu"), BREAK + 1, BREAK + 2
GAMES = games_in({"data": dict(itertools.islice(toy_games()["data"].items(), 4))}, "toy")
SCENES = torch.stack([torch.tensor(game["target"]) for game in GAMES]).float()


def tiny_teller(words=("\n", "a", "b"), message_length=3, columns=3, rows=2):
    teller = Teller(list(words), 0, message_length, 8, 6, tag_width=4, columns=columns, rows=rows, checklist=True)
    teller.checklist.ticks.data.uniform_(0, 0.25)
    return teller.eval()


def exact_drawer(target, pieces):
    """It copies a piece from the target when a message is that piece's key."""

    def play(dialogues):
        canvases = torch.zeros(len(dialogues), max(map(len, dialogues)) + 1, 58, 6)
        for n, messages in enumerate(dialogues):
            for k, message in enumerate(messages):
                if message in pieces:
                    canvases[n, k + 1 :, pieces[message]] = target[pieces[message]]
        return canvases

    return SimpleNamespace(play=play)


def test_the_worked_example_of_rewards_and_returns():
    target = torch.zeros(58, 6)
    target[:7, :3] = torch.tensor([[1, 10 * n, 20 * n] for n in range(7)])
    tokens = torch.tensor([[[A, A, BREAK, B, BREAK, A, B, A, BREAK, END]]])
    _, ends, dialogues = as_messages(tiny_teller(message_length=50), tokens, 50)
    assert dialogues == [["a a", "b", "a b a"]]
    similarities = scene_similarity(exact_drawer(target, {"a a": 2, "a b a": 5}).play(dialogues), target[None, None])
    rewards = script._token_rewards(script.Args(), similarities[None], ends)
    assert rewards.flatten().tolist() == pytest.approx([0, 0, 0.7143, 0, -0.3, 0, 0, 0, 0.7143, 0], abs=5e-5)
    returns = torch.tensor([1.0993, 1.1048, 1.1104, 0.3981, 0.4001, 0.7036, 0.7072, 0.7107, 0.7143, 0])
    assert torch.allclose(script._returns(rewards, 0.995), returns, atol=5e-5)
    assert torch.allclose(
        script._advantages(script.Args(baseline="constant", gamma=0.995), rewards), returns - 0.8, atol=5e-5
    )


def test_a_harmful_message_costs_what_an_idle_one_does():
    args, ends = script.Args(utterance_penalty=0.1), torch.ones(1, 1, 3, dtype=torch.bool)
    rewards = script._token_rewards(args, torch.tensor([[[0, 2.0, 2.0, 0.5]]]), ends)
    assert rewards.flatten().tolist() == pytest.approx([1.9, -0.4, -0.4])


@pytest.mark.parametrize(
    ("tokens", "limit", "kept", "ends", "messages"),
    [
        ([A, B, A, B, BREAK, END], 9, 6, [2, 4], ["a b a", "b"]),  # a full message keeps its last word
        ([A, B, A, BREAK, END, PAD], 9, 5, [2, 3], ["a b a", ""]),
        ([A, BREAK, B, BREAK, END], 2, 4, [1, 3], ["a", "b"]),  # no END after the last allowed message
        ([A, BREAK, B, B], 9, 4, [1, 3], ["a", "b b"]),  # cut off by the token limit
    ],
)
def test_limits(tokens, limit, kept, ends, messages):
    cut, found, dialogues = as_messages(tiny_teller(), torch.tensor([[tokens]]), limit)
    assert (cut.flatten().tolist(), found.flatten().nonzero()[:, 0].tolist()) == (tokens[:kept], ends)
    assert dialogues == [messages]


def every_monologue(length):
    rows = [[*row, END] for n in range(length) for row in itertools.product((BREAK, A, B), repeat=n)]
    rows += map(list, itertools.product((BREAK, A, B), repeat=length))
    return torch.tensor([row + [PAD] * (length - len(row)) for row in rows])[None]


def test_sampling_and_scoring_share_one_masked_distribution():
    teller, tokens = tiny_teller(message_length=2), every_monologue(4)
    memory = teller.encode(SCENES[:1])
    chances = teacher_force(teller, memory, tokens).log_prob().sum(2).exp()[0]
    ended = {tuple(row[row != PAD].tolist()) for row in tokens[0, chances > 0] if END in row}
    assert {(BREAK, END), (A, B, END), (A, BREAK, END)} <= ended and not {(END,), (A, END), (A, B, A, END)} & ended
    assert chances.sum().item() == pytest.approx(1, abs=1e-5)
    drawn = sample(teller, memory, 20000, 4)[0]
    assert torch.allclose((drawn[:, None] == tokens).all(2).float().mean(0), chances, atol=0.008)


def test_the_scan_has_the_gradient_of_the_plain_loop():
    gates, weight, first = (torch.randn(*shape, requires_grad=True) for shape in ((6, 8), (8, 2), (3, 2)))
    h, c, states = first, first, []
    for step in gates.split([3, 2, 1]):
        h, c = lstm_cell(step + h[: len(step)] @ weight.T, c[: len(step)])
        states.append(h)
    losses = torch.cat(states).sin().sum(), lstm_scan(gates, weight, first, first, [3, 2, 1])[0].sin().sum()
    plain, scanned = (torch.autograd.grad(loss, (gates, weight, first)) for loss in losses)
    assert all(torch.allclose(a, b, atol=1e-6) for a, b in zip(plain, scanned, strict=True))


def test_the_leave_one_out_baseline_leaves_the_expected_gradient():
    teller, tokens = tiny_teller(), every_monologue(3)
    log_probs = teacher_force(teller, teller.encode(SCENES[:1]), tokens).log_prob()[0]  # [all, T]
    chances, real = log_probs.sum(1).exp().detach(), tokens[0] != PAD
    rewards = 1.0 * (tokens[0] == A) - 0.3 * (tokens[0] == BREAK)
    pairs = torch.cartesian_prod(*[torch.arange(len(rewards))] * 2)
    advantages = script._advantages(script.Args(samples=2, gamma=0.9), rewards[pairs])[:, 0]
    weighted = torch.zeros_like(rewards).index_add(0, pairs[:, 0], advantages * chances[pairs].prod(1)[:, None])
    plain = chances[:, None] * script._returns(rewards, 0.9)
    ours, true = (
        torch.autograd.grad((w * real * log_probs).sum(), teller.output.bias, retain_graph=True)[0]
        for w in (weighted, plain)
    )
    assert torch.allclose(ours, true, atol=1e-5) and true.norm() > 0.05


def test_the_papers_rl_loss(monkeypatch):
    teller, tokens = tiny_teller(), torch.tensor([[[A, BREAK, END, PAD]], [[B, BREAK, A, BREAK]]])
    monkeypatch.setattr(script, "sample", lambda *_: tokens)
    args = script.Args(baseline="constant", samples=1, kl_coef=0, gamma=0.5, max_grad_norm=1e9)
    scenes, piece = SCENES[[0, 0]], SCENES[0, :, 0].argmax()
    script._rl_update(args, teller, frozen(teller), scenes, exact_drawer(scenes[0], {"a": piece}), teller)
    ours, r = teller.output.weight.grad.clone(), 5 / scenes[0, :, 0].sum()
    returns = torch.tensor([[[r / 2, r, 0, 0]], [[r / 8 - 0.15, r / 4 - 0.3, r / 2, r]]])
    loss = -(teacher_force(teller, teller.encode(scenes), tokens).log_prob() * (returns - 0.8)).sum() / 7
    assert torch.allclose(ours, torch.autograd.grad(loss, teller.output.weight)[0], atol=1e-6)


def test_rescaling_happens_once_and_keeps_the_greedy_text():
    teller = tiny_teller()
    plain = copy.deepcopy(teller)
    teller.rescale(3)
    teller.rescale(3)
    assert torch.equal(teller.output.weight, 3 * plain.output.weight) and torch.equal(
        teller.output.bias, 3 * plain.output.bias
    )
    assert torch.equal(*(greedy(model, model.encode(SCENES), 9) for model in (teller, plain)))


@pytest.mark.parametrize(("columns", "rows", "x", "y"), [(3, 2, 167, 200), (9, 8, 56, 350)])
def test_the_teller_sees_only_a_pieces_cell(columns, rows, x, y):
    """On the 500 x 400 canvas, the second column starts at x and the last row at y."""
    teller, scene = tiny_teller(columns=columns, rows=rows), torch.zeros(4, 58, 6)
    scene[:, 0, :3] = torch.tensor([[1, -40, y], [1, x - 1, 704], [1, x, y], [1, x - 1, y - 1]])
    keys = teller.encode(scene)["after"]
    assert [torch.equal(keys[0], other) for other in keys[1:]] == [True, False, False]


@pytest.mark.parametrize("max_length", [200, 9])
def test_the_auxiliary_loss_is_summed_over_messages_and_target_pieces(max_length, monkeypatch):
    words, args = teller_words(GAMES, 1), script.Args(max_length=max_length)
    teller, batch = tiny_teller(words, 50), Monologues(GAMES, words, args, CPU).batch(torch.arange(4))
    monkeypatch.setattr(batch, "rarity", 0 * batch.rarity)
    log, expected = script._supervised_update(args, teller, frozen(teller), batch), 0
    for game, scene, row in zip(GAMES, SCENES, batch.tokens[:, 0], strict=True):
        memory = teller.encode(scene[None])
        state, canvases = teller.start(memory, 0), iter([0 * scene, *(r["after"] for r in game["rounds"])])
        for previous in [START, *row[row != PAD][:-1].tolist()]:
            state = teller.step(memory, state, torch.tensor([previous]), 0)[1]
            if previous in (START, BREAK):
                canvas, scores = next(canvases), teller.undrawn(state["h"]).view(58, 2).log_softmax(1)
                expected -= sum(scores[i, 1 - int(canvas[i, 0])] for i in range(58) if scene[i, 0])
    assert log["losses/aux_loss"].item() == pytest.approx(expected.item() / 4, rel=1e-5)


def test_the_papers_drawer_has_its_size():
    drawer = Drawer(list(map(str, range(2898))), 256, attention=False, dropout=0.4)
    assert round(sum(p.numel() for p in drawer.parameters()) / 1e6, 2) == 3.35


def test_the_drawers_loss():
    drawer = Drawer(drawer_words(GAMES), 4, attention=True, dropout=0)
    words, canvas, added = Rounds(GAMES, drawer.ids, CPU).batch(torch.tensor([1]))
    script._drawer_update(script.Args(position_weight=2), drawer, frozen(drawer), words, canvas, added)
    ours, out = gradient(drawer), {name: x[0] for name, x in drawer(drawer.read(words), canvas).items()}
    piece = added[0, :, 0].argmax()
    (_, x, y, depth, flip, subtype), p = added[0, piece].long(), out["add"].sigmoid()
    loss = -3 * p[piece].log() - (1 - p).log().sum() + (1 - p[piece]).log()
    loss -= sum(out[k][piece].log_softmax(0)[v] for k, v in {"depth": depth, "flip": flip, "subtype": subtype}.items())
    loss += 2 * (out["position"][piece] - torch.tensor([x / 500, y / 400])).square().sum()
    assert torch.allclose(ours, gradient(drawer, loss), atol=1e-4)


@pytest.mark.parametrize("attention", [False, True])
def test_a_drawer_only_adds_and_plays_a_batch_as_it_plays_alone(attention):
    drawer = Drawer(["a", "b"], 4, attention, dropout=0).eval()
    drawer.head[2].bias.data.normal_(-1)
    dialogues = [["a zzz b", "b", "a a"], ["zzz", "", "b"], [], ["a b"]]
    together = drawer.play(dialogues)
    for canvases, messages in zip(together, dialogues, strict=True):
        alone = drawer.play([messages])[0]
        assert (
            torch.allclose(canvases[: len(alone)], alone, atol=1e-3) and (canvases[-1] == canvases[len(messages)]).all()
        )
        assert (canvases[1:] * canvases[:-1, :, :1] == canvases[:-1]).all()
    assert not together[1, :3].any() and together[1, 3].any() and torch.allclose(together[0, 1], together[3, 1])
    assert not together[:, :, [*range(18), *range(20, 58)], 5].any()


def test_updates_read_the_device_only_to_hand_the_text_over(monkeypatch):
    """The meta device has no values, so any read of one raises. The one move to the host gives made-up tokens."""
    meta, words, args = torch.device("meta"), teller_words(GAMES, 1), script.Args(max_length=4, kl_coef=0.1, samples=2)
    teller, drawer, moves = tiny_teller(words).to(meta), Drawer(words, 4, attention=True, dropout=0.1).to(meta), []
    rounds, monologues = Rounds(GAMES, drawer.ids, meta), Monologues(GAMES, words, args, meta)
    batches = rounds.batch(torch.arange(3)), monologues.batch(torch.arange(2)), SCENES[:2].to(meta)
    told = torch.tensor([[[A, BREAK, B, BREAK], [0, 1, 0, 1]]] * 4)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: moves.append(x.shape) or told)
    with OneDevice():
        logs = [script._drawer_update(args, drawer, frozen(drawer), *batches[0])]
        logs.append(script._supervised_update(args, teller.train(), frozen(teller), batches[1]))
        logs.append(script._rl_update(args, teller.eval(), frozen(teller), batches[2], drawer.eval(), teller))
    assert all(value.is_meta for log in logs for value in log.values()) and moves == [(4, 2, 4)]
