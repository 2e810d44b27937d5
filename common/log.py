"""The run's log: metrics.jsonl, rollouts.jsonl, and a printed line for each validation."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import errors, ranks
from common.data.batches import Batch, Columns, Phase, Tensors, row_of
from common.evaluation import Evaluation, one_line
from common.files import json_lines, writing
from common.interrupts import print_line
from common.padding import END, PAD
from common.rewards import OwnReward
from common.run_state import RunState
from common.tracking import Tracker

_SHOWN_GROUPS = 2  # inputs whose samples go into rollouts.jsonl at each logged row
_FLAT_UPDATES = 20
_FLAT_WARNING = f"the run is learning nothing. For {_FLAT_UPDATES} updates, each input's samples had equal rewards"


def require_finite(is_finite: dict[str, bool], update: int, folder: Path) -> None:
    for name in is_finite:
        if not is_finite[name]:
            raise FloatingPointError(
                f"{name} is not finite at update {update}. The last good checkpoints are in {folder}"
            )


def _is_reward_part(name: str) -> bool:
    return name.startswith("charts/reward_") and name != "charts/reward_std"


def _mean_over_ranks(values: dict[str, Any]) -> dict[str, float]:
    """A reward may log a name on only some of the ranks."""
    numbers = {name: float(value) for name, value in values.items()}
    by_rank = ranks.distributed_map(lambda _: numbers, range(ranks.count()))
    columns = defaultdict(list)
    for theirs in by_rank:
        for name, number in theirs.items():
            columns[name].append(number)
    return {name: sum(column) / len(column) for name, column in columns.items()}


class Logger:
    """Collects values between two rows. They stay on the device until their means become a row of metrics.jsonl."""

    def __init__(self, state: RunState | None = None, tracker: Tracker | None = None) -> None:
        self.reward: OwnReward | None = None  # what it gives to TRL's log_metric and log_extra is logged too
        self._state = state or RunState()
        self._tracker = tracker
        self._started = time.monotonic() - self._state.wall
        self._row_time = time.monotonic()
        self._row_step = self._state.global_step
        self._row: dict[str, float] = {}
        self._rollouts: Callable[[], list[dict[str, Any]]] = list
        self._group_size = 0
        self._validation: Evaluation | None = None  # this keeps the latest in the cache of `cache_by_weights`

    # What an update calls

    def add(self, values: dict[str, Any]) -> None:
        """Numbers or tensors by name. They are averaged, but `tokens`, the count of trained tokens, is summed."""
        self._state.pending.append({name: x.detach() if isinstance(x, Tensor) else x for name, x in values.items()})

    def add_samples(self, batch: Batch, tokens: Tensor, rewards: Tensors, advantages: Tensor) -> None:
        """Samples [B, K, T], their `reward` and its parts [B, K], and their advantages [B, K] or [B, K, T]."""
        samples = advantages.shape[1]  # SCST's greedy caption is a further column, and is left out
        tokens = tokens[:, :samples]

        def describe() -> Columns:
            examples = [example for example in batch.examples for _ in range(samples)]
            return {
                "id": [example["id"] for example in examples],
                "input": list(map(batch.input_text, examples)),
                "text": batch.texts(tokens),
            }

        self.add_groups(rewards, advantages, (tokens != PAD).sum(2), (tokens != END).all(2), describe)

    def add_groups(
        self, rewards: Tensors, advantages: Tensor, lengths: Tensor, truncated: Tensor, describe: Callable[[], Columns]
    ) -> None:
        """Like `add_samples`, but it takes `lengths` [B, K] and `truncated` [B, K] in place of tokens.

        `describe` returns each sample's id, input and text. It is called only if they go into rollouts.jsonl.
        """
        inputs, samples = lengths.shape
        rewards_per_input = rewards["reward"].shape[1]
        rewards = {name: part[:, :samples] for name, part in rewards.items()}
        reward = rewards["reward"]
        values = {
            "charts/episodic_return": reward.mean(),
            "charts/episodic_length": lengths.sum() / reward.numel(),
            "charts/reward_std": reward.std(correction=0),
            "charts/group_reward_std": reward.std(1, correction=0).mean(),
            "charts/groups_without_spread": (reward == reward[:, :1]).all(1).float().mean(),
            "charts/truncated": truncated.float().mean(),
            "tokens": lengths.sum(),
        }
        for name, part in rewards.items():
            if name != "reward":
                values[f"charts/{name}"] = part.nanmean()
        if advantages.ndim == 2:
            values["charts/abs_advantage"] = advantages.abs().mean()
            values["charts/baseline"] = (reward - advantages).mean()
        else:
            is_token = torch.arange(advantages.shape[2], device=lengths.device) < lengths[..., None]
            values["charts/abs_advantage"] = (advantages.abs() * is_token).sum() / lengths.sum()
            advantages = advantages[..., 0]  # rollouts.jsonl gets the first token's advantage
        self.add(values)

        extras: Columns = {}
        if self.reward:
            self.add(self.reward.metrics)
            for name, column in self.reward.extras.items():
                extras[name] = [value for n, value in enumerate(column) if n % rewards_per_input < samples]

        def rollouts() -> list[dict[str, Any]]:
            numbers = rewards | {"advantage": advantages, "truncated": truncated}
            columns = describe() | {name: column.flatten().tolist() for name, column in numbers.items()}
            columns |= {name: column for name, column in extras.items() if name not in columns}
            return [row_of(columns, n) for n in range(min(inputs, _SHOWN_GROUPS) * samples)]

        self._rollouts = rollouts
        self._group_size = samples

    # What a validation calls

    def validation(self, phase: Phase, valid: Evaluation, metric: str, is_best: bool, prefix: str = "valid") -> None:
        """Log the scores, and print that of `metric`. Give a network other than the generator a `prefix` of its own."""
        state = self._state
        self.write_updates()
        scores = ranks.broadcast(lambda: valid.scores)  # so that all ranks have one history
        is_finite = {f"validation's {name}": not math.isnan(score) for name, score in scores.items()}
        require_finite(is_finite, state.global_step, self._folder)
        state.history.append(scores)
        state.validations_since_best = 0 if is_best else state.validations_since_best + 1
        self._validation = valid
        if self._tracker and is_best and prefix == "valid":
            self._tracker.best = scores

        self._write_row(phase.name, {f"{prefix}/{name}": score for name, score in scores.items()}, valid.samples)
        step = state.step if state.phase == phase.name else 0
        mark = "*" if is_best else " "
        outputs = [one_line(sample["output"])[:200] for sample in valid.samples[:1]]
        print_line("  ".join([f"{phase.name} {step:>6}: valid {metric} {scores[metric]:7.3f}{mark}", *outputs]))

    # What the run calls

    def open(self, folder: Path, config: dict[str, Any]) -> None:
        self._folder = folder
        if self._tracker:
            self._tracker.record(config, folder)
        if self._state.warned_flat:
            errors.warnings.append(_FLAT_WARNING)

    @property
    def seconds(self) -> float:
        """Since the run began, without the time for which it was stopped."""
        return time.monotonic() - self._started

    def restart_clock(self) -> None:
        """So that the time between two phases does not count towards the tokens per second."""
        self._row_time = time.monotonic()

    def status(self) -> str:
        """The main values of the latest row, for a progress bar."""
        losses = [name for name in self._row if name.startswith("losses/")]
        names = ("charts/episodic_return", *losses[:1], "charts/learning_rate")
        return ", ".join(f"{name.partition('/')[2]} {self._row[name]:.3g}" for name in names if name in self._row)

    def take_means(self) -> dict[str, float]:
        """The means since the last call, over all ranks. NaN stands for a part that a reward left out."""
        columns = defaultdict(list)
        for values in self._state.pending:
            for name, value in values.items():
                columns[name].append(float(value))
        self._state.pending.clear()

        means: dict[str, Any] = {}
        for name, column in columns.items():
            numbers = torch.tensor(column, dtype=torch.double)
            means[name] = numbers.nanmean() if _is_reward_part(name) else numbers.mean()
        means["tokens"] = sum(columns["tokens"]) * ranks.count()
        return _mean_over_ranks(means)

    def write_updates(self) -> None:
        """Make a row of the updates since the last row."""
        state = self._state
        if self._row_step == state.global_step:
            return
        self._row_step = state.global_step
        row = self.take_means()
        row = {name: value for name, value in row.items() if math.isfinite(value) or not _is_reward_part(name)}
        require_finite({name: math.isfinite(value) for name, value in row.items()}, state.global_step, self._folder)

        now = time.monotonic()
        tokens = round(row.pop("tokens"))
        state.tokens += tokens
        row |= {"charts/tokens": state.tokens, "charts/SPS": round(tokens / max(now - self._row_time, 1e-9))}
        self._row_time = now
        self._row = row
        self._write_row(state.phase, row, [])

        if row.get("charts/groups_without_spread") != 1 or self._group_size == 1:
            state.flat = state.step
        if state.step - state.flat >= _FLAT_UPDATES and not state.warned_flat:
            state.warned_flat = True
            errors.warn(_FLAT_WARNING)

    def _write_row(self, phase: str, values: dict[str, Any], samples: list[dict[str, str]]) -> None:
        when = {"phase": phase, "global_step": self._state.global_step}
        row = when | {"seconds": round(self.seconds, 2)} | values
        rollouts = self._rollouts()
        self._rollouts = list
        self._append("metrics.jsonl", [row | {"samples": samples} if samples else row])
        self._append("rollouts.jsonl", [when | rollout for rollout in rollouts])
        if self._tracker:
            self._tracker.log(row, samples=samples, rollouts=rollouts)

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        """A resumed run repeats the updates after last.pt, so it first cuts the file back to its size at that time."""
        size = self._state.file_sizes.get(name, 0)
        data = json_lines(rows).encode(errors="backslashreplace")
        self._state.file_sizes[name] = size + len(data)
        path = self._folder / name
        if rows and not ranks.rank():
            with writing(path), path.open("ab") as file:
                file.truncate(min(file.tell(), size))
                file.write(data)

    def prepare_to_save(self) -> None:
        """last.pt holds only the first rank's state, so average the pending values over the ranks."""
        self._state.pending[:] = map(_mean_over_ranks, self._state.pending)
        self._state.wall = self.seconds

    def close(self, results: dict[str, Any], best_scores: dict[str, float], files: dict[str, str]) -> None:
        if self._tracker:
            self._tracker.best = best_scores
            self._tracker.finish(results, files)
