"""One function over many images. Pillow and hashlib release the GIL, so threads serve and nothing is pickled."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import torch

from fsl_fast.common.cores import limited
from fsl_fast.common.progress import bar

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 16
MAX_CHUNK = 32
QUIET_SECONDS = 1.0


def in_threads(work: Callable[[T], R], items: Sequence[T], title: str | None = None) -> Iterator[R]:
    """`work` of each item, in order. With a title, a progress bar appears if that turns out to be slow."""
    threads = limited(min(torch.get_num_threads(), MAX_THREADS))
    # Handing a thumbnail to a thread costs as much as hashing it, so items travel in chunks.
    step = max(1, min(MAX_CHUNK, len(items) // (4 * threads)))

    def work_on_chunk(start: int) -> list[R]:
        return [work(item) for item in items[start : start + step]]

    began, done, advance = time.monotonic(), 0, None
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        for results in pool.map(work_on_chunk, range(0, len(items), step)):
            done += len(results)
            if advance:
                advance(len(results))
            elif title and time.monotonic() - began > QUIET_SECONDS:
                advance = stack.enter_context(bar(title, len(items), done))
            yield from results
