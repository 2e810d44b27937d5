"""The arithmetic of codraw_teller_rl.py."""

import statistics
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import codraw_teller_rl as script
from common.codraw.data import Games, Rounds
from common.codraw.drawer import Drawer
from common.codraw.scenes import scene_similarity
from common.codraw.tokenizer import BREAK, Decoding, Tokenizer
from common.data.text import frequent_words
from common.log import Logger
from common.padding import END, PAD, START, UNKNOWN
from common.run_state import RunState

from codraw.test_networks import GAMES, SCENES, A, B, every_monologue, tiny_teller
from helpers import OneDevice, Recorder, gradient

WORDS = frequent_words((turn["message"].split() for game in GAMES for turn in game["rounds"]), 1)
TARGET = SCENES[0]
PIECES = TARGET[:, 0].nonzero().flatten().tolist()


def args_with(**flags):
    return script.Args(**{"message_length": 50, "max_messages": 50, "max_length": 200} | flags)


def tokenizer_of(words=("a", "b"), message_length=3, max_messages=50, max_length=200):
    return Tokenizer(["\n", *words], Decoding(message_length, max_messages, max_length))


def batch_of(games, tokenizer, device="cpu"):
    return Games(games, tokenizer, torch.device(device)).batch(list(range(len(games))))


def rl_update(args, teller, supervised, partner, games):
    """The gradient, and what is logged."""
    logger = Logger()
    optimizer = Recorder(teller)
    teller.zero_grad()
    batch = batch_of(games, tokenizer_of(message_length=teller.message_length, max_messages=args.max_messages))
    script.rl_update(args, logger, teller, supervised, partner, optimizer, batch)
    assert all(weight.grad is None for weight in teller.parameters())  # so the next update starts from none
    return optimizer.gradient, logger.take_means()


def xe_update(args, teller, batch):
    logger = Logger()
    optimizer = Recorder(teller)
    script.xe_update(args, logger, teller, optimizer, batch)
    return optimizer.gradient, logger.take_means()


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


def rl_teller(**options):
    """RL gives the auxiliary head no gradient."""
    teller = tiny_teller(**options)
    del teller.undrawn
    return teller


def step_by_step(teller, scene, row, temperature=1.0):
    """The distribution [tokens, V] before each of a monologue's tokens, from the Teller's single steps."""
    memory = teller.encode(scene[None])
    state = teller.start(memory, 0)
    distributions = []
    for t, previous in enumerate([START, *row[:-1]]):
        logits, state = teller.step(memory, state, torch.tensor([previous]), t)
        logits = logits[0].index_fill(0, torch.tensor([PAD, START, UNKNOWN]), -1e9)
        distributions.append((logits / temperature).log_softmax(0))
    return torch.stack(distributions)


def without_padding(tokens):
    return [row[row != PAD].tolist() for row in tokens.flatten(0, 1)]


def test_the_worked_example_of_rewards_and_returns():
    target = torch.zeros(58, 6)
    target[:7, :3] = torch.tensor([[1, 10 * n, 20 * n] for n in range(7)])
    tokens = torch.tensor([[[A, A, BREAK, B, BREAK, A, B, A, BREAK, END]]])
    _, ends, dialogues = tokenizer_of(message_length=50).split_messages(tokens)
    assert dialogues == [["a a", "b", "a b a"]]

    canvases = exact_drawer(target, {"a a": 2, "a b a": 5}).play(dialogues)
    rewards = script.token_rewards(args_with(), scene_similarity(canvases, target[None, None])[None], ends)
    assert rewards.flatten().tolist() == pytest.approx([0, 0, 0.7143, 0, -0.3, 0, 0, 0, 0.7143, 0], abs=5e-5)

    returns = torch.tensor([1.0993, 1.1048, 1.1104, 0.3981, 0.4001, 0.7036, 0.7072, 0.7107, 0.7143, 0])
    assert torch.allclose(script.subtract_baseline(args_with(baseline="constant"), rewards), returns - 0.8, atol=5e-5)
    args = args_with(baseline="constant", baseline_value=0.5, gamma=0)
    assert torch.allclose(script.subtract_baseline(args, rewards), rewards - 0.5)


class EmulatedTF32(TorchDispatchMode):
    """Matrix products keep 10 bits of their inputs' mantissas, as on a GPU, unless the precision is "highest"."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_product = function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm)
        if is_product and torch.get_float32_matmul_precision() != "highest":
            args = [(x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in args]
        return function(*args, **(kwargs or {}))


def test_close_rewards_stay_apart_under_tf32():
    rewards = torch.tensor([[[0, 100.0], [0, 100.03]]])
    torch.set_float32_matmul_precision("high")  # as `choose_device` sets it on a GPU
    try:
        with EmulatedTF32():
            rounded = rewards @ torch.ones(2, 2)
            advantages = script.subtract_baseline(args_with(samples=2, gamma=1), rewards)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(rounded[0, 0], rounded[0, 1])
    assert advantages.flatten().tolist() == pytest.approx([-0.03, -0.03, 0.03, 0.03], abs=1e-4)


def test_a_harmful_message_costs_what_an_idle_one_does():
    args = args_with(utterance_penalty=0.1, uninformative_penalty=0.5)
    rewards = script.token_rewards(args, torch.tensor([[[0, 2.0, 2.0, 0.5]]]), torch.ones(1, 1, 3, dtype=torch.bool))
    assert rewards.flatten().tolist() == pytest.approx([1.9, -0.6, -0.6])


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
    cut, found, dialogues = tokenizer_of(max_messages=limit).split_messages(torch.tensor([[tokens]]))
    assert cut.flatten().tolist() == tokens[:kept]
    assert found.flatten().nonzero().flatten().tolist() == ends
    assert dialogues == [messages]


@pytest.mark.parametrize("baseline", ["loo", "group"])
def test_samples_are_compared_by_outcome_within_their_scene(baseline):
    rewards = torch.randn(2, 3, 4)
    advantages = script.subtract_baseline(args_with(baseline=baseline, samples=3, gamma=0.5), rewards)
    for scene, samples in enumerate(rewards.tolist()):
        for t in range(4):
            outcomes = [sum(reward * 0.5 ** max(0, u - t) for u, reward in enumerate(row)) for row in samples]
            if baseline == "loo":
                expected = [ours - (sum(outcomes) - ours) / 2 for ours in outcomes]
            else:
                expected = [(x - statistics.mean(outcomes)) / (statistics.stdev(outcomes) + 1e-4) for x in outcomes]
            assert advantages[scene, :, t].tolist() == pytest.approx(expected, abs=1e-5)


def test_the_expected_gradient_is_exact_at_another_temperature(monkeypatch):
    """Over every pair of monologues, the update's loss times its token count has the gradient of -E[reward]."""
    args = args_with(samples=2, gamma=1, temperature=0.6, kl_coef=0, max_grad_norm=1e9)
    teller = rl_teller()
    tokens = every_monologue(3)[0]
    rows = without_padding(tokens[None])
    log_chances = [step_by_step(teller, TARGET, row, 0.6)[range(len(row)), row].sum() for row in rows]
    chances = torch.stack(log_chances).exp()
    possible = chances > 0
    tokens, chances = tokens[possible], chances[possible]

    def expected_return(row):
        drawn = 0
        for message in tokenizer_of().split_messages(row[None, None])[2][0]:
            drawn, earned = (1, 5 / len(PIECES)) if message == "a" and not drawn else (drawn, -0.3)
            yield earned

    returns = torch.tensor([sum(expected_return(row)) for row in tokens])
    true = gradient(teller, -(chances * returns).sum())

    # One batch holds all pairs. Weighting each pair's advantages by its chance makes the loss an expectation.
    pairs = torch.cartesian_prod(*[torch.arange(len(tokens))] * 2)
    weights = chances.detach()[pairs].prod(1)[:, None, None] / 2
    subtract = script.subtract_baseline
    temperatures = []
    monkeypatch.setattr(script, "subtract_baseline", lambda *arguments: subtract(*arguments) * weights)
    monkeypatch.setattr(script, "sample", lambda *arguments: temperatures.append(arguments[4]) or tokens[pairs])
    ours, log = rl_update(args, teller, teller, exact_drawer(TARGET, {"a": PIECES[0]}), GAMES[:1] * len(pairs))
    assert temperatures == [0.6]
    assert true.norm() > 0.1 and torch.allclose(ours * log["tokens"], true, atol=1e-4)


def test_the_papers_rl_loss_with_the_kl_term(monkeypatch):
    tokens = torch.tensor([[[A, BREAK, END, PAD]], [[B, BREAK, A, BREAK]]])
    monkeypatch.setattr(script, "sample", lambda *_, **__: tokens)
    args = args_with(baseline="constant", samples=1, kl_coef=0.7, gamma=0.5, temperature=1.3, max_grad_norm=1e9)
    teller, supervised = rl_teller(), rl_teller()
    ours, log = rl_update(args, teller, supervised, exact_drawer(TARGET, {"a": PIECES[0]}), GAMES[:1] * 2)
    assert all(weight.grad is None for weight in supervised.parameters())

    r = 5 / len(PIECES)
    advantages = torch.tensor([r / 2, r, 0, r / 8 - 0.15, r / 4 - 0.3, r / 2, r]) - 0.8
    rows = without_padding(tokens)
    supervised.rescale(args.output_scale)
    p, q = (torch.cat([step_by_step(model, TARGET, row, 1.3) for row in rows]) for model in (teller, supervised))
    log_prob = p[range(7), rows[0] + rows[1]]
    policy_loss = -(advantages * log_prob).mean()
    kl = (p.exp() * (p - q.detach())).sum(1).mean()
    assert torch.allclose(ours, gradient(teller, policy_loss + 0.7 * kl), atol=1e-6)

    expected = {
        "charts/similarity": r,
        "charts/episodic_return": r - 0.15,
        "charts/episodic_length": 3.5,
        "charts/messages": 1.5,
        "charts/abs_advantage": advantages.abs().mean().item(),
        "charts/grad_norm": ours.norm().item(),
        "losses/policy_loss": policy_loss.item(),
        "losses/kl_to_start": kl.item(),
        "losses/entropy": -log_prob.mean().item(),
        "tokens": 7,
    }
    assert {name: log[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_rl_samples_within_the_limits_and_clips_the_gradient():
    teller = rl_teller(message_length=50)
    teller.output.bias.data[[END, BREAK]] = torch.tensor([-20.0, -1.0])
    partner = exact_drawer(TARGET, {"a": PIECES[0]})
    played = []
    watched = SimpleNamespace(play=lambda dialogues: played.extend(dialogues) or partner.play(dialogues))
    args = args_with(samples=20, max_length=6, max_messages=2, max_grad_norm=1e-3)
    ours, log = rl_update(args, teller, teller, watched, GAMES[:1])
    assert len(played) == 20 and max(map(len, played)) == 2
    assert max(len(" ".join(messages).split()) for messages in played) == 6
    assert log["charts/grad_norm"] > 0.01 and ours.norm().item() == pytest.approx(1e-3, rel=1e-3)


def supervised_batch(max_length=200):
    """With its Teller. No word is replaced by UNKNOWN."""
    teller = tiny_teller(["\n", *WORDS], 50)
    batch = batch_of(GAMES, tokenizer_of(WORDS, 50, max_length=max_length))
    batch.word_dropout.zero_()
    return teller, batch


@pytest.mark.parametrize("phase", ["xe", "loo", "group"])
def test_micro_batches_give_the_gradient_and_the_log_of_the_whole_batch(phase, monkeypatch):
    teller, monologues = supervised_batch()
    if phase != "xe":
        teller = rl_teller()
    supervised = rl_teller()
    partner = exact_drawer(TARGET, {"a": PIECES[0], "b": PIECES[1]})
    scored_at_once = []
    force = script.teacher_force

    def watched(model, memory, tokens, *rest, **options):
        if model is teller:
            scored_at_once.append(len(tokens))
        return force(model, memory, tokens, *rest, **options)

    monkeypatch.setattr(script, "teacher_force", watched)

    def update(size):
        torch.manual_seed(1)
        args = args_with(micro_batch_size=size, samples=3, max_length=9, kl_coef=0.5, max_grad_norm=1e9)
        if phase == "xe":
            return xe_update(args, teller, monologues)
        args.baseline = phase
        return rl_update(args, teller, supervised, partner, GAMES)

    (whole, whole_log), (accumulated, accumulated_log) = update(None), update(3)
    assert scored_at_once == [4, 3, 1]
    assert torch.allclose(accumulated, whole, rtol=1e-4, atol=1e-5) and whole.norm() > 0.05
    assert accumulated_log == pytest.approx(whole_log, rel=1e-4)


@pytest.mark.parametrize("max_length", [200, 9])
def test_the_supervised_loss_is_summed_over_a_game_and_averaged_over_games(max_length):
    teller, batch = supervised_batch(max_length)
    args = args_with(label_smoothing=0.2, aux_weight=0.7)
    ours, log = xe_update(args, teller, batch)

    logits = []  # as the output layer gives them: in this phase no token is forbidden
    teller.output.register_forward_hook(lambda _, __, output: logits.append(output.clone()))
    aux_loss = 0
    rows = without_padding(batch.targets)
    for game, scene, row in zip(GAMES, SCENES, rows, strict=True):
        memory = teller.encode(scene[None])
        state = teller.start(memory, 0)
        canvases = iter([0 * scene, *(turn["after"] for turn in game["rounds"])])
        for t, previous in enumerate([START, *row[:-1]]):
            _, state = teller.step(memory, state, torch.tensor([previous]), t)
            if previous in (START, BREAK):
                canvas = next(canvases)
                scores = teller.undrawn(state["h"]).view(58, 2).log_softmax(1)
                aux_loss -= sum(scores[i, 1 - int(canvas[i, 0])] for i in range(58) if scene[i, 0])

    logits, targets = torch.cat(logits), torch.tensor([token for row in rows for token in row])
    word_loss = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.2, reduction="sum")
    assert log["losses/xe_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, targets).item())
    assert log["losses/aux_loss"] == pytest.approx(aux_loss.item() / 4, rel=1e-5)
    assert torch.allclose(ours, gradient(teller, (word_loss + 0.7 * aux_loss) / 4), atol=1e-4)


def test_rare_words_are_read_as_unknown_but_still_predicted(monkeypatch):
    teller, batch = supervised_batch()
    rare = batch.targets == A
    batch.word_dropout[rare] = 1
    calls = []
    force = script.teacher_force

    def watched(teller, memory, targets, **options):
        calls.append((targets, options["inputs"]))
        return force(teller, memory, targets, **options)

    monkeypatch.setattr(script, "teacher_force", watched)
    xe_update(args_with(), teller, batch)
    targets, inputs = calls[0]
    assert torch.equal(targets, batch.targets) and torch.equal(inputs == UNKNOWN, rare) and rare.any()


def test_the_drawers_loss():
    drawer = Drawer(WORDS, 4, attention=True, dropout=0)
    batch = Rounds(GAMES, torch.device("cpu")).batch([1, 2])
    optimizer = Recorder(drawer)
    script.drawer_update(args_with(position_weight=2), Logger(), drawer, optimizer, batch)
    ours = optimizer.gradient

    added = batch.added
    outputs = drawer(drawer.read(drawer.word_ids(batch.messages)), batch.canvases)
    loss = 0
    for n, piece in enumerate(added[..., 0].argmax(1)):
        _, x, y, depth, flip, subtype = added[n, piece].long()
        p = outputs["add"][n].sigmoid()
        loss -= 3 * p[piece].log() + (1 - p).log().sum() - (1 - p[piece]).log()
        for name, value in {"depth": depth, "flip": flip, "subtype": subtype}.items():
            loss -= outputs[name][n, piece].log_softmax(0)[value]
        loss += 2 * (outputs["position"][n, piece] - torch.tensor([x / 500, y / 400])).square().sum()
    assert torch.allclose(ours, gradient(drawer, loss / 2), atol=1e-4)


def test_updates_read_the_device_only_to_hand_the_text_over(monkeypatch, reads):
    """The one move to the host gives made-up tokens."""
    meta = torch.device("meta")
    args = args_with(max_length=4, samples=2, micro_batch_size=1, piece_weight=1)
    teller = tiny_teller(["\n", *WORDS]).to(meta)
    drawer = Drawer(WORDS, 4, attention=True, dropout=0.1).to(meta)
    rounds = Rounds(GAMES, meta).batch([0, 1, 2])
    batch = batch_of(GAMES[:2], tokenizer_of(WORDS), meta)
    state = RunState()
    logger = Logger(state)

    moves = []
    told = torch.tensor([[[A, BREAK, B, BREAK], [0, 1, 0, 1]]] * 4)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: moves.append(x.shape) or told)
    with OneDevice():
        script.drawer_update(args, logger, drawer, Recorder(drawer), rounds)
        script.xe_update(args, logger, teller.train(), Recorder(teller), batch)
        script.rl_update(args, logger, teller.eval(), teller, drawer.eval(), Recorder(teller), batch)
    logged = [value for log in state.pending for name, value in log.items() if name != "charts/learning_rate"]
    assert logged and all(value.is_meta for value in logged)
    assert moves == [(4, 2, 4)]


def test_the_distance_penalty_charges_a_misplaced_piece_again(monkeypatch):
    misplaced = TARGET.clone()
    misplaced[:, 1] += 100  # a fifth of the canvas
    teller = tiny_teller()
    drawer = exact_drawer(misplaced, {"a": PIECES[0]})
    monkeypatch.setattr(script, "sample", lambda *_, **__: torch.tensor([[[A, BREAK, END]]]))
    for penalty in (0, 3):
        args = args_with(samples=1, baseline="constant", distance_penalty=penalty)
        _, log = rl_update(args, teller, teller, drawer, GAMES[:1])
        assert log["charts/episodic_return"] == pytest.approx((5 - 0.2 - penalty * 0.2) / len(PIECES))
        assert log["charts/similarity"] == pytest.approx((5 - 0.2) / len(PIECES))


def test_a_message_is_compared_on_the_pieces_that_it_added():
    """Sample 0 draws a flipped piece and then a right one. Sample 1 draws both, 0.2 off. Sample 2 adds a third too."""
    first, second, third = PIECES[:3]
    flipped = TARGET.clone()
    flipped[:, 4] = 1 - TARGET[:, 4]
    moved = TARGET.clone()
    moved[:, 1] += 100
    canvases = torch.zeros(1, 3, 3, 58, 6)
    canvases[0, 0, 1:, first] = flipped[first]
    canvases[0, 0, 2:, second] = TARGET[second]
    canvases[0, 1, 1:, [first, second]] = moved[[first, second]]
    canvases[0, 2, 1:, [first, third]] = TARGET[[first, third]]
    ends = torch.tensor([[[0, 1, 0, 1, 0], [0, 0, 1, 0, 0], [0, 1, 0, 0, 0]]]).bool()

    advantages = script.piece_advantages(args_with(distance_penalty=1), canvases, SCENES[:1], ends)
    expected = [[0.2 - 1, 0.2 - 1, 0.4, 0.4, 0], [(0.5 - 0.4) + (0 - 0.4)] * 3 + [0, 0], [0.7, 0.7, 0, 0, 0]]
    torch.testing.assert_close(advantages[0], torch.tensor(expected))
