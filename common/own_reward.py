"""--reward-fn: the user's function of texts and their examples."""

import copy
import inspect
import numbers
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from common.data.placement import send
from common.data.splits import Example
from common.errors import InputError
from common.files import read_text
from common.report import Evaluation
from common.run_config import sha256

_LARGEST = torch.finfo(torch.float32).max


def _load_function(spec: str) -> tuple[Callable[..., Any], Path, str]:
    """The function that FILE.py:FUNCTION names, its file, and that file's text."""
    file, _, name = spec.rpartition(":")
    if not name.isidentifier() or not Path(file).is_file():
        raise InputError(f"--reward-fn {spec}: no such file, or no function after it. Write FILE.py:FUNCTION")
    source = read_text(Path(file))
    module = types.ModuleType("_own_reward")
    module.__file__ = file
    sys.modules[module.__name__] = module
    sys.path.append(str(Path(file).absolute().parent))
    exec(compile(source, file, "exec"), vars(module))
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"--reward-fn {spec}: {file} defines no function {name}")
    return function, Path(file), source


def _source_of(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):
        return "# Python has no source for this reward.\n"


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class OwnReward:
    """`spec` is the function, or FILE.py:FUNCTION. That file can import its neighbours.

    The function gives a number for each text, or a dict of such lists: named parts, which are summed.
    An error inside it keeps its traceback.
    """

    def __init__(self, spec: str | Callable[..., Any]) -> None:
        if isinstance(spec, str):
            self._function, file, self.source = _load_function(spec)
            self._label = f"--reward-fn {spec}"
            self.name = file.stem
        else:
            self._function = spec
            self._label = "reward_fn"
            self.source = _source_of(spec)
            self.name = "reward"
        self.fingerprint = sha256(self.source)
        self._unlogged: dict[str, list[float]] = {}  # the parts of the rewards since the last update was logged
        try:
            inspect.signature(self._function).bind("texts", "examples")
        except TypeError as error:
            raise InputError(f"{self._label}: it must take two arguments, (texts, examples)") from error

    def _checked(self, given: Any, texts: list[str], examples: list[Example], part: str = "") -> list[float]:
        label = f"{self._label}, part {part}" if part else self._label
        values = _as_python(given)
        if not isinstance(values, list | tuple) or len(values) != len(texts):
            found = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            raise InputError(f"{label}: it returned {found} for {len(texts)} texts. Return a list of one for each")
        values = [_as_python(value) for value in values]
        for value, text, example in zip(values, texts, examples, strict=True):
            if not isinstance(value, numbers.Real) or not -_LARGEST < float(value) < _LARGEST:
                raise InputError(
                    f"{label}: it returned {value!r} for the text {text!r} of example {example['id']}. "
                    "Return a finite number for every text, an empty one too, or a dict of such lists"
                )
        return [float(value) for value in values]

    def _scores(self, texts: list[str], examples: list[Example]) -> dict[str, list[float]]:
        """K texts for each example -> `reward` for each text, and `reward_NAME` for each named part."""
        samples = len(texts) // len(examples)
        examples = [example for example in examples for _ in range(samples)]
        given = self._function(list(texts), [copy.deepcopy(example) for example in examples])
        if not isinstance(given, Mapping) or not given:
            return {"reward": self._checked(given, texts, examples)}
        parts = {f"reward_{name}": self._checked(part, texts, examples, name) for name, part in given.items()}
        totals = [sum(of_text) for of_text in zip(*parts.values(), strict=True)]
        return {"reward": totals} | parts

    def __call__(self, texts: list[str], examples: list[Example], device: torch.device) -> Tensor:
        """K texts for each of B examples -> rewards [B, K]. The parts go into the update's log."""
        scores = self._scores(texts, examples)
        rewards = scores.pop("reward")
        for name, values in scores.items():
            self._unlogged.setdefault(name, []).extend(values)
        return send(torch.tensor(rewards).view(len(examples), -1), device)

    def with_parts(self, texts: list[str], examples: list[Example], device: torch.device) -> dict[str, Tensor]:
        """The same as `reward`, beside its parts, which are then the caller's to log."""
        scores = self._scores(texts, examples)
        return {name: send(torch.tensor(values).view(len(examples), -1), device) for name, values in scores.items()}

    def take_part_means(self) -> dict[str, float]:
        """Each part's mean since the last call, under its name in the log."""
        means = {f"charts/{name}": fmean(values) for name, values in self._unlogged.items()}
        self._unlogged = {}
        return means

    def add_to(self, evaluation: Evaluation, examples: list[Example]) -> Evaluation:
        """Put the reward and its parts into each prediction, and their means in front of the scores."""
        scores = self._scores([row["text"] for row in evaluation.predictions], examples)
        for name, values in scores.items():
            for row, value in zip(evaluation.predictions, values, strict=True):
                row[name] = value
        evaluation.scores = {name: fmean(values) for name, values in scores.items()} | evaluation.scores
        return evaluation
