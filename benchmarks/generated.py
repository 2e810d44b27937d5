"""Data of any size for every script, with words drawn by Zipf's law. There is nothing in it to learn."""

from pathlib import Path
from typing import Any

import numpy as np

from common.codraw.scenes import PIECES, format_scene
from common.files import json_lines, write_json, write_text


def _texts(rng: np.random.Generator, count: int, length: int, words: int) -> list[str]:
    """Every word occurs, if there is room for that."""
    names = np.array([f"w{n}" for n in range(words)], object)
    weights = 1 / np.arange(1, words + 1)
    ids = rng.choice(words, count * length, p=weights / weights.sum())
    ids[:words] = np.arange(words)[: len(ids)]
    return list(map(" ".join, names[ids].reshape(count, length).tolist()))


def _game(rng: np.random.Generator, messages: list[str]) -> dict[str, object]:
    """Each message adds a piece."""
    canvas = np.zeros((PIECES, 6), int)
    dialog = []
    for piece, message in zip(rng.permutation(PIECES), messages, strict=False):
        before = format_scene(canvas)
        canvas[piece] = (1, *rng.integers([500, 400, 3, 2]), 0)
        dialog.append({"msg_t": message, "abs_b": before, "abs_d": format_scene(canvas)})
    return {"abs_t": format_scene(canvas), "dialog": dialog}


def write_data(script: str, folder: Path, size: int, held_out: int, words: int, regions: int = 1) -> list[str]:
    """`size` training examples of about the real tasks' lengths. Returns the flags that name them."""
    rng = np.random.default_rng(0)
    splits = ["train"] * size + ["valid", "test"] * held_out
    total = len(splits)
    path = folder / "data.json"
    flags = ["--data", str(path), "--min-count", "1"]
    if script == "codraw_teller_rl":
        texts = _texts(rng, 7 * total, 13, words)
        games = {f"{split}_{n:07}": _game(rng, texts[n::total]) for n, split in enumerate(splits)}
        write_json(path, {"data": games})
        return flags

    rows: list[dict[str, Any]] = [{"id": n, "split": split} for n, split in enumerate(splits)]
    outputs = _texts(rng, 5 * total, 11, words)
    if script == "a2c_seq2seq":
        for row, source, output in zip(rows, _texts(rng, total, 40, words), outputs, strict=False):
            row.update(src=source, refs=[output])
    elif script == "discriminator_rl":
        for row, passage, output in zip(rows, _texts(rng, total, 120, words), outputs, strict=False):
            row.update(context=passage, answer=passage.split()[60], question=output)
    else:
        for n, row in enumerate(rows):
            row["refs"] = outputs[n::total]
        some = rng.random((64, regions, 2048), np.float32).astype(np.float16)
        ids = np.arange(total)
        np.savez(folder / "features.npz", ids=ids, features=some[ids % len(some)])
        flags += ["--features", str(folder / "features.npz")]
    write_text(path, json_lines(rows))
    return flags
