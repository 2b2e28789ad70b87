"""What is built and active here, with every kernel checked against its reference on this hardware."""

from __future__ import annotations

import importlib.util
import platform
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

import fsl_fast
from fsl_fast.common.extension import engine_builds
from fsl_fast.ops import dispatch, native
from fsl_fast.ops.gpu import library, obstacles
from fsl_fast.ops.trials import TRIALS, Call, EpisodeSizes, Input, compare, dtype_name
from fsl_fast.runtime.engine import choose_engine

ROWS = 40
EPISODES = EpisodeSizes(episodes=3, items=11, queries=19, ways=3)


def _calls(dtype: torch.dtype) -> dict[str, Call]:
    """By their names in the report. The sizes are odd, so that a kernel meets its ragged edges."""

    def fixed(*shape: int) -> Input:
        return Input(shape, dtype)

    def learnt(*shape: int) -> Input:
        return Input(shape, dtype, wants_gradient=True)

    def norm(channels: int) -> list[Input]:
        """gamma, beta and the running statistics, which autocast leaves in float32."""
        return [Input((channels,), wants_gradient=True)] * 2 + [Input((channels,))] * 2

    def call(op: str, *inputs: Input | None, **options: Any) -> Call:
        return Call(op, inputs, None if TRIALS[op].roles else EPISODES, tuple(options.items()))

    bank, hidden, maps = fixed(ROWS, 77), fixed(ROWS, 5), learnt(2, 19, 12, 11)
    calls = [
        call("prototype_logits", learnt(ROWS, 77), metric="euclidean"),
        call("transduce", bank, fixed(ROWS, 1100), hidden, hidden, fixed(5), fixed(), passes=11),
        call("dn4_logits", learnt(ROWS, 9, 37), k=3),
        call("conv3x3", maps, learnt(21, 19, 3, 3), learnt(21), None),
        call("grouped_conv", learnt(2, 2 * 19, 6, 5), learnt(2 * 21, 19, 3, 3), groups=2),
        call("bn_pool_relu", maps, *norm(19), maps, slope=0.1, pool="ceil"),
        call("logistic_logits", bank),
        call("ridge_logits", bank),
        call("sgd_logits", bank, epochs=5, has_momentum=True, has_start=False, has_order=False),
        call("linear_bn_relu", learnt(101, 37), learnt(21, 37), None, *norm(21), training=True),
    ]
    wide = call("linear_bn_relu", learnt(101, 141), learnt(133, 141), None, *norm(133), training=True)
    return {one.op: one for one in calls} | {"linear_bn_relu, wide": wide}


@dataclass(frozen=True)
class Check:
    name: str  # the op's, and after a comma which of its calls
    device: str
    dtype: torch.dtype
    error: float | None = None  # relative to the reference in float64; None where no kernel ran
    tolerance: float = 0.0
    failure: str = ""  # what the kernel raised
    obstacle: str = ""  # why the kernel cannot run here

    @property
    def op(self) -> str:
        return self.name.partition(",")[0]

    @property
    def ok(self) -> bool:
        return not self.failure and (self.error is None or self.error <= self.tolerance)

    def __str__(self) -> str:
        if self.failure:
            return f"{dtype_name(self.dtype)} FAILED: {self.failure}"
        if self.obstacle:
            return f"uses the PyTorch reference: {self.obstacle}"
        if self.error is None:
            return "no kernel, uses the PyTorch reference"
        return f"{dtype_name(self.dtype)} {'ok' if self.ok else 'WRONG'}, error {self.error:.0e}"


@dataclass(frozen=True)
class Report:
    facts: dict[str, str]
    checks: list[Check]

    @property
    def ok(self) -> bool:
        """No kernel is wrong. One that is absent is slow, not wrong."""
        return all(check.ok for check in self.checks)

    def __str__(self) -> str:
        lines = [*(f"{name:18}{fact}" for name, fact in self.facts.items()), ""]
        for (name, device), checks in groupby(self.checks, lambda check: (check.name, check.device)):
            lines.append(f"{name:22}{device:6}{'; '.join(dict.fromkeys(map(str, checks)))}")
        if not self.ok:
            lines += ["", "A kernel gives wrong results here. Set FSL_FAST_BACKEND=reference to do without them."]
        return "\n".join(lines)


def doctor() -> Report:
    """Check each kernel against its reference on this machine. Print the report, and return it."""
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    names, dtypes = _calls(torch.float32), dispatch.KERNEL_DTYPES
    report = Report(_facts(), [_check(name, device, dtype) for device in devices for name in names for dtype in dtypes])
    print(report)
    return report


def _facts() -> dict[str, str]:
    if native.extension:
        kernels = f"{native.instruction_set} (built: {', '.join(native.extension.built)}), {native.threads()} thread(s)"
    else:
        kernels = "not built: install again with GCC or Clang, and without FSL_FAST_NO_NATIVE"
    triton = importlib.util.find_spec("triton") and importlib.import_module("triton").__version__
    return {
        "fsl_fast": fsl_fast.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "back end": dispatch.current_backend(),
        "CPU kernels": kernels,
        "engine": _engine(),
        "CUDA kernels": "built" if library.find() else obstacles.NO_LIBRARY,
        "Triton kernels": f"Triton {triton}" if triton else obstacles.NO_TRITON,
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }


def _engine() -> str:
    """Choosing one checks it."""
    engine = choose_engine("auto")
    return f"{engine.build} (runs here: {', '.join(engine_builds())})" if engine else "none; networks run in PyTorch"


def _check(name: str, device: str, dtype: torch.dtype = torch.float32) -> Check:
    call = _calls(dtype)[name]
    place = torch.device(device, torch.cuda.current_device()) if device == "cuda" else torch.device(device)
    if not dispatch.has_kernel(call.op, device):
        return Check(name, device, dtype)
    if obstacle := dispatch.obstacle_to(call.op, device, place.index or 0):
        return Check(name, device, dtype, obstacle=obstacle)
    try:
        error, tolerance, failure = compare(call, place)
    except RuntimeError as stopped:  # as when an earlier kernel has ended the CUDA context; the report is still wanted
        failure = stopped
    if failure:
        return Check(name, device, dtype, failure=f"{type(failure).__name__}: {failure}")
    return Check(name, device, dtype, error, tolerance)
