"""Every reader of text, on files as people save them and on damaged ones."""

import gzip
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from captions.loading import read_captions, read_pairs, read_questions

from common import files
from common.captions import features
from common.codraw.data import GameReader
from common.errors import InputError
from common.pairs.word_vectors import load_word_vectors

from helpers import write_jsonl

TEXTS = ['un café; très "bon", non', "一只狗在跑", "कुत्ता दौड़ता है"]
SCENE = "1,s_3s.png,1,3,0,467,24,2,1"


def lines(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)) + "\n" for row in rows)


def document(value):
    return json.dumps(value, ensure_ascii=False, indent=1)


def vectors(path):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(6, 2))
    table.scale = 1
    load_word_vectors(table, path, ["café", "狗"])
    return table.weight.tolist()


def read_games(path):
    return GameReader().read_splits(path)


def read_scenes(path):
    return GameReader(need_output=False).read_examples(path)


IMAGES = [
    {"id": n, "imgid": n, "filename": f"{n}.jpg", "split": "val", "sentences": [{"raw": t}]}
    for n, t in enumerate(TEXTS)
]
QUESTIONS = [{"context": f"{t} 1889", "answer": "1889", "question": t} for t in TEXTS]
PARAGRAPHS = [
    {"context": t, "qas": [{"id": t, "question": t, "answers": [{"text": t[:2], "answer_start": 0}]}]} for t in TEXTS
]
HOTPOT = [{"question": t, "answer": "no", "context": [["T", [t, "x"]]], "supporting_facts": [["T", 0]]} for t in TEXTS]
GAMES = {
    f"dev_{n}": {"abs_t": SCENE, "dialog": [{"msg_t": t, "abs_b": "", "abs_d": SCENE}]} for n, t in enumerate(TEXTS)
}
NOTES = [{"image_id": n, "caption": t} for n, t in enumerate(TEXTS)]
QUOTED = [t.replace('"', '""') for t in TEXTS]
FLICKR = lines(f"{n}.jpg#0\t{t}" for n, t in enumerate(TEXTS))
CODENN = lines(f"1\t{n}\t{t}\tselect\\n1\t0" for n, t in enumerate(TEXTS))
FORMATS = {  # a reader, and its files, of which it is given the first
    "captions jsonl": (read_captions, {"a.jsonl": lines({"id": n, "refs": [t]} for n, t in enumerate(TEXTS))}),
    "karpathy": (read_captions, {"a.json": document({"images": IMAGES})}),
    "coco": (read_captions, {"a.json": document({"images": IMAGES, "annotations": NOTES})}),
    "flickr": (read_captions, {"a.txt": FLICKR, "Flickr_8k.devImages.txt": "0.jpg\n2.jpg\n"}),
    "csv": (read_captions, {"a.csv": lines(["image,caption", *(f'{n}.jpg,"{t}"' for n, t in enumerate(QUOTED))])}),
    "pairs jsonl": (read_pairs, {"a.jsonl": lines({"src": t, "refs": [t], "split": "valid"} for t in TEXTS)}),
    "parallel": (read_pairs, {"a.src": lines(TEXTS), "a.tgt": lines(TEXTS[::-1])}),
    "codenn": (read_pairs, {"a.txt": CODENN, "ref.txt": "1\ta\n1\tb\n"}),
    "codesearchnet": (read_pairs, {"a.jsonl": lines({"code_tokens": [t], "docstring_tokens": [t]} for t in TEXTS)}),
    "questions jsonl": (read_questions, {"a.jsonl": lines(QUESTIONS)}),
    "squad": (read_questions, {"a.json": document({"data": [{"paragraphs": PARAGRAPHS}]})}),
    "hotpotqa": (read_questions, {"a.json": document(HOTPOT)}),
    "src and tgt": (read_questions, {"src.txt": lines(TEXTS), "tgt.txt": lines(TEXTS[::-1])}),
    "word vectors": (vectors, {"a.vec": "2 2\ncafé 1 2\n狗 3 4\n"}),
    "games": (read_games, {"a.json": document({"data": GAMES})}),
    "scenes": (read_scenes, {"a.txt": lines([SCENE, {"abs_t": SCENE, "id": "狗"}])}),
}  # fmt: skip
SAVED_AS = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "Windows line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "old Mac line ends": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "joined files": lambda text: b"".join(gzip.compress(line.encode("utf-8-sig")) for line in text.splitlines(True)),
}
every_format = pytest.mark.parametrize("name", FORMATS)


def read(name, save=str.encode):
    reader, contents = FORMATS[name]
    for file, text in contents.items():
        Path(file).write_bytes(save(text))
    return reader(Path(next(iter(contents))))


def plain(value, skip=()):
    if isinstance(value, dict):
        return {key: plain(x, skip) for key, x in value.items() if key not in skip}
    if isinstance(value, list | tuple):
        return [plain(x, skip) for x in value if not isinstance(x, dict) or x.get("src", x.get("context")) != ""]
    return value.tolist() if hasattr(value, "tolist") else value


@every_format
def test_however_it_is_saved_it_reads_the_same(name):
    clean = read(name)
    assert "कुत्ता" in str(clean) or name in ("word vectors", "scenes")
    for how, save in SAVED_AS.items():
        assert plain(read(name, save)) == plain(clean), how
    spaced = read(name, lambda text: ("\n" + text.replace("\n", "\n\n")).encode())  # ids may be line numbers
    assert plain(spaced, ["id"]) == plain(clean, ["id"])


@every_format
@pytest.mark.parametrize("encoding", ["gb18030", "utf-16-le", "utf-32"])
def test_another_encoding_is_named(name, encoding):
    with pytest.raises(InputError, match="Save the file as UTF-8"):
        read(name, lambda text: text.encode(encoding))


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"parallel", "src and tgt"}))
def test_a_title_is_skipped_above_a_header_and_else_refused(name):
    try:
        titled = read(name, lambda text: f"My data; 2024\n{text}".encode())
    except InputError:
        assert name != "csv"
    else:
        assert plain(titled) == plain(read(name))


def damage(rng, data):
    a, b = sorted(rng.choices(range(len(data) + 1), k=2))
    junk = rng.choice(
        [b"null", b"[]", b"{}", b"7", b'"', b"\t", b",", b"\n", b"-1e999", b'"x"', b"\xff", b"true", b"[[1]]"]
    )
    options = data[:a], data[:a] + data[b:], data[:a] + junk + data[a:], data[:b] + data[a:], gzip.compress(data)[:a]
    return rng.choice(options)


def mutate(rng, value):
    """One value somewhere inside is lost, or becomes one of another kind."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate(rng, value[key])
        if rng.random() < 0.05:
            del value[key]
        return value
    return rng.choice([None, 7, -1.5, True, "", "x", [], {}, [[]], [None], {"a": 1}, ["a", "b"]])


@every_format
def test_damage_gives_only_clear_errors(name):
    rng, refused = random.Random(0), 0

    def spoil(text):
        if text[0] in "[{" and rng.random() < 0.6:
            records = [json.loads(text)] if "\n " in text else list(map(json.loads, text.splitlines()))
            return "\n".join(
                json.dumps(mutate(rng, r) if rng.random() < 1 / len(records) else r) for r in records
            ).encode()
        return damage(rng, text.encode())

    for _ in range(100):
        try:
            read(name, spoil)
        except InputError as error:
            assert any(file in str(error) for file in FORMATS[name][1])
            refused += 1
    assert refused > 10


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_features_give_only_clear_errors(save):
    save("clean.npz", ids=["a", "b"], features=np.ones((2, 3)))
    rng, refused = random.Random(0), 0
    for _ in range(300):
        Path("a.npz").write_bytes(damage(rng, Path("clean.npz").read_bytes()))
        try:
            assert [row().shape for row in features.open_index(Path("a.npz")).values()] == [(3,)] * 2
        except InputError as error:
            refused += "a.npz" in str(error)
    assert refused > 200


def test_limits(monkeypatch):
    def pair(extra):
        return f'{{"src": "a", "refs": ["b"], "x": {extra}}}\n'

    Path("a.jsonl").write_text(pair("[" * 99 + "]" * 99))
    assert read_pairs(Path("a.jsonl"))
    cases = {
        pair("[" * 100 + "]" * 100): "nested over 100", pair("[" * 10**6): "line 1: .*recursion depth",
        pair(1) + pair(f'"{"x" * 10**7}"'): "line 2: longer than 10,000,000", "x" * (10**7 + 1): "line 1: longer than",
    }  # fmt: skip
    for text, message in cases.items():
        Path("a.jsonl").write_text(text)
        with pytest.raises(InputError, match=message):
            read_pairs(Path("a.jsonl"))
    write_jsonl(Path("a.jsonl"), [{"id": "x.jpg", "refs": ["a " * 5001]}])
    with pytest.raises(InputError, match=r"image x\.jpg: a text of over 10,000"):
        read_captions(Path("a.jsonl"))
    for module in (files, features):
        monkeypatch.setattr(module, "MOST_UNPACKED", 2**24)
    Path("a.gz").write_bytes(gzip.compress(b" " * (2**24 + 1), 1))
    np.savez_compressed("a.npz", ids=["a"], features=np.zeros((1, 2**21)))
    for reader, file in (
        (files.read_text, "a.gz"),
        (features.open_index, "a.npz"),
    ):
        with pytest.raises(InputError, match="unpacks to over 16,777,216"):
            reader(Path(file))
    one_image = features.open_index(Path())["a"]
    with pytest.raises(InputError, match="unpacks to over 16,777,216"):
        features.Source(["a"], [one_image])[0]
