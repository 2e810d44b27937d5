"""A generated captioning task: an animal does something somewhere.

As with people, each writer picks their own words and leaves most details out. So the likeliest caption is a
bland one, while CIDEr-D pays for the details: that is what RL has to find.
"""

import random

import numpy as np

from common.data.splits import Splits

_DETAILS = {  # each detail's values, with | between a value's synonyms
    "size": ["small|little|tiny", "big|large|huge"],
    "colour": ["black", "white", "brown", "grey|gray", "spotted", "golden|yellow"],
    "animal": ["dog|puppy", "cat|kitten", "horse|pony", "goat", "rabbit|bunny", "fox", "bear", "pig|piglet"],
    "action": ["run|race", "sleep|rest", "play", "walk|stroll", "jump|leap", "eat|feed"],
    "place": [
        "on the beach|on the sand",
        "in the snow",
        "in a field|in the grass",
        "on a road|on the street",
        "in the woods|in a forest",
        "by a lake|by the water",
    ],
    "thing": ["ball", "fence|gate", "tree", "car|truck", "bench", "child|kid"],
}
_IRREGULAR_PARTICIPLES = {"run": "running", "race": "racing"}
_IMAGES = {"train": 800, "valid": 200, "test": 200}
_CAPTIONS_PER_IMAGE = 5
_FEATURE_WIDTH = 32


def _describe(scene: dict[str, int], rng: random.Random) -> str:
    """One writer's caption. `scene` has the number of each detail's value."""
    word = {}
    for detail, value in scene.items():
        synonyms = _DETAILS[detail][value].split("|")
        word[detail] = rng.choice(synonyms)

    action = word["action"]
    participle = _IRREGULAR_PARTICIPLES.get(action, f"{action}ing")
    verb = rng.choice([f"{action}s", f"{action}s", f"is {participle}"])
    article = rng.choice(["A", "A", "The"])
    preposition = rng.choice(["near", "beside"])

    # Each part, with the chance that the writer mentions it.
    parts = [
        (article, 1),
        (word["size"], 0.3),
        (word["colour"], 0.4),
        (word["animal"], 1),
        (verb, 1),
        (word["place"], 0.6),
        (f"{preposition} a {word['thing']}", 0.4),
    ]
    mentioned = [text for text, chance in parts if rng.random() < chance]
    return " ".join(mentioned) + "."


def toy_captions() -> tuple[Splits, dict[str, np.ndarray]]:
    """The examples, and their features by id: a region that sums all details, then one for each, all with noise."""
    rng = random.Random(0)
    noise = np.random.RandomState(0)
    vectors = {detail: noise.randn(len(values), _FEATURE_WIDTH) for detail, values in _DETAILS.items()}

    splits: Splits = {name: [] for name in _IMAGES}
    features = {}
    for name, size in _IMAGES.items():
        for number in range(size):
            image = f"{name}-{number}"
            scene = {detail: rng.randrange(len(values)) for detail, values in _DETAILS.items()}
            refs = [_describe(scene, rng) for _ in range(_CAPTIONS_PER_IMAGE)]
            splits[name].append({"id": image, "refs": refs})

            details = np.stack([vectors[detail][value] for detail, value in scene.items()])
            regions = np.vstack([details.sum(0), details])
            features[image] = regions + 0.5 * noise.randn(*regions.shape)
    return splits, features
