"""The wandb mirror of a run folder. wandb is imported only when a run is tracked."""

from typing import Any

from common.errors import InputError


class Tracker:
    def __init__(self, args: Any, name: str, config: dict[str, Any]) -> None:
        import wandb

        try:
            self._run = wandb.init(
                project=args.wandb_project_name, entity=args.wandb_entity, name=name, config=config, save_code=True
            )
        except wandb.errors.Error as error:
            raise InputError(f"--track: {error}\nRun `wandb login`, or set WANDB_MODE=offline") from error
        # A resumed run may repeat steps, which wandb drops if they are passed as its own `step`.
        self._run.define_metric("*", step_metric="global_step")
        self._table, self._html = wandb.Table, wandb.Html

    def log(self, row: dict[str, Any], samples: list[dict[str, str]] | None) -> None:
        if samples:
            row = row | {"samples": self._table(list(samples[0]), [list(sample.values()) for sample in samples])}
        self._run.log(row)

    def log_page(self, name: str, page: str) -> None:
        self._run.log({name: self._html(page, inject=False)})

    def finish(self, summary: dict[str, Any]) -> None:
        self._run.summary.update(summary)
        self._run.finish()
