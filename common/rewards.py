"""--reward-fn: the user's function of texts and their examples, in our form or in TRL's."""

import asyncio
import copy
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.data.batches import Batch, Example, Tensors
from common.errors import InputError
from common.files import read_text
from common.padding import END, send

Reward = Callable[[Any, Tensor], Tensors]  # a batch and its samples [B, K, T] -> `reward` and its parts, each [B, K]

_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids"}


def summed(**terms: Tensor) -> Tensors:
    """A reward from its named terms, each of which is logged too. One that is NaN for a text is left out there."""
    total = torch.stack(list(terms.values())).nansum(0)
    return {"reward": total} | {f"reward_{name}": term for name, term in terms.items()}


def _load_functions(spec: str) -> tuple[dict[str, Any], Path, str]:
    """The functions that FILE.py:FUNCTION,FUNCTION names, their file, and its text. It can import its neighbours."""
    file, _, names = spec.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"--reward-fn {spec}: no such file, or no function after it. Write FILE.py:FUNCTION")
    source = read_text(Path(file))
    module = sys.modules["_own_reward"] = types.ModuleType("_own_reward")
    module.__file__ = file
    sys.path.append(str(Path(file).absolute().parent))
    exec(compile(source, file, "exec"), vars(module))
    for name in names.split(","):
        if not callable(vars(module).get(name)):
            raise InputError(f"--reward-fn {spec}: {file} defines no function {name}")
    return {name: vars(module)[name] for name in names.split(",")}, Path(file), source


def _source_of(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):
        return "# Python has no source for this reward.\n"


class OwnReward:
    """`spec` is FILE.py:FUNCTION, a function or a list of them. An error inside a function keeps its traceback.

    A function gives a number for each text, or a dict of such lists: named parts, which are summed.
    """

    def __init__(self, spec: Any) -> None:
        self._label = f"--reward-fn {spec}" if isinstance(spec, str) else "reward_fn"
        if isinstance(spec, str):
            self._functions, file, self.source = _load_functions(spec)
            self.name = file.stem
        else:
            functions = spec if isinstance(spec, list) else [spec]
            self._functions = {getattr(function, "__name__", str(n)): function for n, function in enumerate(functions)}
            self.source = "".join(map(_source_of, functions))
            self.name = "reward"
        self.fingerprint = hashlib.sha256(self.source.encode()).hexdigest()
        self.trainer_state = types.SimpleNamespace(global_step=0, max_steps=0)  # in RL updates, as TRL gives it

    def __call__(self, batch: Batch, tokens: Tensor) -> Tensors:
        """Samples [B, K, T] -> `reward`, and `reward_NAME` for each named part, [B, K]."""
        on_host = tokens.cpu()
        texts = batch.texts(on_host)
        examples = []
        for example, ended in zip(batch.examples, (on_host == END).any(2).tolist(), strict=True):
            examples += [{"truncated": not has_ended} | example for has_ended in ended]

        parts: Tensors = {}
        for name, function in self._functions.items():
            signature = inspect.signature(function)
            is_trl = _TRL_ARGUMENTS & signature.parameters.keys() or list(signature.parameters) == ["kwargs"]
            copies = list(map(copy.deepcopy, examples))
            try:
                if is_trl:
                    call = signature.bind(**self._as_trl_gives(texts, copies, batch.model_ids(on_host)))
                else:
                    call = signature.bind(list(texts), copies)
            except TypeError as error:
                forms = "(texts, examples), or TRL's keywords"
                raise InputError(f"{self._label}: {name} must take {forms}: {error}") from error

            given = function(*call.args, **call.kwargs)
            if inspect.iscoroutine(given):
                given = asyncio.run(given)
            if not isinstance(given, Mapping) or not given:
                is_named = is_trl or len(self._functions) > 1
                given = {name if is_named else "": given}
            for part, values in given.items():
                numbers = self._checked(values, part, texts, examples)
                parts[str(part)] = send(numbers.view(len(batch), -1), tokens.device)
        return {"reward": parts[""]} if "" in parts else summed(**parts)

    def _as_trl_gives(self, texts: list[str], examples: list[Example], ids: list[list[int]]) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for name in set().union(*examples) - {"prompt", "completion"}:
            keywords[name] = [example.get(name) for example in examples]
        keywords["prompts"] = [example.get("src_messages") or example.get("src") for example in examples]
        keywords["completions"] = [
            [{"role": "assistant", "content": text}] if "src_messages" in example else text
            for text, example in zip(texts, examples, strict=True)
        ]
        keywords["completion_ids"] = ids
        keywords["trainer_state"] = self.trainer_state
        keywords["log_extra"] = keywords["log_metric"] = lambda *_, **__: None
        return keywords

    def _checked(self, given: Any, part: str, texts: list[str], examples: list[Example]) -> Tensor:
        """Only a named part may be None for a text, and is NaN there."""
        label = f"{self._label}, part {part}" if part else self._label
        values = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(values, list | tuple) or len(values) != len(texts):
            raise InputError(
                f"{label}: it returned {given!r:.60} for {len(texts)} texts. Return a list of one for each"
            )
        numbers = []
        for value, text, example in zip(values, texts, examples, strict=True):
            value = value.tolist() if hasattr(value, "tolist") else value
            is_finite = isinstance(value, Real) and abs(float(value)) < torch.finfo().max
            is_left_out = part and value is None
            if not is_finite and not is_left_out:
                raise InputError(
                    f"{label}: it returned {value!r} for the text {text!r} of example {example['id']}. "
                    "Return a finite number for every text, an empty one too, or a dict of such lists"
                )
            numbers.append(torch.nan if value is None else float(value))
        return torch.tensor(numbers)
