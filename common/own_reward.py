"""--reward-fn: the user's function of texts and their examples."""

import copy
import hashlib
import math
import numbers
import sys
import types
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from common.data.splits import Example
from common.errors import InputError
from common.files import read_text
from common.report import Evaluation


class OwnReward:
    """`spec` is FILE.py:FUNCTION. The file can import its neighbours. An error inside it keeps its traceback."""

    def __init__(self, spec: str) -> None:
        self._label, (file, _, name) = f"--reward-fn {spec}", spec.rpartition(":")
        if not name.isidentifier() or not Path(file).is_file():
            raise InputError(f"{self._label}: no such file, or no function after it. Write FILE.py:FUNCTION")
        source, module = read_text(Path(file)), types.ModuleType("_own_reward")
        self.fingerprint, module.__file__ = hashlib.sha256(source.encode()).hexdigest(), file
        sys.modules[module.__name__] = module
        sys.path.append(str(Path(file).absolute().parent))
        exec(compile(source, file, "exec"), vars(module))
        if not callable(function := getattr(module, name, None)):
            raise InputError(f"{self._label}: {file} defines no function {name}")
        self._function = function

    def _values(self, texts: list[str], examples: list[Example]) -> list[float]:
        given: Any = self._function(list(texts), copy.deepcopy(examples))
        values = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(values, list | tuple) or len(values) != len(texts):
            found = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            raise InputError(
                f"{self._label}: it returned {found} for {len(texts)} texts. Return a list of one for each"
            )
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        for value, text, example in zip(values, texts, examples, strict=True):
            if not isinstance(value, numbers.Real) or not math.fabs(value) < torch.finfo(torch.float32).max:
                raise InputError(
                    f"{self._label}: it returned {value!r} for the text {text!r} of example {example['id']}. "
                    "Return a finite number for every text, an empty one too"
                )
        return list(map(float, values))

    def __call__(self, texts: list[str], examples: list[Example], device: torch.device) -> Tensor:
        """K texts for each of B examples -> rewards [B, K]."""
        repeated = [example for example in examples for _ in range(len(texts) // len(examples))]
        return torch.tensor(self._values(texts, repeated)).view(len(examples), -1).to(device)

    def add_to(self, evaluation: Evaluation, examples: list[Example]) -> Evaluation:
        values = self._values([row["text"] for row in evaluation.predictions], examples)
        for row, value in zip(evaluation.predictions, values, strict=True):
            row["reward"] = value
        evaluation.scores = {"reward": fmean(values)} | evaluation.scores
        return evaluation
