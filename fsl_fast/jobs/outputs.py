"""The file that a job will write."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fsl_fast.errors import InputError
from fsl_fast.files import PathLike


def output_file(out: PathLike, overwrite: bool, inputs: Iterable[PathLike] = ()) -> Path:
    """`out`, once it is seen, before any long work, that it may be written and can be.

    It may not be one of the job's `inputs`, under any of its names, even with `overwrite`.
    """
    path = Path(out).expanduser()
    try:
        if path.exists():
            _refuse_an_input(path, inputs)
            if not (overwrite and path.is_file()):
                raise InputError(f"{path} exists: choose another --out, or pass --overwrite to replace a file.")
        tempfile.TemporaryFile(dir=next(folder for folder in path.absolute().parents if folder.exists())).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    return path


def _refuse_an_input(path: Path, inputs: Iterable[PathLike]) -> None:
    status = path.stat()
    for given in inputs:
        with suppress(OSError):  # a missing input is named where it is read
            if os.path.samestat(status, Path(given).expanduser().stat()):
                raise InputError(f"{path} is an input of this job, and would be lost: choose another --out.")
