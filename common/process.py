"""Settings of the whole process: torch's switches, signals and standard output."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def configure(device: torch.device, deterministic: bool) -> None:
    """Prepare the process for training on the device."""
    torch.backends.cudnn.deterministic = deterministic
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats itself only with a fixed one
        torch.use_deterministic_algorithms(deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.set_float32_matmul_precision("high")  # TF32
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape, and ours change with every batch


@contextmanager
def deferred_signals(caught: list[int]) -> Iterator[None]:
    """Collect Ctrl-C and SIGTERM in `caught`, for the caller to act on later. A second Ctrl-C acts at once."""

    def catch(number: int, _: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in caught:
            raise KeyboardInterrupt
        caught.append(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, catch) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def discard_output() -> None:
    """After the reader of a pipe has gone, as `tee` does on Ctrl-C, let every later print succeed."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
