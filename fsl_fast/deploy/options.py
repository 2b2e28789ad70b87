"""The options of `export`."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from fsl_fast.common.files import PathLike
from fsl_fast.common.job_options import Decoding, Extensible, ModelLike, Replacing, Sized, option


@dataclass(frozen=True)
class ExportOptions(Sized, Decoding, Replacing, Extensible):
    file: ModelLike = option("A fitted classifier; or a model, as `eval` takes it.", argument="FILE", type=str)
    out: PathLike = option("The ONNX file to write.")
    _: KW_ONLY
    episode: bool = option("Of a model: an episode graph, not an embedder.", False)
    head: str | None = option("Of a model: an episode graph with this head, not its own.", None)
    fixed_size: bool = option("A plain graph for images already at size, without control flow.", False)
    int8: bool = option("Quantise, if that keeps 98% of the labels of the images and saves time.", False)
    images: PathLike | None = option("Images to check on; by default those of the fit. For int8, others.", None)
