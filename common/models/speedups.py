"""--bf16 and --compile. Both wrap a generator's methods, so its weights and their names stay as they are."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from common.errors import InputError
from common.models.generator import Generator
from common.models.hugging_face import Pretrained

# The methods and layers that decoding and scoring call from outside. Not every generator has all of them.
_ENTRY_POINTS = ("encode", "step", "forward", "outputs", "head", "with_attention", "with_states")


class SpeedFlags(Protocol):
    bf16: bool
    compile: bool


def _as_float(result: Any) -> Any:
    """Logits leave in float32. The memory and the state, which only the model reads, stay as they are."""
    if isinstance(result, tuple):
        return tuple(map(_as_float, result))
    if isinstance(result, Tensor):
        return result.float()
    return result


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
    """Wrap a method of `owner`. It stays a bound method, which `copy.deepcopy` binds to the copy."""
    function = getattr(owner, name).__func__
    setattr(owner, name, MethodType(wrapper(function, device), owner))


def _use_bf16(model: Generator, device: torch.device) -> None:
    if isinstance(model, Pretrained) and model.subwords.lora:  # autocast would cast frozen matrices anew at every call
        for weight in model.parameters():
            if weight.ndim == 2 and not weight.requires_grad:
                torch.utils.swap_tensors(weight, nn.Parameter(weight.detach().bfloat16(), requires_grad=False))
    for name in _ENTRY_POINTS:
        part = getattr(model, name, None)
        if isinstance(part, nn.Module):
            _wrap(part, "forward", _in_bf16, device)
        elif part is not None:
            _wrap(model, name, _in_bf16, device)


def _compile_step(model: Generator, device: torch.device) -> None:
    if isinstance(model, Pretrained):
        raise InputError("--compile needs fixed shapes, and a pretrained model's cache grows. Leave the flag out")
    _wrap(model, "step", _compiled, device)
    model.fixed_shapes = True


def speed_up(args: SpeedFlags, *generators: Generator) -> None:
    """Apply --bf16 and --compile to generators that are already on their device."""
    for model in generators:
        device = next(model.parameters()).device
        if args.bf16:
            _use_bf16(model, device)
        if args.compile:
            _compile_step(model, device)
