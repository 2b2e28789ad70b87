"""Finding, reading and preparing images. Imports no torch."""

from fsl_fast.images.preprocessing import Preprocessing

__all__ = ["Preprocessing"]
