"""--bf16 and --compile. Both wrap a generator's methods, so its weights and their names stay as they are."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from common.errors import InputError
from common.models.generator import Generator
from common.models.hugging_face import Pretrained

_HEAVY = ("encode", "step", "forward", "outputs", "head", "with_attention", "with_states")


def _as_float(result: Any) -> Any:
    """Logits leave in float32. The memory and the state, which only the model reads, stay as they are."""
    if isinstance(result, tuple):
        return tuple(map(_as_float, result))
    return result.float() if isinstance(result, Tensor) else result


def _in_bf16(method: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    @wraps(method)
    def wrapped(*arguments: Any) -> Any:
        with torch.autocast(device.type, torch.bfloat16):
            return _as_float(method(*arguments))

    return wrapped


def _compiled(method: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    if device.type != "cuda":
        return torch.compile(method)
    graph = torch.compile(method, mode="reduce-overhead")

    def replay(*arguments: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(Tensor, torch.clone, graph(*arguments))  # the next replay overwrites a graph's outputs

    return replay


def _wrap(owner: nn.Module, name: str, wrapper: Callable[..., Any], device: torch.device) -> None:
    """It stays a bound method, which `copy.deepcopy` binds to the copy."""
    setattr(owner, name, MethodType(wrapper(getattr(owner, name).__func__, device), owner))


def speed_up(args: Any, *generators: Generator) -> None:
    for model in generators:
        device = next(model.parameters()).device
        for name in _HEAVY if getattr(args, "bf16", False) else ():
            if isinstance(part := getattr(model, name, None), nn.Module):
                _wrap(part, "forward", _in_bf16, device)
            elif part:
                _wrap(model, name, _in_bf16, device)
        if getattr(args, "compile", False):
            if isinstance(model, Pretrained):
                raise InputError(
                    "--compile needs fixed shapes, and a pretrained model's cache grows. Leave the flag out"
                )
            _wrap(model, "step", _compiled, device)
            model.fixed_shapes = True
