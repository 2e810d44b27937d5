"""A generated captioning task: an animal does something somewhere.

As with people, each writer picks their own words and leaves most details out. So the likeliest caption is a
bland one, while CIDEr-D pays for the details: that is what RL has to find.
"""

import random

import numpy as np

from common.data.splits import Splits

_WORDS = {  # a detail's values, each with its synonyms
    "size": ["small|little|tiny", "big|large|huge"],
    "colour": ["black", "white", "brown", "grey|gray", "spotted", "golden|yellow"],
    "animal": ["dog|puppy", "cat|kitten", "horse|pony", "goat", "rabbit|bunny", "fox", "bear", "pig|piglet"],
    "action": ["run|race", "sleep|rest", "play", "walk|stroll", "jump|leap", "eat|feed"],
    "place": ["on the beach|on the sand", "in the snow", "in a field|in the grass", "on a road|on the street",
              "in the woods|in a forest", "by a lake|by the water"],
    "thing": ["ball", "fence|gate", "tree", "car|truck", "bench", "child|kid"],
}  # fmt: skip
_ING = {"run": "running", "race": "racing"}
_SIZES = {"train": 800, "valid": 200, "test": 200}
_WIDTH = 32


def _describe(scene: dict[str, int], rng: random.Random) -> str:
    word = {kind: rng.choice(_WORDS[kind][value].split("|")) for kind, value in scene.items()}
    verb = rng.choice([word["action"] + "s"] * 2 + ["is " + _ING.get(word["action"], word["action"] + "ing")])
    parts = [
        (rng.choice(["A", "A", "The"]), 1), (word["size"], 0.3), (word["colour"], 0.4), (word["animal"], 1), (verb, 1),
        (word["place"], 0.6), (f"{rng.choice(['near', 'beside'])} a {word['thing']}", 0.4),
    ]  # fmt: skip
    return " ".join(text for text, chance in parts if rng.random() < chance) + "."


def toy_captions() -> tuple[Splits, dict[str, np.ndarray]]:
    """The examples, and by id their features: a noisy sum of all details, then one region for each."""
    rng, noise = random.Random(0), np.random.RandomState(0)
    codes = {kind: noise.randn(len(values), _WIDTH) for kind, values in _WORDS.items()}
    splits: Splits = {name: [] for name in _SIZES}
    features = {}
    for name, size in _SIZES.items():
        for number in range(size):
            scene = {kind: rng.randrange(len(values)) for kind, values in _WORDS.items()}
            splits[name].append({"id": f"{name}-{number}", "refs": [_describe(scene, rng) for _ in range(5)]})
            regions = np.stack([codes[kind][value] for kind, value in scene.items()])
            features[f"{name}-{number}"] = np.vstack([regions.sum(0), regions]) + 0.5 * noise.randn(7, _WIDTH)
    return splits, features
