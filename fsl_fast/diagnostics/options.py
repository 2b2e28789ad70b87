"""The options of `demo`."""

from __future__ import annotations

from dataclasses import dataclass

from fsl_fast.common.files import PathLike
from fsl_fast.common.job_options import OnDevice, option


@dataclass(frozen=True)
class DemoOptions(OnDevice):
    out: PathLike | None = option("Keep the images, runs and results in this folder.", None)
