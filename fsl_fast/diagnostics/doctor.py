"""What is built and active here, with every kernel checked against its reference on this hardware."""

from __future__ import annotations

import importlib.util
import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import fsl_fast
from fsl_fast import ops
from fsl_fast.ops import dispatch, native
from fsl_fast.ops.gpu import library, obstacles

TOLERANCE = 1e-4  # relative to the reference in float64; a sound float32 kernel is near 1e-7
ROWS = 40


@dataclass(frozen=True)
class Trial:
    """An op on random inputs of these shapes. The sizes are odd, so that a kernel meets its ragged edges."""

    shapes: list[tuple[int, ...]]
    run: Callable[..., Tensor]  # (episodes, *inputs)
    has_gradient: bool = False


TRIALS = {
    "prototype_logits": Trial([(ROWS, 77)], lambda episodes, x: ops.prototype_logits(x, episodes), True),
    "transduce": Trial(
        [(ROWS, 77), (ROWS, 1100), (ROWS, 5), (5,), ()],
        lambda episodes, a, b, h, weight, bias: ops.transduce([a, b], [h, h], weight / 4, bias / 4, episodes),
    ),
    "dn4_logits": Trial([(ROWS, 9, 37)], lambda episodes, x: ops.dn4_logits(x, episodes), True),
    "linear_bn_relu": Trial(
        [(101, 37), (21, 37), (21,), (21,)],
        lambda _, x, weight, gamma, beta: ops.linear_bn_relu(x, weight, None, gamma, beta, None, None, True),
        True,
    ),
    "conv3x3": Trial([(2, 19, 12, 11), (21, 19, 3, 3), (21,)], lambda _, *tensors: ops.conv3x3(*tensors), True),
    "bn_pool_relu": Trial(
        [(2, 19, 12, 11), (19,), (19,)], lambda _, z, gamma, beta: ops.bn_pool_relu(z, gamma, beta, pool="ceil"), True
    ),
    "logistic_logits": Trial([(ROWS, 77)], lambda episodes, x: ops.logistic_logits(x, episodes)),
    "ridge_logits": Trial([(ROWS, 77)], lambda episodes, x: ops.ridge_logits(x, episodes)),
    "sgd_logits": Trial([(ROWS, 77)], lambda episodes, x: ops.sgd_logits(x, episodes, epochs=5)),
}


@dataclass(frozen=True)
class Check:
    op: str
    device: str
    error: float | None = None  # None where no kernel ran
    failure: str = ""  # what the kernel raised
    obstacle: str = ""  # why the kernel cannot run here

    @property
    def ok(self) -> bool:
        return not self.failure and (self.error is None or self.error <= TOLERANCE)

    def __str__(self) -> str:
        if self.failure:
            verdict = f"FAILED: {self.failure}"
        elif self.obstacle:
            verdict = f"uses the PyTorch reference: {self.obstacle}"
        elif self.error is None:
            verdict = "no kernel, uses the PyTorch reference"
        else:
            verdict = f"{'ok' if self.ok else 'WRONG'}, error {self.error:.0e}"
        return f"{self.op:18}{self.device:6}{verdict}"


@dataclass(frozen=True)
class Report:
    facts: dict[str, str]
    checks: list[Check]

    @property
    def ok(self) -> bool:
        """No kernel is wrong. One that is absent is slow, not wrong."""
        return all(check.ok for check in self.checks)

    def __str__(self) -> str:
        lines = [*(f"{name:18}{fact}" for name, fact in self.facts.items()), "", *map(str, self.checks)]
        if not self.ok:
            lines += ["", "A kernel gives wrong results here. Set FSL_FAST_BACKEND=reference to do without them."]
        return "\n".join(lines)


def doctor() -> Report:
    """Print the report, and return it."""
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    report = Report(_facts(), [_check(op, device) for device in devices for op in TRIALS])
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
        "CUDA kernels": "built" if library.find() else obstacles.NO_LIBRARY,
        "Triton kernels": f"Triton {triton}" if triton else obstacles.NO_TRITON,
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    }


def _check(op: str, device: str) -> Check:
    if not dispatch.has_kernel(op, device):
        return Check(op, device)
    if obstacle := dispatch.obstacle_to(op, device, torch.cuda.current_device() if device == "cuda" else 0):
        return Check(op, device, obstacle=obstacle)
    wanted = _results(TRIALS[op], "reference", "cpu", torch.float64)
    try:
        found = _results(TRIALS[op], "native", device, torch.float32)
    except Exception as error:  # the other kernels are still worth a report
        return Check(op, device, failure=f"{type(error).__name__}: {error}")
    errors = torch.stack([(a.to(b) - b).norm() / b.norm() for a, b in zip(found, wanted, strict=True)])
    return Check(op, device, errors.max().item())


def _results(trial: Trial, backend: str, device: str, dtype: torch.dtype) -> list[Tensor]:
    """The output, and then the gradients, for inputs that are the same on every call."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.rand(3, ROWS, generator=generator).argsort()
    episodes = ops.Episodes(rows[:, :11], (torch.arange(11) % 3).repeat(3, 1), rows[:, 11:30], ways=3)
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in trial.shapes]
    with ops.backend(backend), torch.enable_grad():
        output = trial.run(episodes, *[tensor.requires_grad_(trial.has_gradient) for tensor in inputs])
        if not trial.has_gradient:
            return [output]
        upstream = torch.randn(output.shape, generator=generator).to(output)
        return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]
