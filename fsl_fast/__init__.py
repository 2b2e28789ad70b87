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
    "FewShotClassifier": "classifier.estimator",
    "InputError": "common.errors",
    "analyze": "evaluation.analysis",
    "demo": "diagnostics.demo",
    "doctor": "diagnostics.doctor",
    "download": "data.downloads",
    "evaluate": "evaluation.evaluation",
    "export": "deploy.onnx_export",
    "fit": "classifier.estimator",
    "import_weights": "training.importing",
    "predict": "classifier.prediction",
    "study": "studies.study",
    "train": "training.training",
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
