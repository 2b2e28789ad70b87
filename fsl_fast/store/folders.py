"""Output folders: one writer at a time, and JSON-lines files that outlive an interruption."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PARTIAL, atomic, writing
from fsl_fast.images.finding import LOCK


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other jobs from writing to it."""
    try:
        with suppress(FileNotFoundError):
            (folder / LOCK).stat()  # of a loop of links, or of a file, mkdir would say only that it exists
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK, timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {folder}: wait for it, or choose another `out`.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another `out`.") from error
    try:
        with writing(folder):
            for partial in folder.glob(PARTIAL.format("*")):  # left by a writer that was killed
                partial.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def each_line(path: Path) -> Iterator[Any]:
    """The records of a JSON-lines file, up to any that an interruption cut short or a power cut garbled."""
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def read_lines(path: Path) -> list:
    return list(each_line(path))


def write_lines(path: Path, records: Iterable[Any]) -> None:
    with atomic(path) as partial, partial.open("w") as file:
        file.writelines(map(_as_line, records))


def append_lines(path: Path, records: list) -> None:
    with writing(path), path.open("a") as file:
        file.write("".join(map(_as_line, records)))


def _as_line(record: Any) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"
