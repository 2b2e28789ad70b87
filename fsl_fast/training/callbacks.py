"""What `train` tells its callbacks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsl_fast.methods import Method


@dataclass(frozen=True)
class TrainingEvent:
    """A point of the curves. Under torchrun, every process's callbacks get it.

    Attributes:
        step: The steps taken so far, of `total_steps`.
        values: `loss` and `lr`, every 20 steps and at each epoch's end; or `val_accuracy` and `val_ci95`.
        method: The module that is being trained, with its `backbone`.
        folder: The run's folder.
        stop: Call it to end the run here. The run is saved, and can be resumed.

    Example:
        def stop_at_half(event):
            if event.values.get("val_accuracy", 0) > 50:
                event.stop()

        fsl_fast.train("miniimagenet", "runs/rfs", callbacks=[stop_at_half])
    """

    step: int
    total_steps: int
    values: dict[str, float]
    method: Method[Any]
    folder: Path
    stop: Callable[[], None]
