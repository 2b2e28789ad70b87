"""The weights of LibFewShot's Conv64F, ResNet12 and ResNet18 (github.com/RL-VIG/LibFewShot), under our names."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fsl_fast.backbones import create
from fsl_fast.backbones.weights import Skipped, not_plain, read_saved
from fsl_fast.common.errors import InputError, listing
from fsl_fast.common.files import PathLike

PREFIX = "emb_func."


def _unit(ours: str, conv: str, bn: str) -> dict[str, str]:
    return {f"{ours}.conv": conv, f"{ours}.bn": bn}


def _block(ours: str, theirs: str, depth: int, projected: bool) -> dict[str, str]:
    layers = _unit(f"{ours}.skip", f"{theirs}.downsample.0", f"{theirs}.downsample.1") if projected else {}
    for n, unit in enumerate(("first", "second", "third")[:depth], start=1):
        layers |= _unit(f"{ours}.{unit}", f"{theirs}.conv{n}", f"{theirs}.bn{n}")
    return layers


def _their_layers() -> dict[str, dict[str, str]]:
    """For each backbone, their name for each of our layers."""
    names = {"conv64f": {}, "resnet12": {}, "resnet18": _unit("stages.0.0", "conv1", "bn1")}
    for n in range(1, 5):
        names["conv64f"] |= _unit(f"stages.{n - 1}.0", f"layer{n}.0", f"layer{n}.1")
        names["resnet12"] |= _block(f"stages.{n - 1}", f"layer{n}.0", 3, projected=True)
        names["resnet18"] |= _block(f"stages.{n}.0", f"layer{n}.0", 2, projected=n > 1)
        names["resnet18"] |= _block(f"stages.{n}.1", f"layer{n}.1", 2, projected=False)
    return names


def libfewshot_resize(size: int) -> int:
    """The side from which LibFewShot crops a test image: 96 for 84, 256 for 224, and 92 for 80."""
    return math.ceil(size * 8 / 7)


def convert(path: PathLike) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """The backbone's name, options for `backbones.create`, and its state dict, from `emb_func_*.pth` or `model_*.pth`.

    Weights do not show a leaky ReLU, a missing pool or a changed stride, so the options are the defaults.
    """
    weights = _backbone_weights(read_saved(path), path)
    layers = {key.rpartition(".")[0] for key in weights}
    name, theirs = min(_their_layers().items(), key=lambda item: len(layers ^ set(item[1].values())))
    with torch.random.fork_rng(devices=[]):
        state = create(name).state_dict()

    wanted = {}  # their key -> ours. What has no counterpart, DropBlock's count of steps, starts afresh.
    for key in state:
        layer, _, field = key.rpartition(".")
        if layer in theirs:
            wanted[f"{theirs[layer]}.{field}"] = key
    faults = [f"{key} is not expected" for key in weights if key not in wanted]
    for key, ours in wanted.items():
        if key not in weights:
            faults.append(f"{key} is missing")
        elif weights[key].shape != state[ours].shape:
            faults.append(f"{key} is {list(weights[key].shape)}, not {list(state[ours].shape)}")
        elif not state[ours].copy_(weights[key]).isfinite().all():
            faults.append(f"{key} holds NaN or infinity")
    if faults:
        raise InputError(
            f"{path} is not a sound Conv64F, ResNet12 or ResNet18 of LibFewShot. "
            f"Against the nearest, {name}:{listing(faults)}"
        )
    _check_statistics(weights, path)
    return name, {}, dict(state)


def _backbone_weights(saved: object, path: PathLike) -> dict[str, Tensor]:
    if isinstance(saved, Mapping) and isinstance(saved.get("model"), Mapping):  # *_last.pth, with the optimiser
        saved = saved["model"]
    items = saved.items() if isinstance(saved, Mapping) else []
    if isinstance(saved, Skipped) or any(isinstance(value, Skipped) for _, value in items):
        raise not_plain(path)
    # Parallel wrappers put "module." before the whole model or before the backbone.
    weights = {re.sub(r"\bmodule\.", "", str(key)): value.detach() for key, value in items if isinstance(value, Tensor)}
    if not weights:
        raise InputError(f"{path} holds no state dict. Pass LibFewShot's emb_func_best.pth or model_best.pth.")
    return {key.removeprefix(PREFIX): value for key, value in weights.items() if key.startswith(PREFIX)} or weights


def _check_statistics(weights: Mapping[str, Tensor], path: PathLike) -> None:
    """LibFewShot's MAML normalises by each batch and leaves the running statistics as they began."""
    variances = [value for key, value in weights.items() if key.endswith(".running_var")]
    if all((variance == 1).all() for variance in variances):
        raise InputError(
            f"The BN statistics in {path} were never updated, as happens with MAML, so its features would be wrong "
            "here. Import a backbone that was trained with running statistics."
        )
