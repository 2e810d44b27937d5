"""--model, in the two scripts that have it."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import a2c_seq2seq as a2c
from common.checkpoint import Checkpoint
from common.data.subwords import Subwords, choose_subwords
from common.decoding import greedy
from common.errors import InputError
from common.models.pretrained import Pretrained
from common.pairs.data import load_pairs

from helpers import (
    assert_same_run,
    before_update,
    filled,
    padded_inputs,
    padded_targets,
    read_jsonl,
    same,
    train,
    weights,
)
from small_runs import DISCRIMINATORS, small_run, tiny_hugging_face, without

both_scripts = pytest.mark.parametrize("name", ["a2c_seq2seq", "discriminator_rl"])


def pretrained_run(name):
    script, flags = small_run(name)
    return script, without(flags, "width", "embed_width") | {"model": tiny_hugging_face("t5", "t5"), "lr": 0.01}


def test_flan_t5_writes_what_generate_does_also_from_a_checkpoint(real_data):
    subwords = choose_subwords(a2c.Args(model="google/flan-t5-small"), None, ("src",))
    model, texts = Pretrained(subwords, None).eval(), ["Translate to German: The house is small.", "Name a colour."]
    expected = model.network.generate(**subwords.tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=12)
    saved = Checkpoint(Path(), {}, {"generator": model.state_dict()}, {})
    saved.restore(generator=(again := Pretrained(Subwords(**subwords.description), saved).eval()))
    written = subwords.decode(greedy(again, again.encode(padded_inputs(subwords, texts, 30)), 12)[:, 0])
    assert written == subwords.tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_the_bleu_reward_is_on_words():
    _, flags = pretrained_run("a2c_seq2seq")
    flags |= {"max_length": 80}
    ours, plain = (load_pairs(a2c.Args(**f), None, torch.device("cpu")) for f in (flags, without(flags, "model")))
    texts = [" ".join(e["refs"][0].split()[1:]) for e in ours.train.examples[:4]]
    subwords = padded_targets(ours.target.subwords, [[text] for text in texts], 80).long()
    words = plain.target.known(plain.target.encode([[text.split()] for text in texts]))
    rewards = [
        a2c._bleu_reward("smoothed", d.target, d.train.batch(torch.arange(4)), x)
        for d, x in ((ours, subwords), (plain, words))
    ]
    assert torch.allclose(*rewards) and 0 < rewards[0].min() < 1 and subwords.shape[2] > 2 * words.shape[2]
    assert torch.equal(ours.target.as_words(subwords[:, 0]), words[:, 0])


@both_scripts
def test_a_run_resumes_and_its_results_need_no_download(name, monkeypatch):
    script, flags = pretrained_run(name)
    flags |= {"eval_every": 2} | (
        {"reward": "retrieval", "retriever_width": 4, "pool_size": 3, "search_epochs": 0} if script is a2c else {}
    )
    whole = train(script, flags, run_dir="whole")
    before_update(monkeypatch, "rl", 4, lambda *_: sys.exit(9))
    with pytest.raises(SystemExit):
        train(script, flags)
    train(script, flags)
    assert_same_run("run", "whole")
    assert not same(weights("run/last.pt"), weights("run/xe.pt"))
    shutil.rmtree("t5")
    tuned, best = transformers.AutoModelForSeq2SeqLM.from_pretrained("run/model"), weights("run/best.pt")
    assert same({f"network.{key}": value for key, value in tuned.state_dict().items()}, best)
    assert transformers.AutoTokenizer.from_pretrained("run/model")("a").input_ids == [4, 1]
    skipped = without(flags, "model", "xe_epochs", "min_count", *DISCRIMINATORS)
    again = train(script, skipped, init="run/best.pt", run_dir="again", rl_epochs=0)
    assert again["after_rl"] == whole["after_rl"]
    script.main(script.Args(init="run/best.pt", predict=f"{flags['data']}/test.jsonl", run_dir="new", max_length=8))
    assert (
        len({str([row["text"] for row in read_jsonl(Path(run, "predictions.jsonl"))]) for run in ("new", "run")}) == 1
    )


def test_the_prompt_of_a_question():
    script, flags = pretrained_run("discriminator_rl")
    example = '{"context": "ada built a bridge", "answer": "built", "question": "what?"}'
    Path(flags["data"], "test.jsonl").write_text(example)
    data = script.load_questions(
        filled(script.Args(**flags, prompt="{answer}?{context}?{marked}")), None, torch.device("cpu")
    )
    batch = data.held_out["test"].batch(torch.tensor([0]))
    assert batch.lexicon.subwords.decode(batch.inputs) == ["built?ada built a bridge?ada built a bridge"]
    assert (batch.inputs == 2 + 4).sum() == 2  # the asterisks, which this tokeniser does not know


@both_scripts
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "./nowhere/at/all"}, "--model ./nowhere"), ({"prompt": "{text}"}, "--prompt"),
        ({"model": "vit"}, "--model vit"),
    ],
)  # fmt: skip
def test_mistakes(name, change, message):
    script, flags = pretrained_run(name)
    transformers.ViTConfig().save_pretrained("vit")
    with pytest.raises(InputError, match=message):
        train(script, flags | change)
