"""Models on disk: checkpoints, and the pretrained ones of timm."""

from __future__ import annotations

import stat
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fsl_fast import adapt, backbones, heads
from fsl_fast.common.errors import InputError
from fsl_fast.common.files import PathLike
from fsl_fast.common.options import Count, checked
from fsl_fast.common.parts import Part
from fsl_fast.images import Preprocessing
from fsl_fast.model import Model, fill
from fsl_fast.store import tensor_file

KIND = "checkpoint"
BEST, LAST = "best.safetensors", "last.safetensors"
WHAT_A_MODEL_IS = "A model is a run folder, a checkpoint file, or timm/NAME."

P = TypeVar("P", bound=Part)


def save_model(path: Path, model: Model, more: Mapping[str, Tensor] | None = None) -> None:
    """`more` holds what only training reads: the projector, the source's classifier, the optimiser's state."""
    description = {role: part.describe() for role, part in model.parts().items()}
    tensors = {**(more or {}), **nn.ModuleDict(model.parts()).state_dict()}
    extras = {"preprocessing": asdict(model.preprocessing), "training": model.training}
    tensor_file.write(path, KIND, {**description, **extras}, tensors)


def read_checkpoint(source: PathLike) -> tuple[Model, dict[str, Tensor]]:
    """The model in a file or a run folder (its best checkpoint, or else its last), and all of the file's tensors."""
    path = _locate(Path(source).expanduser())
    description, tensors = tensor_file.read(path, KIND)

    def restore(role: str, create: Callable[..., P], **extras: Any) -> P:
        part = create(description[role]["name"], **description[role]["options"], **extras)
        fill(part, tensor_file.section(tensors, role), f"{path} is damaged")
        return part.eval()

    try:
        backbone = restore("backbone", backbones.create, pretrained=False)
        backbone.pretrained = True
        adapter = restore("adapter", adapt.create) if "adapter" in description else None
        preprocessing = Preprocessing(**description["preprocessing"])
        return Model(backbone, preprocessing, restore("head", heads.create), adapter, description["training"]), tensors
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}): use another checkpoint.") from error


def model_files(source: PathLike) -> list[Path]:
    """The files that may hold the model that `source` names, in order of preference."""
    path = Path(source).expanduser()
    return [path, path / BEST, path / LAST]


def _locate(path: Path) -> Path:
    for candidate in model_files(path):
        try:
            if stat.S_ISREG(candidate.stat().st_mode):
                return candidate
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise InputError(f"Cannot read {candidate}: {error.strerror}. {WHAT_A_MODEL_IS}") from error
    if str(path) in backbones.BACKBONES:
        raise InputError(
            f"'{path}' names one of the papers' networks, which have no weights until `fsl-fast train` makes a run. "
            "Pretrained models are written timm/NAME, as in timm/resnet18.a1_in1k."
        )
    problem = "holds no checkpoint" if path.is_dir() else "does not exist"
    raise InputError(f"{path} {problem}. {WHAT_A_MODEL_IS}")


def load_model(source: PathLike, image_size: int | None = None, device: torch.device | str = "cpu") -> Model:
    image_size = checked("image_size", image_size, Count | None)
    if str(source).startswith(backbones.TIMM):
        backbone: Any = backbones.create(str(source), size=image_size).eval()
        # Nothing trained the lengths of its vectors to mean anything, as ProtoNet's loss would have.
        model = Model(backbone, backbone.preprocessing, heads.create("prototype", metric="cosine"))
    else:
        model = read_checkpoint(source)[0]
    own = model.preprocessing
    if image_size is not None:
        resized = replace(own, size=image_size, resize=round(image_size * own.resize / own.size))
        model = replace(model, preprocessing=resized)
    for part in model.parts().values():
        part.to(device)
    return model
