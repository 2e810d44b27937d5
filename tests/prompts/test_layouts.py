"""Rows in the layouts of other projects, and what the model reads for each. docs/prompts.md has the same table."""

import base64
import json
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.data.choose_subwords import choose_subwords
from common.errors import InputError
from common.prompts.encoding import encode_prompts
from common.prompts.files import read_file, read_inputs

from helpers import write_jsonl


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(":", 1), strict=True)) for turn in turns]


def sharegpt(*turns):
    return [dict(zip(("from", "value"), turn.split(":", 1), strict=True)) for turn in turns]


def read(rows, fields=(), system=None, photos=None, name="rows.jsonl"):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    else:
        write_jsonl(Path(name), rows)
    return [found.example for found in read_file(name, photos, fields, system, "--data")]


@pytest.fixture(scope="module")
def model_reads(model_folders):
    """An example's turns as the model reads them, where * is a photo."""
    subwords = {kind: choose_subwords(folder, None, sees=kind == "photos") for kind, folder in model_folders.items()}

    def turns(example):
        [prompt] = encode_prompts([example], subwords["photos" if example.photos else "text"], None, 4, "test")
        text = prompt.subwords.as_read(prompt.ids).replace("<image>" * 4, "*")
        return text.removeprefix("<turn>system:be kind</turn>").replace("<turn>", "").split("</turn>")

    return turns


ASKED = ["user:why?", "assistant:"]
WITH_SYSTEM = ["system:b", *ASKED]
WITH_HISTORY = ["system:b", "user:hi", "assistant:ho", *ASKED]
VERL = {
    "data_source": "sums",
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "so"},
    "extra_info": {"split": "train", "index": 0, "question": "why"},
}
TEXT_LAYOUTS = {
    "trl standard": ({"prompt": "why?", "completion": "so"}, ASKED, ["so"]),
    "trl conversational": ({"prompt": chat("user:why?"), "completion": chat("assistant:so")}, ASKED, ["so"]),
    "trl messages": ({"messages": chat("user:why?", "assistant:so")}, ASKED, ["so"]),
    "trl preference": ({"prompt": "why?", "chosen": "so", "rejected": "no"}, ASKED, []),
    "trl unwanted": ({"prompt": "why?", "completion": "no", "label": False}, ASKED, []),
    "open-r1": ({"source": "amc", "problem": "why?", "solution": "as", "answer": "so"}, ASKED, []),
    "open-r1 with traces": ({"problem": "why?", "messages": chat("user:why?", "assistant:so")}, ASKED, ["so"]),
    "verl": ({"prompt": chat("system:b", "user:why?")} | VERL, WITH_SYSTEM, []),
    "llama-factory alpaca": (
        {"instruction": "why?", "input": "", "output": "so", "system": "b", "history": [["hi", "ho"]]},
        WITH_HISTORY,
        ["so"],
    ),
    "alpaca with its text": (
        {"instruction": "say", "input": "a", "output": "so", "text": "task: say input: a reply: so"},
        ["user:say\na", "assistant:"],
        ["so"],
    ),
    "llama-factory sharegpt": ({"conversations": sharegpt("human:why?", "gpt:so"), "system": "b"}, WITH_SYSTEM, ["so"]),
    "ms-swift messages": ({"messages": chat("system:b", "user:why?"), "solution": "so"}, WITH_SYSTEM, ["so"]),
    "ms-swift query": (
        {"system": "b", "query": "why?", "response": "so", "history": [["hi", "ho"]]},
        WITH_HISTORY,
        ["so"],
    ),
    "ms-swift exchanges": (
        {"system": "b", "conversation": [{"human": "hi", "assistant": "ho"}, {"human": "why?", "assistant": "so"}]},
        WITH_HISTORY,
        ["so"],
    ),
    "docvqa": ({"question": "why?", "question_types": ["form"], "answers": ["so", "no"]}, ASKED, ["so", "no"]),
    "llava without a photo": ({"id": "a", "conversations": sharegpt("human:why?", "gpt:so")}, ASKED, ["so"]),
}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize("layout", TEXT_LAYOUTS)
def test_a_layout_of_text(layout, name, model_reads):
    row, turns, refs = TEXT_LAYOUTS[layout]
    [example] = read([row], name=name)
    assert (model_reads(example), example.refs) == (turns, refs)
    assert all(example.columns[column] == value for column, value in row.items())


A, B = "photos/0.png", "photos/1.png"
PARTS = [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}]
PHOTO_LAYOUTS = {
    "trl image": ({"prompt": chat("user:why?"), "image": A}, "*why?", [A]),
    "trl parts": ({"prompt": [{"role": "user", "content": PARTS}], "images": [B]}, "a*b", [B]),
    "openai parts": (
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": B}}, PARTS[0]]}]},
        "*a",
        [B],
    ),
    "verl": ({"prompt": chat("user:<image>why?"), "images": [{"image": A}]} | VERL, "*why?", [A]),
    "llama-factory alpaca": ({"instruction": "<image>why?", "input": "", "output": "so", "images": [A]}, "*why?", [A]),
    "ms-swift": ({"messages": chat("user:a <image> b <image>?"), "images": [B, A]}, "a * b *?", [B, A]),
    "llava": ({"id": "a", "image": A, "conversations": sharegpt("human:<image>\nwhy?", "gpt:so")}, "*why?", [A]),
    "numbered columns": ({"question": "why?", "image_2": A, "image_1": B, "image_3": None}, "**why?", [B, A]),
}


@pytest.mark.parametrize("layout", PHOTO_LAYOUTS)
def test_a_layout_of_photos(layout, model_reads, photos):
    row, content, paths = PHOTO_LAYOUTS[layout]
    [example] = read([row])
    assert model_reads(example) == [f"user:{content}", "assistant:"]
    assert example.photos == list(map(Path, paths))


@pytest.mark.parametrize("column", ["img", "Image", "filename", "path", "image_url", "anything", "input"])
def test_photos_are_found_by_their_values(column, photos):
    Path(A).rename("photos/0.jfif")
    [example] = read([{"prompt": "why?", column: "photos/0.jfif", "title": "a b"}])
    assert example.photos == [Path("photos/0.jfif")]


@pytest.mark.parametrize("form", ["bytes", "raw bytes", "data uri", "base64", "file address", "accents"])
def test_every_way_to_give_a_photo_gives_its_pixels(form, photos):
    content = Path(A).read_bytes()
    Path(unicodedata.normalize("NFD", "café 1.png")).write_bytes(content)
    value = {
        "bytes": {"bytes": content, "path": None},
        "raw bytes": content,
        "data uri": f"data:image/png;base64,{base64.b64encode(content).decode()}",
        "base64": base64.b64encode(content).decode(),
        "file address": Path(unicodedata.normalize("NFD", "café 1.png")).absolute().as_uri(),
        "accents": unicodedata.normalize("NFC", "café 1.png"),
    }[form]
    [example] = read([{"prompt": "why?", "x": value}], name="rows.parquet")
    assert [photo.read_bytes() for photo in example.photos] == [content]


def test_an_unknown_column_of_sentences_is_not_dropped_from_a_caption_file(photos):
    rows = [{"image": "3.png", "ask": "why is it so?", "refs": ["so"]}]
    with pytest.raises(InputError, match="ask: 'why is it so"):
        read(rows, photos="photos")
    assert read(rows, ("src=ask",), photos="photos")[0].columns["src"] == "why is it so?"
    assert read(rows, ("src=",), photos="photos")[0].columns["src"].startswith("Describe this photo")


def test_cocos_annotations_are_a_caption_file(photos):
    images = [{"id": 7, "file_name": "3.png", "date_captured": "2013-11-14 17:02:52"}]
    notes = [{"image_id": 7, "caption": caption} for caption in ("a dog runs fast", "a dog")]
    Path("coco.json").write_text(json.dumps({"images": images, "annotations": notes}))
    [example] = read_inputs("coco.json", (), None, "photos")
    assert (example.id, example.photos, example.refs) == (7, [Path("photos/3.png")], ["a dog runs fast", "a dog"])


def test_fields_name_a_column_of_ids_below_photos(photos):
    rows = [{"question": "why?", "picture_number": 3}]
    with pytest.raises(InputError, match=r"--fields photos=COLUMN[\s\S]*picture_number: 3"):
        read(rows, photos="photos")
    assert read(rows, ("photos=picture_number",), photos="photos")[0].photos == [Path("photos/3.png")]


@pytest.mark.parametrize(
    ("row", "named", "fields", "content"),
    [
        ({"context": "c", "question": "why?"}, "context or question", ("src=context", "src=question"), "c\nwhy?"),
        ({"question": "why?", "choices": ["a", "b"]}, "choices", ("src=question", "src=choices"), "why?\na\nb"),
        ({"question": "why?", "text": "a tale"}, "question or text", ("src=text", "src=question"), "a tale\nwhy?"),
        ({"source": "aops", "task": "why is it?"}, "task: 'why is it", ("src=task",), "why is it?"),
        ({"source": "cup of 99", "task": "why is it all so?"}, "task: ", ("src=task",), "why is it all so?"),
        ({"chosen": chat("user:why?", "assistant:so")}, "chosen: ", ("src=chosen",), "why?"),
        ({"prompt": "why?", "before": A, "after": B}, "before and after", ("photos=before", "photos=after"), "**why?"),
        ({"ask": "why is it?", "image": A}, "ask: 'why is it", ("src=ask",), "*why is it?"),
        ({"q": "why?", "answer": "so", "image": A}, "q: 'why", ("src=q",), "*why?"),
        ({"texts": [{"user": "why?", "assistant": "so"}], "images": [A]}, "texts: ", ("src=texts",), "*why?"),
        ({"prompt": "why?", "image": "gone.png"}, "no photo 'gone.png'", ("photos=",), "why?"),
        ({"prompt": "why?", "image": "https://example.invalid/a"}, "nothing is downloaded", ("photos=",), "why?"),
        ({"prompt": "why?", "videos": ["a.mp4"]}, '"videos"', ("photos=",), "why?"),
        ({"prompt": "why?", "history": "none"}, '"history"', ("history=",), "why?"),
    ],
)
def test_a_doubt_is_refused_with_a_flag_that_works(row, named, fields, content, model_reads, photos):
    with pytest.raises(InputError, match=named):
        read([row])
    assert model_reads(read([row], fields)[0]) == [f"user:{content}", "assistant:"]


@pytest.mark.parametrize("column", ["source", "src"])
def test_a_column_that_says_where_a_row_came_from_is_not_the_prompt(column):
    rows = [
        {column: ["old_exams", "https://a.invalid/forum"][n % 2], "question": f"what is {n} plus one?"}
        for n in range(6)
    ]
    assert [example.columns["src"] for example in read(rows)] == [row["question"] for row in rows]
    assert read([{column: "why?", "answer": "that is a long story"}])[0].columns["src"] == "why?"


def test_roles_are_read_in_any_case_and_damaged_messages_are_refused():
    assert read([{"conversations": sharegpt(" Human :why?", "GPT:so")}])[0].refs == ["so"]
    for messages in (sharegpt("human.:why?"), [{"from": "human"}], [{"role": "user", "content": [{"type": "video"}]}]):
        with pytest.raises(InputError, match="line 1"):
            read([{"prompt": messages}] * 2)


def test_a_row_of_a_table_that_lacks_its_reference_is_refused():
    Path("rows.csv").write_text("question,answer\nwhy?,so\nthe end\n")
    with pytest.raises(InputError, match="line 3 has 1 of 2 columns"):
        read_file("rows.csv", None, (), None, "--data")


def test_verls_answer_is_named_with_dots():
    assert read([{"prompt": chat("user:why?")} | VERL], ("refs=reward_model.ground_truth",))[0].refs == ["so"]


def test_system_makes_a_chat_and_keeps_a_rows_own_message():
    rows = [{"prompt": "why?"}, {"prompt": "why?", "system": "b"}]
    first, second = (example.columns["src_messages"] for example in read(rows, system="a"))
    assert (first, second) == (chat("system:a", "user:why?"), chat("system:a\n\nb", "user:why?"))


@pytest.mark.parametrize("content", ["<image><image>why?", "why?"])
def test_marks_and_photos_must_be_as_many(content, model_reads, photos):
    parts = [{"type": "image", "image": B}, {"type": "text", "text": content}]
    with pytest.raises(InputError, match=r"rows.jsonl, line 1: it has \d image parts or <image> marks, for 2 photos"):
        model_reads(read([{"prompt": [{"role": "user", "content": parts}], "image": A}] * 2)[0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "why so?\nwhy not?\n"),
        ("a.src", "why so?\nwhy not?\n"),
        ("a.json", json.dumps(["why so?", "why not?"])),
        ("a.csv", "Question;Answer\nwhy so?;a\nwhy not?;b\n"),
        ("anki.txt", "why so?\tit is\nwhy not?\tit is not\n"),
        ("codenn.txt", "1\t2\ta title\twhy so?\t0\n1\t3\ta title\twhy not?\t0\n"),
    ],
)
def test_the_formats_of_text_pairs_give_their_inputs(name, content):
    Path(name).write_text(content)
    assert [example.columns["src"] for example in read_inputs(name, (), None)] == ["why so?", "why not?"]
