"""What a run reports as it goes: metrics.jsonl, its mirror in wandb, and the progress on the terminal."""

import json
import sys
import time
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from common import ranks
from common.process import discard_output
from common.run_folder import RunFolder
from common.tracking import Tracker

_LOG_EVERY = 10  # updates are logged as their mean, so that the device is read only this often
_FLAT_ROWS = 3  # so many of those rows without any advantage bring a warning
_SECONDS_BETWEEN_LINES = 30  # of progress, when the output goes to a file or a pipe


def mean_over_ranks(values: dict[str, Any]) -> dict[str, float]:
    """Numbers and one-element tensors as floats. A device is read once for all of its tensors."""
    on_device = {name: x.double().view(()) for name, x in values.items() if isinstance(x, Tensor) and not x.is_cpu}
    if on_device:
        values = values | dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))
    ours = torch.tensor([float(value) for value in values.values()], dtype=torch.double)
    return dict(zip(values, ranks.average(ours).tolist(), strict=True))


class RunLog:
    """`progress` is the run's, and is saved with last.pt. `started` is the run's start on the monotonic clock."""

    def __init__(self, folder: RunFolder, tracker: Tracker | None, progress: dict[str, Any], started: float) -> None:
        self._folder = folder
        self._tracker = tracker
        self._progress = progress
        self._started = started
        self._flat_rows = 0
        self.reader_gone = False
        self.latest: dict[str, float] = {}  # this phase's last row of updates

    def say(self, line: str) -> None:
        """Print a line above the progress bar. A closed pipe must not keep the run from saving."""
        try:
            tqdm.write(line)
        except BrokenPipeError:
            discard_output()
            self.reader_gone = True

    def begin_phase(self, updates: int) -> tqdm:
        """The phase's progress bar, which shows only on a terminal."""
        self.latest = {}
        self._updates = updates
        self._first_step = self._progress["step"]
        self._phase_time = self._row_time = self._line_time = time.monotonic()
        hidden = ranks.rank() > 0 or not sys.stderr.isatty()
        self._bar = tqdm(desc=self._progress["phase"], total=updates, initial=self._first_step, disable=hidden)
        return self._bar

    def add_update(self, values: dict[str, Tensor | float], flush: bool) -> dict[str, float]:
        """Note one update's values. When a row is due, return the means since the last row, and else nothing."""
        pending = self._progress["pending"]
        pending.append({name: x.detach() if isinstance(x, Tensor) else x for name, x in values.items()})
        if len(pending) < _LOG_EVERY and not flush:
            return {}
        self._progress["pending"] = []

        latest = pending[-1]  # it stands in where an earlier update, perhaps of an earlier release, lacks a name
        sums = mean_over_ranks({name: sum(row.get(name, latest[name]) for row in pending) for name in latest})
        tokens = round(sums.pop("tokens") * ranks.count())
        self._progress["tokens"] += tokens
        seconds = time.monotonic() - self._row_time
        self._row_time += seconds
        means = {name: total / len(pending) for name, total in sums.items()}
        return means | {"charts/tokens": self._progress["tokens"], "charts/SPS": round(tokens / max(seconds, 1e-9))}

    def write_updates(self, row: dict[str, float]) -> None:
        """Record and show what `add_update` returned."""
        self.latest = row
        self._watch_advantages(row)
        self.write(row)
        losses = [name for name in row if name.startswith("losses/")]
        names = ["charts/episodic_return", *losses[:1], "charts/learning_rate"]
        summary = ", ".join(f"{name.partition('/')[2]} {row[name]:.3g}" for name in names if name in row)
        self._bar.set_postfix_str(summary, refresh=False)

        now = time.monotonic()
        if not sys.stdout.isatty() and now - self._line_time >= _SECONDS_BETWEEN_LINES:
            self._line_time = now
            step = self._progress["step"]
            rate = (step - self._first_step) / (now - self._phase_time)
            left = tqdm.format_interval((self._updates - step) / rate)
            phase = self._progress["phase"]
            self.say(f"{phase} {step:>6}/{self._updates}: {summary}; {rate:.3g} updates/s, {left} left")

    def _watch_advantages(self, row: dict[str, float]) -> None:
        spread = min(row.get("charts/abs_advantage", 1), row.get("charts/reward_std", 1))
        self._flat_rows = self._flat_rows + 1 if spread < 1e-6 else 0
        if self._flat_rows == _FLAT_ROWS:
            self.say(
                f"Warning: up to update {self._progress['global_step']:,}, {_FLAT_ROWS} logged rows in a row had only "
                "advantages of zero, so the reward teaches nothing. Check that it tells an input's samples apart"
            )

    def write(self, values: dict[str, float], samples: list[dict[str, str]] | None = None) -> None:
        """Add a row to metrics.jsonl, and to wandb."""
        row = {
            "phase": self._progress["phase"],
            "global_step": self._progress["global_step"],
            "seconds": round(time.monotonic() - self._started, 2),
            **values,
        }
        stored = row | {"samples": samples} if samples else row
        line = json.dumps(stored).encode() + b"\n"
        self._folder.append_metrics(line, self._progress["metrics_bytes"])
        self._progress["metrics_bytes"] += len(line)
        if self._tracker:
            self._tracker.log(row, samples)
