"""Text-to-text files, their words, and word vectors."""

import gzip
import json
import random
from pathlib import Path

import pytest
import torch

from a2c_seq2seq import Args
from common.data.text import join_words, looks_tokenized, split_words
from common.errors import InputError
from common.padding import END, FIRST_WORD, UNKNOWN
from common.pairs.build import build_networks, choose_sizes
from common.pairs.data import load_pairs
from common.pairs.files import read_pair_file, read_pairs

from helpers import write_jsonl

PAIRS = [(f'select "café {n % 3} from t{n % 4}', f"rows {n % 3} of t{n % 4} ?") for n in range(12)]
CPU = torch.device("cpu")


def load(data, **flags):
    return load_pairs(Args(data=str(data), **flags), None, CPU)


def write(layout, save=str.encode):
    folder = Path(layout)
    for split, pairs in {"train": PAIRS[:8], "valid": PAIRS[8:10], "test": PAIRS[10:]}.items():
        snippets = [
            {"code": f"'''{ref}'''", "code_tokens": src.split(), "docstring_tokens": ref.split()} for src, ref in pairs
        ]
        files = {
            "parallel": {f"{split}.src": [src for src, _ in pairs], f"{split}.tgt": [ref for _, ref in pairs]},
            "jsonl": {f"{split}.jsonl": [json.dumps({"src": src, "refs": [ref]}) for src, ref in pairs]},
            "codenn": {f"{split}.txt": [f"7\t{n}\t{ref}\t{src}\t0" for n, (src, ref) in enumerate(pairs)]},
            "codesearchnet": {f"{split}/python_{split}_0.jsonl.gz": map(json.dumps, snippets)},
        }
        for name, lines in files[layout].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            data = save("\n".join(lines) + "\n")
            (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return folder


@pytest.mark.parametrize("layout", ["parallel", "jsonl", "codenn", "codesearchnet"])
@pytest.mark.parametrize(
    "save",
    [lambda s: s.replace("\n", "\r\n").encode("utf-8-sig"), lambda s: s.strip().encode("utf-16"),
     lambda s: f"{s}\n\n".encode()],
    ids=["windows", "utf-16", "blank lines at the end"],
)  # fmt: skip
def test_every_layout_gives_the_same_ids(layout, save):
    expected, data = load(write("parallel")), load(write(layout, save))
    assert data.description == expected.description
    assert data.source.decode(data.train.sources) == [src for src, _ in PAIRS[:8]]
    for ours, theirs in zip(
        (data.train, *data.held_out.values()), (expected.train, *expected.held_out.values()), strict=True
    ):
        assert torch.equal(ours.sources, theirs.sources) and torch.equal(ours.refs, theirs.refs)


def test_only_a_newline_ends_a_line_and_a_blank_one_takes_its_partner_along():
    folder = write("parallel")
    (folder / "test.src").write_text("a\u2028b\x0cc\n\nd\ne\n")
    (folder / "test.tgt").write_text("1\n2\n \n4\n")
    examples = load(folder).held_out["test"].examples
    assert [(e["id"], e["src"], e["refs"]) for e in examples] == [(1, "a\u2028b\x0cc", ["1"]), (4, "e", ["4"])]


def test_two_aligned_files_are_enough():
    Path("mine.src").write_text("".join(f"a {n}\n" for n in range(50)))
    Path("mine.tgt").write_text("".join(f"b {n}\n" for n in range(50)))
    data = load("mine.src")
    splits = [[example["id"] for example in split.examples] for split in (data.train, *data.held_out.values())]
    assert list(map(len, splits)) == [40, 5, 5] and sorted(n for split in splits for n in split) == [*range(1, 51)]


def test_targets_are_cut_and_lose_rare_words_while_references_keep_them():
    write_jsonl(Path("a.jsonl"), [{"src": "x", "refs": [f"a <unk> w{n} a"]} for n in range(20)])
    train = load("a.jsonl", max_length=3).train
    assert train.targets[0, 0].tolist() == [FIRST_WORD, UNKNOWN, UNKNOWN]
    assert train.refs[0, 0].tolist() == [FIRST_WORD, FIRST_WORD + 1, FIRST_WORD + 2, FIRST_WORD, END]


def test_codenn_references_are_joined_by_id():
    Path("dev.txt").write_text('1\t10\ttitle "a\tselect\\n1\t0\n2\t20\ttitle b\tselect 2\t0\n')
    Path("ref.txt").write_text("20\tb1\n10\ta1\n20\tb2\n")
    assert read_pair_file(Path("dev.txt")) == [
        {"id": "10", "src": "select\n1", "refs": ["a1"]}, {"id": "20", "src": "select 2", "refs": ["b1", "b2"]},
    ]  # fmt: skip


def test_plain_text_is_split_at_punctuation_and_comes_back_whole():
    words = [word.strip("\uffed") for word in split_words("Hi, it's f(x).", False)]
    assert " ".join(words) == "Hi , it ' s f ( x ) ."
    assert not looks_tokenized(["Hello, world."]) and looks_tokenized(["hello , world ."])
    assert not looks_tokenized(["一只狗在草地上跑"])
    rng = random.Random(0)
    for text in ("".join(rng.choices([*"aB1_ .,(-'é狗", "कुत्ता", "<unk>"], k=10)) for _ in range(2000)):
        assert join_words(split_words(text, False), False) == " ".join(text.split())


@pytest.mark.parametrize("header", ["", "3 2\n"], ids=["glove", "word2vec"])
def test_word_vectors_start_the_actor_and_the_critic(header):
    Path("vectors.txt").write_text(f"{header}select 1 2 \nrows 3 4\nselect all 5 6\n")
    data = load(write("parallel"))

    def build(**flags):
        args = Args(**{"embed_width": 2, "source_vectors": "vectors.txt", "target_vectors": "vectors.txt"} | flags)
        return build_networks(args, choose_sizes(args, None), data.source, data.target, None, CPU)

    networks = build(init_range=0.01)
    for model in (networks.generator, networks.critic):
        for words, side, word, vector in (
            (model.encoder.words, data.source, "select", [1, 2]), (model.words, data.target, "rows", [3, 4]),
        ):  # fmt: skip
            assert words(torch.tensor(FIRST_WORD + side.words.index(word))).tolist() == pytest.approx(vector)
            assert (words.weight.abs() > 0.01).sum() == 2
        assert 0.009 < model.from_word.weight.abs().max() <= 0.01
    with pytest.raises(InputError, match="Set --embed-width 2"):
        build(embed_width=4)
    Path("vectors.txt").write_text("select 1 nan\n")
    with pytest.raises(InputError, match="line 1"):
        build()


def test_the_real_data_sets_load_whole(real_data):
    sizes = {"multi30k_de_en": (29000, 1014, 1000), "staqc_sql": (25451, 2000, 2000), "codenn_sql": (5450, 500, 500)}
    for name, expected in sizes.items():
        splits = read_pairs(real_data / name)
        assert tuple(len(splits[split]) for split in ("train", "valid", "test")) == expected
    for name in ("codenn_sql/dev/dev.txt", "staqc_sql/codenn_dev.jsonl"):
        assert [len(example["refs"]) for example in read_pair_file(real_data / name)] == [3] * 111
