"""The scores of text-to-text tasks."""

import random

import pytest
import sacrebleu
import torch

from common.metrics.bleu import TOKENIZERS, choose_tokenizer, codenn_bleu, corpus_bleu, sentence_bleu, text_counts
from common.pairs.retriever import pool_scores, reciprocal_rank
from common.questions.discriminators import best_span


@pytest.mark.parametrize("seed", range(20))
def test_random_corpora_score_as_in_sacrebleu(seed):
    rng = random.Random(seed)
    words, longest = (
        ["a", "b.", "C", "3,5", "(d)", "e-f", "狗跑", "é", "e\u0301"][: rng.choice([2, 9])],
        rng.choice([3, 6, 20]),
    )
    size, tokenize = rng.randint(1, 12), rng.choice(list(TOKENIZERS))
    texts, *streams = (
        [" ".join(rng.choices(words, k=rng.randint(min(stream, 1), longest))) for _ in range(size)]
        for stream in range(rng.randint(2, 4))
    )
    refs = [list(group) for group in zip(*streams, strict=True)]
    counts = text_counts(texts, refs, TOKENIZERS[tokenize])
    theirs = sacrebleu.corpus_bleu(texts, streams, tokenize=tokenize).score
    assert 100 * corpus_bleu(counts.sum(0)).item() == pytest.approx(theirs, abs=1e-6)
    add_one = sacrebleu.BLEU(tokenize=tokenize, smooth_method="add-k", effective_order=True)
    theirs = [add_one.sentence_score(text, group).score for text, group in zip(texts, refs, strict=True)]
    assert (100 * sentence_bleu(counts)).tolist() == pytest.approx(theirs, abs=1e-6)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_tokens_are_sacrebleus(name):
    rng = random.Random(0)
    pieces = [*"ab19 .,-'\"$(/_é€\n狗。の\u3000", "&amp;", "&quot;", "&lt;", "<skipped>"]
    texts = ["".join(rng.choices(pieces, k=12)) for _ in range(1000)]
    every_character = "".join(map(chr, [*range(0x10000), 0x20000, 0x2F800]))
    theirs = sacrebleu.BLEU(tokenize=name).tokenizer
    for text in [*texts, every_character]:
        assert TOKENIZERS[name](text) == theirs(text).split()


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        ("The kite is red.", "13a"),
        ("The sign says 狗 here.", "13a"),
        ("आज यह मेज़ लाल है।", "13a"),
        ("오늘 이 연은 빨간색이다.", "13a"),
        ("今天 这个GPU是红色的。", "zh"),
        ("今日この凧は赤いです。", "char"),
        ("สุนัขวิ่งบนหญ้า แมวนอน", "char"),
    ],
)
def test_the_tokeniser_suits_the_script(reference, name):
    assert choose_tokenizer([reference], tokenized=False) == name
    assert choose_tokenizer([reference], tokenized=True) == "none"


def test_codenn_bleu():
    texts = ["A b c d", "a x c d", "a b", "a", "a a a a", "x y", "", "a b c", "group_concat"]
    scores = codenn_bleu(texts, [*[["a b c d"]] * 7, ["a b x y z", "b c"], ["group by"]])
    assert scores.tolist() == pytest.approx([1, 0.5, 0.513417, 0.223130, 0.319472, 0, 0, 0.840896, 0.485492], abs=1e-6)


@pytest.mark.parametrize(
    ("split", "means"), [("dev", [17.4328, 18.9917, 21.1226, 8.0852]), ("eval", [16.7335, 19.8881, 18.5152, 8.5184])]
)
def test_published_codenn_scores(split, means, real_data):
    def rows(name):
        return [line.split("\t") for line in (real_data / "codenn_sql" / split / name).read_text().splitlines()]

    for system, mean in zip(["codenn", "mle", "rl_bleu", "rl_mrr"], means, strict=True):
        ids, texts = zip(*rows(f"pred_{system}.txt"), strict=True)
        refs = [[text for other, text in rows("ref.txt") if other == name] for name in ids]
        assert round(100 * codenn_bleu(texts, refs).mean().item(), 4) == mean


def test_ties_count_against_and_chance_is_the_harmonic_mean():
    assert reciprocal_rank(torch.tensor([[2, 1, 0], [1, 1, 0], [1, 1, 1], [0, 1, -1]])).tolist() == pytest.approx(
        [1, 1 / 2, 1 / 3, 1 / 2]
    )
    assert reciprocal_rank(torch.rand(50000, 50)).mean() == pytest.approx(0.09, abs=0.003)


def test_pools_are_consecutive_blocks():
    ones, numbers = torch.ones(5, 1), torch.arange(5.0)[:, None]
    assert pool_scores(ones, numbers, 3).tolist() == [[0, 1, 2], [1, 2, 0], [2, 0, 1], [3, 4, 2], [4, 2, 3]]
    assert pool_scores(ones, numbers, 50)[1].tolist() == [1, 2, 3, 4, 0]


def test_spans_agree_with_enumeration():
    log_probs = torch.randn(20, 2, 7)
    spans = [(first, last) for first in range(7) for last in range(first, 7)]
    best = [max(spans, key=lambda span: starts[span[0]] + ends[span[1]]) for starts, ends in log_probs.tolist()]
    assert best_span(log_probs).tolist() == list(map(list, best))
