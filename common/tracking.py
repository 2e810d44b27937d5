"""The wandb mirror of a run folder. wandb is imported only when a run is tracked."""

from pathlib import Path
from typing import Any, Protocol

from common.errors import InputError


class TrackingFlags(Protocol):
    wandb_project_name: str
    wandb_entity: str | None


class Tracker:
    def __init__(self, args: TrackingFlags, name: str, config: dict[str, Any]) -> None:
        import wandb

        try:
            self._run = wandb.init(
                project=args.wandb_project_name, entity=args.wandb_entity, name=name, config=config, save_code=True
            )
        except wandb.errors.Error as error:
            raise InputError(f"--track: {error}\nRun `wandb login`, or set WANDB_MODE=offline") from error
        # A resumed run may repeat steps, which wandb drops if they are passed as its own `step`.
        self._run.define_metric("*", step_metric="global_step")
        self._wandb = wandb
        self._best: dict[str, float] = {}

    def record(self, config: dict[str, Any], folder: Path) -> None:
        """Send what config.json says of the settings and the code, and the folder's copies of the code."""
        about_code = {name: config.get(name) for name in ("commit", "dirty", "code")}
        self._run.config.update(config["args"] | about_code, allow_val_change=True)
        for file in sorted(folder.absolute().glob("code/*.py")):
            self._run.save(file, base_path=folder.absolute(), policy="now")

    def log(self, row: dict[str, Any], samples: list[dict[str, str]] | None) -> None:
        if samples:
            table = self._wandb.Table(list(samples[0]), [list(sample.values()) for sample in samples])
            row = row | {"samples": table}
        self._run.log(row)
        if self._best.keys() & row.keys():
            self._run.summary.update(self._best)

    def set_best(self, scores: dict[str, float]) -> None:
        """Keep the validation scores of best.pt in the summary, in place of the latest ones. Sweeps rank by it."""
        self._best = {f"valid/{name}": value for name, value in scores.items()}
        self._run.summary.update(self._best)

    def log_page(self, name: str, page: str) -> None:
        self._run.log({name: self._wandb.Html(page, inject=False)})

    def finish(self, summary: dict[str, Any]) -> None:
        self._run.summary.update(summary)
        self._run.finish()
