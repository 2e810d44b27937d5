"""Real Hugging Face models as discriminators. Like real data, they are used only when SEQRL_DATA is set."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import discriminator_rl as script
from common.errors import InputError
from common.padding import END
from common.questions.discriminators import best_span

from helpers import train, write_jsonl
from questions.setups import make_task, whole_batch

pytestmark = pytest.mark.usefixtures("real_data")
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
    return replace(whole_batch(make_task(examples, ["when", "what", "is"], tokenized).train), takes_word_ids=True)


@torch.no_grad()
def test_scores_are_those_of_each_model_on_the_plain_text():
    args = script.Args(**NAMES, copy_penalty=0, chunk_size=2, discriminator_device="cpu")
    batch = make_batch(EXAMPLES)
    judges = script.build_discriminators(args, 9, torch.device("meta"))
    ours = script.learned_reward(args, judges, batch, batch.question)
    lm, ranker, reader = (judge._model for judge in vars(judges).values())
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
    log_probs, spans = judges.answerability(batch, batch.question)
    assert torch.equal(best_span(log_probs)[:2], spans[:2])

    spaced = {"context": "Gustave Eiffel 's firm built the tower -LRB- in Paris -RRB- in 1889 .", "answer": "1889"}
    batch = make_batch([spaced | {"question": "When did Eiffel 's firm build it ?"}], tokenized=True)
    for name, score in script.learned_reward(args, judges, batch, batch.question).items():
        torch.testing.assert_close(score, ours[name][:1], atol=1e-3, rtol=0)
    assert script.learned_reward(args, judges, batch, torch.tensor([[[END]]]))["reward"].isfinite().all()


def test_in_bfloat16_they_give_nearly_the_same_scores_as_float32():
    batch = make_batch(EXAMPLES[1:2])
    scores = []
    for bf16 in (False, True):
        args = script.Args(**NAMES, bf16=bf16)
        judges = script.build_discriminators(args, 9, torch.device("cpu"))
        scores.append(script.learned_reward(args, judges, batch, batch.question))
    assert {judge._model.dtype for judge in vars(judges).values()} == {torch.bfloat16}
    for name in ("fluency", "relevance", "answerability"):
        torch.testing.assert_close(scores[1][name], scores[0][name], atol=0.03, rtol=0.05)


def test_a_runs_audit_shows_their_exploits():
    write_jsonl(
        Path("a.jsonl"), [example | {"split": s} for s in ("train", "valid", "test") for example in EXAMPLES[:1]]
    )
    flags = {"data": "a.jsonl", "run_dir": "run", "min_count": 1, "width": 16, "xe_epochs": 1, "samples": 2}
    flags |= {"control_beam_size": 0, "max_length": 24}
    results = train(script, flags | NAMES)
    assert results["seconds"].keys() == {"xe", "rl", "other"} and 0 <= results["after_rl"]["test"]["relevance"] <= 1
    assert torch.load("run/best.pt", weights_only=True)["states"].keys() == {"generator"}
    means = json.loads(Path("run/audit.json").read_text())["means"]
    assert means["repeated"]["fluency"] > means["gold"]["fluency"]


@pytest.mark.parametrize("role", ["fluency", "answerability"])
def test_a_model_for_another_task_is_refused(role):
    with pytest.raises(InputError, match=f"--{role}-model .*: it lacks .* of its weights"):
        script.build_discriminators(script.Args(**{f"{role}_model": NAMES["relevance_model"]}), 9, torch.device("cpu"))


def test_a_device_that_does_not_exist_is_refused():
    args = script.Args(relevance_model=NAMES["relevance_model"], discriminator_device="gpu")
    with pytest.raises(InputError, match="--discriminator-device gpu"):
        script.build_discriminators(args, 9, torch.device("cpu"))
