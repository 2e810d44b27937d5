"""A generated text-to-text task: describe an SQL query.

As with people, each writer picks their own words and leaves most clauses out. So the likeliest description is a
short one, while BLEU pays for a fuller one, and a search needs every clause to tell similar queries apart.
"""

import random

from common.data.splits import Splits

_FUNCTIONS = {"max": "largest|highest", "min": "smallest|lowest", "avg": "average|mean", "sum": "total"}
_COLUMNS = ["price", "age", "weight"]
_TABLES = ["cars", "pets", "ships"]
_GROUPS = ["city", "year", "owner", "colour", "brand"]
_TESTS = {">": "above|over", "<": "below|under"}
_SIZES = {"train": 1000, "valid": 200, "test": 200}


def _example(name: str, rng: random.Random) -> dict[str, object]:
    function, column, table, group, test = (rng.choice([*x]) for x in (_FUNCTIONS, _COLUMNS, _TABLES, _GROUPS, _TESTS))
    tested, limit = rng.choice(_COLUMNS), rng.randrange(1, 10)

    def describe() -> str:
        adjective, relation = (rng.choice(words.split("|")) for words in (_FUNCTIONS[function], _TESTS[test]))
        parts = [
            (f"{rng.choice(['find', 'get'])} the {adjective} {column}", 1), (f"of {table}", 0.5),
            (f"with {tested} {relation} {limit}", 0.4), (f"for each {group}", 0.4),
        ]  # fmt: skip
        return " ".join(text for text, chance in parts if rng.random() < chance)

    query = f"select {function} ( {column} ) from {table} where {tested} {test} {limit} group by {group}"
    return {"id": name, "src": query, "refs": [describe() for _ in range(3)]}


def toy_pairs() -> Splits:
    rng = random.Random(0)
    return {split: [_example(f"{split}-{n}", rng) for n in range(size)] for split, size in _SIZES.items()}
