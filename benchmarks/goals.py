"""The ratios that the papers' main setting, the kernels and the heads are held to. See every_job.py."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import beside_easyfsl
import contests
import peers
import torch
import torch.nn.functional as F
from contests import Run
from cpu_kernels import KERNELS, best_seconds
from sweep import some_of
from torch import Tensor
from whole_jobs import OURS, process

from fsl_fast import backbones, heads, ops
from fsl_fast.backbones import MAP, VECTOR
from fsl_fast.common.extension import usable
from fsl_fast.data import open_images, sample_episodes
from fsl_fast.features.embedding import Extractor
from fsl_fast.store.models import load_model

MODEL = "timm/resnet18.a1_in1k"
SLOW_HEADS = {"alpha-tim": 30, "rdc": 30, "frn": 100}  # with the episodes to time
TIME_A_HEAD = """
import sys, timeit, torch
from fsl_fast import Episodes, heads
torch.set_grad_enabled(False)
name, count = sys.argv[2], int(sys.argv[3])
vectors, maps, episodes = torch.load(sys.argv[1])
head, bank, episodes = heads.create(name), [maps if name == "frn" else vectors], Episodes(*episodes)[:count]
print(min(timeit.repeat(lambda: head(bank, episodes), number=1, repeat=3)) * 600 / count)
"""


class Goal(NamedTuple):
    work: str
    peer: str
    ours: float
    theirs: float
    least: float


def on_reference(run: Run) -> None:
    with ops.backend("reference"):
        run()


def resnet10() -> Iterator[Goal]:
    network = backbones.create("resnet10").to(memory_format=torch.channels_last)
    images = torch.randn(16, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    frozen = backbones.freeze(network)

    def embed() -> None:
        for batch in images.split(8):
            frozen(batch)

    def train() -> None:
        torch.autograd.grad(network(images).square().mean(), list(network.parameters()))

    for work, run, least in ("embedding", embed, 2.2), ("gradients of", train, 2):
        times = best_seconds([run, partial(on_reference, run)], rounds=8)
        yield Goal(f"ResNet10 at 224 px, {work} 16 images", "the reference back end", *times, least)


def dn4(count: int, positions: int, width: int, least: float) -> Iterator[Goal]:
    bank, episodes = contests.features(200, positions, width), contests.sample(200, count)

    def on(instruction_set: str) -> None:
        with mock.patch.object(ops.native, "instruction_set", instruction_set):
            ops.dn4_logits(bank, episodes)

    def on_faiss() -> None:
        for support, query in zip(episodes.support, episodes.query, strict=True):
            peers.dn4_on_faiss(bank[support].view(5, -1, width), bank[query])

    sets = [name for name in usable if name != "baseline"] or usable
    theirs, *times = best_seconds([on_faiss, *(partial(on, name) for name in sets)], rounds=6)
    for name, ours in zip(sets, times, strict=True):
        yield Goal(f"DN4 at {positions} x {width}, on `{name}`", "faiss", ours, theirs, least)


def projector() -> Iterator[Goal]:
    contest = KERNELS["linear_bn_relu-640"].contest()
    yield Goal("The projector at 640, both ways", "eager PyTorch", *best_seconds([contest.ours, contest.eager]), 1)


def prototypes(ways: int = 20) -> Iterator[Goal]:
    bank, episodes = contests.features(2000, 640), contests.sample(2000, 200, ways)

    def batched(chunk: int) -> Tensor:
        squares, found = bank.square().sum(1), []
        for support, query in zip(episodes.support.split(chunk), episodes.query.split(chunk), strict=True):
            centres = F.embedding(support, bank).unflatten(1, (ways, -1)).mean(2)
            dots = F.embedding(query, bank) @ centres.mT
            found.append(2 * dots - squares[query][..., None] - centres.square().sum(-1)[:, None])
        return torch.cat(found)

    ours, *theirs = best_seconds(
        [partial(ops.prototype_logits, bank, episodes), *(partial(batched, n) for n in (5, 20))]
    )
    yield Goal(f"Prototypes at {ways} ways", "batched PyTorch", ours, min(theirs), 2.5)


def second_thread() -> Iterator[Goal]:
    def on(threads: int, run: Run) -> None:
        torch.set_num_threads(threads)
        run()

    before, ceiling = torch.get_num_threads(), partial(ops.native.call, "multiply_adds", 200_000, torch.empty(16))
    for name in "multiply_adds", "transduce", "dn4_logits-64", "bn_pool_relu":
        run = KERNELS[name].contest().ours if name in KERNELS else ceiling
        times = best_seconds([partial(on, threads, run) for threads in (2, 1)], rounds=10)
        yield Goal(f"`{name}` on two threads", "one thread", *times, 1.7)
    torch.set_num_threads(before)


def on_features(folder: Path, before: Path | None, scratch: Path) -> Iterator[Goal]:
    images = open_images(folder)
    vectors, maps = Extractor(load_model(MODEL, 96)).of_set(
        images, range(len(images)), (VECTOR, MAP), images.name, cached=False
    )
    episodes = sample_episodes(images, way=5, shot=5, query=15, count=600, seed=0).episodes
    for name, options, kind in beside_easyfsl.PAIRS[:3]:
        units = F.normalize(vectors)
        runs = [
            partial(heads.create(name, **options), [units], episodes),
            partial(beside_easyfsl.loop, kind(), units, episodes),
        ]
        yield Goal(f"600 episodes of `{name}`", "easyfsl", *best_seconds([*map(torch.no_grad(), runs)]), 8)
    torch.save((vectors, maps, episodes.arguments), file := scratch / "features.pt")
    for name, count in SLOW_HEADS.items() if before else ():
        command = [sys.executable, "-c", TIME_A_HEAD, file, name, str(count)]
        times = (float(subprocess.check_output(command, cwd=place)) for place in (scratch, before))
        yield Goal(f"600 episodes of `{name}`", "the earlier version", *times, 5)


def warm_cache(folder: Path, scratch: Path) -> Iterator[Goal]:
    commands = (
        [*OURS, "eval", MODEL, "--data", folder, "--out", scratch / "out"],
        [sys.executable, "-c", "import torch"],
    )
    turns = [[process(scratch, *command, cold=False)[0] for command in commands] for _ in range(6)]
    yield Goal(
        "`eval` of a timm model, warm cache", "`import torch` alone", *map(min, zip(*turns, strict=True)), 1 / 1.5
    )


def table(photos: Path, before: Path | None, scratch: Path) -> Iterator[str]:
    yield "| Work | Peer | Ours, s | Theirs, s | Times as fast | Goal |\n|---|---|--:|--:|--:|--:|"
    folder = some_of(photos, scratch, classes=10, each=60)
    kernels = dn4(1, 441, 64, 2.3), dn4(8, 25, 640, 2), projector(), prototypes(), second_thread()
    for group in resnet10(), *kernels, on_features(folder, before, scratch), warm_cache(folder, scratch):
        for work, peer, ours, theirs, least in group:
            verdict = f"{least:.2g}" + ("" if theirs / ours >= least else ", missed")
            yield f"| {work} | {peer} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} | {verdict} |"
