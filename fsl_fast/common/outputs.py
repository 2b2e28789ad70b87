"""The file or folder that a job will write, checked before any long work."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike


def output_file(out: PathLike, overwrite: bool, inputs: Iterable[PathLike] = ()) -> Path:
    """`out`, once it is seen that it may be written and can be.

    It may not be one of the job's `inputs`, under any of its names, even with `overwrite`.
    """
    path = Path(out).expanduser()
    try:
        if os.path.lexists(path):
            refuse_an_input(path, inputs)
            if not (overwrite and path.is_file()):
                raise InputError(f"{path} exists: choose another `out`, or pass `overwrite=True` to replace a file.")
        _try_to_write(path.absolute())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Mend that, or choose another `out`.") from error
    return path


def output_folder(out: PathLike) -> Path:
    """`out`, once it is seen that it is a folder that can be written to, or that it can be made."""
    folder = Path(out).expanduser()
    try:
        _try_to_write(folder.absolute() / "file")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Mend that, or choose another `out`.") from error
    return folder


def _try_to_write(path: Path) -> None:
    """In the nearest of its folders that exists. Raises OSError, also for a loop of links or a name too long."""
    with suppress(FileNotFoundError):
        path.stat()
    nearest = next(folder for folder in path.parents if os.path.lexists(folder))
    with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
        file.write(b" ")  # a full disk still makes empty files


def refuse_an_input(path: Path, inputs: Iterable[PathLike]) -> None:
    """`path` exists, and is about to be replaced."""
    status = path.stat()
    for given in inputs:
        with suppress(OSError):  # a missing input is named where it is read
            if os.path.samestat(status, Path(given).expanduser().stat()):
                raise InputError(f"{path} is an input of this job, and would be lost: choose another `out`.")
