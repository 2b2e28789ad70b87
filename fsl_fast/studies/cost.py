"""A rough price for a study: its passes through the backbone, at the speed that this device shows now."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsl_fast import backbones
from fsl_fast.adapt.memory import kept_for_gradient
from fsl_fast.common.parts import seeded
from fsl_fast.evaluation import scoring
from fsl_fast.features.embedding import batch_size
from fsl_fast.methods import EpisodicRecipe
from fsl_fast.model import Model
from fsl_fast.studies.plan import Job, Run

USUAL_BATCH, SECONDS_TO_TIME = 128, 2
CPU_BYTES_TO_TIME = 2**27  # of the activations that a timed batch keeps for its backward pass


class Prices:
    def __init__(self) -> None:
        self.known: dict[str, tuple[float, float]] = {}
        self.checked: set[tuple[Any, ...]] = set()  # a check runs the backbone, and is the same for every target

    def per_image(self, model: Model, size: int) -> tuple[float, float]:
        """Seconds to train on one image, and to embed one."""
        key = f"{model.backbone.describe()} {size}"
        if key not in self.known:
            largest = _largest_batch(model.backbone, size)
            count = max(2, min(largest, batch_size(size, model.backbone.device)))
            self.known[key] = _time(model.backbone, size, count)
            # A small batch overstates the price, so a network that is quick enough is timed again on a larger one.
            if (larger := min(largest, int(SECONDS_TO_TIME / self.known[key][0]))) >= 2 * count:
                self.known[key] = _time(model.backbone, size, larger)
        return self.known[key]

    def training(self, run: Run, recipe: Any, model: Model, images: int, validation: int) -> float:
        """`recipe` is the run's, as it will be trained."""
        train, embed = self.per_image(model, model.preprocessing.size)
        steps, epochs = recipe.total_steps(images), recipe.epochs
        episode = recipe.way * (recipe.shot + recipe.query)
        each = train * (1 + recipe.ata_steps if getattr(recipe, "ata", False) else 1)
        each += embed * (("teacher" in run.parents) + any(need.mirrored for need in model.head.needs))
        check = embed * min(validation, recipe.val_episodes * episode)
        if model.adapter and model.adapter.name == "maml":  # each inner step is differentiated twice
            each += 3 * train * recipe.inner_steps * recipe.shot / (recipe.shot + recipe.query)
            inner = recipe.test_steps * recipe.way * recipe.shot * train + episode * embed
            check = recipe.val_episodes * inner if validation else 0
        if not isinstance(recipe, EpisodicRecipe):
            return steps * min(images, recipe.batch) * each + epochs * check
        first = recipe.pretrain and "init" not in run.parents
        return steps * recipe.episodes_per_step * episode * each + epochs * (check + first * images * train)

    def evaluation(self, job: Job, model: Model, images: int) -> float:
        """`images` is the size of the target. What a head or an adapter would refuse is refused here."""
        size, options = job.shared.image_size or model.preprocessing.size, job.shared
        model = model.at_size(size)
        adapter, heads = model.choose_adapter(job.adapter), list(map(model.choose_head, job.heads))
        if (asked := (job.run, job.adapter, *job.heads, size, options.way)) not in self.checked:
            for head in heads:
                scoring.check(model, head, adapter, options.way)
            self.checked.add(asked)
        train, embed = self.per_image(model, size)
        embed *= 1 + any(need.mirrored for head in heads for need in head.needs)
        drawn = sum(options.episodes * options.way * (shot + options.query) for shot in job.shots)
        if adapter is None and job.views == "none":
            return embed * min(drawn, images)
        views = len(scoring.views_of(job.views))
        passes = adapter.options.get("epochs", adapter.options.get("steps", 0)) if adapter else 0
        return views * (drawn * embed + passes * options.episodes * options.way * sum(job.shots) * train)


def _largest_batch(backbone: backbones.Backbone, size: int) -> int:
    """The most images to time at once. A GPU needs a usual batch to show its speed; a CPU does not."""
    if backbone.device.type != "cpu":
        return USUAL_BATCH
    kept = kept_for_gradient(backbone.requires_grad_(True).train(), _blank(backbone, size, 2))
    weights = {parameter.untyped_storage().data_ptr() for parameter in backbone.parameters()}
    per_image = sum(length for address, length in kept.items() if address not in weights) // 2
    return min(USUAL_BATCH, CPU_BYTES_TO_TIME // max(1, per_image))


def _blank(backbone: backbones.Backbone, size: int, count: int) -> Tensor:
    return torch.zeros(count, 3, size, size, device=backbone.device).contiguous(memory_format=torch.channels_last)


def _time(backbone: backbones.Backbone, size: int, count: int) -> tuple[float, float]:
    device, frozen = backbone.device, backbones.freeze(backbone, size=size)
    backbone.requires_grad_(True)  # MTL freezes its convolutions, but pays for their gradients
    images = _blank(backbone, size, count)
    with seeded(0, device), torch.enable_grad():
        training = _seconds(lambda: backbone.train()(images).sum().backward(), device)
    return training / count, _seconds(lambda: frozen(images), device) / count


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The quicker of two calls, of which the first may set things up."""
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        torch.zeros(1, device=device).item()  # waits for a GPU
        times.append(time.perf_counter() - started)
    return min(times)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{math.ceil(seconds)} s"
