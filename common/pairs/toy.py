"""A generated text-to-text task: describe an SQL query.

40% of the references leave out the query's conditions, and the others word them in many different ways. So a supervised
model writes the short description, which is the likeliest one. RL has something to gain: BLEU is higher for the full
description, and retrieval needs the conditions to tell similar queries apart.
"""

import random

from common.data.batches import Example
from common.data.splits import Splits

_FUNCTIONS = {
    "max": ["largest", "highest"],
    "min": ["smallest", "lowest"],
    "avg": ["average", "mean"],
    "sum": ["total"],
}
_COMPARISONS = {">": ["above", "over"], "<": ["below", "under"]}
_CONNECTIVES = ["with", "having", "whose", "where", "given"]
_COLUMNS = ["price", "age", "weight"]
_TABLES = ["cars", "pets", "ships"]
_GROUPS = ["city", "year", "owner", "colour", "brand"]
_SIZES = {"train": 2000, "valid": 200, "test": 200}


def _example(name: str, rng: random.Random) -> Example:
    function = rng.choice(list(_FUNCTIONS))
    column = rng.choice(_COLUMNS)
    table = rng.choice(_TABLES)
    group = rng.choice(_GROUPS)
    comparison = rng.choice(list(_COMPARISONS))
    compared = rng.choice(_COLUMNS)
    limit = str(rng.randrange(1, 10))
    query = f"select {function} ( {column} ) from {table} where {compared} {comparison} {limit} group by {group}"

    # For each position in the description, the words to choose from.
    places = [["find", "get"], ["the"], _FUNCTIONS[function], [column], ["of"], [table]]
    if rng.random() < 0.6:
        places += [_CONNECTIVES, [compared], _COMPARISONS[comparison], [limit], ["for each"], [group]]
    description = " ".join(rng.choice(words) for words in places)
    return {"id": name, "src": query, "refs": [description]}


def toy_pairs() -> Splits:
    rng = random.Random(0)
    splits = {}
    for split, size in _SIZES.items():
        splits[split] = [_example(f"{split}-{n}", rng) for n in range(size)]
    return splits
