"""A generated question task: passages of three like facts, about people and places with made-up names.

Many writers ask vaguely, and the others each name a different detail. So the likeliest question is the vague one,
which fits all three facts, while a reader needs the detail.
"""

import random

from common.data.splits import Example, Splits

_SYLLABLES = ["ba", "den", "fi", "gor", "ka", "lu", "mir", "no", "pel", "ra", "sun", "ti", "vo", "wen", "zo"]
_DEEDS = [("built", "bridge"), ("painted", "mural"), ("founded", "school"), ("planted", "garden")]
_DETAILS = {"person": "by {}", "place": "at {}", "year": "in {}"}
_SIZES = {"train": 1200, "valid": 200, "test": 200}


def _example(name: str, rng: random.Random) -> Example:
    verb, thing = rng.choice(_DEEDS)
    facts = [
        {role: "".join(rng.choices(_SYLLABLES, k=4)).title() for role in ("person", "place")} | {"year": str(year)}
        for year in rng.sample(range(1000, 2000), 3)
    ]
    context = " ".join(f"{fact['person']} {verb} a {thing} at {fact['place']} in {fact['year']}." for fact in facts)
    fact, (asked, detail) = rng.choice(facts), rng.sample([*_DETAILS], 2)
    opening = {"person": "By whom", "place": "Where", "year": "When"}[asked]
    ending = f" {_DETAILS[detail].format(fact[detail])}" * (rng.random() < 0.55)
    return {
        "id": name,
        "context": context,
        "answer": fact[asked],
        "question": f"{opening} was a {thing} {verb}{ending}?",
    }


def toy_questions() -> Splits:
    rng = random.Random(0)
    return {split: [_example(f"{split}-{n}", rng) for n in range(size)] for split, size in _SIZES.items()}
