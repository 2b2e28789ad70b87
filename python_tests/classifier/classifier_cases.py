"""Small models and folders for the tests of fit, predict and export."""

import shutil

import torch

from fsl_fast import backbones, heads
from fsl_fast.images import Preprocessing
from fsl_fast.model import Model
from fsl_fast.store.checkpoints import save_model


def untrained(path, backbone="conv64f", head=None, size=24, **options):
    """A checkpoint. Random filters already tell the stripes apart."""
    torch.manual_seed(0)
    options |= {"size": size} if backbone.startswith(backbones.TIMM) else {}
    network = backbones.create(backbone, pretrained=False, **options).eval()
    preprocessing = Preprocessing(size=size, resize=size + 3, mean=(0.5, 0.45, 0.4), std=(0.2, 0.25, 0.3))
    save_model(path, Model(network, preprocessing, head or heads.create("prototype")))
    return path


def listed(folder, numbers=range(12), classes=slice(None)):
    """The paths and labels of some of the stripes."""
    paths = [label / f"{number}.png" for label in sorted(folder.iterdir())[classes] for number in numbers]
    return paths, [path.parent.name for path in paths]


def copy_some(source, target, each=4, names=None):
    """The first images of each class, or of as many classes as there are new `names`."""
    classes = sorted(source.iterdir())
    for label, name in zip(classes, names or [label.name for label in classes], strict=False):
        (target / name).mkdir(parents=True)
        for path in sorted(label.iterdir())[:each]:
            shutil.copy(path, target / name)
    return target
