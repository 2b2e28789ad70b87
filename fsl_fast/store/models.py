"""What a MODEL argument can be, and the `Model` that it becomes. docs/models.md lists the forms."""

from __future__ import annotations

import copy
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fsl_fast import backbones, heads
from fsl_fast.backbones import Backbone
from fsl_fast.backbones.base import IMAGENET
from fsl_fast.backbones.module import is_as_built, wrap
from fsl_fast.backbones.repository import exists, find_repository
from fsl_fast.common.devices import choose_device
from fsl_fast.common.errors import InputError
from fsl_fast.common.job_options import DeviceLike, ModelLike
from fsl_fast.common.module_state import settings_digest
from fsl_fast.common.options import Count, checked
from fsl_fast.data import normalise
from fsl_fast.model import Model
from fsl_fast.store import tensor_file
from fsl_fast.store.checkpoints import BEST, KIND, LAST, WHAT_A_MODEL_IS, read_checkpoint

PAPERS_SIZES = {"conv64f": 84, "resnet10": 224, "resnet12": 84, "resnet12-mct": 84, "resnet18": 84}


class LoadedModel(nn.Module):
    """What `load` returns. `forward` takes normalised images [B,3,H,W] and gives their vectors [B,D]."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.backbone, self.preprocessing = model.backbone, model.preprocessing
        self.backbone.as_built = settings_digest(self.backbone)
        self._model = model  # with a run's head and adapter, for when this is passed on as a model

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def transform(self, image: Image.Image) -> Tensor:
        """The image resized and normalised, [3,H,W], on the CPU."""
        pixels = self.preprocessing.pixels(image.convert("RGB"))
        return normalise(torch.from_numpy(pixels).permute(2, 0, 1), self.preprocessing)


def load(model: ModelLike, *, image_size: int | None = None, device: DeviceLike | None = None) -> LoadedModel:
    """A run, a checkpoint or a pretrained model as an `nn.Module` in eval mode, which is itself accepted as a model.

    Args:
        model: Anything that `evaluate` and `fit` take as a model: a run folder, a checkpoint, "timm/NAME", a Hugging
            Face id or folder, "NETWORK:weights=FILE", or an `nn.Module`, which is copied.
        image_size: The side of its input in pixels. By default the model's own, up to 224 for a published one.
        device: Where its weights go. By default a GPU, if there is one.

    Returns:
        A module that maps normalised images [B,3,H,W] to feature vectors [B,D]. Its `transform` makes such an image
        of a PIL image, as its `preprocessing` says.

    Example:
        >>> network = fsl_fast.load("timm/resnet18.a1_in1k", device="cpu")
        >>> network(network.transform(Image.open("a.jpg"))[None]).shape
        torch.Size([1, 512])
    """
    return LoadedModel(load_model(model, image_size, choose_device(device))).eval()


def load_model(source: ModelLike, image_size: int | None = None, device: torch.device | str = "cpu") -> Model:
    image_size = checked("image_size", image_size, Count | None)
    if isinstance(source, LoadedModel | Backbone) and _has_own_pass(source):
        raise InputError("Its layers run without its own hooks or `forward`: pass nn.Sequential(network) instead.")
    if isinstance(source, LoadedModel):
        model = replace(source._model, backbone=source.backbone, preprocessing=source.preprocessing)
        model = copy.deepcopy(model)
        model.backbone.eval().float().requires_grad_()
        if not is_as_built(source.backbone):
            model = replace(model, backbone=wrap(source.backbone, preprocessing=source.preprocessing))
    elif isinstance(source, nn.Module):
        model = with_default_head(wrap(source, image_size))
    elif not isinstance(source, str | os.PathLike):
        raise InputError(f"{WHAT_A_MODEL_IS} In Python it may be an nn.Module too, but not {type(source).__name__}.")
    elif exists(source):
        model = _from_path(Path(source).expanduser(), image_size)
    else:
        model = _from_name(str(source), image_size)
    for part in model.parts().values():
        part.to(device)
    return model.at_size(image_size)


def _has_own_pass(network: LoadedModel | Backbone) -> bool:
    outermost = [network, network.backbone] if isinstance(network, LoadedModel) else [network]
    return any(one._forward_hooks or one._forward_pre_hooks or "forward" in vars(one) for one in outermost)


def _from_path(path: Path, image_size: int | None) -> Model:
    if not _is_ours(path) and find_repository(str(path)):
        return with_default_head(backbones.create(str(path.absolute()), size=image_size))
    try:
        return read_checkpoint(path)[0]
    except InputError as error:
        if _is_ours(path) or path.is_dir():
            raise
        raise InputError(f"{error}\n{backbones.NAME_THE_NETWORK}") from error


def _is_ours(path: Path) -> bool:
    if path.is_dir():
        return exists(path / BEST) or exists(path / LAST)
    try:
        return path.is_file() and any(tensor_file.has_kind(path, kind) for kind in (KIND, "classifier"))
    except OSError:  # `read_checkpoint` reports it
        return True


def _from_name(spec: str, image_size: int | None) -> Model:
    # A colon without an option after it is part of a path, such as that of a run named after the time.
    name, options = backbones.parse(spec) if "=" in spec.rpartition(":")[2] else (spec, {})
    if "weights" in options:
        backbones.check_name(spec)
    if name in backbones.BACKBONES:
        if "weights" in options or name not in PAPERS_SIZES:
            backbone = backbones.create(name, **options)
            if not backbone.pretrained:
                raise InputError(f"'{name}' has no weights until `fsl-fast train` makes a run: or add :weights=FILE.")
            return with_default_head(backbone)
        spec = name
    elif name.startswith(backbones.TIMM) or find_repository(name):
        sized: dict[str, Any] = {"size": image_size} if image_size else {}
        return with_default_head(backbones.create(name, **{**options, **sized}))
    return read_checkpoint(spec)[0]  # which says why there is none


def with_default_head(backbone: Backbone) -> Model:
    preprocessing = getattr(backbone, "preprocessing", None) or IMAGENET.at_size(PAPERS_SIZES.get(backbone.name))
    # Nothing trained the lengths of its vectors to mean anything, as ProtoNet's loss would have.
    return Model(backbone.eval(), preprocessing, heads.create("prototype", metric="cosine"))
