"""Learning curves."""

import io
from pathlib import Path
from typing import Any

from benchmarks.run_groups import Record
from common.errors import InputError, require
from common.files import atomic_write

_STYLE = {
    "text.parse_math": False,  # a label with $ stays text
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _draw_run(axes: Any, run: Record, name: str, axis: str, colour: str) -> Any:
    """Returns its solid line, or None if the run has not logged the value."""
    rows = [row for row in run.rows("metrics.jsonl") if name in row]
    if not rows:
        return None
    xs = [row["global_step" if axis == "updates" else axis] for row in rows]
    ys = [row[name] for row in rows]
    first_rl = next((i for i, row in enumerate(rows) if row["phase"] == "rl"), len(rows))
    start = max(0, first_rl - 1)  # RL's line begins where the dashed one ends
    axes.plot(xs[:first_rl], ys[:first_rl], "--", color=colour)
    (line,) = axes.plot(xs[start:], ys[start:], color=colour)
    return line


def plot_curves(groups: dict[str, list[Record]], name: str, axis: str, path: Path) -> None:
    """A line for each run, in its row's colour. It is dashed until RL begins."""
    kind = path.suffix[1:].lower()
    if kind not in ("svg", "pdf", "png"):
        raise InputError(f"--plot {path}: name an .svg, .pdf or .png file")
    image = io.BytesIO()
    with require("matplotlib", "plot").rc_context(_STYLE):
        figure = require("matplotlib.figure", "plot").Figure(figsize=(6.4, 3.2), layout="constrained")
        axes = figure.add_subplot(xlabel=axis, ylabel=name)
        legend = {}
        for n, (label, runs) in enumerate(groups.items()):
            for run in runs:
                line = _draw_run(axes, run, name, axis, f"C{n}")
                if line:
                    legend[label if run.results else f"{label} (unfinished)"] = line
        if not legend:
            raise InputError(f"--curve {name}: no run has logged it")
        axes.legend(legend.values(), legend, frameon=False)
        undated = {"Date": None} if kind == "svg" else None  # so that the same runs give the same file
        figure.savefig(image, format=kind, dpi=200, metadata=undated)
    with atomic_write(path) as file:
        file.write(image.getbuffer())
