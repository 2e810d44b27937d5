"""Cheap ways to please a reader: the cloze, copying, and a window that shows where the answer is."""

import math
from dataclasses import replace

import pytest
import torch

import discriminator_rl as script
from common import load
from common.questions.audit import audit
from common.questions.discriminators import Discriminators
from common.questions.negatives import cloze, with_false_questions

from helpers import train
from questions.setups import make_lexicon, make_task, whole_batch, word_ids
from small_runs import small_run

CONTEXT = (
    "Bees hum. In the spring of every warm and sunny year bees love clover more than any other plant that grows. Yes."
)
EXAMPLE = {"id": 0, "context": CONTEXT, "answer": "clover", "question": "Which plant do bees love?"}


def split_of(examples, **flags):
    return make_task(examples, ["the", "what", "which", "bees", "love"], **flags).train


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("clover", "of every warm and sunny year bees love what more than any other plant that"),
        ("the spring", "In what of every warm and sunny year"),
        ("grows", "love clover more than any other plant that what"),
        ("honey", ""),
    ],
)
def test_a_cloze_stays_inside_the_answers_sentence(answer, expected):
    assert cloze(make_lexicon().passage(EXAMPLE | {"answer": answer})) == expected.split()


def test_the_classifier_learns_from_clozes_that_never_hold_the_answer():
    assert "cloze" in script.NEGATIVES
    split = split_of([EXAMPLE] * 20)
    batch = replace(whole_batch(split), takes_word_ids=True)
    texts = set(batch.texts(with_false_questions(batch, split, ["cloze"], seed=0)[:, 1:]))
    assert len(texts) > 10
    assert all(
        ("love what more than" in text or "love which more than" in text) and "clover" not in text for text in texts
    )


def test_the_audit_finds_a_reward_that_a_cloze_wins():
    def rewards(batch, questions):
        wins = ["love what more" in text or "love which more" in text for text in batch.texts(questions)]
        return {"reward": torch.tensor(wins).float().view(questions.shape[:2])}

    assert audit(rewards, split_of([EXAMPLE] * 4)).warnings == ["cloze questions beat the real ones on reward"]


def test_the_copy_penalty_and_the_bleu_term():
    split = split_of([EXAMPLE])
    batch = replace(whole_batch(split), takes_word_ids=True)
    questions = word_ids(split, [EXAMPLE["question"], "bees love what?"])
    copied = script.learned_reward(script.Args(copy_penalty=2), Discriminators(), batch, questions)["reward"]
    assert copied[0].tolist() == pytest.approx([-2 * 3 / 6, -2 * 2 / 4])

    # The second question has 3 of 4 words and 1 of 3 pairs, with one added to the longer n-grams, and is short.
    bleu = (3 / 4 * 2 / 4 * 1 / 3 * 1 / 2) ** 0.25 * math.exp(1 - 6 / 4)
    rewards = script.learned_reward(script.Args(bleu_weight=3, copy_penalty=0), Discriminators(), batch, questions)[
        "reward"
    ]
    assert rewards[0].tolist() == pytest.approx([3, 3 * bleu])


@pytest.mark.parametrize(("mode", "same"), [("none", True), ("sep", False)])
def test_without_the_answer_the_window_is_the_same_for_every_answer(mode, same):
    split = split_of([EXAMPLE | {"answer": answer} for answer in ("hum", "grows")], window=6, answer=mode)
    first, second = ([row[:6] for row in rows] for rows in split.sources)
    assert (first == second) == same
    assert (split.sources[0] == split.sources[1]) == same  # so a model of one's own cannot see the answer either


def test_a_loaded_model_hides_the_answer_too(monkeypatch):
    _, flags = small_run("discriminator_rl")
    train(script, flags, answer="none", rl_epochs=0)
    writer = load("run/best.pt")
    windows = []
    encode = writer.model.encode
    monkeypatch.setattr(writer.model, "encode", lambda source: windows.extend(source.tolist()) or encode(source))
    writer.generate([EXAMPLE, CONTEXT])
    assert windows[0] == windows[1]


def test_the_audit_does_not_pay_real_questions_for_matching_themselves(tmp_path):
    _, flags = small_run("discriminator_rl")
    for weight in (0, 5):
        train(script, flags, bleu_weight=weight, xe_epochs=0, rl_epochs=0, run_dir=f"run{weight}")
    assert (tmp_path / "run0/audit.json").read_text() == (tmp_path / "run5/audit.json").read_text()
