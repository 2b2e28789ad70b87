import pytest
import torch

import fsl_fast
from fsl_fast import ops
from fsl_fast.ops import dispatch, native

ONLY_ON_GPU = {"grouped_conv"}


def on_cpu(report, dtype=torch.float32):
    return {
        check.name: check
        for check in report.checks
        if check.device == "cpu" and check.dtype == dtype and check.op not in ONLY_ON_GPU
    }


@pytest.mark.native
def test_checks_a_kernel_for_every_op(capsys):
    with ops.backend("reference"), torch.no_grad():
        report = fsl_fast.doctor()
    assert report.ok
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        assert set(on_cpu(report, dtype)) == {*ops.__all__, "linear_bn_relu, wide"} - {
            "Episodes",
            "backend",
            *ONLY_ON_GPU,
        }
        assert all(0 < check.error < max(1e-4, torch.finfo(dtype).eps) for check in on_cpu(report, dtype).values())
    assert all(0 < check.error < (1e-4 if op == "conv3x3" else 1e-6) for op, check in on_cpu(report).items())
    assert f"CPU kernels       {native.instruction_set}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda output: output.mul_(1.001), "WRONG"),
        (lambda output: output.fill_(torch.nan), "WRONG"),
        (lambda output: output.view(7), "FAILED: RuntimeError"),
    ],
)
@pytest.mark.native
def test_names_a_faulty_kernel(spoil, verdict, monkeypatch, capsys):
    def faulty(name, *arguments, call=native.call):
        call(name, *arguments)
        if name == "dn4_logits_backward":
            spoil(arguments[-1])

    monkeypatch.setattr(native, "call", faulty)
    report = fsl_fast.doctor()
    assert not report.ok
    assert [op for op, check in on_cpu(report).items() if not check.ok] == ["dn4_logits"]
    assert verdict in capsys.readouterr().out


def test_a_missing_extension_is_slow_but_not_wrong(monkeypatch, capsys):
    monkeypatch.setattr(native, "extension", None)
    monkeypatch.setattr(dispatch, "_kernels", set())
    assert fsl_fast.doctor().ok
    printed = capsys.readouterr().out
    assert "not built" in printed
    assert "uses the PyTorch reference" in printed
