import subprocess
import sys

SYSTEMS = """
import torch
from fsl_fast.ops.solving import inverted, solved
torch.set_num_threads(2)
for size in 128, 129, 170, 300:
    matrices, right = torch.randn(3, size, size).double() + size * torch.eye(size), torch.randn(3, size, 4).double()
    torch.testing.assert_close(matrices @ solved(matrices, right), right)
    torch.testing.assert_close(matrices @ inverted(matrices) @ right, right)
"""


def test_large_systems_in_a_batch_once_the_threads_have_been_set():
    subprocess.run([sys.executable, "-c", SYSTEMS], check=True, timeout=120)
