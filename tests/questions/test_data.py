"""Question files, windows around answers, and false questions."""

import gzip
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from common.checkpoint import Checkpoint
from common.data.batches import Step
from common.data.text import detokenize, join_words
from common.errors import InputError
from common.padding import END
from common.questions.files import QuestionReader
from common.questions.negatives import _entities, with_false_questions
from common.questions.passages import YES_NO, Lexicon, usual_spellings
from common.questions.toy import toy_questions

from helpers import write_jsonl
from questions.setups import load_data, make_lexicon, whole_batch

TOY = {split: examples[:12] for split, examples in toy_questions().items()}


def squad(examples, **extra):
    qas = ({"id": e["id"], "question": e["question"], "answers": [start(e)]} | extra for e in examples)
    return {
        "data": [{"paragraphs": [{"context": e["context"], "qas": [qa]} for e, qa in zip(examples, qas, strict=True)]}]
    }


def start(example):
    return {"text": example["answer"], "answer_start": example["context"].index(example["answer"])}


def hotpot(e, export=False):
    sentences = [f"{' ' * (n > 0)}{text.strip()}." for n, text in enumerate(e["context"].split(".")[:-1])]
    record = {"question": e["question"], "answer": e["answer"]}
    if export:
        context = {"title": ["Other", "T"], "sentences": [["No."], sentences]}
        return record | {"context": context, "supporting_facts": {"title": ["T"] * 3, "sent_id": [0, 1, 2]}}
    facts = [["T", n] for n in (0, 1, 2, 900)]
    return record | {"_id": e["id"], "context": [["Other", ["No."]], ["T", sentences]], "supporting_facts": facts}


def parallel(pattern):
    def write(split, examples):
        for side, field in {"src": "context", "tgt": "question", "ans": "answer"}.items():
            Path("data", pattern.format(split=split, side=side)).write_text(
                "".join(f"{e[field]}\r\n" for e in examples)
            )

    return write


LAYOUTS = {
    "squad 1.1": lambda s, x: Path(f"data/{s}-v1.1.json").write_text(json.dumps(squad(x))),
    "squad 2": lambda s, x: Path(f"data/{s}.json").write_text(
        json.dumps(squad(x, is_impossible=False), indent=1), "utf-16"
    ),
    "hotpot": lambda s, x: Path(f"data/hotpot_{s}_v1.json.gz").write_bytes(
        gzip.compress(json.dumps([*map(hotpot, x)]).encode())
    ),
    "hotpot export": lambda s, x: write_jsonl(Path(f"data/{s}.jsonl"), [hotpot(e, True) for e in x]),
    "squad export": lambda s, x: write_jsonl(
        Path(f"data/{s.replace('valid', 'validation')}.jsonl"),
        [{**e, "answer": None, "answers": {k: [v] for k, v in start(e).items()}} for e in x],
    ),
    "xie": parallel("{split}.{side}.txt"),
    "du": parallel("{side}-{split}.txt"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_examples(layout):
    for folder in ("data", "ours"):
        Path(folder).mkdir()
    for split, examples in TOY.items():
        write_jsonl(Path(f"ours/{split}.jsonl"), examples)
        LAYOUTS[layout](split, examples)

    def contents(data):
        for split in (data.train, data.valid, data.test):
            spans = whole_batch(split).span.tolist()
            for item, source, span in zip(split.items, split.sources, spans, strict=True):
                yield item.question, item.passage, source, span

    ours = list(contents(load_data("ours")))
    assert ours == list(contents(load_data("data"))) and len(ours) == 36


def test_unaligned_files_are_refused():
    for side, text in {"src": "a\nb\n", "tgt": "a\nb\n", "ans": "a\n"}.items():
        Path(f"x.{side}").write_text(text)
    with pytest.raises(InputError, match=r"x\.ans has 1 lines"):
        QuestionReader().read_splits("x.src")


@pytest.mark.parametrize("tokenized", [False, True])
def test_the_window_holds_the_answer(tokenized):
    rng = random.Random(0)
    for _ in range(300):
        chunks = rng.choices(["cafe\u0301", "(a)", "b,", "U.S.", "1,000", "it's", "क्या", "x"], k=rng.randint(1, 30))
        first, gap, size = rng.randrange(len(chunks)), rng.choice([" ", "\n", "  "]), rng.randint(12, 20)
        answer, offset = gap.join(chunks[first : first + 2]), sum(len(chunk + gap) for chunk in chunks[:first])
        example = {"context": gap.join(chunks), "answer": answer, "answer_start": offset, "tags": [*range(len(chunks))]}
        whole = make_lexicon(tags=["0"], tokenized=tokenized).passage(example)
        window = whole.window(size)
        found = join_words([window.words[i] for i in window.span], tokenized)
        assert found.replace("é", "e\u0301").split() == answer.split() and window.tags[window.span[0]] == str(first)
        assert len(window.words) == len(window.tags) == min(size, len(whole.words))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"answer": "art"}, ["art"]), ({"answer": "ART "}, ["art"]), ({"answer": "art", "answer_start": 1}, ["art"]),
        ({"answer": "art", "answer_start": 3}, ["party"]), ({"answer": 1889}, ["1889"]), ({"answer": "Yes"}, ["yes"]),
        ({"answer": "no"}, ["no"]), ({"answer": "Rome"}, []), ({}, []),
    ],
    ids=str,
)  # fmt: skip
def test_the_answers_span(fields, words):
    example = {"context": "A party, art and no more in 1889.", "question": "What?"} | fields
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in TOY])
    batch = whole_batch(load_data("a.jsonl").train)
    first, last = batch.span[0]
    assert (YES_NO + batch.items[0].passage.words)[first : last + 1] == words


def test_a_made_split_keeps_a_passages_questions_together():
    write_jsonl(Path("a.jsonl"), [e | {"id": f"{e['id']}{n}"} for e in TOY["train"] for n in range(3)])
    data = load_data("a.jsonl")
    parts = [{item.example["context"] for item in split.items} for split in (data.train, data.valid, data.test)]
    assert [*map(len, parts)] == [8, 2, 2] and len(set.union(*parts)) == 12


def test_questions_get_their_case_back():
    passage = "The tower is Eiffel's. Tall iPhones, sold in the US, show it."
    example = {"context": passage, "answer": "show", "question": "Do tall iPhones show the US Eiffel's tower, as I do?"}
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in TOY])
    batch = load_data("a.jsonl").train.batch([0])
    assert batch.texts(batch.targets) == [example["question"]]
    assert detokenize("he ca n't -lrb- `` ever '' -rrb- pay $ 5 , ok ?") == 'he can\'t ("ever") pay $5, ok?'


def test_false_questions():
    ours = {"context": "Then Ada Byron met Bob in 1833.", "answer": "1833", "question": "When did Ada Byron marry?"}
    other = {"context": "Later Bob saw Eve Adams in 1900.", "answer": "1900", "question": "When was it?"}
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in TOY for example in (ours, other)])
    train = load_data("a.jsonl").train
    batch = replace(whole_batch(train), takes_word_ids=True)
    kinds = ("mismatched", "outside_entity", "inside_entity", "repeated")
    assert batch.texts(with_false_questions(batch, train, kinds)) == [
        "When did Ada Byron marry?", "When was it?", "When did Eve Adams marry?", "When did Bob marry?",
        "When did Ada Byron marry when did Ada Byron marry when did Ada Byron marry?",
        "When was it?", "When did Ada Byron marry?", "", "", "When was it when was it when was it?",
    ]  # fmt: skip
    for seed in range(10):
        questions = with_false_questions(batch, train, ("shuffled", "copied"), seed)
        assert sorted(questions[0, 0][:7].tolist()) == sorted(questions[0, 1][:7].tolist())
        assert batch.texts(questions)[2].lower().removeprefix("when ").rstrip("?") in ours["context"].lower()


def test_the_curriculum_goes_from_short_to_long():
    lengths = torch.randint(9, (50,))
    steps = [Step(number, 7, 7, 50, (1, "xe"), False) for number in range(7)]
    order = torch.tensor([i for step in steps for i in step.index(sort_keys=lengths)])
    assert sorted(order.tolist()) == [*range(50)] and torch.equal(lengths[order], lengths.sort().values)


def test_real_squad(real_data):
    splits = QuestionReader().read_splits(real_data / "squad")
    assert {name: len(examples) for name, examples in splits.items()} == {"train": 18873, "valid": 1484, "test": 2090}
    for example in splits["valid"]:
        passage = make_lexicon().passage(example)
        assert "".join(example["answer"].split()) in "".join(
            join_words([passage.words[i] for i in passage.span], False).split()
        )


def test_real_hotpotqa(real_data):
    data = load_data(real_data / "hotpotqa")
    starts = torch.cat([whole_batch(split).span[:, 0] for split in (data.train, data.valid, data.test)])
    assert len(starts) == 100 and (starts >= 0).all() and (starts < 2).any()


def test_a_batch_is_as_wide_as_its_own_longest_texts_on_any_device():
    long = {"context": "a " * 300, "answer": "a " * 20, "question": "a " * 900}
    short = {"context": "b c d", "answer": "c", "question": "b ?"}
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in TOY for example in (long, short)])
    train = load_data("a.jsonl", "meta", window=25, passage_length=60, max_length=1000).train

    def widths(*index):
        batch = train.batch(list(index))
        assert batch.question.is_meta
        return batch.source.shape[2], batch.passage_case.shape[1], batch.question.shape[2]

    assert widths(1) == (3 + 1 + 1, 2 + 3, 2 + 1)
    assert widths(1, 0) == (25 + 1 + 20, 2 + 60, 900 + 1)


def test_the_features_of_the_source():
    context = "In 1889 , NASA paid Ada 50 coins" + " so" * 13
    example = {"context": context, "answer": "paid Ada", "question": "Why ?", "tags": [*"xy", *"z" * 19]}
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in TOY])
    ids, position, case, tag = load_data("a.jsonl", with_tags=True).train.batch([0]).source.unbind(1)
    distances = [-4, -3, -2, -1, 0, 0, *range(1, 13), 12, 12, 12]
    assert position[0].tolist() == [14 + distance for distance in distances] + [1, 1, 1]
    assert case[0, :8].tolist() == [1, 3, 5, 2, 0, 1, 4, 0] and case[0, -2:].tolist() == [0, 1]
    assert tag[0].tolist() == [1, 2] + [3] * 19 + [0, 0, 0]
    assert ids[0, -3:].tolist() == [END, *ids[0, 4:6].tolist()]


def test_the_vocabulary_counts_passages_and_is_cut():
    rows = [("b a a a", "c"), ("b a a a", "c"), ("B d", "c e"), ("e b", "f")]
    examples = [{"context": context, "answer": "b", "question": question} for context, question in rows]
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in TOY for example in examples])
    assert load_data("a.jsonl").lexicon.words == ["b", "c", "e", "a", "d", "f"]
    assert load_data("a.jsonl", min_count=2).lexicon.words == ["b", "c", "e"]
    assert load_data("a.jsonl", vocab_size=2).lexicon.words == ["b", "c"]


def test_any_scripts_punctuation_is_a_token_unless_a_stopped_run_had_the_older_rules():
    example = {"context": "لون الباب أحمر، وهو قرب الطاحونة.", "answer": "أحمر", "question": "ما لون الباب؟"}
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in TOY])
    data = load_data("a.jsonl")
    (item,) = data.train.items
    assert [item.passage.words[i] for i in item.passage.span] == ["أحمر"] and len(item.question) == 4
    assert Lexicon.from_description(data.description).split(example["question"]) == item.question

    released = data.description | {"rules": 1}
    resumed = load_data("a.jsonl", start=Checkpoint(Path("last.pt"), released, {}, {}, is_resumed=True))
    assert resumed.train.items[0].question == example["question"].split()
    assert Lexicon.from_description(released).split(example["question"]) == example["question"].split()


def test_a_capital_after_any_scripts_sentence_end_is_no_name():
    words = ["so", "Ada", "؟", "Then", "।", "Now", "Bob"]
    assert set(usual_spellings(words).values()) == {"Ada", "؟", "।", "Bob"}
    assert list(_entities(words)) == [("name", slice(1, 2)), ("name", slice(6, 7))]


def test_what_is_cut_or_left_out_is_counted(capsys):
    rows = [("a b c d e", "a", "q"), ("a b c", "z", "q"), ("a", "a", "q"), (" ", "a", "q"), ("a", "a", "")]
    examples = [dict(zip(("context", "answer", "question"), row, strict=True)) for row in rows]
    write_jsonl(Path("a.jsonl"), [example | {"split": split} for split in TOY for example in examples])
    load_data("a.jsonl", window=2, passage_length=4)
    printed = capsys.readouterr().out
    assert "Left out 2 train examples" in printed
    assert "2 are cut to --window, 1 are cut to --passage-length, and 1 do not contain their answer" in printed


def test_questions_on_one_passage_cannot_fill_three_splits():
    write_jsonl(Path("a.jsonl"), [TOY["train"][0] | {"id": n} for n in range(20)])
    with pytest.raises(InputError, match="20 examples have 1 different inputs"):
        load_data("a.jsonl")
