"""The options of `embed`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fsl_fast.common.files import PathLike
from fsl_fast.common.job_options import (
    MODELS,
    Extensible,
    ModelLike,
    OnDevice,
    Options,
    Reading,
    Replacing,
    Several,
    Sized,
    option,
)

Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class Embedding(Options):
    precision: Precision = option("bfloat16 embeds faster where the hardware has it.", "float32")


@dataclass(frozen=True)
class EmbedOptions(Embedding, Sized, Reading, Replacing, Extensible, OnDevice):
    model: ModelLike = option(MODELS, argument="MODEL", type=str)
    paths: Several[PathLike] = option("Images, folders of them, or path,label tables.", argument="PATH...")
    out: PathLike | None = option("The .npz file to write.", None, required=True)
