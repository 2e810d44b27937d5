"""Real Hugging Face models as discriminators. Like real data, they are used only when SEQRL_DATA is set."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import discriminator_rl as script
from common.errors import InputError
from common.metrics.spans import best_span
from common.padding import END
from common.questions.build import build_discriminators
from common.questions.data import Lexicon, Split

from helpers import filled, train, write_jsonl

pytestmark = pytest.mark.usefixtures("real_data")
CPU = torch.device("cpu")
NAMES = {
    "fluency_model": "distilbert/distilgpt2",
    "relevance_model": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "answerability_model": "distilbert/distilbert-base-cased-distilled-squad",
}
EXAMPLES = [
    {"context": "Gustave Eiffel's firm built the tower (in Paris) in 1889.", "answer": "1889",
     "question": "When did Eiffel's firm build it?"},
    {"context": "Most bees love Zygophyllum flowers.", "answer": "Zygophyllum flowers",
     "question": "What do bees love?"},
    {"context": "All ice is cold.", "answer": "yes", "question": "Is ice cold?"},
]  # fmt: skip


def make_batch(examples, tokenized=False):
    examples = [{"id": n} | example for n, example in enumerate(examples)]
    lexicon = Lexicon(["when", "what", "is"], [], tokenized)
    return Split("", examples, lexicon, filled(script.Args()), CPU).batch(torch.arange(len(examples)))


@torch.no_grad()
def test_scores_are_those_of_each_model_on_the_plain_text():
    args, batch = (
        filled(script.Args(**NAMES, copy_penalty=0, chunk_size=2, discriminator_device="cpu")),
        make_batch(EXAMPLES),
    )
    judges = build_discriminators(args, batch.lexicon, None, CPU)
    ours = script._rewards(args, judges, batch, batch.question)
    lm, ranker, reader = (judge._model for judge in judges.values())
    lm_tokens, ranker_tokens, reader_tokens = map(transformers.AutoTokenizer.from_pretrained, NAMES.values())
    for n, example in enumerate(EXAMPLES):
        pair = example["question"], example["context"]
        ids = lm_tokens(lm_tokens.bos_token + pair[0], return_tensors="pt").input_ids
        assert ours["fluency"][n].item() == pytest.approx(-lm(ids, labels=ids).loss.item(), abs=1e-3)
        logit = ranker(**ranker_tokens(*pair, return_tensors="pt")).logits
        assert ours["relevance"][n].item() == pytest.approx(logit.sigmoid().item(), abs=1e-3)
        output, words = reader(**reader_tokens(*pair, return_tensors="pt")), reader_tokens.tokenize(pair[1])
        first, last = (x[0, -len(words) - 1 : -1].softmax(0) for x in (output.start_logits, output.end_logits))
        answer, expected = reader_tokens.tokenize(example["answer"]), 0
        if answer[0] in words:
            expected = (first[words.index(answer[0])] * last[words.index(answer[-1])]).sqrt().item()
        assert ours["answerability"][n].item() == pytest.approx(expected, abs=1e-3)
    log_probs, spans = judges["answerability"](batch, batch.question)
    assert torch.equal(best_span(log_probs)[:2], spans[:2])

    spaced = {"context": "Gustave Eiffel 's firm built the tower -LRB- in Paris -RRB- in 1889 .", "answer": "1889"}
    batch = make_batch([spaced | {"question": "When did Eiffel 's firm build it ?"}], tokenized=True)
    for name, score in script._rewards(args, judges, batch, batch.question).items():
        torch.testing.assert_close(score, ours[name][:1], atol=1e-3, rtol=0)
    assert script._rewards(args, judges, batch, torch.tensor([[[END]]]))["reward"].isfinite().all()


def test_a_runs_audit_shows_their_exploits():
    write_jsonl(
        Path("a.jsonl"), [example | {"split": s} for s in ("train", "valid", "test") for example in EXAMPLES[:2]]
    )
    flags = {"data": "a.jsonl", "run_dir": "run", "min_count": 1, "width": 16, "xe_epochs": 1, "samples": 2}
    results = train(script, flags | NAMES)
    assert results["seconds"].keys() == {"xe", "rl", "other"} and 0 <= results["after_rl"]["test"]["relevance"] <= 1
    assert torch.load("run/best.pt", weights_only=True)["states"].keys() == {"generator"}
    means = json.loads(Path("run/audit.json").read_text())["means"]
    assert means["repeated"]["fluency"] > means["gold"]["fluency"]


@pytest.mark.parametrize("role", ["fluency", "answerability"])
def test_a_model_for_another_task_is_refused(role):
    with pytest.raises(InputError, match=f"--{role}-model .*: it lacks .* of its weights"):
        build_discriminators(
            filled(script.Args(**{f"{role}_model": NAMES["relevance_model"]})), Lexicon([], [], False), None, CPU
        )
