"""Prediction without torch."""

from fsl_fast.runtime.onnx_classifier import Classifier

__all__ = ["Classifier"]
