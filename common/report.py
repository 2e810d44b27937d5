"""What an evaluation gives, and how it is shown to a person."""

import base64
import io
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from common.data.photos import open_photo

_STYLE = """body{font:16px system-ui,sans-serif;margin:24px;display:grid;gap:24px;
grid-template-columns:repeat(auto-fill,minmax(240px,1fr))}figure{margin:0;overflow-wrap:anywhere}
img{width:100%;height:240px;object-fit:contain;background:#eee}small{display:block;color:#666}"""


@dataclass
class Evaluation:
    scores: dict[str, float]
    predictions: list[dict[str, Any]]  # for every example: id, text and its own scores
    samples: list[dict[str, str]]  # for the same few examples each time: id, output and reference


def closing_table(before: dict[str, Evaluation], after: dict[str, Evaluation]) -> str:
    """Every score by split, before and after RL, then test samples."""
    lines = ["", " " * 12 + "".join(f"{split + ' before':>14}{'after':>9}" for split in after)]
    for name in after["test"].scores:
        cells = (f"{before[split].scores[name]:14.3f}{after[split].scores[name]:9.3f}" for split in after)
        lines.append(f"{name:12}" + "".join(cells))
    for old, new in zip(before["test"].samples, after["test"].samples, strict=True):
        lines += [
            "",
            new["id"],
            f"  reference: {new['reference']}",
            f"  before RL: {old['output']}",
            f"  after RL:  {new['output']}",
        ]
    return "\n".join(lines)


def photo_page(entries: list[tuple[Path, str, str]]) -> str:
    """One self-contained HTML page from (photo, name, caption) entries."""
    figures = []
    for path, name, caption in entries:
        photo, jpeg = open_photo(path), io.BytesIO()
        photo.thumbnail((400, 400))
        photo.save(jpeg, "JPEG")
        image = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
        figures.append(
            f"<figure>{image}<figcaption>{escape(caption)}<small>{escape(name)}</small></figcaption></figure>"
        )
    return f'<!doctype html><meta charset="utf-8"><title>Captions</title><style>{_STYLE}</style>\n' + "\n".join(figures)
