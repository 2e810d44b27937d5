from pathlib import Path

import pytest

from helpers import write_jsonl
from tiny_models import tiny_hugging_face

REWARD = """
def share_of_letter(texts, examples):
    return [sum(map(text.count, example["answer"]["letters"])) / 6 for text, example in zip(texts, examples)]
"""


@pytest.fixture
def flags():
    """Prompts as text and as chats, with a column that only the reward can read."""
    rows = []
    for n in range(20):
        text = f"A  {'b' * n}\n"
        chat = [{"role": "system", "content": "B"}, {"role": "user", "content": text}]
        rows.append({"prompt": chat if n % 2 else text, "answer": {"letters": "abcdefgh"}})
    write_jsonl(Path("prompts.jsonl"), rows)
    Path("reward.py").write_text(REWARD)
    return {
        "data": "prompts.jsonl", "reward_fn": "reward.py:share_of_letter", "model": tiny_hugging_face("llama", "llama"),
        "lora_rank": 2, "max_length": 6, "batch_size": 4, "rl_steps": 4, "eval_every": 2, "lr": 0.03, "run_dir": "run",
        "cuda": False,
    }  # fmt: skip
