"""--reward-fn: the user's function of texts and their examples, in our form or in TRL's."""

import asyncio
import copy
import hashlib
import inspect
import statistics
import sys
import threading
import types
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.data.batches import Batch, Example, Split, Tensors, stable_hash
from common.errors import InputError
from common.files import read_text
from common.padding import END, send

Reward = Callable[[Any, Tensor], Tensors]  # a batch and its samples [B, K, T] -> `reward` and its parts, each [B, K]

_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids"}


def summed(**terms: Tensor) -> Tensors:
    """A reward from its named terms, each of which is logged too. A term that is NaN for a text counts as 0."""
    total = torch.stack(list(terms.values())).nansum(0)
    return {"reward": total} | {f"reward_{name}": term for name, term in terms.items()}


def _run_file(file: Path, source: str) -> dict[str, Any]:
    """Run a Python file as a module, and return its globals. It can import its neighbours, relatively too."""
    folder = top = file.resolve().parent
    while (top.parent / "__init__.py").is_file() and top.parent != top:
        top = top.parent
    sys.path.append(str(folder))
    if (top / "__init__.py").is_file():
        sys.path.append(str(top.parent))

    # Relative imports go through a private package, so the folder's name cannot clash with an installed module.
    root = types.ModuleType(f"_own_reward_{stable_hash(str(top.parent)):x}")
    root.__path__ = [str(top.parent)]
    sys.modules.setdefault(root.__name__, root)

    module = sys.modules["_own_reward"] = types.ModuleType("_own_reward")
    module.__file__ = str(file)
    module.__package__ = ".".join([root.__name__, *folder.relative_to(top.parent).parts])
    exec(compile(source, file, "exec"), vars(module))
    return vars(module)


def _load_functions(spec: str) -> tuple[list[tuple[str, Any]], Path, str]:
    """The names and functions that FILE.py:FUNCTION,FUNCTION asks for, their file, and its text."""
    file, _, names = spec.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"--reward-fn {spec}: no such file, or no function after it. Write FILE.py:FUNCTION")
    source = read_text(Path(file))
    defined = _run_file(Path(file), source)
    for name in names.split(","):
        if not callable(defined.get(name)):
            raise InputError(f"--reward-fn {spec}: {file} defines no function {name}")
    return [(name, defined[name]) for name in names.split(",")], Path(file), source


def _source_of(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):
        return "# Python has no source for this reward.\n"


def _has_trl_form(function: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(function).parameters)
    return parameters == ["kwargs"] or not _TRL_ARGUMENTS.isdisjoint(parameters)


def _plain(value: Any) -> Any:
    """A tensor or a NumPy value as Python lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _unused_name(name: str, taken: Container[str]) -> str:
    """`name`, or else name_2, name_3 and so on."""
    unused = name
    number = 1
    while unused in taken:
        number += 1
        unused = f"{name}_{number}"
    return unused


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """All async rewards run on one loop, as their clients and semaphores belong to the loop that first used them.

    It has a thread of its own, because a notebook's main thread already runs a loop.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class OwnReward:
    """`spec` is FILE.py:FUNCTION, a function or a list of functions. An error inside a function keeps its traceback.

    A function returns a number for each text, or a dict of such lists. All functions and parts are summed.
    """

    def __init__(self, spec: Any) -> None:
        self._label = f"--reward-fn {spec}" if isinstance(spec, str) else "reward_fn"
        if isinstance(spec, str):
            self._functions, file, self.source = _load_functions(spec)
            self.name = file.stem
        else:
            functions = spec if isinstance(spec, list | tuple) else [spec]
            self._functions = [(getattr(one, "__name__", str(n)), one) for n, one in enumerate(functions)]
            self.source = "".join(map(_source_of, functions))
            self.name = "reward"
        self.fingerprint = hashlib.sha256(self.source.encode()).hexdigest()
        self.trainer_state = types.SimpleNamespace(global_step=0, max_steps=0)  # in RL updates, as TRL gives it

        # What the latest call gave to TRL's log_metric and log_extra.
        self.metrics: dict[str, float] = {}
        self.extras: dict[str, list[Any]] = {}  # one value for each text
        self._logged_metrics: dict[str, list[float]] = {}

    def __call__(self, batch: Batch, tokens: Tensor) -> Tensors:
        """`score` for samples [B, K, T]. The rewards are [B, K], on the samples' device."""
        on_host = tokens.cpu()
        examples = []
        for example, ended in zip(batch.examples, (on_host == END).any(2).tolist(), strict=True):
            examples += [{"truncated": not has_ended} | example for has_ended in ended]
        needs_ids = any(_has_trl_form(function) for _, function in self._functions)
        rewards = self.score(batch.texts(on_host), examples, batch.model_ids(on_host) if needs_ids else [])
        return {name: send(values.view(len(batch), -1), tokens.device) for name, values in rewards.items()}

    def try_out(self, split: Split) -> None:
        """Score a few references, so that a mistake in the function shows before any time is spent on training."""
        batch = split.batch(list(range(min(len(split), 8))))
        self(batch, batch.targets[:, :1])

    def score(self, texts: list[str], examples: list[Example], completion_ids: list[list[int]]) -> Tensors:
        """N texts, each with its example and its token ids -> `reward`, and `reward_NAME` for each named part, [N]."""
        self._logged_metrics = {}
        self.extras = {}
        results = [self._start(name, function, texts, examples, completion_ids) for name, function in self._functions]

        parts: Tensors = {}
        for (name, function), result in zip(self._functions, results, strict=True):
            if isinstance(result, Future):
                result = result.result()
            if not isinstance(result, Mapping) or not result:
                is_named = len(self._functions) > 1 or _has_trl_form(function)
                result = {name if is_named else "": result}
            for part, values in result.items():
                parts[_unused_name(str(part), parts)] = self._checked(values, part, texts, examples)

        self.metrics = {name: statistics.fmean(values) for name, values in self._logged_metrics.items()}
        for name, values in self.extras.items():
            if len(values) != len(texts):
                raise InputError(f"{self._label}: log_extra got {len(values)} values of {name} for {len(texts)} texts")
        return {"reward": parts[""]} if list(parts) == [""] else summed(**parts)

    def _start(self, name: str, function: Any, texts: list[str], examples: list[Example], ids: list[list[int]]) -> Any:
        """Call one function. An async one returns a Future, so that several judges can wait at the same time."""
        signature = inspect.signature(function)
        copies = list(map(copy.deepcopy, examples))
        try:
            if _has_trl_form(function):
                call = signature.bind(**self._trl_keywords(texts, copies, ids))
            else:
                call = signature.bind(list(texts), copies)
        except TypeError as error:
            forms = "(texts, examples), or TRL's keywords"
            raise InputError(f"{self._label}: {name} must take {forms}: {error}") from error

        result = function(*call.args, **call.kwargs)
        return asyncio.run_coroutine_threadsafe(result, _event_loop()) if inspect.iscoroutine(result) else result

    def _trl_keywords(self, texts: list[str], examples: list[Example], ids: list[list[int]]) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for name in set().union(*examples) - {"prompt", "completion"}:
            keywords[name] = [example.get(name) for example in examples]
        keywords["prompts"] = [example.get("src_messages") or example.get("src") for example in examples]
        keywords["completions"] = [
            [{"role": "assistant", "content": text}] if "src_messages" in example else text
            for text, example in zip(texts, examples, strict=True)
        ]
        keywords["completion_ids"] = list(map(list, ids))
        keywords["trainer_state"] = self.trainer_state
        keywords["log_metric"] = self._log_metric
        keywords["log_extra"] = self._log_extra
        return keywords

    def _log_metric(self, name: str, value: float) -> None:
        self._logged_metrics.setdefault(name, []).append(float(value))

    def _log_extra(self, column: str, values: Any) -> None:
        self.extras.setdefault(column, []).extend(map(_plain, values))

    def _checked(self, given: Any, part: str, texts: list[str], examples: list[Example]) -> Tensor:
        """One finite number for each text. A named part may also give None, which becomes NaN."""
        label = f"{self._label}, part {part}" if part else self._label
        values = _plain(given)
        if not isinstance(values, list | tuple) or len(values) != len(texts):
            raise InputError(
                f"{label}: it returned {given!r:.60} for {len(texts)} texts. Return a list of one for each"
            )
        numbers = []
        for value, text, example in zip(values, texts, examples, strict=True):
            value = _plain(value)
            is_finite = isinstance(value, Real) and abs(float(value)) < torch.finfo().max
            is_left_out = part and value is None
            if not is_finite and not is_left_out:
                raise InputError(
                    f"{label}: it returned {value!r} for the text {text!r} of example {example['id']}. "
                    "Return a finite number for every text, an empty one too, or a dict of such lists"
                )
            numbers.append(torch.nan if value is None else float(value))
        return torch.tensor(numbers)
