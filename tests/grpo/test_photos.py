"""Whole runs of examples/grpo.py on photos, with a tiny random vision-language model."""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
import transformers
from pycocoevalcap.cider.cider_scorer import CiderScorer

import beam_baseline
import scst
from common import load
from common.cli import launch
from common.metrics.cider import TextCiderD
from examples import grpo

from helpers import assert_same_run, read_jsonl, same, stop_before, train, weights, write_jsonl
from models.tiny_vision import noise_photo, tiny_vision_model
from small_runs import main_locals, without
from tiny_models import tiny_hugging_face

PHOTOS = [f"photos/{n}.png" for n in range(12)]
INSTRUCTION = "Describe this photo in one short sentence."


def letters(texts, examples):
    assert all(example["photo"].is_file() for example in examples)
    return [sum(map(text.count, "abcdefgh")) / 6 for text in texts]


@pytest.fixture
def flags():
    Path("photos").mkdir()
    lines = ["image,caption"]
    for n, name in enumerate(PHOTOS):
        noise_photo(n).save(name)
        lines += [f"{n}.png,{'abcd'[n % 4]} e", f"{n}.png,{'abcd'[n % 4]} f"]
    Path("captions.csv").write_text("\n".join(lines))
    return {
        "data": "captions.csv", "photos": "photos", "model": tiny_vision_model("llava"), "lora_rank": 2, "samples": 4,
        "max_length": 6, "batch_size": 2, "rl_steps": 4, "eval_every": 2, "lr": 0.03, "run_dir": "run", "cuda": False,
    }  # fmt: skip


def texts(folder):
    return [row["text"] for row in read_jsonl(Path(folder, "predictions.jsonl"))]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_reward_rises_and_every_way_to_use_the_model_writes_the_same(flags, lora_rank):
    results = train(grpo, flags, reward_fn=letters, samples=16, rl_steps=12, eval_every=12, lora_rank=lora_rank)
    assert results["after_rl"]["test"]["reward"] > results["before_rl"]["test"]["reward"] + 0.3
    tested = [row["photo"] for row in read_jsonl(Path("run/predictions.jsonl"))]
    assert load("run/best.pt", "cpu").generate(tested) == texts("run")
    assert read_jsonl(Path("run/rollouts.jsonl"))[0]["input"] in PHOTOS

    Path("new").mkdir()
    for n, photo in enumerate(tested):
        shutil.copy(photo, f"new/{n}.png")
    grpo.main(grpo.Args(init="run/best.pt", predict="new", run_dir="predicted"))
    assert texts("predicted") == texts("run")
    assert len(load("run/best.pt", "cpu", beam_size=2).generate(tested)) == len(tested)
    for folder in ("run", "predicted"):
        assert Path(folder, "captions.html").read_text().count("<img") == len(tested)

    processor = transformers.AutoProcessor.from_pretrained("run/model")
    exported = transformers.AutoModelForImageTextToText.from_pretrained("run/model")
    for photo, text in zip(tested, texts("run"), strict=True):
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": INSTRUCTION}]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=prompt, images=noise_photo(int(Path(photo).stem)), return_tensors="pt")
        written = exported.generate(**inputs)[0, inputs.input_ids.shape[1] :]
        assert re.sub("</s>|</turn>", "", processor.decode(written)).strip() == text


def test_captions_alone_give_a_supervised_phase_and_cider_d(flags):
    results = train(grpo, flags, lora_rank=0, xe_steps=30, eval_every=30, baseline="loo")
    assert results["metric"] == "cider_d"
    before = read_jsonl(Path("run/before_rl.jsonl"))
    assert all(row["text"][0] in "abcd" and row["text"][1:] in (" e", " f") for row in before)
    assert any(row["reward_cider_d"] > 0 for row in read_jsonl(Path("run/rollouts.jsonl")))


def test_a_killed_run_resumes_to_identical_weights(flags):
    flags |= {"reward_fn": letters, "cider_weight": 0.5, "xe_steps": 2, "kl_coef": 0.1, "micro_batch_size": 1}
    train(grpo, flags, run_dir="whole")
    stop_before(grpo, flags, "rl", 4)
    shutil.rmtree("cache")
    train(grpo, flags)
    assert_same_run("run", "whole")
    assert not same(weights("run/last.pt"), weights("run/xe.pt"))


def test_the_cider_d_reward_counts_the_end_and_the_reported_score_does_not(flags):
    main = main_locals(grpo, flags)
    example = main.train[0].example.columns
    [whole, cut_off] = main.reward([example["refs"][0]] * 2, [example, example | {"truncated": True}], [])["reward"]
    assert whole > cut_off

    results = train(grpo, flags, lora_rank=0, xe_steps=20, eval_every=20, rl_steps=0)
    references = [prompt.example.refs for prompt in main.held_out["test"]]
    scorer = CiderScorer()
    for text, refs in zip(texts("run"), references, strict=True):
        scorer += (text, refs)
    assert results["after_rl"]["test"]["cider_d"] == pytest.approx(100 * scorer.compute_score()[0], abs=1e-2)


def test_predictions_for_a_coco_image_list_have_its_ids(flags):
    train(grpo, flags, rl_steps=0)
    Path("info.json").write_text(json.dumps({"images": [{"id": 70 + n, "file_name": f"{n}.png"} for n in range(3)]}))
    grpo.main(grpo.Args(init="run/best.pt", predict="info.json", photos="photos", run_dir="new"))
    expected = [{"image_id": 70 + n, "caption": text} for n, text in enumerate(texts("new"))]
    assert json.loads(Path("new/coco_results.json").read_text()) == expected and len(expected) == 3


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "what?"}]}]


LAYOUTS = {
    "column": lambda photo: {"prompt": "what?", "image": photo},
    "placeholder": lambda photo: {"prompt": user({"type": "image"}), "images": [photo]},
    "part": lambda photo: {"messages": user({"type": "image", "image": photo})},
    "url part": lambda photo: {"messages": user({"type": "image_url", "image_url": {"url": photo}})},
    "parquet": lambda photo: {"prompt": "what?", "image": {"bytes": Path(photo).read_bytes(), "path": "gone.png"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_prompt_gets_its_photo_and_a_photo_stays_in_one_split(flags, layout, monkeypatch):
    rows = [LAYOUTS[layout](photo) | {"n": n % 12} for n, photo in enumerate(2 * PHOTOS)]
    data = Path("prompts.parquet" if layout == "parquet" else "prompts.jsonl").absolute()
    if layout == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    else:
        write_jsonl(data, rows)
    model = Path(flags["model"]).absolute()
    monkeypatch.chdir("photos")  # paths start at the data, and not here
    main = main_locals(grpo, without(flags, "photos") | {"data": data, "model": model, "reward_fn": letters})

    splits = [main.train, *main.held_out.values()]
    assert sum(len({prompt.example.columns["n"] for prompt in split}) for split in splits) == 12
    photo = noise_photo(main.train[0].example.columns["n"])
    expected = main.subwords.processor(text="<turn>user:<image>what?</turn><turn>assistant:", images=photo)
    for name in ("input_ids", "pixel_values"):
        assert torch.equal(main.train[0].inputs()[name][0], torch.as_tensor(expected[name][0]))


def test_photos_need_no_captions(flags):
    results = train(grpo, without(flags, "data"), reward_fn=letters, rl_steps=1)
    assert "cider_d" not in results["after_rl"]["test"] and texts("run")


def test_a_model_that_sees_also_trains_on_text_alone(flags):
    tokenizer = transformers.AutoTokenizer.from_pretrained("llava")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained("llava")
    write_jsonl(Path("text.jsonl"), [{"prompt": "a" * n, "image": "debian:12"} for n in range(1, 12)])
    reward = lambda texts, _: list(map(len, map(set, texts)))  # noqa: E731
    train(grpo, without(flags, "photos"), data="text.jsonl", reward_fn=reward)
    assert not same(weights("run/last.pt"), weights("run/xe.pt"))


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:99])])
def test_a_missing_or_damaged_photo_is_named_before_training(flags, refusal, damage):
    damage(Path("photos/7.png"))
    assert "7.png" in refusal(grpo, flags)
    write_jsonl(Path("prompts.jsonl"), list(map(LAYOUTS["column"], PHOTOS)))
    assert "7.png" in refusal(grpo, without(flags, "photos") | {"data": "prompts.jsonl"})
    assert not Path("run").exists()


def test_a_model_that_cannot_see_is_refused(flags, refusal):
    assert "vision-language" in refusal(grpo, flags | {"model": tiny_hugging_face("llama", "llama")})


@pytest.mark.parametrize("script", [scst, beam_baseline])
def test_the_captioning_scripts_refuse_such_a_model_and_their_help_points_to_grpo(script, refusal, capsys):
    assert "--help" in refusal(script, {"model": "HuggingFaceTB/SmolVLM-256M-Instruct"})
    sys.argv = ["script.py", "--help"]  # `refusal` puts the real one back
    with pytest.raises(SystemExit):
        launch(script.main, script.Args)
    assert "examples/grpo.py" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(5))
def test_cider_d_on_strings_is_the_coco_scorers_with_the_training_frequencies(seed):
    rng = random.Random(seed)

    def captions(count, words):
        return [" ".join(rng.choices(words, k=rng.randint(1, 9))) for _ in range(count)]

    training = [captions(rng.randint(1, 4), "abcde") for _ in range(20)]
    refs = [captions(rng.randint(1, 4), "abcdefg") for _ in range(20)]  # as many, since the scorer counts these
    candidates = [*captions(19, "abcdefgh"), ""]
    frequencies = CiderScorer()
    scorer = CiderScorer()
    for candidate, its_refs, its_training in zip(candidates, refs, training, strict=True):
        frequencies += (candidate, its_training)
        scorer += (candidate, its_refs)
    frequencies.compute_doc_freq()
    scorer.document_frequency = frequencies.document_frequency

    written = [f" {candidate.upper()} ." for candidate in candidates]
    ours = TextCiderD(training)(written, [{"refs": group} for group in refs])
    assert ours == pytest.approx(scorer.compute_cider(), abs=1e-4)
