"""From folders to tensors: image sets, episodes, augmentation and views."""

from fsl_fast.data.augmentation import AUGMENTATIONS, TrainingImages
from fsl_fast.data.image_set import ImageSet
from fsl_fast.data.layouts import LAYOUTS
from fsl_fast.data.opening import open_images, open_source
from fsl_fast.data.pixels import load_pixels, normalise
from fsl_fast.data.sampling import LazyTasks, Tasks, check_episodes, check_protocol, sample_episodes
from fsl_fast.data.views import make_views, parse_views

__all__ = [
    "AUGMENTATIONS",
    "LAYOUTS",
    "ImageSet",
    "LazyTasks",
    "Tasks",
    "TrainingImages",
    "check_episodes",
    "check_protocol",
    "load_pixels",
    "make_views",
    "normalise",
    "open_images",
    "open_source",
    "parse_views",
    "sample_episodes",
]
