"""Ctrl-C, SIGTERM and a closed output pipe. During training they wait until the update is done and saved."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

_SIGPIPE = 13  # Windows has no name for it

received: list[int] = []  # the signals that the run has yet to act on


@contextmanager
def deferred() -> Iterator[None]:
    """Record signals in `received` instead of acting on them. A second Ctrl-C acts at once."""

    def record(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, record) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def print_line(line: str) -> None:
    """Print above any progress bar. A closed pipe, as `tee` leaves on Ctrl-C, counts as a signal to save and stop."""
    try:
        tqdm.write(line, sys.stdout)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        received.append(_SIGPIPE)
