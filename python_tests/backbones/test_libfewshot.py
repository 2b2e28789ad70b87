"""The oracle is LibFewShot's three networks, restated as functions of a state dict with that library's key names."""

import os
from contextlib import suppress
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fsl_fast import backbones
from fsl_fast.backbones.libfewshot import convert
from fsl_fast.common.errors import InputError


class Weights(dict):
    """Draws each layer when it is first used."""

    def layer(self, x, conv, bn, width, size=3, stride=1, bias=False):
        if f"{conv}.weight" not in self:
            self[f"{conv}.weight"] = torch.randn(width, x.shape[1], size, size) / (size * x.shape[1] ** 0.5)
            if bias:
                self[f"{conv}.bias"] = torch.randn(width)
            self.update({f"{bn}.{field}": torch.rand(width) + 0.5 for field in ("weight", "running_var")})
            self.update({f"{bn}.{field}": torch.randn(width) / 4 for field in ("bias", "running_mean")})
            self[f"{bn}.num_batches_tracked"] = torch.tensor(9)
        x = F.conv2d(x, self[f"{conv}.weight"], self.get(f"{conv}.bias"), stride, size // 2)
        return F.batch_norm(x, *(self[f"{bn}.{field}"] for field in ("running_mean", "running_var", "weight", "bias")))


def conv64f(weights, x):
    for n in range(1, 5):
        x = F.max_pool2d(weights.layer(x, f"layer{n}.0", f"layer{n}.1", 64, bias=True).relu(), 2)
    return x.flatten(1)


def resnet12(weights, x):
    for n, width in enumerate([64, 160, 320, 640], start=1):
        at, y = f"layer{n}.0", x
        for k in (1, 2):
            y = F.leaky_relu(weights.layer(y, f"{at}.conv{k}", f"{at}.bn{k}", width), 0.1)
        y = weights.layer(y, f"{at}.conv3", f"{at}.bn3", width)
        x = F.max_pool2d(
            F.leaky_relu(y + weights.layer(x, f"{at}.downsample.0", f"{at}.downsample.1", width, 1), 0.1), 2
        )
    return F.avg_pool2d(x, 5, stride=1).flatten(1)


def resnet18(weights, x):
    x = weights.layer(x, "conv1", "bn1", 64).relu()
    for n, (before, width) in enumerate(pairwise([64, 64, 128, 256, 512]), start=1):
        for at, stride in (f"layer{n}.0", width // before), (f"layer{n}.1", 1):
            y = weights.layer(x, f"{at}.conv1", f"{at}.bn1", width, stride=stride).relu()
            if stride == 2:
                x = weights.layer(x, f"{at}.downsample.0", f"{at}.downsample.1", width, 1, stride)
            x = (weights.layer(y, f"{at}.conv2", f"{at}.bn2", width) + x).relu()
    return x.mean((2, 3))


@cache
def trained(network):
    torch.manual_seed(0)
    weights, image = Weights(), torch.randn(1, 3, 84, 84)
    features = network(weights, image)
    return dict(weights), image, features


def saved(folder, content):
    torch.save(content, folder / "weights.pth")
    return folder / "weights.pth"


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


@pytest.mark.parametrize("network", [conv64f, resnet12, resnet18])
def test_converted_backbone_gives_their_features(network, tmp_path):
    weights, image, expected = trained(network)
    name, options, state = convert(saved(tmp_path, weights))
    backbone = backbones.create(name, **options).eval()
    backbone.load_state_dict(state)
    assert name == network.__name__
    torch.testing.assert_close(backbone(image), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: prefixed("module.", weights),
        lambda weights: prefixed("emb_func.", weights) | {"classifier.weight": torch.ones(64, 1600)},
        lambda weights: prefixed("module.emb_func.", weights),
        lambda weights: prefixed("emb_func.module.", weights),
        lambda weights: {"epoch": 3, "model": prefixed("emb_func.", weights), "optimizer": {"state": {}}},
        lambda weights: {key: value.double() for key, value in weights.items()},
    ],
)
def test_each_kind_of_file_gives_the_same_weights(wrap, tmp_path):
    weights = trained(conv64f)[0]
    expected = convert(saved(tmp_path, weights))[2]
    torch.testing.assert_close(convert(saved(tmp_path, wrap(weights)))[2], expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer1.0.weight": torch.ones(32, 3, 3, 3)}, r"layer1.0.weight is \[32, 3, 3, 3\], not \[64, 3, 3, 3\]"),
        ({"logits.weight": torch.ones(2)}, "logits.weight is not expected"),
        ({"layer2.1.running_mean": None}, "layer2.1.running_mean is missing"),
        ({"layer3.0.bias": torch.full([64], torch.nan)}, "layer3.0.bias holds NaN"),
        ({f"layer{n}.1.running_var": torch.ones(64) for n in range(1, 5)}, "never updated"),
    ],
)
def test_other_networks_are_refused(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        convert(saved(tmp_path, trained(conv64f)[0] | change))


def test_a_file_cannot_run_code(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="could run code"):
        convert(saved(tmp_path, trained(conv64f)[0] | {"extra": Touches()}))
    assert not (tmp_path / "ran").exists()


def last_checkpoint(weights, **more):
    """As LibFewShot saves one: the state of its warm-up scheduler holds the real one, and that its optimiser."""
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([parameter])
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    parameter.sum().backward()
    optimizer.step()
    return {
        "epoch": 99,
        "model": prefixed("emb_func.", weights),
        "optimizer": optimizer.state_dict(),
        "lr_scheduler": {"warmup": 0, "after_scheduler": scheduler},
        "best_val_acc": np.float64(61.5),
        **more,
    }


def test_a_last_checkpoint_gives_its_weights(tmp_path):
    weights = trained(conv64f)[0]
    expected = convert(saved(tmp_path, weights))[2]
    path, allowed = saved(tmp_path, last_checkpoint(weights)), torch.serialization.get_safe_globals()
    torch.testing.assert_close(convert(path)[2], expected, rtol=0, atol=0)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("way", ["mkdir", "makedirs", "exec"])
def test_a_last_checkpoint_cannot_run_code(way, tmp_path):
    folder = tmp_path / "made"
    hostile = (
        Calls(exec, f"import os; os.mkdir({str(folder)!r})") if way == "exec" else Calls(getattr(os, way), str(folder))
    )
    path = saved(tmp_path, last_checkpoint(trained(conv64f)[0], lr_scheduler={"after_scheduler": hostile}))
    with suppress(InputError):  # torch refuses outright a file that names the module os
        convert(path)
    assert not folder.exists()
    torch.load(path, weights_only=False)  # the file is as hostile as it claims
    assert folder.is_dir()


def test_broken_files_are_named(tmp_path):
    path = saved(tmp_path, trained(conv64f)[0])
    for content in path.read_bytes()[:5000], b"", b"hello":
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"weights\.pth"):
            convert(path)
    with pytest.raises(InputError, match="no state dict"):
        convert(saved(tmp_path, [torch.ones(2)]))
    with pytest.raises(InputError, match="No such file"):
        convert(tmp_path / "absent.pth")
