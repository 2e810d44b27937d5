"""The same examples in every format and layout give the same batches, for each task."""

import csv
import gzip
import io
import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from captions.loading import read_captions, read_pairs, read_questions, whole

import a2c_seq2seq
import codraw_teller_rl
import discriminator_rl
import scst
from common.codraw.data import GameReader

from small_runs import main_locals

SIZES = {"train": 6, "valid": 2, "test": 2}
WORDS = ["dog", "cat's", '"big"', '12"', "a,b", "x;y", "p|q", "café", "狗", "[sic]", "{1}", "\\n", "NA", "7", "array("]


def printed(value):
    """A value as `datasets` hands it to pandas, whose to_csv then prints it."""
    if isinstance(value, dict):
        return {key: printed(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if value and all(type(item) is int for item in value):
        return np.array(value)
    array = np.empty(len(value), dtype=object)
    for n, item in enumerate(value):
        array[n] = printed(item)
    return array


def table(rows, delimiter=",", cell=printed):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([cell(value) for value in row.values()] for row in rows)
    return text.getvalue().encode()


def json_cell(value):
    return json.dumps(value) if isinstance(value, list | dict) else value


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


FORMATS = {
    "csv": table,
    "tsv": lambda rows: table(rows, "\t", json_cell),
    "csv.gz": lambda rows: gzip.compress(table(rows, ";", str)),
    "jsonl": json_lines,
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "parquet": parquet,
}


def layouts(splits):
    """Each layout's files, without their endings."""
    marked = [row | {"split": split} for split, rows in splits.items() for row in rows]
    halves = [(split, n, half) for split, rows in splits.items() for n, half in enumerate([rows[:1], rows[1:]])]
    return {
        "column": {"all": marked},
        "column in train": {"train": marked},
        "shards with a column": {"part-0": marked[:3], "part-1": marked[3:]},
        "files": {split.replace("valid", "dev"): rows for split, rows in splits.items()},
        "shards": {f"data/{split}-0000{n}-of-00002": rows for split, n, rows in halves},
        "folders": {f"{split}/{'ab'[n]}": rows for split, n, rows in halves},
    }


def every_way(splits, name):
    """Each format in half of the layouts, and so each layout in half of the formats."""
    for n, (ending, save) in enumerate(FORMATS.items()):
        for layout, files in list(layouts(splits).items())[n % 2 :: 2]:
            folder = Path(f"{name} {ending} {layout}")
            for file, rows in files.items():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / f"{file}.{ending}").write_bytes(save(rows))
            yield folder
    Path(f"{name}.json").write_text(json.dumps(splits))
    yield Path(f"{name}.json")
    yield save_to_disk(splits, Path(f"{name} saved"))


def save_to_disk(splits, folder):
    """The files that `datasets` writes, and the cache that its `map` leaves among them."""
    for split, rows in splits.items():
        (folder / split).mkdir(parents=True)
        for file, some in [("data-00000-of-00001.arrow", rows), ("cache-9af3.arrow", rows[:1])]:
            columns = pa.Table.from_pylist(some)
            with pa.ipc.new_stream(str(folder / split / file), columns.schema) as stream:
                stream.write_table(columns)
        (folder / split / "dataset_info.json").write_text('{"description": "", "features": {}}')
        (folder / split / "state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    (folder / "dataset_dict.json").write_text(json.dumps({"splits": list(splits)}))
    return folder


def sentence(rng):
    words = rng.choices(WORDS, k=rng.randint(1, 14))
    return "".join(word + rng.choice("     \n") for word in words) + "dog"


def caption(rng, n):
    return {"id": f"{n}.jpg", "refs": [sentence(rng) for _ in range(rng.randint(1, 3))]}


def pair(rng, n):
    return {"src": sentence(rng), "refs": [sentence(rng) for _ in range(rng.randint(1, 3))]}


def question(rng, n):
    before = f"{sentence(rng)} cat "  # the answer occurs twice, so its offset matters
    return {"context": f"{before}cat {n}", "question": sentence(rng), "answer": "cat", "answer_start": len(before)}


def game(rng, n):
    scenes = [f"1,s_3s.png,1,3,0,{rng.randrange(500)},24,2,1" for _ in range(3)]
    dialog = [{"msg_t": sentence(rng), "abs_b": scenes[k], "abs_d": scenes[k + 1], "peeked": k == 1} for k in (0, 1)]
    return {"id": f"game{n}", "abs_t": scenes[2], "dialog": dialog}


def numbered(refs, name):
    return {f"{name}{n + 1}": ref for n, ref in enumerate([*refs, None, None][:3])}


def hugging_face_answers(e):
    answers = {"text": [e["answer"], "other"], "answer_start": [e["answer_start"], 0]}
    return [{"context": e["context"], "question": e["question"], "answers": answers}]


def tensors(value):
    if isinstance(value, torch.Tensor):
        return [value.tolist()]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return []


def loaded(script, path, **flags):
    return main_locals(script, {"data": str(path), "min_count": 1, "width": 4, "cuda": False} | flags).data


def batches(data):
    return [tensors(vars(whole(split))) for split in (data.train, data.valid, data.test)]


def caption_batches(path):
    return batches(loaded(scst, path, features=("features.npz",)))


def pair_batches(path):
    return batches(loaded(a2c_seq2seq, path, embed_width=4, critic_width=4))


def question_batches(path):
    return batches(loaded(discriminator_rl, path, embed_width=4, discriminator_width=4))


def game_batches(path):
    data = loaded(codraw_teller_rl, path, embed_width=4, tag_width=2, drawer_width=4)
    parts = [data.train.examples, data.other_half, data.valid.examples, data.test.examples]
    return data.fingerprint, [[game["id"] for game in part] for part in parts]


# An example, its batches, and the rows that other people's column names make of it.
TASKS = {
    "captions": (caption, caption_batches, lambda e: [{"Image": e["id"], "Caption": ref} for ref in e["refs"]]),
    "pairs": (pair, pair_batches, lambda e: [{"Article": e["src"], "summary": e["refs"]}]),
    "questions": (question, question_batches, hugging_face_answers),
    "codraw": (game, game_batches, None),
}


def make_splits(make, seed):
    rng = random.Random(seed)
    numbers = iter(range(sum(SIZES.values())))
    return {split: [make(rng, next(numbers)) for _ in range(size)] for split, size in SIZES.items()}


@pytest.mark.parametrize("task", TASKS)
def test_every_format_and_layout_gives_identical_batches(task):
    make, load, rename = TASKS[task]
    np.savez("features.npz", ids=[f"{n}.jpg" for n in range(10)], features=np.eye(10))
    splits = make_splits(make, seed=0)
    Path("ours").mkdir()
    for split, rows in splits.items():
        Path(f"ours/{split}.jsonl").write_bytes(json_lines(rows))
    expected = load(Path("ours"))
    assert all(expected)

    for path in every_way(splits, "own"):
        assert load(path) == expected, path
    if rename:
        renamed = {split: [row for e in rows for row in rename(e)] for split, rows in splits.items()}
        for path in every_way(renamed, "usual"):
            assert load(path) == expected, path


@pytest.mark.parametrize(
    ("make", "read", "fields", "rename"),
    [
        (caption, read_captions, ["id=clip"], lambda e: {"clip": e["id"]} | numbered(e["refs"], "caption_")),
        (caption, read_captions, ["id=a.b", "refs=said.raw"],
         lambda e: {"a": {"b": e["id"]}, "said": [{"raw": ref, "n": [1, 20]} for ref in e["refs"]]}),
        (pair, read_pairs, ["src=t.de", "refs=t.en"], lambda e: {"n": 1, "t": {"de": e["src"], "en": e["refs"]}}),
        (pair, read_pairs, ["src=Page Text"], lambda e: {"Page Text": e["src"]} | numbered(e["refs"], "ref")),
        (question, read_questions, ["context=c.0", "question=q", "answer=a.text"],
         lambda e: {"c": [e["context"], "x"], "q": e["question"], "a": hugging_face_answers(e)[0]["answers"]}),
    ],
)  # fmt: skip
def test_fields_find_the_same_examples_in_every_format(make, read, fields, rename):
    for seed in range(8):
        examples = make_splits(make, seed)["train"]
        for ending, save in FORMATS.items():
            rows = list(map(rename, examples))
            if ending == "csv.gz":  # its writer would spell None out
                rows = [{name: value or "" for name, value in row.items()} for row in rows]
            Path(f"a.{ending}").write_bytes(save(rows))
            found = read(Path(f"a.{ending}"), tuple(fields))["train"]
            assert [{name: e[name] for name in examples[0]} for e in found] == examples, (seed, ending)


def test_fields_name_the_columns_of_games():
    rows = make_splits(game, 0)["train"]
    Path("a.jsonl").write_bytes(json_lines({"key": e["id"], "scene": e["abs_t"], "turns": e["dialog"]} for e in rows))
    games = GameReader(("id=key", "abs_t=scene", "dialog=turns")).read_examples("a.jsonl")
    assert [(e["id"], e["rounds"][1]["message"]) for e in games] == [(e["id"], e["dialog"][1]["msg_t"]) for e in rows]


def test_our_csv_has_the_bytes_that_datasets_writes():
    """The expected text is what to_csv of datasets 5.2 wrote for this row."""
    row = {"refs": ["it's", "b"], "answers": {"text": ["a", "b's"], "answer_start": [0, 200]}}
    assert table([row]).decode() == (
        "refs,answers\n"
        """"[""it's"" 'b']","{'text': array(['a', ""b's""], dtype=object), 'answer_start': array([  0, 200])}"\n"""
    )
