"""Learning curves."""

import io
from pathlib import Path

from benchmarks.run_groups import Record
from common.errors import InputError, require
from common.files import atomic_write


def plot_curves(groups: dict[str, list[Record]], name: str, axis: str, path: Path) -> None:
    """A line for each run, in its row's colour. It is dashed until RL begins."""
    if (kind := path.suffix[1:].lower()) not in ("svg", "pdf", "png"):
        raise InputError(f"--plot {path}: name an .svg, .pdf or .png file")
    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False}
    with require("matplotlib", "plot").rc_context(style | {"axes.spines.right": False}):
        figure = require("matplotlib.figure", "plot").Figure(figsize=(6.4, 3.2), layout="constrained")
        axes, legend = figure.add_subplot(xlabel=axis, ylabel=name), dict[str, object]()
        for n, (label, runs) in enumerate(groups.items()):
            for run in runs:
                rows = [row for row in run.rows("metrics.jsonl") if name in row]
                start = next((i for i, row in enumerate(rows) if row["phase"] == "rl"), len(rows))
                xs, ys = ([row[key] for row in rows] for key in ("global_step" if axis == "updates" else axis, name))
                axes.plot(xs[:start], ys[:start], "--", color=f"C{n}")
                (line,) = axes.plot(xs[max(0, start - 1) :], ys[max(0, start - 1) :], color=f"C{n}")
                legend |= {label + " (unfinished)" * (not run.results): line} if rows else {}
        if not legend:
            raise InputError(f"--curve {name}: no run has logged it")
        axes.legend(legend.values(), legend, frameon=False)
        figure.savefig(image := io.BytesIO(), format=kind, dpi=200)
    with atomic_write(path) as file:
        file.write(image.getbuffer())
