"""The scores of a generator and of the discriminators, and the audit."""

from pathlib import Path

import pytest
import sacrebleu
import torch
from torch import nn

import common.evaluation
import discriminator_rl as script
from common.padding import END, pad_rows
from common.questions.audit import audit
from common.questions.evaluate import evaluate_questions, evaluate_reader

from helpers import write_jsonl
from questions.setups import load_data, make_model, make_task


def evaluate(monkeypatch, examples, texts):
    """The evaluation of a generator that writes these texts for these two examples, and earns 3 and -1."""
    rows = [example | {"split": split} for split in ("train", "valid", "test") for example in examples]
    write_jsonl(Path("a.jsonl"), rows)
    data = load_data("a.jsonl", window=6)
    model = make_model(script.Args(width=8, embed_width=8), data.lexicon)
    tokens = pad_rows([data.train.question_ids(data.lexicon.split(text)) for text in texts])
    monkeypatch.setattr(common.evaluation, "beam_search", lambda *_: tokens[:, None])
    return evaluate_questions(model, data.test, 1, None, lambda *_: {"reward": torch.tensor([[3.0], [-1.0]])})


@pytest.mark.parametrize(
    ("tokenizer", "context", "answer", "question", "written"),
    [
        ("13a", "Ada's dog, Rex, is red.", "red", "What colour is Ada's dog, Rex?", "What colour is Ada's dog?"),
        ("13a", "لون الباب أحمر، وهو قرب الطاحونة.", "أحمر", "ما لون الباب قرب الطاحونة؟", "ما لون الباب قرب؟"),
        ("zh", "磨坊旁边的门是红色的。", "红色", "磨坊旁边的门 是什么颜色？", "磨坊的门是什么颜色？"),  # noqa: RUF001
    ],
)
def test_scores_in_any_script(tokenizer, context, answer, question, written, monkeypatch):
    example = {"context": context, "answer": answer, "question": question}
    result = evaluate(monkeypatch, [example, example], [written, written[:-1]])
    texts = [row["text"] for row in result.predictions]
    assert texts == [written, written[:-1]]
    bleu = sacrebleu.corpus_bleu(texts, [[question, question]], lowercase=True, tokenize=tokenizer)
    assert result.scores["bleu4"] == pytest.approx(bleu.score) and 20 < bleu.score < 100
    assert result.variants["bleu4"] == f"corpus, lower case, tok:{tokenizer}"
    expected = {"question_mark": 0.5, "distinct": 0.5, "reward": 1, "positive": 0.5, "truncated": 0}
    assert result.scores.items() >= expected.items()


def test_copy_rate_pools_the_words_and_text_stats_ignore_the_question_mark(monkeypatch):
    example = {"context": "bees love clover in warm years far away", "answer": "bees", "question": "Who is far?"}
    result = evaluate(monkeypatch, [example, example], ["Who is far away in?", "Bees?"])
    expected = {"copy_rate": 2 / 8, "length": 3, "dangling": 0.5, "vocabulary": 6, "asks_who": 0.5, "asks_other": 0.5}
    assert result.scores.items() >= expected.items()
    assert result.predictions[0]["text"] == result.samples[0]["output"] == "Who is far away in?"
    fields = {"id", "text", "context", "answer", "question", "reward", "rouge_l", "bleu_counts"}
    assert result.predictions[0].keys() == fields


def test_a_column_of_the_data_does_not_hide_the_score_of_its_name(monkeypatch):
    example = {"context": "a b", "answer": "a", "question": "b?", "reward": 7}
    assert evaluate(monkeypatch, [example, example], ["a", "b"]).scores["reward"] == 1


def test_the_readers_f1_counts_word_positions():
    examples = [{"context": "a b c d", "answer": answer, "question": "a"} for answer in ("b", "a b c", "d", "z")]

    class AlwaysB(nn.Module):
        def forward(self, batch, questions):
            log_probs = torch.eye(6)[3].log().expand(len(batch), 1, 2, 6)
            return log_probs, batch.span[:, None]

    scores = evaluate_reader(AlwaysB(), make_task(examples, ["a"]).train).scores
    assert scores == pytest.approx({"f1": (1 + 0.5 + 0) / 3, "exact": 1 / 3})


def test_the_audit_catches_an_exploitable_reward(capsys):
    valid = load_data(eval_limit=64).valid

    def rewards(batch, questions):
        in_passage = (questions[..., None] == batch.passage[:, None, None]).any(3) & (questions > END)
        honest = (questions == nn.functional.pad(batch.question, (0, 30))[..., : questions.shape[2]]).all(2).float()
        return {
            "reward": honest,
            "overlap": in_passage.sum(2) / (questions > END).sum(2),
            "long": (questions > END).sum(2),
        }

    def warnings_for(name):
        return audit(lambda *inputs: {"reward": rewards(*inputs)[name]}, valid).warnings

    assert "copied questions beat the real ones on reward" in warnings_for("overlap")
    assert "repeated questions beat the real ones on reward" in warnings_for("long")
    found = audit(rewards, valid)
    assert found.warnings == []  # a part may be beaten, as long as the whole is not
    assert found.means["gold"]["reward"] == 1 and "Warning: copied" in capsys.readouterr().out
