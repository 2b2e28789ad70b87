"""The feature bank: one file of fixed-size records, appended to and memory-mapped.

A record is an image's key, a checksum, and then each of its features in float32. Records never change once written,
so readers need no lock, and a record that fails its checksum is simply made again.
"""

from __future__ import annotations

import hashlib
import math
import mmap
import os
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import accumulate
from typing import IO

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from fsl_fast.common.errors import InputError
from fsl_fast.common.files import cache_folder, trim
from fsl_fast.common.options import checked
from fsl_fast.common.progress import logger

VERSION = 1  # part of every file's name: raise it when the records, or what a backbone computes, change
LINE = 64  # bytes; every feature starts on a cache line
KEY, CHECKSUM = slice(0, 32), slice(32, 36)
DEFAULT_CACHE_GB = 20


def _key(digest: str) -> bytes:
    return hashlib.sha256(digest.encode()).digest()


def _checksum(record: np.ndarray) -> bytes:
    return zlib.crc32(record[LINE:].data, zlib.crc32(record[KEY].data)).to_bytes(4, "little")


def _temporary() -> IO[bytes]:
    return tempfile.TemporaryFile(buffering=0)


class Bank:
    def __init__(self, file: IO[bytes], lock: FileLock | None, shapes: Sequence[tuple[int, ...]]) -> None:
        """A file without a lock is this process's own."""
        self.file, self.lock, self.shapes = file, lock, shapes
        *self.starts, self.record_bytes = accumulate(
            (math.ceil(4 * math.prod(shape) / LINE) * LINE for shape in shapes), initial=LINE
        )
        self.rows: dict[str, int] = {}  # of the images that are known to be sound
        self._newest: dict[bytes, int] = {}  # the last row with each key, among the first `_indexed`
        self._indexed = 0

    def missing(self, digests: Sequence[str]) -> set[str]:
        """Those of the images that have yet to be embedded."""
        records = self._records()
        self._newest.update((records[row, KEY].tobytes(), row) for row in range(self._indexed, len(records)))
        self._indexed = len(records)
        for digest in digests:
            row = None if digest in self.rows else self._newest.get(_key(digest))
            if row is not None and records[row, CHECKSUM].tobytes() == _checksum(records[row]):
                self.rows[digest] = row
        return {digest for digest in digests if digest not in self.rows}

    def add(self, digests: Sequence[str], features: Sequence[Tensor]) -> None:
        """Of those images that the bank lacks. Another process may have added some since `missing` was asked."""
        records = np.zeros((len(digests), self.record_bytes), np.uint8)
        for column, feature in zip(self._columns(records), features, strict=True):
            column.numpy()[...] = feature.numpy()  # torch's threads would spin on the cores that decode images
        for digest, record in zip(digests, records, strict=True):
            record[KEY].data[:] = _key(digest)
            record[CHECKSUM].data[:] = _checksum(record)
        try:
            if self.lock:
                try:
                    with self.lock:
                        return self._append(digests, records)
                except OSError as error:
                    logger.warning(
                        f"Features will not be cached, since {cache_folder()} cannot be written: {error.strerror}."
                    )
                    self._leave_cache()
            self._append(digests, records)
        except OSError as error:
            raise InputError(
                f"Cannot store features: {error.strerror}. Set FSL_FAST_CACHE or TMPDIR to a folder with more room."
            ) from error

    def close(self) -> None:
        self.file.close()

    def _append(self, digests: Sequence[str], records: Iterable[np.ndarray]) -> None:
        lacking, first = self.missing(digests), self._count()
        new = {digest: record for digest, record in zip(digests, records, strict=True) if digest in lacking}
        self.file.truncate(first * self.record_bytes)  # a killed writer may have left part of a record
        # A buffer of its own, so that what a full disk refuses does not linger to be written later.
        with open(self.file.fileno(), "ab", closefd=False) as end:
            end.writelines(record.data for record in new.values())
        self.rows.update(zip(new, range(first, first + len(new)), strict=True))

    def _leave_cache(self) -> None:
        """Go on in a temporary file, with the records that this job has found or made."""
        cached, rows = self._records(), self.rows
        self.close()
        self.file, self.lock, self.rows, self._newest, self._indexed = _temporary(), None, {}, {}, 0
        self._append(list(rows), [cached[row] for row in rows.values()])

    def features(self) -> list[Tensor]:
        """Read-only views of the file: the system pages rows in as they are used."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return self._columns(self._records())

    def _columns(self, records: np.ndarray) -> list[Tensor]:
        numbers = torch.from_numpy(records.view(np.float32))
        return [
            numbers.narrow(1, start // 4, math.prod(shape)).unflatten(1, shape)
            for start, shape in zip(self.starts, self.shapes, strict=True)
        ]

    def _count(self) -> int:
        return os.fstat(self.file.fileno()).st_size // self.record_bytes

    def _records(self) -> np.ndarray:
        size = self._count() * self.record_bytes
        content = mmap.mmap(self.file.fileno(), size, access=mmap.ACCESS_READ) if size else b""
        return np.frombuffer(content, np.uint8).reshape(-1, self.record_bytes)


@contextmanager
def open_bank(identity: str | None, shapes: Sequence[tuple[int, ...]]) -> Iterator[Bank]:
    """The cached bank of `identity`, which names all that the features depend on; with none, a temporary bank."""
    with ExitStack() as stack:
        if identity is not None:
            folder = cache_folder() / "banks"
            path = folder / hashlib.sha256(repr((VERSION, identity, shapes)).encode()).hexdigest()
            limit = checked("FSL_FAST_CACHE_GB", os.environ.get("FSL_FAST_CACHE_GB", DEFAULT_CACHE_GB), float)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                path.touch()  # marks it as recently used
                stack.callback(trim, folder, limit * 2**30)
                file = path.open("a+b", buffering=0)
            except OSError as error:
                logger.warning(f"Features will not be cached, since {folder} cannot be written: {error.strerror}.")
            else:
                yield stack.enter_context(closing(Bank(file, FileLock(folder.with_suffix(".lock")), shapes)))
                return
        yield stack.enter_context(closing(Bank(_temporary(), None, shapes)))
