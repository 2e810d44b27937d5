import json
import random
import shutil

import pytest
import torch
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from common.data.text import RULES, Vocabulary, caption_text, caption_words
from common.metrics import ngrams
from common.metrics.bleu import bleu_counts, coco_bleu
from common.metrics.cider import CiderD, TextCiderD
from common.metrics.rouge import rouge_l, text_rouge_l
from common.metrics.text_stats import text_stats
from common.padding import FIRST_WORD, UNKNOWN, pad_groups, without_end

from helpers import OneDevice


def ptb_tokenize(text):
    return caption_words(text, RULES, characters=False)


def encode(candidates, references):
    """Texts as ids with their end tokens: candidates [B, 1, T] and references [B, R, L]."""
    groups = [[text.split() for text in (c, *refs)] for c, refs in zip(candidates, references, strict=True)]
    ids = pad_groups(Vocabulary([]).ids(groups))
    return ids[:, :1], ids[:, 1:]


def as_groups(references):
    return [[[i for i in row if i] for row in group if any(row)] for group in references.tolist()]


def scores(candidates, references):
    counts = bleu_counts(candidates, references)[:, 0]
    return {
        "cider": CiderD(as_groups(references))(candidates, torch.arange(len(candidates)), references)[:, 0],
        "bleu": coco_bleu(counts),
        "corpus_bleu": coco_bleu(counts.sum(0)),
        "rouge": rouge_l(candidates, references)[:, 0],
    }


@pytest.mark.parametrize("seed", range(20))
def test_random_corpora_score_as_in_pycocoevalcap(seed):
    rng = random.Random(seed)
    words = "abcdefghijklmnop"[: rng.choice([2, 4, 16])]
    longest = 300 if seed == 0 else rng.choice([3, 8, 25])

    def text(shortest):
        return " ".join(
            rng.choices(words[: 1 if longest == 300 and rng.random() < 0.5 else None], k=rng.randint(shortest, longest))
        )

    gts = {i: [text(1) for _ in range(rng.randint(1, 6))] for i in range(rng.randint(2, 12))}
    res = {i: [rng.choice([text(0), text(0), gts[i][0]])] for i in gts}
    ids = [without_end(x) for x in encode([r[0] for r in res.values()], gts.values())]
    if seed % 2:  # ids near the 32-bit limit, where packing four into one number would overflow
        ids = [torch.where(x > 0, 2**31 - 1 - x * 65536, 0) for x in ids]
    ours = scores(*ids)
    corpus_bleu, bleu = Bleu(4).compute_score(gts, res, verbose=0)
    assert ours["cider"].tolist() == pytest.approx(Cider().compute_score(gts, res)[1].tolist(), abs=1e-5)
    assert ours["rouge"].tolist() == pytest.approx(Rouge().compute_score(gts, res)[1].tolist(), abs=1e-5)
    texts = [text for (text,) in res.values()]
    torch.testing.assert_close(text_rouge_l(texts, list(gts.values()), str.split) / 100, ours["rouge"])
    assert ours["corpus_bleu"].tolist() == pytest.approx(corpus_bleu, abs=1e-5)
    torch.testing.assert_close(ours["bleu"], torch.tensor(bleu).T, atol=1e-5, rtol=0)


def test_as_a_reward_on_texts_it_counts_the_end_as_a_word_unless_the_text_was_cut():
    refs = [["a dog runs in a park", "a dog runs"], ["a cat sits in a box"], ["two birds fly"]]
    texts = ["a dog runs in a", "a cat sits in a box", "two birds fly"]
    examples = [{"refs": group, "truncated": n == 2} for n, group in enumerate(refs)]
    gts = {n: [f"{ref} END" for ref in group] for n, group in enumerate(refs)}
    res = {0: [f"{texts[0]} END"], 1: [f"{texts[1]} END"], 2: [texts[2]]}
    rewards = TextCiderD(refs, end_token=True)(texts, examples)
    assert rewards == pytest.approx(Cider().compute_score(gts, res)[1].tolist(), abs=1e-5)

    plain = Cider().compute_score(dict(enumerate(refs)), {n: [text] for n, text in enumerate(texts)})[1]
    assert TextCiderD(refs)(texts, examples) == pytest.approx(plain.tolist(), abs=1e-5)
    assert rewards[0] < plain[0]


def test_the_end_token_lowers_a_fragment_and_raises_a_sentence():
    candidates, references = encode(
        ["a dog runs with a", "a cat sleeps on the sofa", "two men men ride"],
        [
            ["a dog runs on the grass", "a brown dog runs with a ball"],
            ["a cat sleeps on a sofa", "the cat is asleep on the sofa"],
            ["two men ride bikes", "two men ride bikes down a hill"],
        ],
    )
    plain = scores(without_end(candidates), without_end(references))
    assert plain["cider"].tolist() == pytest.approx([4.417593, 4.428172, 2.670376], abs=1e-5)
    assert plain["bleu"][:, 3].tolist() == pytest.approx([0.688468, 0.707107, 2.236068e-8], rel=1e-5)
    assert scores(candidates, references)["cider"].tolist() == pytest.approx([3.852634, 4.890423, 2.358967], abs=1e-5)


def test_published_coco_scores(real_data):
    gts, res = (json.loads((real_data / "coco/scored_demo" / name).read_text()) for name in ("gts.json", "res.json"))
    ours = scores(*map(without_end, encode([res[i][0] for i in gts], gts.values())))
    assert ours["cider"].mean() == pytest.approx(0.5997905185, abs=1e-5)
    assert ours["rouge"].mean() == pytest.approx(0.3962526936, abs=1e-5)
    assert ours["corpus_bleu"].tolist() == pytest.approx(
        [0.5793995755, 0.4043912974, 0.2785363857, 0.1908290438], abs=1e-5
    )


def test_several_candidates_score_as_each_does_alone():
    references, candidates = torch.randint(4, 9, (6, 3, 7)), torch.randint(4, 9, (4, 5, 6))
    images, cider_d = torch.tensor([5, 0, 0, 2]), CiderD(references.tolist())
    for metric in (
        lambda c, i: cider_d(c, i, references[i]),
        lambda c, i: bleu_counts(c, references[i]),
        lambda c, i: rouge_l(c, references[i]),
    ):
        alone = [[metric(c[None, None], i[None])[0, 0] for c in row] for row, i in zip(candidates, images, strict=True)]
        torch.testing.assert_close(metric(candidates, images), torch.stack([torch.stack(row) for row in alone]))


def random_groups(count):
    rng = random.Random(0)
    return [[rng.choices(range(4, 9), k=rng.randint(1, 9)) for _ in range(rng.randint(1, 6))] for _ in range(count)]


def test_padding_and_the_size_of_a_comparison_change_no_score(monkeypatch):
    groups = random_groups(20)
    candidates = torch.randint(4, 9, (4, 3, 6))
    images = torch.tensor([19, 0, 0, 7])
    expected = CiderD(groups)(candidates, images, pad_groups(groups)[images])
    references = pad_groups([groups[i] for i in images])
    assert expected.min() > 0
    torch.testing.assert_close(CiderD(groups)(candidates, images, references), expected)

    monkeypatch.setattr(ngrams, "_MOST_COMPARISONS", 1)  # as if each example's references were huge
    torch.testing.assert_close(CiderD(groups)(candidates, images, references), expected)


def test_the_rewards_read_nothing_from_the_device():
    meta = torch.device("meta")  # it has no values to read
    groups = random_groups(5)
    cider_d = CiderD(groups, meta)
    candidates = torch.zeros(5, 3, 6, dtype=torch.long, device=meta)
    images = torch.arange(5, device=meta)
    references = pad_groups(groups).to(meta)
    with OneDevice():
        assert cider_d(candidates, images, references).shape == (5, 3)
        assert coco_bleu(bleu_counts(candidates, references)).shape == (5, 3, 4)


def test_an_unknown_word_earns_nothing():
    vocabulary = Vocabulary(["dog"])
    references = without_end(pad_groups(vocabulary.ids([[["aardvark"]], [["dog"]]])))
    earned = scores(torch.tensor([[[UNKNOWN]], [[FIRST_WORD]]]), references)
    assert references[0, 0, 0] >= len(vocabulary)
    assert earned["cider"].tolist() == pytest.approx([0, 2.5])
    assert earned["bleu"][:, 0].tolist() == pytest.approx([0, 1])


def test_habits():
    assert text_stats(["a dog with a", "x y z x y z", "a cat", "a cat"]) == {
        "length": 3.5, "repetition": 0.25, "distinct": 0.75, "dangling": 0.25, "vocabulary": 7,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("The man's dogs aren't here; they can't, won't & cannot!",
         "the man 's dogs are n't here they ca n't wo n't & can not"),
        ('A black-and-white "boy/girl" -- the dogs\' bowl...', "a black-and-white boy/girl the dogs bowl"),
        ("$3.50 for 1,000 at 3:30 p.m. on U.S. St. (50%)!!",
         "$ 3.50 for 1,000 at 3:30 p.m. on u.s. st. -lrb- 50 % -rrb- !!"),
        ("Gonna see\r\nthe dog.A man\u2019s \u201ccafe\u0301\u201d", "gon na see the dog.a man 's café"),
        ("कुत्ता दौड़ता है 一只狗", "कुत्ता दौड़ता है 一只狗"),
    ],
)  # fmt: skip
def test_tokens(text, tokens):
    assert ptb_tokenize(text) == tokens.split()
    assert ptb_tokenize(caption_text(tokens.split(), RULES, characters=False)) == tokens.split()


@pytest.mark.skipif(not shutil.which("java"), reason="the reference tokeniser needs Java")
def test_tokens_match_the_java_tokeniser_on_coco(real_data):
    notes = json.loads((real_data / "coco/captions_val2017.json").read_text())["annotations"]
    texts = [" ".join(note["caption"].split()) for note in notes]
    theirs = PTBTokenizer().tokenize({0: [{"caption": text} for text in texts]})[0]
    assert sum(ptb_tokenize(a) != b.split() for a, b in zip(texts, theirs, strict=True)) < 0.0005 * len(texts)
