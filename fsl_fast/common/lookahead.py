"""Work that runs a bounded way ahead of whoever takes its results. Imports no torch."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_order(pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
    """`work` of each item, with at most `ahead` begun and not yet taken. It shuts the pool down at the end."""
    begun: deque[Future[R]] = deque()
    try:
        for item in items:
            begun.append(pool.submit(work, item))
            if len(begun) == ahead:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Budget:
    """An amount that threads share. One that wants more than all of it gets that, alone."""

    def __init__(self, total: int) -> None:
        self.total, self.taken, self.changed = total, 0, threading.Condition()

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: self.taken == 0 or self.taken + amount <= self.total)
            self.taken += amount
        try:
            yield
        finally:
            with self.changed:
                self.taken -= amount
                self.changed.notify_all()
