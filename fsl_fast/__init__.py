"""Cross-domain few-shot image classification on native kernels.

The public names load on first use, so that `fsl-fast --help` and `fsl_fast.images` import no torch.
"""

import os
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime would otherwise report each session to its makers

_MODULES = ("adapt", "backbones", "data", "distributed", "heads", "images", "methods", "ops", "runtime")
_HOMES = {
    "Episodes": "ops",
    "FewShotClassifier": "jobs.classifier",
    "InputError": "errors",
    "analyze": "jobs.analysis",
    "demo": "jobs.demo",
    "doctor": "jobs.doctor",
    "download": "data.downloads",
    "evaluate": "jobs.evaluation",
    "export": "jobs.onnx_export",
    "fit": "jobs.classifier",
    "import_weights": "jobs.importing",
    "predict": "jobs.prediction",
    "study": "jobs.study",
    "train": "jobs.training",
}
__all__ = [*_MODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
