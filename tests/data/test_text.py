"""Splitting text of any script into tokens, and joining it again."""

import random
import unicodedata

import pytest

from common.data.text import (
    QUESTION_MARKS,
    RULES,
    SENTENCE_ENDS,
    Vocabulary,
    caption_text,
    caption_words,
    choose_splitting,
    frequent_words,
    is_tokenized,
    join_words,
    split_words,
)
from common.migration import upgrade_description
from common.padding import END, FIRST_WORD

PUNCTUATION = [sign for sign in map(chr, range(0x110000)) if unicodedata.category(sign)[0] == "P" and sign != "_"]
ARABIC = "لون الباب أحمر، ما لون القارب؟"
THAI = ["สุนัขวิ่งบนหญ้าในสวน", "แมวนอนบนโซฟาสีแดง"]
THAI_WORDS = "สุนัข วิ่ง บน หญ้า ใน สวน"


def without_marks(words):
    return [word.strip("\uffed") for word in words]


def test_every_scripts_punctuation_is_a_token():
    for sign in PUNCTUATION:
        composed_sign = unicodedata.normalize("NFC", sign)
        assert without_marks(split_words(f"жук{sign}ёж", False, RULES)) == ["жук", composed_sign, "ёж"]
        words = caption_words(f"жук{sign} ёж", RULES, False)
        assert [words[0], words[-1]] == ["жук", "ёж"]


def test_the_first_rules_still_leave_it_on_its_word():
    assert split_words(ARABIC, False, 1) == caption_words(ARABIC, 1, False) == ARABIC.split()
    assert len(split_words(ARABIC, False, RULES)) == len(caption_words(ARABIC, RULES, False)) == 8


@pytest.mark.parametrize("rules", [1, RULES])
def test_joining_undoes_splitting(rules):
    rng = random.Random(rules)
    pieces = [*"ab é.,(-'«،؟।።：。狗の😀", "कुत्ता", "สุนัข", "ខ្មែរ", "𠮷", "<unk>"]  # noqa: RUF001
    for _ in range(1000):
        text = "".join(rng.choices(pieces, k=10))
        words = split_words(text, False, rules)
        assert join_words(words, False) == " ".join(text.split())
        assert "".join(without_marks(words)) == "".join(text.split())


def test_vowel_signs_stay_in_their_words_and_accents_are_composed():
    text = "कुत्ता दौड़ता cafe\u0301"
    words = ["कुत्ता", "दौड़ता", "café"]
    assert (
        split_words(text, False, RULES) == split_words(text, True, RULES) == caption_words(text, RULES, False) == words
    )

    side = {"words": ["e\u0301", "a\u0301", "á"]}
    upgrade_description({"task": "questions", "lexicon": side, "reading": {}, "architecture": {}})
    assert side["words"] == ["é", "a\u0301", "á"]


@pytest.mark.parametrize(
    ("raw", "tokenized"),
    [
        ("Hello, world.", "Hello , world ."),
        (ARABIC, ARABIC.replace("،", " ،").replace("؟", " ؟")),
        ("यह लाल है।", "यह लाल है ।"),
        ("क्या यह लाल है?", "क्या यह लाल है ?"),
        ("ውሻው ይሮጣል።", "ውሻው ይሮጣል ።"),
        ("今天 这个风筝是红色的。", "今天 这个 风筝 是 红色 的 。"),
        ("ឆ្កែរត់លើស្មៅ", "ឆ្កែ រត់ លើ ស្មៅ"),
    ],
)
def test_raw_text_is_told_from_tokenised(raw, tokenized):
    assert not is_tokenized([raw])
    assert is_tokenized([tokenized])


def test_marks_that_end_a_question_or_a_sentence():
    assert set("?؟？፧") <= set(QUESTION_MARKS) and not set("¿.،") & set(QUESTION_MARKS)  # noqa: RUF001
    assert set(".!?؟।。۔።") <= set(SENTENCE_ENDS) and not set("¡,،") & set(SENTENCE_ENDS)  # noqa: RUF001


@pytest.mark.parametrize(
    ("texts", "characters"),
    [
        (THAI, True),
        ([" ".join(THAI)] * 3, True),  # every caption has a space between its clauses
        (["今天 这个风筝是红色的。"] * 3, True),
        (["一只狗", "两只猫"], True),
        (["犬が芝生の上を走っている"], True),
        (["ဒီခွေးပြေးနေတယ်"], True),
        ([THAI_WORDS], False),
        (["一只 狗 在 草地 上 跑"], False),
        (["A dog runs.", "A sign says 狗狗."], False),
        ([], False),
    ],
)
def test_characters_are_chosen_for_text_whose_words_nobody_separated(texts, characters):
    assert choose_splitting(texts) == {"rules": RULES, "characters": characters}


def test_one_space_does_not_change_how_a_caption_is_split():
    splitting = choose_splitting(THAI)
    words = caption_words(" ".join(THAI), **splitting)
    assert words == list("".join(THAI))
    assert caption_text(words, **splitting) == "".join(THAI)
    assert caption_text(["狗", "在", "跑"], **choose_splitting(["一只 狗 在 跑"])) == "狗 在 跑"


def test_a_released_checkpoint_keeps_its_splitting():
    description = {"task": "captioning", "words": sorted(set(THAI[0])), "image_encoder": []}
    upgrade_description(description)
    released = description["splitting"]
    assert caption_words(THAI[0], **released) == list(THAI[0])
    assert caption_words(" ".join(THAI), **released) == THAI


def test_unknown_words_get_ids_of_their_own():
    dog, cat, fox = range(FIRST_WORD, FIRST_WORD + 3)
    vocabulary = Vocabulary(frequent_words([["dog", "dog", "cat", "<unk>", "<unk>"]], min_count=2))
    groups = [[["cat", "dog"], []], [["fox", "cat"]]]
    assert vocabulary.ids(groups) == [[[cat, dog, END], [END]], [[fox, cat, END]]]
