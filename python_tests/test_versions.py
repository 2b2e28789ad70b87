"""What differs between the versions of the dependencies. `make test-oldest` runs this on the lowest bounds."""

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsl_fast.methods import METHODS


@pytest.mark.parametrize("method", METHODS)
def test_every_parameter_gets_a_gradient_in_bfloat16(method, train_small, tmp_path):
    gradients = []

    def record(optimizer, *_):
        gradients.extend(parameter.grad for group in optimizer.param_groups for parameter in group["params"])

    with register_optimizer_step_pre_hook(record):
        train_small(tmp_path, method, projector="full", precision="bfloat16", steps=1, pretrain=False, val_episodes=0)
    assert gradients
    assert [place for place, gradient in enumerate(gradients) if gradient is None] == []
