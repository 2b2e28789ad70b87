"""Prediction without torch."""

from fsl_fast.runtime.classifier import Classifier

__all__ = ["Classifier"]
