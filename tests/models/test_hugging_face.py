"""--model in whole runs of the scripts."""

import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import a2c_seq2seq as a2c
from common import load
from common.checkpoint import Checkpoint
from common.data.subwords import Subwords
from common.decoding import beam_search
from common.errors import InputError
from common.models.pretrained import Pretrained
from common.padding import pad_groups, pad_rows

from helpers import assert_same_run, read_jsonl, same, stop_before, train, weights
from models.test_architectures import LANGUAGES, save_model
from small_runs import DISCRIMINATORS, main_locals, small_run, without
from tiny_models import tiny_hugging_face, tiny_subwords

both_scripts = pytest.mark.parametrize("name", ["a2c_seq2seq", "discriminator_rl"])


def pretrained_run(name):
    script, flags = small_run(name)
    return script, without(flags, "width", "embed_width") | {"model": tiny_hugging_face("t5", "t5"), "lr": 0.01}


def test_flan_t5_writes_what_generate_does_also_from_a_checkpoint(real_data):
    subwords = tiny_subwords("google/flan-t5-small")
    model = Pretrained(subwords, None).eval()
    texts = ["Translate to German: The house is small.", "Name a colour."]
    expected = model.network.generate(**subwords.tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=12)

    saved = Checkpoint(Path(), {}, {"generator": model.state_dict()}, {})
    again = Pretrained(Subwords(subwords.description), saved).eval()
    saved.restore(generator=again)
    inputs = pad_rows(again.ids.input_ids([{"src": text} for text in texts], 30, 12, "inputs"))
    written = again.ids.decode(beam_search(again, again.encode(inputs), 1, 12))
    assert written == subwords.tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_the_bleu_reward_is_on_words():
    _, flags = small_run("a2c_seq2seq")
    plain = main_locals(a2c, flags | {"max_length": 80}).data
    ours = main_locals(a2c, flags | {"max_length": 80, "model": tiny_hugging_face("t5", "t5")}).data
    groups = [[" ".join(example["refs"][0].split()[1:])] for example in ours.train.examples[:4]]
    subwords = pad_groups(ours.train.subwords.target_ids(groups, 80, "references"))
    words = pad_groups(plain.target.encode(groups))
    assert subwords.shape[2] > 2 * words.shape[2]

    batch = ours.train.batch([0, 1, 2, 3])
    rewards = a2c.bleu_reward(batch, subwords)
    torch.testing.assert_close(rewards, a2c.bleu_reward(plain.train.batch([0, 1, 2, 3]), words))
    assert 0 < rewards.min() < 1
    assert torch.equal(batch.words(subwords), words[:, 0])


@both_scripts
def test_a_run_resumes_and_its_results_need_no_download(name):
    script, flags = pretrained_run(name)
    flags |= {"eval_every": 2} | (
        {"reward": "retrieval", "retriever_width": 4, "pool_size": 3, "search_epochs": 0} if script is a2c else {}
    )
    whole = train(script, flags, run_dir="whole")
    stop_before(script, flags, "rl", 4)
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


@pytest.mark.parametrize("name", ["a2c_seq2seq", "discriminator_rl", "grpo"])
def test_a_lora_run_survives_a_failed_export_and_a_move_of_its_base_model(name, refusal, monkeypatch):
    script, flags = small_run(name)
    flags = without(flags, "width") | {"model": tiny_hugging_face("llama", "llama"), "lora_rank": 2}
    flags |= {"rl_steps": 1, "eval_limit": 2, "max_length": 4, "export_merged": False}

    def fill_the_disk(*_):
        raise safetensors.SafetensorError("Error while serializing: I/O error: No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", fill_the_disk)
        [line] = refusal(script, flags).splitlines()
    assert "run/model: cannot write the model" in line and "No space left" in line

    Path("llama").rename("moved")
    assert "llama: no such folder" in refusal(script, flags)
    tiny_hugging_face("llama", "other")
    assert "other: its weights are not those" in refusal(script, flags | {"model": "other"})
    train(script, flags, model="moved")
    assert [path.name for path in Path("run/model").iterdir()] == ["adapter"]

    best = load("run/best.pt", "cpu", model="moved").model
    ids = torch.tensor([[5, 9, 12]])
    exported = peft.AutoPeftModelForCausalLM.from_pretrained("run/model/adapter")
    torch.testing.assert_close(exported(ids).logits, getattr(best, "network", best)(ids).logits)


def test_languages_that_differ_from_those_of_init_are_refused():
    script, flags = pretrained_run("a2c_seq2seq")
    flags |= {"model": save_model("nllb"), "xe_epochs": 0, "rl_epochs": 0, "eval_limit": 1}
    train(script, flags, languages=LANGUAGES["nllb"])
    with pytest.raises(InputError, match=r"--languages .*the model of --init has"):
        train(script, flags, languages=LANGUAGES["nllb"][::-1], init="run/best.pt", run_dir="again")


def test_the_prompt_of_a_question():
    Path("own").mkdir()
    for split in ("train", "valid", "test"):
        Path(f"own/{split}.jsonl").write_text(
            '{"context": "ada built a bridge", "answer": "built", "question": "what?"}'
        )
    script, flags = pretrained_run("discriminator_rl")
    main = main_locals(script, flags | {"data": "own", "prompt": "{answer}?{context}?{marked}"})
    inputs = main.data.test.batch([0]).inputs
    assert main.model.ids.decode(inputs) == ["built?ada built a bridge?ada built a bridge"]
    assert (inputs == 2 + 4).sum() == 2  # the asterisks, which this tokeniser does not know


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
