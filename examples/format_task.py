"""The generated task of grpo.py: answer a question about two facts, in the format that the prompt states.

    Tom has a red kite. Ann has a blue ball. What color is Ann's ball? Reply in JSON, as {"answer": "..."}.

An output succeeds if it is the right word in that format, and nothing else: {"answer": "blue"}. So neither an empty
format nor a list of guesses passes. The splits share no name and no answer.
"""

import random
import re

import torch

from common.data.batches import Example, Tensors
from common.data.splits import SPLITS, Splits

# Each format's instruction, and what stands before and after the answer.
_FORMATS = {
    "json": ('Reply in JSON, as {"answer": "..."}.', '{"answer": "', '"}'),
    "label": ('Start with "Answer:", then give one word.', "Answer: ", ""),
    "bold": ("Reply with one word in bold, as **...**.", "**", "**"),
    "tag": ("Reply with one word in tags, as <answer>...</answer>.", "<answer>", "</answer>"),
}
# Each topic's fact, its question, and its answers.
_TOPICS = [
    (
        "{name} has a {answer} {thing}.",
        "What color is {name}'s {thing}?",
        "red blue green yellow black white pink brown purple gray silver golden",
    ),
    (
        "{name} lives in {answer}.",
        "Where does {name} live?",
        "Paris Tokyo London Rome Berlin Madrid Cairo Boston Sydney Moscow Dublin Vienna Chicago Toronto Lisbon Athens",
    ),
    (
        "{name} likes to eat {answer}.",
        "What does {name} like to eat?",
        "rice bread cheese soup pasta fish beans pizza salad cake eggs corn honey grapes carrots noodles",
    ),
    (
        "{name} works as a {answer}.",
        "What is {name}'s job?",
        "doctor teacher farmer pilot nurse baker lawyer driver singer dentist painter writer chef judge sailor banker",
    ),
]
_NAMES = "Tom Ann Mia Leo Sam Eva Ben Zoe Max Amy Dan Kim Joe Sara Paul Lucy Omar Nina Ivan Emma Hugo Lily Adam Rosa"
_THINGS = ["kite", "ball", "hat", "car", "bag", "cup", "coat", "bike"]
_SIZES = {"train": 2000, "valid": 64, "test": 200}


def _share(words: str, split: str) -> list[str]:
    """Half of the words are for training, and a quarter each for validation and test."""
    owners = ["train", "valid", "train", "test"]
    return [word for n, word in enumerate(words.split()) if owners[n % 4] == split]


def _example(split: str, number: int, rng: random.Random) -> Example:
    fact, question, all_answers = rng.choice(_TOPICS)
    names = rng.sample(_share(_NAMES, split), 2)
    answers = rng.sample(_share(all_answers, split), 2)
    things = rng.sample(_THINGS, 2)

    # The question is about the first person, whose fact may come second.
    facts = [fact.format(name=names[i], answer=answers[i], thing=things[i]) for i in rng.sample([0, 1], 2)]
    format_name = list(_FORMATS)[number % len(_FORMATS)]
    instruction, _, _ = _FORMATS[format_name]
    prompt = " ".join([*facts, question.format(name=names[0], thing=things[0]), instruction])
    return {"id": f"{split}-{number}", "src": prompt, "format": format_name, "answer": answers[0], "wrong": answers[1]}


def toy_prompts() -> Splits:
    rng = random.Random(0)
    splits = {}
    for split in SPLITS:
        splits[split] = [_example(split, number, rng) for number in range(_SIZES[split])]
    return splits


def checks(text: str, example: Example) -> dict[str, bool]:
    """The last three are steps towards `success`."""
    _, before, after = _FORMATS[example["format"]]
    words = re.findall(r"\w+", text.lower())
    is_right = example["answer"].lower() in words and example["wrong"].lower() not in words
    in_format = re.fullmatch(rf"{re.escape(before)}(\w+){re.escape(after)}", text)
    return {
        "success": in_format is not None and in_format[1].lower() == example["answer"].lower(),
        "right_word": is_right,
        "right_format": in_format is not None,
        "right_opening": text.startswith(before),
    }


def checked(texts: list[str], examples: list[Example], ids: list[list[int]]) -> Tensors:
    """For evaluations: each check's result for each text, as 1 or 0."""
    passed = list(map(checks, texts, examples))
    columns = {}
    for name in passed[0]:
        values = [float(results[name]) for results in passed]
        columns[name] = torch.tensor(values)
    return columns


def reward(texts: list[str], examples: list[Example]) -> list[float]:
    """The share of three steps that each text has taken: the opening, the whole format, and success.

    At first few samples succeed. The right word alone earns nothing, or the model settles for it in a sentence.
    """
    rewards = []
    for text, example in zip(texts, examples, strict=True):
        passed = checks(text, example)
        steps = passed["right_opening"] + passed["right_format"] + passed["success"]
        rewards.append(steps / 3)
    return rewards
