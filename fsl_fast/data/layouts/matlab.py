"""The MATLAB files that Flower102 and SVHN come in."""

from __future__ import annotations

import zlib
from pathlib import Path

import numpy as np

from fsl_fast.common.errors import InputError


def read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    from scipy.io.matlab import MatReadError, loadmat  # slow to import, and few datasets need it

    try:
        arrays = loadmat(path, variable_names=names)
        return [arrays[name] for name in names]
    except (MatReadError, OSError, ValueError, TypeError, LookupError, NotImplementedError, zlib.error) as error:
        raise InputError(f"Cannot read {' and '.join(names)} from {path} ({error}). Download it again.") from error
