"""What an evaluation gives, and how it is shown to a person."""

from dataclasses import dataclass, field
from typing import Any

from common.metrics.text_stats import worsened_text_stats


@dataclass
class Evaluation:
    scores: dict[str, float]
    predictions: list[dict[str, Any]] = field(default_factory=list)  # for every example: id, text and its own scores
    samples: list[dict[str, str]] = field(default_factory=list)  # the same few each time: id, input, output, reference
    variants: dict[str, str] = field(default_factory=dict)  # for a score whose name does not say how it is computed


Stages = dict[str, dict[str, Evaluation]]  # "before_rl", perhaps "control", and "after_rl", each by split
Results = dict[str, Any]  # what results.json holds

_HEADINGS = {"before_rl": "{} before", "control": "+ beam", "after_rl": "after"}


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def closing_report(stages: Stages, results: Results) -> str:
    """Every score by split and stage. Then samples, which model "after" is, and the warnings."""
    after = stages["after_rl"]["test"]
    columns = [(stage, split) for split in stages["after_rl"] for stage in stages]
    table = [["", *(_HEADINGS[stage].format(split) for stage, split in columns)]]
    for name in after.scores:
        label = f"{name} ({after.variants[name]})" if name in after.variants else name
        table.append([label, *(_cell(results[stage][split].get(name)) for stage, split in columns)])
    widths = [2 + max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [""]
    for label, *cells in table:
        lines.append(label.ljust(widths[0]) + "".join(map(str.rjust, cells, widths[1:])))

    for old, new in zip(stages["before_rl"]["test"].samples, after.samples, strict=True):
        lines += ["", f"{new['id']}  {new['input']}", f"  reference: {new['reference']}"]
        lines += [f"  before RL: {old['output']}", f"  after RL:  {new['output']}"]
    return "\n".join([*lines, "", _verdict(results), *(f"Warning: {warning}" for warning in results["warnings"])])


def _cell(score: float | None) -> str:
    if score is None:
        return ""
    return str(score) if isinstance(score, int) else f"{score:.3f}"


def _verdict(results: Results) -> str:
    updates = results["rl_updates"]
    if results["best_rl_step"]:
        return f'"After" is best.pt, from RL update {results["best_rl_step"]:,} of {updates:,}.'
    if updates:
        return f'RL did not help: no validation in {updates:,} updates beat the start, so "after" is that model.'
    return 'No RL update ran, so "after" is the starting model.'


def cautions(results: Results, constant_metric: str | None = None) -> list[str]:
    """What speaks against the model. `constant_metric` is the score in which it must beat one fixed output."""
    before = results["before_rl"]
    after = results["after_rl"]
    sentences = []
    if results["best_rl_step"]:
        sentences += [f"on validation, {sentence}" for sentence in worsened_text_stats(before["valid"], after["valid"])]
        metric = results["metric"]
        if "control" in results and results["control"]["valid"][metric] >= after["valid"][metric]:
            sentences.append(f"on validation, beam search alone reaches as high a {metric} as RL")

    # The test split counts too. The model was picked on validation, so a small one flatters it.
    for split in ("valid", "test") if constant_metric else ():
        score = max(before[split][constant_metric], after[split][constant_metric])
        constant = after[split][f"constant_{constant_metric}"]
        if score <= constant:
            scores = f"{constant_metric} {score:.1f} against {constant:.1f} on {split}"
            return [*sentences, f"the model is no better than a constant output: {scores}. Try a pretrained --model"]
    return sentences
