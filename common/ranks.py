"""Working as one of several processes under torchrun. In a lone process, every function here is trivial."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from common.errors import InputError

_T = TypeVar("_T")
_Part = TypeVar("_Part")


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def count() -> int:
    return dist.get_world_size() if _joined() else 1


def join(cuda: bool) -> torch.device:
    """This process's device. Under torchrun it also joins the others, and only the first keeps its standard output."""
    cuda = cuda and torch.cuda.is_available()
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return torch.device("cuda" if cuda else "cpu")
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        raise InputError("WORLD_SIZE is set, but not RANK and MASTER_ADDR. Unset it, or start the script with torchrun")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if cuda else torch.device("cpu")
    if cuda:
        if device.index >= torch.cuda.device_count():
            raise InputError(f"torchrun started more processes than the {torch.cuda.device_count()} GPUs here")
        torch.cuda.set_device(device)
    if not _joined():
        dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo")
    if rank():
        sys.stdout = open(os.devnull, "w", errors="ignore")  # noqa: SIM115
    return device


def leave() -> None:
    """Only after success: a rank that failed must exit at once, and not wait here for the others."""
    if _joined():
        dist.destroy_process_group()


def average(x: Tensor) -> Tensor:
    """The mean over the ranks. A sum divided by the average count is, once gradients are averaged, a global mean."""
    if count() == 1:
        return x
    total = x.detach().to(torch.promote_types(x.dtype, torch.float32), copy=True)
    dist.all_reduce(total)
    return total.div_(count())


def average_gradients(network: nn.Module) -> None:
    if count() > 1:
        weights = list(network.parameters())
        flat = average(torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]))
        for weight, gradient in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
            weight.grad = gradient.view_as(weight)


def highest(number: int) -> int:
    """The largest of the ranks' numbers. It goes over gloo, which also notices at once if one has died."""
    if count() == 1:
        return number
    dist.all_reduce(numbers := torch.tensor(number), dist.ReduceOp.MAX)
    return int(numbers)


def _tell(source: int, outcome: dict[str, Any]) -> Any:
    """The `value` of the source's outcome, or its `error`. Like a checkpoint, it is only tensors and plain values."""
    buffer = io.BytesIO()
    if rank() == source:
        torch.save(outcome, buffer)
    data = torch.empty(highest(buffer.tell()), dtype=torch.uint8)
    dist.broadcast(torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8) if rank() == source else data, source)
    if rank() != source:
        outcome = torch.load(io.BytesIO(data.numpy().tobytes()), map_location="cpu", weights_only=True)
    if "error" in outcome:
        raise InputError(outcome["error"])
    return outcome["value"]


def _attempt(function: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"value": function()}
    except InputError as error:
        return {"error": str(error)}


def from_first(function: Callable[[], _T]) -> _T:
    """Only the first rank calls it, and all get its result. So the others need not see the run folder."""
    return function() if count() == 1 else _tell(0, {} if rank() else _attempt(function))


def spread(function: Callable[[_Part], _T], parts: Sequence[_Part]) -> list[_T]:
    """`map`, with the parts dealt out among the ranks. All get every result, whose tensors should be on the host."""
    if count() == 1:
        return list(map(function, parts))
    ours = _attempt(lambda: list(map(function, parts[rank() :: count()])))
    shares = [_tell(source, ours) for source in range(count())]
    return [shares[n % count()][n // count()] for n in range(len(parts))]


def chunks(size: int, most: int) -> tuple[Tensor, ...]:
    """The numbers below `size` in runs of at most `most`, and short enough that every rank gets one."""
    return torch.arange(size).split(max(1, min(most, -(-size // count()))))
