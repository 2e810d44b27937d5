"""Shows how far a long loop has come: as a bar on a terminal, and as an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from tqdm import tqdm

from common.interrupts import print_line

_T = TypeVar("_T")

_SECONDS_BEFORE_BAR = 1
_SECONDS_BETWEEN_LINES = 30


def progress(items: Sequence[_T], label: str, done: int = 0, status: Callable[[], str] = str) -> Iterator[_T]:
    """Yield the items after the first `done`. `status` returns a text to show beside the count, such as the loss."""
    if sys.stdout.isatty():
        return _with_bar(items, label, done, status)
    return _with_lines(items, label, done, status)


def _with_bar(items: Sequence[_T], label: str, done: int, status: Callable[[], str]) -> Iterator[_T]:
    with tqdm(
        desc=label, total=len(items), initial=done, file=sys.stdout, leave=False, delay=_SECONDS_BEFORE_BAR
    ) as bar:
        for item in items[done:]:
            yield item
            bar.set_postfix_str(status(), refresh=False)
            bar.update()


def _with_lines(items: Sequence[_T], label: str, done: int, status: Callable[[], str]) -> Iterator[_T]:
    started = last_line = time.monotonic()
    for count, item in enumerate(items[done:], done + 1):
        yield item
        now = time.monotonic()
        if now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = now
            seconds_per_item = (now - started) / (count - done)
            left = timedelta(seconds=round(seconds_per_item * (len(items) - count)))
            print_line(f"{label} {count:,}/{len(items):,}, {left} left  {status()}".rstrip())
