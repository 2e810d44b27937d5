"""What an evaluation gives, and how it is shown to a person."""

import base64
import io
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.data.photos import open_photo
from common.errors import warn
from common.metrics.habits import worse_habits

_STYLE = """body{font:16px system-ui,sans-serif;margin:24px;display:grid;gap:24px;
grid-template-columns:repeat(auto-fill,minmax(240px,1fr))}figure{margin:0;overflow-wrap:anywhere}
img{width:100%;height:240px;object-fit:contain;background:#eee}small{display:block;color:#666}"""


@dataclass
class Evaluation:
    scores: dict[str, float]
    predictions: list[dict[str, Any]] = field(default_factory=list)  # for every example: id, text and its own scores
    samples: list[dict[str, str]] = field(default_factory=list)  # the same few each time: id, output, reference
    variants: dict[str, str] = field(default_factory=dict)  # for a score whose name does not say how it is computed

    def label(self, name: str) -> str:
        return f"{name} ({self.variants[name]})" if name in self.variants else name


def one_line(text: str) -> str:
    return " ".join(text.split())


def merge_logs(logs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The log of an update from those of its micro-batches: the sum of their `tokens`, and the mean of all else."""
    if len(logs) == 1:
        return logs[0]
    stacked = {name: torch.stack([log[name].detach() for log in logs]) for name in logs[0]}
    return {name: x.sum() if name == "tokens" else x.float().mean() for name, x in stacked.items()}


def closing_table(
    before: dict[str, Evaluation], after: dict[str, Evaluation], control: dict[str, Evaluation] | None = None
) -> str:
    """Every score by split: before RL, the same model with beam search if that is given, and after RL. Then samples."""
    columns = []
    for split in after:
        columns.append((f"  {split} before", before[split]))
        if control:
            columns.append(("+ beam".rjust(10), control[split]))
        columns.append(("after".rjust(10), after[split]))

    labels = {name: after["test"].label(name) for name in after["test"].scores}
    label_width = max(map(len, labels.values()))
    lines = ["", " " * label_width + "".join(head for head, _ in columns)]
    for name, label in labels.items():
        cells = [_cell(evaluation.scores.get(name), len(head)) for head, evaluation in columns]
        lines.append(label.ljust(label_width) + "".join(cells))

    for old, new in zip(before["test"].samples, after["test"].samples, strict=True):
        lines += ["", f"{new['id']}  {new.get('input', '')}".strip()]
        if "reference" in new:
            lines.append(f"  reference: {new['reference']}")
        lines += [f"  before RL: {old['output']}", f"  after RL:  {new['output']}"]
    return "\n".join(lines)


def _cell(score: float | None, width: int) -> str:
    if score is None:
        return " " * width
    digits = 0 if isinstance(score, int) else 3
    return f"{score:{width}.{digits}f}"


def verdict(results: dict[str, Any]) -> str:
    """Which model the closing table shows as "after", from what results.json holds."""
    updates = results["rl_updates"]
    if not updates:
        return 'No RL update ran, so "after" is the starting model.'
    if results["best_rl_step"]:
        sentence = f'"After" is best.pt, from RL update {results["best_rl_step"]:,} of {updates:,}.'
    else:
        sentence = f"RL did not help: no validation in {updates:,} updates beat the start."
        sentence += ' So "after" is the starting model.'
    if "final" in results and results["best_rl_step"] < updates:
        metric = results["metric"]
        scores = [f"{scores[metric]:.3f} on {split}" for split, scores in results["final"].items()]
        sentence += f" The last policy's {metric} is {', '.join(scores)}."
    return sentence


def cautions(results: dict[str, Any]) -> list[str]:
    """What speaks against the model that RL gave, on validation, from what results.json holds."""
    if not results["best_rl_step"]:
        return []
    after = results["after_rl"]["valid"]
    sentences = worse_habits(results["before_rl"]["valid"], after)
    if "control" in results:
        metric = results["metric"]
        control = results["control"]["valid"][metric]
        if control >= after[metric]:
            sentences.append(f"beam search alone reaches {metric} {control:.3f}, and RL only {after[metric]:.3f}")
    return [f"on validation, {sentence}" for sentence in sentences]


def warn_if_constant_wins(
    name: str, before: dict[str, Evaluation], after: dict[str, Evaluation], advice: str = ""
) -> None:
    """Warn if one fixed output has as high a score of this name as the model, both before and after RL.

    The test split counts too. The model was picked on validation, so a small one flatters it.
    """
    for split in ("valid", "test"):
        score = max(before[split].scores[name], after[split].scores[name])
        constant = after[split].scores[f"constant_{name}"]
        if score <= constant:
            scores = f"{name} {score:.1f} against {constant:.1f} on {split}"
            warn(f"the model is no better than a constant output: {scores}{advice}")
            return


def photo_page(entries: list[tuple[Path, str, str]]) -> str:
    """One self-contained HTML page from (photo, name, caption) entries."""
    figures = []
    for path, name, caption in entries:
        photo = open_photo(path)
        photo.thumbnail((400, 400))
        jpeg = io.BytesIO()
        photo.save(jpeg, "JPEG")
        image = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
        text = f"<figcaption>{escape(caption)}<small>{escape(name)}</small></figcaption>"
        figures.append(f"<figure>{image}{text}</figure>")
    head = f'<!doctype html><meta charset="utf-8"><title>Captions</title><style>{_STYLE}</style>'
    return "\n".join([head, *figures])
