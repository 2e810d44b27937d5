"""What an evaluation gives, and how it is shown to a person."""

import base64
import io
from dataclasses import dataclass, field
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
    predictions: list[dict[str, Any]] = field(default_factory=list)  # for every example: id, text and its own scores
    samples: list[dict[str, str]] = field(default_factory=list)  # the same few each time: id, output, reference
    variants: dict[str, str] = field(default_factory=dict)  # for a score whose name does not say how it is computed
    criteria: dict[str, float] = field(default_factory=dict)  # by checkpoint's name, if not the headline score

    def label(self, name: str) -> str:
        return f"{name} ({self.variants[name]})" if name in self.variants else name


def one_line(text: str) -> str:
    return " ".join(text.split())


def closing_table(before: dict[str, Evaluation], after: dict[str, Evaluation]) -> str:
    """Every score by split, before and after RL, then test samples."""
    width = max(len(after["test"].label(name)) for name in after["test"].scores)
    rows = {"": [(f"  {split} before", "after") for split in after]}
    for name in after["test"].scores:
        pairs = ((before[split].scores.get(name), after[split].scores.get(name)) for split in after)
        rows[after["test"].label(name)] = [(_cell(old), _cell(new)) for old, new in pairs]
    lines = [""]
    for label, cells in rows.items():
        columns = (f"{old:>{len(head)}}{new:>10}" for (old, new), (head, _) in zip(cells, rows[""], strict=True))
        lines.append(f"{label:{width}}" + "".join(columns))
    for old, new in zip(before["test"].samples, after["test"].samples, strict=True):
        lines += ["", f"{new['id']}  {new.get('input', '')}".strip(), f"  reference: {new['reference']}"]
        lines += [f"  before RL: {old['output']}", f"  after RL:  {new['output']}"]
    return "\n".join(lines)


def _cell(score: float | None) -> str:
    return "" if score is None else f"{score:.3f}"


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
