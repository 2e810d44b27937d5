"""What the model and the reward get in a run of grpo.py, and what is held out."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image

from common import load
from common.checkpoint import Checkpoint
from common.data.choose_subwords import choose_subwords
from common.errors import InputError
from common.prompts.data import load_prompts

from helpers import ROOT, read_jsonl, write_jsonl
from models.tiny_vision import noise_photo
from tiny_models import CHAT_TEMPLATE

LETTERS = "abcdefghij"
PHOTO = "<image>" * 4


def data(rows, name="rows.jsonl"):
    write_jsonl(Path(name), rows)
    return name


def questions(photos):
    return [{"prompt": f"{ask} {c}?", "image": path} for c, path in zip(LETTERS, photos, strict=True) for ask in "xy"]


def test_system_and_the_question_reach_the_model_and_are_shown_and_kept(run, capsys):
    rows = [{"source": "forum", "problem": f"what is {c}?", "solution": c} for c in LETTERS]
    seen = run(data=data(rows), system="b", xe_steps=1)
    expected = {f"<turn>system:b</turn><turn>user:what is {c}?</turn><turn>assistant:" for c in LETTERS}
    assert set(seen.texts) <= expected
    assert all(example["refs"] == [example["solution"]] and example["src_messages"] for example in seen.examples)
    printed = capsys.readouterr().out
    assert "with 0 photos" in printed and any(text in printed for text in expected) and "first reference" in printed

    seen = run(None, init="run/best.pt", predict=data([{"problem": "new"}]), run_dir="new")
    assert seen.texts == ["<turn>system:b</turn><turn>user:new</turn><turn>assistant:"]


def test_photos_keep_their_own_questions_and_answers(run, photos):
    rows = [row | {"image": Path(row["image"]).name, "refs": [row["prompt"][0]]} for row in questions(photos)]
    seen = run("photos", data=data(rows), photos="photos", prompt="{src} briefly")
    assert set(seen.texts) <= {f"<turn>user:{PHOTO}{row['prompt']} briefly</turn><turn>assistant:" for row in rows}
    by_prompt = {row["prompt"]: (Path("photos", row["image"]), row["refs"]) for row in rows}
    assert all((example["photo"], example["refs"]) == by_prompt[example["src"]] for example in seen.examples)
    assert len(read_jsonl(Path("run/predictions.jsonl"))) == 4


def test_a_prompt_without_the_question_is_only_for_bare_photos(run, photos):
    with pytest.raises(InputError, match=r"--prompt briefly: it needs .*\{src\}"):
        run("photos", data=data(questions(photos)), prompt="briefly")
    seen = run("photos", photos="photos", prompt="briefly")
    assert set(seen.texts) == {f"<turn>user:{PHOTO}briefly</turn><turn>assistant:"}


def test_the_prompt_wraps_a_text_part(run, photos):
    rows = [[{"type": "image", "image": path}, {"type": "text", "text": "why?"}] for path in photos]
    seen = run(
        "photos", data=data([{"prompt": [{"role": "user", "content": row}]} for row in rows]), prompt="a {src} b"
    )
    assert set(seen.texts) == {f"<turn>user:{PHOTO}a why? b</turn><turn>assistant:"}


def test_a_caption_beside_an_embedded_photo_is_its_reference(run, photos):
    rows = [{"image": {"bytes": Path(path).read_bytes()}, "text": f"a {c}"} for path in photos for c in "xy"]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    assert [example.refs for example in load_prompts("rows.parquet").test] == [["a x", "a y"]] * 2
    seen = run("photos", data="rows.parquet", reward_fn=None)
    assert all("describe this photo" in text for text in seen.texts)
    assert "cider_d" in seen.results["after_rl"]["test"]


def test_llavas_json_trains_on_its_replies(run, photos):
    turns = [{"from": "human", "value": "<image>\nwhy?"}, {"from": "gpt", "value": "so"}]
    Path("chats.json").write_text(json.dumps([{"id": path, "image": path, "conversations": turns} for path in photos]))
    seen = run("photos", data="chats.json", xe_steps=1, cider_weight=1.0)
    assert set(seen.texts) == {f"<turn>user:{PHOTO}why?</turn><turn>assistant:"}
    assert {tuple(example["refs"]) for example in seen.examples} == {("so",)}
    assert any("losses/xe_loss" in row for row in read_jsonl(Path("run/metrics.jsonl")))


def test_text_reaches_a_model_whose_template_reads_only_parts(run):
    seen = run("photos", data=data([{"prompt": f"say {c}"} for c in LETTERS]))
    assert set(seen.texts) <= {f"<turn>user:say {c}</turn><turn>assistant:" for c in LETTERS}
    assert any("can read photos, and gets none" in warning for warning in seen.results["warnings"])


def test_a_long_prompt_with_a_photo_is_refused_before_the_first_update(run, photos):
    rows = [row | {"split": "train"} for row in questions(photos)]
    rows[-1]["prompt"] = "why " * 30
    rows[0]["split"] = rows[1]["split"] = "test"
    rows[2]["split"] = rows[3]["split"] = "valid"
    with pytest.raises(InputError, match=r"line 20: with its photos it has \d+ tokens, of at most 100"):
        run("photos", data=data(rows), max_source_length=100)
    assert not Path("run/config.json").exists()


def test_flags_of_the_template_take_effect_with_init_or_are_refused(run, model_folders):
    shutil.copytree(model_folders["text"], "thinker")
    Path("thinker/chat_template.jinja").write_text(CHAT_TEMPLATE + "{% if thinks is not false %}think{% endif %}")
    rows = data([{"prompt": f"say {c}"} for c in LETTERS])
    assert all(text.endswith("think") for text in run("thinker", data=rows).texts)

    quiet = {"init": "run/best.pt", "template_options": ("thinks=False",)}
    assert all(text.endswith("assistant:") for text in run(None, data=rows, run_dir="quiet", **quiet).texts)
    assert all(text.endswith("assistant:") for text in run(None, predict=rows, run_dir="new", **quiet).texts)
    exported = transformers.AutoTokenizer.from_pretrained("quiet/model")
    text = exported.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False, add_generation_prompt=True)
    assert text == "<turn>system:be kind</turn><turn>user:a</turn><turn>assistant:"
    with pytest.raises(InputError, match="--prompt"):
        run(None, init="run/best.pt", predict=rows, prompt="b {src}", run_dir="other")


def test_processor_options_take_effect_with_a_checkpoint_or_are_refused(model_folders):
    first = choose_subwords(model_folders["photos"], None, sees=True)
    init = Checkpoint(Path("best.pt"), {"pretrained": first.description}, {}, {})
    changed = choose_subwords(None, init, sees=True, processor_options=("do_normalize=False",))
    assert first.processor.image_processor.do_normalize and not changed.processor.image_processor.do_normalize
    with pytest.raises(InputError, match="--processor-options"):
        choose_subwords(model_folders["text"], None, processor_options=("do_normalize=False",))


def test_generate_takes_photos_in_every_form(run, photos):
    run("photos", data=data(questions(photos)))
    opened = Image.open(photos[0])
    inputs = [(photo, "why?") for photo in (photos[0], Path(photos[0]), opened)]
    for photo in (photos[0], Path(photos[0]), opened):
        parts = [{"type": "image", "image": photo}, {"type": "text", "text": "why?"}]
        inputs.append([{"role": "user", "content": parts}])
    model = load("run/best.pt", max_length=8)
    assert len(set(model.generate(inputs))) == 1
    with pytest.raises(InputError, match=r"gone\.png"):
        model.generate(["gone.png"])


# What is held out


def photo_names(examples):
    return {photo.name for example in examples for photo in example.photos}


def test_equal_pixels_and_swapped_pairs_stay_in_one_split(photos):
    for path in photos:
        Image.open(path).save(path.replace(".png", ".bmp"))
    rows = [{"prompt": "why?", "image": path.replace("png", kind)} for path in photos for kind in ("png", "bmp")]
    pairs = [{"prompt": "why?", "images": photos[n : n + 2][::step]} for n in range(0, 10, 2) for step in (1, -1)]
    for found in (load_prompts(data(rows)), load_prompts(data(pairs))):
        stems = [{name[0] for name in photo_names(split)} for split in (found.train, found.valid, found.test)]
        assert all(stems) and sum(map(len, stems)) == 10


@pytest.mark.parametrize("with_data", [False, True])
def test_the_folders_of_photos_are_their_splits(with_data):
    names = {"train": ["a.png", "b.png"], "valid": ["c.png"], "test": ["d.png"]}
    rows = []
    for split, files in names.items():
        Path("photos", split).mkdir(parents=True)
        for file in files:
            noise_photo(ord(file[0])).save(Path("photos", split, file))
            rows.append({"prompt": "why?", "image": file})
    found = load_prompts(data(rows) if with_data else None, "photos")
    assert {split: sorted(photo_names(getattr(found, split))) for split in names} == names


def test_what_init_learned_from_is_not_scored_under_another_name(photos):
    first = load_prompts(None, "photos")
    init = Checkpoint(Path("best.pt"), first.description, {}, {})
    Path("copies").mkdir()
    for path in photos:
        Image.open(path).save(f"copies/{Path(path).stem}.bmp")
    rows = [{"prompt": "why?", "image": f"copies/{n}.bmp", "split": "test"} for n in range(10)]
    scored = load_prompts(data(rows), start=init, will_train=False).test
    assert {name[0] for name in photo_names(scored)} == {name[0] for name in photo_names(first.valid + first.test)}


def test_a_lone_test_file_is_scored_whole_and_never_trained_on(run):
    Path("folder").mkdir()
    data([{"prompt": f"say {c}"} for c in LETTERS], "folder/test.jsonl")
    with pytest.raises(InputError, match="no train split"):
        run(data="folder")
    run(data="folder", rl_steps=0)
    assert len(read_jsonl(Path("run/predictions.jsonl"))) == 10


def test_too_few_prompts_blame_no_init(run):
    with pytest.raises(InputError, match="too few") as error:
        run(data=data([{"prompt": "a"}, {"prompt": "b"}]))
    assert "--init" not in str(error.value)


@pytest.mark.parametrize("page", ["prompts.md", "language_models.md"])
def test_the_example_in_the_docs_runs(page, run):
    text = (ROOT / "docs" / page).read_text()
    Path("prompts.jsonl").write_text(text.split("```json\n")[1].split("```")[0])
    assert all("letter" in example for example in run(data="prompts.jsonl").examples)


# Runs of earlier releases


def older_run(description, **settings):
    description = {"task": "text to text", "settings": {"fields": []} | settings} | description
    return Checkpoint(Path("run/last.pt"), description, {}, {}, is_resumed=True)


def test_fingerprints_are_those_of_stored_runs(photos):
    """The values come from the release before prompts had their own reader."""
    chats = [{"messages": [{"role": "user", "content": c}, {"role": "assistant", "content": "so"}]} for c in LETTERS]
    assert load_prompts(data(chats)).fingerprint == "11e4cb6188aa3f09"
    rows = []
    for n, split in enumerate(["train", "valid", "test"]):
        Path(f"{n}.ppm").write_bytes(b"P6 1 1 255 " + bytes([n, n, n]))
        rows.append({"prompt": [{"role": "user", "content": [{"type": "image", "image": f"{n}.ppm"}]}], "split": split})
    assert load_prompts(data([row | {"refs": "so"} for row in rows])).fingerprint == "1e3632d9c1d5c11c"


@pytest.mark.parametrize(
    ("row", "has_splits", "cause"),
    [
        ({"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, False, "prefill"),
        ({"prompt": "a", "system": "b"}, True, 'dropped the column "system"'),
        ({"source": "forum", "problem": "what is it?"}, True, 'took the column "source"'),
    ],
)
def test_a_stopped_run_that_misread_its_data_is_told_the_cause(row, has_splits, cause):
    last = older_run({"splits": {"train": torch.tensor([])}} if has_splits else {})
    with pytest.raises(InputError, match=cause):
        load_prompts(data([row]), start=last)


def test_a_stopped_run_that_had_passed_over_a_column_source_resumes():
    rows = data([{"instruction": "say", "input": c, "source": "forum"} for c in LETTERS])
    first = load_prompts(rows)
    assert load_prompts(rows, start=older_run(first.description)).fingerprint == first.fingerprint
