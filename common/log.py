"""What updates log, and its mirror in wandb."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.data.batches import Batch, Tensors, row_of
from common.errors import InputError
from common.padding import END, PAD

_SHOWN_GROUPS = 2  # at each logged row


def is_part(name: str) -> bool:
    """Whether this is the logged name of a reward's part."""
    return name.startswith("charts/reward_") and name != "charts/reward_std"


def mean_over_ranks(values: dict[str, Any]) -> dict[str, float]:
    ours = torch.tensor(list(map(float, values.values())), dtype=torch.double)
    means = ranks.average(ours).tolist()
    return dict(zip(values, means, strict=True))


class Logger:
    """Collects the values of some updates, which stay on the device until their means become a row of metrics.jsonl."""

    def __init__(self) -> None:
        self.pending: list[dict[str, Any]] = []
        self._latest: tuple[Batch, Tensor, Tensors, Tensor] | None = None

    def add(self, values: dict[str, Any]) -> None:
        """Numbers or tensors by name. `tokens`, the number that was learned from, is summed and not averaged."""
        self.pending.append({name: x.detach() if isinstance(x, Tensor) else x for name, x in values.items()})

    def add_samples(self, batch: Batch, tokens: Tensor, rewards: Tensors, advantages: Tensor) -> None:
        """Samples [B, K, T], their `reward` and its parts [B, K], and their advantages [B, K] or [B, K, T]."""
        samples = advantages.shape[1]  # SCST's greedy caption comes after them
        tokens = tokens[:, :samples]
        rewards = {name: part[:, :samples] for name, part in rewards.items()}
        self._latest = batch, tokens, rewards, advantages

        mask = tokens != PAD
        reward = rewards["reward"]
        is_flat = (reward == reward[:, :1]).all(1)
        is_truncated = (tokens != END).all(2)
        values = {
            "charts/episodic_return": reward.mean(),
            "charts/episodic_length": mask.sum() / reward.numel(),
            "charts/reward_std": reward.std(correction=0),
            "charts/group_reward_std": reward.std(1, correction=0).mean(),
            "charts/groups_without_spread": is_flat.float().mean(),
            "charts/truncated": is_truncated.float().mean(),
            "tokens": mask.sum(),
        }
        for name, part in rewards.items():
            if name != "reward":
                values[f"charts/{name}"] = part.nanmean()
        if advantages.ndim == 2:
            values["charts/abs_advantage"] = advantages.abs().mean()
            values["charts/baseline"] = (reward - advantages).mean()
        else:
            values["charts/abs_advantage"] = (advantages.abs() * mask).sum() / mask.sum()
        self.add(values)

    def take_means(self) -> dict[str, float]:
        """The means since the last call, over all ranks. NaN stands for a part that a reward left out."""
        columns = defaultdict(list)
        for values in self.pending:
            for name, value in values.items():
                columns[name].append(float(value))
        self.pending.clear()

        means: dict[str, Any] = {}
        for name, column in columns.items():
            numbers = torch.tensor(column, dtype=torch.double)
            means[name] = numbers.nanmean() if is_part(name) else numbers.mean()
        means["tokens"] = sum(columns["tokens"]) * ranks.count()
        return mean_over_ranks(means)

    def take_rollouts(self) -> list[dict[str, Any]]:
        """A row for each sample of the latest batch's first inputs."""
        if not self._latest:
            return []
        batch, tokens, rewards, advantages = self._latest
        self._latest = None
        if advantages.ndim == 3:  # that of the first token
            advantages = advantages[..., 0]
        columns = rewards | {"advantage": advantages, "truncated": (tokens != END).all(2)}
        values = {name: column.flatten().tolist() for name, column in columns.items()}

        rows = []
        samples = tokens.shape[1]
        texts = batch.texts(tokens)[: _SHOWN_GROUPS * samples]
        for n, text in enumerate(texts):
            example = batch.examples[n // samples]
            row = {"id": example["id"], "input": batch.input_text(example), "text": text}
            rows.append(row | row_of(values, n))
        return rows


class Tracker:
    """The run in wandb, which is imported only here."""

    def __init__(self, args: Any, folder: Path, config: dict[str, Any]) -> None:
        import wandb

        try:
            self.run = wandb.init(args.wandb_entity, args.wandb_project_name, name=folder.name, config=config)
        except wandb.errors.Error as error:
            raise InputError(f"--track: {error}\nRun `wandb login`, or set WANDB_MODE=offline") from error
        self.run.define_metric("*", step_metric="global_step")  # a resumed run may repeat steps, which wandb would drop
        self.wandb = wandb
        self.best: dict[str, float] = {}  # best.pt's validation scores. They stay in the summary, as sweeps rank by it

    def record(self, config: dict[str, Any], folder: Path) -> None:
        """Send the settings with their defaults filled in, and the code."""
        about_code = {name: config[name] for name in ("commit", "dirty", "code")}
        self.run.config.update(config["args"] | about_code, allow_val_change=True)
        self.run.save(folder.absolute() / "code/*.py", base_path=folder.absolute(), policy="now")

    def log(self, row: dict[str, Any], **tables: list[dict[str, Any]]) -> None:
        row = row | {name: self._table(rows) for name, rows in tables.items() if rows}
        self.run.log(row)
        self.run.summary.update({f"valid/{name}": score for name, score in self.best.items()})

    def _table(self, rows: list[dict[str, Any]]) -> Any:
        """A path is shown as its photo."""
        columns: list[Any] = list({name: None for row in rows for name in row})
        table = self.wandb.Table(columns, allow_mixed_types=True)
        for row in rows:
            cells = map(row.get, columns)
            table.add_data(*(self.wandb.Image(cell) if isinstance(cell, Path) else cell for cell in cells))
        return table
