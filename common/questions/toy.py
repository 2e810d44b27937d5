"""A generated question task. Each passage states three similar facts, about people and places with made-up names.

Nearly half of the questions are vague and fit all three facts. The others name a detail of one fact, which can be
either of two details. So the likeliest question is the vague one, but only a detailed one can be answered.
"""

import random

from common.data.batches import Example
from common.data.splits import Splits

_SYLLABLES = ["ba", "den", "fi", "gor", "ka", "lu", "mir", "no", "pel", "ra", "sun", "ti", "vo", "wen", "zo"]
_ACTIONS = [("built", "bridge"), ("painted", "mural"), ("founded", "school"), ("planted", "garden")]
_QUESTION_WORDS = {"person": "By whom", "place": "Where", "year": "When"}
_PREPOSITIONS = {"person": "by", "place": "at", "year": "in"}
_DETAILED_SHARE = 0.55  # the share of questions that name a detail
_SIZES = {"train": 1200, "valid": 200, "test": 200}


def _made_up_name(rng: random.Random) -> str:
    return "".join(rng.choices(_SYLLABLES, k=4)).title()


def _example(name: str, rng: random.Random) -> Example:
    verb, thing = rng.choice(_ACTIONS)
    facts = []
    sentences = []
    for year in rng.sample(range(1000, 2000), 3):
        person = _made_up_name(rng)
        place = _made_up_name(rng)
        facts.append({"person": person, "place": place, "year": str(year)})
        sentences.append(f"{person} {verb} a {thing} at {place} in {year}.")

    fact = rng.choice(facts)
    asked, detail = rng.sample(list(fact), 2)
    question = f"{_QUESTION_WORDS[asked]} was a {thing} {verb}"
    if rng.random() < _DETAILED_SHARE:
        question += f" {_PREPOSITIONS[detail]} {fact[detail]}"
    return {
        "id": name,
        "context": " ".join(sentences),
        "answer": fact[asked],
        "question": f"{question}?",
    }


def toy_questions() -> Splits:
    rng = random.Random(0)
    splits = {}
    for split, size in _SIZES.items():
        splits[split] = [_example(f"{split}-{n}", rng) for n in range(size)]
    return splits
