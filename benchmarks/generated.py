"""Data of any size for every script, with words drawn by Zipf's law. There is nothing in it to learn."""

import json
from pathlib import Path

import numpy as np

from common.codraw.scenes import PIECES, format_scene
from common.files import write_jsonl


def _texts(rng: np.random.Generator, count: int, length: int, words: int) -> list[str]:
    """Every word occurs, if there is room for that."""
    names, weights = np.array([f"w{n}" for n in range(words)], object), 1 / np.arange(1, words + 1)
    ids = rng.choice(words, count * length, p=weights / weights.sum())
    ids[: min(words, len(ids))] = np.arange(min(words, len(ids)))
    return list(map(" ".join, names[ids].reshape(count, length).tolist()))


def _game(rng: np.random.Generator, messages: list[str]) -> dict[str, object]:
    canvas, dialog = np.zeros((PIECES, 6), int), []
    for piece, message in zip(rng.permutation(PIECES), messages, strict=False):
        before, canvas[piece] = format_scene(canvas), (1, *rng.integers([500, 400, 3, 2]), 0)
        dialog.append({"msg_t": message, "abs_b": before, "abs_d": format_scene(canvas)})
    return {"abs_t": format_scene(canvas), "dialog": dialog}


def write_data(script: str, folder: Path, size: int, held_out: int, words: int, regions: int = 1) -> list[str]:
    """`size` training examples of about the real tasks' lengths. Returns the flags that name them."""
    rng, total = np.random.default_rng(0), size + 2 * held_out
    splits = ["train"] * size + ["valid", "test"] * held_out
    flags = ["--data", str(folder / "data.json"), "--min-count", "1"]
    if script == "codraw_teller_rl":
        texts = _texts(rng, 7 * total, 13, words)
        games = {f"{split}_{n:07}": _game(rng, texts[7 * n : 7 * n + 7]) for n, split in enumerate(splits)}
        (folder / "data.json").write_text(json.dumps({"data": games}))
        return flags
    rows: list[dict[str, object]]
    if script == "a2c_seq2seq":
        rows = [{"src": a, "refs": [b]} for a, b in zip(*(_texts(rng, total, n, words) for n in (40, 12)), strict=True)]
    elif script == "discriminator_rl":
        pairs = zip(*(_texts(rng, total, n, words) for n in (120, 11)), strict=True)
        rows = [{"context": a, "answer": a.split()[60], "question": b} for a, b in pairs]
    else:
        texts = _texts(rng, 5 * total, 11, words)
        rows = [{"refs": texts[5 * n : 5 * n + 5]} for n in range(total)]
        some = rng.random((64, regions, 2048), np.float32).astype(np.float16)
        np.savez(folder / "features.npz", ids=np.arange(total), features=some[np.arange(total) % len(some)])
        flags += ["--features", str(folder / "features.npz")]
    write_jsonl(folder / "data.json", (row | {"id": n, "split": splits[n]} for n, row in enumerate(rows)))
    return flags
