"""A generated text-to-text task: describe an SQL query.

Some writers leave the conditions out, and the others each pick their own words. So the likeliest description is the
short one, while BLEU pays for the full one, and a search needs the conditions to tell similar queries apart.
"""

import random

from common.data.splits import Splits

_FUNCTIONS = {"max": "largest|highest", "min": "smallest|lowest", "avg": "average|mean", "sum": "total"}
_COLUMNS = ["price", "age", "weight"]
_TABLES = ["cars", "pets", "ships"]
_GROUPS = ["city", "year", "owner", "colour", "brand"]
_TESTS = {">": "above|over", "<": "below|under"}
_SIZES = {"train": 2000, "valid": 200, "test": 200}


def _example(name: str, rng: random.Random) -> dict[str, object]:
    function, column, table, group, test = (rng.choice([*x]) for x in (_FUNCTIONS, _COLUMNS, _TABLES, _GROUPS, _TESTS))
    tested, limit = rng.choice(_COLUMNS), rng.randrange(1, 10)
    query = f"select {function} ( {column} ) from {table} where {tested} {test} {limit} group by {group}"
    parts = ["find|get", "the", _FUNCTIONS[function], column, "of", table]
    if rng.random() < 0.6:
        parts += ["with|having|whose|where|given", tested, _TESTS[test], str(limit), "for each", group]
    return {"id": name, "src": query, "refs": [" ".join(rng.choice(part.split("|")) for part in parts)]}


def toy_pairs() -> Splits:
    rng = random.Random(0)
    return {split: [_example(f"{split}-{n}", rng) for n in range(size)] for split, size in _SIZES.items()}
