"""What updates log, and its mirror in wandb."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import ranks
from common.data.batches import Batch, Tensors
from common.errors import InputError
from common.padding import END, PAD

_SHOWN_GROUPS = 2  # at each logged row


def mean_over_ranks(values: dict[str, Any]) -> dict[str, float]:
    ours = torch.tensor(list(map(float, values.values())), dtype=torch.double)
    return dict(zip(values, ranks.average(ours).tolist(), strict=True))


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
        tokens = tokens[:, : advantages.shape[1]]  # without SCST's greedy caption
        rewards = {name: part[:, : advantages.shape[1]] for name, part in rewards.items()}
        self._latest = batch, tokens, rewards, advantages
        mask = tokens != PAD
        reward = rewards["reward"]
        values = {f"charts/{name}": part.nanmean() for name, part in rewards.items() if name != "reward"}
        if advantages.ndim == 2:
            values["charts/abs_advantage"] = advantages.abs().mean()
            values["charts/baseline"] = (reward - advantages).mean()
        else:
            values["charts/abs_advantage"] = (advantages.abs() * mask).sum() / mask.sum()
        self.add(
            {
                "charts/episodic_return": reward.mean(),
                "charts/episodic_length": mask.sum() / reward.numel(),
                "charts/reward_std": reward.std(correction=0),
                "charts/group_reward_std": reward.std(1, correction=0).mean(),
                "charts/groups_without_spread": (reward == reward[:, :1]).all(1).float().mean(),
                "charts/truncated": (tokens != END).all(2).float().mean(),
                "tokens": mask.sum(),
                **values,
            }
        )

    def take_means(self) -> dict[str, float]:
        """The means since the last call, over all ranks."""
        columns = defaultdict(list)
        for values in self.pending:
            for name, value in values.items():
                columns[name].append(torch.as_tensor(value, dtype=torch.double))
        self.pending.clear()
        tokens = sum(columns.pop("tokens", [])) * ranks.count()
        means = {name: torch.tensor(list(map(float, column))).double().nanmean() for name, column in columns.items()}
        return mean_over_ranks(means | {"tokens": tokens})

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
        for n, text in enumerate(batch.texts(tokens)[: _SHOWN_GROUPS * samples]):
            example = batch.examples[n // samples]
            shown = {"id": example["id"], "input": batch.input_text(example), "text": text}
            rows.append(shown | {name: column[n] for name, column in values.items() if column[n] == column[n]})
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
        for name, rows in tables.items():
            if rows:
                columns = list(dict.fromkeys(column for cells in rows for column in cells))
                data = [[self._cell(column, cells.get(column)) for column in columns] for cells in rows]
                row = row | {name: self.wandb.Table(columns, data, allow_mixed_types=True)}
        self.run.log(row)
        self.run.summary.update({f"valid/{name}": score for name, score in self.best.items()})

    def _cell(self, column: str, value: Any) -> Any:
        return self.wandb.Image(value) if isinstance(value, Path) else value
