"""The inputs and weights on which the official code was run. README.md says where the vectors are from."""

import zlib
from pathlib import Path

import numpy as np
import torch

from fsl_fast import Episodes, backbones
from fsl_fast.methods import METHODS, EpisodeBatch

VECTORS = Path(__file__).with_name("vectors")
SOURCE_CLASSES = 64


def official(name):
    with np.load(VECTORS / f"{name}.npz") as arrays:
        return dict(arrays)


def noise(key, shape):
    return np.random.RandomState(zlib.crc32(key.encode())).standard_normal(tuple(shape))


def seed_weights(module):
    """Each tensor follows from its state-dict key, so no weights need storing."""
    state = {}
    for key, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            continue
        drawn = noise(key, tensor.shape)
        if key.endswith("running_var"):
            value = 1 + 0.1 * np.abs(drawn)
        elif key.endswith((".scale", ".original0")) or (tensor.ndim == 1 and key.endswith("weight")):
            value = 1 + 0.1 * drawn
        else:
            value = drawn / np.sqrt(tensor[0].numel()) if tensor.ndim >= 2 else 0.1 * drawn
        state[key] = torch.from_numpy(value.astype(np.float32))
    module.load_state_dict(state, strict=False)
    return module


def seeded_backbone(name):
    return seed_weights(backbones.create(name, dropout=0)).double().eval()


def seeded_method(name, backbone, size, way, **settings):
    kind = METHODS[name]
    network = backbones.create(backbone, dropout=0, **kind.backbone_options(backbone))
    recipe = kind.recipe_type(**{**kind.recipe_changes(backbone), "image_size": size, "way": way, **settings})
    method = seed_weights(kind(network, recipe, SOURCE_CLASSES)).double().eval()
    method.sync_backbone()
    return method


def images(size):
    at = torch.arange(size) * 84 // size
    return (torch.from_numpy(official("inputs")["pixels"]).double() / 64 - 1.5)[:, :, at][:, :, :, at]


def batch(size, count, way, shot, query):
    """`count` episodes over the first images, a class after a class."""
    rows = torch.arange(count * way * (shot + query)).view(count, way, -1)

    def labels(each):
        return torch.arange(way).repeat_interleave(each).repeat(count, 1)

    episodes = Episodes(rows[..., :shot].flatten(1), labels(shot), rows[..., shot:].flatten(1), way)
    source_classes = rows.flatten() // (shot + query) * 7 + 3
    return EpisodeBatch(images(size)[: rows.numel()], source_classes, episodes, labels(query))
