"""Standard output and standard error, on a full disk or with nobody reading."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from fsl_fast.common.errors import InputError

CLOSED_PIPE = 141  # the status of a program that SIGPIPE has ended


@contextmanager
def guarded() -> Iterator[None]:
    """Results that cannot be printed end the job. Notes that cannot are dropped, and the job goes on."""
    with ExitStack() as stack:
        output, notes = (stream or stack.enter_context(_unwritable()) for stream in (sys.stdout, sys.stderr))
        stack.enter_context(redirect_stdout(_Guarded(output, _stop)))
        stack.enter_context(redirect_stderr(_Guarded(notes, lambda error: None)))
        yield


def _unwritable() -> TextIO:
    """Python gives None for a stream that was closed from the start, and would drop what is printed to it."""
    return os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")


def _stop(error: OSError) -> None:
    if isinstance(error, BrokenPipeError):  # as under `| head`, which has all that it wants
        sys.exit(CLOSED_PIPE)
    raise InputError(f"Cannot write to standard output: {error.strerror}. Make room, or send it elsewhere.") from error


class _Guarded:
    """A stream that is flushed at each write, so that a fault shows there and not as Python exits."""

    def __init__(self, stream: Any, on_fault: Callable[[OSError], None]) -> None:
        self._stream, self._on_fault = stream, on_fault

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> _Guarded:
        return _Guarded(self._stream.buffer, self._on_fault)

    def write(self, content: str | bytes) -> int:
        try:
            self._stream.write(content)
            self._stream.flush()
        except OSError as error:
            if not content:  # click probes a stream with an empty write, and swallows any error
                return 0
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())  # for what is left in the buffer
            self._on_fault(error)
        return len(content)
