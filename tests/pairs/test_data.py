"""Text-to-text files, their words, and word vectors."""

import gzip
import json
from functools import partial
from pathlib import Path

import pytest
import torch

import a2c_seq2seq as a2c
from common.errors import InputError
from common.metrics import bleu
from common.padding import END, FIRST_WORD, UNKNOWN
from common.pairs.evaluate import best_constant_output
from common.pairs.files import PairReader
from common.pairs.toy import toy_pairs

from helpers import write_jsonl
from small_runs import main_locals

PAIRS = [(f'select "café {n % 3} from t{n % 4}', f"rows {n % 3} of t{n % 4} ?") for n in range(12)]


def set_up(data, **flags):
    """The script's data and networks, just before it starts its run."""
    return main_locals(a2c, {"data": str(data), "cuda": False, "width": 8, "embed_width": 6} | flags)


def load(data, **flags):
    return set_up(data, **flags).data


def write(layout):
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
            data = ("\n".join(lines) + "\n").encode()
            (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return folder


@pytest.mark.parametrize("layout", ["jsonl", "codenn", "codesearchnet"])
def test_every_layout_gives_the_same_ids(layout):
    expected, data = load(write("parallel")), load(write(layout))
    assert (vars(data.source), vars(data.target)) == (vars(expected.source), vars(expected.target))
    assert list(map(data.source.text, data.train.sources)) == [src for src, _ in PAIRS[:8]]
    for ours, theirs in zip(
        (data.train, *data.held_out.values()), (expected.train, *expected.held_out.values()), strict=True
    ):
        assert ours.sources == theirs.sources and ours.refs == theirs.refs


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
    assert all(splits) and sorted(n for split in splits for n in split) == [*range(1, 51)]


def test_targets_are_cut_and_lose_rare_words_while_references_keep_them():
    write_jsonl(Path("a.jsonl"), [{"src": f"x {n}", "refs": [f"a <unk> w{n} a"]} for n in range(20)])
    batch = load("a.jsonl", max_length=3, min_count=2).train.batch([0])
    assert batch.targets[0, 0].tolist() == [FIRST_WORD, UNKNOWN, UNKNOWN]
    assert batch.refs[0, 0].tolist() == [FIRST_WORD, FIRST_WORD + 1, FIRST_WORD + 2, FIRST_WORD, END]


def test_codenn_references_are_joined_by_id():
    Path("dev.txt").write_text('1\t10\ttitle "a\tselect\\n1\t0\n2\t20\ttitle b\tselect 2\t0\n')
    Path("ref.txt").write_text("20\tb1\n10\ta1\n20\tb2\n")
    assert PairReader().read_examples(Path("dev.txt")) == [
        {"id": "10", "src": "select\n1", "refs": ["a1"]}, {"id": "20", "src": "select 2", "refs": ["b1", "b2"]},
    ]  # fmt: skip


def test_an_odd_example_costs_only_itself(monkeypatch):
    """Counted in the ids that are stored, and in those that the constant baseline compares."""
    compared = []
    bleu_counts = bleu.bleu_counts

    def counting(candidates, references):
        compared.append(references.numel())
        return bleu_counts(candidates, references)

    monkeypatch.setattr(bleu, "bleu_counts", counting)
    plain = toy_pairs()["train"][:300]
    odd = [plain[0] | {"refs": plain[0]["refs"] * 200}, plain[1] | {"refs": ["the " * 900]}, *plain[2:]]
    costs = []
    for examples in (plain, odd):
        held_out = [{"src": "x", "refs": ["y"], "split": name} for name in ("valid", "test")]
        write_jsonl(Path("a.jsonl"), [example | {"split": "train"} for example in examples] + held_out)
        data = load("a.jsonl", max_length=3)
        compared.clear()
        assert best_constant_output(data.train)
        costs.append((sum(len(row) for group in data.train.refs for row in group), sum(compared)))
    (plain_stored, plain_compared), (odd_stored, odd_compared) = costs
    assert odd_stored - plain_stored <= 200 * 12
    assert odd_compared <= 5 * plain_compared  # it reads at most 5 references of an example, and not 200
    assert data.train.batch([0, 2]).targets.shape == (2, 200, 3)
    assert data.train.batch([2, 3]).targets.shape == (2, 1, 3)


def test_the_constant_baseline_finds_the_text_that_most_references_share():
    refs = [["a b c d"]] * 30 + [["a"], ["a b"], ["a b c"]] * 4 + [["d c x y z"] * 40]
    write_jsonl(Path("a.jsonl"), [{"src": f"x {n}", "refs": some} for n, some in enumerate(refs)])
    assert best_constant_output(load("a.jsonl").train) == "a b c d"


def test_the_limits_on_words_and_examples():
    data = load(write("parallel"), max_source_length=2, min_count=3, eval_limit=1)
    assert list(map(len, data.train.sources)) == [2] * 8
    assert [len(split) for split in data.held_out.values()] == [1, 1]
    assert sorted(data.target.words) == ["0", "1", "?", "of", "rows"]


def test_micro_batches_are_the_batch_in_order():
    batch = load(write("parallel")).train.batch([7, 0, 3, 5, 1])
    parts = batch.split(2)
    assert [len(part.examples) for part in parts] == [2, 2, 1]
    assert [example for part in parts for example in part.examples] == batch.examples
    for name in ("index", "sources", "refs", "targets", "inputs", "queries"):
        assert torch.equal(torch.cat([getattr(part, name) for part in parts]), getattr(batch, name))


def networks_of(**flags):
    return set_up(write("parallel"), reward="retrieval", **flags)


def test_the_size_flags_shape_the_networks():
    build = partial(networks_of, critic_width=4, retriever_width=10)
    usual = build()
    other = build(layers=2, brnn="off", attention=False, input_feeding=True, modern=False, dropout=0.4)
    assert usual.actor.head.weight is usual.actor.words.weight
    assert other.actor.head.weight is not other.actor.words.weight
    assert usual.retrievers["judge"].query(usual.data.train.batch([0, 1]).queries[:, 0]).shape == (2, 10)
    for name, width in (("actor", 8), ("critic", 4)):
        for networks, layers, directions, is_usual in ((usual, 1, 2, True), (other, 2, 1, False)):
            model = getattr(networks, name)
            weights = model.state_dict()
            assert weights["from_word.weight"].shape == (4 * width, 6)
            assert len(model.cells) == layers and len(weights["encoder.layers.0.from_input"]) == directions
            assert ("query.weight" in weights) == is_usual
            assert weights["cells.0.weight"].shape[1] == (width if is_usual else 2 * width)
            assert model.dropout.p == (0.2 if is_usual else 0.4)


@pytest.mark.parametrize("header", ["", "3 2\n"], ids=["glove", "word2vec"])
def test_word_vectors_start_the_actor_and_the_critic(header):
    Path("vectors.txt").write_text(f"{header}select 1 2 \nrows 3 4\nselect all 5 6\n")
    build = partial(networks_of, embed_width=2, source_vectors="vectors.txt", target_vectors="vectors.txt")
    networks = build(init_range=0.01)
    data = networks.data
    for model in (networks.actor, networks.critic):
        for words, side, word, vector in (
            (model.encoder.words, data.source, "select", [1, 2]), (model.words, data.target, "rows", [3, 4]),
        ):  # fmt: skip
            assert words(torch.tensor(FIRST_WORD + side.words.index(word))).tolist() == pytest.approx(vector)
            assert (words.weight.abs() > 0.01).sum() == 2
        assert 0.009 < model.from_word.weight.abs().max() <= 0.01
    with pytest.raises(InputError, match="--embed-width 4"):
        build(embed_width=4)
    for line, message in {"select 1 nan": "line 1", "select 1 x": "line 1", "select 1 2 3": "no vector"}.items():
        Path("vectors.txt").write_text(line)
        with pytest.raises(InputError, match=message):
            build()


def test_the_real_data_sets_load_whole(real_data):
    sizes = {"multi30k_de_en": (29000, 1014, 1000), "staqc_sql": (25451, 2000, 2000), "codenn_sql": (5450, 500, 500)}
    for name, expected in sizes.items():
        splits = PairReader().read_splits(real_data / name)
        assert tuple(len(splits[split]) for split in ("train", "valid", "test")) == expected
    for name in ("codenn_sql/dev/dev.txt", "staqc_sql/codenn_dev.jsonl"):
        assert [len(example["refs"]) for example in PairReader().read_examples(real_data / name)] == [3] * 111
