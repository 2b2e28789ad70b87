"""Weights that other programs saved: read without running code, and loaded whole or not at all."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from fsl_fast.common.errors import InputError, listing, out_of_memory
from fsl_fast.common.files import PathLike

SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
STATE_KEYS = ("state_dict", "model_state_dict", "model")  # under which training scripts save the weights
WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")  # the prefixes of parallel and of compiled models
CLASSIFIER = re.compile(r"(fc\d*|heads?|head_dist|classif(ier)?|linear|last_linear)\.")


class Skipped:
    """Takes the place of an object that a file would have us build, and keeps nothing of it."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def not_plain(path: PathLike) -> InputError:
    return InputError(
        f"The weights in {path} are not plain tensors, and anything else could run code on loading. "
        "Save the network's state_dict() alone."
    )


def read_saved(path: PathLike) -> object:
    """What a safetensors or PyTorch file holds, with `Skipped` for all but tensors and containers."""
    try:
        if Path(path).suffix == ".safetensors":
            return load_file(path)
        # A training script's file may also hold its arguments, or a scheduler whose optimiser has a defaultdict.
        names = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        stand_ins: list[Any] = [((lambda *_: {}) if n == "collections.defaultdict" else Skipped, n) for n in names]
        with safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise not_plain(path) from error
    except Exception as error:  # foreign bytes fail in the unpickler with errors of many types
        if out_of_memory(error):
            raise
        raise InputError(f"Cannot read {path} as a file of weights; it may be cut short. ({error})") from error


def read_state(path: PathLike) -> dict[str, Tensor]:
    saved = read_saved(Path(path).expanduser())
    if isinstance(saved, Mapping):
        saved = next((saved[key] for key in STATE_KEYS if isinstance(saved.get(key), Mapping | Skipped)), saved)
    if isinstance(saved, Skipped):
        raise not_plain(path)
    items = saved.items() if isinstance(saved, Mapping) else []
    if state := {WRAPPERS.sub("", str(key)): value for key, value in items if isinstance(value, Tensor)}:
        return state
    raise InputError(f"{path} holds no state dict, at its top or under {', '.join(STATE_KEYS)}.")


def innermost(network: nn.Module) -> nn.Module:
    """The module within that holds all the weights, whose keys lack the names that its wrappers add."""
    count = len(network.state_dict())
    return next((innermost(child) for child in network.children() if len(child.state_dict()) == count), network)


def own_part(network: nn.Module, state: Mapping[str, Tensor], path: PathLike) -> dict[str, Tensor]:
    """Of the state of a larger model, the part under the prefix ("encoder.", say) that has most of `network`'s keys."""
    keys = list(network.state_dict())
    prefixes = {"", *(key.removesuffix(keys[0]) for key in state if key.endswith(f".{keys[0]}"))}
    found = {prefix: sum(prefix + key in state for key in keys) for prefix in sorted(prefixes)}
    best, *others = (prefix for prefix, count in found.items() if count == max(found.values()))
    if best and others:
        raise InputError(f"{path} holds several networks ({', '.join([best, *others])}): save the one to use alone.")
    return {key.removeprefix(best): tensor for key, tensor in state.items() if key.startswith(best)}


def misfits(network: nn.Module, state: Mapping[str, Tensor], classifiers: Collection[str] = ()) -> list[str]:
    """Why `state` is not that of `network`. A classifier may be left over, and BN's count of batches missing."""
    own, faults = network.state_dict(), []
    for key, tensor in own.items():
        if key in state and state[key].shape != tensor.shape:
            faults.append(f"{key} is {list(state[key].shape)}, not {list(tensor.shape)}")
        elif key not in state and not key.endswith("num_batches_tracked"):
            faults.append(f"{key} is missing")
    spare = [key for key in state if key not in own and key.rpartition(".")[0] not in classifiers]
    return faults + [f"{key} is not expected" for key in spare if not CLASSIFIER.match(key)]


def refuse_misfits(faults: list[str], path: PathLike, name: str) -> None:
    if faults:
        raise InputError(
            f"The weights in {path} do not fit {name}: name the network that they are from.{listing(faults)}"
        )
