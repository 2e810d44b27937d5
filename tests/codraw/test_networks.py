"""The Teller and the Drawer."""

import copy
import itertools

import pytest
import torch

from common.codraw.data import stack
from common.codraw.drawer import Drawer
from common.codraw.scenes import BOY, DEPTH, FLIP, GIRL, PRESENT, SUBTYPE, X, Y
from common.codraw.teller import Teller
from common.codraw.tokenizer import BREAK
from common.codraw.toy import toy_games
from common.decoding import beam_search, sample
from common.padding import END, PAD, START
from common.scoring import teacher_force

from helpers import gradient

A = BREAK + 1
B = BREAK + 2
TOY = {game["id"]: game for games in toy_games().values() for game in games}
GAMES = list(TOY.values())[:4]
SCENES = stack(game["target"] for game in GAMES)


def tiny_teller(words=("\n", "a", "b"), message_length=3, columns=3, rows=2, checklist=True):
    teller = Teller(list(words), 0, message_length, 8, 6, tag_width=4, columns=columns, rows=rows, checklist=checklist)
    if checklist:
        teller.checklist.ticks.data.uniform_(0, 0.25)
    return teller.eval()


def every_monologue(length):
    """[1, all of them, length], also those that the Teller may not say."""
    ended = [[*row, END] for n in range(length) for row in itertools.product((BREAK, A, B), repeat=n)]
    cut_off = [list(row) for row in itertools.product((BREAK, A, B), repeat=length)]
    return torch.tensor([row + [PAD] * (length - len(row)) for row in ended + cut_off])[None]


def test_sampling_and_scoring_share_one_masked_distribution():
    teller = tiny_teller(message_length=2)
    tokens = every_monologue(4)
    memory = teller.encode(SCENES[:1])
    chances = teacher_force(teller, memory, tokens).log_prob().sum(2).exp()[0]
    assert chances.sum().item() == pytest.approx(1, abs=1e-5)

    ended = {tuple(row[row != PAD].tolist()) for row in tokens[0, chances > 0] if END in row}
    assert {(BREAK, END), (A, B, END), (A, BREAK, END)} <= ended
    assert not {(END,), (A, END), (A, B, A, END)} & ended

    drawn = sample(teller, memory, 20000, 4)[0]
    assert torch.allclose((drawn[:, None] == tokens).all(2).float().mean(0), chances, atol=0.008)


def test_the_checklist_follows_its_recurrence_in_one_pass_and_step_by_step():
    checklist = tiny_teller().checklist
    inputs = torch.tensor([[START, A, B, START, B, B, START, A]])
    pieces = torch.tensor([[3, 57]])
    state = {name: torch.zeros(1, 1, 2) for name in ("said", "told", "recent")}
    whole = checklist(inputs, pieces, state)

    table = torch.nn.functional.softplus(30 * checklist.ticks.view(-1, 58)[:, pieces[0]] - 6)
    said = told = recent = torch.zeros(2)
    for t, token in enumerate(inputs[0]):
        said = said + table[token]
        told = said if token == START else told
        recent = 0.85 * recent + table[token]
        state = checklist(inputs[:, t : t + 1], pieces, state)
        for name, expected in {"said": said, "told": told, "recent": recent}.items():
            assert torch.allclose(whole[name][0, t], expected) and torch.allclose(state[name][0, 0], expected)


@pytest.mark.parametrize("checklist", [False, True])
def test_leaving_out_absent_pieces_changes_no_score_or_gradient(checklist):
    teller = tiny_teller(checklist=checklist)
    tokens = torch.tensor([[[A, BREAK, B, B, A, END]]] * 4)
    memories = [teller.encode(SCENES), teller.encode(SCENES, 3)]
    assert [memory["present"].shape[2] for memory in memories] == [58, 3]

    full, cut = (teacher_force(teller, memory, tokens).log_prob() for memory in memories)
    assert torch.allclose(full, cut, atol=1e-6)
    del teller.undrawn  # it has no part in these scores
    assert torch.allclose(gradient(teller, full.sum()), gradient(teller, cut.sum()), atol=1e-5)


def test_rescaling_happens_once_and_keeps_the_greedy_text():
    teller = tiny_teller()
    plain = copy.deepcopy(teller)
    teller.rescale(3)
    teller.rescale(3)
    assert torch.equal(teller.output.weight, 3 * plain.output.weight)
    assert torch.equal(teller.output.bias, 3 * plain.output.bias)
    assert torch.equal(*(beam_search(model, model.encode(SCENES), 1, 9) for model in (teller, plain)))


@pytest.mark.parametrize(("columns", "rows", "x", "y"), [(3, 2, 167, 200), (9, 8, 56, 350)])
def test_the_teller_sees_only_a_pieces_cell(columns, rows, x, y):
    """On the 500 x 400 canvas, the second column starts at x and the last row at y."""
    scenes = torch.zeros(4, 58, 6)
    scenes[:, 0, :3] = torch.tensor([[1, -40, y], [1, x - 1, 704], [1, x, y], [1, x - 1, y - 1]])
    keys = tiny_teller(columns=columns, rows=rows).encode(scenes)["after"]
    assert [torch.equal(keys[0], other) for other in keys[1:]] == [True, False, False]


def test_the_papers_drawer_has_its_size():
    drawer = Drawer(list(map(str, range(2898))), 256, attention=False, dropout=0.4)
    assert round(sum(p.numel() for p in drawer.parameters()) / 1e6, 2) == 3.35


def test_a_drawer_draws_what_its_outputs_say():
    drawer = Drawer(["a"], 4, attention=False, dropout=0).eval()
    drawer.head[2].weight.data.zero_()
    outputs = drawer.head[2].bias.data.view(58, -1)  # add, 35 subtypes, 3 depths, 2 flips, x and y
    outputs[:, 1:] = 0
    outputs[[3, GIRL], 0] = 1
    outputs[:, [1 + 17, 36 + 2, 39 + 1]] = 1
    outputs[:, 41:] = 5 * torch.tensor([0.1, 0.25]).logit()

    canvas = drawer.play([["a"]])[0, 1]
    assert canvas.any(1).nonzero().flatten().tolist() == [3, GIRL]
    assert canvas[GIRL, [PRESENT, X, Y, DEPTH, FLIP, SUBTYPE]].tolist() == pytest.approx([1, 100, 200, 2, 1, 17])
    assert canvas[3].tolist() == pytest.approx([1, 100, 200, 2, 1, 0])  # only a child has a subtype


@pytest.mark.parametrize("attention", [False, True])
def test_a_drawer_only_adds_and_plays_a_batch_as_it_plays_alone(attention):
    drawer = Drawer(["a", "b"], 4, attention, dropout=0).eval()
    drawer.head[2].bias.data.normal_(-1)
    dialogues = [["a zzz b", "b", "a a"], ["zzz", "", "b"], [], ["a b"]]
    together = drawer.play(dialogues)
    for canvases, messages in zip(together, dialogues, strict=True):
        assert torch.allclose(canvases[-1], drawer.draw([messages])[0], atol=1e-3)
        if messages:
            alone = drawer.play([messages])[0]
            assert torch.allclose(canvases[: len(alone)], alone, atol=1e-3)
        assert torch.equal(canvases[-1], canvases[len(messages)])
        assert torch.equal(canvases[1:] * canvases[:-1, :, :1], canvases[:-1])  # what was drawn stays

    # Unknown words are deleted, and a message without any other draws nothing.
    assert torch.allclose(together[0, 1], together[3, 1])
    assert not together[1, :3].any() and together[1, 3].any()
    assert not together[:, :, :BOY, SUBTYPE].any() and not together[:, :, GIRL + 1 :, SUBTYPE].any()
