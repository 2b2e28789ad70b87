"""The emulation is only proof if it fails on a faulty kernel."""

import shutil

import pytest
import torch

from fsl_fast import ops
from fsl_fast.ops.gpu import library
from python_tests.gpu import cuda_emulator
from python_tests.gpu.cuda_emulator import KernelFault
from python_tests.ops import plain
from python_tests.ops.calls import CALLS
from python_tests.ops.cases import ROWS, make_episodes, relative_error

BARRIER = "__syncthreads();  // the means are complete"


@pytest.fixture
def episodes():
    """The last row of the bank is in use."""
    episodes = make_episodes([2, 1, 2], 9)
    episodes.query[:, 0] = ROWS - 1
    return episodes


@pytest.mark.parametrize("sanitizer", ["thread"])
@pytest.mark.parametrize("name", ["prototype_logits-cosine", "transduce", "logistic_logits", "sgd_logits-cosine"])
def test_sound_kernels_do_not_race(emulated, name, episodes):
    scores = CALLS[name].run(CALLS[name].bank().requires_grad_(name == "prototype_logits-cosine"), episodes)
    if scores.requires_grad:
        scores.sum().backward()
    assert emulated.launches and emulated.close() == ""


@pytest.mark.full
@pytest.mark.parametrize("planted_under", ["address", "thread"])
def test_a_missing_barrier(emulated, planted_under, episodes, tmp_path, monkeypatch):
    source = shutil.copytree(cuda_emulator.CSRC, tmp_path / "csrc") / "cuda" / "prototype_logits.cuh"
    assert source.read_text().count(BARRIER) == 1
    source.write_text(source.read_text().replace(BARRIER, ""))
    faulty = cuda_emulator.Emulator(cuda_emulator.build(tmp_path, planted_under, tmp_path / "csrc"))
    faulty.install(monkeypatch)
    bank = torch.randn(ROWS, 37)
    if planted_under == "thread":
        with pytest.raises(KernelFault, match=r"(?s)ThreadSanitizer: data race.*prototype\.cuh:\d+"):
            ops.prototype_logits(bank, episodes)
    else:
        assert not relative_error(ops.prototype_logits(bank, episodes), plain.prototype_logits(bank, episodes)) < 0.01
    faulty.close()


def test_a_wrong_stride_in_a_cuda_launch(emulated, episodes, monkeypatch):
    def one_too_long(arguments, encode=library.encode):
        words = encode(arguments)
        words[5] += 1  # the bank's address, format, axes, rows, width, and then its stride
        return words

    monkeypatch.setattr(library, "encode", one_too_long)
    with pytest.raises(KernelFault, match=r"(?s)heap-buffer-overflow.*bank\.cuh:\d+"):
        ops.prototype_logits(torch.randn(ROWS, 37), episodes)


def test_a_wrong_stride_in_a_triton_launch(emulated, episodes, monkeypatch):
    from fsl_fast.kernels.dn4_logits import _pack

    def one_too_long(*arguments, run=_pack.run, **options):
        return run(*arguments[:6], arguments[6] + 1, *arguments[7:], **options)

    monkeypatch.setattr(_pack, "run", one_too_long)
    with pytest.raises(Exception, match="out of bounds"):
        ops.dn4_logits(torch.randn(ROWS, 5, 9), episodes)
