"""Working as one of several processes under torchrun. In a lone process, every function here is trivial."""

import io
import math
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
    device = torch.device("cpu")
    if cuda:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        if device.index >= torch.cuda.device_count():
            raise InputError(f"torchrun started more processes than the {torch.cuda.device_count()} GPUs here")
        torch.cuda.set_device(device)
    if not _joined():
        with_nccl = cuda and dist.is_nccl_available()  # Windows has none
        dist.init_process_group("cpu:gloo,cuda:nccl" if with_nccl else "gloo")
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
    """Give every rank the mean gradient. A missing one counts as zero, and frozen weights get none."""
    if count() == 1:
        return
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    joined = average(torch.cat([gradient.flatten() for gradient in gradients]))
    means = joined.split([weight.numel() for weight in weights])
    for weight, mean in zip(weights, means, strict=True):
        weight.grad = mean.view_as(weight)


def highest(number: int) -> int:
    """The largest of the ranks' numbers. It goes over gloo, which also notices at once if one has died."""
    if count() == 1:
        return number
    shared = torch.tensor(number)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared)


def _tell(source: int, outcome: dict[str, Any]) -> Any:
    """The `value` of the source's outcome, or its `error`. Like a checkpoint, it is only tensors and plain values."""
    if rank() == source:
        buffer = io.BytesIO()
        torch.save(outcome, buffer)
        highest(buffer.tell())  # tells the others the size
        dist.broadcast(torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8), source)
    else:
        data = torch.empty(highest(0), dtype=torch.uint8)
        dist.broadcast(data, source)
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
    if count() == 1:
        return function()
    return _tell(0, {} if rank() else _attempt(function))


def spread(function: Callable[[_Part], _T], parts: Sequence[_Part]) -> list[_T]:
    """`map`, with the parts dealt out among the ranks. All get every result, whose tensors should be on the host."""
    if count() == 1:
        return list(map(function, parts))
    ours = _attempt(lambda: list(map(function, parts[rank() :: count()])))
    shares = [_tell(source, ours) for source in range(count())]
    return [shares[n % count()][n // count()] for n in range(len(parts))]


def chunks(size: int, most: int) -> tuple[Tensor, ...]:
    """The numbers below `size` in runs of at most `most`, and short enough that every rank gets one."""
    per_rank = math.ceil(size / count())
    return torch.arange(size).split(max(1, min(most, per_rank)))
