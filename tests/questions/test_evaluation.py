"""The scores of a generator and of the discriminators, and the audit."""

from pathlib import Path

import pytest
import sacrebleu
import torch
from torch import nn

from common.padding import END
from common.questions import evaluation
from common.questions.audit import audit
from common.questions.build import build_generator
from common.questions.data import load_questions
from discriminator_rl import Args

from helpers import filled, write_jsonl

CPU = torch.device("cpu")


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
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in ("train", "valid", "test", "test")])
    args = filled(Args(data="a.jsonl", min_count=1, width=8, embed_width=8))
    test = load_questions(args, None, CPU).held_out["test"]
    words = test.lexicon.split(written)
    outputs = test.questions([[words], [words[:-1]]])
    monkeypatch.setattr(evaluation, "beam_search", lambda *_, **__: outputs)

    model = build_generator(args, test.lexicon, None, CPU)
    result = evaluation.evaluate(model, test, args, lambda *_: {"reward": torch.tensor([[3.0], [-1.0]])})
    texts = [row["text"] for row in result.predictions]
    assert texts == [written, written[:-1]]
    bleu = sacrebleu.corpus_bleu(texts, [[question, question]], lowercase=True, tokenize=tokenizer)
    assert result.scores["bleu4"] == pytest.approx(bleu.score) and 20 < bleu.score < 100
    assert result.label("bleu4") == f"bleu4 (corpus, lower case, tok:{tokenizer})"
    expected = {"question_mark": 0.5, "distinct": 0.5, "reward": 1, "positive": 0.5, "truncated": 0}
    assert result.scores.items() >= expected.items()


def test_the_audit_catches_an_exploitable_reward(capsys):
    valid = load_questions(filled(Args()), None, CPU).held_out["valid"]

    def rewards(batch, questions):
        in_passage = (questions[..., None] == batch.passage[:, None, None]).any(3) & (questions > END)
        honest = (questions == nn.functional.pad(batch.question, (0, 30))[..., : questions.shape[2]]).all(2).float()
        return {
            "reward": honest,
            "overlap": in_passage.sum(2) / (questions > END).sum(2),
            "long": (questions > END).sum(2),
        }

    def warnings_for(name):
        return audit(lambda *inputs: {"reward": rewards(*inputs)[name]}, valid)["warnings"]

    assert "copied questions beat the real ones on reward" in warnings_for("overlap")
    assert "repeated questions beat the real ones on reward" in warnings_for("long")
    found = audit(rewards, valid)
    assert found["warnings"] == []  # a part may be beaten, as long as the whole is not
    assert found["means"]["gold"]["reward"] == 1 and "Warning: copied" in capsys.readouterr().out
