"""Learning curves."""

from pathlib import Path
from typing import Any

from common.errors import InputError, require
from common.files import writing

_STYLE = {
    "text.parse_math": False,  # a label with $ stays text
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def plot_curves(logs: dict[str, Any], name: str, axis: str, path: Path) -> None:
    """`logs` has, for each label, the rows of each run's metrics.jsonl. A run's line is dashed until RL begins."""
    if path.suffix not in (".svg", ".pdf", ".png"):
        raise InputError(f"--plot {path}: name an .svg, .pdf or .png file")
    with require("matplotlib", "plot").rc_context(_STYLE), writing(path):
        figure = require("matplotlib.figure", "plot").Figure(figsize=(6.4, 3.2), layout="constrained")
        axes = figure.add_subplot(xlabel=axis, ylabel=name)
        legend = {}
        for n, label in enumerate(logs):
            for log in logs[label]:
                rows = [row for row in log if name in row]
                xs = [row["global_step" if axis == "updates" else axis] for row in rows]
                ys = [row[name] for row in rows]
                first_rl = [*(row["phase"] for row in rows), "rl"].index("rl")
                start = max(0, first_rl - 1)  # RL's line begins where the dashed one ends
                if rows:
                    axes.plot(xs[:first_rl], ys[:first_rl], "--", color=f"C{n}")
                    (legend[label],) = axes.plot(xs[start:], ys[start:], color=f"C{n}")
        if not legend:
            raise InputError(f"--curve {name}: no run has logged it")
        axes.legend(legend.values(), legend, frameon=False)
        undated = {"Date": None} if path.suffix == ".svg" else None  # so that the same runs give the same file
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=200, metadata=undated)
