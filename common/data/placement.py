"""Where data lives: on the device if it fits there, and otherwise on the host."""

import torch
from torch import Tensor

_HOST_ROOM = 2**29


def room(device: torch.device) -> int:
    """The bytes that one table may take."""
    if device.type != "cuda":
        return _HOST_ROOM
    free, _ = torch.cuda.mem_get_info(device)
    return free // 8


def keep(table: Tensor, device: torch.device) -> Tensor:
    """The table on the device, if there is room for it."""
    if table.nbytes > room(device):
        return table
    return table.to(device)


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
    rows = table.index_select(0, send(index, table.device))
    return send(rows, device)
