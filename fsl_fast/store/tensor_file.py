"""Tensors with a JSON description, as safetensors. Nothing is unpickled, so loading a file runs no code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fsl_fast.common.errors import InputError, out_of_memory
from fsl_fast.common.files import atomic

FORMATS = {"checkpoint": 1, "classifier": 2}  # the newest of each kind
LONGEST_HEADER = 100_000_000  # bytes; the limit of safetensors


def write(path: Path, kind: str, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    metadata = {"format": str(FORMATS[kind]), "kind": kind, "fsl_fast": json.dumps(description)}
    # Cloned because safetensors refuses tied weights.
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        partial.write_bytes(save(plain, metadata))


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if "fsl_fast" not in metadata:
                raise InputError(f"{path} was not written by fsl_fast: pass a run folder, a {kind} or timm/NAME.")
            if metadata.get("kind") != kind:
                raise InputError(f"{path} is a {metadata.get('kind')}, but a {kind} is needed here.")
            check_format(path, metadata.get("format"), FORMATS[kind])
            return json.loads(metadata["fsl_fast"]), {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        if out_of_memory(error):
            raise
        raise InputError(
            f"{path} is not a whole fsl_fast {kind} ({error}). "
            "If it holds LibFewShot weights, convert it with `fsl-fast import-weights`."
        ) from error


def has_kind(path: Path, kind: str) -> bool:
    """Whether `write` made the file, as that kind. Its start tells, so one that was cut short is still known."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, LONGEST_HEADER))
    return b'"fsl_fast":' in header and f'"kind":"{kind}"'.encode() in header


def check_format(path: Path, found: object, known: int) -> None:
    """`known` is the newest, and every earlier format is read too."""
    if str(found) not in map(str, range(1, known + 1)):
        raise InputError(f"{path} has format {found}, and this version reads up to format {known}: upgrade fsl_fast.")


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {
        name.removeprefix(f"{prefix}."): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")
    }
