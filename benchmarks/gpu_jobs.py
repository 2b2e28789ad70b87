"""Whole jobs beside a plain PyTorch loop, for `make gpu-check`. The images are JPEG files cut from two photographs."""

from __future__ import annotations

import copy
import multiprocessing
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import peers
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, transforms

Row = dict[str, Any]

DINO = "vit_small_patch14_dinov2.lvd142m"
CORES = min(16, multiprocessing.cpu_count())
TO_INPUT = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]


class Enough(Exception):
    pass


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@cache
def photographs() -> list[Image.Image]:
    from sklearn.datasets import load_sample_images

    return list(map(Image.fromarray, load_sample_images().images))


def write_class(folder: Path, count: int, size: tuple[int, int]) -> None:
    folder.mkdir()
    chance = np.random.default_rng(int(folder.name))
    for number in range(count):
        corner = chance.uniform(0, 40, 2)
        box = (*corner, *(corner + chance.uniform((480, 360), (590, 380))))
        photographs()[number % 2].resize(size, Image.Resampling.BILINEAR, box).save(
            folder / f"{number}.jpg", quality=90
        )


@contextmanager
def jpeg_files(classes: int, each: int, size: tuple[int, int]) -> Iterator[Path]:
    photographs()
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "images")).mkdir()
        with multiprocessing.get_context("fork").Pool(CORES) as pool:
            pool.starmap(write_class, [(folder / str(label), each, size) for label in range(classes)])
        yield folder


@contextmanager
def times_of(owner: type, method: str, most: int = -1) -> Iterator[list[float]]:
    """When each call of the method returned. The block ends after `most` calls."""
    times, plain = [], getattr(owner, method)

    def timed(*arguments: Any) -> None:
        plain(*arguments)
        # At both ends the GPU finishes its queue, or work that the host has only launched would count as done.
        times.append(now() if len(times) in (0, most - 1) else time.perf_counter())
        if len(times) == most:
            raise Enough

    with mock.patch.object(owner, method, timed), suppress(Enough):
        yield times


@contextmanager
def watching_gpu(device: str) -> Iterator[Callable[[float, float], float | None]]:
    """Yield a function of two times: the percentage of the span between them in which a kernel ran, by nvidia-smi."""
    if device == "cpu":
        yield lambda start, end: None
        return
    samples: list[tuple[float, float]] = []
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms=100"]
    command = ["nvidia-smi", f"--id=GPU-{torch.cuda.get_device_properties().uuid}", *query]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = process.stdout or []
        threading.Thread(target=lambda: samples.extend((time.perf_counter(), float(x)) for x in lines)).start()
        try:
            yield lambda start, end: statistics.fmean(busy for at, busy in samples if start + 0.5 < at < end)
        finally:
            process.terminate()


def loader(dataset: Any, batch: int, device: str, **options: Any) -> DataLoader[Any]:
    workers = {"num_workers": CORES, "pin_memory": True} if device == "cuda" else {}
    return DataLoader(dataset, batch, **workers, **options)


def time_training(device: str) -> Iterator[Row]:
    """Steps of RFS once they are under way. "tuned" is the plain loop in bfloat16 and channels-last."""
    import fsl_fast
    from fsl_fast.training.trainer import STEPS_BETWEEN_POINTS, Trainer

    classes, each, size, batch, skipped, steps = (3, 4, 16, 4, 1, 2) if device == "cpu" else (64, 100, 84, 128, 40, 400)
    changes = [transforms.Resize(size * 8 // 7), transforms.RandomCrop(size), transforms.ColorJitter(0.4, 0.4, 0.4)]

    def plain(folder: Path, tuned: bool) -> float:
        layout, count = torch.channels_last if tuned else torch.contiguous_format, max(1, steps // 4)
        network = nn.Sequential(peers.resnet12(), nn.Linear(640, classes)).to(device, memory_format=layout)
        optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4)
        images = datasets.ImageFolder(
            folder, transforms.Compose([*changes, transforms.RandomHorizontalFlip(), *TO_INPUT])
        )
        sampler = RandomSampler(images, num_samples=(skipped + count) * batch)
        for step, (x, y) in enumerate(loader(images, batch, device, sampler=sampler)):
            if step == skipped:
                start = now()
            with torch.autocast(device, torch.bfloat16, enabled=tuned):
                logits = network(x.to(device, non_blocking=True, memory_format=layout))
                loss = F.cross_entropy(logits, y.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == skipped + count - 1:
                return 1000 * (now() - start) / count
        raise AssertionError("the loader ended early")

    with jpeg_files(classes, each, (size, size)) as folder:
        settings = {"batch": batch, "image_size": size, "steps": skipped + steps, "epochs": 1, "val_episodes": 0}
        # cuDNN times its algorithms for both, as it does in a run of the usual length.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            with times_of(Trainer, "count_steps") as times, watching_gpu(device) as busy:
                fsl_fast.train(folder, folder.parent / "run", method="rfs", lr=0.01, device=device, **settings)
            start = times[skipped // (1 if device == "cpu" else STEPS_BETWEEN_POINTS) - 1]
            ms = {
                "ours": 1000 * (times[-1] - start) / steps,
                "plain": plain(folder, False),
                "tuned": plain(folder, True),
            }
    ratio, share = ms["plain"] / ms["ours"], busy(start, times[-1])
    met = ratio >= 3 and (share or 0) > 90
    yield {"case": "rfs on resnet12", "ms": ms, "gpu_busy": share, "speed_up": ratio, "target": 3, "target_met": met}


def time_fine_tuning(device: str) -> Iterator[Row]:
    """Ours is all of `eval` for an episode, once it is under way. The plain loop's time is for its steps alone."""
    import fsl_fast
    from fsl_fast.store.results import Journal

    size, epochs, timed = (16, 1, 1) if device == "cpu" else (84, 100, 16)
    network = nn.Sequential(peers.resnet12(mct=True), nn.Linear(512, 5)).to(device)
    support, labels = torch.randn(25, 3, size, size, device=device), torch.arange(25, device=device) % 5

    def plain(count: int) -> float:
        tuned, start = copy.deepcopy(network), now()
        optimizers = (
            torch.optim.SGD(tuned[0].parameters(), 0.01),
            torch.optim.SGD(tuned[1].parameters(), 0.01, 0.9, 0.9),
        )
        for _ in range(count):
            for chosen in torch.randperm(25, device=device).split(4):
                tuned.zero_grad()
                F.cross_entropy(tuned(support[chosen]), labels[chosen]).backward()
                for optimizer in optimizers:
                    optimizer.step()
        return (now() - start) * epochs / count

    sequential = min(plain(count) for count in (1, -(-epochs // 10), -(-epochs // 10)))
    with jpeg_files(6, 24, (64, 64)) as folder:
        run = fsl_fast.train(
            folder, folder.parent / "run", method="tmhfs", way=5, image_size=size, steps=0, device=device
        )
        for precision in "float32", "bfloat16":
            with times_of(Journal, "extend", timed + 1) as times:
                options = {"adapter": f"finetune:epochs={epochs},precision={precision}", "device": device}
                fsl_fast.evaluate(run, folder, **options)
            seconds = {"ours": (times[-1] - times[0]) / timed, "plain": sequential}
            ratio = seconds["plain"] / seconds["ours"]
            row = {"seconds": seconds, "speed_up": ratio, "target": 20, "target_met": ratio >= 20}
            yield {"case": f"tmhfs in {precision}", **row}


def time_embedding(device: str) -> Iterator[Row]:
    """DINOv2-S with random weights, from files to features on the host, with the start of the workers."""
    import timm

    from fsl_fast import backbones, heads
    from fsl_fast.data import open_images
    from fsl_fast.features.embedding import Extractor
    from fsl_fast.model import Model

    classes, each, size = (2, 1, 28) if device == "cpu" else (16, 750, 224)
    network = timm.create_model(DINO, num_classes=0, img_size=size).to(device).eval()
    backbone: Any = backbones.create(f"timm/{DINO}", pretrained=False, size=size).to(device).eval()

    @torch.no_grad()
    def plain(folder: Path, batches: int | None = None) -> None:
        images = datasets.ImageFolder(folder, transforms.Compose([transforms.Resize((size, size)), *TO_INPUT]))
        found = [network(x.to(device, non_blocking=True)) for x, _ in islice(loader(images, 128, device), batches)]
        torch.cat(found).cpu()

    def ours(images: Any, precision: str, count: int) -> None:
        model = Model(backbone, backbone.preprocessing, heads.create("prototype"), precision=precision)
        with Extractor(model).banks(images, range(count), [model.head.needs], None, cached=False):
            pass

    def rate(run: Callable[..., None], *arguments: Any) -> float:
        start = now()
        run(*arguments)
        return classes * each / (now() - start)

    for number, sides in enumerate([(500, 375), (64, 64)]):
        with jpeg_files(classes, each, sides) as folder:
            images = open_images(folder)
            if number == 0:  # loads the kernels
                plain(folder, 1)
            theirs = rate(plain, folder)
            for precision in "float32", "bfloat16":
                ours(images, precision, min(len(images), 128))
                rates = {"ours": rate(ours, images, precision, len(images)), "plain": theirs}
                ratio = rates["ours"] / rates["plain"]
                row = {"images_a_second": rates, "speed_up": ratio, "target": 2, "target_met": ratio >= 2}
                yield {"case": f"dinov2 in {precision} from {sides[0]} x {sides[1]}", **row}
