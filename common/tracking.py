"""--track: the run's mirror in Weights & Biases. wandb is imported only here."""

from pathlib import Path
from typing import Any

from common.errors import InputError


class Tracker:
    def __init__(self, entity: str | None, project: str, folder: Path, flags: dict[str, Any]) -> None:
        import wandb

        try:
            self.run = wandb.init(entity, project, name=folder.name, config=flags)
        except wandb.errors.Error as error:
            raise InputError(f"--track: {error}\nRun `wandb login`, or set WANDB_MODE=offline") from error
        self.run.define_metric("*", step_metric="global_step")  # a resumed run may repeat steps, which wandb would drop
        self._wandb = wandb
        self.best: dict[str, float] = {}  # the best validation's scores. The summary keeps them, as sweeps rank by it

    def record(self, config: dict[str, Any], folder: Path) -> None:
        """Send the flags with their defaults filled in, and the code."""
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
        table = self._wandb.Table(columns, allow_mixed_types=True)
        for row in rows:
            cells = map(row.get, columns)
            table.add_data(*(self._wandb.Image(cell) if isinstance(cell, Path) else cell for cell in cells))
        return table

    def finish(self, results: dict[str, Any], files: dict[str, str]) -> None:
        """Send the results, and those of the run's closing files that are web pages."""
        for name, text in files.items():
            if name.endswith(".html"):
                self.run.log({name.removesuffix(".html"): self._wandb.Html(text, inject=False)})
        self.log({})
        self.run.summary.update(results)
        self.run.finish()
