"""Ctrl-C and SIGTERM, put off until there is something whole to save."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def postponed() -> Iterator[list[int]]:
    """Yield the signals that have come so far. The first takes its usual effect when the block ends.

    A second Ctrl-C does not wait. A second SIGTERM does, since both Slurm and torchrun send one.
    """
    received: list[int] = []

    def receive(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        with suppress(OSError):  # not through sys.stderr, which the interrupted code may be in the middle of
            os.write(2, b"\nStopping once this step is saved.\n")

    may_handle = threading.current_thread() is threading.main_thread()
    handled = [number for number in SIGNALS if may_handle and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, receive) for number in handled}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
