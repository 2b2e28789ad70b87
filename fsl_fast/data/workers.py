"""One function over many images, in order, and a bounded way ahead of the caller."""

from __future__ import annotations

import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeVar

import torch

from fsl_fast.common.cores import limited
from fsl_fast.common.errors import InputError
from fsl_fast.common.lookahead import in_order
from fsl_fast.common.progress import bar

T = TypeVar("T")
R = TypeVar("R")

MAX_WORKERS = 16
MAX_CHUNK = 16
CHUNKS_AHEAD = 3  # for each worker
QUIET_SECONDS = 1.0
# Pillow parses in Python, so threads stop gaining at about four. Processes take some tenths of a second to start.
FEWEST_PROCESSES, FEWEST_ITEMS_FOR_PROCESSES = 4, 1500
SLOT_BYTES = 2**24
CANNOT_FORK = OSError, NotImplementedError  # no memory to fork in, or a host without semaphores


def in_threads(work: Callable[[T], R], items: Sequence[T], title: str | None = None) -> Iterator[R]:
    """`work` of each item. With a title, a progress bar appears if that turns out to be slow."""
    chunks = _chunks(items)

    def work_on(number: int) -> list[R]:
        return [work(item) for item in chunks[number]]

    return _with_bar(_in_order(ThreadPoolExecutor(_workers()), work_on, len(chunks)), len(items), title)


def in_processes(work: Callable[[T], R], items: Sequence[T], title: str | None = None) -> Iterator[R]:
    """As `in_threads`, but in forked processes where they are faster. `work` must not call torch."""
    if not _may_fork() or _workers() < FEWEST_PROCESSES or len(items) < FEWEST_ITEMS_FOR_PROCESSES:
        return in_threads(work, items, title)
    try:
        return _with_bar(_forked(work, _chunks(items)), len(items), title)
    except CANNOT_FORK:
        return in_threads(work, items, title)


@contextmanager
def meanwhile(work: Callable[[], R]) -> Iterator[Callable[[], R]]:
    """Yield a function that waits for the result of `work`, which a forked process makes while the block runs.

    It is for a block that keeps one core busy, and beside which no thread may use torch, as tracing does.
    """

    def on_the_other_cores(_: int) -> Any:
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))
        with ThreadPoolExecutor(1) as fresh:  # this thread's OpenMP team was left behind in the parent
            return fresh.submit(work).result()

    outcome: Future[R] | None = None

    def stop(process: int) -> None:
        if outcome and not outcome.done():  # Python would wait for it before it exits
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGTERM)

    with ExitStack() as stack:
        if _may_fork() and _workers() > 1:
            with suppress(*CANNOT_FORK, BrokenProcessPool):
                pool = stack.enter_context(_forked_pool(1, on_the_other_cores))
                stack.callback(stop, pool.submit(os.getpid).result())
                outcome = pool.submit(_work_in_process, 0)

        def result() -> R:
            with suppress(BrokenProcessPool):
                return outcome.result() if outcome else work()
            return work()

        yield result


def _may_fork() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def _forked_pool(workers: int, work: Callable[[int], Any]) -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_process, (work,))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of a fork beside threads
        pool.submit(int)  # starts the processes now, while threads can still take their place
    return pool


def _workers() -> int:
    return limited(min(torch.get_num_threads(), MAX_WORKERS))


def _chunks(items: Sequence[T]) -> list[Sequence[T]]:
    """Handing a thumbnail to a worker costs as much as hashing it, so items travel in chunks."""
    step = max(1, min(MAX_CHUNK, len(items) // (4 * _workers())))
    return [items[start : start + step] for start in range(0, len(items), step)]


def _in_order(pool: Executor, work: Callable[[int], R], count: int) -> Generator[R, None, None]:
    return in_order(pool, work, range(count), CHUNKS_AHEAD * _workers())


def _forked(work: Callable[[T], R], chunks: list[Sequence[T]]) -> Generator[list[R], None, None]:
    """Results return through shared memory. A pipe is too slow for pixels, and /dev/shm is tiny in containers."""
    slots = [mmap.mmap(-1, SLOT_BYTES) for _ in range(CHUNKS_AHEAD * _workers())]

    def work_on(number: int) -> bytes:
        """Only what its slot cannot hold."""
        results = pickle.dumps([work(item) for item in chunks[number]], protocol=5)
        if len(results) > SLOT_BYTES:
            return results
        slots[number % len(slots)][: len(results)] = results
        return b""

    return _from_slots(_forked_pool(_workers(), work_on), slots, len(chunks))


def _from_slots(pool: Executor, slots: list[mmap.mmap], count: int) -> Generator[list[Any], None, None]:
    try:
        with closing(_in_order(pool, _work_in_process, count)) as outcomes:
            for number, results in enumerate(outcomes):
                yield pickle.loads(results or slots[number % len(slots)])
    except BrokenProcessPool as error:
        raise InputError(
            "A process that read images was killed, most likely for lack of memory. "
            "Give the job more, or set OMP_NUM_THREADS=2 to read fewer at once."
        ) from error


_inherited_work: Any = None  # a closure cannot be pickled, but a forked process already has it


def _start_process(work: Callable[[int], Any]) -> None:
    global _inherited_work
    _inherited_work = work
    gc.freeze()  # the parent's garbage may hold a GPU's memory, which a forked process cannot free
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.nice(5)  # the parent's one thread feeds the GPU, and must not wait for a core
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would hold the job's folder locked."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _work_in_process(number: int) -> Any:
    return _inherited_work(number)


def _with_bar(chunks: Generator[list[R], None, None], total: int, title: str | None) -> Iterator[R]:
    began, done, advance = time.monotonic(), 0, None
    with ExitStack() as stack:
        for results in stack.enter_context(closing(chunks)):
            done += len(results)
            if advance:
                advance(len(results))
            elif title and time.monotonic() - began > QUIET_SECONDS:
                advance = stack.enter_context(bar(title, total, done))
            yield from results
