"""The papers' networks, the models of timm and transformers, and any nn.Module."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import nn

from fsl_fast.backbones import transformers_model
from fsl_fast.backbones.base import Backbone, Staged
from fsl_fast.backbones.conv64f import Conv64F
from fsl_fast.backbones.layers import ConvBN
from fsl_fast.backbones.native import Autocast, NativePass
from fsl_fast.backbones.repository import CONFIG, FOLDER, HUB, TIMM, Repository, exists, find_repository
from fsl_fast.backbones.resnet import resnet10, resnet18
from fsl_fast.backbones.resnet12 import resnet12, resnet12_mct
from fsl_fast.backbones.weights import read_state
from fsl_fast.common.errors import InputError, unknown
from fsl_fast.common.files import PathLike
from fsl_fast.common.job_options import Precision
from fsl_fast.common.module_state import settings_digest
from fsl_fast.common.options import checked, parse_spec
from fsl_fast.common.parts import build
from fsl_fast.common.plugins import Registry
from fsl_fast.runtime.features import LOGITS, MAP, VECTOR, Feature

__all__ = [
    "BACKBONES",
    "LOGITS",
    "MAP",
    "TIMM",
    "VECTOR",
    "Backbone",
    "Feature",
    "Staged",
    "check_name",
    "create",
    "freeze",
    "local_files",
    "parse",
    "rebuild",
    "resolve",
    "takes_size",
]

NAME_THE_NETWORK = "Give a file of weights after its network, as in timm/resnet18:weights=FILE."
TRANSFORMERS = "transformers/"  # begins the recorded name of such a model
_BUILT_IN: dict[str, Callable[..., Backbone]] = {
    "conv64f": Conv64F,
    "resnet10": resnet10,
    "resnet12": resnet12,
    "resnet12-mct": resnet12_mct,
    "resnet18": resnet18,
}
BACKBONES = Registry("backbone", _BUILT_IN)

Module = TypeVar("Module", bound=nn.Module)


def parse(spec: str) -> tuple[str, dict[str, Any]]:
    """ "hf-hub:owner/name:size=96" -> ("hf-hub:owner/name", {"size": "96"})"""
    if exists(spec):
        return spec, {}
    prefix = match[0] if (match := re.match(f"({TIMM})?({HUB}|{FOLDER})", spec)) else ""
    name, options = parse_spec(spec.removeprefix(prefix))
    return prefix + name, options


def resolve(spec: str) -> tuple[str, dict[str, Any]]:
    """As `parse`, but a hub id or a folder becomes the name and the `config` that its backbone records."""
    name, options = parse(spec)
    if name not in BACKBONES and (repository := find_repository(name)):
        name, options["config"] = _describe(repository)
    return name, options


def check_name(spec: str) -> None:
    """Refuse a spec that names no backbone, or a missing file of weights. Nothing is built or fetched."""
    name, options = parse(spec)
    if name not in BACKBONES and not name.startswith(TIMM) and not find_repository(name):
        raise _unknown(name)
    if "weights" in options and not exists(options["weights"]):
        raise InputError(f"The `weights` of {name}, {options['weights']}, do not exist.")


def local_files(spec: str) -> list[Path]:
    """The files of the user's own that a backbone is built from."""
    name, options = parse(spec)
    files = [Path(options["weights"]).expanduser()] if "weights" in options else []
    repository = None if name in BACKBONES else find_repository(name)
    if repository and isinstance(repository.location, Path):
        files = [*sorted(repository.location.glob("*config.json")), *(files or [repository.weights()])]
    return files


def takes_size(name: str) -> bool:
    """Whether the backbone comes from timm or transformers, and so has the option `size` and a `preprocessing`."""
    return name not in BACKBONES


def create(name: str, *, pretrained: bool = True, weights: PathLike | None = None, **options: Any) -> Backbone:
    """A module whose `forward` returns the feature vector.

    Args:
        name: A registered backbone, timm/NAME, a Hugging Face id (bare or after hf-hub:), or a folder (bare or after
            local-dir:) or file of weights with a config.json.
        pretrained: Whether to load weights: those of `weights`, or else the published ones.
        weights: A safetensors or PyTorch file with the network's state dict.
        options: The backbone's own, such as `dropout`, or `size` in pixels for the models of timm and transformers.

    Example:
        >>> network = backbones.create("timm/resnet18", weights="mine.pth")
    """
    if name not in BACKBONES and "config" not in options and (repository := find_repository(name)):
        name, options["config"] = _describe(repository)
        weights = weights or (repository.weights() if pretrained else None)
    backbone = _build(name, options, download=pretrained and weights is None)
    if pretrained and weights is not None:
        backbone.load_weights(read_state(weights), weights)
        backbone.pretrained = True
    backbone.as_built = settings_digest(backbone)
    return backbone


def rebuild(name: str, /, **options: Any) -> Backbone:
    """The architecture that `describe` recorded. Whatever the arguments, it reads no file and fetches nothing."""
    return _build(name, options, download=False)


def _build(name: str, options: dict[str, Any], download: bool) -> Backbone:
    if name in BACKBONES:
        return build(name, BACKBONES[name], options)
    if name.startswith(TIMM):
        from fsl_fast.backbones.timm_model import timm_model  # importing timm takes seconds

        return build(name, timm_model, options, name.removeprefix(TIMM), download)
    if name.startswith(TRANSFORMERS):
        return build(name, transformers_model.transformers_model, options)
    raise _unknown(name)


def _describe(repository: Repository) -> tuple[str, str]:
    """A name and a JSON config that do not depend on where the repository is."""
    published = repository.read_json(CONFIG)
    if "architecture" in published:
        from fsl_fast.backbones.timm_model import describe

        name, config = describe(published)
    elif "model_type" in published:
        name, config = transformers_model.describe(published, repository)
    else:
        raise InputError(f"The {CONFIG} of {repository.name} is neither timm's nor transformers'. {NAME_THE_NETWORK}")
    return name, json.dumps(config, sort_keys=True)


def _unknown(name: str) -> InputError:
    if exists(name):
        return InputError(f"{name} has no {CONFIG} that tells its architecture. {NAME_THE_NETWORK}")
    return unknown("backbone", name, [*BACKBONES, f"{TIMM}NAME", "a Hugging Face OWNER/NAME"])


@torch.inference_mode(False)  # or a write to the copy's weights would leave no trace
def freeze(module: Module, precision: str = "auto", *, size: int | None = None) -> Module:
    """A copy for inference: eval mode, channels last, and the papers' BN layers folded into their convolutions.

    Args:
        module: A backbone, or any module.
        precision: With "auto", a vision transformer or a convolutional network that the engine knows runs on it, on the
            CPU, with its vectors within 4e-3 or 1e-2 of float32. The papers' backbones stay in float32, as every layer
            does with "float32". "bfloat16" takes the engine's fastest products, or else PyTorch's autocast.
        size: The side of the images that the engine is to take; by default the backbone's own. Others go to PyTorch.

    Example:
        >>> frozen = backbones.freeze(backbones.create("timm/vit_small_patch14_dinov2.lvd142m"))
    """
    precision = checked("precision", precision, Precision)
    frozen: Any = copy.deepcopy(module).eval()
    for layer in list(frozen.modules()):
        if isinstance(layer, ConvBN):
            layer.fold()
    frozen.requires_grad_(False).to(memory_format=torch.channels_last)
    found = list(_outermost_backbones(frozen))
    for backbone in found:
        backbone.autocasts = False
        backbone.native_pass = NativePass.of(backbone, precision, size) if backbone.may_suit_engine else None
        backbone.autocasts = precision == "bfloat16"
    return cast(Module, Autocast(frozen).eval()) if precision == "bfloat16" and not found else frozen


def _outermost_backbones(module: nn.Module) -> Iterator[Backbone]:
    if isinstance(module, Backbone):
        yield module
        return
    for child in module.children():
        yield from _outermost_backbones(child)
