"""Where data lives: on the device if it fits there, and otherwise on the host."""

import torch
from torch import Tensor

_HOST_ROOM = 2**29


def room(device: torch.device) -> int:
    """The bytes that one table may take."""
    return torch.cuda.mem_get_info(device)[0] // 8 if device.type == "cuda" else _HOST_ROOM


def keep(table: Tensor, device: torch.device) -> Tensor:
    return table.to(device) if table.nbytes <= room(device) else table


def pinned(x: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or not x.is_cpu:
        return x
    with torch.cuda.device(device):  # a new thread would otherwise use the first GPU
        return x.pin_memory()


def send(x: Tensor, device: torch.device) -> Tensor:
    """To a GPU it goes through pinned memory, so the host does not wait for the work that is queued there."""
    return pinned(x, device).to(device, non_blocking=device.type == "cuda")


def take(table: Tensor, index: Tensor, device: torch.device) -> Tensor:
    """Rows of a table, wherever `keep` left it, on the device."""
    return send(table.index_select(0, send(index, table.device)), device)
