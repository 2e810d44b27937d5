"""Working as one of several processes under torchrun. In a lone process, every function here is trivial."""

import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from common.errors import InputError
from common.progress import progress

_T = TypeVar("_T")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def join() -> None:
    """Under torchrun, join the other processes. Only the first keeps its standard output."""
    if int(os.environ.get("WORLD_SIZE", 1)) > count() and "RANK" in os.environ:
        with_nccl = torch.cuda.is_available() and dist.is_nccl_available()  # Windows has none
        dist.init_process_group("cpu:gloo,cuda:nccl" if with_nccl else "gloo")
    if rank():
        sys.stdout = open(os.devnull, "w", errors="ignore")  # noqa: SIM115


def leave() -> None:
    """Only after success: a rank that failed must exit at once, and not wait here for the others."""
    if count() > 1:
        dist.destroy_process_group()


def choose_device(cuda: bool, deterministic: bool) -> torch.device:
    """This process's device, set up for training."""
    if not (cuda and torch.cuda.is_available()):
        print("Running on cpu")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.index != torch.cuda.current_device():
        torch.cuda.set_device(device)
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats itself only with a fixed one
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("high")  # TF32
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape, and ours change with every batch
    print(f"Running on {device}")
    return device


@contextmanager
def without_tf32() -> Iterator[None]:
    """Exact float32 products, for rewards and checks. TF32, which `choose_device` turns on, keeps only 3 digits."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def average(x: Tensor) -> Tensor:
    """The mean over the ranks. Divide a rank's summed loss by the average count, and its gradient is a global mean."""
    if count() == 1:
        return x
    share = x.detach() / count()
    dist.all_reduce(share)
    return share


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


def require_equal_weights(weights: list[nn.Parameter]) -> None:
    """Ranks that do not average their gradients drift apart, and nothing else would show it."""
    if count() > 1:
        ours = sum(weight.detach().nan_to_num().double().sum().item() for weight in weights)
        if len(set(distributed_map(lambda _: ours, range(count())))) > 1:
            raise InputError("the processes' weights differ. Call ranks.average_gradients before every step")


def all_reduce_max(number: int) -> int:
    """The largest of the ranks' numbers. It goes over gloo, which also notices at once if one has died."""
    shared = torch.tensor(number)
    if count() > 1:
        dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared)


def to_bytes(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    """Only tensors and plain values, and all on the host."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def distributed_map(function: Callable[[Any], _T], parts: Sequence[Any], label: str = "") -> list[_T]:
    """`map`, with the parts dealt out among the ranks. All get every result, or any rank's InputError.

    With a `label`, it shows its progress.
    """
    own_parts = parts[rank() :: count()]
    results = map(function, progress(own_parts, label) if label else own_parts)
    if count() == 1:
        return list(results)
    try:
        ours = to_bytes(list(results))
    except InputError as error:
        ours = to_bytes(str(error))

    shares = []
    for source in range(count()):
        size = all_reduce_max(len(ours) if rank() == source else 0)
        data = torch.frombuffer(bytearray(ours if rank() == source else size), dtype=torch.uint8)
        dist.broadcast(data, source)
        shares.append(from_bytes(data.numpy().tobytes()))
        if isinstance(shares[-1], str):
            raise InputError(shares[-1])
    return [shares[n % count()][n // count()] for n in range(len(parts))]


def broadcast(function: Callable[[], _T]) -> _T:
    """Only the first rank calls it, and all get its result. So the others need not see the run folder."""
    return distributed_map(lambda _: function(), [0])[0]
