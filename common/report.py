"""A run's results: the contents of results.json, and the closing table. It shows whatever scores it is given."""

from dataclasses import dataclass
from typing import Any

from common import errors
from common.evaluation import Evaluation
from common.files import json_lines
from common.metrics.text_stats import worsened_text_stats

Evaluations = dict[str, Evaluation]  # by split: "valid", "test", and any others
Results = dict[str, Any]  # what results.json holds

_HEADINGS = {"before_rl": "{} before", "control": "+ beam", "after_rl": "after"}


@dataclass
class Report:
    metric: str  # the name of the headline score
    before: Evaluations  # of the model that RL began from
    best: Evaluations  # of the checkpoint that was picked
    last: Evaluations  # of RL's last policy
    rl_updates: range  # as `Run.updates_of` gives them
    best_step: int  # the global step at which that checkpoint was saved
    control: Evaluations | None = None  # of the model before RL, with beam search
    constant_metric: str | None = None  # warn if this score is not above `constant_NAME`, that of one fixed output
    constant_advice: str = ""  # is added to that warning

    @property
    def _stages(self) -> dict[str, Evaluations]:
        stages = {"before_rl": self.before, "control": self.control, "after_rl": self.best}
        return {name: evaluations for name, evaluations in stages.items() if evaluations}

    @property
    def _best_rl_step(self) -> int:
        return max(0, self.best_step - self.rl_updates.start)

    def results(self) -> Results:
        results: Results = {"metric": self.metric}
        for stage, evaluations in (self._stages | {"final": self.last}).items():
            results[stage] = {split: evaluation.scores for split, evaluation in evaluations.items()}
        results["rl_updates"] = len(self.rl_updates)
        results["best_step"] = self.best_step
        results["best_rl_step"] = self._best_rl_step
        results["warnings"] = self.warnings()
        return results

    def files(self) -> dict[str, str]:
        """Each stage's test predictions, as texts by file name."""
        files = {}
        for stage, evaluations in self._stages.items():
            name = "predictions" if stage == "after_rl" else stage
            if "test" in evaluations:
                files[f"{name}.jsonl"] = json_lines(evaluations["test"].predictions)
        return files

    def warnings(self) -> list[str]:
        """The warnings so far, and those that follow from the scores."""
        sentences = list(errors.warnings)
        if self._best_rl_step:
            before = self.before["valid"].scores
            after = self.best["valid"].scores
            sentences += [f"on validation, {sentence}" for sentence in worsened_text_stats(before, after)]
            if self.control and self.control["valid"].scores[self.metric] >= after[self.metric]:
                sentences.append(f"on validation, beam search alone reaches as high a {self.metric} as RL")
        return sentences + self._constant_warning()

    def _constant_warning(self) -> list[str]:
        """Test scores are checked too, as picking a checkpoint inflates those of a small validation split."""
        name = self.constant_metric
        for split in ("valid", "test"):
            scores = self.best[split].scores if split in self.best else {}
            if not name or f"constant_{name}" not in scores:
                continue
            score = max(self.before[split].scores[name], scores[name])
            constant = scores[f"constant_{name}"]
            if score <= constant:
                comparison = f"{name} {score:.1f} against {constant:.1f} on {split}"
                warning = f"the model is no better than a constant output: {comparison}"
                return [f"{warning}. {self.constant_advice}" if self.constant_advice else warning]
        return []

    def text(self) -> str:
        """Every score by split and stage. Then samples, which model "after" is, and the warnings."""
        shown = "test" if "test" in self.best else next(iter(self.best))
        after = self.best[shown]
        columns = [(stage, split) for split in self.best for stage in self._stages]
        table = [["", *(_HEADINGS[stage].format(split) for stage, split in columns)]]
        for name in after.scores:
            label = f"{name} ({after.variants[name]})" if name in after.variants else name
            table.append([label, *(_cell(self._stages[stage][split].scores.get(name)) for stage, split in columns)])
        widths = [2 + max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [""]
        for label, *cells in table:
            lines.append(label.ljust(widths[0]) + "".join(map(str.rjust, cells, widths[1:])))

        for old, new in zip(self.before[shown].samples, after.samples, strict=True):
            lines += ["", f"{new['id']}  {new['input']}", f"  reference: {new['reference']}"]
            lines += [f"  before RL: {old['output']}", f"  after RL:  {new['output']}"]
        return "\n".join([*lines, "", self._verdict(), *(f"Warning: {warning}" for warning in self.warnings())])

    def _verdict(self) -> str:
        updates = len(self.rl_updates)
        if self._best_rl_step > updates:
            return f'"After" is best.pt, from update {self._best_rl_step - updates:,} after the end of RL.'
        if self._best_rl_step:
            return f'"After" is best.pt, from RL update {self._best_rl_step:,} of {updates:,}.'
        if updates:
            return 'RL did not help: no validation beat the model before RL, so "after" is that model.'
        return 'No RL update ran, so "after" is the starting model.'


def _cell(score: float | None) -> str:
    if score is None:
        return ""
    return str(score) if isinstance(score, int) else f"{score:.3f}"
